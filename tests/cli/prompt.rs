//! `tospace repl`, from a pipe and on a terminal.

use std::fs;

use tospace_testkit::*;

use crate::streams::on_terminal;
use crate::{row, text, vm};

#[test]
fn names_stay_good_while_the_collector_moves_their_objects() {
    let mut vm = vm("p = pair(7, nil); q = pair(8, nil)");
    let mut repl = Subject::spawn(&mut tospace(["repl", &vm.arg(), "--json"]));
    let mut ask = |line: &str| repl.ask(line).parse::<Value>().unwrap();
    let first = hex(vm.address_of("p"));
    assert_eq!(ask("hold --root p")["refs"][0]["address"], first);
    ask("hold --root q");

    ask("stop-at reclaiming");
    vm.send("q = nil; gc()");
    assert_eq!(items(&ask("wait")).last().unwrap()["params"]["phase"], "reclaiming");
    ask("stop-at");
    ask("resume");
    vm.line();
    let second = hex(vm.address_of("p"));
    let shown = ask("show $1");
    assert_eq!((&shown["address"], &shown["fields"][0]["value"]), (&json!(second), &json!(7)));
    assert_eq!(ask("held $2")["refs"][0]["status"], "dead");
    let history = ask("history $1");
    assert_eq!(
        items(&history["histories"][0]["entries"]).iter().map(|it| &it["address"]).collect::<Vec<_>>(),
        [&first, &second]
    );
    ask("release");
    assert_eq!(ask("stats")["stopsArmed"], 0);

    ask("pause");
    assert!(repl.finish().0.success());
    vm.run("gc()");
}

#[test]
fn a_script_reads_alike_however_it_was_saved_and_goes_on_past_a_bad_line() {
    let folder = tempdir().unwrap();
    let launch = format!("launch {} 'p = pair(7, nil); gc()'", text(&vms::semispace().executable));
    let lines = [
        &launch,
        "# to the end of the first collection",
        "stop-at mutating",
        "",
        "resume",
        "wait",
        "shwo",
        "show $9",
        "  show --root p  ",
        "quit",
        "never run",
    ];
    for script in [lines.join("\n"), lines.join("\r"), format!("\u{feff}{}\r\n", lines.join("\r\n"))] {
        let path = folder.path().join("script");
        fs::write(&path, script).unwrap();
        let run = Run::of(tospace(["repl"]).stdin(fs::File::open(path).unwrap()));
        assert_eq!((run.status, row(&run.stdout, "head").pop()), (Some(2), Some("7")), "{run:?}");
        for part in [
            "line 7: unrecognized subcommand 'shwo'",
            "'show'",
            "line 8: $9 is not held",
            "2 lines of the script failed",
        ] {
            assert!(run.stderr.contains(part), "{}", run.stderr);
        }
    }
}

#[test]
fn a_terminal_has_completion_history_and_notifications_between_commands() {
    let (mut vm, home) = (vm("p = pair(7, nil)"), tempdir().unwrap());
    let command = format!("repl {}", vm.pid());
    let start = || Subject::spawn(on_terminal(&command).env("XDG_STATE_HOME", home.path()));
    let sees = |repl: &mut Subject, words: &str| while !repl.line().contains(words) {};
    // Keys typed before the prompt is up would be echoed and cooked by the terminal.
    let is_reading = |repl: &Subject| {
        let child = fs::read_to_string(format!("/proc/{0}/task/{0}/children", repl.pid())).ok()?;
        let descriptor = format!("/proc/{}/fd/1", child.trim());
        Run::of(std::process::Command::new("stty").args(["-F", &descriptor])).stdout.contains("-icanon").then_some(())
    };
    let mut repl = start();
    eventually("the prompt", || is_reading(&repl));
    repl.send("hold --ro\tp");
    sees(&mut repl, "Pair");
    eventually("the prompt", || is_reading(&repl));
    eventually("the history", || {
        fs::read_to_string(home.path().join("tospace/history")).ok()?.contains("--root p").then_some(())
    });

    vm.run("gc()");
    let moved_to = hex(vm.address_of("p"));
    vm.run("p = nil; gc()");
    sees(&mut repl, "gc 2: $1 Pair died");
    // The terminal hands over all of these lines at once. The move came before any of them.
    repl.send("pause\nwait\nhistory $1\nquit");
    sees(&mut repl, &format!("-> {moved_to}@1"));
    sees(&mut repl, &format!("gc 1: {moved_to}"));
    assert!(repl.finish().0.success());

    vm.run("p = vector(1)");
    let again = &mut start();
    eventually("the prompt", || is_reading(again));
    again.send("\x1b[A\x1b[A\x1b[A\x1b[A\x1b[A");
    sees(again, "Vector");
}
