//! From an expression's syntax tree to its nodes.

use std::collections::BTreeMap;

use tospace_expression::{Binary, Expression, NESTING, STEPS, Unary, parse};
use tospace_heap::suggest;
use tospace_target::Address;

use super::typed::Value;
use super::{Local, Node, Operator, Program};
use crate::threads::DEEPEST;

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
        self.lower(&parse(text)?, scope)
    }

    pub(super) fn lower(&self, expression: &Expression, scope: Scope<'_>) -> Result<Node, String> {
        Lowering { compiler: self, scope, arguments: Vec::new(), depth: 0, steps: 0 }.number(expression)
    }
}

struct Lowering<'a> {
    compiler: &'a Compiler<'a>,
    scope: Scope<'a>,
    /// The arguments of the definition that is being written out.
    arguments: Vec<(&'a str, Value)>,
    /// Of definitions within each other.
    depth: usize,
    /// With the definitions written out. Their limit bounds all recursion too.
    steps: usize,
}

fn join(operator: Binary, left: Node, right: Node) -> Node {
    let operator = match operator {
        Binary::LogicalOr => return Node::choose(left, Node::Constant(1), right.with(Operator::NotEqual, 0)),
        Binary::LogicalAnd => return Node::choose(left, right.with(Operator::NotEqual, 0), Node::Constant(0)),
        Binary::Equal => Operator::Equal,
        Binary::NotEqual => Operator::NotEqual,
        Binary::Less => Operator::Less,
        Binary::NotLess => Operator::NotLess,
        Binary::Greater => Operator::Greater,
        Binary::NotGreater => Operator::NotGreater,
        Binary::Or => Operator::Or,
        Binary::Xor => Operator::Xor,
        Binary::And => Operator::And,
        Binary::ShiftLeft => Operator::ShiftLeft,
        Binary::ShiftRight => Operator::ShiftRight,
        Binary::Add => Operator::Add,
        Binary::Subtract => Operator::Subtract,
        Binary::Multiply => Operator::Multiply,
        Binary::Divide => Operator::Divide,
        Binary::Remainder => Operator::Remainder,
    };
    Node::binary(operator, left, right)
}

impl Lowering<'_> {
    fn number(&mut self, expression: &Expression) -> Result<Node, String> {
        let value = self.value(expression)?;
        self.compiler.number(value)
    }

    fn spend(&mut self, steps: usize) -> Result<(), String> {
        self.steps += steps;
        (self.steps <= STEPS).then_some(()).ok_or_else(|| format!("the expression has more than {STEPS} steps"))
    }

    fn value(&mut self, expression: &Expression) -> Result<Value, String> {
        // These have a step in each of their operands.
        self.spend(
            (!matches!(expression, Expression::Binary(..) | Expression::Choose(_) | Expression::Index(_))).into(),
        )?;
        let compiler = self.compiler;
        match expression {
            Expression::Integer(number) => Ok(Value::Number(Node::Constant(*number))),
            Expression::Float(_) | Expression::Text(_) => Err("a description has only whole numbers".into()),
            Expression::Name(name) => self.name(name),
            Expression::Member(owner, name) => compiler.member(self.value(owner)?, name),
            Expression::Index(parts) => {
                let index = self.number(&parts[1])?;
                compiler.element(self.value(&parts[0])?, index)
            }
            Expression::Call(name, arguments) => self.call(name, arguments),
            Expression::Cast(address, name) => {
                Ok(Value::cast(self.number(address)?, compiler.program.type_named(name)?))
            }
            Expression::Unary(operator, operand) => self.unary(*operator, operand),
            Expression::Binary(first, rest) => {
                let first = self.number(first)?;
                let joined = rest
                    .iter()
                    .try_fold(first, |left, (operator, right)| Ok(join(*operator, left, self.number(right)?)));
                joined.map(Value::Number)
            }
            Expression::Choose(parts) => Ok(Value::Number(Node::choose(
                self.number(&parts[0])?,
                self.number(&parts[1])?,
                self.number(&parts[2])?,
            ))),
        }
    }

    fn unary(&mut self, operator: Unary, operand: &Expression) -> Result<Value, String> {
        let value = self.value(operand)?;
        Ok(Value::Number(match operator {
            Unary::Dereference => return self.compiler.element(value, Node::Constant(0)),
            Unary::AddressOf => value.address()?,
            Unary::Negate => Node::binary(Operator::Subtract, Node::Constant(0), self.compiler.number(value)?),
            Unary::Complement => self.compiler.number(value)?.with(Operator::Xor, u64::MAX),
            Unary::Not => self.compiler.number(value)?.with(Operator::Equal, 0),
        }))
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

    fn call(&mut self, name: &str, arguments: &[Expression]) -> Result<Value, String> {
        let compiler = self.compiler;
        Ok(Value::Number(match (name, arguments) {
            _ if compiler.macros.contains_key(name) => {
                let arguments = arguments.iter().map(|argument| self.value(argument)).collect::<Result<_, _>>()?;
                return self.expand(name, arguments);
            }
            (_, [address]) if LOADS.contains(&name) => {
                let bytes = name[1..].parse().unwrap_or(64) / 8;
                let node = compiler.load(self.number(address)?, bytes);
                if name.starts_with('i') { node.with(Operator::Extend, 8 * bytes) } else { node }
            }
            ("sizeof", [Expression::Name(name)]) => {
                Node::Constant(compiler.program.layout(compiler.program.type_named(name)?)?.size)
            }
            ("length", [array]) => Node::Constant(compiler.length(self.value(array)?)?),
            ("align", [number, unit]) => {
                let number = self.number(number)?;
                let unit = self.number(unit)?.constant().filter(|unit| unit.is_power_of_two());
                let mask = unit.ok_or("`align` needs a constant power of two")? - 1;
                number.with(Operator::Add, mask).with(Operator::And, !mask)
            }
            ("inside", [function] | [function, _]) | ("entering", [function])
                if self.scope.contains(&Local::Stacks) =>
            {
                let function =
                    self.number(function)?.constant().and_then(|it| compiler.program.function_at(Address(it)));
                let function = function.ok_or_else(|| format!("`{name}` needs a function"))?;
                if name == "entering" {
                    return Ok(Value::Number(Node::Inside(function.start..function.start + 1, 1)));
                }
                let limit = if let [_, limit] = arguments { self.number(limit)?.constant() } else { Some(u64::MAX) };
                let limit = limit.ok_or("the number of frames must be a constant")?.min(DEEPEST as u64);
                Node::Inside(function, limit as usize)
            }
            ("inside" | "entering", _) if !self.scope.contains(&Local::Stacks) => {
                return Err(format!("`{name}` may be used only in [collector], [startup], [[space]] and [[root]]"));
            }
            _ if LOADS.contains(&name) || FUNCTIONS.contains(&name) => {
                return Err(format!("`{name}` does not take these arguments"));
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
        if self.depth == NESTING {
            return Err(format!("the expression nests more than {NESTING} deep, or a definition uses itself"));
        }
        let arguments = parameters.iter().map(String::as_str).zip(arguments).collect();
        let mut inner = Self { arguments, depth: self.depth + 1, ..*self };
        let value = parse(body).and_then(|body| inner.value(&body));
        self.steps = inner.steps;
        // The innermost definition is the one to look at.
        value.map_err(|why| if why.starts_with("in `") { why } else { format!("in `{name}` on line {line}: {why}") })
    }
}
