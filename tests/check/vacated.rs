//! Stale pointers that a described VM only reads through.

use std::fs;
use std::process::Command;

use tospace_testkit::{cc, items, output_of, repo};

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
fn the_child_of_a_fork_is_checked_too() {
    assert_eq!(
        check(&["after_major", "fork", "sound", "after_minor"]).each("function"),
        ["after_major", "after_minor"]
    );
}
