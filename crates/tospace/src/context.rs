//! What a command runs in: a client of the method table, a screen, and the little that a prompt remembers.

use std::collections::VecDeque;
use std::marker::PhantomData;

use crossbeam_channel::{Receiver, never, select_biased};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use tospace_protocol::methods::{self, Method, Notification};
use tospace_protocol::*;
use tospace_session::Session;

use crate::files::cannot;
use crate::names::Names;
use crate::output::{Screen, Terminal};
use crate::signals::{self, Signal};
use crate::target::{CoreFiles, Target, TargetArgs};
use crate::text::{Text, json_line};
use crate::unshown::UnshownMoves;

pub type Result<T = ()> = std::result::Result<T, Error>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Frontend {
    CommandLine,
    Prompt,
    /// An editor's debug console, where no command may wait for the target.
    Console,
}

/// A result as the server wrote it, so that `--json` neither changes nor parses it.
pub struct Answer<T>(pub Box<RawValue>, PhantomData<T>);

impl<T: Serialize + DeserializeOwned> Answer<T> {
    pub fn of(value: &T) -> Result<Self> {
        let json = serde_json::value::to_raw_value(value).map_err(cannot("write the answer as JSON"))?;
        Ok(Self(json, PhantomData))
    }

    pub fn get(&self) -> Result<T> {
        decode(&self.0)
    }
}

/// What ended a wait.
pub enum Wake<T = ()> {
    Notice(Notice),
    /// After one that ends tospace, `quitting` is set.
    Signal,
    /// From the caller's own channel; `None` if that has closed.
    Input(Option<T>),
}

pub struct Context {
    client: Client,
    /// `None` while the client talks to another process's server.
    session: Option<Session>,
    pub frontend: Frontend,
    pub screen: Box<dyn Screen>,
    pub json: bool,
    /// Set by a command that found faults, for the exit status.
    pub faults: bool,
    /// Set when the user or a signal has asked tospace to exit.
    pub quitting: bool,
    pub target: Option<TargetInfo>,
    /// Those that were given with the target. They serve for an earlier core too.
    pub core_files: CoreFiles,
    pub names: Names,
    pub has_exited: bool,
    /// Notifications that came during a request.
    backlog: VecDeque<Notice>,
    /// Moves that came while a line was being typed, for the next `wait` or `follow`.
    pub unshown: UnshownMoves,
}

fn start_session() -> Result<(Session, Client)> {
    let session = Session::new()?;
    Ok((session.clone(), session.client()?))
}

impl Context {
    pub fn new(frontend: Frontend, screen: Box<dyn Screen>) -> Result<Self> {
        let (session, client) = start_session()?;
        Ok(Self {
            client,
            session: Some(session),
            frontend,
            screen,
            json: false,
            faults: false,
            quitting: false,
            target: None,
            core_files: CoreFiles::default(),
            names: Names::default(),
            has_exited: false,
            backlog: VecDeque::new(),
            unshown: UnshownMoves::default(),
        })
    }

    /// The session in this process, unless the target is another server's.
    pub fn session(&self) -> Option<&Session> {
        self.session.as_ref()
    }

    /// Opens the target that the arguments name, if any.
    pub fn open(&mut self, args: &TargetArgs) -> Result {
        self.open_beside(args, false)
    }

    /// The same, for a command that may open `another_core`.
    pub fn open_beside(&mut self, args: &TargetArgs, another_core: bool) -> Result {
        let Some(target) = args.resolve(another_core)? else { return Ok(()) };
        if self.target.is_some() {
            return Err(Error::new(ErrorKind::AlreadyAttached, "a target is open already: `detach` first"));
        }
        self.core_files = args.core_files.clone();
        match target {
            Target::Process(params) => drop(self.ask::<methods::TargetAttach>(params)?),
            Target::Core(params) => drop(self.ask::<methods::TargetOpenCore>(params)?),
            Target::Socket(path) => {
                let doing = format!("reach a `tospace serve` at {}", path.display());
                self.client = Client::connect(&path).map_err(cannot(doing))?;
                self.session = None;
                self.target = self.call::<methods::Initialize>(Default::default())?.target;
            }
        }
        Ok(())
    }

    /// Starts a program, which is then paused for this client.
    pub fn launch(&mut self, params: LaunchParams) -> Result {
        self.ask::<methods::TargetLaunch>(params).map(drop)
    }

    /// Lets go of the target. Another server keeps its own.
    pub fn close(&mut self) -> Result {
        match &self.session {
            Some(session) => session.detach(),
            None => (self.session, self.client) = start_session().map(|(session, client)| (Some(session), client))?,
        }
        self.forget_target();
        Ok(())
    }

    fn forget_target(&mut self) {
        (self.target, self.core_files, self.names, self.has_exited, self.backlog, self.unshown) = Default::default();
    }

    /// Keeps up with what a request did to the session, whichever command or custom request sent it.
    fn account_for(&mut self, method: &str, result: &RawValue) -> Result {
        match method {
            methods::TargetDetach::NAME => self.forget_target(),
            methods::TargetAttach::NAME | methods::TargetOpenCore::NAME | methods::TargetLaunch::NAME => {
                self.target = Some(decode(result)?);
            }
            _ => {}
        }
        Ok(())
    }

    /// Lets go of the target, and only then waits for the reader.
    pub fn finish(mut self) -> Result {
        self.session.iter().for_each(Session::detach);
        drop(self.client);
        signals::stop_listening();
        self.screen.flush()
    }

    pub fn is_live(&self) -> bool {
        self.target.as_ref().is_some_and(|target| target.live)
    }

    /// This client's pauses, those that stops made for it included. Their notifications have come by then.
    fn pauses(&self) -> u64 {
        self.client.call::<methods::TargetPauses>(Empty {}).map_or(0, |pauses| pauses.held)
    }

    pub fn is_paused(&self) -> bool {
        self.pauses() > 0
    }

    pub fn call<M: Method>(&mut self, params: M::Params) -> Result<M::Result> {
        self.ask::<M>(params)?.get()
    }

    /// Sends a request, and leaves its result as JSON for [`Self::show`].
    pub fn ask<M: Method>(&mut self, params: M::Params) -> Result<Answer<M::Result>> {
        self.request(M::NAME, &params)
    }

    /// Sends a request by name, shows its progress, and cancels it on Ctrl-C.
    pub fn request<T>(&mut self, method: &str, params: &impl Serialize) -> Result<Answer<T>> {
        let pending = self.client.send(method, params)?;
        let mut cancelled = false;
        let reply = loop {
            select_biased! {
                recv(self.client.notices()) -> notice => match notice {
                    Ok(notice) => self.take_note(notice),
                    Err(_) => break pending.wait(),
                },
                recv(pending.reply) -> reply => break reply.unwrap_or_else(|_| pending.wait()),
                recv(signals::received()) -> signal => {
                    self.quitting |= signal != Ok(Signal::Interrupt);
                    if signal == Ok(Signal::OutputClosed) {
                        continue;
                    }
                    // A second Ctrl-C does not wait for a request that cannot be cancelled.
                    if std::mem::replace(&mut cancelled, true) && self.frontend != Frontend::Console {
                        std::process::exit(crate::FAILED.into());
                    }
                    self.client.cancel(pending.id)?;
                }
            }
        };
        self.screen.progress(None);
        let json = reply?;
        // The request ended before it saw the cancellation, which then goes to whatever waits next.
        if cancelled && self.frontend != Frontend::Console {
            signals::send(Signal::Interrupt);
        }
        self.account_for(method, &json)?;
        Ok(Answer(json, PhantomData))
    }

    fn take_note(&mut self, notice: Notice) {
        if let Some(progress) = notice.get::<Progress>() {
            return self.screen.progress(Some(&progress));
        }
        self.has_exited |= notice.method == Exited::NAME;
        self.backlog.push_back(notice);
    }

    /// A notification that has come already.
    pub fn next_notice(&mut self) -> Option<Notice> {
        self.catch_up();
        self.unshown.pop().or_else(|| self.backlog.pop_front())
    }

    pub fn has_unread_stop(&mut self) -> bool {
        self.catch_up();
        self.backlog.iter().any(|notice| notice.method == Stopped::NAME)
    }

    /// About how many bytes of notifications wait their turn.
    pub fn unread_bytes(&mut self) -> usize {
        self.catch_up();
        self.backlog.front().map_or(0, |next| next.params.get().len() * self.backlog.len())
    }

    /// Takes the notifications that have come, and keeps them for later.
    pub fn catch_up(&mut self) {
        while let Ok(notice) = self.client.notices().try_recv() {
            self.take_note(notice);
        }
    }

    /// Waits for a notification; `None` after Ctrl-C or a closed pipe.
    pub fn wait(&mut self) -> Result<Option<Notice>> {
        if self.quitting {
            return Ok(None);
        }
        Ok(match self.wait_for(&never::<()>())? {
            Wake::Notice(notice) => Some(notice),
            _ => None,
        })
    }

    /// Waits for a signal, a notification or `input`, in that order of priority.
    pub fn wait_for<T>(&mut self, input: &Receiver<T>) -> Result<Wake<T>> {
        loop {
            if let Some(notice) = signals::received().is_empty().then(|| self.backlog.pop_front()).flatten() {
                return Ok(Wake::Notice(notice));
            }
            select_biased! {
                recv(signals::received()) -> signal => {
                    self.quitting |= signal != Ok(Signal::Interrupt);
                    return Ok(Wake::Signal);
                }
                recv(input) -> item => return Ok(Wake::Input(item.ok())),
                recv(self.client.notices()) -> notice => self.take_note(notice.map_err(cannot("hear from the server"))?),
            }
        }
    }

    pub fn pause(&mut self) -> Result {
        self.ask::<methods::TargetPause>(PauseParams::default()).map(drop)
    }

    /// Ends one pause. Nothing cancels this.
    fn resume_once(&mut self) -> Result {
        match self.client.call::<methods::TargetResume>(Empty {}) {
            Err(error) if error.kind != ErrorKind::TargetExited => Err(error),
            _ => Ok(()),
        }
    }

    /// Ends every pause of this client.
    pub fn resume(&mut self) -> Result {
        (0..self.pauses()).try_for_each(|_| self.resume_once())
    }

    /// Runs requests that must describe one moment. Lay out and print their answers afterwards.
    pub fn while_paused<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if !self.is_live() {
            return work(self);
        }
        self.ask::<methods::TargetPause>(PauseParams { between_collections: true })?;
        let result = work(self);
        let resumed = self.resume_once();
        result.and_then(|result| resumed.map(|()| result))
    }

    /// Runs requests that only read on a copy of one moment, while the target runs on. Where there is no room or time for
    /// a copy, it says so, and each request takes its own pause.
    pub fn in_snapshot<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        match self.call::<methods::TargetSnapshot>(Empty {}) {
            Err(error) if matches!(error.kind, ErrorKind::LimitExceeded | ErrorKind::PauseBudget) => {
                crate::output::remark(format_args!("the parts are of different moments, as no copy was made: {error}"));
            }
            taken => _ = taken?,
        }
        let result = work(self);
        self.client.call::<methods::TargetReleaseSnapshot>(Empty {}).and(result)
    }

    /// Prints an answer: as it is under `--json`, else as `lay_out` has it.
    pub fn show<T: Serialize + DeserializeOwned>(
        &mut self,
        answer: &Answer<T>,
        lay_out: impl FnOnce(&mut Text, T),
    ) -> Result {
        if self.json {
            return self.print_json(&answer.0);
        }
        let value = answer.get()?;
        self.say(|text| lay_out(text, value))
    }

    pub fn print_json(&mut self, json: &RawValue) -> Result {
        self.screen.print(json_line(json.get()))
    }

    /// Prints for people; nothing under `--json`.
    pub fn say(&mut self, lay_out: impl FnOnce(&mut Text)) -> Result {
        if self.json {
            return Ok(());
        }
        let mut text = Text::new(self.screen.has_colour());
        lay_out(&mut text);
        self.screen.print(text.finish())
    }

    /// Sends the text report to standard error, since a launched program keeps standard output.
    pub fn leave_stdout_to_program(&mut self) {
        if self.frontend == Frontend::CommandLine && !self.json {
            self.screen = Box::new(Terminal::stderr());
        }
    }
}
