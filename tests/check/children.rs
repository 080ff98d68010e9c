//! The processes that a program starts.

use std::io::Write;
use std::process::{Command, Stdio};

use tospace_testkit::vms::semispace;
use tospace_testkit::{Run, Subject, eventually, items, json, ocaml, output_of, rounds, tempdir, tospace};

use crate::Checked;
use crate::stubs::build;

/// A shell script, in which `$1` has buggy stubs and `$2` is a VM.
fn script(text: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", text, "sh"]).arg(build("4.13", "buggy.c", "-O2")).arg(semispace().executable);
    command
}

#[test]
fn every_program_of_a_script_is_checked() {
    let script =
        script(r#"("$1" pair 2 | cat) & "$1" pair,copy 2; wait; exec "$2" 'bug("forgotten-root"); cache("a"); gc()'"#);
    let checked = Checked::of(&script, &[]);
    assert_eq!(checked.each("function"), ["", "stub_copy", "stub_pair"]);
    let programs: Vec<_> =
        items(&checked.result["programs"]).iter().map(|it| [&it["runtime"], &it["processes"]]).collect();
    assert_eq!(json!([programs, checked.probed("stub_pair")]), json!([[["ocaml", 2], ["semispace", 1]], 4]));

    assert_eq!(Checked::of(&script, &["--only", "semi*"]).each("field"), ["CACHE"]);
    assert_eq!(Checked::of(&script, &["--no-children"]).each("field"), ["CACHE"]);
}

#[test]
fn the_child_of_a_fork_is_probed_and_raises_no_false_alarm() {
    for version in ocaml::VERSIONS {
        let check =
            |stubs| Checked::of(Command::new(build(version, stubs, "-O2")).args(["pair,owned", "3", "fork"]), &[]);
        assert_eq!(check("buggy.c").each("function"), ["stub_owned", "stub_pair"]);
        let sound = check("sound.c");
        assert_eq!(sound.probed("stub_pair"), 3);
        assert!(sound.clean().ends_with("3 calls\n"));
    }
}

#[test]
fn children_keep_their_signal_masks_and_statuses() {
    // glibc keeps the signals after the 31st for itself, and sets them as it starts threads and processes.
    let mut script = script(
        r#"grep '^Sig[BI]' /proc/self/status | cut -c 1-7,18-; (exit 7); echo $?; sh -c 'kill $$'; echo $?; "$2" 'gc()'"#,
    );
    assert_eq!(Checked::of(&script, &[]).clean(), output_of(script.stdin(Stdio::null())));
}

#[test]
fn the_first_finding_of_a_child_ends_them_all_if_asked() {
    for _ in 0..rounds(3, 200) {
        let checked = Checked::of(&script(r#"sleep 1000 & "$1" pair 1; wait"#), &["--fail-fast"]);
        assert_eq!(checked.each("function"), ["stub_pair"]);
        assert!(checked.result["exit"].is_null(), "{checked:#?}");
    }
}

#[test]
fn a_child_that_is_killed_at_any_moment_raises_no_false_alarm() {
    let kills = format!(
        r#"for n in $(seq {}); do "$0" pair,owned,put 1000000 & sleep 0.$(printf %03d $((n * 37 % 200))); kill -9 $!; wait; done; "$0" pair 1"#,
        rounds(6, 300)
    );
    Checked::of(Command::new("sh").args(["-c", &kills]).arg(build("4.13", "sound.c", "-O2")), &[]).clean();
}

#[test]
fn a_child_that_outlives_the_program_runs_on_unharmed() {
    let folder = tempdir().unwrap();
    output_of(Command::new("mkfifo").current_dir(&folder).args(["in", "out"]));
    // The script ends once the VM has collected, and so has a space that is unreadable.
    let script = script(r#"exec 3<>out; "$2" 'v = nodes(500); gc()' <in >&3 2>&3 & read ok <&3; read ready <&3"#);
    let mut input = std::fs::File::options().read(true).write(true).open(folder.path().join("in")).unwrap();
    let mut check = tospace(["check", "--", "sh"]);
    let stderr = Run::of(check.args(script.get_args()).current_dir(&folder)).stderr;
    assert!(stderr.contains("no damage found in 1 collection") && stderr.contains("semispace outlived"), "{stderr}");

    writeln!(input, "gc(); gc(); collections()").unwrap();
    let answer = output_of(Command::new("head").args(["-1", "out"]).current_dir(&folder));
    assert_eq!(answer, "3\n");
}

#[test]
fn a_cancelled_run_gives_what_it_has_found_and_leaves_no_process() {
    let (folder, script) = (tempdir().unwrap(), script(r#""$1" pair 1 >/dev/null; sh -c 'echo $$; exec sleep 1000'"#));
    let mut check = tospace(["check", "-o", "found.json", "--", "sh"]);
    let mut check = Subject::spawn(check.args(script.get_args()).current_dir(&folder));
    let status = format!("/proc/{}/status", check.line());
    check.signal(nix::sys::signal::Signal::SIGINT);
    assert_eq!(check.finish().0.code(), Some(1));
    let found: tospace_testkit::Value =
        serde_json::from_slice(&std::fs::read(folder.path().join("found.json")).unwrap()).unwrap();
    assert_eq!(json!([found["findings"][0]["function"], found["complete"]]), json!(["stub_pair", false]));
    eventually("its end", || {
        std::fs::read_to_string(&status).ok().is_none_or(|it| it.contains("zombie")).then_some(())
    });
}
