//! Each bad request gets a clear error, and the server and the target go on.

use std::process::Command;

use super::*;

#[test]
fn bad_frames_and_requests_are_refused_one_by_one() {
    let (mut vm, mut server) = vm("p = pair(1, 2)");
    let frames = [
        ("{\"jsonrpc\": \"2.0\", \"id\": 1, ", "parse-error", -32700),
        ("", "parse-error", -32700),
        (&"[".repeat(100_000), "parse-error", -32700),
        ("[]", "invalid-request", -32600),
        ("7", "invalid-request", -32600),
        ("{\"id\": 1}", "invalid-request", -32600),
        ("{\"id\": 1, \"method\": \"heap.statusat\"}", "unknown-method", -32601),
        ("{\"id\": 1, \"method\": \"heap.state\", \"params\": [1]}", "invalid-params", -32602),
    ];
    for (frame, kind, code) in frames {
        server.write_frame(frame);
        let error = server.response().unwrap_err();
        assert_eq!((error.kind.as_str(), error.code), (kind, code), "{frame:.40}: {error:?}");
    }
    server.write(b"Content-Length: 99999999999\r\n\r\n{\"the body\": \"never ends");
    assert_eq!(server.response().unwrap_err().kind, "frame-too-large");

    let requests = [
        ("heap.statusat", json!({}), "unknown-method", "heap.statusAt"),
        ("heap.statusAt", json!({ "addresses": ["12zz"] }), "invalid-params", "12zz"),
        ("heap.statusAt", json!({ "addresses": [4096] }), "invalid-params", "0x"),
        ("heap.statusAt", json!({ "adresses": [] }), "invalid-params", "adresses"),
        ("heap.find", json!({}), "invalid-params", "type"),
        ("memory.read", json!({ "address": "0x8", "length": 8 }), "unreadable", "0x8"),
        ("memory.read", json!({ "address": "0x8", "length": 1u64 << 40 }), "limit-exceeded", "limit"),
        ("object.read", json!({ "address": "0x8" }), "no-object", "0x8"),
        ("ref.get", json!({ "handles": ["h99"] }), "unknown-handle", "h99"),
        ("target.resume", json!({}), "not-paused", "paused"),
        ("target.backtrace", json!({ "thread": 1 }), "no-such-thread", "target.threads"),
        ("target.attach", json!({ "pid": std::process::id() }), "already-attached", "target.detach"),
    ];
    for (method, params, kind, hint) in requests {
        let error = server.refused(method, params);
        assert!(error.kind == kind && error.message.contains(hint), "{method}: {error:?}");
    }

    server.write_frame("{\"jsonrpc\": \"2.0\", \"id\": \"any\", \"method\": \"heap.state\"}");
    let response = server.frame();
    assert_eq!((&response["id"], &response["result"]["phase"]), (&json!("any"), &json!("mutating")));
    vm.run("gc()");
}

#[test]
fn a_released_handle_is_unknown_even_when_its_place_is_reused() {
    let (mut vm, mut server) = vm("p = pair(1, 2); q = pair(3, 4)");
    let first = hold(&mut server, vm.address_of("p"));
    assert_eq!(hold(&mut server, vm.address_of("p") + 8), first);

    assert_eq!(server.refused("ref.release", json!({ "handles": [first, "h77"] })).kind, "unknown-handle");
    server.call("ref.release", json!({ "handles": [first] }));
    let second = hold(&mut server, vm.address_of("q"));
    assert_eq!(server.refused("ref.get", json!({ "handles": [first] })).kind, "unknown-handle");

    server.call("target.detach", json!({}));
    server.call("target.attach", json!({ "pid": vm.pid() }));
    hold(&mut server, vm.address_of("p"));
    for old in [first, second] {
        assert_eq!(server.refused("ref.get", json!({ "handles": [old] })).kind, "unknown-handle");
    }
}

#[test]
fn addresses_from_before_a_collection_are_refused() {
    let (mut vm, mut server) = vm("p = pair(1, 2); gc(3)");
    let found = server.call("heap.find", json!({ "type": "Pair" }));
    assert_eq!(found["gc"].to_string(), vm.ask("collections()"));
    let params = json!({ "address": found["addresses"][0], "gc": found["gc"] });
    assert_eq!(server.call("object.read", params.clone())["type"], "Pair");
    vm.run("gc()");
    assert_eq!(server.refused("object.read", params).kind, "stale-gc");
}

#[test]
fn a_process_with_no_runtime_answers_all_but_heap_questions() {
    let mut cat = Subject::spawn(&mut Command::new("cat"));
    assert_eq!(cat.ask("before"), "before");
    let mut server = Server::start();
    assert_eq!(server.refused("heap.state", json!({})).kind, "no-target");
    let info = server.call("target.attach", json!({ "pid": cat.pid() }));
    assert_eq!((info.get("runtime"), &info["capabilities"]["heap"]), (Some(&Value::Null), &json!(false)));
    for method in ["heap.state", "heap.histogram", "session.stats"] {
        assert_eq!(server.refused(method, json!({})).kind, "no-runtime");
    }
    assert_eq!(server.call("target.threads", json!({}))["threads"], json!([{ "id": cat.pid(), "name": "cat" }]));

    let maps = std::fs::read_to_string(format!("/proc/{}/maps", cat.pid())).unwrap();
    let start = format!("0x{}", maps.split('-').next().unwrap());
    assert_eq!(server.call("memory.read", json!({ "address": start, "length": 4 }))["hex"], "7f454c46");
    assert_eq!(cat.ask("after"), "after");
}

#[test]
fn a_process_that_is_gone_is_named_so_and_another_can_be_attached() {
    let (mut vm, mut server) = vm("p = pair(1, 2)");
    hold(&mut server, vm.address_of("p"));
    vm.run("gc(2)");
    let pid = vm.pid();
    assert!(vm.finish().0.success());
    server.notification("target.exited");
    assert_eq!(server.refused("heap.state", json!({})).kind, "target-exited");
    assert_eq!(server.call("session.stats", json!({}))["forwarded"], 2);
    assert_eq!(server.refused("target.attach", json!({ "pid": pid })).kind, "no-such-process");

    let next = vms::semispace().start(&[]);
    server.call("target.attach", json!({ "pid": next.pid() }));
    assert_eq!(server.call("heap.state", json!({}))["phase"], "mutating");
}
