//! A leak beside garbage and a warm-up, and the same program without it.

use crate::*;

/// Whether something grows within 15% of so many bytes a minute.
fn grows(trends: &Value, kind: &str, name: &str, rate: u64) -> bool {
    let is_near = |it: &Value| (it["bytesPerHour"].as_f64().unwrap() / (60 * rate) as f64 - 1.0).abs() < 0.15;
    items(&trends["growing"]).iter().any(|it| it["kind"] == kind && it["name"] == name && is_near(it))
}

fn subscribed(subject: &Subject) -> Server {
    let mut server = Server::attached(subject.pid());
    server.call("monitor.start", json!({ "everyMs": 100, "heapEveryMs": 100 }));
    server
}

#[test]
fn a_leak_is_named_by_its_owner_and_type_on_the_heap_and_off_it() {
    let subject = drip(&QUIET, [12 * MIB, 6 * MIB], 0.001);
    let mut server = subscribed(&subject);
    let expected = [
        ("owner", "Drip.RECEIPTS", 12),
        ("type", "long[]", 12),
        ("off-heap-owner", "Drip.FRAMES", 6),
        ("malloc", "direct memory", 6),
        ("malloc", "malloc in use", 6),
    ];
    // The longer it runs, the less a late sample matters.
    let trends = eventually("the leaks to be named", || {
        server.notification("monitor.sample");
        let trends = server.call("monitor.trends", json!({}));
        expected.iter().all(|&(kind, name, rate)| grows(&trends, kind, name, rate * MIB)).then_some(trends)
    });
    let growing = items(&trends["growing"]);
    assert!(growing.is_sorted_by_key(|it| -it["bytesPerHour"].as_i64().unwrap()));
    assert!(
        !growing
            .iter()
            .any(|it| ["Drip.CACHE", "Drip.RECENT", "byte[]", "Java heap"].iter().any(|name| it["name"] == *name))
    );
}

#[test]
fn garbage_and_a_step_raise_nothing() {
    let mut subject = drip(&QUIET, [0, 0], 0.001);
    let mut server = subscribed(&subject);
    let mut collections = Vec::new();
    while collections.len() < 12 || collections.last() == collections.first() {
        collections.push(server.notification("monitor.sample")["collections"].as_u64().unwrap());
        if collections.len() == 4 {
            subject.ask("2000000");
        }
    }
    let trends = server.call("monitor.stop", json!({}));
    assert_eq!((&trends["growing"], &trends["notes"]), (&json!([]), &json!([])), "{trends:#}");
    assert!(trends["heapSamples"].as_u64() >= Some(12));
}

/// As an operator would run it: on a JVM with its defaults, at the default pace.
#[test]
fn a_mebibyte_a_minute_is_named_beside_100_mb_of_garbage_a_second_and_its_control_is_silent() {
    let minutes = rounds(0, 10);
    let runs = [MIB, 0].map(|rate| {
        let subject = drip(&["-XX:+UseG1GC", "-Xmx256m"], [rate, 0], 60.0);
        let length = (minutes > 0).then(|| format!("--for={minutes}m"));
        (Subject::spawn(monitor(&subject, &[]).args(length)), subject)
    });
    let [leak, control] = runs.map(|(mut monitor, _subject)| {
        assert!(next(&mut monitor)["live"]["bytes"].as_u64() > Some(1_000_000));
        if minutes == 0 {
            return interrupt(monitor);
        }
        std::iter::repeat_with(|| next(&mut monitor)).find(|line| line.get("growing").is_some()).unwrap()
    });
    println!("{leak}\n{control}");
    if minutes == 0 {
        // A short run says that it cannot tell.
        return assert!(leak["notes"].to_string().contains("not judged"), "{leak}");
    }
    assert!(grows(&leak, "owner", "Drip.RECEIPTS", MIB) && leak["growing"][0]["name"] == "Drip.RECEIPTS", "{leak:#}");
    assert_eq!((&control["growing"], &control["notes"]), (&json!([]), &json!([])), "{control:#}");
}

#[test]
fn its_own_memory_and_descriptors_stay_flat() {
    let subject = vms::semispace().start(&["v = list(1000)"]);
    let mut monitor = Subject::spawn(&mut monitor(&subject, &["--every", "10ms", "--heap-every", "10ms"]));
    let pid = monitor.pid();
    let mut after = |samples: usize| {
        (0..samples).for_each(|_| assert!(next(&mut monitor)["live"].is_object()));
        // The least of some looks is what it has between samples.
        let look = || {
            next(&mut monitor);
            let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
            let anonymous =
                status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next()?.parse().ok());
            (anonymous.unwrap(), std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count())
        };
        std::iter::repeat_with(look)
            .take(10)
            .fold((u64::MAX, usize::MAX), |least, it| (least.0.min(it.0), least.1.min(it.1)))
    };
    // A day has 8,640 samples.
    let (early, late) = (after(rounds(10, 500)), after(rounds(40, 8640)));
    println!("{early:?} {late:?}");
    assert!(late.0 < early.0 + 4096 && late.1 <= early.1 + 8, "{early:?}, and then {late:?}");
}

#[test]
fn it_ends_with_the_process_and_needs_no_runtime() {
    let mut subject = Subject::ready(&mut keeper());
    subject.ask("keep 5000 1000");
    let own: f64 = subject.ask("in-use").parse().unwrap();
    let mut monitor = Subject::spawn(&mut monitor(&subject, &["--every", "50ms"]));
    let sample = next(&mut monitor);
    assert!(
        (sample["mallocInUse"].as_f64().unwrap() / own - 1.0).abs() < 0.02 && sample["pausedMs"] == 0.0,
        "{sample}"
    );
    let resident: i64 = sample["categories"].as_object().unwrap().values().map(|it| it.as_i64().unwrap()).sum();
    assert_eq!((&sample["rss"], &sample["notes"]), (&json!(resident), &json!([])));
    drop(subject);
    let (status, lines) = monitor.finish();
    assert!(status.success() && lines.last().unwrap().starts_with(r#"{"growing":[]"#), "{lines:?}");
}
