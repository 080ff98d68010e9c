//! Every object, reference and root in turn, for exports.

use rustc_hash::FxHashMap;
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
    pub source: Address,
    /// `[]` for any element, so that rows can be grouped by field.
    pub field: String,
    pub target: Address,
    pub weak: bool,
}

/// What an export needs of the snapshot, so that the rest can be written after it has ended.
#[derive(Default)]
pub struct Classes {
    /// The type that each class object stands for.
    pub names: FxHashMap<Address, String>,
    /// The loader of each type that has one.
    pub loaders: FxHashMap<TypeId, Address>,
    /// By class object and offset. Their names cannot be found once it has moved.
    fields: FxHashMap<(Node, u64), String>,
}

impl Analysis<'_> {
    pub fn classes(&self) -> Result<Classes, HeapError> {
        let (graph, mut classes) = (self.graph, Classes::default());
        let Some(libraries) = self.libraries.as_deref() else { return Ok(classes) };
        for node in self.nodes_of_kind(|kind| kind == TypeKind::Class) {
            self.job.check()?;
            let object = graph.object(node);
            let Ok(Some(type_id)) = libraries.represented_type(&object) else { continue };
            classes.names.insert(object.address, graph.types.name(type_id).to_string());
            classes.loaders.extend(libraries.loader(type_id).ok().flatten().map(|loader| (type_id, loader)));
            let offsets = graph.slots(node).filter_map(|(_, offset)| offset);
            classes.fields.extend(offsets.map(|offset| ((node, offset), graph.field_name(&object, Some(offset)))));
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
        classes: &Classes,
        job: &Job,
        mut each: impl FnMut(ReferenceRow) -> Result<(), E>,
    ) -> Result<(), E> {
        let addresses = self.address_column()?;
        self.for_each_node(&addresses, (job, "writing references"), |node, object| {
            for (target, offset) in self.slots(node).filter(|&(target, _)| target != NOWHERE) {
                let known = offset.and_then(|offset| classes.fields.get(&(node, offset)).cloned());
                let mut field = known.unwrap_or_else(|| self.field_name(&object, offset));
                if field.starts_with('[') {
                    field.replace_range(1.., "]");
                }
                let (source, weak) = (object.address, target >= WEAK);
                each(ReferenceRow { source, field, target: Address(addresses[(target & !WEAK) as usize]), weak })?;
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
