//! Running and completing a typed line, for the prompt and the debug console.

use clap::error::ErrorKind::{DisplayHelp, DisplayHelpOnMissingArgumentOrSubcommand};

use crate::commands::{dispatch, grammar};
use crate::context::{Context, Frontend, Result};
use crate::names::Names;
use crate::target::invalid;

thread_local! {
    static GRAMMAR: std::cell::RefCell<clap::Command> = grammar(Frontend::Prompt).into();
}

/// Runs one line. Words are quoted as in a shell, nothing is expanded, and `#` starts a comment.
pub fn execute(cx: &mut Context, line: &str) -> Result {
    let line = quote_subscripts(line.trim_start_matches('\u{feff}').trim());
    let words = shlex::split(&line).ok_or_else(|| invalid("a quote is not closed"))?;
    if words.is_empty() {
        return Ok(());
    }
    match GRAMMAR.with_borrow_mut(|grammar| grammar.try_get_matches_from_mut(words)) {
        Ok(matches) => {
            cx.catch_up();
            let json = cx.json;
            let outcome = dispatch(&matches, cx);
            cx.json = json;
            outcome
        }
        Err(help) if [DisplayHelp, DisplayHelpOnMissingArgumentOrSubcommand].contains(&help.kind()) => {
            cx.screen.print(help.to_string())
        }
        Err(error) => {
            let message = error.to_string();
            let lines = message.trim_start_matches("error: ").lines().map(str::trim).filter(|line| !line.is_empty());
            Err(invalid(
                lines
                    .take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"))
                    .collect::<Vec<_>>()
                    .join("\n"),
            ))
        }
    }
}

/// Keeps the quotes of a subscript such as `["k"]`, where it is not within quotes itself.
fn quote_subscripts(line: &str) -> String {
    let (mut quoted, mut rest) = (String::new(), line);
    while let Some(start) = rest.find("[\"") {
        let Some(length) = rest[start + 2..].find("\"]") else { break };
        let (subscript, after) = rest[start..].split_at(length + 4);
        quoted += &rest[..start];
        let is_bare = shlex::split(&quoted).is_some();
        quoted += &shlex::try_quote(subscript).ok().filter(|_| is_bare).unwrap_or(subscript.into());
        rest = after;
    }
    quoted + rest
}

pub fn is_command(word: &str) -> bool {
    word == "help" || GRAMMAR.with_borrow(|grammar| grammar.find_subcommand(word).is_some())
}

/// The words that are particular to this session.
#[derive(Default)]
pub struct Vocabulary {
    held: Vec<String>,
    types: Vec<String>,
}

impl Vocabulary {
    pub fn of(names: &Names) -> Self {
        let held = names.all().iter().take(1000).map(|handle| names.name(handle)).collect();
        Self { held, types: names.types.iter().map(|name| name.to_string()).collect() }
    }

    /// Where the last word of `line` starts, and what it could become.
    pub fn complete(&self, line: &str) -> (usize, Vec<String>) {
        let (before, partial) = line.split_at(line.rfind(' ').map_or(0, |space| space + 1));
        let words: Vec<_> = before.split_whitespace().collect();
        let mut found: Vec<String> = GRAMMAR.with_borrow(|root| {
            let command = words
                .iter()
                .skip_while(|word| **word == "help")
                .fold(root, |at, word| at.find_subcommand(word).unwrap_or(at));
            let values =
                |arg: &clap::Arg| match arg.get_value_names().and_then(|names| names.first()).map(|it| it.as_str()) {
                    Some("TYPE") => self.types.clone(),
                    Some("ADDR" | "$N") => self.held.clone(),
                    _ => arg.get_possible_values().iter().map(|value| value.get_name().to_owned()).collect(),
                };
            let last = words.last().and_then(|word| word.strip_prefix("--"));
            let option = command.get_arguments().find(|arg| last.is_some() && arg.get_long() == last);
            if let Some(option) = option.filter(|option| option.get_action().takes_values()) {
                values(option)
            } else if partial.starts_with('-') {
                let options = command.get_arguments().filter(|arg| !arg.is_hide_set()).filter_map(clap::Arg::get_long);
                options.chain(["json", "help"]).map(|long| format!("--{long}")).collect()
            } else if command.has_subcommands() {
                let names = command.get_subcommands().map(|inner| inner.get_name());
                names.chain(words.is_empty().then_some("help")).map(String::from).collect()
            } else {
                command.get_positionals().flat_map(values).collect()
            }
        });
        found.retain(|word| word.starts_with(partial));
        found.sort();
        found.dedup();
        let quoted = |word: String| match word.contains([' ', '"', '\'', '\\']) {
            true => shlex::try_quote(&word).map(String::from).unwrap_or_default(),
            false => word,
        };
        (before.len(), found.into_iter().filter(|word| !word.contains(char::is_control)).map(quoted).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subscript_keeps_its_quotes() {
        let words = shlex::split(&quote_subscripts(r#"show a["b c"].d["e"] 'f["g"]'"#)).unwrap();
        assert_eq!(words, ["show", r#"a["b c"].d["e"]"#, r#"f["g"]"#]);
    }

    #[test]
    fn completes_commands_options_values_types_and_names() {
        let vocabulary = Vocabulary { held: vec!["$1".into()], types: vec!["Shop$Order".into(), "block 0".into()] };
        let cases: [(&str, &[&str]); 8] = [
            ("his", &["histogram", "history"]),
            ("help fo", &["follow"]),
            ("show --r", &["--root"]),
            ("show ", &["$1"]),
            ("find S", &["Shop$Order"]),
            ("why --type b", &["'block 0'"]),
            ("stop-at analyzing r", &["reclaiming"]),
            ("serv", &[]),
        ];
        for (line, expected) in cases {
            assert_eq!(vocabulary.complete(line).1, expected, "{line}");
        }
    }
}
