//! Where each thread has a module's thread-local variables, by variant II of the ELF TLS ABI.

use object::LittleEndian as LE;
use object::elf::{self, Rela64, Sym64};
use object::read::elf::{FileHeader, ProgramHeader, Sym};
use tospace_target::{Address, Memory, PAGE, Thread};

use crate::elf::Header;
use crate::{Module, Modules};

/// How to get from a thread pointer to one module's block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ThreadStorage {
    /// The block lies this far from every thread pointer.
    Static(u64),
    /// The module's id, which indexes glibc's dynamic thread vector.
    Glibc(u64),
    /// The same for musl's.
    Musl(u64),
}

impl ThreadStorage {
    /// `None` if the module has no thread-local variable, or reaches its own only through TLS descriptors.
    pub fn of(modules: &Modules, module: &Module) -> Option<Self> {
        let memory = modules.target();
        if modules.executable()?.range() == module.range() {
            let page = memory.bytes(module.range().start, PAGE as usize).ok()?;
            let headers = Header::parse(&*page).ok()?.program_headers(LE, &*page).ok()?;
            let segment = headers.iter().find(|header| header.p_type(LE) == elf::PT_TLS)?;
            let (start, size) = (segment.p_vaddr(LE), segment.p_memsz(LE));
            let padding = start.wrapping_add(size).wrapping_neg() & segment.p_align(LE).saturating_sub(1);
            return Some(Self::Static(size.wrapping_add(padding).wrapping_neg()));
        }
        // The loader has left the answer in the library's own GOT. Asking for the code makes a dump carry relocations.
        module.code()?;
        let symbols: &[Sym64<LE>] = object::slice_from_all_bytes(module.section(".dynsym")?.data).ok()?;
        let relocations: &[Rela64<LE>] = object::slice_from_all_bytes(module.section(".rela.dyn")?.data).ok()?;
        relocations.iter().find_map(|relocation| {
            let index = relocation.r_sym(LE, false) as usize;
            let symbol = symbols.get(index).filter(|symbol| index == 0 || !symbol.is_undefined(LE))?;
            let resolved = || memory.uint(Address(relocation.r_offset.get(LE)) + module.bias(), 8).ok();
            let offset = symbol.st_value(LE).wrapping_add_signed(relocation.r_addend.get(LE));
            match relocation.r_type(LE, false) {
                elf::R_X86_64_TPOFF64 => Some(Self::Static(resolved()?.wrapping_sub(offset))),
                elf::R_X86_64_DTPMOD64 if modules.named("ld-musl").is_some() => resolved().map(Self::Musl),
                elf::R_X86_64_DTPMOD64 => resolved().map(Self::Glibc),
                _ => None,
            }
        })
    }

    /// `None` if the thread has no block yet: that of a library from `dlopen` is made on first use.
    pub fn block(self, memory: &dyn Memory, thread: &Thread) -> Option<Address> {
        const UNALLOCATED: u64 = u64::MAX;
        let pointer = Some(thread.registers.thread_pointer).filter(|pointer| !pointer.is_null())?;
        let (id, entry_bytes, length_before) = match self {
            Self::Static(distance) => return Some(pointer + distance),
            Self::Glibc(id) => (id, 16, 16),
            Self::Musl(id) => (id, 8, 0),
        };
        let vector = memory.pointer(pointer + 8).ok()?;
        memory.uint(vector - length_before, 8).ok().filter(|&length| id <= length)?;
        let block = memory.uint(vector + id.wrapping_mul(entry_bytes), 8).ok()?;
        (block != 0 && block != UNALLOCATED).then_some(Address(block))
    }
}
