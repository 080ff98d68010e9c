//! The subject `test-vms/cores/corpse.c`, and ways to ask about it.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tospace_testkit::*;

/// A copy of the subject, running in a folder of its own whose name has a space.
pub struct Corpse {
    pub subject: Subject,
    pub facts: Facts,
    pub executable: PathBuf,
    pub folder: PathBuf,
    _scratch: TempDir,
}

/// The addresses and thread ids that the subject printed, by name.
pub type Facts = HashMap<String, u64>;

pub fn build(flags: &[&str]) -> PathBuf {
    cc("test-vms/cores/corpse.c", flags)
}

/// Copies in another process. A thread of this one could fork while the file is open, and keep it from being run.
pub fn install(from: &Path, to: &Path) {
    output_of(Command::new("install").arg("-D").arg(from).arg(to));
}

impl Corpse {
    pub fn start() -> Self {
        Self::start_with(&[], &[], |_| ())
    }

    /// `prepare` may change the executable before it runs.
    pub fn start_with(flags: &[&str], args: &[&str], prepare: impl FnOnce(&Path)) -> Self {
        let scratch = tempdir().unwrap();
        let folder = scratch.path().join("two words");
        let executable = folder.join("the corpse");
        install(&build(flags), &executable);
        prepare(&executable);
        let mut subject = Subject::spawn(&mut dumpable(Command::new(&executable).args(args), &folder));
        let lines = std::iter::repeat_with(|| subject.line());
        let facts =
            lines.map_while(|line| line.split_once(' ').map(|(name, value)| (name.into(), unhex(value)))).collect();
        let corpse = Self { subject, facts, executable, folder, _scratch: scratch };
        corpse.set_filter("0x33");
        corpse
    }

    /// Chooses the kinds of mapping that a core holds. The kernel's default is 0x33.
    pub fn set_filter(&self, filter: &str) {
        fs::write(format!("/proc/{}/coredump_filter", self.subject.pid()), filter).unwrap();
    }

    pub fn dump(&self) -> PathBuf {
        dump(self.subject.arg(), &self.folder.join("dump"))
    }
}

pub fn dump(target: impl AsRef<std::ffi::OsStr>, path: &Path) -> PathBuf {
    let result = run(["dump".as_ref(), target.as_ref(), path.as_ref(), "--json".as_ref()]).json();
    assert_eq!(result["complete"], true);
    assert_eq!(result["bytes"], path.metadata().unwrap().len());
    path.into()
}

pub fn open(core: &Path) -> Server {
    open_with(json!({ "path": core }))
}

pub fn open_with(params: Value) -> Server {
    let mut server = Server::start();
    assert_eq!(server.call("target.openCore", params)["live"], false);
    server
}

/// `None` if the bytes are refused as unreadable.
pub fn read(server: &mut Server, address: u64, length: usize) -> Option<Vec<u8>> {
    let result = server.try_call("memory.read", json!({ "address": hex(address), "length": length }));
    let result = result.map_err(|error| assert_eq!(error.kind, "unreadable", "{error:?}")).ok()?;
    let digits = result["hex"].as_str().unwrap();
    Some((0..length).map(|at| u8::from_str_radix(&digits[2 * at..][..2], 16).unwrap()).collect())
}

#[track_caller]
pub fn assert_holds(server: &mut Server, address: u64, expected: impl AsRef<[u8]>) {
    assert_eq!(read(server, address, expected.as_ref().len()).as_deref(), Some(expected.as_ref()));
}

/// What gdb prints for `commands`.
pub fn gdb(executable: &Path, core: &Path, commands: &[&str]) -> String {
    let mut gdb = Command::new("gdb");
    gdb.args(["-q", "-nx", "-batch", "-iex", "set debug-file-directory /nowhere"]).arg(executable).arg(core);
    output_of(gdb.args(commands.iter().flat_map(|command| ["-ex", command])))
}
