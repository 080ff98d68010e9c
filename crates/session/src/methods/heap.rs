//! Questions that read the heap in a pause.

use tospace_heap::{HeapView, mapping_name};
use tospace_job::Job;
use tospace_protocol::*;
use tospace_query::Search;
use tospace_target::{Mapping, Target};

use super::{invalid_params, paths, refs, within};
use crate::attachment::TargetState;
use crate::capture::Work;
use crate::pause::Pause;
use crate::request::Request;

const DEFAULT_FIELDS: u64 = 100;

pub fn state(request: &Request, _: Empty) -> Result<At<HeapState>, Error> {
    request.with_spaces(|pause| {
        let info = |space: &tospace_heap::Space| SpaceInfo {
            name: space.name.clone(),
            start: space.range.start,
            top: space.top,
            end: space.range.end,
            used: space.used,
        };
        Ok(HeapState {
            phase: pause.cycle().phase,
            gc_started: pause.cycle().started,
            gc_completed: pause.cycle().completed,
            spaces: pause.view.spaces().iter().map(info).collect(),
            heaps: pause.view.heaps(),
            descriptors: pause.view.descriptors(),
            completeness: pause.view.completeness(),
        })
    })
}

pub fn status_at(request: &Request, AddressesParams { addresses, gc }: AddressesParams) -> Result<At<Statuses>, Error> {
    let answer = request.with_heap(gc, |pause| {
        let (starts, target) = (&pause.starts, &*pause.snapshot);
        let mut statuses = tospace_heap::status_at(&*pause.view, starts, target, &addresses, &request.job)?;
        add_native(&mut statuses, pause, &request.job)?;
        add_handles(&mut statuses, &*pause.view);
        let occupants = refs::former_occupants(request, pause, &addresses)?;
        for status in &mut statuses.statuses {
            status.was = occupants.get(&status.address).map(|(was, _)| was.clone());
        }
        Ok(statuses)
    });
    match answer {
        Err(error) if error.kind == ErrorKind::NoRuntime => native_status_at(request, &addresses, error),
        answer => answer,
    }
}

/// With no runtime there are no objects to tell of. That stays the error unless some address is known to be native.
fn native_status_at(request: &Request, addresses: &[Address], no_runtime: Error) -> Result<At<Statuses>, Error> {
    let pause = request.pause()?;
    let mappings = pause.snapshot.mappings().unwrap_or_default();
    let status = |&address: &Address| {
        let space = Mapping::holding(&mappings, address).map(mapping_name);
        AddressStatus {
            address,
            object: ObjectStatus::Unknown,
            memory: MemoryStatus::None,
            space,
            ..Default::default()
        }
    };
    let mut answer =
        Statuses { statuses: addresses.iter().map(status).collect(), completeness: Completeness::COMPLETE };
    let added = add_native(&mut answer, &pause, &request.job);
    let paused_ms = pause.finish()?;
    added?;
    if answer.statuses.iter().all(|status| status.native.is_none()) {
        return Err(no_runtime);
    }
    for status in answer.statuses.iter_mut().filter(|status| status.native.is_none() && status.space.is_some()) {
        status.reason = Some(no_runtime.message.clone());
        answer.completeness.lack(&no_runtime.message);
    }
    Ok(At { answer, gc: 0, paused_ms, capture: None })
}

/// Names what the addresses outside the heap lie in.
fn add_native(answer: &mut Statuses, pause: &TargetState, job: &Job) -> Result<(), Error> {
    let outside = answer.statuses.iter_mut().filter(|it| it.memory == MemoryStatus::None && it.space.is_some());
    let (addresses, outside): (Vec<_>, Vec<_>) = outside.map(|status| (status.address, status)).unzip();
    let locations = tospace_native::locate(&pause.modules, pause.snapshot.threads(), &addresses, job)?;
    outside.into_iter().zip(locations.found).for_each(|(status, native)| status.native = native);
    locations.reasons.into_iter().for_each(|reason| answer.completeness.lack(reason));
    Ok(())
}

/// A runtime keeps its handles in malloc blocks.
fn add_handles(answer: &mut Statuses, view: &dyn HeapView) {
    let may_be_handle = |it: &&mut AddressStatus| match &it.native {
        Some(native) => native.free == Some(false),
        None => it.memory == MemoryStatus::None && it.space.is_some(),
    };
    let (addresses, statuses): (Vec<_>, Vec<_>) =
        answer.statuses.iter_mut().filter(may_be_handle).map(|it| (it.address, it)).unzip();
    match (!addresses.is_empty()).then(|| view.handles_at(&addresses)) {
        Some(Ok(handles)) => {
            statuses.into_iter().zip(handles).for_each(|(it, handle)| it.native = handle.or(it.native.take()))
        }
        Some(Err(error)) => {
            answer.completeness.lack(format_args!("handles are not told from other native memory: {error}"))
        }
        None => {}
    }
}

pub fn find(request: &Request, params: FindParams) -> Result<At<Found>, Error> {
    if params.type_name.is_some() == params.root.is_some() {
        return Err(invalid_params("heap.find takes either \"type\" or \"root\""));
    }
    if params.root.is_some() && (params.subtypes || params.condition.is_some() || params.fields.is_some()) {
        return Err(invalid_params("\"subtypes\", \"where\" and \"fields\" go with \"type\""));
    }
    let search = params.type_name.as_deref().map(|type_name| Search {
        type_name,
        subtypes: params.subtypes,
        condition: params.condition.as_deref(),
        columns: params.fields.as_deref().unwrap_or_default(),
        limit: params.limit,
    });
    let find = |pause: &Pause| {
        let (view, root) = (&*pause.view, params.root.as_deref().unwrap_or_default());
        let mut found = match search {
            Some(search) => tospace_query::find(view, search, &request.job)?,
            None => paths::find_root(pause, root, &request.job)?,
        };
        if params.hold {
            let handles = refs::hold(request, pause, &found.addresses)?;
            let mut is_held = handles.iter().map(Option::is_some);
            found.rows.iter_mut().for_each(|rows| rows.retain(|_| is_held.next() == Some(true)));
            let mut handles = Vec::from_iter(std::mem::take(&mut found.addresses).into_iter().zip(handles));
            for (start, _) in handles.extract_if(.., |(_, handle)| handle.is_none()) {
                found.completeness.add(Gap {
                    start,
                    bytes: 0,
                    reason: "the object here cannot be held at this moment".into(),
                });
            }
            let held = handles.into_iter().filter_map(|(address, handle)| Some((address, handle?)));
            let (addresses, handles) = held.unzip();
            (found.addresses, found.handles) = (addresses, Some(handles));
        }
        Ok(found)
    };
    let pause =
        if params.hold || search.is_none() { request.pause_heap(None) } else { request.capture(None, Work::Cells) };
    pause?.only(params.heap.as_deref())?.ask(find)
}

pub fn verify(request: &Request, _: Empty) -> Result<At<Verified>, Error> {
    let verify = |work| request.with_capture(None, work, |pause| Ok(tospace_heap::verify(&*pause.view, &request.job)?));
    let first = verify(Work::Pointers)?;
    // That copy leaves out the free space, whose old forwarders explain a stale pointer.
    let is_of_copy = first.capture.as_ref().is_some_and(|capture| capture.method != CaptureMethod::Pause);
    if !is_of_copy || first.answer.findings.is_empty() {
        return Ok(first);
    }
    let mut again = verify(Work::Damage)?;
    again.paused_ms += first.paused_ms;
    // A collection may have freed what was damaged.
    Ok(if again.answer.findings.is_empty() { first } else { again })
}

pub fn roots(request: &Request, _: Empty) -> Result<At<Roots>, Error> {
    request.with_heap(None, |pause| Ok(tospace_heap::roots(&*pause.view, &pause.starts, &request.job)?))
}

pub fn read_object(request: &Request, params: ReadObjectParams) -> Result<At<Object>, Error> {
    let (start, count) = (params.start.unwrap_or(0), params.count.unwrap_or(DEFAULT_FIELDS));
    within(limits::FIELDS, count, "fields")?;
    request.with_heap(params.gc, |pause| {
        let address = match (params.handle, params.address) {
            (Some(handle), None) => refs::resolve(request, handle)?.1,
            (None, Some(address)) => address,
            _ => return Err(invalid_params("object.read takes either \"handle\" or \"address\"")),
        };
        let mut object = tospace_heap::read_object(&*pause.view, &pause.starts, address, start, count, &request.job)?;
        tospace_query::add_entries(&*pause.view, &mut object, start, count, &request.job)?;
        Ok(object)
    })
}

pub fn evaluate(request: &Request, params: EvaluateParams) -> Result<At<Evaluated>, Error> {
    let answer = request.with_heap(params.gc, |pause| {
        let resolve = |(name, handle)| Ok((name, refs::resolve(request, handle)?.1));
        let given = params.handles.into_iter().flatten().map(resolve).collect::<Result<Vec<_>, Error>>()?;
        paths::evaluate(pause, &params.expression, &given, &request.job)
    });
    match answer {
        Err(error) if error.kind == ErrorKind::NoRuntime => {
            paths::evaluate_natively(request, &params.expression, error)
        }
        answer => answer,
    }
}
