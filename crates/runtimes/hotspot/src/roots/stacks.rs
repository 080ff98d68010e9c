//! What each Java thread holds: its frames' references and its JNI handles.
//!
//! A thread that has left Java code did so where a collection could happen, so its Java frames are read exactly. What no
//! map covers is scanned conservatively: the innermost frame of a thread in Java code, the interpreter's operands, the
//! frames of some stubs, and those of the JVM's own code while it runs. Each word that is scanned may be stale, and lead
//! to garbage or to what is left of an object that has moved, so as few are scanned as can be.

use std::ops::Range;
use std::sync::Arc;

use tospace_heap::{Encoding, HeapView};
use tospace_protocol::{Address, Root};
use tospace_target::Registers;

use super::{kind, root};
use crate::Result;
use crate::frames::{Code, Compiled, FramePosition, Frames, Live, Location, Scope};
use crate::layout::WORD;
use crate::layout::barrier::StackColours;
use crate::threads::{self, JavaThread, State};
use crate::view::View;
use crate::vm::arch::{JAVA_ARGUMENTS, frame};
use crate::vm::uint_in;

const MOST_STACK_BYTES: u64 = 1 << 30;
/// The stub that a thread enters from a safepoint poll in compiled code.
const SAFEPOINT_STUB: &str = "SafepointBlob";
/// `rax`, as the maps of compiled frames number it.
const RESULT_NUMBER: u32 = 0;
/// Fields of a thread that hold a reference for a moment. Not every JDK exports each.
const THREAD_FIELDS: [&str; 3] =
    ["ThreadShadow::_pending_exception", "JavaThread::_vm_result", "JavaThread::_exception_oop"];

#[derive(Default)]
pub struct ThreadRoots {
    /// Its `java.lang.Thread`.
    pub object: Option<Address>,
    /// Innermost first, as far as they could be read.
    pub scopes: Vec<Scope>,
    /// Each with the index of its scope, if it lies in a frame.
    pub roots: Vec<(Option<usize>, Root)>,
    /// The first `JNIHandleBlock` of each of its calls into native code.
    pub handle_chains: Vec<Address>,
}

impl View {
    pub fn thread_roots(&self) -> Result<Vec<ThreadRoots>> {
        let frames = self.frames()?;
        let threads = threads::addresses(&self.heap.vm)?.into_iter().zip(self.java_threads()?);
        threads.map(|(owner, java)| Reader::new(self, frames, owner, java)?.read(owner, java)).collect()
    }
}

/// Reads one thread.
struct Reader<'a> {
    view: &'a View,
    frames: &'a Frames,
    id: Option<u32>,
    thread_name: Arc<str>,
    /// The part of the stack that is in use, and its bytes.
    stack: Range<Address>,
    bytes: Vec<u8>,
    /// The name and the scope of the roots being found.
    name: Arc<str>,
    scope: Option<usize>,
    /// The stub that the next frame has called, which has saved that frame's registers.
    stub: Option<(Arc<Compiled>, FramePosition)>,
    colours: StackColours,
    /// A place in the frame that the one being read has called; null for the innermost. None while frames are not told apart.
    callee: Option<Address>,
    /// The words of arguments that the frame being read has passed to a compiled method.
    passed: u64,
    /// True if the frames were found from the registers of a running thread. None of their roots is then certain.
    is_interrupted: bool,
    found: ThreadRoots,
}

impl<'a> Reader<'a> {
    fn new(view: &'a View, frames: &'a Frames, owner: Address, java: &JavaThread) -> Result<Self> {
        let (vm, id) = (&view.heap.vm, java.thread.map(|thread| thread.id.0));
        let object = view.heap.classes.in_handle(vm.slot(owner, "JavaThread::_threadObj")?)?;
        let name = object.and_then(|object| view.text(&view.member_object(object, "name")?, 100).ok()?);
        let name: Arc<str> = format!("thread {}", name.unwrap_or_else(|| owner.to_string())).into();
        let base = vm.pointer(owner, "JavaThread::_stack_base")?;
        let last_frame = vm.pointer(owner + vm.offset("JavaThread::_anchor")?, "JavaFrameAnchor::_last_Java_sp")?;
        let top = match java.thread {
            Some(thread) if java.is_running() => (thread.registers.sp() - Registers::RED_ZONE).0 & !(WORD - 1),
            // The return address into the last frame lies just below it.
            _ => last_frame.0.checked_sub(WORD).unwrap_or(base.0),
        };
        let bytes = vm.memory().bytes_up_to(Address(top), base.0.saturating_sub(top).min(MOST_STACK_BYTES) as usize);
        let (stack, found) =
            (Address(top)..Address(top) + bytes.len() as u64, ThreadRoots { object, ..Default::default() });
        let (thread_name, colours, callee) =
            (name.clone(), view.heap.classes.stack_colours(owner)?, Some(Address::NULL));
        let (scope, stub, passed, is_interrupted) = Default::default();
        Ok(Self {
            view,
            frames,
            id,
            thread_name,
            stack,
            bytes,
            name,
            scope,
            stub,
            colours,
            callee,
            passed,
            is_interrupted,
            found,
        })
    }

    fn read(mut self, owner: Address, java: &JavaThread) -> Result<ThreadRoots> {
        let vm = &self.view.heap.vm;
        if let Some(object) = self.found.object {
            self.push(kind::THREAD, object, None, false);
        }
        self.add_jni_handles(vm.pointer(owner, "JavaThread::_active_handles")?, java.is_running())?;
        for slot in THREAD_FIELDS.iter().filter_map(|field| Some(owner + vm.offset(field).ok()?)) {
            self.add(kind::VM, vm.memory().pointer(slot)?, Some(slot), true);
        }
        let mut innermost =
            self.frames.anchored(owner + vm.offset("JavaThread::_anchor")?)?.filter(|_| java.state != State::Java);
        // The frames of a barrier's code lead to old and unfinished copies, which a trace would take for objects.
        let is_skipped = innermost.is_some() && self.view.heap.classes.barrier().is_some();
        if let Some(thread) = java.thread.filter(|_| matches!(java.state, State::Java | State::Vm) && !is_skipped) {
            let caller = (java.state == State::Java).then(|| self.scan_interrupted(&thread.registers)).flatten();
            if caller.is_none() {
                self.scan_registers(&thread.registers, None);
                self.scan(self.stack.start..innermost.map_or(self.stack.end, |frame| frame.sp), true);
            }
            innermost = caller.or(innermost);
        }
        if let Some(innermost) = innermost {
            let unread = self.walk(innermost);
            (self.name, self.scope, self.callee) = (self.thread_name.clone(), None, None);
            self.scan_stub();
            self.scan(unread..self.stack.end, true);
        }
        Ok(self.found)
    }

    fn scan_registers(&mut self, registers: &Registers, live: Option<&Live>) {
        for (index, value) in registers.general.into_iter().enumerate() {
            if live.is_none_or(|live| live.has_register(index)) {
                self.add(kind::STACK, Address(value), None, true);
                self.add(kind::STACK, self.decode(value & 0xffff_ffff, true), None, true);
            }
        }
        self.callee = None;
    }

    /// Scans the frame of a method that was stopped anywhere, and gives its caller, if the frame can be told from the rest.
    fn scan_interrupted(&mut self, registers: &Registers) -> Option<FramePosition> {
        let fp = Address(registers.general[Registers::FRAME_POINTER]);
        let at = FramePosition { pc: registers.pc(), sp: registers.sp(), fp };
        let code = self.frames.code_at(at.pc)?;
        let (scopes, passed) = match &code {
            // While the interpreter builds a frame, `fp` is that of an outer one, and the scan reaches further.
            Code::Interpreter if at.fp > at.sp => (vec![self.frames.interpreted(at.fp).ok()?], 0),
            Code::Compiled(compiled) if compiled.is_framed => {
                (compiled.scopes.clone(), compiled.scopes.last()?.method.argument_words)
            }
            _ => return None,
        };
        let caller =
            self.frames.caller_of_interrupted(&code, at).filter(|it| it.sp > at.sp && self.stack.contains(&it.sp))?;
        // A stale word matters most to a trace, which has no other record of where objects are.
        let is_whole = matches!(&code, Code::Compiled(compiled) if at.sp + compiled.frame_bytes == caller.sp);
        let live =
            (is_whole && self.view.heap.classes.barrier().is_some()).then(|| Live::at(self.frames, at.pc)).flatten();
        self.scan_registers(registers, live.as_ref());
        self.enter(&scopes);
        for offset in (0..caller.sp - at.sp).step_by(WORD as usize) {
            if live.as_ref().is_none_or(|live| live.has_slot(offset)) {
                self.scan(at.sp + offset..at.sp + offset + WORD, true);
            }
        }
        // Arguments that do not fit in registers lie in the caller's frame, and in no map of the caller's.
        self.scan(caller.sp..caller.sp + passed.saturating_sub(JAVA_ARGUMENTS.len() as u64) * WORD, true);
        (self.passed, self.is_interrupted) = (passed, true);
        Some(caller)
    }

    /// Adds a word of the frame being read. If its colour is in doubt, so is each object that it could lead to.
    fn add(&mut self, kind: &str, word: Address, slot: Option<Address>, conservative: bool) {
        let classes = &self.view.heap.classes;
        if classes.barrier().is_none() {
            return self.push(kind, word, slot, conservative);
        }
        let resolve = |colour| classes.in_frame(word, colour);
        let mut objects: Vec<_> = match self.callee {
            Some(callee) => self.colours.beyond(callee).map(resolve).collect(),
            None => self.colours.around(slot.unwrap_or(self.stack.end)).map(resolve).collect(),
        };
        objects.sort_unstable();
        objects.dedup();
        objects.iter().for_each(|&object| self.push(kind, object, slot, conservative || objects.len() > 1));
    }

    fn push(&mut self, kind: &str, address: Address, slot: Option<Address>, conservative: bool) {
        let conservative = conservative || self.is_interrupted;
        // Compiled code keeps the heap's base where a null compressed reference was decoded.
        let is_null = address.is_null() || address.0 == self.view.shape().pointers.base;
        if !is_null && (!conservative || self.view.heap.reserved.contains(&address)) {
            let root = Root { thread: self.id, conservative, ..root(kind, &self.name, address, slot) };
            self.found.roots.push((self.scope, root));
        }
    }

    fn decode(&self, bits: u64, is_narrow: bool) -> Address {
        if is_narrow { self.view.shape().pointers } else { Encoding::PLAIN }.decode(bits).unwrap_or_default()
    }

    /// Zero outside the stack.
    fn load(&self, slot: Address, width: usize) -> u64 {
        uint_in(&self.bytes, slot - self.stack.start, width)
    }

    fn add_slot(&mut self, slot: Address, is_narrow: bool, conservative: bool) {
        let address = self.decode(self.load(slot, if is_narrow { 4 } else { 8 }), is_narrow);
        self.add(kind::STACK, address, Some(slot), conservative);
    }

    /// Takes every word of a range for a reference, and with `narrow` every half word too.
    fn scan(&mut self, range: Range<Address>, narrow: bool) {
        let narrow = narrow && self.view.shape().pointers.width == 4;
        for slot in (range.start.max(self.stack.start).0..range.end.min(self.stack.end).0).step_by(8).map(Address) {
            self.add_slot(slot, false, true);
            // With no shift and no base, a whole reference is also a narrow one.
            let is_same = self.decode(self.load(slot, 4), true).0 == self.load(slot, 8);
            for half in [slot, slot + 4].into_iter().skip(is_same.into()).filter(|_| narrow) {
                self.add_slot(half, true, true);
            }
        }
    }

    fn add_jni_handles(&mut self, block: Address, conservative: bool) -> Result<()> {
        self.found.handle_chains.push(block);
        for (slot, value) in self.view.jni_handles(block)? {
            self.add(kind::JNI_LOCAL, value, Some(slot), conservative);
        }
        Ok(())
    }

    /// Reads frames from the innermost outwards, and gives the start of the stack that it could not read.
    fn walk(&mut self, innermost: FramePosition) -> Address {
        let (mut next, mut read_to) = (Some(innermost), innermost.sp);
        self.callee = Some(if self.is_interrupted { innermost.sp - WORD } else { Address::NULL });
        while let Some(at) = next {
            let code = self.frames.code_at(at.pc).filter(|_| self.stack.contains(&at.sp));
            let Some(code) = code else { return read_to };
            next = match self.read_frame(&code, at, &mut read_to) {
                Ok(caller) if caller.is_some_and(|caller| caller.sp > at.sp) => caller,
                Ok(None) if matches!(code, Code::Entry) => None,
                _ => return at.sp,
            };
            self.callee = Some(at.sp);
        }
        self.stack.end
    }

    /// Gives the next Java frame. `read_to` is the end of what inner frames have covered: they share their arguments.
    fn read_frame(&mut self, code: &Code, at: FramePosition, read_to: &mut Address) -> Result<Option<FramePosition>> {
        if !matches!(code, Code::Compiled(_)) {
            self.scan_stub();
        }
        let passed = std::mem::take(&mut self.passed);
        match code {
            Code::Interpreter => {
                // A compiled method takes copies of its arguments, and the collector updates only those.
                let last_call = self.frames.frame_pointer_at(at.fp, frame::LAST_SP)?;
                let kept = if passed > 0 && last_call < at.fp { last_call + passed * WORD } else { at.sp };
                *read_to = self.read_interpreted(at.sp.max(kept).max(*read_to), at.fp)?;
            }
            Code::Compiled(compiled) => {
                self.read_compiled(compiled, at);
                let method = compiled.scopes.last().filter(|_| compiled.references.is_some());
                self.passed = method.map_or(0, |scope| scope.method.argument_words);
                *read_to = at.sp + compiled.frame_bytes;
            }
            Code::Entry => {
                // The call's wrapper keeps the frames and the JNI handles that the thread had before it.
                let wrapper = Address(self.load(at.fp.offset(frame::CALL_WRAPPER * 8), 8));
                (self.name, self.scope) = (self.thread_name.clone(), None);
                self.add_jni_handles(Address(self.load(wrapper + WORD, 8)), false)?;
                return self.frames.anchored(wrapper + self.view.heap.vm.offset("JavaCallWrapper::_anchor")?);
            }
        }
        self.frames.caller(code, at)
    }

    fn enter(&mut self, scopes: &[Scope]) {
        let Some(scope) = scopes.last() else { return };
        let (method, line) = (&scope.method, scope.line().map(|line| format!(":{line}")).unwrap_or_default());
        let source = method.source.as_ref().map(|source| format!("({source}{line})")).unwrap_or_default();
        self.name = format!("{}, {}.{}{source}", self.thread_name, method.holder.name, method.name).into();
        self.found.scopes.extend_from_slice(scopes);
        self.scope = Some(self.found.scopes.len() - 1);
    }

    /// Gives the end of the frame's locals.
    fn read_interpreted(&mut self, operands: Address, fp: Address) -> Result<Address> {
        let scope = self.frames.interpreted(fp)?;
        self.enter(std::slice::from_ref(&scope));
        let heap = &self.view.heap;
        // A native method has no operands, but room for the arguments of a C function, which it may never write. What it
        // locks is among its arguments, or is its class.
        if !scope.method.is_native {
            let (monitors, locked) = self.frames.monitor_slots(fp)?;
            self.scan(operands..monitors, false);
            locked.for_each(|slot| self.add_slot(slot, false, false));
        }
        if heap.vm.release.has_mirror_slot {
            self.add_slot(fp.offset(frame::MIRROR * 8), false, false);
        } else if let Some(mirror) = heap.classes.mirror(scope.method.holder.klass)? {
            self.push(kind::STACK, mirror, None, false);
        }
        let first = self.frames.frame_pointer_at(fp, frame::LOCALS)?;
        let count = scope.method.local_count() as u64;
        match scope.method.references_at(scope.index) {
            Some(locals) => locals.iter().for_each(|&local| self.add_slot(first - local as u64 * WORD, false, false)),
            None => self.scan(first + WORD - count * WORD..first + WORD, false),
        }
        Ok(first + WORD)
    }

    fn read_compiled(&mut self, compiled: &Arc<Compiled>, at: FramePosition) {
        self.enter(&compiled.scopes);
        let Some(references) = &compiled.references else {
            // A method that is being deoptimised has lost its place in the code, and with it its map.
            self.scan_stub();
            return self.scan_frame(compiled, at);
        };
        let stub = self.stub.take();
        let saved = |number| stub.as_ref().and_then(|(stub, at)| Some(at.sp + stub.saved(number)?));
        for &location in references {
            match location {
                Location::Stack { offset, is_narrow } => self.add_slot(at.sp + offset, is_narrow, false),
                Location::Register { number: frame::FRAME_POINTER_NUMBER, is_narrow } => {
                    let bits = if is_narrow { at.fp.0 & 0xffff_ffff } else { at.fp.0 };
                    self.add(kind::STACK, self.decode(bits, is_narrow), None, false);
                }
                // No other register survives a call, unless a stub has saved it.
                Location::Register { number, is_narrow } => {
                    saved(number).into_iter().for_each(|slot| self.add_slot(slot, is_narrow, false));
                }
                Location::Saved { .. } => {}
            }
        }
        if let Some((stub, stub_at)) = &stub {
            if stub.name == SAFEPOINT_STUB {
                // At a method's return, its result is in no map.
                saved(RESULT_NUMBER).into_iter().for_each(|slot| self.add_slot(slot, false, true));
            } else if stub.holds_arguments || stub.name.ends_with("Blob") {
                self.scan_frame(stub, *stub_at);
            }
        }
        self.stub = compiled.scopes.is_empty().then(|| (compiled.clone(), at));
    }

    /// Scans the last stub's frame, when its caller has no map to say which saved registers hold references.
    fn scan_stub(&mut self) {
        if let Some((stub, at)) = self.stub.take() {
            self.scan_frame(&stub, at);
        }
    }

    fn scan_frame(&mut self, compiled: &Compiled, at: FramePosition) {
        self.add(kind::STACK, at.fp, None, true);
        self.scan(at.sp..at.sp + compiled.frame_bytes, true);
    }
}
