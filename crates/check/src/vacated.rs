//! Makes the memory that a collection has vacated unreadable, until the program allocates there or collects again.
//!
//! Only a read is a finding. A write may be an allocation, so it makes the pages around it accessible, twice as many
//! each time. The kernel would fail where a thread faults, so a system call that may be given a new object does so too.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use rangemap::RangeSet;
use tospace_heap::{HeapView, Role, Space};
use tospace_protocol::{Address, Culprit, Error, Finding, FindingKind, Frame};
use tospace_runtime::Subject;
use tospace_symbols::{Modules, Unwinder};
use tospace_target::{PAGE, Seccomp, Target, Thread, ThreadId, Tracer, is_glibc};

pub const KEEP_IN_ROOT: &str =
    "keep the value in a root across every call that can collect, and read it back afterwards";

/// An allocator may read a header before it sets it, and before it moves its mark: so far ahead.
const ALLOCATOR_REACH: u64 = 64;
/// After a collection, threads stop at so many system calls. Then all that they can allocate in is made accessible.
const MOST_SYSCALLS: u32 = 64;
/// The system calls that touch only memory which their arguments point to.
const SHALLOW_SYSCALLS: [i64; 10] = {
    use libc::*;
    [
        SYS_read,
        SYS_write,
        SYS_futex,
        SYS_sched_yield,
        SYS_nanosleep,
        SYS_clock_nanosleep,
        SYS_clock_gettime,
        SYS_rt_sigprocmask,
        SYS_rt_sigreturn,
        SYS_brk,
    ]
};
/// The function that read is looked for among so many frames.
const MOST_FRAMES: usize = 32;

pub type Pages = RangeSet<Address>;

pub struct Vacated {
    /// Those that are unreadable. A fork may come at any moment, so it is never less.
    protected: Arc<Mutex<Pages>>,
    /// What was made unreadable after the last collection. Another thread may have faulted on a page before it was lifted.
    all: Pages,
    /// The spaces among those that the program allocates in.
    in_use: Pages,
    /// The pages that held cells when the last collection began.
    occupied: Pages,
    collection: u64,
    /// Bytes to be made accessible on each side of the next write.
    stride: u64,
    syscalls: u32,
}

fn page(address: Address) -> Address {
    Address(address.0 / PAGE * PAGE)
}

fn pages_around(range: &Range<Address>) -> Range<Address> {
    page(range.start)..page(range.end + (PAGE - 1))
}

fn set_of(ranges: impl IntoIterator<Item = Range<Address>>) -> Pages {
    ranges.into_iter().filter(|range| !range.is_empty()).collect()
}

/// The part of a space that the program has yet to allocate in. It lies on the other side of the mark than the cells.
fn free_part(view: &dyn HeapView, space: &Space) -> Range<Address> {
    let extents = view.extents().unwrap_or_default();
    let next = extents.get(extents.partition_point(|extent| extent.range.start < space.top));
    let is_downward =
        next.is_some_and(|it| it.range.start < space.range.end) || space.top == space.range.end && space.used == 0;
    match space.role {
        Role::Vacated => space.range.clone(),
        _ if is_downward => space.range.start..space.top,
        _ => space.top..space.range.end,
    }
}

/// Gives access back to those of `pages` that still lack it: the program may have mapped something else there.
pub fn make_accessible(tracer: &mut Tracer, thread: ThreadId, pages: &Pages) -> Result<(), Error> {
    if pages.is_empty() {
        return Ok(());
    }
    let mappings = tracer.process().mappings().unwrap_or_default();
    let unreadable = set_of(mappings.into_iter().filter(|it| !it.readable).map(|it| it.range));
    pages.intersection(&unreadable).try_for_each(|run| Ok(tracer.protect(thread, run, true)?))
}

impl Vacated {
    pub fn new(protected: Arc<Mutex<Pages>>) -> Self {
        let (all, in_use, occupied, collection, stride, syscalls) = Default::default();
        Self { protected, all, in_use, occupied, collection, stride, syscalls }
    }

    /// A collection is about to begin.
    pub fn note_cells(&mut self, view: &dyn HeapView) {
        self.occupied = set_of(view.extents().unwrap_or_default().iter().map(|extent| pages_around(&extent.range)));
    }

    /// A collection has ended, and the program is paused.
    pub fn protect(
        &mut self,
        tracer: &mut Tracer,
        thread: ThreadId,
        view: &dyn HeapView,
        collection: u64,
    ) -> Result<(), Error> {
        let Ok(extents) = view.extents() else { return Ok(()) };
        let stacks: Vec<_> = tracer.pause()?.iter().map(|thread| thread.registers.sp()).collect();
        if tracer.seccomp(thread, &[libc::SYS_mprotect, libc::SYS_getpid]) != Seccomp::Allows {
            return Ok(());
        }
        let spaces = || view.spaces().iter().filter(|space| !stacks.iter().any(|sp| space.range.contains(sp)));
        let free = spaces().map(|space| free_part(view, space)).map(|it| page(it.start + (PAGE - 1))..page(it.end));
        let mappings = tracer.process().mappings().unwrap_or_default().into_iter();
        let data = mappings
            .filter(|it| it.readable && it.writable && !it.executable && it.label.as_deref() != Some("[stack]"));
        self.all = &(&set_of(free) & &self.occupied) & &set_of(data.map(|mapping| mapping.range));
        extents.iter().for_each(|extent| self.all.remove(pages_around(&extent.range)));
        let in_use = spaces().filter(|space| space.role != Role::Vacated && self.all.overlaps(&space.range));
        self.in_use = set_of(in_use.map(|space| space.range.clone()));
        (self.collection, self.stride, self.syscalls) = (collection, 0, 0);
        self.protected.lock().clone_from(&self.all);
        tracer.catch_syscalls(!self.in_use.is_empty());
        self.all.iter().try_for_each(|run| Ok(tracer.protect(thread, run.clone(), false)?))
    }

    /// Makes everything accessible again.
    pub fn lift(&mut self, tracer: &mut Tracer, thread: ThreadId) -> Result<(), Error> {
        tracer.catch_syscalls(false);
        self.lift_within(tracer, thread, &self.all)
    }

    fn lift_within(&self, tracer: &mut Tracer, thread: ThreadId, bounds: &Pages) -> Result<(), Error> {
        let pages = &*self.protected.lock() & bounds;
        make_accessible(tracer, thread, &pages)?;
        pages.into_iter().for_each(|run| self.protected.lock().remove(run));
        Ok(())
    }

    /// Whether a fault at `address` is due to this protection.
    pub fn explains(&self, tracer: &Tracer, address: Address) -> bool {
        let is_writable = || {
            let mappings = tracer.process().mappings().unwrap_or_default();
            mappings.iter().any(|it| it.writable && it.range.contains(&address))
        };
        self.protected.lock().contains(&address) || self.all.contains(&address) && is_writable()
    }

    /// Lets a thread that has faulted go on.
    pub fn on_fault(
        &mut self,
        subject: &mut dyn Subject,
        modules: &Modules,
        thread: &Thread,
        address: Address,
    ) -> Result<Option<Finding>, Error> {
        let tracer = subject.tracer();
        let run = self.protected.lock().get(&address).cloned();
        let is_load = run.is_some() && tracer.faulted_on_load(thread, address);
        let reach = if is_load { 0 } else { self.stride };
        self.stride = if is_load { self.stride } else { (2 * self.stride).max(PAGE) };
        let around = Address(page(address).0.saturating_sub(reach))..page(address) + PAGE + reach;
        self.lift_within(tracer, thread.id, &(&set_of([around]) & &set_of(run.clone())))?;
        // Where the mark lags, the edge of what is still unreadable shows how far the allocator has got.
        let is_at_edge = |run: Range<Address>| (address - run.start).min(run.end - address) < ALLOCATOR_REACH;
        if !is_load || self.in_use.contains(&address) && run.is_some_and(is_at_edge) {
            return Ok(None);
        }
        let user = user(modules, thread);
        // A view cannot be made while cells that the program has yet to touch are unreadable.
        self.lift_within(tracer, thread.id, &self.in_use)?;
        let view = subject.view()?;
        let Some(space) = view.space_at(address) else { return Ok(None) };
        let is_free = space.role == Role::Vacated || address.0.abs_diff(space.top.0) >= ALLOCATOR_REACH;
        if !is_free || !free_part(&*view, space).contains(&address) {
            return Ok(None);
        }
        let Frame { function, file, line, .. } = user;
        let (who, collection) = (function.as_deref().unwrap_or("the program"), self.collection);
        let message =
            format!("{who} reads {address}, in a part of {} that collection {collection} has vacated", space.name);
        let (kind, culprit, remedy) = (FindingKind::StalePointer, Some(Culprit::Program), Some(KEEP_IN_ROOT.into()));
        Ok(Some(Finding {
            kind,
            message,
            value: Some(address),
            culprit,
            function,
            file,
            line,
            remedy,
            ..Finding::default()
        }))
    }

    /// A thread is held at the entry of a system call.
    pub fn on_syscall(
        &mut self,
        tracer: &mut Tracer,
        thread: ThreadId,
        number: i64,
        arguments: [u64; 6],
    ) -> Result<(), Error> {
        self.syscalls += 1;
        // The other registers often hold what earlier code left.
        let count = if matches!(number, libc::SYS_read | libc::SYS_write) { 2 } else { arguments.len() };
        let is_given_heap = arguments[..count].iter().any(|&argument| self.in_use.contains(&Address(argument)));
        if SHALLOW_SYSCALLS.contains(&number) && !is_given_heap && self.syscalls < MOST_SYSCALLS {
            return Ok(());
        }
        tracer.catch_syscalls(false);
        tracer.postpone_syscall(thread)?;
        self.lift_within(tracer, thread, &self.in_use)
    }
}

/// The innermost function of a thread that is not from the C library, or inlined from a standard one.
fn user(modules: &Modules, thread: &Thread) -> Frame {
    let is_standard = |frame: &Frame| {
        let is_header = |file: &str| file.starts_with("/rustc/") || file.starts_with("/usr/include/");
        frame.module.as_deref().is_some_and(is_glibc) || frame.file.as_deref().is_some_and(is_header)
    };
    let sites = Unwinder::new(modules, thread, None).take(MOST_FRAMES).map(|frame| frame.site());
    let own = sites.flat_map(|site| modules.describe_inlined(site)).find(|frame| !is_standard(frame));
    own.unwrap_or_else(|| modules.describe(thread.registers.pc()))
}
