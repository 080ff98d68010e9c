//! The JVM's account of its own structures: offsets, statics, sizes, constants and flags, each by name.

pub mod arch;
pub mod perf_data;
pub mod releases;
pub mod renamed;
pub mod stream;

use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tospace_heap::HeapError;
use tospace_protocol::{Address, Completeness};
use tospace_symbols::{Module, Modules};
use tospace_target::{Memory, words_in};

use self::releases::{Release, START};
use self::renamed::RENAMED;
use crate::{Result, damaged};

/// The exported pointer to the table of fields.
pub const TABLES: &str = "gHotSpotVMStructs";
/// No table has nearly so many rows.
const MOST_ROWS: usize = 1 << 14;
const LONGEST_NAME: usize = 96;
/// Up to JDK 8, HotSpot had version numbers of its own, which were this far ahead.
const HOTSPOT_LEAD: u32 = 17;

/// A little-endian integer of `width` bytes in a buffer, or zero if the buffer is too short.
#[inline]
pub fn uint_in(bytes: &[u8], offset: u64, width: usize) -> u64 {
    let mut word = [0; 8];
    if let Some(part) = bytes.get(offset as usize..).and_then(|rest| rest.get(..width)) {
        word[..width].copy_from_slice(part);
    }
    u64::from_le_bytes(word)
}

pub fn pointer_in(bytes: &[u8], offset: u64) -> Address {
    Address(uint_in(bytes, offset, 8))
}

/// `width` bytes at each address, in the order given. Sorting them first lets neighbours share a read.
pub fn gather(memory: &dyn Memory, addresses: impl IntoIterator<Item = Address>, width: usize) -> Result<Vec<u8>> {
    let mut order: Vec<_> = addresses.into_iter().zip(0..).collect();
    order.sort_unstable();
    let sorted: Vec<_> = order.iter().map(|&(address, _)| address).collect();
    let (mut read, mut bytes) = (vec![0; order.len() * width], vec![0; order.len() * width]);
    memory.gather(&sorted, width, &mut read)?;
    for (part, (_, index)) in read.chunks_exact(width).zip(order) {
        bytes[index * width..][..width].copy_from_slice(part);
    }
    Ok(bytes)
}

/// Names are spelled `Type::_field`, as the newest JDK spells them.
#[derive(Default)]
struct Names(FxHashMap<String, u64>);

impl Names {
    fn find(&self, name: &str) -> Option<u64> {
        let former = RENAMED.iter().filter(|(now, _)| *now == name).map(|(_, former)| *former);
        [name].into_iter().chain(former).find_map(|name| self.0.get(name).copied())
    }

    fn get(&self, name: &str) -> Result<u64> {
        self.find(name)
            .ok_or_else(|| HeapError::Unsupported(format!("this JVM does not export {name}: {}", Release::known())))
    }
}

/// One of the exported arrays, whose rows end at a null name.
struct Table<'a> {
    memory: &'a dyn Memory,
    library: &'a Module,
    kind: &'static str,
    stride: usize,
    rows: Vec<u8>,
}

impl<'a> Table<'a> {
    /// `key` is the column that is null in the last row.
    fn read(memory: &'a dyn Memory, library: &'a Module, kind: &'static str, key: &str) -> Result<Self> {
        let mut table = Self { memory, library, kind, stride: 0, rows: Vec::new() };
        let start = Address(table.global("s")?);
        table.stride = table.global("EntryArrayStride")?.min(256) as usize;
        let key = table.global(&format!("Entry{key}Offset"))?;
        while !start.is_null() && table.stride > 0 {
            let more = memory.bytes_up_to(start + table.rows.len() as u64, 512 * table.stride);
            let rows = more.chunks_exact(table.stride).take_while(|row| uint_in(row, key, 8) != 0).count();
            table.rows.extend(&more[..rows * table.stride]);
            if rows < 512 || table.rows.len() > MOST_ROWS * table.stride {
                break;
            }
        }
        Ok(table)
    }

    fn global(&self, suffix: &str) -> Result<u64> {
        let name = format!("gHotSpotVM{}{suffix}", self.kind);
        let symbol = self.library.exported(&name).ok_or_else(|| {
            let why = self.library.file_error().map_or_else(|| format!("it lacks {name}"), ToString::to_string);
            HeapError::Unsupported(format!("cannot use {}: {why}", self.library.path().display()))
        })?;
        Ok(self.memory.u64(symbol.address)?)
    }

    fn numbers(&self, column: &str, width: usize) -> Result<Vec<u64>> {
        let offset = self.global(&format!("Entry{column}Offset"))?;
        Ok(self.rows.chunks_exact(self.stride.max(1)).map(|row| uint_in(row, offset, width)).collect())
    }

    fn names(&self, column: &str) -> Result<Vec<String>> {
        c_strings(self.memory, self.numbers(column, 8)?)
    }

    fn by_name(&self, key: &str, value: &str, width: usize) -> Result<impl Iterator<Item = (String, u64)> + use<>> {
        Ok(self.names(key)?.into_iter().zip(self.numbers(value, width)?))
    }
}

fn c_strings(memory: &dyn Memory, pointers: Vec<u64>) -> Result<Vec<String>> {
    let bytes = gather(memory, pointers.into_iter().map(Address), LONGEST_NAME)?;
    let text = |name: &[u8]| {
        let name = std::ffi::CStr::from_bytes_until_nul(name).unwrap_or_default();
        name.to_string_lossy().into_owned()
    };
    Ok(bytes.chunks_exact(LONGEST_NAME).map(text).collect())
}

/// A JVM that has a heap. It reads the memory that its `modules` read.
#[derive(Clone)]
pub struct Vm {
    pub modules: Arc<Modules>,
    pub library: Arc<Module>,
    pub major: u32,
    /// The known release that is nearest to this one.
    pub release: &'static Release,

    offsets: Arc<Names>,
    statics: Arc<Names>,
    sizes: Arc<Names>,
    constants: Arc<Names>,
    flags: Arc<Names>,
    symbols: Arc<Mutex<FxHashMap<String, Option<Address>>>>,
}

impl Vm {
    /// `None` while the JVM is starting.
    pub fn read(modules: &Arc<Modules>, library: &Arc<Module>) -> Result<Option<Self>> {
        let memory: &dyn Memory = &**modules.target();
        let fields = Table::read(memory, library, "Struct", "TypeName")?;
        let (mut offsets, mut statics) = (Names::default(), Names::default());
        let names = fields.names("TypeName")?.into_iter().zip(fields.names("FieldName")?);
        let places = fields.numbers("Offset", 8)?.into_iter().zip(fields.numbers("Address", 8)?);
        for (((owner, field), (offset, address)), is_static) in names.zip(places).zip(fields.numbers("IsStatic", 4)?) {
            let (names, value) = if is_static == 0 { (&mut offsets, offset) } else { (&mut statics, address) };
            names.0.insert(owner + "::" + &field, value);
        }
        // The second Java thread starts once the heap holds the first classes, and before any collection can happen.
        let threads = statics.find("Threads::_number_of_threads").and_then(|count| memory.u32(Address(count)).ok());
        if threads.unwrap_or(0) < 2 {
            return Ok(None);
        }
        let sizes = Names(Table::read(memory, library, "Type", "TypeName")?.by_name("TypeName", "Size", 8)?.collect());
        let constants = Table::read(memory, library, "IntConstant", "Name")?.by_name("Name", "Value", 4)?;
        let mut major = memory.u32(Address(statics.get("Abstract_VM_Version::_vm_major_version")?))?;
        if statics.0.contains_key("Flag::flags") && major > HOTSPOT_LEAD {
            major -= HOTSPOT_LEAD;
        }
        let release = Release::nearest(major);
        for &(name, from, distance) in release.unexported {
            let from = if from == START { Some(0) } else { offsets.find(from).or(sizes.find(from)) };
            if let (None, Some(from)) = (offsets.find(name), from) {
                offsets.0.insert(name.into(), from.wrapping_add_signed(distance));
            }
        }
        let constants = release.constants.iter().map(|&(name, value)| (name.into(), value.into())).chain(constants);
        let mut vm = Self {
            modules: modules.clone(),
            library: library.clone(),
            major,
            release,

            offsets: Arc::new(offsets),
            statics: Arc::new(statics),
            sizes: Arc::new(sizes),
            constants: Arc::new(Names(constants.collect())),
            flags: Arc::default(),
            symbols: Arc::default(),
        };
        vm.flags = Arc::new(vm.read_flags()?);
        Ok(Some(vm))
    }

    fn read_flags(&self) -> Result<Names> {
        let (start, stride) = (self.static_pointer("JVMFlag::flags")?, self.size_of("JVMFlag")?.clamp(8, 256) as usize);
        let count = self.memory().u64(self.address("JVMFlag::numFlags")?)? as usize;
        if count > MOST_ROWS {
            return Err(damaged(start, format!("the JVM claims {count} flags")));
        }
        let (name, value) = (self.offset("JVMFlag::_name")?, self.offset("JVMFlag::_addr")?);
        let rows = self.memory().bytes(start, count * stride)?;
        let flags = rows.chunks_exact(stride).map(|row| (uint_in(row, name, 8), uint_in(row, value, 8)));
        let (names, values): (Vec<_>, Vec<_>) = flags.filter(|&(name, _)| name != 0).unzip();
        Ok(Names(c_strings(self.memory(), names)?.into_iter().zip(values).collect()))
    }

    pub fn memory(&self) -> &dyn Memory {
        &**self.modules.target()
    }

    /// The same tables, over other memory.
    pub fn over(&self, modules: Arc<Modules>) -> Arc<Self> {
        Arc::new(Self { modules, ..self.clone() })
    }

    /// Whether `release` is this JDK's own entry. If not, nothing in it may be believed unless it has been checked.
    pub fn is_known(&self) -> bool {
        self.major == self.release.major
    }

    /// What an answer lacks that needs the unexported layout of `what`, which cannot be checked against the heap.
    pub fn unless_known(&self, what: &str) -> Completeness {
        if self.is_known() {
            return Completeness::COMPLETE;
        }
        let (major, nearest) = (self.major, self.release.major);
        Completeness::lacking(format_args!(
            "JDK {major} is unknown to tospace, so {what} were read as those of JDK {nearest}, and may be wrong"
        ))
    }

    /// Such as `21.0.10+7`.
    pub fn version(&self) -> Result<String> {
        let version = self.memory().c_string(self.static_pointer("Abstract_VM_Version::_s_vm_release")?, 128)?;
        let update = version.strip_prefix(&format!("{}.", self.major + HOTSPOT_LEAD));
        Ok(update.map_or_else(|| version.clone(), |update| format!("1.{}.0_{update}", self.major)))
    }

    /// Whether a field, static or not, is exported or is among the release's unexported ones.
    pub fn has(&self, field: &str) -> bool {
        self.offsets.find(field).or(self.statics.find(field)).is_some()
    }

    pub fn offset(&self, field: &str) -> Result<u64> {
        self.offsets.get(field)
    }

    /// Where a static field is.
    pub fn address(&self, field: &str) -> Result<Address> {
        self.statics.get(field).map(Address)
    }

    pub fn size_of(&self, type_name: &str) -> Result<u64> {
        self.sizes.get(type_name)
    }

    pub fn constant(&self, name: &str) -> Result<u32> {
        Ok(self.constants.get(name)? as u32)
    }

    pub fn pointer(&self, owner: Address, field: &str) -> Result<Address> {
        Ok(self.memory().pointer(owner + self.offset(field)?)?)
    }

    /// Where the address of a field's object is: in the handle that it holds, which may be null, or in the field itself.
    pub fn slot(&self, owner: Address, field: &str) -> Result<Address> {
        if self.release.bare_oops.contains(&field) {
            Ok(owner + self.offset(field)?)
        } else {
            self.pointer(owner, field)
        }
    }

    /// The same for many owners.
    pub fn slots(&self, owners: impl Iterator<Item = Address>, field: &str) -> Result<Vec<Address>> {
        let offset = self.offset(field)?;
        let fields = owners.map(|owner| owner + offset);
        if self.release.bare_oops.contains(&field) {
            return Ok(fields.collect());
        }
        Ok(words_in(&gather(self.memory(), fields, 8)?).map(Address).collect())
    }

    pub fn int(&self, owner: Address, field: &str) -> Result<u32> {
        Ok(self.memory().u32(owner + self.offset(field)?)?)
    }

    pub fn static_pointer(&self, field: &str) -> Result<Address> {
        Ok(self.memory().pointer(self.address(field)?)?)
    }

    pub fn static_int(&self, field: &str) -> Result<u32> {
        Ok(self.memory().u32(self.address(field)?)?)
    }

    /// A boolean `-XX` flag; false if this JVM has no such flag.
    pub fn flag(&self, name: &str) -> bool {
        self.flags.find(name).is_some_and(|value| self.memory().u8(Address(value)).is_ok_and(|value| value != 0))
    }

    /// The low 32 bits of a numeric `-XX` flag, if this JVM has it.
    pub fn int_flag(&self, name: &str) -> Option<u32> {
        self.memory().u32(Address(self.flags.find(name)?)).ok()
    }

    /// A 64-bit `-XX` flag, if this JVM has it.
    pub fn long_flag(&self, name: &str) -> Option<u64> {
        self.memory().u64(Address(self.flags.find(name)?)).ok()
    }

    /// The offset of a field that is not exported, from the code of its accessor. A dump may not have the code.
    pub fn field_used_by(&self, accessor: &str) -> Option<u64> {
        let (start, text) = (self.symbol(accessor).ok()?, self.library.section(".text")?);
        arch::first_field(text.data.get((start - text.address) as usize..)?.get(..32)?)
    }

    /// A symbol of the library by its mangled name. Only the first question about it searches the table.
    pub fn symbol(&self, name: &str) -> Result<Address> {
        let find = || self.library.symbol(name).map(|symbol| symbol.address);
        let address = *self.symbols.lock().entry(name.into()).or_insert_with(find);
        address.ok_or_else(|| missing_symbol(&self.library, name))
    }
}

pub fn missing_symbol(library: &Module, name: &str) -> HeapError {
    let path = library.path().display();
    HeapError::Unsupported(if library.has_symtab() {
        format!("{path} has no symbol {name}, so its collections cannot be followed: use another build of the JDK")
    } else if let Some(error) = library.file_error() {
        format!("collections cannot be followed, because {error}")
    } else {
        format!("{path} has no symbol table, so its collections cannot be followed: install the JDK's debug symbols")
    })
}
