//! A description's expressions, compiled to loads and arithmetic on 64-bit numbers.

mod compiler;
mod program;
mod template;
mod typed;

use std::ops::Range;

pub(super) use compiler::{Compiler, Macro, Scope};
pub(super) use program::Program;
pub(super) use template::Template;
use tospace_heap::HeapError;
use tospace_target::{Address, PageCache, ReadError};

use crate::threads::Stacks;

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
    /// No name: with it in scope, an expression may ask what the threads are running.
    Stacks,
}

impl Local {
    const NAMED: [(&str, Self); 7] = [
        ("object", Self::Object),
        ("type", Self::Type),
        ("size", Self::Size),
        ("i", Self::Index),
        ("item", Self::Item),
        ("slot", Self::Slot),
        ("sp", Self::StackPointer),
    ];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    And,
    Or,
    Xor,
    ShiftLeft,
    ShiftRight,
    /// Extends the sign of a number that has as many bits as the right side says.
    Extend,
    Equal,
    NotEqual,
    Less,
    NotLess,
    Greater,
    NotGreater,
}

impl Operator {
    /// `None` for a division by zero.
    #[inline]
    fn apply(self, left: u64, right: u64) -> Option<u64> {
        let (signed_left, signed_right, places) = (left as i64, right as i64, right.min(64) as u32);
        Some(match self {
            Self::Add => left.wrapping_add(right),
            Self::Subtract => left.wrapping_sub(right),
            Self::Multiply => left.wrapping_mul(right),
            Self::Divide => signed_left.checked_div(signed_right)? as u64,
            Self::Remainder => signed_left.checked_rem(signed_right)? as u64,
            Self::And => left & right,
            Self::Or => left | right,
            Self::Xor => left ^ right,
            Self::ShiftLeft => left.unbounded_shl(places),
            Self::ShiftRight => left.unbounded_shr(places),
            Self::Extend => signed_left.unbounded_shl(64 - places).unbounded_shr(64 - places) as u64,
            Self::Equal => (left == right).into(),
            Self::NotEqual => (left != right).into(),
            Self::Less => (signed_left < signed_right).into(),
            Self::NotLess => (signed_left >= signed_right).into(),
            Self::Greater => (signed_left > signed_right).into(),
            Self::NotGreater => (signed_left <= signed_right).into(),
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Node {
    Constant(u64),
    Local(Local),
    /// Bytes of the cell at hand, by their offset from its start, and their number.
    Head(usize, usize),
    Load(Box<Node>, usize),
    Binary(Operator, Box<[Node; 2]>),
    /// A condition, and the values if it holds and if it does not.
    Choose(Box<[Node; 3]>),
    /// Whether a thread is running this function, in one of so many innermost frames.
    Inside(Range<Address>, usize),
}

impl Node {
    /// Folds constants, and keeps a chain of constant offsets as one.
    pub fn binary(operator: Operator, left: Self, right: Self) -> Self {
        match (operator, left, right) {
            (Operator::Subtract, left, Self::Constant(right)) => left.with(Operator::Add, right.wrapping_neg()),
            (_, Self::Constant(left), Self::Constant(right)) if operator.apply(left, right).is_some() => {
                Self::Constant(operator.apply(left, right).unwrap_or_default())
            }
            (Operator::Add, Self::Constant(left), right) => right.with(Operator::Add, left),
            (Operator::Add | Operator::ShiftLeft | Operator::ShiftRight, left, Self::Constant(0)) => left,
            (Operator::Add, Self::Binary(Operator::Add, sum), Self::Constant(more)) if sum[1].constant().is_some() => {
                let [base, offset] = *sum;
                Self::binary(Operator::Add, base, offset.with(Operator::Add, more))
            }
            (_, left, right) => Self::Binary(operator, Box::new([left, right])),
        }
    }

    pub fn with(self, operator: Operator, constant: u64) -> Self {
        Self::binary(operator, self, Self::Constant(constant))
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
                operator.apply(sides[0].value(context)?, sides[1].value(context)?).ok_or(Fault::Division)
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
    fn runs(&self, function: &Range<Address>, limit: usize) -> bool;
}

impl Running for Stacks<'_> {
    fn runs(&self, function: &Range<Address>, limit: usize) -> bool {
        self.inside(function, limit)
    }
}

/// What expressions are evaluated against.
pub(super) struct Context<'a, 'm> {
    pub pages: &'a mut PageCache<'m>,
    stacks: Option<&'a dyn Running>,
    locals: [u64; Local::NAMED.len()],
    cell: Address,
    head: &'a [u8],
    /// How many of the cell's first bytes the values so far depend on; the maximum if they depend on its address.
    pub reach: usize,
}

impl<'a, 'm> Context<'a, 'm> {
    pub fn new(pages: &'a mut PageCache<'m>) -> Self {
        Self { pages, stacks: None, locals: Default::default(), cell: Address::NULL, head: &[], reach: 0 }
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

    #[inline]
    fn head_bytes(&mut self, offset: usize, width: usize) -> Result<u64, Fault> {
        self.reach = self.reach.max(offset + width);
        match self.head.get(offset..offset + width) {
            Some(bytes) => Ok(little_endian(bytes)),
            None => Ok(self.pages.uint(self.cell + offset as u64, width)?),
        }
    }
}

/// The number in at most 8 bytes.
#[inline]
fn little_endian(bytes: &[u8]) -> u64 {
    match *bytes {
        [a, b, c, d, e, f, g, h] => u64::from_le_bytes([a, b, c, d, e, f, g, h]),
        [a, b, c, d] => u32::from_le_bytes([a, b, c, d]).into(),
        _ => bytes.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)),
    }
}
