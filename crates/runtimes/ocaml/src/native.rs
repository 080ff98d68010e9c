//! Which native memory is OCaml's.

use tospace_native::{Facts, Label, NativeFacts, category};
use tospace_target::Address;

use crate::layout::block::WORD;
use crate::layout::release::v5;
use crate::program::Program;
use crate::program::domain::Domain;
use crate::program::major;

/// The remembered set, the young ephemerons and the young custom blocks each have a table of this many bytes.
const TABLE_BYTES: u64 = 7 * WORD;

impl Program {
    /// A domain's own memory, beyond its minor heap. What cannot be read is left out.
    fn domain_labels(&self, domain: &Domain) -> Vec<Label> {
        let (memory, tables) = (self.memory(), self.series.layout().ref_table);
        let table = |index| match self.series.is_multicore() {
            true => domain.pointer(tables) + index * TABLE_BYTES,
            false => domain.pointer(tables + index * WORD),
        };
        let bounds = (0..3).filter_map(|index| memory.words(table(index), 2).ok());
        let mut labels: Vec<_> =
            bounds.map(|it| Label::new(Address(it[0])..Address(it[1]), category::GC, "remembered set")).collect();
        let fiber = self.series.is_multicore().then(|| domain.pointer(v5::CURRENT_STACK));
        let stack = fiber.and_then(|fiber| Some(fiber..memory.pointer(fiber + crate::program::frames::HANDLER).ok()?));
        labels.extend(stack.map(|stack| Label::new(stack, category::THREAD_STACKS, "OCaml stack")));
        labels
    }
}

impl NativeFacts for Program {
    fn facts(&self) -> Facts {
        let mut facts = Facts::default();
        let domains = Domain::all(self).unwrap_or_default();
        if domains.is_empty() {
            return facts;
        }
        for domain in domains.iter().filter(|domain| domain.running) {
            facts.labels.push(Label::new(domain.minor_heap(), category::MANAGED_HEAP, "minor heap"));
            facts.labels.extend(self.domain_labels(domain));
        }
        // The lists change while the program runs, so a reading may fail.
        match (0..3).find_map(|_| major::parts(self, &domains).ok()) {
            Some(mut parts) => {
                parts.sort_unstable_by_key(|part| part.range.start);
                let runs = parts.chunk_by(|one, next| one.range.end == next.range.start);
                let ranges = runs.map(|run| run[0].range.start..run[run.len() - 1].range.end);
                facts.labels.extend(ranges.map(|range| Label::new(range, category::MANAGED_HEAP, "major heap")));
            }
            None => facts.notes.push("OCaml's major heap changed too fast to be listed: ask in a pause.".into()),
        }
        if let (Ok(start), Ok(end)) = (self.read("caml_minor_heaps_start"), self.read("caml_minor_heaps_end")) {
            let reserved = Address(start)..Address(end);
            facts.labels.push(Label::new(reserved, category::MANAGED_HEAP, "room for more minor heaps"));
        }
        facts.labels.retain(|label| !label.range.is_empty());
        facts
    }
}
