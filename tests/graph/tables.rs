//! The manual's queries, run by DuckDB, and dumps that do not finish.

use super::*;

#[test]
fn the_manuals_queries_find_the_largest_owner() {
    let (mut jvm, mut server) = owners(17, &["-XX:+UseG1GC"]);
    let folder = tempdir().unwrap();
    let tables = folder.path().join("heap");
    dump(&mut server, &tables, "parquet", true);
    let manual = std::fs::read_to_string(repo("docs/heap-leaks.md")).unwrap();
    let queries = manual.split("```sql").skip(1).map(|rest| rest.split("```").next().unwrap());
    let [by_type, by_field, by_root] = queries.map(|query| sql(&tables, query)).collect::<Vec<_>>().try_into().unwrap();

    let orders = by_type.iter().find(|row| row["type"] == "Shop$Order").unwrap();
    assert_eq!(orders["objects"], 1000);
    assert_eq!(
        (&by_field[0]["holder"], &by_field[0]["field"], &by_field[0]["pointers"]),
        (&json!("Owners$Box"), &json!("cargo"), &json!(10))
    );
    assert_eq!(
        (&by_root[0]["name"], &by_root[0]["address"]),
        (&json!("Owners.alone"), &json!(static_field(&mut jvm, "alone")))
    );
}

#[test]
fn an_interrupted_dump_leaves_the_earlier_tables_and_nothing_else() {
    let ((mut jvm, mut server), folder) = (owners(21, &["-XX:+UseSerialGC"]), tempdir().unwrap());
    dump(&mut server, folder.path(), "parquet", false);
    let contents = || {
        let files = std::fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path());
        std::collections::BTreeMap::from_iter(files.map(|path| (path.clone(), std::fs::read(path).unwrap())))
    };
    let before = contents();
    jvm.run("parcels 20000");
    drop(server);

    // SIGXFSZ kills tospace in the middle of a table, as a kill from outside might.
    let mut killed = Command::new("prlimit");
    killed.args(["--fsize=50000", "--core=0"]).arg(binary()).args(["dump", &jvm.arg()]).arg(folder.path());
    assert_eq!(Run::of(killed.args(["--format", "parquet"])).status, None);
    assert!(contents() == before);

    // A request that is interrupted also removes the folder that it made.
    let new = folder.path().join("new");
    let mut server = Server::start();
    server.call("target.attach", json!({ "pid": jvm.pid(), "maxPauseMs": 0 }));
    for path in [folder.path(), &new] {
        assert_eq!(server.refused("heap.dump", json!({ "path": path, "format": "parquet" })).kind, "pause-budget");
        assert!(contents() == before);
    }
}
