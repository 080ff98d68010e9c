//! `tospace serve`: its streams and its socket.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::process::Command;

use nix::sys::signal::Signal;
use tospace_testkit::*;

use crate::{row, text, vm};

#[test]
fn a_launched_program_neither_reads_nor_writes_the_protocol() {
    let folder = tempdir().unwrap();
    let log = folder.path().join("stderr");
    let mut server = Server::spawn(tospace(["serve"]).stderr(fs::File::create(&log).unwrap()));
    let pid = server.call("target.launch", json!({ "program": vms::semispace().executable }))["pid"].clone();
    let open_in = |pid: &dyn std::fmt::Display| -> HashSet<_> {
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
        descriptors.filter_map(|it| fs::read_link(it.path()).ok()).filter(|it| text(it).starts_with("pipe:")).collect()
    };
    // Any child inherits the pipes that the test runner left open, and the program must have no others.
    let mut cat = Subject::spawn(&mut Command::new("cat"));
    cat.ask("ready");
    assert!(open_in(&pid).is_subset(&open_in(&cat.pid())));
    server.call("target.resume", json!({}));
    assert_eq!(server.notification("target.exited")["status"], 0);
    assert_eq!(fs::read_to_string(log).unwrap(), "ready\n");
}

#[test]
fn a_socket_is_private_serves_several_clients_and_goes_with_its_server() {
    let (mut vm, folder) = (vm("v = nodes(5)"), tempdir().unwrap());
    let socket = folder.path().join("vm.sock");
    let careless = ["-c", "umask 0; exec \"$@\"", "sh", text(&binary()), "serve", &vm.arg(), "--socket", text(&socket)]
        .map(String::from);
    let server = Subject::spawn(Command::new("sh").args(careless));
    let mode = eventually("the socket", || fs::metadata(&socket).ok()).permissions().mode();
    assert_eq!(mode & 0o777, 0o600);

    let mut holder = Server::connect(&socket);
    holder.call("heap.find", json!({ "type": "Node", "hold": true }));
    vm.run("gc()");
    let statistics = run(["stats", text(&socket)]).ok();
    assert_eq!(["mapped", "forwarded"].map(|name| row(&statistics, name)[1]), ["5", "5"]);
    // A command leaves the server its target, and names files as its own directory has them.
    Run::of(tospace(["dump", "vm.sock", "vm.core"]).current_dir(folder.path())).ok();
    assert!(folder.path().join("vm.core").exists());

    holder.call("target.pause", json!({}));
    server.signal(Signal::SIGTERM);
    assert!(server.finish().0.success());
    assert!(!socket.exists());
    vm.run("gc()");
}

#[test]
fn only_a_stale_socket_is_replaced() {
    let folder = tempdir().unwrap();
    let [socket, file, link] = ["socket", "file", "link"].map(|name| folder.path().join(name));
    drop(UnixListener::bind(&socket).unwrap());
    assert!(run(["info", text(&socket)]).stderr.contains("cannot reach a `tospace serve`"));
    fs::write(&file, "mine").unwrap();
    std::os::unix::fs::symlink(&file, &link).unwrap();

    let _server = Subject::spawn(&mut tospace(["serve", "--socket", text(&socket)]));
    Server::connect(&socket).call("initialize", json!({}));
    for (path, cause) in [(&socket, "a server is listening"), (&file, "no socket"), (&link, "no socket")] {
        let second = run(["serve", "--socket", text(path)]);
        assert!(second.status == Some(2) && second.stderr.contains(cause), "{second:?}");
    }
    assert_eq!(fs::read_to_string(link).unwrap(), "mine");
    Server::connect(&socket).call("initialize", json!({}));

    let unused = folder.path().join("unused");
    assert_eq!(run(["serve", "--socket", text(&unused), "no-such-core"]).status, Some(2));
    assert!(!unused.exists());
}
