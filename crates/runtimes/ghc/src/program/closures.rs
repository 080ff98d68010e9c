//! Reading closures and stack frames: their tables, sizes and pointers.

use std::ops::Range;

use rustc_hash::FxHashMap;
use tospace_heap::{BadCell, EdgeKind, HeapError, Slots};
use tospace_target::Address;

use super::Program;
use crate::layout::info::{Bitmap, HEAD, Info, Kind};
use crate::layout::rts::{BCO_BITMAP, TREC_CHUNK_ENTRIES, WORD, forwardee, number, stack, tso, untag, weak};

/// Indirections in a row. The collector leaves none, and each evaluation adds one or two.
const MOST_INDIRECTIONS: usize = 1000;
/// A stack grows by chunks, of 32 KiB unless the program asks for others.
const LARGEST_CHUNK: u64 = 1 << 30;

/// One worker's reader, with its own cache of info tables.
pub struct Closures<'a> {
    pub program: &'a Program,
    infos: FxHashMap<u64, Option<Info>>,
    /// The latest answers, by a hash of the header, which spare most look-ups.
    recent: Vec<Option<Info>>,
    statics: FxHashMap<Address, bool>,
}

/// A closure, with the bytes that it starts with.
#[derive(Clone, Copy)]
pub struct Closure {
    pub address: Address,
    pub info: Info,
    pub head: [u8; HEAD],
}

impl Closure {
    pub fn word(&self, offset: u64) -> u64 {
        number::<8>(&self.head, offset)
    }
}

/// The frames in a run of words, innermost first. Indices count words.
#[derive(Default)]
pub struct Frames {
    pub starts: Vec<(usize, Info)>,
    /// Each pointer, after the index of its frame in `starts`.
    pub pointers: Vec<(usize, usize)>,
}

impl<'a> Closures<'a> {
    pub fn new(program: &'a Program) -> Self {
        Self { program, infos: FxHashMap::default(), recent: vec![None; 256], statics: FxHashMap::default() }
    }

    /// The table that a header or a return address leads to.
    #[inline]
    pub fn info(&mut self, word: u64) -> Option<Info> {
        let place = (word / WORD) as usize % self.recent.len();
        match self.recent[place] {
            Some(info) if info.address.0 == word => Some(info),
            _ if !self.program.points_to_code(word) => None,
            _ => {
                self.recent[place] = *self.infos.entry(word).or_insert_with(|| self.program.info(word));
                self.recent[place]
            }
        }
    }

    /// The table and the size of the closure in the heap that starts with `head`.
    #[inline]
    pub fn parse(&mut self, head: &[u8]) -> Result<(Info, u64), BadCell> {
        match self.info(number::<8>(head, 0)).filter(|info| !info.is_frame() && !info.is_static()) {
            None => Err(BadCell::Header),
            Some(info) if info.kind == Kind::Whitehole => Err(BadCell::Busy),
            Some(info) => Ok((info, info.size(head, self.program.image.way).ok_or(BadCell::Size)?)),
        }
    }

    /// The closure that a pointer leads to, or its copy.
    pub fn at(&mut self, pointer: u64) -> Result<Closure, HeapError> {
        let read = |address| {
            // A small closure may end where its mapping does.
            let mut head = [0; HEAD];
            let outcome = self.program.memory().read(address, &mut head);
            outcome.or_else(|error| if error.address > address { Ok(()) } else { Err(error) }).map(|()| (address, head))
        };
        let (address, head) = read(untag(pointer))?;
        let (address, head) = forwardee(number::<8>(&head, 0)).map_or(Ok((address, head)), read)?;
        let info = self.info(number::<8>(&head, 0)).filter(|info| !info.is_frame());
        Ok(Closure { address, head, info: info.ok_or_else(|| damaged(address, "no closure is here"))? })
    }

    /// The same past the thunks that have been evaluated. One that is under evaluation points to its thread instead.
    pub fn value(&mut self, pointer: u64) -> Result<Closure, HeapError> {
        let mut closure = self.at(pointer)?;
        for _ in 0..MOST_INDIRECTIONS {
            if !matches!(closure.info.kind, Kind::Indirection | Kind::StaticIndirection) {
                break;
            }
            match self.at(closure.word(WORD))? {
                next if matches!(next.info.kind, Kind::Tso | Kind::Primitive | Kind::Whitehole) => break,
                next => closure = next,
            }
        }
        Ok(closure)
    }

    /// Whether a closure is at an address outside the heap.
    #[inline]
    pub fn is_static(&mut self, address: Address) -> bool {
        self.statics.get(&address).copied().unwrap_or_else(|| {
            let header = self.program.memory().u64(address).ok();
            let is_closure = header.and_then(|header| self.info(header)).is_some_and(|info| !info.is_frame());
            *self.statics.entry(address).or_insert(is_closure)
        })
    }

    /// Appends the words that the collector takes for pointers.
    #[inline]
    pub fn slots(&mut self, start: Address, info: &Info, head: &[u8], into: &mut Vec<Slots>) -> Result<(), HeapError> {
        match info.payload() {
            Some(offset) => into.push(Slots::strong(offset, info.pointers())),
            None => self.special_slots(start, info, head, into)?,
        }
        Ok(())
    }

    fn special_slots(
        &mut self,
        start: Address,
        info: &Info,
        head: &[u8],
        into: &mut Vec<Slots>,
    ) -> Result<(), HeapError> {
        let (word, mut strong) =
            (|offset| number::<8>(head, offset), |offset, count| into.push(Slots::strong(offset, count)));
        match info.kind {
            Kind::Indirection | Kind::StaticIndirection => strong(WORD, 1),
            Kind::Selector => strong(2 * WORD, 1),
            Kind::Bco => strong(WORD, 3),
            Kind::SmallArray => strong(2 * WORD, word(WORD)),
            Kind::Array => strong(3 * WORD, word(WORD)),
            Kind::Weak => {
                into.extend([Slots::strong(WORD, 1), Slots { offset: weak::KEY, count: 3, kind: EdgeKind::Weak }])
            }
            Kind::Tso => {
                strong(tso::LINK, 1);
                strong(tso::STACK, 1);
                strong(tso::BLOCK_INFO, tso::blocks_on_closure(number::<2>(head, tso::WHY_BLOCKED)).into());
                strong(tso::TREC, 3);
            }
            Kind::TrecChunk => {
                let entry = self.program.image.way.trec_entry_size;
                strong(WORD, 1);
                (0..word(2 * WORD).min(TREC_CHUNK_ENTRIES)).for_each(|index| strong(3 * WORD + index * entry, 3));
            }
            Kind::Pap | Kind::Ap => {
                let function = if info.kind == Kind::Pap { 2 * WORD } else { 3 * WORD };
                strong(function, 1);
                let (count, constants) = (number::<4>(head, function - 4), self.program.constants());
                let listed = self.arguments(word(function)).and_then(|bitmap| {
                    bitmap.pointers(&constants, count, |index| strong(function + (1 + index) * WORD, 1))
                });
                listed.ok_or_else(|| damaged(start, "the function of this application is none"))?;
            }
            Kind::ApStack | Kind::Stack => {
                strong(3 * WORD, (info.kind == Kind::ApStack).into());
                let (range, _, frames) = self.stack(start, info, head)?;
                frames.pointers.iter().for_each(|&(_, index)| strong(range.start - start + index as u64 * WORD, 1));
            }
            _ => {}
        }
        Ok(())
    }

    /// Where the frames of a chunk of stack or of a suspended computation are, their words, and the frames.
    pub fn stack(
        &mut self,
        start: Address,
        info: &Info,
        head: &[u8],
    ) -> Result<(Range<Address>, Vec<u64>, Frames), HeapError> {
        let end = start + info.size(head, self.program.image.way).unwrap_or(0);
        let first = if info.kind == Kind::Stack { Address(number::<8>(head, stack::SP)) } else { start + 4 * WORD };
        if !(start + stack::HEADER..=end).contains(&first) || end - first > LARGEST_CHUNK {
            return Err(damaged(start, "the stack pointer is outside its chunk"));
        }
        let words = self.program.memory().words(first, ((end - first) / WORD) as usize)?;
        let frames = self.frames(&words).map_err(|index| damaged(first + index as u64 * WORD, "no frame is here"))?;
        Ok((first..end, words, frames))
    }

    /// The frames that fill `words` exactly, or else the index of a word where one should start.
    pub fn frames(&mut self, words: &[u64]) -> Result<Frames, usize> {
        let (mut frames, mut next, constants) = (Frames::default(), 0, self.program.constants());
        while next < words.len() {
            let (start, frame) = (next, frames.starts.len());
            let info = self.info(words[start]).filter(Info::is_frame).ok_or(start)?;
            let word = |index: usize| words.get(start + index).copied().ok_or(start);
            // These two frames end their header with the closure that has their bitmap.
            let (header, bitmap) = match info.kind {
                Kind::FunctionFrame => (3, self.arguments(word(2)?).ok_or(start)?),
                Kind::BcoFrame => (2, self.arguments(word(1)?).ok_or(start)?),
                _ => (1, Bitmap::of_frame(&info)),
            };
            frames.starts.push((start, info));
            frames.pointers.extend((header > 1).then_some((frame, start + header - 1)));
            let note = |index| frames.pointers.push((frame, start + header + index as usize));
            next = start + header + bitmap.pointers(&constants, u64::MAX, note).ok_or(start)? as usize;
            if next > words.len() {
                return Err(start);
            }
        }
        Ok(frames)
    }

    fn arguments(&mut self, function: u64) -> Option<Bitmap> {
        let Closure { address, info, .. } = self.value(function).ok()?;
        match info.kind {
            Kind::Bco => Some(Bitmap::Large(address + BCO_BITMAP)),
            Kind::Function | Kind::StaticFunction => {
                Bitmap::of_arguments(&self.program.constants(), &info, self.program.image.at("stg_arg_bitmaps"))
            }
            _ => None,
        }
    }
}

pub fn damaged(address: Address, what: &str) -> HeapError {
    HeapError::Damaged { address, what: what.into() }
}
