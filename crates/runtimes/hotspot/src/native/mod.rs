//! The JVM's native memory, named without NMT. The categories are NMT's.

mod collector;
mod direct;
mod nmt;

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use tospace_heap::follow_list;
use tospace_native::{Counter, Facts, GeneratedCode, Label, NativeFacts, category};
use tospace_protocol::{Address, Frame};
use tospace_target::PAGE;

pub use self::direct::DirectBuffers;
use crate::frames::{CodeCache, Recorded};
use crate::layout::classes::Classes;
use crate::vm::Vm;
use crate::{HotSpot, Result};

const JAVA_HEAP: &str = "Java heap";
const DIRECT_MEMORY: &str = "direct memory";
const METASPACE: &str = "metaspace";
const SHARED_CLASSES: &str = "shared class space";
/// The class space follows the archive, at an alignment of at most this.
const CLASS_SPACE_ALIGNMENT: u64 = 16 << 20;
const MOST_NODES: usize = 1 << 16;

/// The JDK's own, and Netty, which allocates buffers for its callers as NIO does.
const LIBRARY_PACKAGES: [&str; 6] = ["java.", "javax.", "jdk.", "sun.", "com.sun.", "io.netty."];

/// The start of a function's name in the JVM, and the category of what is allocated under it.
#[rustfmt::skip]
const ALLOCATORS: &[(&[&str], &str)] = &[
    (&["Symbol", "StringTable"], "symbol"),
    (&["CodeCache", "CodeBlob", "CodeHeap", "nmethod", "ImmutableOopMap", "AdapterHandler"], category::CODE),
    (&["Compil", "C2Compiler", "Phase", "ci"], "compiler"),
    (&["G1", "PS", "ParallelScavenge", "Serial", "DefNew", "GenCollected", "Z", "Shenandoah", "HeapRegion"], category::GC),
    (&["Jfr", "jfr_"], "tracing"),
    (&["Jvmti", "jvmti_"], "serviceability"),
    (&["ObjectSynchronizer", "ObjectMonitor"], "object monitors"),
    (&["Module", "PackageEntry"], "module"),
    (&["metaspace::"], METASPACE),
    (&["ClassFileParser", "ClassLoader", "InstanceKlass", "SystemDictionary", "Dictionary"], category::CLASSES),
    (&["Thread::Thread", "JavaThread::JavaThread", "JVM_StartThread", "os::create_thread"], nmt::THREADS),
];

pub struct Native {
    hotspot: HotSpot,
    recorded: OnceLock<Option<Recorded>>,
}

impl Native {
    pub fn new(hotspot: HotSpot) -> Self {
        Self { hotspot, recorded: OnceLock::new() }
    }
}

impl NativeFacts for Native {
    fn facts(&self) -> Facts {
        let vm = match self.hotspot.vm() {
            Ok(Some(vm)) => vm,
            Ok(None) => {
                return Facts {
                    notes: vec!["the JVM is starting, so its regions have no names yet".into()],
                    ..Facts::default()
                };
            }
            Err(error) => {
                return Facts { notes: vec![format!("the JVM's regions have no names: {error}")], ..Facts::default() };
            }
        };
        let mut facts = Facts { classes: class_count(vm).ok(), ..Facts::default() };
        let doubt = vm.unless_known("the bounds of metaspace and of the collector's tables");
        facts.notes.extend(doubt.gaps().iter().map(|gap| gap.reason.clone()));
        type Part = fn(&Vm, &mut Facts) -> Result<()>;
        let parts: [(&str, Part); 6] = [
            ("the Java heap", collector::java_heap),
            ("the code cache", code),
            ("metaspace", metaspace),
            ("the shared class space", shared_classes),
            ("some of the collector's tables", collector::tables),
            ("NMT's counters", nmt::counters),
        ];
        for (what, part) in parts {
            if let Err(error) = part(vm, &mut facts) {
                let why = if vm.library.has_symtab() {
                    error.to_string()
                } else {
                    "libjvm.so has no symbol table: install the JDK's debug symbols".into()
                };
                facts.notes.push(format!("{what} could not be read: {why}"));
            }
        }
        facts.counts_own_malloc = !facts.counters.is_empty();
        match self.hotspot.direct.tally(vm) {
            Ok(None) => {}
            Ok(malloc) => facts.counters.push(Counter { category: DIRECT_MEMORY.into(), malloc, arena: None }),
            Err(error) => facts.notes.push(format!("direct memory could not be read: {error}")),
        }
        facts
    }

    fn heap_category(&self) -> &'static str {
        JAVA_HEAP
    }

    fn is_counted(&self, frames: &[Frame]) -> bool {
        frames.iter().any(|frame| frame.function.as_deref() == Some("java.nio.DirectByteBuffer.<init>"))
            && self.hotspot.vm().ok().flatten().is_some_and(|vm| DirectBuffers::can_be_read(vm))
    }

    fn categorize(&self, frames: &[Frame]) -> Option<&'static str> {
        let in_jvm =
            frames.iter().take_while(|frame| frame.module.as_deref() == Some(self.hotspot.library.name())).count();
        let caller = frames.get(in_jvm).and_then(|frame| frame.function.as_deref());
        let is_unsafe = |name: &str, class, method| name.starts_with(class) && name.ends_with(method);
        if caller.is_some_and(|name| {
            is_unsafe(name, "jdk.internal.misc.Unsafe.", "allocateMemory0")
                || is_unsafe(name, "sun.misc.Unsafe.", "allocateMemory")
        }) {
            return Some(DIRECT_MEMORY);
        }
        frames[..in_jvm].iter().filter_map(|frame| frame.function.as_deref()).find_map(|function| {
            ALLOCATORS.iter().find(|(starts, _)| starts.iter().any(|start| function.starts_with(start))).map(|it| it.1)
        })
    }

    fn is_library_frame(&self, frame: &Frame) -> bool {
        let is_application =
            |method: &str| method.contains('.') && !LIBRARY_PACKAGES.iter().any(|package| method.starts_with(package));
        match frame.module.as_deref() {
            Some(module) => [self.hotspot.library.name(), "libjli.so", "java"].contains(&module),
            None => !frame.function.as_deref().is_some_and(is_application),
        }
    }

    fn generated_code(&self) -> Option<&dyn GeneratedCode> {
        let vm = self.hotspot.vm().ok()??;
        Some(self.recorded.get_or_init(|| Some(Recorded(Arc::new(Classes::new(vm).ok()?)))).as_ref()?)
    }
}

/// The value of one of the JVM's static words, by its mangled name.
fn global(vm: &Vm, name: &str) -> Result<u64> {
    Ok(vm.memory().u64(vm.symbol(name)?)?)
}

fn span(start: Address, bytes: u64) -> Range<Address> {
    start..start + bytes
}

/// Array classes too, as NMT counts.
fn class_count(vm: &Arc<Vm>) -> Result<u64> {
    let counters =
        ["_ZN20ClassLoaderDataGraph21_num_instance_classesE", "_ZN20ClassLoaderDataGraph18_num_array_classesE"];
    let counted: Result<u64> = counters.iter().map(|name| Ok(global(vm, name)? & 0xffff_ffff)).sum();
    counted.or_else(|_| Ok(Classes::new(vm)?.loaded()?.len() as u64))
}

fn code(vm: &Vm, facts: &mut Facts) -> Result<()> {
    for [code, segments] in CodeCache::read(vm)?.reservations() {
        facts.labels.extend([
            Label::new(code, category::CODE, "code heap"),
            Label::new(segments, category::CODE, "segment map"),
        ]);
    }
    Ok(())
}

/// Nothing of metaspace is exported. A context's second word is its list, whose third is the first node; a node has the
/// next one, and then the start and the size of its reservation.
fn metaspace(vm: &Vm, facts: &mut Facts) -> Result<()> {
    if vm.symbol("_ZN9Metaspace11_space_listE").is_ok() {
        return metaspace_lists(vm, facts);
    }
    for (name, category) in [("20_class_space_context", category::CLASSES), ("23_nonclass_space_context", METASPACE)] {
        let context = Address(global(vm, &format!("_ZN9metaspace16MetaspaceContext{name}E"))?);
        if context.is_null() {
            continue;
        }
        let mut node = vm.memory().pointer(vm.memory().pointer(context + 8)? + 16)?;
        for _ in 0..MOST_NODES {
            let Ok(&[next, start, size]) = vm.memory().words(node, 3).as_deref() else { break };
            if !(start | size).is_multiple_of(PAGE) {
                return Err(crate::damaged(node, "this is no node of metaspace"));
            }
            facts.labels.push(Label { range: span(Address(start), size), category: category.into(), name: None });
            node = Address(next);
        }
    }
    Ok(())
}

/// Up to JDK 15, a list starts with its first node, and a node with the next. Its `VirtualSpace` is at its ninth word.
fn metaspace_lists(vm: &Vm, facts: &mut Facts) -> Result<()> {
    for (name, category) in [("17_class_space_list", category::CLASSES), ("11_space_list", METASPACE)] {
        let list = Address(global(vm, &format!("_ZN9Metaspace{name}E"))?);
        let first = if list.is_null() { list } else { vm.memory().pointer(list)? };
        for node in follow_list("the nodes of metaspace", first, |node| vm.memory().pointer(node))? {
            let range = vm.pointer(node + 64, "VirtualSpace::_low_boundary")?
                ..vm.pointer(node + 64, "VirtualSpace::_high_boundary")?;
            if !(range.start.0 | range.end.0).is_multiple_of(PAGE) {
                return Err(crate::damaged(node, "this is no node of metaspace"));
            }
            facts.labels.push(Label { range, category: category.into(), name: None });
        }
    }
    Ok(())
}

fn shared_classes(vm: &Vm, facts: &mut Facts) -> Result<()> {
    if vm.int_flag("UseSharedSpaces").is_some() && !vm.flag("UseSharedSpaces") {
        return Ok(());
    }
    let bound =
        |field, symbol| vm.static_pointer(field).or_else(|error| global(vm, symbol).map(Address).map_err(|_| error));
    let (base, top) = (
        bound("MetaspaceObj::_aot_metaspace_base", "_ZN12MetaspaceObj22_shared_metaspace_baseE")?,
        bound("MetaspaceObj::_aot_metaspace_top", "_ZN12MetaspaceObj21_shared_metaspace_topE")?,
    );
    let class_space =
        facts.labels.iter().find(|label| label.category == category::CLASSES).map(|label| label.range.start);
    let end = class_space.filter(|&start| start - top < CLASS_SPACE_ALIGNMENT).unwrap_or(top);
    // Since JDK 25 a guard comes first, at the base of compressed class pointers.
    let guard =
        vm.static_pointer("CompressedKlassPointers::_base").ok().filter(|&guard| base - guard < CLASS_SPACE_ALIGNMENT);
    if !base.is_null() {
        facts.labels.push(Label { range: guard.unwrap_or(base)..end, category: SHARED_CLASSES.into(), name: None });
    }
    Ok(())
}
