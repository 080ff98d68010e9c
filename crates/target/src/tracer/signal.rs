//! The signal by which a debug register stops a thread. It must do no harm if tospace dies before it intercepts one.

use libc::c_int;
use rustc_hash::FxHashSet;

use super::binaries::Code;
use super::ptrace::{self, SignalInfo, signal_bit};
use super::{Trap, TrapKind};
use crate::process::Status;
use crate::{Address, Process, Target, ThreadId, is_glibc};

/// glibc's SIGSETXID. A program can neither block nor catch it through glibc, and glibc's handler, which every program
/// with threads has, returns at once unless the process sent the signal to itself.
const SETXID: c_int = 33;
/// The signals that do nothing by default.
const IGNORED: [c_int; 3] = [libc::SIGURG, libc::SIGWINCH, libc::SIGCHLD];
/// Room to leave in the queue of real-time signals. When that is full the kernel sends SIGIO, which is fatal.
const QUEUE_ROOM: u64 = 256;
/// From asm-generic/siginfo.h.
const POLL_IN: c_int = 1;

/// The target's C library.
#[derive(Clone, Copy)]
struct Library {
    is_glibc: bool,
    /// The function through which it changes a thread's mask.
    mask_setter: Option<Address>,
}

impl Library {
    fn find(process: &Process) -> Option<Self> {
        process.mappings().ok()?.iter().filter(|mapping| mapping.executable).find_map(|mapping| {
            let name = mapping.path.as_ref()?.file_name()?.to_str()?;
            let is_glibc = is_glibc(name);
            (is_glibc || name.starts_with("ld-musl-")).then(|| {
                let code = Code::of(process, mapping);
                let setter = |code: Code| code.exported("pthread_sigmask").or_else(|| code.exported("sigprocmask"));
                Self { is_glibc, mask_setter: code.and_then(setter) }
            })
        })
    }
}

/// What is known of the process that bears on the choice.
#[derive(Default)]
pub(super) struct SignalChooser {
    library: Option<Library>,
    /// Signals that the process was seen to block and wait for.
    in_use: u64,
}

impl SignalChooser {
    /// glibc blocks every signal around a clone, so the mask of a thread that is `cloning` says nothing.
    pub fn choose(&mut self, process: &Process, thread: ThreadId, cloning: bool) -> c_int {
        let Ok(status) = Status::of(thread) else { return IGNORED[0] };
        self.library = self.library.or_else(|| Library::find(process));
        let has_glibc = self.library.is_some_and(|library| library.is_glibc);
        let (caught, blocked) = (status.mask("SigCgt"), if cloning { 0 } else { status.mask("SigBlk") });
        if caught & !blocked & signal_bit(SETXID) != 0 && has_queue_room(&status) && has_glibc {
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
        let conflicts = |&signal: &c_int| [awaited, caught, blocked].map(|set| set & signal_bit(signal) != 0);
        IGNORED.into_iter().min_by_key(conflicts).unwrap_or(IGNORED[0])
    }

    /// A breakpoint of the tracer's own, for a thread whose signal is maskable. It stops the thread before it changes its
    /// mask, so that the signal can be unblocked again at once. No caller's trap is equal to it.
    pub fn mask_breakpoint(&self) -> Option<Trap> {
        Some(Trap { address: self.library?.mask_setter?, thread: Some(ThreadId(0)), kind: TrapKind::Execute })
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
    /// The masks that we left the thread with when we had to unblock the signal. It may save one and come back to it.
    altered_masks: FxHashSet<u64>,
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
    pub fn is_maskable(&self) -> bool {
        IGNORED.contains(&self.number)
    }

    /// The descriptor that sent a signal, if it may be one of ours.
    pub fn sender(&self, info: SignalInfo) -> Option<c_int> {
        let by_descriptor = matches!(info.code, POLL_IN | libc::SI_SIGIO);
        (by_descriptor && self.used & signal_bit(info.signal) != 0).then_some(info.descriptor)
    }

    /// Lets the signal through to a stopped thread that blocks it.
    pub fn unblock(&mut self, thread: ThreadId, chooser: &SignalChooser) {
        let bit = signal_bit(self.number) & !chooser.in_use;
        if let Some(mask) = ptrace::blocked_signals(thread).ok().filter(|mask| mask & bit != 0) {
            self.altered_masks.extend(ptrace::set_blocked_signals(thread, mask & !bit).map(|()| mask & !bit));
        }
    }

    /// A mask that the stopped thread has set for itself since is left alone.
    pub fn restore_mask(&mut self, thread: ThreadId) {
        if let Some(mask) = self.altered_mask(thread) {
            let _ = ptrace::set_blocked_signals(thread, mask | signal_bit(self.number));
        }
        self.altered_masks.clear();
    }

    /// The thread's mask, if it lacks the signal only because of us.
    fn altered_mask(&self, thread: ThreadId) -> Option<u64> {
        (!self.altered_masks.is_empty())
            .then(|| ptrace::blocked_signals(thread).ok().filter(|it| self.altered_masks.contains(it)))?
    }

    /// Gives way to a signal of the program's own that came only because we unblocked it. Passed on to a thread that
    /// blocks it again, it goes back into its queue. True if another signal must be chosen.
    pub fn yields_to(&mut self, thread: ThreadId, signal: c_int, chooser: &mut SignalChooser) -> bool {
        let clashes = signal == self.number && self.altered_mask(thread).is_some();
        if clashes {
            self.restore_mask(thread);
            chooser.in_use |= signal_bit(signal);
        }
        clashes
    }
}
