//! The symbols of V8 that tospace uses, found in one pass over the symbol table.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};
use tospace_heap::HeapError;
use tospace_symbols::{Module, Symbol};
use tospace_target::Address;

/// How mangled names start: a member or variable, a const member, a vtable.
const MEMBER_OF: [&str; 3] = ["_ZN2v88internal", "_ZNK2v88internal", "_ZN2v84base"];
const VTABLE_OF: &str = "_ZTVN2v88internal";
const CONSTANT: &str = "v8dbg_";
const BUILTIN: &str = "Builtins_";

/// Classes whose members are looked up by name.
const LOOKED_UP: &[&str] = &[
    "ExternalReference",
    "GlobalHandles",
    "Heap",
    "HeapObject",
    "Isolate",
    "MarkCompactCollector",
    "MemoryMeasurement",
    "Mutex",
    "RecursiveMutex",
    "RootVisitor",
    "RootsTable",
    "SharedMutex",
    "StackFrameIterator",
    "V8",
    "Version",
    "VisitObject",
    "flags",
    "wasm",
];

/// Classes whose members allocate objects or change the heap's pages.
const ALLOCATING: &[&str] = &[
    "CodeBuilder",
    "ConcurrentAllocator",
    "Deserializer",
    "Factory",
    "FactoryBase",
    "Heap",
    "HeapAllocator",
    "LargeObjectSpace",
    "LocalFactory",
    "LocalHeap",
    "MainAllocator",
    "NewLargeObjectSpace",
    "NewSpace",
    "OldLargeObjectSpace",
    "PagedSpaceAllocatorPolicy",
    "PagedSpaceBase",
    "SemiSpace",
    "SemiSpaceNewSpace",
    "SemiSpaceNewSpaceAllocatorPolicy",
    "SpaceWithLinearArea",
    "TorqueGeneratedFactory",
    "WriteBarrier",
];

/// Splits the first length-prefixed identifier off a mangled name.
fn identifier(mangled: &str) -> Option<(&str, &str)> {
    let digits = mangled.bytes().take_while(u8::is_ascii_digit).count();
    mangled[digits..].split_at_checked(mangled[..digits].parse().ok()?)
}

fn extent(symbol: &Symbol) -> Range<Address> {
    symbol.address..symbol.address + symbol.size
}

pub struct Symbols<'m> {
    module: &'m Module,
    /// Each with its mangled name from the class on.
    members: Vec<(&'m str, Symbol<'m>)>,
    /// The class of each vtable pointer.
    pub spaces: FxHashMap<u64, Box<str>>,
    /// `v8dbg_` constants, without that prefix.
    pub constants: Vec<(&'m str, Address)>,
    pub builtins: Vec<(Address, Box<str>)>,
    pub allocating: Vec<Range<Address>>,
}

impl<'m> Symbols<'m> {
    pub fn of(module: &'m Module) -> Self {
        let (members, spaces, constants, builtins, allocating) = Default::default();
        let [looked_up, allocators] = [LOOKED_UP, ALLOCATING].map(|list| FxHashSet::from_iter(list.iter().copied()));
        let mut it = Self { module, members, spaces, constants, builtins, allocating };
        for symbol in module.symbols_starting_with(&[&MEMBER_OF[..], &[VTABLE_OF, CONSTANT, BUILTIN]].concat()) {
            let name = symbol.name;
            if let Some(member) = MEMBER_OF.iter().find_map(|prefix| name.strip_prefix(prefix)) {
                let class = identifier(member).unwrap_or_default().0;
                it.allocating.extend(allocators.contains(class).then(|| extent(&symbol)));
                it.members.extend(looked_up.contains(class).then_some((member, symbol)));
            } else if let Some((class, "E")) = name.strip_prefix(VTABLE_OF).and_then(identifier) {
                // An object points past the offset to its top and its type info.
                it.spaces.extend(class.ends_with("Space").then(|| (symbol.address.0 + 16, class.into())));
            } else if let Some(constant) = name.strip_prefix(CONSTANT) {
                it.constants.push((constant, symbol.address));
            } else if name.starts_with(BUILTIN) {
                it.builtins.push((symbol.address, name.into()));
            }
        }
        it.builtins.sort_unstable();
        it.allocating.sort_unstable_by_key(|range| range.start);
        it
    }

    /// The symbols whose mangled names start so, from the class on. That takes in the compiler's clones of a function.
    /// A final `$` asks for the whole name.
    pub fn all(&self, start: &str) -> impl Iterator<Item = &Symbol<'m>> {
        let matches = move |member: &str| {
            start.strip_suffix('$').map_or_else(|| member.starts_with(start), |name| member == name)
        };
        self.members.iter().filter(move |(member, _)| matches(member)).map(|(_, symbol)| symbol)
    }

    /// The one that is no clone, nor a local of the function.
    pub fn extent(&self, start: &str) -> Result<Range<Address>, HeapError> {
        self.all(start).find(|symbol| !symbol.name.contains('.')).map(extent).ok_or_else(|| {
            let path = std::iter::successors(identifier(start), |(_, rest)| identifier(rest)).map(|(name, _)| name);
            let (module, name) = (self.module.name(), Vec::from_iter(path).join("::"));
            HeapError::Unsupported(format!(
                "{module} has no symbol for V8's {name}: use a build of Node that is not stripped"
            ))
        })
    }

    pub fn address(&self, start: &str) -> Result<Address, HeapError> {
        Ok(self.extent(start)?.start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn identifiers_are_split_by_their_lengths() {
        assert_eq!(identifier("4Heap12IterateRootsEv"), Some(("Heap", "12IterateRootsEv")));
        assert_eq!([identifier("9Heap"), identifier("L5flags"), identifier("")], [None; 3]);
    }
}
