use std::process::Command;

use tospace_target::{Event, ProcessError, Registers, Tracer, Trap};

use crate::awkward::Awkward;

/// More breakpoints than there are debug registers.
fn arm_every_probe(subject: &mut Awkward) -> Vec<Trap> {
    let traps: Vec<_> = (0..6).map(|probe| subject.breakpoint(probe, None)).collect();
    subject.tracer.set_traps(&traps).unwrap();
    traps
}

#[test]
fn a_program_that_cannot_run_is_an_error() {
    let error = Tracer::launch(Command::new("/no/such/program")).err().unwrap();
    assert!(matches!(&error, ProcessError::Launch { source, .. } if source.kind() == std::io::ErrorKind::NotFound));
}

#[test]
fn no_thread_slips_past_a_breakpoint_instruction() {
    let mut subject = Awkward::launched();
    let mut traps = arm_every_probe(&mut subject);
    traps.push(subject.watchpoint());
    subject.tracer.set_traps(&traps).unwrap();
    subject.ask("threads 4 25");
    assert!(traps.iter().all(|&trap| subject.hits_of(trap) == 100), "{}", subject.hits.len());
    subject.tracer.set_traps(&[]).unwrap();
    subject.ask("threads 4 25");
    assert_eq!((subject.hits.len(), subject.traced_threads()), (700, 0));
}

#[test]
fn signals_do_not_double_a_hit() {
    let mut subject = Awkward::launched();
    let traps = arm_every_probe(&mut subject);
    let answer = subject.ask("storm 500");
    assert!(traps.iter().all(|&trap| answer == format!("500 0 {}", subject.hits_of(trap))), "{answer}");
}

#[test]
fn forked_children_do_not_inherit_breakpoints() {
    let mut subject = Awkward::launched();
    arm_every_probe(&mut subject);
    subject.ask("idle 2");
    assert_eq!([subject.ask("fork"), subject.ask("vfork")], ["7", "7"]);
    subject.ask("work 2");
    assert_eq!(subject.hits.len(), 12);
}

#[test]
fn stepping_gives_each_hit_once() {
    for count in [2, 6] {
        let mut subject = Awkward::launched();
        let traps: Vec<_> = (0..count).map(|probe| subject.breakpoint(probe, None)).collect();
        subject.tracer.set_traps(&traps).unwrap();
        subject.send("work 50");
        let Event::Hit { thread, .. } = subject.event() else { panic!("not a hit") };
        let steps = std::iter::repeat_with(|| subject.tracer.step(thread.id).unwrap());
        let hits: Vec<_> = steps.take(200).filter_map(|(_, hit)| hit).take(count).collect();
        assert_eq!(hits, [&traps[1..], &traps[..1]].concat());
    }
}

#[test]
fn registers_can_be_changed_at_a_hit() {
    let mut subject = Awkward::launched();
    arm_every_probe(&mut subject);
    subject.send("work 1");
    let Event::Hit { mut thread, .. } = subject.event() else { panic!("not a hit") };
    thread.registers.general[Registers::ARGUMENTS[0]] = 9;
    subject.tracer.set_registers(thread.id, &thread.registers).unwrap();
    subject.tracer.release(thread.id).unwrap();
    assert!(matches!(subject.event(), Event::Exited(exit) if exit.signal == Some(libc::SIGABRT)));
}

#[test]
fn a_child_is_paused_at_each_exec() {
    let mut subject = Awkward::launched();
    arm_every_probe(&mut subject);
    subject.send("thread-exec");
    assert_eq!(subject.event(), Event::Exec);
    assert_eq!(subject.statuses("State"), ["t (tracing stop)"]);
    subject.tracer.resume().unwrap();
    subject.await_ready();
    subject.send("exit 5");
    assert!(matches!(subject.event(), Event::Exited(exit) if exit.status == Some(5)));
}

#[test]
fn a_fault_can_be_mended_or_delivered() {
    let mut subject = Awkward::launched();
    arm_every_probe(&mut subject);
    subject.tracer.catch_faults(true);
    let (main, page, last) = (subject.main_thread(), subject.words, subject.words + 600 * 4096);
    let protect =
        |tracer: &mut Tracer, how: i32| tracer.syscall(main, libc::SYS_mprotect, [page.0, 4096, how as u64, 0, 0, 0]);
    subject.tracer.hold(main).unwrap();
    assert_eq!(protect(&mut subject.tracer, libc::PROT_NONE).unwrap(), 0);
    subject.tracer.release(main).unwrap();

    subject.send(&format!("peek {}", page.0 + 8));
    assert!(matches!(subject.event(), Event::Fault { signal: libc::SIGSEGV, address, .. } if address == page + 8));
    assert_eq!(protect(&mut subject.tracer, libc::PROT_READ).unwrap(), 0);
    subject.tracer.release(main).unwrap();
    assert_eq!(subject.answer(), (page.0 + 8).to_string());

    subject.send(&format!("peek {}", last.0));
    assert!(matches!(subject.event(), Event::Fault { address, .. } if address == last));
    subject.tracer.release(main).unwrap();
    assert!(matches!(subject.event(), Event::Exited(exit) if exit.signal == Some(libc::SIGSEGV)));
}
