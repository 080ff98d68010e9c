//! Clients that misbehave, and targets that do.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::Path;

use nix::sys::signal::Signal;
use tospace_testkit::{Server, Subject, Value, eventually, hex, is_suspended, json, run, tempdir, tospace};

use crate::world::{Stops, await_release, awkward, follows_nodes, held_threads, vm_with_nodes};

fn serve(socket: &Path, vm: &Subject) -> Subject {
    Subject::spawn(tospace(["serve", &vm.arg(), "--socket"]).arg(socket))
}

/// Sends a request, and never looks at the reply.
fn tell(stream: &mut UnixStream, method: &str, params: Value) {
    let body = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params }).to_string();
    write!(stream, "Content-Length: {}\r\n\r\n{body}", body.len()).unwrap();
}

#[test]
fn a_client_that_vanishes_takes_its_pause_and_its_traps_along() {
    let (mut vm, folder) = (vm_with_nodes(), tempdir().unwrap());
    let socket = folder.path().join("socket");
    let _server = serve(&socket, &vm);
    let mut client = Server::connect(&socket);
    client.call("heap.find", json!({ "type": "Node", "hold": true }));
    client.call("target.pause", json!({}));
    assert_eq!(held_threads(&vm), (1, 1));
    drop(client);
    vm.run("gc()");
    await_release(&vm);
    follows_nodes(&mut Server::connect(&socket), &mut vm);
}

#[test]
fn a_client_that_never_reads_holds_up_nobody() {
    let (mut vm, folder) = (vm_with_nodes(), tempdir().unwrap());
    let socket = folder.path().join("socket");
    let _server = serve(&socket, &vm);
    let mut deaf = eventually("the socket", || UnixStream::connect(&socket).ok());
    let read = json!({ "address": hex(vm.address_of("v")), "length": 1 << 20 });
    tell(&mut deaf, "heap.find", json!({ "type": "Node", "hold": true }));
    tell(&mut deaf, "target.pause", json!({}));
    tell(&mut deaf, "memory.read", read);
    eventually("the pause", || (held_threads(&vm).0 > 0).then_some(()));
    vm.run("gc(200)");
    follows_nodes(&mut Server::connect(&socket), &mut vm);
}

#[test]
fn the_pause_budget_resumes_the_target_and_says_so() {
    let mut vm = tospace_testkit::vms::semispace().start(&["l = list(10)"]);
    let mut server = Server::start();
    server.call("target.attach", json!({ "pid": vm.pid(), "maxPauseMs": 50 }));
    server.call("target.pause", json!({}));
    assert_eq!(vm.ask("l.next.id"), "1");
    assert_eq!(server.refused("heap.state", json!({})).kind, "pause-budget");
}

#[test]
fn a_process_that_was_stopped_stays_stopped() {
    for stops in Stops::BOTH {
        let mut vm = vm_with_nodes();
        let node = hex(vm.address_of("v[0]"));
        let mut server = stops.attach(&vm);
        let handles = server.call("ref.make", json!({ "addresses": [node] }))["handles"].take();
        vm.signal(Signal::SIGSTOP);
        eventually("the stop", || (held_threads(&vm).0 == 1).then_some(()));
        vm.send("gc()");
        assert_eq!(server.call("ref.get", json!({ "handles": handles }))["refs"][0]["address"], node);
        server.call("target.detach", json!({}));
        eventually("the stop", || is_suspended(vm.pid()).then_some(()));
        run(["histogram", &vm.arg()]).ok();
        eventually("the stop", || is_suspended(vm.pid()).then_some(()));
        vm.signal(Signal::SIGCONT);
        assert_eq!([vm.line(), vm.ask("collections()")], ["ok", "1"]);
    }
}

#[test]
fn a_stuck_thread_is_named_and_nothing_stays_frozen() {
    let mut subject = Subject::ready(&mut std::process::Command::new(awkward()));
    assert_eq!(subject.ask("stick"), "stuck");
    let mut server = Server::attached(subject.pid());
    let error = server.refused("target.pause", json!({}));
    assert!(error.kind == "thread-stuck" && error.message.contains("vforker"), "{error:?}");
    server.call("target.detach", json!({}));
    assert_eq!(subject.ask("unstick"), "ok");
    eventually("the stuck thread's end", || (held_threads(&subject) == (0, 1)).then_some(()));
}

#[test]
fn a_parent_learns_of_an_end_after_we_have_left() {
    let mut subject = Subject::ready(&mut std::process::Command::new(awkward()));
    let mut server = Server::attached(subject.pid());
    subject.ask("leave");
    server.call("target.pause", json!({}));
    server.call("target.detach", json!({}));
    subject.send("exit 3");
    assert_eq!(subject.finish().0.code(), Some(3));
}

#[test]
fn a_target_that_is_killed_in_a_pause_is_gone_for_its_parent_and_for_us() {
    let vm = vm_with_nodes();
    let mut server = Server::attached(vm.pid());
    server.call("target.pause", json!({}));
    vm.signal(Signal::SIGKILL);
    assert_eq!(server.notification("target.exited")["signal"], 9);
    assert_eq!(server.refused("heap.histogram", json!({})).kind, "target-exited");
    assert!(!vm.finish().0.success());
}
