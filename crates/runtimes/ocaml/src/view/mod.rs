//! An OCaml heap in one snapshot.

mod bigarrays;
pub mod decoder;
pub mod fields;
pub mod roots;
mod values;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use rustc_hash::{FxHashMap, FxHashSet};
use tospace_heap::{
    Encoding, Extent, Field, HeapError, HeapView, Object, OffHeap, Parse, Remembered, Role, RootSet, Scanner, Shape,
    Space, TypeId, Types,
};
use tospace_protocol::Phase;
use tospace_target::{Address, Mapping, Memory, Snapshot, Target, holding};

use self::decoder::Blocks;
use crate::collector::position::Stage;
use crate::layout::block::{self, Header, MOST_YOUNG_FIELDS, WORD, colour, tag};
use crate::layout::names;
use crate::layout::release::{v4, v5};
use crate::program::Program;
use crate::program::domain::{Domain, shares_collection};
use crate::program::major::{self, Kind, Part};
use crate::program::threads::{Activity, ThreadState};

/// What the threads and the collector are in the middle of.
#[derive(Default)]
pub struct GcState {
    pub has_heap: bool,
    pub states: Arc<[ThreadState]>,
    pub minor: Stage,
    pub compaction: Option<Phase>,
    /// True if the collection under way has changed nothing yet.
    pub untouched: bool,
    /// The colour of the dead, if the runtime does not call it that yet.
    pub dead_colour: Option<u64>,
}

/// Which blocks of the major heap have been found dead and not yet swept.
#[derive(Clone, Copy)]
pub struct Garbage {
    pub colour: u64,
    pub from: Address,
}

/// Where everything is.
#[derive(Default)]
pub struct Map {
    /// Those that hold cells, in address order.
    pub parts: Vec<Part>,
    spaces: Vec<Space>,
    extents: Vec<Extent>,
    /// Why the major heap could not be listed.
    error: Option<HeapError>,
}

pub struct View {
    pub program: Arc<Program>,
    snapshot: Arc<Snapshot>,
    pub gc_state: GcState,
    pub activity: Activity,
    pub domains: Vec<Domain>,
    pub garbage: Garbage,
    map: OnceLock<Map>,
    ephemerons: OnceLock<Result<FxHashSet<Address>, HeapError>>,
    exceptions: OnceLock<FxHashMap<Address, TypeId>>,
    mappings: OnceLock<Option<Vec<Mapping>>>,
}

impl View {
    pub fn new(program: &Program, gc_state: GcState, snapshot: &Arc<Snapshot>) -> Result<Self, HeapError> {
        let program = program.over(program.modules.over(snapshot));
        let nowhere = Address(u64::MAX);
        let garbage = match gc_state.dead_colour {
            _ if !gc_state.has_heap => Garbage { colour: colour::WHITE, from: nowhere },
            Some(colour) => Garbage { colour, from: Address::NULL },
            None if program.series.is_multicore() => {
                let colour = program.memory().u64(program.at("caml_global_heap_state")? + v5::GARBAGE)?;
                Garbage { colour, from: Address::NULL }
            }
            None => {
                let from = match program.read("caml_gc_phase")? as u32 {
                    v4::PHASE_CLEAN => Address::NULL,
                    v4::PHASE_SWEEP => Address(program.read("caml_gc_sweep_hp")?),
                    _ => nowhere,
                };
                Garbage { colour: colour::WHITE, from }
            }
        };
        Ok(Self {
            domains: if gc_state.has_heap { Domain::all(&program)? } else { Vec::new() },
            activity: Activity::of_all(&gc_state.states),
            program,
            snapshot: snapshot.clone(),
            gc_state,
            garbage,
            map: OnceLock::new(),
            ephemerons: OnceLock::new(),
            exceptions: OnceLock::new(),
            mappings: OnceLock::new(),
        })
    }

    pub fn map(&self) -> &Map {
        self.map.get_or_init(|| {
            let mut map = Map::default();
            if self.gc_state.has_heap {
                self.domains.iter().filter(|domain| domain.running).for_each(|domain| self.map_minor(domain, &mut map));
                map.error = self.map_static(&mut map).and_then(|()| self.map_major(&mut map)).err();
            }
            map.parts.sort_unstable_by_key(|part| part.range.start);
            map.spaces.sort_unstable_by_key(|space| space.range.start);
            match tospace_heap::vet_extents(&**self.program.modules.target(), std::mem::take(&mut map.extents)) {
                Ok(extents) => map.extents = extents,
                Err(error) => map.error = map.error.or(Some(error)),
            }
            map
        })
    }

    /// The part whose cells hold an address.
    pub fn part_at(&self, address: Address) -> Option<&Part> {
        holding(&self.map().parts, address, |part| &part.cells)
    }

    pub fn is_promoting(&self) -> bool {
        self.gc_state.minor == Stage::Tracing && !self.gc_state.untouched
    }

    pub fn is_compacting(&self) -> bool {
        self.gc_state.compaction.is_some() && !self.gc_state.untouched
            || self.activity.any(Activity::COMPACTING) && self.activity.any(Activity::CHANGING_MAJOR)
    }

    /// How far fields can be trusted in a space whose cells parse.
    fn fields_parse(&self, old: bool) -> Parse {
        match () {
            () if self.is_compacting() => Parse::Rewriting("the compactor is rewriting pointers"),
            () if old && self.is_promoting() => Parse::Rewriting("a minor collection is promoting blocks"),
            () if self.activity.any(Activity::INITIALIZING) => Parse::Rewriting("a thread is filling in a new block"),
            () => Parse::Whole,
        }
    }

    fn map_minor(&self, domain: &Domain, map: &mut Map) {
        let range = domain.minor_heap();
        let running = self.gc_state.states.iter().filter_map(|state| state.running.as_ref());
        let in_register = running.filter(|it| it.state == domain.address).find_map(|it| it.young_ptr);
        let mut top = in_register.unwrap_or(domain.young_ptr());
        let (role, mut parse) = match self.gc_state.minor {
            Stage::Tracing => (Role::Condemned, self.fields_parse(false)),
            Stage::Traced => (Role::Vacated, Parse::Whole),
            Stage::Ended => (Role::Settled, self.fields_parse(false)),
        };
        // A domain that has done its share forgets how full it was, while others still read its blocks.
        let forgotten = self.is_promoting() && top == range.end && shares_collection(&self.program) != Ok(false);
        if role == Role::Vacated {
            top = range.end;
        } else if forgotten || self.activity.any(Activity::CHANGING_MINOR) || !(range.start..=range.end).contains(&top)
        {
            parse = Parse::Unknown("a thread is in the middle of making or moving a young block");
        }
        let top = top.max(range.start).min(domain.ceiling);
        let mut cells = if matches!(parse, Parse::Unknown(_)) { range.start } else { top }..domain.ceiling;
        map.parts.push(Part { kind: Kind::Minor, range: range.clone(), cells: cells.clone() });
        if parse == Parse::Whole && self.activity.any(Activity::RUNNING_C) && in_register.is_none() && !cells.is_empty()
        {
            let fields = self.memory().u64(top).map_or(0, |header| Header(header).fields().min(MOST_YOUNG_FIELDS));
            cells.start = cells.end.min(top + (fields + 1) * WORD);
            map.extents.push(Extent { range: top..cells.start, role, parse: Parse::OpenEnded });
        }
        map.extents.push(Extent { range: cells, role, parse });
        let name = match domain.word(v5::ID) as u32 {
            id if self.program.series.is_multicore() && id != 0 => format!("minor {id}").into(),
            _ => "minor".into(),
        };
        map.spaces.push(Space { name, top, used: domain.ceiling - top, range, role });
    }

    fn map_static(&self, map: &mut Map) -> Result<(), HeapError> {
        let (runs, role, parse) = (&self.program.image()?.data, Role::Settled, self.fields_parse(true));
        let (Some(first), Some(last)) = (runs.first(), runs.last()) else { return Ok(()) };
        let (range, used) = (first.start..last.end, runs.iter().map(|run| run.end - run.start).sum());
        map.extents.extend(runs.iter().map(|run| Extent { range: run.clone(), role, parse }));
        map.parts.extend(runs.iter().map(|run| Part::filled(Kind::Static, run.clone())));
        map.spaces.push(Space { name: "static".into(), top: range.end, range, used, role });
        Ok(())
    }

    fn map_major(&self, map: &mut Map) -> Result<(), HeapError> {
        let role = if self.gc_state.compaction == Some(Phase::Analyzing) { Role::Condemned } else { Role::Settled };
        let parse = match () {
            () if self.is_compacting() => Parse::Unknown("the heap is being compacted"),
            () if self.activity.any(Activity::CHANGING_MAJOR) => {
                Parse::Unknown("a thread is changing the major heap's shape")
            }
            () => self.fields_parse(true),
        };
        let mut parts = major::parts(&self.program, &self.domains)?;
        parts.sort_unstable_by_key(|part| part.range.start);
        // A pool that is moving from one list to another may be on both.
        parts.dedup_by_key(|part| part.range.start);
        if let Some(pair) =
            parts.windows(2).find(|pair| !(pair[0].range.start..=pair[1].range.start).contains(&pair[0].range.end))
        {
            let what = "a part of the major heap has an impossible size".into();
            return Err(HeapError::Damaged { address: pair[0].range.start, what });
        }
        let share = major::share_in_use(&self.program, &self.domains).unwrap_or(1.0);
        let (major, large): (Arc<str>, Arc<str>) = ("major".into(), "large".into());
        for run in parts.chunk_by(|one, next| one.range.end == next.range.start) {
            let range = run[0].range.start..run[run.len() - 1].range.end;
            let (name, share) = if run[0].kind == Kind::Large { (large.clone(), 1.0) } else { (major.clone(), share) };
            let used = (run.iter().map(|part| part.cells.end - part.cells.start).sum::<u64>() as f64 * share) as u64;
            map.spaces.push(Space { name, top: range.end, range, used, role });
        }
        parts.retain(|part| part.kind != Kind::FreePool);
        map.extents.extend(parts.iter().map(|part| Extent { range: part.cells.clone(), role, parse }));
        map.parts.append(&mut parts);
        Ok(())
    }

    fn mappings(&self) -> Option<&[Mapping]> {
        self.mappings.get_or_init(|| self.snapshot.mappings().ok()).as_deref()
    }

    pub fn ephemerons(&self) -> Result<&FxHashSet<Address>, &HeapError> {
        self.ephemerons.get_or_init(|| roots::ephemerons(self)).as_ref()
    }

    /// The constructors of the exceptions that modules declare, each with the type of the values that it makes.
    pub fn exceptions(&self) -> &FxHashMap<Address, TypeId> {
        self.exceptions.get_or_init(|| decoder::exceptions(self).unwrap_or_default())
    }
}

struct RefTables {
    slots: FxHashSet<u64>,
    minor_heaps: Vec<Range<Address>>,
    /// The collector scans static blocks that can point to young ones as roots.
    statics: Range<Address>,
}

impl Remembered for RefTables {
    fn lacks(&self, holder: &Object, slot: Address, value: Address) -> bool {
        let young = |address| self.minor_heaps.iter().any(|heap| heap.contains(&address));
        let recorded_otherwise = || self.statics.contains(&slot) || holder.type_id == names::EPHEMERON;
        young(value) && !young(slot) && !recorded_otherwise() && !self.slots.contains(&slot.0)
    }
}

impl HeapView for View {
    fn memory(&self) -> &dyn Memory {
        self.snapshot.uncached()
    }

    fn shape(&self) -> Shape {
        let pointers = Encoding { tag_mask: 1, ..Encoding::PLAIN };
        Shape {
            alignment: WORD,
            header_before: WORD,
            head_bytes: decoder::HEAD,
            pointers,
            decodes_slots: false,
            foreign_pointers: true,
        }
    }

    fn spaces(&self) -> &[Space] {
        &self.map().spaces
    }

    fn extents(&self) -> Result<&[Extent], HeapError> {
        match &self.map().error {
            Some(_) if self.is_compacting() => Err(HeapError::InCollection("the heap is being compacted".into())),
            Some(error) => Err(error.clone()),
            None => Ok(&self.map().extents),
        }
    }

    fn decoder(&self) -> Box<dyn Scanner + '_> {
        Box::new(Blocks::new(self))
    }

    /// OCaml 4 allows any pointer outside its heap. OCaml 5 reads the header, which must be one that is never marked.
    fn allows_foreign(&self, pointer: Address) -> bool {
        let (program, memory) = (&self.program, self.program.memory());
        if !program.series.is_multicore() || program.read("caml_ephe_none") == Ok(pointer.0) {
            return true;
        }
        match memory.u64(pointer - WORD).map(Header) {
            _ if !pointer.0.is_multiple_of(WORD) => false,
            // A pool that is moving from one list to another may be on neither.
            Ok(header) => {
                header.colour() == colour::BLACK
                    || header.tag() == tag::INFIX
                    || self.activity.any(Activity::CHANGING_MAJOR.and(Activity::CHANGING_MINOR))
            }
            // A core may lack a page that the process had.
            Err(_) => {
                self.mappings().is_none_or(|all| Mapping::holding(all, pointer - WORD).is_some_and(|it| it.readable))
            }
        }
    }

    fn stale_forwarding(&self, object: Address) -> Option<Address> {
        self.domains.iter().find(|domain| domain.minor_heap().contains(&object))?;
        let head = self.memory().words(object - WORD, 2).ok().filter(|head| head[0] == 0)?;
        block::pointer(head[1]).filter(|&to| self.part_at(to).is_some_and(|part| part.kind != Kind::Minor))
    }

    fn types(&self) -> Arc<dyn Types> {
        self.program.types.clone()
    }

    fn fields(&self, object: &Object, indices: Range<u64>) -> Result<(Vec<Field>, u64), HeapError> {
        fields::read(self, object, indices)
    }

    fn text(&self, object: &Object, limit: usize) -> Result<Option<String>, HeapError> {
        fields::text(self, object, limit)
    }

    fn libraries(&self) -> Option<Box<dyn tospace_heap::Libraries + '_>> {
        Some(Box::new(values::Values::new(self)))
    }

    fn untyped_collections(&self) -> Option<Box<dyn tospace_heap::UntypedCollections + '_>> {
        Some(Box::new(crate::collections::Collections::new(self.memory())))
    }

    fn off_heap(&self) -> Option<Box<dyn OffHeap + '_>> {
        Some(Box::new(bigarrays::Bigarrays(self)))
    }

    fn roots(&self) -> Result<RootSet, HeapError> {
        if self.is_compacting() {
            return Err(HeapError::InCollection("the compactor is rewriting the roots".into()));
        }
        roots::all(self)
    }

    fn remembered(&self) -> Result<Option<Box<dyn Remembered + '_>>, HeapError> {
        if self.is_promoting() || self.activity.any(Activity::STORING) {
            return Ok(None);
        }
        let mut tables =
            RefTables { slots: FxHashSet::default(), minor_heaps: Vec::new(), statics: self.program.module.range() };
        for domain in self.domains.iter().filter(|domain| domain.running) {
            tables.slots.extend(domain.remembered(self.memory())?);
            tables.minor_heaps.push(domain.minor_heap());
        }
        Ok(Some(Box::new(tables)))
    }

    fn descriptors(&self) -> BTreeMap<String, Address> {
        let names = ["caml_globals", "caml_global_roots", "caml_heap_start", "all_domains", "pool_freelist"];
        let named = names.into_iter().filter_map(|name| Some((name.to_owned(), self.program.find(name)?)));
        let states = self.domains.iter().enumerate().map(|(index, it)| (format!("Caml_state {index}"), it.address));
        named.chain(states).collect()
    }

    fn notes(&self) -> Vec<String> {
        vec!["OCaml keeps no names for records, tuples and variants, which are counted by tag and size.".into()]
    }
}
