//! `test-vms/safety/awkward.c` under a tracer.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::thread;

use tospace_target::{Address, Event, Process, Target, Thread, ThreadId, Tracer, Trap, TrapKind};
use tospace_testkit::{PATIENCE, cc, thread_statuses, traced_threads, unhex};

pub fn program() -> PathBuf {
    cc("test-vms/safety/awkward.c", &[])
}

/// Runs its arguments under a filter that kills for one system call.
pub fn fatal_filter(call: libc::c_long) -> Command {
    let mut command = Command::new(cc("test-vms/safety/deny.c", &[]));
    command.arg(call.to_string());
    command
}

/// Runs a test twice: as it is, and on a thread to which a seccomp filter denies `perf_event_open`.
pub fn with_and_without_perf(test: fn()) {
    test();
    without_perf(test);
}

#[allow(unsafe_code)]
pub fn without_perf(test: impl FnOnce() + Send + 'static) {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, sock_filter, sock_fprog};
    let rule = |code: u32, k: u32, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut rules = [
        rule(BPF_LD | BPF_ABS, 0, 0),
        rule(BPF_JMP | BPF_JEQ, libc::SYS_perf_event_open as u32, 1),
        rule(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        rule(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let confined = thread::spawn(move || {
        let filter = sock_fprog { len: rules.len() as u16, filter: rules.as_mut_ptr() };
        nix::sys::prctl::set_no_new_privs().unwrap();
        // SAFETY: the filter is valid, and only read.
        assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter) }, 0);
        test();
    });
    confined.join().unwrap();
}

pub struct Awkward {
    pub tracer: Tracer,
    /// 600 pages of words that hold their own addresses.
    pub words: Address,
    pub cell: Address,
    pub probes: Vec<Address>,
    /// What was seen while waiting for answers. Each hit was released.
    pub hits: Vec<(Thread, Trap)>,
    pub other_events: Vec<Event>,
    child: Option<Child>,
    orders: ChildStdin,
    answers: Receiver<String>,
}

fn piped(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    command
}

impl Awkward {
    pub fn attached() -> Self {
        Self::attached_to(&program())
    }

    pub fn attached_to(program: &Path) -> Self {
        let child = piped(program).spawn().unwrap();
        Self::new(Tracer::attach(Process::open(child.id()).unwrap()).unwrap(), Some(child))
    }

    pub fn launched() -> Self {
        let mut tracer = Tracer::launch(piped(&program())).unwrap();
        tracer.resume().unwrap();
        Self::new(tracer, None)
    }

    fn new(mut tracer: Tracer, mut child: Option<Child>) -> Self {
        // Under `without_perf` the subject has that filter too, which then cannot be read.
        tracer.trust_seccomp(true);
        let (waker, (sender, answers)) = (tracer.waker(), channel());
        let pipes = child.as_mut().or(tracer.child()).unwrap();
        let (orders, output) = (pipes.stdin.take().unwrap(), BufReader::new(pipes.stdout.take().unwrap()));
        thread::spawn(move || output.lines().try_for_each(|line| sender.send(line.unwrap()).map(|()| waker.wake())));
        let (words, cell, probes, hits, other_events) = Default::default();
        let mut subject = Self { tracer, words, cell, probes, hits, other_events, child, orders, answers };
        subject.await_ready();
        subject
    }

    pub fn await_ready(&mut self) {
        let addresses: Vec<_> = self.answer().split(' ').skip(1).map(|word| Address(unhex(word))).collect();
        (self.words, self.cell, self.probes) = (addresses[0], addresses[1], addresses[2..].to_vec());
    }

    pub fn main_thread(&self) -> ThreadId {
        ThreadId(self.tracer.process().pid())
    }

    pub fn breakpoint(&self, probe: usize, thread: Option<ThreadId>) -> Trap {
        Trap { address: self.probes[probe], thread, kind: TrapKind::Execute }
    }

    /// A breakpoint, and a watchpoint too where there are any. Each is hit once in a round of work.
    pub fn each_kind(&self, thread: Option<ThreadId>) -> Vec<Trap> {
        [self.breakpoint(0, thread)].into_iter().chain(self.tracer.watchpoints().map(|_| self.watchpoint())).collect()
    }

    pub fn watchpoint(&self) -> Trap {
        Trap { address: self.cell, thread: None, kind: TrapKind::Write { length: 8 } }
    }

    pub fn send(&mut self, order: &str) {
        writeln!(self.orders, "{order}").unwrap();
    }

    pub fn try_answer(&mut self) -> Option<String> {
        self.answers.try_recv().ok()
    }

    pub fn record(&mut self, event: Option<Event>) {
        match event {
            Some(Event::Hit { thread, trap }) => {
                assert!(trap.kind != TrapKind::Execute || thread.registers.pc() == trap.address);
                self.hits.push((thread, trap));
                self.tracer.release(thread.id).unwrap();
            }
            Some(Event::Exited(exit)) => panic!("the subject ended: {exit:?}"),
            other => self.other_events.extend(other),
        }
    }

    pub fn answer(&mut self) -> String {
        let start = std::time::Instant::now();
        loop {
            if let Some(answer) = self.try_answer() {
                return answer;
            }
            assert!(start.elapsed() < PATIENCE, "no answer");
            let event = self.tracer.wait(Some(PATIENCE)).unwrap();
            self.record(event);
        }
    }

    pub fn ask(&mut self, order: &str) -> String {
        self.send(order);
        self.answer()
    }

    /// The next event, which is not recorded.
    pub fn event(&mut self) -> Event {
        (0..100).find_map(|_| self.tracer.wait(Some(PATIENCE / 100)).unwrap()).expect("an event")
    }

    pub fn hits_of(&self, trap: Trap) -> usize {
        self.hits.iter().filter(|(_, hit)| *hit == trap).count()
    }

    /// A field of every thread's status, as the kernel has it.
    pub fn statuses(&self, field: &str) -> Vec<String> {
        thread_statuses(self.main_thread().0, field)
    }

    pub fn traced_threads(&self) -> usize {
        traced_threads(self.main_thread().0)
    }
}

impl Drop for Awkward {
    fn drop(&mut self) {
        self.tracer.kill();
        if let Some(child) = &mut self.child {
            let _ = child.kill();
            while !matches!(self.tracer.wait(None), Ok(Some(Event::Exited(_)))) {}
            let _ = child.wait();
        }
    }
}
