//! The code cache: which compiled method or stub is at an address, and what its compiler recorded for that place.

use std::ops::Range;
use std::sync::Arc;

use tospace_protocol::Address;
use tospace_target::PAGE;

use super::{Frames, Scope, oop_maps};
use crate::layout::WORD;
use crate::vm::stream::Stream;
use crate::vm::{Vm, uint_in};
use crate::{Result, damaged};

/// Bounds each table of one compiled method.
const MOST_TABLE_BYTES: u64 = 16 << 20;
const MOST_INLINED: usize = 256;
const FREE_SEGMENT: u8 = 0xff;

#[derive(Clone)]
pub enum Code {
    Interpreter,
    /// Where Java returns to the stub by which the JVM calls it.
    Entry,
    Compiled(Arc<Compiled>),
}

/// One place in a compiled method or a stub.
pub struct Compiled {
    pub name: String,
    pub frame_bytes: u64,
    /// False before the code has built its frame.
    pub is_framed: bool,
    /// Inlined methods first. A stub has none.
    pub scopes: Vec<Scope>,
    /// Where the frame's references are, if a collection can happen here.
    pub references: Option<Vec<Location>>,
    /// True for a stub that resolves a call: the arguments of that call are in no map.
    pub holds_arguments: bool,
    /// For each scope, the list of its monitors if it has any.
    pub monitors: Vec<Option<Address>>,
    /// The method's table of objects.
    pub constants: Address,
    /// At a handler of deoptimisation: where in the frame its own pc is.
    pub original_pc: Option<u64>,
}

impl Compiled {
    /// Where in its frame a stub has saved one of its caller's registers.
    pub fn saved(&self, register: u32) -> Option<u64> {
        self.references.iter().flatten().find_map(|&location| match location {
            Location::Saved { offset, number } if number == register => Some(offset),
            _ => None,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    Stack {
        offset: u64,
        is_narrow: bool,
    },
    /// By the JVM's numbering, which counts halves of registers.
    Register {
        number: u32,
        is_narrow: bool,
    },
    /// No reference of its own: a stub has saved one of its caller's registers at this offset.
    Saved {
        offset: u64,
        number: u32,
    },
}

struct CodeHeap {
    range: Range<Address>,
    /// A byte for each segment: how many segments back to look for the start of its block.
    map: Address,
    segment_shift: u32,
}

pub struct CodeCache {
    heaps: Vec<CodeHeap>,
    interpreter: Range<Address>,
    entry_return: Address,
}

impl CodeCache {
    pub fn read(vm: &Vm) -> Result<Self> {
        let heap = |heap: u64| {
            let (heap, low) = (Address(heap), "VirtualSpace::_low_boundary");
            let memory = heap + vm.offset("CodeHeap::_memory")?;
            Ok(CodeHeap {
                range: vm.pointer(memory, low)?..vm.pointer(memory, "VirtualSpace::_high_boundary")?,
                map: vm.pointer(heap + vm.offset("CodeHeap::_segmap")?, low)?,
                segment_shift: vm.int(heap, "CodeHeap::_log2_segment_size")? % 32,
            })
        };
        let heaps = if vm.has("CodeCache::_heap") {
            vec![vm.static_pointer("CodeCache::_heap")?.0]
        } else {
            let list = vm.static_pointer("CodeCache::_heaps")?;
            let count = vm.int(list, "GrowableArrayBase::_len")?.min(8) as usize;
            vm.memory().words(vm.pointer(list, "GrowableArray<int>::_data")?, count)?
        };
        let queue = vm.static_pointer("AbstractInterpreter::_code")?;
        let start = vm.pointer(queue, "StubQueue::_stub_buffer")?;
        Ok(Self {
            heaps: heaps.into_iter().map(heap).collect::<Result<_>>()?,
            interpreter: start..start + vm.int(queue, "StubQueue::_buffer_limit")?.into(),
            entry_return: vm.static_pointer("StubRoutines::_call_stub_return_address")?,
        })
    }

    pub fn contains(&self, pc: Address) -> bool {
        self.heaps.iter().any(|heap| heap.range.contains(&pc))
    }

    /// What each code heap has reserved, and its map of segments.
    pub fn reservations(&self) -> impl Iterator<Item = [Range<Address>; 2]> {
        self.heaps.iter().map(|heap| {
            let segments = (heap.range.end - heap.range.start) >> heap.segment_shift;
            [heap.range.clone(), heap.map..heap.map + segments.checked_next_multiple_of(PAGE).unwrap_or(0)]
        })
    }

    /// The `CodeBlob` around an address.
    fn blob_at(&self, vm: &Vm, pc: Address) -> Result<Option<Address>> {
        let Some(heap) = self.heaps.iter().find(|heap| heap.range.contains(&pc)) else { return Ok(None) };
        let mut segment = (pc - heap.range.start) >> heap.segment_shift;
        loop {
            match vm.memory().u8(heap.map + segment)? {
                0 => break,
                back if back == FREE_SEGMENT || u64::from(back) > segment => return Ok(None),
                back => segment -= u64::from(back),
            }
        }
        let block = heap.range.start + (segment << heap.segment_shift);
        let is_used = vm.memory().u8(block + vm.offset("HeapBlock::Header::_used")?)? != 0;
        Ok(is_used.then_some(block + vm.size_of("HeapBlock")?))
    }
}

/// Where a compiled method keeps what it knows of its scopes.
struct DebugTables {
    places: Range<Address>,
    scopes: Address,
    metadata: Address,
    constants: Address,
    deoptimisation_handlers: [Address; 2],
}

impl DebugTables {
    fn of(vm: &Vm, blob: Address) -> Result<Self> {
        let from = |base: Address, field| vm.int(blob, field).map(|offset| base + offset.into());
        if !vm.has("nmethod::_immutable_data") {
            // JDK 8 has offsets where its successors have pointers.
            let either = |pointer, offset| if vm.has(pointer) { vm.pointer(blob, pointer) } else { from(blob, offset) };
            return Ok(Self {
                places: from(blob, "nmethod::_scopes_pcs_offset")?..from(blob, "nmethod::_dependencies_offset")?,
                scopes: either("CompiledMethod::_scopes_data_begin", "nmethod::_scopes_data_offset")?,
                metadata: from(blob, "nmethod::_metadata_offset")?,
                constants: from(blob, "nmethod::_oops_offset")?,
                deoptimisation_handlers: [
                    either("CompiledMethod::_deopt_handler_begin", "nmethod::_deoptimize_offset")?,
                    either("CompiledMethod::_deopt_mh_handler_begin", "nmethod::_deoptimize_mh_offset")?,
                ],
            });
        }
        let data = vm.pointer(blob, "nmethod::_immutable_data")?;
        let scopes = from(data, "nmethod::_scopes_data_offset")?;
        let metadata = from(vm.pointer(blob, "CodeBlob::_mutable_data")?, "CodeBlob::_relocation_size")?;
        Ok(Self {
            places: from(data, "nmethod::_scopes_pcs_offset")?..scopes,
            scopes,
            metadata,
            constants: from(blob, "CodeBlob::_data_offset")?,
            // Newer JDKs have one handler for all calls.
            deoptimisation_handlers: ["nmethod::_deopt_handler_offset", "nmethod::_deopt_mh_handler_offset"]
                .map(|field| from(blob, field).unwrap_or_default()),
        })
    }
}

pub(super) fn table(vm: &Vm, start: Address, bytes: u64) -> Result<Vec<u8>> {
    if bytes > MOST_TABLE_BYTES {
        return Err(damaged(start, format!("a table of compiled code claims {bytes} bytes")));
    }
    Ok(vm.memory().bytes(start, bytes as usize)?)
}

impl Frames {
    pub(super) fn read_code(&self, pc: Address) -> Result<Option<Code>> {
        let vm = &self.classes.vm;
        if self.cache.interpreter.contains(&pc) {
            return Ok(Some(Code::Interpreter));
        } else if pc == self.cache.entry_return {
            return Ok(Some(Code::Entry));
        }
        let Some(blob) = self.cache.blob_at(vm, pc)? else { return Ok(None) };
        let start = match vm.has("CodeBlob::_code_begin") {
            true => vm.pointer(blob, "CodeBlob::_code_begin")?,
            false => blob + vm.int(blob, "CodeBlob::_code_offset")?.into(),
        };
        let (offset, name) = (pc - start, vm.memory().c_string(vm.pointer(blob, "CodeBlob::_name")?, 80)?);
        let framed_from = vm.int(blob, "CodeBlob::_frame_complete_offset")? as i16;
        // Only a `RuntimeStub` has the field. The other kinds with maps are methods, or named for their class.
        let is_runtime_stub = !name.ends_with("nmethod") && !name.ends_with("Blob");
        let flag = blob + vm.offset("CodeBlob::_caller_must_gc_arguments")?;
        let tables = name.ends_with("nmethod").then(|| DebugTables::of(vm, blob)).transpose()?;
        let scopes = tables.as_ref().map(|tables| self.scopes(blob, tables, offset)).transpose()?;
        let (scopes, monitors) = scopes.into_iter().flatten().unzip();
        let is_deoptimised = tables.as_ref().is_some_and(|tables| tables.deoptimisation_handlers.contains(&pc));
        Ok(Some(Code::Compiled(Arc::new(Compiled {
            holds_arguments: is_runtime_stub && vm.memory().u8(flag)? != 0,
            frame_bytes: u64::from(vm.int(blob, "CodeBlob::_frame_size")?) * WORD,
            is_framed: offset as i64 >= framed_from.into(),
            scopes,
            monitors,
            constants: tables.map_or(Address::NULL, |tables| tables.constants),
            original_pc: is_deoptimised.then(|| vm.int(blob, "nmethod::_orig_pc_offset").map(u64::from)).transpose()?,
            references: oop_maps::references(vm, vm.pointer(blob, "CodeBlob::_oop_maps")?, offset)?,
            name,
        }))))
    }

    /// The scopes at an offset, and their lists of monitors. Between the places that have a record, only the outermost method is certain.
    fn scopes(&self, blob: Address, tables: &DebugTables, offset: u64) -> Result<Vec<(Scope, Option<Address>)>> {
        let vm = &self.classes.vm;
        let (at, record) = (vm.offset("PcDesc::_pc_offset")?, vm.offset("PcDesc::_scope_decode_offset")?);
        let places = table(vm, tables.places.start, tables.places.end - tables.places.start)?;
        let place = places.chunks_exact(vm.size_of("PcDesc")?.max(1) as usize).find(|it| uint_in(it, at, 4) == offset);
        let (mut next, mut scopes) = (place.map_or(0, |place| uint_in(place, record, 4)), Vec::new());
        while next != 0 && scopes.len() < MOST_INLINED {
            let bytes = vm.memory().bytes_up_to(tables.scopes + next, 30);
            let mut stream = Stream::new(&bytes, vm.release.stream_bias);
            let [Some(caller), Some(method), Some(index), _locals, _operands, Some(monitors)] =
                [(); 6].map(|()| stream.unsigned())
            else {
                return Err(damaged(tables.scopes + next, "a scope is cut short"));
            };
            // Both count from 1. The index 0 is the method's entry.
            let method = self.method(self.word(tables.metadata, i64::from(method) - 1)?)?;
            let monitors = (monitors != 0).then_some(tables.scopes + monitors.into());
            scopes.push((Scope { method, index: Some(index.saturating_sub(1)) }, monitors));
            next = caller.into();
        }
        if scopes.is_empty() {
            scopes.push((Scope { method: self.method(vm.pointer(blob, "nmethod::_method")?)?, index: None }, None));
        }
        Ok(scopes)
    }
}
