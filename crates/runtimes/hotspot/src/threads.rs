//! Java threads: what each is doing, and its allocation buffer.

use std::ops::Range;

use tospace_heap::follow_list;
use tospace_protocol::Address;
use tospace_symbols::unwind;
use tospace_target::{Thread, ThreadId, words_in};

use crate::collectors::heap::Heap;
use crate::frames::{Code, CodeCache, Frames};
use crate::layout::WORD;
use crate::vm::arch::{self, ALLOCATION_CODE};
use crate::vm::{Vm, gather, pointer_in, uint_in};
use crate::{Result, damaged};

const MOST_THREADS: u32 = 1 << 20;
const CURRENT_OPERATION: &str = "_ZN8VMThread17_cur_vm_operationE";
/// Up to JDK 15, requests wait for the VM thread in a queue.
const OPERATION_QUEUE: &str = "_ZN8VMThread9_vm_queueE";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It runs interpreted or compiled code.
    Java,
    /// It runs the JVM's own code, which may be refilling its buffer or allocating outside it.
    Vm,
    /// Its collection is over. The VM thread may have allocated for it, and has left the header to it.
    AfterCollection,
    /// It reports that an allocation has failed, so it holds no new memory, and no reference outside a handle.
    OutOfMemory,
    Native,
    Blocked,
}

#[derive(Clone, Debug)]
pub struct JavaThread {
    pub state: State,
    /// The used part of its thread-local allocation buffer; empty if it has none.
    pub tlab: Range<Address>,
    /// The end of the unused part, which holds stale bytes.
    pub tlab_end: Address,
    /// The thread as the kernel knows it, if it has started.
    pub thread: Option<Thread>,
}

impl JavaThread {
    /// Whether it may be changing the heap.
    pub fn is_running(&self) -> bool {
        matches!(self.state, State::Java | State::Vm | State::AfterCollection)
    }

    /// The kernel's thread, if this one may be allocating in the JVM's own code.
    pub fn in_vm(&self) -> Option<Thread> {
        self.thread.filter(|_| matches!(self.state, State::Vm | State::AfterCollection))
    }
}

/// Matches the JVM's `Thread`s with the kernel's by their stacks, which holds in any PID namespace and in a core.
pub fn kernel_threads(vm: &Vm, owners: &[Address], threads: &[Thread]) -> Result<Vec<Option<Thread>>> {
    let field = |name| -> Result<_> {
        let offset = vm.offset(name)?;
        gather(vm.memory(), owners.iter().map(|&owner| owner + offset), 8)
    };
    let (bases, sizes) = (field("JavaThread::_stack_base")?, field("JavaThread::_stack_size")?);
    let mut threads: Vec<_> = threads.iter().collect();
    threads.sort_unstable_by_key(|thread| thread.registers.sp());
    let on_stack = |(base, size)| {
        let (base, size) = (pointer_in(base, 0), uint_in(size, 0, 8));
        let below = &threads[..threads.partition_point(|thread| thread.registers.sp() < base)];
        below.last().filter(|thread| base - thread.registers.sp() <= size).map(|&&thread| thread)
    };
    Ok(bases.chunks_exact(8).zip(sizes.chunks_exact(8)).map(on_stack).collect())
}

/// The thread that runs collections.
pub fn vm_thread(heap: &Heap, threads: &[Thread]) -> Result<Option<Thread>> {
    let owner = heap.vm.memory().pointer(heap.vm.symbol("_ZN8VMThread10_vm_threadE")?)?;
    Ok(kernel_threads(&heap.vm, &[owner], threads)?[0])
}

/// A thread's registers, and the words in the innermost `bytes` of its stack.
pub fn conservative_words(vm: &Vm, thread: &Thread, bytes: usize) -> Vec<u64> {
    let stack = vm.memory().bytes_up_to(thread.registers.sp(), bytes);
    words_in(&stack).chain(thread.registers.general).collect()
}

/// Whether a thread is in the JVM's handling of an `OutOfMemoryError`, which may dump the heap or abort the process.
/// It costs a backtrace of a thread that is in the JVM's own code.
pub fn reports_out_of_memory(vm: &Vm, java: &JavaThread) -> bool {
    let Some(thread) = java.in_vm() else { return false };
    // With no symbol table, only the C library's last frame shows.
    let reporter = if vm.library.has_symtab() { "_Z25report_java_out_of_memory" } else { "abort" };
    let is_reporter =
        |pc| vm.modules.at(pc).is_some_and(|it| it.symbol_at(pc).is_some_and(|it| it.name.starts_with(reporter)));
    unwind(&vm.modules, &thread, None).frames.iter().any(|frame| is_reporter(frame.site()))
}

/// The registers and stack words of a thread in the JVM's allocator, among which is any memory that it has taken.
pub fn allocator_words(vm: &Vm, java: &JavaThread) -> Vec<u64> {
    /// How much of a stack the allocator takes at most, with its wait for a collection.
    const DEPTH: u64 = 4096;
    let Some(thread) = java.in_vm() else {
        return Vec::new();
    };
    let is_allocator = |pc| {
        vm.library.symbol_at(pc).is_some_and(|it| vm.release.allocators.iter().any(|name| it.name.starts_with(name)))
    };
    let depth = if vm.library.has_symtab() {
        let frames = unwind(&vm.modules, &thread, None).frames;
        frames
            .iter()
            .find(|frame| is_allocator(frame.site()))
            .and_then(|frame| Some(frame.cfa? - thread.registers.sp()))
    } else {
        Some(DEPTH)
    };
    depth.map_or_else(Vec::new, |depth| conservative_words(vm, &thread, depth.min(DEPTH) as usize))
}

/// The JVM's `JavaThread`s.
pub fn addresses(vm: &Vm) -> Result<Vec<Address>> {
    if !vm.has("ThreadsSMRSupport::_java_thread_list") {
        let (newest, link) = (vm.static_pointer("Threads::_thread_list")?, vm.offset("JavaThread::_next")?);
        let threads = follow_list("the list of threads", newest, |thread| vm.memory().pointer(thread + link))?;
        return Ok(threads.into_iter().rev().collect());
    }
    let list = vm.static_pointer("ThreadsSMRSupport::_java_thread_list")?;
    match vm.int(list, "ThreadsList::_length")? {
        count @ ..MOST_THREADS => {
            let threads = vm.memory().words(vm.pointer(list, "ThreadsList::_threads")?, count as usize)?;
            Ok(threads.into_iter().map(Address).collect())
        }
        count => Err(damaged(list, format!("the JVM claims {count} threads"))),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Safepoint {
    None,
    Synchronizing,
    Synchronized,
}

/// Fails in a JVM with no symbol table.
pub fn safepoint(vm: &Vm) -> Result<Safepoint> {
    Ok(match vm.memory().u32(vm.symbol("_ZN20SafepointSynchronize6_stateE")?)? {
        1 => Safepoint::Synchronizing,
        2 => Safepoint::Synchronized,
        _ => Safepoint::None,
    })
}

/// What the VM thread has been asked to do, until it has told the requester that it is done; null if nothing.
fn requested_operation(vm: &Vm) -> Result<Address> {
    let memory = vm.memory();
    let Ok(queue) = vm.symbol(OPERATION_QUEUE) else {
        return Ok(memory.pointer(vm.symbol("_ZN8VMThread18_next_vm_operationE")?)?);
    };
    // The queue starts with the length of its list of operations that need a safepoint. Its third word is that list's
    // head, which links to the first from its fifth.
    let (queue, current) = (memory.pointer(queue)?, memory.pointer(vm.symbol(CURRENT_OPERATION)?)?);
    if !current.is_null() || memory.u32(queue)? == 0 {
        return Ok(current);
    }
    Ok(memory.pointer(memory.pointer(queue + 2 * WORD)? + 4 * WORD)?)
}

/// The thread that holds the heap's lock outside a collection, unless its collection is yet to begin; or null.
fn thread_after_collection(heap: &Heap) -> Result<Address> {
    let (vm, memory, owner) = (&heap.vm, heap.vm.memory(), heap.lock_owner()?);
    if owner.is_null() || heap.is_collecting()? {
        return Ok(Address::NULL);
    }
    // A request for a collection has its requester after its vtable, and records the count at which it was made.
    let (request, count) = (requested_operation(vm)?, vm.int(heap.address, "CollectedHeap::_total_collections")?);
    let is_fresh = memory.pointer(request + WORD) == Ok(owner)
        && vm.int(request, "VM_GC_Operation::_gc_count_before") == Ok(count);
    let is_unstarted =
        memory.pointer(vm.symbol(CURRENT_OPERATION)?)?.is_null() || safepoint(vm)? == Safepoint::Synchronizing;
    Ok(if is_fresh && is_unstarted { Address::NULL } else { owner })
}

pub fn java_threads(heap: &Heap, threads: &[Thread]) -> Result<Vec<JavaThread>> {
    let (vm, layout, owners) = (&heap.vm, &heap.classes.layout, addresses(&heap.vm)?);
    let (state, buffer) = (vm.offset("JavaThread::_thread_state")?, vm.offset("Thread::_tlab")?);
    let (start, top) = (vm.offset("ThreadLocalAllocBuffer::_start")?, vm.offset("ThreadLocalAllocBuffer::_top")?);
    // The exported end is lowered while allocations are sampled.
    let end = vm.offset("ThreadLocalAllocBuffer::_allocation_end")?;
    let width = (start.max(top).max(end) + WORD) as usize;
    // Past its end a buffer keeps room for prefetching, or at least for a filler.
    let least_object = if layout.compact { WORD } else { 2 * WORD };
    let prefetch = "ThreadLocalAllocBuffer::_reserve_for_allocation_prefetch";
    // A JDK without the field keeps none for prefetching.
    let prefetch = if vm.has(prefetch) { u64::from(vm.static_int(prefetch)?) * WORD } else { 0 };
    let filler = match vm.release.reserves_array_header {
        true => layout.length_offset + 4,
        false if least_object > layout.alignment => least_object,
        false => 0,
    };
    let reserve = layout.align(prefetch.max(filler));

    let mut states = Vec::new();
    for (name, state) in [("in_Java", State::Java), ("in_vm", State::Vm), ("blocked", State::Blocked)] {
        states.push((u64::from(vm.constant(&format!("_thread_{name}"))?), state));
    }
    let numbers = gather(vm.memory(), owners.iter().map(|&owner| owner + state), 4)?;
    let buffers = gather(vm.memory(), owners.iter().map(|&owner| owner + buffer), width)?;
    let (collected_for, mut java) = (thread_after_collection(heap)?, Vec::new());
    for (index, thread) in kernel_threads(vm, &owners, threads)?.into_iter().enumerate() {
        // The odd number after a state is the transition out of it.
        let (number, buffer) = (uint_in(&numbers, 4 * index as u64, 4) & !1, &buffers[index * width..]);
        let state = match states.iter().find(|(it, _)| *it == number).map_or(State::Native, |found| found.1) {
            State::Blocked if owners[index] == collected_for => State::AfterCollection,
            state => state,
        };
        let (tlab, tlab_end) = (pointer_in(buffer, start)..pointer_in(buffer, top), pointer_in(buffer, end) + reserve);
        java.push(JavaThread { state, tlab, tlab_end, thread });
    }
    Ok(java)
}

/// Whether a thread is in generated code that may have taken memory from eden itself, and not from its buffer.
pub fn allocates_in_eden(heap: &Heap, java: &JavaThread) -> bool {
    let (true, State::Java, Some(thread)) = (heap.vm.release.allocates_in_eden, java.state, &java.thread) else {
        return false;
    };
    match Frames::new(&heap.classes).ok().and_then(|frames| frames.code_at(thread.registers.pc())) {
        // C1's stubs, which also refill the buffer.
        Some(Code::Compiled(stub)) => stub.scopes.is_empty() && stub.name.contains("new_"),
        Some(Code::Interpreter) => owes_header(heap, thread, heap.reserved.clone()).unwrap_or(true),
        _ => false,
    }
}

/// Whether a thread may hold memory that is not an object yet.
pub fn is_allocating(heap: &Heap, java: &JavaThread) -> Result<bool> {
    let (State::Java, Some(thread)) = (java.state, &java.thread) else { return Ok(java.is_running()) };
    let fresh = if heap.vm.flag("UseTLAB") { java.tlab.clone() } else { heap.reserved.clone() };
    Ok(owes_header(heap, thread, fresh)? || allocates_in_eden(heap, java))
}

fn owes_header(heap: &Heap, thread: &Thread, fresh: Range<Address>) -> Result<bool> {
    let vm = &heap.vm;
    let code = vm.memory().bytes_up_to(thread.registers.pc() - ALLOCATION_CODE as u64, 2 * ALLOCATION_CODE);
    let top = vm.offset("Thread::_tlab")? + vm.offset("ThreadLocalAllocBuffer::_top")?;
    let code = code.split_at_checked(ALLOCATION_CODE).unwrap_or_default();
    let layout = &heap.classes.layout;
    let offsets = arch::Offsets { top, class: layout.key_offset, length: layout.length_offset };
    Ok(arch::owes_header(code, &thread.registers, &offsets, fresh))
}

/// The Java threads that a collection does not need, in the order of their ids. One in native code may hold a lock.
pub fn waiting(heap: &Heap, threads: &[Thread]) -> Result<Vec<ThreadId>> {
    let waiting = java_threads(heap, threads)?
        .into_iter()
        .filter(|java| matches!(java.state, State::Blocked | State::AfterCollection));
    let mut waiting: Vec<_> = waiting.filter_map(|java| Some(java.thread?.id)).collect();
    waiting.sort_unstable();
    Ok(waiting)
}

/// The threads whose Java code has called a barrier, or taken a signal. No record leads to their frames, so the whole of
/// each stack would be scanned, with every stale word in it.
pub fn in_leaf_calls(heap: &Heap, threads: &[Thread]) -> Result<Vec<ThreadId>> {
    let code = CodeCache::read(&heap.vm)?;
    let running = java_threads(heap, threads)?.into_iter().filter(|java| java.state == State::Java);
    Ok(running.filter_map(|java| java.thread).filter(|it| !code.contains(it.registers.pc())).map(|it| it.id).collect())
}

/// The threads that must run briefly before the whole heap can be parsed.
pub fn allocating(heap: &Heap, threads: &[Thread]) -> Result<Vec<ThreadId>> {
    let (mut java, mut allocating) = (java_threads(heap, threads)?, Vec::new());
    // Heap dumps and agents' walks hold the heap's lock too, and may take minutes.
    java.retain(|java| java.state != State::AfterCollection || !allocator_words(&heap.vm, java).is_empty());
    // The two take turns: together they would be in the next collection by the time that they were stopped again.
    let (is_awaited, is_queued) =
        (java.iter().any(|it| it.state == State::AfterCollection), heap.vm.symbol(OPERATION_QUEUE).is_ok());
    if is_awaited && (!requested_operation(&heap.vm)?.is_null() || is_queued && safepoint(&heap.vm)? != Safepoint::None)
    {
        let others = java.iter().filter(|java| matches!(java.state, State::Java | State::Vm)).map(|java| java.thread);
        return Ok(others.chain([vm_thread(heap, threads)?]).flatten().map(|thread| thread.id).collect());
    }
    if is_awaited && is_queued {
        // Nothing shows whether it has woken the requester yet.
        allocating.extend(vm_thread(heap, threads)?.map(|thread| thread.id));
    }
    for java in java.iter().filter(|java| java.is_running()) {
        if is_allocating(heap, java)? {
            allocating.extend(java.thread.map(|thread| thread.id));
        }
    }
    Ok(allocating)
}
