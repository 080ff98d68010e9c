//! The x86-64 instructions that compilers emit for V8's size, visitor and root functions.

use iced_x86::{Instruction, MemorySize, Mnemonic as M, OpKind, Register};

use tospace_target::Address;

use super::Fault;
use super::memory::Overlay;

pub const RAX: usize = 0;
const RCX: usize = 1;
const RDX: usize = 2;
pub const RSP: usize = 4;
const RBP: usize = 5;
const RSI: usize = 6;
const RDI: usize = 7;
/// Where the System V ABI puts integer arguments.
pub const ARGUMENTS: [usize; 6] = [RDI, RSI, RDX, RCX, 8, 9];
/// The most elements that one string instruction or library call may fill or copy.
pub const LONGEST_FILL: u64 = 16 << 20;

#[derive(Clone, Copy, Default)]
struct Flags {
    carry: bool,
    zero: bool,
    sign: bool,
    overflow: bool,
}

pub struct Cpu<'m> {
    pub memory: Overlay<'m>,
    /// In the order of their encodings.
    pub general: [u64; 16],
    vector: [u128; 16],
    flags: Flags,
    pub fs_base: u64,
}

/// Where control goes after an instruction.
pub enum Flow {
    Next,
    /// A call, jump or return.
    To(u64),
    /// A call or jump through the pointer at this address of the image, which may be an entry of its GOT.
    Through(u64),
}

enum Location {
    General { index: usize, width: usize, shift: u32 },
    Vector(usize),
}

fn locate(register: Register) -> Option<Location> {
    let from = |first: Register, count| (register as usize).checked_sub(first as usize).filter(|&index| index < count);
    let general = |index, width, shift| Location::General { index, width, shift };
    (from(Register::RAX, 16).map(|index| general(index, 8, 0)))
        .or_else(|| from(Register::EAX, 16).map(|index| general(index, 4, 0)))
        .or_else(|| from(Register::AX, 16).map(|index| general(index, 2, 0)))
        .or_else(|| from(Register::AL, 4).map(|index| general(index, 1, 0)))
        .or_else(|| from(Register::AH, 4).map(|index| general(index, 1, 8)))
        .or_else(|| from(Register::SPL, 12).map(|index| general(index + 4, 1, 0)))
        .or_else(|| from(Register::XMM0, 16).map(Location::Vector))
}

fn mask(width: usize) -> u64 {
    u64::MAX >> (64 - 8 * width.min(8))
}

fn signed(value: u64, width: usize) -> i64 {
    let spare = 64 - 8 * width.min(8) as u32;
    (value << spare) as i64 >> spare
}

fn unknown(instruction: &Instruction) -> Fault {
    Fault::Instruction { address: Address(instruction.ip()), mnemonic: instruction.mnemonic() }
}

fn width_of(instruction: &Instruction, operand: u32) -> Result<usize, Fault> {
    use MemorySize::*;
    if instruction.op_kind(operand) == OpKind::Register {
        return Ok(match locate(instruction.op_register(operand)).ok_or_else(|| unknown(instruction))? {
            Location::General { width, .. } => width,
            Location::Vector(_) => 16,
        });
    }
    Ok(match instruction.memory_size() {
        UInt8 | Int8 => 1,
        UInt16 | Int16 => 2,
        UInt32 | Int32 | Float32 => 4,
        UInt64 | Int64 | Float64 | QwordOffset | Packed64_Float32 => 8,
        UInt128 | Packed128_UInt32 | Packed128_Int32 | Packed128_UInt64 | Packed128_Int64 | Packed128_Float32
        | Packed128_Float64 => 16,
        _ => return Err(unknown(instruction)),
    })
}

impl<'m> Cpu<'m> {
    pub fn new(memory: Overlay<'m>, fs_base: u64) -> Self {
        Self { memory, general: [0; 16], vector: [0; 16], flags: Flags::default(), fs_base }
    }

    /// A function's integer argument, at its entry.
    pub fn argument(&self, index: usize) -> u64 {
        self.general[ARGUMENTS[index]]
    }

    pub fn push(&mut self, value: u64) -> Result<(), Fault> {
        self.general[RSP] = self.general[RSP].wrapping_sub(8);
        Ok(self.memory.set_word(self.general[RSP], value)?)
    }

    pub fn pop(&mut self) -> Result<u64, Fault> {
        let value = self.memory.word(self.general[RSP])?;
        self.general[RSP] = self.general[RSP].wrapping_add(8);
        Ok(value)
    }

    fn register(&self, register: Register) -> u128 {
        match locate(register) {
            Some(Location::General { index, width, shift }) => (self.general[index] >> shift & mask(width)).into(),
            Some(Location::Vector(index)) => self.vector[index],
            None => 0,
        }
    }

    /// The address without its segment. iced has already added `rip` to the displacement.
    fn offset(&self, instruction: &Instruction) -> u64 {
        let index =
            (self.register(instruction.memory_index()) as u64).wrapping_mul(instruction.memory_index_scale().into());
        (self.register(instruction.memory_base()) as u64)
            .wrapping_add(index)
            .wrapping_add(instruction.memory_displacement64())
    }

    fn address(&self, instruction: &Instruction) -> u64 {
        self.offset(instruction).wrapping_add(if instruction.segment_prefix() == Register::FS {
            self.fs_base
        } else {
            0
        })
    }

    fn wide(&mut self, instruction: &Instruction, operand: u32) -> Result<u128, Fault> {
        Ok(match instruction.op_kind(operand) {
            OpKind::Register => self.register(instruction.op_register(operand)),
            OpKind::Memory => self.memory.load(self.address(instruction), width_of(instruction, operand)?)?,
            OpKind::NearBranch64 => instruction.near_branch64().into(),
            _ => instruction.try_immediate(operand).map_err(|_| unknown(instruction))?.into(),
        })
    }

    fn get(&mut self, instruction: &Instruction, operand: u32) -> Result<u64, Fault> {
        Ok(self.wide(instruction, operand)? as u64)
    }

    fn set_general(&mut self, index: usize, width: usize, shift: u32, value: u64) {
        // A write of 32 bits clears the upper half, and narrower ones keep the rest.
        let kept = if width >= 4 { 0 } else { self.general[index] & !(mask(width) << shift) };
        self.general[index] = kept | (value & mask(width)) << shift;
    }

    fn set(&mut self, instruction: &Instruction, operand: u32, value: impl Into<u128>) -> Result<(), Fault> {
        let value = value.into();
        if instruction.op_kind(operand) == OpKind::Memory {
            return Ok(self.memory.store(self.address(instruction), width_of(instruction, operand)?, value)?);
        }
        match locate(instruction.op_register(operand)).ok_or_else(|| unknown(instruction))? {
            Location::General { index, width, shift } => self.set_general(index, width, shift, value as u64),
            Location::Vector(index) => self.vector[index] = value,
        }
        Ok(())
    }

    fn logic(&mut self, result: u64, width: usize) -> u64 {
        self.flags = Flags { zero: result & mask(width) == 0, sign: signed(result, width) < 0, ..Flags::default() };
        result & mask(width)
    }

    /// `left + right + carry`, or with `sign` -1 the difference.
    fn sum(&mut self, left: u64, sign: i128, right: u64, carry: bool, width: usize) -> u64 {
        let total = |left: i128, right: i128| left + sign * (right + i128::from(carry));
        let unsigned = total((left & mask(width)).into(), (right & mask(width)).into());
        let result = self.logic(unsigned as u64, width);
        self.flags.carry = unsigned != result.into();
        self.flags.overflow =
            total(signed(left, width).into(), signed(right, width).into()) != signed(result, width).into();
        result
    }

    /// Whether the condition of a conditional jump, move or set holds. `None` for any other instruction.
    fn condition(&self, mnemonic: M) -> Option<bool> {
        let Flags { carry, zero, sign, overflow } = self.flags;
        Some(match mnemonic {
            M::Je | M::Cmove | M::Sete => zero,
            M::Jne | M::Cmovne | M::Setne => !zero,
            M::Jb | M::Cmovb | M::Setb => carry,
            M::Jae | M::Cmovae | M::Setae => !carry,
            M::Jbe | M::Cmovbe | M::Setbe => carry || zero,
            M::Ja | M::Cmova | M::Seta => !carry && !zero,
            M::Js | M::Cmovs | M::Sets => sign,
            M::Jns | M::Cmovns | M::Setns => !sign,
            M::Jo | M::Cmovo | M::Seto => overflow,
            M::Jno | M::Cmovno | M::Setno => !overflow,
            M::Jl | M::Cmovl | M::Setl => sign != overflow,
            M::Jge | M::Cmovge | M::Setge => sign == overflow,
            M::Jle | M::Cmovle | M::Setle => zero || sign != overflow,
            M::Jg | M::Cmovg | M::Setg => !zero && sign == overflow,
            _ => return None,
        })
    }

    pub fn execute(&mut self, it: &Instruction) -> Result<Flow, Fault> {
        match it.mnemonic() {
            M::Nop | M::Endbr64 | M::Mfence | M::Lfence | M::Pause | M::Prefetcht0 => {}
            M::Ret => return Ok(Flow::To(self.pop()?)),
            M::Call | M::Jmp => {
                let is_indirect = it.op0_kind() == OpKind::Memory && it.memory_base() == Register::RIP;
                let flow = if is_indirect { Flow::Through(self.address(it)) } else { Flow::To(self.get(it, 0)?) };
                if it.mnemonic() == M::Call {
                    self.push(it.next_ip())?;
                }
                return Ok(flow);
            }
            M::Push => self.get(it, 0).and_then(|value| self.push(value))?,
            M::Pop => self.pop().and_then(|value| self.set(it, 0, value))?,
            M::Leave => {
                self.general[RSP] = self.general[RBP];
                self.general[RBP] = self.pop()?;
            }
            M::Lea => self.set(it, 0, self.offset(it))?,
            M::Mov | M::Movzx | M::Movups | M::Movaps | M::Movdqa | M::Movdqu | M::Movapd | M::Movupd => {
                self.wide(it, 1).and_then(|value| self.set(it, 0, value))?;
            }
            M::Movsx | M::Movsxd => {
                let value = signed(self.get(it, 1)?, width_of(it, 1)?);
                self.set(it, 0, value as u64)?;
            }
            M::Cdqe => self.general[RAX] = signed(self.general[RAX], 4) as u64,
            M::Cwde => self.set_general(RAX, 4, 0, signed(self.general[RAX], 2) as u64),
            M::Cdq => self.set_general(RDX, 4, 0, (signed(self.general[RAX], 4) >> 63) as u64),
            M::Cqo => self.general[RDX] = (self.general[RAX] as i64 >> 63) as u64,
            M::Stosb | M::Stosd | M::Stosq | M::Movsb | M::Movsq => self.string(it)?,
            mnemonic => match self.condition(mnemonic) {
                Some(holds) if it.op0_kind() == OpKind::NearBranch64 => {
                    return Ok(if holds { Flow::To(it.near_branch64()) } else { Flow::Next });
                }
                Some(holds) if it.op_count() == 1 => self.set(it, 0, holds)?,
                Some(holds) => self.get(it, holds.into()).and_then(|value| self.set(it, 0, value))?,
                None if it.op_count() == 0 => return Err(unknown(it)),
                None if (0..it.op_count().min(2)).any(|operand| width_of(it, operand) == Ok(16)) => self.packed(it)?,
                None => self.arithmetic(it)?,
            },
        }
        Ok(Flow::Next)
    }

    fn string(&mut self, it: &Instruction) -> Result<(), Fault> {
        let count = if it.has_rep_prefix() { std::mem::take(&mut self.general[RCX]) } else { 1 };
        if count > LONGEST_FILL {
            return Err(Fault::Endless);
        }
        let width = width_of(it, 0)?;
        for _ in 0..count {
            let mut value = self.general[RAX].into();
            if it.op1_kind() != OpKind::Register {
                value = self.memory.load(self.general[RSI], width)?;
                self.general[RSI] = self.general[RSI].wrapping_add(width as u64);
            }
            self.memory.store(self.general[RDI], width, value)?;
            self.general[RDI] = self.general[RDI].wrapping_add(width as u64);
        }
        Ok(())
    }

    fn arithmetic(&mut self, it: &Instruction) -> Result<(), Fault> {
        let (width, left, carry) = (width_of(it, 0)?, self.get(it, 0)?, self.flags.carry);
        let right = if it.op_count() > 1 { self.get(it, 1)? } else { 1 };
        let bits = 8 * width as u32;
        let (count, bit) = (right as u32 % bits.max(32), 1 << (right % u64::from(bits)));
        let result = match it.mnemonic() {
            M::Add => self.sum(left, 1, right, false, width),
            M::Adc => self.sum(left, 1, right, carry, width),
            M::Sub | M::Cmp => self.sum(left, -1, right, false, width),
            M::Sbb => self.sum(left, -1, right, carry, width),
            M::Neg => self.sum(0, -1, left, false, width),
            M::Inc | M::Dec => {
                let result = self.sum(left, if it.mnemonic() == M::Inc { 1 } else { -1 }, 1, false, width);
                self.flags.carry = carry;
                result
            }
            M::And | M::Test => self.logic(left & right, width),
            M::Or => self.logic(left | right, width),
            M::Xor => self.logic(left ^ right, width),
            M::Not => !left,
            M::Shl | M::Shr | M::Sar if count == 0 => left,
            M::Shl | M::Shr | M::Sar => {
                let (result, last_out) = match it.mnemonic() {
                    M::Shl => (left << count, (u128::from(left) << count >> bits) as u64),
                    M::Shr => (left >> count, left >> (count - 1)),
                    _ => ((signed(left, width) >> count) as u64, (signed(left, width) >> (count - 1)) as u64),
                };
                self.logic(result, width);
                self.flags.carry = last_out & 1 != 0;
                result
            }
            M::Rol | M::Ror => {
                let right = if it.mnemonic() == M::Ror { count % bits } else { bits - count % bits };
                ((u128::from(left) << bits | u128::from(left)) >> right) as u64
            }
            M::Imul if it.op_count() > 1 => {
                let factor = if it.op_count() == 3 { self.get(it, 2)? } else { left };
                let product = i128::from(signed(factor, width)) * i128::from(signed(right, width));
                self.flags.overflow = product != signed(product as u64, width).into();
                self.flags.carry = self.flags.overflow;
                product as u64
            }
            M::Mul | M::Imul if width >= 4 => {
                let extend = |value: u64| match it.mnemonic() {
                    M::Mul => u128::from(value & mask(width)),
                    _ => signed(value, width) as u128,
                };
                let product = extend(left).wrapping_mul(extend(self.general[RAX]));
                self.set_general(RAX, width, 0, product as u64);
                self.set_general(RDX, width, 0, (product >> bits) as u64);
                return Ok(());
            }
            M::Div | M::Idiv if width >= 4 => {
                let dividend =
                    u128::from(self.general[RDX] & mask(width)) << bits | u128::from(self.general[RAX] & mask(width));
                let (dividend, divisor) = match it.mnemonic() {
                    M::Div => (i128::try_from(dividend).map_err(|_| unknown(it))?, left.into()),
                    _ => ((dividend << (128 - 2 * bits)) as i128 >> (128 - 2 * bits), i128::from(signed(left, width))),
                };
                let quotient = dividend.checked_div(divisor).ok_or_else(|| unknown(it))?;
                self.set_general(RAX, width, 0, quotient as u64);
                self.set_general(RDX, width, 0, (dividend % divisor) as u64);
                return Ok(());
            }
            M::Bt | M::Bts | M::Btr if it.op0_kind() == OpKind::Register || it.op1_kind() != OpKind::Register => {
                self.flags.carry = left & bit != 0;
                if it.mnemonic() == M::Bts { left | bit } else { left & !bit }
            }
            M::Bsf | M::Bsr | M::Tzcnt => {
                self.flags.zero = right == 0;
                match it.mnemonic() {
                    M::Bsr => right.checked_ilog2().map_or(left, u64::from),
                    _ => right.trailing_zeros().min(bits).into(),
                }
            }
            M::Xchg | M::Xadd => {
                let result = if it.mnemonic() == M::Xchg { right } else { self.sum(left, 1, right, false, width) };
                self.set(it, 0, result)?;
                return self.set(it, 1, left);
            }
            M::Cmpxchg => {
                self.sum(self.general[RAX], -1, left, false, width);
                if !self.flags.zero {
                    self.set_general(RAX, width, 0, left);
                    return Ok(());
                }
                right
            }
            _ => return Err(unknown(it)),
        };
        if matches!(it.mnemonic(), M::Cmp | M::Test | M::Bt) { Ok(()) } else { self.set(it, 0, result) }
    }

    /// The SSE instructions with which compilers move pairs of words.
    fn packed(&mut self, it: &Instruction) -> Result<(), Fault> {
        let stores = it.op0_kind() == OpKind::Memory;
        let (left, right) = (if stores { 0 } else { self.wide(it, 0)? }, self.wide(it, 1)?);
        let (low, high) = (|value: u128| value as u64, |value: u128| (value >> 64) as u64);
        let pair = |low: u64, high: u64| u128::from(high) << 64 | u128::from(low);
        let result = match it.mnemonic() {
            M::Movq => low(right).into(),
            M::Movsd if stores || it.op1_kind() == OpKind::Memory => low(right).into(),
            M::Movd => (right as u32).into(),
            M::Pxor | M::Xorps | M::Xorpd => left ^ right,
            M::Movhps if stores => high(right).into(),
            M::Punpcklqdq | M::Movlhps | M::Movhps => pair(low(left), low(right)),
            M::Movlps => pair(low(right), high(left)),
            M::Movhlps => pair(high(right), high(left)),
            M::Punpckhqdq => pair(high(left), high(right)),
            M::Movddup => pair(low(right), low(right)),
            M::Paddq => pair(low(left).wrapping_add(low(right)), high(left).wrapping_add(high(right))),
            M::Pshufd => {
                let lane =
                    |lane: u32| u128::from((right >> (32 * (it.immediate8() >> (2 * lane) & 3))) as u32) << (32 * lane);
                (0..4).map(lane).sum()
            }
            _ => return Err(unknown(it)),
        };
        self.set(it, 0, result)
    }
}
