//! Runs a program and the processes that it starts, verifies their heaps around collections, and gathers the damage.
//!
//! It names no runtime. One that can do more than be verified supplies [`Probes`](tospace_runtime::Probes).

mod checker;
mod process;
mod results;
mod run;
mod suppressions;
mod vacated;

use std::process::Command;
use std::sync::Arc;

use tospace_job::Job;
use tospace_protocol::{CheckParams, Checked, Error};
use tospace_target::Tracer;
use tospace_target::own_memory::restore_oom_score;

use self::run::Run;

/// Runs the program to its end. The calling thread traces it, and each process that it starts gets a thread of its own.
///
/// A run that is cancelled or fails after a finding gives what it has found, and says why that is not all.
pub fn check(params: &CheckParams, job: &Job) -> Result<Checked, Error> {
    let run = Arc::new(Run::new(params)?);
    let mut command = Command::new(&params.program);
    command.args(&params.args).envs(&params.env);
    restore_oom_score(&mut command);
    let exit = process::follow_launched(&run, Tracer::launch(command)?, job);
    run.finish(exit)
}
