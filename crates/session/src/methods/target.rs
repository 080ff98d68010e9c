//! `initialize`, `target.*` and `memory.read`.

use std::process::Command;
use std::time::Duration;

use tospace_native::Recording;
use tospace_protocol::*;
use tospace_target::own_memory::check_limits;
use tospace_target::{Core, Process, Target};

use super::{invalid_params, within};
use crate::engine::{Origin, Source, engine_died};
use crate::request::Request;

pub fn initialize(request: &Request, _: InitializeParams) -> Result<Initialized, Error> {
    let target = request.peer.engine(|engine, owner| Ok(engine.scope(owner)?.attached.info())).ok();
    Ok(Initialized { protocol_version: PROTOCOL_VERSION, version: env!("CARGO_PKG_VERSION").into(), target })
}

fn open(request: &Request, source: Source) -> Result<TargetInfo, Error> {
    let job = request.job.clone();
    request.engine(move |engine, _| Ok(engine.open(source, &job)?.info()))
}

pub fn attach(request: &Request, params: AttachParams) -> Result<TargetInfo, Error> {
    let (process, max_pause) = (Process::open(params.pid)?, params.max_pause_ms.map(Duration::from_millis));
    let info =
        open(request, Source { origin: Origin::Attach { process, max_pause }, description: params.description })?;
    if params.trust_seccomp {
        return request.scope(|scope| {
            scope.attached.tracer()?.trust_seccomp(true);
            Ok(scope.attached.info())
        });
    }
    Ok(info)
}

pub fn launch(request: &Request, params: LaunchParams) -> Result<TargetInfo, Error> {
    let mut command = Command::new(params.program);
    command.args(params.args).envs(params.env);
    if let Some(cwd) = params.cwd {
        command.current_dir(cwd);
    }
    let mode = params.track.filter(|&mode| mode != TrackMode::Off);
    let preload = |mode| Recording::preload(&mut command, mode, super::native::detector(params.description.clone()));
    let recording = mode.map(preload).transpose()?;
    let (description, job) = (params.description, request.job.clone());
    let answer = request.engine(move |engine, owner| engine.launch(owner, command, description, recording, job))?;
    answer.recv().map_err(|_| engine_died())?
}

pub fn open_core(request: &Request, params: OpenCoreParams) -> Result<TargetInfo, Error> {
    if let Some(file) = tospace_runtimes::open_file(&params.path, &request.job)? {
        if params.executable.is_some() || params.sysroot.is_some() || params.description.is_some() {
            let format = file.format;
            return Err(invalid_params(format!("this {format} file needs no executable, sysroot or description")));
        }
        return open(request, Source { origin: Origin::File(file), description: None });
    }
    let core = Core::open(&params.path, params.executable.as_deref(), params.sysroot.as_deref())?;
    open(request, Source { origin: Origin::Core(core), description: params.description })
}

pub fn pause(request: &Request, params: PauseParams) -> Result<Done, Error> {
    // The client's pause takes over from this one. With no heap to be had, any moment will do.
    let _between_collections = params.between_collections.then(|| request.pause_heap(None));
    request.job.check()?;
    request.engine(|engine, owner| engine.pause(owner)).map(|()| Done {})
}

pub fn resume(request: &Request, _: Empty) -> Result<Done, Error> {
    request.peer.own_pause.take();
    request.engine(|engine, owner| engine.resume(owner)).map(|()| Done {})
}

pub fn pauses(request: &Request, _: Empty) -> Result<Pauses, Error> {
    request.peer.engine(|engine, owner| Ok(Pauses { held: engine.pauses_of(owner) }))
}

pub fn detach(request: &Request, _: Empty) -> Result<Done, Error> {
    request.engine(|engine, _| {
        if !engine.cancel_launch() {
            engine.last_target()?;
        }
        engine.detach();
        Ok(Done {})
    })
}

pub fn stop_at(request: &Request, StopAtParams { phases }: StopAtParams) -> Result<Done, Error> {
    if phases.contains(&Phase::Starting) {
        return Err(invalid_params("a target never enters \"starting\": name analyzing, reclaiming or mutating"));
    }
    request.engine(move |engine, owner| {
        let scope = engine.scope(owner)?;
        if phases.is_empty() {
            scope.client.stop_at.clear();
            scope.attached.note_release();
            return Ok(Done {});
        }
        scope.attached.check_follow()?;
        let cycle = engine.stop_all(owner)?.cycle.clone()?;
        let scope = engine.scope(owner)?;
        scope.attached.start_announcing(cycle);
        let before = std::mem::replace(&mut scope.client.stop_at, phases);
        if let Err(error) = engine.arm() {
            engine.scope(owner)?.client.stop_at = before;
            return Err(error);
        }
        Ok(Done {})
    })
}

pub fn backtrace(request: &Request, ThreadParams { thread: id }: ThreadParams) -> Result<Backtrace, Error> {
    if let Some(recorded) = crate::heap_file::backtrace(request, id)? {
        return Ok(recorded);
    }
    let pause = request.pause()?;
    let missing = || Error::new(ErrorKind::NoSuchThread, format!("there is no thread {id}: see target.threads"));
    let thread = pause.snapshot.threads().iter().find(|thread| thread.id.0 == id).ok_or_else(missing)?;
    let state = pause.state();
    let backtrace = state.backtrace(thread);
    pause.finish()?;
    Ok(backtrace())
}

pub fn read_memory(request: &Request, params: ReadMemoryParams) -> Result<MemoryBytes, Error> {
    within(limits::READ_BYTES, params.length, "bytes")?;
    // The bytes, their digits, and the response.
    check_limits(5 * params.length as usize)?;
    let read = |memory: &dyn Target| Ok(memory.bytes(params.address, params.length as usize)?);
    let bytes = match params.gc {
        Some(gc) => request.with_heap(Some(gc), |pause| read(&*pause.snapshot))?.answer,
        None => read(&*request.attachment()?.target)?,
    };
    Ok(MemoryBytes { hex: hex::encode(bytes) })
}
