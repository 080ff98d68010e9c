//! Entries, paths and conditions.

use tospace_testkit::*;

use crate::on_each_jdk;

/// With the line that it printed for each collection.
fn start(jdk: u32) -> (Subject, Vec<String>) {
    let mut subject = Subject::spawn(&mut java(jdk, &["-Xmx32m", "-XX:TieredStopAtLevel=1"], "Contents"));
    let lines = std::iter::repeat_with(|| subject.line()).take_while(|line| line != "ready").collect();
    (subject, lines)
}

fn spell(field: &Value) -> &str {
    field["text"].as_str().or(field["type"].as_str()).unwrap_or("null")
}

on_each_jdk!(entries_equal_what_the_program_prints);
fn entries_equal_what_the_program_prints(jdk: u32) {
    let (subject, lines) = start(jdk);
    let mut server = Server::attached(subject.pid());
    server.call("target.pause", json!({ "betweenCollections": true }));
    let all = server.call("object.evaluate", json!({ "expression": "Contents.ALL" }))["value"]["value"].clone();
    let all = server.call("object.read", json!({ "address": all }));
    assert!(lines.len() > 70 && all["length"] == lines.len(), "{all}");
    for (collection, line) in items(&all["entries"]).iter().zip(&lines) {
        let mut printed: Vec<_> = line.split('\t').collect();
        let (name, address) = (printed.remove(0), &collection["value"]["value"]);
        let read = server.call("object.read", json!({ "address": address }));
        assert_eq!((&read["length"], &read["complete"]), (&json!(printed.len()), &json!(true)), "{name}: {read}");
        let spell_entry = |entry: &Value| match entry.get("key") {
            Some(key) => format!("{}={}", spell(key), spell(&entry["value"])),
            None => spell(&entry["value"]).into(),
        };
        let mut entries: Vec<_> = items(&read["entries"]).iter().map(spell_entry).collect();
        let page = server.call("object.read", json!({ "address": address, "start": 1, "count": 2 }));
        assert_eq!(items(&page["entries"]), Vec::from_iter(items(&read["entries"]).iter().skip(1).take(2).cloned()));
        // These start at a random place in each run, and one goes backwards.
        if ["$Set12", "$SetN", "$MapN", "WeakHashMap"].iter().any(|kind| name.ends_with(kind)) {
            entries.sort_unstable();
            printed.sort_unstable();
        }
        assert_eq!(entries, printed, "{name}");
    }
}

#[test]
fn a_path_stands_for_an_address() {
    let (subject, _) = start(21);
    let pid = &*subject.arg();
    let show = |path: &str| run(["show", pid, path]);
    for (path, expected) in [
        (r#"Contents.CACHE["k7"].parent.tags"#, "length 1\nINDEX  TYPE"),
        (r#"Contents.CACHE["k7"].parent.tags[0]"#, "\n\"even\"\n"),
        (r#"Contents.CACHE["k7"].price"#, "3.5\n"),
        ("Contents.count", "-12\n"),
        ("Contents.TEXT", "\n\"GET /café\\r\\n\"\n"),
        ("Contents.BINARY", "\nhex 0001ff\n"),
        ("Contents.BINARY[2]", "-1\n"),
        ("Far.North.twin", "\"far north\""),
    ] {
        let shown = show(path).ok();
        assert!(shown.contains(expected), "{path}: {shown}");
    }
    for (path, expected) in [
        ("North.twin", "fits 2 roots"),
        (r#"Contents.CACHE["k0"].parent.id"#, "`parent` is null"),
        (r#"Contents.CACHE["none"]"#, "has no key \"none\""),
        (r#"Contents.CACHE["k1"].prize"#, "did you mean price"),
        ("Contents.CACHES", "did you mean Contents.CACHE"),
        ("Contents.BINARY[3]", "has no element 3"),
    ] {
        let refused = show(path);
        assert!(refused.status == Some(2) && refused.stderr.contains(expected), "{path}: {refused:?}");
    }
    let item = run(["show", pid, r#"Contents.CACHE["k7"]"#, "--json"]).json();
    assert_eq!(show(&format!("{}@{}.id", item["address"].as_str().unwrap(), item["gc"])).ok(), "7\n");
    assert!(run(["referrers", pid, r#"Contents.CACHE["k7"]"#]).ok().contains("parent"));

    let both = run(["retained", pid, r#"Contents.CACHE["k7"]"#, "Contents.TEXT", "--json"]).json();
    assert!(items(&both["objects"]).iter().any(|object| object["address"] == item["address"]), "{both}");

    let mut prompt = Subject::spawn(&mut tospace(["repl", pid]));
    ["hold Contents.CACHE[\"k8\"]", "show $1.parent.weight.value"].iter().for_each(|line| prompt.send(line));
    assert!(prompt.finish().1.contains(&"7000".into()));
}

#[test]
fn find_takes_a_condition_columns_and_subtypes() {
    let (subject, _) = start(17);
    let mut server = Server::attached(subject.pid());
    let mut ids = |type_name: &str, subtypes: bool, condition: &str| {
        let params = json!({ "type": type_name, "subtypes": subtypes, "where": condition, "fields": ["id"] });
        let found = server.call("heap.find", params);
        assert_eq!(found["complete"], true, "{found}");
        let mut ids: Vec<_> = items(&found["rows"]).iter().map(|row| row[0]["value"].as_u64().unwrap()).collect();
        ids.sort_unstable();
        ids
    };
    for (condition, expected) in [
        (r#"name == "item 5" || parent.name == 'item 5'"#, &[5, 6][..]),
        (r#"weight > 80000 && colour == "RED" && tags[0] != "odd""#, &[84]),
        ("parent == null", &[0]),
        (r#"price < 2.5 && contains(tags, "odd")"#, &[1, 3]),
        (r#"ends_with(name, "9") && length(name) == 6"#, &[9]),
        (r#"this == Contents.CACHE["k3"] || id == -Contents.count"#, &[3, 12]),
        ("id > 88", &[89]),
    ] {
        assert_eq!(ids("Contents$Item", false, condition), expected, "{condition}");
    }
    assert_eq!(ids("Contents$Item", true, "id > 88"), Vec::from_iter(89..100));
    assert_eq!(ids("Contents$Priced", false, "true"), Vec::from_iter(0..100));

    let slip = run(["find", &subject.arg(), "Contents$Item", "--where", "id > 5 && nme == 'x'"]);
    assert!(slip.status == Some(2) && slip.stderr.contains("did you mean name"), "{slip:?}");
    let condition = r#"contains(this, "k99")"#;
    let maps = run([
        "find",
        &subject.arg(),
        "java.util.Map",
        "--where",
        condition,
        "--fields",
        r#"length(this),this["k9"].name"#,
    ]);
    assert!(maps.stdout.lines().nth(1).is_some_and(|row| row.ends_with("100           \"item 9\"")), "{maps:?}");
}
