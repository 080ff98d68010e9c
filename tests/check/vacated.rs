//! Stale pointers that a described VM only reads through.

use std::fs;
use std::process::Command;

use tospace_testkit::{cc, items, output_of, repo, run};

use crate::Checked;

const SOURCE: &str = "test-vms/vacated/vacated.c";

fn command(steps: &[&str]) -> Command {
    let mut command = Command::new(cc(SOURCE, &[]));
    command.args(steps);
    command
}

/// The VM prints the same as it does alone.
fn check(steps: &[&str]) -> Checked {
    let description = repo(SOURCE).with_extension("tospace.toml");
    let checked = Checked::of(&command(steps), &["--description", description.to_str().unwrap()]);
    assert_eq!(checked.run.stdout, output_of(&mut command(steps)), "{checked:#?}");
    checked
}

#[test]
fn a_read_is_named_with_its_function_and_line() {
    let (checked, source) =
        (check(&["after_minor", "after_major", "after_minor"]), fs::read_to_string(repo(SOURCE)).unwrap());
    assert_eq!(checked.each("function"), ["after_major", "after_minor"]);
    for (finding, (space, count)) in items(&checked.result["findings"]).iter().zip([("nursery", 2), ("old-0", 1)]) {
        let line = source.lines().nth(finding["line"].as_u64().unwrap() as usize - 1).unwrap();
        assert!(line.ends_with(&format!("/* {} */", finding["function"].as_str().unwrap())), "{finding:#}");
        assert!(finding["kind"] == "stale-pointer" && finding["count"] == count, "{finding:#}");
        assert!(finding["message"].as_str().unwrap().contains(space), "{finding:#}");
        assert!(items(&finding["backtrace"]["frames"]).iter().any(|frame| frame["function"] == "run"), "{finding:#}");
    }
}

#[test]
fn the_allocator_and_the_kernel_can_use_what_was_vacated() {
    check(&["sound", "fork", "sound"]).clean();
}

#[test]
fn a_vm_that_a_script_starts_is_described_by_its_name() {
    let (vm, description) = (cc(SOURCE, &[]), repo(SOURCE).with_extension("tospace.toml"));
    let (script, description) = (format!("'{}' after_minor; true", vm.display()), description.to_str().unwrap());
    let refused = run(["check", "--description", description, "--", "sh", "-c", &script]);
    assert!(refused.status == Some(2) && refused.stderr.contains("name that with --only"), "{refused:#?}");
    let flags = ["--description", description, "--only", vm.to_str().unwrap()];
    assert_eq!(Checked::of(Command::new("sh").args(["-c", &script]), &flags).each("function"), ["after_minor"]);
}

#[test]
fn the_child_of_a_fork_is_checked_too() {
    assert_eq!(
        check(&["after_major", "fork", "sound", "after_minor"]).each("function"),
        ["after_major", "after_minor"]
    );
}
