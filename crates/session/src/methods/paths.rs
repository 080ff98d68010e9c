//! Paths, which start from one of the runtime's roots or, failing that, from a C symbol.

use tospace_expression::{Binary, Expression, Unary, parse};
use tospace_heap::{Encoding, Located};
use tospace_job::Job;
use tospace_protocol::*;
use tospace_symbols::Modules;

use super::invalid_params;
use crate::pause::Pause;
use crate::request::Request;

const WORD: u64 = 8;

/// What a path that starts from a symbol comes to.
enum Resolved {
    Address(Address),
    /// The same path from the address.
    Path(String),
}

pub fn evaluate(pause: &Pause, text: &str, given: &[(String, Address)], job: &Job) -> Result<Evaluated, Error> {
    let evaluate = |text| tospace_query::evaluate(&*pause.view, &pause.starts, text, given, job);
    evaluate(text).or_else(|error| match instead_of(error, pause, text)? {
        Resolved::Address(address) => Ok(pointer(text, address, pause.view.completeness())),
        Resolved::Path(path) => {
            let found = tospace_query::evaluate(&*pause.view, &pause.starts, &path, given, job)?;
            Ok(Evaluated { value: Field { name: text.trim().into(), ..found.value }, ..found })
        }
    })
}

/// The objects that the roots of one name hold, or else the object at the end of a path.
pub fn find_root(pause: &Pause, text: &str, job: &Job) -> Result<Found, Error> {
    let (view, starts) = (&*pause.view, &pause.starts);
    tospace_query::find_root(view, starts, text, job).or_else(|error| match instead_of(error, pause, text)? {
        Resolved::Path(path) => tospace_query::find_root(view, starts, &path, job),
        Resolved::Address(address) => match starts.locate(view, &[address], job)?[0] {
            Located::Object { object, .. } => Ok(Found::at(vec![object.address], view.completeness())),
            _ => {
                let message = format!("{} is {address}, where there is no object: ask for its status", text.trim());
                Err(Error::new(ErrorKind::NoObject, message))
            }
        },
    })
}

/// With no runtime only a symbol has a value. For anything else, that stays the error.
pub fn evaluate_natively(request: &Request, text: &str, no_runtime: Error) -> Result<At<Evaluated>, Error> {
    let pause = request.pause()?;
    let resolved = resolve(&pause.modules, Encoding::PLAIN, text);
    let paused_ms = pause.finish()?;
    let Some(Resolved::Address(address)) = resolved? else { return Err(no_runtime) };
    Ok(At { answer: pointer(text, address, Completeness::COMPLETE), gc: 0, paused_ms, capture: None })
}

fn pointer(text: &str, address: Address, completeness: Completeness) -> Evaluated {
    let value = (!address.is_null()).then(|| address.to_string()).into();
    Evaluated { value: Field { name: text.trim().into(), value, pointer: true, ..Field::default() }, completeness }
}

/// `error` is what came of taking the path to start from a root. It stands, unless a symbol explains the path.
fn instead_of(error: Error, pause: &Pause, text: &str) -> Result<Resolved, Error> {
    let is_root = |name: &str| pause.view.roots().is_ok_and(|set| set.roots.iter().any(|root| *root.name == *name));
    let name = text.trim().split(['.', '[', '-', '+']).next().unwrap_or_default();
    if !name.starts_with(['&', '*']) && (error.kind != ErrorKind::UnknownField || is_root(name)) {
        return Err(error);
    }
    resolve(&pause.modules, pause.view.shape().pointers, text)?.ok_or(error)
}

/// `None` if the text does not start from a symbol.
fn resolve(modules: &Modules, pointers: Encoding, text: &str) -> Result<Option<Resolved>, Error> {
    let mut is_quoted = false;
    let mut steps = text.char_indices().filter(|&(at, it)| {
        is_quoted ^= it == '`';
        !is_quoted && (it == '.' || text[at..].starts_with("->"))
    });
    let (start, steps) = text.split_at(steps.next().map_or(text.len(), |(at, _)| at));
    let Ok(expression) = parse(start) else { return Ok(None) };
    modules.refresh();
    let address = Symbols { modules, pointers }.value(&expression)?;
    Ok(address.map(|it| if steps.is_empty() { Resolved::Address(it) } else { Resolved::Path(format!("{it}{steps}")) }))
}

struct Symbols<'a> {
    modules: &'a Modules,
    pointers: Encoding,
}

impl Symbols<'_> {
    /// As in C, a variable that is the size of a pointer stands for what it holds, and all else for its address.
    fn value(&self, expression: &Expression) -> Result<Option<Address>, Error> {
        let word = |address| Ok(Address(self.modules.target().u64(address)?));
        match expression {
            Expression::Unary(Unary::AddressOf, operand) => Ok(self.place(operand)?.map(|(address, _)| address)),
            Expression::Unary(Unary::Dereference, operand) => self.value(operand)?.map(word).transpose(),
            Expression::Binary(first, rest) => {
                let step = |address: Address, (operator, right): &(Binary, Expression)| match (operator, right) {
                    (Binary::Add, &Expression::Integer(bytes)) => Some(address + bytes),
                    (Binary::Subtract, &Expression::Integer(bytes)) => Some(address - bytes),
                    _ => None,
                };
                Ok(self.value(first)?.and_then(|first| rest.iter().try_fold(first, step)))
            }
            _ => match self.place(expression)? {
                Some((address, WORD)) => word(address).map(Some),
                Some((address, size)) if size == u64::from(self.pointers.width) => {
                    let slot = self.modules.target().uint(address, size as usize)?;
                    Ok(Some(self.pointers.decode(slot).unwrap_or(Address(slot))))
                }
                place => Ok(place.map(|(address, _)| address)),
            },
        }
    }

    /// The address and size of a symbol, or of one word of it. A function has no size.
    fn place(&self, expression: &Expression) -> Result<Option<(Address, u64)>, Error> {
        match expression {
            Expression::Name(name) => self.find(name),
            Expression::Index(parts) => {
                let [Expression::Name(name), Expression::Integer(index)] = &**parts else { return Ok(None) };
                match self.find(name)? {
                    Some((address, size)) if size > WORD && *index < size / WORD => {
                        Ok(Some((address + index * WORD, WORD)))
                    }
                    Some((_, size)) if size > WORD => {
                        Err(invalid_params(format!("`{name}` has {} words", size / WORD)))
                    }
                    _ => Ok(None),
                }
            }
            _ => Ok(None),
        }
    }

    fn find(&self, name: &str) -> Result<Option<(Address, u64)>, Error> {
        // What the executable exports is what all use, be it a copy of a library's variable.
        let chosen = self.modules.executable().filter(|executable| executable.exported(name).is_some());
        let mut found = Vec::new();
        for module in chosen.map_or_else(|| self.modules.all().to_vec(), |executable| vec![executable]) {
            let code = module.section(".text").map(|text| text.address..text.address + text.size).unwrap_or_default();
            let own =
                || module.symbols_starting_with(&[name]).into_iter().filter(|symbol| symbol.name == name).collect();
            for symbol in module.exported(name).map_or_else(own, |symbol| vec![symbol]) {
                let size = if code.contains(&symbol.address) { 0 } else { symbol.size };
                found.push((symbol.address, size, module.name().to_owned()));
            }
        }
        found.sort();
        found.dedup_by_key(|&mut (address, ..)| address);
        if let [(first, _, in_first), (second, _, in_second), ..] = &found[..] {
            return Err(invalid_params(format!(
                "{} symbols are named `{name}`: give an address, such as {first} in {in_first} or {second} in {in_second}",
                found.len()
            )));
        }
        Ok(found.pop().map(|(address, size, _)| (address, size)))
    }
}
