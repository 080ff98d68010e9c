//! Runs statements. Evaluating an expression leaves its value on the mutator's stack.

use std::time::Duration;

use crate::bugs::Bug;
use crate::churn::Churn;
use crate::collector::collect;
use crate::heap::{CACHE, HEAP, Word};
use crate::mutator::Mutator;
use crate::object::{Kind, NIL, Object, as_integer, integer};
use crate::parser::{Expression, Statement, parse};

type Outcome<T = ()> = Result<T, String>;

#[derive(Default)]
pub struct Interpreter {
    churn: Churn,
}

impl Interpreter {
    /// Runs a line, and gives the answer of its last statement.
    pub fn run(&mut self, line: &str) -> String {
        let last = |statements: Vec<Statement>| {
            statements.iter().try_fold(None, |_, statement| self.execute(&mut Mutator::enter(0), statement))
        };
        match parse(line).and_then(last) {
            Ok(answer) => answer.unwrap_or_else(|| "ok".to_owned()),
            Err(error) => format!("error: {error}"),
        }
    }

    fn execute(&mut self, mutator: &mut Mutator, statement: &Statement) -> Outcome<Option<String>> {
        if let Some(place) = &statement.place {
            evaluate(mutator, &statement.value)?;
            let slot = match place {
                Expression::Name(name) if HEAP.global(name).is_none() => {
                    HEAP.define(name).ok_or("there is no room for that name")?
                }
                _ => slot(mutator, place)?,
            };
            slot.set(mutator.pop());
            return Ok(None);
        }
        let (name, arguments) = match &statement.value {
            Expression::Call(name, arguments) => (name.as_str(), arguments.as_slice()),
            _ => ("", &[][..]),
        };
        match (name, arguments) {
            ("address", [of]) => return Ok(Some(format!("{:#x}", object(mutator, of)?.0))),
            ("addresses", [of]) => return Ok(Some(addresses(object(mutator, of)?))),
            ("count", []) => return Ok(Some(mutator.alone(census))),
            ("gc", []) => mutator.alone(|| collect(None)),
            ("gc", [times]) => (0..count(mutator, times)?).for_each(|_| mutator.alone(|| collect(None))),
            ("slow_gc", []) => mutator.alone(|| collect(Some(wait_for_reader))),
            ("garbage", [objects]) => {
                for _ in 0..count(mutator, objects)? {
                    mutator.float(0.0);
                    mutator.pop();
                }
            }
            ("churn", [threads, rest @ ..]) if rest.len() < 2 => {
                let rest = Duration::from_micros(rest.first().map_or(Ok(0), |rest| count(mutator, rest))?);
                if !(0..count(mutator, threads)?).all(|_| self.churn.start(rest)) {
                    return Err("too many threads".into());
                }
            }
            ("stop", []) => mutator.parked(|| self.churn.stop()),
            ("cache", [kept]) => CACHE.set(value(mutator, kept)?),
            ("bug", [Expression::Text(name)]) => Bug::named(name).ok_or("there is no such bug")?.switch_on(),
            ("poke", [of, offset, word]) => {
                let (index, word) = (count(mutator, offset)? / 8, number(mutator, word)?);
                let object = object(mutator, of)?;
                if index >= object.size() / 8 {
                    return Err("that offset is outside the object".into());
                }
                object.word(index).set(word as u64);
            }
            _ => return Ok(Some(show(value(mutator, &statement.value)?))),
        }
        Ok(None)
    }
}

fn wait_for_reader() {
    println!("the roots are copied; press Enter to go on");
    crate::read_line();
}

fn evaluate(mutator: &mut Mutator, expression: &Expression) -> Outcome {
    match expression {
        Expression::Integer(number) => mutator.push(integer(*number)),
        Expression::Float(number) => mutator.float(*number),
        Expression::Text(text) => mutator.text(text),
        Expression::Name(name) if name == "nil" => mutator.push(NIL),
        Expression::Call(name, arguments) => call(mutator, name, arguments)?,
        Expression::Field(of, name) if name == "id" => {
            let node = of_kind(object(mutator, of)?, Kind::Node)?;
            mutator.push(integer(node.word(1).get() as i64));
        }
        place => {
            let slot = slot(mutator, place)?;
            mutator.push(slot.get());
        }
    }
    Ok(())
}

fn call(mutator: &mut Mutator, name: &str, arguments: &[Expression]) -> Outcome {
    match (name, arguments) {
        ("pair", [head, tail]) => {
            evaluate(mutator, head)?;
            evaluate(mutator, tail)?;
            mutator.pair();
        }
        ("node", [id, next, data]) => {
            let id = number(mutator, id)?;
            evaluate(mutator, next)?;
            evaluate(mutator, data)?;
            mutator.node(id);
        }
        ("vector", [length]) => count(mutator, length).map(|length| mutator.vector(length))?,
        ("list", [length]) => count(mutator, length).map(|length| mutator.list(length))?,
        ("nodes", [length]) => {
            let length = count(mutator, length)?;
            mutator.vector(length);
            for id in 0..length {
                mutator.push(NIL);
                mutator.push(NIL);
                mutator.node(id as i64);
                let node = mutator.pop();
                Object(mutator.peek(0)).word(1 + id).set(node);
            }
        }
        ("immortal", [of]) => {
            let (object, copy) = (object(mutator, of)?, HEAP.immortal.top.get());
            if HEAP.immortal.room() < object.size() {
                return Err("the immortal region is full".into());
            }
            object.copy_to(copy);
            HEAP.immortal.top.set(copy + object.size());
            mutator.push(copy);
        }
        ("cached", []) => mutator.push(CACHE.get()),
        ("collections", []) => mutator.push(integer(HEAP.collections.get() as i64)),
        _ => return Err(format!("there is no function {name} of {} arguments", arguments.len())),
    }
    Ok(())
}

/// The word that a name, field or element stands for. It is good until the next object is made.
fn slot(mutator: &mut Mutator, place: &Expression) -> Outcome<&'static Word> {
    match place {
        Expression::Name(name) => HEAP.global(name).ok_or_else(|| format!("{name} is not defined")),
        Expression::Field(of, name) => {
            let (kind, index) = match name.as_str() {
                "head" => (Kind::Pair, 1),
                "tail" => (Kind::Pair, 2),
                "next" => (Kind::Node, 2),
                "data" => (Kind::Node, 3),
                _ => return Err(format!("there is no field {name}")),
            };
            Ok(of_kind(object(mutator, of)?, kind)?.word(index))
        }
        Expression::Element(of, index) => {
            let index = 1 + count(mutator, index)?;
            let vector = of_kind(object(mutator, of)?, Kind::Vector)?;
            let limit = vector.slots().end + u64::from(Bug::Overrun.is_on());
            (index < limit).then(|| vector.word(index)).ok_or_else(|| "the index is out of bounds".into())
        }
        _ => Err("that cannot be assigned to".into()),
    }
}

fn value(mutator: &mut Mutator, expression: &Expression) -> Outcome<u64> {
    evaluate(mutator, expression).map(|()| mutator.pop())
}

fn object(mutator: &mut Mutator, expression: &Expression) -> Outcome<Object> {
    Object::of(value(mutator, expression)?).ok_or_else(|| "expected an object".into())
}

fn of_kind(object: Object, kind: Kind) -> Outcome<Object> {
    (object.kind() == kind).then_some(object).ok_or_else(|| format!("expected a {kind:?}"))
}

fn number(mutator: &mut Mutator, expression: &Expression) -> Outcome<i64> {
    as_integer(value(mutator, expression)?).ok_or_else(|| "expected an integer".into())
}

fn count(mutator: &mut Mutator, expression: &Expression) -> Outcome<u64> {
    u32::try_from(number(mutator, expression)?).map(u64::from).map_err(|_| "expected a count".into())
}

fn show(value: u64) -> String {
    let Some(object) = Object::of(value) else {
        return as_integer(value).map_or_else(|| "nil".to_owned(), |number| number.to_string());
    };
    match object.kind() {
        Kind::Text => object.text(),
        Kind::Float => f64::from_bits(object.word(1).get()).to_string(),
        kind => format!("{kind:?}@{value:#x}"),
    }
}

/// The words in an object's slots.
fn addresses(object: Object) -> String {
    object.slots().map(|index| format!("{:#x}", object.word(index).get())).collect::<Vec<_>>().join(" ")
}

/// `Kind:objects:bytes` for each kind, garbage included.
fn census() -> String {
    HEAP.mutators.iter().for_each(|mutator| mutator.buffer.retire());
    let mut totals = [(0, 0); Kind::ALL.len()];
    for object in HEAP.active().objects().chain(HEAP.immortal.objects()) {
        let (objects, bytes) = &mut totals[object.kind() as usize - 1];
        *objects += 1;
        *bytes += object.size();
    }
    let rows = Kind::ALL.iter().zip(totals).filter(|&(&kind, (objects, _))| kind != Kind::Filler && objects > 0);
    rows.map(|(kind, (objects, bytes))| format!("{kind:?}:{objects}:{bytes}")).collect::<Vec<_>>().join(" ")
}
