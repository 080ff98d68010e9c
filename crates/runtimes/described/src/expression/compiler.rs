//! From an expression's syntax tree to its nodes.

use std::cell::Cell;
use std::collections::BTreeMap;

use tospace_expression::{Binary, Expression, NESTING, STEPS, Unary, parse};
use tospace_heap::suggest;
use tospace_target::Address;

use super::typed::Value;
use super::{Local, Node, Program};
use crate::threads::{Code, DEEPEST};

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
    /// Whether pointers have tags. If not, `tag` is a name like any other.
    pub has_tags: bool,
    /// A bit for each local that an expression has used.
    used: Cell<u16>,
}

impl<'a> Compiler<'a> {
    pub fn new(program: Program<'a>, macros: BTreeMap<String, Macro>) -> Self {
        Self { program, macros, header_before: 0, has_tags: false, used: Cell::new(0) }
    }

    /// Also says whether an expression that `read` compiled uses `local`. No outer call learns of that use.
    pub fn noting<T, E>(&self, local: Local, read: impl FnOnce() -> Result<T, E>) -> Result<(T, bool), E> {
        let bit = 1 << local as u16;
        let before = self.used.replace(self.used.get() & !bit) & bit;
        let value = read()?;
        Ok((value, self.used.replace(self.used.get() & !bit | before) & bit != 0))
    }

    pub fn note(&self, local: Local) {
        self.used.set(self.used.get() | 1 << local as u16);
    }

    /// Every copy of a function, by its name or address.
    pub fn function(&self, text: &str) -> Result<Vec<Code>, String> {
        Lowering::new(self, &[]).function(&parse(text)?)?.ok_or_else(|| "expected a function".into())
    }

    pub fn compile(&self, text: &str, scope: Scope<'_>) -> Result<Node, String> {
        self.lower(&parse(text)?, scope)
    }

    pub(super) fn lower(&self, expression: &Expression, scope: Scope<'_>) -> Result<Node, String> {
        Lowering::new(self, scope).number(expression)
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

impl<'a> Lowering<'a> {
    fn new(compiler: &'a Compiler<'a>, scope: Scope<'a>) -> Self {
        Self { compiler, scope, arguments: Vec::new(), depth: 0, steps: 0 }
    }

    fn function(&mut self, expression: &Expression) -> Result<Option<Vec<Code>>, String> {
        let program = &self.compiler.program;
        Ok(match self.value(expression)? {
            Value::Function(name, address) => Some(program.copies(&name, address)?),
            value => self.compiler.number(value)?.constant().and_then(|it| Some(vec![program.code_at(Address(it))?])),
        })
    }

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
                    .try_fold(first, |left, (operator, right)| Ok(Node::binary(*operator, left, self.number(right)?)));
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
            Unary::Negate => Node::binary(Binary::Subtract, Node::Constant(0), self.compiler.number(value)?),
            Unary::Complement => self.compiler.number(value)?.with(Binary::Xor, u64::MAX),
            Unary::Not => self.compiler.number(value)?.with(Binary::Equal, 0),
        }))
    }

    fn name(&mut self, name: &str) -> Result<Value, String> {
        let (program, macros) = (&self.compiler.program, &self.compiler.macros);
        if let Some((_, value)) = self.arguments.iter().find(|(parameter, _)| *parameter == name) {
            let value = value.clone();
            return self.spend(value.weight()).map(|()| value);
        }
        let local = Local::NAMED.into_iter().find(|&(known, _)| known == name).map(|(_, local)| local);
        let is_known = |local: &Local| self.scope.contains(local) && (*local != Local::Tag || self.compiler.has_tags);
        if let Some(local) = local.filter(is_known) {
            self.compiler.note(local);
            return Ok(Value::Number(Node::Local(local)));
        } else if macros.contains_key(name) {
            return self.expand(name, Vec::new());
        }
        let constants = [("false", 0), ("true", 1), ("bias", program.bias())];
        if let Some(&(_, value)) = constants.iter().find(|(known, _)| *known == name) {
            return Ok(Value::Number(Node::Constant(value)));
        }
        let value = program.value(name)?;
        if value.as_ref().is_some_and(Value::is_thread_local) {
            self.compiler.note(Local::ThreadBlock);
        }
        value.ok_or_else(|| match local {
            Some(Local::Tag) if !self.compiler.has_tags => "`tag` needs a `when` in [pointers]".into(),
            Some(Local::Index) => "`i` has no meaning here: it needs a `count` or a `first` beside it".into(),
            Some(_) => format!("`{name}` has no meaning here"),
            None => {
                let locals = Local::NAMED.into_iter().filter(|(_, local)| is_known(local));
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
                if name.starts_with('i') { node.extend_sign(8 * bytes) } else { node }
            }
            ("sizeof", [Expression::Name(name)]) => {
                Node::Constant(compiler.program.layout(compiler.program.type_named(name)?)?.size)
            }
            ("length", [array]) => Node::Constant(compiler.length(self.value(array)?)?),
            ("align", [number, unit]) => {
                let number = self.number(number)?;
                let unit = self.number(unit)?.constant().filter(|unit| unit.is_power_of_two());
                let mask = unit.ok_or("`align` needs a constant power of two")? - 1;
                number.with(Binary::Add, mask).with(Binary::And, !mask)
            }
            ("inside", [function] | [function, _]) | ("entering", [function])
                if self.scope.contains(&Local::Stacks) =>
            {
                let function = self.function(function)?.ok_or_else(|| format!("`{name}` needs a function"))?;
                if name == "entering" {
                    return Ok(Value::Number(Node::Inside(function.iter().map(Code::first_instruction).collect(), 1)));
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
