//! Referrers, root paths, retained sizes, leaks, loaders, HPROF and Parquet, through the shipped binary.

mod blame;
mod hprof;
mod leaks;
mod paths;
mod retained;
mod tables;

use std::path::Path;
use std::process::Command;

use tospace_testkit::*;

/// A JVM that keeps objects alive in every way, after a full collection that leaves no garbage behind.
fn owners(version: u32, flags: &[&str]) -> (Subject, Server) {
    let common = ["-Xmx64m", "-XX:MarkSweepDeadRatio=0", "-Xbatch", "-XX:CompileCommand=quiet"];
    let compiled = ["-XX:CompileCommand=dontinline,Owners::*"];
    let mut jvm = Subject::ready(&mut java(version, &[&common, &compiled[..], flags].concat(), "Shop"));
    for command in ["call Owners.build", "full 2"] {
        assert_eq!(jvm.ask(command), "ok");
    }
    let server = Server::attached(jvm.pid());
    (jvm, server)
}

fn static_field(jvm: &mut Subject, name: &str) -> String {
    jvm.ask(&format!("address Owners.{name}"))
}

fn dump(server: &mut Server, path: &Path, format: &str, redact: bool) {
    let dumped = server.call("heap.dump", json!({ "path": path, "format": format, "redact": redact }));
    assert_eq!(dumped["complete"], true);
}

/// The rows of a query, run by DuckDB in a folder of tables.
fn sql(folder: &Path, query: &str) -> Vec<Value> {
    let text =
        output_of(Command::new(runtime("duckdb").join("bin/duckdb")).args(["-json", "-c", query]).current_dir(folder));
    serde_json::from_str(&text).unwrap_or_default()
}
