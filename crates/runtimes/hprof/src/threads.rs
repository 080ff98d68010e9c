//! A thread dump, from the file's stack traces and its `java.lang.Thread` objects.

use rustc_hash::FxHashMap;
use tospace_heap::{HeapError, Object, instances};
use tospace_java::hprof::dump;
use tospace_java::{OWNABLE_SYNCHRONIZER, Objects, VIRTUAL_THREAD};
use tospace_job::Job;
use tospace_protocol::{Backtrace, Frame, FrameObject, LockKind, ThreadDetail, ThreadInfo, Threads};

use crate::heap::Heap;
use crate::records::{RootRecord, uint};

/// Characters of the text of an object in a frame.
const SHORT_TEXT: usize = 80;
/// Bounds the frames of all distinct stacks together.
const MOST_FRAMES: usize = 1 << 22;

/// A thread that the file lists among its roots.
pub struct Thread {
    pub serial: u32,
    /// The file has none of the kernel's, so for a platform thread this is its serial number.
    pub id: u32,
    pub object: Option<Object>,
    trace: Option<u32>,
}

impl Heap {
    pub fn threads_listed(&self) -> Vec<Thread> {
        let java = self.java();
        let thread = |record: &RootRecord| {
            let (serial, object) = (record.thread?, java.objects.object_at(self.index.address(record.id)));
            let virtual_id = object.filter(|it| java.is_instance(it, VIRTUAL_THREAD));
            let virtual_id = virtual_id.and_then(|object| Some(java.describe_thread(None, &object).ok()?.id));
            Some(Thread { serial, id: virtual_id.unwrap_or(serial), object, trace: record.place })
        };
        self.roots.iter().filter(|record| record.tag == dump::ROOT_THREAD_OBJECT).filter_map(thread).collect()
    }

    fn frame_ids(&self, thread: &Thread) -> Option<&[u8]> {
        self.outline.trace(thread.trace?)
    }

    pub fn frame_of(&self, thread: &Thread, index: usize) -> Option<Frame> {
        self.outline.frame(uint(self.frame_ids(thread)?.chunks_exact(self.outline.id_size).nth(index)?))
    }

    pub fn thread_dump(&self, detail: ThreadDetail, job: &Job) -> Result<Threads, HeapError> {
        let (java, mut dump) = (self.java(), Threads::none(self.completeness.clone()));
        let (mut stacks, mut room) = (FxHashMap::default(), MOST_FRAMES);
        let mut held = if detail == ThreadDetail::Objects { self.frame_objects() } else { FxHashMap::default() };
        for thread in self.threads_listed() {
            job.check()?;
            let described = thread.object.ok_or("its object is not in the file".to_string()).and_then(|object| {
                let id = Some(thread.id).filter(|_| !java.is_instance(&object, VIRTUAL_THREAD));
                java.describe_thread(id, &object).map_err(|error| error.to_string())
            });
            let mut info = described.unwrap_or_else(|why| {
                dump.completeness.lack(format_args!("the names and states of some threads are unknown: {why}"));
                ThreadInfo { id: thread.id, object: thread.object.map(|it| it.address), ..ThreadInfo::default() }
            });
            if detail >= ThreadDetail::Stacks {
                let ids = self.frame_ids(&thread);
                let all = ids.unwrap_or_default().chunks_exact(self.outline.id_size);
                let frames = Vec::from_iter(all.clone().take(room).map_while(|id| self.outline.frame(uint(id))));
                let complete = ids.is_some() && frames.len() == all.len();
                let sites = frames.iter().map(|it| (it.function.clone(), it.line));
                info.stack = Some(*stacks.entry((Vec::from_iter(sites), complete)).or_insert_with(|| {
                    let stacks = dump.stacks.get_or_insert_default();
                    room -= frames.len();
                    stacks.push(Backtrace { frames, complete });
                    stacks.len() as u32 - 1
                }));
            }
            info.objects = (detail == ThreadDetail::Objects).then(|| held.remove(&thread.serial).unwrap_or_default());
            dump.threads.push(info);
        }
        if detail == ThreadDetail::Names {
            dump.threads.retain(|thread| thread.is_virtual.is_none());
            dump.threads.iter_mut().for_each(|thread| (thread.holds, thread.waits_for) = (None, None));
        } else {
            self.add_from_heap(&mut dump, job)?;
            dump.completeness.lack(
                "an HPROF file does not say which monitors a thread holds or waits for, so only the locks of \
                 java.util.concurrent, and deadlocks among those, are shown",
            );
        }
        Ok(dump)
    }

    /// By the serial number of their thread.
    fn frame_objects(&self) -> FxHashMap<u32, Vec<FrameObject>> {
        let is_local = |it: &&RootRecord| matches!(it.tag, dump::ROOT_JAVA_FRAME | dump::ROOT_JNI_LOCAL);
        let place = |it: &RootRecord| Some((it.thread?, it.place.filter(|&frame| frame as i32 >= 0)?, it.id));
        let mut locals = Vec::from_iter(self.roots.iter().filter(is_local).filter_map(place));
        locals.sort_unstable();
        locals.dedup();
        let (java, mut held) = (self.java(), FxHashMap::<_, Vec<_>>::default());
        for (thread, frame, id) in locals {
            let Some(object) = java.objects.object_at(self.index.address(id)) else { continue };
            let (type_name, text) =
                (java.objects.class_name(object.type_id), java.text(&object, SHORT_TEXT).ok().flatten());
            held.entry(thread).or_default().push(FrameObject { frame, address: object.address, type_name, text });
        }
        held
    }

    /// Adds the locks that threads own, and the virtual threads that early releases of JDK 21 did not list.
    fn add_from_heap(&self, dump: &mut Threads, job: &Job) -> Result<(), HeapError> {
        let wanted = |type_id| self.schema.classes.extends(type_id, &[VIRTUAL_THREAD, OWNABLE_SYNCHRONIZER]);
        let (java, (found, _)) = (self.java(), instances(self, wanted, usize::MAX, job)?);
        let (threads, locks): (Vec<&Object>, Vec<_>) =
            found.iter().partition(|it| java.is_instance(it, VIRTUAL_THREAD));
        let mut indices: FxHashMap<_, _> = dump.threads.iter().map(|thread| thread.object).zip(0..).collect();
        for object in threads {
            job.check()?;
            if !indices.contains_key(&Some(object.address))
                && let Some(thread) = java.describe_thread(None, object).ok().filter(|it| it.state.is_some())
            {
                indices.insert(thread.object, dump.threads.len());
                dump.threads.push(thread);
            }
        }
        for lock in locks {
            let owner = java.lock_owner(lock).ok().flatten();
            if let Some(&index) = owner.and_then(|owner| indices.get(&Some(owner.address))) {
                dump.threads[index].holds.get_or_insert_default().push(java.lock(LockKind::Synchronizer, lock.address));
            }
        }
        Ok(())
    }
}
