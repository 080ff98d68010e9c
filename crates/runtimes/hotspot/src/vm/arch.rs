//! What is particular to x86-64: recognising an allocation in generated code, and a call.
//!
//! Generated code takes memory by storing the new top of the thread's buffer, and then stores the header. In between,
//! the memory holds stale bytes that may look like any object.

use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};
use tospace_protocol::Address;
use tospace_target::Registers;

/// The stores of one allocation lie within this many bytes of code.
pub const ALLOCATION_CODE: usize = 128;

/// Holds the current thread in generated code.
const THREAD: Register = Register::R15;
/// In the order of their DWARF numbers.
pub const GENERAL: [Register; 16] = {
    use Register::*;
    [RAX, RDX, RCX, RBX, RSI, RDI, RBP, RSP, R8, R9, R10, R11, R12, R13, R14, R15]
};
/// Where compiled Java code passes its first integers and references.
pub const JAVA_ARGUMENTS: [Register; 6] = {
    use Register::*;
    [RSI, RDX, RCX, R8, R9, RDI]
};

/// Where allocations keep their state.
pub struct Offsets {
    /// In a thread: the top of its buffer.
    pub top: u64,
    /// In an object: its class, and the last part of an array's header.
    pub class: u64,
    pub length: u64,
}

fn decode(code: &[u8]) -> Decoder<'_> {
    Decoder::new(64, code, DecoderOptions::NONE)
}

/// The register and the offset of a store to `[register + offset]`.
fn store(instruction: &Instruction) -> Option<(Register, u64)> {
    let (base, is_plain) = (instruction.memory_base(), instruction.memory_index() == Register::None);
    let is_store = instruction.mnemonic() == Mnemonic::Mov && instruction.op0_kind() == OpKind::Memory;
    (is_store && is_plain && GENERAL.contains(&base) && base != Register::RSP)
        .then(|| (base, instruction.memory_displacement64()))
}

/// Whether a thread may have taken memory in `fresh` and not yet stored its whole header, given the code on either side
/// of its pc. A store to the first field of a new object can pass for this, which makes it run on for another moment.
pub fn owes_header(
    (behind, ahead): (&[u8], &[u8]),
    registers: &Registers,
    offsets: &Offsets,
    fresh: Range<Address>,
) -> bool {
    let takes_memory = |&at: &usize| store(&decode(&behind[at..]).decode()) == Some((THREAD, offsets.top));
    let stores_class = |instruction| store(&instruction).is_some_and(|(_, offset)| offset == offsets.class);
    if (0..behind.len()).rfind(takes_memory).is_some_and(|at| !decode(&behind[at..]).into_iter().any(stores_class)) {
        return true;
    }
    // The compiler may order the parts of a header as it likes. The next allocation ends the search.
    let is_fresh = |base| {
        GENERAL.into_iter().zip(registers.general).any(|(it, value)| it == base && fresh.contains(&Address(value)))
    };
    let rest = decode(ahead)
        .into_iter()
        .take_while(|it| (it.memory_base(), it.memory_displacement64()) != (THREAD, offsets.top));
    rest.filter_map(|instruction| store(&instruction)).any(|(base, offset)| offset <= offsets.length && is_fresh(base))
}

/// Whether the function at `start` has a direct call or jump to `callee`.
pub fn calls(code: &[u8], start: Address, callee: Address) -> bool {
    Decoder::with_ip(64, code, start.0, DecoderOptions::NONE).into_iter().any(|it| it.near_branch_target() == callee.0)
}

/// The offset of the field of its first argument that a function begins by using.
pub fn first_field(code: &[u8]) -> Option<u64> {
    decode(code).into_iter().find_map(|it| match it.mnemonic() {
        Mnemonic::Add if it.op0_register() == Register::RDI => it.try_immediate(1).ok(),
        _ => (it.memory_base() == Register::RDI).then(|| it.memory_displacement64()),
    })
}

/// The interpreter's frame and the call stub's, in words from the frame pointer.
pub mod frame {
    pub const CALLER_SP: i64 = -1;
    /// The stack pointer at the frame's last call.
    pub const LAST_SP: i64 = -2;
    pub const METHOD: i64 = -3;
    /// Where a JDK has no such slot, those below it are one word higher: see `Frames::slot`.
    pub const MIRROR: i64 = -4;
    pub const LOCALS: i64 = -7;
    pub const BYTECODE: i64 = -8;
    /// Monitors and then operands lie below this.
    pub const MONITORS: i64 = -9;
    pub const CALL_WRAPPER: i64 = -6;
    /// `rbp`, as the maps of compiled frames number it.
    pub const FRAME_POINTER_NUMBER: u32 = 10;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_is_owed_from_the_store_of_the_top_to_that_of_the_length() {
        let code: [&[u8]; 9] = [
            &[0x49, 0x8b, 0x87, 0x08, 0x01, 0, 0],    // mov rax, [r15 + 0x108]
            &[0x4c, 0x8d, 0x50, 0x18],                // lea r10, [rax + 24]
            &[0x4d, 0x89, 0x97, 0x08, 0x01, 0, 0],    // mov [r15 + 0x108], r10
            &[0x41, 0x0f, 0x0d, 0x8a, 0xc0, 0, 0, 0], // prefetchw [r10 + 0xc0]
            &[0xc7, 0x40, 0x08, 0x38, 0x1a, 0, 0],    // mov dword [rax + 8], class
            &[0x48, 0xc7, 0x00, 1, 0, 0, 0],          // mov qword [rax], 1
            &[0x89, 0x48, 0x0c],                      // mov [rax + 12], ecx
            &[0x4c, 0x89, 0x60, 0x10],                // mov [rax + 16], r12
            &[0xc3],                                  // ret
        ];
        let (mut registers, offsets) = (Registers::default(), Offsets { top: 0x108, class: 8, length: 12 });
        registers.general[Registers::RESULT] = 0x1000;
        let fresh = Address(0x1000)..Address(0x1018);
        let owes = |pc| owes_header((&code[..pc].concat(), &code[pc..].concat()), &registers, &offsets, fresh.clone());
        assert_eq!(Vec::from_iter((0..code.len()).filter(|&pc| owes(pc))), [3, 4, 5, 6]);
    }
}
