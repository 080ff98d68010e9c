use std::time::Duration;

use nix::libc;
use nix::sys::signal::Signal;
use tospace_testkit::{eventually, rounds, tempdir};

use crate::*;

fn spinning(library: &str) -> Subject {
    let mut subject = Subject::ready(books().env("LD_PRELOAD", library));
    assert_eq!(subject.ask("spin"), "spinning");
    subject
}

/// The subject ends itself if its registers, its red zone or errno ever change under it.
fn calm(subject: &mut Subject) {
    subject.signal(Signal::SIGUSR1);
    assert_eq!(subject.line(), "calm");
}

fn descriptors(subject: &Subject) -> usize {
    fs::read_dir(format!("/proc/{}/fd", subject.pid())).unwrap().count()
}

fn assert_trackable(subject: &mut Subject) {
    let mut server = tracking(subject, "exact");
    subject.ask("leak 10 700");
    assert_eq!(held_under(&snapshot(&mut server), "leak_one"), [7000, 10]);
}

#[test]
fn a_process_that_mallocs_flat_out_takes_the_recorder() {
    let mut server = Server::start();
    for library in ["", "", JEMALLOC, MIMALLOC].into_iter().cycle().take(rounds(20, 200)) {
        let mut subject = spinning(library);
        let before = descriptors(&subject);
        server.call("target.attach", json!({ "pid": subject.pid() }));
        for mode in ["sampled", "off", "exact", "off", "sampled"] {
            server.call("native.track", json!({ "mode": mode }));
        }
        calm(&mut subject);
        assert_eq!(descriptors(&subject), before);
        server.call("target.detach", json!({}));
        assert!(subject.finish().0.success());
    }
}

#[test]
fn killing_tospace_at_any_moment_harms_nothing_and_a_later_one_tracks_again() {
    let mut random = fastrand::Rng::with_seed(7);
    for round in 0..rounds(30, 600) {
        let mut subject = if round % 3 == 0 { Subject::ready(&mut books()) } else { spinning("") };
        let (mut server, before) = (Server::attached(subject.pid()), descriptors(&subject));
        server.send("native.track", json!({ "mode": "exact" }));
        // The moment is counted from the first sign in the target, so that a loaded machine is hit there too.
        let is_touched = || {
            fs::read_to_string(format!("/proc/{}/maps", subject.pid())).unwrap().contains("tospace")
                || descriptors(&subject) > before
        };
        let start = std::time::Instant::now();
        while !is_touched() && start.elapsed() < tospace_testkit::PATIENCE {
            std::thread::yield_now();
        }
        std::thread::sleep(Duration::from_micros(random.u64(..20_000) >> random.u32(..6)));
        drop(server);
        if round % 3 != 0 {
            calm(&mut subject);
        }
        assert_eq!(subject.ask("pairs 100000").parse::<f64>().map(drop), Ok(()));
        assert_trackable(&mut subject);
        assert!(subject.finish().0.success());
    }
}

#[test]
fn an_exec_ends_the_tracking_of_an_attached_process_until_it_is_asked_for_again() {
    let mut subject = Subject::ready(&mut books());
    let mut server = tracking(&subject, "exact");
    subject.ask("leak 10 100");
    assert_eq!(subject.ask("exec"), "ready 8");
    let after = snapshot(&mut server);
    assert!(after["sites"].is_null() && notes(&after).contains("another program"), "{after}");
    server.call("native.track", json!({ "mode": "exact" }));
    subject.ask("leak 3 100");
    assert_eq!(held_under(&snapshot(&mut server), "leak_one"), [300, 3]);
}

#[test]
fn a_sleep_keeps_its_time_and_its_signals() {
    let mut sleeper = Subject::spawn(Command::new("sleep").arg("1000"));
    let is_asleep =
        |pid: u32| fs::read_to_string(format!("/proc/{pid}/syscall")).unwrap().split(' ').next().unwrap().parse();
    eventually("the sleep", || (is_asleep(sleeper.pid()) == Ok(libc::SYS_clock_nanosleep)).then_some(()));
    let _server = tracking(&sleeper, "exact");
    // The kernel goes on with the time that was left. A call made anew would show its own number.
    let call = eventually("the sleep again", || is_asleep(sleeper.pid()).ok());
    assert!(call == libc::SYS_restart_syscall && sleeper.is_running());
    sleeper.signal(Signal::SIGTERM);
    assert_eq!(std::os::unix::process::ExitStatusExt::signal(&sleeper.finish().0), Some(libc::SIGTERM));
}

#[test]
fn a_launched_program_takes_the_recorder_at_its_entry_point() {
    let (mut server, folder) = (Server::start(), tempdir().unwrap());
    server.call("target.launch", json!({ "program": "mkdir", "args": ["-p", "made/here"], "cwd": folder.path() }));
    server.call("native.track", json!({ "mode": "exact" }));
    server.call("target.resume", json!({}));
    assert_eq!(server.notification("target.exited")["status"], 0);
    assert!(folder.path().join("made/here").exists() && number(&snapshot(&mut server)["tracked"]["count"]) > 0);
}

#[test]
fn a_static_program_is_refused_with_the_reason() {
    let program = cc("test-vms/native/books.c", &["-static", "-s", "-DSTATIC"]);
    let mut subject = Subject::ready(&mut Command::new(&program));
    for refusal in [run(["native", "track", &subject.arg()]), run(["native", "track", "--", program.to_str().unwrap()])]
    {
        assert!(refusal.status == Some(2) && refusal.stderr.contains("statically linked"), "{refusal:?}");
        assert_eq!(refusal.stdout, "");
    }
    assert_eq!(subject.ask("leak 1 1"), "done");
}

#[test]
fn a_seccomp_filter_that_would_kill_is_refused() {
    let mut subject = Subject::ready(&mut books());
    subject.ask(&format!("forbid {}", libc::SYS_reboot));
    let mut server = Server::attached(subject.pid());
    // Only a tospace that is unconfined and root can read the filter, and see that it does no harm.
    let can_read = nix::unistd::geteuid().is_root() && kernel_figure(server.pid(), "status", "Seccomp") == 0;
    server.call("native.track", json!({ "trustSeccomp": !can_read }));
    server.call("native.track", json!({ "mode": "off" }));
    subject.ask(&format!("forbid {}", libc::SYS_memfd_create));
    assert!(server.refused("native.track", json!({})).message.contains("seccomp"));
    assert_eq!(subject.ask("leak 1 1"), "done");
}
