//! Steering the target from a prompt.

use std::path::PathBuf;

use tospace_protocol::*;

use super::Command;
use super::heap::{headline, target_info, word};
use crate::context::{Answer, Context, Frontend, Result};
use crate::events::show_notice;
use crate::files::absolute;
use crate::target::{TargetArgs, invalid};

fn done(cx: &mut Context) -> Result {
    cx.show(&Answer::of(&Done {})?, |_, _| {})
}

fn leave_to_editor(cx: &Context) -> Result {
    if cx.frontend == Frontend::Console { Err(invalid("use the editor's own controls for that")) } else { Ok(()) }
}

fn introduce(cx: &mut Context) -> Result {
    let target = target_info(cx)?;
    cx.show(&Answer::of(&target)?, |text, target| text.line(headline(&target)))
}

/// Stop every thread, so that all answers describe one moment
#[derive(clap::Args)]
#[command(after_help = "Example:\n  pause")]
pub struct Pause {}

impl Command for Pause {
    fn run(self, cx: &mut Context) -> Result {
        if !cx.is_paused() {
            cx.pause()?;
        }
        done(cx)
    }
}

/// Let the target run
#[derive(clap::Args)]
#[command(visible_alias = "continue", after_help = "Example:\n  resume")]
pub struct Resume {}

impl Command for Resume {
    fn run(self, cx: &mut Context) -> Result {
        if !cx.is_paused() {
            return Err(Error::new(ErrorKind::NotPaused, "the target is not paused"));
        }
        cx.resume()?;
        done(cx)
    }
}

/// Pause whenever the collector enters one of these phases; with none given, no longer
#[derive(clap::Args)]
#[command(after_help = "Example:\n  stop-at analyzing reclaiming")]
pub struct StopAt {
    #[arg(value_name = "PHASE", ignore_case = true, value_parser = word::<Phase>(&["analyzing", "reclaiming", "mutating"]))]
    phases: Vec<Phase>,
}

impl Command for StopAt {
    fn run(self, cx: &mut Context) -> Result {
        let answer = cx.ask::<methods::TargetStopAt>(StopAtParams { phases: self.phases })?;
        cx.show(&answer, |_, _| {})
    }
}

/// Print moves and deaths until the target is paused or has ended
#[derive(clap::Args)]
#[command(after_help = "Example:\n  wait")]
pub struct Wait {}

impl Command for Wait {
    fn run(self, cx: &mut Context) -> Result {
        leave_to_editor(cx)?;
        super::follow::require_live(cx)?;
        let mut heard = Vec::new();
        loop {
            let notice = match cx.next_notice() {
                None if !cx.is_paused() && !cx.has_exited => cx.wait()?,
                // The stop's notification may have come with that answer.
                None => cx.next_notice(),
                earlier => earlier,
            };
            let Some(notice) = notice else { break };
            match cx.json {
                true => heard.push(serde_json::json!({ "method": notice.method, "params": notice.params })),
                false => drop(show_notice(cx, &notice)?),
            }
        }
        cx.show(&Answer::of(&heard)?, |_, _| {})
    }
}

/// Attach to a process, open a core, or connect to a server
#[derive(clap::Args)]
#[command(after_help = "Example:\n  attach 4242", mut_arg("target", |target| target.required(true)))]
pub struct Attach {
    #[command(flatten)]
    target: TargetArgs,
}

impl Command for Attach {
    fn run(self, cx: &mut Context) -> Result {
        leave_to_editor(cx)?;
        cx.open(&self.target)?;
        introduce(cx)
    }
}

/// Start a program, and pause it once its heap exists
#[derive(clap::Args)]
#[command(after_help = "Example:\n  launch java -XX:+UseSerialGC Shop")]
pub struct Launch {
    /// A TOML description of the program's VM
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    description: Option<PathBuf>,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

impl Command for Launch {
    fn run(self, cx: &mut Context) -> Result {
        leave_to_editor(cx)?;
        let Self { description, command: mut args } = self;
        cx.launch(LaunchParams { program: args.remove(0).into(), args, description, ..Default::default() })?;
        introduce(cx)
    }
}

/// Let go of the target, and of all that is held
#[derive(clap::Args)]
#[command(after_help = "Example:\n  detach")]
pub struct Detach {}

impl Command for Detach {
    fn run(self, cx: &mut Context) -> Result {
        leave_to_editor(cx)?;
        cx.close()?;
        done(cx)
    }
}

/// Detach and leave
#[derive(clap::Args)]
#[command(visible_alias = "exit", after_help = "Example:\n  quit")]
pub struct Quit {}

impl Command for Quit {
    fn run(self, cx: &mut Context) -> Result {
        leave_to_editor(cx)?;
        cx.quitting = true;
        Ok(())
    }
}
