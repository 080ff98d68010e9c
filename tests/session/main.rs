//! The session, through the shipped binary: errors, clients, pauses, stops, history and watchpoints.

mod clients;
mod collections;
mod errors;
mod history;
mod launch;
mod openrpc;
mod stops;
mod watchpoints;

use tospace_testkit::*;

/// The semispace VM after some statements, and a server that is attached to it.
fn vm(statements: &str) -> (Subject, Server) {
    let vm = vms::semispace().start(&[statements]);
    let server = Server::attached(vm.pid());
    (vm, server)
}

fn hold(server: &mut Server, address: u64) -> Value {
    server.call("ref.make", json!({ "addresses": [hex(address)] }))["handles"][0].take()
}

fn get(server: &mut Server, handle: &Value) -> Value {
    server.call("ref.get", json!({ "handles": [handle] }))["refs"][0].take()
}
