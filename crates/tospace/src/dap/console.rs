//! The debug console and watch expressions: the prompt's commands, and expressions such as `$1.next.id`.

use serde_json::{Value, json};
use tospace_protocol::*;

use super::{Adapter, arguments};
use crate::commands::pick::evaluate;
use crate::context::Result;
use crate::object_arg::ObjectArg;
use crate::prompt::{Vocabulary, execute, is_command};
use crate::target::invalid;

arguments! {
    pub struct Expression {
        expression: String,
    }

    pub struct PartialLine {
        text: String,
        /// In UTF-16 code units.
        column: usize,
    }
}

/// Splits `a.b[3]` into `a.b` and `[3]`.
fn split_last(path: &str) -> Option<(&str, &str)> {
    let (owner, step) = path.split_at(path.rfind(['.', '['])?);
    Some((owner, step.trim_start_matches('.')))
}

impl Adapter<'_> {
    pub(super) fn evaluate(&mut self, arguments: Expression) -> Result<Value> {
        let line = arguments.expression.trim();
        let is_word = |word: &str| word.chars().all(|it| it.is_ascii_lowercase() || it == '-');
        let starts_like_command = |(first, rest): (&str, &str)| {
            let is_argument =
                rest.trim_start_matches('-').starts_with(|it: char| it.is_alphanumeric() || "$'\"".contains(it));
            is_command(first) || is_word(first) && is_argument
        };
        if line.is_empty() || is_command(line) || line.split_once(' ').is_some_and(starts_like_command) {
            let held = self.cx.names.all().len();
            let (outcome, printed) = (execute(self.cx, line), self.wire.take_printed());
            if held != self.cx.names.all().len() {
                self.invalidate(&Collected::default());
            }
            return outcome.map(|()| json!({ "result": printed.trim_end(), "variablesReference": 0 }));
        }
        let mut variable = match line.parse() {
            Ok(ObjectArg::Path(path, gc)) => self.value_variable(&path, gc),
            Ok(object) if line.starts_with(['$', '0']) && !line.contains(' ') => self.object_variable("", object),
            _ => self.value_variable(line, None),
        }?;
        variable["result"] = variable["value"].take();
        variable["name"] = Value::Null;
        Ok(variable)
    }

    fn value_variable(&mut self, expression: &str, gc: Option<u64>) -> Result<Value> {
        let evaluated = evaluate(self.cx, expression, gc)?.get()?;
        Ok(self.field_variable(&evaluated.value, evaluated.gc))
    }

    /// A path up to its last step, and that step.
    pub(super) fn owner_and_field<'a>(&mut self, path: &'a str) -> Result<(ObjectArg, &'a str)> {
        let (owner, field) = split_last(path).ok_or_else(|| invalid("name a field, as in $1.total"))?;
        Ok((owner.parse().map_err(invalid)?, field))
    }

    pub(super) fn completions(&mut self, line: PartialLine) -> Value {
        let base = usize::from(self.session.editor.columns_start_at1 != Some(false));
        let typed: Vec<_> = line.text.encode_utf16().take(line.column.saturating_sub(base)).collect();
        let typed = String::from_utf16_lossy(&typed);
        let (start, words) = Vocabulary::of(&self.cx.names).complete(&typed);
        let [start, length] = [&typed[..start], &typed[start..]].map(|part| part.encode_utf16().count());
        let targets = words.into_iter().map(|word| json!({ "label": word, "start": start + base, "length": length }));
        json!({ "targets": targets.collect::<Vec<_>>() })
    }
}
