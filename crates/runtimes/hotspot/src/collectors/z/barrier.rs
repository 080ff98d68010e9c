//! Coloured pointers, and the watermarks that give stacks their colours.
//!
//! A pointer is brought up to date only when it is loaded or marked, so stale ones are usual between collections too. Its
//! colour says which generation has relocated since. Addresses are reused, so one without its colour says nothing.

use std::sync::OnceLock;

use tospace_heap::{HeapError, holding};
use tospace_protocol::Address;

use super::forwarding::{Forwardings, Lookup};
use super::{OLD, Relocation, YOUNG, Zgc};
use crate::layout::WORD;
use crate::layout::barrier::{LoadBarrier, StackColours};
use crate::vm::{pointer_in, uint_in};
use crate::{Result, damaged};

/// One of these bits is set in a pointer, and its address lies above that bit.
const REMAPPED: u64 = 0xf000;
/// Both are set in a field of an old object that needs no entry in the remembered set.
const REMEMBERED: u64 = 0x30;

/// In a `ZStackWatermark`. The state has a bit that says that the whole stack is processed, and then the newest colour.
mod watermark {
    pub const STATE: u64 = 8;
    pub const THREAD: u64 = 0x20;
    /// It has the stack pointer of the last frame that was processed in its second word.
    pub const ITERATOR: u64 = 0x28;
    pub const LOCK_OWNER: u64 = 0x30;
    /// Three pairs of a colour and a limit, oldest first, and then the index of the newest.
    pub const OLDER: u64 = 0xb0;
    pub const NEWEST: u64 = 0xe0;
}

impl Zgc {
    /// The `Thread`s that are bringing the stack of one of these `JavaThread`s up to date.
    pub fn processing_stacks(&self, threads: &[Address]) -> Result<Vec<Address>> {
        let memory = self.vm.memory();
        let records = memory.words_at(&Vec::from_iter(threads.iter().map(|&it| it + self.offsets.watermark)))?;
        let locks = records.into_iter().filter(|&it| it != 0).map(|record| Address(record) + watermark::LOCK_OWNER);
        Ok(memory.words_at(&Vec::from_iter(locks))?.into_iter().filter(|&owner| owner != 0).map(Address).collect())
    }
}

pub struct Barrier {
    zgc: Zgc,
    /// By generation, the two bits of which a pointer has one if that generation has not relocated since.
    current: [u64; 2],
    forwardings: [Forwardings; 2],
    relocations: Vec<Relocation>,
    failure: OnceLock<HeapError>,
}

impl Barrier {
    pub fn read(zgc: &Zgc) -> Result<Self> {
        let mask = |name| -> Result<_> { Ok(zgc.vm.memory().u64(zgc.vm.symbol(name)?)?) };
        Ok(Self {
            zgc: zgc.clone(),
            current: [mask("ZPointerRemappedYoungMask")?, mask("ZPointerRemappedOldMask")?],
            forwardings: [YOUNG, OLD].map(|generation| Forwardings::of(zgc, generation)),
            relocations: zgc.relocations()?,
            failure: OnceLock::new(),
        })
    }

    #[inline]
    fn find(&self, generation: usize, address: Address) -> Lookup {
        let found = self.forwardings[generation].find(address);
        found.map_err(|error| self.failure.set(error)).unwrap_or(Lookup::Unselected)
    }

    #[inline]
    fn remap(&self, address: Address, colour: u64) -> Address {
        let found = match self.current.map(|mask| colour & mask & REMAPPED != 0) {
            [true, true] => return address,
            [false, true] => self.find(YOUNG, address),
            [true, false] => self.find(OLD, address),
            _ if colour & REMEMBERED == REMEMBERED => self.find(OLD, address),
            // Both have relocated since, and at most one has a table for this address.
            _ => match self.find(YOUNG, address) {
                Lookup::Unselected => self.find(OLD, address),
                found => found,
            },
        };
        if let Lookup::Copied(copy) = found { copy } else { address }
    }
}

impl LoadBarrier for Barrier {
    #[inline]
    fn resolve(&self, reference: u64) -> Option<Address> {
        if reference >> 16 == 0 {
            return None;
        }
        // A damaged word is left as it is, for the verifier to show.
        let (bit, unchanged) = (reference & REMAPPED, Some(Address(reference)));
        let address = Address(reference >> (bit.trailing_zeros() + 1).min(63));
        if bit.is_power_of_two() && self.zgc.reserved.contains(&address) {
            Some(self.remap(address, reference))
        } else {
            unchanged
        }
    }

    fn resolve_uncoloured(&self, address: Address, colour: u64) -> Address {
        if !self.zgc.reserved.contains(&address) {
            return self.resolve(address.0).unwrap_or_default();
        }
        let address = self.remap(address, colour);
        // A word that is left over in a frame has missed its update, and must not make an object of an old copy.
        let relocation = holding(&self.relocations, address, |it| &it.range).filter(|it| !it.is_in_place);
        match relocation.map(|relocation| self.find(relocation.generation, address)) {
            Some(Lookup::Copied(copy)) => copy,
            _ => address,
        }
    }

    fn stack_colours(&self, thread: Address) -> Result<StackColours> {
        let memory = self.zgc.vm.memory();
        let record = memory.pointer(thread + self.zgc.offsets.watermark)?;
        let bytes = memory.bytes(record, (watermark::NEWEST + WORD) as usize)?;
        let (state, newest) = (uint_in(&bytes, watermark::STATE, 4), uint_in(&bytes, watermark::NEWEST, 4));
        if pointer_in(&bytes, watermark::THREAD) != thread || newest > 2 {
            return Err(damaged(record, "a thread's stack watermark is not where tospace expects it"));
        }
        let (is_changing, whole) = (!pointer_in(&bytes, watermark::LOCK_OWNER).is_null(), Address(u64::MAX));
        let mut parts = Vec::from_iter(is_changing.then_some((self.current[YOUNG] & self.current[OLD], whole)));
        if state & 1 == 1 || is_changing {
            parts.push((state >> 1, whole));
        } else {
            parts.push((state >> 1, memory.pointer(pointer_in(&bytes, watermark::ITERATOR) + WORD)?));
        }
        for pair in (0..=newest).rev().filter(|_| state & 1 == 0).map(|index| watermark::OLDER + index * 2 * WORD) {
            let limit = pointer_in(&bytes, pair + WORD);
            parts.push((uint_in(&bytes, pair, 8), if limit.is_null() { whole } else { limit }));
            if limit.is_null() {
                break;
            }
        }
        Ok(StackColours { parts, is_changing })
    }

    fn forwardee(&self, address: Address) -> Option<Address> {
        [YOUNG, OLD].into_iter().find_map(|generation| match self.find(generation, address) {
            Lookup::Copied(copy) => Some(copy),
            _ => None,
        })
    }

    fn is_relocating(&self) -> bool {
        !self.relocations.is_empty()
    }

    fn failure(&self) -> Option<&HeapError> {
        self.failure.get()
    }
}
