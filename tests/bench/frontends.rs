//! The frontends as clients see them, and their own work on large answers.

use tospace_testkit::bench::{alone, median, seconds, wall};
use tospace_testkit::*;

const RUNS: usize = 3;

pub enum Client {
    Protocol(Server),
    Dap(Server),
    Prompt(Subject),
}

impl Client {
    pub fn call(&mut self, method: &str, params: &Value) -> Value {
        match self {
            Self::Protocol(server) => server.call(method, params.clone()),
            Self::Prompt(repl) => {
                repl.send(&format!("call {method} '{params}'"));
                // A launched program shares the prompt's output.
                repl.skip_to("{").parse().unwrap()
            }
            Self::Dap(adapter) => {
                let request = json!({ "seq": 1, "type": "request", "command": method, "arguments": params });
                adapter.write_frame(&request.to_string());
                let mut response =
                    std::iter::repeat_with(|| adapter.frame()).find(|it| it["type"] == "response").unwrap();
                assert_eq!(response["success"], true, "{response}");
                response["body"].take()
            }
        }
    }
}

/// What the frontends do beyond passing a result on.
pub fn own_work() {
    let shop = Subject::ready(java(21, &["-Xmx512m"], "Shop").arg("1000000"));
    let pid = shop.arg();
    alone("`tospace --version`", wall(21, &mut tospace(["--version"])));
    alone("`find`, 1M addresses as JSON", wall(RUNS, &mut tospace(["find", &pid, "Shop$Order", "--json"])));
    alone("`find`, 1M addresses as text", wall(RUNS, &mut tospace(["find", &pid, "Shop$Order"])));
    alone(
        "`show`, a table of 100,000 elements",
        wall(RUNS, &mut tospace(["show", &pid, "--root", "Shop.orders", "--count", "100000"])),
    );
    let folder = tempdir().unwrap();
    alone("`report`, 1M objects", wall(RUNS, tospace(["report", &pid]).arg(folder.path().join("report.html"))));

    let mut editor = Client::Dap(Server::spawn(&mut tospace(["dap"])));
    editor.call("attach", &json!({ "pid": shop.pid() }));
    editor.call("pause", &json!({}));
    let orders = editor.call("evaluate", &json!({ "expression": "Shop.orders" }))["variablesReference"].take();
    let page = json!({ "variablesReference": orders, "start": 500_000, "count": 100 });
    alone("DAP, a page of 100 objects", median(RUNS, || seconds(|| editor.call("variables", &page))));
}
