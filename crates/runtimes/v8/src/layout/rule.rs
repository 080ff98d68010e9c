//! The size and slots of all objects of a map, learned from a few that are made up.

use tospace_heap::Slots;

use super::visitor::{self, Body, MADE_UP};
use crate::binary::Binary;
use crate::interpreter::{Fault, Interpreter};

/// A length that lies further in than this is not worth a rule.
const LAST_LENGTH_OFFSET: u64 = 36;

/// `base + scale * length`, rounded up to a word, where the length is some bits of a 32-bit field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Size {
    pub offset: u8,
    pub scale: u8,
    pub mask: u32,
    pub base: u32,
}

impl Size {
    pub fn fixed(bytes: u32) -> Self {
        Self { base: bytes, ..Self::default() }
    }

    #[inline]
    fn with_length(self, length: u32) -> u64 {
        (u64::from(self.base) + u64::from(self.scale) * u64::from(length & self.mask) + 7) & !7
    }

    /// `head` has 40 bytes at least.
    #[inline]
    pub fn of(self, head: &[u8]) -> u64 {
        let field = head[usize::from(self.offset).min(LAST_LENGTH_OFFSET as usize)..].first_chunk();
        self.with_length(field.map_or(0, |field| u32::from_le_bytes(*field)))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rule {
    /// `None` if V8 must be asked about each object.
    pub size: Option<Size>,
    /// Likewise. A run that reaches the end of objects of any size has the count [`TO_THE_END`].
    pub slots: Option<Vec<Slots>>,
    pub dispatch_handle: Option<u64>,
}

pub const TO_THE_END: u64 = 1 << 40;

struct Probe<'a, 'i> {
    binary: &'a Binary,
    interpreter: &'a mut Interpreter<'i>,
    map: u64,
}

impl Probe<'_, '_> {
    /// Makes an object that is zero but for its map and one field.
    fn make(&mut self, offset: u8, length: u32) -> Result<(), Fault> {
        let memory = &mut self.interpreter.cpu.memory;
        (0..8).try_for_each(|word| memory.set_word(MADE_UP.0 + 8 * word, 0))?;
        memory.store(MADE_UP.0 + u64::from(offset), 4, length.into())?;
        Ok(memory.set_word(MADE_UP.0, self.map)?)
    }

    fn size(&mut self, offset: u8, length: u32) -> Result<u64, Fault> {
        self.make(offset, length)?;
        visitor::size(self.binary, self.interpreter, MADE_UP, self.map)
    }

    fn size_rule(&mut self) -> Result<Option<Size>, Fault> {
        let empty = self.size(8, 0)?;
        let (offset, width) = match &visitor::fields_read(self.interpreter)[..] {
            [] => return Ok(Some(Size::fixed(empty as u32))),
            // A word holds a small integer in its upper half.
            [field] if field.end - field.start == 8 => (field.start + 4, 4),
            [field] => (field.start, field.end - field.start),
            _ => return Ok(None),
        };
        if offset > LAST_LENGTH_OFFSET || width > 4 {
            return Ok(None);
        }
        let (offset, mut sizes) = (offset as u8, Vec::new());
        for length in (0..10).chain([64, 1023, 1024, 30_001, 5_000_003]) {
            sizes.push((length, self.size(offset, length)?));
        }
        let scale = (self.size(offset, 64)?.wrapping_sub(empty) / 64) as u8;
        // A property array keeps a hash above the 10 bits of its length.
        let masks = [u32::MAX >> (32 - 8 * width), 1023];
        let bases = empty.saturating_sub(7) as u32..=empty as u32;
        let mut rules = bases.flat_map(|base| masks.map(|mask| Size { offset, scale, mask, base }));
        Ok(rules.find(|rule| sizes.iter().all(|&(length, size)| rule.with_length(length) == size)))
    }

    /// The body of an object of some length, with a run that ends with the object marked so.
    fn body(&mut self, size: Size, length: u32) -> Result<Option<Body>, Fault> {
        self.make(size.offset.max(8), if size.scale == 0 { 0 } else { length })?;
        let mut body = visitor::body(self.binary, self.interpreter, MADE_UP, self.map)?;
        if size.scale == 0 {
            return Ok(Some(body));
        }
        if let Some(last) = body.slots.last_mut().filter(|last| last.offset + 8 * last.count == body.size) {
            last.count = TO_THE_END;
        }
        let reads_length_alone =
            visitor::fields_read(self.interpreter).iter().all(|read| read.contains(&size.offset.into()));
        Ok(reads_length_alone.then_some(Body { size: 0, ..body }))
    }
}

/// A made-up object can lead V8's code astray. The rule then leaves each real one to be asked about.
pub fn learn(binary: &Binary, interpreter: &mut Interpreter, map: u64) -> Rule {
    let mut probe = Probe { binary, interpreter, map };
    let Ok(Some(size)) = probe.size_rule() else { return Rule::default() };
    let short = probe.body(size, 5).ok().flatten();
    let body = short.filter(|short| size.scale == 0 || probe.body(size, 18).ok().flatten().as_ref() == Some(short));
    Rule {
        size: Some(size),
        dispatch_handle: body.as_ref().and_then(|body| body.dispatch_handle),
        slots: body.map(|body| body.slots),
    }
}
