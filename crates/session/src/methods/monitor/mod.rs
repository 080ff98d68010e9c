//! `monitor.*`: a client's subscription to samples, which threads of its own take.

mod record;
mod sampler;
mod task;
mod thresholds;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tospace_protocol::*;

use self::record::Record;
use self::sampler::Sampler;
use self::task::Task;
use super::invalid_params;
use crate::request::Request;

const SHORTEST_MS: u64 = 10;
/// Ten years, which any clock can add.
const LONGEST_MS: u64 = 3650 * 86_400_000;

/// Dropping it ends its threads.
pub struct Monitor {
    tasks: Vec<Task>,
    record: Arc<Mutex<Record>>,
}

fn time(milliseconds: Option<u64>, what: &str) -> Result<Option<Duration>, Error> {
    match milliseconds {
        Some(time) if !(SHORTEST_MS..=LONGEST_MS).contains(&time) => {
            Err(invalid_params(format!("{what} must be from {SHORTEST_MS} ms to ten years, and is {time} ms")))
        }
        time => Ok(time.map(Duration::from_millis)),
    }
}

fn has_heap(request: &Request) -> Result<(), Error> {
    request.scope(|scope| scope.attached.tracker().map(drop))
}

pub fn start(request: &Request, params: MonitorParams) -> Result<Done, Error> {
    let every = time(params.every_ms, "the time between samples")?;
    let heap_every = time(params.heap_every_ms, "the time between samples of the heap")?;
    let length = time(params.for_ms, "the time to run for")?;
    let attachment = request.scope(|scope| Ok(scope.attached.attachment.clone()))?;
    let not_live =
        || Error::new(ErrorKind::NotLive, "nothing grows in a core: monitor a running process, or `compare` two cores");
    let directory = attachment.target.proc_dir().ok_or_else(not_live)?;
    let heap = params.heap_threshold.map(|it| thresholds::heap(request, it)).transpose()?;
    let memory = params.memory_threshold.map(|it| thresholds::memory(request, &directory, it)).transpose()?;

    request.peer.monitor.take();
    let record = Arc::new(Mutex::new(Record::default()));
    let mut sampler = Sampler::new(request, &directory, [every, heap_every, length], record.clone());
    let mut tasks = vec![Task::spawn(request, move |request| sampler.step(request))?];
    for step in heap.into_iter().chain(memory) {
        tasks.push(Task::spawn(request, step)?);
    }
    request.peer.monitor.replace(Some(Monitor { tasks, record }));
    Ok(Done {})
}

fn not_started() -> Error {
    invalid_params("this client has no monitor: call monitor.start first")
}

pub fn trends(request: &Request, TrendsParams { series }: TrendsParams) -> Result<Trends, Error> {
    Ok(request.peer.monitor.borrow().as_ref().ok_or_else(not_started)?.record.lock().trends(series))
}

pub fn stop(request: &Request, TrendsParams { series }: TrendsParams) -> Result<Trends, Error> {
    let Monitor { tasks, record } = request.peer.monitor.take().ok_or_else(not_started)?;
    drop(tasks);
    Ok(record.lock().trends(series))
}
