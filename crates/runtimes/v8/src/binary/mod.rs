//! What the executable or `libnode.so` says of its V8, before any heap is read.

mod constants;
mod release;
mod symbols;

use std::ops::Range;
use std::sync::Arc;

use iced_x86::{Decoder, DecoderOptions, MemorySize, Mnemonic, OpKind, Register};
use rustc_hash::FxHashMap;
use tospace_heap::HeapError;
use tospace_symbols::Module;
use tospace_target::{Address, Memory, holding};

pub use self::constants::Constants;
use self::release::RELEASES;
pub use self::release::Release;
use self::symbols::Symbols;
use crate::interpreter::{Image, Interpreter};

/// Functions that the interpreter leaves out: locks, which a stopped thread may hold, and sweeping.
const SKIPPED: &[&str] = &[
    "5Mutex4Lock",
    "5Mutex6Unlock",
    "14RecursiveMutex4Lock",
    "14RecursiveMutex6Unlock",
    "11SharedMutex",
    "4Heap23EnsureSweepingCompleted",
];

/// The functions that are interpreted.
pub struct Functions {
    pub size_from_map: Address,
    /// `HeapObject::Iterate`, or from Node 24 on `VisitObject`.
    pub visit_object: Address,
    pub iterate_roots: Address,
    pub iterate_thread: Address,
    pub root_name: Address,
    pub make_iterable: Address,
    pub create_filler: Vec<Address>,
    /// The first calls of a walk over a thread's frames.
    pub frame_walk: Vec<Address>,
    pub set_current_isolate: Option<Address>,
    pub dispatch_table: Option<Address>,
}

/// Where a collection is followed. All are entries of functions that the isolate's own thread runs.
#[derive(Clone, Copy)]
pub struct CollectorEntries {
    pub prologue: Address,
    /// A scavenge has copied every survivor.
    pub scavenged: Address,
    /// A full collection has marked every survivor, and freed nothing.
    pub marked: Address,
    /// It has copied what it moves, and no forwarding word is wiped yet.
    pub evacuated: Address,
    pub epilogue: Address,
    /// `Array.prototype.shift` is about to move the start of a backing store.
    pub left_trim: Address,
}

pub struct Binary {
    pub module: Arc<Module>,
    pub release: Release,
    pub image: Image,
    pub constants: Constants,
    pub functions: Functions,
    pub collector: Result<CollectorEntries, HeapError>,
    /// `Heap::PerformGarbageCollection`.
    pub collection: Range<Address>,
    /// The offset of `Heap::gc_count_`.
    pub gc_count: u64,
    pub platform: Address,
    pub root_names: Range<Address>,
    flags: Option<Range<Address>>,
    /// The class of each space's vtable pointer.
    pub spaces: FxHashMap<u64, Box<str>>,
    builtins: Vec<(Address, Box<str>)>,
    allocating: Vec<Range<Address>>,
}

/// `v8::V8::GetVersion`, which every build of Node exports.
pub const GET_VERSION: &str = "_ZN2v82V810GetVersionEv";

/// V8's version, such as `12.4.254.21-node.33`.
pub fn version(module: &Arc<Module>, memory: &dyn Memory, get_version: Address) -> Result<String, HeapError> {
    let text = Interpreter::new(&image(module, [])?, memory).call(get_version, &[]);
    Ok(memory.c_string(Address(text.map_err(|fault| fault.explain("find the version"))?), 64)?)
}

impl Binary {
    pub fn read(module: &Arc<Module>, memory: &dyn Memory, version: &str) -> Result<Self, HeapError> {
        let is_ours = |release: &Release| version.starts_with(&format!("{}.{}.", release.v8.0, release.v8.1));
        let release = RELEASES.into_iter().find(is_ours).ok_or_else(|| {
            let known = RELEASES.map(|release| release.node.to_string()).join(", ");
            HeapError::Unsupported(format!("tospace does not know the heap of V8 {version}: it reads Node {known}"))
        })?;
        let symbols = Symbols::of(module);
        let every = |start| symbols.all(start).map(|symbol| symbol.address);
        let functions = Functions {
            size_from_map: symbols.address("10HeapObject11SizeFromMap")?,
            visit_object: symbols.address(if release.node < 24 {
                "10HeapObject7IterateE"
            } else {
                "11VisitObjectEPNS0_7Isolate"
            })?,
            iterate_roots: symbols.address("4Heap12IterateRootsE")?,
            iterate_thread: symbols.address("7Isolate7IterateEPNS0_11RootVisitorE$")?,
            root_name: symbols.address("11RootVisitor8RootName")?,
            make_iterable: symbols.address("4Heap16MakeHeapIterable")?,
            create_filler: ["4Heap20CreateFillerObjectAtE", "4Heap30CreateFillerObjectAtBackgroundEm"]
                .into_iter()
                .flat_map(every)
                .collect(),
            frame_walk: ["18StackFrameIteratorC", "4wasm16WasmCodeRefScopeC"].into_iter().flat_map(every).collect(),
            dispatch_table: symbols.address("17ExternalReference25js_dispatch_table_address").ok(),
            set_current_isolate: symbols.address("7Isolate10SetCurrentE").ok(),
        };
        let prologue = symbols.extent("4Heap36GarbageCollectionPrologueInSafepoint")?;
        let collector = || {
            Ok(CollectorEntries {
                prologue: prologue.start,
                scavenged: symbols.address("13GlobalHandles23ProcessWeakYoungObjects")?,
                marked: symbols.address("17MemoryMeasurement16FinishProcessing")?,
                evacuated: symbols.address("20MarkCompactCollector29UpdatePointersAfterEvacuationEv")?,
                epilogue: symbols.address("4Heap25GarbageCollectionEpilogueE")?,
                left_trim: symbols.address("4Heap18LeftTrimFixedArray")?,
            })
        };
        let image = image(module, SKIPPED.iter().copied().flat_map(every))?;
        Ok(Self {
            module: module.clone(),
            release,
            constants: Constants::read(memory, &symbols.constants)?,
            functions,
            collector: collector(),
            collection: symbols.extent("4Heap24PerformGarbageCollectionE")?,
            gc_count: counter_in(&image, &prologue).ok_or_else(|| {
                HeapError::Unsupported(format!("cannot find where the V8 in {} counts its collections", module.name()))
            })?,
            image,
            platform: symbols.address("2V89platform_E")?,
            root_names: symbols.extent("10RootsTable11root_names_E")?,
            flags: symbols.extent("5flagsE").ok(),
            spaces: symbols.spaces,
            builtins: symbols.builtins,
            allocating: symbols.allocating,
        })
    }

    /// The name of the builtin whose code holds an address of the module.
    pub fn builtin_at(&self, pc: Address) -> Option<&str> {
        // The last builtin is left out, since builtins have no sizes.
        let after = self.builtins.partition_point(|(start, _)| *start <= pc);
        self.builtins.get(after).and(self.builtins.get(after.checked_sub(1)?)).map(|(_, name)| &**name)
    }

    /// The bytes from an address to the end of `.rodata`, if it is there. They come from the file: to read them from
    /// the process would map their pages into it.
    pub fn read_only(&self, address: Address) -> &[u8] {
        let section = self.module.range().contains(&address).then(|| self.module.section(".rodata")).flatten();
        section.and_then(|it| it.data.get(address.0.wrapping_sub(it.address.0) as usize..)).unwrap_or_default()
    }

    /// Whether the C++ function at `pc` allocates objects or changes the heap's pages.
    pub fn allocates_at(&self, pc: Address) -> bool {
        holding(&self.allocating, pc, |range| range).is_some()
    }

    /// The first of some boolean flags that is set. Node 20 has none of those that are asked for.
    pub fn first_set_flag<'n>(&self, memory: &dyn Memory, names: &[&'n str]) -> Result<Option<&'n str>, HeapError> {
        let Some(flags) = &self.flags else { return Ok(None) };
        // A flag's name is followed by the address of its value.
        for pair in memory.words(flags.start, ((flags.end - flags.start) / 8).min(1 << 16) as usize)?.windows(2) {
            let text = self.read_only(Address(pair[0]));
            let named = names
                .iter()
                .find(|name| text.strip_prefix(name.as_bytes()).is_some_and(|rest| rest.first() == Some(&0)));
            if let Some(name) = named
                && memory.u8(Address(pair[1])) == Ok(1)
            {
                return Ok(Some(name));
            }
        }
        Ok(None)
    }
}

fn image(module: &Arc<Module>, skipped: impl IntoIterator<Item = Address>) -> Result<Image, HeapError> {
    Image::new(module, skipped).ok_or_else(|| {
        let why = module.file_error().map_or("its file has been deleted or replaced".into(), ToString::to_string);
        HeapError::Unsupported(format!("the code of {} is needed to read its heap: {why}", module.name()))
    })
}

/// The offset of the first 32-bit field that a function adds 1 to.
fn counter_in(image: &Image, function: &Range<Address>) -> Option<u64> {
    let (code, start) = image.code();
    let code =
        code.get(function.start.0.checked_sub(start)? as usize..)?.get(..(function.end - function.start) as usize)?;
    let increment = Decoder::new(64, code, DecoderOptions::NONE).into_iter().find(|it| {
        let adds_one =
            it.mnemonic() == Mnemonic::Inc || it.mnemonic() == Mnemonic::Add && it.try_immediate(1).ok() == Some(1);
        let in_object = it.op0_kind() == OpKind::Memory
            && ![Register::RIP, Register::RBP, Register::RSP].contains(&it.memory_base());
        adds_one && in_object && it.memory_size() == MemorySize::UInt32
    })?;
    Some(increment.memory_displacement64()).filter(|offset| (32..4096).contains(offset))
}
