//! The manual's queries, run by DuckDB.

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
