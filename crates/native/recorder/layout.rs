//! The memory that the recorder and tospace share. Both compile this file. Positions are indices of 64-bit words.

/// Loading the recorder with this variable set starts it, on the area that the path names.
pub const AREA_VARIABLE: &str = "TOSPACE_RECORDER";

pub const PAGE_WORDS: usize = 512;

/// A [`mode`].
pub const MODE: usize = 0;
/// A robust futex that tospace holds. The kernel sets [`OWNER_DIED`] in it, however tospace ends.
pub const OWNER: usize = 1;
/// Not zero once a wait for tospace has timed out. Nobody waits again until tospace clears it.
pub const STALLED: usize = 2;
/// Not zero once the table of rules is full.
pub const NO_MORE_RULES: usize = 3;
/// The offsets from an interpreted frame's pointer of its caller's stack pointer, and of the two words that name it.
pub const INTERPRETER: usize = 4;
/// The recorder's count of runs, by which a thread knows that its ring is of an earlier one.
pub const RUN: usize = 7;
/// Not zero if a ring is filling up, or a request is pending. tospace polls it, since a wake-up is a system call.
pub const HAS_WORK: usize = 8;
/// A bit for each ring that has been used.
pub const RINGS_USED: usize = 16;
/// Records that were dropped.
pub const LOST: usize = 17;
/// Stacks that were truncated because tospace did not reply.
pub const TRUNCATED: usize = 18;
/// tospace's id. Only its own child may start on this area by preloading, and leaves its id in the next word.
pub const PARENT: usize = 19;
pub const CHILD: usize = 20;
/// A [`status`], or an error number.
pub const STATUS: usize = 21;
/// Not zero once a rule has [`rule::READ_FRAME`]. A thread that sends a stack then waits until its frames are read.
pub const READS_FRAMES: usize = 22;
/// The [`control`] block for requests about the whole process.
pub const PROCESS: usize = 32;

/// From tospace: the address of the vDSO's `clock_gettime`, or zero.
pub const CLOCK: usize = 48;
/// From tospace: addresses of code, each of which needs a stub region within [`STUB_REACH`]. Zero ends the list.
pub const CODE_TO_HOOK: usize = 64;
/// From the recorder: the address of its pointer to the area.
pub const AREA_POINTER: usize = 49;
/// From the recorder: the offset from the thread pointer of the count of bytes until the next sample.
pub const COUNTDOWN_OFFSET: usize = 50;
/// From the recorder: the address of each [`Hook`].
pub const HOOKS: usize = 128;
/// From the recorder: the addresses of the executable regions in which tospace writes stubs, or zeros.
pub const STUB_REGIONS: usize = 96;
pub const MAX_STUB_REGIONS: usize = 24;
pub const STUB_REGION_BYTES: usize = 64 << 10;
/// Half the range of a jump, which leaves the other half for the size of a library.
pub const STUB_REACH: u64 = 1 << 30;

pub const OWNER_DIED: u64 = 0x4000_0000;

/// A [`sequence`] word for each stripe of addresses, two cache lines apart. Order matters only at one address.
pub const SEQUENCES: usize = PAGE_WORDS;
pub const STRIPES: usize = 32;
/// 16-bit counts of the sampled blocks whose address falls in each lane. A free whose lane is zero is not recorded.
pub const FILTER: usize = SEQUENCES + PAGE_WORDS;
pub const FILTER_LANES: usize = 1 << 16;
pub const FILTER_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;
/// The hashes of stacks that have been sent, direct-mapped.
pub const SEEN: usize = FILTER + FILTER_LANES / 4;
pub const SEEN_SLOTS: usize = 1 << 16;
/// A [`slot`] for each return address, with linear probing. Only tospace writes them.
pub const RULES: usize = SEEN + SEEN_SLOTS;
pub const RULE_SLOTS: usize = 1 << 17;
pub const MAX_PROBES: usize = 64;
/// Each ring is a page with its [`control`] block, then a window, then its records.
pub const RINGS: usize = RULES + RULE_SLOTS * slot::WORDS;
pub const MAX_RINGS: usize = 64;
/// The rings that a process maps if its address space is limited.
pub const FEW_RINGS: usize = 8;
/// A window holds tospace's copy of a part of a stack whose bounds the recorder does not know.
pub const WINDOW_WORDS: usize = 2 * PAGE_WORDS;
pub const RING_WORDS: usize = 32 << 10;
pub const AREA_WORDS: usize = ring_start(MAX_RINGS);

pub const fn ring_start(ring: usize) -> usize {
    RINGS + ring * (PAGE_WORDS + WINDOW_WORDS + RING_WORDS)
}

/// The mean number of bytes between samples.
pub const SAMPLE_INTERVAL: f64 = (128 << 10) as f64;

/// Stubs compare the mode with `SAMPLED`, so the order matters.
pub mod mode {
    pub const OFF: u64 = 0;
    /// Every recorded block is in the filter.
    pub const SAMPLED: u64 = 1;
    /// Sampled after being exact, so every free is recorded.
    pub const SAMPLED_UNFILTERED: u64 = 2;
    pub const EXACT: u64 = 3;
}

/// What a hooked function does, and which of its arguments give the size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Free,
    Malloc,
    Calloc,
    Memalign,
    PosixMemalign,
    Realloc,
    Reallocarray,
    Strdup,
    Mmap,
    Munmap,
    Mprotect,
    Mremap,
    /// `posix_madvise`, which carries the tags of `tospace.h`.
    Tag,
    /// `_dl_debug_state`, which the loader calls when its list of libraries changes.
    Loader,
    Execve,
}

/// A counter above the ring that owns it, so that most records need no locked instruction.
///
/// The owner's records all have twice the count as their number, and keep the order of their ring. Another thread makes
/// the counter shared, and tospace takes it from any owner at each pass; both advance it. While it is shared, a record
/// advances it and has twice the old count plus one. A free lies between two of those, so twice the count will do.
pub mod sequence {
    pub const STEP: u64 = 1 << 16;
    pub const UNOWNED: u64 = 0;
    pub const SHARED: u64 = STEP - 1;

    /// The next count, with a new owner.
    pub fn advanced(word: u64, owner: u64) -> u64 {
        (word | SHARED).wrapping_add(1) | owner
    }

    pub fn number(word: u64) -> u64 {
        word / STEP * 2
    }
}

pub mod status {
    pub const STARTED: u64 = 1 << 16;
    /// Another tospace is tracking the process.
    pub const TAKEN: u64 = 2 << 16;
}

/// Positions in a control block. Threads write the first cache line and tospace the second.
pub mod control {
    /// The count of words published.
    pub const HEAD: usize = 0;
    /// How far `HEAD` may go before `TAIL` is read again.
    pub const LIMIT: usize = 1;
    /// Not zero while a thread writes to the ring.
    pub const LOCK: usize = 2;
    /// The ring's index plus one, which names it in a [`sequence`](super::sequence) word.
    pub const ID: usize = 3;
    /// The thread pointer of the thread that has the ring to itself.
    pub const THREAD: usize = 4;
    /// A [`request`](super::request), its argument, and its [`state`](super::state).
    pub const REQUEST: usize = 5;
    pub const ARGUMENT: usize = 6;
    pub const STATE: usize = 7;
    /// The count of words that may be overwritten.
    pub const TAIL: usize = 8;
    pub const REPLY: usize = 9;
}

pub mod request {
    /// The ring is full.
    pub const ROOM: u64 = 1;
    /// The return address in the argument needs a rule. The reply is one that was not put in the table, or zero.
    pub const RULE: u64 = 2;
    /// Copy memory from the argument on to the window. The reply is the number of bytes that were readable.
    pub const WINDOW: u64 = 3;
    /// A library has been loaded or unloaded.
    pub const LIBRARIES: u64 = 4;
    /// The reply is 1 if the recorder may make the system calls that preload it into the next program.
    pub const EXEC: u64 = 5;
    /// A program has been preloaded with the recorder, and all that came before it is void.
    pub const BEGIN: u64 = 6;
    /// The preloaded recorder has mapped its stub regions.
    pub const HOOK: u64 = 7;
    pub const EXIT: u64 = 8;
    /// The stack whose hash is the argument has just been sent, and its frames are still there.
    pub const FRAMES: u64 = 9;
}

pub mod state {
    pub const IDLE: u64 = 0;
    pub const PENDING: u64 = 1;
    /// tospace is writing code that the thread is about to run, so the thread must not time out.
    pub const PATCHING: u64 = 2;
}

/// Positions in an entry of the table of rules.
pub mod slot {
    pub const PC: usize = 0;
    /// A [`rule`](super::rule), or zero if it has been withdrawn.
    pub const RULE: usize = 1;
    /// The rule's [`mix`](super::mix).
    pub const MIXED: usize = 2;
    /// For generated code, the eight bytes before the return address.
    pub const CODE: usize = 3;
    pub const WORDS: usize = 4;
}

/// How to step from a return address to its caller: the frame's size in words, then the distance in words from its end
/// to the saved frame pointer (or zero), then flags, and above those tospace's number for the address.
pub mod rule {
    pub const SAVED_SHIFT: u32 = 16;
    /// The size is measured from the frame pointer.
    pub const FROM_FRAME_POINTER: u64 = 1 << 24;
    pub const LAST: u64 = 1 << 25;
    pub const INTERPRETED: u64 = 1 << 26;
    /// The rule is valid only while the code matches its slot's.
    pub const CHECK_CODE: u64 = 1 << 27;
    /// No flag above is set, and the saved frame pointer, if any, is inside the frame.
    pub const PLAIN: u64 = 1 << 28;
    /// The frame pointer leads to the caller's, and the return address follows. The code is not checked.
    pub const LINKED: u64 = 1 << 29;
    /// An allocation from here is nested in another that is recorded. Neither `PLAIN` nor `LINKED` is set.
    pub const IN_ALLOCATOR: u64 = 1 << 30;
    pub const IN_LIBC: u64 = 1 << 31;
    /// Only tospace can name the frame, by reading it. With `INTERPRETED`, its first naming word goes into the hash.
    pub const READ_FRAME: u64 = 1 << 32;
    pub const NUMBER_SHIFT: u32 = 33;
}

/// A record's first word has its kind, its length in words and its sequence number. The comments give the rest.
///
/// What gives up an address is published before the real call, and what takes one is numbered after it. So a record is
/// visible before any that must follow it has a number.
pub mod record {
    pub const LENGTH_SHIFT: u32 = 6;
    pub const SEQUENCE_SHIFT: u32 = 16;
    /// Words in a category's name, which is padded with zeros.
    pub const NAME_WORDS: usize = 4;

    /// Each frame's rule, followed by its frame pointer if it is to be read, or else by two words if it is interpreted;
    /// then the hash. It has no number.
    pub const STACK: u64 = 1;
    /// Address, size, stack.
    pub const BLOCK: u64 = 2;
    pub const SAMPLE: u64 = 3;
    /// Address.
    pub const FREE: u64 = 4;
    /// Address, thread: freed, unless the same thread's `UNMOVED` follows.
    pub const MOVING: u64 = 5;
    /// Address, thread.
    pub const UNMOVED: u64 = 6;
    /// Address, name.
    pub const BLOCK_TAG: u64 = 7;
    /// Address.
    pub const CHUNK_TAG: u64 = 8;
    /// Address, name.
    pub const ARENA: u64 = 9;
    /// Address, size.
    pub const ARENA_SIZE: u64 = 10;
    /// Address.
    pub const ARENA_END: u64 = 11;

    /// From here on records are about regions, and begin with a start and a length. Then stack, accessible.
    pub const MAP: u64 = 16;
    pub const UNMAP: u64 = 17;
    /// Accessible.
    pub const PROTECT: u64 = 18;
    /// Thread: unmapped, and then the same thread's `REMAPPED` says where the pages are.
    pub const REMAPPING: u64 = 19;
    /// Thread, and stack, or zero if they did not move.
    pub const REMAPPED: u64 = 20;
    /// Stack, name.
    pub const REGION_TAG: u64 = 21;
    /// As `MAP`.
    pub const MAP_FIXED: u64 = 22;
}

/// Threads tend to have heaps of their own, so they seldom share a counter.
#[inline]
pub fn stripe(kind: u64, address: u64) -> usize {
    if kind >= record::MAP { 0 } else { (address >> 26) as usize % STRIPES }
}

/// The word of an address's lane in the filter, and the lane's lowest bit.
#[inline]
pub fn lane(address: u64) -> (usize, u32) {
    let lane = (address.wrapping_mul(FILTER_MULTIPLIER) >> (64 - FILTER_LANES.ilog2())) as usize;
    (FILTER + lane / 4, lane as u32 % 4 * 16)
}

/// A word's part in the hash of a stack.
#[inline]
pub fn mix(word: u64) -> u64 {
    let wide = u128::from(word) * 0xf135_7aea_2e62_a9c5;
    (wide >> 64) as u64 ^ wide as u64
}

/// Where the search for a rule begins. Calls that are near each other get slots that are, and it costs three cycles.
#[inline]
pub fn first_rule_slot(pc: u64) -> usize {
    ((pc >> 2) ^ (pc >> 19)) as usize % RULE_SLOTS
}
