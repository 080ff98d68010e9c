//! What is kept of the samples, and which of their figures are judged.

use tospace_monitor::{FEWEST_SAMPLES, History};
use tospace_native::category;
use tospace_protocol::{Census, LiveHeap, Sample, SeriesKind, Trends};

#[derive(Default)]
pub struct Record {
    history: History,
    heap_category: &'static str,
    /// How many notes each of the last censuses had, newest first.
    recent_notes: [Option<usize>; 4],
    seconds: f64,
    samples: u64,
    heap_samples: u64,
    has_heap: bool,
    /// Those of the last sample.
    notes: Vec<String>,
}

impl Record {
    pub fn add_totals(&mut self, sample: &Sample) {
        let [heap, container] = [sample.heap, sample.container].map(|usage| usage.map(|it| it.used as i64));
        let totals = [("resident set", sample.rss), ("heap in use", heap), ("container", container)];
        self.history.add(
            SeriesKind::Total,
            sample.seconds,
            totals.into_iter().filter_map(|(name, it)| Some((name, it?))),
        );
        (self.seconds, self.samples, self.has_heap) =
            (sample.seconds, self.samples + 1, self.has_heap || heap.is_some());
        self.notes.clone_from(&sample.notes);
    }

    /// One with more notes than is usual has missed something that was changing, and would show as a fall.
    pub fn add_census(&mut self, sample: &Sample, census: &Census, heap_category: &'static str) {
        self.heap_category = heap_category;
        self.recent_notes.rotate_right(1);
        self.recent_notes[0] = Some(census.notes.len());
        if self.recent_notes.iter().flatten().any(|&count| count < census.notes.len()) {
            return;
        }
        let categories = sample.categories.iter().map(|(name, &bytes)| (&**name, bytes));
        self.history.add(SeriesKind::Category, sample.seconds, categories);
        // Unlike malloc's own total, this leaves out a collected heap that is taken from malloc.
        let in_use = census.categories.iter().filter(|it| it.name == category::MALLOC_IN_USE);
        let counted = sample.counted.iter().filter(|(name, _)| *name != category::MALLOC_IN_USE);
        let figures = in_use.map(|it| (&*it.name, it.committed)).chain(counted.map(|(name, it)| (&**name, it.bytes)));
        self.history.add(SeriesKind::Malloc, sample.seconds, figures);
    }

    pub fn add_live(&mut self, seconds: f64, live: &LiveHeap) {
        let off_heap = live.off_heap_owners.iter().map(|it| (&*it.holder, it.bytes as i64));
        self.history.add(SeriesKind::Live, seconds, [("live heap", live.bytes)]);
        self.history.add(SeriesKind::Type, seconds, live.types.iter().map(|it| (&*it.type_name, it.bytes)));
        self.history.add(SeriesKind::Owner, seconds, live.owners.iter().map(|it| (&*it.holder, it.bytes)));
        self.history.add(SeriesKind::OffHeapOwner, seconds, off_heap);
        self.heap_samples += 1;
    }

    pub fn trends(&self, with_series: bool) -> Trends {
        // Garbage alone makes ever more of a heap and of the collector's tables resident. Malloc has a finer figure.
        let unjudged = [self.heap_category, category::GC, category::MALLOC_IN_USE];
        let [growing, unsteady] =
            self.history.trends(|kind, name| kind != SeriesKind::Category || !unjudged.contains(&name));
        let &Self { seconds, samples, heap_samples, .. } = self;
        let too_few = |what, count| {
            format!(
                "{what} is not judged, as that takes {FEWEST_SAMPLES} samples and there are {count}: monitor for longer, or more often"
            )
        };
        let mut notes = self.notes.clone();
        if samples < FEWEST_SAMPLES as u64 {
            notes.push(too_few("growth", samples));
        } else if self.has_heap && heap_samples < FEWEST_SAMPLES as u64 {
            notes.push(too_few("the live heap", heap_samples));
        }
        let series = with_series.then(|| self.history.series(&growing));
        Trends { growing, unsteady, seconds, samples, heap_samples, series, notes }
    }
}
