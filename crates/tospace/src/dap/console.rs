//! The debug console and watch expressions: the prompt's commands, and paths such as `$1.next.id`.

use serde_json::{Value, json};
use tospace_protocol::*;

use super::{Adapter, arguments};
use crate::commands::pick::{Pick, Search};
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
        if line.is_empty() || line.contains(' ') || is_command(line) {
            let held = self.cx.names.all().len();
            let (outcome, printed) = (execute(self.cx, line), self.wire.take_printed());
            if held != self.cx.names.all().len() {
                self.invalidate(&Collected::default());
            }
            return outcome.map(|()| json!({ "result": printed.trim_end(), "variablesReference": 0 }));
        }
        let mut variable = match self.start_of(line) {
            Ok(arg) => self.object_variable("", arg)?,
            Err(error) if split_last(line).is_none() => return Err(error),
            Err(_) => {
                let (owner, name) = self.owner_and_field(line)?;
                let (field, gc) = self.field(owner, name)?;
                self.field_variable(&field, gc)
            }
        };
        variable["result"] = variable["value"].take();
        variable["name"] = Value::Null;
        Ok(variable)
    }

    /// The object that an address, a `$N` or the name of a root stands for.
    fn start_of(&mut self, name: &str) -> Result<ObjectArg> {
        if name.starts_with(['$', '0']) && split_last(name).is_none() {
            return name.parse().map_err(invalid);
        }
        let pick = Pick { search: Search { root: Some(name.into()), type_name: None }, ..Default::default() };
        pick.ask(self.cx, |_, picked| Ok(ObjectArg::Address(picked.addresses[0], picked.gc)))
    }

    /// Follows a path up to its last step. The name of a root may have dots of its own, so the longest is tried first.
    pub(super) fn owner_and_field<'a>(&mut self, path: &'a str) -> Result<(ObjectArg, &'a str)> {
        let (mut start, last) = split_last(path).ok_or_else(|| invalid("name a field, as in $1.total"))?;
        let mut steps = Vec::new();
        let mut arg = loop {
            match (split_last(start), start.starts_with(['$', '0'])) {
                (Some((owner, step)), is_object) if is_object || self.start_of(start).is_err() => {
                    steps.push(step);
                    start = owner;
                }
                _ => break self.start_of(start)?,
            }
        };
        for step in steps.into_iter().rev() {
            let (field, gc) = self.field(arg, step)?;
            let pointee = super::variables::pointee(&field, gc);
            arg = pointee
                .ok_or_else(|| Error::new(ErrorKind::NoObject, format!("{step} is {}, not an object", field.value)))?;
        }
        Ok((arg, last))
    }

    fn field(&mut self, owner: ObjectArg, name: &str) -> Result<(Field, u64)> {
        // An element comes at its index or, after a few named fields, a little later.
        let index = name.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')?.parse().ok());
        let At { answer: object, gc, .. } = self.read(owner, index.unwrap_or(0), 1000)?;
        let unknown = || Error::new(ErrorKind::UnknownField, format!("{} has no field {name}", object.type_name));
        Ok((object.fields.iter().rfind(|field| field.name == name).ok_or_else(unknown)?.clone(), gc))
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
