//! Moments that a random pause meets once in thousands, reached with a trap.

use std::ops::ControlFlow;
use std::process::Command;
use std::sync::Arc;

use tospace_heap::walk::walk;
use tospace_heap::{Candidate, CellKind, HandleKey, HeapView, Owner, Tracker, histogram, verify};
use tospace_job::Job;
use tospace_protocol::{Address, ObjectStatus, Phase};
use tospace_runtimes::detect;
use tospace_symbols::{Module, Modules};
use tospace_target::{Event, Memory, Process, Snapshot, Thread, Tracer, Trap, TrapKind};
use tospace_testkit::vms::generational;
use tospace_testkit::{PATIENCE, Subject, ghc, java, ocaml, unhex};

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

/// Pauses the target, and gives its heap, in which the verifier must find nothing.
#[track_caller]
fn sound_view(tracer: &mut Tracer, tracker: &mut Tracker) -> Arc<dyn HeapView> {
    let threads = tracer.pause().unwrap();
    tracker.observe_pause(&threads).unwrap();
    let view = tracker.view(&Snapshot::new(tracer.process().clone(), threads)).unwrap();
    assert_eq!(verify(&*view, &Job::default()).unwrap().findings, []);
    view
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

fn trap_at(module: &Module, name: &str) -> Trap {
    let symbols = module.symbols_starting_with(&[name]);
    let address = symbols.iter().find(|symbol| !symbol.name.contains('.')).unwrap().address;
    Trap { address, thread: None, kind: TrapKind::Execute }
}

/// The VM thread's innermost frame is then a method of its own class, as it is between collections.
#[test]
fn a_collection_is_under_way_while_the_vm_thread_scans_its_own_roots() {
    for (jdk, order) in [(8, "young 1"), (11, "young 1"), (11, "full")] {
        let mut shop = Subject::ready(&mut java(jdk, &["-XX:+UseSerialGC", "-Xmx32m"], "Shop"));
        let (mut tracer, mut tracker) = attach(&shop);
        let library = Modules::new(tracer.process().clone()).named("libjvm.so").unwrap();
        tracer.set_traps(&[trap_at(&library, "_ZN8VMThread7oops_doE")]).unwrap();
        shop.send(order);
        next_hit(&mut tracer);
        sound_view(&mut tracer, &mut tracker);
        assert_eq!(tracker.cycle().phase, Phase::Analyzing, "JDK {jdk}, {order}");
    }
}

fn assert_orders_are_sound(tracer: &mut Tracer, tracker: &mut Tracker) {
    let counted = histogram(&*sound_view(tracer, tracker), &Job::default()).unwrap();
    assert_eq!(counted.types.iter().find(|row| &*row.type_name == "Shop$Order").unwrap().count, 1000);
}

/// The memory of a new array may still have whole objects of an earlier eden. The test puts them there.
#[test]
fn stale_objects_where_an_array_is_being_made_are_no_damage() {
    const WORD_SIZE: u64 = 24;
    let mut shop = Subject::ready(&mut java(17, &["-XX:+UseSerialGC", "-Xmx32m", "-Xint"], "Shop"));
    ["young 1", "churn 1"].into_iter().for_each(|order| shop.run(order));
    let (mut tracer, mut tracker) = attach(&shop);
    let process = tracer.process().clone();
    let library = Modules::new(process.clone()).named("libjvm.so").unwrap();
    tracer.set_traps(&[trap_at(&library, "_ZNK17ObjArrayAllocator10initializeE")]).unwrap();
    // A receipt takes three words, and comes just before its array.
    for words in [4, 6] {
        let mut hits = std::iter::repeat_with(|| next_hit(&mut tracer).registers);
        let hit = hits.find(|it| process.u64(Address(it.argument(0)) + WORD_SIZE) == Ok(words)).unwrap();
        let array = Address(hit.argument(1));
        let mut receipt = process.bytes(array - 24, 24).unwrap();
        receipt[12..].fill(4);
        tracer.write(array, &receipt.repeat(2)[..words as usize * 8]).unwrap();
        assert_orders_are_sound(&mut tracer, &mut tracker);
    }
}

/// After a collection the VM thread takes the memory that was lacking. Nothing else has its address yet.
#[test]
fn memory_that_the_vm_thread_has_taken_for_another_is_no_damage() {
    let mut shop = Subject::ready(&mut java(17, &["-XX:+UseG1GC", "-Xmx32m", "-Xmn3m"], "Shop"));
    shop.run("full");
    let process = Process::open(shop.pid()).unwrap();
    let class = process.u64(Address(unhex(shop.ask("addresses").split(' ').next().unwrap())) + 8).unwrap();
    shop.run("churn 1");
    let (mut tracer, mut tracker) = attach(&shop);
    let library = Modules::new(process.clone()).named("libjvm.so").unwrap();
    tracer.set_traps(&[trap_at(&library, "_ZN15G1CollectedHeap25satisfy_failed_allocationEmPb")]).unwrap();
    let caller = process.pointer(next_hit(&mut tracer).registers.sp()).unwrap();
    tracer.set_traps(&[Trap { address: caller, thread: None, kind: TrapKind::Execute }]).unwrap();
    let memory = Address(next_hit(&mut tracer).registers.general[0]);
    // An order that an earlier collection forwarded.
    tracer.write(memory, [memory.0 | 3, class].map(u64::to_le_bytes).as_flattened()).unwrap();
    assert_orders_are_sound(&mut tracer, &mut tracker);
}

/// GHC counts a transaction's new entry before it fills it, in memory that the nursery has used before.
#[test]
fn an_entry_that_a_transaction_has_yet_to_fill_is_no_damage() {
    let mut shop = Subject::ready(&mut ghc::shop(false, &["-A256k"]));
    assert_eq!(shop.ask("toil"), "done");
    let (mut tracer, mut tracker) = attach(&shop);
    let program = Modules::new(tracer.process().clone()).executable().unwrap();
    for _ in 0..2 {
        tracer.set_traps(&[trap_at(&program, "stmReadTVar")]).unwrap();
        // The transaction's current chunk, and in that the count of entries.
        let transaction = Address(next_hit(&mut tracer).registers.argument(1));
        let count = tracer.process().pointer(transaction + 16).unwrap() + 16;
        tracer.set_traps(&[Trap { address: count, thread: None, kind: TrapKind::Write { length: 8 } }]).unwrap();
        next_hit(&mut tracer);
        sound_view(&mut tracer, &mut tracker);
    }
}

/// Holds some of the orders that a pause finds, each with its id.
fn hold_orders(tracer: &mut Tracer, tracker: &mut Tracker, owner: Owner) -> Vec<(HandleKey, usize)> {
    const ID_OFFSET: u64 = 16;
    let (view, job) = (sound_view(tracer, tracker), Job::default());
    let walked = walk(&*view, view.extents().unwrap(), (&job, ""), Vec::new, |found, batch| {
        let objects = batch.entries.iter().filter(|entry| matches!(entry.kind, CellKind::Object(_))).step_by(97);
        let objects = objects.filter_map(|entry| entry.object(&batch.shape()));
        found.extend(objects.map(|object| Candidate { object, role: batch.extent.role, forwarded_to: None }));
        ControlFlow::Continue(())
    });
    let mut orders = walked.unwrap().parts.concat();
    orders.retain(|it| &*view.types().name(it.object.type_id) == "Shop$Order");
    let ids = orders.iter().map(|it| view.memory().u64(it.object.address + ID_OFFSET).unwrap() as usize);
    tracker.hold(owner, &orders).unwrap().into_iter().zip(ids).collect()
}

/// A young collection has traced all that lives before the first of these, and has wiped its forwarding words by the second.
#[test]
fn no_handle_from_the_last_moments_of_a_failed_promotion_is_lost() {
    const MOMENTS: [&str; 2] = ["_ZN13WeakProcessor12weak_oops_doE", "_ZNK13YoungGCTracer23report_promotion_failedE"];
    let flags = "-XX:+UseSerialGC -Xms32m -Xmx32m -Xmn12m -XX:SurvivorRatio=22 -XX:AdaptiveSizePolicyWeight=100 \
                 -XX:PromotedPadding=0";
    let mut shop = Subject::ready(java(17, &Vec::from_iter(flags.split(' ')), "Shop").arg("180000"));
    // It tries to promote only if what it has promoted of late would fit.
    for order in ["drop 1", "young 3", "ballast 16500", "young 2", "restock", "drop 10"] {
        shop.run(order);
    }
    let ((mut tracer, mut tracker), owner, mut held) = (attach(&shop), Owner::fresh(), Vec::new());
    let library = Modules::new(tracer.process().clone()).named("libjvm.so").unwrap();
    shop.send("young 1");
    for moment in MOMENTS {
        let trap = trap_at(&library, moment);
        tracer.set_traps(&[tracker.traps(false).unwrap(), vec![trap]].concat()).unwrap();
        assert_eq!(next_hit(&mut tracer).registers.pc(), trap.address, "the promotion did not fail");
        held.extend(hold_orders(&mut tracer, &mut tracker, owner));
    }
    let answer = std::thread::scope(|scope| {
        let (waker, shop) = (tracer.waker(), &mut shop);
        let asker = scope.spawn(move || ((shop.line(), shop.ask("addresses")).1, waker.wake()).0);
        loop {
            tracer.pause().and_then(|_| tracer.set_traps(&tracker.traps(false).unwrap())).unwrap();
            tracer.resume().unwrap();
            let Some(Event::Hit { thread, .. }) = tracer.wait(Some(PATIENCE)).unwrap() else { break };
            tracker.hit(&thread).unwrap();
        }
        asker.join().unwrap()
    });
    let (truth, mut live) = (Vec::from_iter(answer.split(' ').map(unhex)), 0);
    for (key, id) in held {
        let order = tracker.references.get(owner, key).unwrap();
        // With its forwarding word wiped, an old copy is garbage.
        assert!(order.status == ObjectStatus::Dead || order.address == Some(Address(truth[id])), "{id}: {order:?}");
        live += usize::from(order.status == ObjectStatus::Live);
    }
    assert!(live > 1000, "{live}");
}
