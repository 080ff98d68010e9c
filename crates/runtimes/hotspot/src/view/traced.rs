//! The objects of ZGC and Shenandoah, which only a trace finds: a dead one may have lost its class, and its fields are
//! never brought up to date.

use tospace_heap::{Extent, HeapView, Parse, Role, Trace, TraceRoots, holding, trace, vet_extents};
use tospace_protocol::{Address, Completeness, Root};

use super::View;
use super::decoder::CellDecoder;
use crate::Result;
use crate::collectors::{Area, Usage};

const COMPACTING: Parse = Parse::Unknown("the collector is compacting this page in place");

impl View {
    /// The used part of each area, in which what the trace has not reached is garbage.
    pub(super) fn traced_extents(&self) -> Result<Vec<Extent>> {
        let parse = |area: &Area| if area.usage == Usage::Compacting { COMPACTING } else { Parse::Whole };
        let extent = |area: &Area| Extent { range: area.used(), role: Role::Settled, parse: parse(area) };
        let extents = vet_extents(&**self.heap.vm.modules.target(), self.areas.iter().map(extent).collect())?;
        if self.trace.get().is_none() {
            let (listed, mut roots) = (self.read_roots()?, TraceRoots::default());
            // Pages are reused without being cleared, so a stale word may lead to an old copy that still parses there.
            let buffers = self
                .java_threads()?
                .iter()
                .filter(|java| !java.tlab.start.is_null() && java.tlab.start <= java.tlab.end);
            let mut unused = Vec::from_iter(buffers.map(|java| java.tlab.end..java.tlab_end));
            unused.sort_unstable_by_key(|range| range.start);
            let is_stale = |root: &Root| root.conservative && holding(&unused, root.address, |it| it).is_some();
            for root in listed.roots.iter().filter(|root| !is_stale(root)) {
                if root.conservative || root.weak { &mut roots.uncertain } else { &mut roots.certain }
                    .push(root.address);
            }
            roots.uncertain.extend(self.weak_handles()?);
            let mapped = extents.iter().filter(|extent| [Parse::Whole, COMPACTING].contains(&extent.parse));
            let ranges = Vec::from_iter(mapped.map(|extent| extent.range.clone()));
            let mut traced = trace(self.memory(), self.shape(), &ranges, roots, || CellDecoder::untraced(self));
            if let Some(root) = self.in_doubt(&listed.roots, &traced) {
                let name = &root.name;
                traced
                    .completeness
                    .lack(format_args!("objects that {name} holds may be counted before and after their move"));
            }
            self.trace.get_or_init(|| Trace { completeness: traced.completeness.and(listed.completeness), ..traced });
        }
        Ok(extents)
    }

    /// A word of a stack whose colour is not known, and that leads to an object under each of two.
    fn in_doubt<'a>(&self, roots: &'a [Root], traced: &Trace) -> Option<&'a Root> {
        let is_doubled = |word: &&[Root]| {
            word.iter().filter(|root| traced.marks.contains(root.address)).count() > 1
                && word.iter().any(|root| traced.uncertain.binary_search(&root.address).is_ok())
        };
        let mut words = roots.chunk_by(|one, other| one.conservative && one.slot.is_some() && one.slot == other.slot);
        // Compressed references have no colour, and two of them share a word.
        words.find(is_doubled).filter(|_| self.shape().pointers.width == 8)?.first()
    }

    /// Whether an object is one that the trace has left out.
    pub fn is_untraced(&self, object: Address) -> bool {
        self.trace.get().is_some_and(|trace| !trace.marks.contains(object))
    }

    pub fn trace_completeness(&self) -> Completeness {
        let mut completeness = self.trace.get().map_or(Completeness::COMPLETE, |trace| trace.completeness.clone());
        if let Some(error) = self.heap.classes.barrier().and_then(|barrier| barrier.failure()) {
            completeness.lack(format_args!("some references may be stale: {error}"));
        }
        completeness
    }
}
