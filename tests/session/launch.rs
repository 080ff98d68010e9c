//! `target.launch`.

use super::*;

#[test]
fn a_launched_vm_is_paused_once_its_heap_exists() {
    let mut server = Server::start();
    let info = server.call("target.launch", json!({ "program": vms::semispace().executable, "args": ["gc(2)"] }));
    assert!(is_paused(info["pid"].as_u64().unwrap() as u32));
    let state = server.call("heap.state", json!({}));
    assert_eq!((&state["phase"], &state["gcStarted"]), (&json!("mutating"), &json!(0)));
    assert!(!items(&state["spaces"]).is_empty());
    server.call("target.resume", json!({}));
    assert_eq!(server.notification("target.exited")["status"], 0);
}

#[test]
fn a_launched_jvm_is_paused_once_its_heap_exists() {
    for version in [17, 21, 25] {
        let command = java(version, &["-XX:+UseSerialGC", "-Xmx32m"], "Shop");
        let args: Vec<_> = command.get_args().map(|arg| arg.to_str().unwrap()).collect();
        let mut server = Server::start();
        let info = server.call("target.launch", json!({ "program": command.get_program().to_str(), "args": args }));
        assert!(info["version"].as_str().unwrap().starts_with(&version.to_string()), "{info}");
        let state = server.call("heap.state", json!({}));
        assert_eq!((&state["phase"], &state["gcStarted"]), (&json!("mutating"), &json!(0)));
        server.call("target.resume", json!({}));
        assert_eq!(server.notification("target.exited")["status"], 0);
    }
}

#[test]
fn any_program_gets_its_arguments_and_environment_and_gives_its_status() {
    let mut server = Server::start();
    assert_eq!(server.refused("target.launch", json!({ "program": "/no/such/program" })).kind, "launch-failed");
    let params = json!({ "program": "sh", "args": ["-c", "exec sh -c \"exit $CODE\""], "env": { "CODE": "7" } });
    assert_eq!(server.call("target.launch", params)["runtime"], Value::Null);
    server.call("target.resume", json!({}));
    assert_eq!(server.notification("target.exited"), json!({ "status": 7 }));
}
