//! The thread dump, against `jcmd Thread.print -l`.

use std::collections::{BTreeMap, BTreeSet};

use tospace_testkit::services::{Leak, Program, Service};
use tospace_testkit::*;

use crate::on_each_jdk;

/// What both tools say of a thread.
#[derive(Clone, Debug, Default, PartialEq)]
struct Thread {
    state: String,
    /// As `method:line`.
    frames: Vec<String>,
    /// Each with the index of the frame that has locked it, unless it is a synchronizer.
    holds: BTreeMap<u64, Option<usize>>,
    waits_for: Option<u64>,
}

type Dump = (BTreeMap<String, Thread>, BTreeSet<BTreeSet<String>>);

fn jcmd(jdk: u32, pid: &str) -> Dump {
    let printed = Run::of(jdk_tool(jdk, "jcmd").args(["-J-XX:TieredStopAtLevel=1", pid, "Thread.print", "-l"])).ok();
    let mut parts = printed.split("Found one Java-level deadlock:");
    let name = |line: &str| Some(line.strip_prefix('"')?.rsplit_once('"')?.0.to_owned());
    let (mut threads, mut current) = (BTreeMap::<_, Thread>::new(), String::new());
    for line in parts.next().unwrap().lines().map(str::trim) {
        current = name(line).unwrap_or(current);
        let thread = threads.entry(current.clone()).or_default();
        let address = line.split_once("<0x").map(|(_, rest)| u64::from_str_radix(&rest[..16], 16).unwrap());
        if let Some(state) = line.strip_prefix("java.lang.Thread.State: ") {
            thread.state = state.split(' ').next().unwrap().to_lowercase().replace('_', "-");
        } else if let Some((method, source)) = line.strip_prefix("at ").and_then(|frame| frame.split_once('(')) {
            let line = source.trim_end_matches(')').rsplit_once(':').map_or("", |it| it.1);
            // Before JDK 15, jcmd adds a number of its own to the name of a lambda's class.
            let numbered = method
                .split_once('/')
                .filter(|_| jdk < 15)
                .and_then(|(class, rest)| Some((class, rest.split_once('.')?.1)));
            let method = numbered.map_or(method.into(), |(class, name)| format!("{class}.{name}"));
            thread.frames.push(format!("{method}:{line}"));
        } else if line.starts_with("- waiting") || line.starts_with("- parking") {
            thread.waits_for = address;
        } else if let Some(address) = address.filter(|_| line.starts_with("- locked") || line.starts_with("- <")) {
            thread.holds.entry(address).or_insert(line.starts_with("- locked").then(|| thread.frames.len() - 1));
        }
    }
    for thread in threads.values_mut() {
        // jcmd lists the monitor that a thread has given up in `wait`, and may not know which it is in that frame.
        if thread.frames.first().is_some_and(|frame| frame.starts_with("java.lang.Object.wait")) {
            let innermost = thread.holds.iter().filter(|it| it.1.is_some()).min_by_key(|it| it.1).map(|it| *it.0);
            thread.waits_for = thread.waits_for.or(innermost);
            thread.holds.remove(&thread.waits_for.unwrap());
        }
    }
    // The two tools' own work starts, wakes and ends these.
    threads.retain(|_, thread| !thread.frames.is_empty());
    let cycle = |part: &str| part.split("Java stack information").next().unwrap().lines().filter_map(name).collect();
    (threads, parts.map(cycle).collect())
}

fn dump(target: &str) -> Value {
    let dump = run(["threads", target, "--json"]).json();
    assert_eq!(dump["complete"], true, "{}", dump["gaps"]);
    dump
}

fn ours(dump: &Value) -> Dump {
    let name = |thread: &Value| thread["name"].as_str().unwrap().to_owned();
    let convert = |thread: &Value| {
        let frames = items(&dump["stacks"][thread["stack"].as_u64()? as usize]["frames"]);
        let frame = |it: &Value| {
            format!("{}:{}", it["function"].as_str().unwrap(), it.get("line").map_or(String::new(), Value::to_string))
        };
        let held = |lock: &Value| (address(&lock["address"]), lock["frame"].as_u64().map(|frame| frame as usize));
        let converted = Thread {
            state: thread["state"].as_str()?.into(),
            frames: frames.iter().map(frame).collect(),
            holds: items(&thread["holds"]).iter().map(held).collect(),
            waits_for: thread.get("waitsFor").map(|lock| address(&lock["address"])),
        };
        (!frames.is_empty()).then_some((name(thread), converted))
    };
    let threads = items(&dump["threads"]);
    let cycle = |ids: &Value| threads.iter().filter(|it| items(ids).contains(&it["id"])).map(name).collect();
    (threads.iter().filter_map(convert).collect(), items(&dump["deadlocks"]).iter().map(cycle).collect())
}

/// A thread may not have come to rest yet, so the dump that counts is one between two equal ones of jcmd.
fn compare(jdk: u32, pid: &str) -> Value {
    let mut before = jcmd(jdk, pid);
    let dump = eventually("the threads to rest", || {
        let dump = dump(pid);
        (std::mem::replace(&mut before, jcmd(jdk, pid)) == before).then_some(dump)
    });
    let found = ours(&dump);
    assert_eq!(Vec::from_iter(found.0.keys()), Vec::from_iter(before.0.keys()));
    found.0.iter().for_each(|(name, thread)| assert_eq!(thread, &before.0[name], "{name}"));
    assert_eq!(found.1, before.1);
    dump
}

fn hung(jdk: u32, mode: &str, flags: &[&str]) -> Subject {
    let usual = [
        "-Xmx64m",
        "-Xbatch",
        if jdk == 8 { "-XX:CompileThreshold=1000" } else { "-XX:CompileThresholdScaling=0.1" },
        "-XX:CompileCommand=quiet",
        if jdk < 17 { "-XX:CompileCommand=compileonly,Hung*::*" } else { "-XX:CompileOnly=Hung*::*" },
    ];
    Subject::spawn(java(jdk, &[&usual, flags].concat(), "Hung").arg(mode))
}

fn named<'a>(dump: &'a Value, name: &str) -> &'a Value {
    items(&dump["threads"]).iter().find(|thread| thread["name"] == name).unwrap_or_else(|| panic!("no thread {name}"))
}

on_each_jdk!(threads_equal_jcmd);
fn threads_equal_jcmd(jdk: u32) {
    // C1's frames and then C2's.
    for flags in [&["-XX:TieredStopAtLevel=1", "-XX:-UseCompressedOops"][..], &["-XX:-TieredCompilation"]] {
        let mut subject = hung(jdk, "still", flags);
        subject.skip_to("ready");
        let dump = compare(jdk, &subject.arg());
        assert_eq!(items(&dump["deadlocks"]).len(), 2);
        assert_eq!(named(&dump, "hot contender")["waitsFor"]["owner"], named(&dump, "hot holder")["id"]);
        assert_eq!(named(&dump, "abandoned")["waitsFor"]["endedOwner"], "careless");
    }
}

on_each_jdk!(a_running_thread_has_its_frames_and_its_monitor: jdk_17 17, jdk_21 21, jdk_25 25);
fn a_running_thread_has_its_frames_and_its_monitor(jdk: u32) {
    let mut subject = hung(jdk, "spin", &[]);
    subject.skip_to("ready");
    let dump = dump(&subject.arg());
    assert_eq!(named(&dump, "spinner")["holds"][0]["type"], "Hung$Busy");
    let frames = &ours(&dump).0["spinner"].frames;
    assert!(
        frames[0].starts_with("Hung.spin:") && frames[frames.len() - 1].starts_with("java.lang.Thread.run:"),
        "{frames:?}"
    );
}

on_each_jdk!(virtual_threads_have_stacks_locks_and_deadlocks: jdk_21 21, jdk_25 25);
fn virtual_threads_have_stacks_locks_and_deadlocks(jdk: u32) {
    let mut subject = hung(jdk, "virtual", &["-XX:-TieredCompilation", "-Djdk.virtualThreadScheduler.parallelism=5"]);
    let printed = [subject.line(), subject.line()];
    subject.skip_to("ready");
    let dump = dump(&subject.arg());
    let (threads, deadlocks) = ours(&dump);
    assert!(deadlocks.contains(&["virtual 1", "virtual 2"].map(String::from).into()), "{deadlocks:?}");
    for (name, trace) in printed.iter().map(|line| line.split_once(" [").unwrap()) {
        // A stack trace leaves out hidden frames.
        let mut found = threads[name].frames.iter();
        for (method, source) in trace.split(", ").map(|frame| frame.split_once('(').unwrap()) {
            let line = source.trim_end_matches([')', ']']).rsplit_once(':').unwrap().1;
            let frame = format!("{}:{line}", method.trim_start_matches("java.base/"));
            assert!(found.any(|it| *it == frame), "{frame} in {:?}", threads[name]);
        }
    }
    let [holder, contender, waiter] =
        ["holder", "contender", "notified never"].map(|name| named(&dump, &format!("virtual {name}")));
    assert_eq!((&contender["state"], &contender["waitsFor"]["owner"]), (&json!("blocked"), &holder["id"]));
    assert_eq!((&holder["holds"][0]["type"], &holder["virtual"]), (&json!("Hung$Busy"), &json!(true)));
    assert_eq!((&waiter["waitsFor"]["type"], &waiter["holds"]), (&json!("Hung$Parcel"), &json!([])));
    let depth =
        |name: &str, method: &str| threads[name].frames.iter().filter(|frame| frame.starts_with(method)).count();
    assert_eq!([depth("virtual deep", "Hung.ping"), depth("virtual young", "Hung.ping")], [51, 4]);
    assert_eq!(depth("virtual holder", "jdk.internal.vm.Continuation.enter:"), 1);
    assert!(run(["backtrace", &subject.arg(), "virtual young"]).ok().contains("Hung.pong"));
}

#[test]
fn a_service_equals_jcmd() {
    let mut service = Service::start(Program::Tomcat, 21, &["-Xmx64m"]);
    service.plant(Leak::LOCAL, 10);
    service.plant(Leak::QUEUE, 10);
    let dump = compare(21, &service.arg());
    assert!(items(&dump["threads"]).iter().any(|thread| thread["name"].as_str().unwrap().ends_with("-exec-10")));
}

#[test]
fn a_core_reads_as_its_process_and_the_text_is_short() {
    let (mut subject, folder) = (hung(25, "still", &[]), tempdir().unwrap());
    subject.skip_to("ready");
    let core = folder.path().join("core").to_str().unwrap().to_owned();
    run(["dump", &subject.arg(), &core]).ok();
    let [mut live, mut dead] = [&subject.arg(), &core].map(|target| ours(&dump(target)));
    [&mut live, &mut dead].into_iter().for_each(|dump| dump.0.retain(|name, _| name != "main"));
    assert_eq!(live, dead);

    let text = run(["threads", &core]).ok();
    assert!(text.contains("deadlock of 2 threads") && text.contains("5 threads, waiting"), "{text}");
    assert!(text.contains("those 2 frames 299 more times") && text.lines().count() < 400, "{text}");
    assert!(run(["threads", &core, "inlined", "--objects"]).ok().contains("Hung$Parcel 0x"));
    let named = run(["backtrace", &core, "fifteen letters 2"]).ok();
    assert!(named.contains("Hung.lambda$main") && named.matches("  #0 ").count() == 1, "{named}");
}
