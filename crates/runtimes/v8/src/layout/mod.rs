//! How one build of V8 lays out its isolates and objects, as derived from a heap of that build.

mod classes;
mod rule;
mod visitor;

use std::ops::Range;
use std::sync::Arc;

use parking_lot::RwLock;
use rustc_hash::FxHashMap;
use tospace_heap::{EdgeKind, HeapError, Slots};
use tospace_target::{Address, Memory};

pub use self::classes::{Class, Kind};
pub use self::rule::{Rule, Size};
pub use self::visitor::Body;
use crate::binary::Binary;
use crate::heap::{Isolate, IsolateOffsets};
use crate::interpreter::{Fault, Interpreter};

/// What V8 said of an object holds for another of its map if V8 read only this much, and that is the same.
const COMPARED_BYTES: usize = 40;
/// Answers that are kept of that kind.
const MOST_BODIES: usize = 1 << 16;
const HOLE_PAYLOAD: u64 = 64 << 10;

/// The bytes of a map that decide the layout of its objects: their size, where their properties start, their visitor
/// and their instance type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MapBits(u64);

impl MapBits {
    /// From a map's second word.
    pub fn new(word: u64) -> Self {
        Self(word & 0x0000_ffff_ff00_ffff)
    }

    pub fn instance_type(self) -> u16 {
        (self.0 >> 32) as u16
    }

    /// 0 if objects vary in size.
    pub fn instance_size(self) -> u64 {
        8 * (self.0 & 0xff)
    }

    pub fn properties_start(self) -> u64 {
        8 * (self.0 >> 8 & 0xff)
    }
}

/// V8's answers about objects whose maps have no rule.
#[derive(Default)]
struct Bodies {
    /// For each map, a bit for each byte of an object that V8 has ever read.
    read: FxHashMap<MapBits, u64>,
    known: FxHashMap<(MapBits, u64, [u8; COMPARED_BYTES]), Arc<Body>>,
}

impl Bodies {
    fn key(&self, bits: MapBits, head: &[u8]) -> (MapBits, u64, [u8; COMPARED_BYTES]) {
        let read = self.read.get(&bits).copied().unwrap_or(0);
        (bits, read, std::array::from_fn(|index| if read >> index & 1 == 0 { 0 } else { head[index] }))
    }
}

pub struct Layout {
    pub binary: Arc<Binary>,
    pub offsets: IsolateOffsets,
    /// By index in the table of roots.
    pub root_names: Vec<Box<str>>,
    classes: Vec<Class>,
    /// The indices of the roots that are holes with a payload.
    holes: Vec<u64>,
    rules: RwLock<FxHashMap<MapBits, Arc<Rule>>>,
    bodies: RwLock<Bodies>,
}

impl Layout {
    /// `None` if no isolate has a heap yet.
    pub fn derive(binary: &Arc<Binary>, memory: &dyn Memory, isolates: &[Address]) -> Result<Option<Self>, HeapError> {
        let table = &binary.root_names;
        let name = |pointer: u64| {
            let text = std::ffi::CStr::from_bytes_until_nul(binary.read_only(Address(pointer)));
            text.ok().and_then(|text| text.to_str().ok()).unwrap_or_default().into()
        };
        let count = ((table.end - table.start) / 8).min(4096) as usize;
        let root_names: Vec<Box<str>> = memory.words(table.start, count)?.into_iter().map(name).collect();
        let index = |name: &str| {
            let missing = || HeapError::Unsupported(format!("this build of V8 has no root named {name}"));
            root_names.iter().position(|root| &**root == name).ok_or_else(missing)
        };
        let (meta_map, script_list) = (index("meta_map")?, index("script_list")?);
        let derive =
            |&address| IsolateOffsets::find(binary, memory, address, meta_map, script_list).map(|it| (address, it));
        let Some((address, offsets)) = isolates.iter().find_map(derive) else { return Ok(None) };

        let roots = memory.words(Isolate::at(address, offsets).roots, count)?;
        let mut root_maps = Vec::new();
        for (name, &map) in root_names.iter().zip(&roots) {
            if let Some(class) = name.strip_suffix("_map").filter(|_| map % 8 == 1)
                && memory.u64(Address(map - 1))? == roots[meta_map]
            {
                root_maps.push((class, MapBits::new(memory.u64(Address(map) + 7)?).instance_type()));
            }
        }
        let classes = classes::classes(&binary.constants, &root_maps);
        let hole_map = index("hole_map").ok().filter(|_| binary.release.node >= 26).map(|index| roots[index]);
        let is_hole = |word: u64| word % 65536 == 65536 - 7 && memory.u64(Address(word - 1)).ok() == hole_map;
        let holes = (0..)
            .zip(&roots)
            .filter(|&(_, &word)| hole_map.is_some() && is_hole(word))
            .map(|(index, _)| index)
            .collect();
        Ok(Some(Self {
            binary: binary.clone(),
            offsets,
            root_names,
            classes,
            holes,
            rules: RwLock::default(),
            bodies: RwLock::default(),
        }))
    }

    pub fn class(&self, bits: MapBits) -> Option<&Class> {
        self.classes.get(usize::from(bits.instance_type()))
    }

    pub fn root(&self, memory: &dyn Memory, isolate: &Isolate, name: &str) -> Option<u64> {
        memory.u64(isolate.roots + 8 * self.root_names.iter().position(|root| &**root == name)? as u64).ok()
    }

    /// From Node 26 on, a hole is a map word and then 64 KiB that cannot be read, so that any use of one faults.
    pub fn hole_payloads(&self, memory: &dyn Memory, isolate: &Isolate) -> Vec<Range<Address>> {
        let hole = |&index: &u64| memory.pointer(isolate.roots + 8 * index).ok();
        let mut payloads =
            Vec::from_iter(self.holes.iter().filter_map(hole).map(|hole| hole + 7..hole + 7 + HOLE_PAYLOAD));
        payloads.sort_by_key(|payload| payload.start);
        payloads.dedup();
        payloads
    }

    /// From Node 24 on, functions have their code in this table, which is outside the heap.
    pub fn dispatch_table(&self, memory: &dyn Memory, isolate: &Isolate) -> Result<Address, HeapError> {
        let function =
            self.binary.functions.dispatch_table.ok_or_else(|| Fault::Call("a function with no symbol".into()));
        let table = function
            .and_then(|function| Interpreter::new(&self.binary.image, memory).call(function, &[isolate.address.0]));
        table.map(Address).map_err(|fault| fault.explain("find the dispatch table"))
    }

    /// False until the snapshot of a starting isolate has been deserialised.
    pub fn has_heap(&self, memory: &dyn Memory, isolate: &Isolate) -> bool {
        self.root(memory, isolate, "script_list").is_none_or(|list| list % 8 == 1)
    }

    /// The rule for the objects of a map, which is learned once.
    pub fn rule(&self, interpreter: &mut Interpreter, map: u64, bits: MapBits, kind: Kind) -> Arc<Rule> {
        if let Some(rule) = self.rules.read().get(&bits) {
            return rule.clone();
        }
        let mut rule =
            if kind == Kind::WasmObject { Rule::default() } else { rule::learn(&self.binary, interpreter, map) };
        if kind == Kind::Hole && !self.holes.is_empty() {
            rule.size = Some(Size::fixed(8));
        }
        if matches!(kind, Kind::SharedFunctionInfo | Kind::Function) {
            // V8 calls their code weak because it may flush it when it is old. Until then they keep it alive.
            rule.slots.iter_mut().flatten().for_each(|run: &mut Slots| run.kind = EdgeKind::Strong);
        }
        self.rules.write().entry(bits).or_insert(Arc::new(rule)).clone()
    }

    /// The size of one object that has no rule, and its slots too unless it is machine code.
    pub fn body(
        &self,
        interpreter: &mut Interpreter,
        object: Address,
        head: &[u8],
        bits: MapBits,
        kind: Kind,
    ) -> Result<Arc<Body>, HeapError> {
        let bodies = self.bodies.read();
        if let Some(body) = bodies.known.get(&bodies.key(bits, head)) {
            return Ok(body.clone());
        }
        drop(bodies);
        let (binary, map) = (&*self.binary, u64::from_le_bytes(head.as_chunks().0[0]));
        let body = match kind {
            Kind::InstructionStream => {
                visitor::size(binary, interpreter, object, map).map(|size| Body { size, ..Body::default() })
            }
            _ => visitor::body(binary, interpreter, object, map),
        };
        let body = Arc::new(body.map_err(|fault| fault.explain(&format!("lay out the object at {object}")))?);
        let read = visitor::fields_read(interpreter);
        // Node 20 keeps the size of machine code in another object.
        let reads_others = kind == Kind::WasmObject || kind == Kind::InstructionStream && binary.release.node == 20;
        if !reads_others && read.iter().all(|field| field.end <= COMPARED_BYTES as u64) {
            let mut bodies = self.bodies.write();
            *bodies.read.entry(bits).or_default() |= read.into_iter().flatten().fold(0, |bits, byte| bits | 1 << byte);
            if bodies.known.len() == MOST_BODIES {
                bodies.known.clear();
            }
            let key = bodies.key(bits, head);
            bodies.known.insert(key, body.clone());
        }
        Ok(body)
    }
}
