//! Which registers and slots of a compiled frame may hold references, between the places that have a map.
//!
//! The collector does not update the others, so one that a loop never writes keeps a stale address for as long as it runs.
//! A location counts if some path from the pc reads it, or reaches a map that lists it, before a register is overwritten.

use iced_x86::{Decoder, DecoderOptions, FlowControl, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};
use rustc_hash::{FxHashMap, FxHashSet};
use tospace_protocol::Address;

use super::{Code, Frames, Location};
use crate::layout::WORD;
use crate::vm::arch::{GENERAL, JAVA_ARGUMENTS};

const MOST_INSTRUCTIONS: usize = 4000;
const LONGEST_INSTRUCTION: usize = 15;
/// The stub that deoptimises its caller. It takes no reference.
const TRAP_STUB: &str = "UncommonTrapBlob";

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Live {
    /// A bit for each, by its number in an instruction.
    registers: u32,
    /// Words, by their offset from the stack pointer.
    slots: FxHashSet<u64>,
}

/// What the analysis needs of the code cache.
trait CodeSource {
    fn instruction_at(&self, pc: Address) -> Vec<u8>;
    fn map_at(&self, pc: Address) -> Option<Vec<Location>>;
    /// `None` for a method.
    fn stub_at(&self, pc: Address) -> Option<String>;
}

fn bit(register: Register) -> u32 {
    if register.is_gpr() { 1 << register.full_register().number() } else { 0 }
}

impl Live {
    /// `None` if the paths cannot all be followed.
    pub fn at(frames: &Frames, pc: Address) -> Option<Self> {
        Self::find(frames, pc)
    }

    /// By its index in [`Registers::general`](tospace_target::Registers::general).
    pub fn has_register(&self, index: usize) -> bool {
        GENERAL.get(index).is_some_and(|&register| self.registers & bit(register) != 0)
    }

    pub fn has_slot(&self, offset: u64) -> bool {
        self.slots.contains(&offset)
    }

    fn add_map(&mut self, map: &[Location], unwritten: u32) {
        for location in map {
            match *location {
                Location::Stack { offset, .. } => drop(self.slots.insert(offset & !(WORD - 1))),
                // A map has a number for each half of a register.
                Location::Register { number, .. } => self.registers |= 1u32.unbounded_shl(number / 2) & unwritten,
                Location::Saved { .. } => {}
            }
        }
    }

    fn find(code: &impl CodeSource, start: Address) -> Option<Self> {
        let (mut live, mut factory) = (Self::default(), InstructionInfoFactory::new());
        // Each path has the registers that it has not overwritten.
        let (mut paths, mut followed) = (vec![(start, u32::MAX)], FxHashMap::<Address, u32>::default());
        for _ in 0..MOST_INSTRUCTIONS {
            let Some((pc, mut unwritten)) = paths.pop() else { return Some(live) };
            if followed.get(&pc).is_some_and(|&before| unwritten & !before == 0) {
                continue;
            }
            *followed.entry(pc).or_default() |= unwritten;
            let instruction = Decoder::with_ip(64, &code.instruction_at(pc), pc.0, DecoderOptions::NONE).decode();
            let (next, target) = (Address(instruction.next_ip()), Address(instruction.near_branch_target()));
            if instruction.mnemonic() == Mnemonic::Test && instruction.op0_kind() == OpKind::Memory {
                // It may be a safepoint poll.
                live.add_map(&code.map_at(pc).unwrap_or_default(), unwritten);
            }
            if instruction.memory_base() == Register::RSP {
                live.slots.insert(instruction.memory_displacement64() & !(WORD - 1));
            }
            let mut written = 0;
            for used in factory.info(&instruction).used_registers() {
                match used.access() {
                    OpAccess::Write if used.register().size() >= 4 => written |= bit(used.register()),
                    _ => live.registers |= bit(used.register()) & unwritten,
                }
            }
            unwritten &= !written;
            let arguments = JAVA_ARGUMENTS.map(bit).iter().sum::<u32>() & unwritten;
            match instruction.flow_control() {
                FlowControl::Next => paths.push((next, unwritten)),
                FlowControl::ConditionalBranch => paths.extend([(next, unwritten), (target, unwritten)]),
                FlowControl::UnconditionalBranch if code.stub_at(target).is_none() => paths.push((target, unwritten)),
                // The method is left with a result or an exception.
                FlowControl::UnconditionalBranch | FlowControl::Return => {
                    live.registers |= (bit(Register::RAX) | bit(Register::RSI)) & unwritten
                }
                FlowControl::Call | FlowControl::IndirectCall => match code.map_at(next) {
                    Some(map) => {
                        live.add_map(&map, unwritten);
                        live.registers |=
                            if code.stub_at(target).as_deref() == Some(TRAP_STUB) { 0 } else { arguments };
                    }
                    // No collection happens in it, as in a barrier.
                    None => paths.push((next, unwritten)),
                },
                FlowControl::Exception | FlowControl::Interrupt if !instruction.is_invalid() => {}
                _ => return None,
            }
        }
        None
    }
}

impl CodeSource for Frames {
    fn instruction_at(&self, pc: Address) -> Vec<u8> {
        self.classes.vm.memory().bytes_up_to(pc, LONGEST_INSTRUCTION)
    }

    fn map_at(&self, pc: Address) -> Option<Vec<Location>> {
        let Code::Compiled(compiled) = self.code_at(pc)? else { return None };
        compiled.references.clone()
    }

    fn stub_at(&self, pc: Address) -> Option<String> {
        match self.code_at(pc) {
            Some(Code::Compiled(compiled)) => compiled.scopes.is_empty().then(|| compiled.name.clone()),
            _ => Some(String::new()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Code at address 0, with one map.
    struct Method(Vec<u8>, u64, Vec<Location>);

    impl CodeSource for Method {
        fn instruction_at(&self, pc: Address) -> Vec<u8> {
            self.0.get(pc.0 as usize..).unwrap_or_default().to_vec()
        }

        fn map_at(&self, pc: Address) -> Option<Vec<Location>> {
            (pc.0 == self.1).then(|| self.2.clone())
        }

        fn stub_at(&self, _: Address) -> Option<String> {
            None
        }
    }

    #[test]
    fn a_loop_keeps_what_it_reads_and_what_its_poll_lists() {
        let code: [&[u8]; 4] = [
            &[0x4c, 0x8b, 0x53, 0x10],       //  0: mov r10, [rbx + 16]
            &[0x48, 0x8b, 0x4c, 0x24, 0x18], //  4: mov rcx, [rsp + 24]
            &[0x41, 0x85, 0x02],             //  9: test [r10], eax
            &[0xeb, 0xf2],                   // 12: jmp 0
        ];
        let register = |number| Location::Register { number, is_narrow: false };
        let map = vec![register(2), register(26), Location::Stack { offset: 12, is_narrow: true }];
        let method = Method(code.concat(), 9, map);
        let live = |pc| Live::find(&method, Address(pc)).unwrap();
        let always = [Register::RAX, Register::RBX, Register::RSP, Register::R13].map(bit).iter().sum::<u32>();
        assert_eq!(live(0), Live { registers: always, slots: FxHashSet::from_iter([8, 24]) });
        assert_eq!(live(9).registers, always | bit(Register::RCX) | bit(Register::R10));
    }

    #[test]
    fn a_jump_through_a_table_is_not_followed() {
        assert_eq!(Live::find(&Method(vec![0xff, 0xe0], 9, Vec::new()), Address(0)), None);
    }
}
