//! The spaces, and all the state that the threads share.

#![expect(unsafe_code, reason = "a heap is raw memory")]

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};

use crate::mutator::MutatorState;
use crate::object::Object;

const IMMORTAL_BYTES: u64 = 64 << 10;

/// A word that any thread may read or write.
pub struct Word(AtomicU64);

impl Word {
    pub const fn zero() -> Self {
        Self(AtomicU64::new(0))
    }

    #[inline]
    pub fn at(address: u64) -> &'static Self {
        // SAFETY: callers pass aligned addresses inside a space, and spaces are never unmapped.
        unsafe { &*std::ptr::with_exposed_provenance(address as usize) }
    }

    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Acquire)
    }

    #[inline]
    pub fn set(&self, value: u64) {
        self.0.store(value, Release);
    }
}

pub struct Space {
    pub start: Word,
    pub top: Word,
    pub end: Word,
}

impl Space {
    const fn unmapped() -> Self {
        Self { start: Word::zero(), top: Word::zero(), end: Word::zero() }
    }

    fn map(&self, bytes: u64) {
        const READ_WRITE: i32 = 3;
        const PRIVATE_ANONYMOUS: i32 = 0x22;
        unsafe extern "C" {
            fn mmap(address: *mut u8, length: usize, protection: i32, flags: i32, file: i32, offset: i64) -> *mut u8;
        }
        // SAFETY: a new anonymous mapping, at an address of the kernel's choice, touches no memory in use.
        let start = unsafe { mmap(std::ptr::null_mut(), bytes as usize, READ_WRITE, PRIVATE_ANONYMOUS, -1, 0) };
        assert!(start as isize != -1, "cannot map {bytes} bytes");
        let start = start.expose_provenance() as u64;
        self.start.set(start);
        self.top.set(start);
        self.end.set(start + bytes);
    }

    #[inline]
    pub fn used(&self) -> Range<u64> {
        self.start.get()..self.top.get()
    }

    pub fn room(&self) -> u64 {
        self.end.get() - self.top.get()
    }

    /// No thread may have an allocation buffer in the space.
    pub fn objects(&self) -> impl Iterator<Item = Object> {
        let used = self.used();
        std::iter::successors(Some(Object(used.start)), move |object| {
            (object.0 < used.end).then(|| Object(object.0 + object.size()))
        })
        .take_while(move |object| object.0 < used.end)
    }
}

pub enum Phase {
    Idle,
    Copying,
    Releasing,
}

pub struct Global {
    /// NUL-terminated.
    pub name: [AtomicU8; 24],
    pub value: Word,
}

pub struct Heap {
    pub spaces: [Space; 2],
    /// The index of the space in which objects are made.
    pub active: Word,
    /// The index of the space that the last collection emptied, or that this one is emptying.
    pub from: Word,
    pub immortal: Space,
    pub phase: Word,
    pub collections: Word,
    pub globals: [Global; 256],
    pub global_count: Word,
    /// The first is the interpreter's.
    pub mutators: [MutatorState; 17],
    /// Whether freed space is overwritten.
    pub debug: AtomicBool,
}

pub static HEAP: Heap = Heap {
    spaces: [const { Space::unmapped() }; 2],
    active: Word::zero(),
    from: Word::zero(),
    immortal: Space::unmapped(),
    phase: Word::zero(),
    collections: Word::zero(),
    globals: [const { Global { name: [const { AtomicU8::new(0) }; 24], value: Word::zero() } }; 256],
    global_count: Word::zero(),
    mutators: [const { MutatorState::new() }; 17],
    debug: AtomicBool::new(false),
};

/// A value that the runtime keeps for itself.
pub static CACHE: Word = Word::zero();

impl Heap {
    pub fn initialize(&self, space_bytes: u64, debug: bool) {
        self.debug.store(debug, Release);
        self.spaces.iter().for_each(|space| space.map(space_bytes));
        self.immortal.map(IMMORTAL_BYTES);
    }

    pub fn active(&self) -> &Space {
        &self.spaces[self.active.get() as usize]
    }

    pub fn enter(&self, phase: Phase) {
        self.phase.set(phase as u64);
    }

    pub fn globals(&self) -> &[Global] {
        &self.globals[..self.global_count.get() as usize]
    }

    pub fn global(&self, name: &str) -> Option<&Word> {
        let is_named = |global: &&Global| {
            global.name.iter().map(|byte| byte.load(Acquire)).take_while(|&byte| byte != 0).eq(name.bytes())
        };
        self.globals().iter().find(is_named).map(|global| &global.value)
    }

    /// `None` if the table is full or the name too long.
    pub fn define(&self, name: &str) -> Option<&Word> {
        let count = self.global_count.get();
        let global = self.globals.get(count as usize).filter(|global| name.len() < global.name.len())?;
        global.name.iter().zip(name.bytes()).for_each(|(slot, byte)| slot.store(byte, Release));
        self.global_count.set(count + 1);
        Some(&global.value)
    }
}
