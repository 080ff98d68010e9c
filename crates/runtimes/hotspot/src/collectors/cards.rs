//! Tables with a byte for each card of the heap: the card table, and the block offset tables.

use tospace_protocol::Address;
use tospace_target::Memory;

use crate::Result;
use crate::layout::WORD;
use crate::vm::Vm;

/// The logarithm of the bytes that a card stands for.
pub fn card_shift(vm: &Vm) -> u32 {
    vm.int_flag("GCCardSizeInBytes").unwrap_or(512).clamp(128, 1024).ilog2()
}

pub fn card_table(vm: &Vm) -> Result<Address> {
    if vm.has("CollectedHeap::_barrier_set") && !vm.has("CardTableBarrierSet::_card_table") {
        // The barrier set is the table.
        return vm.pointer(vm.static_pointer("Universe::_collectedHeap")?, "CollectedHeap::_barrier_set");
    }
    vm.pointer(vm.static_pointer("BarrierSet::_barrier_set")?, "CardTableBarrierSet::_card_table")
}

/// The start of an object at or before the card of `address`, by a block offset table whose entry for the card at
/// address zero is at `base`.
pub fn block_start(memory: &dyn Memory, base: Address, shift: u32, address: Address) -> Option<Address> {
    /// A step goes back by the largest power of 16 that fits, so no object takes so many.
    const MOST_STEPS: usize = 256;
    let (mut card, card_words) = (address.0 >> shift, (1 << shift) / WORD);
    // An entry says how many words before its card an object starts, or else how many cards to go back.
    for _ in 0..MOST_STEPS {
        match u64::from(memory.u8(base + card).ok()?) {
            words if words < card_words => return Some(Address(card << shift) - words * WORD),
            power => card = card.checked_sub(16u64.checked_pow((power - card_words) as u32)?)?,
        }
    }
    None
}
