//! What a `java.lang.Thread` says of itself, and who owns a lock of `java.util.concurrent`.

use tospace_heap::Object;
use tospace_protocol::{Address, FIRST_VIRTUAL_THREAD, Lock, LockKind, ThreadInfo, ThreadState};

use crate::{Basic, Objects, Reader, Result};

const LONGEST_NAME: usize = 1000;
pub const VIRTUAL_THREAD: &str = "java.lang.VirtualThread";
/// The superclass of every lock that records its owner.
pub const OWNABLE_SYNCHRONIZER: &str = "java.util.concurrent.locks.AbstractOwnableSynchronizer";

/// Bits of `threadStatus`, as JVMTI defines them.
const STATUSES: [(i64, ThreadState); 4] = [
    (0x400, ThreadState::Blocked),
    (0x20, ThreadState::TimedWaiting),
    (0x10, ThreadState::Waiting),
    (0x1, ThreadState::Runnable),
];
/// In `threadStatus`: it is in `LockSupport.park`.
const PARKED: i64 = 0x200;

/// The constants of `VirtualThread`, whose values differ between JDKs. In any other state it is runnable.
const VIRTUAL_STATES: [(&str, Option<ThreadState>); 9] = [
    ("NEW", None),
    ("TERMINATED", None),
    ("PARKED", Some(ThreadState::Waiting)),
    ("PINNED", Some(ThreadState::Waiting)),
    ("WAIT", Some(ThreadState::Waiting)),
    ("TIMED_PARKED", Some(ThreadState::TimedWaiting)),
    ("TIMED_PINNED", Some(ThreadState::TimedWaiting)),
    ("TIMED_WAIT", Some(ThreadState::TimedWaiting)),
    ("BLOCKED", Some(ThreadState::Blocked)),
];
/// A flag in a virtual thread's state.
const SUSPENDED: i64 = 1 << 8;

pub struct ThreadFacts {
    pub name: String,
    /// `Thread.threadId()`.
    pub id: i64,
    pub is_daemon: bool,
    /// `None` before it starts and after it ends.
    pub state: Option<ThreadState>,
    /// What it has parked for.
    pub blocker: Option<Object>,
}

impl<O: Objects> Reader<O> {
    /// Bare text, cut at `limit` characters. Until some update of JDK 8 it is a `char[]`.
    pub fn thread_name(&self, thread: &Object, limit: usize) -> Result<Option<String>> {
        let Some(name) = self.follow(thread, "name")? else { return Ok(None) };
        if self.objects.element_type(name.type_id) != Some(Basic::Char) {
            return self.string(&name, limit);
        }
        let units = Vec::from_iter(self.elements(&name, 0..limit as u64)?.into_iter().map(|unit| unit as u16));
        Ok(Some(String::from_utf16_lossy(&units)))
    }

    pub fn thread(&self, thread: &Object) -> Result<ThreadFacts> {
        let (is_daemon, state, is_parked) = if self.is_instance(thread, VIRTUAL_THREAD) {
            let state = self.virtual_state(thread)?;
            (true, state, matches!(state, Some(ThreadState::Waiting | ThreadState::TimedWaiting)))
        } else {
            // Since JDK 19 the fields that only a platform thread needs are in an object of their own.
            let fields = self.follow_optional(thread, "holder")?.unwrap_or(*thread);
            let status = self.integer(&fields, "threadStatus")?;
            let state = STATUSES.iter().find(|(bit, _)| status & bit != 0).map(|&(_, state)| state);
            (self.integer(&fields, "daemon")? != 0, state, status & PARKED != 0)
        };
        let blocker = if is_parked { self.follow(thread, "parkBlocker")? } else { None };
        Ok(ThreadFacts {
            name: self.thread_name(thread, LONGEST_NAME)?.unwrap_or_default(),
            id: self.integer(thread, "tid")?,
            is_daemon,
            state,
            blocker,
        })
    }

    pub fn lock(&self, kind: LockKind, address: Address) -> Lock {
        let object = self.objects.object_at(address);
        let class = object.and_then(|object| {
            self.objects.mirrored(&object).ok().filter(|_| self.is_instance(&object, "java.lang.Class"))?
        });
        let name = |type_id| self.objects.class_name(type_id);
        Lock {
            kind,
            address: object.map_or(address, |object| object.address),
            type_name: object.map_or("?".into(), |object| name(object.type_id)),
            text: class.map(|class| format!("{}.class", name(class))),
            ..Lock::default()
        }
    }

    /// All that the heap tells of a thread, which is a virtual one if it has no `id`.
    pub fn describe_thread(&self, id: Option<u32>, object: &Object) -> Result<ThreadInfo> {
        let ThreadFacts { name, id: java_id, is_daemon, state, blocker } = self.thread(object)?;
        let mut waits_for = None;
        if let Some(blocker) = blocker {
            let is_lock = self.is_instance(&blocker, OWNABLE_SYNCHRONIZER);
            let lock = self.lock(if is_lock { LockKind::Synchronizer } else { LockKind::Park }, blocker.address);
            let owner = self.lock_owner(&blocker)?.map(|owner| self.thread(&owner)).transpose()?;
            waits_for = Some(Lock { ended_owner: owner.filter(|it| it.state.is_none()).map(|it| it.name), ..lock });
        }
        Ok(ThreadInfo {
            id: id.unwrap_or(FIRST_VIRTUAL_THREAD + java_id.rem_euclid(FIRST_VIRTUAL_THREAD.into()) as u32),
            name,
            state,
            daemon: Some(is_daemon),
            is_virtual: id.is_none().then_some(true),
            object: Some(object.address),
            holds: Some(Vec::new()),
            waits_for,
            ..ThreadInfo::default()
        })
    }

    /// `None` before it starts and after it ends.
    pub fn virtual_state(&self, thread: &Object) -> Result<Option<ThreadState>> {
        let state = (self.integer(thread, "state")? & !SUSPENDED) as u64;
        for (name, meaning) in VIRTUAL_STATES {
            if self.constant(VIRTUAL_THREAD, name, Some(thread.type_id))? == Some(state) {
                return Ok(meaning);
            }
        }
        Ok(Some(ThreadState::Runnable))
    }

    /// The thread that holds a lock exclusively, if the object is such a lock.
    pub fn lock_owner(&self, lock: &Object) -> Result<Option<Object>> {
        if self.is_instance(lock, OWNABLE_SYNCHRONIZER) { self.follow(lock, "exclusiveOwnerThread") } else { Ok(None) }
    }
}
