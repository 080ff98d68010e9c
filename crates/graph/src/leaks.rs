//! The suspects of a leak: accumulation points that have one holder, and class loaders that should be gone.

use std::cmp::Reverse;

use bytesize::ByteSize;
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use tospace_heap::{ByType, HeapError, TypeKind};
use tospace_protocol::{Leaks, Suspect, SuspectKind, TypeCount};

use crate::Node;
use crate::accumulations::{Accumulation, Form, Items, dominant};
use crate::analysis::{Analysis, NameId};
use crate::holder::{Holder, HolderKind};
use crate::loaders::{LoaderId, LoaderTable, Staleness};
use crate::off_heap::{OffHeapSizes, Share, if_any};
use crate::owners::{CLOSED, Owner, OwnerTree};
use crate::path::{Detail, Path};
use crate::retained::Ownership;
use crate::summary::{Facts, Place};

const MIB: u64 = 1 << 20;
/// A suspect retains at least one of these: a percentage of what is reachable, and so many bytes.
const THRESHOLDS: [(u64, u64); 2] = [(10, MIB), (5, 4 * MIB)];
/// One object is often a buffer, which is as large as it was meant to be.
const OBJECT_THRESHOLDS: [(u64, u64); 2] = [(50, MIB), (10, 16 * MIB)];
/// A backlog of finalizers, and a loader that was closed, are faults at any share.
const FAULT_THRESHOLDS: [(u64, u64); 2] = [(1, MIB / 4), (0, 4 * MIB)];
/// Finding a group's holder takes many paths, so it is done only for one part in this many of the heap.
const GROUP_PARTS: u64 = 200;
/// An object with this many references is an array, whatever its runtime says.
const WIDE: usize = 64;
const MOST_SUSPECTS: usize = 20;
const MOST_CONTENTS: usize = 12;
/// A rank's owner gives way to this plus its label, once it has one. No owner's number is as high.
const LABELLED: u32 = 1 << 31;

/// Where some bytes are, as far as that is the same for like objects.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Site {
    holder: Holder,
    place: Place,
}

#[derive(Default)]
struct Candidate {
    accumulations: Vec<Accumulation>,
    loaders: Vec<LoaderId>,
    /// The objects that the holder's field leads to.
    held: FxHashSet<Node>,
    /// Of those, the one with most in it, and how much that is. For loaders, one of them.
    largest: (u64, Node),
    bytes: u64,
    /// Of those, what would go if the soft references among them were cleared.
    soft_bytes: u64,
    /// Whether other sites hold some of it.
    is_shared: bool,
}

impl Site {
    fn is_suspect(&self, candidate: &Candidate, bytes: u64, reachable: u64) -> bool {
        let thresholds = match self.place {
            Place::Finalizers | Place::Loaders(Staleness::Closed, ..) => FAULT_THRESHOLDS,
            Place::Field if candidate.held.len() == 1 && !self.is_thread_local() => OBJECT_THRESHOLDS,
            _ => THRESHOLDS,
        };
        thresholds.iter().any(|&(percent, least)| 100 * bytes >= percent * reachable && bytes >= least)
    }

    fn is_thread_local(&self) -> bool {
        self.place == Place::ThreadMap || self.holder.kind == HolderKind::ThreadLocal || self.holder.variable.is_some()
    }

    fn kind(&self, items: Items, path: &Path) -> SuspectKind {
        match self.place {
            Place::Finalizers => SuspectKind::FinalizerQueue,
            Place::Loaders(..) => SuspectKind::ClassLoader,
            _ if self.is_thread_local() => SuspectKind::ThreadLocal,
            _ if path.anchor().0.is_frame() => SuspectKind::Thread,
            Place::Container(_) | Place::Linked => SuspectKind::Collection,
            _ if items.count == 1 => SuspectKind::Object,
            _ => SuspectKind::Group,
        }
    }
}

impl Analysis<'_> {
    /// The few places where most memory is held, largest first. No byte counts in two.
    pub fn leaks(&self) -> Result<Leaks, HeapError> {
        let (graph, job) = (self.graph, self.job);
        // Dominators take one core and no view. A thread of the pool could take up a job that waits for its own lock.
        let table = std::thread::scope(|scope| {
            let _ = std::thread::Builder::new().spawn_scoped(scope, || graph.ownership(job));
            self.libraries.as_deref().map(|libraries| LoaderTable::of(self, libraries)).transpose()
        })?;
        let ownership = graph.ownership(job)?;
        let mut tree = OwnerTree::whole(self, &ownership, None)?;
        let reachable = ownership.retained(0);
        let mut candidates = FxHashMap::<Site, Candidate>::default();
        self.add_accumulations(&ownership, &tree, &mut candidates)?;
        let mut candidates: Vec<_> =
            candidates.into_iter().filter(|(site, it)| site.is_suspect(it, it.bytes, reachable)).collect();
        let mut loaders = self.add_stale_loaders(table, &mut candidates)?;
        let contents = self.contents(&ownership, &mut tree, &candidates, loaders.as_mut())?;
        for (index, bytes) in self.softly_held(&ownership, &tree.labels) {
            candidates[index].1.soft_bytes += bytes;
        }
        let off_heap = OffHeapSizes::of(self, &ownership)?;
        // By label.
        let mut shares = vec![Vec::<Share>::new(); 1 + candidates.len()];
        for &(rank, share) in &off_heap.shares {
            shares[tree.labels[rank as usize].saturating_sub(LABELLED) as usize].push(share);
        }
        drop(tree);

        let mut found = Vec::new();
        for ((label, (site, candidate)), contents) in (1..).zip(&candidates).zip(contents) {
            let bytes = contents.iter().map(|row| row.bytes as u64).sum();
            found.extend(
                site.is_suspect(candidate, bytes, reachable).then_some((bytes, site, candidate, contents, label)),
            );
        }
        found.sort_by_key(|&(bytes, _, candidate, ..)| (Reverse(bytes), candidate.largest.1));
        let mut suspects = Vec::new();
        for (bytes, site, candidate, contents, label) in found.into_iter().take(MOST_SUSPECTS) {
            let owned: u64 = std::mem::take(&mut shares[label]).iter().map(|share| share.bytes).sum();
            let mut suspect = self.suspect(site, candidate, contents, (bytes, reachable))?;
            if owned >= MIB {
                suspect.summary += &format!("; with {} off the heap", ByteSize(owned).display().iec());
            }
            suspects.push(Suspect { off_heap: if_any(owned), ..suspect });
        }
        suspects.extend(self.off_heap_suspects(&ownership, shares.concat(), off_heap.at(0))?);
        suspects.sort_by_key(|suspect| Reverse(suspect.retained + suspect.off_heap.unwrap_or(0)));
        Ok(Leaks { suspects, reachable, off_heap: off_heap.total(), completeness: self.graph.completeness() })
    }

    fn add_accumulations(
        &self,
        ownership: &Ownership,
        tree: &OwnerTree,
        candidates: &mut FxHashMap<Site, Candidate>,
    ) -> Result<(), HeapError> {
        let node_of = |rank: u32| ownership.tree.node[rank as usize];
        let is_wide = |it: &Owner| {
            it.info.kind == TypeKind::Other && it.rank != 0 && self.graph.edges(node_of(it.rank)).len() >= WIDE
        };
        for accumulation in tree.accumulations(is_wide) {
            let owner = tree.owner(accumulation.owner);
            let mut is_shared = false;
            let site = match accumulation.form {
                Form::Group(_) if accumulation.bytes < ownership.retained(0) / GROUP_PARTS => None,
                Form::Group(index) => {
                    let common = self.common_site(tree.groups[index].samples.iter().map(|&rank| node_of(rank)))?;
                    is_shared = common.as_ref().is_some_and(|(.., is_only)| !is_only);
                    common.map(|(site, held, _)| (site, held))
                }
                // The list of all of them is what the runtime names; a node's own path may be the queue.
                _ if owner.info.kind == TypeKind::Finalizer => {
                    let mut roots = self.graph.roots.iter().map(|&(node, _)| node);
                    let head = roots.find(|&node| self.info_of(node).kind == TypeKind::Finalizer);
                    self.site(head.unwrap_or(node_of(owner.rank)), accumulation.form)?
                }
                form => self.site(node_of(owner.rank), form)?,
            };
            let Some((site, held)) = site else { continue };
            let candidate = candidates.entry(site).or_default();
            candidate.held.insert(held);
            candidate.is_shared |= is_shared;
            candidate.largest = candidate.largest.max((accumulation.bytes, held));
            candidate.bytes += accumulation.bytes;
            candidate.accumulations.push(accumulation);
        }
        Ok(())
    }

    /// The site of an accumulation at `node`, or of a member of one, and the object that its holder leads to.
    fn site(&self, node: Node, form: Form) -> Result<Option<(Site, Node)>, HeapError> {
        let Some(path) = self.path(node, Detail::Pattern)? else { return Ok(None) };
        let last = path.steps.len() - 1;
        let (at, info) = (path.outermost(last), path.steps[last].info);
        let first_alike = (path.anchor().1..last).find(|&at| path.steps[at].info.name == info.name);
        let follows_its_like = path.steps[..last].last().is_some_and(|before| before.info.name == info.name);
        let is_linked = info.kind == TypeKind::Other && follows_its_like;
        let (at, place) = match (form, path.container(at)) {
            _ if info.kind == TypeKind::Finalizer => (last, Place::Finalizers),
            _ if path.steps[at].info.kind == TypeKind::ThreadLocalMap => (at, Place::ThreadMap),
            (Form::Container, _) => (at, Place::Container(path.steps[at].info.name)),
            (Form::Linked, _) if path.steps[at].info.is_collection() => {
                (at, Place::Container(path.steps[at].info.name))
            }
            (Form::Linked, _) => (first_alike.unwrap_or(last), Place::Linked),
            (Form::Group(_), _) if is_linked => (first_alike.unwrap_or(last), Place::Linked),
            _ if at < last => (at, Place::Container(path.steps[at].info.name)),
            (_, Some(container)) => (container, Place::Container(path.steps[container].info.name)),
            _ => (last, Place::Field),
        };
        Ok(Some((Site { holder: self.holder(&path, at), place }, path.steps[at].node)))
    }

    /// The commonest site of a group's samples, with an object there, and whether nearly all have it.
    /// `None` if they are in many places, as a heap's strings are.
    fn common_site(
        &self,
        samples: impl ExactSizeIterator<Item = Node>,
    ) -> Result<Option<(Site, Node, bool)>, HeapError> {
        let (count, mut sites) = (samples.len(), Vec::<(usize, Site, Node)>::new());
        for sample in samples {
            let Some((site, held)) = self.site(sample, Form::Group(0))? else { continue };
            // A list that is linked both ways is reached from both its ends.
            match sites.iter_mut().find(|it| it.1 == site || it.1.place == Place::Linked && site.place == Place::Linked)
            {
                Some((votes, ..)) => *votes += 1,
                None => sites.push((1, site, held)),
            }
        }
        sites.sort_by_key(|&(votes, ..)| Reverse(votes));
        let few: usize = sites.iter().take(3).map(|&(votes, ..)| votes).sum();
        let commonest = sites.into_iter().next().filter(|&(votes, ..)| 2 * votes > count || 5 * few >= 4 * count);
        Ok(commonest.map(|(votes, site, held)| (site, held, 10 * votes >= 9 * count)))
    }

    /// Adds a candidate for each holder of stale loaders, and gives the table of loaders if there was one.
    fn add_stale_loaders(
        &self,
        table: Option<LoaderTable>,
        candidates: &mut Vec<(Site, Candidate)>,
    ) -> Result<Option<LoaderTable>, HeapError> {
        let (Some(libraries), Some(mut table)) = (self.libraries.as_deref(), table) else { return Ok(None) };
        let mut found = FxHashMap::<Site, Candidate>::default();
        let stale = table.stale(self, libraries);
        for &(id, staleness) in &stale {
            let Some(node) = table.loaders[id as usize].node else { continue };
            // The collector frees one that is softly reachable before it runs out of memory.
            let Some(mut path) = self.path(node, Detail::Pattern)?.filter(|path| !path.is_soft()) else { continue };
            let loaders: Vec<_> = path.steps.iter().map(|step| table.loader_of(self, step.node)).collect();
            let is_stale = |id: &LoaderId| stale.binary_search_by_key(id, |it| it.0).is_ok();
            path.steps.truncate(loaders.iter().position(is_stale).map_or(loaders.len(), |first| first + 1));
            let last = path.steps.len() - 1;
            (path.steps[last].static_field, path.steps[last].link.key) = (None, None);
            let at = path.container(last).unwrap_or(last);
            let place = Place::Loaders(staleness, self.info_of(node).name, path.steps[last].info.name);
            let candidate = found.entry(Site { holder: self.holder(&path, at), place }).or_default();
            candidate.held.insert(path.steps[at].node);
            candidate.largest = (0, node);
            candidate.loaders.push(id);
        }
        let table = (!found.is_empty()).then_some(table);
        candidates.extend(found);
        Ok(table)
    }

    /// What each candidate retains, by type. What belongs to a stale loader counts there, whoever else dominates it.
    /// The labels of `tree` then say which candidate each rank is in.
    fn contents(
        &self,
        ownership: &Ownership,
        tree: &mut OwnerTree,
        candidates: &[(Site, Candidate)],
        mut loaders: Option<&mut LoaderTable>,
    ) -> Result<Vec<Vec<TypeCount>>, HeapError> {
        // A label is 1 plus a candidate's index, or 0 for none.
        let (mut of_owner, mut of_group) = (vec![0; tree.owners.len()], FxHashMap::default());
        let mut of_loader = vec![0; loaders.as_ref().map_or(0, |table| table.loaders.len())];
        let mut has_group = vec![false; tree.owners.len()];
        for (label, (_, candidate)) in (1..).zip(candidates) {
            candidate.loaders.iter().for_each(|&id| of_loader[id as usize] = label);
            for Accumulation { owner, form, items, .. } in &candidate.accumulations {
                if let Form::Group(_) = form {
                    of_group.insert((*owner, items.name), label);
                    has_group[*owner as usize] = true;
                } else {
                    of_owner[*owner as usize] = label;
                }
            }
        }
        let first_loaders = 1 + candidates.iter().take_while(|(_, it)| it.loaders.is_empty()).count() as u32;
        let (graph, nodes, idom, marks) =
            (self.graph, &ownership.tree.node[..], &ownership.tree.idom[..], &mut tree.labels[..]);
        let ranks = if candidates.is_empty() { 0 } else { marks.len() };
        for rank in 1..ranks {
            if rank.is_multiple_of(1 << 18) {
                self.job.advance("adding up what is held", rank as u64, ranks as u64)?;
            }
            let (owner, above) = (marks[rank], marks[idom[rank] as usize]);
            let inherited = above.saturating_sub(LABELLED);
            let own = match loaders.as_mut().map_or(0, |table| of_loader[table.loader_of(self, nodes[rank]) as usize]) {
                0 if inherited >= first_loaders => 0,
                0 if owner != CLOSED => of_owner[owner as usize],
                0 if inherited == 0 && has_group[above as usize] => {
                    of_group.get(&(above, self.info_of(nodes[rank]).name)).copied().unwrap_or(0)
                }
                label => label,
            };
            let label = if own == 0 { inherited } else { own };
            marks[rank] = if label == 0 { owner } else { LABELLED + label };
        }

        let blank = || Vec::from_iter(candidates.iter().map(|_| ByType::<(u64, u64)>::default()));
        let add = |mut totals: Vec<ByType<(u64, u64)>>, (marks, nodes): (&[u32], &[Node])| {
            for (mark, &node) in marks.iter().zip(nodes).filter(|(mark, _)| **mark > LABELLED) {
                let (type_id, size) = graph.type_and_size(node);
                let (count, bytes) = totals[(mark - LABELLED - 1) as usize].slot(type_id);
                (*count, *bytes) = (*count + 1, *bytes + size);
            }
            totals
        };
        let chunks = marks[..ranks].par_chunks(1 << 18).zip(nodes.par_chunks(1 << 18));
        let parts = Vec::from_par_iter(chunks.fold(blank, add));
        Ok((0..candidates.len()).map(|index| self.by_name(parts.iter().map(|part| &part[index]))).collect())
    }

    /// The index of its candidate and what it retains, for each object that only a soft reference of that candidate holds.
    fn softly_held(&self, ownership: &Ownership, marks: &[u32]) -> Vec<(usize, u64)> {
        let (graph, nodes, idom) = (self.graph, &ownership.tree.node[..], &ownership.tree.idom[..]);
        let softly = |(rank, &mark): (usize, &u32)| {
            let above = idom[rank] as usize;
            let points = || graph.edges(nodes[above]).any(|edge| graph.targets[edge] == nodes[rank]);
            (mark > LABELLED && marks[above] == mark && graph.is_only_soft(nodes[above], nodes[rank]) && points())
                .then(|| ((mark - LABELLED - 1) as usize, ownership.retained(rank)))
        };
        marks.par_iter().enumerate().filter_map(softly).collect()
    }

    fn by_name<'t>(&self, totals: impl Iterator<Item = &'t ByType<(u64, u64)>>) -> Vec<TypeCount> {
        let mut rows = FxHashMap::<NameId, (u64, u64)>::default();
        for (type_id, (count, bytes)) in totals.flat_map(ByType::entries).filter(|(_, (count, _))| *count > 0) {
            let row = rows.entry(self.info(type_id).name).or_default();
            *row = (row.0 + count, row.1 + bytes);
        }
        let row = |(name, (count, bytes))| TypeCount::new(self.spelled(name), count, bytes);
        let mut rows: Vec<_> = rows.into_iter().map(row).collect();
        rows.sort_by(|one, other| (other.bytes, &one.type_name).cmp(&(one.bytes, &other.type_name)));
        rows
    }

    fn suspect(
        &self,
        site: &Site,
        candidate: &Candidate,
        mut contents: Vec<TypeCount>,
        (retained, reachable): (u64, u64),
    ) -> Result<Suspect, HeapError> {
        let items = match site.place {
            Place::Loaders(_, name, _) => Items { name, count: candidate.loaders.len() as u64, bytes: retained },
            _ => dominant(candidate.accumulations.iter().map(|it| it.items)),
        };
        let object = self.graph.object(candidate.largest.1);
        let path = self.path(candidate.largest.1, Detail::Instance)?.expect("a suspect is reachable");
        let (share, held) = (retained as f64 / reachable as f64, candidate.held.len() as u64);
        let facts = Facts {
            holder: &site.holder,
            place: site.place,
            items,
            retained,
            share,
            held,
            entries: matches!(site.place, Place::Container(_))
                .then(|| self.untyped_entries(candidate.held.iter().copied()))
                .flatten(),
            is_shared: candidate.is_shared,
            is_mostly_soft: 2 * candidate.soft_bytes > retained,
            path: &path,
        };
        let item_type = self.spelled(items.name);
        let mut rank = 0..;
        contents.retain(|row| rank.next() < Some(MOST_CONTENTS) || row.type_name == item_type);
        Ok(Suspect {
            kind: site.kind(items, &path),
            summary: self.summary(&facts),
            retained,
            share,
            off_heap: None,
            address: object.address,
            type_name: self.graph.types.name(object.type_id),
            holder: site.holder.name.clone(),
            items: TypeCount::new(item_type, items.count, items.bytes),
            expression: path.expression(),
            path: path.links(),
            root: path.root,
            contents,
        })
    }
}
