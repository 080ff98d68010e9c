//! The syntax tree.

#[derive(Clone, Debug, PartialEq)]
pub enum Expression {
    Integer(u64),
    Float(f64),
    Text(String),
    Name(String),
    /// `a.b` or `a->b`.
    Member(Box<Self>, String),
    /// `a[b]`.
    Index(Box<[Self; 2]>),
    /// It has at least one argument.
    Call(String, Vec<Self>),
    /// `a as TYPE`.
    Cast(Box<Self>, String),
    Unary(Unary, Box<Self>),
    /// Operators to apply from left to right, each with its right side. A long run of them makes the tree no deeper.
    Binary(Box<Self>, Vec<(Binary, Self)>),
    /// `a ? b : c`.
    Choose(Box<[Self; 3]>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unary {
    Negate,
    Complement,
    Not,
    AddressOf,
    Dereference,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binary {
    LogicalOr,
    LogicalAnd,
    Equal,
    NotEqual,
    Less,
    NotLess,
    Greater,
    NotGreater,
    Or,
    Xor,
    And,
    ShiftLeft,
    ShiftRight,
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

impl Expression {
    /// What a chain of members and subscripts starts from.
    pub fn start(&self) -> &Self {
        let mut start = self;
        loop {
            start = match start {
                Self::Member(owner, _) => owner,
                Self::Index(parts) => &parts[0],
                _ => return start,
            };
        }
    }
}
