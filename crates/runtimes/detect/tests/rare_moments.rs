//! Moments that a random pause meets once in thousands, reached with a trap.

use std::process::Command;

use tospace_heap::{Tracker, histogram, verify};
use tospace_job::Job;
use tospace_protocol::{Address, Phase};
use tospace_runtimes::detect;
use tospace_symbols::Modules;
use tospace_target::{Event, Memory, Process, Snapshot, Thread, Tracer, Trap, TrapKind};
use tospace_testkit::vms::generational;
use tospace_testkit::{PATIENCE, Subject, ocaml, unhex};

fn attach(subject: &Subject) -> (Tracer, Tracker) {
    let process = Process::open(subject.pid()).unwrap();
    let runtime = detect(&Modules::new(process.clone()), None).unwrap().unwrap();
    let (mut tracer, mut tracker) = (Tracer::attach(process).unwrap(), Tracker::new(runtime.scheme().unwrap()));
    tracker.observe_pause(&tracer.pause().unwrap()).unwrap();
    (tracer, tracker)
}

fn next_hit(tracer: &mut Tracer) -> Thread {
    tracer.resume().unwrap();
    let Some(Event::Hit { thread, .. }) = tracer.wait(Some(PATIENCE)).unwrap() else { panic!("no hit") };
    thread
}

/// Runs a minor collection of OCaml 5 up to the first write to an item's header.
fn forward_an_item(make: &str) -> (Subject, Tracer, Tracker, Address) {
    let mut shop = Subject::ready(&mut Command::new(ocaml::shop("5.3")));
    assert_eq!([shop.ask("minor"), shop.ask(make)], ["done"; 2]);
    let header = Address(unhex(shop.ask("addresses").split(' ').nth(500).unwrap()) - 8);
    let (mut tracer, mut tracker) = attach(&shop);
    tracer.set_traps(&[Trap { address: header, thread: None, kind: TrapKind::Write { length: 8 } }]).unwrap();
    shop.send("minor");
    next_hit(&mut tracer);
    assert_eq!(tracker.observe_pause(&tracer.pause().unwrap()).unwrap().phase, Phase::Analyzing);
    (shop, tracer, tracker, header)
}

/// A domain that shares a collection leaves 0x100 for a block's header while it forwards it.
#[test]
fn a_block_that_a_domain_is_forwarding_is_no_damage() {
    let (_shop, mut tracer, mut tracker, header) = forward_an_item("make 2");
    let view = tracker.view(&Snapshot::new(tracer.process().clone(), tracer.pause().unwrap())).unwrap();
    assert_eq!(view.memory().u64(header), Ok(0x100));
    assert_eq!(verify(&*view, &Job::default()).unwrap().findings, []);

    // There the threads' stacks may hide the whole minor heap. With one domain and no thread shown, the header must tell.
    let (_shop, tracer, mut tracker, header) = forward_an_item("make");
    tracer.write(header, &0x100_u64.to_le_bytes()).unwrap();
    let verified =
        verify(&*tracker.view(&Snapshot::new(tracer.process().clone(), Vec::new())).unwrap(), &Job::default()).unwrap();
    assert_eq!(verified.findings, []);
    assert!(
        verified.completeness.gaps().iter().any(|gap| gap.start == header && gap.reason.contains("forwarding")),
        "{verified:?}"
    );
}

/// A domain that collects alone clears a block's header, and only then writes the address of the copy.
#[test]
fn no_instruction_of_forwarding_a_block_raises_an_alarm() {
    for version in ocaml::VERSIONS {
        let mut shop = Subject::ready(&mut Command::new(ocaml::shop(version)));
        assert_eq!([shop.ask("minor"), shop.ask("make")], ["done"; 2]);
        let item = Address(unhex(shop.ask("addresses").split(' ').nth(500).unwrap()));
        let (mut tracer, mut tracker) = attach(&shop);
        // The item, and its label, which is copied in another way.
        let label = tracer.process().pointer(item + 16).unwrap();
        let header = |block| Trap { address: block - 8, thread: None, kind: TrapKind::Write { length: 8 } };
        tracer.set_traps(&[header(item), header(label)]).unwrap();
        shop.send("minor");
        for _ in [item, label] {
            let mut writer = next_hit(&mut tracer);
            let mut threads = tracer.pause().unwrap();
            let mut is_known = false;
            for step in 0..8 {
                threads.iter_mut().filter(|thread| thread.id == writer.id).for_each(|thread| *thread = writer);
                tracker.observe_pause(&threads).unwrap();
                let view = tracker.view(&Snapshot::new(tracer.process().clone(), threads.clone())).unwrap();
                assert_eq!(verify(&*view, &Job::default()).unwrap().findings, [], "{version}, step {step}");
                is_known |= histogram(&*view, &Job::default()).unwrap().completeness.is_complete();
                writer = tracer.step(writer.id).unwrap().0;
            }
            assert!(is_known, "{version}: the minor heap parses again once the address is written");
        }
    }
}

/// A pause may find a thread at a stop that it has yet to hit, just as it stood when it hit it in the last collection.
#[test]
fn a_thread_that_is_back_at_a_stop_with_the_same_registers_has_not_hit_it() {
    let mut vm = generational().start(&[]);
    let (mut tracer, mut tracker) = attach(&vm);
    let reclaim =
        Modules::new(Process::open(vm.pid()).unwrap()).executable().unwrap().symbol("release_spaces").unwrap().address;
    tracer.set_traps(&[Trap { address: reclaim, thread: None, kind: TrapKind::Execute }]).unwrap();
    vm.send("minor(); minor()");
    let first = next_hit(&mut tracer);
    assert_eq!(tracker.hit(&first).unwrap().phase, Phase::Reclaiming);
    tracer.pause().unwrap();
    next_hit(&mut tracer);
    let cycle = tracker.observe_pause(&[first]).unwrap();
    assert_eq!((cycle.phase, cycle.started, cycle.completed), (Phase::Analyzing, 2, 1));
}
