//! Walking the stack by rules that tospace works out, once for each return address.
//!
//! So the recorder parses no unwind tables, takes none of the loader's locks, and steps over generated code too.
//!
//! Rules can be wrong, as at the top of a coroutine's stack, so every read is checked against memory that is known to
//! be mapped: the thread's own stack, or else the page of the stack pointer. tospace reads the rest of any other stack.

use core::hint::select_unpredictable;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU16, AtomicU64};

use crate::area::{Area, Ring};
use crate::layout::{
    self, INTERPRETER, NO_MORE_RULES, READS_FRAMES, RULE_SLOTS, RULES, SEEN, SEEN_SLOTS, TRUNCATED, WINDOW_WORDS,
    record, request, rule, slot,
};
use crate::local::Local;
use crate::ring::Writer;
use crate::sys::{self, Caller, PAGE};

/// In place of a hash: the first frame has a flag that the caller asked to skip.
pub const SKIPPED: u64 = 0;
/// In place of a hash: there was no room to send the frames.
const UNKNOWN: u64 = 1;

const MAX_FRAMES: usize = 256;
const MAX_RECORD: usize = 3 * MAX_FRAMES + 2;
/// A larger frame is taken for the result of a wrong rule.
const MAX_FRAME_BYTES: u64 = 1 << 20;
/// A rule names nothing further than this from the end of its frame.
const RULE_REACH: u64 = 0xff * 8;

/// The sizes in words of the frames of recent stacks. Two that begin with one call at one address are seldom different.
static LAST_SIZES: [[AtomicU16; MAX_FRAMES]; 256] = [const { [const { AtomicU16::new(0) }; MAX_FRAMES] }; 256];

type Entry = [&'static AtomicU64; slot::WORDS];

impl Writer {
    /// A hash that stands for the caller's stack, whose frames are sent the first time that it is seen.
    #[inline(always)]
    pub fn stack<const SKIP: u64>(&self, caller: Caller) -> u64 {
        let Caller { pc, sp, fp } = caller;
        if let Some(top) = Local::get().stack_top(sp) {
            let hash = self.walk::<SKIP>(caller, top, true, |_| {});
            if self.is_known(hash) {
                return hash;
            }
        }
        send_stack::<SKIP>(self.area, self.ring, pc, sp, fp)
    }

    #[inline(always)]
    fn is_known(&self, hash: u64) -> bool {
        self.area.word(seen(hash)).load(Acquire) == hash || hash == SKIPPED
    }

    /// Memory is readable from the first `sp` up to `high`. Unless that is the top of the thread's own stack, the walk
    /// goes on in the ring's window.
    #[inline(always)]
    fn walk<const SKIP: u64>(&self, caller: Caller, mut high: u64, is_top: bool, mut emit: impl FnMut(u64)) -> u64 {
        let Caller { mut pc, mut sp, mut fp } = caller;
        // Where the window begins on the stack, and the distance from there to the copy.
        let (mut hash, mut low, mut shift) = (0u64, 0, 0u64);
        let mut take = |hash: &mut u64, word: u64, mixed: u64| {
            *hash = hash.wrapping_mul(9).wrapping_add(mixed);
            emit(word);
        };
        // SAFETY: each address is checked to be at least `sp` and `low`, and below `high`.
        let read = |address: u64, shift: u64| unsafe { (address.wrapping_add(shift) as *const u64).read_unaligned() };
        let row = (pc ^ sp).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - LAST_SIZES.len().ilog2());
        for last in &LAST_SIZES[row as usize] {
            let entry = entry(self.area, layout::first_rule_slot(pc));
            let mut rule = 0;
            if entry[slot::PC].load(Acquire) == pc {
                rule = entry[slot::RULE].load(Acquire);
                // To wait for each rule before reading the next return address would take twice as long. So the two
                // usual kinds of frame are stepped over on a guess, which the processor checks while it goes on.
                let guess = u64::from(last.load(Relaxed));
                let end = sp + sys::opaque(guess) * 8;
                if rule & (rule::PLAIN | 0xffff) == guess | rule::PLAIN && end <= high {
                    let saved = rule >> rule::SAVED_SHIFT & 0xff;
                    fp = select_unpredictable(saved == 0, fp, read(end - 8 * (saved | u64::from(saved == 0)), shift));
                    (pc, sp) = (read(end - 8, shift), end);
                    take(&mut hash, rule, entry[slot::MIXED].load(Relaxed));
                    continue;
                } else if rule & rule::LINKED != 0 && fp >= sp && fp <= high - 16 {
                    (pc, sp, fp) = (read(fp + 8, shift), fp + 16, read(fp, shift));
                    take(&mut hash, rule, entry[slot::MIXED].load(Relaxed));
                    continue;
                } else if rule & rule::PLAIN != 0 {
                    last.store(rule as u16, Relaxed);
                }
            }

            if !is_valid(entry, rule, pc) {
                rule = self.rule(pc);
            }
            if rule & SKIP != 0 && hash == 0 {
                return SKIPPED;
            }
            let mut take = |word, hashed| take(&mut hash, word, layout::mix(hashed));
            let end = if rule & rule::FROM_FRAME_POINTER == 0 { sp } else { fp }.wrapping_add((rule & 0xffff) * 8);
            let has_caller = rule & rule::LAST == 0 && end >= sp + 8;
            if !is_top && has_caller && end > high && end - sp <= MAX_FRAME_BYTES {
                low = sp.max(end.saturating_sub(RULE_REACH));
                high = low + fill_window(self.area, self.ring, low);
                shift = (self.ring.window.as_ptr() as u64).wrapping_sub(low);
            }
            if !has_caller || end > high {
                let last = rule & !(rule::INTERPRETED | rule::READ_FRAME);
                take(last, last);
                break;
            }
            take(rule, rule);
            let inside = |address| if (sp.max(low)..=end - 8).contains(&address) { read(address, shift) } else { 0 };
            let mut next = end;
            let slot = |index| inside(fp.wrapping_add(self.area.word(INTERPRETER + index).load(Relaxed)));
            if rule & rule::READ_FRAME != 0 {
                take(fp, if rule & rule::INTERPRETED == 0 { 0 } else { slot(1) });
            } else if rule & rule::INTERPRETED != 0 {
                next = end + slot(0).saturating_sub(end).min(MAX_FRAME_BYTES);
                [slot(1), slot(2)].into_iter().for_each(|word| take(word, word));
            }
            let saved = (rule >> rule::SAVED_SHIFT & 0xff) * 8;
            if saved != 0 {
                fp = inside(end.wrapping_sub(saved));
            }
            (pc, sp) = (read(end - 8, shift), next);
        }
        hash.max(UNKNOWN)
    }

    /// The rule for a return address. tospace is asked for one that is not in the table.
    #[inline(always)]
    pub fn rule(&self, pc: u64) -> u64 {
        find_rule(self.area, self.ring, pc)
    }
}

/// Walks any stack, and sends its frames unless they are known. The caller has locked the ring.
#[cold]
fn send_stack<const SKIP: u64>(area: Area, ring: &'static Ring, pc: u64, sp: u64, fp: u64) -> u64 {
    let writer = core::mem::ManuallyDrop::new(Writer { area, ring });
    let (has_room, mut length) = (writer.has_room(MAX_RECORD), 1);
    let top = Local::get().stack_top(sp);
    let high = top.unwrap_or(sp.next_multiple_of(PAGE as u64));
    let hash = writer.walk::<SKIP>(Caller { pc, sp, fp }, high, top.is_some(), |word| {
        if has_room {
            writer.put(length, word);
            length += 1;
        }
    });
    if writer.is_known(hash) {
        return hash;
    } else if !has_room {
        return UNKNOWN;
    }
    writer.put(length, hash);
    writer.publish(record::STACK, length + 1);
    area.word(seen(hash)).store(hash, Release);
    if area.word(READS_FRAMES).load(Relaxed) != 0 {
        area.request(&ring.control, request::FRAMES, hash);
    }
    hash
}

/// Gives the number of bytes from `start` on that tospace has copied to the ring's window.
fn fill_window(area: Area, ring: &Ring, start: u64) -> u64 {
    let copied = area.request(&ring.control, request::WINDOW, start);
    if copied.is_none() {
        area.word(TRUNCATED).fetch_add(1, Relaxed);
    }
    copied.unwrap_or(0).min(WINDOW_WORDS as u64 * 8)
}

#[inline(always)]
fn entry(area: Area, index: usize) -> Entry {
    core::array::from_fn(|word| area.word(RULES + index % RULE_SLOTS * slot::WORDS + word))
}

#[inline(never)]
fn find_rule(area: Area, ring: &Ring, pc: u64) -> u64 {
    if pc < PAGE as u64 {
        return rule::LAST;
    }
    for _ in 0..3 {
        if let Some(rule) = known_rule(area, pc) {
            return rule;
        }
        match (area.word(NO_MORE_RULES).load(Relaxed) == 0).then(|| area.request(&ring.control, request::RULE, pc)) {
            Some(Some(0)) => {}
            Some(Some(rule)) => return rule,
            _ => break,
        }
    }
    area.word(TRUNCATED).fetch_add(1, Relaxed);
    rule::LAST
}

#[inline(always)]
fn known_rule(area: Area, pc: u64) -> Option<u64> {
    let entries = (layout::first_rule_slot(pc)..).take(layout::MAX_PROBES).map(|index| entry(area, index));
    let keyed = entries.map(|entry| (entry, entry[slot::PC].load(Acquire)));
    let (entry, _) = keyed.take_while(|&(_, key)| key != 0).find(|&(_, key)| key == pc)?;
    Some(entry[slot::RULE].load(Acquire)).filter(|&rule| is_valid(entry, rule, pc))
}

#[inline(always)]
fn seen(hash: u64) -> usize {
    SEEN + (hash >> (64 - SEEN_SLOTS.ilog2())) as usize
}

/// Whether the rule that was read from an entry has been given, and is not out of date.
#[inline(always)]
fn is_valid(entry: Entry, rule: u64, pc: u64) -> bool {
    // SAFETY: tospace asks for a check only of code that its runtime never unmaps.
    let code = || unsafe { ((pc - 8) as *const u64).read_unaligned() };
    rule != 0 && (rule & rule::CHECK_CODE == 0 || code() == entry[slot::CODE].load(Acquire))
}
