//! Every object, reference and root in turn, for exports.

use tospace_heap::{HeapError, Object, Types};
use tospace_job::Job;
use tospace_protocol::{Address, Root};

use crate::column::Column;
use crate::{Graph, NOWHERE, Node, WEAK};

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

impl Graph {
    pub fn types(&self) -> &dyn Types {
        &*self.types
    }

    /// The roots that keep an object alive, each with that object's address.
    pub fn roots(&self) -> impl Iterator<Item = Root> {
        self.roots.iter().map(|(node, root)| Root { address: self.numbering.address(*node), ..root.clone() })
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
            each(ObjectRow { object, retained: (rank != 0).then(|| ownership.retained()[rank]), dominator })
        })
    }

    /// In the order of their sources' addresses.
    pub fn for_each_reference<E: From<HeapError>>(
        &self,
        job: &Job,
        mut each: impl FnMut(ReferenceRow) -> Result<(), E>,
    ) -> Result<(), E> {
        let addresses = self.address_column()?;
        self.for_each_node(&addresses, (job, "writing references"), |node, object| {
            for (target, offset) in self.slots(node).filter(|&(target, _)| target != NOWHERE) {
                let mut field = self.field_name(&object, offset);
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
