//! Memory that the program could do without: duplicates, empty and sparse collections, and boxes.

use std::cmp::Reverse;

use rayon::prelude::*;
use rustc_hash::FxHashMap;
use tospace_heap::{CollectionSize, HeapError, Libraries, Object, TypeId, TypeKind, Value};
use tospace_protocol::{Waste, WasteItem, WasteKind};
use xxhash_rust::xxh3::{Xxh3, xxh3_128_with_seed};

use crate::analysis::Analysis;
use crate::path::Detail;
use crate::search::{Origin, Search};
use crate::{Node, WEAK};

/// A collection is sparse if it has more than this many slots for each entry. A hash table that has just grown has fewer.
const SPARSE: u64 = 3;
/// Objects that one worker reads with one reader.
const CHUNK: usize = 1 << 15;
/// Bytes of an array that are read at once.
const PIECE: u64 = 1 << 20;
const EXAMPLE_LENGTH: usize = 60;

/// An index of [`Holders::all`], plus 1.
type HolderId = u32;
const UNREACHABLE: HolderId = HolderId::MAX;

enum Holder {
    /// `Type.field`.
    Field(String),
    /// It is named by the path to this node.
    Above(Node),
}

/// The field to blame for each object. A path for each would be too slow, so objects share what is known of their parents.
struct Holders<'a> {
    analysis: &'a Analysis<'a>,
    all: Vec<Holder>,
    /// Zero where it is not known yet.
    by_node: Vec<HolderId>,
    /// Zero for a field of the runtime's library.
    by_field: FxHashMap<(TypeId, u64), HolderId>,
    chain: Vec<Node>,
}

impl Holders<'_> {
    fn add(&mut self, holder: Holder) -> HolderId {
        self.all.push(holder);
        self.all.len() as HolderId
    }

    fn parent(&self, search: &mut Search, node: Node) -> Result<Option<Origin>, HeapError> {
        search.origin(self.analysis.graph, node, self.analysis.job)
    }

    /// Zero unless the field by which `parent` holds `node` is one that the application declares.
    fn field(&mut self, parent: Node, node: Node) -> HolderId {
        let (analysis, type_id) = (self.analysis, self.analysis.graph.type_and_size(parent).0);
        let Some((_, Some(offset))) = analysis.graph.slots(parent).find(|slot| slot.0 == node) else { return 0 };
        if let Some(&id) = self.by_field.get(&(type_id, offset)) {
            return id;
        }
        let (field, libraries) =
            (analysis.field_name(&analysis.graph.object(parent), Some(offset)), analysis.libraries.as_deref());
        let declaring = libraries.and_then(|it| it.declaring_type(type_id, &field));
        let declaring = declaring.unwrap_or_else(|| analysis.spelled(analysis.info(type_id).name));
        let is_own = !field.starts_with(['[', '<', '+']) && !libraries.is_some_and(|it| it.is_library(&declaring));
        let id = if is_own { self.add(Holder::Field(format!("{declaring}.{field}"))) } else { 0 };
        *self.by_field.entry((type_id, offset)).or_insert(id)
    }

    fn of(&mut self, search: &mut Search, start: Node) -> Result<HolderId, HeapError> {
        let (analysis, mut node) = (self.analysis, start);
        let id = loop {
            if self.by_node[node as usize] != 0 {
                break self.by_node[node as usize];
            }
            self.chain.push(node);
            let parent = match self.parent(search, node)? {
                None => break UNREACHABLE,
                Some(Origin::Root(_)) => break self.add(Holder::Above(start)),
                Some(Origin::Node(parent)) => parent,
            };
            let is_local = |origin| matches!(origin, Some(Origin::Node(it)) if analysis.info_of(it).kind == TypeKind::ThreadLocalMap);
            let id = match analysis.info_of(parent).kind {
                TypeKind::Class => self.add(Holder::Above(start)),
                TypeKind::CollectionPart if is_local(self.parent(search, parent)?) => self.add(Holder::Above(start)),
                TypeKind::CollectionPart | TypeKind::ObjectArray | TypeKind::String => 0,
                _ => self.field(parent, node),
            };
            if id != 0 {
                break id;
            }
            node = parent;
        };
        self.chain.drain(..).for_each(|node| self.by_node[node as usize] = id);
        Ok(id)
    }

    fn name(&self, id: HolderId) -> Result<String, HeapError> {
        Ok(match &self.all[id as usize - 1] {
            Holder::Field(name) => name.clone(),
            Holder::Above(node) => {
                let path = self.analysis.path(*node, Detail::Pattern)?;
                path.map(|path| self.analysis.holder(&path, path.steps.len() - 1).name).unwrap_or_default()
            }
        })
    }
}

#[derive(Clone, Copy, Default)]
struct Sum {
    count: u64,
    bytes: u64,
    /// The object that stands for the largest part of it, and that part's bytes.
    example: (u64, Node),
}

impl Sum {
    fn add(&mut self, other: Self) {
        *self = Self {
            count: self.count + other.count,
            bytes: self.bytes + other.bytes,
            example: self.example.max(other.example),
        };
    }
}

#[derive(Default)]
struct Sums(FxHashMap<(WasteKind, HolderId), Sum>);

impl Sums {
    fn add(&mut self, kind: WasteKind, (node, holder): (Node, HolderId), count: u64, bytes: u64) {
        self.0.entry((kind, holder)).or_default().add(Sum { count, bytes, example: (bytes, node) });
    }
}

/// Equal for objects of one type with equal contents.
fn fingerprint(libraries: &dyn Libraries, object: &Object) -> Result<Option<[u64; 2]>, HeapError> {
    let seed = object.type_id.0.into();
    let hash = match libraries.bytes(object, 0..PIECE)? {
        Some((bytes, length)) if length <= PIECE => xxh3_128_with_seed(&bytes, seed),
        Some((_, length)) => {
            let mut hasher = Xxh3::with_seed(seed);
            for start in (0..length).step_by(PIECE as usize) {
                hasher.update(&libraries.bytes(object, start..start + PIECE)?.unwrap_or_default().0);
            }
            hasher.digest128()
        }
        None => match libraries.scalar(object, usize::MAX)? {
            Some(Value::Text(text)) => xxh3_128_with_seed(text.as_bytes(), 0),
            _ => return Ok(None),
        },
    };
    Ok(Some([hash as u64, (hash >> 64) as u64]))
}

type Held = (Node, HolderId);
/// What was made of each object, with its index, and one of the failures.
type Readings<T> = (Vec<(usize, T)>, Option<HeapError>);

impl Analysis<'_> {
    /// Of what is reachable, most bytes first.
    pub fn waste(&self) -> Result<Waste, HeapError> {
        if self.libraries.is_none() {
            let why =
                "tospace does not know this runtime's strings and collections: `histogram` and `retained` do without";
            return Err(HeapError::Unsupported(why.into()));
        }
        let (graph, (all, by_field, chain)) = (self.graph, Default::default());
        let mut holders = Holders { analysis: self, all, by_node: vec![0; graph.len()], by_field, chain };
        let (mut sums, mut strings, mut arrays, mut collections) =
            (Sums::default(), Vec::new(), Vec::new(), Vec::new());
        let nodes = self.nodes_of_kind(|kind| {
            matches!(kind, TypeKind::String | TypeKind::PrimitiveArray | TypeKind::Box | TypeKind::Collection(_))
        });
        let mut inner = Vec::new();
        graph.search(|search| {
            for &node in &nodes {
                let parent = match holders.parent(search, node)? {
                    Some(Origin::Node(parent)) => self.info_of(parent).kind,
                    Some(Origin::Root(_)) => TypeKind::Other,
                    None => continue,
                };
                let (kind, size) = (self.info_of(node).kind, graph.type_and_size(node).1);
                if (kind, parent) == (TypeKind::PrimitiveArray, TypeKind::String) {
                    continue;
                }
                let held = (node, holders.of(search, node)?);
                match kind {
                    TypeKind::String => strings.push(held),
                    TypeKind::PrimitiveArray => arrays.push(held),
                    TypeKind::Box => sums.add(WasteKind::Boxes, held, 1, size),
                    _ => {
                        collections.push(held);
                        inner.push(matches!(parent, TypeKind::Collection(_)));
                    }
                }
            }
            Ok(())
        })?;
        drop(nodes);

        let mut completeness = graph.completeness();
        let mut note = |failure: Option<HeapError>| {
            failure
                .into_iter()
                .for_each(|error| completeness.lack(format_args!("some objects could not be read: {error}")));
        };
        for (kind, candidates) in [(WasteKind::DuplicateStrings, strings), (WasteKind::DuplicateArrays, arrays)] {
            let (prints, failure) = self.read_each(&candidates, fingerprint)?;
            note(failure);
            self.add_duplicates(
                kind,
                prints.into_iter().map(|(index, print)| (print, candidates[index])).collect(),
                &mut sums,
            );
        }
        let is_wasteful =
            |size: &CollectionSize| size.length == 0 || size.storage.is_some_and(|it| it.1 > SPARSE * size.length);
        let (sizes, failure) = self.read_each(&collections, |libraries, object| {
            // A wrapper's storage is counted with the collection that it wraps.
            let own = |size: CollectionSize| {
                size.storage.filter(|it| it.1 > 0 && size.wrapped.is_none()).map(|it| (it.0.size, it.1))
            };
            Ok(libraries.size(object)?.filter(is_wasteful).map(|size| (size.length, own(size))))
        })?;
        note(failure);
        for (index, (length, storage)) in sizes {
            let (held, size) = (collections[index], graph.type_and_size(collections[index].0).1);
            match (length, storage) {
                (0, _) => sums.add(
                    WasteKind::EmptyCollections,
                    held,
                    (!inner[index]).into(),
                    size + storage.map_or(0, |it| it.0),
                ),
                (_, Some((_, slots))) => {
                    sums.add(WasteKind::SparseCollections, held, 1, (slots - length) * graph.slot_width)
                }
                (_, None) => {}
            }
        }
        let items = self.items(sums, &holders)?;
        Ok(Waste { bytes: items.iter().map(|item| item.bytes).sum(), items, completeness })
    }

    /// Runs `read` on each object, on every core.
    fn read_each<T: Send>(
        &self,
        held: &[Held],
        read: impl Fn(&dyn Libraries, &Object) -> Result<Option<T>, HeapError> + Sync,
    ) -> Result<Readings<T>, HeapError> {
        let (graph, view, job, failure) = (self.graph, self.view, self.job, parking_lot::Mutex::new(None));
        let read_chunk = |(chunk, nodes): (usize, &[Held])| {
            let is_wanted = job.advance("reading contents", (chunk * CHUNK) as u64, held.len() as u64).is_ok();
            let Some(libraries) = view.libraries().filter(|_| is_wanted) else { return Vec::new() };
            let read_one = |(index, &(node, _)): (usize, &Held)| {
                let outcome = read(&*libraries, &graph.object(node)).map_err(|error| *failure.lock() = Some(error));
                Some((chunk * CHUNK + index, outcome.ok()??))
            };
            nodes.iter().enumerate().filter_map(read_one).collect()
        };
        let found = held.par_chunks(CHUNK).enumerate().flat_map_iter(read_chunk).collect();
        job.check()?;
        Ok((found, failure.into_inner()))
    }

    /// Of equal objects one is needed. It is taken from the holder that has the fewest, as a literal's holder has.
    fn add_duplicates(&self, kind: WasteKind, mut prints: Vec<([u64; 2], Held)>, sums: &mut Sums) {
        prints.par_sort_unstable_by_key(|&(print, (node, holder))| (print, holder, node));
        let graph = self.graph;
        // Strings may share the array of their characters.
        let mut is_counted = vec![false; graph.len()];
        let mut size = |node: Node| {
            let arrays = graph.targets[graph.edges(node)]
                .iter()
                .filter(|&&it| it < WEAK && self.info_of(it).kind == TypeKind::PrimitiveArray);
            let own = arrays.filter(|&&array| !std::mem::replace(&mut is_counted[array as usize], true));
            own.chain([&node]).map(|&it| graph.type_and_size(it).1).sum::<u64>()
        };
        for equal in prints.chunk_by(|one, other| one.0 == other.0).filter(|equal| equal.len() > 1) {
            let runs = || equal.chunk_by(|one, other| one.1.1 == other.1.1);
            let kept = runs().min_by_key(|run| run.len()).map_or(equal[0].1.0, |run| run[0].1.0);
            size(kept);
            for run in runs() {
                let copies = || run.iter().map(|&(_, (node, _))| node).filter(|&node| node != kept);
                sums.add(kind, run[0].1, copies().count() as u64, copies().map(&mut size).sum());
            }
        }
    }

    fn items(&self, sums: Sums, holders: &Holders<'_>) -> Result<Vec<WasteItem>, HeapError> {
        let mut by_name = FxHashMap::<_, Sum>::default();
        for ((kind, holder), sum) in sums.0.into_iter().filter(|(_, sum)| sum.bytes > 0) {
            self.job.check()?;
            by_name.entry((kind, holders.name(holder)?)).or_default().add(sum);
        }
        let item = |((kind, holder), Sum { count, bytes, example })| {
            let object = self.graph.object(example.1);
            let is_duplicate = matches!(kind, WasteKind::DuplicateStrings | WasteKind::DuplicateArrays) && !self.redact;
            let example = is_duplicate.then(|| self.view.text(&object, EXAMPLE_LENGTH).ok().flatten()).flatten();
            WasteItem {
                kind,
                bytes,
                count,
                holder,
                type_name: self.graph.types.name(object.type_id),
                address: object.address,
                example,
            }
        };
        let mut items: Vec<_> = by_name.into_iter().map(item).collect();
        items.sort_by(|one, other| {
            (Reverse(one.bytes), one.kind, &one.holder).cmp(&(Reverse(other.bytes), other.kind, &other.holder))
        });
        Ok(items)
    }
}
