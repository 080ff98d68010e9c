//! Walking the stack by rules that tospace works out, once for each return address.
//!
//! So the recorder parses no unwind tables, takes none of the loader's locks, and steps over generated code too.

use core::hint::select_unpredictable;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU16, AtomicU64};

use crate::layout::{self, CUT, INTERPRETER, NO_MORE_RULES, RULE_SLOTS, RULES, SEEN, SEEN_SLOTS, record, rule, slot};
use crate::sys::{self, Caller, PAGE};
use crate::thread::Writer;

const MOST_FRAMES: usize = 256;
const LONGEST_RECORD: usize = 3 * MOST_FRAMES + 2;
/// A stack that is this far from the known one is taken for another.
const FARTHEST: u64 = 1 << 20;

/// The sizes in words of the frames of recent stacks. Two that begin with one call at one address are seldom different.
static LAST_SIZES: [[AtomicU16; MOST_FRAMES]; 256] = [const { [const { AtomicU16::new(0) }; MOST_FRAMES] }; 256];

type Entry = [&'static AtomicU64; slot::WORDS];

impl Writer {
    /// A hash that stands for the caller's stack, whose frames are sent the first time that it is seen.
    #[inline(always)]
    pub fn stack(&self, caller: Caller) -> u64 {
        let hash = self.walk(caller, |_| {});
        if self.area.word(seen(hash)).load(Acquire) == hash { hash } else { self.send_stack(caller) }
    }

    #[cold]
    fn send_stack(&self, caller: Caller) -> u64 {
        if !self.has_room(LONGEST_RECORD) {
            return 1;
        }
        let mut length = 1;
        let hash = self.walk(caller, |word| {
            self.put(length, word);
            length += 1;
        });
        self.put(length, hash);
        self.publish(record::STACK, length + 1);
        self.area.word(seen(hash)).store(hash, Release);
        hash
    }

    /// The hash is never zero.
    ///
    /// Every read is of the stack between the first `sp` and `high`, which is readable, however wrong a rule may be.
    #[inline(always)]
    fn walk(&self, Caller { mut pc, mut sp, mut fp }: Caller, mut show: impl FnMut(u64)) -> u64 {
        let mut hash = 0u64;
        let mut take = |word: u64, mixed: u64| {
            hash = hash.wrapping_mul(9).wrapping_add(mixed);
            show(word);
        };
        // SAFETY: see above.
        let read = |address: u64| unsafe { (address as *const u64).read_unaligned() };
        let (low, mut high) = self.local.readable.get();
        if !(low..high).contains(&sp) {
            high = self.move_to(sp);
        }
        let row = (pc ^ sp).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - LAST_SIZES.len().ilog2());
        for last in &LAST_SIZES[row as usize] {
            let entry = self.entry(layout::first_rule_slot(pc));
            let mut rule = 0;
            if entry[slot::PC].load(Acquire) == pc {
                rule = entry[slot::RULE].load(Acquire);
                // To wait for each rule before reading the next return address would take twice as long. So the two
                // usual kinds of frame are stepped over on a guess, which the processor checks while it goes on.
                let guess = u64::from(last.load(Relaxed));
                let end = sp + sys::opaque(guess) * 8;
                if rule & (rule::PLAIN | 0xffff) == guess | rule::PLAIN && end <= high {
                    let saved = rule >> rule::SAVED_SHIFT & 0xff;
                    fp = select_unpredictable(saved == 0, fp, read(end - 8 * (saved | u64::from(saved == 0))));
                    (pc, sp) = (read(end - 8), end);
                    take(rule, entry[slot::MIXED].load(Relaxed));
                    continue;
                } else if rule & rule::LINKED != 0 && fp >= sp && fp <= high - 16 {
                    (pc, sp, fp) = (read(fp + 8), fp + 16, read(fp));
                    take(rule, entry[slot::MIXED].load(Relaxed));
                    continue;
                } else if rule & rule::PLAIN != 0 {
                    last.store(rule as u16, Relaxed);
                }
            }

            if !holds(entry, rule, pc) {
                rule = self.search(pc);
            }
            let mut take = |word| take(word, layout::mix(word));
            let end = if rule & rule::FROM_FRAME_POINTER == 0 { sp } else { fp }.wrapping_add((rule & 0xffff) * 8);
            if rule & rule::LAST == 0 && end > high {
                high = self.reach(end);
            }
            if rule & rule::LAST != 0 || end < sp + 8 || end > high {
                take(rule & !rule::INTERPRETED);
                break;
            }
            take(rule);
            let inside = |address: u64| if address >= sp && address <= end - 8 { read(address) } else { 0 };
            let mut next = end;
            if rule & rule::INTERPRETED != 0 {
                let slot = |index| inside(fp.wrapping_add(self.area.word(INTERPRETER + index).load(Relaxed)));
                next = end + slot(0).saturating_sub(end).min(FARTHEST);
                take(slot(1));
                take(slot(2));
            }
            let saved = (rule >> rule::SAVED_SHIFT & 0xff) * 8;
            if saved != 0 {
                fp = inside(end - saved);
            }
            (pc, sp) = (read(end - 8), next);
        }
        hash.max(1)
    }

    #[inline(always)]
    fn entry(&self, index: usize) -> Entry {
        core::array::from_fn(|word| self.area.word(RULES + index % RULE_SLOTS * slot::WORDS + word))
    }

    #[inline(never)]
    fn search(&self, pc: u64) -> u64 {
        if pc < PAGE as u64 {
            return rule::LAST;
        }
        for _ in 0..3 {
            if let Some(rule) = self.known_rule(pc) {
                return rule;
            }
            if self.area.word(NO_MORE_RULES).load(Relaxed) != 0 || !self.ask(pc) {
                break;
            }
        }
        self.area.word(CUT).fetch_add(1, Relaxed);
        rule::LAST
    }

    #[inline(always)]
    fn known_rule(&self, pc: u64) -> Option<u64> {
        let entries = (layout::first_rule_slot(pc)..).take(layout::MOST_PROBES).map(|index| self.entry(index));
        let keyed = entries.map(|entry| (entry, entry[slot::PC].load(Acquire)));
        let (entry, _) = keyed.take_while(|&(_, key)| key != 0).find(|&(_, key)| key == pc)?;
        Some(entry[slot::RULE].load(Acquire)).filter(|&rule| holds(entry, rule, pc))
    }

    /// Takes note of a stack that has grown deeper, or of another stack. Gives the end of what is readable.
    #[cold]
    fn move_to(&self, sp: u64) -> u64 {
        let (page, (low, high)) = (sp & !(PAGE as u64 - 1), self.local.readable.get());
        let is_deeper = sp < low && low - sp < FARTHEST && (page..low).step_by(PAGE).all(sys::is_readable);
        let first_end = if sys::is_readable(page) { page + PAGE as u64 } else { page };
        self.local.readable.set((page, if is_deeper { high } else { first_end }));
        self.local.readable.get().1
    }

    #[cold]
    fn reach(&self, end: u64) -> u64 {
        let (low, mut high) = self.local.readable.get();
        while high < end && end - high <= FARTHEST && sys::is_readable(high) {
            high += PAGE as u64;
        }
        self.local.readable.set((low, high));
        high
    }
}

#[inline(always)]
fn seen(hash: u64) -> usize {
    SEEN + (hash >> (64 - SEEN_SLOTS.ilog2())) as usize
}

/// Whether the rule that was read from an entry has been given, and is not out of date.
#[inline(always)]
fn holds(entry: Entry, rule: u64, pc: u64) -> bool {
    // SAFETY: tospace asks for a witness only in code that its runtime never unmaps.
    let code = || unsafe { ((pc - 8) as *const u64).read_unaligned() };
    rule != 0 && (rule & rule::WITNESSED == 0 || code() == entry[slot::WITNESS].load(Acquire))
}
