//! Why an object is alive.

use super::*;

fn why(server: &mut Server, address: &Value) -> (Value, Vec<String>) {
    let mut answer = server.call("heap.pathToRoot", json!({ "address": address }));
    assert_eq!(answer["complete"], true);
    let fields = items(&answer["path"]).iter().filter_map(|link| link["field"].as_str().map(String::from)).collect();
    (answer["root"].take(), fields)
}

fn why_only(server: &mut Server, type_name: &str) -> (Value, Vec<String>) {
    let found = server.call("heap.find", json!({ "type": type_name }));
    assert_eq!(items(&found["addresses"]).len(), 1, "{type_name}");
    why(server, &found["addresses"][0])
}

#[test]
fn every_survivor_of_a_full_collection_has_a_path_and_each_root_is_named() {
    let configurations: [(u32, &[&str]); 5] = [
        (8, &["-XX:+UseSerialGC", "-XX:Tier3InvocationThreshold=100"]),
        (11, &["-XX:+UseSerialGC"]),
        (17, &["-XX:+UseSerialGC"]),
        (21, &["-XX:+UseSerialGC", "-XX:-UseCompressedOops"]),
        (25, &["-XX:+UseSerialGC", "-XX:+UseCompactObjectHeaders"]),
    ];
    for (version, flags) in configurations {
        let (mut jvm, mut server) = owners(version, flags);
        // Objects start to die as soon as the program goes on.
        server.call("target.stopAt", json!({ "phases": ["mutating"] }));
        jvm.send("full");
        server.notification("target.stopped");
        let folder = tempdir().unwrap();
        dump(&mut server, folder.path(), "parquet", false);
        let query = "SELECT reachable::INT AS reached, type, count(*) AS objects FROM 'objects.parquet' GROUP BY ALL";
        let (reached, orphans): (Vec<_>, Vec<_>) =
            sql(folder.path(), query).into_iter().partition(|row| row["reached"] == 1);
        assert!(reached.len() > 100 && orphans.is_empty(), "JDK {version}: {orphans:?}");

        for (type_name, frame) in
            [("Interpreted", "\"keeper\", Owners.keepInterpreted"), ("Compiled", "\"hot keeper\", Owners.keepCompiled")]
        {
            let (root, fields) = why_only(&mut server, &format!("Owners${type_name}"));
            assert_eq!(
                (&root["kind"], &root["conservative"], fields.len()),
                (&json!("stack"), &json!(false), 0),
                "{root}"
            );
            assert!(root["name"].as_str().unwrap().starts_with(&format!("thread {frame}(Owners.java:")), "{root}");
        }
        let (root, fields) = why_only(&mut server, "Owners$PerThread");
        assert!(root["name"].as_str().unwrap().starts_with("thread \"keeper\""), "{root}");
        assert_eq!((fields[0].as_str(), fields[3].as_str()), ("threadLocals", "value"));
        let (root, fields) = why_only(&mut server, "Owners$PluginLoader");
        assert_eq!((&root["name"], fields), (&json!("Owners.plugin"), vec!["<class>".into(), "classLoader".into()]));
    }
}

#[test]
fn a_weak_reference_is_a_referrer_but_no_path() {
    let (mut jvm, mut server) = owners(21, &["-XX:+UseG1GC"]);
    let strongly = static_field(&mut jvm, "strongly");
    let fields = server.call("object.read", json!({ "address": strongly }))["fields"].take();
    let referent = &items(&fields).iter().find(|field| field["name"] == "other").unwrap()["value"];
    let (root, path) = why(&mut server, referent);
    assert_eq!(
        (&root["kind"], &root["name"], path),
        (&json!("static"), &json!("Owners.strongly"), vec!["other".into()])
    );

    let referrers = server.call("heap.referrers", json!({ "address": referent }))["referrers"].take();
    let mut found: Vec<_> = items(&referrers).iter().map(|it| format!("{} {}", it["type"], it["field"])).collect();
    found.sort();
    let expected = [
        r#""Owners$Box" "other""#,
        r#""java.lang.ref.PhantomReference" "referent""#,
        r#""java.lang.ref.WeakReference" "referent""#,
    ];
    assert_eq!(found, expected);
}

#[test]
fn a_long_list_is_folded_and_garbage_has_no_root() {
    let mut vm = vms::semispace().start(&["--heap", "64M", "l = list(300000); g = pair(3, 4)"]);
    let garbage = hex(vm.address_of("g"));
    vm.run("g = nil");
    let mut server = Server::attached(vm.pid());
    server.call("target.pause", json!({}));
    let nodes = server.call("heap.find", json!({ "type": "Node" }))["addresses"].take();
    let ends = [&nodes[0], &nodes[299_999]];
    let mut lengths = ends.map(|node| {
        let path = server.call("heap.pathToRoot", json!({ "address": node }))["path"].take();
        assert!(items(&path).len() <= 3, "{path}");
        items(&path).iter().map(|link| 1 + link["repeats"].as_u64().unwrap_or(0)).sum::<u64>()
    });
    lengths.sort();
    assert_eq!(lengths, [1, 300_000]);
    assert_eq!(why(&mut server, &json!(garbage)), (Value::Null, vec![]));
    server.call("target.resume", json!({}));
    assert!(run(["why", &vm.arg(), &hex(vm.address_of("l.next.next"))]).ok().contains(".next"));
}
