//! A copy of a process that writes, maps and unmaps all the while.

use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tospace_job::Job;
use tospace_target::{Address, Copier, Memory, PAGE, Process, ProcessCopy, Target, Tracer, WriteTracker};
use tospace_testkit::{Subject, cc, eventually, rounds, thread_statuses, traced_threads, unhex};

use crate::awkward::{fatal_filter, without_perf};

const TEST: &str = "copies::a_copier_that_is_killed_or_stopped_leaves_nothing_behind";
/// Set for the copy of that test that plays the copier: the subject's id.
const ROLE: &str = "TOSPACE_TEST_COPIED";

struct Writer {
    subject: Subject,
    accounts: Vec<Address>,
}

impl Writer {
    fn start(mut wrapper: Command, arguments: &[&str]) -> Self {
        let mut subject = Subject::ready(wrapper.arg(cc("test-vms/safety/writer.c", &[])).args(arguments));
        let [first, count] = Vec::from_iter(subject.line().split(' ').map(unhex))[..] else { panic!() };
        Self { subject, accounts: (0..count).map(|index| Address(first + index * PAGE)).collect() }
    }

    fn tracer(&self) -> Tracer {
        Tracer::attach(Process::open(self.subject.pid()).unwrap()).unwrap()
    }

    fn is_balanced(&self, copy: &ProcessCopy) -> bool {
        [0, 1000].contains(&copy.words_at(&self.accounts).unwrap().into_iter().fold(0, u64::wrapping_add))
    }

    fn smaps(&self) -> String {
        fs::read_to_string(format!("/proc/{}/smaps", self.subject.pid())).unwrap()
    }

    fn has_registration(&self) -> bool {
        self.smaps().lines().any(|line| line.starts_with("VmFlags:") && line.contains(" uw"))
    }
}

/// Leaves the process paused. Gives the bytes that were left for the pause, too.
fn pre_copy(tracer: &mut Tracer, passes: usize) -> (ProcessCopy, u64, WriteTracker) {
    let (mut copier, job) = (Copier::new(tracer.process().clone(), false).unwrap(), Job::default());
    WriteTracker::check(tracer.process()).unwrap();
    let mut threads = tracer.pause().unwrap();
    let (mut tracker, mut remainder) = (WriteTracker::open(tracer, &threads).unwrap(), None);
    for _ in 0..passes {
        copier.track(&tracker, remainder).unwrap();
        tracer.resume().unwrap();
        copier.catch_up(&mut tracker, &job).unwrap();
        thread::sleep(Duration::from_millis(2));
        threads = tracer.pause().unwrap();
        remainder = Some(copier.remainder().unwrap());
    }
    let bytes = remainder.as_ref().unwrap().bytes();
    (copier.finish(remainder.unwrap(), &threads, &job).unwrap(), bytes, tracker)
}

/// Every readable byte but those of the kernel's own pages, and of code, which is compared where `with_code`.
#[track_caller]
fn assert_same(copy: &ProcessCopy, stopped: &Process, with_code: bool) {
    let mappings = stopped.mappings().unwrap();
    assert_eq!(copy.mappings().unwrap(), mappings);
    let is_clock = |label: &String| label.starts_with("[vvar") || label == "[vsyscall]";
    for mapping in mappings.iter().filter(|it| it.readable && !it.label.as_ref().is_some_and(is_clock)) {
        let length = (mapping.range.end - mapping.range.start) as usize;
        // The far end of a thread's stack, and of its arena, is never touched.
        let (start, length) = (mapping.range.end - length.min(6 << 20) as u64, length.min(6 << 20));
        if with_code || !mapping.executable {
            assert!(copy.bytes(start, length).unwrap() == stopped.bytes(start, length).unwrap(), "{mapping:?}");
        }
    }
}

#[test]
fn a_pre_copy_equals_the_stopped_process() {
    let writer = Writer::start(Command::new("env"), &[]);
    let (mut tracer, mut least) = (writer.tracer(), u64::MAX);
    for round in 0..rounds(30, 200) {
        let (copy, in_pause, _tracker) = pre_copy(&mut tracer, 1 + round % 3);
        assert_same(&copy, tracer.process(), round == 0);
        tracer.resume().unwrap();
        assert!(writer.is_balanced(&copy), "round {round}");
        least = least.min(in_pause);
    }
    assert!(least < writer.accounts.len() as u64 * PAGE, "every pause copied all: {least}");
    assert!(!writer.has_registration());
}

#[test]
fn a_page_that_has_gone_back_to_its_file_is_not_taken_for_unchanged() {
    let writer = Writer::start(Command::new("env"), &["revert"]);
    let mut tracer = writer.tracer();
    for _ in 0..rounds(40, 400) {
        let (copy, _, _tracker) = pre_copy(&mut tracer, 1);
        assert_same(&copy, tracer.process(), false);
        tracer.resume().unwrap();
    }
}

#[test]
fn a_copy_in_the_pause_equals_the_process_and_outlives_it() {
    fn test() {
        let writer = Writer::start(Command::new("env"), &[]);
        let mut tracer = writer.tracer();
        let mut copier = Copier::new(tracer.process().clone(), false).unwrap();
        copier.prepare().unwrap();
        let threads = tracer.pause().unwrap();
        let remainder = copier.remainder().unwrap();
        let copy = copier.finish(remainder, &threads, &Job::default()).unwrap();
        assert_same(&copy, tracer.process(), true);
        let pc = threads[0].registers.pc();
        let code = tracer.process().bytes(pc, 16).unwrap();
        drop(tracer);
        writer.subject.signal(Signal::SIGKILL);
        eventually("its end", || thread_statuses(writer.subject.pid(), "State")[0].starts_with('Z').then_some(()));
        assert!(writer.is_balanced(&copy));
        assert_eq!((copy.bytes(pc, 16).unwrap(), copy.thread_name(threads[0].id).unwrap()), (code, "writer".into()));
    }
    test();
    // Under a filter the copier does without `PAGEMAP_SCAN`, as it must on older kernels.
    without_perf(test);
}

#[test]
fn a_filter_that_may_kill_for_userfaultfd_is_not_tried() {
    let mut writer = Writer::start(fatal_filter(libc::SYS_userfaultfd), &[]);
    let mut tracer = writer.tracer();
    tracer.trust_seccomp(true);
    let threads = tracer.pause().unwrap();
    assert!(WriteTracker::open(&mut tracer, &threads).err().unwrap().contains("seccomp"));
    tracer.resume().unwrap();
    assert_eq!(writer.subject.ask(""), "0");
}

#[test]
fn huge_pages_are_left_as_they_were() {
    let writer = Writer::start(Command::new("env"), &["huge"]);
    let huge = || {
        let (smaps, start) = (writer.smaps(), format!("{:x}-", writer.accounts[0].0));
        smaps
            .lines()
            .skip_while(|line| !line.starts_with(&start))
            .find(|it| it.starts_with("AnonHugePages"))
            .unwrap()
            .to_owned()
    };
    let (before, mut tracer) = (huge(), writer.tracer());
    let (copy, _, tracker) = pre_copy(&mut tracer, 1);
    tracer.resume().unwrap();
    drop(tracker);
    assert!(writer.is_balanced(&copy));
    assert_eq!(huge(), before);
}

#[test]
fn a_copier_that_is_killed_or_stopped_leaves_nothing_behind() {
    if let Ok(pid) = env::var(ROLE) {
        let mut tracer = Tracer::attach(Process::open(pid.parse().unwrap()).unwrap()).unwrap();
        loop {
            let _held = pre_copy(&mut tracer, 1);
            tracer.resume().unwrap();
        }
    }
    let (mut writer, mut random) = (Writer::start(Command::new("env"), &[]), fastrand::Rng::with_seed(7));
    let pid = writer.subject.pid();
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", TEST]).env(ROLE, pid.to_string()).stdout(Stdio::null());
    let descriptors = || fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
    let open = descriptors();
    let masks = eventually("its threads", || {
        Some(thread_statuses(pid, "SigBlk")).filter(|all| all.iter().all(|it| *it == all[0]))
    });
    for round in 0..rounds(40, 500) {
        let mut copier = command.spawn().unwrap();
        eventually("the copier", || (traced_threads(pid) > 0).then_some(()));
        thread::sleep(Duration::from_micros(random.u64(..20_000).saturating_sub(5000)));
        assert_eq!(copier.try_wait().unwrap(), None);
        // A stop in a pause lasts until the copier's timer ends it.
        if round % 10 == 0 {
            kill(Pid::from_raw(copier.id() as i32), Signal::SIGSTOP).unwrap();
            assert_eq!(writer.subject.ask(""), "0", "round {round}");
        }
        copier.kill().and_then(|()| copier.wait()).unwrap();
        assert_eq!(writer.subject.ask(""), "0", "round {round}");
        let is_as_before = || descriptors() == open && thread_statuses(pid, "SigBlk") == masks;
        eventually("the end of the trampoline", || is_as_before().then_some(()));
        assert!(!writer.has_registration(), "round {round}");
    }
}
