//! What a runtime says about its heap in one snapshot.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use tospace_job::Job;
use tospace_protocol::{
    Address, Completeness, DumpFormat, Error, HeapInfo, NativeLocation, Root, ThreadDetail, Threads,
};
use tospace_target::Memory;
pub use tospace_target::holding;

use crate::{Field, HeapError, Libraries, Object, OffHeap, Scanner, TypeId};

/// The heap in one [`Snapshot`](tospace_target::Snapshot), through which alone it reads. Workers share it.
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

    /// True if, until the next collection starts, the cells of each [`Parse::Whole`] extent keep their place, size and
    /// [`TypeId`]. They may then be counted through this view after the target has been resumed.
    fn has_stable_cells(&self) -> bool {
        false
    }

    /// The addresses that the runtime has set aside for the heap, if they are one range that it never moves.
    fn reservation(&self) -> Option<Reservation> {
        None
    }

    /// The most bytes that the runtime lets the heap take, if that is known.
    fn limit(&self) -> Option<u64> {
        None
    }

    /// One decoder for each worker, so that its caches need no lock. Even a question about one address makes one.
    fn decoder(&self) -> Box<dyn Scanner + '_>;

    /// What every answer about this heap lacks, whichever part of it is read.
    fn completeness(&self) -> Completeness {
        Completeness::COMPLETE
    }

    /// The objects and bytes of each type, by its number, if they are known without a walk.
    fn totals(&self) -> Option<&[(u64, u64)]> {
        None
    }

    /// Whether a thread may have taken the memory at `cell`, in a [`Parse::OpenEnded`] extent, and not yet written a
    /// header there. If not, a missing header is damage.
    fn may_be_allocating(&self, _cell: Address) -> bool {
        true
    }

    /// Under [`Shape::foreign_pointers`]: whether this pointer, which leads outside every space, is one that may.
    fn allows_foreign(&self, _pointer: Address) -> bool {
        true
    }

    /// Where a header word leads, if it has the form of a forwarding word and the address is in the word itself.
    fn forwarding_word(&self, _word: u64) -> Option<Address> {
        None
    }

    /// Where a word leads, if it is a pointer in a form that no address has, such as a coloured one.
    fn decode_pointer(&self, _word: u64) -> Option<Address> {
        None
    }

    /// Whether the collector runs beside the program, and may move objects before the count of collections changes.
    fn is_relocating(&self) -> bool {
        false
    }

    /// For a collector that keeps no count of its collections: a hash that a collection changes.
    fn fingerprint(&self) -> Option<u64> {
        None
    }

    /// Where the bytes at a dead object's address lead, if they still look like a forwarder.
    fn stale_forwarding(&self, _object: Address) -> Option<Address> {
        None
    }

    /// Type names, and all that can be known without reading the target again. It outlives the snapshot.
    fn types(&self) -> Arc<dyn Types>;

    /// Fields or elements by index, and how many there are in all. The engine adds `type_name` and `text` to pointers.
    fn fields(&self, object: &Object, indices: Range<u64>) -> Result<(Vec<Field>, u64), HeapError>;

    /// A string, a boxed value or the like, as the runtime's language would print it, in about `limit` characters.
    fn text(&self, _object: &Object, _limit: usize) -> Result<Option<String>, HeapError> {
        Ok(None)
    }

    /// What the runtime's libraries mean, if it knows. One for each worker.
    fn libraries(&self) -> Option<Box<dyn Libraries + '_>> {
        None
    }

    /// The same for collections that have no type of their own. One for each worker.
    fn untyped_collections(&self) -> Option<Box<dyn crate::UntypedCollections + '_>> {
        None
    }

    /// Which objects own native memory, if the runtime knows.
    fn off_heap(&self) -> Option<Box<dyn OffHeap + '_>> {
        None
    }

    /// For each address outside the heap, the handle that it is, if native code refers to objects through such.
    fn handles_at(&self, addresses: &[Address]) -> Result<Vec<Option<NativeLocation>>, HeapError> {
        Ok(vec![None; addresses.len()])
    }

    /// Every root that holds a pointer. The engine drops conservative ones that lead to no object.
    fn roots(&self) -> Result<RootSet, HeapError>;

    /// The runtime's own threads, in any order. The engine adds the kernel's others, the owners of locks and deadlocks.
    fn threads(&self, _detail: ThreadDetail, _job: &Job) -> Result<Threads, HeapError> {
        Ok(Threads::none(Completeness::COMPLETE))
    }

    /// The collector's record of old-to-young pointers, if it keeps one and it should be whole at this moment.
    fn remembered(&self) -> Result<Option<Box<dyn Remembered + '_>>, HeapError> {
        Ok(None)
    }

    /// Writes the heap in a format that is this runtime's own, and says what that left out.
    /// `None` if the format is not its own.
    fn export(
        &self,
        _format: DumpFormat,
        _file: &File,
        _redact: bool,
        _job: &Job,
    ) -> Option<Result<Completeness, Error>> {
        None
    }

    /// The heaps that make up this one, if threads have their own. No pointer leads from one to another.
    fn heaps(&self) -> Vec<HeapInfo> {
        Vec::new()
    }

    /// The name of the heap that holds an address, if there are several.
    fn heap_at(&self, _address: Address) -> Option<Arc<str>> {
        None
    }

    /// One of [`heaps`](Self::heaps) alone, by its index.
    fn only(&self, _heap: usize) -> Result<Option<Arc<dyn HeapView>>, HeapError> {
        Ok(None)
    }

    /// Where the collector's own structures are.
    fn descriptors(&self) -> BTreeMap<String, Address>;

    /// What a reader must know about counts of this heap.
    fn notes(&self) -> Vec<String> {
        Vec::new()
    }

    /// What a reader must know besides if the counts include objects that nothing reaches.
    fn garbage_note(&self) -> Option<String> {
        None
    }
}

/// What lets a copy of the process cost less.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reservation {
    pub range: Range<Address>,
    /// The parts of it that no walk reads and no sound pointer leads to.
    pub unused: Vec<Range<Address>>,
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
    /// True if `pointers` does not tell all, and each slot that is not zero goes through [`Decoder::edge`](crate::Decoder::edge).
    pub decodes_slots: bool,
    /// True if a pointer field may rightly point outside every space.
    pub foreign_pointers: bool,
}

/// How a slot holds a pointer, in the usual case of one tag.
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

/// Names for the types that decoders have handed out.
pub trait Types: Send + Sync {
    fn name(&self, type_id: TypeId) -> Arc<str>;

    /// The field or element, as `[3]`, that covers an offset from an object's address. Elements come after all fields.
    /// Objects of one type have the same names, unless they are class objects.
    fn field_at(&self, object: &Object, offset: u64) -> Option<String>;

    /// What to call the references that [`implicit_references`](crate::Decoder::implicit_references) gives for an object.
    fn implicit_name(&self, _object: &Object) -> &'static str {
        "<implicit>"
    }

    /// The name of one of those references, if each has its own.
    fn implicit_field(&self, _object: &Object, _target: Address) -> Option<String> {
        None
    }

    /// Every type that the runtime has, instances or none, if it can list them. Asked only when a search finds nothing.
    fn names(&self) -> Option<Vec<Arc<str>>> {
        None
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct RootSet {
    pub roots: Vec<Root>,
    /// A gap for each kind of root that could not be listed.
    pub completeness: Completeness,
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

    pub fn used_bytes(&self) -> u64 {
        self.spaces().iter().fold(0, |sum, space| sum.saturating_add(space.used))
    }

    pub(crate) fn is_valid_foreign(&self, pointer: Address) -> bool {
        self.shape().foreign_pointers && self.allows_foreign(pointer)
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
