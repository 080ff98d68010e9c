//! Native memory: the census, baselines and tracking.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use crossbeam_channel::{at, never};
use tospace_protocol::*;

use super::follow::require_live;
use super::native_text::{Layout, lay_out};
use super::{Command, Rows};
use crate::context::{Answer, Context, Result, Wake};
use crate::events::ending;
use crate::files::{self, absolute};
use crate::output::remark;
use crate::target::{TargetArgs, duration, live_only};
use crate::text::{json_line, or_blank, size};

fn show(cx: &mut Context, answer: &Answer<Census>, rows: Rows, is_diff: bool, with_map: bool) -> Result {
    let layout = Layout { is_diff, with_map, sites: rows.limit.or((!rows.all).then_some(10)) };
    cx.show(answer, |text, snapshot| lay_out(text, &snapshot, layout))
}

/// Split the resident set into categories
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  tospace native summary 4242\n  tospace native summary core.4242 --detail")]
pub struct Summary {
    /// Add the map of regions
    #[arg(long)]
    detail: bool,
    /// Add the malloc blocks that nothing points to. This pauses the process while all its memory is scanned
    #[arg(long)]
    unreachable: bool,
    #[command(flatten)]
    rows: Rows,
}

impl Command for Summary {
    fn run(self, cx: &mut Context) -> Result {
        let params = SnapshotParams { detail: self.detail.then_some(true), unreachable: self.unreachable };
        let answer = cx.ask::<methods::NativeSnapshot>(params)?;
        show(cx, &answer, self.rows, false, self.detail)
    }
}

/// Save a snapshot to compare with later
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tospace native baseline 4242 monday.json")]
pub struct Baseline {
    #[arg(value_parser = absolute)]
    file: PathBuf,
    /// Add the map of regions
    #[arg(long)]
    detail: bool,
}

impl Command for Baseline {
    fn run(self, cx: &mut Context) -> Result {
        let params = BaselineParams { name: None, path: Some(self.file.clone()), detail: self.detail.then_some(true) };
        let answer = cx.ask::<methods::NativeBaseline>(params)?;
        cx.show(&answer, |text, saved| {
            let resident = or_blank(saved.rss.map(|rss| format!(", with {} resident", size(rss))));
            text.line(format_args!("saved {}{resident}", self.file.display()));
        })
    }
}

/// Show what has grown since a baseline
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tospace native diff 4242 monday.json")]
pub struct Diff {
    #[arg(value_parser = absolute)]
    file: PathBuf,
    /// List the regions that changed, if the baseline has its map
    #[arg(long)]
    detail: bool,
    #[command(flatten)]
    rows: Rows,
}

impl Command for Diff {
    fn run(self, cx: &mut Context) -> Result {
        let answer = cx.ask::<methods::NativeDiff>(DiffParams { name: None, path: Some(self.file) })?;
        show(cx, &answer, self.rows, true, self.detail)
    }
}

/// Record allocations until exit or Ctrl-C, then report the growth by call site
#[derive(clap::Args)]
#[command(after_help = "\
This loads a small library into the process. It stays there, and does nothing once tospace has ended.

Examples:
  tospace native track 4242 --for 60s --html growth.html
  tospace native track --exact -o growth.json -- java -jar shop.jar")]
pub struct Track {
    #[command(flatten)]
    target: TargetArgs,
    /// Record every block, not a sample
    #[arg(long)]
    exact: bool,
    /// End after this long, such as 90s
    #[arg(long = "for", value_name = "TIME", value_parser = duration)]
    duration: Option<Duration>,
    /// Write the result as JSON to this file
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Write a page with a flame graph
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write the call sites as a pprof profile
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    pprof: Option<PathBuf>,
    /// Write the call sites as folded stacks
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    folded: Option<PathBuf>,
    #[command(flatten)]
    rows: Rows,
    /// A program to start, and its arguments
    #[arg(value_name = "PROGRAM", last = true, required_unless_present = "target", conflicts_with = "target")]
    command: Vec<String>,
}

impl Command for Track {
    fn run(self, cx: &mut Context) -> Result {
        [&self.output, &self.html, &self.pprof, &self.folded]
            .into_iter()
            .flatten()
            .try_for_each(|it| files::check_writable(it))?;
        let mode = if self.exact { TrackMode::Exact } else { TrackMode::Sampled };
        cx.json &= self.output.is_none();
        if let Some((program, args)) = self.command.split_first() {
            cx.leave_stdout_to_program();
            let (program, args, description) = (program.into(), args.to_vec(), self.target.description.clone());
            cx.launch(LaunchParams { program, args, description, track: Some(mode), ..LaunchParams::default() })?;
            cx.resume()?;
            self.wait(cx)?;
            // All that the program holds has grown from nothing.
            let answer = cx.ask::<methods::NativeSnapshot>(SnapshotParams::default())?;
            return self.report(cx, &answer, false);
        }

        cx.open(&self.target)?;
        require_live(cx)?;
        let started =
            cx.call::<methods::NativeTrack>(TrackParams { mode, trust_seccomp: self.target.trust_seccomp })?;
        let name = format!("native track {}", std::process::id());
        let mut record = || {
            cx.call::<methods::NativeBaseline>(BaselineParams {
                name: Some(name.clone()),
                ..BaselineParams::default()
            })?;
            remark(format_args!("tracking, {mode}; Ctrl-C ends"));
            self.wait(cx)?;
            let answer = cx.ask::<methods::NativeDiff>(DiffParams { name: Some(name.clone()), path: None })?;
            self.report(cx, &answer, true)
        };
        let outcome = record();
        // A server behind a socket goes on, so leave it as it was.
        let _ = cx.call::<methods::NativeDrop>(NameParams { name });
        if !started.was_tracking {
            let _ = cx.call::<methods::NativeTrack>(TrackParams { mode: TrackMode::Off, ..TrackParams::default() });
        }
        outcome
    }
}

impl Track {
    pub fn define(command: clap::Command) -> clap::Command {
        live_only(<Self as clap::Args>::augment_args(command))
    }

    fn wait(&self, cx: &mut Context) -> Result {
        let end = self.duration.and_then(|time| Instant::now().checked_add(time)).map_or_else(never, at);
        while !cx.quitting
            && let Wake::Notice(notice) = cx.wait_for(&end)?
        {
            if let Some(exited) = notice.get::<Exited>() {
                return cx.say(|text| text.line(format_args!("the process {}", ending(&exited))));
            }
        }
        Ok(())
    }

    fn report(&self, cx: &mut Context, answer: &Answer<Census>, is_diff: bool) -> Result {
        self.output.iter().try_for_each(|path| files::write(path, json_line(answer.0.get()).as_bytes()))?;
        if let Some((path, target)) = self.html.as_ref().zip(cx.target.as_ref()) {
            crate::report::write_growth(path, target, &answer.get()?)?;
        }
        for (path, format) in [(&self.pprof, ProfileFormat::Pprof), (&self.folded, ProfileFormat::Folded)] {
            if let Some(path) = path.clone() {
                cx.call::<methods::NativeExport>(ExportParams { path, format })?;
            }
        }
        show(cx, answer, self.rows, is_diff, false)
    }
}

/// Start recording allocations, for the summaries and diffs that follow
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  native track --exact\n  native track --off")]
pub struct Switch {
    /// Record every block, not a sample
    #[arg(long)]
    exact: bool,
    /// Stop recording
    #[arg(long, conflicts_with = "exact")]
    off: bool,
    /// Go ahead though the process has a seccomp filter that may forbid the recorder's system calls
    #[arg(long)]
    trust_seccomp: bool,
}

impl Command for Switch {
    fn run(self, cx: &mut Context) -> Result {
        let mode = match self {
            Self { off: true, .. } => TrackMode::Off,
            Self { exact: true, .. } => TrackMode::Exact,
            _ => TrackMode::Sampled,
        };
        let answer = cx.ask::<methods::NativeTrack>(TrackParams { mode, trust_seccomp: self.trust_seccomp })?;
        cx.show(&answer, |text, tracking| text.line(format_args!("tracking is {}", tracking.mode)))
    }
}
