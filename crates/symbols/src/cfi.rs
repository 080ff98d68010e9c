//! Recovering a caller's registers from call frame information.

use gimli::{
    BaseAddresses, CfaRule, CieOrFde, DebugFrame, EhFrame, EhFrameHdr, EvaluationResult, FrameDescriptionEntry,
    ParsedEhFrameHdr, Register, RegisterRule, UnwindContext, UnwindExpression, UnwindSection, Value,
};
use object::LittleEndian as LE;
use object::read::elf::SectionHeader;
use tospace_target::{Address, Memory, Registers};

use crate::elf::{Elf, Reader};
use crate::{FrameLayout, FrameRegisters, Step};

/// Operations in one expression: a damaged one may loop.
const EXPRESSION_STEPS: u32 = 1000;

/// One section of call frame information. Addresses are the file's own.
pub(crate) struct FrameTable<S> {
    section: S,
    bases: BaseAddresses,
    index: Index,
}

enum Index {
    /// The linker's, in `.eh_frame_hdr`.
    Linked(ParsedEhFrameHdr<Reader>),
    /// Each entry's first address and its offset, sorted.
    Built(Vec<(u64, usize)>),
}

/// What a table says of a frame.
pub(crate) struct Unwound {
    pub step: Step,
    /// The frame is the kernel's, around a signal handler: its caller was interrupted, and may be on another stack.
    pub signal: bool,
}

impl FrameTable<EhFrame<Reader>> {
    pub fn eh_frame(file: &Elf) -> Option<Self> {
        let address = |name| file.section(name).map_or(0, |section| section.sh_addr(LE));
        let bases = BaseAddresses::default()
            .set_eh_frame(address(".eh_frame"))
            .set_eh_frame_hdr(address(".eh_frame_hdr"))
            .set_text(address(".text"))
            .set_got(address(".got"));
        let section = EhFrame::from(file.reader(".eh_frame")?);
        let header = file.reader(".eh_frame_hdr").and_then(|bytes| EhFrameHdr::from(bytes).parse(&bases, 8).ok());
        let linked = header.filter(|header| header.table().is_some()).map(Index::Linked);
        Some(Self { index: linked.unwrap_or_else(|| build_index(&section, &bases)), section, bases })
    }
}

impl FrameTable<DebugFrame<Reader>> {
    pub fn debug_frame(file: &Elf) -> Option<Self> {
        let (section, bases) = (DebugFrame::from(file.reader(".debug_frame")?), BaseAddresses::default());
        Some(Self { index: build_index(&section, &bases), section, bases })
    }
}

fn build_index<S: UnwindSection<Reader>>(section: &S, bases: &BaseAddresses) -> Index {
    let (mut entries, mut index) = (section.entries(bases), Vec::new());
    while let Ok(Some(entry)) = entries.next() {
        if let CieOrFde::Fde(partial) = entry {
            index.extend(partial.parse(S::cie_from_offset).map(|fde| (fde.initial_address(), fde.offset())));
        }
    }
    index.sort_unstable();
    Index::Built(index)
}

impl<S: UnwindSection<Reader>> FrameTable<S> {
    fn entry(&self, site: u64) -> Option<FrameDescriptionEntry<Reader>> {
        let offset = match &self.index {
            Index::Linked(header) => {
                let entry = header.table()?.lookup(site, &self.bases).ok()?.direct().ok()?;
                entry.checked_sub(header.eh_frame_ptr().direct().ok()?)? as usize
            }
            Index::Built(index) => index[..index.partition_point(|&(start, _)| start <= site)].last()?.1,
        };
        let entry = self.section.fde_from_offset(&self.bases, offset.into(), S::cie_from_offset).ok()?;
        entry.contains(site).then_some(entry)
    }

    /// `None` if the table does not cover `site`.
    pub fn unwind(&self, site: u64, callee: &FrameRegisters, memory: &dyn Memory) -> Option<Unwound> {
        let entry = self.entry(site)?;
        let step = self.step(&entry, site, callee, memory).unwrap_or(Step::Unknown);
        Some(Unwound { step, signal: entry.is_signal_trampoline() })
    }

    /// `None` if the table does not cover `site`, the stack ends there, or the frame has no such simple form.
    pub fn layout(&self, site: u64) -> Option<FrameLayout> {
        let (entry, mut context) = (self.entry(site)?, UnwindContext::new());
        let row = entry.unwind_info_for_address(&self.section, &self.bases, &mut context, site).ok()?;
        let &CfaRule::RegisterAndOffset { register, offset } = row.cfa() else { return None };
        let from_frame_pointer = usize::from(register.0) == Registers::FRAME_POINTER;
        let saved_frame_pointer = match row.register(Register(Registers::FRAME_POINTER as u16)) {
            None | Some(RegisterRule::SameValue) => None,
            Some(RegisterRule::Offset(offset @ ..0)) => Some(offset.unsigned_abs()),
            Some(_) => return None,
        };
        let is_plain = row.register(entry.cie().return_address_register()) == Some(RegisterRule::Offset(-8))
            && (from_frame_pointer || usize::from(register.0) == Registers::STACK_POINTER);
        is_plain.then_some(FrameLayout { size: offset.try_into().ok()?, from_frame_pointer, saved_frame_pointer })
    }

    fn step(
        &self,
        entry: &FrameDescriptionEntry<Reader>,
        site: u64,
        callee: &FrameRegisters,
        memory: &dyn Memory,
    ) -> Option<Step> {
        let mut context = UnwindContext::new();
        let row = entry.unwind_info_for_address(&self.section, &self.bases, &mut context, site).ok()?;
        let return_address = entry.cie().return_address_register();
        if row.register(return_address) == Some(RegisterRule::Undefined) {
            return Some(Step::Outermost);
        }
        let evaluate = |expression, cfa| self.evaluate(expression, cfa, entry.cie().encoding(), callee, memory);
        let cfa = match *row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => value(callee, register)?.wrapping_add_signed(offset),
            CfaRule::Expression(expression) => evaluate(expression, None)?,
        };
        let recover = |register: Register| match row.register(register) {
            None if usize::from(register.0) == Registers::STACK_POINTER => Some(cfa),
            None if Registers::CALLEE_SAVED.contains(&register.0.into()) => value(callee, register),
            Some(RegisterRule::SameValue) => value(callee, register),
            Some(RegisterRule::Offset(offset)) => memory.u64(Address(cfa).offset(offset)).ok(),
            Some(RegisterRule::ValOffset(offset)) => Some(cfa.wrapping_add_signed(offset)),
            Some(RegisterRule::Register(other)) => value(callee, other),
            Some(RegisterRule::Expression(place)) => memory.u64(Address(evaluate(place, Some(cfa))?)).ok(),
            Some(RegisterRule::ValExpression(expression)) => evaluate(expression, Some(cfa)),
            Some(RegisterRule::Constant(constant)) => Some(constant),
            None | Some(RegisterRule::Undefined | RegisterRule::Architectural) => None,
        };
        let column = |index| if index == Registers::PC { return_address } else { Register(index as u16) };
        Some(Step::Caller(Box::new(std::array::from_fn(|index| recover(column(index))))))
    }

    fn evaluate(
        &self,
        expression: UnwindExpression<usize>,
        cfa: Option<u64>,
        encoding: gimli::Encoding,
        registers: &FrameRegisters,
        memory: &dyn Memory,
    ) -> Option<u64> {
        let mut evaluation = expression.get(&self.section).ok()?.evaluation(encoding);
        evaluation.set_max_iterations(EXPRESSION_STEPS);
        if let Some(cfa) = cfa {
            evaluation.set_initial_value(cfa);
        }
        let mut state = evaluation.evaluate();
        loop {
            state = match state.ok()? {
                EvaluationResult::Complete => return evaluation.value_result()?.to_u64(u64::MAX).ok(),
                EvaluationResult::RequiresMemory { address, size, .. } => {
                    evaluation.resume_with_memory(Value::Generic(memory.uint(Address(address), size.into()).ok()?))
                }
                EvaluationResult::RequiresRegister { register, .. } => {
                    evaluation.resume_with_register(Value::Generic(value(registers, register)?))
                }
                _ => return None,
            };
        }
    }
}

fn value(registers: &FrameRegisters, register: Register) -> Option<u64> {
    *registers.get(usize::from(register.0))?
}
