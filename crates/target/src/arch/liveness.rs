//! Whether code still needs the fourth argument of a system call, which the kernel preserves.

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};

use super::LONGEST_INSTRUCTION;
use crate::{Address, Memory};

const MOST_INSTRUCTIONS: usize = 128;
const FOURTH_ARGUMENT: [Register; 4] = [Register::R10, Register::R10D, Register::R10W, Register::R10L];

/// True if every path from `pc` returns without using that register, which no caller expects to keep its value.
pub(crate) fn is_fourth_argument_dead(memory: &dyn Memory, pc: Address) -> bool {
    let (mut waiting, mut seen) = (vec![pc.0], Vec::new());
    while let Some(pc) = waiting.pop() {
        if seen.contains(&pc) {
            continue;
        }
        seen.push(pc);
        let code = memory.bytes_up_to(Address(pc), LONGEST_INSTRUCTION);
        let instruction = Decoder::with_ip(64, &code, pc, DecoderOptions::NONE).decode();
        let branch = (instruction.op0_kind() == OpKind::NearBranch64).then(|| instruction.near_branch_target());
        match (instruction.mnemonic(), branch) {
            _ if seen.len() > MOST_INSTRUCTIONS || names_it(&instruction) => return false,
            (Mnemonic::INVALID | Mnemonic::Syscall, _) | (Mnemonic::Jmp, None) => return false,
            (Mnemonic::Ret, _) => {}
            (Mnemonic::Jmp, Some(target)) => waiting.push(target),
            // It passes no argument, but a compiler may know that a local function leaves it alone.
            (Mnemonic::Call, _) => waiting.push(instruction.next_ip()),
            _ => waiting.extend(branch.into_iter().chain([instruction.next_ip()])),
        }
    }
    true
}

fn names_it(instruction: &Instruction) -> bool {
    let operands = (0..instruction.op_count()).map(|operand| instruction.op_register(operand));
    operands.chain([instruction.memory_base(), instruction.memory_index()]).any(|it| FOURTH_ARGUMENT.contains(&it))
}
