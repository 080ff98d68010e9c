//! The card table of Serial and Parallel, which records pointers from old objects to young ones.

use std::ops::Range;

use tospace_heap::{Object, Remembered};
use tospace_protocol::Address;
use tospace_target::Thread;

use super::Result;
use super::collector::{Area, Heap};
use super::threads;
use super::vm::Vm;

/// How much of a running thread's stack may hold the object of a write barrier that is half done.
const NEAR_FRAMES: usize = 1024;

/// The logarithm of the bytes that a card stands for.
pub fn card_shift(vm: &Vm) -> u32 {
    vm.int_flag("GCCardSizeInBytes").unwrap_or(512).clamp(128, 1024).ilog2()
}

pub fn card_table(vm: &Vm) -> Result<Address> {
    vm.pointer(vm.static_pointer("BarrierSet::_barrier_set")?, "CardTableBarrierSet::_card_table")
}

pub struct Cards {
    heap: Range<Address>,
    old: Range<Address>,
    shift: u32,
    clean: u8,
    /// From the first card of the old space.
    cards: Vec<u8>,
    /// Old addresses that a running thread has in hand, sorted. A store comes before the mark on its card.
    in_hand: Vec<Address>,
}

impl Cards {
    pub fn read(heap: &Heap, old: &Area, running: &[Thread]) -> Result<Self> {
        let (vm, shift) = (&heap.vm, card_shift(&heap.vm));
        let base = vm.pointer(card_table(vm)?, "CardTable::_byte_map_base")?;
        let count = (old.top - old.range.start).div_ceil(1 << shift);
        let cards = vm.memory().bytes(base + (old.range.start.0 >> shift), count as usize)?;
        let mut in_hand = Vec::new();
        for thread in running {
            for word in threads::in_hand(vm, thread, NEAR_FRAMES) {
                // A reference, a compressed one, the number of a card, or a card's address.
                in_hand.extend([word, word << shift, word.wrapping_sub(base.0) << shift].map(Address));
                in_hand.extend(heap.classes.layout.pointers.decode(word & 0xffff_ffff));
            }
        }
        in_hand.retain(|address| old.range.contains(address));
        in_hand.sort_unstable();
        let clean = vm.constant("CardTable::clean_card")? as u8;
        Ok(Self { heap: heap.reserved.clone(), old: old.range.clone(), shift, clean, cards, in_hand })
    }

    fn is_clean(&self, address: Address) -> bool {
        self.cards.get(((address - self.old.start) >> self.shift) as usize) == Some(&self.clean)
    }

    fn is_in_hand(&self, object: &Object) -> bool {
        let first_card = Address(object.address.0 >> self.shift << self.shift);
        let nearest = self.in_hand.get(self.in_hand.partition_point(|&address| address < first_card));
        nearest.is_some_and(|&address| address <= object.address + object.size)
    }
}

impl Remembered for Cards {
    fn lacks(&self, holder: &Object, slot: Address, value: Address) -> bool {
        let is_young = !self.old.contains(&value) && self.heap.contains(&value);
        // A store to a field may mark the card of the object's header in place of its own.
        is_young && self.is_clean(slot) && self.is_clean(holder.address) && !self.is_in_hand(holder)
    }
}
