//! The object graph: paths from the roots, retained sizes, class loaders and the suspects of a leak.
//!
//! [`Capture::of`] copies it out of a snapshot. The copy takes about 9 bytes an object and 5 a pointer. Dominators take
//! 17 more an object while they are found and 12 after, and paths up to 16. An [`Analysis`] answers questions about it.
//! Nothing recurses over the heap.

mod accumulations;
mod analysis;
mod capture;
mod column;
mod dominators;
mod ephemerons;
mod holder;
mod leaks;
mod levels;
mod loaders;
mod merged;
mod named;
mod numbering;
mod off_heap;
mod owners;
mod part;
mod path;

mod reachable;
mod retained;
mod rows;
mod search;
mod sizes;
mod summary;
#[cfg(test)]
mod tests;
mod untyped;
mod waste;

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use tospace_protocol::{Address, Completeness, Root};

pub use self::analysis::Analysis;
pub use self::capture::Capture;
use self::column::Column;
pub use self::named::NamedEdge;
use self::numbering::Numbering;
use self::retained::Ownership;
pub use self::rows::{Classes, ObjectRow, ReferenceRow};
use self::search::Search;
use tospace_heap::{HeapError, Object, TypeId, Types};

/// An object's number.
type Node = u32;

/// In an edge: it keeps nothing alive. Every node is below it, so following strong edges is one comparison.
const WEAK: Node = 1 << 31;
/// An edge that leads to no object.
const NOWHERE: Node = Node::MAX;

/// An object's type and size in 32 bits, or [`Label::LARGE`] if they are kept aside.
struct Label;

impl Label {
    const LARGE: u32 = u32::MAX;
    const SIZE_BITS: u32 = 13;

    #[inline]
    fn pack(type_id: TypeId, units: u64) -> u32 {
        let fits = units < (1 << Self::SIZE_BITS) - 1 && type_id.0 >> (32 - Self::SIZE_BITS) == 0;
        if fits { type_id.0 << Self::SIZE_BITS | units as u32 } else { Self::LARGE }
    }

    #[inline]
    fn unpack(label: u32) -> (TypeId, u64) {
        (TypeId(label >> Self::SIZE_BITS), u64::from(label & ((1 << Self::SIZE_BITS) - 1)))
    }
}

/// Where an edge's slot is, in one byte: how many slots on from the object's previous edge, or from its address.
struct Stride;

impl Stride {
    const BITS: u32 = 7;
    /// The offset is kept aside.
    const FAR: u8 = 126;
    /// The edge has no slot.
    const IMPLICIT: u8 = 127;
}

/// A static field that is no root, as it lies in a class object that can be unloaded.
struct Static {
    class: Node,
    target: Node,
    root: Root,
}

impl Static {
    fn edge(&self) -> (Node, Node) {
        (self.class, self.target)
    }
}

/// Every object and pointer of one moment.
pub struct Graph {
    numbering: Numbering,
    labels: Column<u32>,
    /// In node order.
    large: Vec<(Node, TypeId, u64)>,
    /// Each node's first edge.
    first: Column<u32>,
    targets: Column<Node>,
    strides: Column<u8>,
    /// Offsets by edge, in edge order.
    far: Vec<(u32, u64)>,
    /// The soft edges, in order. In `targets` they are as strong ones.
    soft: Vec<u32>,
    /// A bit for each node that has a soft edge.
    has_soft: Vec<u64>,
    /// Roots that keep an object alive, by [`Root::class`]. A thread's outer frames come before its inner ones.
    roots: Vec<(Node, Root)>,
    /// In the order of [`Static::edge`].
    statics: Vec<Static>,
    /// Forwarders by address, with their copies.
    forwarders: Vec<(Address, Address)>,
    alignment: u64,
    slot_width: u64,
    header_before: u64,
    types: Arc<dyn Types>,
    completeness: Completeness,
    search: Mutex<Option<Search>>,
    ownership: Mutex<Option<Arc<Ownership>>>,
}

impl Graph {
    pub fn completeness(&self) -> Completeness {
        self.completeness.clone()
    }

    fn len(&self) -> usize {
        self.numbering.len()
    }

    #[inline(always)]
    fn edges(&self, node: Node) -> Range<usize> {
        let end = self.first.get(node as usize + 1).map_or(self.targets.len(), |&end| end as usize);
        self.first[node as usize] as usize..end
    }

    /// The node whose edge this is.
    fn source(&self, edge: usize) -> Node {
        self.first.partition_point(|&first| first as usize <= edge) as Node - 1
    }

    #[inline(always)]
    fn type_and_size(&self, node: Node) -> (TypeId, u64) {
        match self.labels[node as usize] {
            Label::LARGE => self.large_type_and_size(node),
            label => {
                let (type_id, units) = Label::unpack(label);
                (type_id, units * self.alignment)
            }
        }
    }

    #[cold]
    fn large_type_and_size(&self, node: Node) -> (TypeId, u64) {
        let (_, type_id, size) = self.large[self.large.partition_point(|large| large.0 < node)];
        (type_id, size)
    }

    fn object(&self, node: Node) -> Object {
        let (type_id, size) = self.type_and_size(node);
        Object { address: self.numbering.address(node), size, type_id }
    }

    /// The object around an address. A forwarder stands for its copy.
    #[inline]
    fn around(&self, address: Address) -> Option<Node> {
        self.numbering.at(address).or_else(|| self.around_inexact(address))
    }

    #[cold]
    fn around_inexact(&self, address: Address) -> Option<Node> {
        let forwarded = self.forwarders.binary_search_by_key(&address, |forwarder| forwarder.0);
        let address = forwarded.map_or(address, |index| self.forwarders[index].1);
        self.numbering.at(address).or_else(|| {
            let node = self.numbering.at_or_before(address)?;
            let object = self.object(node);
            (address - (object.address - self.header_before) < object.size).then_some(node)
        })
    }

    fn node(&self, address: Address) -> Result<Node, HeapError> {
        self.around(address).ok_or(HeapError::NoObject(address))
    }

    /// Each edge of a node as its target, and its slot's offset if it has one.
    fn slots(&self, node: Node) -> impl Iterator<Item = (Node, Option<u64>)> {
        self.edges(node).scan(0, move |offset, edge| {
            match self.strides[edge] {
                Stride::IMPLICIT => return Some((self.targets[edge], None)),
                Stride::FAR => *offset = self.far[self.far.partition_point(|far| (far.0 as usize) < edge)].1,
                stride => *offset += u64::from(stride) * self.slot_width,
            }
            Some((self.targets[edge], Some(*offset)))
        })
    }

    /// `offset` is `None` for an edge that has no slot.
    pub fn field_name(&self, object: &Object, offset: Option<u64>) -> String {
        let Some(offset) = offset else { return self.types.implicit_name(object).into() };
        self.types.field_at(object, offset).unwrap_or_else(|| format!("+{offset}"))
    }
}

#[inline]
fn bit(bits: &[u64], index: usize) -> bool {
    bits[index / 64] >> (index % 64) & 1 == 1
}
