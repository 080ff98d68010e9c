//! Making the extents that a runtime read from its tables safe to walk.

use tospace_target::{Address, Mapping, Target};

use crate::{Extent, HeapError, Parse};

/// Extents of up to this many bytes in all are walked without a look at the mappings.
const TRUSTED_BYTES: u64 = 256 << 20;
/// No process has an address past this.
const HIGHEST: Address = Address(1 << 57);

/// The parse of an extent that is too large to be searched for the bytes that are there.
pub(crate) const UNMAPPED: Parse = Parse::Unknown("the runtime's tables put objects here, and not all of it is mapped");

/// Gives what [`HeapView::extents`](crate::HeapView::extents) promises: extents in address order, disjoint and not empty.
///
/// A wrong bound can make one of terabytes, and a walk would try every page of it, so such a one is not parsed.
pub fn vet_extents(target: &dyn Target, mut extents: Vec<Extent>) -> Result<Vec<Extent>, HeapError> {
    extents.retain(|extent| !extent.range.is_empty());
    extents.sort_by_key(|extent| extent.range.start);
    let is_parsed = |extent: &Extent| !matches!(extent.parse, Parse::Unknown(_));
    let (mut reached, mut was_parsed) = (Address::NULL, false);
    for extent in &mut extents {
        // Spaces that are being resized may overlap, and are not parsed meanwhile.
        if extent.range.end > HIGHEST || extent.range.start < reached && (was_parsed || is_parsed(extent)) {
            let what = "the runtime's tables give a part of the heap bounds that it cannot have".into();
            return Err(HeapError::Damaged { address: extent.range.start, what });
        }
        extent.range = extent.range.start.max(reached)..extent.range.end.max(reached);
        (reached, was_parsed) = (extent.range.end, is_parsed(extent));
    }
    extents.retain(|extent| !extent.range.is_empty());

    let total: u64 = extents.iter().map(|extent| extent.range.end - extent.range.start).sum();
    if let Some(Ok(mappings)) = (total > TRUSTED_BYTES).then(|| target.mappings()) {
        for extent in &mut extents {
            let mut reach = extent.range.start;
            let will_do = |mapping: &&Mapping| mapping.readable || !is_parsed(extent);
            while reach < extent.range.end
                && let Some(mapping) = Mapping::holding(&mappings, reach).filter(will_do)
            {
                reach = mapping.range.end;
            }
            if reach < extent.range.end {
                extent.parse = UNMAPPED;
            }
        }
    }
    Ok(extents)
}

#[cfg(test)]
mod tests {
    use tospace_target::FakeTarget;

    use super::*;
    use crate::Role;

    fn vetted(given: &[(u64, u64, Parse)]) -> Option<Vec<(u64, u64, Parse)>> {
        let target = FakeTarget::default();
        target.map(Address(0x1000), 0x2000);
        let extent =
            |&(start, end, parse): &_| Extent { range: Address(start)..Address(end), role: Role::Settled, parse };
        let extents = vet_extents(&target, given.iter().map(extent).collect()).ok()?;
        Some(extents.into_iter().map(|it| (it.range.start.0, it.range.end.0, it.parse)).collect())
    }

    #[test]
    fn impossible_bounds_are_damage_and_unmapped_terabytes_are_not_parsed() {
        let (whole, unknown) = (Parse::Whole, Parse::Unknown("resizing"));
        assert_eq!(vetted(&[(0x1000, 0x2008, whole), (0x2000, 0x3000, whole)]), None);
        assert_eq!(vetted(&[(u64::MAX - 64, u64::MAX, whole)]), None);
        assert_eq!(
            vetted(&[(4, 9, unknown), (1, 6, unknown), (9, 2, whole)]).unwrap(),
            [(1, 6, unknown), (6, 9, unknown)]
        );
        let sprawling = vetted(&[(0x1000, 0x2000, whole), (0x2000, 1 << 44, whole)]).unwrap();
        assert_eq!(sprawling, [(0x1000, 0x2000, whole), (0x2000, 1 << 44, UNMAPPED)]);
    }
}
