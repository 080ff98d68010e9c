//! Walking a thread's stack.

use tospace_target::{Address, Mapping, Memory, Registers, Thread};

use crate::cfi::Unwound;
use crate::{FrameRegisters, ManagedFrames, Modules, Stack, StackFrame, Step};

/// The most frames in one [`Stack`].
const FRAME_LIMIT: usize = 100_000;

/// The frames of a thread that is standing still.
pub fn unwind(modules: &Modules, thread: &Thread, managed: Option<&dyn ManagedFrames>) -> Stack {
    let mut unwinder = Unwinder::new(modules, thread, managed);
    let frames = unwinder.by_ref().take(FRAME_LIMIT).collect();
    Stack { frames, complete: unwinder.complete }
}

/// A thread's frames one by one, innermost first. On a damaged stack they may never end.
///
/// Each step is taken by the runtime, or else by call frame information, or else by the frame pointer.
pub struct Unwinder<'a> {
    modules: &'a Modules,
    managed: Option<&'a dyn ManagedFrames>,
    /// Read only at code that nothing describes.
    mappings: Option<Vec<Mapping>>,
    next: Option<StackFrame>,
    complete: bool,
}

impl<'a> Unwinder<'a> {
    pub fn new(modules: &'a Modules, thread: &Thread, managed: Option<&'a dyn ManagedFrames>) -> Self {
        let next = frame_of(thread.registers.general.map(Some), true);
        Self { modules, managed, mappings: None, next, complete: false }
    }

    fn step(&mut self, frame: &StackFrame) -> Unwound {
        let (modules, plain) = (self.modules, |step| Unwound { step, signal: false });
        let by_table = || modules.at(frame.site())?.unwind(&**modules.target(), frame);
        self.managed.and_then(|managed| managed.step(frame)).map(plain).or_else(by_table).unwrap_or_else(|| {
            // The code may be in a library that was loaded after the modules were listed.
            let mappings = self.mappings.get_or_insert_with(|| {
                modules.refresh();
                modules.target().mappings().unwrap_or_default()
            });
            let guess = || by_convention(frame, mappings, &**modules.target()).unwrap_or(Step::Unknown);
            by_table().unwrap_or_else(|| plain(guess()))
        })
    }
}

impl Iterator for Unwinder<'_> {
    type Item = StackFrame;

    fn next(&mut self) -> Option<StackFrame> {
        let mut frame = self.next.take()?;
        let Unwound { step, signal } = self.step(&frame);
        match step {
            Step::Caller(registers) if registers[Registers::PC] == Some(0) && !signal => self.complete = true,
            Step::Caller(registers) => {
                // A runtime's fibers and a signal's alternate stack lie anywhere, so only standing still is refused.
                self.next =
                    frame_of(*registers, signal).filter(|caller| (caller.pc, caller.sp) != (frame.pc, frame.sp));
                frame.cfa = self.next.as_ref().map(|caller| caller.sp);
            }
            Step::Outermost => self.complete = true,
            Step::Unknown => {}
        }
        frame.interrupted |= signal;
        Some(frame)
    }
}

fn frame_of(registers: FrameRegisters, interrupted: bool) -> Option<StackFrame> {
    let (pc, sp) = (Address(registers[Registers::PC]?), Address(registers[Registers::STACK_POINTER]?));
    Some(StackFrame { pc, sp, cfa: None, registers, interrupted })
}

/// Steps over code that nothing describes, if the result is a return into code, further up the same stack.
fn by_convention(frame: &StackFrame, mappings: &[Mapping], memory: &dyn Memory) -> Option<Step> {
    let mapping = |address: Address| Mapping::holding(mappings, address);
    let is_code = |address: &Address| mapping(*address).is_some_and(|mapping| mapping.executable);
    if frame.interrupted && !is_code(&frame.pc) {
        // A call through a bad pointer has pushed its return address and done nothing more.
        let mut registers = frame.registers;
        registers[Registers::PC] = Some(memory.pointer(frame.sp).ok().filter(is_code)?.0);
        registers[Registers::STACK_POINTER] = Some((frame.sp + 8).0);
        return Some(Step::Caller(Box::new(registers)));
    }
    let stack = frame.sp..mapping(frame.sp)?.range.end;
    let base = frame.frame_pointer().filter(|base| base.0 % 8 == 0 && stack.contains(base))?;
    Some(Step::to(memory.pointer(base + 8).ok().filter(is_code)?, base + 16, memory.pointer(base).ok()))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tospace_target::FakeTarget;

    use super::*;

    struct Bottomless;

    impl ManagedFrames for Bottomless {
        fn step(&self, frame: &StackFrame) -> Option<Step> {
            Some(Step::to(Address(0x1000), frame.sp + 16, None))
        }

        fn describe(&self, _: &StackFrame) -> Option<Vec<tospace_protocol::Frame>> {
            None
        }
    }

    #[test]
    fn a_stack_past_the_limit_is_cut_short_and_says_so() {
        let stack = unwind(&Modules::new(Arc::new(FakeTarget::default())), &Thread::default(), Some(&Bottomless));
        assert_eq!((stack.frames.len(), stack.complete), (100_000, false));
    }
}
