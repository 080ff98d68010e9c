//! The signal by which a debug register stops a thread. It must do no harm if tospace dies before it intercepts one.

use libc::c_int;

use super::ptrace::{self, SignalInfo, signal_bit};
use crate::process::Status;
use crate::{Process, Target, ThreadId};

/// glibc's SIGSETXID. A program can neither block nor catch it through glibc, and glibc's handler, which every program
/// with threads has, returns at once unless the process sent the signal to itself.
const SETXID: c_int = 33;
/// The signals that do nothing by default.
const IGNORED: [c_int; 3] = [libc::SIGURG, libc::SIGWINCH, libc::SIGCHLD];
/// Room to leave in the queue of real-time signals. When that is full the kernel sends SIGIO, which is fatal.
const QUEUE_ROOM: u64 = 256;
/// From asm-generic/siginfo.h.
const POLL_IN: c_int = 1;

/// What is known of the process that bears on the choice.
#[derive(Default)]
pub(super) struct Chooser {
    has_glibc: Option<bool>,
    /// Signals that the process was seen to block and wait for.
    in_use: u64,
}

impl Chooser {
    /// glibc blocks every signal around a clone, so the mask of a thread that is `cloning` says nothing.
    pub fn choose(&mut self, process: &Process, thread: ThreadId, cloning: bool) -> c_int {
        let Ok(status) = Status::of(thread) else { return IGNORED[0] };
        let (caught, blocked) = (status.mask("SigCgt"), if cloning { 0 } else { status.mask("SigBlk") });
        if caught & !blocked & signal_bit(SETXID) != 0 && has_queue_room(&status) && self.has_glibc(process) {
            return SETXID;
        }
        self.least_used(&status, blocked)
    }

    /// A signal for a thread to send itself, which SIGSETXID's handler would act on.
    pub fn choose_ignored(&self, thread: ThreadId) -> c_int {
        Status::of(thread).map_or(IGNORED[0], |status| self.least_used(&status, status.mask("SigBlk")))
    }

    fn least_used(&self, status: &Status, blocked: u64) -> c_int {
        let caught = status.mask("SigCgt");
        let awaited = blocked & (self.in_use | status.mask("SigPnd") | status.mask("ShdPnd"));
        let drawbacks = |&signal: &c_int| [awaited, caught, blocked].map(|set| set & signal_bit(signal) != 0);
        IGNORED.into_iter().min_by_key(drawbacks).unwrap_or(IGNORED[0])
    }

    fn has_glibc(&mut self, process: &Process) -> bool {
        *self.has_glibc.get_or_insert_with(|| {
            let paths = process.mappings().unwrap_or_default().into_iter().filter_map(|mapping| mapping.path);
            let mut names = paths.filter_map(|path| Some(path.file_name()?.to_str()?.to_owned()));
            names.any(|name| name == "libc.so.6" || name.starts_with("libc-2."))
        })
    }
}

fn has_queue_room(status: &Status) -> bool {
    let counts = status.text("SigQ").split_once('/');
    let counts = counts.and_then(|(queued, limit)| queued.parse::<u64>().ok().zip(limit.parse::<u64>().ok()));
    counts.is_some_and(|(queued, limit)| limit.saturating_sub(queued) >= QUEUE_ROOM)
}

/// One thread's stop signal.
#[derive(Default)]
pub(super) struct StopSignal {
    /// Zero until it is chosen.
    pub number: c_int,
    /// Every signal that has served this thread: one sent earlier may still be queued.
    used: u64,
    /// The mask that we left the thread with, if we had to unblock the signal.
    lifted: Option<u64>,
}

impl StopSignal {
    pub fn set(&mut self, thread: ThreadId, number: c_int) {
        if number != self.number {
            self.restore_mask(thread);
        }
        self.number = number;
        self.used |= signal_bit(number);
    }

    /// Whether the program may yet block or catch it.
    pub fn is_exposed(&self) -> bool {
        IGNORED.contains(&self.number)
    }

    /// The descriptor that sent a signal, if it may be one of ours.
    pub fn sender(&self, info: SignalInfo) -> Option<c_int> {
        let by_descriptor = matches!(info.code, POLL_IN | libc::SI_SIGIO);
        (by_descriptor && self.used & signal_bit(info.signal) != 0).then_some(info.descriptor)
    }

    /// Lets the signal through to a stopped thread that blocks it.
    pub fn unblock(&mut self, thread: ThreadId, chooser: &Chooser) {
        let bit = signal_bit(self.number) & !chooser.in_use;
        if let Some(mask) = ptrace::blocked_signals(thread).ok().filter(|mask| mask & bit != 0) {
            self.lifted = ptrace::set_blocked_signals(thread, mask & !bit).ok().map(|()| mask & !bit);
        }
    }

    /// A mask that the stopped thread has set for itself since is left alone.
    pub fn restore_mask(&mut self, thread: ThreadId) {
        if let Some(mask) = self.lifted.take().filter(|&mask| ptrace::blocked_signals(thread) == Ok(mask)) {
            let _ = ptrace::set_blocked_signals(thread, mask | signal_bit(self.number));
        }
    }

    /// Gives way to a signal of the program's own that came only because we unblocked it. Passed on to a thread that
    /// blocks it again, it goes back into its queue. True if another signal must be chosen.
    pub fn yields_to(&mut self, thread: ThreadId, signal: c_int, chooser: &mut Chooser) -> bool {
        let clashes = signal == self.number && self.lifted.is_some();
        if clashes {
            self.restore_mask(thread);
            chooser.in_use |= signal_bit(signal);
        }
        clashes
    }
}
