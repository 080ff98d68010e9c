//! A VM whose cells have no header, with many tags, no counter, an inlined hook, and roots of every kind.

use std::fs;
use std::process::Command;

use tospace_testkit::vms::{Vm, lisp, lisp_with};
use tospace_testkit::{Run, Server, Subject, Value, hex, items, json, output_of, rounds, run, tempdir, tospace, unhex};

use crate::descriptions::{assert_mistakes, attach, text_of};
use crate::{census, fields, hold, sorted, status, whereabouts, why};

fn orders(vm: &mut Subject) -> Vec<u64> {
    vm.ask("addresses").split(' ').map(unhex).collect()
}

fn findings(server: &mut Server) -> Value {
    server.call("heap.verify", json!({}))["findings"].take()
}

/// Counts a heap that is full of garbage, follows it through a collection, and finds a root in each of two threads.
#[track_caller]
fn assert_read_and_followed(vm: &mut Subject, server: &mut Server) {
    for _ in 0..2 {
        let started = vm.ask("thread");
        let (thread, held) = started.split_once(' ').unwrap();
        let root = server.call("heap.pathToRoot", json!({ "address": held }))["root"].take();
        assert_eq!(json!([root["name"], root["thread"].to_string()]), json!(["current", thread]));
    }
    let handles = hold(server, &orders(vm));
    vm.run("drop");
    assert_eq!(census(server), sorted(vm.ask("count").split(' ')));
    assert_eq!(whereabouts(server, &handles), orders(vm));
    assert_eq!(findings(server), json!([]));
}

#[test]
fn it_is_counted_and_followed_whatever_the_compiler_does() {
    for flags in [&[][..], &["-O0"], &["-O3", "-gdwarf-4", "-static"], &["-DOWN_THREAD"]] {
        let mut vm = lisp_with(flags).start(&["orders 500", "lists 20000", "lists 3000"]);
        let mut server = Server::attached(vm.pid());
        assert_read_and_followed(&mut vm, &mut server);
    }
}

#[test]
fn a_library_has_thread_local_variables_too() {
    for model in ["-ftls-model=global-dynamic", "-ftls-model=initial-exec"] {
        let (library, folder) = (lisp_with(&["-DOWN_THREAD", "-shared", "-fPIC", model]), tempdir().unwrap());
        let launcher = folder.path().join("launcher");
        output_of(Command::new("cc").arg("-o").arg(&launcher).arg(&library.executable));
        let mut vm = Subject::ready(Command::new(launcher).arg("orders 50"));
        let mut server = attach(&vm, format!("module = 'lisp'\n{}", text_of(&library))).unwrap();
        assert_read_and_followed(&mut vm, &mut server);
    }
}

#[test]
fn objects_have_their_fields_and_roots_live_and_in_cores() {
    let (mut vm, folder) = (lisp().start(&["orders 100"]), tempdir().unwrap());
    let [garbage, remembered, entry] = ["garbage", "remember", "table"].map(|command| unhex(&vm.ask(command)));
    let current = unhex(vm.ask("thread").split_once(' ').unwrap().1);
    let (order, dump) = (orders(&mut vm)[42], folder.path().join("dump"));
    Server::attached(vm.pid()).call("heap.dump", json!({ "path": dump }));
    let cores = [dump, vm.gcore(folder.path())].map(|path| {
        let mut core = Server::start();
        core.call("target.openCore", json!({ "path": path, "description": lisp().description }));
        core
    });
    for mut server in cores.into_iter().chain([Server::attached(vm.pid())]) {
        assert_eq!(fields(&mut server, order)[..2], ["id=42", "name=\"order 42\""]);
        assert_eq!(why(&mut server, order), ["global", "orders", "[42]"]);
        assert_eq!(why(&mut server, remembered), ["global", "cache"]);
        assert_eq!(why(&mut server, current), ["thread", "current"]);
        assert_eq!(why(&mut server, entry), ["global", "table", "<external>"]);
        let inside = status(&mut server, order + 18);
        assert_eq!(json!([inside["type"], inside["origin"]]), json!(["closure", hex(order)]));
        assert_eq!(status(&mut server, garbage)["object"], "dead");
        let price = server.call("object.evaluate", json!({ "expression": "orders[7].environment.car" }));
        assert_eq!(price["value"]["text"], "7.5");
    }
}

#[test]
fn what_unlisted_roots_may_hold_is_not_called_dead() {
    let mut vm = lisp().start(&["orders 10"]);
    let (garbage, order) = (unhex(&vm.ask("garbage")), orders(&mut vm)[9]);
    let mut server =
        attach(&vm, text_of(&lisp()).replace("[collector]", "[collector]\nunlisted_roots = true")).unwrap();
    assert_eq!([garbage, order].map(|at| status(&mut server, at)["object"].take()), ["unknown", "live"]);
    assert_eq!(server.call("heap.histogram", json!({}))["complete"], false);
    assert_eq!(items(&server.call("heap.find", json!({ "type": "closure" }))["addresses"]).len(), 10);
}

#[test]
fn with_no_counter_the_collections_that_are_followed_are_counted() {
    let mut vm = lisp().start(&["orders 30"]);
    let mut server = Server::attached(vm.pid());
    let handles = hold(&mut server, &orders(&mut vm));
    ["gc", "drop", "gc"].into_iter().for_each(|command| vm.run(command));
    assert_eq!(vm.ask("slow"), "half-way");
    server.call("target.pause", json!({}));
    let state = server.call("heap.state", json!({}));
    assert_eq!(json!([state["phase"], state["gcStarted"], state["gcCompleted"]]), json!(["analyzing", 3, 2]));
    server.call("target.resume", json!({}));
    vm.run("");
    assert_eq!(whereabouts(&mut server, &handles), orders(&mut vm));
    assert_eq!(server.call("heap.state", json!({}))["gcCompleted"], 3);
}

#[test]
fn with_no_counter_a_stale_address_is_still_refused() {
    let mut vm = lisp().start(&["orders 3", "gc"]);
    let found = run(["find", &vm.arg(), "closure"]).stdout;
    let first = found.lines().next().unwrap();
    assert!(run(["show", &vm.arg(), first]).stdout.contains("order 0"));
    ["drop", "gc", "gc"].into_iter().for_each(|command| vm.run(command));
    let refused = run(["show", &vm.arg(), first]);
    assert!(refused.status == Some(2) && refused.stderr.contains("keeps no count"), "{refused:?}");
}

#[test]
fn with_no_counter_a_reclaim_stop_that_never_comes_loses_handles() {
    let mut vm = lisp().start(&["orders 3"]);
    let mut server = attach(&vm, text_of(&lisp()).replace("\"flip\"", "\"main\"")).unwrap();
    let handles = hold(&mut server, &orders(&mut vm));
    ["gc", "gc", "orders 50"].into_iter().for_each(|command| vm.run(command));
    assert_eq!(server.call("ref.get", json!({ "handles": handles }))["refs"][0]["status"], "lost");
}

#[test]
fn random_stops_raise_no_false_alarm_and_lose_no_handle() {
    let scanning = "[[root]]\nname = 'C stack'\nthreads = true\n";
    for description in [text_of(&lisp()), text_of(&lisp()) + scanning] {
        let mut vm = lisp().start(&["orders 100"]);
        let mut server = attach(&vm, description).unwrap();
        let handles = hold(&mut server, &orders(&mut vm));
        vm.send("work");
        for _ in 0..rounds(15, 300) {
            server.call("target.pause", json!({}));
            assert_eq!(findings(&mut server), json!([]));
            server.call("target.resume", json!({}));
        }
        assert_eq!(vm.ask("addresses"), "ok");
        assert_eq!(whereabouts(&mut server, &handles), Vec::from_iter(vm.line().split(' ').map(unhex)));
    }
}

fn check(vm: &Vm, commands: &[&str]) -> Value {
    let folder = tempdir().unwrap();
    let result = folder.path().join("result");
    let mut command = tospace(["check", "-o"]);
    Run::of(
        command.arg(&result).arg("--").arg(&vm.executable).args(commands).stdin(fs::File::open("/dev/null").unwrap()),
    );
    serde_json::from_slice(&fs::read(result).unwrap()).unwrap()
}

#[test]
fn check_passes_it_and_names_a_forgotten_root() {
    for vm in [lisp(), lisp_with(&["-DOWN_THREAD"])] {
        let sound = check(&vm, &["orders 100", "remember", "gc", "table", "thread", "drop", "gc", "gc"]);
        assert_eq!(json!([sound["findings"], sound["complete"], sound["collections"]]), json!([[], true, 3]));
        let found = check(&vm, &["orders 100", "remember", "gc", "forget", "gc"])["findings"][0].take();
        assert_eq!(json!([found["kind"], found["field"], found["culprit"]]), json!(["bad-root", "cache", "collector"]));
    }
}

#[test]
fn check_names_the_function_that_reads_through_a_stale_pointer() {
    for vm in [lisp(), lisp_with(&["-DOWN_THREAD"])] {
        let checked = check(&vm, &["orders 100", "thread", "peek", "lists 20000", "lists 3000", "peek"]);
        let [found] = items(&checked["findings"]) else { panic!("{checked}") };
        let seen = json!([found["kind"], found["function"], found["count"], checked["exit"]["status"]]);
        assert_eq!(seen, json!(["stale-pointer", "peek", 2, 0]));
        assert_eq!(checked["complete"], true, "{checked}");
    }
}

#[test]
fn a_pointer_with_the_wrong_tag_is_named() {
    let mut vm = lisp().start(&["orders 3", "retag"]);
    let (found, orders) = (findings(&mut Server::attached(vm.pid())), orders(&mut vm));
    let [found] = items(&found) else { panic!("{found}") };
    let expected = json!([hex(orders[1]), "environment", hex(orders[0] | 7)]);
    assert_eq!(json!([found["holder"], found["field"], found["value"]]), expected);
}

#[test]
fn contradictions_are_refused_with_their_line() {
    assert_mistakes(
        &lisp(),
        &[
            ("reclaim = \"flip\"", "reclaim = \"collect\"", "is the `start` too"),
            ("reclaim = \"flip\"", "returns = \"flip\"", "was inlined"),
            ("reclaim = \"flip\"", "analyzing = true", "would never be mutating"),
            ("condemned = false", "condemned = true", "always vacant"),
            ("condemned = true", "roots = true", "found by tracing"),
            ("end = \"heap.to + heap.half\"", "end = \"heap.to\"", "never past `start`"),
            ("type = \"value\"", "tag_mask = 7", "only `address` says"),
            ("when = \"word & 3 != 0\"", "when = \"word & 3 == 4\"", "no word fits"),
            ("tag = \"word & 7\"", "tag = \"u8(word)\"", "bits of `word`"),
            ("tag = \"word & 7\"", "tag = \"word & 0xfff\"", "more than 255 values"),
            ("tag_mask = 3, tag = 0", "tag_mask = 1, tag = 0", "is a pointer too"),
            ("born_whole = true", "traced = false", "no walk can tell"),
            ("u64(object) == FORWARDED", "tag == 7", "`tag` has no meaning here"),
            ("\"u64(object) == FORWARDED\"", "true", "no object"),
            ("id = \"FLONUM\"", "id = 4", "no pointer has this tag"),
            ("size = 16", "size = 24", "does not fit the `alignment` of 16"),
            ("text = \"{float(u64(object + 8))}\"", "fields = { name = 'x', offset = 16 }", "`x` ends past"),
            ("text = \"{float(u64(object + 8))}\"", "elements = { offset = 8, count = 2 }", "they end past"),
            (
                "text = \"{float(u64(object + 8))}\"",
                "fields = [{ name = 'x', offset = 0 }, { name = 'y', offset = 4 }]",
                "`x` and `y` overlap",
            ),
            ("kind = \"thread\"", "raw = true", "give the root a `tag`"),
            ("&remembered::cache", "&cache", "cache"),
        ],
    );
}
