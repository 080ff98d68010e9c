//! Launch, new threads, forks, exec and exit.

use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{self, Child, Command, ExitStatus};
use std::{fs, thread};

use libc::c_int;
use nix::errno::Errno;
use tospace_protocol::Exited;

use super::children::Launched;
use super::code::{Breakpoints, ProcMem};
use super::ptrace::{self, Report, Request};
use super::signal::SignalChooser;
use super::tracee::Tracee;
use super::{Event, Result, Tracer};
use crate::process::{Status, refusal};
use crate::{Process, ProcessError, Target, ThreadId};

/// How the tracer learnt of the present program, so that no exec is reported twice.
#[derive(Clone, Copy)]
pub(super) enum LastExec {
    Reported,
    Found,
    /// It is not ours to read, as after the exec of a set-user-id program.
    Unreadable,
}

impl Tracer {
    /// Runs a program, which is paused before its first instruction. While it is traced, it ends if tospace does.
    pub fn launch(command: Command) -> Result<Self> {
        let program = command.get_program().to_string_lossy().into_owned();
        let mut child = spawn_traced(command).map_err(|source| ProcessError::Launch { program, source })?;
        let main = ThreadId(child.id());
        let mut tracer = match Process::open(main.0).and_then(Self::attach) {
            Ok(tracer) => tracer,
            Err(error) => {
                let _ = child.kill().and_then(|()| child.wait());
                return Err(error);
            }
        };
        tracer.child = Some(Launched::Spawned(child));
        tracer.seccomp.inherit();
        tracer.tracees.insert(main, Tracee::default());
        let _ = Request::SetOptions.send(main, tracer.options());
        let _ = Request::Interrupt.send(main, 0).and_then(|()| Request::Continue.send(main, 0));
        tracer.is_paused = true;
        tracer.wait_while(&[main], |_, tracee| tracee.stop.is_none())?;
        Ok(tracer)
    }

    /// Ends a launched child, and waits until it is gone. An attached process is left alone.
    pub fn kill(&mut self) {
        if self.child.is_some() && self.exit.is_none() {
            // SAFETY: the call takes no pointer, and the id is that of our child or tracee until we reap it.
            unsafe { libc::kill(self.process.pid() as i32, libc::SIGKILL) };
            while self.exit.is_none() {
                if !self.handle_any_report() {
                    self.sleep(super::AUDIT_INTERVAL);
                }
            }
        }
    }

    /// A traced thread has made a thread or a process, which the kernel has given us too.
    pub(super) fn on_clone(&mut self, parent: ThreadId) {
        self.tracees.entry(parent).or_default().cloning = true;
        self.review_signal(parent);
        self.tracees.entry(parent).or_default().cloning = false;
        let Ok(child) = ptrace::event_thread(parent) else { return };
        if !self.process.has_thread(child) {
            self.detach_child(child);
        } else if !self.tracees.contains_key(&child) && Request::Interrupt.send(child, 0).is_ok() {
            self.tracees.insert(child, Tracee { cloning: true, ..Tracee::default() });
        }
    }

    /// A stop in another process: a fork whose parent has yet to report it, or a thread that an earlier tracer left.
    pub(super) fn on_foreign_stop(&mut self, thread: ThreadId, signal: c_int, event: c_int) {
        let is_fork = || Status::of(thread).is_ok_and(|status| status.number("PPid") == self.process.pid());
        if self.child.is_some() && is_fork() {
            ptrace::take_stop(thread);
        } else {
            super::pending_detach::detach(thread, signal, event);
        }
    }

    /// Detaches from a new process at its first stop, with our breakpoints taken out of its memory.
    pub(super) fn detach_child(&mut self, child: ThreadId) {
        let is_ours = || Status::of(child).is_ok_and(|status| !status.has_ended() && status.number("TracerPid") != 0);
        while ptrace::context(child).is_err() {
            if !is_ours() || Request::Interrupt.send(child, 0).is_err() {
                return;
            }
            self.sleep(super::AUDIT_INTERVAL);
        }
        if let Ok(mem) = ProcMem::open(Path::new(&format!("/proc/{child}"))) {
            self.breakpoints.known().for_each(|address| self.breakpoints.restore_original(&mem, address));
        }
        self.hand_over(child);
    }

    /// A traced thread has run another program, and taken the main thread's id.
    pub(super) fn on_exec(&mut self, main: ThreadId) {
        let former = ptrace::event_thread(main).ok().and_then(|former| self.tracees.remove(&former));
        if let Some(mut former) = former {
            former.signal.restore_mask(main);
        }
        self.tracees.clear();
        self.tracees.insert(main, Tracee::default());
        self.begin_program(true);
        self.is_paused |= self.child.is_some();
    }

    /// Finds an exec by a thread that is not traced.
    pub(super) fn notice_exec(&mut self) {
        if self.exit.is_none() && self.mem.is_gone() && self.process.memory_thread().is_some() {
            // If that thread is traced after all, it is about to say so.
            let main = self.main_thread();
            let is_traced = Status::of(main).is_ok_and(|status| status.number("TracerPid") != 0);
            if !is_traced || self.tracees.get(&main).is_some_and(|tracee| tracee.stop.is_some()) {
                self.tracees.retain(|_, tracee| is_traced && tracee.stop.is_some());
                self.begin_program(false);
            }
        }
    }

    /// `is_reported` is false if the exec was found by its effect, which can be before the kernel reports it.
    fn begin_program(&mut self, is_reported: bool) {
        let was_reported = match self.last_exec {
            LastExec::Unreadable => !is_reported,
            LastExec::Found => is_reported && !self.mem.is_gone(),
            LastExec::Reported => false,
        };
        self.last_exec = match self.process.directory().and_then(|directory| ProcMem::open(&directory)) {
            Ok(mem) => {
                self.mem = mem;
                if is_reported { LastExec::Reported } else { LastExec::Found }
            }
            Err(_) => LastExec::Unreadable,
        };
        if was_reported {
            return;
        }
        (self.breakpoints, self.chooser) = (Breakpoints::default(), SignalChooser::default());
        (self.detours, self.stubs, self.trampolines) = Default::default();
        self.traps.clear();
        self.hardware.clear();
        self.tracing_all = false;
        self.execs += 1;
        self.events.push_back(Event::Exec);
    }

    pub(super) fn on_end(&mut self, thread: ThreadId, report: Report) {
        self.forget(thread);
        if thread != self.main_thread() {
            return ptrace::reap(thread);
        }
        // The main thread's end is reported last. Reaping passes it on to the parent, unless that is our own process.
        if self.child.is_some() || Status::of(thread).is_ok_and(|status| status.number("PPid") != process::id()) {
            ptrace::reap(thread);
        }
        self.end(match report {
            Report::Killed(signal) => Exited { signal: Some(signal), ..Exited::default() },
            Report::Exited(status) => Exited { status: Some(status), ..Exited::default() },
            Report::Stopped { .. } => Exited::default(),
        });
    }

    /// Finds the end of a process whose main thread is not traced. True if it has ended.
    pub(super) fn notice_exit(&mut self) -> bool {
        if self.exit.is_none() && self.process.has_exited() {
            while self.handle_any_report() {}
            if self.exit.is_none() {
                let status = match self.child() {
                    Some(child) => child.wait().ok(),
                    None => exit_status(&self.process),
                };
                let (status, signal) = status.map_or((None, None), |status| (status.code(), status.signal()));
                self.end(Exited { status, signal, exec: None });
            }
        }
        self.exit.is_some()
    }

    fn end(&mut self, exit: Exited) {
        self.ids().into_iter().for_each(|thread| self.forget(thread));
        self.exit = Some(exit);
    }
}

/// Why the memory of a process could not be opened.
pub(super) fn open_error(process: &Process, error: io::Error) -> ProcessError {
    match process.memory_thread() {
        None => ProcessError::Exited(process.pid()),
        Some(thread) if error.kind() == io::ErrorKind::PermissionDenied => refusal(process.pid(), ThreadId(thread)),
        Some(_) => ProcessError::system("open the target's memory")(error),
    }
}

/// Gives a child that is seized, and stopped at its exec. `PTRACE_TRACEME` would not allow interrupts later.
fn spawn_traced(mut command: Command) -> io::Result<Child> {
    let (mut ours, theirs) = UnixStream::pair()?;
    let parents_end = ours.as_raw_fd();
    let await_tracer = move || {
        // SAFETY: this is the child's own copy, which nothing in it uses.
        unsafe { libc::close(parents_end) };
        (&theirs).write_all(&process::id().to_ne_bytes())?;
        (&theirs).read_exact(&mut [0])
    };
    // SAFETY: the closure only makes system calls, which is allowed between fork and exec.
    unsafe { command.pre_exec(await_tracer) };
    // `spawn` returns only after the exec, so another thread calls it.
    let spawner = thread::Builder::new().spawn(move || command.spawn())?;
    let mut trace = || -> io::Result<()> {
        let mut id = [0; 4];
        ours.read_exact(&mut id)?;
        let main = ThreadId(u32::from_ne_bytes(id));
        Request::Seize.send(main, libc::PTRACE_O_TRACEEXEC | libc::PTRACE_O_EXITKILL)?;
        ours.write_all(&[0])?;
        loop {
            match ptrace::wait(Some(main), libc::WEXITED | libc::WNOWAIT) {
                Ok(Some((_, Report::Stopped { event: libc::PTRACE_EVENT_EXEC, .. }))) => return Ok(()),
                Ok(Some((_, Report::Stopped { signal, event }))) => {
                    Request::Continue.send(main, if event == 0 { signal } else { 0 })?
                }
                Err(Errno::EINTR) => {}
                _ => return Err(io::ErrorKind::UnexpectedEof.into()),
            }
        }
    };
    let traced = trace();
    let _ = ours.shutdown(std::net::Shutdown::Both);
    let spawned = spawner.join().map_err(|_| io::Error::other("the thread that starts it failed"))?;
    match (traced, spawned) {
        (Err(error), _) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error),
        (_, spawned) => spawned,
    }
}

/// How another's child ended: from `/proc` while it is a zombie, and after that from its pidfd, on Linux 6.15 and later.
fn exit_status(process: &Process) -> Option<ExitStatus> {
    let as_zombie = || {
        let stat = fs::read(format!("/proc/{}/stat", process.pid())).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let mut fields = stat.rsplit_once(") ")?.1.split_whitespace();
        fields.next().filter(|&state| state == "Z").and(fields.nth(48))?.parse().ok()
    };
    let once_reaped = || {
        // SAFETY: zeroes are a valid `pidfd_info`, whose size is part of the request's number.
        unsafe {
            let mut info: libc::pidfd_info = std::mem::zeroed();
            info.mask = libc::PIDFD_INFO_EXIT.into();
            let answered = libc::ioctl(process.pidfd().as_raw_fd(), libc::PIDFD_GET_INFO, &mut info) == 0;
            (answered && info.mask & u64::from(libc::PIDFD_INFO_EXIT) != 0).then_some(info.exit_code)
        }
    };
    as_zombie().or_else(once_reaped).map(ExitStatus::from_raw)
}
