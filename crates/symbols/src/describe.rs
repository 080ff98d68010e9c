//! Naming code: function, module, file and line.

use rustc_hash::FxHashMap;
use tospace_protocol::{Backtrace, Frame};
use tospace_target::Address;

use crate::elf::Reader;
use crate::line_tables::LineTables;
use crate::{ManagedFrames, Module, Modules, Stack};

/// A C++ or Rust name as its source spells it. Any other is unchanged.
pub fn demangle(name: &str) -> String {
    // Without the prefix, a C function named `f` would be read as the type `float`.
    let mangled = name.starts_with("_Z") || name.starts_with("_R");
    if mangled { addr2line::demangle_auto(name.into(), None).into_owned() } else { name.to_owned() }
}

/// One module's line tables, and the answers given from them.
pub(crate) struct Names {
    tables: Option<LineTables>,
    known: FxHashMap<Address, Vec<Frame>>,
}

impl Names {
    pub fn new(module: &Module) -> Self {
        Self { tables: module.dwarf_file().cloned().map(LineTables::new), known: FxHashMap::default() }
    }

    pub fn at(&mut self, module: &Module, pc: Address) -> Vec<Frame> {
        let find = || {
            let context = self.tables.as_mut().and_then(|it| it.context(module, pc.0.wrapping_sub(module.bias())));
            look_up(context, module, pc)
        };
        self.known.entry(pc).or_insert_with(find).clone()
    }
}

fn look_up(context: Option<&addr2line::Context<Reader>>, module: &Module, pc: Address) -> Vec<Frame> {
    let bare = || Frame { pc: Some(pc), module: Some(module.name().to_owned()), ..Frame::default() };
    let mut frames = Vec::new();
    let mut found = context.and_then(|it| it.find_frames(pc.0.wrapping_sub(module.bias())).skip_all_loads().ok());
    while let Some(Ok(Some(frame))) = found.as_mut().map(addr2line::FrameIter::next) {
        frames.push(Frame {
            function: frame.function.and_then(|function| Some(demangle(&function.raw_name().ok()?))),
            file: frame.location.as_ref().and_then(|location| location.file).map(str::to_owned),
            line: frame.location.and_then(|location| location.line),
            ..bare()
        });
    }
    let mut outer = frames.pop().unwrap_or_else(bare);
    // The symbol is the name that callers know (`read`, not `__GI___libc_read`), unless it is a clone's (`f.part.0`).
    if let Some(symbol) = module.symbol_at(pc).filter(|it| outer.function.is_none() || !it.name.contains(['.', '@'])) {
        outer.function = Some(demangle(symbol.name));
    }
    frames.push(outer);
    frames
}

impl Modules {
    /// The innermost function at `pc`. For a return address, pass the byte before it.
    pub fn describe(&self, pc: Address) -> Frame {
        self.describe_inlined(pc).swap_remove(0)
    }

    /// A module's first name loads its debug information, so several modules do that side by side.
    fn prepare(&self, sites: impl Iterator<Item = Address>) {
        let mut firsts = Vec::from_iter(sites.filter_map(|pc| Some((self.at(pc).filter(|it| !it.has_names())?, pc))));
        firsts.sort_by_key(|(module, _)| module.range().start);
        firsts.dedup_by_key(|(module, _)| module.range().start);
        let Some(((first, pc), others)) = firsts.split_first() else { return };
        std::thread::scope(|scope| {
            for (module, pc) in others {
                // Where no thread can be had, the module loads it when it is next asked.
                let _ = std::thread::Builder::new().spawn_scoped(scope, || module.describe(*pc));
            }
            first.describe(*pc);
        });
    }

    /// The function at `pc`, after those inlined into it there. Never empty.
    pub fn describe_inlined(&self, pc: Address) -> Vec<Frame> {
        self.at(pc).map_or_else(|| vec![Frame { pc: Some(pc), ..Frame::default() }], |module| module.describe(pc))
    }
}

impl Stack {
    /// Names every frame. An inlined function gets a frame of its own.
    ///
    /// The runtime's frames are named at once, since that reads the stack. The rest are named when the result is called,
    /// which may load debug information, and need not keep the target waiting.
    pub fn describe<'a>(
        self,
        modules: &'a Modules,
        managed: Option<&dyn ManagedFrames>,
    ) -> impl FnOnce() -> Backtrace + use<'a> {
        let named: Vec<_> = self.frames.iter().map(|frame| managed?.describe(frame)).collect();
        move || {
            let native = self.frames.iter().zip(&named).filter(|(_, named)| named.is_none());
            modules.prepare(native.map(|(frame, _)| frame.site()));
            let frames = self.frames.iter().zip(named).flat_map(|(frame, named)| {
                let named = named.unwrap_or_else(|| modules.describe_inlined(frame.site()));
                named.into_iter().map(|named| Frame { pc: Some(frame.pc), ..named })
            });
            Backtrace { frames: frames.collect(), complete: self.complete }
        }
    }
}
