//! What a thread's seccomp filters do to a system call that tospace would have it make.
//!
//! Only a tracer with `CAP_SYS_ADMIN` and no filter of its own can read one. Nothing shows that two filters that cannot
//! be read are the same, unless tospace launched the program and it has added none.

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_RET, BPF_W,
    c_long, sock_filter,
};
use nix::errno::Errno;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use rustc_hash::FxHashSet;

use super::{Result, Tracer, ptrace};
use crate::arch::AUDIT_ARCHITECTURE;
use crate::process::Status;
use crate::{ProcessError, ThreadId};

const GET_FILTER: libc::c_uint = 0x420c;
/// The calls that strict mode allows.
const STRICT: [c_long; 4] = [libc::SYS_read, libc::SYS_write, libc::SYS_exit, libc::SYS_rt_sigreturn];

/// What a filter may do to a call, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Seccomp {
    Allows,
    /// The call may return an error number, or even zero, without being made.
    Fails,
    /// The filter cannot be read.
    Unknown,
    /// It may kill the caller, signal it, or hand the call to a supervisor.
    Kills,
}

impl Seccomp {
    /// Completes "because …".
    pub fn reason(self) -> &'static str {
        match self {
            Self::Allows => "the target's seccomp filter allows the system calls that it takes",
            Self::Fails => "the target's seccomp filter denies a system call that it takes",
            Self::Unknown => {
                "the target has a seccomp filter that tospace cannot read, and that may kill it for a system call: run \
                 tospace as root outside the container, or pass --trust-seccomp if you know that the filter does not"
            }
            Self::Kills => "the target's seccomp filter may kill it for a system call that it takes",
        }
    }

    pub(super) fn require(self, action: &'static str) -> Result<()> {
        if self == Self::Allows { Ok(()) } else { Err(ProcessError::Seccomp { action, answer: self }) }
    }
}

/// Which filters that cannot be read are taken to allow our calls.
#[derive(Default)]
pub(super) struct Policy {
    trusts_all: bool,
    /// How many filters a launched child got from tospace, which runs under them too.
    inherited: Option<u32>,
}

impl Policy {
    pub fn inherit(&mut self) {
        // The field came with Linux 5.9.
        self.inherited = Status::of("thread-self").ok().and_then(|ours| ours.numbers("Seccomp_filters").next());
    }
}

/// A thread's filters at one moment.
pub(super) enum Filters {
    Programs(Vec<Vec<sock_filter>>),
    Strict,
    Unreadable { is_trusted: bool },
}

impl Filters {
    /// The thread must be stopped.
    pub fn of(thread: ThreadId, status: &Status, policy: &Policy) -> Self {
        match status.number("Seccomp") {
            libc::SECCOMP_MODE_DISABLED => Self::Programs(Vec::new()),
            libc::SECCOMP_MODE_STRICT => Self::Strict,
            _ => read_programs(thread).map(Self::Programs).unwrap_or_else(|_| Self::Unreadable {
                is_trusted: policy.trusts_all || policy.inherited == Some(status.number("Seccomp_filters")),
            }),
        }
    }

    fn read(thread: ThreadId, policy: &Policy) -> Self {
        Status::of(thread).map_or(Self::Unreadable { is_trusted: false }, |status| Self::of(thread, &status, policy))
    }

    fn judge_all(&self, calls: &[c_long]) -> Seccomp {
        calls.iter().map(|&call| self.judge(call, [None; 6])).max().unwrap_or(Seccomp::Allows)
    }

    /// The worst that can happen to a call. An argument that is `None` may be anything.
    pub fn judge(&self, call: c_long, arguments: [Option<u64>; 6]) -> Seccomp {
        match self {
            Self::Programs(all) => all.iter().map(|it| evaluate(it, call, arguments)).max().unwrap_or(Seccomp::Allows),
            Self::Strict if STRICT.contains(&call) => Seccomp::Allows,
            Self::Strict => Seccomp::Kills,
            Self::Unreadable { is_trusted: true } => Seccomp::Allows,
            Self::Unreadable { is_trusted: false } => Seccomp::Unknown,
        }
    }
}

impl Tracer {
    /// The worst that a stopped thread's filters can do to these calls, whatever their arguments. The program may add
    /// a filter at any time, so the answer holds only while the thread stays stopped.
    pub fn seccomp(&self, thread: ThreadId, calls: &[c_long]) -> Seccomp {
        self.filters(thread).judge_all(calls)
    }

    /// The same with no filter taken on trust.
    pub(crate) fn proven_seccomp(&self, thread: ThreadId, calls: &[c_long]) -> Seccomp {
        Filters::read(thread, &Policy::default()).judge_all(calls)
    }

    /// True if a stopped thread is known to survive these system calls, though they may fail.
    pub fn survives(&self, thread: ThreadId, calls: &[c_long]) -> bool {
        self.seccomp(thread, calls) <= Seccomp::Fails
    }

    /// True if a thread, which may be running, has a filter that tospace could not read and does not trust.
    pub(super) fn has_unknown_filter(&self, thread: ThreadId) -> bool {
        const CAP_SYS_ADMIN: u64 = 1 << 21;
        let has_filter = |status: &Status| matches!(status.number("Seccomp"), libc::SECCOMP_MODE_FILTER);
        let can_read =
            Status::of("thread-self").is_ok_and(|it| !has_filter(&it) && it.mask("CapEff") & CAP_SYS_ADMIN != 0);
        !can_read && !self.seccomp.trusts_all && Status::of(thread).is_ok_and(|it| has_filter(&it))
    }

    /// Takes the user's word that filters that cannot be read allow our calls. Gives the setting that it replaces.
    pub fn trust_seccomp(&mut self, trusts: bool) -> bool {
        std::mem::replace(&mut self.seccomp.trusts_all, trusts)
    }

    pub(super) fn filters(&self, thread: ThreadId) -> Filters {
        Filters::read(thread, &self.seccomp)
    }

    /// Refuses `action` unless the thread may make these calls.
    pub(super) fn require_syscalls(&self, thread: ThreadId, calls: &[c_long], action: &'static str) -> Result<()> {
        self.seccomp(thread, calls).require(action)
    }
}

fn read_programs(thread: ThreadId) -> nix::Result<Vec<Vec<sock_filter>>> {
    let mut programs = Vec::new();
    loop {
        let mut program = vec![sock_filter { code: 0, jt: 0, jf: 0, k: 0 }; libc::BPF_MAXINSNS as usize];
        // SAFETY: the kernel writes one filter, and accepts none that is longer than this.
        match unsafe { ptrace::raw(GET_FILTER, thread, programs.len(), program.as_mut_ptr() as usize) } {
            Ok(length) => program.truncate(length),
            Err(Errno::ENOENT) => return Ok(programs),
            Err(errno) => return Err(errno),
        }
        programs.push(program);
    }
}

/// Follows every path that a call could take. The accumulator is `None` where it is not known.
fn evaluate(program: &[sock_filter], call: c_long, arguments: [Option<u64>; 6]) -> Seccomp {
    // A word of `struct seccomp_data`.
    let load = |offset: u32| match offset {
        0 => Some(call as u32),
        4 => Some(AUDIT_ARCHITECTURE),
        16..64 => arguments[offset as usize / 8 - 2].map(|argument| (argument >> (offset % 8 * 8)) as u32),
        _ => None,
    };
    let (mut waiting, mut seen, mut worst) = (vec![(0, None)], FxHashSet::default(), Seccomp::Allows);
    while let Some((at, value)) = waiting.pop() {
        let Some(&sock_filter { code, jt, jf, k }) = program.get(at) else { return Seccomp::Kills };
        let (code, next) = (u32::from(code), at + 1);
        let mut go = |to: usize, value: Option<u32>| waiting.extend(seen.insert((to, value)).then_some((to, value)));
        match code & 7 {
            BPF_RET => match (code == BPF_RET | BPF_K).then_some(k & libc::SECCOMP_RET_ACTION_FULL) {
                Some(libc::SECCOMP_RET_ALLOW | libc::SECCOMP_RET_LOG) => {}
                Some(libc::SECCOMP_RET_ERRNO) => worst = Seccomp::Fails,
                _ => return Seccomp::Kills,
            },
            BPF_JMP if code == BPF_JMP | BPF_JA => go(next + k as usize, value),
            BPF_JMP => {
                let is_taken = value.and_then(|value| match code & !BPF_JMP {
                    BPF_JEQ => Some(value == k),
                    BPF_JGT => Some(value > k),
                    BPF_JGE => Some(value >= k),
                    BPF_JSET => Some(value & k != 0),
                    _ => None,
                });
                let branches = [(true, jt), (false, jf)].into_iter().filter(|(branch, _)| is_taken != Some(!branch));
                branches.for_each(|(_, distance)| go(next + usize::from(distance), value));
            }
            _ if code == BPF_LD | BPF_W | BPF_ABS => go(next, load(k)),
            _ if code == BPF_ALU | BPF_AND | BPF_K => go(next, value.map(|value| value & k)),
            _ => go(next, None),
        }
    }
    worst
}

/// Whether tospace's own filter, if it has one, lets it survive `attempt`. That is tried in a child, so it may only
/// make system calls.
pub(super) fn own_filter_spares(attempt: impl FnOnce()) -> bool {
    if !Status::is_confined() {
        return true;
    }
    // SAFETY: the child only makes system calls.
    match unsafe { fork() } {
        Ok(ForkResult::Child) => {
            // A kill must leave no core.
            let _ = nix::sys::prctl::set_dumpable(false);
            attempt();
            // SAFETY: it runs none of the parent's exit handlers.
            unsafe { libc::_exit(0) }
        }
        Ok(ForkResult::Parent { child }) => loop {
            match waitpid(child, None) {
                Err(Errno::EINTR) => {}
                // With SIGCHLD ignored there is no status.
                status => return matches!(status, Ok(WaitStatus::Exited(..))),
            }
        },
        Err(_) => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_on_an_argument_is_decided_only_when_that_is_known() {
        let rule = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
        let no_executable_mappings = [
            rule(BPF_LD | BPF_ABS, 0, 0),
            rule(BPF_JMP | BPF_JEQ, libc::SYS_mmap as u32, 4),
            rule(BPF_LD | BPF_ABS, 32, 0),
            rule(BPF_ALU | BPF_AND, libc::PROT_EXEC as u32, 0),
            rule(BPF_JMP | BPF_JEQ, libc::PROT_EXEC as u32, 1),
            rule(BPF_RET, libc::SECCOMP_RET_KILL_PROCESS, 0),
            rule(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
        ];
        let judge = |call, access| evaluate(&no_executable_mappings, call, [None, None, access, None, None, None]);
        assert_eq!([judge(libc::SYS_mmap, Some(3)), judge(libc::SYS_read, None)], [Seccomp::Allows; 2]);
        assert_eq!([judge(libc::SYS_mmap, Some(5)), judge(libc::SYS_mmap, None)], [Seccomp::Kills; 2]);
    }
}
