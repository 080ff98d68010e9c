//! What the running target does: hits, collections and its end. And what must be armed to see them.

use std::time::Duration;

use tospace_heap::{Change, Cycle, HandleFormat, HandleKey, HeapError, Tracker};
use tospace_protocol::{Collected, Error, ErrorKind, Exited, Move, Phase, StopReason, Stopped};
use tospace_target::{Event, ProcessError, Thread, Tracer, Trap, TrapKind};

use super::{Attached, Clients};

impl Attached {
    /// Deals with an event that has happened already, if there is one.
    pub(super) fn poll(&mut self, clients: &mut Clients) {
        if let Some(event) = self.tracer.as_mut().and_then(|tracer| tracer.wait(Some(Duration::ZERO)).transpose()) {
            self.on_event(clients, event.map_err(Error::from));
        }
    }

    pub(super) fn on_event(&mut self, clients: &mut Clients, event: Result<Event, Error>) {
        match event {
            Ok(Event::Fault { .. } | Event::Syscall { .. }) => {}
            Ok(Event::Hit { thread, trap }) => {
                let is_awaited = self.collection_ends(clients).contains(&trap);
                match trap.kind {
                    TrapKind::Execute => self.on_stop(clients, &thread),
                    TrapKind::Write { .. } => self.on_write(clients, &thread, trap.address),
                }
                if self.is_running() && is_awaited {
                    self.tracer.iter_mut().for_each(|tracer| tracer.leave_held(thread.id));
                    let waiting = clients.values().filter_map(|client| client.waiting_request.as_ref());
                    waiting.for_each(|(_, wake)| _ = wake.try_send(()));
                } else if self.is_running() {
                    self.resume(clients, |tracer| tracer.release(thread.id));
                }
                // The target does not wait for this, nor for the threads that it wakes.
                self.publish(clients);
            }
            Ok(Event::Missed { .. }) => self.lose_all(clients, "the collector passed a stop without stopping"),
            Ok(Event::Suspend) => self.suspend(clients),
            Ok(Event::Exec) if self.attachment.runtime.get().is_none() => {
                self.attachment.modules.refresh();
                // A launched child is stopped at its exec.
                if self.is_running() {
                    self.resume(clients, Tracer::resume);
                }
            }
            Ok(Event::Exec) => self.end(clients, Exited { exec: Some(true), ..Exited::default() }),
            Ok(Event::Exited(exited)) => self.end(clients, exited),
            // A tracer that cannot wait cannot follow. Dropping it lets the process go.
            Err(_) => self.end(clients, Exited::default()),
        }
    }

    /// Ctrl-Z. The pause before it ends a collection whose last stop has gone by; the one after it finds those missed.
    fn suspend(&mut self, clients: &mut Clients) {
        let _ = self.stop_all(clients, None);
        self.disarm(clients, &Error::new(ErrorKind::Cancelled, "tospace was suspended"));
        self.end_pause();
        self.tracer.iter_mut().for_each(Tracer::suspend);
        let _ = self.stop_all(clients, None);
        self.resume(clients, Tracer::resume);
    }

    fn on_stop(&mut self, clients: &mut Clients, thread: &Thread) {
        self.stops_taken += 1;
        let Ok(tracker) = &mut self.tracker else { return };
        // A watchpoint is armed by its object's address.
        let cycle = if self.watchpoints.is_empty() { tracker.hit_briefly(thread) } else { tracker.hit(thread) };
        let Ok(cycle @ Cycle { phase, started, completed }) = cycle else { return };
        let is_new_phase = std::mem::replace(&mut self.announced, (phase, completed)) != (phase, completed);
        let is_wanted = clients.values().any(|client| client.stop_at.contains(&phase));
        if is_new_phase && is_wanted && self.stop_all(clients, Some(cycle)).is_ok() {
            for client in clients.values_mut().filter(|client| client.stop_at.contains(&phase)) {
                client.pauses += 1;
                let (reason, phase, gc) = (StopReason::Phase, Some(phase), Some(started));
                client.outbox.notify(Stopped { reason, thread: thread.id.0, phase, gc, ..Stopped::default() });
            }
        }
    }

    /// `target.stopAt` will stop for the next change of phase, and not for the present phase.
    pub fn start_announcing(&mut self, cycle: Cycle) {
        self.announced = (cycle.phase, cycle.completed);
    }

    /// Arms what is needed, and ends the pause or the hold on one thread.
    pub(super) fn resume(
        &mut self,
        clients: &mut Clients,
        resume: impl FnOnce(&mut Tracer) -> Result<(), ProcessError>,
    ) {
        if let Err(error) = self.arm(clients) {
            self.disarm(clients, &error);
        }
        self.end_pause();
        if let Some(tracer) = &mut self.tracer {
            // It fails only if the process has gone, which the next wait reports.
            let _ = resume(tracer);
        }
    }

    /// With nothing armed, the scheme reports the next collection as missed. One under way would be read too late.
    fn disarm(&mut self, clients: &mut Clients, why: &Error) {
        if self.tracker.as_ref().is_ok_and(|tracker| tracker.references.in_collection()) {
            self.lose_all(clients, &why.message);
        }
        self.tracker.iter_mut().for_each(|tracker| tracker.disarmed(&why.message));
        self.armed.clear();
        if let Some(tracer) = &mut self.tracer {
            let _ = tracer.set_traps(&[]);
        }
    }

    /// Whether other traps are needed than are armed.
    pub(super) fn must_rearm(&mut self, clients: &Clients) -> bool {
        self.wanted_traps(clients, |tracker, phases| tracker.needed_traps(phases))
            .is_ok_and(|wanted| wanted != self.armed)
    }

    fn wanted_traps(
        &mut self,
        clients: &Clients,
        stops: fn(&mut Tracker, bool) -> Result<Vec<Trap>, HeapError>,
    ) -> Result<Vec<Trap>, Error> {
        let phases = !self.watchpoints.is_empty() || clients.values().any(|client| !client.stop_at.is_empty());
        let Ok(tracker) = &mut self.tracker else { return Ok(Vec::new()) };
        let mut traps = stops(tracker, phases)?;
        // Watchpoints are out during a collection: they stay silent for its writes, and leave it their registers.
        if tracker.cycle().phase == Phase::Mutating {
            traps.extend(self.watchpoints.iter().filter_map(|watchpoint| watchpoint.trap(&tracker.references)));
        }
        traps.dedup();
        let mut ends = self.collection_ends(clients);
        ends.retain(|end| !traps.contains(end));
        traps.append(&mut ends);
        Ok(traps)
    }

    pub(super) fn arm(&mut self, clients: &Clients) -> Result<(), Error> {
        self.arm_error = self.set_wanted_traps(clients).err();
        self.arm_error.clone().map_or(Ok(()), Err)
    }

    fn set_wanted_traps(&mut self, clients: &Clients) -> Result<(), Error> {
        if self.tracer.is_none() {
            return Ok(());
        }
        let traps = self.wanted_traps(clients, Tracker::traps)?;
        if let Some(tracer) = self.tracer.as_mut().filter(|_| traps != self.armed) {
            tracer.set_traps(&traps)?;
            self.armed = traps;
        }
        Ok(())
    }

    fn lose_all(&mut self, clients: &mut Clients, why: &str) {
        if let Ok(tracker) = &mut self.tracker {
            tracker.lose_all(why);
        }
        self.publish(clients);
    }

    /// Tells each client what the collections that have ended did to its handles and watchpoints.
    pub(super) fn publish(&mut self, clients: &mut Clients) {
        let Ok(tracker) = &mut self.tracker else { return };
        let (gc, spelling) = (tracker.cycle().started, self.attachment.spelling);
        // A handle ends only once, so ends take bounded room, and no later notification would make up for them.
        let behind = Vec::from_iter(clients.iter().filter(|(_, it)| it.outbox.is_behind()).map(|(&owner, _)| owner));
        let by_owner = tracker.references.take_changes(&behind);
        let any_changed = !by_owner.is_empty();
        for (owner, changes) in by_owner {
            let Some(client) = clients.get_mut(&owner) else { continue };
            if changes.is_empty() {
                client.skipped += 1;
                continue;
            }
            let skipped =
                Some(std::mem::take(&mut client.skipped)).filter(|&skipped| skipped > 0 || behind.contains(&owner));
            client.outbox.notify_later(changes.len(), move || collected(gc, skipped, spelling, changes));
        }
        if any_changed {
            self.end_orphaned_watchpoints(clients);
        }
    }

    fn end(&mut self, clients: &mut Clients, exited: Exited) {
        self.end_pause();
        self.tracer = None;
        self.armed.clear();
        for client in clients.values_mut() {
            (client.pauses, client.pausing_request) = (0, None);
            client.outbox.notify(exited.clone());
        }
        self.ended = Some(exited);
    }
}

fn collected(gc: u64, skipped: Option<u64>, spelling: HandleFormat, changes: Vec<(HandleKey, Change)>) -> Collected {
    let mut collected = Collected { gc, skipped, ..Collected::default() };
    for (key, change) in changes {
        let handle = spelling.format(key);
        match change {
            Change::Moved { from, to } => collected.moved.push(Move { handle, from, to }),
            Change::Died => collected.died.push(handle),
            Change::Lost => collected.lost.push(handle),
        }
    }
    collected
}
