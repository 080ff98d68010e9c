//! What a user does to tospace from a terminal.

use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::Stdio;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tospace_testkit::{Server, Subject, eventually, hex, is_suspended, java, json, tospace};

use crate::world::{Stops, await_release, held_threads, is_traced, vm_with_nodes};

/// In a process group of its own, as a shell starts it. The kernel does not suspend an orphaned group.
fn follow(stops: Stops, vm: &mut Subject) -> Subject {
    let node = hex(vm.address_of("v[0]"));
    let mut follower = Subject::spawn(stops.tospace(&["follow", &vm.arg(), &node]).process_group(0));
    follower.skip_to("following");
    eventually("the end of the first pause", || (held_threads(vm).0 == 0).then_some(()));
    follower
}

#[test]
fn ctrl_c_and_its_kin_let_the_target_go() {
    let mut vm = vm_with_nodes();
    for stops in Stops::BOTH {
        for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
            let follower = follow(stops, &mut vm);
            vm.send("gc(50)");
            follower.signal(signal);
            follower.finish();
            assert_eq!((vm.line().as_str(), is_traced(&vm)), ("ok", false));
        }
    }
}

#[test]
fn ctrl_z_lets_the_target_go_until_tospace_is_continued() {
    let mut vm = vm_with_nodes();
    for stops in Stops::BOTH {
        let mut follower = follow(stops, &mut vm);
        for signal in [Signal::SIGTSTP, Signal::SIGTTOU, Signal::SIGTTIN] {
            follower.signal(signal);
            eventually("the suspension", || is_suspended(follower.pid()).then_some(()));
            assert!(!is_traced(&vm));
            follower.signal(Signal::SIGCONT);
            eventually("the traps", || (is_traced(&vm) && held_threads(&vm).0 == 0).then_some(()));
        }
        follower.signal(Signal::SIGTSTP);
        eventually("the suspension", || is_suspended(follower.pid()).then_some(()));
        vm.run("gc(3)");
        follower.signal(Signal::SIGCONT);
        let line = follower.skip_to("gc ");
        assert!(line.ends_with("was lost"), "{line}");
    }
}

#[test]
fn sigstop_does_not_keep_the_target_waiting() {
    let mut vm = vm_with_nodes();
    let follower = follow(Stops::DebugRegisters, &mut vm);
    follower.signal(Signal::SIGSTOP);
    vm.run("gc(3)");
}

#[test]
fn a_handle_outlasts_a_suspension_with_no_collection() {
    let mut vm = vm_with_nodes();
    let mut server = Server::spawn(tospace(["serve", &vm.arg()]).process_group(0));
    let handles = server.call("ref.make", json!({ "addresses": [hex(vm.address_of("v[0]"))] }));
    let (pid, asked) = (server.pid(), json!({ "handles": handles["handles"] }));

    vm.run("gc()");
    kill(Pid::from_raw(pid as i32), Signal::SIGTSTP).unwrap();
    eventually("the suspension", || is_suspended(pid).then_some(()));
    kill(Pid::from_raw(pid as i32), Signal::SIGCONT).unwrap();

    // A pause is a promise to the client, so the suspension waits for its end.
    server.call("target.pause", json!({}));
    kill(Pid::from_raw(pid as i32), Signal::SIGTSTP).unwrap();
    server.call("heap.state", json!({}));
    server.send("target.resume", json!({}));
    eventually("the suspension", || is_suspended(pid).then_some(()));
    assert_eq!(vm.ask("v[7].id"), "7");
    kill(Pid::from_raw(pid as i32), Signal::SIGCONT).unwrap();
    server.response().unwrap();
    server.call("heap.state", json!({}));

    vm.run("gc()");
    assert_eq!(server.call("ref.get", asked)["refs"][0]["address"], hex(vm.address_of("v[0]")));
}

#[test]
fn a_collection_that_ended_before_a_suspension_loses_nothing() {
    let mut jvm = Subject::ready(&mut java(21, &["-Xmx32m", "-XX:+UseSerialGC"], "Shop"));
    let mut server = Server::spawn(tospace(["serve", &jvm.arg()]).process_group(0));
    let handles = server.call("ref.make", json!({ "addresses": [jvm.ask("address customer").trim()] }));
    for _ in 0..2 {
        assert_eq!(jvm.ask("young 1"), "ok");
        kill(Pid::from_raw(server.pid() as i32), Signal::SIGTSTP).unwrap();
        eventually("the suspension", || is_suspended(server.pid()).then_some(()));
        kill(Pid::from_raw(server.pid() as i32), Signal::SIGCONT).unwrap();
        let refs = server.call("ref.get", json!({ "handles": handles["handles"] }));
        assert_eq!(refs["refs"][0]["address"], jvm.ask("address customer").trim());
    }
}

#[test]
fn a_pager_that_stops_reading_does_not_stop_the_target() {
    let mut vm = vm_with_nodes();
    let mut command = tospace(["follow", &vm.arg(), "--type", "Node"]);
    let mut follower = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
    let mut pager = follower.stdout.take().unwrap();
    pager.read_exact(&mut [0]).unwrap();
    // Far more lines than a pipe holds.
    vm.run("gc(300)");
    drop(pager);
    eventually("the end of tospace", || {
        vm.run("gc()");
        follower.try_wait().unwrap()
    });
    await_release(&vm);
}

#[test]
fn a_pager_that_never_reads_does_not_hold_a_pause() {
    let mut vm = vm_with_nodes();
    vm.run("w = nodes(20000)");
    for command in ["follow", "find"] {
        let picks: &[_] = if command == "follow" { &["--type", "Node"] } else { &["Node"] };
        let mut command = tospace([command, &vm.arg(), "--limit", "20000"]);
        let mut child = command.args(picks).stdout(Stdio::piped()).spawn().unwrap();
        child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        vm.run("gc()");
        child.kill().and_then(|()| child.wait()).unwrap();
    }
}

#[test]
fn the_end_of_input_ends_a_pause() {
    let mut vm = vm_with_nodes();
    let mut prompt = Subject::spawn(&mut tospace(["repl", &vm.arg()]));
    prompt.send("pause");
    eventually("the pause", || (held_threads(&vm).0 > 0).then_some(()));
    assert!(prompt.finish().0.success());
    vm.run("gc()");
}
