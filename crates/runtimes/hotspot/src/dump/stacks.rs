//! The Java frames of a platform thread, and of the virtual thread that it carries.

use std::ops::Range;

use tospace_protocol::Address;
use tospace_symbols::Unwinder;

use crate::Result;
use crate::frames::{Activation, Code, FramePosition, Frames};
use crate::layout::WORD;
use crate::threads::{JavaThread, State};
use crate::view::View;
use crate::vm::arch::frame;

const MOST_FRAMES: usize = 100_000;
/// A call from Java that does not leave the thread's Java state goes no deeper.
const MOST_NATIVE_FRAMES: usize = 64;

#[derive(Default)]
pub struct Stack {
    /// Innermost first.
    pub frames: Vec<Activation>,
    /// True if the innermost was stopped between two places that its code has a record of.
    pub is_interrupted: bool,
    pub is_complete: bool,
}

pub struct Walker<'a> {
    pub view: &'a View,
    pub frames: &'a Frames,
}

impl Walker<'_> {
    /// `continuation` is that of the virtual thread that it carries.
    pub fn platform(&self, owner: Address, java: &JavaThread, continuation: Option<Address>) -> Result<Stack> {
        let (vm, mut stack) = (&self.view.heap.vm, Stack::default());
        let colours = self.view.heap.classes.stack_colours(owner)?;
        let mut next = self.frames.anchored(owner + vm.offset("JavaThread::_anchor")?)?;
        if let (State::Java, Some(thread)) = (java.state, &java.thread) {
            let mut native = Unwinder::new(&vm.modules, thread, None).take(MOST_NATIVE_FRAMES);
            let Some(first) = native.find(|frame| self.frames.code_at(frame.pc).is_some()) else { return Ok(stack) };
            next = Some(FramePosition { pc: first.pc, sp: first.sp, fp: first.frame_pointer().unwrap_or_default() });
            stack.is_interrupted = first.interrupted;
        }
        while let Some(at) = next {
            let Some(code) = self.frames.code_of(at.pc, at.sp).filter(|_| stack.frames.len() < MOST_FRAMES) else {
                return Ok(stack);
            };
            let caller = match &code {
                _ if stack.is_interrupted && stack.frames.is_empty() => {
                    self.frames.caller_of_interrupted(&code, at).map(Some)
                }
                Code::Entry => self.before_entry(at).ok(),
                _ => self
                    .frames
                    .caller(&code, at)
                    .ok()
                    .flatten()
                    .or_else(|| self.continuation_entry(at).filter(|_| continuation.is_some()))
                    .map(Some),
            };
            let colour = colours.of_caller(stack.frames.last().map_or(Address::NULL, |callee| callee.at.sp));
            stack.frames.push(Activation { code, at, is_compressed: false, colour });
            let Some(caller) = caller.filter(|caller| caller.is_none_or(|caller| caller.sp >= at.sp && caller != at))
            else {
                return Ok(stack);
            };
            next = caller;
        }
        stack.is_complete = true;
        Ok(stack)
    }

    /// The wrapper of a call from the JVM keeps the frames that the thread had before it.
    fn before_entry(&self, at: FramePosition) -> Result<Option<FramePosition>> {
        let vm = &self.view.heap.vm;
        let wrapper = vm.memory().pointer(at.fp.offset(frame::CALL_WRAPPER * WORD as i64))?;
        self.frames.anchored(wrapper + vm.offset("JavaCallWrapper::_anchor")?)
    }

    /// A virtual thread's outer frames stay in its chunks until it returns to them, and a stub stands for them. The frame
    /// that returns to the stub has saved the frame pointer of the carrier's frame beyond it.
    fn continuation_entry(&self, stub: FramePosition) -> Option<FramePosition> {
        let vm = &self.view.heap.vm;
        let pc =
            vm.address("ContinuationEntry::_return_pc").or_else(|_| vm.symbol("_ZN17ContinuationEntry10_return_pcE"));
        let pc = vm.memory().pointer(pc.ok()?).ok()?;
        let Code::Compiled(entry) = self.frames.code_at(pc)? else { return None };
        Some(FramePosition { pc, sp: stub.fp + 2 * WORD - entry.frame_bytes, fp: stub.fp })
    }

    /// Takes the frames that are inside a continuation from those of its carrier.
    pub fn split_mounted(&self, carrier: &mut Stack) -> Stack {
        let is_entry = |frame: &Activation| match &frame.code {
            Code::Compiled(compiled) => compiled.scopes.first().is_some_and(|it| it.method.name == "enterSpecial"),
            _ => false,
        };
        match carrier.frames.iter().position(is_entry) {
            Some(index) => {
                let frames = carrier.frames.drain(..=index).take(index).collect();
                Stack { frames, is_interrupted: std::mem::take(&mut carrier.is_interrupted), is_complete: true }
            }
            // It is being mounted or unmounted.
            None => Stack { is_complete: carrier.is_complete, ..Stack::default() },
        }
    }

    /// The words of the innermost frame, if it is compiled and has no record of where they are.
    pub fn unrecorded(&self, stack: &Stack) -> Option<Range<Address>> {
        match stack.frames.first().filter(|_| stack.is_interrupted)? {
            Activation { code: Code::Compiled(compiled), at, .. } => {
                Some(at.sp..at.sp + compiled.frame_bytes.min(1 << 16))
            }
            _ => None,
        }
    }
}
