//! Learning which pages a running process writes, by asynchronous write protection (userfaultfd, Linux 6.7).
//!
//! The kernel resolves each fault by itself, so the process never waits for tospace. tospace holds the only descriptor,
//! and the registrations go with it.

use std::fs;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use linux_raw_sys::general::{
    UFFD_API, UFFD_FEATURE_WP_ASYNC, UFFD_FEATURE_WP_UNPOPULATED, UFFD_USER_MODE_ONLY, UFFDIO_REGISTER_MODE_WP,
    uffdio_api, uffdio_range, uffdio_register, uffdio_writeprotect,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER, UFFDIO_UNREGISTER, UFFDIO_WRITEPROTECT};
use nix::errno::Errno;
use rangemap::RangeSet;

use crate::process::Status;
use crate::{Address, Process, Seccomp, Thread, Tracer};

const FLAGS: libc::c_int = libc::O_CLOEXEC | libc::O_NONBLOCK | UFFD_USER_MODE_ONLY as libc::c_int;
const CAP_SYS_NICE: u64 = 1 << 23;
const HUGE_PAGE: u64 = 2 << 20;
/// The process's `mmap` waits while its page tables are walked, so they are walked this much at a time.
const WINDOW: u64 = 64 << 20;

/// Its page faults wait too while a part is unregistered, for about a millisecond if it is this large.
const UNREGISTERED_AT_ONCE: u64 = 32 << 20;

/// A userfaultfd of the target's. Dropping it takes a walk of the page tables, so do that after the resume.
pub struct WriteTracker {
    process: Arc<Process>,
    /// `None` only while it is dropped.
    descriptor: Option<OwnedFd>,
    /// Where pages may be protected.
    pub(super) protected: RangeSet<Address>,
    /// Transparent huge pages that were protected. A write splits one.
    pub(super) huge: RangeSet<Address>,
    /// Without this, huge pages are not protected.
    pub(super) can_collapse: bool,
    /// Where the process never calls `mremap`, which fails across a split in a mapping.
    unmoved: Range<Address>,
}

impl WriteTracker {
    /// Why writes cannot be tracked, as far as that shows without stopping a thread.
    pub fn check(process: &Process) -> Result<(), String> {
        if Status::is_confined() {
            return Err("tospace runs under a seccomp filter, which may kill for userfaultfd".into());
        }
        // SAFETY: the call takes no pointer. The descriptor is new, so nothing else owns it.
        let ours = Errno::result(unsafe { libc::syscall(libc::SYS_userfaultfd, FLAGS) })
            .map(|it| unsafe { OwnedFd::from_raw_fd(it as i32) });
        if ours.and_then(|ours| enable(&ours)).is_err() {
            return Err(
                "this kernel lacks userfaultfd's asynchronous write protection, which came with Linux 6.7".into()
            );
        }
        let descriptors = process.directory().and_then(|directory| fs::read_dir(directory.join("fd")));
        let mut descriptors =
            descriptors.map_err(|error| format!("the target's descriptors cannot be listed: {error}"))?;
        let is_userfaultfd = |entry: fs::DirEntry| {
            fs::read_link(entry.path()).is_ok_and(|it| it.as_os_str() == "anon_inode:[userfaultfd]")
        };
        // A mapping can be registered only once, so its own registrations would fail.
        if descriptors.any(|entry| entry.is_ok_and(is_userfaultfd)) {
            return Err("the target uses userfaultfd itself".into());
        }
        Ok(())
    }

    /// Has one of the `threads` of a pause make the descriptor. Call [`check`](Self::check) first.
    pub fn open(tracer: &mut Tracer, threads: &[Thread]) -> Result<Self, String> {
        let usable = || threads.iter().map(|thread| thread.id).filter(|&thread| tracer.can_call(thread));
        let thread = usable().find(|&thread| tracer.sleeping_in(thread).is_some()).or_else(|| usable().next());
        let thread = thread.ok_or("no thread of the target can run")?;
        // What the user trusts a filter to allow does not include this call.
        match tracer.proven_seccomp(thread, &[libc::SYS_userfaultfd, libc::SYS_close]) {
            Seccomp::Allows => {}
            Seccomp::Unknown => return Err("the target has a seccomp filter that only root can read".into()),
            _ => return Err("the target's seccomp filter forbids userfaultfd".into()),
        }
        let taken = tracer.take_descriptor(thread, libc::SYS_userfaultfd, [FLAGS as u64, 0, 0, 0, 0, 0]);
        let denied = |error: std::io::Error| format!("the target cannot make a userfaultfd: {error}");
        let descriptor = taken.map_err(|error| error.to_string())?.map_err(denied)?;
        enable(&descriptor).map_err(|errno| denied(errno.into()))?;
        let can_collapse = Status::of("self").is_ok_and(|ours| ours.mask("CapEff") & CAP_SYS_NICE != 0);
        let (process, (protected, huge)) = (tracer.process().clone(), Default::default());
        Ok(Self {
            process,
            descriptor: Some(descriptor),
            protected,
            huge,
            can_collapse,
            unmoved: Address::NULL..Address::NULL,
        })
    }

    /// Says that the process never moves the mappings of a range, so that they may be split for a moment.
    pub fn set_unmoved(&mut self, range: Range<Address>) {
        self.unmoved = range;
    }

    /// The process must be stopped, and `range` be whole mappings: one that was split could not be `mremap`ped.
    pub(super) fn register(&self, range: &Range<Address>) -> nix::Result<()> {
        let mut request = uffdio_register { range: span(range), mode: UFFDIO_REGISTER_MODE_WP.into(), ioctls: 0 };
        // SAFETY: the request takes this structure.
        unsafe { ioctl(self.descriptor.as_ref().ok_or(Errno::EBADF)?, UFFDIO_REGISTER, &mut request) }
    }

    /// Has the kernel put split huge pages together again. It leaves those that are whole alone.
    fn collapse(&self) {
        for huge in self.huge.iter().flat_map(|run| (run.start.0..run.end.0).step_by(HUGE_PAGE as usize)) {
            let range = libc::iovec { iov_base: huge as *mut _, iov_len: HUGE_PAGE as usize };
            // SAFETY: the kernel reads one iovec, whose address is the target's.
            unsafe {
                libc::syscall(
                    libc::SYS_process_madvise,
                    self.process.pidfd().as_raw_fd(),
                    &range,
                    1,
                    libc::MADV_COLLAPSE,
                    0,
                )
            };
        }
    }
}

impl Drop for WriteTracker {
    /// Closing walks the page tables of all that is registered, under a lock that the process's page faults wait for.
    /// So the heap is unregistered in parts first. Elsewhere, lifting the protection makes that walk shorter.
    fn drop(&mut self) {
        let Some(descriptor) = self.descriptor.take() else { return };
        for part in self.protected.iter().flat_map(|range| cut(range, UNREGISTERED_AT_ONCE)) {
            // SAFETY: each request takes its structure.
            let _ = unsafe {
                if self.unmoved.start <= part.start && part.end <= self.unmoved.end {
                    ioctl(&descriptor, UFFDIO_UNREGISTER, &mut span(&part))
                } else {
                    ioctl(&descriptor, UFFDIO_WRITEPROTECT, &mut uffdio_writeprotect { range: span(&part), mode: 0 })
                }
            };
        }
        drop(descriptor);
        self.collapse();
    }
}

/// A range in parts that cut no huge page.
pub(super) fn windows(range: &Range<Address>) -> impl Iterator<Item = Range<Address>> + use<> {
    cut(range, WINDOW)
}

fn cut(range: &Range<Address>, size: u64) -> impl Iterator<Item = Range<Address>> + use<> {
    let Range { start, end } = range.clone();
    let bounds = (start.0 / size..end.0.div_ceil(size)).map(move |index| Address(index * size));
    bounds.map(move |bound| bound.max(start)..(bound + size).min(end))
}

fn span(range: &Range<Address>) -> uffdio_range {
    uffdio_range { start: range.start.0, len: range.end - range.start }
}

fn enable(descriptor: &OwnedFd) -> nix::Result<()> {
    let features = (UFFD_FEATURE_WP_ASYNC | UFFD_FEATURE_WP_UNPOPULATED).into();
    // SAFETY: the request takes this structure.
    unsafe { ioctl(descriptor, UFFDIO_API, &mut uffdio_api { api: UFFD_API.into(), features, ioctls: 0 }) }
}

/// # Safety
/// `argument` must be what `request` takes.
unsafe fn ioctl<T>(descriptor: &OwnedFd, request: u32, argument: &mut T) -> nix::Result<()> {
    // SAFETY: by the caller's promise.
    Errno::result(unsafe { libc::ioctl(descriptor.as_raw_fd(), request as libc::Ioctl, std::ptr::from_mut(argument)) })
        .map(drop)
}
