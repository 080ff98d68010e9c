//! `tospace demo`, from a copy of the binary that is far from the checkout.

use std::fs;
use std::process::Command;

use tospace_testkit::{Run, binary, tempdir};

/// The words of the first line after `command` that starts with `start`.
fn row<'a>(output: &'a str, command: &str, start: &str) -> Vec<&'a str> {
    let (_, after) = output.rsplit_once(command).unwrap_or_else(|| panic!("{command}: {output}"));
    after.lines().skip(1).find(|line| line.starts_with(start)).unwrap().split_whitespace().collect()
}

#[test]
fn the_demo_follows_one_object_and_sees_another_die() {
    let folder = tempdir().unwrap();
    let (installed, scratch) = (folder.path().join("tospace"), folder.path().join("a 'folder'"));
    tospace_testkit::output_of(Command::new("cp").arg(binary()).arg(&installed));
    fs::create_dir(&scratch).unwrap();
    let output = Run::of(Command::new(installed).arg("demo").env_clear().env("TMPDIR", &scratch).current_dir("/")).ok();

    let printed_by_vm = format!("{}@1", row(&output, "vm> address(order)", "0x")[0]);
    assert_eq!(row(&output, "tospace> held", "$1")[..3], ["$1", "live", &printed_by_vm]);
    assert_eq!(row(&output, "tospace> held", "$2")[..2], ["$2", "dead"]);
    let forwarder = row(&output, "tospace> pause", "0x");
    assert!(forwarder[1] == "forwarder" && forwarder.join(" ").contains(&format!("moved to {printed_by_vm}")));
    assert_eq!(row(&output, "tospace> stats", "forwarded")[1], "1");
    assert_eq!(row(&output, "tospace> stats", "collected")[1], "1");
    assert!(row(&output, "tospace> native diff", "managed heap")[2].starts_with('+'), "{output}");
    assert_eq!(fs::read_dir(scratch).unwrap().count(), 0);
}
