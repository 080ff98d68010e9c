//! Writing records to a ring.
//!
//! The odd rings are shared, and locked for each record. A thread that writes many records takes an even ring for
//! itself while there are any, and then needs no locked instruction.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicU64, compiler_fence};

use crate::area::{Area, Ring};
use crate::layout::{self, LOST, RING_WORDS, RINGS_USED, SEQUENCES, control, record, request, sequence};
use crate::local::Local;
use crate::sys;

/// A thread checks how full its ring is each time it has written this many words.
const BATCH: u64 = RING_WORDS as u64 / 8;
/// A thread takes a ring for itself after this many writes to shared ones.
const BUSY_THREAD: u64 = 256;

/// A locked ring.
pub struct Writer {
    pub area: Area,
    pub ring: &'static Ring,
}

impl Writer {
    /// `None` if there is nowhere to write, which counts as a lost record.
    #[inline(always)]
    pub fn open(area: Area) -> Option<Self> {
        let local = Local::get();
        if !area.has_owner() {
            return None;
        }
        // The thread's own ring is locked only if a signal handler has interrupted a hook.
        let own = local.ring.get().filter(|_| local.run.get() == area.run());
        let ring = match own.filter(|ring| ring.control(control::LOCK).load(Relaxed) == 0) {
            Some(ring) => {
                ring.control(control::LOCK).store(1, Relaxed);
                compiler_fence(SeqCst);
                ring
            }
            None => lock_shared_ring(area, local)?,
        };
        Some(Self { area, ring })
    }

    /// Gives tospace's reply, if it comes in time.
    #[inline(always)]
    pub fn request(&self, request: u64, argument: u64) -> Option<u64> {
        self.area.request(&self.ring.control, request, argument)
    }

    /// Numbers a record and publishes it. `words` begins with the address that it is about.
    #[inline(always)]
    pub fn send<const N: usize>(&self, kind: u64, words: [u64; N]) -> bool {
        self.send_numbered(self.number(kind, words[0]), words)
    }

    /// A record's first word, but for its length.
    #[inline(always)]
    pub fn number(&self, kind: u64, address: u64) -> u64 {
        let counter = self.area.word(SEQUENCES + layout::stripe(kind, address) * 16);
        let (word, me) = (counter.load(SeqCst), self.ring.control(control::ID).load(Relaxed));
        let (owner, is_free) = (word % sequence::STEP, kind == record::FREE || kind == record::MOVING);
        let number = if owner == me || (owner == sequence::SHARED && is_free) {
            sequence::number(word)
        } else if owner == sequence::SHARED {
            sequence::number(counter.fetch_add(sequence::STEP, SeqCst)) + 1
        } else {
            take_counter(counter, me)
        };
        kind | number << record::SEQUENCE_SHIFT
    }

    #[inline(always)]
    pub fn send_numbered<const N: usize>(&self, first: u64, words: [u64; N]) -> bool {
        if !self.has_room(N + 1) {
            self.area.word(LOST).fetch_add(1, Relaxed);
            return false;
        }
        let head = self.head();
        for (index, word) in words.into_iter().enumerate() {
            self.ring.record(head + index as u64 + 1).store(word, Relaxed);
        }
        self.publish_at(head, first, N + 1);
        true
    }

    #[inline(always)]
    fn head(&self) -> u64 {
        self.ring.control(control::HEAD).load(Relaxed)
    }

    /// Writes a word of the next record.
    #[inline(always)]
    pub fn put(&self, index: usize, word: u64) {
        self.ring.record(self.head() + index as u64).store(word, Relaxed);
    }

    #[inline(always)]
    pub fn publish(&self, first: u64, length: usize) {
        self.publish_at(self.head(), first, length);
    }

    #[inline(always)]
    fn publish_at(&self, head: u64, first: u64, length: usize) {
        self.ring.record(head).store(first | (length as u64) << record::LENGTH_SHIFT, Relaxed);
        sys::prepare_to_write(self.ring.record(head + length as u64 + 48));
        self.ring.control(control::HEAD).store(head + length as u64, Release);
    }

    #[inline(always)]
    pub fn has_room(&self, words: usize) -> bool {
        let needed = self.head() + words as u64;
        needed <= self.ring.control(control::LIMIT).load(Relaxed) || make_room(self.area, self.ring, needed)
    }
}

impl Drop for Writer {
    #[inline(always)]
    fn drop(&mut self) {
        self.ring.control(control::LOCK).store(0, Release);
    }
}

#[cold]
fn make_room(area: Area, ring: &Ring, needed: u64) -> bool {
    // The first reply may come from a pass that began before the ring filled.
    for _ in 0..8 {
        let tail = ring.control(control::TAIL).load(Acquire);
        let end = tail.wrapping_add(RING_WORDS as u64);
        if needed <= end {
            ring.control(control::LIMIT).store(end.min(needed + BATCH), Relaxed);
            if needed.wrapping_sub(tail) >= BATCH {
                area.notify();
            }
            return true;
        }
        if area.request(&ring.control, request::ROOM, 0).is_none() {
            break;
        }
    }
    false
}

/// Becomes the owner of a counter that has none, or makes it shared. Gives the number for the record at hand.
#[cold]
fn take_counter(counter: &AtomicU64, me: u64) -> u64 {
    let owner = |word: u64| if word % sequence::STEP == sequence::UNOWNED { me } else { sequence::SHARED };
    let (Ok(old) | Err(old)) = counter.fetch_update(SeqCst, SeqCst, |word| Some(sequence::advanced(word, owner(word))));
    sequence::number(old) + 1
}

#[cold]
fn lock_shared_ring(area: Area, local: &Local) -> Option<&'static Ring> {
    let (me, half) = (sys::thread_pointer(), Area::ring_count() / 2);
    let take = |index: usize, word: usize, from: u64, to: u64| {
        let ring = area.ring(index);
        let word = ring.control(word);
        if word.load(Relaxed) != from || word.compare_exchange(from, to, Acquire, Relaxed).is_err() {
            return None;
        }
        if ring.control(control::ID).load(Relaxed) == 0 {
            area.word(RINGS_USED).fetch_or(1 << (index % 64), SeqCst);
            ring.control(control::ID).store(index as u64 + 1, Relaxed);
        }
        Some(ring)
    };
    if local.run.get() != area.run() {
        local.ring.set(None);
        local.shared_writes.set(0);
        compiler_fence(SeqCst);
        local.run.set(area.run());
    }
    if local.shared_writes.replace(local.shared_writes.get() + 1) == BUSY_THREAD {
        // A ring with this thread pointer is of a thread that has ended. It comes before any that is free.
        let own = |index| take(index * 2, control::THREAD, me, me).or_else(|| take(index * 2, control::THREAD, 0, me));
        local.ring.set((0..half).find_map(own));
    }

    let first = (layout::mix(me) >> 32) as usize;
    let mut locked = None;
    area.wait_until(|| {
        locked = (first..first + half).find_map(|index| take(index.checked_rem(half)? * 2 + 1, control::LOCK, 0, 1));
        locked.is_some()
    });
    if locked.is_none() {
        area.word(LOST).fetch_add(1, Relaxed);
    }
    locked
}
