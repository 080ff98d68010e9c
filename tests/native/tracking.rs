mod harmless;
mod labels;
mod libcs;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tospace_testkit::{Run, TempDir, eventually, is_suspended, output_of, repo, rounds, tempdir, tospace};

use crate::*;

fn observer() -> Command {
    Command::new(cc("test-vms/native/observer.c", &["-mno-red-zone"]))
}

/// `tospace native track -- PROGRAM`, and the folder that it runs in.
fn launched(options: &[&str], before: &[&str], program: &Command) -> (Subject, TempDir) {
    let (folder, mut command) = (tempdir().unwrap(), tospace(["native", "track", "-o", "result.json"]));
    command.args(options).arg("--").args(before).arg(program.get_program()).current_dir(&folder);
    (Subject::ready(command.stderr(std::process::Stdio::null())), folder)
}

fn result((subject, folder): (Subject, TempDir)) -> Value {
    assert_eq!(subject.finish().0.code(), Some(0));
    serde_json::from_slice(&fs::read(folder.path().join("result.json")).unwrap()).unwrap()
}

#[test]
fn exact_mode_equals_the_books_of_eight_threads_that_free_each_others_blocks() {
    for library in ["", JEMALLOC, MIMALLOC] {
        let mut subject = Subject::ready(books().env("LD_PRELOAD", library));
        let mut server = tracking(&subject, "exact");
        for _ in 0..2 {
            let books = numbers(&subject.ask(&format!("trade {}", rounds(8000, 500_000))));
            let snapshot = snapshot(&mut server);
            assert_eq!((held_under(&snapshot, "trade_one"), number(&snapshot["lostRecords"])), (books, 0), "{library}");
        }
    }
}

#[test]
fn sampled_totals_are_within_a_tenth_for_a_site_that_holds_500_mb() {
    let mut subject = Subject::ready(&mut books());
    let mut server = tracking(&subject, "sampled");
    subject.ask("leak-untouched 20000 50000");
    subject.ask("thin 2");
    let sampled = snapshot(&mut server);
    let [bytes, count] = held_under(&sampled, "leak_one");
    assert_within(10, bytes, 500_000_000, "bytes");
    assert_within(10, count, 10_000, "count");
    assert!(sampled["tracked"]["mode"] == "sampled" && notes(&sampled).contains("estimated"));

    for mode in ["exact", "sampled"] {
        server.call("native.track", json!({ "mode": mode }));
        subject.ask("leak 1000 100");
    }
    subject.ask("thin 0");
    assert_eq!(held_under(&snapshot(&mut server), "leak_one"), [0, 0]);
}

#[test]
fn stacks_are_whole_without_frame_pointers() {
    let mut subject = Subject::ready(&mut books());
    let mut server = tracking(&subject, "exact");
    subject.ask("leak 1 999999");
    subject.ask("pairs 5000");
    let snapshot = snapshot(&mut server);
    let (leak, source) = (&snapshot["sites"][0], fs::read_to_string(repo("test-vms/native/books.c")).unwrap());
    let line = source.lines().position(|line| line.contains("/* the leak */")).unwrap() + 1;
    assert_eq!((&leak["frames"][0]["line"], &leak["frames"][0]["module"]), (&json!(line), &json!("books")));
    assert!(leak["frames"][0]["file"].as_str().unwrap().ends_with("books.c"));
    assert_eq!(functions(leak)[..4], ["leak_one", "leak", "obey", "main"]);
    for site in &items(&snapshot["sites"])[1..] {
        let (levels, names) = ((0..10).map(|level| format!("level{level}")), functions(site));
        assert!(levels.eq(names[..10].iter().copied()) && names.last() == Some(&"_start"), "{names:?}");
    }
    assert_accounted(&snapshot);
    assert!(number(&category(&snapshot, "tracking")["resident"]) < 4 * MIB);
}

#[test]
fn libraries_loaded_later_are_seen_and_named_after_they_are_gone() {
    let plugin = |flags: &[&str]| cc("test-vms/native/plugin.cc", &[&["-shared", "-fPIC", "-lstdc++"], flags].concat());
    // This mimalloc is built as C, and cannot throw.
    for (library, throws) in [("", "-DTHROWS"), (JEMALLOC, "-DTHROWS"), (MIMALLOC, "-DQUIET")] {
        let mut subject = Subject::ready(books().env("LD_PRELOAD", library));
        let mut server = tracking(&subject, "exact");
        for (leaker, count) in [("first", 10), ("other", 20)] {
            subject.ask(&format!("plugin {} {count}", plugin(&[&format!("-DLEAKER={leaker}"), throws]).display()));
        }
        let snapshot = snapshot(&mut server);
        assert_eq!(["first", "other"].map(|it| held_under(&snapshot, it)), [[15_360, 30], [30_720, 60]], "{library}");
    }
}

#[test]
fn regions_are_reserved_committed_split_and_moved() {
    let mut subject = Subject::ready(&mut books());
    let mut server = tracking(&subject, "sampled");
    subject.ask("regions");
    let snapshot = snapshot(&mut server);
    assert_eq!(sum_under(&snapshot["regionSites"], "reserve", ["reserved", "committed"]), [58 * MIB, 15 * MIB]);
    let mapped = category(&snapshot, "mapped by books");
    assert_eq!(["reserved", "committed", "regions"].map(|it| number(&mapped[it])), [58 * MIB, 15 * MIB, 3]);
    assert_accounted(&snapshot);
}

#[test]
fn a_forked_child_and_ended_threads_change_nothing() {
    let mut subject = Subject::ready(&mut books());
    let mut server = tracking(&subject, "exact");
    subject.ask("leak-in-threads 5000 1");
    assert_eq!(subject.ask("fork"), "0");
    let snapshot = snapshot(&mut server);
    assert_eq!((held_under(&snapshot, "leak_one"), number(&snapshot["lostRecords"])), ([5_000_000, 5000], 0));
}

#[test]
fn threads_share_rings_when_there_are_more_of_them() {
    let mut subject = Subject::ready(&mut observer());
    let mut server = tracking(&subject, "exact");
    subject.ask("crowd 100");
    let snapshot = snapshot(&mut server);
    assert_eq!((held_under(&snapshot, "leak"), number(&snapshot["lostRecords"])), ([40_000_000, 40_000], 0));
}

#[test]
fn a_launched_program_is_followed_through_execs_and_sees_its_own_environment() {
    let preload = format!("LD_PRELOAD={JEMALLOC}");
    let mut run = launched(&["--exact"], &["env", &preload, "sh", "-c", "exec \"$0\""], &books());
    run.0.ask("leak 10 1111");
    assert_eq!(run.0.ask("exec"), "ready 8");
    assert_eq!(["LD_PRELOAD", "TOSPACE_RECORDER"].map(|it| run.0.ask(&format!("variable {it}"))), [JEMALLOC, "unset"]);
    run.0.ask("leak 20 3000");
    let result = result(run);
    assert_eq!((held_under(&result, "leak_one"), &result["malloc"]["allocator"]), ([60_000, 20], &json!("jemalloc")));
}

#[test]
fn a_program_that_is_killed_still_has_its_sites() {
    let mut run = launched(&["--exact"], &[], &books());
    run.0.ask("leak 20 3000");
    run.0.send("abort");
    let result = result(run);
    assert_eq!((held_under(&result, "leak_one"), &result["rss"]), ([60_000, 20], &Value::Null));
}

#[test]
fn sites_are_written_for_other_tools() {
    let (mut subject, folder) =
        launched(&["--exact", "--folded", "folded", "--pprof", "pprof.gz", "--html", "page.html"], &[], &books());
    subject.ask("leak 20 3000");
    assert!(subject.finish().0.success());
    let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
    assert!(
        read("folded").lines().any(|it| it.starts_with("_start;") && it.ends_with(";main;obey;leak;leak_one 60000"))
    );
    assert!(read("page.html").contains("leak_one"));
    let decoded =
        output_of(Command::new("sh").args(["-c", "gzip -dc pprof.gz | protoc --decode_raw"]).current_dir(&folder));
    assert!(["6: \"inuse_space\"", "6: \"leak_one\""].iter().all(|field| decoded.contains(field)), "{decoded}");
}

#[test]
fn ctrl_c_reports_the_growth_and_leaves_the_process_running() {
    let (mut subject, folder) = (Subject::ready(&mut books()), tempdir().unwrap());
    let mut command = Command::new("sh");
    command.args(["-c", "exec \"$0\" native track --exact -o result.json \"$1\" 2>&1"]).current_dir(&folder);
    let mut tracker = Subject::spawn(command.arg(tospace_testkit::binary()).arg(subject.arg()));
    assert!(tracker.line().contains("Ctrl-C ends"));
    subject.ask("leak 20 3000");
    let second = Run::of(&mut tospace(["native", "track", &subject.arg()]));
    assert!(second.status == Some(2) && second.stderr.contains("another tospace"), "{second:?}");
    tracker.signal(Signal::SIGINT);
    tracker.skip_to("+58.6 KiB in +20 blocks");
    assert_eq!(held_under(&result((tracker, folder)), "leak_one"), [60_000, 20]);
    assert_eq!(subject.ask("thin 0"), "done");
}

#[test]
fn a_stopped_tospace_holds_nobody_up_and_reports_the_loss() {
    let mut subject = Subject::ready(&mut books());
    let mut server = tracking(&subject, "exact");
    let pid = Pid::from_raw(server.pid() as i32);
    kill(pid, Signal::SIGSTOP).unwrap();
    eventually("the stop", || is_suspended(server.pid()).then_some(()));
    assert_eq!(subject.ask("leak 100000 100"), "done");
    kill(pid, Signal::SIGCONT).unwrap();
    let snapshot = snapshot(&mut server);
    let lost = number(&snapshot["lostRecords"]);
    assert_eq!(lost + number(&snapshot["tracked"]["count"]), 100_000);
    assert!(lost > 0 && notes(&snapshot).contains("dropped"), "{snapshot}");
}

#[test]
fn memory_in_tospace_follows_live_blocks() {
    let mut subject = Subject::ready(&mut books());
    let mut server = tracking(&subject, "exact");
    let mut anonymous_after = |pairs: &str| {
        subject.ask(pairs);
        assert_eq!(server.call("native.snapshot", json!({ "detail": false }))["tracked"]["count"], 1000);
        kernel_figure(server.pid(), "status", "RssAnon") * 1024
    };
    let (few, many) = (anonymous_after("pairs 50000"), anonymous_after("pairs 600000"));
    assert!(many - few < 8 * MIB, "{few} grew to {many}");
}
