//! `[pointers]`: how a slot holds a pointer.

use tospace_heap::Encoding;
use tospace_target::{Address, PageCache, ThreadId};

use super::section::{ANY, Item, Outcome, Section};
use crate::expression::{Compiler, Context, Formula, Local, Node};

const SHIFT: (fn(u64) -> bool, &str) = (|it| it < 64, "below 64");
/// The most bits of a word that tell its tag.
const TAG_BITS: u32 = 20;
const BOTH: &str = "a word that fits this is a pointer too";

pub(crate) struct Pointers {
    /// With no base, which is read at each moment. With `tags`, only its width counts.
    pub encoding: Encoding,
    pub base: Formula,
    pub tags: Option<Tags>,
    pub foreign: bool,
    /// How a slot holds a small integer: by `tag_mask`, `tag` and `shift` alone.
    pub integer: Option<Encoding>,
    /// The DWARF types of the members that are slots.
    pub(super) type_names: Vec<String>,
}

/// One of the values of `tag`, by its number from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tag(pub u8);

/// Pointers that are told and decoded by expressions of the word. What depends on few of its bits is tabulated.
pub(crate) struct Tags {
    /// Each run of those bits: how far it is shifted down to its place in the index, and its mask there.
    runs: Vec<(u32, u64)>,
    /// The number of the tag, or 0 for a word that is no pointer.
    table: Vec<u8>,
    values: Vec<u64>,
    /// Unless it is in the table.
    when: Option<Formula>,
    address: Formula,
    /// If the address is the word under a mask.
    address_mask: Option<u64>,
}

impl Tag {
    /// That of every pointer, where there is only one.
    pub const SOLE: Self = Self(1);
}

impl Pointers {
    pub(super) fn read(section: Section<'_>, compiler: &Compiler<'_>) -> Outcome<Self> {
        section.allow("width tag_mask tag shift base when address foreign integer type")?;
        let width = section.constant_or("width", compiler, 8, (|it| it == 4 || it == 8, "4 or 8"))? as u8;
        let encoding = |section: Section<'_>| {
            let tag_mask = section.constant_or("tag_mask", compiler, 0, ANY)?;
            let tag = section.constant_or("tag", compiler, 0, ANY)?;
            section.refuse_if(tag & !tag_mask != 0, "tag", "it has bits that `tag_mask` lacks")?;
            section.refuse_if(width == 4 && tag >> 32 != 0, "tag", "it has bits that a slot of 4 bytes lacks")?;
            let shift = section.constant_or("shift", compiler, 0, SHIFT)? as u8;
            Ok(Encoding { width, tag_mask, tag, shift, base: 0 })
        };
        let type_name = |item: Item<'_>| {
            let name = item.text()?;
            compiler.program.type_named(name).map(|_| name.to_owned()).map_err(|why| item.mistake(why))
        };
        for key in ["tag_mask", "shift", "base"] {
            section.refuse_if(compiler.has_tags, key, "with `when`, only `address` says where a pointer leads")?;
        }
        section.refuse_if(!compiler.has_tags, "address", "this needs a `when` beside it, to tell pointers")?;
        let pointers = Self {
            encoding: if compiler.has_tags { Encoding { width, ..Encoding::PLAIN } } else { encoding(section)? },
            base: section.formula_or("base", compiler, &[], 0)?,
            tags: compiler.has_tags.then(|| Tags::read(section, compiler)).transpose()?,
            foreign: section.flag("foreign")?,
            integer: section.optional("integer", |item| encoding(item.table()?.allow("tag_mask tag shift")?))?,
            type_names: section.list("type", type_name)?,
        };
        section.refuse_if(pointers.integer.is_some_and(|it| pointers.overlap(it)), "integer", BOTH)?;
        Ok(pointers)
    }

    /// Whether a word can be an integer and a pointer. With `foreign` that is harmless, unless every pointer is.
    fn overlap(&self, integer: Encoding) -> bool {
        let fits = |mask: u64, bits: u64| {
            (bits ^ integer.tag) & mask & integer.tag_mask == 0 && (!self.foreign || integer.tag_mask & !mask == 0)
        };
        match &self.tags {
            None => fits(self.encoding.tag_mask, self.encoding.tag),
            Some(Tags { when: Some(_), .. }) => false,
            Some(tags) => {
                let pointers = (0..).zip(&tags.table).filter(|(_, tag)| **tag != 0);
                pointers.map(|(index, _)| word_at(&tags.runs, index)).any(|it| fits(word_at(&tags.runs, !0), it))
            }
        }
    }

    /// What `tag` is in expressions.
    #[inline]
    pub fn value_of(&self, Tag(number): Tag) -> u64 {
        self.tags.as_ref().and_then(|tags| tags.values.get(usize::from(number).wrapping_sub(1)).copied()).unwrap_or(0)
    }

    pub(super) fn tag_with(&self, value: u64) -> Option<Tag> {
        Some(Tag(self.tags.as_ref()?.values.iter().position(|&it| it == value)? as u8 + 1))
    }
}

/// The word that has only the bits of an index.
fn word_at(runs: &[(u32, u64)], index: u64) -> u64 {
    runs.iter().fold(0, |word, &(shift, mask)| word | (index & mask) << shift)
}

impl Tags {
    fn read(section: Section<'_>, compiler: &Compiler<'_>) -> Outcome<Self> {
        let formula = |key| section.need(key)?.formula(compiler, &[Local::Word]);
        let (when, address) = (formula("when")?, formula("address")?);
        let tag = section.formula_or("tag", compiler, &[Local::Word], 0)?;
        let few = |bits: &u64| bits.count_ones() <= TAG_BITS;
        let Some(tag_bits) = tag.node.word_bits(u64::MAX).filter(few) else {
            let why = format!("this must take at most {TAG_BITS} bits of `word`, by `&` or `>>`, and nothing else");
            return Err(section.need("tag")?.mistake(why));
        };
        let all_bits = when.node.word_bits(u64::MAX).map(|bits| bits | tag_bits).filter(few);
        let (mut rest, mut runs, mut width) = (all_bits.unwrap_or(tag_bits), Vec::new(), 0);
        while rest != 0 {
            let lowest = rest.trailing_zeros();
            let length = (rest >> lowest).trailing_ones();
            runs.push((lowest - width, ((1 << length) - 1) << width));
            (rest, width) = (rest & u64::MAX.unbounded_shl(lowest + length), width + length);
        }

        let (mut table, mut values) = (Vec::new(), Vec::new());
        for word in (0..1 << width).map(|index| word_at(&runs, index)) {
            let may_be_pointer = all_bits.is_none() || when.node.of_word(word).is_some_and(|holds| holds != 0);
            let number = tag.node.of_word(word).filter(|_| may_be_pointer).map_or(0, |value| {
                1 + values.iter().position(|&it| it == value).unwrap_or_else(|| {
                    values.push(value);
                    values.len() - 1
                })
            });
            section.refuse_if(number > u8::MAX.into(), "tag", format_args!("it has more than {} values", u8::MAX))?;
            table.push(number as u8);
        }
        section.refuse_if(values.is_empty(), "when", "no word fits this, so there would be no pointer")?;
        section.refuse_if(matches!(address.node, Node::Constant(_)), "address", "this does not depend on `word`")?;
        let address_mask = address.node.word_mask();
        Ok(Self { runs, table, values, when: all_bits.is_none().then_some(when), address, address_mask })
    }

    /// `None` for null or an immediate.
    #[inline]
    pub fn decode(
        &self,
        word: u64,
        pages: &mut PageCache<'_>,
        blocks: &[(ThreadId, Address)],
    ) -> Option<(Address, Tag)> {
        let index = self.runs.iter().fold(0, |index, &(shift, mask)| index | word >> shift & mask);
        let tag = Some(self.table[index as usize]).filter(|&tag| tag != 0 && word != 0)?;
        let address = match (&self.when, self.address_mask) {
            (None, Some(mask)) => word & mask,
            _ => self.evaluate(word, &mut Context::new(pages, blocks))?,
        };
        (address != 0).then_some((Address(address), Tag(tag)))
    }

    #[inline(never)]
    fn evaluate(&self, word: u64, context: &mut Context<'_, '_>) -> Option<u64> {
        context.set(Local::Word, word);
        self.when.as_ref().map_or(Some(1), |when| when.attempt(context)).filter(|&holds| holds != 0)?;
        self.address.attempt(context)
    }
}
