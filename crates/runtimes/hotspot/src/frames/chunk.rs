//! The frames of a virtual thread in a stack chunk.
//!
//! They are laid out as on a stack, except that each pointer of an interpreted frame into the stack is a number of words
//! from where it lies or from the frame pointer, so that the chunk can move.

use std::ops::Range;

use tospace_protocol::Address;

use super::{Code, Frames, Location, Scope};
use crate::layout::WORD;
use crate::vm::arch::frame;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChunkSlot {
    Wide(Address),
    Narrow(Address),
    /// An operand or a monitor's word in an interpreted frame, which no map covers.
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
    /// Reads from the innermost frame's stack pointer to the end of the outermost. None if a frame has no map, as a stub's
    /// or one that is being deoptimised.
    pub fn in_chunk(&self, Range { start: mut sp, end }: Range<Address>) -> Option<ChunkFrames> {
        let relative = |base: Address, index| Some(base + self.word(base, index).ok()?.0.wrapping_mul(WORD));
        let words = |range: Range<Address>| (range.start.0..range.end.min(end).0).step_by(WORD as usize).map(Address);
        // Where a frame's own words start. An interpreted callee has its arguments there, and extends it for its locals.
        let (mut own, mut read_to, mut found) = (sp, sp, ChunkFrames::default());
        while sp < end {
            // A frame's pc and its frame pointer lie just below it.
            let (link, inner) = (sp - 2 * WORD, sp);
            match self.code_at(self.word(link, 1).ok()?)? {
                Code::Interpreter => {
                    let fp = relative(link, 0).filter(|fp| (sp..end).contains(fp))?;
                    let (scope, first_local) = (self.interpreted(fp).ok()?, relative(fp, frame::LOCALS)?);
                    let operands = relative(fp, frame::LAST_SP)?.max(read_to)..fp.offset(frame::MONITORS * 8);
                    found.slots.extend(words(operands).map(ChunkSlot::Conservative));
                    let locals = scope.method.references_at(scope.index)?;
                    let locals = locals.into_iter().map(|local| first_local - local as u64 * WORD);
                    found.slots.extend(locals.chain([fp.offset(frame::MIRROR * 8)]).map(ChunkSlot::Wide));
                    found.scopes.push(scope);
                    (own, read_to) = (relative(fp, frame::CALLER_SP)?, first_local + WORD);
                    sp = if read_to >= end { end } else { fp + 2 * WORD };
                }
                Code::Compiled(compiled) if !compiled.scopes.is_empty() => {
                    for &location in compiled.references.as_ref()? {
                        let (slot, is_narrow) = match location {
                            Location::Stack { offset, is_narrow } => (own + offset, is_narrow),
                            Location::Register { number: frame::FRAME_POINTER_NUMBER, is_narrow } => (link, is_narrow),
                            Location::Register { .. } | Location::Saved { .. } => return None,
                        };
                        found.slots.push(if is_narrow { ChunkSlot::Narrow(slot) } else { ChunkSlot::Wide(slot) });
                    }
                    found.scopes.extend_from_slice(&compiled.scopes);
                    own += compiled.frame_bytes;
                    (sp, read_to) = (if own + 2 * WORD >= end { end } else { own }, own);
                }
                Code::Compiled(_) | Code::Entry => return None,
            }
            if sp <= inner {
                return None;
            }
        }
        Some(found)
    }
}
