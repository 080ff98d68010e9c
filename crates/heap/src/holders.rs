//! Every word that holds an address, whether or not an object is still there.

use std::ops::{ControlFlow, Range};

use rayon::prelude::*;
use tospace_job::Job;
use tospace_protocol::{Address, Completeness, Gap, Holder, HolderKind, Holders, limits};
use tospace_target::Memory;

use crate::extents::UNMAPPED;
use crate::walk::{Cause, Unparsed, walk};
use crate::{Encoding, HeapError, HeapView, Located, Object, Slots, StartTable};

const PIECE: u64 = 256 << 10;

/// The forms in which a word can hold one address: as it is, and as the heap's slots encode it.
#[derive(Clone, Copy, Debug)]
pub struct Needle {
    plain: u64,
    encoded: Option<u64>,
    width: usize,
}

impl Needle {
    pub fn new(address: Address, encoding: Encoding) -> Self {
        let slot = address.0.wrapping_sub(encoding.base) >> encoding.shift | encoding.tag;
        let fits = encoding.width == 8 || slot <= u32::MAX.into();
        let encoded = (fits && encoding.decode(slot) == Some(address)).then_some(slot);
        Self { plain: address.0, encoded, width: encoding.width.into() }
    }

    pub fn is_in_register(&self, value: u64) -> bool {
        value == self.plain || Some(value) == self.encoded
    }

    /// The aligned words of `bytes`, which lie at `base`, that match, and for each whether it is the plain form.
    fn matches(&self, base: Address, bytes: &[u8]) -> Vec<(Address, bool)> {
        let encoded = self.encoded.filter(|&slot| (slot, self.width) != (self.plain, 8));
        let forms = [(Some(self.plain), 8, true), (encoded, self.width, false)];
        let mut found = Vec::new();
        for (word, width, plain) in forms.into_iter().filter_map(|(word, width, plain)| Some((word?, width, plain))) {
            let word = word.to_le_bytes();
            let (finder, mut from) = (memchr::memmem::Finder::new(&word[..width]), 0);
            while let Some(offset) = bytes.get(from..).and_then(|rest| finder.find(rest)) {
                let place = base + (from + offset) as u64;
                found.extend(place.0.is_multiple_of(width as u64).then_some((place, plain)));
                from += offset + width - place.0 as usize % width;
            }
        }
        found.sort_by_key(|&(place, _)| place);
        found.dedup_by_key(|&mut (place, _)| place);
        found
    }
}

/// The words of the heap's objects, and of `native` memory, that hold a needle's address.
///
/// Words in dead or free parts of the heap are left out. Those outside it come as [`HolderKind::Memory`] with no
/// name, for the caller to name. `native` may overlap the heap.
pub fn holders(
    view: &dyn HeapView,
    starts: &StartTable,
    needle: Needle,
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
        let (slots, walked) = decoded_slots(view, Address(needle.plain), job)?;
        hits.extend(slots.into_iter().map(|slot| (slot, true)));
        completeness.merge(walked);
    }
    hits.sort_unstable();
    hits.dedup_by_key(|&mut (slot, _)| slot);
    let slots: Vec<_> = hits.iter().map(|&(slot, _)| slot).collect();
    let types = view.types();
    let holder = |(&(slot, plain), located): (&(Address, bool), Located)| {
        let word = Holder { kind: HolderKind::Memory, slot: Some(slot), ..Holder::default() };
        match located {
            // A small number can look like an encoded pointer.
            Located::Object { object, .. } if plain || is_pointer_slot(view, &object, slot) => {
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

/// The fields and roots that lead to an address, whatever their bits are.
fn decoded_slots(view: &dyn HeapView, address: Address, job: &Job) -> Result<(Vec<Address>, Completeness), HeapError> {
    let walked = walk(view, view.extents()?, (job, "decoding pointers"), Vec::new, |slots, batch| {
        batch.pointers(|_, _, pointer| slots.extend((pointer.value == address).then_some(pointer.slot)));
        if slots.len() > limits::HOLDERS { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })?;
    let (mut slots, mut completeness) = (walked.parts.concat(), walked.completeness);
    match view.roots() {
        Ok(set) => slots.extend(set.roots.iter().filter(|root| root.address == address).filter_map(|root| root.slot)),
        Err(error) => completeness.lack(format_args!("the roots were not decoded: {error}")),
    }
    if slots.len() > limits::HOLDERS {
        slots.truncate(limits::HOLDERS);
        completeness.lack(format_args!("only the first {} words are listed", limits::HOLDERS));
    }
    Ok((slots, completeness))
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
    needle: Needle,
    ranges: impl Iterator<Item = Range<Address>>,
    job: &Job,
) -> Result<(Vec<(Address, bool)>, Completeness), HeapError> {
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
        if hits.len() > limits::HOLDERS {
            hits.truncate(limits::HOLDERS);
            completeness.lack(format_args!("only the first {} words are listed", limits::HOLDERS));
            break;
        }
    }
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
        let needle = Needle::new(stale, toy.shape().pointers);
        let found = holders(&toy, &StartTable::default(), needle, &native, &Job::default()).unwrap();
        let rows: Vec<_> = found.holders.iter().map(|it| (it.slot.unwrap(), it.holder, it.name.as_str())).collect();
        assert_eq!(rows, [(Address(0x1008), None, ""), (node + 8, Some(node), "[1]"), (bytes, Some(bytes), "[0]")]);
        assert!(found.completeness.is_complete());
    }

    #[test]
    fn finds_the_narrow_form_at_its_own_alignment() {
        let narrow = Encoding { width: 4, shift: 3, base: 0x1_0000_0000, ..Encoding::PLAIN };
        let needle = Needle::new(Address(0x1_0808_0808), narrow);
        let bytes = [[0, 0, 1, 1], [1; 4], [0; 4], [0; 4], [8; 4], [1, 0, 0, 0]].concat();
        assert_eq!(needle.matches(Address(0x100), &bytes), [(Address(0x104), false), (Address(0x110), true)]);
        assert_eq!(Needle::new(Address(0x1_0808_0809), narrow).encoded, None);
    }
}
