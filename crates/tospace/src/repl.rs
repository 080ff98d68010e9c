//! `tospace repl`: the commands at a prompt, or from a pipe.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, IsTerminal};
use std::path::PathBuf;

use crossbeam_channel::{Receiver, Sender, bounded, select_biased};
use rustyline::completion::{Completer, FilenameCompleter, Pair};
use rustyline::error::ReadlineError;
use rustyline::history::FileHistory;
use rustyline::{Behavior, CompletionType, Config, Editor, ExternalPrinter};
use tospace_protocol::methods::Notification;
use tospace_protocol::{Error, ErrorKind, Stopped};
use tospace_session::spawn;

use crate::commands::Command;
use crate::commands::heap::headline;
use crate::context::{Context, Frontend, Result, Wake};
use crate::events::{Event, deaths};
use crate::files::{self, cannot};
use crate::output::remark;
use crate::prompt::{Vocabulary, execute};
use crate::signals;
use crate::target::TargetArgs;
use crate::text::{DIM, Text, counted};

/// Take commands at a prompt, or from a pipe, and keep hold of objects between them
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  tospace repl 4242\n  tospace repl core.4242 < script.txt")]
pub struct Repl {
    #[command(flatten)]
    target: TargetArgs,
}

impl Command for Repl {
    fn run(self, cx: &mut Context) -> Result {
        cx.frontend = Frontend::Prompt;
        cx.open(&self.target)?;
        let input = files::take_stdin()?;
        if input.is_terminal() { run_interactive(cx) } else { run_script(cx, input) }
    }
}

/// Runs every line, those after a failure too.
fn run_script(cx: &mut Context, input: File) -> Result {
    let (sender, lines) = bounded(64);
    // A carriage return alone ends a line too, or a comment would swallow the rest of such a script.
    spawn("script", move || {
        BufReader::new(input).lines().try_for_each(|line| match line {
            Ok(line) => line.split('\r').try_for_each(|line| sender.send(Ok(line.to_owned()))),
            error => sender.send(error),
        })
    })?;
    let (mut number, mut failures) = (0, 0);
    while !cx.quitting {
        let line = select_biased! {
            recv(signals::received()) -> _ => break,
            recv(lines) -> line => line,
        };
        let Ok(line) = line else { break };
        number += 1;
        match execute(cx, &line.map_err(cannot(format!("read line {number} of the script")))?) {
            Err(error) if error.kind == ErrorKind::Cancelled => return Err(error),
            Err(error) => {
                failures += 1;
                // An error follows the answers before it, unless waiting for their reader could hold the target up.
                if !cx.is_paused() {
                    cx.screen.flush()?;
                }
                remark(format_args!("line {number}: {error}"));
            }
            Ok(()) => {}
        }
    }
    match failures {
        0 => Ok(()),
        _ => Err(Error::new(ErrorKind::InvalidRequest, format!("{} of the script failed", counted(failures, "line")))),
    }
}

fn run_interactive(cx: &mut Context) -> Result {
    let mut reader = LineReader::start()?;
    let target = cx.target.as_ref().map_or_else(|| "no target yet: `attach` or `launch` gives one".into(), headline);
    cx.say(|text| {
        text.line(target);
        text.styled(DIM, "`help` lists the commands, Tab completes, Ctrl-D leaves");
    })?;
    while !cx.quitting {
        cx.screen.flush()?;
        let Some(line) = reader.read(cx)? else { break };
        if let Err(error) = execute(cx, &line) {
            cx.screen.flush()?;
            remark(error);
        }
    }
    // What a command found at the prompt has been seen, and does not set the exit status.
    cx.faults = false;
    Ok(())
}

/// A line editor on a thread of its own, so that notifications are printed while a line is being typed.
struct LineReader {
    prompts: Sender<(&'static str, Vocabulary)>,
    lines: Receiver<String>,
    printer: Option<Box<dyn ExternalPrinter>>,
}

impl LineReader {
    fn start() -> Result<Self> {
        let config = Config::builder().behavior(Behavior::PreferTerm).completion_type(CompletionType::List);
        let config = config.auto_add_history(true).max_history_size(2000);
        let editor = config.and_then(|config| Editor::<Completion, FileHistory>::with_config(config.build()));
        let mut editor = editor.map_err(cannot("use the terminal"))?;
        // A dumb terminal has no printer, and gets notifications as plain output.
        let printer = editor.create_external_printer().ok().map(|printer| Box::new(printer) as _);
        let ((prompts, asked), (typed, lines)) = (bounded(1), bounded(1));
        spawn("prompt", move || {
            // History is a convenience: a home that cannot be written is no reason to refuse.
            let history = history_file().unwrap_or_default();
            let _ = editor.load_history(&history);
            for (prompt, vocabulary) in asked {
                editor.set_helper(Some(Completion(vocabulary)));
                let line = match editor.readline(prompt) {
                    Ok(line) => line,
                    Err(ReadlineError::Interrupted) => String::new(),
                    Err(_) => break,
                };
                let _ = editor.append_history(&history);
                let _ = typed.send(line);
            }
        })?;
        Ok(Self { prompts, lines, printer })
    }

    /// The next line; `None` at the end of input.
    fn read(&mut self, cx: &mut Context) -> Result<Option<String>> {
        let mut said_paused = cx.is_paused();
        let prompt = if said_paused { "(tospace, paused) " } else { "(tospace) " };
        let _ = self.prompts.send((prompt, Vocabulary::of(&cx.names)));
        loop {
            let mut text = Text::new(cx.screen.has_colour());
            let wake = cx.wait_for(&self.lines)?;
            let is_stop = matches!(&wake, Wake::Notice(notice) if notice.method == Stopped::NAME);
            match wake {
                Wake::Input(line) => return Ok(line),
                Wake::Notice(notice) => match Event::of(&notice) {
                    Some(Event::Collected(collected)) => {
                        deaths(&mut text, &cx.names, &collected);
                        cx.unshown.push(collected);
                    }
                    other => other.iter().for_each(|it| it.lay_out(&mut text, &cx.names)),
                },
                Wake::Signal if cx.quitting => cx.close().map(|()| signals::die())?,
                Wake::Signal => {}
            }
            if is_stop && !std::mem::replace(&mut said_paused, true) {
                text.styled(DIM, "paused: `resume` goes on");
            }
            match (text.finish(), &mut self.printer) {
                (text, _) if text.is_empty() => {}
                (text, Some(printer)) => printer.print(text).map_err(cannot("use the terminal"))?,
                (text, None) => cx.screen.print(text)?,
            }
        }
    }
}

fn history_file() -> io::Result<PathBuf> {
    let state = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let folder = state.or_else(|| Some(std::env::home_dir()?.join(".local/state"))).ok_or(io::ErrorKind::NotFound)?;
    fs::create_dir_all(folder.join("tospace"))?;
    Ok(folder.join("tospace/history"))
}

struct Completion(Vocabulary);

impl Completer for Completion {
    type Candidate = Pair;

    fn complete(&self, line: &str, end: usize, _: &rustyline::Context<'_>) -> rustyline::Result<(usize, Vec<Pair>)> {
        let (start, words) = self.0.complete(&line[..end]);
        if words.is_empty() && 0 < start && start < end {
            return FilenameCompleter::new().complete_path(line, end);
        }
        Ok((start, words.into_iter().map(|word| Pair { replacement: format!("{word} "), display: word }).collect()))
    }
}

impl rustyline::hint::Hinter for Completion {
    type Hint = String;
}
impl rustyline::highlight::Highlighter for Completion {}
impl rustyline::validate::Validator for Completion {}
impl rustyline::Helper for Completion {}
