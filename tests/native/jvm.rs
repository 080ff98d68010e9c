use std::collections::BTreeMap;

use tospace_testkit::{java, jdk_tool, output_of, repo, rounds, tempdir, tospace};

use crate::*;

const NMT: &str = "-XX:NativeMemoryTracking=summary";

fn zip(version: u32, flags: &[&str]) -> Subject {
    Subject::ready(&mut java(version, &[&["-Xmx256m", "-Xms64m"], flags].concat(), "Zip"))
}

/// The lines of `jcmd VM.native_memory summary`, by category.
fn nmt(subject: &Subject) -> BTreeMap<String, String> {
    nmt_in(subject, "scale=1")
}

fn nmt_in(subject: &Subject, scale: &str) -> BTreeMap<String, String> {
    let text =
        output_of(jdk_tool(17, "jcmd").args(["-J-XX:TieredStopAtLevel=1", &subject.arg(), "VM.native_memory", scale]));
    let sections = text.split("\n-").skip(1).map(|section| section.split_once(" (reserved").unwrap());
    sections.map(|(name, rest)| (name.trim().into(), rest.into())).collect()
}

/// The first number after each of some words in turn.
fn after(text: &str, words: &[&str]) -> Option<i64> {
    let rest = words.iter().try_fold(text, |text, word| Some(text.split_once(word)?.1))?;
    rest.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok()
}

/// Two JVMs reserve the same, but what they have committed depends on how far their compilers have got. So that is
/// compared in the JVM that has NMT on, between one report and the next.
fn assert_like_a_twin(version: u32, collector: &str) {
    let flag = format!("-XX:+Use{collector}GC");
    let flags = [&flag, "-XX:-UseDynamicNumberOfCompilerThreads", "-XX:-UseDynamicNumberOfGCThreads", NMT];
    let (subject, twin) = (zip(version, &flags[..3]), zip(version, &flags));
    let (snapshot, before, of_twin, later) = (summary(&subject), nmt(&twin), summary(&twin), nmt(&twin));
    assert_accounted(&snapshot);
    let assert_between = |percent: i64, found: &Value, section: &str, words: &[&str]| {
        let [one, other] = [&before, &later].map(|report| after(&report[section], words).unwrap());
        let nearest = number(found).clamp(one.min(other), one.max(other));
        assert_within(percent, number(found), nearest, &format!("{version} {collector} {section} {words:?}"));
    };
    let names =
        [("Java heap", "Java Heap"), ("classes", "Class"), ("metaspace", "Metaspace"), ("code", "Code"), ("GC", "GC")];
    for (ours, name) in names.into_iter().chain([("shared class space", "Shared class space")]) {
        assert_between(5, &category(&snapshot, ours)["reserved"], name, &["mmap:", "reserved="]);
        assert_between(5, &category(&of_twin, ours)["committed"], name, &["mmap:", "committed="]);
    }
    assert_between(5, &snapshot["classes"], "Class", &["classes #"]);
    assert_eq!(number(&snapshot["threads"]), kernel_figure(subject.pid(), "status", "Threads"));
    assert_between(15, &category(&of_twin, "thread stacks")["reserved"], "Thread", &["stack:", "reserved="]);
}

#[test]
fn categories_with_nmt_off_agree_with_a_twin_that_has_it_on() {
    let some = [(17, "G1"), (25, "G1"), (21, "Serial"), (25, "Parallel"), (17, "Z"), (25, "Z"), (21, "Shenandoah")];
    let all = [17, 21, 25].map(|version| ["G1", "Serial", "Parallel", "Z", "Shenandoah"].map(|it| (version, it)));
    let rest = all.into_iter().flatten().filter(|it| !some.contains(it));
    some.into_iter()
        .chain(rest)
        .take(rounds(some.len(), 15))
        .for_each(|(version, collector)| assert_like_a_twin(version, collector));
}

#[test]
fn nmts_counters_equal_jcmds() {
    for version in [17, 21, 25] {
        let mut subject = zip(version, &[NMT, "-Xint", "-XX:+UseSerialGC"]);
        subject.ask("direct 1234567");
        let (theirs, snapshot) = (nmt(&subject), summary(&subject));
        let names = [
            ("classes", "Class"),
            ("code", "Code"),
            ("GC", "GC"),
            ("symbol", "Symbol"),
            ("other", "Other"),
            ("module", "Module"),
        ];
        for (ours, name) in names {
            for kind in ["malloc", "arena"] {
                let (found, label) = (&category(&snapshot, ours)[kind], format!("({kind}="));
                let expected = [after(&theirs[name], &[&label]), after(&theirs[name], &[&label, "#"])];
                let (found, expected) = (
                    [&found["bytes"], &found["count"]].map(|it| it.as_i64().unwrap_or(0)),
                    expected.map(|it| it.unwrap_or(0)),
                );
                assert_eq!(found, expected, "{version} {name} {kind}");
            }
        }
        // jcmd's own thread borrows chunks while it reports, so only their sum with all arenas stays the same.
        let in_arenas: i64 = items(&snapshot["categories"]).iter().filter_map(|it| it["arena"]["bytes"].as_i64()).sum();
        let pooled = number(&category(&snapshot, "pooled free chunks")["malloc"]["bytes"]);
        let their_arenas: i64 = theirs.values().filter_map(|text| after(text, &["(arena="])).sum();
        assert_within(
            5,
            pooled + in_arenas,
            after(&theirs["Arena Chunk"], &["(malloc="]).unwrap() + their_arenas,
            "chunks",
        );
    }
}

/// The largest site is zlib's, under the JNI function and the Java line that calls it.
#[track_caller]
fn assert_blames_the_deflater(snapshot: &Value, count: i64) {
    let (site, source) = (&snapshot["sites"][0], fs::read_to_string(repo("test-vms/java/Zip.java")).unwrap());
    let names = functions(site);
    let native = names.iter().position(|&name| name == "Java_java_util_zip_Deflater_init").expect("the JNI function");
    let constructor = "java.util.zip.Deflater.<init>";
    let callers =
        ["java.util.zip.Deflater.init", constructor, constructor, "Zip.open", "Zip.compress", "Zip.obey", "Zip.main"];
    assert_eq!(names[native + 1..][..callers.len()], callers);
    assert!(names.contains(&"JavaMain"), "{names:?}");
    let line = source.lines().position(|line| line.contains("// the leak")).unwrap() + 1;
    assert_eq!(
        (&site["frames"][native + 4]["file"], &site["frames"][native + 4]["line"]),
        (&json!("Zip.java"), &json!(line))
    );
    assert_within(15, held_under(snapshot, "Zip.open")[0], count * 268_000, "zlib's blocks");
}

#[test]
fn unclosed_deflaters_are_put_down_to_their_java_caller() {
    // The frames are interpreted, or compiled by C1, or by C2 with inlining.
    for (version, flag, warm) in
        [(17, "-Xint", 0), (21, "-XX:TieredStopAtLevel=1", 500), (25, "-XX:-TieredCompilation", 12_000)]
    {
        let mut subject = zip(version, &[flag, "-Xbatch"]);
        subject.ask(&format!("warm {warm}"));
        let mut server = tracking(&subject, "sampled");
        server.call("native.baseline", json!({ "name": "before" }));
        subject.ask("leak 500");
        let diff = server.call("native.diff", json!({ "name": "before" }));
        assert_blames_the_deflater(&diff, 500);
        assert_eq!(diff["categories"][0]["name"], "malloc in use");
        assert_within(5, number(&diff["malloc"]["inUse"]), 500 * 268_000, "the census");
    }
}

#[test]
fn a_launched_jvm_has_its_own_malloc_split_by_category() {
    let (folder, jvm) = (tempdir().unwrap(), java(25, &["-Xmx64m"], "Zip"));
    let mut command = tospace(["native", "track", "--exact", "-o", "result.json", "--"]);
    command.arg(jvm.get_program()).args(jvm.get_args()).current_dir(&folder).stderr(std::process::Stdio::null());
    let mut subject = Subject::ready(&mut command);
    for order in ["leak 100", "direct 1234567"] {
        subject.ask(order);
    }
    assert!(subject.finish().0.success());
    let result: Value = serde_json::from_slice(&fs::read(folder.path().join("result.json")).unwrap()).unwrap();
    assert_blames_the_deflater(&result, 100);
    assert_eq!(
        (&category(&result, "direct memory")["malloc"]["count"], &result["lostRecords"]),
        (&json!(1), &json!(0))
    );
    for name in ["symbol", "GC", "classes", "code"] {
        assert!(number(&category(&result, name)["malloc"]["bytes"]) > 10_000, "{name}");
    }
}

#[test]
fn a_busy_jvm_takes_the_recorder_and_outlives_tospace() {
    let mut random = fastrand::Rng::with_seed(8);
    for round in 0..rounds(3, 200) {
        let mut subject = zip([17, 21, 25][round % 3], &[]);
        subject.ask("busy");
        let mut server = Server::attached(subject.pid());
        server.send("native.track", json!({ "mode": "exact" }));
        std::thread::sleep(std::time::Duration::from_micros(random.u64(..100_000) >> random.u32(..4)));
        drop(server);
        let mut server = tracking(&subject, "exact");
        subject.ask("direct 777777");
        let snapshot = snapshot(&mut server);
        assert!(held_under(&snapshot, "Zip.obey")[0] >= 777_777, "{snapshot}");
        assert!(subject.finish().0.success());
    }
}

#[test]
fn jdk_8_and_11_have_categories_and_java_call_sites() {
    for (version, collector) in [(8, "-XX:+UseParallelGC"), (11, "-XX:+UseG1GC")] {
        let mut subject = zip(version, &[NMT, collector, "-Xbatch"]);
        subject.ask("warm 500");
        let (theirs, snapshot) = (nmt_in(&subject, "scale=KB"), summary(&subject));
        assert_accounted(&snapshot);
        // These JDKs count all of metaspace under one name.
        let names: [(&[&str], _); 4] =
            [(&["Java heap"], "Java Heap"), (&["classes", "metaspace"], "Class"), (&["code"], "Code"), (&["GC"], "GC")];
        for (ours, name) in names {
            let reserved = ours.iter().map(|it| number(&category(&snapshot, it)["reserved"])).sum();
            assert_within(
                5,
                reserved,
                1024 * after(&theirs[name], &["mmap:", "reserved="]).unwrap(),
                &format!("{version} {name}"),
            );
        }
        let mut server = tracking(&subject, "sampled");
        server.call("native.baseline", json!({ "name": "before" }));
        subject.ask("leak 500");
        assert_blames_the_deflater(&server.call("native.diff", json!({ "name": "before" })), 500);
    }
}
