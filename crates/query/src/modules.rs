//! The variables of modules, in a runtime that keeps those in objects of the heap.

use std::ops::ControlFlow;

use tospace_heap::walk::walk;
use tospace_heap::{ByType, Counted, HeapError, Libraries, Object, Value};
use tospace_job::Job;
use tospace_protocol::Completeness;

use crate::Contents;

/// The variables of one name in the application's modules.
pub struct Variables {
    /// Each after its module and its name.
    pub values: Vec<(String, Value)>,
    pub completeness: Completeness,
}

/// It takes a walk of the heap, unless the runtime lists its types and none is a module.
pub fn variables(contents: &Contents<'_>, name: &str, job: &Job) -> Result<Variables, HeapError> {
    let (view, types, libraries) = (contents.view, contents.view.types(), &*contents.libraries);
    let module_of = |it: &dyn Libraries, type_name: &str| it.module_of(type_name).filter(|_| !it.is_library(type_name));
    let may_have_any = types.names().is_none_or(|names| names.iter().any(|it| module_of(libraries, it).is_some()));
    let mut variables = Variables { values: Vec::new(), completeness: Completeness::COMPLETE };
    if !may_have_any || view.libraries().is_none() {
        return Ok(variables);
    }
    let (counted, new) = (Counted::of(view)?, <(ByType<Option<bool>>, Vec<Object>)>::default);
    let walked = walk(view, counted.extents(), (job, "looking for modules"), new, |(wanted, found), batch| {
        let mut libraries = None;
        counted.objects(batch, |object| {
            let is_module = || {
                let libraries = libraries.get_or_insert_with(|| view.libraries()).as_deref();
                libraries.is_some_and(|it| it.module_of(&types.name(object.type_id)).is_some())
            };
            found.extend(wanted.slot(object.type_id).get_or_insert_with(is_module).then_some(object));
        });
        ControlFlow::Continue(())
    })?;
    for object in walked.parts.iter().flat_map(|(_, found)| found) {
        if let Some(module) = module_of(libraries, &types.name(object.type_id)) {
            variables.values.extend(libraries.field(object, name)?.map(|value| (format!("{module} → {name}"), value)));
        }
    }
    Ok(Variables { completeness: walked.completeness, ..variables })
}
