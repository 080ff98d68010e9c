//! `watch.add` and `watch.remove`.

use tospace_protocol::*;

use super::{invalid_params, refs};
use crate::pause::Pause;
use crate::request::Request;

/// Fields that are looked through for a name or an offset. An element past them is found by its index.
const NAMED_FIELDS: u64 = 4096;

pub fn add(request: &Request, params: WatchParams) -> Result<Watch, Error> {
    request.scope(|scope| scope.attached.check_follow())?;
    let answer = request.with_heap(None, |pause| {
        let (key, address) = refs::resolve(request, params.handle.clone())?;
        let watch = bytes_to_watch(request, pause, address, params)?;
        let added = watch.clone();
        request.engine(move |engine, owner| engine.add_watchpoint(owner, key, added))?;
        Ok(watch)
    });
    Ok(answer?.answer)
}

/// Finds the bytes that a field name or an offset stands for.
fn bytes_to_watch(request: &Request, pause: &Pause, address: Address, params: WatchParams) -> Result<Watch, Error> {
    let WatchParams { handle, field, offset } = params;
    let starts = &pause.starts;
    let name = match (field, offset) {
        (Some(name), None) => name,
        (None, Some(offset)) => {
            let (target, inner) = (&*pause.snapshot, address.offset(offset));
            let status =
                tospace_heap::status_at(&*pause.view, starts, target, &[inner], &request.job)?.statuses.remove(0);
            if status.origin != Some(address) {
                return Err(invalid_params(format!("offset {offset} is outside the object of {handle}")));
            }
            let widest_aligned = 1 << inner.0.trailing_zeros().min(3);
            let field = status.field.and_then(|name| field_named(request, pause, address, &name).ok());
            let field = field.filter(|field| field.offset == offset && field.size <= widest_aligned);
            let size = field.as_ref().map_or(widest_aligned, |field| field.size);
            return Ok(Watch { handle, field: field.map(|field| field.name), offset, size });
        }
        _ => return Err(invalid_params("a watchpoint takes either \"field\" or \"offset\"")),
    };
    let Field { name, offset, size, .. } = field_named(request, pause, address, &name)?;
    if size == 0 {
        return Err(invalid_params(format!("the value of {name} is kept in another object: watch that one")));
    }
    if !matches!(size, 1 | 2 | 4 | 8) || !address.offset(offset).0.is_multiple_of(size) {
        return Err(invalid_params(format!("{name} does not fit one debug register: watch an offset within it")));
    }
    Ok(Watch { handle, field: Some(name), offset, size })
}

fn field_named(request: &Request, pause: &Pause, address: Address, name: &str) -> Result<Field, Error> {
    let index = name.strip_prefix('[').and_then(|it| it.strip_suffix(']')).and_then(|it| it.parse::<u64>().ok());
    // Named fields may come before the elements, so an element lies at its index or a little after.
    let start = index.unwrap_or(0);
    let object = tospace_heap::read_object(&*pause.view, &pause.starts, address, start, NAMED_FIELDS, &request.job)?;
    // Of two fields with one name, the subclass's comes last, and is the one that source code means.
    object.fields.iter().rfind(|field| field.name == name).cloned().ok_or_else(|| {
        let names: Vec<_> = object.fields.iter().take(12).map(|field| field.name.as_str()).collect();
        let known = if names.is_empty() { format!("{} in all", object.total) } else { names.join(", ") };
        Error::new(ErrorKind::UnknownField, format!("{} has no field {name:.60}; it has {known}", object.type_name))
    })
}

pub fn remove(request: &Request, WatchParams { handle, field, offset }: WatchParams) -> Result<Done, Error> {
    request.scope(move |scope| {
        let matches = |watch: &Watch| {
            let same_field = field.is_none() || field == watch.field;
            watch.handle == handle && same_field && offset.is_none_or(|offset| offset == watch.offset)
        };
        if scope.attached.remove_watchpoints(|it| it.client == scope.owner && matches(&it.watch)).is_empty() {
            return Err(invalid_params(format!("this client has no such watchpoint on {handle:.40}")));
        }
        Ok(Done {})
    })
}
