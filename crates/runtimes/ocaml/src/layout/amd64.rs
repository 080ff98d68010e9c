//! The machine code that OCaml's compiler emits for x86-64, as far as it must be recognised.
//!
//! Code cannot be decoded backwards, but the compiler has few ways to say each thing, so a byte pattern finds a start.

use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};
use tospace_target::Address;

use super::block::{Header, WORD};

/// DWARF numbers. OCaml code keeps its domain's state and its allocation pointer in registers, and in OCaml 5 its own
/// stack pointer too while it makes a `noalloc` call.
pub const STATE: usize = 14;
pub const YOUNG_PTR: usize = 15;
pub const OCAML_STACK: usize = 3;

/// How far the code that fills in a new block can reach.
pub const ALLOCATION_REACH: u64 = 8 << 10;
pub const SYSCALL: [u8; 2] = [0x0f, 0x05];
/// `mov 8(%r14), %r15`: until it has run, the register is stale.
pub const RELOAD_YOUNG_PTR: [u8; 4] = [0x4d, 0x8b, 0x7e, 0x08];
const CALL: u8 = 0xe8;
const RETURN: u8 = 0xc3;
const CALL_BYTES: usize = 5;

/// Some code, as its file has it.
pub struct Code<'a> {
    pub start: Address,
    pub bytes: &'a [u8],
}

pub enum Operand {
    Direct(Address),
    /// The word at this address.
    Indirect(Address),
}

fn signed(bytes: &[u8]) -> Option<i64> {
    Some(i32::from_le_bytes(*bytes.first_chunk()?).into())
}

impl Code<'_> {
    fn from(&self, index: usize) -> &[u8] {
        self.bytes.get(index..).unwrap_or_default()
    }

    pub fn at(&self, pc: Address) -> &[u8] {
        self.from((pc - self.start) as usize)
    }

    pub fn holds(&self, pattern: &[u8]) -> bool {
        memchr::memmem::find(self.bytes, pattern).is_some()
    }

    /// Where the instruction at `index` goes, if it is a call.
    fn callee(&self, index: usize) -> Option<Address> {
        let [CALL, rest @ ..] = self.from(index) else { return None };
        Some((self.start + (index + CALL_BYTES) as u64).offset(signed(rest)?))
    }

    /// The places in a range that look like calls, each with its callee.
    pub fn calls_in(&self, range: &Range<Address>) -> impl Iterator<Item = (Address, Address)> {
        let (first, bytes) = ((range.start - self.start) as usize, self.at(range.start));
        let places = memchr::memchr_iter(CALL, &bytes[..bytes.len().min((range.end - range.start) as usize)]);
        places.filter_map(move |place| Some((self.start + (first + place) as u64, self.callee(first + place)?)))
    }

    /// What the instruction before `pc` puts in `%rax`, where `caml_c_call` finds its callee.
    pub fn loaded_before(&self, pc: Address) -> Option<Operand> {
        let (opcode, operand) = self.at(pc - 7).split_first_chunk()?;
        let operand = signed(operand)?;
        match opcode {
            [0x48, 0x8d, 0x05] => Some(Operand::Direct(pc.offset(operand))),
            [0x48, 0x8b, 0x05] => Some(Operand::Indirect(pc.offset(operand))),
            [0x48, 0xc7, 0xc0] | [_, _, 0xb8] => Some(Operand::Direct(Address(operand as u64))),
            _ => None,
        }
    }

    /// The slot through which the entry of a procedure linkage table at `pc` jumps.
    pub fn jump_slot(&self, pc: Address) -> Option<Address> {
        let jump = self.instructions((pc - self.start) as usize).find(|it| it.mnemonic() != Mnemonic::Endbr64)?;
        (jump.mnemonic() == Mnemonic::Jmp && jump.is_ip_rel_memory_operand())
            .then(|| Address(jump.ip_rel_memory_address()))
    }

    /// A byte that is a `ret` if it is jumped to.
    pub fn any_return(&self) -> Option<Address> {
        memchr::memchr(RETURN, self.bytes).map(|index| self.start + index as u64)
    }

    /// Whether `pc` is at a call of `function`, or just past one.
    pub fn is_calling(&self, pc: Address, function: Address) -> bool {
        let index = (pc - self.start) as usize;
        [index, index.wrapping_sub(CALL_BYTES)].iter().any(|&index| self.callee(index) == Some(function))
    }

    /// Whether `pc` is just past a store of zero, in the function at `start`. A block whose header has been cleared so
    /// gets the address of its copy in the next instruction or the one after.
    pub fn is_past_clearing(&self, start: Address, pc: Address) -> bool {
        let before: Vec<_> = self.instructions((start - self.start) as usize).take_while(|it| it.ip() < pc.0).collect();
        before.iter().rev().take(2).any(|it| store_offset(it).is_some() && it.try_immediate(1).is_ok_and(|it| it == 0))
    }

    /// The bytes at the allocation pointer that have been taken and are not blocks yet, when `pc` is next to run.
    /// `helpers` are `caml_alloc1` to `caml_alloc3` and `caml_allocN`, which code that is built for size calls.
    ///
    /// One step takes the room for several blocks. Straight-line code then makes them from the top down, each from
    /// its header to its last field.
    pub fn uninitialized_bytes(&self, pc: Address, helpers: [Option<Address>; 4]) -> Option<u64> {
        let mut before = (0..(pc - self.start) as usize).rev();
        let Some((index, mut uninitialized)) = before.find_map(|index| Some((index, self.allocation(index, helpers)?)))
        else {
            return Some(0);
        };
        let mut instructions = self.instructions(index);
        while uninitialized > 0 {
            let header = Header(instructions.find(|it| store_offset(it) == Some(-8))?.try_immediate(1).ok()?);
            let last_field = (header.fields() as i64 - 1) * WORD as i64;
            if pc.0 <= instructions.find(|it| store_offset(it) == Some(last_field))?.ip() {
                break;
            }
            uninitialized = uninitialized.checked_sub(header.bytes())?;
        }
        Some(uninitialized)
    }

    /// The bytes that the instruction at `index` takes from the minor heap.
    fn allocation(&self, index: usize, helpers: [Option<Address>; 4]) -> Option<u64> {
        let (bytes, length) = match self.from(index) {
            [0x49, 0x83, 0xef, bytes, ..] => (i64::from(*bytes), 4),
            [0x49, 0x81, 0xef, rest @ ..] => (signed(rest)?, 7),
            _ => {
                let callee = self.callee(index)?;
                return helpers[..3].iter().position(|&it| it == Some(callee)).map(|it| (it as u64 + 2) * WORD);
            }
        };
        let compares = self.from(index + length).starts_with(&[0x4d, 0x3b, 0x3e]);
        (compares || self.callee(index + length).is_some_and(|callee| helpers[3] == Some(callee)))
            .then_some(bytes as u64)
    }

    fn instructions(&self, index: usize) -> impl Iterator<Item = Instruction> {
        Decoder::with_ip(64, self.from(index), self.start.0 + index as u64, DecoderOptions::NONE).into_iter()
    }
}

/// The offset at which an instruction stores a word or a float, off a register other than `%rsp`.
fn store_offset(instruction: &Instruction) -> Option<i64> {
    let stores =
        matches!(instruction.mnemonic(), Mnemonic::Mov | Mnemonic::Movsd) && instruction.op0_kind() == OpKind::Memory;
    let in_block = !matches!(instruction.memory_base(), Register::RSP | Register::RIP);
    (stores && in_block).then(|| instruction.memory_displacement64() as i64)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `Some (a, b)`, by instruction, with the bytes that are uninitialized before each runs.
    const NESTED: [(&[u8], u64); 11] = [
        (&[0x49, 0x83, 0xef, 40], 0),                      // sub $40, %r15
        (&[0x4d, 0x3b, 0x3e], 40),                         // cmp (%r14), %r15
        (&[0x72, 0x30], 40),                               // jb
        (&[0x49, 0x8d, 0x7f, 24], 40),                     // lea 24(%r15), %rdi
        (&[0x48, 0xc7, 0x47, 0xf8, 0, 8, 0, 0], 40),       // movq $0x800, -8(%rdi)
        (&[0x48, 0x89, 0x44, 0x24, 8], 40),                // mov %rax, 8(%rsp)
        (&[0x48, 0x89, 0x07, 0x48, 0x89, 0x5f, 8], 40),    // mov %rax, (%rdi); mov %rbx, 8(%rdi)
        (&[0x4c, 0x8d, 0x67, 0xf0], 16),                   // lea -16(%rdi), %r12
        (&[0x49, 0xc7, 0x44, 0x24, 0xf8, 0, 4, 0, 0], 16), // movq $0x400, -8(%r12)
        (&[0x49, 0x89, 0x3c, 0x24], 16),                   // mov %rdi, (%r12)
        (&[0xc3], 0),                                      // ret
    ];

    #[test]
    fn blocks_are_born_one_by_one() {
        let bytes: Vec<u8> = NESTED.iter().flat_map(|(instruction, _)| instruction.iter().copied()).collect();
        let code = Code { start: Address(0x1000), bytes: &bytes };
        let mut pc = code.start;
        for (instruction, uninitialized) in NESTED {
            assert_eq!(code.uninitialized_bytes(pc, [None; 4]), Some(uninitialized), "at {pc}");
            pc += instruction.len() as u64;
        }
    }

    #[test]
    fn an_allocation_that_is_not_understood_has_no_answer() {
        let code = Code { start: Address(0), bytes: &[0x49, 0x83, 0xef, 16, 0x4d, 0x3b, 0x3e, 0x90, 0x90] };
        assert_eq!(code.uninitialized_bytes(Address(8), [None; 4]), None);
    }
}
