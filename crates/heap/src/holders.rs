//! Every word that holds an address or leads into its object, whether or not an object is still there.

use std::ops::{ControlFlow, Range};

use rayon::prelude::*;
use tospace_job::Job;
use tospace_protocol::{Address, Completeness, Gap, Holder, HolderKind, Holders, limits};
use tospace_target::Memory;

use crate::extents::UNMAPPED;
use crate::walk::{Cause, Unparsed, walk};
use crate::{Encoding, HeapError, HeapView, Located, Object, Slots, StartTable};

const PIECE: u64 = 256 << 10;

/// The words that lead to one address, or into the object around it: as they are, and as the heap's slots encode them.
#[derive(Clone, Debug)]
pub struct Needle {
    address: Address,
    /// From the object's address to its end.
    object: Range<Address>,
    /// The slots that stand for the address and for the object, where those are not plain addresses.
    encoded: Vec<(u64, Address)>,
    width: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Hit {
    slot: Address,
    target: Address,
    is_plain: bool,
}

impl Needle {
    pub fn new(address: Address, object: Option<Range<Address>>, encoding: Encoding) -> Self {
        let object = object.unwrap_or(address..address + 1);
        let encode = |address: Address| {
            let slot = address.0.wrapping_sub(encoding.base) >> encoding.shift | encoding.tag;
            let fits = if encoding.width == 8 { slot != address.0 } else { slot <= u32::MAX.into() };
            (fits && encoding.decode(slot) == Some(address)).then_some((slot, address))
        };
        let mut encoded = Vec::from_iter([address, object.start].into_iter().filter_map(encode));
        encoded.dedup();
        Self { address, object, encoded, width: encoding.width.into() }
    }

    /// Where a register's value leads, if it matches.
    pub fn target_of(&self, value: u64) -> Option<Address> {
        let encoded = self.encoded.iter().find(|&&(slot, _)| slot == value && value != self.address.0);
        encoded.map(|&(_, target)| target).or(Some(Address(value)).filter(|&target| self.covers(target)))
    }

    #[inline]
    fn covers(&self, target: Address) -> bool {
        target - self.object.start < self.object.end - self.object.start || target == self.address
    }

    /// The aligned words of `bytes`, which lie at `base`, that match.
    fn matches(&self, base: Address, bytes: &[u8]) -> Vec<Hit> {
        let (mut found, unaligned) = (Vec::new(), base.0.wrapping_neg() % 8);
        let (words, _) = bytes.get(unaligned as usize..).unwrap_or_default().as_chunks();
        for (index, &word) in words.iter().enumerate() {
            let target = Address(u64::from_le_bytes(word));
            if self.covers(target) {
                found.push(Hit { slot: base + unaligned + 8 * index as u64, target, is_plain: true });
            }
        }
        for &(word, target) in &self.encoded {
            let (word, width) = (word.to_le_bytes(), self.width);
            let (finder, mut from) = (memchr::memmem::Finder::new(&word[..width]), 0);
            while let Some(offset) = bytes.get(from..).and_then(|rest| finder.find(rest)) {
                let slot = base + (from + offset) as u64;
                found.extend(slot.0.is_multiple_of(width as u64).then_some(Hit { slot, target, is_plain: false }));
                from += offset + width - slot.0 as usize % width;
            }
        }
        found
    }

    /// Keeps the closest reading of each word, and no more words than the limit: first those that hold the address itself.
    fn trim(&self, hits: &mut Vec<Hit>, completeness: &mut Completeness) {
        let distance = |hit: &Hit| (hit.target != self.address, hit.target != self.object.start);
        hits.sort_unstable_by_key(|hit| (hit.slot, distance(hit), !hit.is_plain));
        hits.dedup_by_key(|hit| hit.slot);
        hits.sort_by_key(distance);
        if hits.len() > limits::HOLDERS {
            hits.truncate(limits::HOLDERS);
            completeness.lack(format_args!("only the first {} words are listed", limits::HOLDERS));
        }
    }
}

/// The words of the heap's objects, and of `native` memory, that a needle matches.
///
/// Words in dead or free parts of the heap are left out. Those outside it come as [`HolderKind::Memory`] with no
/// name, for the caller to name. `native` may overlap the heap.
pub fn holders(
    view: &dyn HeapView,
    starts: &StartTable,
    needle: &Needle,
    native: &[Range<Address>],
    job: &Job,
) -> Result<Holders, HeapError> {
    let (unmapped, extents): (Vec<_>, Vec<_>) = view.extents()?.iter().partition(|extent| extent.parse == UNMAPPED);
    let extents = extents.into_iter().map(|extent| extent.range.clone());
    let ranges = extents.chain(native.iter().flat_map(|range| outside(view, range.clone())));
    let (mut hits, searched) = search(view.memory(), needle, ranges, job)?;
    let mut completeness = view.completeness().and(searched);
    unmapped.iter().for_each(|extent| completeness.add(unreadable(extent.range.clone())));
    if view.shape().decodes_slots {
        let (decoded, walked) = decoded_slots(view, needle, job)?;
        hits.extend(decoded);
        completeness.merge(walked);
        needle.trim(&mut hits, &mut completeness);
    }
    let slots: Vec<_> = hits.iter().map(|hit| hit.slot).collect();
    let types = view.types();
    let holder = |(&Hit { slot, target, is_plain }, located): (&Hit, Located)| {
        let points_to = (target != needle.address).then_some(target);
        let word = Holder { kind: HolderKind::Memory, slot: Some(slot), points_to, ..Holder::default() };
        match located {
            // A small number can look like an encoded pointer.
            Located::Object { object, .. } if is_plain || is_pointer_slot(view, &object, slot) => {
                let offset = slot - object.address;
                let field = (slot >= object.address).then(|| types.field_at(&object, offset)).flatten();
                let name = field.unwrap_or_else(|| format!("offset {}", offset as i64));
                let (holder, type_name) = (Some(object.address), Some(types.name(object.type_id)));
                Some(Holder { kind: HolderKind::Field, holder, type_name, name, ..word })
            }
            Located::Unknown(_) => Some(Holder { name: view.space_at(slot)?.name.to_string(), ..word }),
            Located::Outside => Some(word),
            _ => None,
        }
    };
    let holders = hits.iter().zip(starts.locate(view, &slots, job)?).filter_map(holder).collect();
    Ok(Holders { holders, completeness })
}

/// The fields and roots that match, whatever their bits are.
fn decoded_slots(view: &dyn HeapView, needle: &Needle, job: &Job) -> Result<(Vec<Hit>, Completeness), HeapError> {
    let hit = |slot, target| needle.covers(target).then_some(Hit { slot, target, is_plain: true });
    let walked = walk(view, view.extents()?, (job, "decoding pointers"), Vec::new, |hits, batch| {
        batch.pointers(|_, _, pointer| hits.extend(hit(pointer.slot, pointer.value)));
        if hits.len() > limits::HOLDERS { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })?;
    let (mut hits, mut completeness) = (walked.parts.concat(), walked.completeness);
    match view.roots() {
        Ok(set) => hits.extend(set.roots.iter().filter_map(|root| hit(root.slot?, root.address))),
        Err(error) => completeness.lack(format_args!("the roots were not decoded: {error}")),
    }
    Ok((hits, completeness))
}

/// The parts of a range that lie in no space.
fn outside(view: &dyn HeapView, mut range: Range<Address>) -> Vec<Range<Address>> {
    let spaces = &view.spaces()[view.spaces().partition_point(|space| space.range.end <= range.start)..];
    let mut parts = Vec::new();
    for space in spaces.iter().take_while(|space| space.range.start < range.end) {
        parts.push(std::mem::replace(&mut range.start, space.range.end)..space.range.start);
    }
    parts.push(range);
    parts.retain(|part| part.start < part.end);
    parts
}

fn unreadable(range: Range<Address>) -> Gap {
    Unparsed { range, cause: Cause::Unreadable }.gap()
}

fn search(
    memory: &dyn Memory,
    needle: &Needle,
    ranges: impl Iterator<Item = Range<Address>>,
    job: &Job,
) -> Result<(Vec<Hit>, Completeness), HeapError> {
    let pieces = ranges.flat_map(|Range { start, end }| {
        let cuts = (start.0 / PIECE..end.0.div_ceil(PIECE)).map(|index| Address(index * PIECE));
        cuts.map(move |cut| cut.max(start)..end.min(cut + PIECE))
    });
    let pieces: Vec<_> = pieces.collect();
    let (mut hits, mut completeness) = (Vec::new(), Completeness::COMPLETE);
    // In rounds, so that a value which is everywhere takes bounded memory.
    let round = 16 * rayon::current_num_threads();
    for (index, some) in pieces.chunks(round).enumerate() {
        job.advance("searching memory", (index * round) as u64, pieces.len() as u64)?;
        let search_piece = |buffer: &mut Vec<u8>, piece: &Range<Address>| {
            let bytes = &mut buffer[..(piece.end - piece.start) as usize];
            let end = memory.read(piece.start, bytes).map_or_else(|error| error.address, |()| piece.end);
            (needle.matches(piece.start, &bytes[..(end - piece.start) as usize]), end..piece.end)
        };
        let buffer = || vec![0; PIECE as usize];
        for (found, unread) in some.par_iter().with_min_len(8).map_init(buffer, search_piece).collect::<Vec<_>>() {
            hits.extend(found);
            if !unread.is_empty() {
                completeness.add(unreadable(unread));
            }
        }
        if hits.len() > 2 * limits::HOLDERS {
            needle.trim(&mut hits, &mut completeness);
            if hits.len() == limits::HOLDERS && hits.iter().all(|hit| hit.target == needle.address) {
                completeness.lack(format_args!("only the first {} words are listed", limits::HOLDERS));
                break;
            }
        }
    }
    needle.trim(&mut hits, &mut completeness);
    Ok((hits, completeness))
}

fn is_pointer_slot(view: &dyn HeapView, object: &Object, slot: Address) -> bool {
    let shape = view.shape();
    let mut slots = Vec::new();
    let Some(head) = view.head(object.address - shape.header_before) else { return false };
    // Where the slots are not known, the word may be one.
    if view.decoder().slots(object, &head, &mut slots).is_err() {
        return true;
    }
    let covers =
        |run: &Slots| (slot - object.address).wrapping_sub(run.offset) / u64::from(shape.pointers.width) < run.count;
    slots.iter().any(covers)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::toy::{BYTES, Toy};
    use crate::{CellKind, Role};

    #[test]
    fn lists_live_objects_and_native_words_but_no_dead_memory() {
        let mut toy = Toy::default();
        let stale = toy.space("from", 4096, Role::Vacated) + 8;
        toy.memory.write_words(stale + 64, &[stale.0]);
        toy.space("to", 4096, Role::Settled);
        let node = toy.node(&[Address::NULL, stale]);
        toy.cell(CellKind::Garbage, &[stale.0]);
        let bytes = toy.cell(CellKind::Object(BYTES), &[stale.0]);
        toy.memory.map(Address(0x1000), 64);
        toy.memory.write_words(Address(0x1008), &[stale.0]);
        toy.memory.write_words(Address(0x1021), &[stale.0]);

        let native = [Address(0x1000)..Address(0x1040), toy.spaces[0].range.clone()];
        let needle = Needle::new(stale, None, toy.shape().pointers);
        let found = holders(&toy, &StartTable::default(), &needle, &native, &Job::default()).unwrap();
        let rows: Vec<_> = found.holders.iter().map(|it| (it.slot.unwrap(), it.holder, it.name.as_str())).collect();
        assert_eq!(rows, [(Address(0x1008), None, ""), (node + 8, Some(node), "[1]"), (bytes, Some(bytes), "[0]")]);
        assert!(found.completeness.is_complete());
    }

    #[test]
    fn finds_the_narrow_form_at_its_own_alignment() {
        let narrow = Encoding { width: 4, shift: 3, base: 0x1_0000_0000, ..Encoding::PLAIN };
        let needle = Needle::new(Address(0x1_0808_0808), None, narrow);
        let bytes = [[0, 0, 1, 1], [1; 4], [0; 4], [0; 4], [8; 4], [1, 0, 0, 0]].concat();
        let found = needle.matches(Address(0x100), &bytes).into_iter().map(|hit| (hit.slot, hit.is_plain));
        assert_eq!(Vec::from_iter(found), [(Address(0x110), true), (Address(0x104), false)]);
        assert_eq!(Needle::new(Address(0x1_0808_0809), None, narrow).encoded, []);
    }

    #[test]
    fn words_that_lead_into_the_object_come_last_and_never_crowd_out_the_address() {
        let (toy, object) = (Toy::default(), 0x7000_0000);
        let mut words = vec![object + 31; 3 * limits::HOLDERS];
        words.extend([object - 1, object + 32, object, object + 16]);
        toy.memory.map(Address(0x1000), 8 * words.len());
        toy.memory.write_words(Address(0x1000), &words);
        let needle = Needle::new(Address(object + 16), Some(Address(object)..Address(object + 32)), Encoding::PLAIN);
        let native = Address(0x1000)..Address(0x1000) + 8 * words.len() as u64;
        let found = holders(&toy, &StartTable::default(), &needle, &[native], &Job::default()).unwrap();
        let mut targets = Vec::from_iter(found.holders.iter().map(|holder| holder.points_to));
        assert_eq!((targets.len(), found.completeness.is_complete()), (limits::HOLDERS, false));
        targets.dedup();
        assert_eq!(targets, [None, Some(Address(object)), Some(Address(object + 31))]);
    }
}
