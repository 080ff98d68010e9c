//! Several clients of one target.

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use super::*;

pub struct Shared {
    folder: TempDir,
    _server: Subject,
}

impl Shared {
    pub fn new() -> Self {
        let folder = tempdir().unwrap();
        let _server = Subject::spawn(tospace(["serve", "--socket"]).arg(folder.path().join("socket")));
        Self { folder, _server }
    }

    pub fn socket(&self) -> String {
        self.folder.path().join("socket").display().to_string()
    }

    pub fn client(&self, pid: u32) -> Server {
        let mut client = Server::connect(&self.folder.path().join("socket"));
        client.call("target.attach", json!({ "pid": pid }));
        client
    }
}

#[test]
fn pauses_are_counted_for_each_client_and_end_with_it() {
    let (mut vm, shared) = (vms::semispace().start(&["churn(2, 1000)"]), Shared::new());
    let [mut one, mut two] = [(); 2].map(|()| shared.client(vm.pid()));
    assert_eq!(traced_threads(vm.pid()), 0);
    one.call("target.pause", json!({}));
    one.call("target.pause", json!({}));
    assert_eq!(two.refused("target.resume", json!({})).kind, "not-paused");
    two.call("target.pause", json!({}));
    let moment = two.call("heap.state", json!({}));
    assert_eq!(moment["pausedMs"], 0.0);
    for _ in 0..2 {
        one.call("target.resume", json!({}));
        assert!(is_paused(vm.pid()));
    }
    assert_eq!(two.call("heap.state", json!({})), moment);

    drop(two);
    vm.run("stop()");
    assert!(one.call("heap.state", json!({}))["pausedMs"].as_f64().unwrap() > 0.0);
    assert_eq!(traced_threads(vm.pid()), 0);
}

#[test]
fn handles_belong_to_their_client_and_share_one_reference() {
    let (mut vm, shared) = (vms::semispace().start(&["p = pair(1, 2)"]), Shared::new());
    let [mut one, mut two] = [(); 2].map(|()| shared.client(vm.pid()));
    let before = vm.address_of("p");
    let (mine, theirs) = (hold(&mut one, before), hold(&mut two, before));
    assert_eq!(two.refused("ref.get", json!({ "handles": [mine] })).kind, "unknown-handle");
    assert_eq!(one.call("session.stats", json!({}))["mapped"], 1);

    vm.run("gc()");
    let after = vm.address_of("p");
    for (client, handle) in [(&mut one, &mine), (&mut two, &theirs)] {
        let moved = json!([{ "handle": handle, "from": hex(before), "to": hex(after) }]);
        assert_eq!(client.notification("heap.collected")["moved"], moved);
    }

    one.call("ref.release", json!({ "handles": [mine] }));
    vm.run("gc()");
    assert_eq!(address(&get(&mut two, &theirs)["address"]), vm.address_of("p"));
    drop(two);
    eventually("the last handle to end", || (one.call("session.stats", json!({}))["mapped"] == 0).then_some(()));
    assert_eq!(one.call("session.stats", json!({}))["stopsArmed"], 0);
    assert_eq!(traced_threads(vm.pid()), 0);
}

#[test]
fn a_cancelled_request_fails_and_the_next_is_answered() {
    let vm = vms::semispace().start(&["--heap", "64M", "l = list(500000)"]);
    let mut server = Server::attached(vm.pid());
    // The first keeps the worker busy, so that the second is cancelled before it can end.
    server.send("heap.retained", json!({}));
    let id = server.send("heap.retained", json!({}));
    server.write_frame(&json!({ "jsonrpc": "2.0", "method": "$/cancelRequest", "params": { "id": id } }).to_string());
    assert_eq!(server.response().unwrap()["complete"], true);
    let error = server.response().unwrap_err();
    assert_eq!((error.kind.as_str(), error.code), ("cancelled", -32800));
    assert_eq!(server.call("heap.state", json!({}))["phase"], "mutating");
}

#[test]
fn a_client_that_falls_behind_misses_moves_but_no_death() {
    const NODES: usize = 20_000;
    let (mut vm, shared) = (vms::semispace().start(&[&format!("v = nodes({NODES})")]), Shared::new());
    let mut other = shared.client(vm.pid());
    let mut slow = UnixStream::connect(shared.folder.path().join("socket")).unwrap();
    let mut send = |method: &str, params: Value| {
        let body = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params }).to_string();
        write!(slow, "Content-Length: {}\r\n\r\n{body}", body.len()).unwrap();
    };
    send("heap.find", json!({ "type": "Node", "hold": true }));
    eventually("the handles", || (other.call("session.stats", json!({}))["mapped"] == NODES).then_some(()));
    vm.run("gc(30); v = 0; gc()");
    send("session.stats", json!({}));
    slow.shutdown(Shutdown::Write).unwrap();

    let frames = std::io::read_to_string(slow).unwrap();
    let bodies = frames.split("Content-Length").filter_map(|frame| frame.split_once("\r\n\r\n"));
    let bodies = bodies.map(|(_, body)| body.parse::<Value>().unwrap());
    let notices =
        Vec::from_iter(bodies.filter(|it| it["method"] == "heap.collected").map(|mut it| it["params"].take()));
    let last = notices.last().unwrap();
    assert_eq!(items(&last["died"]).len(), NODES);
    assert_eq!(notices.len() as u64 + last["skipped"].as_u64().unwrap(), 31);
}
