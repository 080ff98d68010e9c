//! End-to-end tests on stock OCaml programs. Every expected address is one that the program printed.

mod collections;
mod cores;
mod follow;
mod read;
mod refusals;
mod verify;

use std::process::Command;

use tospace_testkit::{Server, Subject, Value, items, json, ocaml};

/// Makes a test of each function for each version.
#[macro_export]
macro_rules! on_each_version {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn v4_13() {
                super::$test("4.13");
            }

            #[test]
            fn v4_14() {
                super::$test("4.14");
            }

            #[test]
            fn v5_3() {
                super::$test("5.3");
            }
        }
    )*};
}

/// The types of `Item` and `Local` in `shop.ml`.
const ITEM: &str = "block tag 7 size 4";
const LOCAL: &str = "block tag 9 size 5";

/// The subject, with a server attached.
struct Shop {
    server: Server,
    subject: Subject,
}

impl Shop {
    fn start(version: &str) -> Self {
        Self::of(&mut Command::new(ocaml::shop(version)))
    }

    fn of(command: &mut Command) -> Self {
        let subject = Subject::ready(command);
        Self { server: Server::attached(subject.pid()), subject }
    }

    #[track_caller]
    fn order(&mut self, orders: &[&str]) {
        for order in orders {
            assert_eq!(self.subject.ask(order), "done", "{order}");
        }
    }

    /// The addresses that an order prints; `0x0` for an item that was dropped.
    fn printed(&mut self, order: &str) -> Vec<String> {
        self.subject.ask(order).split_whitespace().map(str::to_owned).collect()
    }

    #[track_caller]
    fn ask(&mut self, method: &str) -> Value {
        self.server.call(method, json!({}))
    }

    #[track_caller]
    fn statuses(&mut self, addresses: &[String]) -> Vec<Value> {
        items(&self.server.call("heap.statusAt", json!({ "addresses": addresses }))["statuses"]).to_vec()
    }
}

/// How many objects of a type a histogram has.
fn count(histogram: &Value, name: &str) -> u64 {
    items(&histogram["types"]).iter().find(|row| row["type"] == name).map_or(0, |row| row["count"].as_u64().unwrap())
}
