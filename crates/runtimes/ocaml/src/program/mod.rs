//! What stays the same while an OCaml program runs: its symbols, its code and its static data.

pub mod domain;
pub mod frames;
pub mod major;
pub mod threads;

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tospace_heap::{HeapError, Identity};
use tospace_protocol::Frame;
use tospace_symbols::{ManagedFrames, Module, Modules, StackFrame, Step};
use tospace_target::{Address, Memory, PageCache, holding};

use self::domain::Ceiling;
use self::frames::Descriptors;
use crate::layout::amd64::Code;
use crate::layout::block::WORD;
use crate::layout::lists::Lists;
use crate::layout::names::TypeNames;
use crate::layout::release::{Series, v5};

/// What every question needs, beyond the breakpoints.
const NEEDED: [&str; 5] =
    ["caml_start_program", "caml_globals", "caml_data_segments", "caml_code_segments", "caml_global_roots"];
const NEEDED_4: [&str; 4] = ["Caml_state", "caml_heap_start", "caml_gc_phase", "caml_frame_descriptors"];
const NEEDED_5: [&str; 4] = ["all_domains", "pool_freelist", "stw_request", "caml_minor_cycles_started"];

/// It reads the memory that its `modules` read.
#[derive(Clone)]
pub struct Program {
    pub modules: Arc<Modules>,
    pub module: Arc<Module>,
    pub identity: Identity,
    pub series: Series,
    pub types: Arc<TypeNames>,
    pub descriptors: Arc<Descriptors>,
    /// By the address of a domain's state.
    pub ceilings: Arc<Mutex<FxHashMap<Address, Ceiling>>>,
    symbols: Arc<Mutex<FxHashMap<&'static str, Option<Address>>>>,
    image: Arc<OnceLock<Image>>,
}

/// The tables that the linker made. They can be read once the program has been relocated.
pub struct Image {
    /// The code of OCaml modules, in address order.
    pub code: Vec<Range<Address>>,
    /// Runs of static blocks, in address order.
    pub data: Vec<Range<Address>>,
    /// The blocks that hold the modules' global values.
    pub globals: Vec<Address>,
}

impl Program {
    pub fn open(modules: &Arc<Modules>, module: Arc<Module>, identity: Identity) -> Result<Self, HeapError> {
        let series = Series::of(&identity.version).ok_or_else(|| {
            HeapError::Unsupported(format!(
                "{} was built with OCaml {}, whose heap tospace does not know: build it with 4.13, 4.14 or 5.3",
                module.name(),
                identity.version
            ))
        })?;
        let program = Self {
            modules: modules.clone(),
            module,
            identity,
            series,
            types: Arc::default(),
            descriptors: Arc::default(),
            ceilings: Arc::default(),
            symbols: Arc::default(),
            image: Arc::default(),
        };
        let own = if series.is_multicore() { NEEDED_5 } else { NEEDED_4 };
        NEEDED.into_iter().chain(own).try_for_each(|name| program.at(name).map(drop))?;
        let differs = |(name, size): &(&str, u64)| program.module.symbol(name).is_none_or(|it| it.size != *size);
        match v5::SIZES.iter().filter(|_| series.is_multicore()).find(|sized| differs(sized)) {
            Some((name, _)) => Err(HeapError::Unsupported(format!(
                "the runtime's {name} in {} is not that of a stock OCaml 5.3: build it with one",
                program.module.name()
            ))),
            None => Ok(program),
        }
    }

    /// The same program, over other memory.
    pub fn over(&self, modules: Arc<Modules>) -> Arc<Self> {
        Arc::new(Self { modules, ..self.clone() })
    }

    pub fn memory(&self) -> &dyn Memory {
        &**self.modules.target()
    }

    /// The module that holds the C library.
    pub fn libc(&self) -> Arc<Module> {
        self.modules.named("libc.so").unwrap_or_else(|| self.module.clone())
    }

    /// A symbol that not every program has.
    pub fn find(&self, name: &'static str) -> Option<Address> {
        *self.symbols.lock().entry(name).or_insert_with(|| self.module.symbol(name).map(|symbol| symbol.address))
    }

    pub fn at(&self, name: &'static str) -> Result<Address, HeapError> {
        self.find(name).ok_or_else(|| stripped(&self.module, name))
    }

    /// The word in one of the runtime's variables.
    pub fn read(&self, name: &'static str) -> Result<u64, HeapError> {
        Ok(self.memory().u64(self.at(name)?)?)
    }

    pub fn has_heap(&self) -> Result<bool, HeapError> {
        let last_to_be_set = if self.series.is_multicore() { "stw_domains" } else { "caml_atom_table" };
        Ok(self.read(last_to_be_set)? != 0)
    }

    pub fn image(&self) -> Result<&Image, HeapError> {
        match self.image.get() {
            Some(image) => Ok(image),
            None => self.read_image().map(|image| self.image.get_or_init(|| image)),
        }
    }

    fn read_image(&self) -> Result<Image, HeapError> {
        let mut pages = PageCache::new(self.memory());
        let mut segments = |name| -> Result<Vec<Range<Address>>, HeapError> {
            let bounds = pages.table(self.at(name)?)?;
            let mut ranges: Vec<_> = bounds.as_chunks().0.iter().map(|&[start, end]| start..end).collect();
            ranges.retain(|range| !range.is_empty() && self.module.range().contains(&range.start));
            ranges.sort_by_key(|range| range.start);
            Ok(ranges)
        };
        let (code, segments) = (segments("caml_code_segments")?, segments("caml_data_segments")?);

        // Among the blocks lie each module's table of global blocks and, at the end of a segment, the linker's own.
        let (mut globals, mut tables) = (Vec::new(), Vec::new());
        let table_of_tables = self.at("caml_globals")?;
        for table in pages.table(table_of_tables)? {
            let blocks = pages.table(table)?;
            tables.push(table..table + blocks.len() as u64 * WORD);
            globals.extend(blocks);
        }
        tables.push(table_of_tables..Address(u64::MAX));
        tables.sort_by_key(|table| table.start);
        let mut data = Vec::new();
        for segment in segments {
            let mut start = segment.start;
            for table in tables.iter().filter(|table| segment.contains(&table.start)) {
                data.push(start..table.start);
                start = table.end;
            }
            data.push(start..segment.end);
        }
        data.retain(|run| !run.is_empty());
        Ok(Image { code, data, globals })
    }

    /// Whether OCaml's compiler made the code at `pc`, in the program or in a plugin.
    pub fn is_ocaml_code(&self, pc: Address) -> bool {
        if self.module.range().contains(&pc) {
            let code = self.image().map_or(&[][..], |image| &image.code);
            return holding(code, pc, |range| range).is_some();
        }
        let plugin = self.modules.at(pc).filter(|module| module.exported("caml_plugin_header").is_some());
        plugin.is_some_and(|plugin| {
            plugin.symbol_at(pc).is_some_and(|symbol| crate::layout::names::is_ocaml(symbol.name))
        })
    }

    /// Whether `pc` is in the runtime's assembly code, which passes between OCaml and C.
    pub fn is_glue(&self, pc: Address) -> bool {
        let glue = self.find("caml_system__code_begin").zip(self.find("caml_system__code_end"));
        glue.is_some_and(|(start, end)| (start..end).contains(&pc))
    }

    /// Shows `look` the code within `reach` bytes of `pc`. It comes from the file, which has no breakpoints in it. A
    /// dump has no such file, and has the code around each thread in its memory.
    pub fn with_code<T>(&self, pc: Address, reach: u64, look: impl FnOnce(Code<'_>) -> T) -> Option<T> {
        let module = self.modules.at(pc)?;
        let text = module.section(".text")?;
        let offset = Some(pc - text.address).filter(|&offset| offset < text.size)?;
        let (first, last) = (offset.saturating_sub(reach), text.size.min(offset + reach));
        let start = text.address + first;
        Some(match text.data.get(first as usize..last as usize) {
            Some(bytes) => look(Code { start, bytes }),
            None => look(Code { start, bytes: &self.memory().bytes(start, (last - first) as usize).ok()? }),
        })
    }

    /// The readable name of the function or static block that starts at `address`, or holds it.
    pub fn name_at(&self, address: Address) -> Option<String> {
        let module = self.modules.at(address)?;
        module.symbol_at(address).map(|symbol| crate::layout::names::demangle(symbol.name))
    }
}

/// OCaml code has call frame information and line tables, so only its names need help.
impl ManagedFrames for Program {
    fn step(&self, _: &StackFrame) -> Option<Step> {
        None
    }

    fn describe(&self, frame: &StackFrame) -> Option<Vec<Frame>> {
        let site = Some(frame.site()).filter(|&site| self.has_heap() == Ok(true) && self.is_ocaml_code(site))?;
        Some(vec![Frame { function: self.name_at(site), ..self.modules.describe(site) }])
    }
}

pub fn stripped(module: &Module, symbol: &str) -> HeapError {
    HeapError::Unsupported(format!(
        "{} is an OCaml program that was stripped of the symbol {symbol}: use a build that is not stripped, or \
         install its debug file",
        module.name()
    ))
}
