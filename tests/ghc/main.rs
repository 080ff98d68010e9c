//! End-to-end tests on programs of Debian's GHC. Every expected address or count is one that the program gave.

mod cores;
mod follow;
mod leaks;
mod read;
mod refusals;
mod verify;

use std::process::Command;

use tospace_testkit::{Server, Subject, Value, eventually, ghc, items, json, thread_statuses};

/// Makes a test of each function for each runtime.
#[macro_export]
macro_rules! threaded_or_not {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn plain() {
                super::$test(false);
            }

            #[test]
            fn threaded() {
                super::$test(true);
            }
        }
    )*};
}

const ITEM: &str = "Main.Item";
/// The program then collects only when and what it is told to, and no timer wakes it.
const QUIET: [&str; 3] = ["-A16m", "-O16m", "-V0"];

/// The subject, with a server attached.
struct Shop {
    server: Server,
    subject: Subject,
    is_quiet: bool,
}

impl Shop {
    fn start(is_threaded: bool, rts_flags: &[&str]) -> Self {
        Self::of(&mut ghc::shop(is_threaded, rts_flags), false)
    }

    fn quiet(is_threaded: bool, rts_flags: &[&str]) -> Self {
        Self::of(ghc::shop(is_threaded, rts_flags).args(QUIET), true)
    }

    fn of(command: &mut Command, is_quiet: bool) -> Self {
        let subject = Subject::ready(command);
        Self { server: Server::attached(subject.pid()), subject, is_quiet }
    }

    /// A quiet program is left to fall asleep, as the stale words of a thread that runs could keep garbage.
    fn answer(&mut self, order: &str) -> String {
        let answer = self.subject.ask(order);
        let is_asleep = || thread_statuses(self.subject.pid(), "State").iter().all(|state| state.starts_with('S'));
        eventually("the program to sleep", || (!self.is_quiet || is_asleep()).then_some(()));
        answer
    }

    #[track_caller]
    fn order(&mut self, orders: &[&str]) {
        for order in orders {
            assert_eq!(self.answer(order), "done", "{order}");
        }
    }

    /// The addresses that an order prints; `0x0` for what is gone.
    fn printed(&mut self, order: &str) -> Vec<String> {
        self.answer(order).strip_suffix("done").unwrap().split_whitespace().map(str::to_owned).collect()
    }

    #[track_caller]
    fn ask(&mut self, method: &str) -> Value {
        self.server.call(method, json!({}))
    }

    #[track_caller]
    fn find(&mut self, type_name: &str) -> Vec<String> {
        let found = self.server.call("heap.find", json!({ "type": type_name, "limit": 10_000 }));
        items(&found["addresses"]).iter().map(|address| address.as_str().unwrap().into()).collect()
    }

    #[track_caller]
    fn statuses(&mut self, addresses: &[String]) -> Vec<Value> {
        items(&self.server.call("heap.statusAt", json!({ "addresses": addresses }))["statuses"]).to_vec()
    }

    #[track_caller]
    fn assert_sound(&mut self, when: &str) {
        let verified = self.ask("heap.verify");
        assert_eq!((&verified["findings"], &verified["complete"]), (&json!([]), &json!(true)), "{when}: {verified}");
    }
}

/// How many objects of a type a histogram has.
fn count(histogram: &Value, name: &str) -> u64 {
    items(&histogram["types"]).iter().find(|row| row["type"] == name).map_or(0, |row| row["count"].as_u64().unwrap())
}
