//! Frames of interpreted and compiled Java code: what runs in each, and where its caller is.

mod activation;
mod chunk;
mod code;
mod liveness;
mod locals;
mod methods;
mod oop_maps;
mod recorded;

use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tospace_protocol::{Address, Frame};
use tospace_symbols::{ManagedFrames, StackFrame, Step};

pub use self::activation::Activation;
pub use self::chunk::{ChunkFrames, ChunkSlot};
pub use self::code::{Code, CodeCache, Compiled, Location};
pub use self::liveness::Live;
pub use self::methods::Method;
pub use self::recorded::Recorded;
use crate::Result;
use crate::layout::WORD;
use crate::layout::classes::Classes;
use crate::vm::Vm;
use crate::vm::arch::frame;

/// A method, and the index of the bytecode that it is at if that is known.
#[derive(Clone)]
pub struct Scope {
    pub method: Arc<Method>,
    pub index: Option<u32>,
}

impl Scope {
    pub fn line(&self) -> Option<u32> {
        self.method.line_at(self.index?)
    }

    pub fn describe(&self, pc: Address) -> Frame {
        let function = Some(format!("{}.{}", self.method.holder.name, self.method.name));
        Frame { pc: Some(pc), function, module: None, file: self.method.source.clone(), line: self.line() }
    }
}

/// The three registers that place a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FramePosition {
    pub pc: Address,
    pub sp: Address,
    pub fp: Address,
}

/// Reads frames. It remembers code and methods by address, and both can be unloaded, so keep one only briefly.
pub struct Frames {
    classes: Arc<Classes>,
    cache: CodeCache,
    code: Mutex<FxHashMap<Address, Option<Code>>>,
    methods: Mutex<FxHashMap<Address, Arc<Method>>>,
}

impl Frames {
    pub fn new(classes: &Arc<Classes>) -> Result<Self> {
        let (code, methods) = Default::default();
        Ok(Self { classes: classes.clone(), cache: CodeCache::read(&classes.vm)?, code, methods })
    }

    /// What generated code is at an address, if any.
    pub fn code_at(&self, pc: Address) -> Option<Code> {
        self.code.lock().entry(pc).or_insert_with(|| self.read_code(pc).ok().flatten()).clone()
    }

    fn method(&self, address: Address) -> Result<Arc<Method>> {
        let mut methods = self.methods.lock();
        if let Some(method) = methods.get(&address) {
            return Ok(method.clone());
        }
        let method = Arc::new(Method::read(&self.classes, address)?);
        methods.insert(address, method.clone());
        Ok(method)
    }

    fn word(&self, base: Address, index: i64) -> Result<Address> {
        Ok(self.classes.vm.memory().pointer(base.offset(index * WORD as i64))?)
    }

    /// This JDK's index for one of the interpreter's slots.
    pub fn slot(vm: &Vm, index: i64) -> i64 {
        index + i64::from(index < frame::MIRROR && !vm.release.has_mirror_slot)
    }

    /// What an interpreted frame runs. Its index is that of its last call.
    pub fn interpreted(&self, fp: Address) -> Result<Scope> {
        let method = self.method(self.word(fp, frame::METHOD)?)?;
        Ok(Scope { index: method.index_of(self.word(fp, Self::slot(&self.classes.vm, frame::BYTECODE))?), method })
    }

    /// The innermost Java frame that a `JavaFrameAnchor` records.
    pub fn anchored(&self, anchor: Address) -> Result<Option<FramePosition>> {
        let field = |name| self.classes.vm.pointer(anchor, name);
        let (sp, pc) = (field("JavaFrameAnchor::_last_Java_sp")?, field("JavaFrameAnchor::_last_Java_pc")?);
        if sp.is_null() {
            return Ok(None);
        }
        let pc = if pc.is_null() { self.word(sp, -1).unwrap_or_default() } else { pc };
        Ok(Some(FramePosition { pc, sp, fp: field("JavaFrameAnchor::_last_Java_fp")? }))
    }

    /// The caller of a frame that is whole. `None` for the stub by which the JVM itself calls Java.
    pub fn caller(&self, code: &Code, at: FramePosition) -> Result<Option<FramePosition>> {
        // The caller's frame pointer and return address lie at `link`.
        let (link, sp) = match code {
            Code::Interpreter => (at.fp, self.word(at.fp, frame::CALLER_SP)?),
            Code::Compiled(compiled) if compiled.frame_bytes > 0 => {
                let sp = at.sp + compiled.frame_bytes;
                (sp - 2 * WORD, sp)
            }
            Code::Compiled(_) | Code::Entry => return Ok(None),
        };
        Ok(Some(FramePosition { pc: self.word(link, 1)?, sp, fp: self.word(link, 0)? }))
    }

    /// The caller of a frame that was stopped anywhere, perhaps while it was being built or taken down.
    pub fn caller_of_interrupted(&self, code: &Code, at: FramePosition) -> Option<FramePosition> {
        let is_return = |place: &FramePosition| match self.code_at(place.pc) {
            Some(Code::Compiled(compiled)) => compiled.references.is_some(),
            other => other.is_some(),
        };
        let whole = || self.caller(code, at).ok().flatten();
        let Code::Compiled(compiled) = code else { return whole() };
        let bare = || Some(FramePosition { pc: self.word(at.sp, 0).ok()?, sp: at.sp + WORD, fp: at.fp });
        let linked = || {
            Some(FramePosition { pc: self.word(at.sp, 1).ok()?, sp: at.sp + 2 * WORD, fp: self.word(at.sp, 0).ok()? })
        };
        let guesses = if compiled.is_framed { [whole(), linked(), bare()] } else { [bare(), linked(), whole()] };
        guesses.into_iter().flatten().find(is_return)
    }

    fn describe_with(&self, pc: Address, interpreted: impl FnOnce() -> Option<Scope>) -> Option<Vec<Frame>> {
        let stub = |name: &str| vec![Frame { pc: Some(pc), function: Some(format!("<{name}>")), ..Frame::default() }];
        Some(match self.code_at(pc)? {
            Code::Interpreter => interpreted().map_or_else(|| stub("interpreter"), |scope| vec![scope.describe(pc)]),
            Code::Entry => stub("call stub"),
            Code::Compiled(compiled) if compiled.scopes.is_empty() => stub(&compiled.name),
            Code::Compiled(compiled) => compiled.scopes.iter().map(|scope| scope.describe(pc)).collect(),
        })
    }
}

impl ManagedFrames for Frames {
    fn step(&self, frame: &StackFrame) -> Option<Step> {
        let code = self.code_at(frame.pc)?;
        let at = FramePosition { pc: frame.pc, sp: frame.sp, fp: frame.frame_pointer().unwrap_or_default() };
        if matches!(code, Code::Entry) && !frame.interrupted {
            // The stub has an ordinary frame. Left to the unwinder, it would cost a look at the mappings.
            return Some(Step::to(self.word(at.fp, 1).ok()?, at.fp + 2 * WORD, self.word(at.fp, 0).ok()));
        }
        let caller =
            if frame.interrupted { self.caller_of_interrupted(&code, at) } else { self.caller(&code, at).ok()? };
        caller.map(|caller| Step::to(caller.pc, caller.sp, Some(caller.fp)))
    }

    fn describe(&self, frame: &StackFrame) -> Option<Vec<Frame>> {
        self.describe_with(frame.pc, || self.interpreted(frame.frame_pointer().unwrap_or_default()).ok())
    }
}
