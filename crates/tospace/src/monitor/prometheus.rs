//! The latest figures in Prometheus's text format, as node_exporter's textfile collector reads it.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};

use tospace_protocol::{LiveHeap, Sample, Trend, Trends};

struct Exposition {
    text: String,
    pid: u32,
}

/// A label, after its comma. The format has three escapes, and other control characters are left out.
fn label(name: &str, value: &str) -> String {
    let value = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n").replace(char::is_control, "");
    format!(",{name}=\"{value}\"")
}

impl Exposition {
    /// A metric with no rows is left out.
    fn rows(&mut self, name: &str, help: &str, rows: impl IntoIterator<Item = (String, impl Display)>) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        for (index, (labels, value)) in rows.into_iter().enumerate() {
            if index == 0 {
                let _ = writeln!(self.text, "# HELP tospace_{name} {help}\n# TYPE tospace_{name} {kind}");
            }
            let _ = writeln!(self.text, "tospace_{name}{{pid=\"{}\"{labels}}} {value}", self.pid);
        }
    }

    fn one(&mut self, name: &str, help: &str, value: Option<impl Display>) {
        self.rows(name, help, value.map(|value| (String::new(), value)));
    }

    /// Figures of one name are added up, as no two rows may have the same labels.
    fn by<'a>(&mut self, name: &str, help: &str, key: &str, figures: impl Iterator<Item = (&'a str, i64)>) {
        let mut sums = BTreeMap::<String, i64>::new();
        figures.for_each(|(value, figure)| *sums.entry(label(key, value)).or_default() += figure);
        self.rows(name, help, sums);
    }
}

/// `live` is the latest that any sample had.
pub fn exposition(pid: u32, sample: &Sample, live: Option<&LiveHeap>, trends: &Trends) -> String {
    let mut out = Exposition { text: String::new(), pid };
    out.one("sample_timestamp_seconds", "When the sample was taken.", Some(sample.time));
    out.one("sample_paused_seconds", "How long it paused the process.", Some(sample.paused_ms / 1000.0));
    let categories = sample.categories.iter().map(|(name, &bytes)| (&**name, bytes));
    out.by("resident_bytes", "The resident set, by category.", "category", categories);
    out.one("swapped_bytes", "Memory in swap.", sample.swapped);
    out.one("threads", "Threads of the process.", sample.threads);
    out.one("malloc_in_use_bytes", "Malloc's blocks in use.", sample.malloc_in_use);
    out.one("malloc_free_bytes", "What malloc has free and resident.", sample.malloc_free);
    let counted = sample.counted.iter().map(|(name, tally)| (&**name, tally.bytes));
    out.by("malloc_counted_bytes", "The blocks that the runtime counts, by category.", "category", counted);
    out.one("collections_total", "Collections completed.", sample.collections);
    out.one("heap_used_bytes", "The heap in use, with garbage.", sample.heap.map(|it| it.used));
    out.one("heap_limit_bytes", "The most that the heap may take.", sample.heap.and_then(|it| it.limit));
    out.one("container_used_bytes", "What the cgroup uses, without page cache.", sample.container.map(|it| it.used));
    out.one("container_limit_bytes", "The cgroup's limit.", sample.container.and_then(|it| it.limit));
    if let Some(LiveHeap { bytes, objects, types, owners, off_heap_owners }) = live {
        out.one("live_bytes", "What is reachable in the heap.", Some(bytes));
        out.one("live_objects", "Reachable objects.", Some(objects));
        out.by("live_type_bytes", "The largest types.", "type", types.iter().map(|it| (&*it.type_name, it.bytes)));
        let owners = owners.iter().map(|it| (&*it.holder, it.bytes));
        out.by("live_owner_bytes", "What the fields that hold most retain.", "holder", owners);
        let owners = off_heap_owners.iter().map(|it| (&*it.holder, it.bytes as i64));
        out.by("off_heap_owner_bytes", "Native memory, by the field that holds its owners.", "holder", owners);
    }
    let row = |it: &Trend| {
        (label("kind", &it.kind.to_string()) + &label("name", &it.name), it.bytes_per_hour as f64 / 3600.0)
    };
    out.rows("growth_bytes_per_second", "What grows steadily.", BTreeMap::from_iter(trends.growing.iter().map(row)));
    out.text
}

#[cfg(test)]
mod tests {
    use tospace_protocol::TypeCount;

    use super::*;

    #[test]
    fn a_name_stays_in_its_label_and_has_one_row() {
        let types = vec![TypeCount::new("a\"} 1\n\\\x1b".into(), 1, 8); 2];
        let text =
            exposition(7, &Sample::default(), Some(&LiveHeap { types, ..LiveHeap::default() }), &Trends::default());
        let rows = Vec::from_iter(text.lines().filter(|line| line.starts_with("tospace_live_type")));
        assert_eq!(rows, [r#"tospace_live_type_bytes{pid="7",type="a\"} 1\n\\"} 16"#]);
    }
}
