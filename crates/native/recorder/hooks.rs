//! The hooks of malloc's and mmap's families. A hooked function jumps to a stub, and the stub to one of these.
//!
//! Each passes its integer arguments on as they came, so one hook serves functions with more or fewer of them.

use core::ffi::CStr;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::area::Area;
use crate::layout::{self, Hook, mode, record, request, rule};
use crate::local::Local;
use crate::ring::Writer;
use crate::sys::{self, Caller, HookFrame, Original, PAGE};
use crate::unwind::SKIPPED;

pub fn addresses() -> [(Hook, *const ()); 15] {
    [
        (Hook::Free, free as _),
        (Hook::Malloc, allocate::<FIRST> as _),
        (Hook::Calloc, allocate::<FIRST_TWO> as _),
        (Hook::Memalign, allocate::<SECOND> as _),
        (Hook::PosixMemalign, allocate_into as _),
        (Hook::Realloc, reallocate::<SECOND> as _),
        (Hook::Reallocarray, reallocate::<LAST_TWO> as _),
        (Hook::Strdup, duplicate as _),
        (Hook::Mmap, map as _),
        (Hook::Munmap, unmap as _),
        (Hook::Mprotect, protect as _),
        (Hook::Mremap, remap as _),
        (Hook::Tag, tag as _),
        (Hook::Loader, libraries_changed as _),
        (Hook::Execve, crate::preload::exec as _),
    ]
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

fn writer() -> Option<Writer> {
    Writer::open(Area::active()?.0)
}

/// # Safety
/// `frame` is that of the hook into which this is inlined.
#[inline(always)]
unsafe fn allocated(block: u64, size: u64, frame: HookFrame) {
    if let Some((area, mode)) = Area::active()
        && block != 0
        && (mode == mode::EXACT || Local::get().samples(size))
    {
        // SAFETY: by the caller's promise.
        let Caller { pc, sp, fp } = unsafe { frame.caller() };
        record_block(area, block, size | u64::from(mode != mode::EXACT) << 63, pc, sp, fp);
    }
}

/// The top bit of `size` marks a sample, so that every argument has a register.
#[inline(never)]
fn record_block(area: Area, block: u64, size: u64, pc: u64, sp: u64, fp: u64) {
    let Some(writer) = Writer::open(area) else { return };
    let is_sample = size >> 63 != 0;
    // A locked instruction waits for all that comes before it, and the program need not wait for the walk.
    let first = writer.number(if is_sample { record::SAMPLE } else { record::BLOCK }, block);
    let stack = writer.stack::<{ rule::IN_ALLOCATOR }>(Caller { pc, sp, fp });
    if stack != SKIPPED {
        if is_sample {
            add_to_filter(area, block);
        }
        writer.send_numbered(first, [block, size << 1 >> 1, stack]);
    }
}

/// tospace takes it out again when the block is freed.
fn add_to_filter(area: Area, block: u64) {
    let (word, shift) = layout::lane(block);
    area.word(word).fetch_add(1 << shift, SeqCst);
}

/// The area, if this block may have been recorded.
#[inline(always)]
fn if_recorded(block: u64) -> Option<Area> {
    let (area, mode) = Area::active().filter(|_| block != 0)?;
    let (word, shift) = layout::lane(block);
    (mode != mode::SAMPLED || (area.word(word).load(Relaxed) >> shift) as u16 != 0).then_some(area)
}

#[inline(never)]
fn record_move<const KIND: u64>(area: Area, address: u64) -> bool {
    Writer::open(area).is_some_and(|writer| writer.send(KIND, [address, sys::thread_pointer()]))
}

unsafe extern "C" fn allocate<const SIZE: u8>(first: u64, second: u64, third: u64, original: Original) -> u64 {
    // SAFETY: the arguments are the program's, and the frame is this hook's.
    unsafe {
        let block = original.call(first, second, third);
        allocated(block, size::<SIZE>(first, second, third), HookFrame::here());
        block
    }
}

unsafe extern "C" fn allocate_into(result: *mut u64, alignment: u64, size: u64, original: Original) -> i32 {
    // SAFETY: as in `allocate`. On success the function has written `result`.
    unsafe {
        let error = original.call(result as u64, alignment, size) as i32;
        allocated(if error == 0 { *result } else { 0 }, size, HookFrame::here());
        error
    }
}

unsafe extern "C" fn duplicate(text: u64, limit: u64, original: Original) -> u64 {
    // SAFETY: as in `allocate`. A copy ends with a NUL.
    unsafe {
        let copy = original.call(text, limit, 0);
        if copy != 0 {
            allocated(copy, CStr::from_ptr(copy as _).count_bytes() as u64 + 1, HookFrame::here());
        }
        copy
    }
}

/// A free that is nested in another is recorded twice, which changes nothing.
unsafe extern "C" fn free(block: u64, second: u64, third: u64, original: Original) -> u64 {
    if let Some(writer) = if_recorded(block).and_then(Writer::open) {
        writer.send(record::FREE, [block]);
    }
    // SAFETY: the arguments are the program's.
    unsafe { original.call(block, second, third) }
}

unsafe extern "C" fn reallocate<const SIZE: u8>(old: u64, second: u64, third: u64, original: Original) -> u64 {
    let moving = if_recorded(old).filter(|&area| record_move::<{ record::MOVING }>(area, old));
    // SAFETY: the arguments are the program's.
    let (new, size) = (unsafe { original.call(old, second, third) }, size::<SIZE>(old, second, third));
    // Null for a size of zero means that the block was freed.
    if let Some(area) = moving.filter(|_| new == 0 && size != 0) {
        add_to_filter(area, old);
        record_move::<{ record::UNMOVED }>(area, old);
    }
    // SAFETY: the frame is this hook's.
    unsafe { allocated(new, size, HookFrame::here()) };
    new
}

const FAILED: u64 = u64::MAX;

fn is_accessible(protection: u64) -> u64 {
    u64::from(protection as usize & (sys::READ | sys::WRITE | sys::EXECUTE) != 0)
}

/// The C library's own mappings are malloc's heaps and the threads' stacks, which the census names.
fn writer_unless_libc(caller: Caller) -> Option<Writer> {
    writer().filter(|writer| writer.rule(caller.pc) & rule::IN_LIBC == 0)
}

unsafe extern "C" fn map(
    at: u64,
    length: u64,
    protection: u64,
    flags: u64,
    file: u64,
    offset: u64,
    original: Original,
) -> u64 {
    // SAFETY: as in `allocate`.
    let (start, caller) =
        unsafe { (original.call_with_six([at, length, protection, flags, file, offset]), HookFrame::here().caller()) };
    if start != FAILED
        && let Some(writer) = writer_unless_libc(caller)
    {
        let kind = if flags as usize & sys::MAP_FIXED == 0 { record::MAP } else { record::MAP_FIXED };
        writer.send(kind, [start, length, writer.stack::<0>(caller), is_accessible(protection)]);
    }
    start
}

/// The kernel refuses any other range.
fn is_range(start: u64, length: u64) -> bool {
    start.is_multiple_of(PAGE as u64) && length != 0 && start.saturating_add(length) >> 56 == 0
}

unsafe extern "C" fn unmap(start: u64, length: u64, original: Original) -> u64 {
    if let Some(writer) = writer().filter(|_| is_range(start, length)) {
        writer.send(record::UNMAP, [start, length]);
    }
    // SAFETY: the arguments are the program's.
    unsafe { original.call(start, length, 0) }
}

unsafe extern "C" fn protect(start: u64, length: u64, protection: u64, original: Original) -> i32 {
    // SAFETY: the arguments are the program's.
    let result = unsafe { original.call(start, length, protection) } as i32;
    if let Some(writer) = writer().filter(|_| result == 0) {
        writer.send(record::PROTECT, [start, length, is_accessible(protection)]);
    }
    result
}

unsafe extern "C" fn remap(old: u64, old_length: u64, length: u64, flags: u64, at: u64, original: Original) -> u64 {
    const MREMAP_DONTUNMAP: u64 = 4;
    let unmapped = if flags & MREMAP_DONTUNMAP == 0 && is_range(old, old_length) { old_length } else { 0 };
    // SAFETY: the frame is this hook's.
    let (caller, thread) = (unsafe { HookFrame::here().caller() }, sys::thread_pointer());
    let is_sent = writer_unless_libc(caller).is_some_and(|it| it.send(record::REMAPPING, [old, unmapped, thread]));
    // SAFETY: the arguments are the program's.
    let new = unsafe { original.call_with_six([old, old_length, length, flags, at, 0]) };
    if let Some(writer) = writer().filter(|_| is_sent) {
        let words =
            if new == FAILED { [old, unmapped, thread, 0] } else { [new, length, thread, writer.stack::<0>(caller)] };
        writer.send(record::REMAPPED, words);
    }
    new
}

/// The function is empty, so it is not called.
extern "C" fn libraries_changed() {
    if let Some(writer) = writer() {
        writer.request(request::LIBRARIES, 0);
    }
}

/// `struct tospace_note` of `tospace.h`.
#[repr(C)]
struct Note {
    kind: u64,
    address: u64,
    size: u64,
    category: *const u8,
}

unsafe extern "C" fn tag(note: *const Note, length: u64, advice: i32, original: Original) -> i32 {
    const NOTE_LENGTH: u64 = 0x746f_7370_6163;
    const DONTNEED: i32 = 4;
    if (length, advice) != (NOTE_LENGTH, DONTNEED) {
        // SAFETY: the arguments are the program's.
        return unsafe { original.call(note as u64, length, advice as u64) } as i32;
    }
    // SAFETY: only `tospace.h` passes that length, with a note whose category is null or a C string.
    let (&Note { kind, address, size, category }, caller) = unsafe { (&*note, HookFrame::here().caller()) };
    let is_about_block = kind == 1 || kind == 3;
    let Some(writer) = writer().filter(|_| !is_about_block || if_recorded(address).is_some()) else { return 0 };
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
        2 => writer.send(record::REGION_TAG, [address, size, writer.stack::<0>(caller), a, b, c, d]),
        3 => writer.send(record::CHUNK_TAG, [address]),
        4 => writer.send(record::ARENA, [address, a, b, c, d]),
        5 => writer.send(record::ARENA_SIZE, [address, size]),
        6 => writer.send(record::ARENA_END, [address]),
        _ => false,
    };
    0
}
