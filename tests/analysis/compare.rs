//! Growth since a saved histogram or a core.

use std::fs;

use tospace_testkit::*;

use crate::{columns, shop};

#[test]
fn growth_is_the_same_since_a_histogram_however_it_was_saved_and_since_a_core() {
    let (mut shop, folder) = (shop(17, "Serial", &[]), tempdir().unwrap());
    let path = |name: &str| folder.path().join(name).display().to_string();
    let saved = run(["histogram", "--json", &shop.arg()]).json();
    fs::write(path("plain"), saved.to_string()).unwrap();
    fs::write(path("edited"), format!("\u{feff}\r\n{saved:#}\n").replace('\n', "\r\n")).unwrap();
    run(["dump", &shop.arg(), &path("core")]).ok();
    for order in ["parcels 5000", "drop 2", "full"] {
        shop.run(order);
    }
    for earlier in ["plain", "edited", "core"] {
        let growth = run(["compare", "--json", &shop.arg(), &path(earlier)]).json();
        let mut rows = columns(&growth["types"], &["type", "count"]);
        rows.retain(|row| row[0].as_str().unwrap().starts_with("Shop$"));
        assert_eq!(rows, [json!(["Shop$Parcel", 5000]), json!(["Shop$Order", -500])], "{earlier}");
    }
}

#[test]
fn garbage_is_no_growth_and_the_owner_of_what_grew_is_named() {
    let (mut shop, folder) = (shop(21, "Serial", &[]), tempdir().unwrap());
    let saved = folder.path().join("saved").display().to_string();
    run(["histogram", &shop.arg(), "-o", &saved]).ok();
    for order in ["parcels 9000", "parcels 0", "parcels 5000"] {
        shop.run(order);
    }
    let growth = run(["compare", "--json", &shop.arg(), &saved]).json();
    assert_eq!(columns(&growth["types"], &["type", "count"])[0], json!(["Shop$Parcel", 5000]));
    assert_eq!(columns(&growth["reachable"]["owners"], &["holder", "bytes"])[0], json!(["Shop.parcels", 5000 * 24]));
}

#[test]
fn a_file_that_is_neither_is_refused_with_the_cause() {
    let (shop, folder) = (shop(17, "Serial", &[]), tempdir().unwrap());
    let (mut server, path) = (Server::attached(shop.pid()), folder.path().join("earlier"));
    assert_eq!(server.refused("heap.compare", json!({ "path": path })).kind, "io");
    let saved = server.call("heap.histogram", json!({})).to_string();
    fs::write(&path, &saved).unwrap();
    let growth = server.call("heap.compare", json!({ "path": path })).to_string();
    let files = [
        ("", "not whole JSON"),
        (&saved[..saved.len() / 2], "not whole JSON"),
        (r#"{"findings": []}"#, "missing field `types`"),
        (r#"{"formatVersion": 3}"#, "format version is 3"),
        (&growth, "itself a comparison"),
        (" num     #instances         #bytes  class name (module)\n", "neither a core nor JSON"),
    ];
    for (text, cause) in files {
        fs::write(&path, text).unwrap();
        let error = server.refused("heap.compare", json!({ "path": path }));
        assert!(error.kind == "bad-file" && error.message.contains(cause), "{cause}: {error:?}");
    }
}
