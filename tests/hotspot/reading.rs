//! Identity, status, fields and text; and JVMs that can be read only in part.

use tospace_testkit::*;

use crate::jvm::{Gc, Jvm, jni_library, matrix};

fn read(jvm: &mut Jvm, address: u64) -> Value {
    jvm.server.call("object.read", json!({ "address": hex(address) }))
}

fn column(object: &Value, name: &str) -> Value {
    items(&object["fields"]).iter().map(|field| field[name].clone()).collect()
}

matrix!(objects_read_as_in_java: parallel_8 8 Parallel, g1_11 11 G1, serial_17 17 Serial, parallel_21 21 Parallel, g1_25 25 G1,
    z_21 21 Z, shenandoah_17 17 Shenandoah, epsilon_25 25 Epsilon);
fn objects_read_as_in_java(jdk: u32, gc: Gc) {
    let mut jvm = Jvm::start(jdk, gc, &["-XX:+UseCompactObjectHeaders"]);
    let samples = jvm.addresses("Extras.samples");
    let samples: Vec<_> = samples.into_iter().map(|address| read(&mut jvm, address)).collect();
    let expected = [
        ("java.lang.String", "\"plain\""),
        ("java.lang.String", "\"你好 😀\""),
        ("java.lang.String", r#""a\"b\n\u001b""#),
        ("java.lang.Integer", "42"),
        ("java.lang.Long", "-7"),
        ("java.lang.Double", "2.5"),
        ("java.lang.Character", "'x'"),
        ("java.lang.Boolean", "true"),
        ("Extras$Planet$1", "EARTH"),
        ("java.lang.Class", "java.lang.String.class"),
        ("java.lang.StringBuilder", "\"built\""),
        ("int[]", "[1, -2, 3]"),
        ("java.lang.String[]", "[\"a\", null]"),
        ("char[]", "[]"),
    ];
    for (sample, (type_name, text)) in samples.iter().zip(expected) {
        assert_eq!((&sample["type"], &sample["text"]), (&json!(type_name), &json!(text)));
    }
    assert_eq!((&samples[14]["type"], column(&samples[14], "type")), (&json!("long[][]"), json!(["long[]"])));
    let values = json!([true, "é", -2, -300, -70000, "-9223372036854775808", 0.1, "NaN", null]);
    assert_eq!((column(&samples[15], "value"), &samples[15]["fields"][8]["type"]), (values, &json!("java.util.List")));
    assert_eq!(
        (&samples[16]["fields"][0]["name"], &samples[16]["fields"][0]["text"]),
        (&json!("referent"), &json!("\"weak\""))
    );

    let (orders, customer) = (jvm.addresses("orders"), jvm.address("customer"));
    let order = read(&mut jvm, orders[8]);
    assert_eq!(column(&order, "name"), json!(["id", "quantity", "price", "item", "customer", "state"]));
    assert_eq!(items(&column(&order, "value"))[..3], [json!(8), json!(2), json!(8.5)]);
    assert_eq!(column(&order, "text"), json!([null, null, null, "\"tea\"", null, "OPEN"]));
    assert_eq!(order["fields"][4]["value"], hex(customer));

    let array = jvm.server.call("heap.find", json!({ "root": "Shop.orders" }))["addresses"][0].clone();
    let page = jvm.server.call("object.read", json!({ "address": array, "start": 998, "count": 5 }));
    assert_eq!((&page["total"], column(&page, "name")), (&json!(1000), json!(["[998]", "[999]"])));
    assert_eq!(column(&page, "value"), json!([hex(orders[998]), hex(orders[999])]));
}

matrix!(every_address_has_its_status, parallel_8 8 Parallel, serial_11 11 Serial);
fn every_address_has_its_status(jdk: u32, gc: Gc) {
    let mut jvm = Jvm::with_orders(jdk, gc, &["-Xmn16m"], 20_000);
    jvm.tell("young 1, drop 1, restock");
    let young = jvm.addresses("orders");
    let price = read(&mut jvm, young[0])["fields"][2]["offset"].as_u64().unwrap();
    for (order, space) in [("sell 1", "eden"), ("crates 2, drop 2, full", "old")] {
        jvm.tell(order);
        // One at a time, each is found from the nearest start that the JVM's tables know of.
        for address in jvm.addresses("orders").into_iter().skip(1).step_by(398) {
            let status = jvm.statuses(&[address + price + 3]).remove(0);
            let said =
                ["object", "space", "type", "field", "origin"].map(|name| status[name].as_str().unwrap_or_default());
            assert_eq!(said, ["live", space, "Shop$Order", "price", &hex(address)]);
        }
    }
    jvm.tell("drop 1, restock");
    let before = jvm.addresses("orders")[19_999];
    let unused = jvm.statuses(&[before + 2048]).remove(0);
    assert_eq!((&unused["object"], &unused["memory"]), (&json!("dead"), &json!("free")));
    jvm.tell("young 1");
    let (stale, after) = (jvm.statuses(&[before]).remove(0), jvm.addresses("orders")[19_999]);
    if gc != Gc::G1 {
        assert_eq!((&stale["object"], &stale["staleForwardingTo"]), (&json!("dead"), &json!(hex(after))));
    }
    assert_eq!(jvm.statuses(&[after | 3])[0]["forwardingWordTo"], hex(after));
}

#[test]
fn a_jvm_that_is_stopped_and_takes_no_attach_is_read_like_any_other() {
    let subject = Subject::ready(&mut java(21, &["-Xmx32m", "-XX:+DisableAttachMechanism", "-XX:+UseG1GC"], "Shop"));
    subject.suspend_when_idle();
    let found = Server::attached(subject.pid()).call("heap.find", json!({ "type": "Shop$Order" }));
    assert_eq!((items(&found["addresses"]).len(), &found["complete"]), (1000, &json!(true)));
}

/// For each root in one interpreted frame of a thread that waits for input, whether it is conservative.
fn conservative_in(method: &str) -> Vec<bool> {
    let subject = Subject::ready(&mut java(25, &["-Xmx32m", "-Xint", "-XX:+UseG1GC"], "Shop"));
    subject.suspend_when_idle();
    let roots = Server::attached(subject.pid()).call("heap.roots", json!({}));
    let is_in_frame = |root: &&Value| root["name"].as_str().unwrap().contains(method);
    items(&roots["roots"]).iter().filter(is_in_frame).map(|root| root["conservative"] == true).collect()
}

#[test]
fn an_interpreted_native_method_holds_its_arguments_and_no_stale_word() {
    // The method's class, the stream and the array.
    assert_eq!(conservative_in("FileInputStream.readBytes("), [false; 3]);
}

#[test]
fn a_monitor_in_an_interpreted_frame_holds_its_object_and_no_stale_word() {
    // The method's class, the decoder, the array, and the lock in its monitor and in the locals.
    assert_eq!(conservative_in("StreamDecoder.read("), [false; 5]);
}

#[test]
fn the_zgc_of_one_generation_is_refused_by_name() {
    for jdk in [17, 21] {
        let (name, flags) = ("ZGC", ["-J-XX:+UseZGC", "-J-Xmx64m"]);
        let mut subject = Subject::spawn(jdk_tool(jdk, "jdb").args(flags));
        subject.skip_to("Initializing");
        let mut server = Server::start();
        let info = server.call("target.attach", json!({ "pid": subject.pid() }));
        assert_eq!((&info["runtime"], &info["collector"]), (&json!("hotspot"), &json!(name)));
        assert!(
            info["version"].as_str().unwrap().starts_with(&jdk.to_string()) && info["capabilities"]["heap"] == false
        );
        let error = server.refused("heap.histogram", json!({}));
        assert!(error.kind == "unsupported" && error.message.contains(name), "{error:?}");
    }
}

#[test]
fn cms_is_refused_by_name_and_has_its_census() {
    for (jdk, version) in [(8, "1.8.0_"), (11, "11.0.")] {
        let subject = Subject::ready(&mut java(jdk, &["-Xmx32m", "-XX:+UseConcMarkSweepGC"], "Shop"));
        assert!(run(["native", "summary", &subject.arg()]).ok().contains("Java heap"));
        let mut server = Server::start();
        let info = server.call("target.attach", json!({ "pid": subject.pid() }));
        assert!(info["collector"] == "CMS" && info["version"].as_str().unwrap().starts_with(version), "{info}");
        let error = server.refused("heap.histogram", json!({}));
        assert!(error.kind == "unsupported" && error.message.contains("CMS"), "{error:?}");
    }
}

#[test]
fn without_a_symbol_table_the_heap_is_read_and_not_followed() {
    let mut jvm = Jvm::start(21, Gc::G1, &[&crate::jvm::stripped_jvm(), "-XX:+ExplicitGCInvokesConcurrent"]);
    jvm.tell("young 2, full");
    assert_eq!(jvm.histogram()["Shop$Order"].0, 1000);
    let capabilities = jvm.call("initialize")["target"]["capabilities"].clone();
    assert_eq!((&capabilities["heap"], &capabilities["follow"]), (&json!(true), &json!(false)));
    assert!(capabilities["missing"]["follow"].as_str().unwrap().contains("no symbol table"), "{capabilities}");
}

#[test]
fn info_counts_each_of_g1s_regions() {
    let mut jvm = Jvm::start(21, Gc::G1, &["-XX:G1HeapRegionSize=1m"]);
    // Each crate is a little over a megabyte.
    jvm.tell("crates 3");
    let (spaces, pid) = (jvm.call("heap.state")["spaces"].take(), jvm.subject.arg());
    assert_eq!(items(&spaces).len(), 32);
    drop(jvm.server);
    let info = run(["info", &pid]).ok();
    assert!(info.lines().any(|line| line.starts_with("humongous") && line.ends_with(" 6 regions")), "{info}");
}

matrix!(monitors_and_memory_managers_are_roots: parallel_8 8 Parallel, g1_11 11 G1);
fn monitors_and_memory_managers_are_roots(jdk: u32, gc: Gc) {
    let mut jvm = Jvm::start(jdk, gc, &[]);
    jvm.tell(&format!("call Extras.lockAndForget {}, young 1, full", jni_library().display()));
    assert_eq!(jvm.subject.ask("call Extras.isKept"), "true");
    let pools: usize = jvm.subject.ask("call Extras.pools").parse().unwrap();
    let roots = jvm.call("heap.roots");
    let mut held = |name: &str, type_name: &str| {
        let named = items(&roots["roots"]).iter().filter(|root| root["name"] == name);
        let statuses = jvm.statuses(&Vec::from_iter(named.map(|root| address(&root["address"]))));
        statuses.iter().filter(|status| status["type"] == type_name).count()
    };
    assert_eq!(held("VM Monitor", "Extras$Locked"), 1);
    assert_eq!(held("VM Global", "sun.management.MemoryPoolImpl"), pools);
    assert_eq!(held("VM Global", "sun.management.MemoryManagerImpl"), 2, "those of the code cache and of metaspace");
    jvm.assert_sound();
}
