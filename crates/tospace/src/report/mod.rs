//! Pages with pictures, each one file that needs no network. The page's script draws them from the methods' results.

use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};
use tospace_protocol::methods::Method;
use tospace_protocol::*;

use crate::commands::Command;
use crate::commands::heap::{headline, target_info};
use crate::context::{Answer, Context, Result};
use crate::files;
use crate::output::remark;

/// Boxes in the treemap, and types whose retained size is given.
const ROWS: u64 = 400;

/// Write one page with pictures: suspects, waste, loaders, threads, retained sizes, types and resident memory
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tospace report 4242 shop.html")]
pub struct Report {
    #[arg(value_name = "FILE.html")]
    path: PathBuf,
    /// Let paths show the keys of maps, which are the program's data
    #[arg(long)]
    contents: bool,
}

impl Command for Report {
    fn run(self, cx: &mut Context) -> Result {
        let missing = write_report(cx, &self.path, self.contents)?;
        let written = Answer::of(&json!({ "path": self.path.to_string_lossy(), "missing": missing }))?;
        cx.show(&written, |text, _| text.line(format_args!("wrote {}", self.path.display())))
    }
}

/// Gives the parts that the page lacks, each with the reason.
pub fn write_report(cx: &mut Context, path: &Path, with_contents: bool) -> Result<Value> {
    files::check_writable(path)?;
    let target = target_info(cx)?;
    let mut data = heading(&target, "Memory report");
    if target.capabilities.heap {
        cx.in_snapshot(|cx| {
            part::<methods::HeapGetState>(cx, &mut data, "state", Empty {})?;
            part::<methods::HeapHistogram>(cx, &mut data, "histogram", HistogramParams::default())?;
            owners(cx, &mut data, !with_contents)?;
            if target.file.is_none() {
                part::<methods::NativeOwners>(cx, &mut data, "owners", Empty {})?;
                let verified = part::<methods::HeapVerify>(cx, &mut data, "verified", Empty {})?;
                cx.faults |= verified.is_some_and(|verified| !verified.findings.is_empty());
            }
            threads(cx, &mut data)
        })?;
    }
    if target.file.is_none() {
        part::<methods::NativeSnapshot>(cx, &mut data, "native", SnapshotParams::default())?;
    }
    files::write(path, page(&data).as_bytes())?;
    Ok(data["missing"].take())
}

/// Adds the parts that come from the graph.
fn owners(cx: &mut Context, data: &mut Value, redact: bool) -> Result {
    part::<methods::HeapLeaks>(cx, data, "leaks", LeaksParams { redact, heap: None })?;
    optional_part::<methods::HeapWaste>(cx, data, "waste", WasteParams { redact: true, heap: None })?;
    optional_part::<methods::HeapLoaders>(cx, data, "loaders", LeaksParams { redact, heap: None })?;
    let params = RetainedParams { limit: Some(ROWS), redact, ..Default::default() };
    if part::<methods::HeapRetained>(cx, data, "retained", params)?.is_some() {
        data["retained"]["objects"].take();
    }
    Ok(())
}

/// Adds the threads' names and states. Their locks may have the program's text, and are left out.
fn threads(cx: &mut Context, data: &mut Value) -> Result {
    if let Some(found) = part::<methods::TargetThreads>(cx, data, "threads", ThreadsParams::default())? {
        let brief = |it: &ThreadInfo| json!({ "id": it.id, "name": it.name, "state": it.state });
        data["threads"]["threads"] = found.threads.iter().map(brief).collect();
    }
    Ok(())
}

/// As [`part`], for what only some runtimes have.
fn optional_part<M: Method>(cx: &mut Context, data: &mut Value, name: &str, params: M::Params) -> Result {
    match cx.call::<M>(params) {
        Err(error) if error.kind == ErrorKind::Unsupported => Ok(()),
        outcome => add::<M>(data, name, outcome).map(drop),
    }
}

/// Adds a method's result to the page or, if only this part cannot be had, the reason.
fn part<M: Method>(cx: &mut Context, data: &mut Value, name: &str, params: M::Params) -> Result<Option<M::Result>> {
    add::<M>(data, name, cx.call::<M>(params))
}

fn add<M: Method>(data: &mut Value, name: &str, outcome: Result<M::Result>) -> Result<Option<M::Result>> {
    match outcome {
        Ok(result) => {
            data[name] = json!(result);
            Ok(Some(result))
        }
        Err(error) if matches!(error.kind, ErrorKind::Cancelled | ErrorKind::TargetExited) => Err(error),
        Err(error) => {
            remark(format_args!("the page lacks {}: {error}", M::NAME));
            data["missing"][name] = error.message.into();
            Ok(None)
        }
    }
}

/// Writes the page for a diff of native memory, with a flame graph of the call sites that grew.
pub fn write_growth(path: &Path, target: &TargetInfo, growth: &Census) -> Result {
    let mut data = heading(target, "Native memory growth");
    data["growth"] = json!(growth);
    files::write(path, page(&data).as_bytes())
}

/// Writes the monitor's page, with charts over time.
pub fn write_trends(path: &Path, target: &TargetInfo, trends: &Trends) -> Result {
    let mut data = heading(target, "Memory over time");
    data["trends"] = json!(trends);
    files::write(path, page(&data).as_bytes())
}

fn heading(target: &TargetInfo, title: &str) -> Value {
    let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    json!({ "title": title, "headline": headline(target), "target": target, "time": time, "version": env!("CARGO_PKG_VERSION"), "missing": {} })
}

fn page(data: &Value) -> String {
    // With no `<` in it, nothing in the data can end its element.
    let data = data.to_string().replace('<', "\\u003c");
    // The modules become one, which has nothing left to import.
    let modules = [
        include_str!("page/draw.js"),
        include_str!("page/verdict.js"),
        include_str!("page/trends.js"),
        include_str!("page/page.js"),
    ];
    let lines = modules.iter().flat_map(|module| module.split_inclusive('\n'));
    let script: String = lines.filter(|line| !line.starts_with("import ")).collect();
    format!(include_str!("page/page.html"), style = include_str!("page/page.css"), data = data, script = script)
}
