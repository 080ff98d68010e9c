//! `tospace demo`: a prompt's session on the bundled semispace VM, played as it happens.

use std::fs::OpenOptions;
use std::io::{self, BufRead, BufReader, Lines, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Child, ChildStdin, ChildStdout, Stdio};

use tospace_protocol::{Handle, HandlesParams, methods};

use crate::commands::Command;
use crate::context::{Context, Frontend, Result};
use crate::files::cannot;
use crate::prompt::execute;
use crate::text::{BOLD, DIM, GOOD};

const EXECUTABLE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/semispace"));
const DESCRIPTION: &str = include_str!("../demo-vm/semispace.tospace.toml");

/// Start the bundled semispace VM, and follow objects through a collection in it
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tospace demo")]
pub struct Demo {}

impl Command for Demo {
    fn run(self, cx: &mut Context) -> Result {
        let folder = tempfile::tempdir().map_err(cannot("make a temporary folder"))?;
        let doing = format!("run the demo's VM in {} (TMPDIR names another folder)", folder.path().display());
        let vm = Vm::start(folder.path()).map_err(cannot(doing))?;
        std::env::set_current_dir(folder.path()).map_err(cannot("enter the temporary folder"))?;
        cx.frontend = Frontend::Prompt;
        let mut show = Show { cx, vm };
        let outcome = show.play();
        outcome.and(show.cx.close())
    }
}

struct Show<'a> {
    cx: &'a mut Context,
    vm: Vm,
}

impl Show<'_> {
    fn play(&mut self) -> Result {
        self.heading("1. A small VM with a copying collector makes two objects. tospace attaches, and holds both.")?;
        self.vm(r#"order = node(1001, nil, "two coffees"); receipt = pair(order, 7.5)"#)?;
        self.tospace(&format!("attach {}", self.vm.child.id()))?;
        self.tospace("hold --root order")?;
        self.tospace("hold --root receipt")?;
        let old = self.address_of(self.cx.names.handle(1)?)?;

        self.heading("2. The receipt is dropped. In mid-collection, the order is in to-space beside its forwarder.")?;
        self.vm("receipt = nil; slow_gc()")?;
        self.tospace("pause")?;
        self.tospace("held")?;
        self.tospace(&format!("status {old} $1"))?;
        self.tospace("resume")?;

        self.heading("3. The collection ends. The order has moved, as the VM confirms, and the receipt is dead.")?;
        self.vm("")?;
        self.vm("address(order)")?;
        self.tospace("held")?;
        self.tospace("show $1")?;
        self.tospace(&format!("status {old}"))?;

        self.heading("4. The session's statistics.")?;
        self.tospace("stats")?;

        self.heading("5. Native memory, before and after the VM builds a long list.")?;
        self.tospace("native baseline before.json")?;
        self.vm("orders = list(100000)")?;
        self.tospace("native diff before.json")?;

        self.heading("Next: `tospace info PID` on a JVM or an OCaml program of your own, or `tospace --help`.")
    }

    fn heading(&mut self, heading: &str) -> Result {
        let is_first = self.cx.target.is_none();
        self.cx.say(|text| {
            if !is_first {
                text.blank();
            }
            text.styled(BOLD, heading);
        })
    }

    fn tospace(&mut self, line: &str) -> Result {
        self.cx.say(|text| text.styled(GOOD, format_args!("tospace> {line}")))?;
        execute(self.cx, line)
    }

    fn vm(&mut self, line: &str) -> Result {
        let answer = self.vm.ask(line).map_err(cannot("talk to the demo's VM"))?;
        self.cx.say(|text| {
            text.styled(DIM, format_args!("vm> {}", if line.is_empty() { "(Enter)" } else { line }));
            if answer != "ok" {
                text.line(answer);
            }
        })
    }

    fn address_of(&mut self, handle: Handle) -> Result<tospace_protocol::Address> {
        let held = self.cx.call::<methods::RefGet>(HandlesParams { handles: vec![handle] })?;
        Ok(held.refs.first().and_then(|it| it.address).unwrap_or_default())
    }
}

/// It is killed when dropped, and ends with its input if tospace is.
struct Vm {
    child: Child,
    input: ChildStdin,
    output: Lines<BufReader<ChildStdout>>,
}

impl Vm {
    fn start(folder: &Path) -> io::Result<Self> {
        let path = folder.join("semispace");
        OpenOptions::new().write(true).create_new(true).mode(0o700).open(&path)?.write_all(EXECUTABLE)?;
        std::fs::write(folder.join("semispace.tospace.toml"), DESCRIPTION)?;
        // In a group of its own, so that Ctrl-C reaches tospace alone.
        let mut command = process::Command::new(path);
        tospace_target::own_memory::restore_oom_score(&mut command);
        let mut child = command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        let mut vm = Self { child, input, output: BufReader::new(output).lines() };
        vm.line().map(|_ready| vm)
    }

    fn line(&mut self) -> io::Result<String> {
        self.output.next().unwrap_or_else(|| Err(io::Error::other("it has exited")))
    }

    fn ask(&mut self, line: &str) -> io::Result<String> {
        writeln!(self.input, "{line}")?;
        self.line()
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
