//! A busy program is paused, and one of its threads is stepped. The heap is read at each place in the code that is new.
//!
//! Random pauses find a place as often as it runs. This finds each about as often, and reads it as a core would show it.

use std::collections::HashSet;
use std::process::Command;
use std::time::Duration;

use tospace_heap::{HeapError, HeapView, Tracker, histogram, verify};
use tospace_job::Job;
use tospace_runtimes::detect;
use tospace_symbols::Modules;
use tospace_target::{Address, Memory, Process, Snapshot, Thread, Tracer};
use tospace_testkit::{Subject, ghc, java, ocaml, rounds};

const SYSCALL: [u8; 2] = [0x0f, 0x05];
/// A step over it would save the trap flag, and the program would die of the `SIGTRAP` after its `popf`.
const PUSHF: u8 = 0x9c;
const STEPS_IN_A_PAUSE: usize = 3000;
/// The bytes of code that count as one place.
const PLACE: u64 = 16;
/// Each subject keeps so many objects of one type.
const KEPT: usize = 1000;

/// Whether both answers are complete. Neither may be wrong.
fn check(view: &dyn HeapView, type_name: &str, place: &str) -> Result<bool, HeapError> {
    let verified = verify(view, &Job::default())?;
    assert_eq!(verified.findings, [], "at {place}");
    let counted = histogram(view, &Job::default())?;
    let count = counted.types.iter().find(|row| &*row.type_name == type_name).map_or(0, |row| row.count as usize);
    assert!(count == KEPT || count < KEPT && !counted.completeness.is_complete(), "{count} at {place}");
    Ok(verified.completeness.is_complete() && counted.completeness.is_complete())
}

fn step_through(command: &mut Command, orders: &[&str], type_name: &str) {
    let mut subject = Subject::ready(command);
    orders.iter().for_each(|order| drop(subject.ask(order)));
    let process = Process::open(subject.pid()).unwrap();
    let modules = Modules::new(process.clone());
    let mut tracker = Tracker::new(detect(&modules, None).unwrap().unwrap().scheme().unwrap());
    let (mut tracer, mut seen) = (Tracer::attach(process.clone()).unwrap(), HashSet::new());
    // A step over a system call could wait for ever.
    let is_call = |pc: Address| process.bytes_up_to(pc, SYSCALL.len()) == SYSCALL;
    let is_running = |thread: &Thread| !is_call(thread.registers.pc() - SYSCALL.len() as u64);
    let mut complete = 0;
    for pause in 0..400 {
        // This only spreads the pauses.
        std::thread::sleep(Duration::from_micros(pause as u64 * 7919 % 1500));
        let mut threads = tracer.pause().unwrap();
        let running = Vec::from_iter((0..threads.len()).filter(|&index| is_running(&threads[index])));
        let (chosen, most_places) = (running.get(pause % running.len().max(1)), seen.len() + rounds(2, 100));
        for &index in chosen.into_iter().cycle().take(STEPS_IN_A_PAUSE) {
            let pc = threads[index].registers.pc();
            if seen.insert(pc.0 / PLACE) {
                let place = format!("{:?}", modules.at(pc).map(|module| module.describe(pc)));
                tracker.observe_pause(&threads).unwrap();
                let view = tracker.view(&Snapshot::new(process.clone(), threads.clone()));
                let outcome = view.and_then(|view| check(&*view, type_name, &place));
                assert!(matches!(outcome, Ok(_) | Err(HeapError::InCollection(_))), "{outcome:?} at {place}");
                complete += usize::from(matches!(outcome, Ok(true)));
            }
            if complete == rounds(3, 1500) {
                return;
            }
            if seen.len() == most_places || is_call(pc) || process.u8(pc) == Ok(PUSHF) {
                break;
            }
            threads[index] = tracer.step(threads[index].id).unwrap().0;
        }
        tracer.resume().unwrap();
    }
    assert!(complete >= 200, "only {complete} of {} places gave complete answers", seen.len());
}

/// A timer's signal would take every step into its handler.
#[test]
fn ghc_raises_no_false_alarm() {
    for is_threaded in [false, true] {
        let orders = ["make", "tokens", "shrink", "thunks 200", "toil", "toil"];
        step_through(&mut ghc::shop(is_threaded, &["-A256k", "-V0"]), &orders, "Main.Item");
    }
}

#[test]
fn ocaml_raises_no_false_alarm() {
    for version in ocaml::VERSIONS.into_iter().rev().take(rounds(1, 3)) {
        let orders = ["make", "stock zoo", "toil", "toil thread"];
        step_through(&mut Command::new(ocaml::shop(version)), &orders, "block tag 7 size 4");
    }
}

#[test]
fn a_jvm_raises_no_false_alarm() {
    for (jdk, collector) in [(21, "Serial"), (17, "Parallel"), (17, "G1"), (21, "G1")].into_iter().take(rounds(1, 4)) {
        let flags = [&format!("-XX:+Use{collector}GC"), "-Xms32m", "-Xmx32m", "-Xmn3m", "-XX:ParallelGCThreads=2"];
        step_through(&mut java(jdk, &flags, "Shop"), &["young 1", "churn 2"], "Shop$Order");
    }
}
