//! Walking the stack by rules that tospace works out, once for each return address.
//!
//! So the recorder parses no unwind tables, takes none of the loader's locks, and steps over generated code too.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::layout::{self, CUT, INTERPRETER, NO_MORE_RULES, RULE_SLOTS, RULES, SEEN, SEEN_SLOTS, record, rule};
use crate::sys::{self, Caller, PAGE};
use crate::thread::Writer;

const MOST_FRAMES: usize = 256;
const LONGEST_RECORD: usize = 3 * MOST_FRAMES + 2;
/// A stack that is this far from the known one is taken for another.
const FARTHEST: u64 = 1 << 20;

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
    #[inline(always)]
    fn walk(&self, Caller { mut pc, mut sp, mut fp }: Caller, mut show: impl FnMut(u64)) -> u64 {
        let mut hash = 0u64;
        let mut take = |word: u64| {
            hash = (hash.rotate_left(26) ^ word).wrapping_mul(0xf135_7aea_2e62_a9c5);
            show(word);
        };
        let (low, mut high) = self.local.readable.get();
        if !(low..high).contains(&sp) {
            high = self.move_to(sp);
        }
        for _ in 0..MOST_FRAMES {
            let rule = self.rule(pc);
            let size = (rule & 0xffff) * 8;
            let mut end = sp + size;
            if rule & (rule::LAST | rule::FROM_FRAME_POINTER) != 0 {
                end = fp.wrapping_add(size);
                if rule & rule::LAST != 0 || end <= sp {
                    take(rule & !rule::INTERPRETED);
                    break;
                }
            }
            if end > high {
                high = self.reach(end);
                if end > high {
                    take(rule & !rule::INTERPRETED);
                    break;
                }
            }
            take(rule);
            // Every read is of the frame between `sp` and `end`, which is readable, however wrong the rule may be.
            let read = |address: u64| {
                let is_inside = address >= sp && address <= end - 8;
                // SAFETY: see above.
                if is_inside { unsafe { (address as *const u64).read_unaligned() } } else { 0 }
            };
            let mut next = end;
            if rule & rule::INTERPRETED != 0 {
                let slot = |index| read(fp.wrapping_add(self.area.word(INTERPRETER + index).load(Relaxed)));
                next = end + slot(0).saturating_sub(end).min(FARTHEST);
                take(slot(1));
                take(slot(2));
            }
            pc = read(end - 8);
            let saved = (rule >> rule::SAVED_SHIFT & 0xff) * 8;
            if saved != 0 {
                fp = read(end - saved);
            }
            sp = next;
        }
        hash | 1
    }

    #[inline(always)]
    fn rule(&self, pc: u64) -> u64 {
        let slot = RULES + layout::first_rule_slot(pc) * 2;
        let (key, rule) = (self.area.word(slot).load(Acquire), self.area.word(slot + 1).load(Relaxed));
        if key == pc && rule != 0 && rule & rule::WITNESSED == 0 { rule } else { self.search(pc) }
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
        let slots = (layout::first_rule_slot(pc)..).take(layout::MOST_PROBES).map(|slot| slot % RULE_SLOTS);
        let keys = slots.map(|slot| (slot, self.area.word(RULES + slot * 2).load(Acquire)));
        let (slot, _) = keys.take_while(|&(_, key)| key != 0).find(|&(_, key)| key == pc)?;
        let rule = self.area.word(RULES + slot * 2 + 1).load(Acquire);
        let is_current = || {
            // SAFETY: tospace asks for a witness only in code that its runtime never unmaps.
            let code = unsafe { ((pc - 8) as *const u64).read_unaligned() };
            code == self.area.word(layout::WITNESSES + slot).load(Acquire)
        };
        (rule != 0 && (rule & rule::WITNESSED == 0 || is_current())).then_some(rule)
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
