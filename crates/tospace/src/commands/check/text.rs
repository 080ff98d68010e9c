//! Findings, and the result of `check`, for people.

use std::env;
use std::path::Path;

use tospace_protocol::*;

use crate::commands::heap::gaps;
use crate::events::ending;
use crate::text::{BAD, GOOD, Text, WARNING, count, counted, or_blank, source};

/// Of a finding's backtrace, so many frames are printed, and of a crash's, so many.
const FINDING_FRAMES: usize = 8;
const CRASH_FRAMES: usize = 40;

/// Relative, if it is under the working directory.
fn short_path(program: &Path) -> String {
    let relative = env::current_dir().ok().and_then(|here| program.strip_prefix(here).ok());
    relative.unwrap_or(program).display().to_string()
}

fn name(program: &Path) -> String {
    program.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Such as `vm was killed by SIGSEGV at 0x8`.
pub fn crash(crash: &Crash) -> String {
    let how = ending(&Exited { signal: Some(crash.signal), ..Exited::default() });
    format!("{} {how}{}", name(&crash.program), or_blank(crash.address.map(|address| format!(" at {address}"))))
}

/// How the program failed, or else how a process that it started crashed.
pub fn failure(checked: &Checked) -> Option<String> {
    let failed = checked.exit.as_ref().filter(|exit| exit.status != Some(0));
    failed.map(|exit| format!("the program {}", ending(exit))).or_else(|| checked.crashes.first().map(crash))
}

pub fn checked(text: &mut Text, checked: &Checked) {
    let has_several = checked.programs.len() > 1;
    for found in &checked.findings {
        let more = [
            ("program", has_several.then(|| short_path(&found.program))),
            ("seen", (found.count > 1).then(|| counted(found.count, "time"))),
            ("suppress", Some(found.suppression.clone())),
        ];
        details(text, &found.finding, more);
        found.backtrace.iter().for_each(|it| backtrace(text, it, FINDING_FRAMES));
        text.blank();
    }
    for each in &checked.crashes {
        text.styled(BAD, format_args!("crash: {}", crash(each)));
        backtrace(text, &each.backtrace, CRASH_FRAMES);
        text.blank();
    }
    if has_several || checked.programs.iter().any(|program| program.processes > 1) {
        let each = |it: &CheckedProgram| match it.processes {
            1 => short_path(&it.program),
            processes => format!("{} ({} processes)", short_path(&it.program), count(processes)),
        };
        list(text, "checked", "program", checked.programs.iter().map(each).collect());
    }
    stubs(text, &checked.stubs);
    let suppressed = checked.suppressed.iter().map(|it| it.suppression.clone());
    list(text, "suppressed", "finding", suppressed.collect());
    checked
        .unused_suppressions
        .iter()
        .for_each(|line| text.note(format_args!("nothing matched the suppression `{line}`")));
    let end = or_blank(checked.exit.as_ref().map(|exit| format!("; the program {}", ending(exit))));
    let is_clear = checked.completeness.is_complete() && failure(checked).is_none();
    verdict(text, checked.findings.len(), is_clear, &(counted(checked.collections, "collection") + &end));
    gaps(text, &checked.completeness);
}

/// Those that come with the runtime are many, so they are only counted.
fn stubs(text: &mut Text, stubs: &[Stub]) {
    let (shipped, own): (Vec<_>, Vec<_>) = stubs.iter().partition(|stub| stub.shipped);
    let probed = own.iter().filter(|stub| stub.probed > 0);
    list(
        text,
        "probed",
        "stub",
        probed.map(|stub| format!("{} ({})", stub.name, counted(stub.probed, "call"))).collect(),
    );
    let names = |is_called| {
        let unprobed = own.iter().filter(|stub| stub.probed == 0 && (stub.calls > 0) == is_called);
        unprobed.map(|stub| stub.name.clone()).collect()
    };
    list(text, "called but not probed", "stub", names(true));
    list(text, "never called", "stub", names(false));
    if !shipped.is_empty() {
        let probed = shipped.iter().filter(|stub| stub.probed > 0).count();
        text.line(format_args!(
            "probed {probed} of the {} of the runtime's own libraries",
            counted(shipped.len() as u64, "stub")
        ));
    }
}

/// A line such as `probed 2 stubs: a, b`, unless there are none.
fn list(text: &mut Text, verb: &str, noun: &str, mut items: Vec<String>) {
    let number = items.len() as u64;
    items.dedup();
    if number > 0 {
        text.line(format_args!("{verb} {}: {}", counted(number, noun), items.join(", ")));
    }
}

fn backtrace(text: &mut Text, backtrace: &Backtrace, most: usize) {
    text.frames(&backtrace.frames[..backtrace.frames.len().min(most)]);
    if backtrace.frames.len() > most || !backtrace.complete {
        text.line("  …");
    }
}

pub fn verdict(text: &mut Text, findings: usize, is_clear: bool, scope: &str) {
    match findings as u64 {
        0 => text.styled(if is_clear { GOOD } else { WARNING }, format_args!("no damage found in {scope}")),
        number => text.styled(BAD, format_args!("{} in {scope}", counted(number, "finding"))),
    }
}

pub fn finding(text: &mut Text, finding: &Finding) {
    details(text, finding, []);
    text.blank();
}

fn details(text: &mut Text, finding: &Finding, more: impl IntoIterator<Item = (&'static str, Option<String>)>) {
    text.styled(BAD, format_args!("{}: {}", finding.kind, finding.message));
    let holder = finding
        .holder
        .map(|holder| format!("{}{holder}", or_blank(finding.holder_type.as_ref().map(|name| format!("{name} at ")))));
    let field = match (&finding.field, finding.offset) {
        (Some(field), Some(offset)) => Some(format!("{field} ({offset:+})")),
        (field, offset) => field.clone().or(offset.map(|offset| format!("{offset:+}"))),
    };
    let details = [
        ("in", finding.function.as_ref().map(|name| name.clone() + &source(finding.file.as_deref(), finding.line))),
        ("holder", holder),
        ("field", field),
        ("value", finding.value.map(|value| value.to_string())),
        ("after", finding.neighbour.map(|neighbour| format!("{neighbour}, the last sound object"))),
        ("done by", finding.culprit.map(|culprit| format!("the {culprit}"))),
        ("remedy", finding.remedy.clone()),
    ];
    let rows = details.into_iter().chain(more).filter_map(|(name, value)| Some([format!("  {name}"), value?]));
    text.table(["", ""], rows);
}
