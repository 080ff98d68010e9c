//! A program that has no heap yet. The engine serves the other clients between its events.

use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender, bounded};
use tospace_heap::Owner;
use tospace_job::{Interrupted, Job};
use tospace_native::Recording;
use tospace_protocol::{Error, TargetInfo};
use tospace_runtimes::Launch;
use tospace_target::Event;

use super::{Attached, Engine};

pub(super) struct PendingLaunch {
    pub launch: Launch,
    pub job: Arc<Job>,
    owner: Owner,
    description: Option<PathBuf>,
    recording: Option<Recording>,
    reply: Sender<Result<TargetInfo, Error>>,
}

impl Engine {
    /// Starts a program. The answer comes once it is the session's target, and paused for `owner`.
    pub fn launch(
        &mut self,
        owner: Owner,
        command: Command,
        description: Option<PathBuf>,
        recording: Option<Recording>,
        job: Arc<Job>,
    ) -> Result<Receiver<Result<TargetInfo, Error>>, Error> {
        self.make_way()?;
        let (launch, (reply, answer)) = (Launch::start(command, description.as_deref())?, bounded(1));
        self.launch = Some(PendingLaunch { launch, job, owner, description, recording, reply });
        Ok(answer)
    }

    /// Whether there was a launch. Its program has been killed.
    pub fn cancel_launch(&mut self) -> bool {
        let is_launching = self.launch.is_some();
        self.on_launch_event(Err(Interrupted::Cancelled.into()));
        is_launching
    }

    pub(super) fn on_launch_event(&mut self, event: Result<Event, Error>) {
        let Some(mut pending) = self.launch.take() else { return };
        let reply = pending.reply.clone();
        match pending.launch.on_event(event) {
            Ok(flow) if flow.is_continue() => self.launch = Some(pending),
            outcome => drop(reply.send(outcome.and_then(|_| self.finish_launch(pending)))),
        }
    }

    fn finish_launch(&mut self, pending: PendingLaunch) -> Result<TargetInfo, Error> {
        let mut attached = Attached::launched(pending.launch.finish()?, pending.description, self.targets);
        let adopt = |()| pending.recording.map_or(Ok(()), |recording| attached.attachment.native.adopt(recording));
        if let Err(error) = pending.job.check().map_err(Error::from).and_then(adopt) {
            attached.tracer()?.kill();
            return Err(error);
        }
        self.targets += 1;
        self.clients.entry(pending.owner).and_modify(|client| client.pauses = 1);
        Ok(self.attached.insert(attached).info())
    }
}
