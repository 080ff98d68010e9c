//! `waste`, against the program's own count.

use tospace_testkit::*;

use crate::on_each_jdk;

on_each_jdk!(waste_equals_the_programs_count);
fn waste_equals_the_programs_count(jdk: u32) {
    let layout = match jdk {
        11 | 17 => "-XX:-UseCompressedOops",
        8 | 21 => "-XX:+UseCompressedOops",
        _ => "-XX:+UseCompactObjectHeaders",
    };
    let mut subject = Subject::spawn(&mut java(jdk, &["-Xmx64m", "-Xint", layout], "Wasteful"));
    let mut printed: Vec<_> = std::iter::repeat_with(|| subject.line()).take_while(|line| line != "ready").collect();
    let waste = run(["waste", &subject.arg(), "--json"]).json();
    assert_eq!(waste["complete"], true, "{}", waste["gaps"]);
    let spell = |item: &Value| {
        ["kind", "holder", "count", "bytes"].map(|name| item[name].to_string().replace('"', "")).join(" ")
    };
    let mut found: Vec<_> =
        items(&waste["items"]).iter().map(spell).filter(|item| item.contains(" Wasteful")).collect();
    // The JVM's other threads and `main` have a little waste of their own.
    found.retain(|item| !item.contains("Wasteful.main"));
    found.sort();
    printed.sort();
    assert_eq!(found, printed);
}
