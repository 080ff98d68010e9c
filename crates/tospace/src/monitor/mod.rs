//! `monitor`: samples until it is told to end, and then says what grows.

mod prometheus;
mod text;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use bytesize::ByteSize;
use crossbeam_channel::{at, never};
use tospace_protocol::*;

use crate::commands::Command;
use crate::context::{Answer, Context, Frontend, Result, Wake};
use crate::events::ending;
use crate::files::{self, absolute};
use crate::output::{Terminal, remark};
use crate::report::{write_report, write_trends};
use crate::target::{TargetArgs, duration, live_only};
use crate::text::size;

/// The page is written this often, so that a monitor which is killed leaves a recent one.
const PAGE_EVERY: Duration = Duration::from_secs(60);

/// Sample memory over time, and say what grows and how fast
#[derive(clap::Args)]
#[command(after_help = "\
It ends on Ctrl-C or SIGTERM, or with the process. With --json each sample is a line, and the last line has `growing`.

Examples:
  tospace monitor 4242 --every 2s --for 1m
  tospace monitor 4242 --prometheus tospace.prom --html memory.html --dump-at-heap 90% --dump-at-memory 90%")]
pub struct Monitor {
    #[command(flatten)]
    target: TargetArgs,
    /// The time between samples [default: 10s, or as much more as keeps their cost under 0.5%]
    #[arg(long, value_name = "TIME", value_parser = time)]
    every: Option<Duration>,
    /// The time between samples of the live heap [default: 200 times what one takes, or with --every 10 times]
    #[arg(long, value_name = "TIME", value_parser = time)]
    heap_every: Option<Duration>,
    /// End after this long, such as 90s, 10m or 24h
    #[arg(long = "for", value_name = "TIME", value_parser = time)]
    length: Option<Duration>,
    /// Keep the latest figures in this file, in Prometheus's text format. Any user can read it
    #[arg(long, value_name = "FILE")]
    prometheus: Option<PathBuf>,
    /// Keep a page with charts over time in this file
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write a dump and a report, once, when this much of the heap is reachable: a size, or a percentage of -Xmx
    #[arg(long, value_name = "SIZE|N%", value_parser = threshold, group = "threshold")]
    dump_at_heap: Option<Threshold>,
    /// The same when the container uses this much: a size, or a percentage of its limit. With no limit, the resident set
    #[arg(long, value_name = "SIZE|N%", value_parser = threshold, group = "threshold")]
    dump_at_memory: Option<Threshold>,
    /// The folder for those two files [default: the working directory]
    #[arg(long, value_name = "DIR", value_parser = absolute, requires = "threshold")]
    dump_to: Option<PathBuf>,
}

/// A bare number would be milliseconds, which nobody means here.
fn time(text: &str) -> std::result::Result<Duration, &'static str> {
    if text.trim().parse::<f64>().is_ok() { Err("give its unit too, as in 30s, 10m or 24h") } else { duration(text) }
}

fn threshold(text: &str) -> std::result::Result<Threshold, &'static str> {
    let text = text.trim();
    let parsed = match text.strip_suffix('%') {
        Some(number) => number.trim().parse().ok().filter(|it: &f64| it.is_finite()).map(|it| (None, Some(it))),
        None if text.parse::<f64>().is_ok() => None,
        None => text.parse::<ByteSize>().ok().map(|size| (Some(size.as_u64()), None)),
    };
    parsed
        .map(|(bytes, percent)| Threshold { bytes, percent })
        .ok_or("write a percentage such as 90%, or a size such as 2GiB")
}

/// The last line of `--json`.
#[derive(serde::Serialize, serde::Deserialize)]
struct Outcome {
    #[serde(flatten)]
    trends: Trends,
    #[serde(flatten)]
    dumped: Option<Evidence>,
}

#[derive(serde::Serialize, serde::Deserialize)]
struct Evidence {
    passed: ThresholdPassed,
    dump: Option<String>,
    report: Option<String>,
}

/// What lasts from one sample to the next.
#[derive(Default)]
struct State {
    /// Those of the last sample.
    notes: Option<Vec<String>>,
    live: Option<LiveHeap>,
    page_written: Option<Instant>,
    dumped: Option<Evidence>,
    /// The last file that could not be written. A full disk is no reason to stop.
    failure: Option<Error>,
}

impl State {
    fn note(&mut self, outcome: Result) -> Result {
        match outcome {
            Err(error) if error.kind != ErrorKind::Cancelled => {
                if self.failure.as_ref().is_none_or(|last| last.message != error.message) {
                    remark(&error);
                }
                self.failure = Some(error);
                Ok(())
            }
            outcome => outcome,
        }
    }
}

impl Command for Monitor {
    fn run(self, cx: &mut Context) -> Result {
        let folder = self
            .dump_to
            .clone()
            .map_or_else(|| absolute(".").map_err(files::cannot("find the working directory")), Ok)?;
        let dump = self.dump_at_heap.or(self.dump_at_memory).map(|_| folder.join("tospace.core"));
        [&self.prometheus, &self.html, &dump].into_iter().flatten().try_for_each(|it| files::check_writable(it))?;
        cx.open(&self.target)?;
        let [every_ms, heap_every_ms, for_ms] = [self.every, self.heap_every, self.length]
            .map(|time| time.map(|it| it.as_millis().min(u64::MAX.into()) as u64));
        let (heap_threshold, memory_threshold) = (self.dump_at_heap, self.dump_at_memory);
        cx.call::<methods::MonitorStart>(MonitorParams {
            every_ms,
            heap_every_ms,
            for_ms,
            heap_threshold,
            memory_threshold,
        })?;

        let mut state = State::default();
        match self.listen(cx, &folder, &mut state) {
            Err(error) if error.kind != ErrorKind::Cancelled => return Err(error),
            _ => {}
        }
        let mut trends = cx.call::<methods::MonitorStop>(TrendsParams { series: self.html.is_some() })?;
        let written = self.write_page(cx, &trends);
        trends.series = None;
        let outcome = Answer::of(&Outcome { trends, dumped: state.dumped })?;
        cx.show(&outcome, |text, outcome| text::trends(text, &outcome.trends))?;
        state.failure.map_or(written, Err)
    }
}

impl Monitor {
    pub fn define(command: clap::Command) -> clap::Command {
        let command =
            <Self as clap::Args>::augment_args(command).group(clap::ArgGroup::new("threshold").multiple(true));
        live_only(command.mut_arg("target", |target| target.required(true)))
    }

    fn listen(&self, cx: &mut Context, folder: &Path, state: &mut State) -> Result {
        let end = self.length.map_or_else(never, |length| at(Instant::now() + length));
        while !cx.quitting
            && let Wake::Notice(notice) = cx.wait_for(&end)?
        {
            if let Some(sample) = notice.get::<Sample>() {
                if cx.json {
                    cx.print_json(&notice.params)?;
                }
                let earlier = state.notes.replace(sample.notes.clone());
                cx.say(|text| text::sample(text, &sample, earlier.as_deref()))?;
                let written = self.write_files(cx, sample, state);
                state.note(written)?;
            } else if let Some(passed) = notice.get::<ThresholdPassed>().filter(|_| state.dumped.is_none()) {
                let written = self.dump(cx, folder, state.dumped.insert(Evidence { passed, dump: None, report: None }));
                state.note(written)?;
            } else if let Some(exited) = notice.get::<Exited>() {
                return cx.say(|text| text.line(format_args!("the process {}", ending(&exited))));
            }
        }
        Ok(())
    }

    fn write_files(&self, cx: &mut Context, mut sample: Sample, state: &mut State) -> Result {
        let series = self.html.is_some() && state.page_written.is_none_or(|last| last.elapsed() >= PAGE_EVERY);
        if !series && self.prometheus.is_none() {
            return Ok(());
        }
        let trends = cx.call::<methods::MonitorTrends>(TrendsParams { series })?;
        state.live = sample.live.take().or(state.live.take());
        if let Some((path, target)) = self.prometheus.as_ref().zip(cx.target.as_ref()) {
            let text = prometheus::exposition(target.pid, &sample, state.live.as_ref(), &trends);
            files::write_public(path, text.as_bytes())?;
        }
        if series {
            state.page_written = Some(Instant::now());
            self.write_page(cx, &trends)?;
        }
        Ok(())
    }

    fn write_page(&self, cx: &Context, trends: &Trends) -> Result {
        self.html.as_ref().zip(cx.target.as_ref()).map_or(Ok(()), |(path, target)| write_trends(path, target, trends))
    }

    /// The report is of the dump, so it costs no second pause, and the process need not live to see it.
    fn dump(&self, cx: &mut Context, folder: &Path, evidence: &mut Evidence) -> Result {
        let ThresholdPassed { kind, bytes, threshold } = evidence.passed;
        let what = if kind == ThresholdKind::Heap { "of the heap is reachable" } else { "of memory is in use" };
        remark(format_args!("{} {what}, which is past the threshold of {}", size(bytes), size(threshold)));
        let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let pid = cx.target.as_ref().map_or(0, |target| target.pid);
        let [path, page] = ["core", "html"].map(|extension| folder.join(format!("tospace-{pid}-{time}.{extension}")));
        let written = |path: &Path| {
            remark(format_args!("wrote {}", path.display()));
            Some(path.to_string_lossy().into_owned())
        };
        cx.call::<methods::HeapDump>(DumpParams { path: path.clone(), ..DumpParams::default() })?;
        evidence.dump = written(&path);
        let mut core = Context::new(Frontend::CommandLine, Box::new(Terminal::stderr()))?;
        let params = OpenCoreParams { path, description: self.target.description.clone(), ..OpenCoreParams::default() };
        let reported = core.call::<methods::TargetOpenCore>(params).and_then(|_| write_report(&mut core, &page, false));
        cx.quitting |= core.quitting;
        reported.map(|_| evidence.report = written(&page))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_threshold_and_a_time_have_their_units() {
        let parsed = [" 87.5 % ", "2GiB", "500 mb"].map(|text| threshold(text).map(|it| (it.bytes, it.percent)));
        assert_eq!(parsed, [Ok((None, Some(87.5))), Ok((Some(2 << 30), None)), Ok((Some(500_000_000), None))]);
        assert!(["90", "0.9", "nan%", "%", "much"].iter().all(|text| threshold(text).is_err()));
        assert!(time("60").is_err() && time("1m") == Ok(Duration::from_secs(60)));
    }
}
