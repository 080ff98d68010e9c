//! What the JVM keeps alive for each class loader: its classes, their constants and its modules.
//!
//! They live as long as the loader does. A hidden class that can be unloaded on its own stands in for a loader.

use rustc_hash::{FxHashMap, FxHashSet};
use tospace_heap::{CellKind, TypeId};
use tospace_protocol::Address;

use super::View;
use super::decoder::CellDecoder;
use crate::layout::WORD;
use crate::vm::{pointer_in, uint_in};
use crate::{Result, damaged};

/// A chunk of a loader's handles has this many slots, then the number in use, then the next chunk.
const CHUNK_SLOTS: u64 = 32;
const MOST_CHUNKS: usize = 1 << 20;
const BUILT_IN: [&str; 2] = ["jdk.internal.loader.ClassLoaders$", "sun.misc.Launcher$"];

/// One `ClassLoaderData`.
pub struct Loader {
    /// The `java.lang.ClassLoader`; none for the boot loader.
    pub object: Option<Address>,
    /// The object whose death unloads it; none if it is never unloaded.
    pub holder: Option<Address>,
    pub klasses: Vec<Address>,
    /// Each slot, with the object in it.
    pub handles: Vec<(Address, Address)>,
}

#[derive(Default)]
pub struct Loaders {
    pub all: Vec<Loader>,
    /// The addresses of those that are never unloaded.
    pub permanent: FxHashSet<Address>,
    by_holder: FxHashMap<Address, usize>,
    /// Only objects of these types can be holders.
    pub holder_types: FxHashSet<TypeId>,
}

impl Loaders {
    pub fn read(view: &View) -> Result<Self> {
        let (classes, vm) = (&view.heap.classes, &view.heap.vm);
        let (mut loaders, mut decoder, unloads) = (Self::default(), CellDecoder::new(view), vm.flag("ClassUnloading"));
        for address in classes.list(vm.static_pointer("ClassLoaderDataGraph::_head")?, "ClassLoaderData::_next")? {
            let data = vm.memory().bytes(address, vm.size_of("ClassLoaderData")?.min(4096) as usize)?;

            // A concurrent collector clears the weak handle before that one, frees the loader's objects, and only then
            // takes it off the list.
            let weak = pointer_in(&data, vm.offset("ClassLoaderData::_class_loader")?.wrapping_sub(WORD));
            if view.heap.family.is_concurrent() && !weak.is_null() && classes.in_handle(weak)?.is_none() {
                continue;
            }
            let first_klass = vm.offset("ClassLoaderData::_klasses")?;
            let mut klasses = Vec::new();
            for klass in classes.list(pointer_in(&data, first_klass), "Klass::_next_link")? {
                klasses.extend(classes.is_loaded(klass)?.then_some(klass));
            }
            let handle = vm.slot(address, "ClassLoaderData::_class_loader")?;
            let object = classes.in_handle(handle)?;
            let is_hidden = uint_in(&data, vm.offset("ClassLoaderData::_has_class_mirror_holder")?, 1) != 0;
            // A hidden class comes after its array classes in the list.
            let holder =
                if is_hidden { klasses.last().map_or(Ok(None), |&klass| classes.mirror(klass))? } else { object };
            let holder = holder.filter(|_| unloads).and_then(|holder| match decoder.cell_at(holder).ok()?.kind {
                CellKind::Object(id) | CellKind::Forwarder(id)
                    if !BUILT_IN.iter().any(|it| classes.by_id(id).name.starts_with(it)) =>
                {
                    loaders.holder_types.insert(id);
                    Some(holder)
                }
                _ => None,
            });
            match holder {
                Some(holder) => drop(loaders.by_holder.insert(holder, loaders.all.len())),
                None => drop(loaders.permanent.insert(address)),
            }
            let mut handles = read_handles(view, pointer_in(&data, vm.offset("ClassLoaderData::_handles")?))?;
            if let Ok(dependencies) = vm.offset("ClassLoaderData::_dependencies") {
                // JDK 8 has no handles for these.
                let mirrors = klasses.iter().map(|&klass| vm.slot(klass, "Klass::_java_mirror"));
                for slot in mirrors.chain([Ok(handle), Ok(address + dependencies)]) {
                    let slot = slot?;
                    handles.extend(classes.in_handle(slot)?.map(|object| (slot, object)));
                }
            } else if !handle.is_null() && handles.iter().all(|&(slot, _)| slot != handle) {
                return Err(damaged(address, "a class loader's handles are not where tospace expects them"));
            }
            loaders.all.push(Loader { object, holder, klasses, handles });
        }
        Ok(loaders)
    }

    /// The objects that live as long as `holder` does, if it is a loader or a hidden class.
    pub fn held_by(&self, holder: Address) -> impl Iterator<Item = Address> {
        let handles = self.by_holder.get(&holder).into_iter().flat_map(|&index| &self.all[index].handles);
        handles.map(|&(_, object)| object).filter(move |&object| object != holder)
    }
}

fn read_handles(view: &View, mut chunk: Address) -> Result<Vec<(Address, Address)>> {
    let mut handles = Vec::new();
    for _ in 0..MOST_CHUNKS {
        if chunk.is_null() {
            return Ok(handles);
        }
        let words = view.heap.vm.memory().words(chunk, CHUNK_SLOTS as usize + 2)?;
        let used = u64::from(words[CHUNK_SLOTS as usize] as u32).min(CHUNK_SLOTS);
        let handle = |index| Some((chunk + index * WORD, view.heap.classes.resolve(words[index as usize])?));
        handles.extend((0..used).filter_map(handle));
        chunk = Address(words[CHUNK_SLOTS as usize + 1]);
    }
    Err(damaged(chunk, "a class loader's list of handles has no end"))
}
