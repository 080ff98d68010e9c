//! What a runtime says about one still moment of its heap.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use tospace_job::Job;
use tospace_protocol::{Address, DumpFormat, Error, Field, Root};
use tospace_target::Memory;
pub use tospace_target::holding;

use crate::HeapError;
use crate::walk::{CONVINCING_RUN, Entry, Scanned, Window, scan_cells, scan_implied};

/// A heap that is standing still. Workers share it.
///
/// A *cell* is a run of bytes that parses as one thing: an object, a forwarder or filler. An object's *address* is
/// what the program's pointers decode to, which is [`Shape::header_before`] bytes into its cell.
pub trait HeapView: Send + Sync {
    fn memory(&self) -> &dyn Memory;

    fn shape(&self) -> Shape;

    /// In address order, and disjoint.
    fn spaces(&self) -> &[Space];

    /// Every run of cells, in address order and disjoint. What they leave out of a space is free, or dead if the space
    /// is [`Role::Vacated`].
    fn extents(&self) -> Result<&[Extent], HeapError>;

    /// One decoder for each worker, so that its caches need no lock. Even a question about one address makes one.
    fn decoder(&self) -> Box<dyn Decoder + '_>;

    /// Where a header word leads, if it has the form of a forwarding word and the address is in the word itself.
    fn forwarding_word(&self, _word: u64) -> Option<Address> {
        None
    }

    /// Where the bytes at a dead object's address lead, if they still look like a forwarder.
    fn stale_forwarding(&self, _object: Address) -> Option<Address> {
        None
    }

    /// Type names, and all that can be known without reading the target again. It outlives the pause.
    fn types(&self) -> Arc<dyn Types>;

    /// Fields or elements by index, and how many there are in all. The engine adds `type_name` and `text` to pointers.
    fn fields(&self, object: &Object, indices: Range<u64>) -> Result<(Vec<Field>, u64), HeapError>;

    /// A string, a boxed value or the like, as the runtime's language would print it, in about `limit` characters.
    fn text(&self, _object: &Object, _limit: usize) -> Result<Option<String>, HeapError> {
        Ok(None)
    }

    /// Every root that holds a pointer. The engine drops conservative ones that lead to no object.
    fn roots(&self) -> Result<RootSet, HeapError>;

    /// The collector's record of old-to-young pointers, if it keeps one and it should be whole at this moment.
    fn remembered(&self) -> Result<Option<Box<dyn Remembered + '_>>, HeapError> {
        Ok(None)
    }

    /// Writes the heap in a format that is this runtime's own, and says whether that took in all of it.
    /// `None` if the format is not its own.
    fn export(&self, _format: DumpFormat, _file: &File, _redact: bool, _job: &Job) -> Option<Result<bool, Error>> {
        None
    }

    /// Where the collector's own structures are.
    fn descriptors(&self) -> BTreeMap<String, Address>;

    /// What a reader must know about counts of this heap.
    fn notes(&self) -> Vec<String> {
        Vec::new()
    }
}

/// How all of a heap's cells and pointers are laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// Cell sizes are multiples of this power of two.
    pub alignment: u64,
    /// Bytes from a cell's start to its object's address.
    pub header_before: u64,
    /// The most bytes from a cell's start that a decoder looks at in its `head`.
    pub head_bytes: usize,
    pub pointers: Encoding,
    /// True if a pointer field may rightly point outside every space.
    pub foreign_pointers: bool,
}

/// How a slot holds a pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoding {
    /// Bytes in a slot: 4 or 8.
    pub width: u8,
    /// A slot holds a pointer if its bits under `tag_mask` equal `tag`, and the rest are not all zero.
    pub tag_mask: u64,
    pub tag: u64,
    pub shift: u8,
    pub base: u64,
}

impl Encoding {
    pub const PLAIN: Self = Self { width: 8, tag_mask: 0, tag: 0, shift: 0, base: 0 };

    /// The address that a slot holds; `None` for null or an immediate.
    #[inline]
    pub fn decode(&self, slot: u64) -> Option<Address> {
        let bits = slot & !self.tag_mask;
        (slot & self.tag_mask == self.tag && bits != 0).then(|| Address(self.base.wrapping_add(bits << self.shift)))
    }
}

/// A range of addresses that the collector manages. Several may share a name, as regions or chunks do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Space {
    pub name: Arc<str>,
    pub range: Range<Address>,
    /// The allocation mark.
    pub top: Address,
    /// Bytes in use.
    pub used: u64,
    pub role: Role,
}

/// What the collector is doing with a space or an extent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// No collection under way concerns it.
    Settled,
    /// The collection under way may move or free its objects. Forwarders lie here.
    Condemned,
    /// The collection under way copied its objects here, and nothing else is here.
    ///
    /// Each of them is counted at its forwarder, and this extent is left out, so a copy that is half made does no harm.
    /// Those forwarders must therefore lie in condemned extents, with their type and size. Copies that lie among older
    /// objects, or whose forwarders are gone, are `Settled`: they are counted, and their forwarders are not.
    Copies,
    /// From-space outside an analysis. It has no extents, and its memory is dead.
    Vacated,
}

/// Cells that follow each other with no gap, from the start of `range` to its end.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Extent {
    pub range: Range<Address>,
    pub role: Role,
    pub parse: Parse,
}

/// How far an extent's bytes can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parse {
    Whole,
    /// A thread allocates at its end, so its last cell may not have a header yet, or its fields their first values.
    OpenEnded,
    /// Its cells parse, but the collector is rewriting their pointers, for the reason given.
    Rewriting(&'static str),
    /// It cannot be parsed at this moment, for the reason given.
    Unknown(&'static str),
}

/// A small number for a type, dense from 0, which a scheme never reuses for another type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TypeId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Object {
    pub address: Address,
    /// Of the whole cell.
    pub size: u64,
    pub type_id: TypeId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cell {
    pub size: u64,
    pub kind: CellKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CellKind {
    Object(TypeId),
    /// The old copy of a moved object; [`Decoder::forwardee`] says where it went. An object that forwards to itself,
    /// or that is yet to be moved, is an `Object`.
    Forwarder(TypeId),
    /// Padding or a free block.
    Filler,
    /// An object that the collector has found dead and not yet swept. Its fields mean nothing.
    Garbage,
}

/// Bytes that are no cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BadCell {
    Header,
    Size,
    /// No damage: a thread of the collector has taken the header for a moment.
    Busy,
}

/// Pointer slots that follow each other in an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slots {
    /// From the object's address.
    pub offset: u64,
    pub count: u64,
    /// True if they do not keep their targets alive.
    pub weak: bool,
}

/// The bytes from a cell's start that [`Decoder::known_object`] is shown.
pub const KNOWN_HEAD: usize = 40;

/// Parses cells. `head` is the target's bytes from the cell's start: [`Shape::head_bytes`] of them at least, with zeros
/// past the extent's end. They are untrusted, and may not be a cell at all. A decoder may read the target on a miss in
/// its caches, but should remember a failure too.
///
/// The walker's loop is compiled into each implementation, so mark `cell` `#[inline]` and keep its usual path short.
pub trait Decoder {
    fn cell(&mut self, start: Address, head: &[u8]) -> Result<Cell, BadCell>;

    /// The type and size of a usual object, where the caches alone can tell, and stray bytes seldom pass for one.
    /// It must agree with [`Decoder::cell`], and the size must be aligned, above zero and below 2^56.
    ///
    /// With it the walker follows several runs of cells at once, and so hides the wait for each size. That pays if
    /// nearly every cell is answered here, with no branch on its type.
    #[inline]
    fn known_object(&self, _start: Address, _head: &[u8; KNOWN_HEAD]) -> Option<(TypeId, u64)> {
        None
    }

    /// The start of a cell at or shortly before `address`, in its extent, if the runtime's own tables know of one.
    fn cell_before(&self, _address: Address) -> Option<Address> {
        None
    }

    /// So many cells in a row are surely real ones. Past damage the walker resumes at such a run, so two faults that
    /// lie closer than this are taken for one.
    fn convincing_run(&self) -> usize {
        CONVINCING_RUN
    }

    /// So many at the start of such a run may be false ones that lead into the true cells. They are left unparsed.
    fn doubtful_cells(&self) -> usize {
        0
    }

    /// The address of the copy that a forwarder's cell leads to.
    fn forwardee(&mut self, start: Address, head: &[u8]) -> Option<Address>;

    /// Appends an object's pointer slots.
    fn slots(&mut self, object: &Object, head: &[u8], into: &mut Vec<Slots>);

    /// Whether all objects of a type have the same slots. The walker then asks for them once.
    fn has_fixed_slots(&mut self, _type_id: TypeId) -> bool {
        false
    }

    /// Appends the objects that this one keeps alive through no slot, as an instance does its class.
    fn implied(&mut self, _object: &Object, _head: &[u8], _into: &mut Vec<Address>) {}

    /// Whether a pointer may rightly lead to `pointer`, inside `object`.
    fn allows_interior(&mut self, _object: &Object, _pointer: Address) -> bool {
        false
    }

    /// The walker's inner loop, which is here so that it is compiled together with [`Decoder::cell`].
    fn scan_cells(&mut self, window: &Window, from: Address, until: Address, into: &mut [Entry]) -> Scanned {
        scan_cells(self, window, from, until, into)
    }

    /// [`implied`](Self::implied) for each entry, with its index. Leave it as it is.
    #[doc(hidden)]
    fn scan_implied(&mut self, window: &Window, entries: &[Entry], into: &mut Vec<(usize, Address)>) {
        scan_implied(self, window, entries, into);
    }
}

/// Names for the types that decoders have handed out.
pub trait Types: Send + Sync {
    fn name(&self, type_id: TypeId) -> Arc<str>;

    /// The field or element, as `[3]`, that covers an offset from an object's address.
    fn field_at(&self, object: &Object, offset: u64) -> Option<String>;

    /// What to call the links that [`Decoder::implied`] gives for an object.
    fn implied_name(&self, _object: &Object) -> &'static str {
        "<class>"
    }

    /// Every type that the runtime has, instances or none, if it can list them. Asked only when a search finds nothing.
    fn names(&self) -> Option<Vec<Arc<str>>> {
        None
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RootSet {
    pub roots: Vec<Root>,
    /// False if some kind of root could not be listed.
    pub complete: bool,
}

/// A card table or a remembered set.
pub trait Remembered: Sync {
    /// True if `slot` of `holder`, which points to `value`, must be on record and is not.
    /// It is not asked about pointers that stay within one extent.
    fn lacks(&self, holder: &Object, slot: Address, value: Address) -> bool;

    /// Why [`lacks`](Self::lacks) has let a pointer pass that it could not find on record, if it has.
    fn doubt(&self) -> Option<&HeapError> {
        None
    }
}

impl dyn HeapView + '_ {
    pub fn space_at(&self, address: Address) -> Option<&Space> {
        holding(self.spaces(), address, |space| &space.range)
    }

    /// The extents, unless the collector is rewriting the pointers in one.
    pub fn extents_with_pointers(&self) -> Result<&[Extent], HeapError> {
        let extents = self.extents()?;
        extents.iter().try_for_each(|extent| match extent.parse {
            Parse::Rewriting(why) => Err(HeapError::InCollection(why.into())),
            _ => Ok(()),
        })?;
        Ok(extents)
    }

    /// What a decoder is to be shown of one cell. It costs a read.
    pub(crate) fn head(&self, start: Address) -> Option<Vec<u8>> {
        let room = holding(self.extents().ok()?, start, |extent| &extent.range)?.range.end - start;
        let mut head = vec![0; self.shape().head_bytes];
        let length = head.len().min(room as usize);
        self.memory().read(start, &mut head[..length]).ok()?;
        Some(head)
    }
}
