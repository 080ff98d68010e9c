//! `target.threads`: names, states, locks and stacks.

use std::sync::Arc;

use crate::{Address, Backtrace, Completeness, answers, params, results, words};

/// A virtual thread's id is this plus the number that its runtime gives it. No id of the kernel's is as large.
pub const FIRST_VIRTUAL_THREAD: u32 = 1_000_000_000;

words! {
    /// Each level adds to the one before.
    pub enum ThreadDetail {
        /// The kernel's threads with their full names and states. It reads no stack and walks no heap.
        Names,
        /// Virtual threads, locks and deadlocks.
        #[default]
        Locks,
        /// The stacks of the runtime's own frames.
        Stacks,
        /// The objects that each frame holds.
        Objects,
    }

    pub enum ThreadState {
        /// It runs, or is in native code.
        #[default]
        Runnable,
        /// It waits to enter a monitor.
        Blocked,
        Waiting,
        TimedWaiting,
    }

    pub enum LockKind {
        /// An object's own lock.
        #[default]
        Monitor,
        /// A lock, a latch or a semaphore of `java.util.concurrent`.
        Synchronizer,
        /// A notification on an object, whose monitor the thread has given up meanwhile.
        Notification,
        /// Anything else that a thread has parked for, such as a condition or a future.
        Park,
    }
}

params! {
    pub struct ThreadsParams {
        #[serde(default)]
        pub detail: ThreadDetail,
    }
}

answers! {
    pub struct Threads {
        /// In the order of their ids.
        pub threads: Vec<ThreadInfo>,
        /// Cycles of threads, each of which waits for a lock that the next one holds.
        #[serde(default)]
        pub deadlocks: Vec<Vec<u32>>,
        /// Each distinct stack, once.
        pub stacks: Option<Vec<Backtrace>>,
        /// The count of collections started, if the answer has addresses.
        pub gc: Option<u64>,
        pub paused_ms: Option<f64>,
    }
}

impl Threads {
    pub fn none(completeness: Completeness) -> Self {
        Self { threads: Vec::new(), deadlocks: Vec::new(), stacks: None, gc: None, paused_ms: None, completeness }
    }
}

results! {
    /// A thread of which the runtime knows nothing has only the kernel's `id` and `name`.
    pub struct ThreadInfo {
        pub id: u32,
        pub name: String,
        pub state: Option<ThreadState>,
        pub daemon: Option<bool>,
        #[serde(rename = "virtual")]
        pub is_virtual: Option<bool>,
        /// The thread that a virtual thread is mounted on.
        pub carrier: Option<u32>,
        /// The object that stands for the thread.
        pub object: Option<Address>,
        pub holds: Option<Vec<Lock>>,
        pub waits_for: Option<Lock>,
        /// An index into `stacks`.
        pub stack: Option<u32>,
        pub objects: Option<Vec<FrameObject>>,
    }

    pub struct Lock {
        pub kind: LockKind,
        pub address: Address,
        #[serde(rename = "type")]
        pub type_name: Arc<str>,
        /// For the object that stands for a class: which class.
        pub text: Option<String>,
        /// In `holds`: the index of the innermost frame that has locked it.
        pub frame: Option<u32>,
        /// In `waitsFor`: the thread that holds it.
        pub owner: Option<u32>,
        /// In `waitsFor`: the name of a thread that has ended without releasing it.
        pub ended_owner: Option<String>,
    }

    pub struct FrameObject {
        /// An index into the thread's stack. What inlined methods hold is given for the method that they are part of.
        pub frame: u32,
        pub address: Address,
        #[serde(rename = "type")]
        pub type_name: Arc<str>,
        pub text: Option<String>,
    }
}
