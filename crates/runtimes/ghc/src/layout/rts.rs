//! Offsets and constants of the runtime system. It has no debug information, so they come from its headers.

use tospace_target::Address;

pub const VERSION: &str = "9.0.2";

pub const WORD: u64 = 8;
pub const BLOCK: u64 = 4 << 10;
pub const MEGABLOCK: u64 = 1 << 20;
/// A megablock starts with the descriptors of its blocks.
pub const FIRST_BLOCK: u64 = MEGABLOCK / BLOCK * bdescr::SIZE;

/// The little-endian number of `N` bytes at an offset, or 0 past the end.
#[inline]
pub fn number<const N: usize>(bytes: &[u8], offset: u64) -> u64 {
    let mut word = [0; 8];
    if let Some(found) = bytes.get(offset as usize..).and_then(<[u8]>::first_chunk::<N>) {
        word[..N].copy_from_slice(found);
    }
    u64::from_le_bytes(word)
}

/// A pointer's low bits say which constructor it leads to, or a function's arity.
#[inline]
pub fn untag(pointer: u64) -> Address {
    Address(pointer & !7)
}

/// Where the collector has copied the closure that has this header, if it has.
#[inline]
pub fn forwardee(header: u64) -> Option<Address> {
    (header & 7 == 1).then(|| untag(header))
}

/// The registers of the STG machine, by their DWARF numbers.
pub mod register {
    pub const SP: usize = 6;
    pub const HP: usize = 12;
    pub const BASE: usize = 13;
}

/// What differs between the threaded runtime and the other.
pub struct Way {
    pub is_threaded: bool,
    pub capability_size: u64,
    pub generation_size: u64,
    /// In a generation: `mark`, which `compact` and `old_blocks` follow.
    pub mark: u64,
    pub old_blocks: u64,
    pub old_threads: u64,
    pub old_weak_ptr_list: u64,
    /// In a `gc_thread`.
    pub workspaces: u64,
    pub trec_entry_size: u64,
}

pub static WAYS: [Way; 2] = [
    Way {
        is_threaded: false,
        capability_size: 1280,
        generation_size: 232,
        mark: 140,
        old_blocks: 152,
        old_threads: 216,
        old_weak_ptr_list: 224,
        workspaces: 192,
        trec_entry_size: 24,
    },
    Way {
        is_threaded: true,
        capability_size: 1408,
        generation_size: 384,
        mark: 296,
        old_blocks: 304,
        old_threads: 368,
        old_weak_ptr_list: 376,
        workspaces: 256,
        trec_entry_size: 32,
    },
];

/// In `RtsFlags`.
pub mod flags {
    pub const SIZE: u64 = 440;
    pub const USE_NONMOVING: u64 = 72;
    pub const GENERATIONS: u64 = 76;
    pub const COMPACT: u64 = 81;
    pub const SWEEP: u64 = 96;
}

pub mod bdescr {
    pub const SIZE: u64 = 64;
    pub const START: u64 = 0;
    pub const FREE: u64 = 8;
    pub const LINK: u64 = 16;
    pub const BITMAP: u64 = 24;
    pub const GEN_NO: u64 = 40;
    pub const FLAGS: u64 = 46;
    pub const BLOCKS: u64 = 48;

    pub const EVACUATED: u16 = 1;
    pub const LARGE: u16 = 2;
    pub const PINNED: u16 = 4;
    pub const MARKED: u16 = 8;
    pub const SWEPT: u16 = 256;
    pub const COMPACT: u16 = 512;
}

pub mod generation {
    pub const BLOCKS: u64 = 8;
    pub const LARGE_OBJECTS: u64 = 32;
    pub const COMPACT_OBJECTS: u64 = 64;
    pub const THREADS: u64 = 104;
    pub const WEAK_PTR_LIST: u64 = 112;
    pub const COLLECTIONS: u64 = 128;
}

pub mod workspace {
    pub const SIZE: u64 = 128;
    pub const TODO_BD: u64 = 16;
    pub const SCAVD_LIST: u64 = 80;
    pub const PART_LIST: u64 = 104;
}

pub mod capability {
    /// The table of registers, to which [`BASE`](super::register::BASE) points.
    pub const REGISTERS: u64 = 24;
    pub const CURRENT_TSO: u64 = 896;
    pub const NURSERY: u64 = 904;
    pub const CURRENT_NURSERY: u64 = 912;
    /// The bytes that a failed heap check has asked for.
    pub const HP_ALLOC: u64 = 928;
    pub const RUNNING_TASK: u64 = 952;
    pub const IN_HASKELL: u64 = 960;
    pub const MUT_LISTS: u64 = 1016;
    pub const PINNED_OBJECT_BLOCK: u64 = 1144;
    pub const PINNED_OBJECT_BLOCKS: u64 = 1152;
    pub const WEAK_PTR_LIST: u64 = 1160;
    /// Only the threaded runtime has these two.
    pub const INBOX: u64 = 1272;
    pub const SPARKS: u64 = 1288;
}

pub const NURSERY_SIZE: u64 = 16;

/// In the header of each block of a compact region.
pub mod compact {
    pub const OWNER: u64 = 8;
    pub const NEXT: u64 = 16;
}

pub mod tso {
    pub const SIZE: u64 = 120;
    pub const LINK: u64 = 8;
    pub const GLOBAL_LINK: u64 = 16;
    pub const STACK: u64 = 24;
    pub const WHAT_NEXT: u64 = 32;
    pub const WHY_BLOCKED: u64 = 34;
    pub const BLOCK_INFO: u64 = 40;
    pub const ID: u64 = 48;
    /// `blocked_exceptions` and `bq` follow it.
    pub const TREC: u64 = 80;

    /// Values of `what_next` from this one up are those of a thread that has ended.
    pub const KILLED: u64 = 3;

    pub const NOT_BLOCKED: u64 = 0;
    pub const ON_MVAR: u64 = 1;
    pub const ON_BLACK_HOLE: u64 = 2;
    pub const ON_DELAY: u64 = 5;
    pub const ON_C_CALL: u64 = 10;
    pub const ON_INTERRUPTIBLE_C_CALL: u64 = 11;
    pub const ON_THROW_TO: u64 = 12;
    pub const MIGRATING: u64 = 13;
    pub const ON_MVAR_READ: u64 = 14;
    pub const ON_IO_COMPLETION: u64 = 15;

    /// Whether `block_info` is a pointer, for this value of `why_blocked`.
    pub fn blocks_on_closure(why: u64) -> bool {
        matches!(why, NOT_BLOCKED | ON_MVAR | ON_BLACK_HOLE | ON_THROW_TO | ON_MVAR_READ | ON_IO_COMPLETION)
    }
}

pub mod stack {
    pub const WORDS: u64 = 8;
    pub const SP: u64 = 16;
    pub const HEADER: u64 = 24;
}

pub mod weak {
    pub const KEY: u64 = 16;
    pub const VALUE: u64 = 24;
    pub const FINALIZER: u64 = 32;
    pub const LINK: u64 = 40;
}

pub mod static_ind {
    pub const INDIRECTEE: u64 = 8;
    /// Its two low bits say which major collection last reached the closure.
    pub const LINK: u64 = 16;
    /// The info pointer that it had as a thunk. The debug runtime has a link there instead.
    pub const SAVED_INFO: u64 = 24;
}

/// In a message about a black hole.
pub const MESSAGE_BLACK_HOLE: u64 = 24;
pub const BLOCKING_QUEUE_OWNER: u64 = 24;
pub const TREC_CHUNK_ENTRIES: u64 = 16;
pub const BCO_BITMAP: u64 = 40;
