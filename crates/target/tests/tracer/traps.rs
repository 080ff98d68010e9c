use std::time::Duration;

use tospace_target::{Event, Memory, ProcessError, Target, Tracer, Trap, TrapKind};
use tospace_testkit::eventually;

use crate::awkward::{Awkward, with_and_without_perf, without_perf};

#[test]
fn a_trap_on_one_thread_traces_that_thread_alone() {
    with_and_without_perf(|| {
        let mut subject = Awkward::attached();
        subject.ask("idle 3");
        let trap = subject.breakpoint(0, Some(subject.main_thread()));
        subject.tracer.set_traps(&[trap]).unwrap();
        subject.ask("threads 2 10");
        subject.ask("work 100");
        assert!(subject.hits.iter().map(|(thread, _)| thread.registers.argument(0)).eq(1..=100));
        assert_eq!(subject.traced_threads(), 1);
        subject.tracer.set_traps(&[]).unwrap();
        assert_eq!(subject.traced_threads(), 0);
    });
}

#[test]
fn traps_cover_later_threads_whatever_they_block() {
    with_and_without_perf(|| {
        let mut subject = Awkward::attached();
        let traps = subject.each_kind(None);
        subject.tracer.set_traps(&traps).unwrap();
        for order in ["threads 5 20", "threads-blocked 5 20", "work-blocked 20"] {
            subject.ask(order);
        }
        assert_eq!(subject.other_events, []);
        traps.iter().for_each(|&trap| assert_eq!(subject.hits_of(trap), 220));
    });
}

#[test]
fn a_trap_can_move_at_every_hit() {
    with_and_without_perf(|| {
        let mut subject = Awkward::attached();
        let thread = Some(subject.main_thread());
        let mut route: Vec<_> = (0..6).map(|probe| subject.breakpoint(probe, thread)).collect();
        route.extend(subject.tracer.watchpoints().map(|_| Trap { thread, ..subject.watchpoint() }));
        subject.tracer.set_traps(&route[..1]).unwrap();
        subject.send("work 20");
        for place in 0..20 * route.len() {
            let Event::Hit { thread, trap } = subject.event() else { panic!("not a hit") };
            assert_eq!(trap, route[place % route.len()]);
            assert_eq!(
                subject.tracer.process().u64(subject.cell),
                Ok(((place + usize::from(trap.kind != TrapKind::Execute)) / route.len()) as u64)
            );
            subject.tracer.set_traps(&[route[(place + 1) % route.len()]]).unwrap();
            subject.tracer.release(thread.id).unwrap();
        }
        assert_eq!(subject.answer(), "ok");
    });
}

#[test]
fn a_thread_that_blocks_every_signal_is_stopped_and_keeps_its_mask() {
    with_and_without_perf(|| {
        for order in ["idle 0", "idle 1"] {
            let mut subject = Awkward::attached();
            subject.ask(order);
            subject.ask("block");
            let (mask, trap) = (subject.ask("mask"), subject.breakpoint(0, Some(subject.main_thread())));
            subject.tracer.pause().unwrap();
            subject.tracer.set_traps(&[trap]).unwrap();
            subject.tracer.resume().unwrap();
            subject.ask("work 5");
            subject.ask(&format!("raise {}", libc::SIGURG));
            subject.ask("work 5");
            subject.tracer.set_traps(&[]).unwrap();
            assert_eq!((subject.hits_of(trap), subject.ask("mask")), (10, mask));
            assert_eq!(subject.ask("pending"), format!("{:x}", 1 << (libc::SIGURG - 1)));
        }
    });
}

#[test]
fn handlers_see_their_own_signals_and_none_of_ours() {
    with_and_without_perf(|| {
        let mut subject = Awkward::attached();
        subject.ask("catch");
        let trap = subject.breakpoint(0, None);
        subject.tracer.set_traps(&[trap]).unwrap();
        for signal in [libc::SIGURG, libc::SIGWINCH, libc::SIGCHLD] {
            subject.ask("work 10");
            subject.ask(&format!("raise {signal}"));
        }
        assert_eq!((subject.hits_of(trap), subject.ask("handled").as_str()), (30, "3"));
    });
}

#[test]
fn hits_that_caused_no_stop_are_reported() {
    let mut subject = Awkward::attached();
    let traps = [subject.breakpoint(0, None), subject.watchpoint()];
    subject.tracer.set_traps(&traps).unwrap();
    subject.ask("block");
    subject.ask("work 1");
    eventually("the misses", || {
        let event = subject.tracer.wait(Some(Duration::ZERO)).unwrap();
        subject.record(event);
        (subject.other_events.len() + subject.hits.len() == 2).then_some(())
    });
    // A round that came in between has unblocked the signal in time.
    if subject.hits.is_empty() {
        assert_eq!(subject.other_events, traps.map(|trap| Event::Missed { trap, count: 1 }));
    }
    subject.hits.clear();
    subject.ask("work 4");
    assert_eq!(traps.map(|trap| subject.hits_of(trap)), [4, 4]);
}

#[test]
fn a_set_that_does_not_fit_leaves_the_old_one() {
    let mut subject = Awkward::attached();
    let watch = subject.watchpoint();
    subject.tracer.set_traps(&[watch]).unwrap();
    let misaligned = Trap { address: subject.cell + 4, kind: TrapKind::Write { length: 8 }, thread: None };
    assert!(matches!(subject.tracer.set_traps(&[misaligned]), Err(ProcessError::BadWatch { .. })));
    let five: Vec<_> = (0..5).map(|byte| Trap { address: subject.words + byte * 8, ..watch }).collect();
    assert!(matches!(subject.tracer.set_traps(&five), Err(ProcessError::TooManyTraps(_))));
    subject.ask("work 3");
    assert_eq!(subject.hits_of(watch), 3);
}

#[test]
fn watchpoints_give_way_to_the_collectors_own_breakpoints() {
    let mut subject = Awkward::attached();
    let mut traps = vec![subject.watchpoint()];
    traps.extend((0..4).map(|probe| subject.breakpoint(probe, Some(subject.main_thread()))));
    subject.tracer.set_traps(&traps).unwrap();
    subject.ask("threads 2 5");
    subject.ask("work 3");
    assert!(traps.iter().map(|&trap| subject.hits_of(trap)).eq([10, 3, 3, 3, 3]));
}

#[test]
fn stubs_leave_the_code_as_it_was_and_reuse_their_memory() {
    without_perf(|| {
        let mut subject = Awkward::attached();
        let process = subject.tracer.process().clone();
        let code = || process.bytes(subject.probes[0], 200).unwrap();
        let (original, traps) = (code(), [0, 1, 2, 3, 4, 5].map(|probe| subject.breakpoint(probe, None)));
        let mut sizes = Vec::new();
        for _ in 0..3 {
            let mut tracer = Tracer::attach(process.clone()).unwrap();
            tracer.trust_seccomp(true);
            tracer.set_traps(&traps).unwrap();
            assert_ne!(code(), original);
            drop(tracer);
            assert_eq!(code(), original);
            sizes.push(process.mappings().unwrap().len());
        }
        assert_eq!(sizes, [sizes[0]; 3]);
        assert_eq!(subject.ask("work 3"), "ok");
        let refusal = subject.tracer.set_traps(&[subject.watchpoint()]).unwrap_err();
        assert!(refusal.to_string().contains("seccomp"), "{refusal}");
    });
}

#[test]
fn a_hit_in_a_child_does_not_disarm_a_stub_for_good() {
    without_perf(|| {
        let mut subject = Awkward::attached();
        let trap = subject.breakpoint(0, None);
        subject.tracer.set_traps(&[trap]).unwrap();
        assert_eq!(subject.ask("fork"), "7");
        subject.ask("work 2");
        assert_eq!((subject.hits_of(trap), subject.other_events.len()), (2, 0));
        assert_eq!(subject.ask("vfork"), "7");
        subject.tracer.pause().unwrap();
        subject.tracer.resume().unwrap();
        subject.ask("work 2");
        assert_eq!((subject.hits_of(trap), &subject.other_events[..]), (4, &[Event::Missed { trap, count: 0 }][..]));
    });
}

#[test]
fn a_thread_goes_back_to_its_wait_after_a_system_call() {
    let mut subject = Awkward::attached();
    let before = subject.tracer.hold(subject.main_thread()).unwrap();
    assert_eq!(subject.tracer.syscall(before.id, libc::SYS_getpid, [0; 6]).unwrap(), i64::from(before.id.0));
    assert_eq!(subject.tracer.syscall(before.id, libc::SYS_close, [999; 6]).unwrap(), -i64::from(libc::EBADF));
    assert_eq!(subject.tracer.thread(before.id).unwrap(), before);
    subject.tracer.release(before.id).unwrap();
    assert_eq!(subject.ask("work 1"), "ok");
}

#[test]
fn a_lone_thread_that_blocks_signals_around_its_work_is_stopped() {
    with_and_without_perf(|| {
        let mut subject = Awkward::attached();
        let (mask, traps) = (subject.ask("mask"), subject.each_kind(None));
        subject.tracer.set_traps(&traps).unwrap();
        for order in ["work-blocked 3", "work-in-handler", "work-blocked 3", "work 1"] {
            subject.ask(order);
        }
        subject.tracer.set_traps(&[]).unwrap();
        assert_eq!((subject.ask("mask"), &subject.other_events[..]), (mask, &[][..]));
        traps.iter().for_each(|&trap| assert_eq!(subject.hits_of(trap), 8));
    });
}
