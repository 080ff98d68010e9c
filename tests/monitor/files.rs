//! Prometheus's file, and what is refused.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::*;

#[test]
fn prometheus_reads_the_figures_and_the_growth() {
    let (subject, folder) = (drip(&QUIET, [12 * MIB, 0], 0.001), tempdir().unwrap());
    let file = folder.path().join("shop.prom");
    let pace = ["--every", "100ms", "--heap-every", "100ms"];
    let monitor = Subject::spawn(monitor(&subject, &pace).arg("--prometheus").arg(&file));
    let growth =
        format!(r#"tospace_growth_bytes_per_second{{pid="{}",kind="owner",name="Drip.RECEIPTS"}} "#, subject.pid());
    let text = eventually("the growth", || fs::read_to_string(&file).ok().filter(|text| text.contains(&growth)));
    interrupt(monitor);
    assert_eq!(
        (fs::metadata(&file).unwrap().permissions().mode() & 0o777, fs::read_dir(&folder).unwrap().count()),
        (0o644, 1)
    );
    let script = "import json, sys\nfrom prometheus_client.parser import text_string_to_metric_families as parse\n\
        rows = [row for family in parse(sys.argv[1]) for row in family.samples]\n\
        print(json.dumps({' '.join([row.name, *list(row.labels.values())[1:]]): row.value for row in rows}))";
    let read: Value = output_of(Command::new("/usr/bin/python3").args(["-c", script, &text])).parse().unwrap();
    assert_eq!(read["tospace_heap_limit_bytes"], 200.0 * MIB as f64);
    let cached = read["tospace_live_owner_bytes Drip.CACHE"].as_f64().unwrap();
    assert!((4_096_000.0..4_200_000.0).contains(&cached), "{text}");
    assert!(
        read["tospace_resident_bytes Java heap"].as_f64() > Some(cached)
            && read["tospace_collections_total"].is_number()
    );
}

#[test]
fn what_cannot_work_is_refused_at_the_start() {
    let (subject, folder) = (vms::semispace().start(&[]), tempdir().unwrap());
    let core = folder.path().join("core").display().to_string();
    run(["dump", &subject.arg(), &core]).ok();
    let refusals = [
        (monitor(&subject, &["--for", "60"]), "give its unit"),
        (monitor(&subject, &["--every", "0s"]), "from 10 ms"),
        (monitor(&subject, &["--prometheus", "/nowhere/a.prom"]), "cannot write /nowhere/a.prom"),
        (monitor(&subject, &["--dump-at-heap", "1GiB", "--dump-to", "/nowhere"]), "cannot write /nowhere"),
        (monitor(&subject, &["--dump-at-heap", "90%"]), "give the threshold as a size"),
        (monitor(&subject, &["--dump-at-memory", "120%"]), "up to 100"),
        (monitor(&subject, &["--dump-to", "."]), "--dump-at-heap"),
        (tospace(["monitor", &core]), "nothing grows in a core"),
    ];
    for (mut command, reason) in refusals {
        let run = Run::of(command.current_dir(&folder));
        assert!(run.status == Some(2) && run.stderr.contains(reason), "{run:?}");
    }
}
