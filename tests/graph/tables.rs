//! The manual's queries, run by DuckDB, and dumps that do not finish.

use super::*;

fn blocks(language: &str) -> Vec<String> {
    let manual = std::fs::read_to_string(repo("docs/heap-leaks.md")).unwrap();
    manual.split(&format!("```{language}\n")).skip(1).map(|rest| rest.split("```").next().unwrap().into()).collect()
}

/// The rows that the manual's script prints for each query, with their cells trimmed.
fn spark(folder: &Path, queries: &[String]) -> Vec<Vec<String>> {
    std::fs::write(folder.join("query.py"), &blocks("python")[0]).unwrap();
    // Left to itself, Snappy loads its build for musl wherever musl is installed, as it is for other tests.
    let script = r#"
        unzip -qj "$0"/lib/python3.*/site-packages/pyspark/jars/snappy-java-*.jar '*/Linux/x86_64/libsnappyjava.so'
        PATH=$0/bin:$PATH spark-submit --master 'local[1]' --conf spark.ui.enabled=false \
            --driver-java-options "-Dorg.xerial.snappy.lib.path=$PWD" query.py heap "$@""#;
    let mut shell = Command::new("sh");
    shell.args(["-ec", script]).arg(runtime("spark")).args(queries).current_dir(folder);
    let printed = output_of(shell.env("JAVA_HOME", runtime("jdk-17")).env("SPARK_LOCAL_IP", "127.0.0.1"));
    let cells = |line: &str| line.trim_matches('|').split('|').map(|cell| cell.trim().to_owned()).collect();
    printed.lines().filter(|line| line.starts_with('|')).map(cells).collect()
}

/// Under `scripts/soak` Spark runs them too.
#[test]
fn the_manuals_queries_find_the_largest_owner() {
    let (mut jvm, mut server) = owners(17, &["-XX:+UseG1GC"]);
    let folder = tempdir().unwrap();
    let tables = folder.path().join("heap");
    dump(&mut server, &tables, "parquet", true);
    let [views, queries @ ..] = <[String; 4]>::try_from(blocks("sql")).unwrap();
    let [by_type, by_field, by_root] = queries.each_ref().map(|query| sql(&tables, &format!("{views}{query}")));

    let orders = by_type.iter().find(|row| row["type"] == "Shop$Order").unwrap();
    assert_eq!(orders["objects"], 1000);
    assert_eq!(
        (&by_field[0]["holder"], &by_field[0]["field"], &by_field[0]["pointers"]),
        (&json!("Owners$Box"), &json!("cargo"), &json!(10))
    );
    assert_eq!(
        (&by_root[0]["root"], &by_root[0]["address"]),
        (&json!("Owners.alone"), &json!(static_field(&mut jvm, "alone")))
    );
    if rounds(0, 1) == 1 {
        let rows = spark(folder.path(), &queries);
        let spelled = |cell: &Value| cell.as_str().map_or_else(|| cell.to_string(), String::from);
        for row in [orders, &by_field[0], &by_root[0]] {
            let row = Vec::from_iter(row.as_object().unwrap().values().map(spelled));
            assert!(rows.contains(&row), "{row:?} is not in {rows:?}");
        }
    }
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
