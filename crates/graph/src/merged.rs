//! The paths to many objects, merged.

use std::cmp::Reverse;

use rustc_hash::{FxHashMap, FxHashSet};
use tospace_heap::{HeapError, TypeKind};
use tospace_protocol::{Address, Instances, MergedPath, RootPath};

use crate::analysis::{Analysis, NameId};
use crate::column::Column;
use crate::path::{Detail, LONGEST_PERIOD};
use crate::search::{Origin, Search};
use crate::{Node, WEAK};

/// Patterns that are spelled out. Each costs a path.
const MOST_PATTERNS: usize = 200;
/// An object with more references is taken for an array.
const MOST_FIELDS: usize = 64;

/// A path without its addresses and indices, as a node of the trie of all such. 0 stands above the roots.
pub(crate) type Shape = u32;

#[derive(Clone, PartialEq, Eq, Hash)]
enum Label {
    Root(String),
    /// The type of the object that points onward, and the field's offset unless it is an entry.
    Field(NameId, Option<u64>),
}

#[derive(Default)]
struct Trie {
    /// Of shape 1 and on: its parent, and its last link.
    shapes: Vec<(Shape, Label)>,
    children: FxHashMap<(Shape, Label), Shape>,
    /// The shapes that end in a map of thread-local variables.
    thread_maps: FxHashSet<Shape>,
}

impl Trie {
    /// A link that repeats a recent one leads back to that one's shape, so all the cells of a list have two shapes.
    fn extend(&mut self, shape: Shape, label: Label) -> Shape {
        let parent = |&shape: &Shape| Some(self.shapes[shape.checked_sub(1)? as usize].0);
        let mut recent = std::iter::successors(Some(shape), parent).take_while(|&it| it != 0).take(LONGEST_PERIOD);
        recent.find(|&it| self.shapes[it as usize - 1].1 == label).unwrap_or_else(|| {
            *self.children.entry((shape, label)).or_insert_with_key(|key| {
                self.shapes.push(key.clone());
                self.shapes.len() as Shape
            })
        })
    }
}

#[derive(Clone, Copy)]
struct Tally {
    count: u64,
    bytes: u64,
    example: Node,
}

impl Analysis<'_> {
    /// Why the objects at `addresses` are alive: their paths merged, and one object's path of the commonest pattern.
    pub fn merged_paths(&self, addresses: &[Address]) -> Result<RootPath, HeapError> {
        let graph = self.graph;
        let mut tallies = FxHashMap::<Shape, Tally>::default();
        self.each_shape(addresses.iter().map(|&address| graph.node(address)), |node, shape| {
            let Some(shape) = shape else { return };
            let tally = tallies.entry(shape).or_insert(Tally { count: 0, bytes: 0, example: node });
            tally.count += 1;
            tally.bytes += graph.type_and_size(node).1;
        })?;
        let mut tallies: Vec<_> = tallies.into_values().collect();
        tallies.sort_unstable_by_key(|tally| (Reverse(tally.count), tally.example));
        let mut paths = Vec::<MergedPath>::new();
        for &Tally { count, bytes, example } in tallies.iter().take(MOST_PATTERNS) {
            let Some(path) = self.path(example, Detail::Pattern)? else { continue };
            let (pattern, address) = (path.pattern(path.steps.len() - 1), graph.numbering.address(example));
            match paths.iter_mut().find(|it| it.pattern == pattern) {
                Some(same) => (same.count, same.bytes) = (same.count + count, same.bytes + bytes),
                None => paths.push(MergedPath { pattern, count, bytes, address, soft: path.is_soft() }),
            }
        }
        paths.sort_by_key(|path| Reverse(path.count));
        let example = paths.first().map_or(addresses[0], |path| path.address);
        let (count, reachable) = (addresses.len() as u64, tallies.iter().map(|tally| tally.count).sum());
        Ok(RootPath { instances: Some(Instances { count, reachable, paths }), ..self.path_to_root(example)? })
    }

    /// Gives each node with the shape of its path, unless it is unreachable.
    pub(crate) fn each_shape(
        &self,
        nodes: impl ExactSizeIterator<Item = Result<Node, HeapError>>,
        mut each: impl FnMut(Node, Option<Shape>),
    ) -> Result<(), HeapError> {
        let (mut trie, mut shapes, count) = (Trie::default(), Column::<Shape>::zeroed(self.graph.len())?, nodes.len());
        self.graph.search(|search| {
            for (index, node) in nodes.enumerate() {
                if index.is_multiple_of(1 << 14) {
                    self.job.advance("merging paths", index as u64, count as u64)?;
                }
                let node = node?;
                each(node, self.shape(search, node, &mut trie, &mut shapes)?);
            }
            Ok(())
        })
    }

    /// `shapes` has those found so far, by node, so each link is looked at once. `None` if `goal` is unreachable.
    fn shape(
        &self,
        search: &mut Search,
        goal: Node,
        trie: &mut Trie,
        shapes: &mut [Shape],
    ) -> Result<Option<Shape>, HeapError> {
        let (graph, mut node, mut below) = (self.graph, goal, Vec::new());
        while shapes[node as usize] == 0 {
            match search.origin(graph, node, self.job)? {
                None => return Ok(None),
                Some(Origin::Node(before)) => below.push(std::mem::replace(&mut node, before)),
                Some(Origin::Root(root)) => {
                    shapes[node as usize] = trie.extend(0, Label::Root(graph.roots[root].1.anonymous().to_string()));
                }
            }
        }
        for next in below.into_iter().rev() {
            let (info, shape) = (self.info_of(node), shapes[node as usize]);
            if info.kind == TypeKind::ThreadLocalMap {
                trie.thread_maps.insert(shape);
            }
            let held = graph.statics.binary_search_by_key(&(node, next), |it| it.edge()).ok();
            shapes[next as usize] = if let Some(index) = held {
                trie.extend(0, Label::Root(graph.statics[index].root.name.to_string()))
            } else if info.is_container() && self.info_of(next).is_internal(|| info) {
                shape
            } else if graph.edges(node).len() > MOST_FIELDS || info.kind == TypeKind::ObjectArray {
                trie.extend(shape, Label::Field(info.name, None))
            } else {
                let offset = graph.slots(node).find(|slot| slot.0 == next).and_then(|slot| slot.1);
                // Each thread-local variable is a holder of its own, and its entry's other reference is to it.
                let weak = graph.slots(node).find(|slot| slot.0 >= WEAK);
                let variable = weak.filter(|_| trie.thread_maps.contains(&shape));
                trie.extend(shape, Label::Field(info.name, variable.map(|slot| slot.0.into()).or(offset)))
            };
            node = next;
        }
        Ok(Some(shapes[goal as usize]))
    }
}
