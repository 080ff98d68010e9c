//! End-to-end tests of `tospace check`.

mod any_runtime;
mod children;
mod manual;
mod others_code;
mod reports;
mod stubs;
mod vacated;

use std::fs;
use std::process::Command;

use tospace_testkit::{Run, Value, items, json, tempdir, tospace};

/// How a command fared under `tospace check`.
#[derive(Debug)]
struct Checked {
    run: Run,
    result: Value,
}

impl Checked {
    fn of(program: &Command, flags: &[&str]) -> Self {
        let folder = tempdir().unwrap();
        let path = folder.path().join("found.json");
        let mut command = tospace(["check", "-o"]);
        command.arg(&path).args(flags).arg("--").arg(program.get_program()).args(program.get_args());
        command.envs(program.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.current_dir(program.get_current_dir().unwrap_or(folder.path()));
        let run = Run::of(command.stdin(std::process::Stdio::null()));
        let result = fs::read(path).unwrap_or_else(|_| panic!("no result: {run:#?}"));
        Self { run, result: serde_json::from_slice(&result).unwrap() }
    }

    /// What a program that is found sound, and exits with 0, printed.
    #[track_caller]
    fn clean(self) -> String {
        assert_eq!((&self.result["findings"], &self.result["exit"]["status"]), (&json!([]), &json!(0)), "{self:#?}");
        assert!(self.result["collections"].as_u64() > Some(0), "{self:#?}");
        self.run.ok()
    }

    /// A member of each finding, sorted.
    #[track_caller]
    fn each(&self, member: &str) -> Vec<&str> {
        assert_eq!(self.run.status, Some(1), "{self:#?}");
        let mut all: Vec<_> =
            items(&self.result["findings"]).iter().map(|it| it[member].as_str().unwrap_or("")).collect();
        all.sort_unstable();
        all
    }

    /// The calls of a stub that were probed.
    #[track_caller]
    fn probed(&self, name: &str) -> u64 {
        let stub = items(&self.result["stubs"]).iter().find(|stub| stub["name"] == name);
        stub.unwrap_or_else(|| panic!("no {name}: {self:#?}"))["probed"].as_u64().unwrap()
    }

    /// The first finding.
    #[track_caller]
    fn finding(&self) -> &Value {
        assert_eq!(self.run.status, Some(1), "{self:#?}");
        &items(&self.result["findings"])[0]
    }
}
