//! The roots and static fields that the dotted names of an expression stand for.

use rustc_hash::FxHashMap;
use tospace_expression::Expression;
use tospace_heap::{HeapError, StartTable, Value};
use tospace_job::Job;
use tospace_protocol::{Address, Completeness};

use crate::Contents;
use crate::modules::{Variables, variables};

/// How many rivals an error lists.
const MOST_RIVALS: usize = 8;

/// `a.b.c`, if that is all that the expression is.
pub fn dotted(expression: &Expression) -> Option<String> {
    match expression {
        Expression::Name(name) => Some(name.clone()),
        Expression::Member(owner, name) => Some(format!("{}.{name}", dotted(owner)?)),
        _ => None,
    }
}

/// Every dotted name that an expression has, and does not continue.
fn longest_names<'a>(expression: &'a Expression, into: &mut Vec<String>) {
    let parts: Vec<&'a Expression> = match expression {
        _ if dotted(expression).is_some() => return into.extend(dotted(expression)),
        Expression::Member(inner, _) | Expression::Cast(inner, _) | Expression::Unary(_, inner) => vec![inner],
        Expression::Index(parts) => parts.iter().collect(),
        Expression::Choose(parts) => parts.iter().collect(),
        Expression::Call(_, arguments) => arguments.iter().collect(),
        Expression::Binary(first, rest) => rest.iter().map(|(_, right)| right).chain([&**first]).collect(),
        _ => Vec::new(),
    };
    parts.into_iter().for_each(|part| longest_names(part, into));
}

/// Whether a type's name is this one, or ends in it. A nested class may be named with a dot.
fn is_named(full: &str, name: &str) -> bool {
    let Some((before, end)) = full.len().checked_sub(name.len()).and_then(|at| full.split_at_checked(at)) else {
        return false;
    };
    (before.is_empty() || before.ends_with(['.', '$']))
        && end.bytes().zip(name.bytes()).all(|it| it.0 == it.1 || it == (b'$', b'.'))
}

/// Values by the names that an expression gives them.
#[derive(Default)]
pub struct Globals {
    pub values: FxHashMap<String, Value>,
}

impl Globals {
    /// Looks for the static field that each name starts with. It lists no roots, and so is quick.
    pub fn add_statics(&mut self, contents: &Contents<'_>, expression: &Expression) -> Result<(), HeapError> {
        let mut names = Vec::new();
        longest_names(expression, &mut names);
        names.retain(|name| name.contains('.') && !self.has_start_of(name));
        let mut types = if names.is_empty() { Vec::new() } else { contents.view.types().names().unwrap_or_default() };
        types.sort_unstable();
        types.dedup();
        for start in names.iter().flat_map(|name| starts(name)) {
            let Some((type_name, field)) = start.rsplit_once('.') else { continue };
            let is_exact = types.binary_search_by(|known| (**known).cmp(type_name)).is_ok();
            let mut rivals = Vec::new();
            for full in
                types.iter().filter(|full| if is_exact { ***full == *type_name } else { is_named(full, type_name) })
            {
                rivals.extend(
                    contents.libraries.statics(full, field)?.into_iter().map(|it| (format!("{full}.{field}"), it)),
                );
            }
            self.add(start, rivals)?;
        }
        Ok(())
    }

    /// Looks for the root, or else the module's variable, that each name starts with, unless its start is known.
    /// Gives what the search lacks.
    pub fn add_roots(
        &mut self,
        contents: &Contents<'_>,
        table: &StartTable,
        expression: &Expression,
        job: &Job,
    ) -> Result<Completeness, HeapError> {
        let mut names = Vec::new();
        longest_names(expression, &mut names);
        let mut completeness = Completeness::COMPLETE;
        for name in names.iter().filter(|name| !["null", "true", "false"].contains(&name.as_str())) {
            if self.has_start_of(name) {
                continue;
            }
            let roots = contents.view.roots()?.roots;
            let root = starts(name).rfind(|start| roots.iter().any(|root| *root.name == **start));
            if let Some(first) = starts(name).next().filter(|_| root.is_none()) {
                let Variables { values, completeness: searched } = variables(contents, first, job)?;
                if !values.is_empty() {
                    completeness = completeness.and(searched);
                    self.add(first, values)?;
                    continue;
                }
            }
            // If none fits, the error for the whole name suggests those that are like it.
            let start = root.unwrap_or(name);
            let found = tospace_heap::find_root(contents.view, table, start, job)?;
            completeness = completeness.and(found.completeness);
            self.add_root(start, &found.addresses)?;
        }
        Ok(completeness)
    }

    pub fn add_root(&mut self, name: &str, addresses: &[Address]) -> Result<(), HeapError> {
        self.add(name, addresses.iter().map(|&address| (name.to_owned(), Value::Pointer(Some(address)))).collect())
    }

    fn has_start_of(&self, name: &str) -> bool {
        starts(name).any(|start| self.values.contains_key(start))
    }

    fn add(&mut self, name: &str, mut rivals: Vec<(String, Value)>) -> Result<(), HeapError> {
        if rivals.iter().all(|(_, value)| *value == rivals[0].1) {
            self.values.extend(rivals.pop().map(|(_, value)| (name.to_owned(), value)));
            return Ok(());
        }
        let spell = |(full, value): &(String, Value)| format!("{full} = {}", crate::operators::spell(value));
        let listed: Vec<_> = rivals.iter().take(MOST_RIVALS).map(spell).collect();
        let (count, listed, more) =
            (rivals.len(), listed.join(", "), if rivals.len() > MOST_RIVALS { ", …" } else { "" });
        Err(HeapError::UnknownRoot(format!(
            "{name:?} fits {count} roots: give a full name or an address, of {listed}{more}"
        )))
    }
}

/// `a`, `a.b` and `a.b.c`.
fn starts(name: &str) -> impl DoubleEndedIterator<Item = &str> {
    name.match_indices('.').map(|(at, _)| &name[..at]).chain([name])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_type_is_named_by_whole_parts_from_its_end() {
        let names = ["a.Shop$Order", "Shop$Order", "Shop.Order", "Order", "der", "b.Shop.Order", "é"];
        assert_eq!(names.map(|name| is_named("a.Shop$Order", name)), [true, true, true, true, false, false, false]);
    }
}
