//! The session, through the shipped binary: errors, clients, pauses, stops, history and watchpoints.

mod clients;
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

/// The state letter and the tracer of each thread, as the kernel tells them.
fn threads(pid: u32) -> Vec<(char, u32)> {
    let tasks = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    let status = tasks.filter_map(|task| std::fs::read_to_string(task.unwrap().path().join("status")).ok());
    let value = |status: &str, key| status.lines().find_map(|line| line.strip_prefix(key)).unwrap().trim().to_owned();
    let thread = |status: String| {
        (value(&status, "State:").chars().next().unwrap(), value(&status, "TracerPid:").parse().unwrap())
    };
    status.map(thread).collect()
}

fn is_paused(pid: u32) -> bool {
    threads(pid).iter().all(|&(state, _)| state == 't')
}

fn is_traced(pid: u32) -> bool {
    threads(pid).iter().any(|&(_, tracer)| tracer != 0)
}
