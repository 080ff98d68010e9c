//! Starting, stopping and ending a debug session.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use tospace_protocol::*;

use super::{Adapter, Editor, arguments, breakpoints};
use crate::commands::heap::headline;
use crate::context::Result;
use crate::target::{CoreFiles, TargetArgs, invalid};
use crate::text::Safe;

#[derive(Default)]
pub struct Session {
    pub editor: Editor,
    is_configured: bool,
    /// Whether the program was launched, once there is one.
    launched: Option<bool>,
    stop_on_entry: bool,
    /// Whether the editor has been told that the target stands still.
    shown_stopped: bool,
    /// The thread that the editor asked to pause.
    focus: Option<u64>,
}

arguments! {
    /// An editor's launch configuration.
    pub struct Configuration {
        /// A number, or a string as process pickers and input boxes give it.
        #[serde(alias = "processId")]
        pid: Option<Value>,
        #[serde(alias = "coreFile")]
        core: Option<String>,
        socket: Option<String>,
        program: Option<PathBuf>,
        #[serde(default)]
        args: Vec<String>,
        #[serde(default)]
        env: BTreeMap<String, String>,
        cwd: Option<PathBuf>,
        description: Option<PathBuf>,
        executable: Option<PathBuf>,
        sysroot: Option<PathBuf>,
        max_pause_ms: Option<u64>,
        #[serde(default)]
        stop_on_entry: bool,
    }
}

impl Adapter<'_> {
    pub(super) fn initialize(&mut self, editor: Editor) -> Value {
        self.session.editor = editor;
        self.wire.report_progress(editor.supports_progress_reporting == Some(true));
        json!({
            "supportsConfigurationDoneRequest": true,
            "supportsDelayedStackTraceLoading": true,
            "supportsCompletionsRequest": true,
            "supportsReadMemoryRequest": true,
            "supportsDataBreakpoints": true,
            "supportsCancelRequest": true,
            "supportTerminateDebuggee": true,
            "completionTriggerCharacters": [" ", "-", "$"],
            "exceptionBreakpointFilters": breakpoints::filters(),
        })
    }

    pub(super) fn start(&mut self, request: &str, configuration: Configuration) -> Result {
        let Configuration { pid, core, socket, program, args, env, cwd, description, executable, sysroot, .. } =
            configuration;
        let pid = pid.map(|pid| pid.as_str().map_or_else(|| pid.to_string(), String::from));
        let target = pid.or(core).or(socket);
        let is_launch = target.is_none();
        match program {
            Some(program) if is_launch && request == "launch" => {
                self.cx.launch(LaunchParams { program, args, env, cwd, description, track: None })?;
            }
            _ if is_launch => return Err(invalid("give `program` to launch, or `pid`, `core` or `socket` to attach")),
            _ => {
                let max_pause = configuration.max_pause_ms.map(Duration::from_millis);
                self.cx.open(&TargetArgs {
                    target,
                    description,
                    core_files: CoreFiles { executable, sysroot },
                    max_pause,
                    trust_seccomp: false,
                })?;
            }
        }
        let target = crate::commands::heap::target_info(self.cx)?;
        (self.session.launched, self.session.stop_on_entry) = (Some(is_launch), configuration.stop_on_entry);
        self.wire.output(
            "console",
            &format!("{}\n`help` in the debug console lists the commands\n", Safe(headline(&target))),
        );
        self.apply_phases_quietly();
        self.run_when_ready()
    }

    pub(super) fn configured(&mut self) -> Result {
        self.session.is_configured = true;
        self.run_when_ready()
    }

    /// Editors send the launch and the end of configuration in either order.
    fn is_ready(&self) -> bool {
        self.session.is_configured && self.session.launched.is_some()
    }

    fn run_when_ready(&mut self) -> Result {
        match (self.is_ready(), self.session.stop_on_entry) {
            (true, true) => self.pause(None),
            (true, false) if self.session.launched == Some(true) => self.cx.resume(),
            _ => Ok(()),
        }
    }

    pub(super) fn pause(&mut self, thread: Option<u64>) -> Result {
        (self.session.focus, self.session.is_configured) = (thread, true);
        if self.cx.is_paused() { Ok(()) } else { self.cx.pause() }
    }

    pub(super) fn resume(&mut self) -> Result<Value> {
        crate::commands::follow::require_live(self.cx)?;
        self.cx.resume()?;
        self.running();
        Ok(json!({ "allThreadsContinued": true }))
    }

    fn running(&mut self) {
        self.session.shown_stopped = false;
        self.nodes.clear();
    }

    /// Tells the editor if a request, perhaps a command in the console, has paused or resumed the target.
    pub(super) fn show_run_state(&mut self, command: &str) {
        let Some(target) = self.cx.target.as_ref().filter(|_| !self.cx.has_exited) else { return };
        let (pid, is_stopped) = (target.pid, self.cx.is_paused() || !target.live);
        // A stop that has just happened is announced with its own reason.
        let is_unannounced = !self.session.shown_stopped && !self.cx.has_unread_stop();
        if is_stopped && is_unannounced && self.session.is_configured {
            let reason = if ["attach", "launch", "configurationDone"].contains(&command) { "entry" } else { "pause" };
            self.stopped(reason, self.session.focus, json!({}));
        } else if !is_stopped && self.session.shown_stopped {
            self.running();
            self.wire.event("continued", json!({ "threadId": pid, "allThreadsContinued": true }));
        }
    }

    pub(super) fn stopped(&mut self, reason: &str, thread: Option<u64>, mut body: Value) {
        let first = || {
            self.cx
                .call::<methods::TargetThreads>(ThreadsParams { detail: ThreadDetail::Names })
                .ok()?
                .threads
                .first()
                .map(|it| it.id.into())
        };
        body["threadId"] = json!(thread.filter(|&id| id > 0).or_else(first));
        body["reason"] = reason.into();
        body["allThreadsStopped"] = true.into();
        self.session.shown_stopped = true;
        self.wire.event("stopped", body);
    }

    /// Only a program that the adapter launched is ever ended, whatever the editor asks.
    pub(super) fn end(&mut self, terminate: Option<bool>) -> Result {
        self.cx.quitting = true;
        self.cx.catch_up();
        let is_ours = self.session.launched.take() == Some(true) && !self.cx.has_exited;
        if let Some(target) = self.cx.target.as_ref().filter(|_| is_ours && terminate != Some(false)) {
            let _ = kill(Pid::from_raw(target.pid as i32), Signal::SIGKILL);
        }
        self.cx.close()
    }
}
