//! The `tospace` binary: the commands, the prompt, the protocol server, the debug adapter and the report page.
//!
//! Each is a thin client of the method table in `tospace_session`.

mod commands;
mod context;
mod dap;
mod demo;
mod events;
mod files;
mod names;
mod object_arg;
mod output;
mod prompt;
mod repl;
mod report;
mod serve;
mod signals;
mod target;
mod text;

use std::process::ExitCode;

use context::{Context, Frontend, Result};

const FAULTS_FOUND: u8 = 1;
const FAILED: u8 = 2;

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        output::remark(error);
        FAILED.into()
    })
}

fn run() -> Result<ExitCode> {
    let matches = commands::grammar(Frontend::CommandLine).get_matches();
    signals::listen().map_err(files::cannot("catch signals"))?;
    let mut cx = Context::new(Frontend::CommandLine, Box::new(output::Terminal::stdout()))?;
    let outcome = commands::dispatch(&matches, &mut cx);
    let status = if cx.faults { FAULTS_FOUND.into() } else { ExitCode::SUCCESS };
    outcome.and(cx.finish()).map(|()| status)
}
