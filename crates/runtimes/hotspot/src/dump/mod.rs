//! A thread dump: each Java thread's name, state, frames and locks.

mod monitors;
mod stacks;

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tospace_heap::{HeapView, Object, TypeId, instances};
use tospace_java::{OWNABLE_SYNCHRONIZER, Objects, Reader, VIRTUAL_THREAD};
use tospace_job::Job;
use tospace_protocol::{
    Address, Backtrace, Completeness, Frame, FrameObject, Lock, LockKind, ThreadDetail, ThreadInfo, ThreadState,
    Threads,
};

use self::monitors::{Locker, Monitor};
use self::stacks::{Stack, Walker};
use crate::Result;
use crate::frames::{Code, Method, Scope};
use crate::layout::WORD;
use crate::objects::HeapObjects;
use crate::threads::{self, JavaThread};
use crate::view::View;
use crate::view::chunks::Chunk;
use crate::view::decoder::CellDecoder;

/// Characters of the text of an object in a frame.
const SHORT_TEXT: usize = 80;
/// Bounds the chain of a damaged class's superclasses.
const MOST_SUPERCLASSES: usize = 1000;
/// `r13`, in which the interpreter keeps its place in the bytecode between calls.
const BYTECODE_REGISTER: usize = 13;

/// A method, and an index or a line in it.
type Site = (*const Method, Option<u32>);

struct Dumper<'a> {
    view: &'a View,
    java: Reader<HeapObjects<'a>>,
    walker: Walker<'a>,
    detail: ThreadDetail,
    dump: Threads,
    /// The `JavaThread` that runs each of the dump's threads that is mounted, by its index.
    lockers: Vec<(usize, Address)>,
    /// The monitors that threads are entering.
    contended: Vec<Monitor>,
    lines: FxHashMap<Site, Option<u32>>,
    stacks: FxHashMap<(Vec<Site>, bool), u32>,
}

impl View {
    pub fn thread_dump(&self, detail: ThreadDetail, job: &Job) -> Result<Threads> {
        let (walker, dump) = (Walker { view: self, frames: self.frames()? }, Threads::none(Completeness::COMPLETE));
        let (lockers, contended, lines, stacks) = Default::default();
        let mut dumper =
            Dumper { view: self, java: self.java(), walker, detail, dump, lockers, contended, lines, stacks };
        for (owner, java) in threads::addresses(&self.heap.vm)?.into_iter().zip(self.java_threads()?) {
            job.check()?;
            let outcome = dumper.add_platform(owner, java);
            dumper.note(outcome);
        }
        if detail > ThreadDetail::Names {
            let outcome = dumper.add_unframed_monitors().and(dumper.add_from_heap(job));
            job.check()?;
            dumper.note(outcome);
        }
        Ok(dumper.dump)
    }

    fn is_subclass(&self, type_id: TypeId, names: &[&str]) -> bool {
        let ancestors =
            std::iter::successors(Some(self.heap.classes.by_id(type_id)), |it| self.class_at(it.superclass));
        ancestors.take(MOST_SUPERCLASSES).any(|class| names.contains(&&*class.name))
    }
}

impl Dumper<'_> {
    /// One thread that cannot be read does not spoil the dump.
    fn note(&mut self, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.dump.completeness.lack(format_args!("some threads or locks may be missing: {error}"));
        }
    }

    fn handle(&self, owner: Address, field: &str) -> Result<Option<Object>> {
        let vm = &self.view.heap.vm;
        let handle = if vm.has(field) { vm.slot(owner, field)? } else { Address::NULL };
        Ok(self.view.heap.classes.in_handle(handle)?.and_then(|object| self.java.objects.object_at(object)))
    }

    fn add_platform(&mut self, owner: Address, java: &JavaThread) -> Result<()> {
        let (Some(object), Some(kernel)) = (self.handle(owner, "JavaThread::_threadObj")?, &java.thread) else {
            return Ok(());
        };
        let mut thread = self.java.describe_thread(Some(kernel.id.0), &object)?;
        if self.detail == ThreadDetail::Names {
            self.dump.threads.push(ThreadInfo { holds: None, waits_for: None, ..thread });
            return Ok(());
        }
        let mounted =
            self.handle(owner, "JavaThread::_vthread")?.filter(|it| self.java.is_instance(it, VIRTUAL_THREAD));
        let continuation = mounted.map(|mounted| self.java.follow(&mounted, "cont")).transpose()?.flatten();
        let mut stack = self.walker.platform(owner, java, continuation.map(|it| it.address))?;
        if let Some(mounted) = mounted {
            let (mut inner, mut inner_stack) =
                (self.java.describe_thread(None, &mounted)?, self.walker.split_mounted(&mut stack));
            // What a mounted thread is doing is recorded in its carrier, which Java takes to be waiting for it.
            inner.state = inner.state.filter(|&state| state != ThreadState::Runnable).or(thread.state);
            (inner.carrier, thread.state) = (Some(thread.id), Some(ThreadState::Waiting));
            self.add_chunks(&mounted, &mut inner_stack)?;
            self.add(thread, &stack, None);
            (thread, stack) = (inner, inner_stack);
        }
        let locker = Locker::new(&self.view.heap.classes, owner);
        if let Some(monitor) = locker.pending()?.or(locker.waiting()?) {
            // After a notification it waits for the monitor again.
            let is_entering = thread.state == Some(ThreadState::Blocked) || locker.waiting()?.is_none();
            self.contended.extend(is_entering.then_some(monitor));
            thread.waits_for = Some(
                self.java.lock(if is_entering { LockKind::Monitor } else { LockKind::Notification }, monitor.object),
            );
        }
        let index = self.dump.threads.len();
        self.lockers.push((index, owner));
        self.add(thread, &stack, Some(Address(kernel.registers.general[BYTECODE_REGISTER])));
        if let Some(frame) = self.walker.unrecorded(&stack) {
            let words = self.view.heap.vm.memory().words(frame.start, ((frame.end - frame.start) / WORD) as usize)?;
            let pointers = self.view.shape().pointers;
            let guesses =
                |word: u64| [Some(Address(word)), pointers.decode(word & 0xffff_ffff), pointers.decode(word >> 32)];
            let guesses = words.into_iter().chain(kernel.registers.general).flat_map(guesses).flatten();
            let objects: Vec<_> = guesses.filter(|&it| self.java.objects.object_at(it).is_some()).collect();
            if objects.iter().any(|&it| locker.has_bias(it)) {
                self.dump.completeness.lack("a running thread may hold biased locks, for which no other thread waits");
            }
            let locked: Vec<_> = objects
                .into_iter()
                .filter(|&it| locker.has_marked(it) == Ok(true))
                .chain(locker.lock_stack()?)
                .collect();
            locked.into_iter().for_each(|object| self.hold(index, LockKind::Monitor, object, None));
        }
        Ok(())
    }

    fn add_chunks(&self, thread: &Object, stack: &mut Stack) -> Result<()> {
        for chunk in self.view.chunks_of(&self.java, thread.address) {
            let head = CellDecoder::new(self.view).head_at(chunk.address);
            let Some(frames) = Chunk::new(self.view, &chunk, &head)?.activations() else {
                stack.is_complete = false;
                break;
            };
            stack.frames.extend(frames);
        }
        Ok(())
    }

    /// A thread does not hold the monitor that it waits for, though its frames record it.
    fn hold(&mut self, index: usize, kind: LockKind, object: Address, frame: Option<usize>) {
        let (lock, thread) =
            (Lock { frame: frame.map(|it| it as u32), ..self.java.lock(kind, object) }, &mut self.dump.threads[index]);
        let is_awaited =
            |it: &Lock| it.address == lock.address && matches!(it.kind, LockKind::Monitor | LockKind::Notification);
        let holds = thread.holds.get_or_insert_default();
        if !holds.iter().any(|it| (it.kind, it.address) == (kind, lock.address))
            && !thread.waits_for.as_ref().is_some_and(is_awaited)
        {
            holds.push(lock);
        }
    }

    /// `bytecode` is where the interpreter is, if it has been interrupted.
    fn add(&mut self, mut thread: ThreadInfo, stack: &Stack, bytecode: Option<Address>) {
        let (frames, mut is_complete) = (self.walker.frames, stack.is_complete);
        let (mut scopes, mut monitors, mut objects) = (Vec::<Scope>::new(), Vec::new(), Vec::new());
        for (index, frame) in stack.frames.iter().enumerate() {
            let (callee, is_interrupted) =
                (index.checked_sub(1).map(|it| &stack.frames[it]), index == 0 && stack.is_interrupted);
            let own = frames.scopes_of(frame);
            is_complete &= own.is_ok() || is_interrupted;
            let own = own.unwrap_or_default();
            for (inlined, mut scope) in own.iter().cloned().enumerate() {
                if is_interrupted && matches!(frame.code, Code::Interpreter) {
                    scope.index = bytecode.and_then(|bytecode| scope.method.index_of(bytecode)).or(scope.index);
                }
                match frames.monitors_of(frame, callee, inlined) {
                    Ok(locked) => monitors.extend(locked.into_iter().map(|object| (object, scopes.len()))),
                    Err(error) if !is_interrupted => self.note(Err(error)),
                    Err(_) => {}
                }
                scopes.push(scope);
            }
            // An unmounted thread has no record of the monitor that it waits for, but its innermost frames have.
            let is_waiting = thread.is_virtual.is_some() && thread.waits_for.is_none() && own.iter().any(is_wait);
            if !own.is_empty() && (self.detail == ThreadDetail::Objects || is_waiting) {
                let held = frames.objects_of(frame, callee).unwrap_or_default();
                objects.extend(held.into_iter().map(|object| (object, scopes.len() - 1)));
            }
        }
        if thread.waits_for.is_none() && thread.carrier.is_none() && thread.is_virtual.is_some() {
            let is_receiver =
                |it: &&(Address, usize)| objects.iter().any(|object| object.0 == it.0 && is_wait(&scopes[object.1]));
            let (kind, monitor) = match (thread.state, scopes.first().is_some_and(is_wait)) {
                (Some(ThreadState::Blocked), false) => (LockKind::Monitor, monitors.first()),
                (Some(ThreadState::Blocked), true) => (LockKind::Monitor, monitors.iter().find(is_receiver)),
                (_, is_waiting) => (
                    LockKind::Notification,
                    monitors.iter().find(is_receiver).or(monitors.first()).filter(|_| is_waiting),
                ),
            };
            thread.waits_for = monitor.map(|&(object, _)| self.java.lock(kind, object));
        }
        if !is_complete {
            self.dump.completeness.lack("some stacks cannot be read to their ends, so locks may be missing");
        }
        thread.stack = (self.detail >= ThreadDetail::Stacks).then(|| self.intern(&scopes, is_complete));
        thread.objects = (self.detail == ThreadDetail::Objects).then(|| self.frame_objects(objects));
        let index = self.dump.threads.len();
        self.dump.threads.push(thread);
        monitors.into_iter().for_each(|(object, frame)| self.hold(index, LockKind::Monitor, object, Some(frame)));
    }

    fn frame_objects(&self, mut objects: Vec<(Address, usize)>) -> Vec<FrameObject> {
        objects.sort_by_key(|&(address, frame)| (frame, address));
        objects.dedup();
        let describe = |(address, frame)| {
            let object = self.java.objects.object_at(address)?;
            let (type_name, text) =
                (self.java.objects.class_name(object.type_id), self.java.text(&object, SHORT_TEXT).ok().flatten());
            Some(FrameObject { frame: frame as u32, address: object.address, type_name, text })
        };
        objects.into_iter().filter_map(describe).collect()
    }

    /// The index of a stack among the dump's.
    fn intern(&mut self, scopes: &[Scope], complete: bool) -> u32 {
        let site = |scope: &Scope| {
            let method = Arc::as_ptr(&scope.method);
            (method, *self.lines.entry((method, scope.index)).or_insert_with(|| scope.line()))
        };
        let (sites, stacks) = (scopes.iter().map(site).collect(), self.dump.stacks.get_or_insert_default());
        *self.stacks.entry((sites, complete)).or_insert_with(|| {
            let frames = scopes.iter().map(|scope| Frame { pc: None, ..scope.describe(Address::NULL) }).collect();
            stacks.push(Backtrace { frames, complete });
            stacks.len() as u32 - 1
        })
    }

    /// JNI, native methods and running code lock objects that no frame records. Those that threads wait for matter most.
    fn add_unframed_monitors(&mut self) -> Result<()> {
        self.contended.sort_unstable_by_key(|monitor| monitor.object);
        self.contended.dedup_by_key(|monitor| monitor.object);
        let held = self.dump.threads.iter().flat_map(|thread| thread.holds.iter().flatten());
        let held: rustc_hash::FxHashSet<_> = held.map(|lock| lock.address).collect();
        for monitor in std::mem::take(&mut self.contended).into_iter().filter(|it| !held.contains(&it.object)) {
            for (index, thread) in self.lockers.clone() {
                let locker = Locker::new(&self.view.heap.classes, thread);
                if locker.owns(monitor.address)? || locker.lock_stack()?.contains(&monitor.object) {
                    self.hold(index, LockKind::Monitor, monitor.object, None);
                }
            }
        }
        Ok(())
    }

    /// Nothing but the heap lists the virtual threads that are not mounted, or the locks that a thread owns.
    fn add_from_heap(&mut self, job: &Job) -> Result<()> {
        let view = self.view;
        let wanted = |type_id| view.is_subclass(type_id, &[VIRTUAL_THREAD, OWNABLE_SYNCHRONIZER]);
        let (found, completeness) = instances(view, wanted, usize::MAX, job)?;
        self.dump.completeness = self.dump.completeness.clone().and(completeness);
        let (threads, locks): (Vec<&Object>, Vec<_>) =
            found.iter().partition(|it| self.java.is_instance(it, VIRTUAL_THREAD));
        let mut indices: FxHashMap<_, _> = self.dump.threads.iter().map(|thread| thread.object).zip(0..).collect();
        for object in threads {
            job.check()?;
            // One that has ended may be garbage, whose references lead nowhere.
            if indices.contains_key(&Some(object.address)) || self.java.virtual_state(object)?.is_none() {
                continue;
            }
            let mut stack = Stack { is_complete: true, ..Stack::default() };
            self.add_chunks(object, &mut stack)?;
            indices.insert(Some(object.address), self.dump.threads.len());
            self.add(self.java.describe_thread(None, object)?, &stack, None);
        }
        for lock in locks {
            let owner = self.java.lock_owner(lock).ok().flatten();
            if let Some(&index) = owner.and_then(|owner| indices.get(&Some(owner.address))) {
                self.hold(index, LockKind::Synchronizer, lock.address, None);
            }
        }
        Ok(())
    }
}

fn is_wait(scope: &Scope) -> bool {
    &*scope.method.holder.name == "java.lang.Object" && scope.method.name.starts_with("wait")
}
