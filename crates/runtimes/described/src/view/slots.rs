//! What the word in a slot means, at one moment.

use tospace_heap::Encoding;
use tospace_target::{Address, PageCache, ThreadId};

use crate::description::{Pointers, Tag};
use crate::expression::{Context, Local};

#[derive(Clone, Copy)]
pub(crate) struct SlotFormat<'a> {
    pub pointers: &'a Pointers,
    /// With the base that it has now.
    pub encoding: Encoding,
    pub blocks: &'a [(ThreadId, Address)],
}

impl<'a> SlotFormat<'a> {
    /// `None` for null or an immediate.
    #[inline]
    pub fn decode(&self, word: u64, pages: &mut PageCache<'_>) -> Option<(Address, Tag)> {
        match &self.pointers.tags {
            Some(tags) => tags.decode(word, pages, self.blocks),
            None => Some((self.encoding.decode(word)?, Tag::SOLE)),
        }
    }

    /// For expressions about an object to which pointers have this tag.
    #[inline]
    pub fn context<'c, 'm>(&self, pages: &'c mut PageCache<'m>, tag: Tag) -> Context<'c, 'm>
    where
        'a: 'c,
    {
        let mut context = Context::new(pages, self.blocks);
        context.set(Local::Tag, self.pointers.value_of(tag));
        context
    }
}
