//! Pointers that a thread is on its way to putting on record.

use std::ops::Range;

use rustc_hash::FxHashSet;
use tospace_heap::{Object, holding};
use tospace_protocol::Address;
use tospace_symbols::unwind;
use tospace_target::{Thread, words_in};

use super::Table;
use crate::Result;
use crate::collectors::{Area, Family, Usage};
use crate::layout::WORD;
use crate::threads::{self, State, conservative_words};
use crate::view::View;
use crate::vm::gather;

/// How much of a running thread's stack may hold the object of a write barrier that is half done.
const NEAR_FRAMES: usize = 1024;
/// How much of a stack refinement takes at most.
const REFINEMENT_FRAMES: u64 = 8192;
/// Refinement runs in methods of this class (by either name), on G1's own threads and on Java threads that it has pressed into service.
const REFINING: [&str; 2] = ["_ZN19G1DirtyCardQueueSet", "_ZN17DirtyCardQueueSet"];
/// These replace a full container by an empty, larger one, and only then copy the cards across.
const ADDING: [&str; 2] = ["_ZN9G1CardSet", "_ZN17OtherRegionsTable"];

pub struct Unfinished {
    shift: u32,
    /// Addresses that a running thread has in hand, sorted. A store comes before the mark on its card.
    conservative_words: Vec<Address>,
    /// The numbers of the cards that have been cleaned and may not have been scanned yet, sorted.
    in_refinement: Vec<u64>,
    /// New humongous objects, whose cards compiled code leaves to be marked at its next slow allocation.
    deferred: Vec<Address>,
    /// True if a card set may lack cards that it had and will have again.
    pub is_changing_sets: bool,
}

impl Unfinished {
    pub fn read(view: &View, table: Table) -> Result<Self> {
        let (heap, java) = (&view.heap, view.java_threads()?);
        let (vm, Table { base, shift }) = (&heap.vm, table);
        let mut this = Self {
            shift,
            conservative_words: Vec::new(),
            in_refinement: Vec::new(),
            deferred: Vec::new(),
            is_changing_sets: false,
        };
        let running = java.iter().filter(|java| java.is_running()).filter_map(|java| java.thread.as_ref());
        // The JVM's own threads store too, as when they make two strings share their bytes.
        let library = vm.library.range();
        let is_in_vm = |thread: &&Thread| library.contains(&thread.registers.pc());
        for thread in running.chain(view.snapshot.threads().iter().filter(is_in_vm)) {
            for word in conservative_words(vm, thread, NEAR_FRAMES) {
                // A reference, a compressed one, the number of a card, or a card's address.
                this.conservative_words.extend([word, word << shift, word.wrapping_sub(base.0) << shift].map(Address));
                this.conservative_words.extend(heap.classes.layout.pointers.decode(word & 0xffff_ffff));
            }
        }
        this.conservative_words.retain(|address| heap.reserved.contains(address));
        this.conservative_words.sort_unstable();
        if heap.family == Family::G1 {
            let parked = java.iter().filter(|java| matches!(java.state, State::Blocked | State::Native));
            let parked: FxHashSet<_> = parked.filter_map(|java| Some(java.thread?.id)).collect();
            for thread in view.snapshot.threads().iter().filter(|thread| !parked.contains(&thread.id)) {
                this.note_refinement(view, table, thread);
            }
            this.in_refinement.sort_unstable();
            this.is_changing_sets |= !vm.library.has_symtab();
            this.deferred = deferred(view)?;
        }
        Ok(this)
    }

    fn note_refinement(&mut self, view: &View, Table { base, shift }: Table, thread: &Thread) {
        let (vm, reserved) = (&view.heap.vm, &view.heap.reserved);
        let frames = unwind(&vm.modules, thread, None).frames;
        let is_in = |site, class: &str| vm.library.symbol_at(site).is_some_and(|it| it.name.starts_with(class));
        let Some(outermost) = frames.iter().rfind(|frame| REFINING.iter().any(|class| is_in(frame.site(), class)))
        else {
            return;
        };
        self.is_changing_sets |= frames.iter().any(|frame| ADDING.iter().any(|class| is_in(frame.site(), class)));
        let depth = outermost.cfa.map_or(REFINEMENT_FRAMES, |cfa| REFINEMENT_FRAMES.min(cfa - thread.registers.sp()));
        let words = conservative_words(vm, thread, depth as usize);
        // One of the words leads to the buffer of cards, which follow a short header.
        let buffer = (vm.long_flag("G1UpdateBufferSize").unwrap_or(256).min(1 << 16) + 4) * WORD;
        let cards: Range<u64> = reserved.start.0 >> shift..reserved.end.0 >> shift;
        for &word in &words {
            let bytes = vm.memory().bytes_up_to(Address(word), buffer as usize);
            let numbers = words_in(&bytes).chain([word]).map(|entry| entry.wrapping_sub(base.0));
            self.in_refinement.extend(numbers.filter(|number| cards.contains(number)));
        }
    }

    pub fn covers(&self, holder: &Object, slot: Address) -> bool {
        let first_card = Address(holder.address.0 >> self.shift << self.shift);
        let nearest =
            self.conservative_words.get(self.conservative_words.partition_point(|&address| address < first_card));
        nearest.is_some_and(|&address| address <= holder.address + holder.size)
            || [slot, holder.address].iter().any(|it| self.in_refinement.binary_search(&(it.0 >> self.shift)).is_ok())
            || self.deferred.contains(&holder.address)
    }
}

/// A thread's deferred mark is not exported. It is the start of a humongous object, followed by its size in words.
fn deferred(view: &View) -> Result<Vec<Address>> {
    let (vm, mut deferred) = (&view.heap.vm, Vec::new());
    let size = vm.size_of("JavaThread")?.clamp(2 * WORD, 1 << 14) / WORD * WORD;
    let words = Vec::from_iter(words_in(&gather(vm.memory(), threads::addresses(vm)?, size as usize)?));
    for pair in words.windows(2) {
        let (start, bytes) = (Address(pair[0]), pair[1].wrapping_mul(WORD));
        let area = holding(&view.areas, start, |area| &area.range);
        let is_whole = |area: &&Area| {
            area.usage == Usage::Humongous && area.range.start == start && (1..=area.top - start).contains(&bytes)
        };
        deferred.extend(area.filter(is_whole).map(|_| start));
    }
    Ok(deferred)
}
