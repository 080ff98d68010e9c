//! What a collection did to an address, read at the breakpoint that can tell.

use rustc_hash::FxHashMap;
use tospace_heap::{Fate, Generation, Generations, HeapError};
use tospace_target::Address;

use crate::heap::{Age, Page, age, page_of};
use crate::layout::Kind;
use crate::objects::Objects;

/// Backing stores are generations of their own, since they alone can move with no collection.
const YOUNG_OBJECTS: Generation = Generation(0);
const YOUNG_STORES: Generation = Generation(1);
const OLD_OBJECTS: Generation = Generation(2);
const OLD_STORES: Generation = Generation(3);
const READ_ONLY: Generation = Generation(4);
pub const YOUNG: Generations = Generations::only(YOUNG_OBJECTS).with(YOUNG_STORES);
pub const STORES: Generations = Generations::only(YOUNG_STORES).with(OLD_STORES);
pub const COLLECTED: Generations = YOUNG.with(OLD_OBJECTS).with(OLD_STORES);

/// What has just happened to one heap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Scavenged,
    Marked,
    Evacuated,
    /// A backing store is about to lose its first elements.
    LeftTrim {
        from: Address,
        to: Address,
    },
    /// The worker has ended.
    TornDown,
}

impl Event {
    pub fn condemns(self) -> Generations {
        match self {
            Self::Scavenged => YOUNG,
            Self::LeftTrim { .. } => STORES,
            _ => COLLECTED,
        }
    }
}

/// The `Heap` of each page in which an object has been held. Other isolates run on during a breakpoint, and a worker's
/// pages are gone when its end is noticed, so the pages themselves cannot be asked.
#[derive(Default)]
pub struct Owners(FxHashMap<Address, Address>);

impl Owners {
    /// `events` are by `Heap`. An object of any other stays.
    pub fn fates(
        &self,
        objects: &Objects,
        events: &[(Address, Event)],
        addresses: &[Address],
    ) -> Result<Vec<Fate>, HeapError> {
        let (binary, memory) = (&*objects.layout.binary, objects.memory);
        let (mut fates, mut forwardable) = (vec![Fate::Stays; addresses.len()], Vec::new());
        let mut first = 0;
        for run in addresses.chunk_by(|one, next| page_of(*one) == page_of(*next)) {
            let indices = first..first + run.len();
            first = indices.end;
            let owner = self.0.get(&page_of(run[0]));
            match events.iter().find(|(heap, _)| Some(heap) == owner).map(|(_, event)| *event) {
                Some(Event::Scavenged) if age(binary, memory, run[0])? == Age::From => {
                    fates[indices.clone()].fill(Fate::Dead);
                    forwardable.extend(indices);
                }
                Some(Event::Evacuated) => forwardable.extend(indices),
                Some(Event::Marked) => {
                    let marks = Page::around(binary, memory, run[0])?.marks(memory)?;
                    indices
                        .filter(|&index| !marks.is_marked(addresses[index]))
                        .for_each(|index| fates[index] = Fate::Dead);
                }
                Some(Event::LeftTrim { from, to }) => {
                    indices.filter(|&index| addresses[index] == from).for_each(|index| fates[index] = Fate::Moved(to))
                }
                Some(Event::TornDown) => fates[indices].fill(Fate::Dead),
                Some(Event::Scavenged) | None => {}
            }
        }
        // A forwarding word is an address with no tag. A young large object forwards to itself.
        let words = memory.words_at(&Vec::from_iter(forwardable.iter().map(|&index| addresses[index])))?;
        forwardable
            .into_iter()
            .zip(words)
            .filter(|(_, word)| word % 2 == 0)
            .for_each(|(index, word)| fates[index] = Fate::Moved(Address(word)));
        Ok(fates)
    }

    /// Also notes whose pages the addresses are in, and shows `each_heap` those.
    pub fn generations(
        &mut self,
        objects: &Objects,
        events: &[(Address, Event)],
        addresses: &[Address],
        mut each_heap: impl FnMut(Address),
    ) -> Result<Vec<Generation>, HeapError> {
        let (binary, memory) = (&*objects.layout.binary, objects.memory);
        let (mut generations, mut stores) = (Vec::with_capacity(addresses.len()), FxHashMap::default());
        let maps = memory.words_at(addresses)?;
        for run in addresses.chunk_by(|one, next| page_of(*one) == page_of(*next)) {
            let heap = Page::around(binary, memory, run[0])?.heap;
            let is_young = age(binary, memory, run[0])? != Age::Old;
            self.0.insert(page_of(run[0]), heap);
            each_heap(heap);
            for &address in run {
                // A large object that forwards to itself has no map for now, and may be a store.
                let map = maps[generations.len()];
                let is_trimmed =
                    events.iter().any(|(_, event)| matches!(event, Event::LeftTrim { to, .. } if *to == address));
                let kind_is_store = || {
                    objects
                        .with_map(address, map)
                        .map_or(true, |it| matches!(it.kind(), Kind::FixedArray | Kind::FixedDoubleArray))
                };
                generations.push(match (is_young, is_trimmed || *stores.entry(map).or_insert_with(kind_is_store)) {
                    _ if heap.is_null() => READ_ONLY,
                    (true, false) => YOUNG_OBJECTS,
                    (true, true) => YOUNG_STORES,
                    (false, false) => OLD_OBJECTS,
                    (false, true) => OLD_STORES,
                });
            }
        }
        Ok(generations)
    }
}
