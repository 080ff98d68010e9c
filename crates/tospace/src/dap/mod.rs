//! `tospace dap`: the Debug Adapter Protocol on stdio, over the method table.

mod breakpoints;
mod console;
mod lifecycle;
mod variables;
mod wire;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use tospace_protocol::*;

use self::breakpoints::Breakpoints;
use self::variables::Nodes;
use self::wire::{Request, Wire};
use crate::commands::Command;
use crate::commands::process::call_by_name;
use crate::context::{Context, Frontend, Result, Wake};
use crate::events::{Event, stop_cause};
use crate::object_arg::ObjectArg;
use crate::target::invalid;
use crate::text::{Safe, Text};

/// Speak the Debug Adapter Protocol on stdio, for VS Code, Neovim, Emacs and other editors
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tospace dap")]
pub struct Dap {}

impl Command for Dap {
    fn run(self, cx: &mut Context) -> Result {
        let (wire, requests) = Wire::open()?;
        (cx.frontend, cx.json, cx.screen) = (Frontend::Console, false, Box::new(wire.clone()));
        let mut adapter = Adapter {
            cx,
            wire,
            session: Default::default(),
            nodes: Default::default(),
            breakpoints: Default::default(),
        };
        while !adapter.cx.quitting {
            match adapter.cx.wait_for(&requests)? {
                Wake::Input(Some(request)) => adapter.serve(request),
                Wake::Input(None) => break,
                Wake::Notice(notice) => adapter.announce(&notice),
                Wake::Signal => {}
            }
        }
        adapter.cx.faults = false;
        adapter.end(None)
    }
}

struct Adapter<'a> {
    cx: &'a mut Context,
    wire: Wire,
    session: lifecycle::Session,
    nodes: Nodes,
    breakpoints: Breakpoints,
}

/// Declares the arguments of requests. Members that tospace has no use for are ignored.
macro_rules! arguments {
    ($($item:item)*) => {$(
        #[derive(Default, serde::Deserialize)]
        #[serde(rename_all = "camelCase")]
        $item
    )*};
}
use arguments;

fn parse<T: DeserializeOwned>(arguments: &Map<String, Value>) -> Result<T> {
    T::deserialize(arguments).map_err(|error| invalid(format!("bad arguments: {error}")))
}

arguments! {
    struct StackArguments {
        thread_id: u32,
        start_frame: Option<usize>,
        levels: Option<usize>,
    }

    struct MemoryArguments {
        memory_reference: String,
        offset: Option<i64>,
        count: u64,
    }
}

impl Adapter<'_> {
    fn serve(&mut self, mut request: Request) {
        let arguments = request.arguments.take().unwrap_or_default();
        let outcome = self.wire.begin(&request).and_then(|()| self.answer(&request.command, arguments));
        self.wire.respond(&request, outcome);
        if request.command == "initialize" {
            self.wire.event("initialized", json!({}));
        }
        while let Some(notice) = self.cx.next_notice() {
            self.announce(&notice);
        }
        self.show_run_state(&request.command);
    }

    fn answer(&mut self, command: &str, arguments: Map<String, Value>) -> Result<Value> {
        let done = |()| json!({});
        match command {
            "initialize" => Ok(self.initialize(parse(&arguments)?)),
            "attach" | "launch" => self.start(command, parse(&arguments)?).map(done),
            "configurationDone" => self.configured().map(done),
            "disconnect" => self.end(arguments.get("terminateDebuggee").and_then(Value::as_bool)).map(done),
            "pause" => self.pause(arguments.get("threadId").and_then(Value::as_u64)).map(done),
            "continue" => self.resume(),
            "threads" => self.threads(),
            "stackTrace" => self.stack_trace(parse(&arguments)?),
            "scopes" => Ok(self.scopes()),
            "variables" => self.variables(parse(&arguments)?),
            "evaluate" => self.evaluate(parse(&arguments)?),
            "completions" => Ok(self.completions(parse(&arguments)?)),
            "readMemory" => self.read_memory(parse(&arguments)?),
            "setBreakpoints" | "setFunctionBreakpoints" => Ok(breakpoints::decline(&arguments)),
            "setExceptionBreakpoints" => self.set_phases(parse(&arguments)?),
            "dataBreakpointInfo" => Ok(self.data_breakpoint_info(parse(&arguments)?)),
            "setDataBreakpoints" => Ok(self.set_data_breakpoints(parse(&arguments)?)),
            "cancel" => Ok(json!({})),
            "next" | "stepIn" | "stepOut" => {
                Err(Error::new(ErrorKind::Unsupported, "tospace does not step: continue to a collection or a write"))
            }
            method if methods::NAMES.contains(&method) => call_by_name(self.cx, method, arguments)?.get(),
            _ => Err(Error::new(ErrorKind::UnknownMethod, format!("tospace has no request `{command}`"))),
        }
    }

    fn announce(&mut self, notice: &Notice) {
        let (Some(event), mut text) = (Event::of(notice), Text::new(false)) else { return };
        event.lay_out(&mut text, &self.cx.names);
        self.wire.output("console", &text.finish());
        match event {
            Event::Collected(collected) => self.invalidate(&collected),
            Event::Stopped(stopped) => {
                let (reason, description) = match stopped.reason {
                    StopReason::Phase => ("exception", "Paused in a collection"),
                    StopReason::Watch => ("data breakpoint", "Paused on a write"),
                };
                let hit = stopped.watch.as_ref().map(|watch| self.breakpoints.ids_of(watch));
                let text = stop_cause(&self.cx.names, &stopped);
                let details = json!({ "description": description, "text": text, "hitBreakpointIds": hit });
                self.stopped(reason, Some(stopped.thread.into()), details);
            }
            Event::WatchEnded(ended) => self.watch_ended(&ended),
            Event::Exited(Exited { status, signal, .. }) => {
                if let Some(code) = status.or(signal.map(|number| 128 + number)) {
                    self.wire.event("exited", json!({ "exitCode": code }));
                }
                self.wire.event("terminated", json!({}));
            }
        }
    }

    fn threads(&mut self) -> Result<Value> {
        let is_there = self.cx.target.is_some() && !self.cx.has_exited;
        let found = if is_there {
            self.cx.call::<methods::TargetThreads>(ThreadsParams { detail: ThreadDetail::Names })?.threads
        } else {
            Vec::new()
        };
        let threads: Vec<_> =
            found.iter().map(|it| json!({ "id": it.id, "name": Safe(&it.name).to_string() })).collect();
        Ok(json!({ "threads": threads }))
    }

    fn stack_trace(&mut self, arguments: StackArguments) -> Result<Value> {
        let mut frames = self.cx.call::<methods::TargetBacktrace>(ThreadParams { thread: arguments.thread_id })?.frames;
        // An editor shows scopes only under a frame.
        if frames.is_empty() {
            frames.push(Frame::default());
        }
        let levels = arguments.levels.filter(|&levels| levels > 0).unwrap_or(usize::MAX);
        let Editor { lines_start_at1, columns_start_at1, .. } = self.session.editor;
        let describe = |frame: &Frame| {
            let file =
                frame.file.as_deref().map(std::path::Path::new).filter(|file| file.is_absolute() && file.is_file());
            let line = file.and(frame.line).map(|line| line.saturating_sub((lines_start_at1 == Some(false)).into()));
            json!({
                "id": self.nodes.next_id(),
                "name": Safe(crate::text::frame(&Frame { file: frame.file.clone().filter(|_| file.is_none()), ..frame.clone() })).to_string(),
                "source": file.map(|file| json!({ "name": file.file_name().map(|name| name.to_string_lossy()), "path": file })),
                "line": line.unwrap_or(0),
                "column": u8::from(line.is_some() && columns_start_at1 != Some(false)),
                "instructionPointerReference": frame.pc,
            })
        };
        let page: Vec<_> = frames.iter().skip(arguments.start_frame.unwrap_or(0)).take(levels).map(describe).collect();
        Ok(json!({ "stackFrames": page, "totalFrames": frames.len() }))
    }

    /// Gives the bytes up to the first page that cannot be read.
    fn read_memory(&mut self, arguments: MemoryArguments) -> Result<Value> {
        const PAGE: u64 = 4096;
        let ObjectArg::Address(base, _) = arguments.memory_reference.parse().map_err(invalid)? else {
            return Err(invalid("a memory reference is an address, such as 0x7f3a1c000010"));
        };
        let start = base.offset(arguments.offset.unwrap_or(0));
        let (mut bytes, mut step, mut unreadable) = (Vec::new(), arguments.count, None);
        while (bytes.len() as u64) < arguments.count && unreadable.is_none() {
            let (address, left) = (start + bytes.len() as u64, arguments.count - bytes.len() as u64);
            let in_page = left.min(PAGE - address.0 % PAGE);
            let length = step.clamp(in_page, left);
            match self.cx.call::<methods::MemoryRead>(ReadMemoryParams { address, length, gc: None }) {
                Ok(read) => bytes.extend(hex::decode(read.hex).map_err(invalid)?),
                Err(error) if error.kind != ErrorKind::Unreadable => return Err(error),
                Err(_) if length == in_page => unreadable = Some(in_page),
                Err(_) => step = 0,
            }
        }
        Ok(json!({ "address": start, "data": BASE64_STANDARD.encode(bytes), "unreadableBytes": unreadable }))
    }
}

arguments! {
    /// What the editor said of itself in `initialize`.
    #[derive(Clone, Copy)]
    struct Editor {
        lines_start_at1: Option<bool>,
        columns_start_at1: Option<bool>,
        supports_invalidated_event: Option<bool>,
        supports_memory_event: Option<bool>,
        supports_progress_reporting: Option<bool>,
    }
}
