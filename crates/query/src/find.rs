//! The instances of a type that meet a condition.

use std::ops::ControlFlow;
use std::sync::Arc;

use rustc_hash::FxHashSet;
use tospace_expression::Expression;
use tospace_heap::walk::walk;
use tospace_heap::{ByType, Counted, HeapError, HeapView, Libraries, Object, TypeId, Value, suggest};
use tospace_job::Job;
use tospace_protocol::{Address, Completeness, Error, Found};

use crate::Contents;
use crate::evaluate::{Evaluator, parsed};
use crate::names::Globals;

/// Instances that wait to be tested together, as making a reader costs more than a test.
const TESTED_AT_ONCE: usize = 4096;

#[derive(Clone, Copy, Default)]
pub struct Search<'a> {
    pub type_name: &'a str,
    /// A type that has no instance of its own stands for its subtypes anyway.
    pub subtypes: bool,
    pub condition: Option<&'a str>,
    /// Expressions to give for each instance.
    pub columns: &'a [String],
    pub limit: Option<u64>,
}

#[derive(Default)]
struct Part {
    /// For each type met, whether it is wanted.
    wanted: ByType<Option<bool>>,
    has_instances: bool,
    untested: Vec<Object>,
    found: Vec<Address>,
    /// Those of `found`, if columns are asked for. An object takes three times the room of its address.
    objects: Vec<Object>,

    /// How many could not be tested, and why the first could not.
    failures: Option<(u64, Error)>,
}

struct Finder<'a> {
    view: &'a dyn HeapView,
    type_name: &'a str,
    condition: Option<Expression>,
    globals: Globals,
    has_columns: bool,
    limit: usize,
    job: &'a Job,
}

impl Finder<'_> {
    fn evaluator<'a>(&'a self, contents: &'a Contents<'a>, this: Object) -> Evaluator<'a> {
        Evaluator { contents, globals: &self.globals, starts: None, this: Some(this), job: self.job }
    }

    fn test(&self, part: &mut Part) {
        if let Some(condition) = &self.condition {
            let contents = Contents::new(self.view);
            part.untested.retain(|&object| {
                self.evaluator(&contents, object).holds(condition).unwrap_or_else(|error| {
                    part.failures.get_or_insert((0, error)).0 += 1;
                    false
                })
            });
        }
        part.found.extend(part.untested.iter().map(|object| object.address));
        if self.has_columns {
            part.objects.extend(&part.untested);
        }
        part.untested.clear();
    }

    fn search(&self, subtypes: bool) -> Result<(Vec<Part>, Completeness), HeapError> {
        let (counted, types) = (Counted::of(self.view)?, self.view.types());
        let is_wanted = |type_id| {
            let name = types.name(type_id);
            // The name of a generated type starts with the one that it shares with its like.
            let is_named = |it: &dyn Libraries| it.base_name(&name).is_some_and(|base| base == self.type_name);
            let is_subtype = |it: &dyn Libraries| it.supertypes(type_id).iter().any(|name| **name == *self.type_name);
            *name == *self.type_name
                || (subtypes || name.starts_with(self.type_name))
                    && self.view.libraries().is_some_and(|it| is_named(&*it) || subtypes && is_subtype(&*it))
        };
        let at_once = if self.condition.is_some() { TESTED_AT_ONCE } else { 1 };
        let mut walked = walk(self.view, counted.extents(), (self.job, "searching"), Part::default, |part, batch| {
            counted.objects(batch, |object| {
                if *part.wanted.slot(object.type_id).get_or_insert_with(|| is_wanted(object.type_id)) {
                    part.untested.push(object);
                }
            });
            part.has_instances |= !part.untested.is_empty();
            if part.untested.len() >= at_once {
                self.test(part);
            }
            if part.found.len() < self.limit.max(1) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        walked.parts.iter_mut().for_each(|part| self.test(part));
        Ok((walked.parts, walked.completeness))
    }

    /// A name with no instance is an error if the runtime has no such type. Where the runtime cannot list its types, it
    /// is an error only if it looks like a slip for a type that has instances.
    fn vet_name(&self, met: &FxHashSet<TypeId>, completeness: &Completeness) -> Result<(), HeapError> {
        let (types, type_name) = (self.view.types(), self.type_name);
        let listed = types.names();
        let is_sure = listed.is_some();
        let names: Vec<Arc<str>> = listed.unwrap_or_else(|| met.iter().map(|&type_id| types.name(type_id)).collect());
        if names.iter().any(|name| **name == *type_name) {
            return Ok(());
        }
        let near = suggest(type_name, names.iter().map(AsRef::as_ref));
        if !is_sure && (near.is_none() || !completeness.is_complete()) {
            return Ok(());
        }
        let remedy = near.as_deref().unwrap_or("a histogram lists the types that have instances");
        let subject = if is_sure { "there is no type" } else { "no object has the type" };
        Err(HeapError::UnknownType(format!("{subject} {type_name:?}: {remedy}")))
    }
}

/// The first instances that a search fits, in the order of the heap.
pub fn find(view: &dyn HeapView, search: Search<'_>, job: &Job) -> Result<Found, Error> {
    let condition = search.condition.map(parsed).transpose()?;
    let columns = search.columns.iter().map(|column| parsed(column)).collect::<Result<Vec<_>, _>>()?;
    let (contents, mut globals) = (Contents::new(view), Globals::default());
    condition.iter().chain(&columns).try_for_each(|expression| globals.add_statics(&contents, expression))?;
    let limit = search.limit.map_or(usize::MAX, |limit| limit as usize);
    let (type_name, has_columns) = (search.type_name.trim(), !columns.is_empty());
    let finder = Finder { view, type_name, condition, globals, has_columns, limit, job };

    let (mut parts, mut completeness) = finder.search(search.subtypes)?;
    if !parts.iter().any(|part| part.has_instances) {
        let met = parts.iter().flat_map(|part| part.wanted.entries()).filter_map(|(type_id, met)| met.map(|_| type_id));
        let met: FxHashSet<_> = met.collect();
        let is_subtype =
            |&type_id: &TypeId| contents.libraries.supertypes(type_id).iter().any(|it| **it == *finder.type_name);
        match met.iter().any(is_subtype) {
            true => (parts, completeness) = finder.search(true)?,
            false => finder.vet_name(&met, &completeness)?,
        }
    }
    job.check()?;
    let mut found = Vec::with_capacity(parts.iter().map(|part| part.found.len()).sum());
    parts.iter_mut().for_each(|part| found.extend(std::mem::take(&mut part.found)));
    found.truncate(limit);

    let mut failures = parts.iter().filter_map(|part| part.failures.as_ref());
    match (failures.clone().map(|(count, _)| count).sum::<u64>(), failures.next()) {
        (_, Some((_, error))) if found.is_empty() => return Err(error.clone()),
        (count, Some((_, error))) => completeness.lack(format_args!("{count} objects could not be tested: {error}")),
        _ => {}
    }

    let mut rows = vec![Vec::new(); if has_columns { found.len() } else { 0 }];
    for (column, name) in columns.iter().zip(search.columns) {
        let objects = parts.iter().flat_map(|part| &part.objects).take(limit);
        let values: Vec<_> = objects.map(|&object| finder.evaluator(&contents, object).value(column)).collect();
        if let Some(Err(error)) = values.iter().find(|value| value.is_err()) {
            if values.iter().all(Result::is_err) {
                return Err(error.clone());
            }
            completeness.lack(format_args!("`{name}` is null where it has no value: {error}"));
        }
        for (row, value) in rows.iter_mut().zip(values) {
            job.check()?;
            row.push(contents.describe(name.trim().into(), value.unwrap_or(Value::Pointer(None))));
        }
    }
    Ok(Found { rows: has_columns.then_some(rows), ..Found::at(found, completeness) })
}

#[cfg(test)]
mod tests {
    use tospace_heap::Role;
    use tospace_heap::toy::Toy;

    use super::*;

    #[test]
    fn suggests_near_names() {
        let mut toy = Toy::default();
        toy.space("old", 4096, Role::Settled);
        toy.node(&[]);
        let find = |type_name| find(&toy, Search { type_name, ..Search::default() }, &Job::default());
        for slip in ["Node", "shop.node", "shop.Ndoe"] {
            assert!(find(slip).unwrap_err().message.ends_with("did you mean shop.Node?"), "{slip}");
        }
        assert_eq!(find("Bytes").unwrap().addresses, []);
    }
}
