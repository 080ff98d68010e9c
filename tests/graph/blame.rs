//! Which of an object's paths is given and how it is spelled; loaders; and what must not leave the process.

use super::*;

fn blame(version: u32) -> (Subject, Server) {
    let mut jvm = Subject::ready(&mut java(version, &["-Xmx64m", "-XX:+UseSerialGC"], "Shop"));
    ["call Blame.build", "full"].iter().for_each(|command| jvm.run(command));
    let server = Server::attached(jvm.pid());
    (jvm, server)
}

fn rows(list: &Value, wanted: impl Fn(&Value) -> bool, members: &[&str]) -> Value {
    let row = |row: &Value| Value::from_iter(members.iter().map(|&member| row[member].clone()));
    items(list).iter().filter(|row| wanted(row)).map(row).collect()
}

#[test]
fn a_path_is_the_one_that_lasts_and_goes_by_keys() {
    let (jvm, mut server) = blame(21);
    server.call("target.pause", json!({}));
    let mut why = |name: &str| server.call("heap.pathToRoot", json!({ "type": format!("Blame${name}") }));
    assert_eq!(why("Cached")["expression"], "static Blame.strong.next.next.next");
    assert_eq!(why("Borrowed")["expression"], "static Blame.lasting.next.next");
    assert_eq!(why("Value")["expression"], r#"static Blame.BY_NAME["secret-key-7"][1]"#);
    assert_eq!(rows(&why("OnlySoft")["path"], |_| true, &["field", "soft"]), json!([["referent", true], [null, null]]));
    let path = why("PerClass")["path"].take();
    assert_eq!((&path[0]["name"], &path[0]["field"]), (&json!("java.lang.String"), &json!("classValueMap")));
    let merged = rows(&why("Tag")["instances"]["paths"], |_| true, &["pattern", "count"]);
    assert_eq!(merged, json!([["static Blame.BY_NAME[…][…]", 99], ["static Blame.TAGS[…]", 20]]));

    let tree = server.call("heap.retained", json!({ "root": "Blame.BY_NAME" }))["tree"].take();
    let expected = json!([[0, "java.util.HashMap", 1], [1, "java.util.ArrayList", 50], [2, "Blame$Tag", 99]]);
    assert_eq!(
        rows(&tree, |row| row["count"] != 1 || row["depth"] == 0, &["depth", "type", "count"]).as_array().unwrap()[..3],
        items(&expected)[..]
    );
    drop(server);
    let printed = run(["why", &jvm.arg(), "--type", "Blame$Value"]).ok();
    assert!(printed.contains(r#"["secret-key-7"]"#) && !printed.contains("$Node"), "{printed}");
}

#[test]
fn one_name_under_three_loaders_is_three_types_and_hidden_classes_are_one() {
    let (_jvm, mut server) = blame(17);
    let is_plugin = |row: &Value| row["type"] == "Blame$Plugin";
    let expected = json!([300, 20, 1].map(|count| json!([count, format!("Blame$Loader \"app-{count}\"")])));
    for reachable in [false, true] {
        let types = server.call("heap.histogram", json!({ "reachable": reachable }))["types"].take();
        assert_eq!(rows(&types, is_plugin, &["count", "loaderName"]), expected);
        assert_eq!(
            rows(&types, |row| row["type"].as_str().unwrap().starts_with("Blame$Template"), &["count"]),
            json!([[5]])
        );
    }
    let by_loader = server.call("heap.histogram", json!({ "by": "loader" }))["types"].take();
    assert_eq!(
        rows(&by_loader, |row| row["type"].as_str().unwrap().starts_with("Blame$"), &["count", "type"]),
        expected
    );
    let by_package = server.call("heap.histogram", json!({ "by": "package" }))["types"].take();
    assert!(items(&by_package).iter().any(|row| row["type"] == "java.util.concurrent"));

    let loaders = server.call("heap.loaders", json!({}))["loaders"].take();
    let is_ours = |row: &Value| row["type"] == "Blame$Loader";
    let expected = json!([300, 20, 1].map(|count| json!([format!("\"app-{count}\""), 1, count])));
    assert_eq!(rows(&loaders, is_ours, &["name", "classes", "instances"]), expected);
    let retains_its_table = |row: &Value| (800_000..820_000).contains(&row["retained"].as_u64().unwrap());
    assert!(items(&loaders).iter().filter(|row| is_ours(row)).all(retains_its_table), "{loaders}");
    let suspects = server.call("heap.leaks", json!({}))["suspects"].take();
    assert_eq!(rows(&suspects, |_| true, &["kind", "holder"]), json!([["class-loader", "Blame.PLUGINS"]]));
}

#[test]
fn tables_name_classes_and_hold_no_text_of_the_programs_and_a_failed_dump_changes_nothing() {
    let ((mut jvm, mut server), folder) = (blame(25), tempdir().unwrap());
    dump(&mut server, folder.path(), "parquet", false);
    for table in ["objects", "refs", "roots"] {
        let query = format!("SELECT count(*) AS n FROM '{table}.parquet' AS t WHERE t::VARCHAR LIKE '%secret-%'");
        assert_eq!(sql(folder.path(), &query), [json!({ "n": 0 })], "{table}");
    }
    let query = "SELECT count(*) AS n FROM 'objects.parquet' JOIN 'refs.parquet' ON source = address \
                 WHERE class_name = 'Blame$Plugin' AND field = 'table'";
    assert_eq!(sql(folder.path(), query), [json!({ "n": 3 })]);
    let query = "SELECT count(DISTINCT loader) AS n FROM 'objects.parquet' WHERE type = 'Blame$Plugin'";
    assert_eq!(sql(folder.path(), query), [json!({ "n": 3 })]);

    let contents = || {
        let files = std::fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path());
        std::collections::BTreeMap::from_iter(files.map(|path| (path.clone(), std::fs::read(path).unwrap())))
    };
    let before = contents();
    jvm.run("parcels 20000");
    // The table of roots is within this limit on the size of a file, and the others are not.
    let limited = r#"trap "" XFSZ; ulimit -f 100; exec "$0" dump "$1" "$2" --format parquet"#;
    let failed = Run::of(Command::new("bash").args(["-c", limited]).arg(binary()).arg(jvm.arg()).arg(folder.path()));
    assert!(failed.status == Some(2) && failed.stderr.contains("too large"), "{}", failed.stderr);
    assert!(before.len() == 3 && contents() == before);
}

#[test]
fn a_page_has_keys_only_when_asked() {
    let ((mut jvm, server), folder) = (blame(21), tempdir().unwrap());
    drop(server);
    jvm.run("call Blame.hoard");
    let page = folder.path().join("page.html");
    for (options, has_key) in [(&[][..], false), (&["--contents"], true)] {
        run([&["report", &jvm.arg(), page.to_str().unwrap()], options].concat()).ok();
        let text = std::fs::read_to_string(&page).unwrap();
        assert!(text.contains("in the ArrayList Blame.BY_NAME[…]"));
        assert_eq!(text.contains("secret-key"), has_key);
    }
}

#[test]
fn a_suspect_says_that_it_is_softly_held_or_that_many_threads_hold_it() {
    let (mut jvm, mut server) = blame(21);
    jvm.run("call Blame.spread");
    let suspects = server.call("heap.leaks", json!({}))["suspects"].take();
    let [cache, buffers] = [0, 1].map(|index| suspects[index]["summary"].as_str().unwrap());
    assert!(cache.contains("in the HashMap Blame.PAGES; soft references hold most of that"), "{cache}");
    assert!(
        buffers.contains("on the stacks of 12 threads, in Blame.buffer(") && !buffers.contains("soft"),
        "{buffers}"
    );
}
