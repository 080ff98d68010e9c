//! The frames of a virtual thread in a stack chunk.
//!
//! They are laid out as on a stack, except that each pointer of an interpreted frame into the stack is a number of words
//! from where it lies or from the frame pointer, so that the chunk can move.

use std::ops::Range;

use tospace_protocol::Address;

use super::{Activation, Code, FramePosition, Frames, Location, Scope};
use crate::layout::WORD;
use crate::vm::arch::frame;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChunkSlot {
    Wide(Address),
    Narrow(Address),
    /// An operand in an interpreted frame, which no map covers.
    Conservative(Address),
}

#[derive(Default)]
pub struct ChunkFrames {
    /// Innermost first.
    pub scopes: Vec<Scope>,
    /// Where the references are, until a collection compresses them and lists them in the chunk's bitmap.
    pub slots: Vec<ChunkSlot>,
}

impl Frames {
    /// From the innermost frame's stack pointer to the end of the outermost, each with the slot of its frame pointer.
    pub fn chunk_activations(
        &self,
        Range { start: mut sp, end }: Range<Address>,
        is_compressed: bool,
    ) -> Option<Vec<(Activation, Address)>> {
        // Where a frame's own words start. An interpreted callee has its arguments there, and extends it for its locals.
        let (mut own, mut found) = (sp, Vec::new());
        while sp < end {
            // A frame's pc and its frame pointer lie just below it.
            let (link, inner) = (sp - 2 * WORD, sp);
            let mut at = FramePosition { pc: self.word(link, 1).ok()?, sp: own, fp: self.word(link, 0).ok()? };
            let code = self.code_of(at.pc, own)?;
            match &code {
                Code::Interpreter => {
                    at.fp = Some(link + at.fp.0.wrapping_mul(WORD)).filter(|fp| (sp..end).contains(fp))?;
                    own = self.frame_pointer_at(at.fp, frame::CALLER_SP).ok()?;
                    let is_last = self.frame_pointer_at(at.fp, frame::LOCALS).ok()? + WORD >= end;
                    sp = if is_last { end } else { at.fp + 2 * WORD };
                }
                Code::Compiled(compiled) => {
                    own += compiled.frame_bytes;
                    sp = if own + 2 * WORD >= end { end } else { own };
                }
                Code::Entry => return None,
            }
            if sp <= inner {
                return None;
            }
            found.push((Activation { code, at, is_compressed, colour: 0 }, link));
        }
        Some(found)
    }

    /// None if a frame has no map of all that it holds, as a stub's has not.
    pub fn in_chunk(&self, frames: Range<Address>) -> Option<ChunkFrames> {
        let (mut read_to, end, mut found) = (frames.start, frames.end, ChunkFrames::default());
        let words = |range: Range<Address>| (range.start.0..range.end.min(end).0).step_by(WORD as usize).map(Address);
        for (Activation { code, at: FramePosition { sp, fp, .. }, .. }, link) in
            self.chunk_activations(frames, false)?
        {
            match code {
                Code::Interpreter => {
                    let (scope, first_local) =
                        (self.interpreted(fp).ok()?, self.frame_pointer_at(fp, frame::LOCALS).ok()?);
                    let (monitors, locked) = self.monitor_slots(fp).ok()?;
                    let operands = self.frame_pointer_at(fp, frame::LAST_SP).ok()?.max(read_to)..monitors;
                    found.slots.extend(words(operands).map(ChunkSlot::Conservative));
                    let locals = scope.method.references_at(scope.index)?;
                    let locals = locals.into_iter().map(|local| first_local - local as u64 * WORD);
                    found.slots.extend(locals.chain(locked).chain([fp.offset(frame::MIRROR * 8)]).map(ChunkSlot::Wide));
                    found.scopes.push(scope);
                    read_to = first_local + WORD;
                }
                Code::Compiled(compiled) if !compiled.scopes.is_empty() => {
                    for &location in compiled.references.as_ref()? {
                        let (slot, is_narrow) = match location {
                            Location::Stack { offset, is_narrow } => (sp + offset, is_narrow),
                            Location::Register { number: frame::FRAME_POINTER_NUMBER, is_narrow } => (link, is_narrow),
                            Location::Register { .. } | Location::Saved { .. } => return None,
                        };
                        found.slots.push(if is_narrow { ChunkSlot::Narrow(slot) } else { ChunkSlot::Wide(slot) });
                    }
                    found.scopes.extend_from_slice(&compiled.scopes);
                    read_to = sp + compiled.frame_bytes;
                }
                Code::Compiled(_) | Code::Entry => return None,
            }
        }
        Some(found)
    }
}
