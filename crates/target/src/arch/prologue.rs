//! Replacing the first instructions of a function with a jump.

use super::relocate::{self, JUMP_LENGTH};
use crate::{Address, PAGE};

/// The instructions that a jump at the entry of a function covers, and a copy of them that runs elsewhere.
#[derive(Debug, PartialEq, Eq)]
pub struct Prologue {
    /// It ends with a jump to the rest of the function.
    pub copy: Vec<u8>,
    /// Each covered instruction but the first, and its address in the copy. A thread at one must be moved.
    pub moves: Vec<(Address, Address)>,
}

impl Prologue {
    pub const JUMP_LENGTH: usize = JUMP_LENGTH;

    /// `function` is the code at `entry`, with the padding after it if it is shorter than a jump. The error is a reason.
    pub fn copied_to(copy: Address, function: &[u8], entry: Address) -> Result<Self, &'static str> {
        // A write that is interrupted may end between two pages.
        if entry.0 % PAGE > PAGE - JUMP_LENGTH as u64 {
            return Err("it begins at the end of a page");
        }
        if relocate::branches_under_jump(function, entry, entry) {
            return Err("it branches back into its first instructions");
        }
        let moved = |offset: usize| {
            let part = relocate::relocate(function, entry, offset, copy).ok().filter(|part| part.length == offset)?;
            Some((entry + offset as u64, copy + (part.code.len() - JUMP_LENGTH) as u64))
        };
        let whole = relocate::relocate(function, entry, JUMP_LENGTH, copy)?;
        Ok(Self { copy: whole.code, moves: (1..JUMP_LENGTH).filter_map(moved).collect() })
    }

    /// The instruction at `at` that jumps to `to`.
    pub fn jump(at: Address, to: Address) -> Result<Vec<u8>, &'static str> {
        relocate::jump(at, to)
    }

    /// Where the jump that `code` begins with leads.
    pub fn jump_target(code: &[u8], at: Address) -> Option<Address> {
        relocate::jump_target(code, at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_covered_instruction_has_its_place_in_the_copy() {
        // push %rbx; je +0x20, which grows to six bytes; mov %rdi, %rbx; ret
        let code = [0x53, 0x74, 0x20, 0x48, 0x89, 0xfb, 0xc3];
        let prologue = Prologue::copied_to(Address(0x2000), &code, Address(0x1000)).unwrap();
        assert_eq!(prologue.moves, [(Address(0x1001), Address(0x2001)), (Address(0x1003), Address(0x2007))]);
        assert_eq!(prologue.copy[7..10], code[3..6]);
    }
}
