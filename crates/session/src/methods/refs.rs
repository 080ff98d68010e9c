//! `ref.*`: handles.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tospace_heap::{Candidate, FormerOccupant, HandleFormat, HandleKey, Held, Located, Owner, References, Role};
use tospace_protocol::*;

use super::within;
use crate::engine::Scope;
use crate::pause::Pause;
use crate::request::Request;
use crate::resources::check_room_for_items;

/// One client's handles.
struct Table<'a> {
    references: &'a mut References,
    owner: Owner,
    spelling: HandleFormat,
}

impl<'a> Table<'a> {
    fn of(Scope { attached, owner, .. }: Scope<'a>) -> Result<Self, Error> {
        let spelling = attached.attachment.spelling;
        Ok(Self { references: &mut attached.tracker()?.references, owner, spelling })
    }

    fn get(&self, handle: &Handle) -> Result<(HandleKey, Held), Error> {
        let found = self.spelling.parse(handle).and_then(|key| Some((key, self.references.get(self.owner, key)?)));
        found.ok_or_else(|| {
            let message = format!("{handle:.40} is no handle of this client: it was released, or never made");
            Error::new(ErrorKind::UnknownHandle, message)
        })
    }
}

pub fn make(request: &Request, AddressesParams { addresses, gc }: AddressesParams) -> Result<At<Handles>, Error> {
    request.with_heap(gc, |pause| Ok(Handles { handles: hold(request, pause, &addresses)? }))
}

/// A handle for the object around each address.
pub fn hold(request: &Request, pause: &Pause, addresses: &[Address]) -> Result<Vec<Option<Handle>>, Error> {
    within(limits::HANDLES as u64, addresses.len() as u64, "handles")?;
    check_room_for_items(addresses.len())?;
    let located = pause.starts.locate(&*pause.view, addresses, &request.job)?;
    let candidate = |located: &Located| match *located {
        Located::Object { object, role } => Some(Candidate { object, role, forwarded_to: None }),
        Located::Forwarder { object, to: to @ Some(_) } => {
            Some(Candidate { object, role: Role::Condemned, forwarded_to: to })
        }
        _ => None,
    };
    let is_object: Vec<_> = located.iter().map(|located| candidate(located).is_some()).collect();
    let candidates: Vec<_> = located.into_iter().filter_map(|located| candidate(&located)).collect();
    let (state, lasts) = (pause.state(), pause.outlasts_request());
    request.peer.made_handles.set(true);
    let keys = request.engine(move |engine, owner| {
        let attached = engine.scope(owner)?.attached;
        state.check()?;
        // Within the client's own pause a handle is of use even where it cannot be followed.
        if !lasts {
            attached.check_follow()?;
        }
        let tracker = attached.tracker()?;
        check_room(&tracker.references, owner, &candidates)?;
        let before = tracker.references.checkpoint();
        let keys = tracker.hold(owner, &candidates)?;
        if let (Err(error), false) = (engine.arm(), lasts) {
            Table::of(engine.scope(owner)?)?.references.roll_back(owner, before);
            return Err(error);
        }
        Ok(keys)
    })?;
    let mut handles = keys.into_iter().map(|key| pause.attachment.spelling.format(key));
    Ok(is_object.into_iter().map(|is_object| is_object.then(|| handles.next()).flatten()).collect())
}

fn check_room(references: &References, owner: Owner, candidates: &[Candidate]) -> Result<(), Error> {
    let check =
        |new: usize| within(limits::HANDLES as u64, (references.handle_count() + new) as u64, "handles in one session");
    check(candidates.len()).or_else(|_| {
        let new = candidates.iter().filter(|it| !references.is_held(owner, it.object.address, it.role));
        let mut new = Vec::from_iter(new.map(|candidate| candidate.object.address));
        new.sort_unstable();
        new.dedup();
        check(new.len())
    })
}

/// The address of a held object, in the pause that the request has.
pub fn resolve(request: &Request, handle: Handle) -> Result<(HandleKey, Address), Error> {
    request.scope(move |scope| match Table::of(scope)?.get(&handle)? {
        (_, Held { state: RefState::From, forwarded_to: Some(_), .. }) => {
            let message = format!("the collector is sliding {handle}: ask again when the collection has ended");
            Err(Error::new(ErrorKind::InCollection, message))
        }
        (key, Held { address: Some(address), .. }) => Ok((key, address)),
        (_, Held { status, .. }) => Err(Error::new(ErrorKind::NoObject, format!("the object of {handle} is {status}"))),
    })
}

/// The client's held objects that once lay at these addresses, each with its size.
pub fn former_occupants(
    request: &Request,
    pause: &Pause,
    addresses: &[Address],
) -> Result<FxHashMap<Address, (Was, u64)>, Error> {
    if !request.peer.made_handles.get() || request.peer.snapshot.borrow().is_some() {
        return Ok(FxHashMap::default());
    }
    let (addresses, header_before) = (addresses.to_vec(), pause.view.shape().header_before);
    request.scope(move |scope| {
        let Table { references, owner, spelling } = Table::of(scope)?;
        let was = |FormerOccupant { key, offset, left, .. }| Was {
            handle: spelling.format(key),
            offset: (offset > 0).then_some(offset),
            gc: left,
            address: references.get(owner, key).and_then(|held| held.address),
        };
        let occupants = references.former_occupants(owner, &addresses, header_before);
        Ok(occupants.into_iter().map(|(address, occupant)| (address, (was(occupant), occupant.size))).collect())
    })
}

pub fn get(request: &Request, HandlesParams { handles }: HandlesParams) -> Result<At<Refs>, Error> {
    let handles = Arc::new(handles);
    request.with_spaces(|pause| {
        let (types, handles) = (pause.view.types(), handles.clone());
        request.scope(move |scope| {
            let table = Table::of(scope)?;
            let mut names = FxHashMap::default();
            let describe = |handle: &Handle| {
                let (_, held) = table.get(handle)?;
                Ok(Ref {
                    handle: handle.clone(),
                    status: held.status,
                    state: held.state,
                    address: held.address,
                    type_name: names.entry(held.type_id).or_insert_with(|| types.name(held.type_id)).clone(),
                    forwarded_from: held.forwarded_from,
                    forwarded_to: held.forwarded_to,
                    same_as: held.same_as.map(|key| table.spelling.format(key)),
                    reason: held.why_lost,
                })
            };
            Ok(Refs { refs: handles.iter().map(describe).collect::<Result<_, Error>>()? })
        })
    })
}

pub fn history(request: &Request, HandlesParams { handles }: HandlesParams) -> Result<At<Histories>, Error> {
    let handles = Arc::new(handles);
    request.with_spaces(|_| {
        let handles = handles.clone();
        request.scope(move |scope| {
            let table = Table::of(scope)?;
            let history = |handle: &Handle| {
                let (key, held) = table.get(handle)?;
                let entries = table.references.history(table.owner, key).unwrap_or_default();
                Ok(History { handle: handle.clone(), status: held.status, entries })
            };
            Ok(Histories { histories: handles.iter().map(history).collect::<Result<_, Error>>()? })
        })
    })
}

pub fn release(request: &Request, HandlesParams { handles }: HandlesParams) -> Result<Done, Error> {
    request.scope(move |scope| {
        scope.attached.note_release();
        let table = Table::of(scope)?;
        let keys = handles.iter().map(|handle| Ok(table.get(handle)?.0)).collect::<Result<Vec<_>, Error>>()?;
        keys.into_iter().for_each(|key| table.references.release(table.owner, key));
        Ok(Done {})
    })
}
