//! SIGKILL of a tracer that does nothing but stop its target, so that most kills come at a delicate moment.

use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use tospace_target::{Address, Event, Process, ThreadId, Tracer, Trap, TrapKind};
use tospace_testkit::{eventually, rounds, unhex};

use crate::awkward::{Awkward, with_and_without_perf};

const TEST: &str = "killed::the_target_outlives_its_tracer";
/// Set for the copy of this test that plays the tracer: the subject's id, a probe and the cell.
const ROLE: &str = "TOSPACE_TEST_TRACEE";

fn trace_until_killed(role: &str) -> ! {
    let [pid, probe, cell] = role.split(' ').map(unhex).collect::<Vec<_>>()[..] else { panic!("{role}") };
    let (main, process) = (ThreadId(pid as u32), Process::open(pid as u32).unwrap());
    loop {
        let mut tracer = Tracer::attach(process.clone()).unwrap();
        tracer.trust_seccomp(true);
        let watch = Trap { address: Address(cell), thread: None, kind: TrapKind::Write { length: 8 } };
        let mut traps = vec![Trap { address: Address(probe), thread: Some(main), kind: TrapKind::Execute }];
        traps.extend(tracer.watchpoints().map(|_| watch));
        tracer.pause().unwrap();
        assert_eq!(tracer.syscall(main, libc::SYS_getpid, [0; 6]).unwrap(), pid as i64);
        tracer.set_traps(&traps).unwrap();
        tracer.resume().unwrap();
        for _ in 0..20 {
            if let Some(Event::Hit { thread, .. }) = tracer.wait(Some(Duration::from_micros(100))).unwrap() {
                tracer.release(thread.id).unwrap();
            }
        }
    }
}

#[test]
fn the_target_outlives_its_tracer() {
    if let Ok(role) = env::var(ROLE) {
        trace_until_killed(&role);
    }
    with_and_without_perf(|| {
        let (mut subject, mut random) = (Awkward::attached(), fastrand::Rng::with_seed(4));
        subject.ask("idle 2");
        subject.ask("catch");
        let masks = subject.ask("mask");
        let role = format!("{:#x} {} {}", subject.main_thread().0, subject.probes[0], subject.cell);
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", TEST]).env(ROLE, role).stdout(Stdio::null());
        for round in 0..rounds(40, 1000) {
            // The subject waits in `read`, or works under a storm of numbered signals.
            let is_busy = round % 4 != 0;
            let mut tracer = command.spawn().unwrap();
            eventually("the tracer", || (subject.traced_threads() > 0).then_some(()));
            if is_busy {
                subject.send("storm 200");
            }
            thread::sleep(Duration::from_micros(random.u64(..4000)));
            assert_eq!(tracer.try_wait().unwrap(), None);
            tracer.kill().and_then(|()| tracer.wait()).unwrap();
            if is_busy {
                let answer = subject.answer();
                assert!(answer.starts_with("200 0 "), "round {round}: {answer}");
            }
            assert_eq!([subject.ask("work 3"), subject.ask("mask")], ["ok", &masks], "round {round}");
        }
    });
}
