//! What one physical frame holds: its monitors, and the objects in its variables.

use tospace_protocol::Address;

use super::{Code, FramePosition, Frames, Location, Scope};
use crate::layout::{MARKED, WORD};
use crate::vm::arch::frame;
use crate::vm::stream::Stream;
use crate::{Result, damaged};

/// No method holds more at once.
const MOST_MONITORS: u64 = 1024;
/// An interpreted frame keeps a lock word and the object for each.
const MONITOR_BYTES: u64 = 2 * WORD;

/// A frame on a stack or in a stack chunk.
#[derive(Clone)]
pub struct Activation {
    pub code: Code,
    pub at: FramePosition,
    /// True in a chunk whose references a collection has compressed where they lie.
    pub is_compressed: bool,
    /// That of its references, under ZGC.
    pub colour: u64,
}

impl Frames {
    /// The code that a frame runs. One that is to be deoptimised returns to a handler, and keeps its own pc in the frame.
    pub fn code_of(&self, pc: Address, sp: Address) -> Option<Code> {
        match self.code_at(pc)? {
            Code::Compiled(compiled) if compiled.original_pc.is_some() => {
                self.code_at(self.word(sp + compiled.original_pc?, 0).ok()?)
            }
            code => Some(code),
        }
    }

    /// A pointer of an interpreted frame into its stack. Chunks and newer JDKs keep a number of words from the frame
    /// pointer, which no address is as small as.
    pub fn frame_pointer_at(&self, fp: Address, index: i64) -> Result<Address> {
        let word = self.word(fp, Self::slot(&self.classes.vm, index))?;
        Ok(if (word.0 as i64).unsigned_abs() < 0x20000 { fp.offset(word.0 as i64 * WORD as i64) } else { word })
    }

    /// Inlined methods first. A stub has none.
    pub fn scopes_of(&self, frame: &Activation) -> Result<Vec<Scope>> {
        Ok(match &frame.code {
            Code::Interpreter => vec![self.interpreted(frame.at.fp)?],
            Code::Compiled(compiled) => compiled.scopes.clone(),
            Code::Entry => Vec::new(),
        })
    }

    fn decode(&self, frame: &Activation, word: Address, is_narrow: bool) -> Option<Address> {
        let pointers = self.classes.layout.pointers;
        if (is_narrow || frame.is_compressed) && pointers.width == 4 {
            return self.classes.decode(word.0 & 0xffff_ffff);
        }
        // Compiled code keeps the heap's base where a null compressed reference was decoded.
        Some(self.classes.in_frame(word, frame.colour)).filter(|word| !word.is_null() && word.0 != pointers.base)
    }

    /// The reference at a place in a compiled frame. No register but the frame pointer survives a call, unless the callee
    /// is a stub that has saved it.
    fn reference_at(&self, frame: &Activation, callee: Option<&Activation>, location: Location) -> Option<Address> {
        let (word, is_narrow) = match (location, callee) {
            (Location::Stack { offset, is_narrow }, _) => (self.word(frame.at.sp + offset, 0).ok()?, is_narrow),
            (Location::Register { number: frame::FRAME_POINTER_NUMBER, is_narrow }, _) => (frame.at.fp, is_narrow),
            (Location::Register { number, is_narrow }, Some(Activation { code: Code::Compiled(stub), at, .. })) => {
                (self.word(at.sp + stub.saved(number)?, 0).ok()?, is_narrow)
            }
            _ => return None,
        };
        self.decode(frame, word, is_narrow)
    }

    /// The objects in an interpreted frame's local variables, or those that a compiled frame will use again.
    pub fn objects_of(&self, frame: &Activation, callee: Option<&Activation>) -> Result<Vec<Address>> {
        if let Code::Compiled(compiled) = &frame.code {
            let locations = compiled.references.iter().flatten();
            return Ok(locations.filter_map(|&location| self.reference_at(frame, callee, location)).collect());
        }
        let (scope, first) = (self.interpreted(frame.at.fp)?, self.frame_pointer_at(frame.at.fp, frame::LOCALS)?);
        let locals = scope.method.references_at(scope.index).unwrap_or_default().into_iter();
        Ok(locals.filter_map(|local| self.decode(frame, self.word(first, -(local as i64)).ok()?, false)).collect())
    }

    /// A method's constants may have been brought up to date before its frame was, and the header tells whether they were.
    fn locked_constant(&self, frame: &Activation, word: Address) -> Address {
        const UNLOCKED: u64 = 1;
        let is_locked = |object: &Address| self.word(*object, 0).is_ok_and(|mark| mark.0 & MARKED != UNLOCKED);
        let remapped = self.classes.in_frame(word, frame.colour);
        [remapped, word].into_iter().find(is_locked).unwrap_or(remapped)
    }

    /// Where an interpreted frame's operands end and its monitors start, and the slot of each monitor's object. The other
    /// word of a monitor is no reference, and with lightweight locking is never written, so it may look like one.
    pub fn monitor_slots(&self, fp: Address) -> Result<(Address, impl Iterator<Item = Address> + use<>)> {
        let end = fp.offset(Self::slot(&self.classes.vm, frame::MONITORS) * WORD as i64);
        let top = self.frame_pointer_at(fp, frame::MONITORS)?;
        let count = (end - top) / MONITOR_BYTES;
        if count > MOST_MONITORS {
            return Err(damaged(fp, "an interpreted frame's monitors have no end"));
        }
        Ok((top, (0..count).map(move |index| top + index * MONITOR_BYTES + WORD)))
    }

    /// The objects that one of a frame's scopes has locked or is locking, the latest first.
    pub fn monitors_of(&self, frame: &Activation, callee: Option<&Activation>, scope: usize) -> Result<Vec<Address>> {
        let (fp, vm) = (frame.at.fp, &self.classes.vm);
        let Code::Compiled(compiled) = &frame.code else {
            let objects = self.monitor_slots(fp)?.1.map(|slot| self.word(slot, 0));
            return objects.filter_map(|word| word.map(|word| self.decode(frame, word, false)).transpose()).collect();
        };
        let Some(&Some(list)) = compiled.monitors.get(scope) else { return Ok(Vec::new()) };
        let bytes = vm.memory().bytes_up_to(list, 2048);
        let owners = parse_monitors(Stream::new(&bytes, vm.release.stream_bias), vm.constant("Location::narrowoop")?);
        let object = |owner| match owner {
            Owner::At(location) => self.reference_at(frame, callee, location),
            // Constants count from 1.
            Owner::Constant(index) => {
                Some(self.locked_constant(frame, self.word(compiled.constants, i64::from(index) - 1).ok()?))
            }
        };
        let objects = owners.and_then(|owners| owners.into_iter().rev().map(object).collect());
        objects.ok_or_else(|| damaged(list, "a compiled frame's monitors cannot be read"))
    }
}

/// Where a compiled frame has a locked object.
#[derive(Debug, PartialEq, Eq)]
enum Owner {
    At(Location),
    Constant(u32),
}

/// A count, and for each monitor the place of its lock word, its object, and whether the compiler has left the locking out.
fn parse_monitors(mut stream: Stream, narrow: u32) -> Option<Vec<Owner>> {
    const AT: u32 = 0;
    const CONSTANT: u32 = 2;
    /// An object that the compiler has taken apart, and so never locks.
    const SCALAR_REPLACED: u32 = 6;

    const IN_REGISTER: u32 = 0x10;
    let mut owners = Vec::new();
    for _ in 0..stream.unsigned()? {
        let [_lock_word, form, value] = [stream.unsigned()?, stream.unsigned()?, stream.unsigned()?];
        let (number, is_narrow, is_eliminated) = (value >> 5, value & 0xf == narrow, stream.byte()? != 0);
        owners.push(match form {
            AT | CONSTANT | SCALAR_REPLACED if is_eliminated => continue,
            AT if value & IN_REGISTER != 0 => Owner::At(Location::Register { number, is_narrow }),
            AT => Owner::At(Location::Stack { offset: 4 * u64::from(number), is_narrow }),
            CONSTANT => Owner::Constant(value),
            _ => return None,
        });
    }
    Some(owners)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_monitors_leaves_out_those_that_are_eliminated() {
        #[rustfmt::skip]
        let bytes = [
            3,
            33, 0, 4 << 5 | 9, 0,  // a narrow reference 16 bytes into the frame
            65, 6, 20, 1,          // an object that was taken apart
            97, 2, 5, 0,           // the fifth constant
        ];
        let expected = [Owner::At(Location::Stack { offset: 16, is_narrow: true }), Owner::Constant(5)];
        assert_eq!(parse_monitors(Stream::new(&bytes, 0), 9).unwrap(), expected);
        assert!((0..bytes.len()).all(|length| parse_monitors(Stream::new(&bytes[..length], 0), 9).is_none()));
    }
}
