//! Pages with pictures, each one file that needs no network. The page's script draws them from the methods' results.

use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};
use tospace_protocol::methods::Method;
use tospace_protocol::*;

use crate::commands::Command;
use crate::commands::graph::path_expression;
use crate::commands::heap::{headline, target_info};
use crate::context::{Answer, Context, Result};
use crate::files;
use crate::output::remark;

/// Owners in the treemap.
const OWNERS: u64 = 300;

/// Write one page with pictures: spaces, types, retained sizes, resident memory and damage
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tospace report 4242 shop.html")]
pub struct Report {
    #[arg(value_name = "FILE.html")]
    path: PathBuf,
}

impl Command for Report {
    fn run(self, cx: &mut Context) -> Result {
        files::check_writable(&self.path)?;
        let target = target_info(cx)?;
        let mut data = heading(&target, "Memory report");
        // Each part makes its own pause, so that the target runs while the graph is analysed.
        if target.capabilities.heap {
            part::<methods::HeapGetState>(cx, &mut data, "state", Empty {})?;
            part::<methods::HeapHistogram>(cx, &mut data, "histogram", Empty {})?;
            let params = RetainedParams { limit: Some(OWNERS), ..Default::default() };
            if let Some(retained) = part::<methods::HeapRetained>(cx, &mut data, "retained", params)? {
                let paths = retained
                    .objects
                    .iter()
                    .filter_map(|it| Some((it.address.to_string(), path_expression(it.why.as_ref()?))));
                data["paths"] = paths.collect();
            }
            let verified = part::<methods::HeapVerify>(cx, &mut data, "verified", Empty {})?;
            cx.faults |= verified.is_some_and(|verified| !verified.findings.is_empty());
        }
        part::<methods::NativeSnapshot>(cx, &mut data, "native", SnapshotParams::default())?;
        files::write(&self.path, page(&data).as_bytes())?;
        let written = Answer::of(&json!({ "path": self.path.to_string_lossy(), "missing": data["missing"] }))?;
        cx.show(&written, |text, _| text.line(format_args!("wrote {}", self.path.display())))
    }
}

/// Adds a method's result to the page or, if only this part cannot be had, the reason.
fn part<M: Method>(cx: &mut Context, data: &mut Value, name: &str, params: M::Params) -> Result<Option<M::Result>> {
    match cx.call::<M>(params) {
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

fn heading(target: &TargetInfo, title: &str) -> Value {
    let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    json!({ "title": title, "headline": headline(target), "target": target, "time": time, "version": env!("CARGO_PKG_VERSION"), "missing": {} })
}

fn page(data: &Value) -> String {
    // With no `<` in it, nothing in the data can end its element.
    let data = data.to_string().replace('<', "\\u003c");
    let script = include_str!("page/page.js");
    format!(include_str!("page/page.html"), style = include_str!("page/page.css"), data = data, script = script)
}
