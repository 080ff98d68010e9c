//! Every object, reference and root in turn, for exports.

use rustc_hash::{FxHashMap, FxHashSet};
use tospace_heap::{HeapError, Object, TypeId, TypeKind, Types};
use tospace_job::Job;
use tospace_protocol::{Address, Root};

use crate::column::Column;
use crate::{Analysis, Graph, NOWHERE, Node, WEAK};

pub struct ObjectRow {
    pub object: Object,
    /// `None` if it is unreachable.
    pub retained: Option<u64>,
    /// Null if no one object dominates it.
    pub dominator: Address,
}

pub struct ReferenceRow {
    pub source: Object,
    /// `None` for a reference that has no slot.
    pub offset: Option<u64>,
    pub target: Address,
    pub weak: bool,
}

/// What an export needs of the snapshot, so that the rest can be written after it has ended.
#[derive(Default)]
pub struct Classes {
    /// The types of class objects, which spare other objects a look-up.
    types: FxHashSet<TypeId>,
    names: FxHashMap<Address, String>,
    loaders: FxHashMap<TypeId, Address>,
    /// By class object and offset. Their names cannot be found once it has moved.
    fields: FxHashMap<(Address, u64), String>,
}

impl Classes {
    /// The type that a class object stands for.
    #[inline]
    pub fn name(&self, object: &Object) -> Option<&str> {
        self.types.contains(&object.type_id).then(|| self.names.get(&object.address))?.map(String::as_str)
    }

    /// The name of a class object's field.
    #[inline]
    pub fn field(&self, object: &Object, offset: Option<u64>) -> Option<&str> {
        self.types.contains(&object.type_id).then(|| self.fields.get(&(object.address, offset?)))?.map(String::as_str)
    }

    /// Null for a type that has none.
    pub fn loader(&self, type_id: TypeId) -> Address {
        self.loaders.get(&type_id).copied().unwrap_or_default()
    }
}

impl Analysis<'_> {
    pub fn classes(&self) -> Result<Classes, HeapError> {
        let (graph, mut classes) = (self.graph, Classes::default());
        let Some(libraries) = self.libraries.as_deref() else { return Ok(classes) };
        for node in self.nodes_of_kind(|kind| kind == TypeKind::Class) {
            self.job.check()?;
            let object = graph.object(node);
            classes.types.insert(object.type_id);
            for offset in graph.slots(node).filter_map(|(_, offset)| offset) {
                classes.fields.insert((object.address, offset), graph.field_name(&object, Some(offset)));
            }
            let Ok(Some(type_id)) = libraries.represented_type(&object) else { continue };
            classes.names.insert(object.address, graph.types.name(type_id).to_string());
            classes.loaders.extend(libraries.loader(type_id).ok().flatten().map(|loader| (type_id, loader)));
        }
        Ok(classes)
    }
}

impl Graph {
    pub fn types(&self) -> &dyn Types {
        &*self.types
    }

    /// The roots that keep an object alive, each with that object's address, and with no text of the program's.
    pub fn roots(&self) -> impl Iterator<Item = Root> {
        self.roots.iter().map(|(node, root)| Root { address: self.numbering.address(*node), ..root.anonymous() })
    }

    /// In address order.
    pub fn for_each_object<E: From<HeapError>>(
        &self,
        job: &Job,
        mut each: impl FnMut(ObjectRow) -> Result<(), E>,
    ) -> Result<(), E> {
        let ownership = self.ownership(job)?;
        let (ranks, addresses) = (ownership.ranks(self.len())?, self.address_column()?);
        self.for_each_node(&addresses, (job, "writing objects"), |node, object| {
            let rank = ranks[node as usize] as usize;
            let idom = ownership.tree.idom[rank] as usize;
            let dominator = Address(if idom == 0 { 0 } else { addresses[ownership.tree.node[idom] as usize] });
            each(ObjectRow { object, retained: (rank != 0).then(|| ownership.retained(rank)), dominator })
        })
    }

    /// In the order of their sources' addresses.
    pub fn for_each_reference<E: From<HeapError>>(
        &self,
        job: &Job,
        mut each: impl FnMut(ReferenceRow) -> Result<(), E>,
    ) -> Result<(), E> {
        let addresses = self.address_column()?;
        self.for_each_node(&addresses, (job, "writing references"), |node, source| {
            for (target, offset) in self.slots(node).filter(|&(target, _)| target != NOWHERE) {
                let (target, weak) = (Address(addresses[(target & !WEAK) as usize]), target >= WEAK);
                each(ReferenceRow { source, offset, target, weak })?;
            }
            Ok(())
        })
    }

    /// Every object's address. Exports look up too many for `Numbering::address`.
    fn address_column(&self) -> Result<Column<u64>, HeapError> {
        let mut addresses = Column::zeroed(self.len())?;
        addresses.iter_mut().zip(self.numbering.addresses()).for_each(|(slot, address)| *slot = address.0);
        Ok(addresses)
    }

    fn for_each_node<E: From<HeapError>>(
        &self,
        addresses: &[u64],
        (job, stage): (&Job, &str),
        mut each: impl FnMut(Node, Object) -> Result<(), E>,
    ) -> Result<(), E> {
        for (node, &address) in (0..).zip(addresses) {
            if node % (1 << 14) == 0 {
                job.advance(stage, node.into(), addresses.len() as u64).map_err(HeapError::from)?;
            }
            let (type_id, size) = self.type_and_size(node);
            each(node, Object { address: Address(address), size, type_id })?;
        }
        Ok(())
    }
}
