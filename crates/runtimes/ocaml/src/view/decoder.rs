//! Parsing blocks, and telling what each is.

use rustc_hash::FxHashMap;
use tospace_heap::{BadCell, Cell, CellKind, Decoder, EdgeKind, HeapError, HeapView, Object, Slots, TypeId, WalkHints};
use tospace_target::{Address, PageCache};

use super::View;
use super::fields;
use super::roots;
use crate::layout::block::{self, Header, MOST_YOUNG_FIELDS, WORD, colour, tag};
use crate::layout::names;
use crate::program::frames;
use crate::program::major::{Kind, Part};

/// A header and three fields, which reach to the code of a closure of several arguments.
pub const HEAD: usize = 4 * WORD as usize;
/// The header that a domain leaves in a young block while it writes the address of the copy.
const BEING_FORWARDED: u64 = 0x100;
const LONGEST_NAME: usize = 200;
/// An ephemeron's fields are its link, its data and its keys.
const EPHEMERON_DATA: u64 = WORD;

pub struct Blocks<'a> {
    view: &'a View,
    /// Where the last cell was.
    part: Part,
    multicore: bool,
    exceptions: Option<&'a FxHashMap<Address, TypeId>>,
    /// By tag, and by the word that tells the types of that tag apart.
    known: FxHashMap<(u8, u64), TypeId>,
    pages: PageCache<'a>,
}

impl<'a> Blocks<'a> {
    pub fn new(view: &'a View) -> Self {
        Self {
            view,
            part: Part::filled(Kind::Static, Address::NULL..Address::NULL),
            multicore: view.program.series.is_multicore(),
            exceptions: None,
            known: FxHashMap::default(),
            pages: PageCache::new(view.memory()),
        }
    }

    #[inline]
    fn object(&mut self, start: Address, header: Header, head: &[u8]) -> Result<Cell, BadCell> {
        let first = block::word(head, 1);
        // A module's block may start with an exception that it declares.
        let raised = block::pointer(first).filter(|_| header.tag() == 0 && header.fields() > 1);
        let exception = raised.filter(|_| self.part.kind != Kind::Static).and_then(|constructor| {
            self.exceptions.get_or_insert_with(|| self.view.exceptions()).get(&constructor).copied()
        });
        let type_id = match exception.or(names::small_block(header)) {
            Some(type_id) => type_id,
            None => self.type_of(start + WORD, header, head)?,
        };
        Ok(Cell { size: header.bytes(), kind: CellKind::Object(type_id) })
    }

    fn type_of(&mut self, address: Address, header: Header, head: &[u8]) -> Result<TypeId, BadCell> {
        let (program, first) = (&self.view.program, block::word(head, 1));
        let key = match header.tag() {
            tag::STRING => return Ok(names::STRING),
            tag::FLOAT => return Ok(names::FLOAT),
            tag::FLOAT_ARRAY => return Ok(names::FLOAT_ARRAY),
            tag::LAZY => return Ok(names::LAZY),
            tag::FORWARD => return Ok(names::FORCED_LAZY),
            tag::CONTINUATION if self.multicore => return Ok(names::CONTINUATION),
            tag::ABSTRACT if self.view.ephemerons().is_ok_and(|all| all.contains(&address)) => {
                return Ok(names::EPHEMERON);
            }
            tag::ABSTRACT => return Ok(names::ABSTRACT),
            tag::OBJECT if header.fields() != 2 => return Ok(names::OBJECT),
            tag::INFIX => return Err(BadCell::Header),
            tag::OBJECT | tag::CUSTOM => first,
            // With more arguments than one, the first field is the code that takes them one at a time.
            tag::CLOSURE if matches!(block::word(head, 2) >> 56, 0 | 1) => first,
            tag::CLOSURE => block::word(head, 3),
            _ => header.fields(),
        };
        let name = || match header.tag() {
            tag::OBJECT => constructor_name(self.view, Address(key)),
            tag::CLOSURE => Some(qualified("closure", program.name_at(Address(key)))),
            tag::CUSTOM => Some(qualified("custom", fields::identifier(self.view.memory(), Address(key)))),
            other => Some(names::block_name(other.into(), key)),
        };
        let intern = || name().map_or(names::OBJECT, |name| program.types.id(&name));
        Ok(*self.known.entry((header.tag(), key)).or_insert_with(intern))
    }

    /// A forwarder has lost its header, so its size and type are those of its copy.
    #[cold]
    fn forwarder(&mut self, head: &[u8]) -> Result<Cell, BadCell> {
        let copy = block::pointer(block::word(head, 1)).filter(|_| self.view.is_promoting());
        let copy = copy.filter(|&copy| self.view.part_at(copy).is_none_or(|part| part.kind != Kind::Minor));
        let start = copy.ok_or(BadCell::Header)? - WORD;
        let header = self.pages.word(start).map_err(|_| BadCell::Header)?;
        let first = self.pages.word(start + WORD).map_err(|_| BadCell::Header)?;
        // Until the copy is finished, only the old place has the later fields.
        let head = [header, first, block::word(head, 2), block::word(head, 3)].map(u64::to_le_bytes);
        match self.young(start, Header(header & !colour::BLACK), head.as_flattened())? {
            Cell { size, kind: CellKind::Object(type_id) } => Ok(Cell { size, kind: CellKind::Forwarder(type_id) }),
            _ => Err(BadCell::Header),
        }
    }

    #[inline]
    fn young(&mut self, start: Address, header: Header, head: &[u8]) -> Result<Cell, BadCell> {
        match header.fields() {
            _ if header.colour() != colour::WHITE => Err(BadCell::Header),
            1..=MOST_YOUNG_FIELDS => self.object(start, header, head),
            // What truncation leaves over.
            0 if header.tag() == tag::ABSTRACT => Ok(filler(WORD)),
            _ => Err(BadCell::Size),
        }
    }

    #[inline]
    fn old(&mut self, start: Address, header: Header, head: &[u8]) -> Result<Cell, BadCell> {
        let garbage = self.view.garbage;
        if header.colour() == garbage.colour && start >= garbage.from {
            return Ok(Cell { size: header.bytes(), kind: CellKind::Garbage });
        }
        self.object(start, header, head)
    }
}

fn filler(size: u64) -> Cell {
    Cell { size, kind: CellKind::Filler }
}

fn qualified(kind: &str, name: Option<String>) -> String {
    name.map_or_else(|| kind.to_owned(), |name| format!("{kind} {name}"))
}

/// The type of an exception's constructor, from its first field. An object has its table of methods there instead.
fn constructor_name(view: &View, first: Address) -> Option<String> {
    let header = Header(view.memory().u64(first - WORD).ok()?);
    let name = (header.tag() == tag::STRING).then(|| view.memory().c_string(first, LONGEST_NAME).ok())??;
    Some(qualified("exception", Some(name)))
}

/// Finds the constructors among the global values, and among the predefined ones, which come first in static data.
pub fn exceptions(view: &View) -> Result<FxHashMap<Address, TypeId>, HeapError> {
    const PREDEFINED: [&str; 6] = [
        "caml_exn_Sys_error",
        "caml_exn_Failure",
        "caml_exn_Invalid_argument",
        "caml_exn_Match_failure",
        "caml_exn_Assert_failure",
        "caml_exn_Undefined_recursive_module",
    ];
    let (program, mut pages) = (&view.program, PageCache::new(view.memory()));
    let mut values: Vec<_> = PREDEFINED.into_iter().filter_map(|name| program.find(name)).collect();
    for &global in &program.image()?.globals {
        values.extend(roots::fields_of(view.memory(), global)?.into_iter().filter_map(block::pointer));
    }
    values.sort_unstable();
    let constructor = |value: Address| {
        let header = Header(pages.word(value - WORD).ok()?);
        let name = (header.tag() == tag::OBJECT && header.fields() == 2).then(|| pages.pointer(value).ok())??;
        Some((value, program.types.id(&format!("{} of _", constructor_name(view, name)?))))
    };
    Ok(values.into_iter().filter_map(constructor).collect())
}

/// Whether the collector takes the word at `slot` of an object for a value.
pub fn holds_value(view: &dyn HeapView, object: &Object, slot: Address) -> bool {
    let word = |address| view.memory().u64(address).unwrap_or(0);
    let first = Header(word(object.address - WORD)).first_value(word(object.address + WORD));
    slot >= object.address + first * WORD
}

impl Decoder for Blocks<'_> {
    #[inline]
    fn cell(&mut self, start: Address, head: &[u8]) -> Result<Cell, BadCell> {
        if !self.part.cells.contains(&start) {
            self.part = self.view.part_at(start).ok_or(BadCell::Header)?.clone();
        }
        let header = Header(block::word(head, 0));
        // Bytes that are no cell must not leave a type behind for each size that they seem to have.
        let fits = header.bytes() <= self.part.cells.end - start;
        match self.part.kind {
            Kind::Pool(cell) => match (start - self.part.cells.start) as u32 % cell as u32 {
                0 if header.0 == 0 => Ok(filler(cell)),
                0 if header.fields() == 0 || header.bytes() > cell => Err(BadCell::Size),
                0 => self.old(start, header, head),
                past => Ok(filler(cell - u64::from(past))),
            },
            // A module's data ends with the addresses of the C functions that it declares.
            Kind::Static if header.colour() != colour::BLACK || !fits => Ok(filler(WORD)),
            _ if !fits => Err(BadCell::Size),
            Kind::Chunk if header.colour() == colour::BLUE || header.fields() == 0 => Ok(filler(header.bytes())),
            Kind::Minor if header.0 == 0 => self.forwarder(head),
            Kind::Minor if header.0 == BEING_FORWARDED && self.view.is_promoting() => Err(BadCell::Busy),
            Kind::Minor => self.young(start, header, head),
            Kind::Static => self.object(start, header, head),
            Kind::Chunk | Kind::Large | Kind::FreePool => self.old(start, header, head),
        }
    }

    fn forwardee(&mut self, _start: Address, head: &[u8]) -> Option<Address> {
        block::pointer(block::word(head, 1))
    }

    #[inline]
    fn slots(&mut self, object: &Object, head: &[u8], into: &mut Vec<Slots>) -> Result<(), HeapError> {
        let header = Header(block::word(head, 0));
        let first = header.first_value(block::word(head, 2));
        if first < header.fields() {
            into.push(Slots::strong(first * WORD, header.fields() - first));
        } else if object.type_id == names::EPHEMERON {
            let keys = header.fields().saturating_sub(2);
            let kind = EdgeKind::Ephemeron { first_key: 1, keys: keys.try_into().unwrap_or(u32::MAX) };
            into.push(Slots { offset: EPHEMERON_DATA, count: 1, kind });
            into.push(Slots { offset: EPHEMERON_DATA + WORD, count: keys, kind: EdgeKind::Weak });
        } else if object.type_id == names::ABSTRACT {
            // Only the runtime's lists tell an ephemeron from any other abstract block.
            self.view.ephemerons().map_err(Clone::clone)?;
        }
        Ok(())
    }

    fn implicit_references(&mut self, object: &Object, head: &[u8], into: &mut Vec<Address>) -> Result<(), HeapError> {
        if object.type_id != names::CONTINUATION {
            return Ok(());
        }
        let fiber = Address(block::word(head, 1) & !1);
        let mut walk = frames::Walk::new(&self.view.program, &mut self.pages);
        let outcome = walk.fibers(fiber, None, Address::NULL);
        into.extend(walk.slots.iter().map(|slot| slot.value));
        outcome
    }

    /// Functions that are defined together share a closure, in which each but the first has an infix header.
    fn allows_interior(&mut self, object: &Object, pointer: Address) -> bool {
        let mut header = |value: Address| self.pages.word(value - WORD).map(Header);
        let shared = header(object.address).is_ok_and(|it| it.tag() == tag::CLOSURE || it.0 == 0);
        let infix = |it: Header| it.tag() == tag::INFIX && it.fields() * WORD == pointer - object.address;
        shared && header(pointer).is_ok_and(infix)
    }
}

impl WalkHints for Blocks<'_> {
    /// An integer can pass for a header, whose block then leads on to a real one. In a pool only a cell's start can.
    fn doubtful_cells(&self) -> usize {
        if matches!(self.part.kind, Kind::Pool(_)) { 0 } else { 2 }
    }

    fn cell_before(&self, address: Address) -> Option<Address> {
        let Part { kind: Kind::Pool(cell), cells, .. } = self.view.part_at(address)? else { return None };
        Some(address - (address - cells.start) % cell)
    }
}
