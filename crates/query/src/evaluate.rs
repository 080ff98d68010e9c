//! The value of an expression on a heap.

use std::cmp::Ordering;

use tospace_expression::{Binary, Expression, parse};
use tospace_heap::{CollectionKind, HeapError, HeapView, Located, Object, StartTable, TypeKind, Value, suggest};
use tospace_job::Job;
use tospace_protocol::{Address, Completeness, Error, ErrorKind, Evaluated, Found};

use crate::Contents;
use crate::names::{Globals, dotted};
use crate::operators::{self, compare, is_true, spell};

/// Characters of a string that are compared or searched.
const LONGEST_TEXT: usize = 1 << 24;
const FUNCTIONS: [&str; 5] = ["contains", "ends_with", "length", "starts_with", "type"];
const NULL: Value = Value::Pointer(None);

type Result<T, E = Error> = std::result::Result<T, E>;

fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidParams, message)
}

pub fn parsed(text: &str) -> Result<Expression> {
    parse(text).map_err(|why| invalid(format!("in `{:.100}`: {why}", text.trim())))
}

/// The value of a path or any other expression. `given` has the addresses of names such as `$1`.
pub fn evaluate(
    view: &dyn HeapView,
    starts: &StartTable,
    text: &str,
    given: &[(String, Address)],
    job: &Job,
) -> Result<Evaluated> {
    let contents = Contents::new(view);
    let (value, completeness) = value_of(&contents, starts, text, given, job)?;
    Ok(Evaluated { value: contents.describe(text.trim().into(), value), completeness })
}

fn value_of(
    contents: &Contents<'_>,
    starts: &StartTable,
    text: &str,
    given: &[(String, Address)],
    job: &Job,
) -> Result<(Value, Completeness)> {
    let mut globals = Globals::default();
    given.iter().try_for_each(|(name, address)| globals.add_root(name, &[*address]))?;
    // The name of a root need not be an expression.
    let expression = parsed(text).or_else(|error| {
        let is_root = contents.view.roots()?.roots.iter().any(|root| *root.name == *text.trim());
        if is_root { Ok(Expression::Name(text.trim().into())) } else { Err(error) }
    })?;
    globals.add_statics(contents, &expression)?;
    let completeness = contents.view.completeness().and(globals.add_roots(contents, starts, &expression, job)?);
    let evaluator = Evaluator { contents, globals: &globals, starts: Some(starts), this: None, job };
    Ok((evaluator.value(&expression)?, completeness))
}

/// The objects that the roots of one name hold, or else the object at the end of a path.
pub fn find_root(view: &dyn HeapView, starts: &StartTable, path: &str, job: &Job) -> Result<Found> {
    match tospace_heap::find_root(view, starts, path, job) {
        Err(HeapError::UnknownRoot(_)) if parse(path).is_ok() => {}
        outcome => return Ok(outcome?),
    }
    match value_of(&Contents::new(view), starts, path, &[], job)? {
        (Value::Pointer(Some(address)), completeness) => Ok(Found::at(vec![address], completeness)),
        (value, _) => {
            Err(Error::new(ErrorKind::NoObject, format!("{} is {}, not an object", path.trim(), spell(&value))))
        }
    }
}

pub struct Evaluator<'a> {
    pub contents: &'a Contents<'a>,
    pub globals: &'a Globals,
    /// To vet an address that was typed. Without it none can be followed.
    pub starts: Option<&'a StartTable>,
    /// The object whose fields are named. With one, a path through null or a missing entry is null, and no error.
    pub this: Option<Object>,
    pub job: &'a Job,
}

impl Evaluator<'_> {
    pub fn value(&self, expression: &Expression) -> Result<Value> {
        match expression {
            Expression::Integer(number) => Ok(Value::Integer((*number).into())),
            Expression::Float(number) => Ok(Value::Float(*number)),
            Expression::Text(text) => Ok(Value::Text(text.clone())),
            Expression::Name(name) => self.name(name),
            Expression::Member(owner, name) => {
                let is_global = !self.globals.values.is_empty();
                match is_global.then(|| self.globals.values.get(&dotted(expression)?)).flatten() {
                    Some(value) => Ok(value.clone()),
                    None => self.on_object(owner, |object| self.member(object, name)),
                }
            }
            Expression::Index(parts) => {
                let key = self.value(&parts[1])?;
                self.on_object(&parts[0], |object| self.subscript(object, key))
            }
            Expression::Call(name, arguments) => self.call(name, arguments),
            Expression::Cast(..) => Err(invalid("`as` has a meaning only in a VM description")),
            Expression::Unary(operator, operand) => {
                let value = self.scalar(self.value(operand)?)?;
                operators::unary(*operator, &value)
                    .ok_or_else(|| invalid(format!("the operator does not suit {}", spell(&value))))
            }
            Expression::Binary(first, rest) => {
                rest.iter().try_fold(self.value(first)?, |left, (operator, right)| self.binary(*operator, left, right))
            }
            Expression::Choose(parts) => self.value(&parts[if self.holds(&parts[0])? { 1 } else { 2 }]),
        }
    }

    pub fn holds(&self, condition: &Expression) -> Result<bool> {
        Ok(is_true(&self.scalar(self.value(condition)?)?))
    }

    fn binary(&self, operator: Binary, left: Value, right: &Expression) -> Result<Value> {
        let (is_boxed, left) = (left.target().is_some(), self.scalar(left)?);
        match (operator, is_true(&left)) {
            (Binary::LogicalOr, true) => return Ok(Value::Bool(true)),
            (Binary::LogicalAnd, false) => return Ok(Value::Bool(false)),
            _ => {}
        }
        let right = self.value(right)?;
        let (is_boxed, right) = (is_boxed || right.target().is_some(), self.scalar(right)?);
        match (operators::binary(operator, &left, &right), operator) {
            (Some(value), _) => Ok(value),
            // A field that may hold any object holds another kind here.
            (None, Binary::Equal | Binary::NotEqual) if is_boxed => Ok(Value::Bool(operator == Binary::NotEqual)),
            _ => Err(invalid(format!("the operator does not suit {} and {}", spell(&left), spell(&right)))),
        }
    }

    fn name(&self, name: &str) -> Result<Value> {
        match (name, self.globals.values.get(name), &self.this) {
            ("null", ..) => Ok(NULL),
            ("true" | "false", ..) => Ok(Value::Bool(name == "true")),
            (_, Some(value), _) => Ok(value.clone()),
            ("this", _, Some(this)) => Ok(Value::Pointer(Some(this.address))),
            (.., Some(this)) => self.member(this, name),
            _ => Err(Error::new(ErrorKind::UnknownField, format!("there is no root named {name:?}"))),
        }
    }

    /// What a box, a string or a constant stands for. Any other value is itself.
    fn scalar(&self, value: Value) -> Result<Value> {
        let object = value.target().and_then(|pointer| self.contents.libraries.object_at(pointer));
        let scalar = object.map(|object| self.contents.libraries.scalar(&object, LONGEST_TEXT)).transpose()?;
        Ok(scalar.flatten().unwrap_or(value))
    }

    /// Null where a condition is tested, and else an error.
    fn absent(&self, why: impl FnOnce() -> String) -> Result<Value> {
        if self.this.is_some() { Ok(NULL) } else { Err(Error::new(ErrorKind::NoObject, why())) }
    }

    fn on_object(&self, expression: &Expression, read: impl FnOnce(&Object) -> Result<Value>) -> Result<Value> {
        let name = || match expression {
            Expression::Name(name) | Expression::Member(_, name) => format!("`{name}`"),
            _ => "a step of the path".into(),
        };
        let (address, object) = match (self.value(expression)?, expression) {
            (Value::Pointer(None), _) => return self.absent(|| format!("{} is null", name())),
            (Value::Pointer(Some(address)), _) => (address, self.contents.libraries.object_at(address)),
            (_, Expression::Integer(number)) => (Address(*number), None),
            (value, _) => return Err(invalid(format!("{} is {}, not an object", name(), spell(&value)))),
        };
        let located =
            self.starts.filter(|_| object.is_none()).map(|it| it.locate(self.contents.view, &[address], self.job));
        match (object, located.transpose()?.as_deref()) {
            (Some(ref object), _) | (_, Some(&[Located::Object { ref object, .. }])) => read(object),
            _ => Err(HeapError::NoObject(address).into()),
        }
    }

    fn type_name(&self, object: &Object) -> String {
        self.contents.view.types().name(object.type_id).to_string()
    }

    fn member(&self, object: &Object, name: &str) -> Result<Value> {
        if let Some(value) = self.contents.libraries.field(object, name)? {
            return Ok(value);
        }
        let names = self.contents.field_names(object);
        let advice = suggest(name, names.iter().map(String::as_str)).unwrap_or_else(|| match names.is_empty() {
            true => "it has none".into(),
            false => format!("it has {}", names[..names.len().min(20)].join(", ")),
        });
        Err(Error::new(ErrorKind::UnknownField, format!("{} has no field `{name}`: {advice}", self.type_name(object))))
    }

    fn is_map(&self, object: &Object) -> bool {
        let kind = self.contents.libraries.kind(object.type_id);
        matches!(kind, TypeKind::Collection(CollectionKind::Map) | TypeKind::ThreadLocalMap)
    }

    /// The value of each entry whose key, or whose value if it has no key, equals `wanted`: the first two.
    fn matches(&self, collection: &Object, wanted: Value) -> Result<Vec<Value>> {
        let (scalar, mut found) = (self.scalar(wanted.clone())?, Vec::new());
        let equal = |one: &Value, other: &Value| compare(one, other) == Some(Some(Ordering::Equal));
        self.contents.find_entry(collection, self.job, |_, entry| {
            let key = entry.key.unwrap_or_else(|| entry.value.clone());
            if equal(&key, &wanted) || self.scalar(key).is_ok_and(|key| equal(&key, &scalar)) {
                found.push(entry.value);
            }
            (found.len() > 1).then_some(())
        })?;
        Ok(found)
    }

    fn subscript(&self, object: &Object, key: Value) -> Result<Value> {
        let length = self.contents.libraries.size(object)?.map(|size| size.length);
        // Where only a layout tells a map, a number is always the index of a field.
        let untyped = self.contents.untyped.as_ref().filter(|_| !matches!(key, Value::Integer(_)));
        let is_untyped_map =
            untyped.and_then(|it| it.laid_out_as(object)).is_some_and(|it| it.kind == CollectionKind::Map);
        if is_untyped_map || self.is_map(object) && length.is_some() {
            let mut found = self.matches(object, key.clone())?;
            return match (found.pop(), found.is_empty()) {
                (Some(value), true) => Ok(value),
                (Some(_), false) => {
                    Err(invalid(format!("several keys read as {}: give the key's address", spell(&key))))
                }
                (None, _) => self.absent(|| format!("the {} has no key {}", self.type_name(object), spell(&key))),
            };
        }
        let Value::Integer(number) = self.scalar(key.clone())? else {
            return Err(invalid(format!(
                "{} is no map: its subscript must be a number, not {}",
                self.type_name(object),
                spell(&key)
            )));
        };
        let element = match (u64::try_from(number), length) {
            (Ok(index), Some(_)) => {
                self.contents.find_entry(object, self.job, |at, it| (at == index).then_some(it.value))?
            }
            (Ok(index), None) => self.contents.element(object, index)?,
            (Err(_), _) => None,
        };
        element.map_or_else(|| self.absent(|| format!("the {} has no element {number}", self.type_name(object))), Ok)
    }

    fn length(&self, object: &Object) -> Result<Value> {
        let libraries = &self.contents.libraries;
        let length = match (libraries.size(object)?, libraries.kind(object.type_id)) {
            (Some(size), _) => size.length,
            (_, TypeKind::ObjectArray | TypeKind::PrimitiveArray) => self.contents.view.fields(object, 0..0)?.1,
            _ => match libraries.scalar(object, LONGEST_TEXT)? {
                Some(Value::Text(text)) => text.chars().count() as u64,
                _ => self.contents.view.fields(object, 0..0)?.1 - self.contents.field_names(object).len() as u64,
            },
        };
        Ok(Value::Integer(length.into()))
    }

    fn call(&self, name: &str, arguments: &[Expression]) -> Result<Value> {
        match (name, arguments) {
            ("length", [owner]) => self.on_object(owner, |object| self.length(object)),
            ("type", [owner]) => self.on_object(owner, |object| Ok(Value::Text(self.type_name(object)))),
            ("contains" | "starts_with" | "ends_with", [owner, part]) => self.on_object(owner, |object| {
                let (libraries, part) = (&self.contents.libraries, self.value(part)?);
                if name == "contains" && libraries.size(object)?.is_some() {
                    return Ok(Value::Bool(!self.matches(object, part)?.is_empty()));
                }
                match (libraries.scalar(object, LONGEST_TEXT)?, self.scalar(part)?) {
                    (Some(Value::Text(whole)), Value::Text(part)) => Ok(Value::Bool(match name {
                        "contains" => whole.contains(&part),
                        "starts_with" => whole.starts_with(&part),
                        _ => whole.ends_with(&part),
                    })),
                    (_, part) => Err(invalid(format!(
                        "`{name}` does not suit a {} and {}",
                        self.type_name(object),
                        spell(&part)
                    ))),
                }
            }),
            _ if FUNCTIONS.contains(&name) => Err(invalid(format!("`{name}` does not take these arguments"))),
            _ => Err(invalid(format!("there is no function `{name}`: there are {}", FUNCTIONS.join(", ")))),
        }
    }
}
