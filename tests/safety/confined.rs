//! tospace and its target under seccomp filters that kill, as in a strict container or a systemd unit.

use std::process::Command;

use nix::libc;
use tospace_testkit::vms::semispace;
use tospace_testkit::{Run, Server, Subject, hex, items, json, tospace};

use crate::world::{deny, follows_nodes, under};

/// Filters that kill for what a pause, a breakpoint or a pre-copy might call.
fn confined(command: Command) -> Command {
    let fatal = [libc::SYS_restart_syscall, libc::SYS_perf_event_open, libc::SYS_userfaultfd, libc::SYS_timer_create];
    fatal.iter().fold(command, |command, call| under(&[deny(), call.to_string().into()], &command))
}

#[test]
fn a_confined_target_gets_heap_answers_and_stubs_only_on_trust() {
    let mut vm = Subject::ready(&mut confined(Command::new(&semispace().executable)));
    vm.run("v = nodes(100)");
    let mut server = Server::spawn(&mut confined(tospace(["serve"])));
    let can = server.call("target.attach", json!({ "pid": vm.pid() }))["capabilities"].take();
    assert!(can["follow"] == false && can["missing"]["follow"].as_str().unwrap().contains("--trust-seccomp"), "{can}");
    assert_eq!(items(&server.call("heap.find", json!({ "type": "Node", "limit": 1000 }))["addresses"]).len(), 100);
    let refusal = server.refused("ref.make", json!({ "addresses": [hex(vm.address_of("v[0]"))] }));
    assert!(refusal.message.contains("--trust-seccomp"), "{refusal:?}");
    let follow = Run::of(&mut confined(tospace(["follow", &vm.arg(), "--root", "v"])));
    assert!(follow.status == Some(2) && follow.stderr.contains("--trust-seccomp"), "{follow:?}");
    assert_eq!(follow.stdout, "");

    server.call("target.detach", json!({}));
    let trusting = server.call("target.attach", json!({ "pid": vm.pid(), "trustSeccomp": true }));
    assert_eq!(trusting["capabilities"]["follow"], true);
    follows_nodes(&mut server, &mut vm);
}
