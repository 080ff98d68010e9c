//! The `tospace` binary: the commands, the prompt, the protocol server, the debug adapter and the report page.
//!
//! Each is a thin client of the method table in `tospace_session`.

mod commands;
mod context;
mod dap;
mod demo;
mod events;
mod files;
mod monitor;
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
mod unshown;

use std::process::ExitCode;

use context::{Context, Frontend, Result};
use tospace_target::own_memory;

#[global_allocator]
static ALLOCATOR: own_memory::Allocator = own_memory::Allocator;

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
    own_memory::raise_oom_score();
    if let Some(size) = matches.get_one::<bytesize::ByteSize>(commands::MAX_MEMORY) {
        own_memory::set_max_memory(size.as_u64());
    }
    signals::listen()?;
    let mut cx = Context::new(Frontend::CommandLine, Box::new(output::Terminal::stdout()))?;
    let outcome = commands::dispatch(&matches, &mut cx);
    let status = if cx.faults { FAULTS_FOUND.into() } else { ExitCode::SUCCESS };
    outcome.and(cx.finish()).map(|()| status)
}
