//! The one table of commands, which the command line, the prompt and the debug console share.
//!
//! To add a command, derive `clap::Args` for its arguments, leaving out TARGET; give it a one-line doc comment and an
//! example in `after_help`; implement [`Command`]; and add a line to [`TABLE`], under the job that it does.

mod check;
pub mod follow;
pub mod graph;
pub mod heap;
mod held;
mod help;
mod leaks;
mod manual;
mod native;
mod native_text;
pub mod objects;
mod owners;
pub mod pick;
pub mod process;
mod steer;
mod threads;
mod waste;

use clap::{Arg, ArgAction, ArgMatches, Args, FromArgMatches};

use crate::context::{Context, Frontend, Result};
use crate::target::{TargetArgs, invalid, live_only};

pub trait Command: Args {
    fn run(self, cx: &mut Context) -> Result;
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Scope {
    /// Everywhere. On the command line TARGET comes first, and is opened before the command runs.
    Target(Takes),
    /// On the command line only. Any target is the command's own business.
    Shell,
    /// At a prompt or in a debug console only, since it leaves or uses something that lasts.
    Prompt,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Takes {
    Any,
    Process,
    /// Any target, and a core besides.
    AnotherCore,
}

const ANY: Scope = Scope::Target(Takes::Any);

struct Entry {
    /// Two words for a command in a group.
    name: &'static str,
    scope: Scope,
    define: fn(clap::Command) -> clap::Command,
    run: fn(&ArgMatches, &mut Context) -> Result,
}

const fn entry<C: Command>(name: &'static str, scope: Scope) -> Entry {
    Entry {
        name,
        scope,
        define: C::augment_args,
        run: |matches, cx| C::from_arg_matches(matches).map_err(invalid)?.run(cx),
    }
}

/// The commands under the headings of `--help`, in its order.
#[rustfmt::skip]
const TABLE: &[(&str, &[Entry])] = &[
    ("Get an overview", &[
        entry::<crate::demo::Demo>("demo", Scope::Shell),
        entry::<heap::Info>("info", ANY),
        entry::<crate::report::Report>("report", ANY),
        Entry { define: crate::monitor::Monitor::define, ..entry::<crate::monitor::Monitor>("monitor", Scope::Shell) },
    ]),
    ("Find what fills the heap", &[
        entry::<leaks::Leaks>("leaks", ANY),
        entry::<heap::Histogram>("histogram", ANY),
        entry::<heap::Compare>("compare", Scope::Target(Takes::AnotherCore)),
        entry::<graph::Retained>("retained", ANY),
        entry::<graph::Why>("why", ANY),
        entry::<leaks::Loaders>("loaders", ANY),
        entry::<waste::Waste>("waste", ANY),
    ]),
    ("Find what takes native memory", &[
        entry::<native::Summary>("native summary", ANY),
        entry::<owners::Owners>("native owners", ANY),
        entry::<native::Baseline>("native baseline", ANY),
        entry::<native::Diff>("native diff", ANY),
        Entry { define: native::Track::define, ..entry::<native::Track>("native track", Scope::Shell) },
        entry::<native::Switch>("native track", Scope::Prompt),
    ]),
    ("Find why it hangs", &[
        entry::<threads::Threads>("threads", ANY),
        entry::<threads::Backtrace>("backtrace", ANY),
    ]),
    ("Find what breaks the heap", &[
        entry::<check::Verify>("verify", ANY),
        entry::<check::Check>("check", Scope::Shell),
        entry::<objects::Status>("status", ANY),
        entry::<graph::Holders>("holders", ANY),
    ]),
    ("Look at objects", &[
        entry::<objects::Find>("find", ANY),
        entry::<objects::Show>("show", ANY),
        entry::<graph::Referrers>("referrers", ANY),
        entry::<graph::Roots>("roots", ANY),
        entry::<process::Read>("read", ANY),
    ]),
    ("Follow objects as they move", &[
        entry::<follow::Follow>("follow", Scope::Target(Takes::Process)),
        entry::<follow::Watch>("watch", Scope::Target(Takes::Process)),
        entry::<follow::Unwatch>("unwatch", Scope::Prompt),
        entry::<held::Hold>("hold", Scope::Prompt),
        entry::<held::Held>("held", Scope::Prompt),
        entry::<held::History>("history", Scope::Prompt),
        entry::<held::Release>("release", Scope::Prompt),
        entry::<heap::Stats>("stats", ANY),
    ]),
    ("Control the target", &[
        entry::<steer::Pause>("pause", Scope::Prompt),
        entry::<steer::Resume>("resume", Scope::Prompt),
        entry::<steer::StopAt>("stop-at", Scope::Prompt),
        entry::<steer::Wait>("wait", Scope::Prompt),
        entry::<steer::Attach>("attach", Scope::Prompt),
        entry::<steer::Launch>("launch", Scope::Prompt),
        entry::<steer::Detach>("detach", Scope::Prompt),
        entry::<steer::Quit>("quit", Scope::Prompt),
    ]),
    ("Use files, scripts and editors", &[
        entry::<heap::Dump>("dump", ANY),
        entry::<crate::repl::Repl>("repl", Scope::Shell),
        entry::<process::Call>("call", ANY),
        entry::<crate::serve::Serve>("serve", Scope::Shell),
        entry::<crate::dap::Dap>("dap", Scope::Shell),
        entry::<manual::Completions>("completions", Scope::Shell),
        entry::<manual::Man>("man", Scope::Shell),
    ]),
];

/// The commands that a frontend offers, each with its heading.
fn offered(frontend: Frontend) -> impl Iterator<Item = (&'static str, &'static Entry)> {
    let withheld = if frontend == Frontend::CommandLine { Scope::Prompt } else { Scope::Shell };
    let entries = TABLE.iter().flat_map(|(heading, entries)| entries.iter().map(move |entry| (*heading, entry)));
    entries.filter(move |(_, entry)| entry.scope != withheld)
}

/// The first words of two-word commands, with their summaries and examples.
const GROUPS: &[(&str, &str, &str)] =
    &[("native", "Account for native memory, and find what grows", "Example:\n  tospace native summary 4242")];

const EPILOGUE: &str = "\
TARGET is a process id, a core, a heap file, or the socket of a running `tospace serve`.
Exit status: 0 answered, 1 faults found, 2 could not be done.

Examples:
  tospace demo
  tospace leaks 4242
  tospace follow 4242 --type 'Shop$Order'";

impl Entry {
    fn grammar(&self, word: &'static str, frontend: Frontend) -> clap::Command {
        let command = clap::Command::new(word);
        match (self.scope, frontend) {
            (Scope::Target(takes), Frontend::CommandLine) => {
                let command = TargetArgs::augment_args(command).mut_arg("target", |target| target.required(true));
                (self.define)(if takes == Takes::Process { live_only(command) } else { command })
            }
            (Scope::Target(_), _) => {
                let command = (self.define)(command);
                let examples = crate::text::or_blank(command.get_after_help());
                command.after_help(at_a_prompt(&examples))
            }
            _ => (self.define)(command),
        }
    }
}

fn at_a_prompt(examples: &str) -> String {
    examples.replace("tospace ", "").replace(" core.4242", "").replace(" 4242", "")
}

pub const MAX_MEMORY: &str = "max-memory";

fn max_memory() -> Arg {
    let size = |text: &str| text.trim().parse::<bytesize::ByteSize>().map_err(|_| "write a size such as 200M or 1GiB");
    let help = "Put what tospace needs past this size in scratch files [default: half of what is free]";
    Arg::new(MAX_MEMORY)
        .long(MAX_MEMORY)
        .value_name("SIZE")
        .value_parser(size)
        .global(true)
        .display_order(901)
        .help(help)
}

/// The commands that a frontend offers.
pub fn grammar(frontend: Frontend) -> clap::Command {
    let json = Arg::new("json").long("json").global(true).action(ArgAction::SetTrue).display_order(900);
    let mut root = clap::Command::new("tospace")
        .arg(json.help("Print the method's result as it is, and nothing else"))
        .args_override_self(true)
        .subcommand_required(true)
        .max_term_width(help::MAX_WIDTH);
    root = match frontend {
        Frontend::CommandLine => root
            .version(env!("CARGO_PKG_VERSION"))
            .about(env!("CARGO_PKG_DESCRIPTION"))
            .after_help(EPILOGUE)
            .arg(max_memory())
            .arg_required_else_help(true),
        _ => root.no_binary_name(true).bin_name(""),
    };
    for (_, entry) in offered(frontend) {
        let Some((group, word)) = entry.name.split_once(' ') else {
            root = root.subcommand(entry.grammar(entry.name, frontend));
            continue;
        };
        if let Some(&(_, about, example)) =
            GROUPS.iter().find(|it| it.0 == group && root.find_subcommand(group).is_none())
        {
            let example = if frontend == Frontend::CommandLine { example.into() } else { at_a_prompt(example) };
            let command = clap::Command::new(group).about(about).after_help(example);
            root = root.subcommand(command.subcommand_required(true).arg_required_else_help(true));
        }
        root = root.mut_subcommand(group, |group| group.subcommand(entry.grammar(word, frontend)));
    }
    help::by_job(root, frontend, None)
}

/// Runs the command that [`grammar`] matched.
pub fn dispatch(mut matches: &ArgMatches, cx: &mut Context) -> Result {
    cx.json |= matches.get_flag("json");
    let mut words = Vec::new();
    while let Some((word, inner)) = matches.subcommand() {
        words.push(word);
        matches = inner;
    }
    let name = words.join(" ");
    let entry = offered(cx.frontend).find(|(_, entry)| entry.name == name);
    let (_, entry) = entry.ok_or_else(|| invalid(format!("there is no command `{name}`")))?;
    if let (Scope::Target(takes), Frontend::CommandLine) = (entry.scope, cx.frontend) {
        cx.open_beside(&TargetArgs::from_arg_matches(matches).map_err(invalid)?, takes == Takes::AnotherCore)?;
    }
    (entry.run)(matches, cx)
}

/// For a target whose threads have heaps of their own.
#[derive(Args)]
pub struct OneHeap {
    /// Take one of the heaps that `info` lists, by its name or its thread [default: all together]
    #[arg(long = "heap", id = "heap", value_name = "NAME")]
    name: Option<String>,
}

/// How much of a long list to print.
#[derive(Args, Clone, Copy)]
pub struct Rows {
    /// List at most this many [default: 30 on a terminal, else all]
    #[arg(long, short = 'n', value_name = "N")]
    limit: Option<usize>,
    /// List all, on a terminal too
    #[arg(long, short, conflicts_with = "limit")]
    all: bool,
}

impl Rows {
    pub fn limit(self, cx: &Context) -> Option<usize> {
        self.limit.or((cx.screen.is_watched() && !self.all && !cx.json).then_some(30))
    }
}

/// Lays out the first `limit` items, and says how many were left out.
pub fn first<T>(
    text: &mut crate::text::Text,
    items: &[T],
    limit: Option<usize>,
    lay_out: impl FnOnce(&mut crate::text::Text, &[T]),
) {
    let (shown, rest) = items.split_at(limit.unwrap_or(usize::MAX).min(items.len()));
    lay_out(text, shown);
    if !rest.is_empty() {
        text.styled(
            crate::text::DIM,
            format_args!("… and {} more: --all lists them", crate::text::count(rest.len() as u64)),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Parses the examples in the help of `command` and of all below it.
    fn parse_examples(frontend: Frontend, command: &clap::Command) {
        let help = crate::text::or_blank(command.get_after_help());
        let (_, examples) = help.split_once("Example").unwrap_or_else(|| panic!("{command} has no example"));
        for example in examples.lines().skip(1) {
            let words = shlex::split(example.trim_start().trim_start_matches("ssh HOST ")).unwrap();
            let words = words.iter().take_while(|word| !["|", ">", "<"].contains(&word.as_str()));
            grammar(frontend).try_get_matches_from(words).unwrap_or_else(|error| panic!("{example}: {error}"));
        }
        command.get_subcommands().for_each(|inner| parse_examples(frontend, inner));
    }

    #[test]
    fn every_command_has_examples_that_parse() {
        for frontend in [Frontend::CommandLine, Frontend::Prompt] {
            grammar(frontend).debug_assert();
            grammar(frontend).get_subcommands().for_each(|command| parse_examples(frontend, command));
        }
    }
}
