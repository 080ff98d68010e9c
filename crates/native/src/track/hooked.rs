//! Which functions of a program are hooked.

use std::ops::Range;
use std::sync::Arc;

use tospace_protocol::{Address, Error, ErrorKind};
use tospace_symbols::{Module, Modules};
use tospace_target::AT_BASE;

use super::layout::Hook;
use crate::census::RECORDER_FILE;
use crate::malloc::{is_libc, replacement};

const ALLOCATION: &[(Hook, &[&str])] = &[
    (Hook::Free, &["free"]),
    (Hook::Malloc, &["malloc", "valloc", "pvalloc"]),
    (Hook::Calloc, &["calloc"]),
    (Hook::Memalign, &["memalign", "aligned_alloc"]),
    (Hook::PosixMemalign, &["posix_memalign"]),
    (Hook::Realloc, &["realloc"]),
];
/// The C and C++ libraries implement these with the functions above. An allocator that replaces malloc may not.
#[rustfmt::skip]
const REPLACED: &[(Hook, &[&str])] = &[
    (Hook::Free, &[
        "free_sized", "free_aligned_sized", "dallocx", "sdallocx", "_ZdlPv", "_ZdaPv", "_ZdlPvm", "_ZdaPvm",
        "_ZdlPvRKSt9nothrow_t", "_ZdaPvRKSt9nothrow_t", "_ZdlPvSt11align_val_t", "_ZdaPvSt11align_val_t",
        "_ZdlPvmSt11align_val_t", "_ZdaPvmSt11align_val_t", "_ZdlPvSt11align_val_tRKSt9nothrow_t",
        "_ZdaPvSt11align_val_tRKSt9nothrow_t",
    ]),
    (Hook::Malloc, &[
        "mallocx", "_Znwm", "_Znam", "_ZnwmRKSt9nothrow_t", "_ZnamRKSt9nothrow_t", "_ZnwmSt11align_val_t",
        "_ZnamSt11align_val_t", "_ZnwmSt11align_val_tRKSt9nothrow_t", "_ZnamSt11align_val_tRKSt9nothrow_t",
    ]),
    (Hook::Realloc, &["rallocx"]),
    (Hook::Reallocarray, &["reallocarray"]),
    (Hook::Strdup, &["strdup", "strndup"]),
];
const MAPPING: &[(Hook, &[&str])] = &[
    (Hook::Mmap, &["mmap", "mmap64"]),
    (Hook::Munmap, &["munmap"]),
    (Hook::Mprotect, &["mprotect"]),
    (Hook::Mremap, &["mremap"]),
    (Hook::Tag, &["posix_madvise"]),
];
const EXEC: &[(Hook, &[&str])] = &[(Hook::Execve, &["execve", "fexecve"])];
const LOADER: &[(Hook, &[&str])] = &[(Hook::Loader, &["_dl_debug_state"])];
/// Bounds the walk of the loader's list.
const MAX_LIBRARIES: usize = 1 << 16;

pub(super) struct Function {
    pub module: Arc<Module>,
    pub name: &'static str,
    pub code: Range<Address>,
    pub hook: Hook,
    /// Its stub may count down to the next sample itself, as the function jumps to no other that is hooked.
    pub counts_in_stub: bool,
}

/// The functions to hook: those of every copy of the C library, and of each allocator that comes before it.
pub(super) struct Hooked {
    pub functions: Vec<Function>,
    /// For each module, the code from its first allocation function to its last.
    allocators: Vec<Range<Address>>,
    follows_exec: bool,
}

impl Hooked {
    pub fn new(modules: &Modules, follows_exec: bool) -> Self {
        let mut hooked = Self { functions: Vec::new(), allocators: Vec::new(), follows_exec };
        hooked.refresh(modules);
        hooked
    }

    pub fn refresh(&mut self, modules: &Modules) {
        (self.functions, self.allocators) = Default::default();
        for module in up_to_libc(modules).iter().filter(|it| !is_libc(it) && defines_malloc(it)) {
            // An allocator that is not known may be a wrapper.
            let is_known = replacement(std::slice::from_ref(module), true).is_some();
            self.add_allocator(module, &[ALLOCATION, REPLACED].concat(), is_known);
        }
        for libc in modules.all().iter().filter(|module| is_libc(module)) {
            self.add_allocator(libc, ALLOCATION, true);
            self.add(libc, if self.follows_exec { EXEC } else { &[] }, false);
        }
        loader(modules).iter().for_each(|loader| self.add(loader, LOADER, false));
    }

    fn add_allocator(&mut self, module: &Arc<Module>, table: &[(Hook, &[&'static str])], is_known: bool) {
        let first = self.functions.len();
        self.add(module, table, is_known);
        let code = self.functions[first..].iter().map(|function| function.code.clone());
        self.allocators.extend(code.reduce(|all, one| all.start.min(one.start)..all.end.max(one.end)));
        self.add(module, MAPPING, false);
    }

    fn add(&mut self, module: &Arc<Module>, table: &[(Hook, &[&'static str])], is_known: bool) {
        for (hook, name) in table.iter().flat_map(|&(hook, names)| names.iter().map(move |&name| (hook, name))) {
            let Some(symbol) = module.exported(name) else { continue };
            if self.functions.iter().all(|function| function.code.start != symbol.address) {
                let (code, counts_in_stub) =
                    (symbol.address..symbol.address + symbol.size, is_known && name == "malloc");
                self.functions.push(Function { module: module.clone(), name, code, hook, counts_in_stub });
            }
        }
    }

    /// Whether an allocation that is called from here is part of another, as when realloc calls malloc. After a tail
    /// call the caller is the outer function's hook.
    pub fn is_in_allocator(&self, module: &Module, pc: Address) -> bool {
        module.name().contains(RECORDER_FILE) || self.allocators.iter().any(|code| code.contains(&pc))
    }

    /// The functions of each C library that `dlmopen` has mapped, and whose constructor has yet to set its `environ`.
    pub fn unstarted(&self, modules: &Modules) -> Vec<&Function> {
        let main = up_to_libc(modules).pop().map(|libc| libc.range());
        let is_unstarted = |module: &Module| {
            let environ = || modules.target().u64(module.exported("environ")?.address).ok();
            is_libc(module) && main.as_ref().is_some_and(|main| *main != module.range()) && environ() == Some(0)
        };
        self.functions.iter().filter(|function| is_unstarted(&function.module)).collect()
    }
}

fn defines_malloc(module: &Module) -> bool {
    module.exported("malloc").is_some_and(|symbol| symbol.size > 0)
}

fn loader(modules: &Modules) -> Option<Arc<Module>> {
    modules.all().into_iter().find(|module| module.name().starts_with("ld-") && module.exported("_r_debug").is_some())
}

/// The modules of the program's own namespace in the order of symbol look-up, as far as the C library.
fn up_to_libc(modules: &Modules) -> Vec<Arc<Module>> {
    /// Offsets in `struct r_debug` and `struct link_map`.
    const R_MAP: u64 = 8;
    const L_LD: u64 = 16;
    const L_NEXT: u64 = 24;
    let pointer = |at: Address| modules.target().u64(at).ok().filter(|&word| word != 0).map(Address);
    let first = loader(modules).and_then(|loader| pointer(loader.exported("_r_debug")?.address + R_MAP));
    let links = std::iter::successors(first, |&link| pointer(link + L_NEXT)).take(MAX_LIBRARIES);
    let mut found = Vec::new();
    for module in links.filter_map(|link| modules.at(pointer(link + L_LD)?)) {
        found.push(module.clone());
        if is_libc(&module) {
            break;
        }
    }
    found
}

pub(super) fn refusal(modules: &Modules, why: &str) -> Error {
    let pid = modules.target().pid();
    Error::new(ErrorKind::Unsupported, format!("cannot track process {pid}, as {why}. The census still works"))
}

/// Gives the C library of a program that can be tracked: the one that the program itself is linked with.
pub(super) fn check_program(modules: &Modules) -> Result<Arc<Module>, Error> {
    modules.refresh();
    let (loaded, program) = (up_to_libc(modules), modules.executable());
    let Some(libc) = loaded.last().filter(|module| is_libc(module)) else {
        let is_static = modules.target().auxv(AT_BASE).unwrap_or(0) == 0;
        let why = if is_static {
            "it is statically linked, so no library can be loaded into it"
        } else {
            "it does not use glibc"
        };
        return Err(refusal(modules, why));
    };
    if program.is_some_and(|program| defines_malloc(&program)) {
        return Err(refusal(modules, "its allocator is linked into the program, whose own calls cannot be hooked"));
    }
    Ok(libc.clone())
}
