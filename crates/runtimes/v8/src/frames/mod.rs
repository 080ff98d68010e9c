//! The frames of JavaScript and of V8's builtins, which all keep a frame pointer.

mod recorded;
mod safe_points;

use std::sync::{Arc, OnceLock};

use tospace_protocol::Frame;
use tospace_symbols::{ManagedFrames, Modules, StackFrame, Step};
use tospace_target::{Address, Mapping};

pub use self::recorded::UNNAMED;
pub use self::safe_points::SafePoints;
use crate::layout::{Kind, Layout};
use crate::objects::{Objects, Sources};

/// Below the frame pointer: a context, or a small integer in a frame that is not JavaScript's. Then the function.
const CONTEXT_OR_MARKER: u64 = 8;
const FUNCTION: u64 = 16;

/// The module of a frame of JavaScript.
pub const JAVASCRIPT: &str = "JavaScript";

/// The title of the function whose frame pointer this is, if the frame is JavaScript's.
fn function_in(objects: &Objects, base: Address, sources: &Sources) -> Option<String> {
    objects.get(objects.memory.u64(base - CONTEXT_OR_MARKER).ok()?).ok()??;
    let function = objects.field(base - FUNCTION, Kind::Function).ok()??;
    objects.function_title(objects.shared(function).ok()?, sources).ok()
}

pub struct Frames {
    layout: Arc<Layout>,
    modules: Arc<Modules>,
    mappings: OnceLock<Vec<Mapping>>,
    sources: Sources,
}

impl Frames {
    pub fn new(layout: Arc<Layout>, modules: Arc<Modules>) -> Self {
        Self { layout, modules, mappings: OnceLock::new(), sources: Sources::default() }
    }

    fn mappings(&self) -> &[Mapping] {
        self.mappings.get_or_init(|| self.modules.target().mappings().unwrap_or_default())
    }

    /// V8 maps its builtins a second time, near the code that it generates.
    pub fn builtin(&self, pc: Address) -> Option<&str> {
        let module = &self.layout.binary.module;
        if module.range().contains(&pc) {
            return self.layout.binary.builtin_at(pc);
        }
        let is_its_code = |mapping: &&Mapping| mapping.executable && mapping.path.as_deref() == Some(module.path());
        let copy = Mapping::holding(self.mappings(), pc).filter(is_its_code)?;
        let offset = copy.file_offset + (pc - copy.range.start);
        let mut own = self.mappings().iter().filter(is_its_code).filter(|it| module.range().contains(&it.range.start));
        let original = own.find(|it| offset.wrapping_sub(it.file_offset) < it.range.end - it.range.start)?;
        self.layout.binary.builtin_at(original.range.start + (offset - original.file_offset))
    }

    pub fn is_generated(&self, pc: Address) -> bool {
        match self.modules.at(pc) {
            Some(_) => self.layout.binary.module.range().contains(&pc) && self.builtin(pc).is_some(),
            None => {
                Mapping::holding(self.mappings(), pc).is_some_and(|it| it.executable && it.path.is_none())
                    || self.builtin(pc).is_some()
            }
        }
    }

    /// The function of JavaScript whose frame this is.
    pub fn title(&self, frame: &StackFrame) -> Option<String> {
        let objects = Objects { layout: &self.layout, memory: &**self.modules.target() };
        function_in(&objects, frame.frame_pointer().filter(|&base| base >= frame.sp + FUNCTION)?, &self.sources)
    }
}

impl ManagedFrames for Frames {
    fn step(&self, frame: &StackFrame) -> Option<Step> {
        let memory = self.is_generated(frame.pc).then(|| self.modules.target())?;
        let caller = || {
            let base = frame.frame_pointer().filter(|&base| base >= frame.sp && base.0 % 8 == 0)?;
            Some(Step::to(memory.pointer(base + 8).ok()?, base + 16, memory.pointer(base).ok()))
        };
        Some(caller().unwrap_or(Step::Unknown))
    }

    fn describe(&self, frame: &StackFrame) -> Option<Vec<Frame>> {
        let (module, function) = match self.is_generated(frame.pc).then(|| self.title(frame))? {
            Some(title) => (JAVASCRIPT, title),
            None => (self.layout.binary.module.name(), self.builtin(frame.pc)?.into()),
        };
        Some(vec![Frame {
            pc: Some(frame.pc),
            function: Some(function),
            module: Some(module.into()),
            ..Frame::default()
        }])
    }
}
