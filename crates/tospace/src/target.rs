//! The TARGET argument and its options.

use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;
use std::time::Duration;

use clap::ValueHint;
use tospace_protocol::{AttachParams, Error, ErrorKind, OpenCoreParams};

use crate::files::absolute;

#[derive(clap::Args, Default)]
pub struct TargetArgs {
    /// A process id, a core, a heap file, or the socket of a running `tospace serve`
    #[arg(value_hint = ValueHint::FilePath)]
    pub target: Option<String>,
    /// A TOML description of the target's VM
    #[arg(long, value_name = "FILE", value_parser = absolute, help_heading = HEADING)]
    pub description: Option<PathBuf>,
    #[command(flatten)]
    pub core_files: CoreFiles,
    /// Resume the process and give up if a pause lasts longer, such as 50ms or 2s
    #[arg(long, value_name = "TIME", value_parser = duration, help_heading = HEADING)]
    pub max_pause: Option<Duration>,
    /// Go ahead though the process has a seccomp filter that may forbid the system calls of breakpoints or the recorder
    #[arg(long, help_heading = HEADING)]
    pub trust_seccomp: bool,
}

/// Where the files are that a core refers to.
#[derive(clap::Args, Clone, Default)]
pub struct CoreFiles {
    /// The program that a core came from
    #[arg(long, value_name = "FILE", value_parser = absolute, help_heading = HEADING)]
    pub executable: Option<PathBuf>,
    /// A folder with the files of the machine that a core came from
    #[arg(long, value_name = "DIR", value_parser = absolute, help_heading = HEADING)]
    pub sysroot: Option<PathBuf>,
}

/// Takes cores out of the help of a command that needs a running process.
pub fn live_only(command: clap::Command) -> clap::Command {
    let help = "A process id, or the socket of a running `tospace serve`";
    // Unlike `mut_arg`, this keeps the order of the arguments.
    command.mut_args(|arg| match arg.get_id().as_str() {
        "target" => arg.help(help),
        "executable" | "sysroot" => arg.hide(true),
        _ => arg,
    })
}

const HEADING: &str = "Target options";

pub enum Target {
    Process(AttachParams),
    Core(OpenCoreParams),
    Socket(PathBuf),
}

/// Parses `50ms`, `1.5s`, `10m`, `2h`, `1d`, or a bare number of milliseconds.
pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let units = [("ms", 1e-3), ("s", 1.0), ("m", 60.0), ("min", 60.0), ("h", 3600.0), ("d", 86400.0), ("", 1e-3)];
    let seconds =
        units.iter().find_map(|(unit, scale)| Some(text.strip_suffix(unit)?.trim().parse::<f64>().ok()? * scale));
    seconds.and_then(|it| Duration::try_from_secs_f64(it).ok()).ok_or("write a time such as 50ms, 1.5s, 10m or 2h")
}

pub fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidParams, message)
}

impl TargetArgs {
    /// Tells which kind of target was named, and refuses options that would have no effect on it.
    /// `another_core` says that the command may open a core besides.
    pub fn resolve(&self, another_core: bool) -> Result<Option<Target>, Error> {
        let description = self.description.clone();
        let CoreFiles { executable, sysroot } = self.core_files.clone();
        let for_cores = !another_core && (executable.is_some() || sysroot.is_some());
        let has_options = for_cores || description.is_some() || self.max_pause.is_some();
        let Some(name) = self.target.as_deref() else {
            return if has_options { Err(invalid("target options need a TARGET to apply to")) } else { Ok(None) };
        };
        if let Ok(pid) = name.trim().parse() {
            if for_cores {
                return Err(invalid("--executable and --sysroot are for core files: a process shows its own files"));
            }
            let max_pause_ms = self.max_pause.map(|time| time.as_micros().div_ceil(1000) as u64);
            let trust_seccomp = self.trust_seccomp;
            return Ok(Some(Target::Process(AttachParams { pid, description, max_pause_ms, trust_seccomp })));
        }
        let found = absolute(name).and_then(|path| Ok((path.metadata()?.file_type(), path)));
        let (kind, path) = found.map_err(|error| {
            Error::new(
                ErrorKind::Io,
                format!("{name}: {error}; give a process id, a core, a heap file or a server's socket"),
            )
        })?;
        if !kind.is_socket() {
            return Ok(Some(Target::Core(OpenCoreParams { path, executable, sysroot, description })));
        }
        if has_options {
            return Err(invalid("a server's target is already open: give target options to `tospace serve`"));
        }
        Ok(Some(Target::Socket(path)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_have_units() {
        for (text, millis) in
            [("50", 50), ("50ms", 50), ("1.5s", 1500), ("2 S", 2000), ("5m", 300_000), ("1h", 3_600_000)]
        {
            assert_eq!(duration(text), Ok(Duration::from_millis(millis)));
        }
        for text in ["", "-1", "5y", "nan"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }
}
