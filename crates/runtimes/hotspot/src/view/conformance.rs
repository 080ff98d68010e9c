//! Checks a JDK that is not in the table of releases against its own heap.
//!
//! Each check compares what is read at an unexported offset with a second record of the same fact.

use tospace_heap::{CellKind, HeapError, holding};
use tospace_protocol::{Address, Completeness};

use super::View;
use super::decoder::CellDecoder;
use crate::layout::classes::Form;
use crate::layout::fields::Basic;
use crate::vm::releases::Release;
use crate::{Result, damaged};

/// How many of the loaded classes are checked. Each costs some tens of reads.
const SAMPLE: usize = 2000;

impl View {
    /// Refuses the JVM if its heap is not laid out as the nearest release's is.
    pub fn check_conformance(&self) -> Result<()> {
        self.check_classes().and_then(|()| self.check_buffers()).map_err(|error| {
            let (major, nearest, known) = (self.heap.vm.major, self.heap.vm.release.major, Release::known());
            HeapError::Unsupported(format!(
                "the heap of JDK {major} does not read as that of JDK {nearest} does ({error}): {known}"
            ))
        })
    }

    /// Nothing else records where G1's bitmap takes the place of headers. While it does so nowhere, nothing rests on it.
    pub fn unchecked_marks(&self) -> Completeness {
        match self.areas.iter().any(|area| area.parsable > area.range.start) {
            true => self.heap.vm.unless_known("G1's marks of what is garbage"),
            false => Completeness::COMPLETE,
        }
    }

    fn check_classes(&self) -> Result<()> {
        let (classes, mut decoder, mut checked) = (&self.heap.classes, CellDecoder::new(self), 0);
        let loaded = classes.loaded()?;
        for &klass in loaded.iter().step_by(loaded.len().div_ceil(SAMPLE).max(1)) {
            let (true, Some(mirror)) = (classes.is_loaded(klass)?, classes.mirror(klass)?) else { continue };
            let class = classes.read(klass)?;
            let wrong = |what| Err(damaged(klass, format!("{what} of {}", class.name)));
            let is_mirror = |kind| matches!(kind, CellKind::Object(id) if classes.by_id(id).form == Form::Mirror);
            if !decoder.cell_at(mirror).is_ok_and(|cell| is_mirror(cell.kind))
                || self.heap.vm.memory().pointer(mirror + classes.layout.mirrored_klass)? != klass
            {
                return wrong("no java.lang.Class leads back to the record");
            }
            let width = u64::from(classes.layout.pointers.width);
            let mapped = classes.slots(&class)?.iter().flat_map(|run| (0..run.count).map(|it| run.offset + it * width));
            let declared = classes.fields(&class)?.iter().filter(|field| field.basic == Basic::Reference);
            let (mut mapped, mut declared) = (Vec::from_iter(mapped), Vec::from_iter(declared.map(|it| it.offset)));
            mapped.sort_unstable();
            declared.sort_unstable();
            // Only its subclasses have instances, and are marked as references.
            if mapped != declared && &*class.name != "java.lang.ref.Reference" {
                return wrong("the map of references differs from the fields");
            }
            checked += 1;
        }
        if checked == 0 { Err(damaged(self.heap.address, "no class is loaded")) } else { Ok(()) }
    }

    /// A thread's buffer ends at the top of its area, at the next buffer, or at an object.
    fn check_buffers(&self) -> Result<()> {
        let (threads, mut decoder) = (self.java_threads()?, CellDecoder::new(self));
        // A running thread may have taken the memory after a buffer, and written nothing there yet.
        let is_still = threads.iter().all(|java| !java.is_running());
        let starts_buffer = |address: Address| threads.iter().any(|java| java.tlab.start == address);
        for java in threads.iter().filter(|java| !java.is_running() && !java.tlab.start.is_null()) {
            let end = java.tlab_end;
            let top = holding(&self.areas, java.tlab.start, |area| &area.range).map_or(Address::NULL, |area| area.top);
            let is_boundary = end == top || starts_buffer(end) || !is_still || decoder.cell_at(end).is_ok();
            if !(java.tlab.end..=top).contains(&end) || !is_boundary {
                return Err(damaged(end, "a thread's allocation buffer does not end here"));
            }
        }
        Ok(())
    }
}
