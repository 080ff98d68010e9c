//! Putting the hooks in place, once and for good.
//!
//! Calls that are already bound go through words that relocations filled, and those are rewritten. All later binding
//! goes through the symbol table of the library that defines the function, so its entry is changed to lead to the hook.
//! That covers lazy binding, `dlsym` and libraries loaded later from their first instruction, with no hook on `dlopen`.
//!
//! It runs in the recorder's constructor, under the loader's lock, so no library is half loaded.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::slice;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicUsize};

use crate::hooks::{self, COUNT, REAL, When};
use crate::sys::{self, Call, PAGE};

/// Set if a word could not be written.
pub static INCOMPLETE: AtomicBool = AtomicBool::new(false);

const PT_LOAD: u32 = 1;
const PT_DYNAMIC: u32 = 2;
const PT_GNU_RELRO: u32 = 0x6474_e552;
const DT_PLTRELSZ: usize = 2;
const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_JMPREL: usize = 23;
const DT_GNU_HASH: usize = 0x6fff_fef5;
const STT_FUNC: u8 = 2;

/// The start of `struct dl_phdr_info`. The loader has checked all that it points to.
#[repr(C)]
struct Object {
    bias: usize,
    name: *const c_char,
    segments: *const Segment,
    segment_count: u16,
}

#[repr(C)]
struct Segment {
    kind: u32,
    flags: u32,
    offset: usize,
    address: usize,
    physical_address: usize,
    file_size: usize,
    size: usize,
    alignment: usize,
}

#[repr(C)]
struct Symbol {
    name: u32,
    info: u8,
    other: u8,
    section: u16,
    value: AtomicUsize,
    size: usize,
}

#[repr(C)]
struct Relocation {
    offset: usize,
    kind: u32,
    symbol: u32,
    addend: isize,
}

type Visit<'a> = &'a mut dyn FnMut(&Object);

unsafe extern "C" {
    fn dl_iterate_phdr(each: unsafe extern "C" fn(&Object, usize, *mut c_void) -> c_int, data: *mut c_void) -> c_int;
}

/// In the order of loading, which is that of symbol look-up.
fn for_each_object(mut visit: Visit<'_>) {
    unsafe extern "C" fn each(object: &Object, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: it is the pointer that is passed below.
        unsafe { (*visit.cast::<Visit<'_>>())(object) };
        0
    }
    // SAFETY: `visit` outlives the call.
    unsafe { dl_iterate_phdr(each, (&raw mut visit).cast()) };
}

pub fn install(preloaded: bool) {
    // An allocator that replaces the C library's may call its own functions through its table, and the outer call is
    // the one to record.
    let mut replacement = None;
    let mut found_malloc = false;
    for_each_object(&mut |object| {
        if !found_malloc && object.definitions(c"malloc").next().is_some() {
            found_malloc = true;
            replacement = object.definitions(c"gnu_get_libc_version").next().is_none().then_some(object.segments);
        }
    });

    let hooks = hooks::all();
    for (hook, real) in hooks.iter().zip(&REAL).filter(|(hook, _)| hook.when != When::Preloaded || preloaded) {
        let mut is_defined = false;
        for_each_object(&mut |object| {
            let Some(first) = object.definitions(hook.name).next().filter(|_| !is_defined) else { return };
            is_defined = true;
            if hook.when != When::InReplacement || replacement == Some(object.segments) {
                let value = first.value.load(Relaxed);
                real.store(object.bias.wrapping_add(value), SeqCst);
                for version in object.definitions(hook.name) {
                    object.replace(&version.value, value, hook.address.wrapping_sub(object.bias));
                }
            }
        });
    }

    let first_malloc = const { hooks::place(c"malloc") };
    let first_mmap = const { hooks::place(c"munmap") };
    for part in [0..first_malloc, first_malloc..first_mmap, first_mmap..COUNT] {
        for_each_object(&mut |object| {
            if replacement == Some(object.segments) && part.start < first_mmap {
                return;
            }
            object.for_each_bound_word(|word| {
                let value = word.load(Relaxed);
                let mut candidates = hooks.iter().zip(&REAL).take(part.end).skip(part.start);
                if let Some((hook, _)) = candidates.find(|(_, real)| value != 0 && real.load(Relaxed) == value) {
                    object.replace(word, value, hook.address);
                }
            });
        });
    }
}

impl Object {
    fn segments(&self) -> &[Segment] {
        // SAFETY: the loader gives these headers.
        unsafe { slice::from_raw_parts(self.segments, self.segment_count.into()) }
    }

    fn dynamic(&self, tag: usize) -> Option<usize> {
        let segment = self.segments().iter().find(|segment| segment.kind == PT_DYNAMIC)?;
        // SAFETY: the segment is an array of pairs.
        let entries: &[[usize; 2]] =
            unsafe { slice::from_raw_parts(self.bias.wrapping_add(segment.address) as _, segment.size / 16) };
        Some(entries.iter().take_while(|entry| entry[0] != 0).find(|entry| entry[0] == tag)?[1])
    }

    /// The loader adds the bias to these entries only where they are writable.
    fn table<T>(&self, tag: usize) -> Option<*const T> {
        let address = self.dynamic(tag).filter(|&address| address != 0)?;
        Some(if self.segment_at(address).is_some() { address } else { self.bias.wrapping_add(address) } as _)
    }

    fn segment_at(&self, address: usize) -> Option<&Segment> {
        let holds = |segment: &Segment| address.wrapping_sub(self.bias.wrapping_add(segment.address)) < segment.size;
        self.segments().iter().find(|segment| segment.kind == PT_LOAD && holds(segment))
    }

    /// The indices of the symbols that may have this name.
    fn candidates(&self, name: &CStr) -> Option<core::ops::Range<usize>> {
        // SAFETY: both kinds of hash table are read as the loader reads them.
        unsafe {
            let Some(table) = self.table::<u32>(DT_GNU_HASH) else {
                return Some(0..*self.table::<u32>(DT_HASH)?.add(1) as usize);
            };
            let [bucket_count, first_hashed, filter_words] = table.cast::<[u32; 3]>().read().map(|it| it as usize);
            let hash =
                name.to_bytes().iter().fold(5381u32, |hash, &byte| hash.wrapping_mul(33).wrapping_add(byte.into()));
            let buckets = table.add(4 + filter_words * 2);
            let first = *buckets.add((hash as usize).checked_rem(bucket_count)?) as usize;
            let chain = buckets.add(bucket_count).add(first.checked_sub(first_hashed).filter(|_| first != 0)?);
            Some(first..first + (0..).find(|&index| *chain.add(index) & 1 != 0)? + 1)
        }
    }

    /// Every version of a function that the object defines.
    fn definitions<'a>(&'a self, name: &'a CStr) -> impl Iterator<Item = &'a Symbol> {
        let tables = self.table::<Symbol>(DT_SYMTAB).zip(self.table::<c_char>(DT_STRTAB));
        self.candidates(name).unwrap_or(0..0).filter_map(move |index| {
            let (symbols, names) = tables?;
            // SAFETY: the index is from the hash table, and a symbol's name is in the string table.
            let (symbol, found) = unsafe {
                let symbol = &*symbols.add(index);
                (symbol, CStr::from_ptr(names.add(symbol.name as usize)))
            };
            (symbol.section != 0 && symbol.info & 0xf == STT_FUNC && found == name).then_some(symbol)
        })
    }

    /// Shows each word that may hold the address of a function.
    fn for_each_bound_word(&self, mut visit: impl FnMut(&AtomicUsize)) {
        let mut show = |offset: usize| {
            let address = self.bias.wrapping_add(offset);
            if address.is_multiple_of(8) {
                // SAFETY: the loader itself wrote this word.
                visit(unsafe { AtomicUsize::from_ptr(address as _) });
            }
        };
        for (table, size) in [(DT_JMPREL, DT_PLTRELSZ), (DT_RELA, DT_RELASZ)] {
            let Some((table, size)) = self.table::<Relocation>(table).zip(self.dynamic(size)) else { continue };
            // SAFETY: the dynamic section gives the table and its size.
            let relocations = unsafe { slice::from_raw_parts(table, size / size_of::<Relocation>()) };
            relocations.iter().filter(|it| sys::ADDRESS_RELOCATIONS.contains(&it.kind)).for_each(|it| show(it.offset));
        }
        // The loader looks up malloc for itself, and keeps the result with no relocation.
        if self.definitions(c"__tls_get_addr").next().is_some() {
            for segment in self.segments().iter().filter(|segment| segment.kind == PT_GNU_RELRO) {
                let words = segment.address.next_multiple_of(8)..(segment.address + segment.size) & !7;
                words.step_by(8).for_each(&mut show);
            }
        }
    }

    /// Changes a word in one store, if it still holds `old`. Its page keeps its protection.
    fn replace(&self, word: &AtomicUsize, old: usize, new: usize) {
        let address = word.as_ptr() as usize;
        let is_code = self.segment_at(address).is_some_and(|segment| segment.flags & 1 != 0);
        let protect = |extra: usize| {
            let protection = sys::READ | extra | if is_code { sys::EXECUTE } else { 0 };
            // SAFETY: the page stays readable, and executable if it was.
            unsafe { Call::Mprotect.make([address & !(PAGE - 1), PAGE, protection]) == 0 }
        };
        if sys::is_writable(address) {
            let _ = word.compare_exchange(old, new, SeqCst, SeqCst);
        } else if protect(sys::WRITE) {
            let _ = word.compare_exchange(old, new, SeqCst, SeqCst);
            protect(0);
        } else {
            INCOMPLETE.store(true, Relaxed);
        }
    }
}
