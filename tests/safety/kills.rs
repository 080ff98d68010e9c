//! SIGKILL of tospace at random moments.

use std::collections::BTreeMap;
use std::process::Stdio;
use std::time::{Duration, Instant};

use tospace_testkit::{PATIENCE, Subject, java, rounds};

use crate::world::{Stops, follows_nodes, held_threads, is_traced, statuses, vm_with_nodes};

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
            Self::AtABreakpoint => (1..all).contains(&held),
        }
    }
}

/// Kills `follow` around each kind of moment in turn. `check` has the subject show that it is sound.
fn kill_followers(subject: &mut Subject, kind: &str, count: usize, check: impl Fn(&mut Subject)) {
    let mut random = fastrand::Rng::with_seed(5);
    let (masks, mut met) = (statuses(subject.pid(), "SigBlk")[0].clone(), BTreeMap::<_, usize>::new());
    for round in 0..count {
        let (moment, stops) = (Moment::ALL[round % 4], Stops::BOTH[round / 4 % 2]);
        let mut command = stops.tospace(&["follow", &subject.arg(), "--type", kind, "--limit", "50"]);
        let mut follower = Subject::spawn(command.stderr(Stdio::inherit()));
        if moment >= Moment::Following {
            follower.skip_to("following");
        }
        // A first pause may be over before it is seen. The kill then comes while following.
        let (start, mut was_traced) = (Instant::now(), None::<Instant>);
        while !moment.has_come(subject) && was_traced.is_none_or(|since| since.elapsed() < Duration::from_millis(200)) {
            assert!(follower.is_running() && start.elapsed() < PATIENCE, "round {round}: nothing was followed");
            was_traced = was_traced.or(is_traced(subject).then(Instant::now));
        }
        *met.entry(moment).or_default() += usize::from(moment.has_come(subject));
        if random.bool() {
            std::thread::sleep(Duration::from_micros(random.u64(..3000)));
        }
        drop(follower);
        assert!(!is_traced(subject), "round {round}");
        check(subject);
    }
    println!("kills aimed at a moment that had come: {met:?}");
    assert_eq!(statuses(subject.pid(), "SigBlk")[0], masks);
}

#[test]
fn a_vm_runs_on_after_every_kill() {
    let mut vm = vm_with_nodes();
    vm.run("churn(2, 20)");
    kill_followers(&mut vm, "Vector", rounds(16, 500), |vm| {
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
    assert_eq!(jvm.ask("churn 1"), "ok");
    kill_followers(&mut jvm, "Shop$Order", rounds(8, 500), |jvm| {
        for order in ["drop 1", "restock", "young 1"] {
            assert_eq!(jvm.ask(order), "ok");
        }
    });
    assert_eq!([jvm.ask("calm"), jvm.ask("full 1")], ["ok", "ok"]);
    assert!(jvm.finish().0.success());
}
