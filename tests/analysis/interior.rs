//! A pointer into an object, kept by native code: who has it, what it leads to, and how commands name it.

use std::process::Command;

use tospace_testkit::*;

use crate::{COLLECTORS, columns};

fn elements(jdk: u32, collector: &str) -> Subject {
    let javac = runtime("jdk-17").join("bin/javac").canonicalize().unwrap();
    let include = javac.ancestors().nth(2).unwrap().join("include").display().to_string();
    let library =
        cc("test-vms/java/elements.c", &["-shared", "-fPIC", "-I", &include, "-I", &format!("{include}/linux")]);
    let collector = format!("-XX:+Use{collector}GC");
    let quiet = ["--sun-misc-unsafe-memory-access=allow", "--enable-native-access=ALL-UNNAMED"];
    let flags = [&[&collector, "-Xms64m", "-Xmx64m", "-Xmn32m"][..], if jdk >= 24 { &quiet[..] } else { &[] }].concat();
    Subject::ready(java(jdk, &flags, "Elements").arg(library))
}

/// The array, the pointer to its elements, and the variable that has the pointer.
fn places(jvm: &mut Subject, order: &str) -> [u64; 3] {
    Vec::from_iter(jvm.ask(order).split(' ').map(unhex)).try_into().unwrap()
}

fn globals(found: &Value) -> Vec<Value> {
    let mut rows = columns(&found["holders"], &["name", "kind", "slot", "pointsTo"]);
    rows.retain(|row| row[0] == "kept_elements");
    rows
}

#[test]
fn a_pointer_kept_from_a_critical_section_is_known_before_and_after_its_array_moves() {
    for (jdk, collector) in COLLECTORS {
        let mut jvm = elements(jdk, collector);
        let [array, pointer, variable] = places(&mut jvm, "where");
        let expected = [json!(["kept_elements", "global", hex(variable), hex(pointer)])];
        let mut server = Server::attached(jvm.pid());
        assert_eq!(globals(&server.call("heap.holders", json!({ "address": hex(array) }))), expected);
        let from_inside = server.call("heap.holders", json!({ "address": hex(pointer) }));
        let rows = columns(&from_inside["holders"], &["kind", "type", "name", "pointsTo"]);
        assert!(rows.contains(&json!(["field", "java.lang.Object[]", "[0]", hex(array)])), "{rows:?}");

        let handle = server.call("ref.make", json!({ "addresses": [hex(array)] }))["handles"][0].take();
        let [copy, ..] = places(&mut jvm, "young");
        let (offset, size) = (pointer - array, pointer - array + 2000);
        let asked = [pointer, pointer + 1999, pointer + 2000].map(hex);
        let statuses = server.call("heap.statusAt", json!({ "addresses": asked }))["statuses"].take();
        let was = json!({ "handle": handle, "offset": offset, "gc": 1, "address": hex(copy) });
        assert_eq!(statuses[0]["was"], was, "{collector}");
        assert_eq!([&statuses[1]["was"]["offset"], &statuses[2]["was"]], [&json!(size - 1), &Value::Null]);
        assert_eq!(globals(&server.call("heap.holders", json!({ "address": hex(array) }))), expected);
    }
}

#[test]
fn with_no_handle_the_forwarding_word_before_a_stale_pointer_leads_to_its_array() {
    let (mut jvm, folder) = (elements(17, "Serial"), tempdir().unwrap());
    let [array, pointer, variable] = places(&mut jvm, "where");
    let [copy, ..] = places(&mut jvm, "young");
    let core = jvm.gcore(folder.path()).display().to_string();
    for target in [jvm.arg(), core] {
        let found = run(["status", "--json", &target, "kept_elements", "kept_elements+2000"]).json();
        let rows = columns(&found["statuses"], &["address", "object", "staleForwardingTo", "staleOffset"]);
        assert_eq!(rows[0], json!([hex(pointer), "dead", hex(copy), pointer - array]));
        assert_ne!(rows[1][2], hex(copy));
        let expected = [json!(["kept_elements", "global", hex(variable), hex(pointer)])];
        assert_eq!(globals(&run(["holders", "--json", &target, &hex(array)]).json()), expected);
    }
}

#[test]
fn a_c_symbol_names_an_object_and_an_address_goes_back_as_it_was_printed() {
    let mut jvm = elements(21, "Serial");
    let ([array, pointer, variable], pid) = (places(&mut jvm, "where"), jvm.arg());
    assert_eq!(run(["show", "--json", &pid, "kept_elements"]).json()["address"], hex(array));
    assert_eq!(run(["why", "--json", &pid, "kept_elements"]).json()["expression"], "static Elements.ARRAYS[0]");
    let word = run(["read", "--json", &pid, "&kept_elements", "-l", "8"]).json();
    assert_eq!(word["hex"], format!("{:016x}", pointer.swap_bytes()));
    let found = run(["status", "--json", &pid, "&kept_elements", "*&kept_elements"]).json();
    assert_eq!(columns(&found["statuses"], &["address"]), [json!([hex(variable)]), json!([hex(pointer)])]);

    let printed = run(["find", &pid, "--root", "Elements.ARRAYS[0]"]).ok().trim().to_owned();
    assert_eq!(printed, format!("{}@0", hex(array)));
    let requests = [
        ("object.read", json!({ "address": printed })),
        ("heap.statusAt", json!({ "addresses": [printed] })),
        ("heap.pathToRoot", json!({ "address": printed })),
        ("memory.read", json!({ "address": printed, "length": 8 })),
        ("object.evaluate", json!({ "expression": format!("{printed}[1]") })),
    ];
    let mut server = Server::attached(jvm.pid());
    requests.iter().for_each(|(method, params)| drop(server.call(method, params.clone())));
    places(&mut jvm, "young");
    for (method, params) in requests {
        assert_eq!(server.refused(method, params).kind, "stale-gc", "{method}");
    }
}

#[test]
fn a_symbol_needs_no_runtime_and_is_refused_if_two_libraries_have_it() {
    let keeper = |flags: &[&str]| cc("test-vms/analysis/keeper.c", &[&["-shared", "-fPIC"], flags].concat());
    let start = |libraries: String| {
        let mut command = Command::new(cc("test-vms/safety/awkward.c", &[]));
        Subject::ready(command.env("LD_PRELOAD", libraries).env("KEEPER_PIPE", "/dev/null"))
    };
    let [one, other] = [keeper(&[]), keeper(&["-O1"])].map(|path| path.display().to_string());
    let subject = start(one.clone());
    let native = &run(["status", "--json", &subject.arg(), "kept_globally+0x8"]).json()["statuses"][0]["native"];
    assert_eq!([&native["name"], &native["offset"]], [&json!("kept_globally"), &json!(8)]);

    let subject = start(format!("{one}:{other}"));
    let refusal = Server::attached(subject.pid()).refused("object.evaluate", json!({ "expression": "kept_globally" }));
    assert!(refusal.message.contains("2 symbols are named `kept_globally`"), "{}", refusal.message);
}
