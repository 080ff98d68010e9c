//! Things as they happen: `follow` and `watch`.

use std::time::Duration;

use crossbeam_channel::tick;
use rustc_hash::FxHashSet;
use tospace_protocol::*;

use super::Command;
use super::heap::statistics;
use super::held::references;
use super::pick::{Pick, PickOne, hold};
use crate::context::{Answer, Context, Frontend, Result, Wake};
use crate::events::{Event, show_notice, watched};
use crate::object_arg::ObjectArg;
use crate::text::{DIM, Text, counted};

/// How often `follow` asks whether its breakpoints are still set. That stops no thread.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Print moves and deaths as they happen, then the session statistics
#[derive(clap::Args)]
#[command(after_help = "\
It ends on Ctrl-C, when every object has died, or with the process. With --json each line is one value: the result of \
ref.get, then each notification's params, and last the statistics.

Examples:
  tospace follow 4242 --type 'Shop$Order' --limit 10
  tospace follow 4242 0xf0a01238@17 --collections 3")]
pub struct Follow {
    #[command(flatten)]
    pick: Pick,
    /// End after this many collections that moved or freed one of the objects
    #[arg(long, value_name = "N")]
    collections: Option<u64>,
}

pub fn require_live(cx: &Context) -> Result {
    match &cx.target {
        None => Err(Error::new(ErrorKind::NoTarget, "there is no target: attach to a process")),
        Some(target) if !target.live => {
            Err(Error::new(ErrorKind::NotLive, "nothing happens in a core: give a process id"))
        }
        _ => Ok(()),
    }
}

/// With no breakpoint set no notification comes, which would look as if nothing moved.
fn require_followable(cx: &mut Context) -> Result {
    let target = cx.call::<methods::Initialize>(Default::default())?.target;
    let Some(mut missing) = target.map(|target| target.capabilities.missing) else { return Ok(()) };
    let kind = if missing.contains_key("heap") { ErrorKind::NoRuntime } else { ErrorKind::Unsupported };
    missing.remove("follow").map_or(Ok(()), |why| Err(Error::new(kind, why)))
}

fn explain_loss(cx: &mut Context, collected: &Collected) -> Result {
    let Some(first) = collected.lost.first().filter(|_| !cx.json) else { return Ok(()) };
    // The process may have ended since.
    let held = cx.call::<methods::RefGet>(HandlesParams { handles: vec![first.clone()] }).ok();
    let reason = held.and_then(|mut held| held.answer.refs.pop()?.reason);
    cx.say(|text| reason.into_iter().for_each(|reason| text.note(reason)))
}

impl Command for Follow {
    fn run(self, cx: &mut Context) -> Result {
        require_live(cx)?;
        while let Some(earlier) = (cx.frontend == Frontend::Prompt).then(|| cx.next_notice()).flatten() {
            show_notice(cx, &earlier)?;
        }
        require_followable(cx)?;
        let held = hold(cx, &self.pick)?;
        // Only an attempt tells whether the breakpoints can be set.
        require_followable(cx)?;
        references(cx, &Answer::of(&held)?)?;
        if cx.frontend == Frontend::Console {
            return Ok(());
        }
        cx.say(|text| {
            text.styled(DIM, format_args!("following {}; Ctrl-C ends", counted(held.refs.len() as u64, "object")))
        })?;
        cx.resume()?;
        let mut alive: FxHashSet<_> = held.answer.refs.into_iter().map(|it| it.handle).collect();
        let mut left = self.collections.unwrap_or(u64::MAX);
        let checks = tick(CHECK_INTERVAL);
        while !alive.is_empty() && left > 0 && !cx.quitting {
            let notice = match cx.wait_for(&checks)? {
                Wake::Notice(notice) => notice,
                Wake::Signal => break,
                Wake::Input(_) => {
                    require_followable(cx)?;
                    continue;
                }
            };
            let collected = match show_notice(cx, &notice)? {
                Some(Event::Collected(collected)) => collected,
                Some(Event::WatchEnded(_)) => continue,
                _ => break,
            };
            explain_loss(cx, &collected)?;
            let moved = collected.moved.iter().any(|it| alive.contains(&it.handle));
            let ended = collected.died.iter().chain(&collected.lost).filter(|handle| alive.remove(handle)).count();
            left = left.saturating_sub(u64::from(moved || ended > 0) + collected.skipped.unwrap_or(0));
        }
        cx.say(Text::blank)?;
        let answer = cx.ask::<methods::SessionStats>(StatsParams::default())?;
        cx.show(&answer, statistics)
    }
}

/// Catch the program's writes to a field, wherever the collector puts its object
#[derive(clap::Args)]
#[command(
    allow_missing_positional = true,
    after_help = "\
On the command line it prints the stack of each write, and lets the program go on. At a prompt it pauses the target.

Examples:
  tospace watch 4242 0xf0a01238@17 total
  tospace watch 4242 --root Shop.latest +16"
)]
pub struct Watch {
    #[command(flatten)]
    pick: PickOne,
    /// A field's name, or + and its offset
    field: String,
    /// On the command line: end after this many writes
    #[arg(long, value_name = "N")]
    count: Option<u64>,
}

fn watch_params(handle: Handle, field: String) -> WatchParams {
    let offset = field.parse().ok();
    WatchParams { handle, field: offset.is_none().then_some(field), offset }
}

impl Command for Watch {
    fn run(self, cx: &mut Context) -> Result {
        require_live(cx)?;
        let handle = hold(cx, &self.pick.into())?.answer.refs.pop().unwrap_or_default().handle;
        let answer = cx.ask::<methods::WatchAdd>(watch_params(handle, self.field))?;
        let name = watched(&cx.names, &answer.get()?);
        cx.show(&answer, |text, _| text.styled(DIM, format_args!("watching {name}")))?;
        let mut left = if cx.frontend == Frontend::CommandLine { self.count.unwrap_or(u64::MAX) } else { 0 };
        while left > 0 {
            let Some(notice) = cx.wait()? else { break };
            cx.resume()?;
            match show_notice(cx, &notice)? {
                Some(Event::Stopped(_)) => left -= 1,
                Some(Event::Collected(_)) => {}
                _ => break,
            }
        }
        Ok(())
    }
}

/// End a watchpoint
#[derive(clap::Args)]
#[command(after_help = "Example:\n  unwatch $1 total")]
pub struct Unwatch {
    #[arg(value_name = "$N")]
    object: ObjectArg,
    /// A field's name, or + and its offset
    field: String,
}

impl Command for Unwatch {
    fn run(self, cx: &mut Context) -> Result {
        let handle = super::held::handle(cx, self.object)?;
        let answer = cx.ask::<methods::WatchRemove>(watch_params(handle, self.field))?;
        cx.show(&answer, |_, _| {})
    }
}
