//! A stopped thread's registers, as ptrace exchanges them.

use libc::user_regs_struct;

use crate::{Address, Registers};

/// The breakpoint instruction, `int3`. It traps with the pc just past it.
pub(crate) const BREAKPOINT: u8 = 0xcc;
/// The `syscall` instruction.
pub(crate) const SYSCALL: [u8; 2] = [0x0f, 0x05];
/// Debug registers in each thread, shared by breakpoints and watchpoints.
pub(crate) const DEBUG_REGISTERS: usize = 4;
/// How seccomp names the processor.
pub(crate) const AUDIT_ARCHITECTURE: u32 = 0xc000_003e;
/// With this flag set, the next instruction does not trigger a debug register's breakpoint.
const RESUME_FLAG: u64 = 1 << 16;
/// `ERESTART_RESTARTBLOCK` of linux/errno.h. The other errors for a call that is to start again are -514 to -512.
const RESTART_WITH_TIME_LEFT: i64 = -516;
/// `ERESTARTNOHAND`: the call starts again with the same arguments, or fails with `EINTR` if a signal handler runs.
const RESTART_UNLESS_HANDLED: i64 = -514;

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
    pub fn rewind_to(&mut self, breakpoint: Address) {
        self.0.rip = breakpoint.0;
        self.0.eflags |= RESUME_FLAG;
    }

    /// Whether the thread was asleep in a system call that it will take up again; if so, the call's number.
    pub fn sleeping_in(&self) -> Option<u64> {
        (self.will_restart() || self.fails_with_eintr()).then_some(self.0.orig_rax)
    }

    pub fn fails_with_eintr(&self) -> bool {
        self.is_in_syscall() && self.0.rax as i64 == -i64::from(libc::EINTR)
    }

    /// Whether the kernel will continue an interrupted wait through `restart_syscall`.
    pub fn needs_restart_syscall(&self) -> bool {
        self.is_in_syscall() && self.0.rax as i64 == RESTART_WITH_TIME_LEFT
    }

    /// Has the kernel make the interrupted call again, with the arguments that it had.
    pub fn repeat_syscall(&mut self) {
        self.set_result(RESTART_UNLESS_HANDLED);
    }

    /// What a system call returns: a result, or minus an error number.
    pub fn result(&self) -> i64 {
        self.0.rax as i64
    }

    pub fn set_result(&mut self, result: i64) {
        self.0.rax = result as u64;
    }

    pub fn syscall_arguments(&self) -> [u64; 6] {
        let it = &self.0;
        [it.rdi, it.rsi, it.rdx, it.r10, it.r8, it.r9]
    }

    pub fn set_fourth_argument(&mut self, value: u64) {
        self.0.r10 = value;
    }

    fn will_restart(&self) -> bool {
        self.is_in_syscall() && matches!(self.0.rax as i64, -514..=-512 | RESTART_WITH_TIME_LEFT)
    }

    /// The registers with which the thread would leave the kernel, if it has no signal to handle: an interrupted system
    /// call is made again.
    pub fn restarted(mut self) -> Self {
        if self.needs_restart_syscall() {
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

    /// At a stop at a system call: whether that is its entry.
    pub fn is_entering_syscall(&self) -> bool {
        !self.has_returned_from(self.0.orig_rax as libc::c_long)
    }

    /// At the entry of a system call: has the kernel make another.
    pub fn with_syscall_number(mut self, call: libc::c_long) -> Self {
        self.0.orig_rax = call as u64;
        self
    }

    /// At the entry of a system call: the registers with which the thread makes it again.
    pub fn before_syscall(mut self) -> Self {
        (self.0.rax, self.0.rip, self.0.orig_rax) = (self.0.orig_rax, self.0.rip - SYSCALL.len() as u64, u64::MAX);
        self
    }

    pub fn set_pc(&mut self, pc: Address) {
        self.0.rip = pc.0;
    }

    /// Whether the thread last entered the kernel by a system call, not by an interrupt or a trap.
    pub fn is_in_syscall(&self) -> bool {
        self.0.orig_rax != u64::MAX
    }
}
