//! Users, namespaces and filters to run in, and what the kernel says of a subject.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::unistd::getuid;
use tospace_testkit::vms::semispace;
use tospace_testkit::{
    Server, Subject, TempDir, binary, cc, eventually, json, output_of, tempdir, thread_statuses, tospace,
    traced_threads,
};

/// `command`, as the last arguments of `wrapper`.
pub fn under<S: AsRef<OsStr>>(wrapper: &[S], command: &Command) -> Command {
    let mut wrapped = Command::new(&wrapper[0]);
    wrapped.args(&wrapper[1..]).arg(command.get_program()).args(command.get_args());
    wrapped
}

pub fn deny() -> PathBuf {
    cc("test-vms/safety/deny.c", &[])
}

pub fn awkward() -> PathBuf {
    cc("test-vms/safety/awkward.c", &[])
}

/// How tospace stops an attached process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stops {
    DebugRegisters,
    /// A seccomp filter on tospace denies `perf_event_open`.
    Stubs,
}

impl Stops {
    pub const BOTH: [Self; 2] = [Self::DebugRegisters, Self::Stubs];

    pub fn tospace(self, args: &[&str]) -> Command {
        match self {
            Self::DebugRegisters => tospace(args),
            Self::Stubs => under(&[deny().as_os_str(), "perf".as_ref()], &tospace(args)),
        }
    }

    pub fn attach(self, subject: &Subject) -> Server {
        let mut server = Server::spawn(&mut self.tospace(&["serve"]));
        server.call("target.attach", json!({ "pid": subject.pid() }));
        server
    }
}

pub fn as_user(id: u32, command: &Command) -> Command {
    under(&["setpriv", &format!("--reuid={id}"), &format!("--regid={id}"), "--clear-groups"], command)
}

/// As the user who runs the tests, or as `nobody` in place of root.
pub fn ordinary(command: &Command) -> Command {
    if getuid().is_root() { as_user(65534, command) } else { under(&["env"], command) }
}

/// Runs a shell script in new namespaces. An ordinary user needs a user namespace to make the others in.
pub fn unshared(flags: &[&str], script: &str, command: &Command) -> Command {
    let own_users = (!getuid().is_root()).then_some("--map-root-user");
    let wrapper = ["unshare"].into_iter().chain(own_users).chain(flags.iter().copied());
    under(&wrapper.chain(["sh", "-ec", script, "sh"]).collect::<Vec<_>>(), command)
}

/// A folder that any user can reach, wherever the checkout is.
pub struct Public(TempDir);

impl Public {
    pub fn new() -> Self {
        let folder = tempdir().unwrap();
        fs::set_permissions(folder.path(), Permissions::from_mode(0o755)).unwrap();
        Self(folder)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// By `cp`, since a file cannot be run while a fork of this process still has it open for writing.
    pub fn copy(&self, file: &Path) -> PathBuf {
        let copy = self.0.path().join(file.file_name().unwrap());
        if !copy.exists() && fs::hard_link(file, &copy).is_err() {
            output_of(Command::new("cp").arg("-rL").arg(file).arg(&copy));
        }
        copy
    }

    pub fn tospace(&self, args: &[&str]) -> Command {
        let mut command = Command::new(self.copy(&binary()));
        command.args(args);
        command
    }

    pub fn semispace(&self) -> Command {
        self.copy(&semispace().description);
        Command::new(self.copy(&semispace().executable))
    }
}

pub fn is_traced(subject: &Subject) -> bool {
    traced_threads(subject.pid()) > 0
}

/// The threads that a tracer has stopped, and all of them.
pub fn held_threads(subject: &Subject) -> (usize, usize) {
    let states = thread_statuses(subject.pid(), "State");
    (states.iter().filter(|state| state.starts_with('t')).count(), states.len())
}

#[track_caller]
pub fn await_release(subject: &Subject) {
    eventually("the subject's release", || (!is_traced(subject)).then_some(()));
}

/// The semispace VM with a hundred nodes in `v`.
pub fn vm_with_nodes() -> Subject {
    let mut vm = semispace().start(&["--debug"]);
    vm.run("v = nodes(100)");
    vm
}

/// Checks a server's handles against the VM's own addresses, over three collections.
#[track_caller]
pub fn follows_nodes(server: &mut Server, vm: &mut Subject) {
    vm.run("v = nodes(20)");
    let spelled = |vm: &mut Subject| vm.ask("addresses(v)").split(' ').map(str::to_owned).collect::<Vec<_>>();
    let handles = server.call("ref.make", json!({ "addresses": spelled(vm) }))["handles"].take();
    vm.run("gc(3)");
    let refs = server.call("ref.get", json!({ "handles": handles }));
    let found: Vec<_> = tospace_testkit::items(&refs["refs"]).iter().map(|it| it["address"].clone()).collect();
    assert_eq!(found, spelled(vm));
}
