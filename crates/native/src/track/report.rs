//! Joining what the recorder has seen with a census.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rangemap::RangeMap;
use rustc_hash::FxHashMap;
use tospace_job::Job;
use tospace_protocol::{Address, Census, Error, ErrorKind, Frame, RegionSite, Site, Tally, TrackMode, Tracked};
use tospace_symbols::Modules;
use tospace_target::Mapping;

use super::code::Place;
use super::drain::Ledger;
use super::layout::{CUT, LOST, SAMPLE_INTERVAL};
use super::regions::Piece;
use super::staging::{SiteKey, Tag, Weight};
use crate::census::{census, mapped_parts};
use crate::diff::merged;
use crate::facts::{Counter, Label, NativeFacts, category};
use crate::{Span, length};

/// With more sites than this, those under [`SMALL_SITE`] bytes are summed in one that has no frames.
const MANY_SITES: usize = 2000;
const SMALL_SITE: i64 = 1024;

/// A copy of the ledger's totals, so that the target need not wait for what is done with them.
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

/// All that has to be read from the process. Naming the frames is slow, and can be done when it has gone.
pub(super) struct Reading {
    extract: Extract,
    census: Census,
    /// Their frames are yet to be filled in.
    regions: Vec<(SiteKey, RegionSite)>,
    /// The runtime's own counters already cover the blocks that it would put in its categories.
    runtime_counts: bool,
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

    /// If the process has ended, there is no census, and only the tracked figures are known.
    pub fn with_census(self, job: &Job) -> Result<Reading, Error> {
        let mut facts = self.runtime.as_ref().map(|runtime| runtime.facts()).unwrap_or_default();
        let runtime_counts = !facts.counters.is_empty();
        let mut regions = self.regions(&self.modules.target().mappings().unwrap_or_default());
        let labels = |is_tagged: bool| {
            let chosen = regions.iter().filter(move |(key, ..)| (key.tag != Tag::default()) == is_tagged);
            chosen.map(|(_, range, site)| Label { range: range.clone(), category: site.category.clone(), name: None })
        };
        facts.labels.splice(0..0, labels(true));
        facts.fallbacks.extend(labels(false));
        let census = census(&self.modules, facts, job).or_else(|error| {
            let notes = vec!["the program ended with no last census, so only tracked figures are known".into()];
            if error.kind == ErrorKind::TargetExited { Ok(Census { notes, ..Census::default() }) } else { Err(error) }
        })?;
        let map = census.map.as_deref().unwrap_or_default();
        for (_, range, site) in &mut regions {
            let first = map.get(map.partition_point(|region| region.end <= range.start));
            site.category = first.filter(|it| it.start < range.end).map_or(&site.category, |it| &it.category).clone();
        }
        let regions = regions.into_iter().map(|(key, _, site)| (key, site)).collect();
        Ok(Reading { extract: self, census, regions, runtime_counts })
    }

    fn tag(&self, tag: Tag) -> Option<&str> {
        Some(self.tags[usize::from(tag.0)].as_str()).filter(|name| !name.is_empty())
    }

    fn stack(&self, key: SiteKey) -> &[u32] {
        self.stacks.get(&key.stack).map_or(&[], |stack| stack)
    }

    /// The C library unmaps with no hook, so the kernel's word counts too, while there are `mappings`.
    fn regions(&self, mappings: &[Mapping]) -> Vec<(SiteKey, Span, RegionSite)> {
        let mapped = |span: &Span, must_be_accessible: bool| -> i64 {
            let parts = mapped_parts(mappings, span).filter(|&(_, is_accessible)| is_accessible || !must_be_accessible);
            (if mappings.is_empty() { length(span) } else { parts.map(|(part, _)| length(&part)).sum() }) as i64
        };
        let pieces: Vec<_> =
            self.pieces.iter().map(|(pages, piece)| (Address(pages.start)..Address(pages.end), piece)).collect();
        let region = |run: &[(Span, &Piece)]| {
            let (range, key) = (run[0].0.start..run[run.len() - 1].0.end, run[0].1.site);
            let caller = match self.stack(key).first().map(|number| &self.places[number]) {
                Some(Place::Native(module, _)) => module.name(),
                _ => "generated code",
            };
            let category = self.tag(key.tag).map_or_else(|| format!("mapped by {caller}"), String::from);
            let committed = run.iter().filter(|(_, piece)| piece.committed).map(|(span, _)| mapped(span, true)).sum();
            let site = RegionSite { category, reserved: mapped(&range, false), committed, frames: Vec::new() };
            (key, range, site)
        };
        pieces.chunk_by(|one, next| one.0.end == next.0.start && one.1.site == next.1.site).map(region).collect()
    }
}

impl Reading {
    pub fn snapshot(&self, job: &Job) -> Result<Census, Error> {
        let Self { extract, census, regions, .. } = self;
        let mut names = FxHashMap::default();
        for (&number, place) in &extract.places {
            job.advance("naming call sites", names.len() as u64, extract.places.len() as u64)?;
            names.insert(number, place.frames());
        }
        let frames = |key| extract.stack(key).iter().flat_map(|number| names[number].iter().cloned()).collect();
        let (sites, counters) = self.sites(frames);
        let counted = counters.into_iter().map(|counter| counter.category(census.rss.map(|_| 0)));
        let mut total = Tally::default();
        sites.iter().for_each(|site| total += Tally { bytes: site.bytes, count: site.count });
        let Tally { bytes, count } = total;
        Ok(Census {
            tracked: Some(Tracked { mode: extract.mode, bytes, count, peak_bytes: extract.peak_bytes.max(bytes) }),
            lost_records: extract.lost.min(i64::MAX as u64) as i64,
            categories: merged(census.categories.iter().cloned().chain(counted)),
            sites: Some(sites),
            region_sites: Some(merged(
                regions.iter().map(|(key, site)| RegionSite { frames: frames(*key), ..site.clone() }),
            )),
            notes: [&census.notes[..], &extract.notes].concat(),
            ..census.clone()
        })
    }

    /// The sites of blocks, and what blocks and arenas add to each category.
    fn sites(&self, frames: impl Fn(SiteKey) -> Vec<Frame>) -> (Vec<Site>, Vec<Counter>) {
        let extract = &self.extract;
        let (mut sites, mut counters, mut pool) = (Vec::new(), Vec::new(), None::<Tally>);
        let mut count =
            |category: &str, malloc, arena| counters.push(Counter { category: category.into(), malloc, arena });
        for &(key, weight) in &extract.sites {
            let (frames, tally) = (frames(key), Tally { bytes: weight.bytes, count: weight.count() });
            let derived = extract.runtime.as_ref().and_then(|runtime| runtime.categorize(&frames));
            let name = extract.tag(key.tag).or(derived).unwrap_or(category::MALLOC_IN_USE);
            match key.tag {
                Tag::CHUNK => *pool.get_or_insert_default() += tally,
                Tag(0) if self.runtime_counts && derived.is_some() => {}
                _ => count(name, Some(tally), None),
            }
            sites.push(Site { category: name.into(), bytes: tally.bytes, count: tally.count, frames });
        }
        for &(tag, size) in &extract.arenas {
            let bytes = size.min(i64::MAX as u64) as i64;
            count(extract.tag(tag).unwrap_or(category::MALLOC_IN_USE), None, Some(Tally { bytes, count: 1 }));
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
        (sites, counters)
    }
}
