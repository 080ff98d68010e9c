//! JavaScript's frames as the native-memory recorder needs them.

use tospace_native::{Generated, GeneratedCode};
use tospace_protocol::Frame;
use tospace_symbols::FrameLayout;
use tospace_target::Address;

use super::{Frames, JAVASCRIPT, function_in};
use crate::objects::Objects;
use crate::program::Program;

/// The builtin to which every interpreted function's calls return.
const INTERPRETER: &str = "Builtins_InterpreterEntryTrampoline";
/// From an interpreted frame's pointer to its bytecode, which all closures of a function share, and no scavenge moves.
const BYTECODE: i64 = -32;
/// The name of a frame of compiled WebAssembly or of a regular expression, or of one that could not be read.
pub const UNNAMED: &str = "<generated code>";

fn named(function: String) -> Frame {
    Frame { function: Some(function), module: Some(JAVASCRIPT.into()), ..Frame::default() }
}

impl GeneratedCode for Program {
    fn returning_to(&self, pc: Address) -> Option<Generated> {
        let (frames, site) = (Frames::new(self.layout().ok()??, self.modules.clone()), pc - 1);
        let movable = |key| Generated::Movable { key, unread: named(UNNAMED.into()) };
        frames.is_generated(site).then(|| match frames.builtin(site) {
            Some(INTERPRETER) => movable(Some(BYTECODE)),
            // Which builtins a call goes through changes as its caller is optimised, and would split one site in several.
            Some(_) => Generated::Compiled(Vec::new(), FrameLayout::LINKED),
            None => movable(None),
        })
    }

    fn running_in(&self, frame_pointer: Address) -> Option<Frame> {
        let objects = Objects { layout: &*self.layout().ok()??, memory: &**self.modules.target() };
        function_in(&objects, frame_pointer, &self.sources).map(named)
    }
}
