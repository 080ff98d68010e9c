//! Pipes, terminals and signals.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tospace_testkit::*;

use crate::{description_naming_nodes, text, vm};

/// Runs tospace on a terminal, with arguments as a shell reads them.
pub fn on_terminal(args: &str) -> Command {
    let mut script = Command::new("script");
    let line = format!("stty cols 120 rows 40; exec '{}' {args}", binary().display());
    script.args(["-qefc", &line, "/dev/null"]).env("SHELL", "/bin/sh").env("TERM", "xterm").env_remove("NO_COLOR");
    script
}

#[test]
fn control_characters_from_the_target_are_spelt_out() {
    let (vm, folder) = (vm("n = node(1, nil, \"a\x1b[2J\u{9b}b\")"), tempdir().unwrap());
    let description = description_naming_nodes(folder.path(), r"\u001b]0;title\u0007");
    let commands: [&[&str]; 6] = [
        &["histogram"],
        &["show", "--root", "n"],
        &["show", "--type", "Text"],
        &["show", "--type", "Text", "--json"],
        &["why", "--type", "Text"],
        &["find", "]0;title"],
    ];
    for command in commands {
        let run = Run::of(tospace([command[0], &vm.arg(), "--description", text(&description)]).args(&command[1..]));
        let printed = run.stdout + &run.stderr;
        assert!(printed.contains("]0;title") || printed.contains("[2J"), "{printed}");
        assert!(!printed.contains(|it: char| it.is_control() && it != '\n'), "{printed:?}");
    }
}

#[test]
fn only_a_terminal_gets_colour_and_short_lists() {
    let vm = vm("l = list(50)");
    let find = || on_terminal(&format!("find {} Node", vm.pid()));
    let (coloured, plain) = (Run::of(&mut find()).ok(), Run::of(find().env("NO_COLOR", "1")).ok());
    let piped = run(["find", &vm.arg(), "Node"]).ok();
    assert_eq!([&coloured, &plain, &piped].map(|output| output.contains('\x1b')), [true, false, false]);
    assert_eq!([&plain, &piped].map(|output| output.matches("0x").count()), [30, 50]);
    assert!(plain.contains("--all"));
}

#[test]
fn a_closed_pipe_is_quiet_and_a_full_disk_is_not() {
    let mut vm = vm("p = pair(1, 2)");
    for args in [&["histogram", &vm.arg()][..], &["follow", &vm.arg(), "--root", "p"], &["man"], &["--help"]] {
        let (_, closed) = std::io::pipe().unwrap();
        let run = Run::of(tospace(args).stdout(closed));
        assert_eq!((run.status, &*run.stderr), (Some(0), ""), "{args:?}");
    }
    let full = Run::of(tospace(["histogram", &vm.arg()]).stdout(File::create("/dev/full").unwrap()));
    assert!(full.status == Some(2) && full.stderr.contains("No space left"), "{full:?}");
    vm.run("gc()");
}

#[test]
fn a_reader_that_reads_nothing_never_holds_the_target_up() {
    let mut vm = vm("v = nodes(200); p = pair(1, 2)");
    let pid = vm.arg();
    let cases = [
        (&["follow", &pid, "--type", "Node"][..], "gc(40)".into()),
        (&["watch", &pid, "--root", "p", "head"], "p.head = 1;".repeat(100) + "gc()"),
    ];
    for (args, statements) in cases {
        let mut child = tospace(args).stdout(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(child.stdout.take().unwrap());
        output.fill_buf().unwrap();
        vm.run(&statements);
        // All that was printed meanwhile is far more than a pipe holds, and none of it is dropped.
        let expected = if args[0] == "follow" { 40 * 200 } else { 100 };
        let events = (&mut output)
            .lines()
            .map(Result::unwrap)
            .filter(|line| line.contains("Node moved") || line.contains("wrote"));
        assert_eq!(events.take(expected).count(), expected);
        kill(Pid::from_raw(child.id() as i32), Signal::SIGTERM).unwrap();
        std::io::copy(&mut output, &mut std::io::sink()).unwrap();
        assert!(child.wait().unwrap().success());
    }
}

#[test]
fn ctrl_c_cancels_long_work() {
    let vm = vms::semispace();
    let mut check = Subject::ready(&mut tospace(["check", "--", text(&vm.executable)]));
    check.signal(Signal::SIGINT);
    eventually("the end", || (!check.is_running()).then_some(()));
    assert_eq!(check.finish().0.code(), Some(2));
}
