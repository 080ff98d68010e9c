//! One client's connection: a thread that reads, one that writes notifications, and the worker that answers.

use std::io::{BufReader, Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, bounded};
use parking_lot::Mutex;
use serde_json::Value;
use serde_json::value::RawValue;
use tospace_job::{Interrupted, Job};
use tospace_protocol::frame::Frames;
use tospace_protocol::message::{self, Message};
use tospace_protocol::methods::Notification;
use tospace_protocol::{CancelParams, Error, ErrorKind, Progress, decode, limits};

use crate::outbox::Outbox;
use crate::request::{Peer, Request};
use crate::resources::{check_descriptors, check_room_for_items, has_room_for_frame, spawn};
use crate::{Session, heap_file, methods};

/// Requests read ahead of the worker. Past this the client's writes block.
const READ_AHEAD: usize = 16;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

enum Task {
    /// With no id, it is carried out and not answered.
    Call {
        id: Option<Value>,
        method: String,
        params: Option<Box<RawValue>>,
        job: Arc<Job>,
    },
    Refuse {
        id: Value,
        error: Error,
    },
    /// The output broke.
    Leave,
}

/// The requests that are not yet answered.
#[derive(Default)]
struct Unanswered(Mutex<Vec<(Value, Weak<Job>)>>);

impl Unanswered {
    fn add(&self, id: Value, job: &Arc<Job>) {
        let mut jobs = self.0.lock();
        jobs.retain(|(_, job)| job.strong_count() > 0);
        jobs.push((id, Arc::downgrade(job)));
    }

    fn cancel(&self, which: impl Fn(&Value) -> bool) {
        let jobs = self.0.lock();
        let chosen = jobs.iter().filter(|(id, _)| which(id)).filter_map(|(_, job)| job.upgrade());
        chosen.for_each(|job| job.interrupt(Interrupted::Cancelled));
    }
}

pub fn start(
    session: &Session,
    input: impl Read + Send + 'static,
    output: Box<dyn Write + Send>,
    on_end: impl FnOnce() + Send + 'static,
) -> Result<(), Error> {
    let outbox = Arc::new(Outbox::new(output));
    let unanswered = Arc::new(Unanswered::default());
    let (tasks, queue) = bounded(READ_AHEAD);
    let start_threads = || {
        check_descriptors()?;
        let (pumped, abandoned, leave) = (outbox.clone(), unanswered.clone(), tasks.clone());
        spawn("notifier", move || {
            pumped.pump();
            abandoned.cancel(|_| true);
            let _ = leave.send(Task::Leave);
        })?;
        let (peer, answers) = (Peer::join(session, outbox.clone())?, outbox.clone());
        spawn("worker", move || {
            answer_requests(peer, &queue, &answers);
            on_end();
        })?;
        let reporter = Arc::downgrade(&outbox);
        spawn("reader", move || {
            read_requests(input, &tasks, &unanswered, &reporter);
            let _ = tasks.send(Task::Leave);
        })
    };
    start_threads().map(drop).inspect_err(|error| {
        let _ = outbox.send(Some(&message::failure(&Value::Null, error.clone())));
        outbox.close();
    })
}

fn answer_requests(peer: Peer, queue: &Receiver<Task>, outbox: &Outbox) {
    for task in queue {
        let body = match task {
            Task::Call { id, method, params, job } => {
                let request = Request::new(&peer, job);
                let id_or_null = id.as_ref().unwrap_or(&Value::Null);
                let call = AssertUnwindSafe(|| {
                    heap_file::check_method(&request, &method)?;
                    heap_file::check_unchanged(&method)?;
                    // An address or a handle is a string, and so has two quotes.
                    let quotes = params.as_ref().map_or(0, |it| memchr::memchr_iter(b'"', it.get().as_bytes()).count());
                    check_room_for_items(quotes / 2)?;
                    methods::call(&request, id_or_null, &method, params)
                });
                let outcome = catch_unwind(call).unwrap_or_else(|_| {
                    Err(Error::new(ErrorKind::Internal, format!("tospace has a fault in {method}: please report it")))
                });
                // Whatever came of reading a file that changed meanwhile, that is the cause.
                let outcome = heap_file::check_unchanged(&method).and(outcome);
                id.map(|id| outcome.unwrap_or_else(|error| message::failure(&id, error)))
            }
            Task::Refuse { id, error } => Some(message::failure(&id, error)),
            Task::Leave => break,
        };
        if outbox.send(body.as_deref()).is_err() {
            break;
        }
    }
    drop(peer);
    outbox.close();
}

fn read_requests(input: impl Read, tasks: &Sender<Task>, unanswered: &Unanswered, outbox: &Weak<Outbox>) {
    for frame in
        Frames::new(BufReader::with_capacity(64 << 10, input), limits::FRAME_BYTES).with_room_check(has_room_for_frame)
    {
        let task = match frame.map_err(Error::from).and_then(|body| Message::parse(&body)) {
            Ok(Message { method: Some(method), params, id: None, .. }) if method == CancelParams::NAME => {
                if let Some(Ok(CancelParams { id })) = params.as_deref().map(decode) {
                    unanswered.cancel(|other| *other == id);
                }
                continue;
            }
            Ok(Message { method: Some(method), params, id, .. }) => {
                let job = Arc::new(id.clone().map_or_else(Job::default, |id| reporting_job(id, outbox.clone())));
                unanswered.add(id.clone().unwrap_or_default(), &job);
                Task::Call { id, method, params, job }
            }
            Ok(Message { id, .. }) => {
                let error = Error::new(ErrorKind::InvalidRequest, "the request has no \"method\"");
                Task::Refuse { id: id.unwrap_or_default(), error }
            }
            Err(error) => Task::Refuse { id: Value::Null, error },
        };
        if tasks.send(task).is_err() {
            return;
        }
    }
}

/// A job that sends `$/progress` a few times a second, and none if it is quick.
fn reporting_job(id: Value, outbox: Weak<Outbox>) -> Job {
    let last = Mutex::new(Instant::now());
    Job::new(move |stage, done, total| {
        let Some(mut last) = last.try_lock().filter(|last| last.elapsed() >= PROGRESS_INTERVAL) else { return };
        *last = Instant::now();
        let progress = Progress { id: id.clone(), stage: stage.into(), done, total };
        if let Some(outbox) = outbox.upgrade().filter(|outbox| !outbox.is_behind()) {
            outbox.notify(progress);
        }
    })
}
