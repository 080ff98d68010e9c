//! The functions that stand in for malloc's and mmap's families.
//!
//! Each passes its integer arguments on as they came, so one hook serves functions with more or fewer of them.

use core::ffi::CStr;
use core::mem::transmute;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::area::Area;
use crate::layout::{self, mode, question, record};
use crate::sys::{self, Caller, HookFrame, PAGE};
use crate::thread::Writer;

/// When a function is hooked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum When {
    Always,
    /// Only in an allocator that replaces the C library's. Elsewhere the function calls one that is hooked.
    InReplacement,
    Preloaded,
}

pub struct Hook {
    pub name: &'static CStr,
    pub when: When,
    pub address: usize,
}

macro_rules! hooks {
    ($($when:ident $name:literal $function:expr;)*) => {
        pub const COUNT: usize = [$($name),*].len();
        const NAMES: [&CStr; COUNT] = [$($name),*];

        /// Each function is given its own place in the list as `ME`.
        pub fn all() -> [Hook; COUNT] {
            [$({
                #[allow(dead_code)]
                const ME: usize = place($name);
                Hook { name: $name, when: When::$when, address: $function as *const () as usize }
            }),*]
        }
    };
}

hooks! {
    // Frees come first, so that no block is recorded whose end would be missed. Patching begins with the first malloc.
    Always c"free" release::<ME>;
    InReplacement c"free_sized" release::<ME>;
    InReplacement c"free_aligned_sized" release::<ME>;
    InReplacement c"dallocx" release::<ME>;
    InReplacement c"sdallocx" release::<ME>;
    InReplacement c"_ZdlPv" release::<ME>;
    InReplacement c"_ZdaPv" release::<ME>;
    InReplacement c"_ZdlPvm" release::<ME>;
    InReplacement c"_ZdaPvm" release::<ME>;
    InReplacement c"_ZdlPvRKSt9nothrow_t" release::<ME>;
    InReplacement c"_ZdaPvRKSt9nothrow_t" release::<ME>;
    InReplacement c"_ZdlPvSt11align_val_t" release::<ME>;
    InReplacement c"_ZdaPvSt11align_val_t" release::<ME>;
    InReplacement c"_ZdlPvmSt11align_val_t" release::<ME>;
    InReplacement c"_ZdaPvmSt11align_val_t" release::<ME>;
    InReplacement c"_ZdlPvSt11align_val_tRKSt9nothrow_t" release::<ME>;
    InReplacement c"_ZdaPvSt11align_val_tRKSt9nothrow_t" release::<ME>;
    Always c"realloc" reallocate::<ME, SECOND>;
    InReplacement c"rallocx" reallocate::<ME, SECOND>;
    InReplacement c"reallocarray" reallocate::<ME, LAST_TWO>;
    Always c"malloc" allocate::<ME, FIRST>;
    Always c"calloc" allocate::<ME, FIRST_TWO>;
    Always c"memalign" allocate::<ME, SECOND>;
    Always c"aligned_alloc" allocate::<ME, SECOND>;
    Always c"posix_memalign" allocate_into::<ME>;
    Always c"valloc" allocate::<ME, FIRST>;
    Always c"pvalloc" allocate::<ME, FIRST>;
    InReplacement c"mallocx" allocate::<ME, FIRST>;
    InReplacement c"_Znwm" allocate::<ME, FIRST>;
    InReplacement c"_Znam" allocate::<ME, FIRST>;
    InReplacement c"_ZnwmRKSt9nothrow_t" allocate::<ME, FIRST>;
    InReplacement c"_ZnamRKSt9nothrow_t" allocate::<ME, FIRST>;
    InReplacement c"_ZnwmSt11align_val_t" allocate::<ME, FIRST>;
    InReplacement c"_ZnamSt11align_val_t" allocate::<ME, FIRST>;
    InReplacement c"_ZnwmSt11align_val_tRKSt9nothrow_t" allocate::<ME, FIRST>;
    InReplacement c"_ZnamSt11align_val_tRKSt9nothrow_t" allocate::<ME, FIRST>;
    InReplacement c"strdup" duplicate::<ME>;
    InReplacement c"strndup" duplicate::<ME>;
    Always c"munmap" unmap::<ME>;
    Always c"mremap" remap::<ME>;
    Always c"mprotect" protect::<ME>;
    Always c"mmap" map::<ME>;
    Always c"mmap64" map::<ME>;
    Always c"posix_madvise" advise::<ME>;
    Always c"dlclose" unload::<ME>;
    Preloaded c"execve" crate::preload::exec_with::<ME>;
    Preloaded c"execvpe" crate::preload::exec_with::<ME>;
    Preloaded c"fexecve" crate::preload::exec_with::<ME>;
    Preloaded c"execv" crate::preload::execv;
    Preloaded c"execvp" crate::preload::execvp;
    Preloaded c"execl" crate::preload::execl;
    Preloaded c"execlp" crate::preload::execlp;
}

/// The function that each hook stands in for. It is set before anything can call the hook.
pub static REAL: [AtomicUsize; COUNT] = [const { AtomicUsize::new(0) }; COUNT];

pub const fn place(name: &CStr) -> usize {
    let mut index = 0;
    loop {
        let (ours, theirs) = (name.to_bytes_with_nul(), NAMES[index].to_bytes_with_nul());
        let mut at = 0;
        while ours[at] == theirs[at] {
            if ours[at] == 0 {
                return index;
            }
            at += 1;
        }
        index += 1;
    }
}

/// # Safety
/// The arguments must be right for the real function.
#[inline(always)]
pub unsafe fn real<const ME: usize>(first: u64, second: u64, third: u64) -> u64 {
    // SAFETY: a function ignores the argument registers that it has no use for.
    unsafe { transmute::<usize, extern "C" fn(u64, u64, u64) -> u64>(REAL[ME].load(Relaxed))(first, second, third) }
}

/// Which arguments give the size.
const FIRST: u8 = 0;
const SECOND: u8 = 1;
const FIRST_TWO: u8 = 2;
const LAST_TWO: u8 = 3;

#[inline(always)]
fn size<const SIZE: u8>(first: u64, second: u64, third: u64) -> u64 {
    match SIZE {
        FIRST => first,
        SECOND => second,
        FIRST_TWO => first.saturating_mul(second),
        _ => second.saturating_mul(third),
    }
}

#[inline(always)]
fn active() -> Option<(Area, u64)> {
    Area::current().map(|area| (area, area.mode())).filter(|&(_, mode)| mode != 0)
}

fn writer() -> Option<Writer> {
    Writer::open(active()?.0)
}

/// # Safety
/// `frame` is that of the hook into which this is inlined.
#[inline(always)]
unsafe fn allocated(block: u64, size: u64, frame: HookFrame) {
    if let Some((area, mode)) = active()
        && block != 0
        && (mode & mode::SAMPLED == 0 || sys::local().samples(size))
    {
        // SAFETY: by the caller's promise.
        let Caller { pc, sp, fp } = unsafe { frame.caller() };
        record_block(area, block, size | (mode & mode::SAMPLED) << 62, pc, sp, fp);
    }
}

/// The top bit of `size` marks a sample, so that every argument has a register.
#[inline(never)]
fn record_block(area: Area, block: u64, size: u64, pc: u64, sp: u64, fp: u64) {
    let Some(writer) = Writer::open(area) else { return };
    let is_sample = size >> 63 != 0;
    if is_sample {
        add_to_filter(area, block);
    }
    // A locked instruction waits for all that comes before it, and the program need not wait for the walk.
    let first = writer.number(if is_sample { record::SAMPLE } else { record::BLOCK }, block);
    writer.send_numbered(first, [block, size << 1 >> 1, writer.stack(Caller { pc, sp, fp })]);
}

/// tospace takes it out again when the block ends.
fn add_to_filter(area: Area, block: u64) {
    let (word, shift) = layout::lane(block);
    area.word(word).fetch_add(1 << shift, SeqCst);
}

/// The area, if this block may be on record.
#[inline(always)]
fn on_record(block: u64) -> Option<Area> {
    let (area, mode) = active().filter(|_| block != 0)?;
    let (word, shift) = layout::lane(block);
    (mode & mode::FILTERED == 0 || (area.word(word).load(Relaxed) >> shift) as u16 != 0).then_some(area)
}

#[inline(never)]
fn record_address<const KIND: u64>(area: Area, address: u64) -> bool {
    Writer::open(area).is_some_and(|writer| writer.send(KIND, [address]))
}

unsafe extern "C" fn allocate<const ME: usize, const SIZE: u8>(first: u64, second: u64, third: u64) -> u64 {
    // SAFETY: the arguments are the program's, and the frame is this hook's.
    unsafe {
        let block = real::<ME>(first, second, third);
        allocated(block, size::<SIZE>(first, second, third), HookFrame::here());
        block
    }
}

unsafe extern "C" fn allocate_into<const ME: usize>(result: *mut u64, alignment: u64, size: u64) -> i32 {
    // SAFETY: as in `allocate`. On success the real function has written `result`.
    unsafe {
        let error = real::<ME>(result as u64, alignment, size) as i32;
        allocated(if error == 0 { *result } else { 0 }, size, HookFrame::here());
        error
    }
}

unsafe extern "C" fn duplicate<const ME: usize>(text: u64, limit: u64) -> u64 {
    // SAFETY: as in `allocate`. A copy ends with a NUL.
    unsafe {
        let copy = real::<ME>(text, limit, 0);
        if copy != 0 {
            allocated(copy, CStr::from_ptr(copy as _).count_bytes() as u64 + 1, HookFrame::here());
        }
        copy
    }
}

unsafe extern "C" fn release<const ME: usize>(block: u64, second: u64, third: u64) -> u64 {
    if let Some(area) = on_record(block) {
        record_address::<{ record::FREE }>(area, block);
    }
    // SAFETY: the arguments are the program's.
    unsafe { real::<ME>(block, second, third) }
}

unsafe extern "C" fn reallocate<const ME: usize, const SIZE: u8>(old: u64, second: u64, third: u64) -> u64 {
    let moving = on_record(old).filter(|&area| record_address::<{ record::MOVING }>(area, old));
    // SAFETY: the arguments are the program's.
    let (new, size) = (unsafe { real::<ME>(old, second, third) }, size::<SIZE>(old, second, third));
    // Null for a size of zero means that the block was freed.
    if let Some(area) = moving.filter(|_| new == 0 && size != 0) {
        add_to_filter(area, old);
        record_address::<{ record::UNMOVED }>(area, old);
    }
    // SAFETY: the frame is this hook's.
    unsafe { allocated(new, size, HookFrame::here()) };
    new
}

const FAILED: u64 = u64::MAX;

/// # Safety
/// As for [`real`].
unsafe fn real_with_six<const ME: usize>(arguments: [u64; 6]) -> u64 {
    let [a, b, c, d, e, f] = arguments;
    // SAFETY: as in `real`.
    unsafe {
        transmute::<usize, extern "C" fn(u64, u64, u64, u64, u64, u64) -> u64>(REAL[ME].load(Relaxed))(a, b, c, d, e, f)
    }
}

fn is_accessible(protection: u64) -> u64 {
    u64::from(protection as usize & (sys::READ | sys::WRITE | sys::EXECUTE) != 0)
}

unsafe extern "C" fn map<const ME: usize>(
    at: u64,
    length: u64,
    protection: u64,
    flags: u64,
    file: u64,
    offset: u64,
) -> u64 {
    // SAFETY: as in `allocate`.
    let (start, caller) =
        unsafe { (real_with_six::<ME>([at, length, protection, flags, file, offset]), HookFrame::here().caller()) };
    if start != FAILED
        && let Some(writer) = writer()
    {
        let is_fixed = u64::from(flags as usize & sys::MAP_FIXED != 0);
        writer.send(record::MAP, [start, length, writer.stack(caller), is_accessible(protection), is_fixed]);
    }
    start
}

/// The kernel refuses any other range.
fn is_range(start: u64, length: u64) -> bool {
    start.is_multiple_of(PAGE as u64) && length != 0 && start.saturating_add(length) >> 56 == 0
}

unsafe extern "C" fn unmap<const ME: usize>(start: u64, length: u64) -> u64 {
    if let Some(writer) = writer().filter(|_| is_range(start, length)) {
        writer.send(record::UNMAP, [start, length]);
    }
    // SAFETY: the arguments are the program's.
    unsafe { real::<ME>(start, length, 0) }
}

unsafe extern "C" fn protect<const ME: usize>(start: u64, length: u64, protection: u64) -> i32 {
    // SAFETY: the arguments are the program's.
    let result = unsafe { real::<ME>(start, length, protection) } as i32;
    if let Some(writer) = writer().filter(|_| result == 0) {
        writer.send(record::PROTECT, [start, length, is_accessible(protection)]);
    }
    result
}

unsafe extern "C" fn remap<const ME: usize>(old: u64, old_length: u64, length: u64, flags: u64, at: u64) -> u64 {
    const KEEPS_OLD: u64 = 4;
    let given_up = if flags & KEEPS_OLD == 0 && is_range(old, old_length) { old_length } else { 0 };
    let told = writer().is_some_and(|writer| writer.send(record::REMAPPING, [old, given_up]));
    // SAFETY: as in `allocate`.
    let (new, caller) =
        unsafe { (real_with_six::<ME>([old, old_length, length, flags, at, 0]), HookFrame::here().caller()) };
    if let Some(writer) = writer().filter(|_| told) {
        writer.send(
            record::REMAPPED,
            if new == FAILED { [old, given_up, 0] } else { [new, length, writer.stack(caller)] },
        );
    }
    new
}

unsafe extern "C" fn unload<const ME: usize>(library: u64) -> u64 {
    // SAFETY: the argument is the program's.
    let result = unsafe { real::<ME>(library, 0, 0) };
    if let Some(writer) = writer() {
        writer.ask(question::UNLOADED);
    }
    result
}

/// `struct tospace_note` of `tospace.h`.
#[repr(C)]
struct Note {
    kind: u64,
    address: u64,
    size: u64,
    category: *const u8,
}

unsafe extern "C" fn advise<const ME: usize>(note: *const Note, length: u64, advice: i32) -> i32 {
    const NOTE_LENGTH: u64 = 0x746f_7370_6163;
    const DONTNEED: i32 = 4;
    if (length, advice) != (NOTE_LENGTH, DONTNEED) {
        // SAFETY: the arguments are the program's.
        return unsafe { real::<ME>(note as u64, length, advice as u64) } as i32;
    }
    // SAFETY: only `tospace.h` passes that length, with a note whose category is null or a C string.
    let (&Note { kind, address, size, category }, caller) = unsafe { (&*note, HookFrame::here().caller()) };
    let is_about_block = kind == 1 || kind == 3;
    let Some(writer) = writer().filter(|_| !is_about_block || on_record(address).is_some()) else { return 0 };
    let mut name = [0; record::NAME_WORDS];
    // SAFETY: as above; no byte past the NUL is read.
    let bytes =
        (0..record::NAME_WORDS * 8).map_while(|index| unsafe { category.as_ref().map(|_| *category.add(index)) });
    for (index, byte) in bytes.take_while(|&byte| byte != 0).enumerate() {
        name[index / 8 % record::NAME_WORDS] |= u64::from(byte) << (index % 8 * 8);
    }
    let [a, b, c, d] = name;
    match kind {
        1 => writer.send(record::BLOCK_TAG, [address, a, b, c, d]),
        2 => writer.send(record::REGION_TAG, [address, size, writer.stack(caller), a, b, c, d]),
        3 => writer.send(record::CHUNK_TAG, [address]),
        4 => writer.send(record::ARENA, [address, a, b, c, d]),
        5 => writer.send(record::ARENA_SIZE, [address, size]),
        6 => writer.send(record::ARENA_END, [address]),
        _ => false,
    };
    0
}
