//! One thread's ring of records, and its choice of samples.

use core::cell::Cell;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicU64, AtomicUsize, compiler_fence};

use crate::area::Area;
use crate::layout::{
    self, CONTROLS, LOST, MOST_RINGS, RING_WORDS, RINGS_USED, SEQUENCES, control, question, record, sequence,
};
use crate::sys;

/// tospace is woken each time a thread has written this many words.
const BATCH: u64 = RING_WORDS as u64 / 4;

/// Where the search for the ring of an ended thread goes on.
static NEXT_TO_REUSE: AtomicUsize = AtomicUsize::new(0);

/// It starts as zeros.
pub struct Local {
    /// Bytes until the next sample.
    countdown: Cell<i64>,
    random: Cell<u64>,
    /// Set while a record is made, which a signal handler may interrupt.
    busy: Cell<bool>,
    /// The run that the ring belongs to.
    run: Cell<u64>,
    ring: Cell<Option<&'static [AtomicU64; RING_WORDS]>>,
    control: Cell<usize>,
    /// How a sequence word names the ring.
    owner: Cell<u64>,
    head: Cell<u64>,
    /// How far `head` may go before the tail is looked at again.
    limit: Cell<u64>,
    /// Stack addresses that are known to be readable.
    pub readable: Cell<(u64, u64)>,
}

impl Local {
    /// Whether an allocation is a sample. Every byte has the same chance, whatever came before it.
    #[inline(always)]
    pub fn samples(&self, size: u64) -> bool {
        let left = self.countdown.get().wrapping_sub_unsigned(size | u64::from(size == 0));
        self.countdown.set(left);
        left <= 0 && self.draw(size)
    }

    #[cold]
    fn draw(&self, size: u64) -> bool {
        let is_first = self.random.get() == 0;
        let state = if is_first { sys::now() ^ (sys::thread_id() << 40) } else { self.random.get() };
        let state = state.wrapping_add(0x9e37_79b9_7f4a_7c16) | 1;
        self.random.set(state);
        let wide = u128::from(state) * u128::from(state ^ 0xe703_7ed1_a0b4_28db);
        let uniform = ((((wide >> 64) as u64 ^ wide as u64) >> 11) + 1) as f64 / (1u64 << 53) as f64;
        self.countdown.set((-logarithm(uniform) * layout::SAMPLE_INTERVAL) as i64 + 1);
        !is_first || self.samples(size)
    }
}

/// The natural logarithm of a normal number, to five places. `core` has none.
fn logarithm(number: f64) -> f64 {
    let exponent = (number.to_bits() >> 52) as i64 - 1023;
    let mantissa = f64::from_bits(number.to_bits() & ((1 << 52) - 1) | 1023 << 52);
    let ratio = (mantissa - 1.0) / (mantissa + 1.0);
    let series = [7.0, 5.0, 3.0, 1.0].iter().fold(0.0, |sum, odd| sum * ratio * ratio + 1.0 / odd);
    exponent as f64 * core::f64::consts::LN_2 + 2.0 * ratio * series
}

/// The calling thread's right to write to its ring.
pub struct Writer {
    pub area: Area,
    pub local: &'static Local,
    ring: &'static [AtomicU64; RING_WORDS],
}

impl Writer {
    /// `None` if there is nowhere to write, which counts as a lost record.
    #[inline(always)]
    pub fn open(area: Area) -> Option<Self> {
        let local = sys::local();
        if !area.has_owner() {
            return None;
        }
        if !local.busy.replace(true) {
            compiler_fence(SeqCst);
            if local.run.get() != area.run() {
                claim_ring(area, local);
            }
            if let Some(ring) = local.ring.get() {
                return Some(Self { area, local, ring });
            }
            local.busy.set(false);
        }
        area.word(LOST).fetch_add(1, Relaxed);
        None
    }

    pub fn ask(&self, question: u64) -> bool {
        self.area.ask(self.local.control.get(), question)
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
        let (word, me) = (counter.load(SeqCst), self.local.owner.get());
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
        for (index, word) in words.into_iter().enumerate() {
            self.put(index + 1, word);
        }
        self.publish(first, N + 1);
        true
    }

    /// Writes a word of the next record.
    #[inline(always)]
    pub fn put(&self, index: usize, word: u64) {
        self.ring[(self.local.head.get() as usize + index) % RING_WORDS].store(word, Relaxed);
    }

    #[inline(always)]
    pub fn publish(&self, first: u64, length: usize) {
        self.put(0, first | (length as u64) << record::LENGTH_SHIFT);
        self.local.head.set(self.local.head.get() + length as u64);
        sys::prepare_to_write(&self.ring[(self.local.head.get() as usize + 48) % RING_WORDS]);
        self.area.word(self.local.control.get() + control::HEAD).store(self.local.head.get(), Release);
    }

    #[inline(always)]
    pub fn has_room(&self, words: usize) -> bool {
        self.local.head.get() + words as u64 <= self.local.limit.get() || self.make_room(words as u64)
    }

    #[cold]
    fn make_room(&self, words: u64) -> bool {
        let head = self.local.head.get();
        // The first answer may come from a pass that began before the ring filled.
        for _ in 0..8 {
            let tail = self.area.word(self.local.control.get() + control::TAIL).load(Acquire);
            let end = tail.wrapping_add(RING_WORDS as u64);
            if head + words <= end {
                self.local.limit.set(end.min(head + BATCH));
                if head.wrapping_sub(tail) >= BATCH / 2 {
                    self.area.ring_doorbell();
                }
                return true;
            }
            if !self.ask(question::ROOM) {
                break;
            }
        }
        false
    }
}

impl Drop for Writer {
    #[inline(always)]
    fn drop(&mut self) {
        compiler_fence(SeqCst);
        self.local.busy.set(false);
    }
}

/// Becomes the owner of a counter that has none, or makes it shared. Gives the number for the record at hand.
#[cold]
fn take_counter(counter: &AtomicU64, me: u64) -> u64 {
    let owner = |word: u64| if word % sequence::STEP == sequence::UNOWNED { me } else { sequence::SHARED };
    let (Ok(old) | Err(old)) = counter.fetch_update(SeqCst, SeqCst, |word| Some(sequence::advanced(word, owner(word))));
    sequence::number(old) + 1
}

/// A thread still frees memory after its destructors have run, so a ring passes on only when its thread is gone.
#[cold]
fn claim_ring(area: Area, local: &Local) {
    let me = sys::thread_id();
    let block = |index: usize| CONTROLS + index * control::WORDS;
    let used = (area.word(RINGS_USED).load(Acquire) as usize).min(MOST_RINGS);
    let take_over = |&index: &usize| {
        let owner = area.word(block(index) + control::THREAD);
        let last = owner.load(Relaxed);
        last != 0 && sys::has_ended(last) && owner.compare_exchange(last, me, SeqCst, Relaxed).is_ok()
    };
    let tries = if used < MOST_RINGS { used.min(16) } else { used };
    let reused = (0..tries).filter_map(|_| NEXT_TO_REUSE.fetch_add(1, Relaxed).checked_rem(used)).find(take_over);
    let index = reused.unwrap_or_else(|| area.word(RINGS_USED).fetch_add(1, SeqCst) as usize);
    local.run.set(area.run());
    local.ring.set(if index < MOST_RINGS { area.open_ring(index) } else { None });
    if local.ring.get().is_some() {
        area.word(block(index) + control::THREAD).store(me, Relaxed);
        local.control.set(block(index));
        local.owner.set(index as u64 + 1);
        local.head.set(area.word(block(index) + control::HEAD).load(Acquire));
        local.limit.set(0);
    }
}
