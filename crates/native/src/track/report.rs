//! Joining what the recorder has seen with a census.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rangemap::RangeMap;
use rustc_hash::FxHashMap;
use tospace_protocol::{Address, Error, ErrorKind, Frame, RegionSite, Site, Snapshot, Tally, TrackMode, Tracked};
use tospace_symbols::Modules;
use tospace_target::Job;

use super::code::Place;
use super::drain::Ledger;
use super::layout::{CUT, LOST, SAMPLE_INTERVAL};
use super::regions::Piece;
use super::staging::{SiteKey, Tag, Weight};
use crate::census::census;
use crate::diff::merged;
use crate::facts::{Counter, Facts, Label, NativeFacts, category};
use crate::{Span, length, overlap};

/// With more sites than this, those under [`SMALL_SITE`] bytes are summed in one that has no frames.
const MANY_SITES: usize = 2000;
const SMALL_SITE: i64 = 1024;

/// A copy of the ledger's totals. Naming frames is slow, and the target may be waiting for the ledger.
pub(super) struct Extract {
    modules: Arc<Modules>,
    runtime: Option<Arc<dyn NativeFacts>>,
    sites: Vec<(SiteKey, Weight)>,
    arenas: Vec<(Tag, u64)>,
    pieces: RangeMap<u64, Piece>,
    stacks: FxHashMap<u64, Arc<[u32]>>,
    places: FxHashMap<u32, Place>,
    tags: Vec<String>,
    mode: TrackMode,
    peak_bytes: i64,
    lost: u64,
    notes: Vec<String>,
}

impl Extract {
    pub fn of(ledger: &Ledger, words: &[AtomicU64], mode: TrackMode) -> Self {
        let Ledger { code, staging, .. } = ledger;
        let sites: Vec<_> = staging.sites.totals.iter().copied().filter(|it| it.1 != Weight::default()).collect();
        let pieces = staging.regions.pieces.clone();
        let keys = sites.iter().map(|site| site.0).chain(pieces.iter().map(|(_, piece)| piece.site));
        let stacks: FxHashMap<_, _> =
            keys.filter_map(|key| Some((key.stack, code.stacks.get(&key.stack)?.clone()))).collect();
        let mut places = FxHashMap::default();
        for &number in stacks.values().flat_map(|stack| &**stack) {
            places.entry(number).or_insert_with(|| code.places[number as usize].clone());
        }

        let (lost, mut notes) = (words[LOST].load(Relaxed).saturating_add(ledger.damaged), Vec::new());
        if mode == TrackMode::Sampled {
            let interval = SAMPLE_INTERVAL as u64 >> 10;
            notes.push(format!("tracked blocks are estimated from one sample in {interval} KiB allocated"));
        }
        if lost > 0 {
            notes.push(format!("{lost} records were dropped, so tracked figures are not exact"));
        }
        if code.is_full {
            notes.push(
                "tracking ran out of room for call sites or categories, so some are cut short or left out".into(),
            );
        } else if words[CUT].load(Relaxed) > 0 {
            notes.push("some stacks are cut short, because tospace did not answer the recorder in time".into());
        }
        let (modules, runtime, tags) = (code.modules.clone(), code.runtime.clone(), ledger.tags.clone());
        let (arenas, peak_bytes) = (staging.arenas.values().copied().collect(), staging.peak_bytes);
        Self { modules, runtime, sites, arenas, pieces, stacks, places, tags, mode, peak_bytes, lost, notes }
    }

    /// If the process has ended, there is no census, and the snapshot has the tracked figures alone.
    pub fn snapshot(self, job: &Job) -> Result<Snapshot, Error> {
        let mut names = FxHashMap::default();
        for (&number, place) in &self.places {
            job.advance("naming call sites", names.len() as u64, self.places.len() as u64)?;
            names.insert(number, place.frames());
        }
        let frames = |key: SiteKey| -> Vec<Frame> {
            let stack = self.stacks.get(&key.stack).into_iter().flat_map(|stack| &**stack);
            stack.flat_map(|number| names[number].iter().cloned()).collect()
        };
        let mut facts = self.runtime.as_ref().map(|runtime| runtime.facts()).unwrap_or_default();
        let sites = self.sites(&mut facts, frames);
        let region_sites = self.region_sites(&mut facts, frames);
        let counters = facts.counters.clone();

        let mut snapshot = match census(&self.modules, facts, job) {
            Ok(snapshot) => snapshot,
            Err(error) if error.kind != ErrorKind::TargetExited => return Err(error),
            Err(_) => Snapshot {
                categories: merged(counters.into_iter().map(|counter| counter.category(None))),
                notes: vec!["the program ended with no last census, so only tracked figures are known".into()],
                ..Snapshot::default()
            },
        };
        let mut total = Tally::default();
        sites.iter().for_each(|site| total += Tally { bytes: site.bytes, count: site.count });
        let Tally { bytes, count } = total;
        snapshot.tracked = Some(Tracked { mode: self.mode, bytes, count, peak_bytes: self.peak_bytes.max(bytes) });
        snapshot.lost_records = self.lost.min(i64::MAX as u64) as i64;
        snapshot.notes.extend(self.notes);
        (snapshot.sites, snapshot.region_sites) = (Some(sites), Some(region_sites));
        Ok(snapshot)
    }

    fn tag(&self, tag: Tag) -> Option<&str> {
        Some(self.tags[usize::from(tag.0)].as_str()).filter(|name| !name.is_empty())
    }

    /// Also adds the counters for blocks and arenas.
    fn sites(&self, facts: &mut Facts, frames: impl Fn(SiteKey) -> Vec<Frame>) -> Vec<Site> {
        // A runtime's own counters already cover the blocks that it would put in its categories.
        let runtime_counts = !facts.counters.is_empty();
        let mut count =
            |category: &str, malloc, arena| facts.counters.push(Counter { category: category.into(), malloc, arena });
        let (mut sites, mut pool) = (Vec::new(), None::<Tally>);
        for &(key, weight) in &self.sites {
            let (frames, tally) = (frames(key), Tally { bytes: weight.bytes, count: weight.count() });
            let derived = self.runtime.as_ref().and_then(|runtime| runtime.categorize(&frames));
            let name = self.tag(key.tag).or(derived).unwrap_or(category::MALLOC_IN_USE);
            match key.tag {
                Tag::CHUNK => *pool.get_or_insert_default() += tally,
                Tag(0) if runtime_counts && derived.is_some() => {}
                _ => count(name, Some(tally), None),
            }
            sites.push(Site { category: name.into(), bytes: tally.bytes, count: tally.count, frames });
        }
        for &(tag, size) in &self.arenas {
            let bytes = size.min(i64::MAX as u64) as i64;
            count(self.tag(tag).unwrap_or(category::MALLOC_IN_USE), None, Some(Tally { bytes, count: 1 }));
            pool.iter_mut().for_each(|pool| pool.bytes = pool.bytes.saturating_sub(bytes).max(0));
        }
        if pool.is_some() {
            count(category::POOLED_CHUNKS, pool, None);
        }
        let mut sites = merged(sites);
        if sites.len() > MANY_SITES {
            sites.iter_mut().filter(|site| site.bytes < SMALL_SITE).for_each(|site| site.frames.clear());
            sites = merged(sites);
        }
        sites
    }

    /// Also adds the labels of regions. The C library unmaps with no hook, so the kernel's word counts too.
    fn region_sites(&self, facts: &mut Facts, frames: impl Fn(SiteKey) -> Vec<Frame>) -> Vec<RegionSite> {
        let mappings = self.modules.target().mappings().unwrap_or_default();
        let mapped = |span: &Span, committed: bool| -> i64 {
            let first = mappings.partition_point(|mapping| mapping.range.end <= span.start);
            let touched = mappings[first..].iter().take_while(|mapping| mapping.range.start < span.end);
            let counted = touched.filter(|it| !committed || it.readable || it.writable || it.executable);
            let bytes = counted.map(|mapping| length(&overlap(&mapping.range, span))).sum();
            (if mappings.is_empty() { length(span) } else { bytes }) as i64
        };
        let mut named = RangeMap::new();
        for label in facts.labels.iter().rev().filter(|label| !label.range.is_empty()) {
            named.insert(label.range.clone(), label.category.clone());
        }
        let pieces: Vec<_> =
            self.pieces.iter().map(|(pages, piece)| (Address(pages.start)..Address(pages.end), piece)).collect();
        let (mut sites, mut tagged) = (Vec::new(), Vec::new());
        for region in pieces.chunk_by(|one, next| one.0.end == next.0.start && one.1.site == next.1.site) {
            let (range, key) = (region[0].0.start..region[region.len() - 1].0.end, region[0].1.site);
            let frames = frames(key);
            let caller = frames.first().cloned().unwrap_or_default();
            let by_module = format!("mapped by {}", caller.module.as_deref().unwrap_or("generated code"));
            let name = self.tag(key.tag).or(named.get(&range.start).map(String::as_str)).unwrap_or(&by_module);
            sites.push(RegionSite {
                category: name.into(),
                reserved: mapped(&range, false),
                committed: region.iter().filter(|(_, piece)| piece.committed).map(|(span, _)| mapped(span, true)).sum(),
                frames,
            });
            match self.tag(key.tag) {
                Some(tag) => tagged.push(Label { range, category: tag.into(), name: caller.function }),
                None => facts.fallbacks.push(Label { range, category: by_module, name: caller.function }),
            }
        }
        facts.labels.splice(0..0, tagged);
        merged(sites)
    }
}
