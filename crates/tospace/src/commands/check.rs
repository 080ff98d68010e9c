//! Finding damage: `verify` and `check`.

use std::path::PathBuf;

use tospace_protocol::*;

use super::heap::{gaps, paused};
use super::{Command, Rows, first};
use crate::context::{Context, Result};
use crate::events::ending;
use crate::files::{self, absolute};
use crate::text::{BAD, GOOD, Text, WARNING, counted, json_line, or_blank, source};

/// Report all damage to the heap
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tospace verify core.4242")]
pub struct Verify {
    #[command(flatten)]
    rows: Rows,
}

impl Command for Verify {
    fn run(self, cx: &mut Context) -> Result {
        let answer = cx.ask::<methods::HeapVerify>(Empty {})?;
        cx.faults |= !answer.get()?.findings.is_empty();
        let limit = self.rows.limit(cx);
        cx.show(&answer, |text, verified| {
            first(text, &verified.findings, limit, findings);
            let scope =
                format!("{}{}", counted(verified.objects, "object"), paused(verified.paused_ms, &verified.capture));
            verdict(text, &verified.findings, verified.completeness.is_complete(), &scope);
            gaps(text, &verified.completeness);
        })
    }
}

/// Run a program, and name its GC bugs
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  tospace check -- ./stubs_test.exe\n  tospace check --description vm.toml -o found.json -- ./vm main.lisp"
)]
pub struct Check {
    /// Write the result as JSON to this file
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// A TOML description of the program's VM
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    description: Option<PathBuf>,
    /// Force a collection on every call of a native stub, not ever more rarely
    #[arg(long)]
    every_call: bool,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

impl Command for Check {
    fn run(self, cx: &mut Context) -> Result {
        let Self { output, description, every_call, command: mut args } = self;
        let program = args.remove(0).into();
        output.as_deref().map(files::check_writable).transpose()?;
        cx.json &= output.is_none();
        cx.leave_stdout_to_program();
        let params = CheckParams { program, args, description, every_call, ..Default::default() };
        let answer = cx.ask::<methods::CheckRun>(params)?;
        let checked = answer.get()?;
        cx.faults |= !checked.findings.is_empty();
        cx.show(&answer, |text, checked| {
            findings(text, &checked.findings);
            let end = or_blank(checked.exit.as_ref().map(|exit| format!("; the program {}", ending(exit))));
            verdict(
                text,
                &checked.findings,
                checked.completeness.is_complete(),
                &(counted(checked.collections, "collection") + &end),
            );
            gaps(text, &checked.completeness);
        })?;
        output.iter().try_for_each(|path| files::write(path, json_line(answer.0.get()).as_bytes()))?;
        match checked.exit.filter(|exit| exit.signal.is_some() && !cx.faults) {
            Some(exit) => Err(Error::new(
                ErrorKind::TargetExited,
                format!("the program {}, which no finding explains", ending(&exit)),
            )),
            None => Ok(()),
        }
    }
}

fn verdict(text: &mut Text, findings: &[Finding], complete: bool, scope: &str) {
    match findings.len() as u64 {
        0 => text.styled(if complete { GOOD } else { WARNING }, format_args!("no damage found in {scope}")),
        number => text.styled(BAD, format_args!("{} in {scope}", counted(number, "finding"))),
    }
}

fn findings(text: &mut Text, findings: &[Finding]) {
    for finding in findings {
        text.styled(BAD, format_args!("{}: {}", finding.kind, finding.message));
        let holder = finding.holder.map(|holder| {
            format!("{}{holder}", or_blank(finding.holder_type.as_ref().map(|name| format!("{name} at "))))
        });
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
        text.table(["", ""], details.into_iter().filter_map(|(name, value)| Some([format!("  {name}"), value?])));
        text.blank();
    }
}
