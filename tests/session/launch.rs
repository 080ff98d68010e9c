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

#[test]
fn a_launch_that_blocks_before_its_heap_exists_holds_up_nobody_and_can_be_ended() {
    let (folder, library) = (tempdir().unwrap(), cc("test-vms/safety/blocked.c", &["-shared", "-fPIC"]));
    let socket = folder.path().join("socket");
    let mut server = Subject::spawn(tospace(["serve", "--socket"]).arg(&socket));
    let (mut client, mut other) = (Server::connect(&socket), Server::connect(&socket));
    let params = json!({ "program": vms::semispace().executable, "env": { "LD_PRELOAD": library } });
    let blocked = |server: &mut Subject| std::path::Path::new("/proc").join(&server.skip_to("blocked")[8..]);

    for method in ["target.launch", "check.run"] {
        let (id, program) = (client.send(method, params.clone()), blocked(&mut server));
        assert_eq!(other.refused("heap.state", json!({})).kind, "no-target");
        client
            .write_frame(&json!({ "jsonrpc": "2.0", "method": "$/cancelRequest", "params": { "id": id } }).to_string());
        assert_eq!(client.response().unwrap_err().kind, "cancelled");
        assert!(!program.exists());
    }

    client.send("target.launch", params.clone());
    let program = blocked(&mut server);
    assert_eq!(other.refused("target.launch", params.clone()).kind, "already-attached");
    other.call("target.detach", json!({}));
    assert_eq!(client.response().unwrap_err().kind, "cancelled");
    assert!(!program.exists());

    client.send("target.launch", params);
    let program = blocked(&mut server);
    server.signal(nix::sys::signal::Signal::SIGTERM);
    assert!(server.finish().0.success() && !program.exists());
}
