//! The engine's bookkeeping of pauses, on a child that only sleeps.

use std::process::{Child, Command};
use std::sync::Arc;
use std::time::Duration;

use tospace_job::{Interrupted, Job};
use tospace_protocol::{Error, ErrorKind};
use tospace_target::Process;

use super::{Origin, PausedBy, Source};
use crate::Session;
use crate::outbox::Outbox;
use crate::request::{Peer, Request};

struct Attached {
    child: Child,
    session: Session,
    peers: [Peer; 2],
}

impl Attached {
    fn new(max_pause: Option<Duration>) -> Self {
        let (child, session) = (Command::new("sleep").arg("600").spawn().unwrap(), Session::new().unwrap());
        let peers = [(); 2].map(|()| Peer::join(&session, Arc::new(Outbox::new(Box::new(std::io::sink())))).unwrap());
        let origin = Origin::Attach { process: Process::open(child.id()).unwrap(), max_pause };
        let attached = Self { child, session, peers };
        let source = Source { origin, description: None };
        attached.request(0).engine(|engine, _| engine.open(source, &Job::default()).map(drop)).unwrap();
        attached
    }

    fn request(&self, peer: usize) -> Request<'_> {
        Request::new(&self.peers[peer], Arc::new(Job::default()))
    }

    fn pause(&self, peer: usize) -> Result<(), Error> {
        self.request(peer).engine(|engine, owner| engine.pause(owner))
    }

    fn resume(&self, peer: usize) -> Result<(), Error> {
        self.request(peer).engine(|engine, owner| engine.resume(owner))
    }

    /// By the kernel's account.
    fn is_stopped(&self) -> bool {
        std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap().contains("tracing stop")
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        self.session.detach();
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

#[test]
fn the_target_is_stopped_exactly_while_a_client_or_a_request_holds_a_pause() {
    let attached = Attached::new(None);
    let requests = [attached.request(0), attached.request(1)];
    // Every order of four steps: each of two clients may pause, resume, and begin or end a request.
    for mut steps in 0..6u32.pow(4) {
        let (mut counts, mut guards) = ([0, 0], [None, None]);
        for _ in 0..4 {
            let (peer, step) = (steps as usize % 2, steps / 2 % 3);
            steps /= 6;
            match step {
                // A client's requests run one at a time.
                _ if guards[peer].is_some() => guards[peer] = None,
                0 => guards[peer] = Some(requests[peer].pause().unwrap()),
                1 => counts[peer] += attached.pause(peer).map(|()| 1).unwrap(),
                _ if counts[peer] == 0 => assert_eq!(attached.resume(peer).unwrap_err().kind, ErrorKind::NotPaused),
                _ => {
                    attached.peers[peer].own_pause.take();
                    counts[peer] -= attached.resume(peer).map(|()| 1).unwrap();
                }
            }
            assert_eq!(attached.is_stopped(), counts != [0, 0] || guards.iter().any(Option::is_some));
        }
        drop(guards);
        (0..2).for_each(|peer| (0..counts[peer]).for_each(|_| attached.resume(peer).unwrap()));
    }
}

#[test]
fn a_request_learns_who_had_stopped_the_target() {
    let attached = Attached::new(None);
    let begin = |peer| {
        let begin = |engine: &mut super::Engine, owner| engine.begin_request_pause(owner, Arc::default(), false);
        attached.request(peer).engine(begin).unwrap().1
    };
    assert_eq!([begin(0), begin(1)], [PausedBy::ThisRequest, PausedBy::OtherRequest]);
    attached.pause(0).unwrap();
    assert_eq!([begin(0), begin(1)], [PausedBy::ThisClient, PausedBy::OtherClient]);
}

#[test]
fn a_request_past_the_budget_is_interrupted_and_what_it_read_is_refused() {
    let attached = Attached::new(Some(Duration::from_millis(200)));
    let request = attached.request(0);
    // On a busy machine, stopping alone may use up the budget.
    let pause = std::iter::repeat_with(|| request.pause()).find_map(Result::ok).unwrap();
    while attached.is_stopped() {
        std::thread::sleep(Duration::from_millis(10));
    }
    assert_eq!(request.job.check(), Err(Interrupted::PauseBudget));
    assert_eq!(pause.finish().unwrap_err().kind, ErrorKind::PauseBudget);
}

#[test]
fn a_handler_that_panics_ends_its_pause() {
    let attached = Attached::new(None);
    let handler = std::panic::AssertUnwindSafe(|| {
        let request = attached.request(0);
        let _pause = request.pause().unwrap();
        panic!("{}", attached.is_stopped());
    });
    assert_eq!(*std::panic::catch_unwind(handler).unwrap_err().downcast::<String>().unwrap(), "true");
    assert!(!attached.is_stopped());
}

#[test]
fn a_detach_ends_a_request_s_pause_and_expires_its_snapshot() {
    let attached = Attached::new(None);
    let request = attached.request(0);
    let pause = request.pause().unwrap();
    attached.session.detach();
    assert!(!attached.is_stopped());
    assert_eq!(pause.finish().unwrap_err().kind, ErrorKind::NoTarget);
}
