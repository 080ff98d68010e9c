//! `threads` and `backtrace`.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use tospace_protocol::{self as protocol, *};

use super::heap::gaps;
use super::{Command, Rows, first};
use crate::context::{Answer, Context, Result};
use crate::text::{self, BAD, BOLD, DIM, PLAIN, Text, WARNING, at, count, counted, or_blank};

/// Frames that repeat are folded if there are at most so many of them, and they come at least so often.
const LONGEST_CYCLE: usize = 32;
const FEWEST_REPEATS: usize = 3;

/// Dump the threads: states, stacks, locks and deadlocks
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  tospace threads 4242\n  tospace threads core.4242 exec-7 --objects")]
pub struct Threads {
    /// Only the thread with this id or name, or those whose names contain this
    thread: Option<String>,
    /// Also list the objects that each frame holds
    #[arg(long)]
    objects: bool,
    #[command(flatten)]
    rows: Rows,
}

impl Command for Threads {
    fn run(self, cx: &mut Context) -> Result {
        let detail = if self.objects { ThreadDetail::Objects } else { ThreadDetail::Stacks };
        let mut answer = cx.ask::<methods::TargetThreads>(ThreadsParams { detail })?;
        if cx.json && self.thread.is_none() {
            return cx.print_json(&answer.0);
        }
        let dump = answer.get()?;
        let chosen = choose(&dump.threads, self.thread.as_deref())?;
        if cx.json {
            answer = Answer::of(&protocol::Threads { threads: chosen.into_iter().cloned().collect(), ..dump.clone() })?;
            return cx.print_json(&answer.0);
        }
        let report = Report {
            dump: &dump,
            by_id: dump.threads.iter().map(|it| (it.id, it)).collect(),
            limit: self.rows.limit(cx),
        };
        cx.say(|text| {
            if self.thread.is_none() && dump.stacks.is_some() {
                report.summary(text);
            }
            report.groups(text, &chosen);
            gaps(text, &dump.completeness);
        })
    }
}

/// The threads with an id or a name, or else with a part of a name.
fn choose<'a>(threads: &'a [ThreadInfo], wanted: Option<&str>) -> Result<Vec<&'a ThreadInfo>> {
    let Some(wanted) = wanted.map(str::trim) else { return Ok(threads.iter().collect()) };
    let mut chosen: Vec<_> = threads.iter().filter(|it| it.name == wanted || wanted.parse() == Ok(it.id)).collect();
    if chosen.is_empty() && wanted.parse::<u32>().is_err() {
        chosen.extend(threads.iter().filter(|it| it.name.to_lowercase().contains(&wanted.to_lowercase())));
    }
    let missing =
        || Error::new(ErrorKind::NoSuchThread, format!("there is no thread {wanted:?}: `threads` lists them"));
    if chosen.is_empty() { Err(missing()) } else { Ok(chosen) }
}

struct Report<'a> {
    dump: &'a protocol::Threads,
    by_id: FxHashMap<u32, &'a ThreadInfo>,
    limit: Option<usize>,
}

impl Report<'_> {
    fn thread(&self, id: u32) -> String {
        format!("\"{}\" ({id})", or_blank(self.by_id.get(&id).map(|thread| &thread.name)))
    }

    fn address(&self, address: Address) -> String {
        at(address, self.dump.gc.unwrap_or(0))
    }

    fn lock(&self, lock: &Lock) -> String {
        let kind = match lock.kind {
            LockKind::Monitor => "the monitor of ",
            LockKind::Notification => "a notification on ",
            LockKind::Synchronizer | LockKind::Park => "",
        };
        let owner = match (lock.owner, &lock.ended_owner) {
            (Some(owner), _) => format!(", held by {}", self.thread(owner)),
            (_, Some(name)) => format!(", held by \"{name}\", which has ended"),
            _ => String::new(),
        };
        format!("{kind}{} {}{owner}", lock.text.as_deref().unwrap_or(&lock.type_name), self.address(lock.address))
    }

    /// What a reader of a hung program wants first.
    fn summary(&self, text: &mut Text) {
        let (mut states, mut waiters) = (BTreeMap::<_, u64>::new(), BTreeMap::<_, (u64, _)>::new());
        for thread in &self.dump.threads {
            thread.state.into_iter().for_each(|state| *states.entry(state).or_default() += 1);
            let is_deadlocked = self.dump.deadlocks.iter().flatten().any(|&id| id == thread.id);
            let contended =
                thread.waits_for.iter().filter(|it| (it.owner.is_some() || it.ended_owner.is_some()) && !is_deadlocked);
            contended.for_each(|lock| waiters.entry(lock.address).or_insert((0, lock)).0 += 1);
        }
        let listed: Vec<_> = states.iter().map(|(state, number)| format!("{} {state}", count(*number))).collect();
        let verdict =
            if self.dump.deadlocks.is_empty() && self.dump.completeness.is_complete() { "; no deadlock" } else { "" };
        text.styled(BOLD, format_args!("{}: {}{verdict}", counted(states.values().sum(), "thread"), listed.join(", ")));
        for cycle in &self.dump.deadlocks {
            text.blank();
            text.styled(BAD, format_args!("deadlock of {}:", counted(cycle.len() as u64, "thread")));
            for (id, lock) in cycle.iter().filter_map(|id| Some((id, self.by_id.get(id)?.waits_for.as_ref()?))) {
                text.line(format_args!("  {} waits for {}", self.thread(*id), self.lock(lock)));
            }
        }
        let mut waiters: Vec<_> = waiters.into_values().collect();
        waiters.sort_by_key(|&(number, _)| std::cmp::Reverse(number));
        text.blank();
        first(text, &waiters, self.limit, |text, waiters| {
            for (number, lock) in waiters {
                let verb = if *number == 1 { "waits" } else { "wait" };
                text.styled(WARNING, format_args!("{} {verb} for {}", counted(*number, "thread"), self.lock(lock)));
            }
        });
        if !waiters.is_empty() {
            text.blank();
        }
    }

    /// Threads with equal stacks share one. Those that others wait for come first, and then the largest groups.
    fn groups(&self, text: &mut Text, threads: &[&ThreadInfo]) {
        let stack_of = |thread: &ThreadInfo| {
            self.dump.stacks.as_ref()?.get(thread.stack? as usize).filter(|it| !it.frames.is_empty())
        };
        let (with_frames, bare): (Vec<&ThreadInfo>, Vec<_>) =
            threads.iter().copied().partition(|it| stack_of(it).is_some());
        let mut groups = BTreeMap::<_, Vec<&ThreadInfo>>::new();
        for thread in with_frames {
            groups
                .entry((thread.state, thread.stack, thread.objects.as_ref().map(|_| thread.id)))
                .or_default()
                .push(thread);
        }
        let owners: rustc_hash::FxHashSet<_> =
            self.dump.threads.iter().filter_map(|it| it.waits_for.as_ref()?.owner).collect();
        let mut groups: Vec<_> = groups.into_values().collect();
        groups.sort_by_cached_key(|group| {
            (!group.iter().any(|it| owners.contains(&it.id)), std::cmp::Reverse(group.len()))
        });
        for group in groups {
            text.styled(BOLD, format_args!("{}, {}", counted(group.len() as u64, "thread"), or_blank(group[0].state)));
            first(text, &group, self.limit.map(|limit| limit.div_ceil(3)), |text, shown| {
                shown.iter().for_each(|thread| self.locks(text, thread));
            });
            let mut notes = FxHashMap::<_, Vec<_>>::default();
            for FrameObject { frame, address, type_name, text } in group[0].objects.iter().flatten() {
                let note = format!("{type_name} {} {}", self.address(*address), or_blank(text.as_ref()));
                notes.entry(*frame as usize).or_default().push(note);
            }
            stack_of(group[0]).into_iter().for_each(|frames| stack(text, frames, &notes));
            text.blank();
        }
        if !bare.is_empty() {
            text.table([">THREAD", "NAME"], bare.into_iter().map(|it| [it.id.to_string(), it.name.clone()]));
        }
    }

    fn locks(&self, text: &mut Text, thread: &ThreadInfo) {
        let kind = match thread.carrier {
            Some(carrier) => format!(" [virtual, on {}]", self.thread(carrier)),
            None => or_blank(thread.is_virtual.map(|_| " [virtual]")),
        };
        let awaited = or_blank(thread.waits_for.as_ref().map(|lock| format!(" waits for {}", self.lock(lock))));
        text.line(format_args!("  {}{kind}{awaited}", self.thread(thread.id)));
        for lock in thread.holds.iter().flatten() {
            let frame = or_blank(lock.frame.map(|frame| format!(", locked in #{frame}")));
            text.line(format_args!("    holds {}{frame}", self.lock(lock)));
        }
    }
}

/// The length of the cycle that `frames` start with, and how often it comes, if it is worth folding.
fn cycle(frames: &[Frame]) -> Option<(usize, usize)> {
    let is_same = |(one, other): (&Frame, &Frame)| {
        (&one.function, one.line) == (&other.function, other.line) && (one.function.is_some() || one.pc == other.pc)
    };
    let repeats = |length: usize| {
        1 + frames.iter().zip(frames.iter().skip(length)).take_while(|&pair| is_same(pair)).count() / length
    };
    let cycles = (1..=LONGEST_CYCLE).rev().map(|length| (length, repeats(length)));
    cycles.filter(|&(_, repeats)| repeats >= FEWEST_REPEATS).max_by_key(|&(length, repeats)| length * repeats)
}

/// Innermost first, with recursion folded. `notes` go under the frames whose indices they have.
fn stack(text: &mut Text, backtrace: &protocol::Backtrace, notes: &FxHashMap<usize, Vec<String>>) {
    let (frames, mut start) = (&backtrace.frames, 0);
    while start < frames.len() {
        let (length, repeats) = cycle(&frames[start..]).unwrap_or((1, 1));
        for (depth, frame) in frames.iter().enumerate().skip(start).take(length) {
            text.styled(PLAIN, format_args!("  {:<3} {}", format!("#{depth}"), text::frame(frame)));
            notes
                .get(&depth)
                .into_iter()
                .flatten()
                .for_each(|note| text.styled(DIM, format_args!("        {}", note.trim_end())));
        }
        if repeats > 1 {
            let what = if length == 1 { "that frame".into() } else { format!("those {length} frames") };
            text.styled(DIM, format_args!("      … {what} {} more times", count(repeats as u64 - 1)));
        }
        start += length * repeats;
    }
    if !backtrace.complete {
        text.styled(DIM, "  … the rest could not be unwound");
    }
}

/// Print the stack of one thread, or of all, with native frames
#[derive(clap::Args)]
#[command(visible_alias = "bt", after_help = "Examples:\n  tospace backtrace 4242 4250\n  tospace backtrace 4242 main")]
pub struct Backtrace {
    /// A thread's id or name, as `threads` prints it, or a part of the names of several
    thread: Option<String>,
}

#[derive(serde::Serialize, serde::Deserialize)]
struct Stacks {
    threads: Vec<Stack>,
}

#[derive(serde::Serialize, serde::Deserialize)]
struct Stack {
    id: u32,
    name: String,
    #[serde(flatten)]
    backtrace: protocol::Backtrace,
}

/// Virtual threads take a walk of the heap to find, so they are looked for only if no other fits.
fn stacks(cx: &mut Context, wanted: Option<&str>) -> Result<Vec<Stack>> {
    let mut dump = cx.call::<methods::TargetThreads>(ThreadsParams { detail: ThreadDetail::Names })?;
    if choose(&dump.threads, wanted).is_err() {
        dump = cx.call::<methods::TargetThreads>(ThreadsParams { detail: ThreadDetail::Stacks })?;
    }
    let unwind = |thread: &ThreadInfo| {
        let backtrace = match thread.stack.and_then(|index| dump.stacks.as_ref()?.get(index as usize)) {
            Some(backtrace) => backtrace.clone(),
            None => cx.call::<methods::TargetBacktrace>(ThreadParams { thread: thread.id })?,
        };
        Ok(Stack { id: thread.id, name: thread.name.clone(), backtrace })
    };
    choose(&dump.threads, wanted)?.into_iter().map(unwind).collect()
}

impl Command for Backtrace {
    fn run(self, cx: &mut Context) -> Result {
        let (wanted, notes) = (self.thread.as_deref(), FxHashMap::default());
        if let Some(thread) = wanted.and_then(|id| id.parse().ok()).filter(|&id| id < FIRST_VIRTUAL_THREAD) {
            let answer = cx.ask::<methods::TargetBacktrace>(ThreadParams { thread })?;
            return cx.show(&answer, |text, backtrace| stack(text, &backtrace, &notes));
        }
        let threads = cx.while_paused(|cx| stacks(cx, wanted))?;
        if cx.json {
            return cx.print_json(&Answer::of(&Stacks { threads })?.0);
        }
        let (mut indices, mut groups) = (FxHashMap::default(), Vec::<Vec<&Stack>>::new());
        for thread in &threads {
            let sites = thread
                .backtrace
                .frames
                .iter()
                .map(|it| (&it.function, it.line, it.pc.filter(|_| it.function.is_none())));
            let index = *indices.entry((Vec::from_iter(sites), thread.backtrace.complete)).or_insert(groups.len());
            groups.resize(groups.len().max(index + 1), Vec::new());
            groups[index].push(thread);
        }
        cx.say(|text| {
            for group in groups {
                group.iter().for_each(|Stack { id, name, .. }| text.styled(BOLD, format_args!("thread {id} {name}")));
                stack(text, &group[0].backtrace, &notes);
                text.blank();
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn recursion_is_folded_and_frames_keep_their_numbers() {
        let names = format!("x{}azz", "ab".repeat(500));
        let frames = names.chars().map(|name| Frame { function: Some(name.into()), ..Frame::default() }).collect();
        let mut text = Text::new(false);
        stack(&mut text, &protocol::Backtrace { frames, complete: true }, &FxHashMap::default());
        let expected =
            "  #0  x\n  #1  a\n  #2  b\n      … those 2 frames 499 more times\n  #1001 a\n  #1002 z\n  #1003 z\n";
        assert_eq!(text.finish(), expected);
    }
}
