//! The roots of an isolate: those that V8's collector would visit, and the words of JavaScript's frames.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tospace_heap::{HeapError, RootSet};
use tospace_protocol::Root;
use tospace_symbols::Unwinder;
use tospace_target::{Address, Mapping, Memory, Registers, Target};

use super::View;
use crate::frames::Frames;
use crate::heap::Heap;
use crate::interpreter::{Cpu, Fault, Hook, Interpreter, VISITOR, virtual_method};
use crate::objects::pointer;

/// Enough for some tens of millions of handles.
const MOST_STEPS: u64 = 1 << 30;
const MOST_ROOTS: usize = 1 << 26;
const MOST_FRAMES: usize = 200_000;

/// The number of a `Root`, a slot and its word.
type Visited = (u64, Address, u64);

/// A `RootVisitor` that lists the slots that hold pointers.
fn visit(cpu: &mut Cpu, function: u64, visited: &mut Vec<Visited>) -> Result<Hook, Fault> {
    let (root, first) = (cpu.argument(1) & 0xff, cpu.argument(3));
    let end = match virtual_method(function) {
        Some(2) => cpu.argument(4),
        Some(3) => first.saturating_add(8),
        _ => return Ok(Hook::Enter),
    };
    if visited.len() as u64 + end.saturating_sub(first) / 8 > MOST_ROOTS as u64 {
        return Err(Fault::Endless);
    }
    for slot in (first..end).step_by(8) {
        let word = cpu.memory.word(slot)?;
        visited.extend(pointer(word).map(|_| (root, Address(slot), word)));
    }
    Ok(Hook::Skip)
}

impl View {
    pub(super) fn roots_of(&self, heap: &Heap, set: &mut RootSet) -> Result<(), HeapError> {
        if heap.collections.is_under_way() {
            set.completeness
                .lack(format_args!("the roots of the heap of {} are not listed during a collection", heap.name));
            return Ok(());
        }
        let (binary, isolate) = (&*self.layout.binary, &heap.isolate);
        let (functions, mut visited) = (&binary.functions, Vec::new());
        let mut interpreter = Interpreter::new(&binary.image, &*self.snapshot);
        if let Some(set_current) = functions.set_current_isolate {
            interpreter.call(set_current, &[isolate.address.0]).map_err(|fault| fault.explain("list the roots"))?;
        }
        let arguments = [isolate.heap.0, VISITOR, binary.release.skipped_roots];
        let listed = interpreter
            .call_with(functions.iterate_roots, &arguments, MOST_STEPS, |cpu, to| visit(cpu, to, &mut visited));
        if let Err(fault) = listed {
            set.completeness.lack(fault.explain("list all roots"));
        }
        // The thread's exception and context come before its frames, which V8 can walk only from a call into C++.
        let exact = visited.len();
        let _ = interpreter.call_with(functions.iterate_thread, &[isolate.address.0, VISITOR], 2000, |cpu, to| {
            if functions.frame_walk.contains(&Address(to)) { Ok(Hook::Finish) } else { visit(cpu, to, &mut visited) }
        });

        let (mut names, table) =
            (FxHashMap::default(), isolate.roots..isolate.roots + 8 * self.layout.root_names.len() as u64);
        let mut entries = 0u32..;
        for (index, (root, slot, word)) in
            visited.into_iter().enumerate().filter(|(_, (_, slot, _))| !table.contains(slot))
        {
            let (kind, name): &(Arc<str>, Arc<str>) = names.entry(root).or_insert_with(|| {
                let name = interpreter
                    .call(functions.root_name, &[root])
                    .ok()
                    .and_then(|name| self.snapshot.c_string(Address(name), 64).ok());
                let name = name.unwrap_or_default().trim_matches(['(', ')']).to_lowercase();
                let (kind, name) =
                    if name == "global handles" { ("global", "handle of Node's C++".into()) } else { ("v8", name) };
                (kind.into(), if &*heap.name == "main" { name } else { format!("{name} of {}", heap.name) }.into())
            });
            // The caches of the snapshot that Node starts from never grow. Under one name they would pass for a leak.
            let name = if name.contains("object cache") {
                format!("{name}, entry {}", entries.next().unwrap_or(0)).into()
            } else {
                name.clone()
            };
            let (kind, address) = (kind.clone(), Address(word & !3));
            // A handle to a backing store that `shift` has trimmed leads to filler until the next collection.
            // The optimising compiler registers its handles as strong roots.
            let is_local = ["handle scope", "strong roots", "identity map"].iter().any(|kind| name.starts_with(kind));
            let (conservative, thread) =
                (index >= exact || is_local && !self.is_object(address), is_local.then_some(heap.thread.0));
            set.roots.push(Root { kind, name, address, slot: Some(slot), thread, conservative, weak: false });
        }
        let (kind, words) = (Arc::<str>::from("v8"), self.snapshot.words(table.start, self.layout.root_names.len())?);
        for ((index, name), word) in (0..).zip(&self.layout.root_names).zip(words) {
            let (kind, name, slot) = (kind.clone(), (**name).into(), Some(table.start + 8 * index));
            set.roots.extend(pointer(word).map(|address| Root { kind, name, address, slot, ..Root::default() }));
        }
        self.stack_roots(heap, set)
    }

    /// C++ keeps its pointers in handles, so only the frames of generated code are scanned, and the registers if one runs.
    fn stack_roots(&self, heap: &Heap, set: &mut RootSet) -> Result<(), HeapError> {
        let Some(thread) = self.snapshot.threads().iter().find(|thread| thread.id == heap.thread) else {
            return Ok(());
        };
        let (frames, kind) = (Frames::new(self.layout.clone(), self.modules.clone()), Arc::<str>::from("stack"));
        let mut add = |name: &Arc<str>, slot, word: u64| {
            let address = pointer(word).filter(|&address| word % 8 == 1 && self.pages.holds(address));
            let root = |address| Root {
                kind: kind.clone(),
                name: name.clone(),
                address,
                slot,
                thread: Some(thread.id.0),
                conservative: true,
                weak: false,
            };
            set.roots.extend(address.map(root));
        };
        let mut scanned = thread.registers.sp();
        let mappings = self.snapshot.mappings().unwrap_or_default();
        let stack_end = Mapping::holding(&mappings, scanned).map_or(scanned, |stack| stack.range.end);
        let mut unwinder = Unwinder::new(&self.modules, thread, Some(&frames));
        let (mut is_innermost, mut is_outermost) = (true, false);
        for frame in unwinder.by_ref().take(MOST_FRAMES) {
            let end = frame.cfa.filter(|end| (scanned..=stack_end).contains(end));
            is_outermost = frame.cfa.is_none()
                && !frames.is_generated(frame.pc)
                && !self.layout.binary.module.range().contains(&frame.pc);
            let Some(end) = end else { break };
            if frames.is_generated(frame.pc) {
                let name =
                    format!("{} in {}", heap.name, frames.title(&frame).as_deref().unwrap_or("a builtin")).into();
                (0..)
                    .zip(self.snapshot.words(scanned, (end - scanned) as usize / 8)?)
                    .for_each(|(index, word)| add(&name, Some(scanned + 8 * index), word));
                if is_innermost {
                    thread.registers.general[..Registers::PC].iter().for_each(|&word| add(&name, None, word));
                }
            }
            (scanned, is_innermost) = (end, false);
        }
        // What could not be unwound is scanned whole. Past the last frame there is little.
        if !is_outermost && stack_end - scanned < 1 << 30 {
            let name = format!("the stack of {}", heap.name).into();
            let bytes = self.snapshot.bytes_up_to(scanned, (stack_end - scanned) as usize);
            (0..)
                .zip(tospace_target::words_in(&bytes))
                .for_each(|(index, word)| add(&name, Some(scanned + 8 * index), word));
        }
        Ok(())
    }
}
