//! The reachable objects with the names of their references, for a format that numbers them.

use std::sync::Arc;

use tospace_heap::{HeapError, Object, TypeKind, Value};

use crate::{Analysis, NOWHERE, Node, WEAK};

pub struct NamedEdge {
    pub name: String,
    /// In the order in which objects are shown.
    pub target: u32,
    pub weak: bool,
}

impl Analysis<'_> {
    /// Shows `each` the roots, as the edges of no object, and then every reachable object.
    ///
    /// An object also gets the fields that it keeps in a part that it alone holds.
    pub fn for_each_reachable(
        &self,
        mut each: impl FnMut(Option<(Object, TypeKind)>, &[NamedEdge]),
    ) -> Result<(), HeapError> {
        let (graph, ownership) = (self.graph, self.graph.ownership(self.job)?);
        let (ranks, nodes) = (ownership.ranks(graph.len())?, &ownership.tree.node[..ownership.tree.len]);
        let references = |node: Node, object: Object| {
            let ranked = graph
                .slots(node)
                .filter(|&(target, _)| target != NOWHERE)
                .map(|(to, at)| (ranks[(to & !WEAK) as usize], to, at));
            let edge = move |(target, to, offset)| NamedEdge {
                name: self.field_name(&object, offset),
                target,
                weak: to >= WEAK,
            };
            ranked.filter(|&(rank, ..)| rank != 0).map(edge)
        };
        let root = |(node, root): &(Node, tospace_protocol::Root)| {
            let name = if self.redact { root.anonymous().to_string() } else { root.to_string() };
            NamedEdge { name, target: ranks[*node as usize], weak: false }
        };
        let mut edges = Vec::from_iter(graph.roots.iter().map(root));
        each(None, &edges);
        for (rank, &node) in nodes.iter().enumerate().skip(1) {
            if rank % (1 << 14) == 0 {
                self.job.advance("naming references", rank as u64, nodes.len() as u64)?;
            }
            let object = graph.object(node);
            edges.clear();
            edges.extend(references(node, object));
            for index in 0..edges.len() {
                let (target, field) = (edges[index].target as usize, &edges[index].name);
                let is_own_part = field.starts_with('<') && ownership.tree.idom[target] as usize == rank;
                let Some(libraries) = self.libraries.as_deref().filter(|_| is_own_part) else { continue };
                let (part, field) = (graph.object(nodes[target]), field.clone());
                let through = |edge: NamedEdge| {
                    Some(NamedEdge { name: libraries.field_through(&object, &field, &part, &edge.name)?, ..edge })
                };
                edges.extend(
                    references(nodes[target], part).filter(|edge| !edge.name.starts_with('<')).filter_map(through),
                );
            }
            each(Some((object, self.info(object.type_id).kind)), &edges);
        }
        Ok(())
    }

    pub fn type_name(&self, object: &Object) -> Arc<str> {
        self.graph.types.name(object.type_id)
    }

    /// The bare text of a string.
    pub fn text_of(&self, string: &Object, limit: usize) -> Option<String> {
        match self.libraries.as_ref()?.scalar(string, limit) {
            Ok(Some(Value::Text(text))) => Some(text),
            _ => None,
        }
    }
}
