//! Watchpoints that move with their objects.

use tospace_heap::{HandleKey, Owner, References};
use tospace_protocol::{Address, Error, ErrorKind, ObjectStatus, StopReason, Stopped, Watch, WatchEnded};
use tospace_target::{Thread, Tracer, Trap, TrapKind};

use super::{Attached, Clients, Engine, Scope};

pub struct Watchpoint {
    pub client: Owner,
    /// It holds its object by a handle of its own, so it outlives the client's.
    holder: Owner,
    key: HandleKey,
    pub watch: Watch,
}

impl Watchpoint {
    pub(super) fn trap(&self, references: &References) -> Option<Trap> {
        let address = references.get(self.holder, self.key)?.address?.offset(self.watch.offset);
        Some(Trap { address, thread: None, kind: TrapKind::Write { length: self.watch.size as u8 } })
    }
}

impl Engine {
    /// The target must be paused, and `key` be a live handle of the owner's.
    pub fn add_watchpoint(&mut self, owner: Owner, key: HandleKey, watch: Watch) -> Result<(), Error> {
        let Scope { attached, .. } = self.scope(owner)?;
        let room = attached.watchpoint_room()?;
        if attached.watchpoints.iter().any(|it| it.client == owner && it.watch == watch) {
            return Ok(());
        }
        if attached.watchpoints.len() >= room {
            let message = format!("only {room} watchpoints fit in this target's debug registers: remove one first");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        let holder = Owner::fresh();
        let key = attached.tracker()?.references.share(owner, key, holder).expect("the handle is the owner's");
        attached.watchpoints.push(Watchpoint { client: owner, holder, key, watch });
        self.arm().or_else(|error| {
            self.last_target()?.remove_watchpoints(|watchpoint| watchpoint.holder == holder);
            Err(error)
        })
    }
}

impl Attached {
    /// How many watchpoints fit beside the stops that the program's threads carry between collections.
    pub(super) fn watchpoint_room(&mut self) -> Result<usize, Error> {
        self.check_follow()?;
        let shared = self.tracker()?.needed_traps(true)?.iter().filter(|trap| trap.thread.is_none()).count();
        let full = || Error::new(ErrorKind::Unsupported, "this collector's stops take all four debug registers");
        let registers = self.tracer.as_ref().map_or(Ok(0), Tracer::watchpoints)? as usize;
        registers.checked_sub(shared).filter(|&room| room > 0).ok_or_else(full)
    }

    pub fn remove_watchpoints(&mut self, which: impl Fn(&Watchpoint) -> bool) -> Vec<Watchpoint> {
        let removed: Vec<_> = self.watchpoints.extract_if(.., |watchpoint| which(watchpoint)).collect();
        if let Ok(tracker) = &mut self.tracker {
            removed.iter().for_each(|watchpoint| tracker.references.release(watchpoint.holder, watchpoint.key));
        }
        self.may_disarm |= !removed.is_empty();
        removed
    }

    pub(super) fn end_orphaned_watchpoints(&mut self, clients: &Clients) {
        let Ok(tracker) = &self.tracker else { return };
        let mut orphans = Vec::new();
        for Watchpoint { client, holder, key, watch } in &self.watchpoints {
            let status = tracker.references.get(*holder, *key).map_or(ObjectStatus::Lost, |held| held.status);
            if let Some(client) = clients.get(client).filter(|_| status != ObjectStatus::Live) {
                client.outbox.notify(WatchEnded { watch: watch.clone(), status });
                orphans.push(*holder);
            }
        }
        self.remove_watchpoints(|watchpoint| orphans.contains(&watchpoint.holder));
    }

    /// The program has written at `address`.
    pub(super) fn on_write(&mut self, clients: &mut Clients, thread: &Thread, address: Address) {
        let Ok(state) = self.stop_all(clients, None) else { return };
        let (Ok(tracker), Ok(cycle)) = (&self.tracker, &state.cycle) else { return };
        let is_hit = |it: &&Watchpoint| it.trap(&tracker.references).is_some_and(|trap| trap.address == address);
        let mut frames = None;
        for watchpoint in self.watchpoints.iter().filter(is_hit) {
            let Some(client) = clients.get_mut(&watchpoint.client) else { continue };
            client.pauses += 1;
            client.outbox.notify(Stopped {
                reason: StopReason::Watch,
                thread: thread.id.0,
                phase: Some(cycle.phase),
                gc: Some(cycle.started),
                watch: Some(watchpoint.watch.clone()),
                frames: Some(frames.get_or_insert_with(|| state.backtrace(thread)().frames).clone()),
            });
        }
    }
}
