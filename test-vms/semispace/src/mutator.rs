//! A thread that makes objects: its allocation buffer, its stack of values, and its part in stopping the world.

use std::sync::{Mutex, RwLock, RwLockReadGuard};

use crate::bugs::Bug;
use crate::collector::collect;
use crate::heap::{HEAP, Word};
use crate::object::{Kind, NIL, Object};

/// Mutators hold it for reading, and the collector for writing.
static WORLD: RwLock<()> = RwLock::new(());
/// Guards the active space's top.
static REFILL: Mutex<()> = Mutex::new(());

pub struct Buffer {
    top: Word,
    end: Word,
}

impl Buffer {
    /// Fills what is left, so that the space can be walked.
    pub fn retire(&self) {
        let (top, end) = (self.top.get(), self.end.get());
        if top < end {
            Word::at(top).set(Kind::Filler.header(end - top));
        }
        self.end.set(0);
    }
}

pub struct MutatorState {
    pub buffer: Buffer,
    stack: [Word; 64],
    depth: Word,
}

impl MutatorState {
    pub const fn new() -> Self {
        let buffer = Buffer { top: Word::zero(), end: Word::zero() };
        Self { buffer, stack: [const { Word::zero() }; 64], depth: Word::zero() }
    }

    pub fn values(&self) -> &[Word] {
        &self.stack[..self.depth.get() as usize]
    }
}

/// The right to touch the heap. Making an object may collect, so operands wait on the stack, and results go there.
pub struct Mutator {
    state: &'static MutatorState,
    running: Option<RwLockReadGuard<'static, ()>>,
}

impl Mutator {
    pub fn enter(index: usize) -> Self {
        Self { state: &HEAP.mutators[index], running: WORLD.read().ok() }
    }

    #[inline]
    pub fn push(&self, value: u64) {
        let depth = self.state.depth.get();
        self.state.stack.get(depth as usize).expect("the value stack overflowed").set(value);
        self.state.depth.set(depth + 1);
    }

    /// The value `below` places under the top of the stack.
    #[inline]
    pub fn peek(&self, below: u64) -> u64 {
        self.state.stack[(self.state.depth.get() - 1 - below) as usize].get()
    }

    #[inline]
    pub fn pop(&self) -> u64 {
        let value = self.peek(0);
        self.state.depth.set(self.state.depth.get() - 1);
        value
    }

    /// Lets collections run during `work`.
    pub fn parked<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.running = None;
        let result = work();
        self.running = WORLD.read().ok();
        result
    }

    /// Runs `work` with every other thread parked.
    pub fn alone<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.parked(|| {
            let _world = WORLD.write();
            work()
        })
    }

    /// Takes `head` and `tail` from the stack.
    pub fn pair(&mut self) {
        self.make(Kind::Pair, 3, |this, pair| {
            pair.word(2).set(this.pop());
            pair.word(1).set(this.pop());
        });
    }

    /// Takes `next` and `data` from the stack.
    pub fn node(&mut self, id: i64) {
        self.make(Kind::Node, 4, |this, node| {
            node.word(1).set(id as u64);
            node.word(3).set(this.pop());
            node.word(2).set(this.pop());
        });
    }

    /// A chain of nodes with the ids 0 to `length` - 1, in that order.
    pub fn list(&mut self, length: u64) {
        self.push(NIL);
        for id in (0..length).rev() {
            self.push(NIL);
            self.node(id as i64);
        }
    }

    pub fn vector(&mut self, length: u64) {
        self.make(Kind::Vector, 1 + length, |_, vector| (1..=length).for_each(|index| vector.word(index).set(NIL)));
    }

    pub fn float(&mut self, number: f64) {
        self.make(Kind::Float, 2, |_, float| float.word(1).set(number.to_bits()));
    }

    pub fn text(&mut self, text: &str) {
        let words = 2 + text.len().div_ceil(8) as u64;
        self.make(Kind::Text, words, |_, object| {
            object.word(1).set(text.len() as u64);
            for (index, chunk) in (2..).zip(text.as_bytes().chunks(8)) {
                object.word(index).set(chunk.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)));
            }
            if Bug::WrongSize.is_on() {
                object.word(0).set(Kind::Text.header(8 * (words - 1)));
            }
        });
    }

    #[inline]
    fn make(&mut self, kind: Kind, words: u64, fill: impl FnOnce(&Self, Object)) {
        let (buffer, size) = (&self.state.buffer, 8 * words);
        if buffer.top.get() + size > buffer.end.get() {
            self.refill(size);
        }
        let object = Object(buffer.top.get());
        object.word(0).set(kind.header(size));
        fill(self, object);
        buffer.top.set(object.0 + size);
        self.push(object.0);
    }

    /// Takes a new buffer with room for `size` bytes. This is where a busy thread parks for another's collection.
    #[inline(never)]
    fn refill(&mut self, size: u64) {
        self.parked(|| ());
        while !self.take_buffer(size) {
            let seen = HEAP.collections.get();
            self.alone(|| {
                if HEAP.collections.get() == seen {
                    collect(None);
                    assert!(HEAP.active().room() >= size, "out of memory: raise --heap");
                }
            });
        }
    }

    fn take_buffer(&self, size: u64) -> bool {
        let _refill = REFILL.lock();
        let (buffer, space) = (&self.state.buffer, HEAP.active());
        if space.room() < size {
            return false;
        }
        let usual = ((space.end.get() - space.start.get()) / 64).min(32 << 10);
        let start = space.top.get();
        let end = start + usual.max(size).min(space.room());
        buffer.retire();
        buffer.top.set(start);
        buffer.end.set(end);
        space.top.set(end);
        true
    }
}

impl Drop for Mutator {
    fn drop(&mut self) {
        self.state.depth.set(0);
    }
}
