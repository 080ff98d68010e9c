//! A child process that takes orders and answers by lines.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, channel};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::{PATIENCE, awaits_input, eventually, is_suspended};

/// It is killed when dropped.
pub struct Subject {
    child: Child,
    lines: Receiver<String>,
}

impl Subject {
    pub fn spawn(command: &mut Command) -> Self {
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = child.unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let output = BufReader::new(child.stdout.take().unwrap());
        let (sender, lines) = channel();
        std::thread::spawn(move || output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Self { child, lines }
    }

    /// Spawns, and waits for a line that starts with `ready`.
    pub fn ready(command: &mut Command) -> Self {
        let mut subject = Self::spawn(command);
        subject.skip_to("ready");
        subject
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// The process id, as a command-line argument.
    pub fn arg(&self) -> String {
        self.pid().to_string()
    }

    /// Stops it with a signal once it waits for a command. It prints its answer to the last one before that.
    pub fn suspend_when_idle(&self) {
        eventually("a wait for input", || awaits_input(self.pid()).then_some(()));
        self.signal(Signal::SIGSTOP);
        eventually("the stop", || is_suspended(self.pid()).then_some(()));
    }

    pub fn send(&mut self, line: &str) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{line}").expect("the subject is gone");
    }

    #[track_caller]
    pub fn line(&mut self) -> String {
        self.lines.recv_timeout(PATIENCE).expect("the subject printed no line")
    }

    /// The next line that starts with `prefix`.
    #[track_caller]
    pub fn skip_to(&mut self, prefix: &str) -> String {
        loop {
            let line = self.line();
            if line.starts_with(prefix) {
                return line;
            }
        }
    }

    /// Sends a line, and gives the next one printed.
    #[track_caller]
    pub fn ask(&mut self, line: &str) -> String {
        self.send(line);
        self.line()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Closes its input, and waits for it to end. Gives the lines not yet read, too.
    pub fn finish(mut self) -> (ExitStatus, Vec<String>) {
        self.child.stdin = None;
        let status = eventually("the subject to exit", || self.child.try_wait().unwrap());
        (status, std::iter::from_fn(|| self.lines.recv_timeout(PATIENCE).ok()).collect())
    }
}

impl Drop for Subject {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        // A killed JVM leaves its socket, which keeps jcmd from another user's JVM that later gets the same id.
        let _ = std::fs::remove_file(format!("/tmp/.java_pid{}", self.pid()));
    }
}
