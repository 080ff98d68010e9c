//! The list of commands in `--help`, which clap by itself gives in one run.

use super::offered;
use crate::context::Frontend;

pub const MAX_WIDTH: usize = 120;

/// Has the help of `root` list its commands under their headings, wrapped at `width` or else to the terminal.
pub fn by_job(root: clap::Command, frontend: Frontend, width: Option<usize>) -> clap::Command {
    let summaries = offered(frontend).map(|(_, entry)| {
        let command = entry.name.split(' ').try_fold(&root, |command, word| command.find_subcommand(word));
        clap::Command::new(entry.name).about(command.and_then(clap::Command::get_about).cloned().unwrap_or_default())
    });
    let flat = clap::Command::new("").subcommands(summaries).disable_help_subcommand(true);
    let flat = flat.max_term_width(MAX_WIDTH).help_template("{subcommands}");
    let rows = if let Some(width) = width { flat.term_width(width) } else { flat }.render_help().ansi().to_string();

    let style = *root.get_styles().get_header();
    let (mut list, mut headings, mut last) = (String::new(), offered(frontend).map(|(heading, _)| heading), "");
    for line in rows.lines() {
        // The rest of a wrapped summary is indented further.
        if line.strip_prefix("  ").is_some_and(|rest| !rest.starts_with(' '))
            && let Some(heading) = headings.next().filter(|heading| *heading != last)
        {
            list += &format!("\n{style}{heading}:{style:#}\n");
            last = heading;
        }
        list += line;
        list.push('\n');
    }
    root.help_template(match frontend {
        Frontend::CommandLine => format!(
            "{{about}}\n\n{{usage-heading}} {{usage}}\n{list}\n{style}Options:{style:#}\n{{options}}{{after-help}}"
        ),
        _ => format!("{}\n`help COMMAND` says more.", list.trim_start()),
    })
}
