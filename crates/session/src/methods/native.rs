//! `native.*`.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tospace_heap::Space;
use tospace_native::{
    Detect, Facts, Injector, Kept, Label, NativeFacts, Patches, Recording, category, unreachable_blocks,
};
use tospace_protocol::*;

use super::invalid_params;
use crate::attachment::Attachment;
use crate::request::Request;

/// How long the search for a thread to load the recorder in goes on.
const SEARCH: Duration = Duration::from_secs(20);

type Subject = (Arc<Attachment>, Option<Arc<dyn NativeFacts>>);

/// All that is known of a runtime that says nothing of its native memory.
struct Spaces(Vec<Space>);

impl NativeFacts for Spaces {
    fn facts(&self) -> Facts {
        let label = |space: &Space| Label::new(space.range.clone(), category::MANAGED_HEAP, &*space.name);
        Facts { labels: self.0.iter().map(label).collect(), ..Facts::default() }
    }
}

/// What was tracked, and the baselines, outlive the process.
fn last_target(request: &Request) -> Result<Arc<Attachment>, Error> {
    request.engine(|engine, _| Ok(engine.last_target()?.attachment.clone()))
}

fn subject(request: &Request) -> Result<Subject, Error> {
    let has_heap = request.scope(|scope| Ok(scope.attached.tracker().is_ok()));
    let attachment = last_target(request)?;
    let has_heap = if attachment.native.is_tracking() { has_heap.unwrap_or(false) } else { has_heap? };
    let spaces = || {
        let pause = has_heap.then(|| request.pause_heap(None).ok())??;
        Some(Arc::new(Spaces(pause.view.spaces().to_vec())) as _)
    };
    let facts = attachment.runtime.get().and_then(|runtime| runtime.native()).or_else(spaces);
    Ok((attachment, facts))
}

fn kept(name: Option<String>, path: Option<PathBuf>) -> Result<Kept, Error> {
    match (name, path) {
        (Some(name), None) => Ok(Kept::Named(name)),
        (None, Some(path)) => Ok(Kept::File(path)),
        _ => Err(invalid_params("give either \"name\", for a baseline in this session, or \"path\"")),
    }
}

pub fn detector(description: Option<PathBuf>) -> Detect {
    Arc::new(move |modules| tospace_runtimes::detect(modules, description.as_deref()).ok()??.native())
}

pub fn snapshot(request: &Request, params: SnapshotParams) -> Result<Census, Error> {
    let (attachment, facts) = subject(request)?;
    let mut census = attachment.native.snapshot(facts, params.detail, &request.job)?;
    if params.unreachable {
        let pause = request.pause()?;
        let found = unreachable_blocks(&pause.modules, pause.snapshot.threads(), &mut census.notes, &request.job);
        pause.finish()?;
        census.unreachable = found?;
    }
    Ok(census)
}

pub fn baseline(request: &Request, params: BaselineParams) -> Result<BaselineInfo, Error> {
    let kept = kept(params.name, params.path)?;
    let (attachment, facts) = subject(request)?;
    attachment.native.baseline(facts, kept, params.detail, &request.job)
}

pub fn diff(request: &Request, params: DiffParams) -> Result<Census, Error> {
    let kept = kept(params.name, params.path)?;
    let (attachment, facts) = subject(request)?;
    attachment.native.diff(facts, kept, &request.job)
}

pub fn baselines(request: &Request, _: Empty) -> Result<Baselines, Error> {
    Ok(Baselines { baselines: last_target(request)?.native.baselines() })
}

pub fn drop_baseline(request: &Request, NameParams { name }: NameParams) -> Result<Done, Error> {
    last_target(request)?.native.drop_baseline(&name).map(|()| Done {})
}

pub fn export(request: &Request, params: ExportParams) -> Result<Exported, Error> {
    let (attachment, facts) = subject(request)?;
    attachment.native.export(facts, params, &request.job)
}

pub fn track(request: &Request, params: TrackParams) -> Result<Tracking, Error> {
    let (mode, attachment) = (params.mode, last_target(request)?);
    // Hooks that cannot be removed pass calls through.
    let unhook = |patches: Patches| _ = request.scope(move |scope| patches.apply_in_pause(scope.attached.tracer()?));
    let was_tracking = attachment.native.track(mode, || inject(request, params), unhook)?;
    Ok(Tracking { mode, was_tracking })
}

/// The engine has its other work to do between two attempts.
fn inject(request: &Request, params: TrackParams) -> Result<Recording, Error> {
    let attachment = request.attachment()?;
    if !attachment.target.is_live() {
        return Err(Error::new(ErrorKind::NotLive, "a core allocates nothing: track a running process"));
    }
    let frames = attachment.runtime.get().and_then(|it| it.frames(&attachment.modules));
    // A thread of the target would wait while the runtime was looked for again.
    let detect = match attachment.runtime.get().and_then(|it| it.native()) {
        Some(known) => Arc::new(move |_: &_| Some(known.clone())),
        None => detector(attachment.description.clone()),
    };
    let injector = Arc::new(Injector::new(attachment.modules.clone(), frames, detect, params)?);
    let start = Instant::now();
    for round in (0..).take_while(|_| start.elapsed() < SEARCH) {
        for thread in injector.candidates(round) {
            request.job.check()?;
            let injector = injector.clone();
            if let Some(recording) = request.scope(move |scope| injector.attempt(scope.attached.tracer()?, thread))? {
                return Ok(recording);
            }
        }
        std::thread::sleep((start.elapsed() / 100).max(Duration::from_micros(100)));
    }
    Err(injector.give_up())
}
