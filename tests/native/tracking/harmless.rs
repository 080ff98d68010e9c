//! Tracking does not change the program, or end it.

use super::*;

/// A tracked call may go this much deeper than an untracked one.
const STACK_BYTES: i64 = 640;

fn coroutines() -> Subject {
    // Lazy binding would use more of the stack than anything else.
    Subject::ready(&mut Command::new(cc("test-vms/native/coroutines.c", &["-Wl,-z,now", "-mno-red-zone"])))
}

/// The most of the small stack that has been in use.
fn stack_used(subject: &mut Subject, order: &str) -> i64 {
    let [used] = numbers(&subject.ask(order));
    assert_eq!(subject.line(), "ready");
    used
}

#[test]
fn a_coroutine_with_a_small_stack_takes_the_recorder_and_is_not_overrun() {
    for mode in ["exact", "sampled"] {
        let mut subject = coroutines();
        subject.ask("a");
        let untracked = stack_used(&mut subject, "u");
        let mut server = tracking(&subject, mode);
        subject.ask("a");
        let tracked = stack_used(&mut subject, "u");
        assert!(tracked <= untracked + STACK_BYTES, "{mode}: {untracked} grew to {tracked}");
        if mode == "exact" {
            assert_eq!(held_under(&snapshot(&mut server), "on_small_stack"), [2_000_000, 5000]);
        }
    }
}

#[test]
fn stacks_that_end_at_unmapped_memory_are_walked_to_their_top() {
    let mut subject = coroutines();
    let mut server = tracking(&subject, "exact");
    stack_used(&mut subject, "f");
    let snapshot = snapshot(&mut server);
    for entry in ["called", "switched_to"] {
        assert_eq!(held_under(&snapshot, entry), [30_000, 30]);
        let site = items(&snapshot["sites"]).iter().map(functions).find(|names| names.contains(&entry)).unwrap();
        assert_eq!(site[..31], [vec!["descend"; 30], vec![entry]].concat());
    }
}

#[test]
fn a_program_that_confines_itself_later_is_tracked_on() {
    for mode in ["exact", "sampled"] {
        let mut subject = Subject::ready(&mut observer());
        let mut server = tracking(&subject, mode);
        for order in ["confine", "leak 50000"] {
            assert_eq!(subject.ask(order), "done");
        }
        assert_within(
            if mode == "exact" { 0 } else { 30 },
            held_under(&snapshot(&mut server), "leak")[1],
            50_000,
            mode,
        );
        drop(server);
        assert_eq!(subject.ask("leak 1000"), "done");
        assert!(subject.finish().0.success());
    }
    let mut run = launched(&["--exact"], &[], &observer());
    run.0.ask("confine");
    run.0.ask("leak 20000");
    assert_eq!(held_under(&result(run), "leak"), [20_000_000, 20_000]);
}

#[test]
fn a_launched_program_that_has_confined_itself_can_exec() {
    let mut run = launched(&[], &[], &books());
    for call in [nix::libc::SYS_getpid, nix::libc::SYS_getppid] {
        run.0.ask(&format!("forbid {call}"));
    }
    assert_eq!(run.0.ask("exec"), "ready 8");
    assert_eq!(run.0.ask("leak 1 1"), "done");
}

#[test]
fn pointers_to_malloc_and_free_stay_equal_and_calls_through_them_are_seen() {
    for library in ["", JEMALLOC, MIMALLOC] {
        let mut subject = Subject::ready(observer().env("LD_PRELOAD", library));
        let mut server = tracking(&subject, "exact");
        subject.ask("pointers");
        assert_eq!(held_under(&snapshot(&mut server), "through_pointers"), [100_000, 100], "{library}");
        assert_eq!(subject.ask("compare"), "same");
        server.call("native.track", json!({ "mode": "off" }));
        assert_eq!(subject.ask("compare"), "same");
    }
}

#[test]
fn the_c_librarys_code_is_as_it_was_once_tracking_is_off() {
    use std::os::unix::fs::FileExt;
    let subject = Subject::ready(&mut observer());
    let maps = fs::read_to_string(format!("/proc/{}/maps", subject.pid())).unwrap();
    let text = maps.lines().find(|line| line.contains("r-xp") && line.ends_with("libc.so.6")).unwrap();
    let bounds: Vec<_> = text.split(['-', ' ']).take(2).map(|it| u64::from_str_radix(it, 16).unwrap()).collect();
    let code = || {
        let mut bytes = vec![0; (bounds[1] - bounds[0]) as usize];
        fs::File::open(format!("/proc/{}/mem", subject.pid())).unwrap().read_exact_at(&mut bytes, bounds[0]).unwrap();
        bytes
    };
    let before = code();
    // The first tospace is killed, and leaves its hooks to the second.
    drop(tracking(&subject, "exact"));
    assert!(code() != before);
    tracking(&subject, "sampled").call("native.track", json!({ "mode": "off" }));
    assert!(code() == before);
}

#[test]
fn a_limit_on_address_space_is_left_to_the_program() {
    let limited = |megabytes: u32| {
        let script = format!("ulimit -v {}; exec \"$0\"", megabytes << 10);
        Subject::ready(Command::new("sh").args(["-c", &script]).arg(observer().get_program()))
    };
    let mut subject = limited(1024);
    for _ in 0..4 {
        let mut server = tracking(&subject, "exact");
        subject.ask("leak 100");
        assert_eq!(subject.ask("fit 1000"), "fits");
        assert_eq!(held_under(&snapshot(&mut server), "leak"), [100_000, 100]);
    }
    let mut subject = limited(32);
    let refusal = Server::attached(subject.pid()).refused("native.track", json!({}));
    assert!(refusal.message.contains("ulimit -v"), "{refusal:?}");
    assert_eq!(subject.ask("fit 26"), "fits");
}

#[test]
fn a_signal_handler_returns_to_an_instruction_that_has_been_overwritten() {
    for place in ["here", "deep", "nested", "switched"] {
        let mut subject = Subject::ready(&mut observer());
        subject.ask(&format!("interrupt {place}"));
        let _server = tracking(&subject, "exact");
        assert_eq!(subject.ask("return"), "done", "{place}");
        assert!(subject.finish().0.success());
    }
}
