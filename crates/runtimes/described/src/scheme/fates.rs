//! What a collection has done with the objects at some addresses.

use tospace_heap::{Fate, HeapError};
use tospace_target::{Address, PageCache};

use super::Scheme;
use crate::areas::{Areas, Stage};
use crate::expression::Context;
use crate::view::decoder::HOPS;

impl Scheme {
    /// `addresses` is sorted.
    pub(super) fn read_fates(&self, areas: &Areas, addresses: &[Address]) -> Result<Vec<Fate>, HeapError> {
        let (objects, memory) = (&self.description.objects, self.memory());
        let condemned = addresses.iter().filter(|&&address| self.is_condemned(areas, address));
        let cells: Vec<_> = condemned.map(|&address| address - objects.header_before).collect();
        let reach = objects.forwarded.node.reach().max(objects.forwardee.node.reach());
        // Whole words are quicker to read from, and a cell has them.
        let width = reach.max(1).next_multiple_of(objects.alignment.min(8) as usize);
        let mut heads = vec![0; cells.len() * width];
        memory.gather(&cells, width, &mut heads)?;

        let mut pages = PageCache::new(memory);
        let context = &mut self.context(&mut pages);
        let mut heads = cells.iter().zip(heads.chunks_exact(width)).peekable();
        let fate = |&address: &Address| {
            let cell = address - objects.header_before;
            match heads.next_if(|&(&start, _)| start == cell) {
                Some((_, head)) => self.fate(areas, context, address, head),
                // A collection may yet widen to take in this space.
                None if self.stage != Stage::Traced => Fate::Undecided,
                None => areas.at(cell).map_or(Fate::Unknowable, |_| Fate::Stays),
            }
        };
        Ok(addresses.iter().map(fate).collect())
    }

    /// Follows forwarding words for as long as they lead into condemned spaces.
    fn fate<'a>(&self, areas: &Areas, context: &mut Context<'a, '_>, address: Address, head: &'a [u8]) -> Fate {
        let objects = &self.description.objects;
        let (mut here, mut head) = (address, head);
        for _ in 0..HOPS {
            context.look_at(here, objects.header_before, head);
            let next = match objects.forwarded.attempt(context) {
                Some(0) => match objects.stays.attempt(context) {
                    Some(0) => return Fate::Undecided,
                    stays => stays.map(|_| here),
                },
                forwarded => forwarded.and_then(|_| objects.forwardee.attempt(context)).map(Address),
            };
            match next {
                None => break,
                Some(next) if next == address => return Fate::Stays,
                Some(next) if next == here || !self.is_condemned(areas, next) => return Fate::Moved(next),
                Some(next) => (here, head) = (next, &[]),
            }
        }
        // Before the verdict, the collector may be half-way through writing the word.
        if self.stage == Stage::Traced { Fate::Unknowable } else { Fate::Undecided }
    }

    fn is_condemned(&self, areas: &Areas, object: Address) -> bool {
        let area = areas.at(object - self.description.objects.header_before);
        area.is_some_and(|area| area.condemned && area.opaque.is_none_or(|_| self.stage == Stage::Traced))
    }
}
