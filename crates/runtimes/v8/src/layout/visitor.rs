//! Asks V8's own functions for the size and the slots of one object.

use std::ops::Range;

use tospace_heap::{EdgeKind, Slots};
use tospace_target::Address;

use crate::binary::Binary;
use crate::interpreter::{Cpu, Fault, Hook, Interpreter, SPARE, VISITOR, virtual_method};

/// Where an object is made up: far enough into a zeroed page to be past its header.
pub const MADE_UP: Address = Address(SPARE + 0x10000);
/// Holds `this` for the members of `HeapObject`.
const THIS: u64 = SPARE + 0x8000;

/// What V8 says of one object.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Body {
    pub size: u64,
    /// Without the map word. Neighbours of one kind are joined.
    pub slots: Vec<Slots>,
    /// The offset of a handle into the dispatch table.
    pub dispatch_handle: Option<u64>,
}

/// The parts of the object that the last call read, apart from its map word.
pub fn fields_read(interpreter: &Interpreter) -> Vec<Range<u64>> {
    interpreter.cpu.memory.reads().iter().filter(|read| read.start >= 8).cloned().collect()
}

/// Starts a record for [`fields_read`].
pub fn size(binary: &Binary, interpreter: &mut Interpreter, object: Address, map: u64) -> Result<u64, Fault> {
    interpreter.cpu.memory.set_word(THIS, (object + 1).0)?;
    interpreter.cpu.memory.watch(object.0..object.0.saturating_add(1 << 20));
    Ok(u64::from(interpreter.call(binary.functions.size_from_map, &[THIS, map])? as u32))
}

pub fn body(binary: &Binary, interpreter: &mut Interpreter, object: Address, map: u64) -> Result<Body, Fault> {
    let mut body = Body { size: size(binary, interpreter, object, map)?, ..Body::default() };
    let release = &binary.release;
    let visit = |cpu: &mut Cpu, function| {
        let (first, end) = (cpu.argument(2), cpu.argument(3));
        let (count, kind) = match virtual_method(function) {
            Some(2 | 3) => (end.saturating_sub(first) / 8, EdgeKind::Strong),
            Some(5) => (end.saturating_sub(first) / 8, EdgeKind::Weak),
            Some(4 | 6 | 7) => (1, EdgeKind::Strong),
            Some(8) => (1, EdgeKind::Weak),
            Some(method) if release.visit_protected.contains(&method) => (1, EdgeKind::Strong),
            Some(method) if release.visit_dispatch_entry == Some(method) => {
                body.dispatch_handle =
                    cpu.memory.reads().iter().rfind(|read| read.end - read.start == 4).map(|read| read.start);
                return Ok(Hook::Skip);
            }
            _ => return Ok(Hook::Enter),
        };
        let offset = first.wrapping_sub(object.0);
        match body.slots.last_mut() {
            _ if count == 0 || offset < 8 || offset >= body.size => {}
            Some(last) if last.kind == kind && last.offset + 8 * last.count == offset => {
                last.count = last.count.saturating_add(count).min(body.size / 8)
            }
            _ => body.slots.push(Slots { offset, count: count.min(body.size / 8), kind }),
        }
        Ok(Hook::Skip)
    };
    // Without a sandbox the isolate goes unused. So does the base of the cage, without pointer compression.
    let arguments = if release.node < 24 { [THIS, VISITOR, 0] } else { [SPARE, (object + 1).0, VISITOR] };
    interpreter.call_with(binary.functions.visit_object, &arguments, 10 << 20, visit)?;
    Ok(body)
}
