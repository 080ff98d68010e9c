//! A description's expressions, compiled to loads and arithmetic on 64-bit numbers.

mod compiler;
mod program;
mod template;
mod typed;

pub(super) use compiler::{Compiler, Macro, Scope};
pub(super) use program::Program;
pub(super) use template::Template;
use tospace_expression::Binary;
use tospace_heap::HeapError;
use tospace_target::{Address, PageCache, ReadError, ThreadId};

use crate::threads::{Code, Stacks};

/// A name whose value depends on where the expression is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Local {
    Object,
    Type,
    Size,
    Index,
    Item,
    Slot,
    StackPointer,
    Word,
    Tag,
    /// No name: where the thread at hand has its thread-local variables.
    ThreadBlock,
    /// No name: with it in scope, an expression may ask what the threads are running.
    Stacks,
}

impl Local {
    const NAMED: [(&str, Self); 9] = [
        ("object", Self::Object),
        ("type", Self::Type),
        ("size", Self::Size),
        ("i", Self::Index),
        ("item", Self::Item),
        ("slot", Self::Slot),
        ("sp", Self::StackPointer),
        ("word", Self::Word),
        ("tag", Self::Tag),
    ];
}

/// `None` for a division by zero.
#[inline]
fn apply(operator: Binary, left: u64, right: u64) -> Option<u64> {
    let (signed_left, signed_right, places) = (left as i64, right as i64, right.min(64) as u32);
    Some(match operator {
        Binary::Add => left.wrapping_add(right),
        Binary::Subtract => left.wrapping_sub(right),
        Binary::Multiply => left.wrapping_mul(right),
        Binary::Divide => signed_left.checked_div(signed_right)? as u64,
        Binary::Remainder => signed_left.checked_rem(signed_right)? as u64,
        Binary::And => left & right,
        Binary::Or => left | right,
        Binary::Xor => left ^ right,
        Binary::ShiftLeft => left.unbounded_shl(places),
        Binary::ShiftRight => left.unbounded_shr(places),
        Binary::Equal => (left == right).into(),
        Binary::NotEqual => (left != right).into(),
        Binary::Less => (signed_left < signed_right).into(),
        Binary::NotLess => (signed_left >= signed_right).into(),
        Binary::Greater => (signed_left > signed_right).into(),
        Binary::NotGreater => (signed_left <= signed_right).into(),
        Binary::LogicalAnd => (left != 0 && right != 0).into(),
        Binary::LogicalOr => (left != 0 || right != 0).into(),
    })
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Node {
    Constant(u64),
    Local(Local),
    /// Bytes of the cell at hand, by their offset from its start, and their number.
    Head(usize, usize),
    Load(Box<Node>, usize),
    Binary(Binary, Box<[Node; 2]>),
    /// A condition, and the values if it holds and if it does not.
    Choose(Box<[Node; 3]>),
    /// Whether a thread is running this function, in one of so many innermost frames.
    Inside(Vec<Code>, usize),
}

impl Node {
    /// Folds constants, and keeps a chain of constant offsets as one.
    pub fn binary(operator: Binary, left: Self, right: Self) -> Self {
        match (operator, left, right) {
            // The right side of these is read only if the left does not settle them.
            (Binary::LogicalOr, left, right) => Self::choose(left, Self::Constant(1), right.with(Binary::NotEqual, 0)),
            (Binary::LogicalAnd, left, right) => Self::choose(left, right.with(Binary::NotEqual, 0), Self::Constant(0)),
            (Binary::Subtract, left, Self::Constant(right)) => left.with(Binary::Add, right.wrapping_neg()),
            (_, Self::Constant(left), Self::Constant(right)) if apply(operator, left, right).is_some() => {
                Self::Constant(apply(operator, left, right).unwrap_or_default())
            }
            (Binary::Add, Self::Constant(left), right) => right.with(Binary::Add, left),
            (Binary::Add | Binary::ShiftLeft | Binary::ShiftRight, left, Self::Constant(0)) => left,
            (Binary::Add, Self::Binary(Binary::Add, sum), Self::Constant(more)) if sum[1].constant().is_some() => {
                let [base, offset] = *sum;
                Self::binary(Binary::Add, base, offset.with(Binary::Add, more))
            }
            (_, left, right) => Self::Binary(operator, Box::new([left, right])),
        }
    }

    pub fn with(self, operator: Binary, constant: u64) -> Self {
        Self::binary(operator, self, Self::Constant(constant))
    }

    /// Extends the sign of a number that has so many bits, from 1 to 64.
    fn extend_sign(self, bits: u64) -> Self {
        let sign = 1 << (bits - 1);
        if bits == 64 { self } else { self.with(Binary::Xor, sign).with(Binary::Subtract, sign) }
    }

    fn choose(condition: Self, yes: Self, no: Self) -> Self {
        match condition.constant() {
            Some(0) => no,
            Some(_) => yes,
            None => Self::Choose(Box::new([condition, yes, no])),
        }
    }

    pub fn constant(&self) -> Option<u64> {
        if let Self::Constant(value) = self { Some(*value) } else { None }
    }

    fn children(&self) -> &[Self] {
        match self {
            Self::Load(address, _) => std::slice::from_ref(address),
            Self::Binary(_, sides) => &**sides,
            Self::Choose(parts) => &**parts,
            _ => &[],
        }
    }

    fn weight(&self) -> usize {
        1 + self.children().iter().map(Self::weight).sum::<usize>()
    }

    /// How far into its cell it reads by constant offsets.
    pub fn reach(&self) -> usize {
        match self {
            Self::Head(offset, width) => offset + width,
            _ => self.children().iter().map(Self::reach).max().unwrap_or(0),
        }
    }

    /// The bits of `word` on which the `wanted` bits of its value depend. `None` if they depend on anything else too.
    pub fn word_bits(&self, wanted: u64) -> Option<u64> {
        match self {
            Self::Constant(_) => Some(0),
            Self::Local(Local::Word) => Some(wanted),
            Self::Binary(operator, sides) => match (operator, &**sides) {
                (Binary::And, [other, Self::Constant(mask)] | [Self::Constant(mask), other]) => {
                    other.word_bits(wanted & mask)
                }
                (Binary::ShiftRight, [other, Self::Constant(places @ ..64)]) => other.word_bits(wanted << places),
                (_, [left, right]) => Some(left.word_bits(u64::MAX)? | right.word_bits(u64::MAX)?),
            },
            Self::Choose(parts) => parts.iter().try_fold(0, |bits, part| Some(bits | part.word_bits(u64::MAX)?)),
            _ => None,
        }
    }

    /// Its value, if that depends on `word` alone.
    pub fn of_word(&self, word: u64) -> Option<u64> {
        match self {
            Self::Constant(value) => Some(*value),
            Self::Local(Local::Word) => Some(word),
            Self::Binary(operator, sides) => apply(*operator, sides[0].of_word(word)?, sides[1].of_word(word)?),
            Self::Choose(parts) => parts[if parts[0].of_word(word)? != 0 { 1 } else { 2 }].of_word(word),
            _ => None,
        }
    }

    /// The mask, if this is `word & MASK`.
    pub fn word_mask(&self) -> Option<u64> {
        match self {
            Self::Local(Local::Word) => Some(u64::MAX),
            Self::Binary(Binary::And, sides) => Some(sides[0].word_mask()? & sides[1].constant()?),
            _ => None,
        }
    }

    /// Leaves are settled here, so that most of an expression costs no call.
    #[inline]
    fn value(&self, context: &mut Context<'_, '_>) -> Result<u64, Fault> {
        match *self {
            Self::Constant(value) => Ok(value),
            Self::Head(offset, width) => context.head_bytes(offset, width),
            _ => self.compound(context),
        }
    }

    fn compound(&self, context: &mut Context<'_, '_>) -> Result<u64, Fault> {
        match self {
            Self::Constant(_) | Self::Head(..) => self.value(context),
            Self::Local(local) => {
                if *local == Local::Object {
                    context.reach = usize::MAX;
                }
                Ok(context.locals[*local as usize])
            }
            Self::Load(address, width) => {
                let address = Address(address.value(context)?);
                Ok(context.pages.uint(address, *width)?)
            }
            Self::Binary(operator, sides) => {
                apply(*operator, sides[0].value(context)?, sides[1].value(context)?).ok_or(Fault::Division)
            }
            Self::Choose(parts) => parts[if parts[0].value(context)? != 0 { 1 } else { 2 }].value(context),
            Self::Inside(function, limit) => {
                Ok(context.stacks.is_some_and(|stacks| stacks.runs(function, *limit)).into())
            }
        }
    }
}

/// Why an expression has no value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    Unreadable(ReadError),
    Division,
}

impl From<ReadError> for Fault {
    fn from(error: ReadError) -> Self {
        Self::Unreadable(error)
    }
}

/// A compiled expression, and its line in the description.
#[derive(Clone, Debug)]
pub(super) struct Formula {
    pub node: Node,
    pub line: usize,
}

impl Formula {
    /// For decoders, which meet faults on bytes that are no cell and have no use for a message.
    #[inline]
    pub fn attempt(&self, context: &mut Context<'_, '_>) -> Option<u64> {
        self.node.value(context).ok()
    }

    pub fn number(&self, context: &mut Context<'_, '_>) -> Result<u64, HeapError> {
        self.node.value(context).map_err(|fault| match fault {
            // A null or small pointer is the description's mistake. Any other may be a gap in a core.
            Fault::Unreadable(error) if error.address.0 >= 1 << 16 => error.into(),
            Fault::Unreadable(ReadError { address }) => self.damaged(address, "follows a null pointer"),
            Fault::Division => self.damaged(Address::NULL, "divides by zero"),
        })
    }

    pub fn address(&self, context: &mut Context<'_, '_>) -> Result<Address, HeapError> {
        self.number(context).map(Address)
    }

    pub fn holds(&self, context: &mut Context<'_, '_>) -> Result<bool, HeapError> {
        Ok(self.number(context)? != 0)
    }

    pub fn damaged(&self, address: Address, what: &str) -> HeapError {
        HeapError::Damaged { address, what: format!("line {} of the description {what}", self.line) }
    }
}

/// Hides the lifetime of [`Stacks`].
trait Running {
    fn runs(&self, function: &[Code], limit: usize) -> bool;
}

impl Running for Stacks<'_> {
    fn runs(&self, function: &[Code], limit: usize) -> bool {
        self.inside(function, limit)
    }
}

/// What expressions are evaluated against.
pub(super) struct Context<'a, 'm> {
    pub pages: &'a mut PageCache<'m>,
    stacks: Option<&'a dyn Running>,
    /// The threads that have thread-local variables, each with its block of them.
    pub blocks: &'a [(ThreadId, Address)],
    /// Set by a table that stands for one in each thread.
    pub thread: Option<ThreadId>,
    locals: [u64; Local::Stacks as usize],
    cell: Address,
    head: &'a [u8],
    /// How many of the cell's first bytes the values so far depend on; the maximum if they depend on its address.
    pub reach: usize,
}

impl<'a, 'm> Context<'a, 'm> {
    /// Thread-local variables are those of the first of `blocks`.
    #[inline]
    pub fn new(pages: &'a mut PageCache<'m>, blocks: &'a [(ThreadId, Address)]) -> Self {
        let (stacks, thread, locals, cell, head, reach) = Default::default();
        let mut context = Self { pages, stacks, blocks, thread, locals, cell, head, reach };
        context.set(Local::ThreadBlock, blocks.first().map_or(0, |(_, block)| block.0));
        context
    }

    pub fn with_stacks(self, stacks: &'a Stacks<'_>) -> Self {
        let mut context = Self { stacks: Some(stacks), ..self };
        context.set(Local::StackPointer, stacks.stack_pointer().0);
        context
    }

    /// Turns to an object. `head` is as much of its cell as is already at hand.
    #[inline]
    pub fn look_at(&mut self, object: Address, header_before: u64, head: &'a [u8]) {
        (self.cell, self.head) = (object - header_before, head);
        self.set(Local::Object, object.0);
    }

    #[inline]
    pub fn set(&mut self, local: Local, value: u64) {
        self.locals[local as usize] = value;
    }

    #[inline(always)]
    fn head_bytes(&mut self, offset: usize, width: usize) -> Result<u64, Fault> {
        self.reach = self.reach.max(offset + width);
        match self.head.get(offset..).and_then(<[u8]>::first_chunk) {
            Some(&word) => Ok(u64::from_le_bytes(word) & u64::MAX.unbounded_shr(64 - 8 * width as u32)),
            None => self.bytes_near_end(offset, width),
        }
    }

    #[inline(never)]
    fn bytes_near_end(&mut self, offset: usize, width: usize) -> Result<u64, Fault> {
        match self.head.get(offset..offset + width) {
            Some(bytes) => Ok(bytes.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte))),
            None => Ok(self.pages.uint(self.cell + offset as u64, width)?),
        }
    }
}
