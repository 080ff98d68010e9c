//! What the linker made: the runtime's symbols, the code with its info tables, and the names of Haskell's code.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;
use tospace_heap::HeapError;
use tospace_protocol::Frame;
use tospace_symbols::Module;
use tospace_target::{Address, MappedFile};

use crate::layout::rts::{WAYS, Way, flags};
use crate::layout::z_encoding;

/// Every build of the runtime has these.
#[rustfmt::skip]
pub const NEEDED: [&str; 33] = [
    "RtsFlags", "MainCapability", "capabilities", "n_capabilities", "generations", "gc_threads", "nurseries",
    "n_nurseries", "next_nursery", "N", "stats", "mblock_address_space", "mblock_high_watermark", "free_list_head",
    "stable_ptr_table", "SPT_size", "SNT_size", "dyn_caf_list", "revertible_caf_list", "prev_static_flag",
    "stg_arg_bitmaps", "stg_IND_STATIC_info", "stg_WHITEHOLE_info", "stg_ARR_WORDS_info", "stg_END_TSO_QUEUE_closure",
    "initGlobalStore", "GarbageCollect", "prepareUnloadCheck", "collectFreshWeakPtrs", "markCAFs", "markStablePtrTable",
    "gcStableNameTable", "stat_endGC",
];

pub struct Image {
    pub way: &'static Way,
    pub text: Range<Address>,
    /// Where the static closures are.
    pub data: Range<Address>,
    symbols: FxHashMap<&'static str, Address>,
    /// With the bytes of its `.text`. Hand-built memory has none.
    file: Option<(Arc<Module>, MappedFile)>,
    /// The starts of the Haskell code that has a symbol, in order.
    exported: OnceLock<Vec<Address>>,
}

impl Image {
    pub fn of(module: Arc<Module>) -> Result<Self, HeapError> {
        let odd = |what: &str| {
            let name = module.name();
            HeapError::Unsupported(format!("{name} does not have the {what} of a stock GHC runtime: build it with one"))
        };
        let symbol = |name| module.symbol(name).ok_or_else(|| odd(&format!("symbol {name}")));
        let symbols =
            NEEDED.into_iter().map(|name| Ok((name, symbol(name)?.address))).collect::<Result<_, HeapError>>()?;
        let sizes = (symbol("MainCapability")?.size, symbol("RtsFlags")?.size);
        let way = WAYS.iter().find(|way| sizes == (way.capability_size, flags::SIZE)).ok_or_else(|| odd("layout"))?;
        let ((start, code), data) = module.code().zip(module.section(".data")).ok_or_else(|| odd("sections"))?;
        let image = Self::new(way, start..start + code.len() as u64, data.address..data.address + data.size, symbols);
        Ok(Self { file: Some((module, code)), ..image })
    }

    /// `symbols` has all that are [`NEEDED`].
    pub fn new(
        way: &'static Way,
        text: Range<Address>,
        data: Range<Address>,
        symbols: FxHashMap<&'static str, Address>,
    ) -> Self {
        Self { way, text, data, symbols, file: None, exported: OnceLock::new() }
    }

    /// One of the symbols that are [`NEEDED`].
    pub fn at(&self, name: &str) -> Address {
        self.symbols[name]
    }

    pub fn module(&self) -> Option<&Module> {
        self.file.as_ref().map(|(module, _)| &**module)
    }

    /// Code or constant data from the file, which has no breakpoints in it, and which a dump carries.
    pub fn constant(&self, address: Address, length: usize) -> Option<&[u8]> {
        let (module, code) = self.file.as_ref()?;
        let (start, bytes) = match self.text.contains(&address) {
            true => (self.text.start, &**code),
            false => module.section(".rodata").map(|section| (section.address, section.data))?,
        };
        bytes.get((address - start) as usize..)?.get(..length)
    }

    /// Most Haskell code has no symbol, and all C code has one with a size.
    pub fn is_haskell_code(&self, pc: Address) -> bool {
        let symbol = || self.module()?.symbol_at(pc).filter(|symbol| symbol.size > 0);
        self.text.contains(&pc) && symbol().is_none_or(|symbol| z_encoding::is_haskell(symbol.name))
    }

    /// The readable name of the Haskell symbol that holds an address.
    pub fn name_at(&self, address: Address) -> Option<String> {
        let symbol = self.module()?.symbol_at(address).filter(|symbol| z_encoding::is_haskell(symbol.name))?;
        (address == symbol.address || address - symbol.address < symbol.size).then(|| z_encoding::demangle(symbol.name))
    }

    /// The address that the file gives, which is the same in every run.
    pub fn unbiased(&self, address: Address) -> Address {
        address - self.module().map_or(0, Module::bias)
    }

    /// What to call some code. Only what a module exports has a symbol. The compiler puts the code of a binding's thunks
    /// and local functions before its own, so the next symbol is the best hint.
    pub fn code_name(&self, pc: Address) -> String {
        self.name_at(pc).unwrap_or_else(|| {
            let exported = self.exported.get_or_init(|| {
                let symbols = self.module().into_iter().flat_map(Module::symbols);
                let haskell = symbols.filter(|it| self.text.contains(&it.address) && z_encoding::is_haskell(it.name));
                let mut starts = Vec::from_iter(haskell.map(|symbol| symbol.address));
                starts.sort_unstable();
                starts
            });
            let next = exported.get(exported.partition_point(|&start| start < pc)).filter(|_| self.text.contains(&pc));
            match next.and_then(|&next| self.name_at(next)) {
                Some(name) => format!("{} near {name}", self.unbiased(pc)),
                None => self.unbiased(pc).to_string(),
            }
        })
    }

    /// The same with its place in the source, if that is known.
    pub fn code_with_line(&self, pc: Address) -> String {
        let Frame { function, file, line, .. } = self.frame(pc);
        let place =
            file.zip(line).map(|(file, line)| format!(" ({}:{line})", file.rsplit('/').next().unwrap_or_default()));
        function.unwrap_or_default() + &place.unwrap_or_default()
    }

    /// It has a file and a line only if the program was compiled with `-g`.
    pub fn frame(&self, pc: Address) -> Frame {
        let described =
            self.module().filter(|_| self.text.contains(&pc)).and_then(|it| it.describe(pc).into_iter().next());
        Frame { pc: Some(pc), function: Some(self.code_name(pc)), ..described.unwrap_or_default() }
    }
}
