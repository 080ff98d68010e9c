//! The code of the module that holds V8, and the functions that it imports.

use std::sync::Arc;

use iced_x86::{Decoder, DecoderOptions, Mnemonic, Register};
use parking_lot::RwLock;
use rustc_hash::{FxHashMap, FxHashSet};
use tospace_symbols::Module;
use tospace_target::{Address, MappedFile};

/// What an entry of the GOT stands for. The entry itself is not read, since it may not be bound yet.
#[derive(Clone)]
pub enum Import {
    Own(u64),
    Library(Arc<str>),
}

/// Code comes from the file, where no breakpoint has changed it.
pub struct Image {
    module: Option<Arc<Module>>,
    text: MappedFile,
    start: u64,
    /// Functions that return 0 at once.
    skipped: FxHashSet<u64>,
    imports: RwLock<FxHashMap<u64, Option<Import>>>,
}

impl Image {
    pub fn new(module: &Arc<Module>, skipped: impl IntoIterator<Item = Address>) -> Option<Self> {
        let (start, text) = module.code()?;
        let skipped = skipped.into_iter().map(|address| address.0).collect();
        Some(Self { module: Some(module.clone()), text, start: start.0, skipped, imports: RwLock::default() })
    }

    #[cfg(test)]
    pub fn of_bytes(start: u64, code: &[u8]) -> Self {
        Self {
            module: None,
            text: code.to_vec().into(),
            start,
            skipped: FxHashSet::default(),
            imports: RwLock::default(),
        }
    }

    /// `.text`, and its address.
    pub fn code(&self) -> (&[u8], u64) {
        (&self.text, self.start)
    }

    pub(super) fn is_skipped(&self, function: u64) -> bool {
        self.skipped.contains(&function)
    }

    /// The entry of the GOT through which the PLT entry at `pc` jumps.
    pub(super) fn plt_slot(&self, pc: u64) -> Option<u64> {
        let in_section = |name| {
            let section = self.module.as_ref()?.section(name)?;
            section.data.get(pc.checked_sub(section.address.0)? as usize..).filter(|rest| !rest.is_empty())
        };
        let code = [".plt", ".plt.sec", ".plt.got"].into_iter().find_map(in_section)?;
        let jump = Decoder::with_ip(64, code, pc, DecoderOptions::NONE)
            .into_iter()
            .find(|it| it.mnemonic() != Mnemonic::Endbr64)?;
        (jump.mnemonic() == Mnemonic::Jmp && jump.memory_base() == Register::RIP).then(|| jump.memory_displacement64())
    }

    pub(super) fn import(&self, slot: u64) -> Option<Import> {
        let known = self.imports.read().get(&slot).cloned();
        known.unwrap_or_else(|| self.imports.write().entry(slot).or_insert(self.relocation(slot)).clone())
    }

    fn relocation(&self, slot: u64) -> Option<Import> {
        let (name, own) = self.module.as_ref()?.import_at(Address(slot))?;
        Some(own.map_or_else(|| Import::Library(name.into()), |own| Import::Own(own.0)))
    }
}
