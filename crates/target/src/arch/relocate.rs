//! Running instructions somewhere other than where they lie.

use iced_x86::{Code, Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};

use crate::Address;

/// The length of [`jump`].
pub(crate) const JUMP_LENGTH: usize = 5;

/// Why instructions cannot be moved.
pub(crate) type Immovable = &'static str;

/// A copy of some instructions that does the same elsewhere, and then jumps to the instruction after them.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Relocated {
    /// The bytes of the original that it stands for.
    pub length: usize,
    pub code: Vec<u8>,
}

fn distance(from: Address, to: Address) -> Result<[u8; 4], Immovable> {
    i32::try_from((to - from) as i64).map(i32::to_le_bytes).map_err(|_| "no free memory is within reach of it")
}

/// The instruction at `at` that jumps to `to`.
pub(crate) fn jump(at: Address, to: Address) -> Result<Vec<u8>, Immovable> {
    Ok([&[0xe9][..], &distance(at + JUMP_LENGTH as u64, to)?].concat())
}

/// Where the [`jump`] that `code` begins with leads.
pub(crate) fn jump_target(code: &[u8], at: Address) -> Option<Address> {
    let distance = i32::from_le_bytes(*code.strip_prefix(&[0xe9])?.first_chunk()?);
    Some((at + JUMP_LENGTH as u64).offset(distance.into()))
}

fn branch_target(instruction: &Instruction) -> Option<Address> {
    (instruction.op0_kind() == OpKind::NearBranch64).then(|| Address(instruction.near_branch64()))
}

/// Copies whole instructions from the start of `code`, which lies at `from`, until they cover `at_least` bytes.
pub(crate) fn relocate(code: &[u8], from: Address, at_least: usize, to: Address) -> Result<Relocated, Immovable> {
    let mut decoder = Decoder::with_ip(64, code, from.0, DecoderOptions::NONE);
    let (mut copy, mut has_left) = (Vec::new(), false);
    while decoder.position() < at_least {
        let start = decoder.position();
        let instruction = decoder.decode();
        let bytes = &code[start..decoder.position()];
        let here = |copy: &Vec<u8>| to + copy.len() as u64;
        let copy_as = |copy: &mut Vec<u8>, bytes: &[u8]| {
            let field = copy.len() + decoder.get_constant_offsets(&instruction).displacement_offset();
            copy.extend(bytes);
            if instruction.is_ip_rel_memory_operand() {
                let distance = distance(here(copy), Address(instruction.ip_rel_memory_address()))?;
                copy[field..field + 4].copy_from_slice(&distance);
            }
            Ok::<_, Immovable>(())
        };
        // A call becomes `push [rip + …]; jmp`, so that the callee returns to the original, which unwinders know.
        let push_what_follows = |jump_length: usize| [0xff, 0x35, jump_length as u8, 0, 0, 0];
        let is_movable_call = instruction.code() == Code::Call_rm64
            && start + bytes.len() >= at_least
            && ![instruction.memory_base(), instruction.op0_register()].contains(&Register::RSP);
        match (instruction.mnemonic(), branch_target(&instruction)) {
            (Mnemonic::Nop | Mnemonic::Int3, _) if has_left => {}
            _ if has_left => return Err("the code there is shorter than a jump"),
            (Mnemonic::Jmp, Some(target)) => copy.extend(jump(here(&copy), target)?),
            (Mnemonic::Call, Some(target)) => {
                copy.extend(push_what_follows(JUMP_LENGTH));
                copy.extend(jump(here(&copy), target)?);
                copy.extend(instruction.next_ip().to_le_bytes());
            }
            (Mnemonic::Call, None) if is_movable_call => {
                // The byte after the opcode tells `call` (/2) from `jmp` (/4).
                let mut as_jump = bytes.to_vec();
                as_jump[bytes.iter().take_while(|&&byte| byte != 0xff).count() + 1] ^= 0x30;
                copy.extend(push_what_follows(bytes.len()));
                copy_as(&mut copy, &as_jump)?;
                copy.extend(instruction.next_ip().to_le_bytes());
            }
            (_, Some(target)) => {
                let ([.., 0x0f, opcode @ 0x80..=0x8f, _, _, _, _] | [.., opcode @ 0x70..=0x7f, _]) = *bytes else {
                    return Err("it begins with a branch that has no long form");
                };
                copy.extend([0x0f, 0x80 | opcode & 0x0f]);
                copy.extend(distance(here(&copy) + 4, target)?);
            }
            (Mnemonic::INVALID | Mnemonic::Call | Mnemonic::Syscall | Mnemonic::Int3 | Mnemonic::Int, _) => {
                return Err("it begins with an instruction that depends on its own address");
            }
            _ => copy_as(&mut copy, bytes)?,
        }
        has_left |= matches!(instruction.mnemonic(), Mnemonic::Jmp | Mnemonic::Ret);
    }
    let length = decoder.position();
    copy.extend(jump(to + copy.len() as u64, from + length as u64)?);
    Ok(Relocated { length, code: copy })
}

fn instructions(code: &[u8], at: Address) -> impl Iterator<Item = Instruction> {
    Decoder::with_ip(64, code, at.0, DecoderOptions::NONE).into_iter()
}

/// Whether a jump at `site` would cover the instruction at `target`, other than with its first byte.
pub(crate) fn is_under_jump(site: Address, target: Address) -> bool {
    (1..JUMP_LENGTH as u64).contains(&(target - site))
}

/// Whether `function`, which lies at `start`, may branch to an instruction that a jump at `site` would cover.
pub(crate) fn branches_under_jump(function: &[u8], start: Address, site: Address) -> bool {
    // A switch's cases do not lie in a prologue. A jump through a global is a tail call.
    let is_computed =
        |it: &Instruction| site != start && it.mnemonic() == Mnemonic::Jmp && !it.is_ip_rel_memory_operand();
    instructions(function, start).any(|it| branch_target(&it).map_or(is_computed(&it), |to| is_under_jump(site, to)))
}

/// The same for anything in `code` that looks like a long branch, such as the one back from a function's cold part.
pub(crate) fn any_long_branch_under_jump(code: &[u8], start: Address, site: Address) -> bool {
    code.windows(6).zip(6..).any(|(window, end)| match *window {
        [_, 0xe9, a, b, c, d] | [0x0f, 0x80..=0x8f, a, b, c, d] => {
            is_under_jump(site, (start + end).offset(i32::from_le_bytes([a, b, c, d]).into()))
        }
        _ => false,
    })
}

pub(crate) fn first_length(code: &[u8]) -> usize {
    instructions(code, Address::NULL).next().map_or(0, |it| it.len())
}

/// Whether `code` may end with a call.
pub(crate) fn ends_with_call(code: &[u8]) -> bool {
    let is_call = |tail: &[u8]| {
        instructions(tail, Address::NULL)
            .next()
            .is_some_and(|it| it.mnemonic() == Mnemonic::Call && it.len() == tail.len())
    };
    (0..code.len()).any(|start| is_call(&code[start..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    const FROM: Address = Address(0x1000);
    const TO: Address = Address(0x2000);

    /// Each instruction of the copy, with the address that it names.
    fn copy_of(code: &[u8], count: usize) -> Vec<(Mnemonic, u64)> {
        let copy = relocate(code, FROM, JUMP_LENGTH, TO).unwrap().code;
        let named = |it: Instruction| branch_target(&it).map_or(it.ip_rel_memory_address(), |target| target.0);
        instructions(&copy, TO).take(count).map(|it| (it.mnemonic(), named(it))).collect()
    }

    #[test]
    fn operands_and_branches_keep_their_targets() {
        // cmpb $1, 0x10(%rip)
        assert_eq!(copy_of(&[0x80, 0x3d, 0x10, 0, 0, 0, 1], 2), [(Mnemonic::Cmp, 0x1017), (Mnemonic::Jmp, 0x1007)]);
        // test %rdi, %rdi; jne +0x20
        assert_eq!(
            copy_of(&[0x48, 0x85, 0xff, 0x75, 0x20], 3)[1..],
            [(Mnemonic::Jne, 0x1025), (Mnemonic::Jmp, 0x1005)]
        );
        // jl +0x7c00, whose displacement looks like a short branch
        assert_eq!(copy_of(&[0x0f, 0x84, 0, 0, 0x7c, 0], 1), [(Mnemonic::Je, 0x7c_1006)]);
    }

    #[test]
    fn a_call_returns_to_the_original() {
        let code = [0x50, 0xe8, 0x10, 0, 0, 0];
        assert_eq!(copy_of(&code, 3)[1..], [(Mnemonic::Push, 0x200c), (Mnemonic::Jmp, 0x1016)]);
        assert_eq!(relocate(&code, FROM, JUMP_LENGTH, TO).unwrap().code[12..20], 0x1006u64.to_le_bytes());
    }

    #[test]
    fn a_call_through_a_pointer_does_too_unless_it_returns_under_the_jump() {
        // push %rbx; mov %rdi, %rbx; call *0x10(%rip), as in OCaml 4's caml_fl_reset_and_switch_policy
        let code = [0x53, 0x48, 0x89, 0xfb, 0xff, 0x15, 0x10, 0, 0, 0];
        assert_eq!(copy_of(&code, 4)[2..], [(Mnemonic::Push, 0x2010), (Mnemonic::Jmp, 0x101a)]);
        assert_eq!(relocate(&code, FROM, JUMP_LENGTH, TO).unwrap().code[16..24], 0x100au64.to_le_bytes());
        assert!(relocate(&[0x53, 0xff, 0xd7, 0x5b, 0xc3], FROM, JUMP_LENGTH, TO).is_err());
    }

    #[test]
    fn only_padding_may_follow_a_short_function() {
        assert_eq!(relocate(&[0xc3, 0x0f, 0x1f, 0x40, 0], FROM, JUMP_LENGTH, TO).unwrap().length, 5);
        assert!(relocate(&[0xc3, 0x55, 0x48, 0x89, 0xe5], FROM, JUMP_LENGTH, TO).is_err());
    }

    #[test]
    fn finds_a_loop_that_begins_under_the_jump() {
        // xor %eax, %eax; 1: inc %rax; jne 1b
        assert!(branches_under_jump(&[0x31, 0xc0, 0x48, 0xff, 0xc0, 0x75, 0xfb], FROM, FROM));
        assert!(!branches_under_jump(&[0x31, 0xc0, 0x48, 0xff, 0xc0, 0x75, 0xf9], FROM, FROM));
    }

    #[test]
    fn finds_the_paths_that_join_just_after_a_call() {
        // je 1f; call *%rax; pop %rbx; 1: pop %rbp; jmp *%rdx
        let code = [0x74, 0x03, 0xff, 0xd0, 0x5b, 0x5d, 0xff, 0xe2];
        assert!(ends_with_call(&code[..4]) && !ends_with_call(&code[..5]));
        assert!(branches_under_jump(&code[..6], FROM, FROM + 4) && !branches_under_jump(&code[..6], FROM, FROM + 5));
        assert!(branches_under_jump(&code, FROM, FROM + 5));
        let cold = [&[0x90][..], &jump(TO + 1, FROM + 5).unwrap()].concat();
        assert!(any_long_branch_under_jump(&cold, TO, FROM + 4) && !any_long_branch_under_jump(&cold, TO, FROM + 5));
    }

    #[test]
    fn any_bytes_are_moved_or_refused() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..20_000 {
            let code: Vec<u8> = (0..random.usize(..20)).map(|_| random.u8(..)).collect();
            if let Ok(copy) = relocate(&code, FROM, JUMP_LENGTH, TO) {
                assert!((JUMP_LENGTH..=code.len()).contains(&copy.length) && copy.code.len() <= 48, "{code:x?}");
            }
        }
    }
}
