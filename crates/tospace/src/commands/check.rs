//! Finding damage: `verify` and `check`.

mod sarif;
mod text;

use std::path::PathBuf;

use tospace_protocol::*;

use super::heap::{gaps, paused};
use super::{Command, Rows, first};
use crate::context::{Context, Result};
use crate::files::{self, absolute};
use crate::text::{counted, json_line};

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
            first(text, &verified.findings, limit, |text, findings| {
                findings.iter().for_each(|it| text::finding(text, it))
            });
            let scope =
                format!("{}{}", counted(verified.objects, "object"), paused(verified.paused_ms, &verified.capture));
            text::verdict(text, verified.findings.len(), verified.completeness.is_complete(), &scope);
            gaps(text, &verified.completeness);
        })
    }
}

/// Run a program, and name its GC bugs
#[derive(clap::Args)]
#[command(after_help = "Examples:
  tospace check -- ./stubs_test.exe
  tospace check --suppressions known.txt --sarif found.sarif -- dune test --force
  tospace check --description vm.toml -o found.json -- ./vm main.lisp")]
pub struct Check {
    /// Write the result as JSON to this file
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Write the findings as SARIF 2.1.0 to this file
    #[arg(long, value_name = "FILE")]
    sarif: Option<PathBuf>,
    /// Set aside the findings that this file names, one `KIND: PATTERN` a line
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    suppressions: Option<PathBuf>,
    /// A TOML description of the program's VM, or of those that --only names
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    description: Option<PathBuf>,
    /// Check only the programs with this file name, which may hold * and ?
    #[arg(long, value_name = "NAME")]
    only: Vec<String>,
    /// Leave the processes that the program starts untraced
    #[arg(long)]
    no_children: bool,
    /// Force a collection on every call of a native stub, not ever more rarely
    #[arg(long)]
    every_call: bool,
    /// Kill the program at the first finding
    #[arg(long)]
    fail_fast: bool,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

impl Command for Check {
    fn run(self, cx: &mut Context) -> Result {
        let Self {
            output,
            sarif,
            suppressions,
            description,
            only,
            no_children,
            every_call,
            fail_fast,
            command: mut args,
        } = self;
        let (program, env) = (args.remove(0).into(), Default::default());
        output.iter().chain(&sarif).try_for_each(|path| files::check_writable(path))?;
        cx.json &= output.is_none();
        cx.leave_stdout_to_program();
        let params =
            CheckParams { program, args, env, description, every_call, suppressions, only, no_children, fail_fast };
        let answer = cx.ask::<methods::CheckRun>(params)?;
        let checked = answer.get()?;
        cx.faults |= !checked.findings.is_empty();
        cx.show(&answer, |text, checked| text::checked(text, &checked))?;
        output.iter().try_for_each(|path| files::write(path, json_line(answer.0.get()).as_bytes()))?;
        sarif
            .iter()
            .try_for_each(|path| files::write(path, json_line(&sarif::log(&checked).to_string()).as_bytes()))?;
        match text::failure(&checked).filter(|_| !cx.faults) {
            Some(failure) => Err(Error::new(ErrorKind::TargetExited, format!("{failure}, which no finding explains"))),
            None => Ok(()),
        }
    }
}
