//! A file as a heap. It has no addresses, so its nodes are laid end to end, and all their references are implicit.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tospace_heap::*;
use tospace_job::Job;
use tospace_protocol::{Address, Completeness, Error, Root};
use tospace_target::{Memory, ReadError};

use crate::file::{Edge, File, bad_file};

const FIRST_ADDRESS: Address = Address(0x1000);

struct Nodes {
    file: File,
    /// By node, and then the end of the last. One with no size is no object.
    addresses: Vec<Address>,
    types: Vec<TypeId>,
    names: Vec<Arc<str>>,
    /// For a node with no size that an object refers to, the objects that lie beyond it.
    beyond: FxHashMap<u32, Vec<u32>>,
}

pub struct View {
    nodes: Arc<Nodes>,
    spaces: [Space; 1],
    extents: [Extent; 1],
    roots: Vec<Root>,
}

fn type_name(node_type: &str, name: &str) -> String {
    match node_type {
        "object" | "native" | "synthetic" => name.into(),
        "closure" => format!("function {}", if name.is_empty() { "<anonymous>" } else { name }),
        "regexp" => "RegExp".into(),
        "array" | "code" | "hidden" | "object shape" => format!("v8::{node_type}"),
        _ => node_type.into(),
    }
}

/// Shows `each` every strong edge to an object from a node, or from the nodes with no size that it leads to.
fn pass_through(file: &File, first: u32, steps: &mut usize, mut each: impl FnMut(u32, &Edge)) -> Result<(), Error> {
    let (mut pending, mut seen) = (vec![first], FxHashSet::from_iter([first]));
    while let Some(node) = pending.pop() {
        for edge in file.strong_edges(node) {
            *steps = steps
                .checked_sub(1)
                .ok_or_else(|| bad_file("too many of its paths lead through nodes with no size"))?;
            match file.nodes[edge.target as usize].size {
                0 => pending.extend(seen.insert(edge.target).then_some(edge.target)),
                _ => each(node, edge),
            }
        }
    }
    Ok(())
}

impl View {
    pub fn new(file: File, job: &Job) -> Result<Self, Error> {
        let (mut addresses, mut types, mut names) = (vec![FIRST_ADDRESS], Vec::new(), Vec::new());
        let (mut ids, mut beyond, mut steps) =
            (FxHashMap::default(), FxHashMap::default(), 8 * file.edge_count() + (1 << 20));
        for (index, node) in (0..).zip(&file.nodes) {
            if index % (1 << 16) == 0 {
                job.advance("reading nodes", index.into(), file.nodes.len() as u64)?;
            }
            let end = addresses[index as usize] + node.size;
            addresses.push(if end.0 < 1 << 48 { end } else { return Err(bad_file("its sizes are impossible")) });
            let node_type = &*file.node_types[usize::from(node.node_type)];
            let is_named = matches!(node_type, "object" | "native" | "synthetic" | "closure");
            types.push(*ids.entry((node.node_type, is_named.then_some(node.name))).or_insert_with(|| {
                names.push(type_name(node_type, file.name(index)).into());
                TypeId(names.len() as u32 - 1)
            }));
            for edge in
                file.strong_edges(index).filter(|edge| node.size > 0 && file.nodes[edge.target as usize].size == 0)
            {
                if let std::collections::hash_map::Entry::Vacant(place) = beyond.entry(edge.target) {
                    let objects: &mut Vec<u32> = place.insert(Vec::new());
                    pass_through(&file, edge.target, &mut steps, |_, edge| objects.push(edge.target))?;
                }
                steps = steps.saturating_sub(beyond[&edge.target].len());
            }
        }
        let mut roots = Vec::new();
        pass_through(&file, 0, &mut steps, |holder, edge| {
            let (group, address) =
                (file.name(holder).trim_matches(['(', ')']).to_lowercase(), addresses[edge.target as usize]);
            let (kind, name) = match &*group {
                "" => ("global", file.edge_name(edge)),
                "stack roots" | "handle scope" => ("stack", group),
                _ => ("v8", format!("{group} {}", file.edge_name(edge))),
            };
            roots.push(Root { kind: kind.into(), name: name.into(), address, ..Root::default() });
        })?;
        let range = FIRST_ADDRESS..addresses[file.nodes.len()];
        let used = range.end - range.start;
        let spaces =
            [Space { name: "snapshot".into(), range: range.clone(), top: range.end, used, role: Role::Settled }];
        let extents = [Extent { range, role: Role::Settled, parse: Parse::Whole }];
        Ok(Self { nodes: Arc::new(Nodes { file, addresses, types, names, beyond }), spaces, extents, roots })
    }
}

impl Nodes {
    /// The node whose bytes hold an address.
    fn at(&self, address: Address) -> Option<u32> {
        let after = self.addresses.partition_point(|&start| start <= address);
        (after < self.addresses.len()).then(|| after.checked_sub(1)).flatten().map(|node| node as u32)
    }

    fn targets<'a>(&'a self, edge: &'a Edge) -> impl Iterator<Item = Address> + 'a {
        let nodes = match self.file.nodes[edge.target as usize].size {
            0 => self.beyond.get(&edge.target).map_or(&[][..], Vec::as_slice),
            _ => std::slice::from_ref(&edge.target),
        };
        nodes.iter().map(|&node| self.addresses[node as usize])
    }
}

impl Types for Nodes {
    fn name(&self, type_id: TypeId) -> Arc<str> {
        self.names[type_id.0 as usize].clone()
    }

    fn field_at(&self, _: &Object, _: u64) -> Option<String> {
        None
    }

    fn implicit_field(&self, object: &Object, target: Address) -> Option<String> {
        let mut edges = self.file.strong_edges(self.at(object.address)?);
        edges.find(|edge| self.targets(edge).any(|it| it == target)).map(|edge| self.file.edge_name(edge))
    }

    fn names(&self) -> Option<Vec<Arc<str>>> {
        Some(self.names.clone())
    }
}

impl Memory for View {
    fn read(&self, _: Address, into: &mut [u8]) -> Result<(), ReadError> {
        into.fill(0);
        Ok(())
    }
}

struct Cursor<'a> {
    nodes: &'a Nodes,
    /// The node after the last that was asked for.
    next: usize,
}

impl Cursor<'_> {
    fn starting_at(&mut self, start: Address) -> Option<usize> {
        let is_next =
            self.nodes.addresses.get(self.next..self.next + 2).is_some_and(|it| it[0] == start && it[1] > start);
        let node = if is_next { self.next } else { self.nodes.at(start)? as usize };
        self.next = node + 1;
        (self.nodes.addresses[node] == start).then_some(node)
    }
}

impl Decoder for Cursor<'_> {
    fn cell(&mut self, start: Address, _: &[u8]) -> Result<Cell, BadCell> {
        let node = self.starting_at(start).ok_or(BadCell::Header)?;
        Ok(Cell { size: self.nodes.file.nodes[node].size, kind: CellKind::Object(self.nodes.types[node]) })
    }

    fn forwardee(&mut self, _: Address, _: &[u8]) -> Option<Address> {
        None
    }

    fn slots(&mut self, _: &Object, _: &[u8], _: &mut Vec<Slots>) -> Result<(), HeapError> {
        Ok(())
    }

    fn implicit_references(&mut self, object: &Object, _: &[u8], into: &mut Vec<Address>) -> Result<(), HeapError> {
        let node = self.starting_at(object.address).ok_or(HeapError::NoObject(object.address))?;
        into.extend(self.nodes.file.strong_edges(node as u32).flat_map(|edge| self.nodes.targets(edge)));
        Ok(())
    }
}

impl WalkHints for Cursor<'_> {
    fn has_fixed_slots(&mut self, _: TypeId) -> bool {
        true
    }

    fn cell_before(&self, address: Address) -> Option<Address> {
        Some(self.nodes.addresses[self.nodes.at(address)? as usize])
    }
}

impl HeapView for View {
    fn memory(&self) -> &dyn Memory {
        self
    }

    fn shape(&self) -> Shape {
        Shape {
            alignment: 1,
            header_before: 0,
            head_bytes: 1,
            pointers: Encoding::PLAIN,
            decodes_slots: false,
            foreign_pointers: false,
        }
    }

    fn spaces(&self) -> &[Space] {
        &self.spaces
    }

    fn extents(&self) -> Result<&[Extent], HeapError> {
        Ok(&self.extents)
    }

    fn decoder(&self) -> Box<dyn Scanner + '_> {
        Box::new(Cursor { nodes: &self.nodes, next: 0 })
    }

    fn types(&self) -> Arc<dyn Types> {
        self.nodes.clone()
    }

    /// A file has only the fields that hold references.
    fn fields(&self, object: &Object, indices: Range<u64>) -> Result<(Vec<Field>, u64), HeapError> {
        let Nodes { file, addresses, .. } = &*self.nodes;
        let edges = file.edges(self.nodes.at(object.address).ok_or(HeapError::NoObject(object.address))?);
        let field = |edge: &Edge| {
            let value = match file.nodes[edge.target as usize].size {
                0 => Value::Text(file.name(edge.target).into()),
                _ => Value::Pointer(Some(addresses[edge.target as usize])),
            };
            Field { name: file.edge_name(edge), offset: 0, size: 0, value, type_name: None, text: None }
        };
        Ok((
            edges.iter().take(indices.end as usize).skip(indices.start as usize).map(field).collect(),
            edges.len() as u64,
        ))
    }

    fn text(&self, object: &Object, limit: usize) -> Result<Option<String>, HeapError> {
        let node = self.nodes.at(object.address).filter(|_| &*self.nodes.name(object.type_id) == "string");
        Ok(node.map(|node| {
            let mut characters = self.nodes.file.name(node).chars();
            let text = String::from_iter(characters.by_ref().take(limit));
            format!("{text:?}{}", if characters.next().is_some() { "…" } else { "" })
        }))
    }

    fn roots(&self) -> Result<RootSet, HeapError> {
        Ok(RootSet { roots: self.roots.clone(), completeness: Completeness::COMPLETE })
    }

    fn descriptors(&self) -> BTreeMap<String, Address> {
        BTreeMap::new()
    }

    fn notes(&self) -> Vec<String> {
        vec!["nodes that have no size are not counted".into()]
    }
}
