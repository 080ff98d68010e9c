//! `leaks` on real services: the first suspect names the planted field, and a healthy service has none.

use tospace_testkit::services::{Leak, OutOfMemory, Program, Service};

use super::*;

/// Items of 4,000 bytes, which together are a good part of a service's heap.
const ITEMS: usize = 800;
const COLLECTORS: [&str; 3] = ["-XX:+UseSerialGC", "-XX:+UseParallelGC", "-XX:+UseG1GC"];

fn suspects(target: &str) -> Vec<Value> {
    let leaks = run(["leaks", target, "--json"]).json();
    assert_eq!(leaks["complete"], true, "{}", leaks["gaps"]);
    items(&leaks["suspects"]).to_vec()
}

fn kind_of(leak: Leak) -> &'static str {
    match leak {
        Leak::THREAD_LOCALS => "thread-local",
        Leak::LOADERS => "class-loader",
        Leak::FINALIZERS => "finalizer-queue",
        Leak::LOCAL | Leak::RECORDS => "thread",
        _ => "collection",
    }
}

#[track_caller]
fn assert_names(suspect: &Value, leak: Leak) {
    let summary = suspect["summary"].as_str().unwrap();
    assert!(summary.contains(leak.holder), "{}: {summary}", leak.holder);
    assert_eq!(suspect["kind"], kind_of(leak), "{summary}");
}

fn under_load(service: &mut Service) {
    let before = service.served();
    service.load(2, 5);
    eventually("some requests", || (service.served() > before + 20).then_some(()));
}

/// Each leak is larger than those before it, so that it is the first suspect in its turn.
fn each_comes_first(program: Program, jdk: u32, gc: &str, leaks: &[(Leak, usize)]) {
    let mut service = Service::start(program, jdk, &[gc, "-Xmx64m"]);
    under_load(&mut service);
    assert_eq!(suspects(&service.arg()), [Value::Null; 0], "healthy");
    service.calm();
    for (planted, &(leak, count)) in leaks.iter().enumerate() {
        service.plant(leak, count);
        service.collect();
        let idle = suspects(&service.arg());
        assert_eq!(idle.len(), planted + 1, "{:#}", Value::from_iter(idle.iter().map(|it| it["summary"].clone())));
        assert_names(&idle[0], leak);
        if program != Program::H2 && leak != Leak::SESSIONS {
            // The queue's and the finalizer's threads are each stuck in one item.
            let stuck = usize::from([Leak::QUEUE, Leak::FINALIZERS].contains(&leak));
            assert_eq!(idle[0]["items"]["count"], count - stuck, "{}", idle[0]["summary"]);
        }
    }
    under_load(&mut service);
    let busy = suspects(&service.arg());
    assert_eq!(busy.len(), leaks.len());
    busy.iter().zip(leaks.iter().rev()).for_each(|(suspect, &(leak, _))| assert_names(suspect, leak));
    service.calm();
}

#[test]
fn tomcats_loaders_cache_sessions_and_thread_locals_are_named_idle_and_under_load() {
    let leaks = [(Leak::LOADERS, 3), (Leak::CACHE, 1100), (Leak::SESSIONS, 1200), (Leak::THREAD_LOCALS, 1700)];
    each_comes_first(Program::Tomcat, 21, COLLECTORS[2], &leaks);
}

#[test]
fn tomcats_listeners_queue_finalizers_and_local_are_named_idle_and_under_load() {
    let leaks = [(Leak::LISTENERS, 1100), (Leak::QUEUE, 1200), (Leak::FINALIZERS, 1300), (Leak::LOCAL, 1400)];
    each_comes_first(Program::Tomcat, 17, COLLECTORS[1], &leaks);
}

#[test]
fn nettys_messages_and_h2s_rows_are_named_idle_and_under_load() {
    each_comes_first(Program::Netty, 25, COLLECTORS[0], &[(Leak::MESSAGES, ITEMS)]);
    each_comes_first(Program::H2, 21, COLLECTORS[1], &[(Leak::ROWS, ITEMS)]);
}

#[test]
fn a_local_variable_is_named_in_an_out_of_memory_core() {
    let dead = OutOfMemory::of(Leak::RECORDS, 21, &[COLLECTORS[2]]);
    assert_names(&suspects(dead.arg())[0], Leak::RECORDS);
}

#[test]
fn a_list_is_named_in_a_runtime_that_says_nothing_of_its_libraries() {
    let mut vm = vms::semispace().start(&["--heap", "16M", "small = list(100)"]);
    assert_eq!(suspects(&vm.arg()), [Value::Null; 0]);
    vm.run("p = pair(nil, list(50000))");
    let found = suspects(&vm.arg());
    assert_eq!(found[0]["summary"], "50,000 Node (1.5 MiB, 100%) linked from Pair.tail, reached from global p");
    assert_eq!((found.len(), &found[0]["retained"]), (1, &json!(50_000 * 32)));
}
