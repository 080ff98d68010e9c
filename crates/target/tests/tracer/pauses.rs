use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tospace_job::{Interrupted, Job};
use tospace_protocol::{Error, ErrorKind};
use tospace_target::{Event, EventHandler, EventLoop, Process, ProcessError, Tracer, run_event_loop};
use tospace_testkit::{eventually, rounds};

use crate::awkward::{Awkward, with_and_without_perf};

fn all_in_state(subject: &Awkward, state: char) -> bool {
    subject.statuses("State").iter().all(|found| found.starts_with(state))
}

#[test]
fn threads_are_traced_only_while_paused() {
    let mut subject = Awkward::attached();
    subject.ask("idle 5");
    assert_eq!(subject.traced_threads(), 0);
    assert_eq!(subject.tracer.pause().unwrap().len(), 6);
    assert!(all_in_state(&subject, 't'));
    subject.tracer.resume().unwrap();
    assert_eq!(subject.traced_threads(), 0);
}

#[test]
fn no_thread_escapes_while_threads_come_and_go() {
    let mut subject = Awkward::attached();
    subject.ask("churn 2");
    for _ in 0..rounds(100, 5000) {
        let paused = subject.tracer.pause().unwrap().len();
        let states = subject.statuses("State");
        assert_eq!(states.iter().filter(|state| state.starts_with('t')).count(), paused, "{states:?}");
        assert_eq!(states.len(), paused, "{states:?}");
        subject.tracer.resume().unwrap();
        subject.ask("churned");
    }
}

#[test]
fn a_main_thread_may_exit_while_it_is_traced() {
    with_and_without_perf(|| {
        let mut subject = Awkward::attached();
        let trap = subject.breakpoint(0, None);
        subject.tracer.set_traps(&[trap]).unwrap();
        subject.ask("leave");
        eventually("one thread", || {
            let count = subject.tracer.pause().unwrap().len();
            subject.tracer.resume().unwrap();
            (count == 1).then_some(())
        });
        subject.ask("work 3");
        assert_eq!(subject.hits_of(trap), 3);
        subject.send("exit 4");
        assert!(matches!(subject.event(), Event::Exited(exit) if exit.status == Some(4)));
    });
}

#[test]
fn a_thread_stuck_in_vfork_is_named_and_the_rest_released() {
    let mut subject = Awkward::attached();
    assert_eq!(subject.ask("stick"), "stuck");
    let error = subject.tracer.pause().unwrap_err();
    assert!(matches!(&error, ProcessError::ThreadStuck { name, .. } if name == "vforker"), "{error}");
    assert_eq!(subject.ask("unstick"), "ok");
    eventually("the stuck thread's end", || {
        subject.tracer.wait(Some(Duration::ZERO)).unwrap();
        (subject.statuses("State").len() == 1).then_some(())
    });
    assert_eq!(subject.tracer.pause().unwrap().len(), 1);
}

#[test]
fn a_pause_that_fails_ends_the_holds_before_it() {
    let mut subject = Awkward::attached();
    let main = subject.main_thread();
    subject.ask("idle 2");
    let idle: Vec<_> = subject.tracer.pause().unwrap().iter().map(|it| it.id).filter(|&id| id != main).collect();
    subject.tracer.resume_but(&idle).unwrap();
    assert_eq!(subject.ask("stick"), "stuck");
    subject.tracer.set_max_pause(Duration::from_millis(20));
    subject.tracer.pause().unwrap_err();
    eventually("every thread to run", || {
        subject.tracer.wait(Some(Duration::ZERO)).unwrap();
        subject.statuses("State").iter().all(|state| !state.starts_with('t')).then_some(())
    });
    assert_eq!(subject.ask("unstick"), "ok");
}

#[test]
fn a_pause_ends_with_its_last_guard() {
    let mut subject = Awkward::attached();
    subject.ask("idle 2");
    subject.tracer.pause().unwrap();
    let (first, second) = (subject.tracer.guard(), subject.tracer.guard());
    drop(first);
    subject.tracer.wait(Some(Duration::ZERO)).unwrap();
    assert!(all_in_state(&subject, 't'));
    std::thread::spawn(move || drop(second));
    assert_eq!((subject.ask("work 1").as_str(), subject.traced_threads()), ("ok", 0));

    // A guard of an earlier pause does not end a later one.
    subject.tracer.pause().unwrap();
    let stale = subject.tracer.guard();
    subject.tracer.resume().and_then(|()| subject.tracer.pause()).unwrap();
    drop(stale);
    subject.tracer.wait(Some(Duration::ZERO)).unwrap();
    assert!(all_in_state(&subject, 't'));
}

/// Waits for a program that has no event.
struct Idle {
    subject: Awkward,
    job: Arc<Job>,
    commands: Vec<u32>,
}

impl EventHandler for Idle {
    fn tracer(&mut self) -> Option<&mut Tracer> {
        Some(&mut self.subject.tracer)
    }

    fn job(&self) -> Option<&Job> {
        Some(&self.job)
    }

    fn on_event(&mut self, event: Result<Event, Error>) -> Result<ControlFlow<()>, Error> {
        event.map(|_| ControlFlow::Continue(()))
    }
}

#[test]
fn the_event_loop_runs_commands_in_order_and_ends_with_its_queue_or_its_job() {
    let job = Arc::<Job>::default();
    let mut idle = Idle { subject: Awkward::launched(), job: job.clone(), commands: Vec::new() };
    let (events, queue) = EventLoop::<Idle>::with_queue();
    std::thread::spawn(move || (0..100).for_each(|number| queue.send(move |idle| idle.commands.push(number))));
    events.run(&mut idle).unwrap();
    assert_eq!(idle.commands, Vec::from_iter(0..100));

    std::thread::spawn(move || job.interrupt(Interrupted::Cancelled));
    assert_eq!(run_event_loop(&mut idle).unwrap_err().kind, ErrorKind::Cancelled);
}

#[test]
fn a_stopped_process_stays_stopped() {
    let mut subject = Awkward::attached();
    subject.ask("idle 2");
    let pid = Pid::from_raw(subject.main_thread().0 as i32);
    kill(pid, Signal::SIGSTOP).unwrap();
    eventually("the stop", || all_in_state(&subject, 'T').then_some(()));
    subject.send("work 2");
    let trap = subject.breakpoint(0, None);
    for traps in [&[][..], &[trap], &[]] {
        let threads = subject.tracer.pause().unwrap();
        assert_eq!(subject.tracer.run_briefly(&[threads[0].id]).unwrap(), threads);
        subject.tracer.set_traps(traps).unwrap();
        subject.tracer.resume().unwrap();
    }
    eventually("the stop", || all_in_state(&subject, 'T').then_some(()));
    assert_eq!(subject.try_answer(), None);
    subject.tracer.set_traps(&[trap]).unwrap();
    kill(pid, Signal::SIGCONT).unwrap();
    assert_eq!((subject.answer().as_str(), subject.hits_of(trap)), ("ok", 2));
}

#[test]
fn no_signal_and_no_hit_is_lost_or_doubled_among_pauses() {
    with_and_without_perf(|| {
        let mut subject = Awkward::attached();
        let traps = subject.each_kind(Some(subject.main_thread()));
        subject.tracer.set_traps(&traps).unwrap();
        let signals = rounds(1500, 50_000);
        subject.send(&format!("storm {signals}"));
        let answer = loop {
            for _ in 0..3 {
                let event = subject.tracer.wait(Some(Duration::from_micros(200))).unwrap();
                subject.record(event);
            }
            subject.tracer.pause().unwrap();
            subject.tracer.resume().unwrap();
            if let Some(answer) = subject.try_answer() {
                break answer;
            }
        };
        assert_eq!(subject.other_events, []);
        traps.iter().for_each(|&trap| assert_eq!(answer, format!("{signals} 0 {}", subject.hits_of(trap))));
    });
}

#[test]
fn the_end_of_an_untraced_process_is_noticed() {
    let mut subject = Awkward::attached();
    subject.send("exit 3");
    assert!(matches!(subject.event(), Event::Exited(exit) if exit.status == Some(3)));
    assert!(matches!(subject.tracer.pause(), Err(ProcessError::Exited(_))));
}

#[test]
fn an_exec_is_noticed_whichever_thread_is_traced() {
    with_and_without_perf(|| {
        let mut subject = Awkward::attached();
        for order in ["exec", "thread-exec"] {
            for thread in [None, Some(None), Some(Some(subject.main_thread()))] {
                let traps: Vec<_> = thread.iter().map(|&thread| subject.breakpoint(0, thread)).collect();
                subject.ask("idle 2");
                subject.tracer.set_traps(&traps).unwrap();
                subject.send(order);
                assert_eq!(subject.event(), Event::Exec);
                subject.await_ready();
                subject.ask("work 1");
                assert_eq!((subject.traced_threads(), subject.hits.len(), subject.other_events.len()), (0, 0, 0));
            }
        }
    });
}

#[test]
fn an_exec_or_an_exit_may_come_in_mid_pause() {
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..rounds(15, 500) {
        let mut subject = Awkward::attached();
        subject.ask("idle 20");
        for order in [format!("thread-exec {}", random.u32(..2000)), "exit 0".to_owned()] {
            subject.send(&order);
            let error = loop {
                match subject.tracer.pause() {
                    Ok(_) => subject.tracer.resume().unwrap(),
                    Err(error) => break error,
                }
                std::thread::sleep(Duration::from_micros(random.u64(..300)));
            };
            assert!(matches!(error, ProcessError::Exited(_)), "{error}");
            match subject.event() {
                Event::Exec if order != "exit 0" => {
                    subject.await_ready();
                    subject.ask("idle 20");
                    assert_eq!(subject.other_events, []);
                }
                event => assert!(matches!(event, Event::Exited(_)) && order == "exit 0", "{event:?}"),
            }
        }
    }
}

#[test]
fn a_second_tracer_is_told_of_the_first() {
    let mut subject = Awkward::attached();
    subject.tracer.pause().unwrap();
    let pid = subject.main_thread().0;
    let second = std::thread::spawn(move || Tracer::attach(Process::open(pid)?)?.pause());
    let error = second.join().unwrap().unwrap_err();
    assert!(matches!(error, ProcessError::AlreadyTraced { tracer, .. } if tracer == std::process::id()), "{error}");
}
