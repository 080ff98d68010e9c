//! Memory that the program could do without: duplicates, empty and sparse collections, and boxes.

use std::cmp::Reverse;

use rayon::prelude::*;
use rustc_hash::FxHashMap;
use tospace_heap::{CollectionSize, HeapError, HeapView, Libraries, Object, TypeId, TypeKind, Value};
use tospace_job::Job;
use tospace_protocol::{Waste, WasteItem, WasteKind};
use xxhash_rust::xxh3::{Xxh3, xxh3_128_with_seed};

use crate::analysis::Analysis;
use crate::column::Column;
use crate::numbering::Cursor;
use crate::path::Detail;
use crate::search::{Origin, Search};
use crate::{Graph, Node, WEAK, bit};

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
    by_node: Column<HolderId>,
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
        let module = libraries.and_then(|it| it.module_of(&declaring));
        let name = module.map_or_else(|| format!("{declaring}.{field}"), |module| format!("{module} → {field}"));
        let id = if is_own { self.add(Holder::Field(name)) } else { 0 };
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

/// A reachable object that may be waste.
#[derive(Clone, Copy)]
struct Candidate {
    node: Node,
    kind: TypeKind,
    is_in_collection: bool,
}

/// A fingerprint, and the index of its candidate.
type Print = ([u64; 2], u32);

/// What was read of some candidates.
#[derive(Default)]
struct Readings {
    strings: Vec<Print>,
    arrays: Vec<Print>,
    /// Those that are empty or sparse, by the index of their candidate.
    collections: Vec<(u32, CollectionSize)>,
    failure: Option<HeapError>,
}

impl Readings {
    /// Reads on every core. The candidates are in address order, so that each page of the heap is read about once.
    fn of(graph: &Graph, view: &dyn HeapView, candidates: &[Candidate], job: &Job) -> Vec<Self> {
        let read_chunk = |(chunk, some): (usize, &[Candidate])| {
            job.advance("reading contents", (chunk * CHUNK) as u64, candidates.len() as u64).ok()?;
            let (libraries, mut readings, mut cursor) = (view.libraries()?, Self::default(), Cursor::default());
            for (index, it) in ((chunk * CHUNK) as u32..).zip(some).filter(|(_, it)| it.kind != TypeKind::Box) {
                let (type_id, size) = graph.type_and_size(it.node);
                let object = Object { address: graph.numbering.address_near(it.node, &mut cursor), size, type_id };
                if let Err(error) = readings.add(&*libraries, &object, it.kind, index) {
                    readings.failure = Some(error);
                }
            }
            Some(readings)
        };
        candidates.par_chunks(CHUNK).enumerate().filter_map(read_chunk).collect()
    }

    fn add(&mut self, libraries: &dyn Libraries, object: &Object, kind: TypeKind, index: u32) -> Result<(), HeapError> {
        let is_wasteful =
            |size: &CollectionSize| size.length == 0 || size.storage.is_some_and(|it| it.1 > SPARSE * size.length);
        match kind {
            TypeKind::String => self.strings.extend(fingerprint(libraries, object)?.map(|print| (print, index))),
            TypeKind::PrimitiveArray => self.arrays.extend(fingerprint(libraries, object)?.map(|print| (print, index))),
            _ => self.collections.extend(libraries.size(object)?.filter(is_wasteful).map(|size| (index, size))),
        }
        Ok(())
    }
}

/// All the prints that occur twice, and few others. It spares most of the unique ones the sort.
fn maybe_repeated<'a>(prints: impl Iterator<Item = &'a Print> + Clone) -> impl Iterator<Item = &'a Print> {
    let bits = (8 * prints.clone().count()).next_power_of_two();
    let index = move |print: &Print| print.0[0] as usize & (bits - 1);
    let [mut once, mut twice] = [(); 2].map(|()| vec![0u64; bits.div_ceil(64)]);
    for at in prints.clone().map(index) {
        twice[at / 64] |= once[at / 64] & 1 << (at % 64);
        once[at / 64] |= 1 << (at % 64);
    }
    prints.filter(move |print| bit(&twice, index(print)))
}

impl Analysis<'_> {
    /// Of what is reachable, most bytes first.
    pub fn waste(&self) -> Result<Waste, HeapError> {
        if self.libraries.is_none() {
            let why =
                "tospace does not know this runtime's strings and collections: `histogram` and `retained` do without";
            return Err(HeapError::Unsupported(why.into()));
        }
        let (graph, (all, by_field, chain)) = (self.graph, Default::default());
        let mut holders = Holders { analysis: self, all, by_node: Column::zeroed(graph.len())?, by_field, chain };
        let (candidates, view, job, mut readings) = (self.candidates()?, self.view, self.job, Vec::new());
        // Finding the holders takes one core, and needs nothing that is read.
        let held = rayon::in_place_scope(|scope| {
            scope.spawn(|_| readings = Readings::of(graph, view, &candidates, job));
            graph.search(|search| {
                candidates.iter().map(|it| Ok((it.node, holders.of(search, it.node)?))).collect::<Result<Vec<_>, _>>()
            })
        })?;
        job.check()?;

        let (mut sums, mut completeness) = (Sums::default(), graph.completeness());
        if let Some(error) = readings.iter().find_map(|it| it.failure.as_ref()) {
            completeness.lack(format_args!("some objects could not be read: {error}"));
        }
        for (_, &held) in candidates.iter().zip(&held).filter(|(it, _)| it.kind == TypeKind::Box) {
            sums.add(WasteKind::Boxes, held, 1, graph.type_and_size(held.0).1);
        }
        let repeated = |prints: fn(&Readings) -> &Vec<Print>| {
            let prints = maybe_repeated(readings.iter().flat_map(prints));
            let mut prints: Vec<_> = prints.map(|&(print, index)| (print, held[index as usize])).collect();
            prints.par_sort_unstable_by_key(|&(print, (node, holder))| (print, holder, node));
            prints
        };
        let (strings, arrays) = rayon::join(|| repeated(|it| &it.strings), || repeated(|it| &it.arrays));
        self.add_duplicates(WasteKind::DuplicateStrings, &strings, &mut sums);
        self.add_duplicates(WasteKind::DuplicateArrays, &arrays, &mut sums);
        for (index, CollectionSize { length, storage, wrapped }) in readings.into_iter().flat_map(|it| it.collections) {
            let (held, candidate) = (held[index as usize], candidates[index as usize]);
            // A wrapper's storage is counted with the collection that it wraps.
            match (length, storage.filter(|it| it.1 > 0 && wrapped.is_none())) {
                (0, storage) => {
                    let bytes = graph.type_and_size(held.0).1 + storage.map_or(0, |it| it.0.size);
                    sums.add(WasteKind::EmptyCollections, held, (!candidate.is_in_collection).into(), bytes)
                }
                (_, Some((_, slots))) => {
                    sums.add(WasteKind::SparseCollections, held, 1, (slots - length) * graph.slot_width)
                }
                (_, None) => {}
            }
        }
        let items = self.items(sums, &holders)?;
        Ok(Waste { bytes: items.iter().map(|item| item.bytes).sum(), items, completeness })
    }

    /// In address order. The array of a string's characters counts with the string.
    fn candidates(&self) -> Result<Vec<Candidate>, HeapError> {
        let is_wanted = |kind| {
            matches!(kind, TypeKind::String | TypeKind::PrimitiveArray | TypeKind::Box | TypeKind::Collection(_))
        };
        let nodes = self.graph.searching_beside(|| self.nodes_of_kind(is_wanted));
        self.graph.search(|search| {
            let mut candidates = Vec::with_capacity(nodes.len());
            for node in nodes {
                let parent = match search.origin(self.graph, node, self.job)? {
                    Some(Origin::Node(parent)) => self.info_of(parent).kind,
                    Some(Origin::Root(_)) => TypeKind::Other,
                    None => continue,
                };
                let (kind, is_in_collection) = (self.info_of(node).kind, matches!(parent, TypeKind::Collection(_)));
                if (kind, parent) != (TypeKind::PrimitiveArray, TypeKind::String) {
                    candidates.push(Candidate { node, kind, is_in_collection });
                }
            }
            Ok(candidates)
        })
    }

    /// Of equal objects one is needed. It is taken from the holder that has the fewest, as a literal's holder has.
    /// `prints` are in order of print, holder and node.
    fn add_duplicates(&self, kind: WasteKind, prints: &[([u64; 2], Held)], sums: &mut Sums) {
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
