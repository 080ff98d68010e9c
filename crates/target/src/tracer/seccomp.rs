//! Whether a seccomp filter could end the target for a system call that tospace makes it run.

use libc::{BPF_ABS, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};
use nix::errno::Errno;
use rustc_hash::FxHashSet;

use super::{Tracer, ptrace};
use crate::ThreadId;
use crate::arch::AUDIT_ARCHITECTURE;
use crate::process::Status;

const GET_FILTER: libc::c_uint = 0x420c;
const MOST_INSTRUCTIONS: usize = 4096;

impl Tracer {
    /// True if a stopped thread is known to survive these system calls, whatever their arguments.
    ///
    /// Only root can read a filter. To anyone else, a thread with as many as tospace has is taken to share them, as two
    /// processes in one container do.
    pub fn survives(&self, thread: ThreadId, calls: &[i64]) -> bool {
        let (Ok(theirs), Ok(ours)) = (Status::of(thread), Status::of("thread-self")) else { return false };
        if theirs.number("Seccomp") != libc::SECCOMP_MODE_FILTER {
            return theirs.number("Seccomp") == 0;
        }
        for index in 0.. {
            let mut filter = vec![sock_filter { code: 0, jt: 0, jf: 0, k: 0 }; MOST_INSTRUCTIONS];
            // SAFETY: the kernel writes one filter, and accepts none that is longer than this.
            match unsafe { ptrace::raw(GET_FILTER, thread, index, filter.as_mut_ptr() as usize) } {
                Ok(length) if calls.iter().any(|&call| may_kill(&filter[..length], call as u32)) => return false,
                Ok(_) => {}
                Err(Errno::ENOENT) => return true,
                Err(_) => break,
            }
        }
        ["Seccomp", "Seccomp_filters"].iter().all(|field| theirs.number(field) == ours.number(field))
    }
}

/// Follows every path that a call could take. The accumulator is unknown where it holds an argument.
fn may_kill(filter: &[sock_filter], call: u32) -> bool {
    let (mut waiting, mut seen) = (vec![(0, None)], FxHashSet::default());
    while let Some((at, value)) = waiting.pop() {
        let Some(&sock_filter { code, jt, jf, k }) = filter.get(at) else { return true };
        let (code, next) = (u32::from(code), at + 1);
        let mut go = |to: usize, value: Option<u32>| waiting.extend(seen.insert((to, value)).then_some((to, value)));
        match code & 7 {
            BPF_RET => {
                let spared = [libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_LOG, libc::SECCOMP_RET_ERRNO];
                if code != BPF_RET | BPF_K || !spared.contains(&(k & libc::SECCOMP_RET_ACTION_FULL)) {
                    return true;
                }
            }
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
            _ if code == BPF_LD | BPF_W | BPF_ABS && k < 8 => {
                go(next, Some([call, AUDIT_ARCHITECTURE][k as usize / 4]))
            }
            _ => go(next, None),
        }
    }
    false
}
