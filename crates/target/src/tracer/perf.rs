//! A debug register, borrowed through `perf_event_open`.
//!
//! ptrace's own access to these registers outlives the tracer, and its SIGTRAP then kills the target. An event goes
//! with our descriptor, and sends a signal of our choice.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd};

use libc::c_int;
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use perf_event_open_sys::bindings::{self as abi, perf_event_attr};
use perf_event_open_sys::{ioctls, perf_event_open};

use super::seccomp::own_filter_spares;
use super::{Trap, TrapKind};
use crate::{Address, ThreadId};

// From linux/fcntl.h; libc lacks them.
const F_SETSIG: c_int = 10;
const F_SETOWN_EX: c_int = 15;
const F_OWNER_TID: c_int = 0;

/// One of a thread's debug registers. It stays open, because opening costs many times more than changing its address.
pub(super) struct Slot {
    event: File,
    /// Its trap, even while it is off.
    pub trap: Trap,
    pub is_on: bool,
    /// Hits that have been accounted for.
    counted: u64,
}

fn attributes(trap: Trap) -> perf_event_attr {
    let (bp_type, length) = match trap.kind {
        TrapKind::Execute => (abi::HW_BREAKPOINT_X, size_of::<usize>() as u64),
        TrapKind::Write { length } => (abi::HW_BREAKPOINT_W, length.into()),
    };
    let size = size_of::<perf_event_attr>() as u32;
    let mut attributes = perf_event_attr { type_: abi::PERF_TYPE_BREAKPOINT, size, bp_type, ..Default::default() };
    attributes.__bindgen_anon_1.sample_period = 1;
    attributes.__bindgen_anon_3.bp_addr = trap.address.0;
    attributes.__bindgen_anon_4.bp_len = length;
    attributes.set_exclude_kernel(1);
    attributes.set_exclude_hv(1);
    attributes
}

/// The event starts switched off.
fn open(thread: ThreadId, trap: Trap) -> nix::Result<File> {
    let mut attributes = attributes(trap);
    attributes.set_disabled(1);
    // SAFETY: the attributes are valid and state their own size. The descriptor is new, so nothing else owns it.
    unsafe {
        let descriptor = perf_event_open(&mut attributes, thread.0 as i32, -1, -1, abi::PERF_FLAG_FD_CLOEXEC.into());
        Errno::result(descriptor).map(|descriptor| File::from_raw_fd(descriptor))
    }
}

/// Why debug registers cannot be had, if they cannot.
///
/// It asks for an impossible length. That fails after the checks of permission, and before the first event on a
/// machine makes the kernel wait some milliseconds for every processor.
pub(super) fn denial() -> Option<String> {
    let impossible = Trap { address: Address::NULL, thread: None, kind: TrapKind::Write { length: 3 } };
    let try_it = || open(ThreadId(0), impossible).err();
    let errno = if own_filter_spares(|| _ = try_it()) { try_it() } else { Some(Errno::EPERM) };
    let errno = errno.filter(|&errno| errno != Errno::EINVAL)?;
    let paranoid = fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap_or_default();
    Some(match (errno, paranoid.trim().parse::<i32>()) {
        (Errno::EACCES | Errno::EPERM, Ok(level @ 3..)) => format!(
            "perf_event_open is denied, as kernel.perf_event_paranoid is {level}: set that to 2, or run tospace as root"
        ),
        (Errno::EACCES | Errno::EPERM | Errno::ENOSYS, _) => {
            "perf_event_open is denied by a seccomp filter or a security module: in a container, add CAP_PERFMON".into()
        }
        _ => format!("perf_event_open offers no debug registers on this machine ({errno})"),
    })
}

impl Slot {
    /// Arms `trap`, whose hits send `signal` to `thread`.
    pub fn open(thread: ThreadId, trap: Trap, signal: c_int) -> nix::Result<Self> {
        let event = match open(thread, trap) {
            // A thousand threads need more descriptors than the usual soft limit.
            Err(Errno::EMFILE) => {
                let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
                setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
                open(thread, trap)?
            }
            outcome => outcome?,
        };
        let mut slot = Self { event, trap, is_on: false, counted: 0 };
        slot.set_signal(signal)?;
        let owner = [F_OWNER_TID, thread.0 as c_int];
        // SAFETY: `owner` has the layout of `struct f_owner_ex`, and is only read.
        unsafe {
            Errno::result(libc::fcntl(slot.descriptor(), F_SETOWN_EX, &owner))?;
            Errno::result(libc::fcntl(slot.descriptor(), libc::F_SETFL, libc::O_ASYNC))?;
        }
        slot.arm(trap).map(|()| slot)
    }

    pub fn descriptor(&self) -> c_int {
        self.event.as_raw_fd()
    }

    pub fn set_signal(&self, signal: c_int) -> nix::Result<()> {
        // SAFETY: the command takes a number.
        Errno::result(unsafe { libc::fcntl(self.descriptor(), F_SETSIG, signal) }).map(drop)
    }

    pub fn arm(&mut self, trap: Trap) -> nix::Result<()> {
        // SAFETY: the attributes are valid and state their own size. As they do not say `disabled`, it is switched on.
        Errno::result(unsafe { ioctls::MODIFY_ATTRIBUTES(self.descriptor(), &mut attributes(trap)) })?;
        (self.trap, self.is_on) = (trap, true);
        Ok(())
    }

    pub fn disarm(&mut self) -> nix::Result<()> {
        self.is_on = false;
        // SAFETY: the request takes a number.
        Errno::result(unsafe { ioctls::DISABLE(self.descriptor(), 0) }).map(drop)
    }

    /// Hits by the kernel's count that have not been accounted for.
    pub fn unaccounted(&self) -> io::Result<u64> {
        let mut count = [0; 8];
        (&self.event).read_exact(&mut count)?;
        Ok(u64::from_ne_bytes(count) - self.counted)
    }

    pub fn take_hits(&mut self) -> io::Result<u64> {
        self.unaccounted().inspect(|hits| self.counted += hits)
    }
}
