//! The result of `check` as a SARIF 2.1.0 log, which code hosts show beside the source.

use std::collections::BTreeMap;
use std::env;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use serde_json::{Value, json};
use tospace_protocol::{Backtrace, Checked, Crash, DistinctFinding, Frame};

use super::text;
use crate::text::or_blank;

const SCHEMA: &str = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json";
/// It stands for the working directory.
const ROOT_ID: &str = "SRCROOT";
/// All but RFC 3986's unreserved characters, and the separator.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub fn log(checked: &Checked) -> Value {
    let root = &env::current_dir().unwrap_or_default();
    let open = checked.findings.iter().map(|found| finding(root, found, false));
    let suppressed = checked.suppressed.iter().map(|found| finding(root, found, true));
    let results: Vec<_> = open.chain(suppressed).chain(checked.crashes.iter().map(|it| crash(root, it))).collect();
    let rules: BTreeMap<_, _> =
        results.iter().map(|it| (it["ruleId"].to_string(), json!({ "id": it["ruleId"] }))).collect();
    let notice = |level, text: &str| json!({ "level": level, "message": message(text) });
    let failure = text::failure(checked);
    let gaps = checked.completeness.gaps().iter().map(|gap| notice("warning", &gap.reason));
    // An error among the notifications means that the run of the tool has failed.
    let is_successful = failure.is_none() || !checked.findings.is_empty();
    let failed = failure.iter().map(|failure| notice(if is_successful { "warning" } else { "error" }, failure));
    let notices: Vec<_> = failed.chain(gaps).collect();
    let driver =
        json!({ "name": "tospace", "version": env!("CARGO_PKG_VERSION"), "rules": Vec::from_iter(rules.values()) });
    let invocation = json!({
        "executionSuccessful": is_successful,
        "toolExecutionNotifications": notices,
    });
    json!({
        "$schema": SCHEMA,
        "version": "2.1.0",
        "runs": [{
            "tool": { "driver": driver },
            "invocations": [invocation],
            "originalUriBaseIds": { ROOT_ID: { "uri": encoded(&root.join("")) } },
            "results": results,
            "properties": { "collections": checked.collections, "stubs": checked.stubs },
        }],
    })
}

/// In SARIF, braces are placeholders and square brackets are links.
fn message(text: &str) -> Value {
    json!({ "text": text.replace('{', "{{").replace('}', "}}").replace("](", "\\](") })
}

fn finding(root: &Path, found: &DistinctFinding, is_suppressed: bool) -> Value {
    let it = &found.finding;
    let text = format!("{}{}", it.message, or_blank(it.remedy.as_ref().map(|remedy| format!(". Remedy: {remedy}."))));
    let frame = Frame { function: it.function.clone(), file: it.file.clone(), line: it.line, ..Frame::default() };
    let mut result = result(root, &it.kind.to_string(), &text, (&frame, &found.program), found.backtrace.as_ref());
    result["occurrenceCount"] = found.count.into();
    let suppression = json!({ "kind": "external", "justification": found.suppression });
    result["suppressions"] = is_suppressed.then_some(suppression).into_iter().collect();
    result
}

fn crash(root: &Path, crash: &Crash) -> Value {
    let frames = &crash.backtrace.frames;
    let is_in_project =
        |frame: &&Frame| frame.file.as_ref().is_some_and(|file| is_source(root, &in_project(root, file.as_ref())));
    let frame = frames.iter().find(is_in_project).or(frames.first()).cloned().unwrap_or_default();
    let mut result = result(root, "crash", &text::crash(crash), (&frame, &crash.program), Some(&crash.backtrace));
    result["suppressions"] = json!([]);
    result
}

/// Code hosts need a file, so the executable stands for a source that is not known.
fn result(
    root: &Path,
    rule: &str,
    text: &str,
    (frame, program): (&Frame, &Path),
    backtrace: Option<&Backtrace>,
) -> Value {
    let mut result = json!({ "ruleId": rule, "level": "error", "message": message(text) });
    result["locations"] = json!([location(root, frame, Some(program))]);
    if let Some(backtrace) = backtrace {
        let frames = backtrace.frames.iter().map(|frame| json!({ "location": location(root, frame, None) }));
        result["stacks"] = json!([{ "frames": frames.collect::<Value>() }]);
    }
    result
}

fn location(root: &Path, frame: &Frame, program: Option<&Path>) -> Value {
    let mut location = json!({});
    if let Some(file) = frame.file.as_deref().map(Path::new).or(program) {
        let file = in_project(root, file);
        location["physicalLocation"] = json!({ "artifactLocation": { "uri": encoded(&file) } });
        if is_source(root, &file) {
            location["physicalLocation"]["artifactLocation"]["uriBaseId"] = ROOT_ID.into();
        }
        if let Some(line) = frame.line.filter(|&line| line > 0 && frame.file.is_some()) {
            location["physicalLocation"]["region"] = json!({ "startLine": line });
        }
    }
    if let Some(function) = &frame.function {
        location["logicalLocations"] = json!([{ "fullyQualifiedName": function, "kind": "function" }]);
    }
    location
}

/// Relative for a file under `root`. dune compiles copies of the sources, under `_build/CONTEXT`, and from version 3 on
/// calls that folder `/workspace_root`.
fn in_project(root: &Path, file: &Path) -> PathBuf {
    let file = &without_dots(file);
    let parts: Vec<_> = file.iter().collect();
    let source: PathBuf = match parts.iter().position(|&part| part == "_build") {
        Some(build) if build + 2 < parts.len() => parts[..build].iter().chain(&parts[build + 2..]).collect(),
        _ => file.strip_prefix("/workspace_root").unwrap_or(file).into(),
    };
    let file = if root.join(&source).is_file() { &source } else { file };
    file.strip_prefix(root).unwrap_or(file).into()
}

/// The debug information of the system's libraries has relative paths too.
fn is_source(root: &Path, file: &Path) -> bool {
    file.is_relative() && root.join(file).is_file()
}

/// SARIF has `..` resolved through symbolic links, which is possible only for a file that is there.
fn without_dots(file: &Path) -> PathBuf {
    if file.components().any(|part| part == Component::ParentDir)
        && let Ok(real) = file.canonicalize()
    {
        return real;
    }
    file.components().fold(PathBuf::new(), |mut path, part| {
        match part {
            Component::CurDir => {}
            Component::ParentDir => _ = path.pop(),
            _ => path.push(part),
        }
        path
    })
}

fn encoded(file: &Path) -> String {
    format!(
        "{}{}",
        if file.is_absolute() { "file://" } else { "" },
        percent_encode(file.as_os_str().as_bytes(), ESCAPED)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_is_named_as_the_repository_has_it() {
        let root = tempfile::tempdir().unwrap();
        std::fs::write(root.path().join("my stubs.c"), "").unwrap();
        let uri = |file: &str| encoded(&in_project(root.path(), &root.path().join(file)));
        for file in ["my stubs.c", "build/../my stubs.c", "_build/default/my stubs.c", "/workspace_root/my stubs.c"] {
            assert_eq!(uri(file), "my%20stubs.c");
        }
        assert_eq!(uri("_build/default/generated.c"), "_build/default/generated.c");
        assert_eq!(uri("/usr/src/a#b.c"), "file:///usr/src/a%23b.c");
    }
}
