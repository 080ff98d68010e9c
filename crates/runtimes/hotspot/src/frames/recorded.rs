//! Java frames as the native-memory recorder needs them: by return address, with no stack to look at.

use std::sync::Arc;

use tospace_native::{Generated, GeneratedCode};
use tospace_protocol::{Address, Frame};
use tospace_symbols::FrameLayout;

use super::{Code, Frames, Method, Scope};
use crate::layout::WORD;
use crate::layout::classes::Classes;
use crate::vm::arch::frame;

/// It keeps nothing between questions, as code and methods are unloaded while the recorder runs.
pub struct Recorded(pub Arc<Classes>);

impl GeneratedCode for Recorded {
    fn returning_to(&self, pc: Address) -> Option<Generated> {
        let frames = Frames::new(&self.0).ok()?;
        let layout = match frames.code_at(pc)? {
            Code::Interpreter => {
                let [caller_sp, name_words @ ..] = [frame::CALLER_SP, frame::METHOD, frame::BYTECODE]
                    .map(|index| Frames::slot(&self.0.vm, index) * WORD as i64);
                return Some(Generated::Interpreted { caller_sp, name_words });
            }
            Code::Entry => FrameLayout::LINKED,
            Code::Compiled(compiled) => {
                FrameLayout { size: compiled.frame_bytes, from_frame_pointer: false, ..FrameLayout::LINKED }
            }
        };
        Some(Generated::Compiled(frames.describe_with(pc, || None)?, layout))
    }

    fn interpreted(&self, [method, bytecode]: [u64; 2]) -> Option<Frame> {
        let Ok(method) = Method::read(&self.0, Address(method)) else {
            return Some(Frame { function: Some("<interpreter>".into()), ..Frame::default() });
        };
        let scope = Scope { index: method.index_of(Address(bytecode)), method: Arc::new(method) };
        Some(Frame { pc: None, ..scope.describe(Address::NULL) })
    }
}
