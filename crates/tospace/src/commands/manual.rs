//! `completions` and `man`, both made from the command table.

use std::io::{self, Write};

use clap_complete::Shell;
use clap_mangen::Man as Page;
use clap_mangen::roff::{Roff, roman};

use super::{Command, grammar, help};
use crate::context::{Context, Frontend, Result};
use crate::files::cannot;

/// With its indent, the page then fits 80 columns.
const WIDTH: usize = 72;

/// Print a completion script for a shell
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tospace completions bash > ~/.local/share/bash-completion/completions/tospace")]
pub struct Completions {
    shell: Shell,
}

impl Command for Completions {
    fn run(self, cx: &mut Context) -> Result {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut grammar(Frontend::CommandLine), "tospace", &mut script);
        cx.screen.print(String::from_utf8_lossy(&script).into_owned())
    }
}

/// Print the manual page
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tospace man | man -l -")]
pub struct Man {}

impl Command for Man {
    fn run(self, cx: &mut Context) -> Result {
        let mut root = grammar(Frontend::CommandLine).disable_help_subcommand(true);
        root.build();
        let (page, mut roff) = (Page::new(root.clone()), Vec::new());
        let mut write = || {
            page.render_title(&mut roff)?;
            page.render_name_section(&mut roff)?;
            page.render_synopsis_section(&mut roff)?;
            let mut overview = help::by_job(root.clone(), Frontend::CommandLine, Some(WIDTH)).term_width(WIDTH);
            verbatim(&mut roff, ".SH DESCRIPTION", &overview.render_help().to_string())?;
            writeln!(roff, ".SH COMMANDS")?;
            root.get_subcommands_mut().try_for_each(|command| subsection(&mut roff, command))
        };
        write().map_err(cannot("make the page"))?;
        cx.screen.print(String::from_utf8_lossy(&roff).into_owned())
    }
}

/// One page holds every command, so that `man tospace` can be searched.
fn subsection(roff: &mut Vec<u8>, command: &mut clap::Command) -> io::Result<()> {
    if command.has_subcommands() {
        return command.get_subcommands_mut().try_for_each(|inner| subsection(roff, inner));
    }
    let heading = format!(".SS {}", command.get_bin_name().unwrap_or_default());
    verbatim(roff, &heading, &command.clone().term_width(WIDTH).render_help().to_string())
}

fn verbatim(roff: &mut Vec<u8>, heading: &str, help: &str) -> io::Result<()> {
    writeln!(roff, "{heading}\n.nf")?;
    Roff::new().text([roman(help)]).to_writer(roff)?;
    writeln!(roff, ".fi")
}
