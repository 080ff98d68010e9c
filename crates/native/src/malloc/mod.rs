//! The allocators of a process, walked from outside with no debug symbols and no pause.

mod allocator;
mod blocks;
mod free_list;
mod glibc;
mod inventory;
mod jemalloc;
mod mimalloc;
mod musl;
mod page_map;
mod sizes;
mod tcmalloc;

use std::sync::Arc;

use tospace_job::{Interrupted, Job};
use tospace_symbols::{Module, Modules};
use tospace_target::{Mapping, is_glibc};

use self::allocator::{Allocator, Found};
pub use self::blocks::{Block, Blocks};
pub(crate) use self::inventory::{Context, Flaw, Inventory, Keep};
pub(crate) use self::sizes::Sizes;
use crate::residency::Residency;

pub(crate) const MUSL: &str = "musl";
const GLIBC: &str = "glibc";

type Find = fn(&Modules, &Module, &[Mapping]) -> Found;

/// An exported symbol that identifies each allocator, its name, and how to find its heap.
const ALLOCATORS: [(&str, &str, Option<Find>); 7] = [
    ("mi_malloc", "mimalloc", Some(mimalloc::find)),
    ("mallctl", "jemalloc", Some(jemalloc::find)),
    ("je_mallctl", "jemalloc", Some(jemalloc::find)),
    ("_rjem_mallctl", "jemalloc", Some(jemalloc::find)),
    ("tc_malloc", "tcmalloc", Some(tcmalloc::find)),
    ("__scudo_print_stats", "scudo", None),
    ("__asan_init", "AddressSanitizer", None),
];

/// Every allocator in a process. A program may call one by its own names while the C library's serves `malloc`.
pub(crate) struct Malloc {
    /// The one that serves `malloc`.
    pub name: String,
    /// Why that one cannot be walked.
    pub refusal: Option<String>,
    /// Why others cannot.
    other_refusals: Vec<String>,
    /// glibc's comes last, since it searches the memory that the others leave.
    allocators: Vec<Box<dyn Allocator>>,
}

impl Malloc {
    /// Reads the allocators' static data, which can make a page of it resident.
    pub fn find(modules: &Modules, mappings: &[Mapping]) -> Self {
        let all = modules.all();
        let libcs: Vec<_> = all.iter().filter(|module| is_libc(module)).cloned().collect();
        let musl_loader = modules.named("ld-musl").or_else(|| modules.named("libc.so").filter(|it| is_musl(it)));
        let is_static = libcs.is_empty() && musl_loader.is_none();
        let program = modules.executable().filter(|_| is_static);
        let glibc = glibc::find(modules, libcs.iter().chain(&program), mappings);
        let musl_home = musl_loader.as_ref().or(program.as_ref().filter(|_| glibc.is_none()));
        let musl = musl_home.and_then(|module| musl::find(modules, module, mappings));

        let replaced = replacement(&all, glibc.is_some() || musl.is_some());
        let (name, refusal) = match &replaced {
            Some((name, _)) => (name.as_str(), Some(format!("tospace cannot walk the heap of {name}"))),
            None if glibc.is_some() => (GLIBC, None),
            None if musl.is_some() => (MUSL, None),
            None if musl_loader.is_some() => {
                (MUSL, Some("musl's heap was not found (tospace walks that of musl 1.2.1 and later)".into()))
            }
            None if is_static => ("unknown", Some("no known allocator was found".into())),
            // There is no arena before the first call of malloc, which moves the break.
            None => {
                let may_be_used = mappings.iter().any(|it| it.label.as_deref() == Some("[heap]"));
                let may_be_used = may_be_used || !modules.target().is_live();
                (GLIBC, may_be_used.then(|| "glibc's main arena was not found in its data".into()))
            }
        };
        let mut this = Self { name: name.into(), refusal, other_refusals: Vec::new(), allocators: Vec::new() };
        for module in &all {
            let Some(&(_, _, Some(find))) = identify(module) else { continue };
            let serves_malloc = replaced.as_ref().is_some_and(|(_, provider)| Arc::ptr_eq(provider, module));
            match find(modules, module, mappings) {
                Ok(allocator) => {
                    this.allocators.extend(allocator);
                    this.refusal.take_if(|_| serves_malloc);
                }
                Err(reason) if serves_malloc => this.refusal = Some(reason),
                Err(reason) => this.other_refusals.push(format!("{reason}, so its blocks are left out")),
            }
        }
        this.allocators.extend(musl.into_iter().chain(glibc));
        this
    }

    pub fn walk<'a>(&self, context: &'a Context<'a>) -> Result<Inventory<'a>, Interrupted> {
        let mut inventory = Inventory::new(context);
        inventory.omissions.clone_from(&self.other_refusals);
        for allocator in &self.allocators {
            inventory.framing = allocator.framing();
            allocator.walk(context, &mut inventory)?;
        }
        Ok(inventory)
    }

    pub fn blocks(
        &self,
        modules: &Modules,
        mappings: &[Mapping],
        keep: Keep,
        job: &Job,
    ) -> Result<Blocks, Interrupted> {
        let target = modules.target();
        let residency = target.proc_dir().and_then(|dir| Residency::read(&dir).ok());
        let unclaimed = mappings.iter().map(|mapping| mapping.range.clone()).collect();
        let context = Context::new(&**target, mappings, unclaimed, residency.as_ref(), keep, job);
        Ok(Blocks::new(&self.name, self.refusal.clone(), self.walk(&context)?))
    }
}

pub(crate) fn is_libc(module: &Module) -> bool {
    is_glibc(module.name())
}

/// musl's loader is a link to its `libc.so`, and exports the stages of its own start.
fn is_musl(module: &Module) -> bool {
    module.exported("__dls3").is_some()
}

fn identify(module: &Module) -> Option<&'static (&'static str, &'static str, Option<Find>)> {
    ALLOCATORS.iter().find(|(symbol, ..)| module.exported(symbol).is_some())
}

/// The name and the module of an allocator that has taken the place of the C library's.
pub(crate) fn replacement(modules: &[Arc<Module>], libc_is_used: bool) -> Option<(String, Arc<Module>)> {
    let provides = |module: &&Arc<Module>| !is_libc(module) && !is_musl(module) && module.exported("malloc").is_some();
    modules.iter().filter(provides).find_map(|module| {
        // Old loaders have a malloc of their own, and wrappers pass their calls on.
        let unknown = (!libc_is_used && !module.name().starts_with("ld-")).then(|| module.name());
        Some((identify(module).map(|(_, name, _)| *name).or(unknown)?.to_owned(), module.clone()))
    })
}

/// Every block of every allocator. It costs one walk, and 40 bytes for each run of like blocks. Pause the target for
/// an exact answer.
pub fn malloc_blocks(modules: &Modules, job: &Job) -> Result<Blocks, Interrupted> {
    let mappings = modules.target().mappings().unwrap_or_default();
    Malloc::find(modules, &mappings).blocks(modules, &mappings, Keep::All, job)
}
