//! Scattered reads that tend to come back to the same pages.

use tospace_target::{Address, Memory};

use crate::PAGE;

const SLOTS: usize = 16 << 10;

type Page = Box<[u8; PAGE as usize]>;

/// A direct-mapped cache of up to 64 MiB.
pub(crate) struct Pages<'a> {
    memory: &'a dyn Memory,
    slots: Vec<Option<(u64, Page)>>,
}

impl<'a> Pages<'a> {
    pub fn new(memory: &'a dyn Memory) -> Self {
        Self { memory, slots: vec![None; SLOTS] }
    }

    /// The word at an aligned address.
    pub fn word(&mut self, address: Address) -> Option<u64> {
        let number = address.0 / PAGE;
        let slot = &mut self.slots[number as usize % SLOTS];
        if slot.as_ref().is_none_or(|(held, _)| *held != number) {
            let mut page = slot.take().map_or_else(|| Box::new([0; PAGE as usize]), |(_, page)| page);
            self.memory.read(Address(number * PAGE), &mut *page).ok()?;
            *slot = Some((number, page));
        }
        let bytes = slot.as_ref()?.1[(address.0 % PAGE) as usize..].first_chunk()?;
        Some(u64::from_le_bytes(*bytes))
    }
}
