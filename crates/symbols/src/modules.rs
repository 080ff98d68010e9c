//! The programs and libraries that a target has loaded.

use std::ffi::CStr;
use std::sync::Arc;

use object::LittleEndian as LE;
use object::elf::{PF_W, PT_LOAD, ProgramHeader64, Rela64, Sym64};
use object::read::elf::{FileHeader, ProgramHeader, Sym};
use parking_lot::RwLock;
use tospace_target::{AT_ENTRY, Address, CallStubs, Mapping, Memory, PAGE, Snapshot, Target};

use crate::Module;
use crate::elf::Header;

/// The kernel leaves the gap between a program's segments free, and this many small libraries may come to lie in it.
const NESTED: usize = 16;

/// A target's modules, as of the first question or the last [`refresh`](Self::refresh).
pub struct Modules {
    target: Arc<dyn Target>,
    /// The process or core itself, from which a module gets its files long after any snapshot.
    origin: Arc<dyn Target>,
    loaded: Arc<RwLock<Option<Loaded>>>,
}

/// In address order.
type Loaded = Arc<[Arc<Module>]>;

impl Modules {
    /// Reads nothing yet.
    pub fn new(target: Arc<dyn Target>) -> Arc<Self> {
        Arc::new(Self { origin: target.clone(), target, loaded: Arc::default() })
    }

    /// The same modules with all that they have parsed, reading memory and mappings from a snapshot.
    pub fn over(&self, snapshot: &Arc<Snapshot>) -> Arc<Self> {
        Arc::new(Self { target: snapshot.clone(), origin: self.origin.clone(), loaded: self.loaded.clone() })
    }

    pub fn target(&self) -> &Arc<dyn Target> {
        &self.target
    }

    /// Reads the mappings again. Modules that are still loaded keep what they have parsed, and so do all once the
    /// process has ended.
    pub fn refresh(&self) {
        let mut loaded = self.loaded.write();
        let mappings = self.target.mappings().unwrap_or_default();
        if mappings.is_empty() {
            return;
        }
        let known = loaded.take().unwrap_or_default();
        let mut found: Vec<Arc<Module>> = Vec::new();
        for (index, mapping) in mappings.iter().enumerate() {
            let names_image = mapping.path.is_some() || mapping.label.as_deref() == Some("[vdso]");
            let is_its_own =
                |it: &Arc<Module>| it.range().contains(&mapping.range.start) && it.mapping.path == mapping.path;
            let inside_last = found.iter().rev().take(NESTED).any(is_its_own);
            if names_image && mapping.file_offset == 0 && !mapping.shared && !inside_last {
                let same = known.iter().find(|module| module.mapping == *mapping).cloned();
                found.extend(same.or_else(|| self.load(&mappings[index..]).map(Arc::new)));
            }
        }
        *loaded = Some(found.into());
    }

    /// The module that starts at the first of `mappings`. An ELF file that is mapped as data is none.
    fn load(&self, mappings: &[Mapping]) -> Option<Module> {
        let first = mappings.first()?;
        let mut own = mappings.iter().filter(|it| it.path.is_some() || it.range == first.range);
        let code = own.by_ref().take_while(|it| it.path == first.path).find(|it| it.executable)?;
        let page = self.target.bytes(first.range.start, PAGE as usize).ok()?;
        let headers = Header::parse(&*page).ok()?.program_headers(LE, &*page).ok()?;
        let loads = || headers.iter().filter(|header| header.p_type(LE) == PT_LOAD);
        let bias = first.range.start.0.wrapping_sub(loads().next()?.p_vaddr(LE) & !(PAGE - 1));
        let span = |load: &ProgramHeader64<LE>| {
            Address(load.p_vaddr(LE)) + bias..Address(load.p_vaddr(LE)) + bias + load.p_memsz(LE)
        };
        let range = first.range.start..loads().map(|load| span(load).end).max()?;
        let writable = loads().filter(|load| load.p_flags(LE).contains(PF_W)).map(span).collect();
        range
            .contains(&code.range.start)
            .then(|| Module::new(self.origin.clone(), first.clone(), range, writable, bias))
    }

    fn list(&self) -> Loaded {
        if self.loaded.read().is_none() {
            self.refresh();
        }
        self.loaded.read().clone().unwrap_or_default()
    }

    /// In address order.
    pub fn all(&self) -> Vec<Arc<Module>> {
        self.list().to_vec()
    }

    /// What a core lacks, if its end was lost or a module's file is not to be had, with the remedy.
    pub fn core_shortfall(&self) -> Option<String> {
        match self.target.as_core()?.missing_bytes() {
            0 if self.executable().is_none() => {
                Some("the core lacks the program's header: name the program with --executable".into())
            }
            0 => self.executable().iter().chain(&*self.list()).find_map(|it| it.file_error().map(ToString::to_string)),
            bytes => Some(format!(
                "the core is cut short by {bytes} bytes: check `ulimit -c` and the free space where it was written"
            )),
        }
    }

    /// The main program.
    pub fn executable(&self) -> Option<Arc<Module>> {
        self.at(Address(self.target.auxv(AT_ENTRY)?))
    }

    /// The first module whose file name starts with `prefix`.
    pub fn named(&self, prefix: &str) -> Option<Arc<Module>> {
        self.list().iter().find(|module| module.name().starts_with(prefix)).cloned()
    }

    /// The module whose code or data holds `address`.
    pub fn at(&self, address: Address) -> Option<Arc<Module>> {
        let list = self.list();
        let before = &list[..list.partition_point(|module| module.range().start <= address)];
        before.iter().rev().take(NESTED).find(|module| module.range().contains(&address)).cloned()
    }
}

impl Module {
    /// What a call in the target needs, if this is its C library.
    pub fn call_stubs(&self, memory: &dyn Memory) -> Option<CallStubs> {
        let (text, address) = (self.section(".text")?, |name| Some(self.exported(name)?.address));
        CallStubs::find(memory, (text.address, text.data), address("__errno_location")?, address("wmemcpy")?)
    }

    /// The name that a slot of the global offset table is bound to, and the module's own definition if it has one. It
    /// costs a search of the file's relocations, so a slot that is bound lazily has an answer too.
    pub fn import_at(&self, slot: Address) -> Option<(&str, Option<Address>)> {
        let data = |name| self.section(name).map_or(&[][..], |section| section.data);
        let table = |name| object::slice_from_all_bytes::<Rela64<LE>>(data(name)).unwrap_or_default().iter();
        let is_named = |relocation: &&Rela64<LE>| relocation.r_sym(LE, false) != 0;
        // Linkers put the many relative relocations first.
        let mut named = table(".rela.plt").filter(is_named).chain(table(".rela.dyn").rev().take_while(is_named));
        let relocation = named.find(|it| it.r_offset.get(LE) == slot.0.wrapping_sub(self.bias()))?;
        let symbols = object::slice_from_all_bytes::<Sym64<LE>>(data(".dynsym")).ok()?;
        let symbol = symbols.get(relocation.r_sym(LE, false) as usize)?;
        let name = CStr::from_bytes_until_nul(data(".dynstr").get(symbol.st_name(LE) as usize..)?).ok()?;
        let own = (!symbol.is_undefined(LE)).then(|| Address(symbol.st_value(LE)) + self.bias());
        Some((name.to_str().ok()?, own))
    }
}
