//! The syntax of tospace's one expression language. What names and operators mean is up to whoever reads the tree:
//! a VM description compiles it to loads, and a path or a condition is evaluated on objects.

mod lexer;
mod parser;
mod tree;

pub use parser::{NESTING, STEPS, parse};
pub use tree::{Binary, Expression, Unary};
