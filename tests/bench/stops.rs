//! What one stop costs. No command stops as often as this, so these rows drive the tracer itself.

use std::process::{Command, Stdio};
use std::{env, fs};

use tospace_symbols::Modules;
use tospace_target::{Event, Process, Target, Tracer, Trap, TrapKind};
use tospace_testkit::bench::{alone, beside, median, seconds};
use tospace_testkit::{Server, Subject, cc, java, json, output_of, tempdir};

/// `DefNewGeneration::copy_to_survivor_space`, which a young collection calls for each object that it keeps.
const COPY: &str = "_ZN16DefNewGeneration22copy_to_survivor_spaceEP7oopDesc";
/// Set for the copy of this program that runs where `perf_event_open` is denied.
const CONFINED: &str = "TOSPACE_BENCH_CONFINED";

const STOPS: u32 = 3000;

fn shop() -> Subject {
    Subject::ready(&mut java(17, &["-Xmx64m", "-XX:+UseSerialGC"], "Shop"))
}

fn ours() -> f64 {
    let mut jvm = shop();
    let process = Process::open(jvm.pid()).unwrap();
    let address = Modules::new(process.clone()).named("libjvm").unwrap().symbol(COPY).unwrap().address;
    let mut threads = process.thread_ids().unwrap().into_iter();
    let collector = threads.find(|&thread| process.thread_name(thread).as_deref() == Some("VM Thread"));
    let mut tracer = Tracer::attach(process).unwrap();
    tracer.set_traps(&[Trap { address, thread: collector, kind: TrapKind::Execute }]).unwrap();
    jvm.send("young 1");
    let mut stop_and_resume = || loop {
        if let Some(Event::Hit { thread, .. }) = tracer.wait(None).unwrap() {
            return tracer.release(thread.id).unwrap();
        }
    };
    stop_and_resume();
    seconds(|| (0..STOPS).for_each(|_| stop_and_resume())) / f64::from(STOPS)
}

fn gdb() -> f64 {
    let (mut jvm, folder) = (shop(), tempdir().unwrap());
    let script = format!(
        "handle SIGSEGV nostop noprint pass
         break *'{COPY}'
         echo ready\\n
         continue
         set $left = {STOPS}
         commands
           silent
           set $left = $left - 1
           if $left > 0
             continue
           end
         end"
    );
    fs::write(folder.path().join("script"), script).unwrap();
    let mut command = Command::new("gdb");
    command.args(["-q", "-nx", "-batch", "-p", &jvm.arg(), "-x"]).arg(folder.path().join("script"));
    command.args(["-ex", r"echo first\n", "-ex", "continue", "-ex", r#"printf "left %d\n", $left"#]);
    let mut gdb = Subject::ready(command.stderr(Stdio::null()));
    jvm.send("young 1");
    gdb.skip_to("first");
    seconds(|| assert_eq!(gdb.skip_to("left"), "left 0")) / f64::from(STOPS)
}

fn pause(threads: u32) -> f64 {
    let mut subject = Subject::ready(&mut Command::new(cc("test-vms/safety/awkward.c", &[])));
    subject.ask(&format!("idle {}", threads - 1));
    let mut server = Server::attached(subject.pid());
    median(21, || seconds(|| ["target.pause", "target.resume"].map(|method| server.call(method, json!({})))))
}

pub fn stops() {
    if env::var_os(CONFINED).is_some() {
        return println!("{}", median(3, ours));
    }
    let rival = gdb();
    beside("One stop and resume on a JVM", median(3, ours), "gdb", rival, 5.0);
    let mut confined = Command::new(cc("test-vms/safety/deny.c", &[]));
    let printed = output_of(confined.arg("perf").arg(env::current_exe().unwrap()).arg("stops").env(CONFINED, "1"));
    let by_stub = printed.lines().last().unwrap().parse().unwrap();
    beside("The same where `perf_event_open` is denied", by_stub, "gdb", rival, 5.0);
    for threads in [20, 1000] {
        alone(&format!("`target.pause` and `target.resume`, {threads} threads"), pause(threads));
    }
}
