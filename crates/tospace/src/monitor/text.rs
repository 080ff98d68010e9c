//! Samples and trends, for people.

use tospace_protocol::{Sample, SeriesKind, Trend, Trends};

use crate::text::{BOLD, DIM, Text, count, counted, or_blank, signed, size};

/// Rows of what grows.
const ROWS: usize = 15;

/// `1:02:03`.
fn clock(seconds: f64) -> String {
    let seconds = seconds.round() as u64;
    format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}

fn columns(cells: [&str; 7]) -> String {
    let [elapsed, figures @ ..] = cells;
    figures.iter().fold(format!("{elapsed:>8}"), |line, cell| format!("{line}  {cell:>11}")).trim_end().into()
}

/// One line, and the notes that the sample before did not have. The first comes with the headings.
pub fn sample(text: &mut Text, sample: &Sample, earlier_notes: Option<&[String]>) {
    if earlier_notes.is_none() {
        text.styled(BOLD, columns(["ELAPSED", "RESIDENT", "MALLOC", "HEAP", "LIVE", "COLLECTIONS", "PAUSED"]));
    }
    let sizes = [
        sample.rss,
        sample.malloc_in_use,
        sample.heap.map(|it| it.used as i64),
        sample.live.as_ref().map(|it| it.bytes),
    ];
    let [rss, malloc, heap, live] = sizes.map(|bytes| or_blank(bytes.map(size)));
    let paused = or_blank((sample.paused_ms > 0.0).then(|| format!("{:.1} ms", sample.paused_ms)));
    text.line(columns([
        &clock(sample.seconds),
        &rss,
        &malloc,
        &heap,
        &live,
        &or_blank(sample.collections.map(count)),
        &paused,
    ]));
    sample
        .notes
        .iter()
        .filter(|note| !earlier_notes.unwrap_or_default().contains(note))
        .for_each(|note| text.note(note));
}

fn what(Trend { name, kind, .. }: &Trend) -> String {
    match kind {
        SeriesKind::Category => format!("{name}, resident"),
        SeriesKind::Type => format!("instances of {name}"),
        SeriesKind::Owner => format!("held by {name}"),
        SeriesKind::OffHeapOwner => format!("off the heap, held by {name}"),
        SeriesKind::Total | SeriesKind::Malloc | SeriesKind::Live => name.clone(),
    }
}

pub fn trends(text: &mut Text, trends: &Trends) {
    text.blank();
    if trends.growing.is_empty() {
        text.styled(BOLD, "no steady growth was found");
    } else {
        let row = |it: &Trend| [signed(size, it.bytes_per_hour), size(it.bytes), clock(it.seconds), what(it)];
        text.table([">PER HOUR", ">NOW", ">OVER", "WHAT GROWS"], trends.growing.iter().take(ROWS).map(row));
        if trends.growing.len() > ROWS {
            text.styled(DIM, format_args!("… and {} more: --json lists them", trends.growing.len() - ROWS));
        }
    }
    for trend in &trends.unsteady {
        let rise = (trend.bytes_per_hour as f64 * trend.seconds / 3600.0) as i64;
        text.styled(DIM, format_args!("rose by {}, but not steadily: {}", size(rise), what(trend)));
    }
    let of_heap =
        or_blank((trends.heap_samples > 0).then(|| format!(", {} with the live heap", count(trends.heap_samples))));
    text.styled(DIM, format_args!("{} in {}{of_heap}", counted(trends.samples, "sample"), clock(trends.seconds)));
    trends.notes.iter().for_each(|note| text.note(note));
}
