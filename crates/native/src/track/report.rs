//! Joining what the recorder has seen with a census.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rangemap::RangeMap;
use rustc_hash::FxHashMap;
use tospace_job::Job;
use tospace_protocol::{Address, Census, Error, ErrorKind, Frame, RegionSite, Site, Tally, TrackMode, Tracked};
use tospace_symbols::Modules;
use tospace_target::Mapping;

use super::application::{Origin, application_frame};
use super::code::CallSite;
use super::drain::Drain;
use super::layout::{LOST, SAMPLE_INTERVAL, TRUNCATED};
use super::patch::is_hooked;
use super::regions::Piece;
use super::staging::{SiteKey, Tag, Weight};
use crate::census::census;
use crate::diff::merged;
use crate::facts::{Counter, Label, NativeFacts, category};
use crate::{Span, length, mapped_parts};

/// With more sites than this, those under [`SMALL_SITE`] bytes are summed in one that has no frames.
const MANY_SITES: usize = 2000;
const SMALL_SITE: i64 = 1024;

/// A copy of the drain's totals, so that the target need not wait for what is done with them.
pub(super) struct Totals {
    modules: Arc<Modules>,
    runtime: Option<Arc<dyn NativeFacts>>,
    sites: Vec<(SiteKey, Weight)>,
    arenas: Vec<(Tag, u64)>,
    pieces: RangeMap<u64, Piece>,
    stacks: FxHashMap<u64, Arc<[u32]>>,
    call_sites: FxHashMap<u32, CallSite>,
    tags: Vec<String>,
    mode: TrackMode,
    peak_bytes: i64,
    lost: u64,
    notes: Vec<String>,
}

/// All that has to be read from the process. Naming the frames is slow, and can be done when it has gone.
pub(super) struct Reading {
    totals: Totals,
    census: Census,
    /// Their frames are yet to be filled in.
    regions: Vec<(SiteKey, RegionSite)>,
    /// The runtime's own counters already cover the blocks that it would put in its categories.
    runtime_counts: bool,
}

impl Totals {
    pub fn of(drain: &Drain, words: &[AtomicU64], mode: TrackMode) -> Self {
        let Drain { code, staging, .. } = drain;
        let sites: Vec<_> = staging.sites.totals.iter().copied().filter(|it| it.1 != Weight::default()).collect();
        let pieces = staging.regions.pieces.clone();
        let keys = sites.iter().map(|site| site.0).chain(pieces.iter().map(|(_, piece)| piece.site));
        let stacks: FxHashMap<_, _> =
            keys.filter_map(|key| Some((key.stack, code.stacks.get(&key.stack)?.clone()))).collect();
        let mut call_sites = FxHashMap::default();
        for &number in stacks.values().flat_map(|stack| &**stack) {
            call_sites.entry(number).or_insert_with(|| code.call_sites[number as usize].clone());
        }

        let (lost, mut notes) = (words[LOST].load(Relaxed).saturating_add(drain.damaged), Vec::new());
        if mode == TrackMode::Sampled {
            let interval = SAMPLE_INTERVAL as u64 >> 10;
            notes.push(format!("tracked blocks are estimated from one sample in {interval} KiB allocated"));
        }
        if lost > 0 {
            notes.push(format!("{lost} records were dropped, so tracked figures are not exact"));
        }
        let target = &**code.modules.target();
        if let Some(missed) = code.hooked.functions.iter().find(|it| is_hooked(target, words, it) == Some(false)) {
            let module = missed.module.name();
            notes.push(format!(
                "a copy of {module} could not be hooked as it was loaded, so its blocks are not tracked"
            ));
        }
        if code.is_full {
            notes.push(
                "tracking ran out of room for call sites or categories, so some are cut short or left out".into(),
            );
        } else if words[TRUNCATED].load(Relaxed) > 0 {
            notes.push("some stacks are cut short, because tospace did not answer the recorder in time".into());
        }
        let (modules, runtime, tags) = (code.modules.clone(), code.runtime.clone(), drain.tags.clone());
        let (arenas, peak_bytes) = (staging.arenas.values().copied().collect(), staging.peak_bytes);
        Self { modules, runtime, sites, arenas, pieces, stacks, call_sites, tags, mode, peak_bytes, lost, notes }
    }

    /// If the process has ended, there is no census, and only the tracked figures are known.
    pub fn with_census(self, job: &Job) -> Result<Reading, Error> {
        let mut facts = self.runtime.as_ref().map(|runtime| runtime.facts()).unwrap_or_default();
        let runtime_counts = facts.counts_own_malloc;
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
        Ok(Reading { totals: self, census, regions, runtime_counts })
    }

    fn tag(&self, tag: Tag) -> Option<&str> {
        Some(self.tags[usize::from(tag.0)].as_str()).filter(|name| !name.is_empty())
    }

    fn stack(&self, key: SiteKey) -> &[u32] {
        self.stacks.get(&key.stack).map_or(&[], |stack| stack)
    }

    /// A direct system call unmaps with no hook, so sizes are checked against `mappings`, while there are any.
    fn regions(&self, mappings: &[Mapping]) -> Vec<(SiteKey, Span, RegionSite)> {
        let mapped = |span: &Span, must_be_accessible: bool| -> i64 {
            let parts = mapped_parts(mappings, span).filter(|&(_, is_accessible)| is_accessible || !must_be_accessible);
            (if mappings.is_empty() { length(span) } else { parts.map(|(part, _)| length(&part)).sum() }) as i64
        };
        let pieces: Vec<_> =
            self.pieces.iter().map(|(pages, piece)| (Address(pages.start)..Address(pages.end), piece)).collect();
        let region = |run: &[(Span, &Piece)]| {
            let (range, key) = (run[0].0.start..run[run.len() - 1].0.end, run[0].1.site);
            let caller = match self.stack(key).first().map(|number| &self.call_sites[number]) {
                Some(CallSite::Native(module, _)) => module.name(),
                _ => "generated code",
            };
            let category = self.tag(key.tag).map_or_else(|| format!("mapped by {caller}"), String::from);
            let committed = run.iter().filter(|(_, piece)| piece.committed).map(|(span, _)| mapped(span, true)).sum();
            let site = RegionSite { category, reserved: mapped(&range, false), committed, ..RegionSite::default() };
            (key, range, site)
        };
        pieces.chunk_by(|one, next| one.0.end == next.0.start && one.1.site == next.1.site).map(region).collect()
    }
}

impl Reading {
    pub fn snapshot(&self, job: &Job) -> Result<Census, Error> {
        let Self { totals, census, regions, .. } = self;
        let mut names = FxHashMap::default();
        for (&number, call_site) in &totals.call_sites {
            job.advance("naming call sites", names.len() as u64, totals.call_sites.len() as u64)?;
            let origin =
                |frame: Frame| (Origin::of(&frame, call_site, &totals.modules, totals.runtime.as_deref()), frame);
            names.insert(number, call_site.frames().into_iter().map(origin).collect::<Vec<_>>());
        }
        let frames = |key| {
            let (origins, frames): (Vec<_>, _) = totals.stack(key).iter().flat_map(|it| &names[it]).cloned().unzip();
            (frames, application_frame(&origins))
        };
        let (sites, counters) = self.sites(frames);
        let counted = counters.into_iter().map(|counter| counter.category(census.rss.map(|_| 0)));
        let mut total = Tally::default();
        sites.iter().for_each(|site| total += Tally { bytes: site.bytes, count: site.count });
        let Tally { bytes, count } = total;
        Ok(Census {
            tracked: Some(Tracked { mode: totals.mode, bytes, count, peak_bytes: totals.peak_bytes.max(bytes) }),
            lost_records: totals.lost.min(i64::MAX as u64) as i64,
            categories: merged(census.categories.iter().cloned().chain(counted)),
            sites: Some(sites),
            region_sites: Some(merged(regions.iter().map(|(key, site)| {
                let (frames, application_frame) = frames(*key);
                RegionSite { frames, application_frame, ..site.clone() }
            }))),
            notes: [&census.notes[..], &totals.notes].concat(),
            ..census.clone()
        })
    }

    /// The sites of blocks, and what blocks and arenas add to each category.
    fn sites(&self, frames: impl Fn(SiteKey) -> (Vec<Frame>, Option<u32>)) -> (Vec<Site>, Vec<Counter>) {
        let totals = &self.totals;
        let (mut sites, mut counters, mut pool) = (Vec::new(), Vec::new(), None::<Tally>);
        let mut count =
            |category: &str, malloc, arena| counters.push(Counter { category: category.into(), malloc, arena });
        for &(key, weight) in &totals.sites {
            let ((frames, application_frame), tally) =
                (frames(key), Tally { bytes: weight.bytes, count: weight.count() });
            let derived = totals.runtime.as_ref().and_then(|runtime| runtime.categorize(&frames));
            let name = totals.tag(key.tag).or(derived).unwrap_or(category::MALLOC_IN_USE);
            let is_counted = || totals.runtime.as_ref().is_some_and(|runtime| runtime.is_counted(&frames));
            match key.tag {
                Tag::CHUNK => *pool.get_or_insert_default() += tally,
                Tag(0) if derived.is_some() && (self.runtime_counts || is_counted()) => {}
                _ => count(name, Some(tally), None),
            }
            sites.push(Site {
                category: name.into(),
                bytes: tally.bytes,
                count: tally.count,
                frames,
                application_frame,
            });
        }
        for &(tag, size) in &totals.arenas {
            let bytes = size.min(i64::MAX as u64) as i64;
            count(totals.tag(tag).unwrap_or(category::MALLOC_IN_USE), None, Some(Tally { bytes, count: 1 }));
            pool.iter_mut().for_each(|pool| pool.bytes = pool.bytes.saturating_sub(bytes).max(0));
        }
        if pool.is_some() {
            count(category::POOLED_CHUNKS, pool, None);
        }
        let mut sites = merged(sites);
        if sites.len() > MANY_SITES {
            sites
                .iter_mut()
                .filter(|site| site.bytes < SMALL_SITE)
                .for_each(|site| (site.frames, site.application_frame) = (Vec::new(), None));
            sites = merged(sites);
        }
        (sites, counters)
    }
}
