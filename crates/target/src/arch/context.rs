//! A stopped thread's registers, as ptrace exchanges them.

use libc::user_regs_struct;

use crate::{Address, Registers};

/// The breakpoint instruction, `int3`. It traps with the pc just past it.
pub(crate) const BREAKPOINT: u8 = 0xcc;
/// Debug registers in each thread, shared by breakpoints and watchpoints.
pub(crate) const DEBUG_REGISTERS: usize = 4;
/// How seccomp names the processor.
pub(crate) const AUDIT_ARCHITECTURE: u32 = 0xc000_003e;
/// With this flag set, the next instruction does not trigger a debug register's breakpoint.
const RESUME_FLAG: u64 = 1 << 16;
/// `ERESTART_RESTARTBLOCK` of linux/errno.h. The other errors for a call that is to start again are -514 to -512.
const RESTART_WITH_TIME_LEFT: i64 = -516;

#[derive(Clone, Copy)]
pub(crate) struct Context(pub user_regs_struct);

impl Context {
    /// In the order of [`Registers::general`].
    fn general(&mut self) -> [&mut u64; 17] {
        let user_regs_struct {
            rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp, r8, r9, r10, r11, r12, r13, r14, r15, rip, ..
        } = &mut self.0;
        [rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp, r8, r9, r10, r11, r12, r13, r14, r15, rip]
    }

    pub fn registers(mut self) -> Registers {
        Registers { general: self.general().map(|register| *register), thread_pointer: Address(self.0.fs_base) }
    }

    pub fn set_registers(&mut self, registers: &Registers) {
        if registers.pc() != self.pc() {
            // Or the kernel would restart an interrupted system call from the new place.
            self.0.orig_rax = u64::MAX;
            self.0.eflags &= !RESUME_FLAG;
        }
        self.general().into_iter().zip(registers.general).for_each(|(register, value)| *register = value);
        self.0.fs_base = registers.thread_pointer.0;
    }

    pub fn pc(&self) -> Address {
        Address(self.0.rip)
    }

    /// Puts the thread at a breakpoint that it has hit, and must not hit again when it goes on.
    pub fn stand_at(&mut self, breakpoint: Address) {
        self.0.rip = breakpoint.0;
        self.0.eflags |= RESUME_FLAG;
    }

    /// Whether the thread was asleep in a system call that it will take up again; if so, the call's number.
    pub fn sleeping_in(&self) -> Option<u64> {
        let was_woken = self.is_in_syscall() && self.0.rax as i64 == -i64::from(libc::EINTR);
        (self.will_restart() || was_woken).then_some(self.0.orig_rax)
    }

    fn will_restart(&self) -> bool {
        self.is_in_syscall() && matches!(self.0.rax as i64, -514..=-512 | RESTART_WITH_TIME_LEFT)
    }

    /// The registers with which the thread would leave the kernel, if it has no signal to handle: an interrupted system
    /// call is made again.
    pub fn restarted(mut self) -> Self {
        if self.will_restart() && self.0.rax as i64 == RESTART_WITH_TIME_LEFT {
            self.0.orig_rax = libc::SYS_restart_syscall as u64;
        }
        self.resumed()
    }

    /// The same, but a timed call is made anew, as a signal frame makes the kernel forget how long was left.
    pub fn resumed(mut self) -> Self {
        if self.will_restart() {
            (self.0.rax, self.0.rip) = (self.0.orig_rax, self.0.rip.wrapping_sub(2));
        }
        self
    }

    /// At a stop at a system call. The kernel presets the result to `ENOSYS` on entry.
    pub fn has_returned_from(&self, call: libc::c_long) -> bool {
        self.0.orig_rax == call as u64 && self.0.rax as i64 != -i64::from(libc::ENOSYS)
    }

    pub fn set_pc(&mut self, pc: Address) {
        self.0.rip = pc.0;
    }

    /// Whether the thread last entered the kernel by a system call, not by an interrupt or a trap.
    pub fn is_in_syscall(&self) -> bool {
        self.0.orig_rax != u64::MAX
    }
}
