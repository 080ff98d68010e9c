//! Other people's clients: vscode-jsonrpc, Microsoft's DAP test client and Chromium. The scripts are in `node/`.

use std::process::Command;

use tospace_testkit::*;

use crate::{description_naming_nodes, shop, text};

fn node(script: &str, mut given: Value) {
    assert!(repo("node_modules").exists(), "node's packages are not installed: run scripts/install-test-tools");
    given["tospace"] = json!(binary());
    given["schema"] = json!(tools().join("dap-schema.json"));
    given["endless"] = json!({ "program": vms::semispace().executable, "args": ["gc(4000000000)"] });
    // `timeout` ends the script's whole process group, subjects included.
    let mut node = Command::new("timeout");
    node.arg((2 * PATIENCE).as_secs().to_string()).arg("node").arg(repo("tests/cli/node").join(script));
    output_of(node.arg(given.to_string()));
}

fn words(command: &Command) -> Vec<&str> {
    [command.get_program()].into_iter().chain(command.get_args()).map(|word| word.to_str().unwrap()).collect()
}

#[test]
fn vscode_jsonrpc_attaches_asks_follows_and_takes_a_baseline() {
    node("jsonrpc.js", json!({ "subject": words(&shop("Serial")) }));
}

#[test]
fn an_editor_attaches_to_a_jvm_sees_an_object_move_and_catches_a_write() {
    node("dap-attach.js", json!({ "subject": words(shop("Serial").arg("1500")) }));
}

#[test]
fn an_editor_attaches_to_node_and_sees_javascripts_names() {
    let (program, script) = (runtime("node-24").join("bin/node"), repo("test-vms/node/leaks.cjs"));
    // An editor's pause does not wait for a collection to end, so none may start on a timer.
    node(
        "dap-node.js",
        json!({ "subject": [program, "--no-memory-reducer", "--min-semi-space-size=16", script, "map", "50"] }),
    );
}

#[test]
fn an_editor_launches_a_program_and_opens_a_core() {
    let folder = tempdir().unwrap();
    node("dap-launch.js", json!({ "vm": vms::semispace().executable, "core": folder.path().join("vm.core") }));
}

#[test]
fn pages_render_with_no_complaint_and_markup_in_a_name_stays_text() {
    const NAME: &str = "</script><!--<img src=x onerror=alert(1)>";
    let folder = tempdir().unwrap();
    let [report, plain, growth, trends] =
        ["report", "plain", "growth", "trends"].map(|name| folder.path().join(name).with_extension("html"));
    let vm = crate::vm("long = list(15000); short = list(5000); p = pair(nil, nil); poke(p, 16, 4096)");
    let description = description_naming_nodes(folder.path(), NAME);
    assert_eq!(run(["report", &vm.arg(), text(&report), "--description", text(&description)]).status, Some(1));

    let mut monitor = tospace(["monitor", &vm.arg(), "--every", "100ms", "--json", "--html", text(&trends)]);
    let mut monitor = Subject::spawn(monitor.args(["--description", text(&description)]));
    (0..2).for_each(|_| drop(monitor.line()));
    drop(vm);
    assert!(monitor.finish().0.success());

    let mut cat = Subject::spawn(&mut Command::new("cat"));
    cat.ask("ready");
    run(["report", &cat.arg(), text(&plain)]).ok();

    let program = vms::semispace().executable;
    Run::of(&mut tospace(["native", "track", "--exact", "--html", text(&growth), "--", text(&program)])).ok();
    node(
        "pages.js",
        json!({ "report": report, "plain": plain, "growth": growth, "trends": trends, "type": NAME, "grower": "semispace::main" }),
    );
}
