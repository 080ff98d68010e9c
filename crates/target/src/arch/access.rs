//! Whether an instruction reads or writes. The kernel does not pass the processor's word on that to a tracer.

use iced_x86::{Decoder, DecoderOptions, Mnemonic, OpKind};

use super::{PAGE, Registers};
use crate::Address;

pub(crate) const LONGEST_INSTRUCTION: usize = 15;

/// True if the instruction that `code` starts with is known only to read at `address`.
pub(crate) fn is_load(code: &[u8], registers: &Registers, address: Address) -> bool {
    use Mnemonic::*;
    let instruction = Decoder::new(64, code, DecoderOptions::NONE).decode();
    match instruction.op0_kind() {
        _ if instruction.is_invalid() || instruction.mnemonic() == Xchg => false,
        OpKind::Memory => {
            matches!(instruction.mnemonic(), Cmp | Test | Bt | Push | Call | Jmp | Mul | Imul | Div | Idiv)
        }
        // A string instruction, which reads at %rsi.
        OpKind::MemoryESRDI => {
            instruction.op1_kind() == OpKind::MemorySegRSI && registers.argument(1) / PAGE == address.0 / PAGE
        }
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loads_are_told_from_stores() {
        let (mut registers, source, destination) = (Registers::default(), Address(0x1000), Address(0x5000));
        registers.general[Registers::ARGUMENTS[1]] = source.0;
        let cases: [(&[u8], Address, bool); 7] = [
            (&[0x48, 0x8b, 0x07], source, true),  // mov (%rdi), %rax
            (&[0x80, 0x3f, 0x01], source, true),  // cmpb $1, (%rdi)
            (&[0x48, 0x89, 0x07], source, false), // mov %rax, (%rdi)
            (&[0x48, 0xff, 0x07], source, false), // incq (%rdi)
            (&[0xf3, 0xa4], source, true),        // rep movsb
            (&[0xf3, 0xa4], destination, false),
            (&[0xf3, 0xaa], source, false), // rep stosb
        ];
        for (code, address, expected) in cases {
            assert_eq!(is_load(code, &registers, address), expected, "{code:x?} at {address}");
        }
    }
}
