//! From an expression's text to its nodes, in one pass.

use std::collections::BTreeMap;

use tospace_heap::suggest;
use tospace_target::Address;

use super::lexer::{self, Lexer};
use super::typed::Value;
use super::{Local, Node, Operator, Program};
use crate::threads::DEEPEST;

/// The most steps that one expression may have, with its definitions written out. It bounds all recursion too.
const STEPS: usize = 1000;
const NESTING: usize = 40;

/// Loosest first, and as in Rust: `a & 1 == 0` compares `a & 1`.
const LEVELS: [&[(&str, Operator)]; 7] = {
    use Operator::*;
    [
        &[("==", Equal), ("!=", NotEqual), ("<", Less), (">=", NotLess), (">", Greater), ("<=", NotGreater)],
        &[("|", Or)],
        &[("^", Xor)],
        &[("&", And)],
        &[("<<", ShiftLeft), (">>", ShiftRight)],
        &[("+", Add), ("-", Subtract)],
        &[("*", Multiply), ("/", Divide), ("%", Remainder)],
    ]
};

const LOADS: [&str; 8] = ["u8", "u16", "u32", "u64", "i8", "i16", "i32", "i64"];
const FUNCTIONS: [&str; 5] = ["align", "entering", "inside", "length", "sizeof"];

/// The locals that an expression may name.
pub(crate) type Scope<'a> = &'a [Local];

/// An entry of `[define]`.
pub(crate) struct Macro {
    pub parameters: Vec<String>,
    pub body: String,
    pub line: usize,
}

pub(crate) struct Compiler<'a> {
    pub program: Program<'a>,
    pub macros: BTreeMap<String, Macro>,
    pub header_before: u64,
}

impl Compiler<'_> {
    pub fn compile(&self, text: &str, scope: Scope<'_>) -> Result<Node, String> {
        let mut parser = Parser::new(self, text, scope);
        let node = parser.number()?;
        parser.lexer.finish().map(|()| node)
    }
}

pub(super) struct Parser<'a> {
    compiler: &'a Compiler<'a>,
    pub lexer: Lexer<'a>,
    scope: Scope<'a>,
    /// The arguments of the definition that is being written out.
    arguments: Vec<(&'a str, Value)>,
    depth: usize,
    steps: usize,
}

impl<'a> Parser<'a> {
    pub fn new(compiler: &'a Compiler<'a>, text: &'a str, scope: Scope<'a>) -> Self {
        Self { compiler, lexer: Lexer { rest: text }, scope, arguments: Vec::new(), depth: 0, steps: 0 }
    }

    pub fn number(&mut self) -> Result<Node, String> {
        let value = self.expression()?;
        self.compiler.number(value)
    }

    fn spend(&mut self, steps: usize) -> Result<(), String> {
        self.steps += steps;
        (self.steps <= STEPS).then_some(()).ok_or_else(|| format!("the expression has more than {STEPS} steps"))
    }

    fn nested(&mut self, parse: fn(&mut Self) -> Result<Value, String>) -> Result<Value, String> {
        if self.depth == NESTING {
            return Err(format!("the expression nests more than {NESTING} deep, or a definition uses itself"));
        }
        self.depth += 1;
        let value = parse(self);
        self.depth -= 1;
        value
    }

    fn expression(&mut self) -> Result<Value, String> {
        self.nested(|this| {
            let value = this.logical("||")?;
            if !this.lexer.eat("?") {
                return Ok(value);
            }
            let (condition, yes) = (this.compiler.number(value)?, this.number()?);
            this.lexer.expect(":")?;
            Ok(Value::Number(Node::choose(condition, yes, this.number()?)))
        })
    }

    fn logical(&mut self, mark: &str) -> Result<Value, String> {
        let side = |this: &mut Self| if mark == "||" { this.logical("&&") } else { this.binary(0) };
        let mut value = side(self)?;
        while self.lexer.eat(mark) {
            let left = self.compiler.number(value)?;
            let right = self.compiler.number(side(self)?)?.with(Operator::NotEqual, 0);
            value = Value::Number(match mark {
                "||" => Node::choose(left, Node::Constant(1), right),
                _ => Node::choose(left, right, Node::Constant(0)),
            });
        }
        Ok(value)
    }

    /// Operands joined by operators of `loosest` or a tighter level.
    fn binary(&mut self, loosest: usize) -> Result<Value, String> {
        let mut value = self.unary()?;
        while self.lexer.eat_word("as") {
            self.spend(1)?;
            value = Value::cast(self.compiler.number(value)?, self.type_name()?);
        }
        loop {
            let next = self.lexer.mark();
            let mut operators =
                (loosest..LEVELS.len()).flat_map(|level| LEVELS[level].iter().map(move |it| (level, it)));
            let Some((level, &(mark, operator))) = operators.find(|(_, (mark, _))| Some(*mark) == next) else {
                return Ok(value);
            };
            self.lexer.eat(mark);
            let (left, right) = (self.compiler.number(value)?, self.binary(level + 1)?);
            value = Value::Number(Node::binary(operator, left, self.compiler.number(right)?));
        }
    }

    fn unary(&mut self) -> Result<Value, String> {
        self.spend(1)?;
        let Some(mark) = ["-", "~", "!", "&", "*"].into_iter().find(|mark| self.lexer.eat(mark)) else {
            return self.postfix();
        };
        let value = self.nested(Self::unary)?;
        Ok(Value::Number(match mark {
            "*" => return self.compiler.element(value, Node::Constant(0)),
            "&" => value.address()?,
            "-" => Node::binary(Operator::Subtract, Node::Constant(0), self.compiler.number(value)?),
            "~" => self.compiler.number(value)?.with(Operator::Xor, u64::MAX),
            _ => self.compiler.number(value)?.with(Operator::Equal, 0),
        }))
    }

    fn postfix(&mut self) -> Result<Value, String> {
        let mut value = self.atom()?;
        loop {
            if self.lexer.eat(".") || self.lexer.eat("->") {
                self.spend(1)?;
                let name = self.lexer.word().ok_or_else(|| self.lexer.expected("a member's name"))?;
                value = self.compiler.member(value, name)?;
            } else if self.lexer.eat("[") {
                value = self.compiler.element(value, self.number()?)?;
                self.lexer.expect("]")?;
            } else {
                return Ok(value);
            }
        }
    }

    fn atom(&mut self) -> Result<Value, String> {
        let value = if self.lexer.eat("(") {
            self.expression()?
        } else {
            let word = self.lexer.word().ok_or_else(|| self.lexer.expected("a name or a number"))?;
            if word.starts_with(|c: char| c.is_ascii_digit()) {
                return Ok(Value::Number(Node::Constant(lexer::number(word)?)));
            } else if !self.lexer.eat("(") {
                return self.name(word);
            }
            self.call(word)?
        };
        self.lexer.expect(")").map(|()| value)
    }

    fn type_name(&mut self) -> Result<tospace_symbols::TypeRef, String> {
        let _ = self.lexer.eat_word("struct") || self.lexer.eat_word("union");
        self.compiler.program.type_named(self.lexer.word().ok_or_else(|| self.lexer.expected("a type's name"))?)
    }

    fn name(&mut self, name: &str) -> Result<Value, String> {
        let (program, macros) = (&self.compiler.program, &self.compiler.macros);
        if let Some((_, value)) = self.arguments.iter().find(|(parameter, _)| *parameter == name) {
            let value = value.clone();
            return self.spend(value.weight()).map(|()| value);
        }
        let local = Local::NAMED.into_iter().find(|&(known, _)| known == name).map(|(_, local)| local);
        if let Some(local) = local.filter(|local| self.scope.contains(local)) {
            return Ok(Value::Number(Node::Local(local)));
        } else if macros.contains_key(name) {
            return self.expand(name, Vec::new());
        }
        let constants = [("false", 0), ("true", 1), ("bias", program.bias())];
        if let Some(&(_, value)) = constants.iter().find(|(known, _)| *known == name) {
            return Ok(Value::Number(Node::Constant(value)));
        }
        program.value(name)?.ok_or_else(|| match local {
            Some(Local::Index) => "`i` has no meaning here: it needs a `count` or a `first` beside it".into(),
            Some(_) => format!("`{name}` has no meaning here"),
            None => {
                let locals = Local::NAMED.into_iter().filter(|(_, local)| self.scope.contains(local));
                let own = macros.keys().map(String::as_str).chain(locals.map(|(name, _)| name));
                program.unknown("name", name, &own.collect::<Vec<_>>())
            }
        })
    }

    /// Reads up to the closing parenthesis.
    fn call(&mut self, name: &str) -> Result<Value, String> {
        let compiler = self.compiler;
        Ok(Value::Number(match name {
            _ if compiler.macros.contains_key(name) => {
                let mut arguments = vec![self.expression()?];
                while self.lexer.eat(",") {
                    arguments.push(self.expression()?);
                }
                return self.expand(name, arguments);
            }
            _ if LOADS.contains(&name) => {
                let bits = lexer::number(&name[1..])?;
                let node = compiler.load(self.number()?, bits / 8);
                if name.starts_with('i') { node.with(Operator::Extend, bits) } else { node }
            }
            "sizeof" => Node::Constant(compiler.program.layout(self.type_name()?)?.size),
            "length" => Node::Constant(compiler.length(self.expression()?)?),
            "align" => {
                let number = self.number()?;
                self.lexer.expect(",")?;
                let unit = self.number()?.constant().filter(|unit| unit.is_power_of_two());
                let mask = unit.ok_or("`align` needs a constant power of two")? - 1;
                number.with(Operator::Add, mask).with(Operator::And, !mask)
            }
            "inside" | "entering" if self.scope.contains(&Local::Stacks) => {
                let function = self.number()?.constant().and_then(|it| compiler.program.function_at(Address(it)));
                let function = function.ok_or_else(|| format!("`{name}` needs a function"))?;
                if name == "entering" {
                    return Ok(Value::Number(Node::Inside(function.start..function.start + 1, 1)));
                }
                let limit = if self.lexer.eat(",") { self.number()?.constant() } else { Some(u64::MAX) };
                let limit = limit.ok_or("the number of frames must be a constant")?.min(DEEPEST as u64);
                Node::Inside(function, limit as usize)
            }
            "inside" | "entering" => {
                return Err(format!("`{name}` may be used only in [collector], [startup], [[space]] and [[root]]"));
            }
            _ => {
                let known = || LOADS.into_iter().chain(FUNCTIONS).chain(compiler.macros.keys().map(String::as_str));
                let all = || format!("there are {}", known().collect::<Vec<_>>().join(", "));
                return Err(format!("there is no function `{name}`: {}", suggest(name, known()).unwrap_or_else(all)));
            }
        }))
    }

    fn expand(&mut self, name: &str, arguments: Vec<Value>) -> Result<Value, String> {
        let Macro { parameters, body, line } = &self.compiler.macros[name];
        if parameters.len() != arguments.len() {
            return Err(format!("`{name}` is defined on line {line} with {} parameters", parameters.len()));
        }
        let arguments = parameters.iter().map(String::as_str).zip(arguments).collect();
        let mut inner = Self { lexer: Lexer { rest: body }, arguments, ..*self };
        let value = inner.expression().and_then(|value| inner.lexer.finish().map(|()| value));
        self.steps = inner.steps;
        // The innermost definition is the one to look at.
        value.map_err(|why| if why.starts_with("in `") { why } else { format!("in `{name}` on line {line}: {why}") })
    }
}
