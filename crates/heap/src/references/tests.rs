//! The machine against a model heap, whose objects carry their identity.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tospace_protocol::ObjectStatus;

use super::*;
use crate::{Fate, HeapError, Step, TypeId};

const YOUNG: Generation = Generation(0);
const OLD: Generation = Generation(1);
const OLD_START: Address = Address(1 << 40);

fn generation(address: Address) -> Generation {
    if address < OLD_START { YOUNG } else { OLD }
}

/// A collector's batches so far. An address that has none is undecided.
#[derive(Default)]
struct Script(BTreeMap<Address, Fate>);

impl FateSource for Script {
    fn fates_of(&mut self, addresses: &[Address]) -> Result<Vec<Fate>, HeapError> {
        assert!(addresses.is_sorted());
        Ok(addresses.iter().map(|address| self.0.get(address).copied().unwrap_or(Fate::Undecided)).collect())
    }

    fn generations_of(&mut self, addresses: &[Address]) -> Result<Vec<Generation>, HeapError> {
        Ok(addresses.iter().copied().map(generation).collect())
    }
}

fn found(address: Address, role: Role, forwarded_to: Option<Address>) -> FoundObject {
    let object = Object { address, size: 16, type_id: TypeId(0) };
    FoundObject { object, role, forwarded_to, generation: generation(address) }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Expect {
    Object(usize),
    Forwarder(Address),
    Ended(ObjectStatus),
}

/// Young objects are copied in two moves, as real ones are: the bytes, then the forwarding word. A full collection
/// slides every survivor to the start of the old space, so addresses are reused.
struct Model {
    random: fastrand::Rng,
    /// By identity; `None` once dead.
    objects: Vec<Option<Address>>,
    next: [Address; 2],
    gc: u64,
    script: Script,
    machine: References,
    owners: [Owner; 2],
    handles: Vec<(Owner, HandleKey, Expect)>,
}

impl Model {
    fn allocate(&mut self, generation: Generation) -> Address {
        self.next[usize::from(generation.0)] += 16;
        self.next[usize::from(generation.0)]
    }

    fn living(&self, generations: Generations) -> Vec<(usize, Address)> {
        let living = self.objects.iter().enumerate().filter_map(|(id, address)| Some((id, (*address)?)));
        living.filter(|&(_, address)| generations.contains(generation(address))).collect()
    }

    fn steps(&mut self, steps: &[Step]) {
        self.machine.take_steps(steps, self.gc, &mut self.script);
        self.machine.check_invariants().unwrap();
    }

    fn maybe_hold(&mut self, found: FoundObject, expect: Expect) {
        if self.random.u8(..3) == 0 {
            let owner = self.owners[self.random.usize(..2)];
            let key = self.machine.hold(owner, found);
            match self.handles.iter().find(|handle| handle.1 == key) {
                Some(&held) => assert_eq!(held, (owner, key, expect), "one handle names two things"),
                None => self.handles.push((owner, key, expect)),
            }
            self.steps(&[Step::Decide]);
        }
        if !self.handles.is_empty() && self.random.u8(..8) == 0 {
            let (owner, key, _) = self.handles.swap_remove(self.random.usize(..self.handles.len()));
            self.machine.release(owner, key);
            assert_eq!(self.machine.get(owner, key), None);
        }
    }

    fn end_handles(&mut self, status: ObjectStatus, ends: impl Fn(&Self, Expect) -> bool) {
        for index in 0..self.handles.len() {
            if ends(self, self.handles[index].2) {
                self.handles[index].2 = Expect::Ended(status);
            }
        }
    }

    fn check(&self) {
        for &(owner, key, expect) in &self.handles {
            let held = self.machine.get(owner, key).unwrap();
            let expected = match expect {
                Expect::Object(id) => (ObjectStatus::Live, self.objects[id]),
                Expect::Forwarder(address) => (ObjectStatus::Forwarder, Some(address)),
                Expect::Ended(status) => (status, None),
            };
            assert_eq!((held.status, held.address), expected);
        }
    }

    fn mutate(&mut self) {
        for _ in 0..self.random.usize(..6) {
            let address = self.allocate(YOUNG);
            self.objects.push(Some(address));
        }
        for (id, address) in self.living(Generations::ALL) {
            self.maybe_hold(found(address, Role::Settled, None), Expect::Object(id));
        }
    }

    fn copy(&mut self, id: usize, old: Address) {
        let target = if self.random.bool() { YOUNG } else { OLD };
        let new = self.allocate(target);
        self.maybe_hold(found(new, Role::Copies, None), Expect::Object(id));
        self.maybe_hold(found(old, Role::Condemned, None), Expect::Object(id));
        self.script.0.insert(old, Fate::Moved(new));
        self.objects[id] = Some(new);
        if self.random.bool() {
            self.steps(&[Step::Decide]);
            self.check();
            self.maybe_hold(found(old, Role::Condemned, Some(new)), Expect::Forwarder(old));
            self.maybe_hold(found(new, Role::Copies, None), Expect::Object(id));
        }
    }

    fn collect_young(&mut self) {
        self.steps(&[Step::Condemn(Generations::only(YOUNG))]);
        let mut dead = Vec::new();
        for (id, old) in self.living(Generations::only(YOUNG)) {
            self.maybe_hold(found(old, Role::Condemned, None), Expect::Object(id));
            match self.random.u8(..5) {
                0 => dead.push(id),
                1 => drop(self.script.0.insert(old, Fate::Moved(old))),
                _ => self.copy(id, old),
            }
        }
        self.finish(&dead);
    }

    fn collect_full(&mut self) {
        self.steps(&[Step::Condemn(Generations::ALL)]);
        let (dead, survivors): (Vec<_>, Vec<_>) =
            self.living(Generations::ALL).into_iter().partition(|_| self.random.u8(..4) == 0);
        self.script.0.extend(dead.iter().map(|&(_, address)| (address, Fate::Dead)));
        self.steps(&[Step::Decide]);
        self.next[1] = OLD_START;
        for (id, old) in survivors {
            self.maybe_hold(found(old, Role::Condemned, None), Expect::Object(id));
            let new = self.allocate(OLD);
            self.script.0.insert(old, if new == old { Fate::Stays } else { Fate::WillMove(new) });
            self.objects[id] = Some(new);
        }
        self.steps(&[Step::Decide]);
        self.finish(&dead.iter().map(|&(id, _)| id).collect::<Vec<_>>());
    }

    fn finish(&mut self, dead: &[usize]) {
        self.steps(&[Step::Reclaim]);
        self.script.0.clear();
        dead.iter().for_each(|&id| self.objects[id] = None);
        self.end_handles(ObjectStatus::Dead, |_, expect| match expect {
            Expect::Object(id) => dead.contains(&id),
            Expect::Forwarder(_) => true,
            Expect::Ended(_) => false,
        });
    }

    fn miss_young(&mut self) {
        self.end_handles(ObjectStatus::Lost, |model, expect| {
            matches!(expect, Expect::Object(id) if model.objects[id].is_some_and(|it| generation(it) == YOUNG))
        });
        for (id, _) in self.living(Generations::only(YOUNG)) {
            self.objects[id] = Some(self.allocate(OLD));
        }
        self.steps(&[Step::Missed(Generations::only(YOUNG), "unseen".into())]);
    }

    /// A client that applies every notification ends with the same picture as one that asks.
    fn check_changes(&mut self, before: &[(HandleKey, Option<Address>)]) {
        let changes = self.machine.take_changes(&[]);
        for &(owner, key, _) in &self.handles {
            let Some(&(_, was)) = before.iter().find(|it| it.0 == key) else { continue };
            let held = self.machine.get(owner, key).unwrap();
            let expected = match (was, held.address) {
                (Some(from), Some(to)) if from != to => vec![Change::Moved { from, to }],
                (Some(_), None) if held.status == ObjectStatus::Dead => vec![Change::Died],
                (Some(_), None) => vec![Change::Lost],
                _ => vec![],
            };
            assert_eq!(
                changes.get(&owner).into_iter().flatten().filter(|it| it.0 == key).map(|it| it.1).collect::<Vec<_>>(),
                expected
            );
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 200, ..ProptestConfig::default() })]

    #[test]
    fn handles_agree_with_the_model(seed: u64, script in prop::collection::vec(0..8u8, 1..20)) {
        let mut model = Model {
            random: fastrand::Rng::with_seed(seed),
            objects: Vec::new(),
            next: [Address(0x1000), OLD_START],
            gc: 0,
            script: Script::default(),
            machine: References::default(),
            owners: [Owner::fresh(), Owner::fresh()],
            handles: Vec::new(),
        };
        for action in script {
            model.mutate();
            if action == 7 {
                // A late attach: the first that the new machine hears is of a collection under way.
                (model.machine, model.handles) = Default::default();
            }
            let address = |&(owner, key, _): &_| (key, model.machine.get(owner, key).unwrap().address);
            let before: Vec<_> = model.handles.iter().map(address).collect();
            model.gc += 1;
            match action {
                0 => model.miss_young(),
                1 | 2 => model.collect_full(),
                _ => model.collect_young(),
            }
            model.check();
            model.check_changes(&before);
        }
        model.owners.iter().for_each(|&owner| model.machine.release_all(owner));
        prop_assert_eq!(model.machine.mapped().count(), 0);
        prop_assert!(model.machine.held().is_empty());
    }
}

fn copy_once(machine: &mut References, gc: u64, from: Address, to: Address) {
    let mut script = Script([(from, Fate::Moved(to))].into());
    machine.take_steps(&[Step::Condemn(Generations::only(YOUNG)), Step::Reclaim], gc, &mut script);
}

#[test]
fn both_copies_of_an_object_merge_into_the_older_handle() {
    let (old, new, owner) = (Address(0x100), Address(0x200), Owner::fresh());
    for copy_first in [false, true] {
        let (mut machine, mut script) = (References::default(), Script::default());
        machine.take_steps(&[Step::Condemn(Generations::ALL)], 1, &mut script);
        let mut order = [found(old, Role::Condemned, None), found(new, Role::Copies, None)];
        order.rotate_left(copy_first.into());
        let [older, newer] = order.map(|found| machine.hold(owner, found));
        script.0.insert(old, Fate::Moved(new));
        machine.take_steps(&[Step::Decide], 1, &mut script);

        let held = machine.get(owner, older).unwrap();
        assert_eq!((held.state, held.address, held.forwarded_from), (RefState::FromTo, Some(new), Some(old)));
        assert_eq!(machine.get(owner, newer), Some(Held { same_as: Some(older), ..held }));
        assert_eq!(machine.mapped().count(), 1);
    }
}

#[test]
fn history_is_bounded_and_marks_what_it_forgot() {
    let (mut machine, owner) = (References::default(), Owner::fresh());
    let place = |gc: u64| Address(0x100 * (gc + 1));
    let key = machine.hold(owner, found(place(0), Role::Settled, None));
    (1..=40).for_each(|gc| copy_once(&mut machine, gc, place(gc - 1), place(gc)));

    let history: Vec<_> = machine.history(owner, key).unwrap().iter().map(|it| (it.gc, it.address, it.gap)).collect();
    assert_eq!(history, (25..=40).map(|gc| (gc, Some(place(gc)), gc == 25)).collect::<Vec<_>>());
    let occupants = machine.former_occupants(owner, &[place(24), place(30), place(39), place(40)], 0);
    let left_in = |left| FormerOccupant { key, offset: 0, size: 16, left };
    assert_eq!(occupants, [(place(30), left_in(31)), (place(39), left_in(40))].into_iter().collect());
}

#[test]
fn a_former_occupant_of_any_size_is_known_up_to_its_last_byte() {
    for size in [16, 18, 1020, 1024, 5 << 30] {
        let (mut machine, owner, old) = (References::default(), Owner::fresh(), Address(0x100));
        let mut object = found(old, Role::Settled, None);
        object.object.size = size;
        let key = machine.hold(owner, object);
        copy_once(&mut machine, 1, old, old + (8 << 30));
        let occupants = machine.former_occupants(owner, &[old - 1, old + size - 9, old + size - 8], 8);
        assert_eq!(
            Vec::from_iter(occupants),
            [(old + size - 9, FormerOccupant { key, offset: size - 9, size, left: 1 })]
        );
    }
}

#[test]
fn rolling_back_spares_a_handle_that_was_asked_for_again() {
    let (mut machine, owner) = (References::default(), Owner::fresh());
    let [old, new] = [0x100, 0x200].map(|address| found(Address(address), Role::Settled, None));
    machine.hold(owner, old);
    let before = machine.checkpoint();
    let keys = [old, new].map(|found| machine.hold(owner, found));
    machine.roll_back(owner, before);
    assert_eq!(keys.map(|key| machine.get(owner, key).is_some()), [true, false]);
}

#[test]
fn the_runtime_is_not_asked_about_an_object_that_nobody_holds() {
    struct Strict(Address);
    impl FateSource for Strict {
        fn fates_of(&mut self, addresses: &[Address]) -> Result<Vec<Fate>, HeapError> {
            assert_eq!(addresses, [self.0]);
            Ok(vec![Fate::Dead])
        }

        fn generations_of(&mut self, _: &[Address]) -> Result<Vec<Generation>, HeapError> {
            unreachable!("nothing survives")
        }
    }
    let (mut machine, owner) = (References::default(), Owner::fresh());
    let places = (1..=8).map(|index| Address(0x100 * index)).chain((1..=20).map(|index| OLD_START + 16 * index));
    let keys = Vec::from_iter(places.map(|address| machine.hold(owner, found(address, Role::Settled, None))));
    keys[1..8].iter().for_each(|&key| machine.release(owner, key));
    machine.take_steps(&[Step::Condemn(Generations::only(YOUNG)), Step::Reclaim], 1, &mut Strict(Address(0x100)));
    assert_eq!(machine.get(owner, keys[0]).unwrap().status, ObjectStatus::Dead);
}

#[test]
fn a_handle_is_good_only_for_its_owner_its_table_and_its_lifetime() {
    let (mut machine, owner, handle_format) = (References::default(), Owner::fresh(), HandleFormat { table: 2 });
    let released = machine.hold(owner, found(Address(0x100), Role::Settled, None));
    machine.release(owner, released);
    let key = machine.hold(owner, found(Address(0x200), Role::Settled, None));

    assert_eq!(handle_format.parse(&handle_format.format(key)), Some(key));
    assert_eq!(HandleFormat::default().parse(&handle_format.format(key)), None);
    assert_eq!(machine.get(Owner::fresh(), key), None);
    assert_eq!(machine.get(owner, handle_format.parse(&handle_format.format(released)).unwrap()), None);
}
