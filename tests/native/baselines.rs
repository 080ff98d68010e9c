use std::os::unix::fs::PermissionsExt;

use tospace_testkit::tempdir;

use crate::*;

#[test]
fn a_file_is_compared_after_tospace_has_exited() {
    let (mut subject, folder) = (Subject::ready(&mut books()), tempdir().unwrap());
    let path = folder.path().join("before.json");
    let file = path.to_str().unwrap();
    subject.ask("leak 1000 5000");
    run(["native", "baseline", &subject.arg(), file]).ok();
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let saved: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    assert_eq!((&saved["format"], &saved["version"]), (&json!("tospace-native-baseline"), &json!(1)));

    for order in ["thin 0", "leak 20000 1000"] {
        subject.ask(order);
    }
    let diff = run(["native", "diff", &subject.arg(), file, "--json"]).json();
    assert_eq!(number(&diff["malloc"]["inUse"]), 20_000 * 1008 - 1000 * 5008);
    let counts: Vec<_> = items(&diff["malloc"]["sizes"]).iter().map(|class| number(&class["count"])).collect();
    assert_eq!((counts, &diff["categories"][0]["name"]), (vec![20_000, -1000], &json!("malloc in use")));
    assert_eq!(notes(&diff), "[]");
    assert!(run(["native", "diff", &subject.arg(), file]).ok().contains("+14.5 MiB in +19,000 blocks"));

    let other = Subject::ready(&mut books());
    let diff = run(["native", "diff", &other.arg(), file, "--json"]).json();
    assert!(notes(&diff).contains(&format!("another process: {}", subject.pid())), "{diff}");
}

#[test]
fn a_file_that_is_no_baseline_is_refused_with_the_cause() {
    let (subject, folder) = (Subject::ready(&mut books()), tempdir().unwrap());
    let path = folder.path().join("bad.json");
    for (text, cause) in
        [("", "not whole JSON"), ("{\"rss\": 1}", "lacks \"format\""), ("{\"format\": \"tospace-nat", "not whole JSON")]
    {
        fs::write(&path, text).unwrap();
        let refusal = run(["native", "diff", &subject.arg(), path.to_str().unwrap()]);
        assert!(refusal.status == Some(2) && refusal.stderr.contains(cause), "{refusal:?}");
    }
}

#[test]
fn named_baselines_give_signed_growth_by_site() {
    let mut subject = Subject::ready(&mut books());
    let mut server = tracking(&subject, "exact");
    subject.ask("leak 100 5000");
    server.call("native.baseline", json!({ "name": "sites" }));
    server.call("native.baseline", json!({ "name": "totals", "detail": false }));
    for order in ["thin 0", "leak-in-threads 1 700"] {
        subject.ask(order);
    }
    let diff = server.call("native.diff", json!({ "name": "sites" }));
    let sites = items(&diff["sites"]);
    assert_eq!([&sites[0]["bytes"], &sites[sites.len() - 1]["bytes"]], [700_000, -500_000]);
    let totals = server.call("native.diff", json!({ "name": "totals" }));
    assert_eq!((&totals["sites"], &totals["tracked"]), (&Value::Null, &diff["tracked"]));

    server.call("native.drop", json!({ "name": "totals" }));
    assert_eq!(server.refused("native.diff", json!({ "name": "totals" })).kind, "unknown-baseline");
    assert_eq!(server.refused("native.baseline", json!({})).kind, "invalid-params");
    assert_eq!(items(&server.call("native.baselines", json!({}))["baselines"]).len(), 1);

    for mode in ["off", "exact"] {
        server.call("native.track", json!({ "mode": mode }));
    }
    let anew = server.call("native.diff", json!({ "name": "sites" }));
    assert!(anew["sites"] == json!([]) && notes(&anew).contains("has ended"), "{anew}");
}
