//! SIGKILL of tospace at random moments.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use tospace_testkit::{PATIENCE, Subject, eventually, is_suspended, java, rounds, thread_statuses};

use crate::world::{Stops, follows_nodes, held_threads, is_traced, vm_with_nodes};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Moment {
    Attaching,
    Paused,
    Following,
    AtABreakpoint,
}

impl Moment {
    const ALL: [Self; 4] = [Self::Attaching, Self::Paused, Self::Following, Self::AtABreakpoint];

    fn has_come(self, subject: &Subject) -> bool {
        let (held, all) = held_threads(subject);
        match self {
            Self::Attaching => is_traced(subject),
            Self::Paused => held == all,
            Self::Following => held == 0 && is_traced(subject),
            Self::AtABreakpoint => held > 0,
        }
    }
}

/// Kills a `follow` of `root` around each kind of moment in turn, each time with the order `collect` under way.
/// `check` has the subject show that it is sound.
fn kill_followers(subject: &mut Subject, root: &str, collect: &str, count: usize, check: impl Fn(&mut Subject)) {
    let mut random = fastrand::Rng::with_seed(5);
    let mut linger = || std::thread::sleep(Duration::from_micros(random.u64(..6000).saturating_sub(3000)));
    let mask = thread_statuses(subject.pid(), "SigBlk")[0].clone();
    for round in 0..count {
        let (moment, stops) = (Moment::ALL[round % 4], Stops::BOTH[round / 4 % 2]);
        let mut follower = Subject::spawn(&mut stops.tospace(&["follow", &subject.arg(), "--root", root]));
        if moment >= Moment::Following {
            follower.skip_to("following");
            await_moment(Moment::Following, subject, PATIENCE);
        }
        if moment == Moment::AtABreakpoint {
            // A hit lasts microseconds, unless tospace is frozen.
            follower.signal(Signal::SIGSTOP);
            eventually("the freeze", || is_suspended(follower.pid()).then_some(()));
        }
        subject.send(collect);
        match moment {
            Moment::Following => {}
            // A first pause may be over before it is seen. The kill then comes while following.
            Moment::Paused => {
                assert!(await_moment(Moment::Attaching, subject, PATIENCE));
                await_moment(moment, subject, Duration::from_millis(50));
            }
            // Its timer may continue it first.
            Moment::AtABreakpoint => {
                eventually("a hit", || (moment.has_come(subject) || !is_suspended(follower.pid())).then_some(()))
            }
            _ => assert!(await_moment(moment, subject, PATIENCE), "round {round}"),
        }
        linger();
        assert!(follower.is_running(), "round {round}");
        drop(follower);
        assert_eq!((is_traced(subject), subject.line().as_str()), (false, "ok"), "round {round}");
        check(subject);
    }
    assert_eq!(thread_statuses(subject.pid(), "SigBlk")[0], mask);
}

/// It spins, as a moment may be short.
fn await_moment(moment: Moment, subject: &Subject, patience: Duration) -> bool {
    let start = Instant::now();
    (0..).take_while(|_| start.elapsed() < patience).any(|_| moment.has_come(subject))
}

#[test]
fn a_vm_runs_on_after_every_kill() {
    let mut vm = vm_with_nodes();
    vm.run("churn(2, 20)");
    kill_followers(&mut vm, "v", "gc(3)", rounds(16, 500), |vm| {
        vm.run("gc(2)");
        assert_eq!(vm.ask("v[99].id"), "99");
    });
    vm.run("stop()");
    Stops::BOTH.into_iter().for_each(|stops| follows_nodes(&mut stops.attach(&vm), &mut vm));
    assert!(vm.finish().0.success());
}

#[test]
fn a_jvm_runs_on_after_every_kill() {
    let mut jvm = Subject::ready(&mut java(17, &["-Xmx32m", "-XX:+UseSerialGC"], "Shop"));
    assert_eq!(jvm.ask("parcels 10"), "ok");
    kill_followers(&mut jvm, "Shop.parcels", "young 2", rounds(8, 500), |jvm| {
        for order in ["young 1", "parcels 10"] {
            assert_eq!(jvm.ask(order), "ok");
        }
    });
    assert_eq!(jvm.ask("full 1"), "ok");
    assert!(jvm.finish().0.success());
}
