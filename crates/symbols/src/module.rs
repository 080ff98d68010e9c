//! A program or library as it is loaded in the target.

use std::fmt;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use object::read::elf::{SectionHeader, Sym};
use object::{LittleEndian as LE, elf};
use parking_lot::Mutex;
use tospace_protocol::Frame;
use tospace_target::{Address, CarriedModule, MappedFile, Mapping, Memory, Target};

use crate::FrameLayout;
use crate::cfi::{FrameTable, Unwound};
use crate::describe::Names;
use crate::elf::{Elf, Reader};
use crate::symbol_table::{self, Entry, SymbolTable};
use crate::{StackFrame, debug_file, from_memory, portable};

/// A named function or variable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Symbol<'a> {
    /// As the file spells it, mangled.
    pub name: &'a str,
    /// Where it is in the target.
    pub address: Address,
    pub size: u64,
}

/// A section of a module's file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Section<'a> {
    /// Where it is in the target, if it is loaded.
    pub address: Address,
    pub size: u64,
    /// The bytes in the file: not relocated, not decompressed, and none for `.bss`.
    pub data: &'a [u8],
}

/// A loaded ELF file. Each part is read when it is first needed.
pub struct Module {
    target: Arc<dyn Target>,
    /// The mapping of the file's start.
    pub(crate) mapping: Mapping,
    name: String,
    range: Range<Address>,
    writable: Vec<Range<Address>>,
    bias: u64,
    file: OnceLock<io::Result<Elf>>,
    substitute: OnceLock<Option<Elf>>,
    debug_file: OnceLock<Option<Elf>>,
    symtab: OnceLock<Option<SymbolTable>>,
    dynsym: OnceLock<Option<SymbolTable>>,
    dwarf: OnceLock<Option<Arc<gimli::Dwarf<Reader>>>>,
    needs: portable::Needs,
    eh_frame: OnceLock<Option<FrameTable<gimli::EhFrame<Reader>>>>,
    debug_frame: OnceLock<Option<FrameTable<gimli::DebugFrame<Reader>>>>,
    names: Mutex<Option<Names>>,
}

impl Module {
    pub(crate) fn new(
        target: Arc<dyn Target>,
        mapping: Mapping,
        range: Range<Address>,
        writable: Vec<Range<Address>>,
        bias: u64,
    ) -> Self {
        let file_name = mapping.path.as_deref().and_then(Path::file_name).map(|name| name.to_string_lossy().into());
        Self {
            target,
            name: file_name.or_else(|| mapping.label.clone()).unwrap_or_default(),
            mapping,
            range,
            writable,
            bias,
            file: OnceLock::new(),
            substitute: OnceLock::new(),
            debug_file: OnceLock::new(),
            symtab: OnceLock::new(),
            dynsym: OnceLock::new(),
            dwarf: OnceLock::new(),
            needs: portable::Needs::default(),
            eh_frame: OnceLock::new(),
            debug_frame: OnceLock::new(),
            names: Mutex::new(None),
        }
    }

    /// The file's name, without its folder.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The path on the target's file system.
    pub fn path(&self) -> &Path {
        self.mapping.path.as_deref().unwrap_or(Path::new(&self.name))
    }

    /// What to add to an address in the file to get the address in the target.
    pub fn bias(&self) -> u64 {
        self.bias
    }

    /// From the first loaded byte to the end of `.bss`.
    pub fn range(&self) -> Range<Address> {
        self.range.clone()
    }

    pub fn build_id(&self) -> Option<&[u8]> {
        self.file()?.build_id()
    }

    /// Why the module's file is not to be had, with the remedy. A live target's may still have its exported symbols.
    pub fn file_error(&self) -> Option<&io::Error> {
        self.opened().as_ref().err()
    }

    /// Opens the file and its debug file now, so that they can be read once the process has gone.
    pub fn open_files(&self) {
        self.debug_file();
    }

    /// Whether local symbols are known, from the file or from its debug file.
    pub fn has_symtab(&self) -> bool {
        self.symtab().is_some()
    }

    /// A symbol by its mangled name; a global one before a local one. Thread-local variables are left out.
    pub fn symbol(&self, name: &str) -> Option<Symbol<'_>> {
        self.exported(name).or_else(|| {
            let table = self.table()?;
            let entry = table.named(name.as_bytes())?;
            self.needs.data.store(true, Ordering::Relaxed);
            self.placed(table.name(entry), entry)
        })
    }

    /// The offset and size of a thread-local variable in the module's [block](crate::ThreadStorage).
    pub fn thread_local(&self, name: &str) -> Option<(u64, u64)> {
        self.table()?.thread_local(name.as_bytes()).map(|entry| (entry.st_value(LE), entry.st_size(LE)))
    }

    /// A symbol by the GNU hash table alone, which makes a miss cheap.
    pub fn exported(&self, name: &str) -> Option<Symbol<'_>> {
        let (name, entry) = symbol_table::exported(self.file()?, name.as_bytes())?;
        self.needs.data.store(true, Ordering::Relaxed);
        self.placed(name, entry)
    }

    /// Every symbol, in the file's order.
    pub fn symbols(&self) -> impl Iterator<Item = Symbol<'_>> {
        let table = self.table().into_iter();
        table.flat_map(|table| table.placed().filter_map(|(_, entry)| self.placed(table.name(entry), entry)))
    }

    /// The symbols whose mangled names start with one of `prefixes`: a function whatever its parameters, say.
    pub fn symbols_starting_with(&self, prefixes: &[&str]) -> Vec<Symbol<'_>> {
        let Some(table) = self.table() else { return Vec::new() };
        table.starting_with(prefixes).into_iter().filter_map(|entry| self.placed(table.name(entry), entry)).collect()
    }

    /// The symbol whose extent holds `address`. One with no size reaches to the next, if it is a function.
    pub fn symbol_at(&self, address: Address) -> Option<Symbol<'_>> {
        let table = self.table()?;
        let probe = address.0.wrapping_sub(self.bias);
        let entry = table.at(probe)?;
        let start = entry.st_value(LE);
        let same_section = || {
            let holds = |section: &elf::SectionHeader64<LE>, at: u64| {
                at.wrapping_sub(section.sh_addr(LE)) < section.sh_size(LE)
            };
            let sections = self.file().map(Elf::sections).unwrap_or_default();
            sections.iter().any(|it| it.sh_addr(LE) != 0 && holds(it, start) && holds(it, probe))
        };
        let reaches = || self.has_symtab() && entry.st_type() == elf::STT_FUNC && same_section();
        self.placed(table.name(entry), entry).filter(|symbol| symbol.size > 0 || start == probe || reaches())
    }

    pub fn section(&self, name: &str) -> Option<Section<'_>> {
        let file = self.file()?;
        let section = file.section(name)?;
        let address = Address(section.sh_addr(LE)) + self.bias;
        Some(Section { address, size: section.sh_size(LE), data: section.data(LE, &*file.0).ok()? })
    }

    /// The address and bytes of `.text`. Once it has been asked for, a dump carries the module's code and relocations.
    pub fn code(&self) -> Option<(Address, MappedFile)> {
        self.needs.code.store(true, Ordering::Relaxed);
        let file = self.file()?;
        let section = file.section(".text")?;
        Some((Address(section.sh_addr(LE)) + self.bias, file.contents(section)?))
    }

    /// The debug information, from the file or its debug file. Its addresses lack the [`bias`](Self::bias).
    pub fn dwarf(&self) -> Option<&Arc<gimli::Dwarf<Reader>>> {
        self.needs.dwarf.store(true, Ordering::Relaxed);
        self.load_dwarf()
    }

    /// What a dump needs to stand in for the file.
    pub fn to_carried(&self) -> Option<CarriedModule> {
        let image = portable::copy(self.file()?, self.debug_file(), &self.needs)?;
        // What was rebuilt from memory has no loaded section, so all of the module must come from memory.
        let is_remnant = !self.file()?.sections().iter().any(|it| it.sh_flags(LE).contains(elf::SHF_ALLOC));
        let writable = if is_remnant { vec![self.range()] } else { self.writable.clone() };
        Some(CarriedModule { range: self.range(), writable, image: image.into() })
    }

    /// The function at `pc`, after those inlined into it there. Never empty.
    pub fn describe(&self, pc: Address) -> Vec<Frame> {
        self.names.lock().get_or_insert_with(|| Names::new(self)).at(self, pc)
    }

    /// Whether [`describe`](Self::describe) has been called.
    pub(crate) fn has_names(&self) -> bool {
        self.names.try_lock().is_none_or(|names| names.is_some())
    }

    /// `None` if no call frame information covers the frame's code.
    pub(crate) fn unwind(&self, memory: &dyn Memory, frame: &StackFrame) -> Option<Unwound> {
        let site = frame.site().0.wrapping_sub(self.bias);
        let by_eh_frame = self.eh_frame().and_then(|table| table.unwind(site, &frame.registers, memory));
        by_eh_frame.or_else(|| self.debug_frame()?.unwind(site, &frame.registers, memory))
    }

    /// The form of the frame that is making the call at `site`, if it has a caller and a simple form.
    pub fn frame_layout(&self, site: Address) -> Option<FrameLayout> {
        let site = site.0.wrapping_sub(self.bias);
        self.eh_frame().and_then(|table| table.layout(site)).or_else(|| self.debug_frame()?.layout(site))
    }

    fn eh_frame(&self) -> Option<&FrameTable<gimli::EhFrame<Reader>>> {
        self.eh_frame.get_or_init(|| FrameTable::eh_frame(self.file()?)).as_ref()
    }

    fn debug_frame(&self) -> Option<&FrameTable<gimli::DebugFrame<Reader>>> {
        let load = || FrameTable::debug_frame(self.file()?).or_else(|| FrameTable::debug_frame(self.debug_file()?));
        self.debug_frame.get_or_init(load).as_ref()
    }

    pub(crate) fn dwarf_file(&self) -> Option<&Elf> {
        self.file().filter(|file| file.has_dwarf()).or_else(|| self.debug_file().filter(|file| file.has_dwarf()))
    }

    pub(crate) fn load_dwarf(&self) -> Option<&Arc<gimli::Dwarf<Reader>>> {
        let load = || {
            let file = self.dwarf_file()?;
            let mut dwarf = file.dwarf();
            if let Some(supplement) = debug_file::supplement(&*self.target, self.path(), file) {
                dwarf.set_sup(supplement.dwarf());
            }
            Some(Arc::new(dwarf))
        };
        self.dwarf.get_or_init(load).as_ref()
    }

    fn opened(&self) -> &io::Result<Elf> {
        self.file.get_or_init(|| self.target.open_mapped(&self.mapping).map(Elf))
    }

    pub(crate) fn file(&self) -> Option<&Elf> {
        self.opened().as_ref().ok().or_else(|| self.substitute.get_or_init(|| self.find_substitute()).as_ref())
    }

    /// For a live target's file that is gone: the same build installed anew, or else what memory holds.
    fn find_substitute(&self) -> Option<Elf> {
        let start = self.target.is_live().then_some(self.range.start)?;
        let from_memory = from_memory::rebuild(&*self.target, start, self.bias)?;
        let is_same_build = |file: &Elf| from_memory.build_id().is_some_and(|id| file.build_id() == Some(id));
        self.target.open_path(self.path()).ok().map(Elf).filter(is_same_build).or(Some(from_memory))
    }

    pub(crate) fn debug_file(&self) -> Option<&Elf> {
        let carried = || self.target.as_core()?.carried(self.range.start).map(Elf);
        self.debug_file
            .get_or_init(|| debug_file::find(&*self.target, self.path(), self.file()?).or_else(carried))
            .as_ref()
    }

    fn symtab(&self) -> Option<&SymbolTable> {
        let of = |file: Option<&Elf>| SymbolTable::new(file?, elf::SHT_SYMTAB);
        self.symtab.get_or_init(|| of(self.file()).or_else(|| of(self.debug_file()))).as_ref()
    }

    /// The fullest table there is.
    fn table(&self) -> Option<&SymbolTable> {
        self.symtab().or_else(|| self.dynsym.get_or_init(|| SymbolTable::new(self.file()?, elf::SHT_DYNSYM)).as_ref())
    }

    fn placed<'a>(&self, name: &'a [u8], entry: &Entry) -> Option<Symbol<'a>> {
        let address = Address(entry.st_value(LE)) + self.bias;
        Some(Symbol { name: str::from_utf8(name).ok()?, address, size: entry.st_size(LE) })
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {:?}", self.name, self.range)
    }
}
