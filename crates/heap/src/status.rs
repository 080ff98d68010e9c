//! What is at an address, and what an object holds.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tospace_job::Job;
use tospace_protocol::{self as wire, Address, AddressStatus, MemoryStatus, ObjectStatus, Statuses};
use tospace_target::{Mapping, Target};

use crate::{HeapError, HeapView, Located, Shape, StartTable};

/// Characters of an object's own text, and of the text of one that it points to.
const TEXT: usize = 10_000;
const SHORT_TEXT: usize = 80;
/// Bytes before a dead address that are searched for the forwarding word of the object around it.
const LOOK_BACK: u64 = 4 << 10;
/// Places that one request tries in all, beside its addresses. Each costs a read.
const PROBES: usize = 16 << 10;

/// The status of each address. An interior address answers for the object around it.
pub fn status_at(
    view: &dyn HeapView,
    starts: &StartTable,
    target: &dyn Target,
    addresses: &[Address],
    job: &Job,
) -> Result<Statuses, HeapError> {
    let places = Vec::from_iter(addresses.iter().map(|&given| view.decode_pointer(given.0).unwrap_or(given)));
    let located = starts.locate(view, &places, job)?;
    let mappings = if located.contains(&Located::Outside) { target.mappings().unwrap_or_default() } else { Vec::new() };
    let is_dead = |located: &Located| matches!(located, Located::Garbage | Located::Vacated | Located::Free);
    let dead = Vec::from_iter(places.iter().zip(&located).filter(|(_, it)| is_dead(it)).map(|(&place, _)| place));
    let mut old_copies = old_copies(view, starts, &dead, job)?.into_iter();
    let (types, mut names) = (view.types(), FxHashMap::default());
    let mut completeness = view.completeness();
    let status = |((&given, address), located): ((&Address, Address), Located)| {
        let (object, memory) = match located {
            Located::Object { .. } => (ObjectStatus::Live, MemoryStatus::Live),
            Located::Forwarder { .. } => (ObjectStatus::Forwarder, MemoryStatus::Live),
            Located::Garbage | Located::Vacated => (ObjectStatus::Dead, MemoryStatus::Dead),
            Located::Free => (ObjectStatus::Dead, MemoryStatus::Free),
            Located::Outside => (ObjectStatus::Dead, MemoryStatus::None),
            Located::Unknown(_) => (ObjectStatus::Unknown, MemoryStatus::Live),
        };
        let space = view.space_at(address).map(|space| space.name.clone());
        let space = space.or_else(|| Mapping::holding(&mappings, address).map(mapping_name));
        // Any number can have the form of a forwarding word: it is one only if it leads into the heap.
        let forwarding_word_to = view.forwarding_word(address.0).filter(|&to| view.space_at(to).is_some());
        let mut status =
            AddressStatus { address: given, object, memory, space, forwarding_word_to, ..Default::default() };
        status.decoded_to = (address != given).then_some(address);
        if let Located::Object { object, .. } | Located::Forwarder { object, .. } = located {
            let offset = (address - object.address) as i64;
            status.origin = Some(object.address);
            status.offset = Some(offset);
            status.field = (offset > 0).then(|| types.field_at(&object, offset as u64)).flatten();
            status.type_name = Some(names.entry(object.type_id).or_insert_with(|| types.name(object.type_id)).clone());
            status.size = Some(object.size);
        }
        match located {
            Located::Forwarder { to, .. } => status.forwarded_to = to,
            Located::Unknown(why) => {
                status.reason = Some(why.into());
                completeness.lack(why);
            }
            Located::Garbage | Located::Vacated | Located::Free => {
                if let Some(OldCopy { address: old, forwarded_to }) = old_copies.next().flatten() {
                    status.stale_forwarding_to = Some(forwarded_to);
                    status.stale_offset = (old != address).then_some(address - old);
                }
            }
            Located::Object { .. } | Located::Outside => {}
        }
        status
    };
    let statuses = addresses.iter().zip(places).zip(located).map(status).collect();
    Ok(Statuses { statuses, completeness })
}

/// What is left in dead memory of an object that has moved.
#[derive(Clone, Copy)]
struct OldCopy {
    address: Address,
    forwarded_to: Address,
}

/// For each dead address, the forwarding word there, or else the nearest before it whose copy is long enough to reach it.
fn old_copies(
    view: &dyn HeapView,
    starts: &StartTable,
    dead: &[Address],
    job: &Job,
) -> Result<Vec<Option<OldCopy>>, HeapError> {
    let Shape { alignment, header_before, .. } = view.shape();
    let read = |address| {
        let forwarded_to = view.stale_forwarding(address).filter(|&to| view.space_at(to).is_some())?;
        Some(OldCopy { address, forwarded_to })
    };
    let mut found = Vec::from_iter(dead.iter().map(|&address| read(address)));
    let (steps, mut earlier) = ((LOOK_BACK / alignment).min((PROBES / dead.len().max(1)) as u64), Vec::new());
    for (index, &address) in dead.iter().enumerate().filter(|&(index, _)| found[index].is_none()) {
        job.check()?;
        let nearest = address - (address - header_before).0 % alignment;
        let places = (0..steps).map(|step| nearest - step * alignment);
        let places = places.take_while(|&place| view.space_at(place).is_some());
        earlier.extend(places.filter_map(read).map(|old| (index, old)));
    }
    if earlier.is_empty() {
        return Ok(found);
    }
    let copies = starts.locate(view, &Vec::from_iter(earlier.iter().map(|(_, old)| old.forwarded_to)), job)?;
    for ((index, old), copy) in earlier.into_iter().zip(copies) {
        let Located::Object { object, .. } = copy else { continue };
        if object.address == old.forwarded_to && dead[index] - old.address + header_before < object.size {
            found[index].get_or_insert(old);
        }
    }
    Ok(found)
}

/// A mapping's file, or the kernel's name for it.
pub fn mapping_name(mapping: &Mapping) -> Arc<str> {
    let path = mapping.path.as_deref().map(|path| path.to_string_lossy());
    path.as_deref().or(mapping.label.as_deref()).unwrap_or("[anonymous]").into()
}

/// `count` fields or elements, from index `start`, of the object around an address. A forwarder answers for its copy.
pub fn read_object(
    view: &dyn HeapView,
    starts: &StartTable,
    address: Address,
    start: u64,
    count: u64,
    job: &Job,
) -> Result<wire::Object, HeapError> {
    let address = view.decode_pointer(address.0).unwrap_or(address);
    let object = match current(view, starts, &[address], job)?[0] {
        Located::Object { object, .. } => object,
        Located::Unknown(why) => {
            return Err(HeapError::Unsupported(format!("what is at {address} cannot be known now: {why}")));
        }
        _ => return Err(HeapError::NoObject(address)),
    };
    let (mut fields, total) = view.fields(&object, start..start.saturating_add(count))?;
    let pointers = fields.iter_mut().filter_map(|field| Some((field.value.target()?, field)));
    let (values, pointers): (Vec<_>, Vec<_>) = pointers.unzip();
    let types = view.types();
    for (field, located) in pointers.into_iter().zip(current(view, starts, &values, job)?) {
        job.check()?;
        if let Located::Object { object, .. } = located {
            field.type_name = Some(types.name(object.type_id));
            // A neighbour that cannot be read does not spoil this object.
            field.text = view.text(&object, SHORT_TEXT).ok().flatten();
        }
    }
    let (type_name, text) = (types.name(object.type_id), view.text(&object, TEXT).ok().flatten());
    let (fields, completeness) = (fields.into_iter().map(Into::into).collect(), view.completeness());
    let crate::Object { address, size, .. } = object;
    Ok(wire::Object {
        address,
        type_name,
        size,
        text,
        total,
        fields,
        length: None,
        entries: None,
        laid_out_as: None,
        completeness,
    })
}

/// What is at each address, with each forwarder replaced by its copy.
fn current(
    view: &dyn HeapView,
    starts: &StartTable,
    addresses: &[Address],
    job: &Job,
) -> Result<Vec<Located>, HeapError> {
    let mut located = starts.locate(view, addresses, job)?;
    for located in &mut located {
        if let Located::Forwarder { object, to: Some(address) } = *located {
            *located = Located::Object { object: crate::Object { address, ..object }, role: crate::Role::Copies };
        }
    }
    Ok(located)
}
