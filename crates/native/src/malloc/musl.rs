//! musl's malloc since 1.2.1, "mallocng". A list of pages holds a descriptor for each group of up to 32 slots.

use rustc_hash::FxHashSet;
use tospace_job::Interrupted;
use tospace_symbols::{Module, Modules};
use tospace_target::{Address, Mapping};

use super::allocator::Allocator;
use super::inventory::{Context, Flaw, Framing, Inventory};
use crate::module_data::ModuleData;
use crate::{PAGE, Span};

/// Sizes are multiples of this, and a group's header is one.
const UNIT: u64 = 16;
/// The size of each class, in units.
const SIZES: [u64; 48] = [
    1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 15, 18, 20, 25, 31, 36, 42, 50, 63, 72, 84, 102, 127, 146, 170, 204, 255, 292,
    340, 409, 511, 584, 682, 818, 1023, 1169, 1364, 1637, 2047, 2340, 2730, 3276, 4095, 4680, 5460, 6552, 8191,
];
/// The class of a block that was too large for any other.
const MAPPED: usize = 63;
/// `malloc_context` in words: the secret comes first, then whether it is initialised.
const FIRST_AREA: usize = 7;
const LAST_AREA: usize = 8;
/// `meta_area` in words: the secret, the next area, a count, and the descriptors.
const METAS: usize = 3;
const META: usize = 5;

struct Musl {
    secret: u64,
    first_area: Address,
}

struct Group {
    start: Address,
    stride: u64,
    count: u64,
    free_mask: u32,
    class: usize,
    /// Zero for a group that lies in a slot of another, or in the unused end of a library's data.
    mapped_bytes: u64,
}

pub(super) fn find(modules: &Modules, module: &Module, mappings: &[Mapping]) -> Option<Box<dyn Allocator>> {
    let words = ModuleData::read(modules, module, mappings).words;
    let is_area = |area: u64, secret: u64| {
        area != 0 && area.is_multiple_of(PAGE) && modules.target().u64(Address(area)) == Ok(secret)
    };
    let is_context = |it: &&[u64]| {
        it[0] != 0 && it[1] as u32 == 1 && is_area(it[FIRST_AREA], it[0]) && is_area(it[LAST_AREA], it[0])
    };
    let state = words.windows(LAST_AREA + 1).find(is_context)?;
    Some(Box::new(Musl { secret: state[0], first_area: Address(state[FIRST_AREA]) }))
}

impl Group {
    fn parse(&[_, _, start, masks, bits]: &[u64; META]) -> Option<Self> {
        let (count, class, mapped_bytes) = ((bits & 31) + 1, (bits >> 6 & 63) as usize, (bits >> 12) * PAGE);
        let stride = if count == 1 && mapped_bytes > 0 { mapped_bytes - UNIT } else { SIZES.get(class)? * UNIT };
        let free_mask = (masks | masks >> 32) as u32;
        let fits = mapped_bytes == 0 || UNIT + stride * count <= mapped_bytes;
        (fits && start.checked_add(mapped_bytes.max(UNIT + stride * count)).is_some()).then_some(Self {
            start: Address(start),
            stride,
            count,
            free_mask,
            class,
            mapped_bytes,
        })
    }

    fn slots(&self) -> Span {
        self.start + UNIT..self.start + UNIT + self.stride * self.count
    }
}

impl Allocator for Musl {
    /// The last four bytes of a slot are the header of the next.
    fn framing(&self) -> Framing {
        Framing { offset: 0, overhead: 4 }
    }

    fn walk(&self, context: &Context, out: &mut Inventory) -> Result<(), Interrupted> {
        let mut groups = self.groups(context, out)?;
        groups.sort_unstable_by_key(|group| group.start);
        let mut end = Address::NULL;
        for (index, group) in groups.iter().enumerate() {
            let slots = group.slots();
            if group.mapped_bytes > 0 {
                let span = group.start..group.start + group.mapped_bytes;
                if span.start < end || !context.holds(&span) {
                    out.flaws.push((span.start..span.start + PAGE, Flaw::Inconsistent));
                    continue;
                }
                end = span.end;
                out.heap(span.clone(), "groups");
                out.slack(slots.end..span.end);
                *out.mapped.get_or_insert(0) += if group.class == MAPPED { group.stride } else { 0 };
            }
            out.slack(group.start..slots.start);
            // A slot that holds a smaller group is no block.
            let inner = groups[index + 1..].iter().take_while(|inner| inner.start < slots.end).take(1024);
            let inner = inner.filter(|it| it.start >= slots.start && (it.start - slots.start) % group.stride == 0);
            let mut first = 0;
            for inner in inner {
                let slot = (inner.start - slots.start) / group.stride;
                if slot >= first {
                    report(group, first..slot, out);
                    out.slack(inner.slots().end..inner.start + group.stride);
                    first = slot + 1;
                }
            }
            report(group, first..group.count, out);
        }
        Ok(())
    }
}

fn report(group: &Group, slots: std::ops::Range<u64>, out: &mut Inventory) {
    let start = group.slots().start + slots.start * group.stride;
    out.slab(start, group.stride, slots.end - slots.start, |index| group.free_mask >> (slots.start + index) & 1 != 0);
}

impl Musl {
    fn groups(&self, context: &Context, out: &mut Inventory) -> Result<Vec<Group>, Interrupted> {
        let (mut groups, mut seen, mut area) = (Vec::new(), FxHashSet::default(), self.first_area);
        let mut areas = rangemap::RangeSet::new();
        while !area.is_null() {
            context.job.check()?;
            let words = context.memory.words(area, (PAGE / 8) as usize).ok();
            let Some(words) = words.filter(|words| words[0] == self.secret && seen.insert(area)) else {
                out.omissions.push(format!("musl's list of groups is damaged or cannot be read at {area}"));
                break;
            };
            areas.insert(area..area + PAGE);
            // A descriptor that is being filled in has no size yet.
            for meta in words[METAS..].as_chunks::<META>().0.iter().filter(|meta| meta[2] != 0 && meta[4] != 0) {
                match Group::parse(meta).filter(|group| Mapping::holding(context.mappings, group.start).is_some()) {
                    Some(group) => groups.push(group),
                    None => out.flaws.push((area..area + PAGE, Flaw::Inconsistent)),
                }
            }
            area = Address(words[1]);
        }
        areas.into_iter().for_each(|span| out.metadata(span, "group descriptors"));
        Ok(groups)
    }
}
