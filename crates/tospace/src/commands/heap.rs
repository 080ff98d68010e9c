//! The heap as a whole: `info`, `stats`, `histogram`, `compare` and `dump`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde::de::DeserializeOwned;
use tospace_protocol::{self as protocol, *};

use super::{Command, Rows, first};
use crate::context::{Answer, Context, Frontend, Result};
use crate::files::absolute;
use crate::target::CoreFiles;
use crate::text::{BOLD, DIM, Text, WARNING, at, count, counted, cycle, or_blank, share, signed, size};

/// Parses one of the protocol's words.
pub fn word<T>(words: &'static [&'static str]) -> impl TypedValueParser<Value = T>
where
    T: DeserializeOwned + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(words).try_map(|word| serde_json::from_value(word.to_ascii_lowercase().into()))
}

/// Says what an answer could not take in.
pub fn gaps(text: &mut Text, completeness: &Completeness) {
    let gaps = completeness.gaps();
    if !gaps.is_empty() {
        text.note("this answer is not complete");
    }
    first(text, gaps, Some(gaps.len().min(10)), |text, gaps| {
        for Gap { start, bytes, reason } in gaps {
            let place = (*bytes > 0).then(|| format!("{} at {start} left out: ", size(*bytes)));
            text.note(format_args!("{}{reason}", or_blank(place)));
        }
    });
}

/// Name the runtime, collector, phase and spaces, and what is supported here
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tospace info 4242")]
pub struct Info {
    /// List every region of a space, and where the collector's own structures are
    #[arg(long, short)]
    verbose: bool,
}

/// The results of attaching and of `heap.state`, as one object.
#[derive(serde::Serialize, serde::Deserialize)]
struct Overview {
    #[serde(flatten)]
    target: TargetInfo,
    #[serde(flatten)]
    state: Option<At<HeapState>>,
}

/// The session's target, as it is now.
pub fn target_info(cx: &mut Context) -> Result<TargetInfo> {
    let target = cx.call::<methods::Initialize>(Default::default())?.target;
    target.ok_or_else(|| Error::new(ErrorKind::NoTarget, "there is no target: attach to a process or open a core"))
}

/// `process 4242: HotSpot 21.0.4, G1`.
pub fn headline(target: &TargetInfo) -> String {
    let runtime = target.runtime.as_deref().unwrap_or("no known runtime");
    let version = or_blank(target.version.as_ref().map(|version| format!(" {version}")));
    let collector = or_blank(target.collector.as_ref().map(|collector| format!(", {collector}")));
    let source = match &target.file {
        Some(format) => format!("{format} file"),
        None => format!("{} {}", if target.live { "process" } else { "core of process" }, target.pid),
    };
    format!("{source}: {runtime}{version}{collector}")
}

impl Command for Info {
    fn run(self, cx: &mut Context) -> Result {
        let target = target_info(cx)?;
        let state = target.capabilities.heap.then(|| cx.call::<methods::HeapGetState>(Empty {})).transpose()?;
        cx.show(&Answer::of(&Overview { target, state })?, |text, Overview { target, state }| {
            text.styled(BOLD, headline(&target));
            let Capabilities { heap, follow, watchpoints, missing } = target.capabilities;
            let phase = state.as_ref().map(|state| {
                let under_way = if state.gc_started > state.gc_completed { ", one under way" } else { "" };
                ["phase".into(), cycle(state.phase, state.gc_completed) + under_way]
            });
            let present = [
                ("heap", heap, "yes".into()),
                ("follow", follow, "yes".into()),
                ("watchpoints", watchpoints > 0, count(watchpoints)),
            ];
            let present = present.into_iter().filter(|it| it.1).map(|(name, _, value)| [name.into(), value]);
            let mut lacking: BTreeMap<_, Vec<_>> = BTreeMap::new();
            missing.into_iter().for_each(|(name, why)| lacking.entry(why).or_default().push(name));
            text.table(["", ""], phase.into_iter().chain(present));
            lacking
                .iter()
                .for_each(|(why, names)| text.styled(WARNING, format_args!("no {}: {why}", names.join(", "))));
            if let Some(state) = state {
                if state.heaps.len() > 1 {
                    let row = |it: &HeapInfo| {
                        [it.name.to_string(), it.thread.to_string(), count(it.collections), size(it.used)]
                    };
                    text.blank();
                    text.table(["HEAP", ">THREAD", ">COLLECTIONS", ">USED"], state.heaps.iter().map(row));
                }
                spaces(text, &state, self.verbose);
            }
        })
    }
}

/// The regions or chunks that share a name.
pub struct Group<'a> {
    pub name: &'a str,
    pub parts: Vec<&'a SpaceInfo>,
    pub bytes: u64,
    pub used: u64,
}

/// In the order in which each name first comes.
pub fn groups(spaces: &[SpaceInfo]) -> Vec<Group<'_>> {
    let mut groups: Vec<Group> = Vec::new();
    for space in spaces {
        let (name, bytes, used) = (&*space.name, space.end - space.start, space.used);
        match groups.iter_mut().find(|group| group.name == name) {
            Some(group) => {
                group.parts.push(space);
                (group.bytes, group.used) = (group.bytes.saturating_add(bytes), group.used.saturating_add(used));
            }
            None => groups.push(Group { name, parts: vec![space], bytes, used }),
        }
    }
    groups
}

fn spaces(text: &mut Text, state: &HeapState, verbose: bool) {
    let rows = match verbose {
        true => state.spaces.chunks(1).flat_map(groups).collect(),
        false => groups(&state.spaces),
    };
    let row = |Group { name, parts, bytes, used }| {
        let place = match parts[..] {
            [SpaceInfo { start, top, end, .. }] => format!("{start}..{end}, top {top}"),
            _ => counted(parts.len() as u64, "region"),
        };
        [name.into(), size(bytes), size(used), share(used as f64, bytes as f64), place]
    };
    text.blank();
    text.table(["SPACE", ">SIZE", ">USED", ">", "WHERE"], rows.into_iter().map(row));
    if verbose {
        text.blank();
        let rows = state.descriptors.iter().map(|(name, address)| [name.clone(), address.to_string()]);
        text.table(["STRUCTURE", ">ADDRESS"], rows);
    }
}

/// Print the session statistics
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tospace stats 4242 --verbose")]
pub struct Stats {
    /// Add the count of references in each state
    #[arg(long, short)]
    verbose: bool,
}

impl Command for Stats {
    fn run(self, cx: &mut Context) -> Result {
        let answer = cx.ask::<methods::SessionStats>(StatsParams { verbose: self.verbose })?;
        cx.show(&answer, statistics)
    }
}

pub fn statistics(text: &mut Text, stats: protocol::Stats) {
    text.styled(BOLD, format_args!("{}: {}", stats.scheme, cycle(stats.phase, stats.gc_completed)));
    let totals = [
        ("mapped", stats.mapped, "references now"),
        ("forwarded", stats.forwarded, "moves of held objects"),
        ("collected", stats.collected, "held objects found dead"),
        ("forwarders", stats.forwarders_ended, "old copies that ended"),
        ("lost", stats.lost, "held objects lost to an unobserved collection"),
        ("stops", stats.stops_taken, &format!("hidden stops taken; {} armed now", stats.stops_armed)),
    ];
    text.table(["", ">", ""], totals.map(|(name, total, meaning)| [name.into(), count(total), meaning.into()]));
    let row = |space: &SpaceStats| {
        [space.name.to_string(), size(space.size), size(space.used), share(space.share, 1.0), tally(&space.mapped)]
    };
    if !stats.spaces.is_empty() {
        text.blank();
        text.table(["SPACE", ">SIZE", ">USED", ">", "MAPPED"], stats.spaces.iter().map(row));
    }
    if let Some(states) = &stats.states {
        text.blank();
        text.table(["STATE", ">REFERENCES"], states.iter().map(|(state, &number)| [state.to_string(), count(number)]));
    }
}

fn tally(mapped: &BTreeMap<ObjectStatus, u64>) -> String {
    let parts = mapped.iter().filter(|it| *it.1 > 0).map(|(status, &number)| format!("{} {status}", count(number)));
    parts.collect::<Vec<_>>().join(", ")
}

/// Count objects and bytes by type
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  tospace histogram 4242 --limit 10\n  tospace histogram 4242 -o before.json")]
pub struct Histogram {
    #[command(flatten)]
    rows: Rows,
    /// Give a row to each type, class loader or package
    #[arg(long, ignore_case = true, default_value = "type", value_parser = word::<Grouping>(&["type", "loader", "package"]))]
    by: Grouping,
    /// Leave out garbage, which takes as long as `retained`
    #[arg(long, short)]
    reachable: bool,
    /// Count one of the heaps that `info` lists, by its name or its thread
    #[arg(long, value_name = "NAME", conflicts_with = "output")]
    heap: Option<String>,
    /// Also save it, for `compare`. Implies --reachable
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Command for Histogram {
    fn run(self, cx: &mut Context) -> Result {
        let answer = cx.ask::<methods::HeapHistogram>(HistogramParams {
            by: self.by,
            reachable: self.reachable || self.output.is_some(),
            heap: self.heap,
        })?;
        self.output.iter().try_for_each(|path| crate::files::write(path, answer.0.get().as_bytes()))?;
        if cx.frontend != Frontend::CommandLine && self.by == Grouping::Type {
            cx.names.types.extend(answer.get()?.answer.types.into_iter().map(|it| it.type_name));
        }
        let limit = self.rows.limit(cx);
        cx.show(&answer, |text, histogram| by_type(text, &histogram, limit, false))
    }
}

/// Show the growth of what is reachable, by owner and by type, since a saved histogram or a core
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tospace compare 4242 before.json")]
pub struct Compare {
    /// A file from `histogram -o`, or a core
    #[arg(value_name = "EARLIER", value_parser = absolute)]
    path: PathBuf,
    /// With a core: count all objects, reachable or not
    #[arg(long)]
    garbage: bool,
    #[command(flatten)]
    rows: Rows,
}

impl Command for Compare {
    fn run(self, cx: &mut Context) -> Result {
        let CoreFiles { executable, sysroot } = cx.core_files.clone();
        let answer = cx.ask::<methods::HeapCompare>(CompareParams {
            path: self.path,
            executable,
            sysroot,
            garbage: self.garbage,
        })?;
        let limit = self.rows.limit(cx);
        cx.show(&answer, |text, growth| by_type(text, &growth, limit, true))
    }
}

fn by_type(text: &mut Text, histogram: &At<protocol::Histogram>, limit: Option<usize>, is_growth: bool) {
    let figure = |of: fn(i64) -> String, value| if is_growth { signed(of, value) } else { of(value) };
    let (objects, bytes) = histogram.types.iter().fold((0, 0), |sum, it| (sum.0 + it.count, sum.1 + it.bytes));
    let row = |it: &TypeCount| {
        let part = if is_growth { String::new() } else { share(it.bytes as f64, bytes as f64) };
        let loader = it.loader_name.as_ref().map(|name| format!(" of {name}"));
        let address = it.loader.map(|address| format!(" at {}", at(address, histogram.gc)));
        let name = format!("{}{}{}", it.type_name, or_blank(loader), or_blank(address));
        [figure(size, it.bytes), part, figure(count, it.count), name]
    };
    if let Some(ReachableOwners { owners, .. }) =
        histogram.reachable.as_ref().filter(|it| is_growth && !it.owners.is_empty())
    {
        let row = |it: &OwnerSize| [signed(size, it.bytes), it.holder.clone()];
        first(text, owners, limit, |text, owners| text.table([">RETAINED", "OWNER"], owners.iter().map(row)));
        text.blank();
    }
    let noun = histogram.by.unwrap_or_default().to_string();
    first(text, &histogram.types, limit, |text, types| {
        text.table([">BYTES", ">", ">COUNT", &noun.to_uppercase()], types.iter().map(row))
    });
    let types = counted(histogram.types.len() as u64, &noun);
    let objects_are = if histogram.reachable.is_some() { "reachable objects" } else { "objects" };
    let total = format!("{} in {} {objects_are} of {types}", figure(size, bytes), figure(count, objects));
    text.styled(DIM, total + &paused(histogram.paused_ms, &histogram.capture));
    histogram.notes.iter().for_each(|note| text.note(note));
    gaps(text, &histogram.completeness);
}

/// `; paused for 1.2 ms (pre-copy)`, unless the request made no pause of its own.
pub fn paused(milliseconds: f64, capture: &Option<tospace_protocol::CaptureInfo>) -> String {
    let how = capture.as_ref().and_then(|capture| match &capture.reason {
        Some(reason) => Some(format!(" (no pre-copy, as {reason})")),
        None => (capture.method != tospace_protocol::CaptureMethod::Pause).then(|| format!(" ({})", capture.method)),
    });
    or_blank((milliseconds > 0.0).then(|| format!("; paused for {milliseconds:.1} ms{}", or_blank(how))))
}

/// Write a compact core, an HPROF file, a heap snapshot for Chrome's DevTools or Parquet tables
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  tospace dump 4242 shop.core\n  tospace dump core.4242 shop.hprof --redact")]
pub struct Dump {
    #[arg(value_name = "FILE", value_parser = absolute)]
    path: PathBuf,
    /// [default: hprof, heapsnapshot or parquet if FILE ends so, else core]
    #[arg(long, short, ignore_case = true, value_parser = word::<DumpFormat>(&["core", "hprof", "heapsnapshot", "parquet"]))]
    format: Option<DumpFormat>,
    /// Blank strings, arrays and numbers, and keep the graph
    #[arg(long)]
    redact: bool,
}

impl Command for Dump {
    fn run(self, cx: &mut Context) -> Result {
        let named = || serde_json::from_value(self.path.extension()?.to_str()?.to_ascii_lowercase().into()).ok();
        let format = self.format.or_else(named).unwrap_or_default();
        let answer = cx.ask::<methods::HeapDump>(DumpParams { path: self.path, format, redact: self.redact })?;
        cx.show(&answer, |text, dumped| {
            let Dumped { path, format, bytes, paused_ms, capture, completeness } = dumped;
            text.line(format_args!(
                "wrote {} ({format}, {}){}",
                path.display(),
                size(bytes),
                paused(paused_ms, &capture)
            ));
            gaps(text, &completeness);
        })
    }
}
