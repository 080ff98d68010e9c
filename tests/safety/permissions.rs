//! Each reason for a refusal has its own error and remedy.

use std::process::Command;

use nix::sys::signal::Signal;
use nix::unistd::getuid;
use tospace_testkit::{RpcError, Server, Subject, eventually, hex, is_suspended, json, vms};

use crate::world::{Public, Stops, as_user, awkward, deny, follows_nodes, ordinary, under, unshared, vm_with_nodes};

fn refusal(server: &mut Command, subject: &Subject) -> RpcError {
    Server::spawn(server).refused("target.attach", json!({ "pid": subject.pid() }))
}

#[track_caller]
fn assert_names(error: RpcError, kind: &str, remedy: &str) {
    assert!(error.kind == kind && error.message.contains(remedy), "{error:?}");
}

#[test]
fn an_ordinary_user_follows_objects_with_or_without_perf() {
    let public = Public::new();
    let mut vm = Subject::ready(&mut ordinary(&public.semispace()));
    let serve = public.tospace(&["serve", &vm.arg()]);
    follows_nodes(&mut Server::spawn(&mut ordinary(&serve)), &mut vm);
    let confined = under(&[public.copy(&deny()), "perf".into()], &serve);
    let mut server = Server::spawn(&mut ordinary(&confined));
    follows_nodes(&mut server, &mut vm);
    let capabilities = &server.call("initialize", json!({}))["target"]["capabilities"];
    assert_eq!((&capabilities["follow"], &capabilities["watchpoints"]), (&json!(true), &json!(0)));
    assert!(capabilities["missing"].to_string().contains("seccomp"), "{capabilities}");
}

#[test]
fn a_process_that_takes_more_rights() {
    let public = Public::new();
    let (program, serve) = (Command::new(public.copy(&awkward())), public.tospace(&["serve"]));
    let mut subject = Subject::ready(&mut ordinary(&program));
    // Only root can start a process of another user.
    if getuid().is_root() {
        assert_names(refusal(&mut as_user(65533, &serve), &subject), "other-user", "uid 65534");
        let mut powerless = under(&["setpriv", "--bounding-set=-sys_ptrace"], &serve);
        assert_names(refusal(&mut powerless, &subject), "missing-capability", "--cap-add=SYS_PTRACE");
    }
    subject.ask("undumpable");
    assert_names(refusal(&mut ordinary(&serve), &subject), "missing-capability", "undumpable");
}

#[test]
fn yama_is_named_with_its_setting() {
    let public = Public::new();
    let subject = Subject::ready(&mut ordinary(&Command::new(public.copy(&awkward()))));
    let denied = under(&[public.copy(&deny()), "ptrace".into()], &public.tospace(&["serve"]));
    let powerless =
        if getuid().is_root() { ordinary(&denied) } else { under(&["setpriv", "--bounding-set=-all"], &denied) };
    for (scope, remedy) in [(1, "launch the program"), (2, "as root"), (3, "core")] {
        // A private mount hides the real setting from this one process, and the filter plays Yama's part.
        let script = format!(
            "mount -t tmpfs none /proc/sys/kernel; mkdir /proc/sys/kernel/yama
             echo {scope} > /proc/sys/kernel/yama/ptrace_scope; exec \"$@\""
        );
        assert_names(refusal(&mut unshared(&["--mount"], &script, &powerless), &subject), "ptrace-restricted", remedy);
    }
}

#[test]
fn another_tracer_is_named() {
    let mut subject = Subject::ready(&mut Command::new(awkward()));
    let (mut first, mut second) = (Server::attached(subject.pid()), Server::attached(subject.pid()));
    first.call("target.pause", json!({}));
    assert_names(
        second.refused("target.pause", json!({})),
        "already-traced",
        &format!("tospace (process {})", first.pid()),
    );
    first.call("target.resume", json!({}));
    second.call("target.pause", json!({}));
    second.call("target.resume", json!({}));
    assert_eq!(subject.ask("work 1"), "ok");
}

#[test]
fn a_handle_whose_stops_were_refused_is_lost_with_the_reason() {
    let mut vm = vm_with_nodes();
    let (node, mut server) = (hex(vm.address_of("v[0]")), Stops::Stubs.attach(&vm));
    vm.signal(Signal::SIGSTOP);
    eventually("the stop", || is_suspended(vm.pid()).then_some(()));
    let refusal = server.refused("ref.make", json!({ "addresses": [node] }));
    assert!(refusal.message.contains("process is stopped"), "{refusal:?}");

    // A handle is of use within the client's own pause, so here the refusal comes with the resume.
    server.call("target.pause", json!({}));
    let handles = server.call("ref.make", json!({ "addresses": [node] }))["handles"].take();
    server.call("target.resume", json!({}));
    server.call("initialize", json!({}));
    vm.signal(Signal::SIGCONT);
    vm.run("gc()");
    let held = server.call("ref.get", json!({ "handles": handles }))["refs"][0].take();
    assert!(held["status"] == "lost" && held["reason"].to_string().contains("process is stopped"), "{held}");
}

#[test]
fn every_phase_is_a_stop_without_perf() {
    for vm in [vms::semispace(), vms::generational()] {
        let mut vm = vm.start(&[]);
        let mut server = Stops::Stubs.attach(&vm);
        let phases = ["analyzing", "reclaiming", "mutating"];
        server.call("target.stopAt", json!({ "phases": phases }));
        vm.send("gc(2)");
        for phase in phases.repeat(2) {
            assert_eq!(server.notification("target.stopped")["phase"], phase);
            server.call("target.resume", json!({}));
        }
        assert_eq!(vm.line(), "ok");
    }
}
