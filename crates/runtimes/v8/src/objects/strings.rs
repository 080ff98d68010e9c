//! The characters of sequential, cons, external, sliced and thin strings.

use std::borrow::Cow;
use std::ops::Range;

use tospace_heap::HeapError;
use tospace_target::Address;

use super::{Objects, Ref};
use crate::layout::Kind;

/// Bits of a string's instance type.
const REPRESENTATION: u16 = 7;
const ONE_BYTE: u16 = 8;
const UNCACHED: u16 = 16;
/// The most strings that are visited for the characters of one. A loop of `+=` makes a cons string as deep as it is long.
const MOST_PARTS: usize = 1 << 20;
/// Characters that are kept of a name.
const LONGEST_NAME: u64 = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Representation {
    Sequential,
    Cons,
    External,
    Sliced,
    Thin,
}

impl Ref<'_> {
    pub fn representation(&self) -> Representation {
        match self.bits.instance_type() & REPRESENTATION {
            0 => Representation::Sequential,
            1 => Representation::Cons,
            2 => Representation::External,
            3 => Representation::Sliced,
            _ => Representation::Thin,
        }
    }
}

/// Characters that follow each other in memory.
pub enum Characters<'b> {
    Latin1(&'b [u8]),
    Utf16(&'b [[u8; 2]]),
}

impl Objects<'_> {
    /// In UTF-16 code units.
    pub fn string_length(&self, string: Ref) -> Result<u64, HeapError> {
        Ok(self.memory.u32(string.address + 12)?.into())
    }

    /// Shows `each` the first `limit` characters in order.
    pub fn characters(&self, string: Ref, limit: u64, mut each: impl FnMut(Characters)) -> Result<(), HeapError> {
        let part = |of: Ref, offset| {
            self.field(of.address + offset, Kind::String)?.ok_or_else(|| of.damaged("has a part that is no string"))
        };
        let mut pending: Vec<(Address, Range<u64>)> = vec![(string.address, 0..self.string_length(string)?.min(limit))];
        for _ in 0..MOST_PARTS {
            let Some((address, range)) = pending.pop() else { return Ok(()) };
            if range.is_empty() {
                continue;
            }
            let string = self.at(address)?;
            let start = match string.representation() {
                Representation::Sequential => address + 16,
                Representation::External if string.bits.instance_type() & UNCACHED == 0 => {
                    self.memory.pointer(address + 24)?
                }
                Representation::External => {
                    return Err(HeapError::Unsupported(format!(
                        "only its embedder knows where the characters of {address} are"
                    )));
                }
                Representation::Thin => {
                    pending.push((part(string, 16)?.address, range));
                    continue;
                }
                Representation::Sliced => {
                    let offset = self.count(address + 24)?;
                    pending.push((part(string, 16)?.address, range.start + offset..range.end + offset));
                    continue;
                }
                Representation::Cons => {
                    let (first, second) = (part(string, 16)?, part(string, 24)?);
                    let split = self.string_length(first)?;
                    pending.push((second.address, range.start.saturating_sub(split)..range.end.saturating_sub(split)));
                    pending.push((first.address, range.start..range.end.min(split)));
                    continue;
                }
            };
            let width = if string.bits.instance_type() & ONE_BYTE == 0 { 2 } else { 1 };
            for first in range.clone().step_by(1 << 16) {
                let (address, length) = (start + width * first, (width * (range.end - first).min(1 << 16)) as usize);
                // The source of Node's own modules is there.
                let bytes = match self.layout.binary.read_only(address).get(..length) {
                    Some(bytes) => Cow::Borrowed(bytes),
                    None => Cow::Owned(self.memory.bytes(address, length)?),
                };
                each(if width == 1 { Characters::Latin1(&bytes) } else { Characters::Utf16(bytes.as_chunks().0) });
            }
        }
        Err(HeapError::Unsupported(format!("the string at {} is made of more than {MOST_PARTS} parts", string.address)))
    }

    /// The first `limit` characters.
    pub fn string(&self, string: Ref, limit: u64) -> Result<String, HeapError> {
        let mut units = Vec::new();
        self.characters(string, limit, |characters| match characters {
            Characters::Latin1(bytes) => units.extend(bytes.iter().map(|&byte| u16::from(byte))),
            Characters::Utf16(pairs) => units.extend(pairs.iter().map(|&pair| u16::from_le_bytes(pair))),
        })?;
        Ok(String::from_utf16_lossy(&units))
    }

    /// The string in a slot, if there is one and it is not empty.
    pub fn name_in(&self, slot: Address) -> Result<Option<String>, HeapError> {
        let name = self.field(slot, Kind::String)?.map(|name| self.string(name, LONGEST_NAME)).transpose()?;
        Ok(name.filter(|name| !name.is_empty()))
    }

    /// A string or symbol that names a property. `None` for any other word, as an empty entry of a dictionary has.
    pub fn key(&self, word: u64) -> Result<Option<String>, HeapError> {
        Ok(match self.get(word)? {
            Some(key) if key.kind() == Kind::String => Some(self.string(key, LONGEST_NAME)?),
            Some(key) if key.kind() == Kind::Symbol => {
                Some(match self.name_in(key.address + 16)?.unwrap_or_default() {
                    private if private.starts_with('#') => private,
                    description => format!("Symbol({description})"),
                })
            }
            _ => None,
        })
    }
}
