//! The builds of Node, and the program that most tests inspect.

use std::collections::BTreeMap;
use std::process::Command;

use tospace_testkit::*;

/// Runs a test on each official build, and on conda-forge's `libnode.so`.
macro_rules! matrix {
    ($test:ident) => {
        $crate::shop::matrix!($test: node_20 "20", node_22 "22", node_24 "24", node_26 "26", conda_24 "conda-24");
    };
    ($test:ident: $($name:ident $build:literal),*) => {
        mod $test {
            $(#[test] fn $name() { super::$test($build) })*
        }
    };
}
pub(crate) use matrix;

/// One of the programs in `test-vms/node`.
pub fn node(build: &str, flags: &[&str], program: &str) -> Command {
    let mut command = Command::new(runtime(&format!("node-{build}")).join("bin/node"));
    command.args(flags).arg(repo(&format!("test-vms/node/{program}")));
    command.env("NODE_PATH", runtime("node-packages").join("node_modules")).env_remove("NODE_OPTIONS");
    command
}

/// With these V8 starts no collection on a timer, nor before the program has allocated some 12 MB, so an address that the
/// program gives holds until the next order.
const STILL: [&str; 3] = ["--expose-gc", "--no-memory-reducer", "--min-semi-space-size=16"];

pub fn shop_command(build: &str, flags: &[&str], orders: usize) -> Command {
    let mut command = node(build, &[&STILL, flags].concat(), "shop.cjs");
    command.arg(orders.to_string()).env("ADDON", cc("test-vms/node/addresses.c", &["-shared", "-fPIC"]));
    command
}

/// Count and bytes by type, of a histogram that must be complete.
#[track_caller]
pub fn counts(histogram: &Value) -> BTreeMap<String, (u64, u64)> {
    assert_eq!(histogram["complete"], true, "{}", histogram["gaps"]);
    let number = |value: &Value| value.as_u64().unwrap();
    let row = |row: &Value| (row["type"].as_str().unwrap().into(), (number(&row["count"]), number(&row["bytes"])));
    items(&histogram["types"]).iter().map(row).collect()
}

#[track_caller]
pub fn assert_sound(verified: &Value) {
    assert_eq!((&verified["findings"], &verified["complete"]), (&json!([]), &json!(true)), "{}", verified["gaps"]);
}

pub struct Shop {
    pub subject: Subject,
    pub server: Server,
}

impl Shop {
    pub fn start(build: &str, flags: &[&str], orders: usize) -> Self {
        let subject = Subject::ready(&mut shop_command(build, flags, orders));
        Self { server: Server::attached(subject.pid()), subject }
    }

    /// Gives orders, which are separated by commas.
    #[track_caller]
    pub fn tell(&mut self, orders: &str) {
        orders.split(", ").for_each(|order| assert_eq!(self.subject.ask(order), "ok", "{order}"));
    }

    #[track_caller]
    pub fn call(&mut self, method: &str) -> Value {
        self.server.call(method, json!({}))
    }

    #[track_caller]
    pub fn count(&mut self, type_name: &str) -> u64 {
        counts(&self.call("heap.histogram")).get(type_name).map_or(0, |row| row.0)
    }

    /// One of the program's `samples`.
    #[track_caller]
    pub fn sample(&mut self, name: &str) -> Value {
        let address = self.subject.ask(&format!("sample {name}"));
        self.server.call("object.read", json!({ "address": address }))
    }
}

#[track_caller]
pub fn field<'a>(object: &'a Value, name: &str) -> &'a Value {
    items(&object["fields"])
        .iter()
        .find(|field| field["name"] == name)
        .unwrap_or_else(|| panic!("no {name} in {object}"))
}

/// The line of a test program on which some text is.
pub fn line_of(program: &str, text: &str) -> usize {
    let source = std::fs::read_to_string(repo(&format!("test-vms/node/{program}"))).unwrap();
    1 + source.lines().position(|line| line.contains(text)).unwrap()
}
