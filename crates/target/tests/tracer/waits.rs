//! A pause does not disturb the waits that it interrupts.

use std::fs;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use tospace_target::{Process, Tracer};
use tospace_testkit::{Subject, cc, eventually, thread_statuses};

use crate::awkward::{fatal_filter, without_perf};

/// Each timed wait, and what it returns when its time is over.
const TIMED: [(&str, i32); 7] = [
    ("nanosleep", 0),
    ("clock_nanosleep", 0),
    ("poll", 0),
    ("futex", -libc::ETIMEDOUT),
    ("futex-until", -libc::ETIMEDOUT),
    ("epoll", 0),
    ("sigtimedwait", -libc::EAGAIN),
];

fn pause_once(tracer: &mut Tracer) {
    tracer.pause().and_then(|_| tracer.resume()).unwrap();
}

fn threads_asleep(pid: u32, count: usize) {
    eventually("sleep", || (thread_statuses(pid, "State") == vec!["S (sleeping)"; count]).then_some(()));
}

/// Pauses come more often than any wait lasts, so one that only ever started again would never end.
fn time_out_among_pauses(command: &mut Command) {
    let mut subject = Subject::ready(command);
    let mut tracer = Tracer::attach(Process::open(subject.pid()).unwrap()).unwrap();
    let is_done = AtomicBool::new(false);
    let answers = thread::scope(|scope| {
        let asker = scope.spawn(|| (TIMED.map(|(wait, _)| subject.ask(wait)), is_done.store(true, SeqCst)).0);
        while !is_done.load(SeqCst) && !asker.is_finished() {
            pause_once(&mut tracer);
            thread::sleep(Duration::from_millis(5));
        }
        asker.join().unwrap()
    });
    assert_eq!(answers, TIMED.map(|(_, result)| format!("{result} whole")));
}

#[test]
fn timed_waits_take_their_time_and_time_out() {
    time_out_among_pauses(&mut Command::new(cc("test-vms/safety/waits.c", &[])));
}

#[test]
fn a_filter_may_kill_for_restart_syscall() {
    let test =
        || time_out_among_pauses(fatal_filter(libc::SYS_restart_syscall).arg(cc("test-vms/safety/waits.c", &[])));
    test();
    // A tracer with a filter of its own can read none.
    without_perf(test);
}

#[test]
fn waits_that_the_kernel_never_restarts_do_not_fail() {
    let mut subject = Subject::ready(&mut Command::new(cc("test-vms/safety/waits.c", &[])));
    let mut tracer = Tracer::attach(Process::open(subject.pid()).unwrap()).unwrap();
    for (wait, result) in [("epoll-untimed", "2 "), ("epoll-hour-inline", "2 "), ("socket", "1 ")] {
        threads_asleep(subject.pid(), 1);
        subject.send(wait);
        for _ in 0..3 {
            threads_asleep(subject.pid(), 2);
            pause_once(&mut tracer);
        }
        let answer = subject.ask("wake");
        assert!(answer.starts_with(result), "{wait}: {answer}");
    }
}

/// Each pause is by another tracer, which knows nothing of the one before.
#[test]
fn a_repeated_epoll_wait_is_given_the_time_that_is_left() {
    const HOUR: Duration = Duration::from_secs(3600);
    let mut subject = Subject::ready(&mut Command::new(cc("test-vms/safety/waits.c", &[])));
    let (pid, start) = (subject.pid(), Instant::now());
    subject.send("epoll-hour");
    let timeout = || {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
        let mut calls = threads.map(|thread| fs::read_to_string(thread.unwrap().path().join("syscall")).unwrap());
        let call = calls.find(|call| call.starts_with(&format!("{} ", libc::SYS_epoll_wait)))?;
        Some(Duration::from_millis(tospace_testkit::unhex(call.split(' ').nth(4).unwrap())))
    };
    eventually("a shorter timeout", || {
        pause_once(&mut Tracer::attach(Process::open(pid).unwrap()).unwrap());
        let left = eventually("the wait", timeout);
        assert!(left + start.elapsed() >= HOUR, "the wait would end early: {left:?} is left");
        (left < HOUR - Duration::from_millis(50)).then_some(())
    });
    assert!(subject.ask("wake").starts_with("2 "));
}
