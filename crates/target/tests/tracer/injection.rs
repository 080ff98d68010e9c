//! Calls that a thread is made to make: on a full stack, under seccomp, and with the tracer killed.

use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use tospace_target::{Address, Argument, CallStubs, Memory, Process, ProcessError, Seccomp, Target, ThreadId, Tracer};
use tospace_testkit::{Subject, cc, eventually, rounds, traced_threads, unhex};

use crate::awkward::{fatal_filter, without_perf};

const TEST: &str = "injection::a_killed_tracer_leaves_the_stack_and_the_descriptors_as_they_were";
/// Set for the copy of that test that plays the tracer: the subject's id and its line of addresses.
const ROLE: &str = "TOSPACE_TEST_CALLEE";
/// No changed byte below the stack, no blocked signal, and no error number.
const UNHARMED: &str = "0 0 0";

struct Caller {
    tracer: Tracer,
    main: ThreadId,
    stubs: CallStubs,
    deep: Address,
}

impl Caller {
    fn new(pid: u32, addresses: &str) -> Self {
        let [deep, errno, copy] = Vec::from_iter(addresses.split(' ').map(unhex).map(Address))[..] else { panic!() };
        let process = Process::open(pid).unwrap();
        let text = process.mappings().unwrap().into_iter().find(|it| it.range.contains(&errno)).unwrap().range;
        let code = process.bytes(text.start, (text.end - text.start) as usize).unwrap();
        let stubs = CallStubs::find(&*process, (text.start, &code), errno, copy).unwrap();
        Self { tracer: Tracer::attach(process).unwrap(), main: ThreadId(pid), stubs, deep }
    }

    fn call(&mut self) -> Result<Vec<i64>, ProcessError> {
        self.tracer.held(self.main)?.call(self.main, &self.stubs, self.deep, &[Argument::Number(100)])
    }
}

fn coroutine(mut wrapper: Command) -> (Subject, String) {
    let mut subject = Subject::ready(wrapper.arg(cc("test-vms/safety/coroutine.c", &[])));
    let addresses = subject.line();
    await_read(&subject);
    (subject, addresses)
}

fn await_read(subject: &Subject) {
    let is_reading = || fs::read_to_string(format!("/proc/{}/syscall", subject.pid())).unwrap().starts_with("0 ");
    eventually("the read", || is_reading().then_some(()));
}

#[test]
fn a_call_runs_on_a_stack_of_its_own_and_leaves_no_mapping() {
    let (mut subject, addresses) = coroutine(Command::new("env"));
    let mut caller = Caller::new(subject.pid(), &addresses);
    let before = caller.tracer.process().mappings().unwrap();
    assert_eq!(caller.call().unwrap(), [i64::from(subject.pid())]);
    assert_eq!(caller.tracer.process().mappings().unwrap(), before);
    assert_eq!((traced_threads(subject.pid()), subject.ask("").as_str()), (0, UNHARMED));
}

#[test]
fn a_killed_tracer_leaves_the_stack_and_the_descriptors_as_they_were() {
    if let Ok(role) = env::var(ROLE) {
        let (pid, addresses) = role.split_once(' ').unwrap();
        let mut caller = Caller::new(pid.parse().unwrap(), addresses);
        loop {
            caller.call().unwrap();
            let mut held = caller.tracer.held(caller.main).unwrap();
            held.take_descriptor(caller.main, libc::SYS_eventfd2, [0; 6]).unwrap().unwrap();
        }
    }
    let ((mut subject, addresses), mut random) = (coroutine(Command::new("env")), fastrand::Rng::with_seed(6));
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", TEST]).env(ROLE, format!("{} {addresses}", subject.pid())).stdout(Stdio::null());
    let descriptors = |pid| fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
    let open = descriptors(subject.pid());
    for round in 0..rounds(60, 2000) {
        await_read(&subject);
        let mut tracer = command.spawn().unwrap();
        eventually("the tracer", || (traced_threads(subject.pid()) > 0).then_some(()));
        thread::sleep(Duration::from_micros(random.u64(..10_000)));
        assert_eq!(tracer.try_wait().unwrap(), None);
        tracer.kill().and_then(|()| tracer.wait()).unwrap();
        assert_eq!((subject.ask("").as_str(), descriptors(subject.pid())), (UNHARMED, open), "round {round}");
    }
}

#[test]
fn a_call_that_a_filter_may_kill_for_is_refused() {
    for fatal in [libc::SYS_mmap + 1000, libc::SYS_gettid, libc::SYS_rt_sigreturn] {
        let (mut subject, addresses) = coroutine(fatal_filter(fatal));
        let expected = match (nix::unistd::geteuid().is_root(), fatal > 1000) {
            (true, true) => None,
            (true, false) => Some(Seccomp::Kills),
            (false, _) => Some(Seccomp::Unknown),
        };
        let refusal = Caller::new(subject.pid(), &addresses).call().err().map(|error| match error {
            ProcessError::Seccomp { answer, .. } => answer,
            other => panic!("{other}"),
        });
        assert_eq!((refusal, subject.ask("").as_str()), (expected, UNHARMED));
    }
}

#[test]
fn a_filter_that_cannot_be_read_is_not_taken_for_ours() {
    let (mut subject, addresses) = coroutine(fatal_filter(libc::SYS_memfd_create));
    let pid = subject.pid();
    without_perf(move || {
        let mut caller = Caller::new(pid, &addresses);
        let answer = caller.tracer.held(caller.main).unwrap().seccomp(caller.main, &[libc::SYS_memfd_create]);
        assert_eq!(answer, Seccomp::Unknown);
        assert!(caller.call().unwrap_err().to_string().contains("--trust-seccomp"));
        caller.tracer.trust_seccomp(true);
        assert_eq!(caller.call().unwrap(), [i64::from(pid)]);
    });
    assert_eq!(subject.ask(""), UNHARMED);
}
