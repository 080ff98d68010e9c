//! The frontends as people and other programs use them: commands, prompt, server, editor, pages and packages.

mod clients;
mod commands;
mod guide;
mod hunt;
mod install;
mod prompt;
mod serve;
mod streams;

use std::path::Path;
use std::process::Command;

use tospace_testkit::{Subject, binary, java, runtime, vms};

/// The semispace VM, once it has run these statements.
fn vm(statements: &str) -> Subject {
    vms::semispace().start(&[statements])
}

/// A command for a JVM with a small heap, whose first collection is the test's to cause.
fn shop(collector: &str) -> Command {
    java(21, &["-Xmx64m", "-Xmn32m", &format!("-XX:+Use{collector}GC")], "Shop")
}

/// Puts tospace and the JDK on a command's `PATH`.
fn with_tools(command: &mut Command) -> &mut Command {
    let tools = [binary().parent().unwrap().into(), runtime("jdk-21").join("bin")];
    let usual = std::env::var_os("PATH").unwrap();
    command.env("PATH", std::env::join_paths(tools.into_iter().chain(std::env::split_paths(&usual))).unwrap())
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

/// The words of the first line that holds `word`.
#[track_caller]
fn row<'a>(output: &'a str, word: &str) -> Vec<&'a str> {
    let mut rows = output.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    rows.find(|row| row.contains(&word)).unwrap_or_else(|| panic!("no {word} in:\n{output}"))
}

/// The semispace VM's description, with another name for `Node`, which is written in TOML's escapes.
fn description_naming_nodes(folder: &Path, name: &str) -> std::path::PathBuf {
    let usual = std::fs::read_to_string(vms::semispace().description).unwrap();
    let path = folder.join("renamed.toml");
    std::fs::write(&path, usual.replace("name = \"Node\"", &format!("name = \"{name}\""))).unwrap();
    path
}
