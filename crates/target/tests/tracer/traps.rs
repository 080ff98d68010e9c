use std::time::Duration;

use tospace_target::{Event, Memory, ProcessError, Trap, TrapKind};
use tospace_testkit::eventually;

use crate::awkward::Awkward;

#[test]
fn a_trap_on_one_thread_traces_that_thread_alone() {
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
}

#[test]
fn traps_cover_later_threads_whatever_they_block() {
    let mut subject = Awkward::attached();
    let traps = [subject.breakpoint(1, None), subject.watchpoint()];
    subject.tracer.set_traps(&traps).unwrap();
    for order in ["threads 5 20", "threads-blocked 5 20", "work-blocked 20"] {
        subject.ask(order);
    }
    assert_eq!(subject.other_events, []);
    assert_eq!(traps.map(|trap| subject.hits_of(trap)), [220, 220]);
}

#[test]
fn a_trap_can_move_at_every_hit() {
    let mut subject = Awkward::attached();
    let thread = Some(subject.main_thread());
    let mut route: Vec<_> = (0..6).map(|probe| subject.breakpoint(probe, thread)).collect();
    route.push(Trap { thread, ..subject.watchpoint() });
    subject.tracer.set_traps(&route[..1]).unwrap();
    subject.send("work 20");
    for place in 0..20 * 7 {
        let Event::Hit { thread, trap } = subject.event() else { panic!("not a hit") };
        assert_eq!(trap, route[place % 7]);
        assert_eq!(subject.tracer.process().u64(subject.cell), Ok((place as u64 + 1) / 7));
        subject.tracer.set_traps(&[route[(place + 1) % 7]]).unwrap();
        subject.tracer.release(thread.id).unwrap();
    }
    assert_eq!(subject.answer(), "ok");
}

#[test]
fn a_thread_that_blocks_every_signal_is_stopped_and_keeps_its_mask() {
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
}

#[test]
fn handlers_see_their_own_signals_and_none_of_ours() {
    let mut subject = Awkward::attached();
    subject.ask("catch");
    let trap = subject.breakpoint(0, None);
    subject.tracer.set_traps(&[trap]).unwrap();
    for signal in [libc::SIGURG, libc::SIGWINCH, libc::SIGCHLD] {
        subject.ask("work 10");
        subject.ask(&format!("raise {signal}"));
    }
    assert_eq!((subject.hits_of(trap), subject.ask("handled").as_str()), (30, "3"));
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
