//! A described VM is run through a collection one instruction at a time, and inspected after each.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::sync::Arc;

use tospace_heap::walk::walk;
use tospace_heap::{Candidate, CellKind, HandleKey, HeapView, Owner, Tracker, histogram, verify};
use tospace_job::Job;
use tospace_protocol::{Address, ObjectStatus, Phase, RefState};
use tospace_runtime::Runtime;
use tospace_runtimes::detect;
use tospace_symbols::Modules;
use tospace_target::{Event, Memory, Process, Snapshot, Tracer};
use tospace_testkit::vms::{Vm, generational, semispace};
use tospace_testkit::{PATIENCE, rounds};

/// The ids of the nodes that the vector `v` keeps, and of those that nothing does.
const KEPT: [u32; 4] = [0, 1, 2, 3];
const DROPPED: [u32; 2] = [100, 101];

/// Reads a node's id without tospace's help. It is at the same offset in both VMs.
fn id_at(memory: &dyn Memory, node: Address) -> u32 {
    memory.u32(node + 8).unwrap()
}

/// One client, who attached at some instruction and has held every node that it could see since.
struct Follower {
    tracker: Tracker,
    owner: Owner,
    /// The id of each handle's node, and whether it was made on a forwarder.
    handles: BTreeMap<HandleKey, (u32, bool)>,
    states: BTreeSet<RefState>,
    merged: bool,
}

impl Follower {
    fn attach(runtime: &dyn Runtime) -> Self {
        let tracker = Tracker::new(runtime.scheme().unwrap());
        Self { tracker, owner: Owner::fresh(), handles: BTreeMap::new(), states: BTreeSet::new(), merged: false }
    }

    fn inspect(&mut self, snapshot: &Arc<Snapshot>) -> Arc<dyn HeapView> {
        self.tracker.observe_pause(snapshot.threads()).unwrap();
        let view = self.tracker.view(snapshot).unwrap();
        self.check(view.memory());
        let nodes = nodes(&*view);
        for (key, node) in self.tracker.hold(self.owner, &nodes).unwrap().into_iter().zip(&nodes) {
            let id = id_at(view.memory(), node.forwarded_to.unwrap_or(node.object.address));
            let made = (id, node.forwarded_to.is_some());
            assert_eq!(*self.handles.entry(key).or_insert(made), made, "one handle for {node:?} and another object");
        }
        self.check(view.memory());
        view
    }

    fn check(&mut self, memory: &dyn Memory) {
        self.tracker.references.check_invariants().unwrap();
        for (&key, &(id, is_forwarder)) in &self.handles {
            let held = self.tracker.references.get(self.owner, key).unwrap();
            match held.status {
                ObjectStatus::Live => assert_eq!((id_at(memory, held.address.unwrap()), is_forwarder), (id, false)),
                ObjectStatus::Forwarder => assert_eq!(id_at(memory, held.forwarded_to.unwrap()), id),
                ObjectStatus::Dead => assert!(is_forwarder || DROPPED.contains(&id), "node {id} is kept"),
                ObjectStatus::Lost | ObjectStatus::Unknown => panic!("node {id}: {held:?}"),
            }
            self.states.insert(held.state);
            self.merged |= held.same_as.is_some();
        }
    }

    /// `addresses` are those that the VM printed after the collection.
    fn check_outcome(&self, addresses: &[u64]) {
        let mut found = BTreeSet::new();
        for (&key, &(id, is_forwarder)) in &self.handles {
            let held = self.tracker.references.get(self.owner, key).unwrap();
            let expected = addresses.get(id as usize).filter(|_| !is_forwarder).map(|&address| Address(address));
            assert_eq!((held.address, held.state), (expected, expected.map_or(RefState::Dead, |_| RefState::Live)));
            found.extend(expected.map(|_| id));
        }
        assert_eq!(found, KEPT.into());
    }
}

/// Every node in every space, with the forwarders and the copies.
fn nodes(view: &dyn HeapView) -> Vec<Candidate> {
    let types = view.types();
    let walked = walk(view, view.extents().unwrap(), (&Job::default(), ""), Vec::new, |found, batch| {
        for entry in batch.entries {
            let Some(object) = entry.object(&view.shape()).filter(|it| &*types.name(it.type_id) == "Node") else {
                continue;
            };
            let forwarded_to = matches!(entry.kind, CellKind::Forwarder(_)).then(|| batch.forwardee(entry).unwrap());
            found.push(Candidate { object, role: batch.extent.role, forwarded_to });
        }
        ControlFlow::Continue(())
    });
    walked.unwrap().parts.concat()
}

fn step_through(vm: &Vm, args: &[&str], collection: &str) {
    let mut subject = vm.start(args);
    let before: u64 = subject.ask("collections()").parse().unwrap();
    let process = Process::open(subject.pid()).unwrap();
    let runtime = detect(&Modules::new(process.clone()), None).unwrap().unwrap();
    let mut tracer = Tracer::attach(process.clone()).unwrap();
    let mut followers = vec![Follower::attach(&*runtime)];
    followers[0].inspect(&Snapshot::new(process.clone(), tracer.pause().unwrap()));
    let mut traps = followers[0].tracker.traps(true).unwrap();
    tracer.set_traps(&traps).unwrap();
    tracer.resume().unwrap();
    subject.send(&format!("{collection}; addresses(v)"));
    let Some(Event::Hit { mut thread, .. }) = tracer.wait(Some(PATIENCE)).unwrap() else { panic!("no collection") };
    assert_eq!(followers[0].tracker.hit(&thread).unwrap().phase, Phase::Analyzing);
    tracer.pause().unwrap();

    let (entry, mut phases, mut at_hit) = (thread.registers.sp(), Vec::new(), true);
    let mut last_seen = None;
    for step in 0..100_000 {
        let mut newcomer = Follower::attach(&*runtime);
        let snapshot = Snapshot::new(process.clone(), vec![thread]);
        let mut views: Vec<_> = followers.iter_mut().map(|it| it.inspect(&snapshot)).collect();
        views.truncate(1);
        views.push(newcomer.inspect(&snapshot));
        let cycle = followers[0].tracker.cycle();
        phases.push(cycle.phase);
        assert_eq!((cycle.started, cycle.completed), (before + 1, before + u64::from(cycle.phase == Phase::Mutating)));

        // At the reclaim stop itself, one who has just attached is still before it.
        for (view, phase) in views.iter().zip([cycle.phase, newcomer.tracker.cycle().phase]) {
            let unreclaimed = cycle.phase == Phase::Analyzing || phase == Phase::Analyzing;
            let counted = histogram(&**view, &Job::default()).unwrap();
            let count = counted.types.iter().find(|row| &*row.type_name == "Node").unwrap().count as usize;
            let expected = KEPT.len() + if unreclaimed { DROPPED.len() } else { 0 };
            assert_eq!((count, counted.completeness.is_complete()), (expected, true), "at step {step}, {phase}");
        }
        assert_eq!(verify(&*views[1], &Job::default()).unwrap().findings, [], "at step {step}");
        // Those stay who see something new, but the hit that has just been given will not come again for them.
        let seen = Some(newcomer.tracker.cycle());
        if !at_hit && (seen != last_seen || step % rounds(211, 23) == 0) {
            last_seen = seen;
            followers.push(newcomer);
        }
        if thread.registers.sp() > entry && cycle.phase == Phase::Mutating {
            break;
        }

        let wanted = followers[0].tracker.traps(true).unwrap();
        if wanted != traps {
            traps = wanted;
            tracer.set_traps(&traps).unwrap();
        }
        let (stepped, hit) = tracer.step(thread.id).unwrap();
        (thread, at_hit) = (stepped, hit.is_some());
        for (index, follower) in followers.iter_mut().enumerate() {
            if hit.is_some_and(|hit| index == 0 || follower.tracker.traps(false).unwrap().contains(&hit)) {
                follower.tracker.hit(&thread).unwrap();
            }
        }
    }
    drop(tracer);

    let addresses: Vec<_> = subject.line().split(' ').map(tospace_testkit::unhex).collect();
    followers.iter().for_each(|follower| follower.check_outcome(&addresses));
    phases.dedup();
    assert_eq!(phases, [Phase::Analyzing, Phase::Reclaiming, Phase::Mutating]);
    use RefState::*;
    assert_eq!(followers[0].states, [Live, From, To, FromTo, Forwarder, Dead].into());
    assert!(followers[0].merged, "a copy was held before its forwarding word was written");
}

#[test]
fn a_semispace_collection() {
    let heap = r#"node(100, nil, nil); v = nodes(4); node(101, v, nil); v[0].next = v[3]; v[1].data = immortal("x")"#;
    step_through(&semispace(), &["--debug", "--heap", "8K", heap], "gc()");
}

#[test]
fn a_minor_collection() {
    let heap = "v = vector(4); minor(); node(100, nil, nil); node(101, v, nil); v[3] = node(3, nil, nil); \
                v[2] = node(2, v[3], v); v[1] = node(1, nil, 1.5); v[0] = node(0, nil, nil)";
    step_through(&generational(), &[heap], "minor()");
}

#[test]
fn a_major_collection_that_maps_the_old_space_anew() {
    let heap = "v = nodes(4); v[3] = node(100, nil, nil); minor(); v[3] = node(3, v[0], nil); node(101, v, nil)";
    step_through(&generational(), &[heap], "gc()");
}
