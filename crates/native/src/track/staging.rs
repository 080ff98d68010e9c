//! Merging the threads' records into what is live.

use rustc_hash::FxHashMap;

use super::layout::{self, SAMPLE_INTERVAL, STRIPES, record};
use super::regions::{Piece, Regions, pages};

/// A category that the target gave.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Tag(pub u16);

impl Tag {
    pub const CHUNK: Self = Self(1);
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct SiteKey {
    pub stack: u64,
    pub tag: Tag,
}

/// A numbered record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Event {
    pub sequence: u64,
    pub address: u64,
    pub size: u64,
    pub stack: u64,
    pub tag: Tag,
    /// For the two halves of a realloc or an mremap.
    pub thread: u32,
    pub kind: u8,
    pub accessible: bool,
}

/// What a site holds. A sample stands for a fraction of a block, so counts have ten binary places.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Weight {
    pub bytes: i64,
    count: i64,
}

impl Weight {
    pub fn count(self) -> i64 {
        self.count.saturating_add(512) >> 10
    }
}

#[derive(Clone, Copy, Debug)]
struct Block {
    size: u64,
    site: u32,
    is_sample: bool,
    /// The recorder counted it in the filter.
    in_filter: bool,
}

impl Block {
    /// A block is sampled with a chance that grows with its size, and stands for the inverse of that.
    #[inline]
    fn weight(self) -> Weight {
        if !self.is_sample {
            return Weight { bytes: self.size as i64, count: 1 << 10 };
        }
        let blocks = -1.0 / (-(self.size.max(1) as f64) / SAMPLE_INTERVAL).exp_m1();
        Weight { bytes: (blocks * self.size as f64) as i64, count: (blocks * 1024.0) as i64 }
    }
}

#[derive(Debug, Default)]
struct Stripe {
    pending: Vec<Event>,
    blocks: FxHashMap<u64, Block>,
    /// The block that each thread last passed to realloc, and its address.
    moving: FxHashMap<u32, (u64, Block)>,
}

#[derive(Debug, Default)]
pub(super) struct Sites {
    numbers: FxHashMap<SiteKey, u32>,
    pub totals: Vec<(SiteKey, Weight)>,
    bytes: i64,
}

impl Sites {
    #[inline]
    fn number(&mut self, key: SiteKey) -> u32 {
        *self.numbers.entry(key).or_insert_with(|| {
            self.totals.push((key, Weight::default()));
            self.totals.len() as u32 - 1
        })
    }

    /// Sizes come from the target, so sums wrap.
    #[inline]
    fn count(&mut self, block: Block, sign: i64) {
        let (total, Weight { bytes, count }) = (&mut self.totals[block.site as usize].1, block.weight());
        total.bytes = total.bytes.wrapping_add(bytes.wrapping_mul(sign));
        total.count = total.count.wrapping_add(count.wrapping_mul(sign));
        self.bytes = self.bytes.wrapping_add(bytes.wrapping_mul(sign));
    }
}

/// Its size follows the live blocks and the distinct stacks, however many records pass through.
#[derive(Debug, Default)]
pub(super) struct Staging {
    stripes: [Stripe; STRIPES],
    pub sites: Sites,
    /// The category and the size of each arena.
    pub arenas: FxHashMap<u64, (Tag, u64)>,
    pub regions: Regions,
    pub peak_bytes: i64,
    /// Addresses to take out of the recorder's filter.
    pub unfiltered: Vec<u64>,
}

impl Staging {
    #[inline]
    pub fn stage(&mut self, event: Event) {
        self.stripes[layout::stripe(event.kind.into(), event.address)].pending.push(event);
    }

    /// Applies, in order, the records whose numbers are below their stripe's mark. So at each address the highest wins.
    ///
    /// Marks are read before the rings are. A record below one has all that must precede it staged by then, and one
    /// that comes late has nothing after it yet: no freed address needs remembering.
    pub fn apply_below(&mut self, marks: &[u64; STRIPES]) {
        for (index, &mark) in marks.iter().enumerate() {
            let mut pending = std::mem::take(&mut self.stripes[index].pending);
            // Each thread's records are one sorted run, which this sort merges. Equal numbers must keep their order.
            pending.sort_by_key(|event| event.sequence);
            let due = pending.partition_point(|event| event.sequence < mark);
            pending.drain(..due).for_each(|event| self.apply(index, event));
            self.stripes[index].pending = pending;
        }
        self.peak_bytes = self.peak_bytes.max(self.sites.bytes);
    }

    #[inline]
    fn apply(&mut self, stripe: usize, event: Event) {
        let Event { address, size, thread, tag, .. } = event;
        let (Stripe { blocks, moving, .. }, sites) = (&mut self.stripes[stripe], &mut self.sites);
        let kind = u64::from(event.kind);
        let (added, ended) = match kind {
            record::BLOCK | record::SAMPLE => {
                let (site, is_sample) = (sites.number(SiteKey { stack: event.stack, tag }), kind == record::SAMPLE);
                (Some(Block { size, site, is_sample, in_filter: is_sample }), None)
            }
            record::FREE => (None, blocks.remove(&address)),
            record::MOVING => {
                (None, blocks.remove(&address).inspect(|&block| moving.extend([(thread, (address, block))])))
            }
            record::UNMOVED => {
                let restored = moving.remove(&thread).filter(|moved| moved.0 == address);
                let restored = restored.map(|(_, block)| Block { in_filter: true, ..block });
                self.unfiltered.extend(restored.is_none().then_some(address));
                (restored, None)
            }
            record::BLOCK_TAG | record::CHUNK_TAG => {
                if let Some(block) = blocks.get_mut(&address) {
                    sites.count(*block, -1);
                    block.site = sites.number(SiteKey { tag, ..sites.totals[block.site as usize].0 });
                    sites.count(*block, 1);
                }
                return;
            }
            _ => return self.apply_rare(event),
        };
        let replaced = added.and_then(|block| {
            sites.count(block, 1);
            blocks.insert(address, block)
        });
        if let Some(block) = ended.or(replaced) {
            sites.count(block, -1);
            self.unfiltered.extend(block.in_filter.then_some(address));
        }
    }

    #[inline(never)]
    fn apply_rare(&mut self, Event { address, size, stack, tag, thread, kind, accessible, .. }: Event) {
        let site = SiteKey { stack, tag };
        match (u64::from(kind), pages(address, size)) {
            (record::ARENA, _) => drop(self.arenas.insert(address, (tag, 0))),
            (record::ARENA_SIZE, _) => self.arenas.get_mut(&address).into_iter().for_each(|arena| arena.1 = size),
            (record::ARENA_END, _) => drop(self.arenas.remove(&address)),
            (kind @ (record::MAP | record::MAP_FIXED), Some(pages)) => {
                self.regions.map(pages, Piece { site, committed: accessible }, kind == record::MAP_FIXED)
            }
            (record::UNMAP, Some(pages)) => self.regions.unmap(pages),
            (record::PROTECT, Some(pages)) => self.regions.protect(pages, accessible),
            (record::REGION_TAG, Some(pages)) => self.regions.tag(pages, site),
            (record::REMAPPING, pages) => self.regions.begin_move(thread, pages),
            (record::REMAPPED, pages) => self.regions.end_move(thread, pages.zip((stack != 0).then_some(site))),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn event(sequence: u64, kind: u64, size: u64) -> Event {
        Event { sequence, kind: kind as u8, address: 0x1000, size, stack: 7, ..Event::default() }
    }

    fn applied(events: &[Event], mark: u64) -> Staging {
        let mut staging = Staging::default();
        events.iter().for_each(|&event| staging.stage(event));
        staging.apply_below(&[mark; STRIPES]);
        staging
    }

    #[test]
    fn the_highest_number_at_an_address_wins_in_any_order() {
        let mut events =
            [(record::BLOCK, 10), (record::FREE, 0), (record::BLOCK, 20), (record::FREE, 0), (record::BLOCK, 30)]
                .into_iter()
                .zip(0..)
                .map(|((kind, size), number)| event(number, kind, size))
                .collect::<Vec<_>>();
        let mut random = fastrand::Rng::with_seed(6);
        for _ in 0..20 {
            random.shuffle(&mut events);
            assert_eq!([5, 4, 3].map(|mark| applied(&events, mark).sites.bytes), [30, 0, 20]);
        }
    }

    #[test]
    fn a_failed_realloc_keeps_its_block() {
        let events = [event(0, record::BLOCK, 10), event(1, record::MOVING, 0), event(2, record::UNMOVED, 0)];
        assert_eq!(applied(&events, 3).sites.totals[0].1, Weight { bytes: 10, count: 1 << 10 });
    }

    #[test]
    fn a_size_that_is_older_than_its_arena_is_ignored() {
        let events = [event(1, record::ARENA, 0), event(0, record::ARENA_SIZE, 99)];
        assert_eq!(applied(&events, 2).arenas[&0x1000].1, 0);
    }
}
