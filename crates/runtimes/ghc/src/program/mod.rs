//! A GHC program: its image, and the runtime's variables and closures in one source of memory.

pub mod closures;
pub mod image;
pub mod stages;
pub mod state;
pub mod threads;
pub mod types;

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use tospace_heap::HeapError;
use tospace_protocol::Frame;
use tospace_symbols::{ManagedFrames, Modules, StackFrame, Step};
use tospace_target::{Address, Mapping, Memory, ReadError};

use self::image::Image;
use self::types::InfoTables;
use crate::layout::info::Info;
use crate::layout::rts::{WORD, flags};

/// It reads the memory that its `modules` read.
pub struct Program {
    pub image: Arc<Image>,
    pub types: Arc<InfoTables>,
    pub modules: Arc<Modules>,
    mappings: OnceLock<Vec<Mapping>>,
}

impl Program {
    pub fn new(image: Image, modules: Arc<Modules>) -> Self {
        let image = Arc::new(image);
        Self { types: Arc::new(InfoTables::new(image.clone())), image, modules, mappings: OnceLock::new() }
    }

    /// The same program, over other memory.
    pub fn over(&self, modules: Arc<Modules>) -> Arc<Self> {
        Arc::new(Self { image: self.image.clone(), types: self.types.clone(), modules, mappings: OnceLock::new() })
    }

    pub fn memory(&self) -> &dyn Memory {
        &**self.modules.target()
    }

    /// The memory in which info tables, and what they lead to, are to be read.
    pub fn constants(&self) -> impl Memory {
        Constants(self)
    }

    /// The pointer in one of the runtime's variables.
    pub fn pointer(&self, name: &str) -> Result<Address, ReadError> {
        self.memory().pointer(self.image.at(name))
    }

    /// The 32-bit number in one.
    pub fn count(&self, name: &str) -> Result<u32, ReadError> {
        self.memory().u32(self.image.at(name))
    }

    /// The table of stable names is made just after the heap, and freed just before it.
    pub fn has_heap(&self) -> Result<bool, ReadError> {
        Ok(self.count("SNT_size")? != 0)
    }

    /// What is reserved for megablocks.
    pub fn address_space(&self) -> Result<Range<Address>, ReadError> {
        let bounds = self.memory().words(self.image.at("mblock_address_space"), 2)?;
        Ok(Address(bounds[0])..Address(bounds[1]))
    }

    /// The oldest generation's collector, as the runtime's flags have it.
    pub fn collector(&self) -> Result<&'static str, ReadError> {
        let chosen = [(flags::USE_NONMOVING, "non-moving"), (flags::COMPACT, "compacting"), (flags::SWEEP, "sweeping")];
        for (flag, name) in chosen {
            if self.memory().u8(self.image.at("RtsFlags") + flag)? != 0 {
                return Ok(name);
            }
        }
        Ok("copying")
    }

    pub fn refuse_nonmoving(&self) -> Result<(), HeapError> {
        let why = "the program uses GHC's non-moving collector, whose heap tospace does not know: run it without \
                   --nonmoving-gc";
        match self.memory().u8(self.image.at("RtsFlags") + flags::USE_NONMOVING)? {
            0 => Ok(()),
            _ => Err(HeapError::Unsupported(why.into())),
        }
    }

    /// Whether a word could be an info pointer. The interpreter and the runtime's linker make code outside the program.
    #[inline]
    pub fn points_to_code(&self, word: u64) -> bool {
        let mappings = || self.mappings.get_or_init(|| self.modules.target().mappings().unwrap_or_default());
        let address = Address(word);
        word.is_multiple_of(WORD)
            && (self.image.text.contains(&address)
                || !self.image.data.contains(&address)
                    && Mapping::holding(mappings(), address).is_some_and(|it| it.executable))
    }

    /// The table that a word which [points to code](Self::points_to_code) leads to, if there is one.
    pub fn info(&self, word: u64) -> Option<Info> {
        let constants = self.constants();
        self.types.intern(Info::read(&constants, Address(word))?, &constants)
    }
}

struct Constants<'a>(&'a Program);

impl Memory for Constants<'_> {
    fn read(&self, address: Address, into: &mut [u8]) -> Result<(), ReadError> {
        let Some(bytes) = self.0.image.constant(address, into.len()) else {
            return self.0.memory().read(address, into);
        };
        into.copy_from_slice(bytes);
        Ok(())
    }
}

/// Haskell code keeps its frames in the heap, so the native stack tells nothing past it.
impl ManagedFrames for Program {
    fn step(&self, frame: &StackFrame) -> Option<Step> {
        self.image.is_haskell_code(frame.site()).then_some(Step::Unknown)
    }

    fn describe(&self, frame: &StackFrame) -> Option<Vec<Frame>> {
        self.image.is_haskell_code(frame.site()).then(|| vec![self.image.frame(frame.site())])
    }
}
