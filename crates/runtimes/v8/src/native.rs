//! V8's part in the census of native memory.

use std::ops::Range;

use tospace_native::{Facts, GeneratedCode, Label, NativeFacts, category};
use tospace_protocol::Frame;
use tospace_target::{Address, Mapping, PAGE, Snapshot, Target};

use crate::frames::{JAVASCRIPT, UNNAMED};
use crate::heap::{Isolate, registered, spaces};
use crate::objects::is_library_function;
use crate::program::Program;

/// The dispatch table reserves this much, in entries of 16 bytes.
const DISPATCH_TABLE_SIZE: u64 = 256 << 20;

/// The mappings around `address` that follow each other with no gap, and that `belongs` holds of.
fn run_around(mappings: &[Mapping], address: Address, belongs: impl Fn(&Mapping) -> bool) -> Option<Range<Address>> {
    let runs = mappings.chunk_by(|one, next| one.range.end == next.range.start && belongs(one) && belongs(next));
    runs.map(|run| run[0].range.start..run[run.len() - 1].range.end).find(|run| run.contains(&address))
}

impl NativeFacts for Program {
    fn facts(&self) -> Facts {
        let (mut facts, binary) = (Facts::default(), &*self.binary);
        let Ok(Some(layout)) = self.layout() else { return facts };
        let memory = Snapshot::new(self.modules.target().clone(), Vec::new());
        let mappings = memory.mappings().unwrap_or_default();
        for address in registered(binary, &*memory).unwrap_or_default() {
            let isolate = Isolate::at(address, layout.offsets);
            // The pages of a running process change, and a list that is being changed may not hold together.
            let Some(spaces) = (0..3).find_map(|_| spaces(binary, &**self.modules.target(), &isolate).ok()) else {
                facts
                    .notes
                    .push(format!("the pages of the isolate at {address} could not be listed, and are unaccounted"));
                continue;
            };
            for space in spaces {
                let category = if space.name.starts_with("code") { category::CODE } else { category::MANAGED_HEAP };
                let pages =
                    space.pages.iter().map(|(_, page)| page.start()..Address(page.area.end.0.next_multiple_of(PAGE)));
                facts.labels.extend(pages.map(|range| Label::new(range, category, space.name)));
                let first_code = space.pages.first().filter(|_| space.name == "code_space");
                let is_for_code =
                    |it: &Mapping| it.executable && it.path.is_none() || !it.readable && it.path.is_none();
                let reserved = first_code.and_then(|(_, page)| run_around(&mappings, page.area.start, is_for_code));
                facts.fallbacks.extend(reserved.map(|range| Label::new(range, category::CODE, "code range")));
            }
            let table = layout.dispatch_table(&*memory, &isolate).ok();
            facts.fallbacks.extend(
                table.map(|table| Label::new(table..table + DISPATCH_TABLE_SIZE, category::CODE, "dispatch table")),
            );
        }
        facts
    }

    fn is_library_frame(&self, frame: &Frame) -> bool {
        match (frame.module.as_deref(), frame.function.as_deref()) {
            (Some(JAVASCRIPT), Some(title)) => title == UNNAMED || is_library_function(title),
            (module, _) => module == Some(self.binary.module.name()),
        }
    }

    fn generated_code(&self) -> Option<&dyn GeneratedCode> {
        Some(self)
    }
}
