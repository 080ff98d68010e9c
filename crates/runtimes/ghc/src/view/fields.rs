//! A closure's fields, and its value as Haskell would print it.

use std::ops::Range;

use tospace_heap::{Field, HeapError, Object, Types, Value};
use tospace_target::Address;

use crate::heap::blocks::Blocks;
use crate::layout::info::Kind;
use crate::layout::members::{Member, Members};
use crate::layout::rts::{WORD, untag};
use crate::program::closures::{Closure, Closures};

const CONS: &str = "GHC.Types.:";
const NIL: &str = "GHC.Types.[]";
const CHAR: &str = "GHC.Types.C#";
const SHORT_TEXT: usize = 80;

pub fn read(
    closures: &mut Closures,
    blocks: &Blocks,
    object: &Object,
    indices: Range<u64>,
) -> Result<(Vec<Field>, u64), HeapError> {
    let (program, Closure { address, info, head }) = (closures.program, closures.at(object.address.0)?);
    let members = Members::of(info);
    let total = members.count(&head, object.size).min(object.size);
    // A stack that cannot be parsed is shown as words.
    let mut slots = Vec::new();
    let _ = closures.slots(address, &info, &head, &mut slots);
    slots.sort_unstable_by_key(|run| run.offset);
    let is_pointer = |offset| {
        let run = slots[..slots.partition_point(|run| run.offset <= offset)].iter().rfind(|run| run.count > 0);
        run.is_some_and(|run| (offset - run.offset) / WORD < run.count)
    };
    let field = |Member { name, offset, size }| {
        let word = program.memory().uint(address + offset, size as usize)?;
        let (value, type_name, text) = match closures.info(word) {
            _ if is_pointer(offset) => {
                let target = Some(untag(word)).filter(|target| !target.is_null());
                let found = target.filter(|it| !blocks.range.contains(it)).and_then(|it| closures.at(it.0).ok());
                let type_name = found.map(|it| program.types.name(it.info.type_id));
                let describe =
                    |it: Closure| text(closures, it.address, SHORT_TEXT).or(program.image.name_at(it.address));
                (Value::Pointer(target), type_name, found.and_then(describe))
            }
            Some(frame) if frame.is_frame() && matches!(info.kind, Kind::Stack | Kind::ApStack) => (
                Value::Text(Address(word).to_string()),
                Some("frame".into()),
                Some(program.image.code_name(frame.address)),
            ),
            _ if matches!(&*name, "sp" | "global_link") => (Value::Text(Address(word).to_string()), None, None),
            _ => (Value::Integer((word as i64).into()), None, None),
        };
        Ok(Field { name, offset: offset as i64, size, value, type_name, text })
    };
    let fields = (indices.start..indices.end.min(total)).filter_map(|index| members.get(index)).map(field);
    Ok((fields.collect::<Result<_, HeapError>>()?, total))
}

/// How the one word of a constructor of this name is to be read, if it is a boxed number or character.
pub fn unboxer(name: &str) -> Option<fn(u64) -> Value> {
    Some(match name.strip_prefix("GHC.")? {
        "Types.I#" | "Int.I8#" | "Int.I16#" | "Int.I32#" | "Int.I64#" | "Num.Integer.IS" => {
            |word| Value::Integer((word as i64).into())
        }
        "Types.W#" | "Word.W8#" | "Word.W16#" | "Word.W32#" | "Word.W64#" | "Num.Natural.NS" => {
            |word| Value::Integer(word.into())
        }
        "Types.D#" => |word| Value::Float(f64::from_bits(word)),
        "Types.F#" => |word| Value::Float(f32::from_bits(word as u32).into()),
        "Types.C#" => |word| Value::Text(char::from_u32(word as u32).unwrap_or(char::REPLACEMENT_CHARACTER).into()),
        _ => return None,
    })
}

/// A boxed number or character, a truth value or a `String`. Of a string it gives at most `limit` characters, as far as
/// they have been evaluated, and says whether it goes on.
pub fn scalar(closures: &mut Closures, address: Address, limit: usize) -> Option<(Value, bool)> {
    let types = &closures.program.types;
    let mut constructor = |pointer| {
        let closure = closures.value(pointer).ok().filter(|it| it.info.kind == Kind::Constructor)?;
        Some((types.name(closure.info.type_id), closure))
    };
    let (name, first) = constructor(address.0)?;
    match &*name {
        "GHC.Types.True" | "GHC.Types.False" => return Some((Value::Bool(name.ends_with("True")), false)),
        CONS => {}
        _ => return Some((unboxer(&name)?(first.word(WORD)), false)),
    }
    let (mut text, mut rest) = (String::new(), Some((name, first)));
    for _ in 0..limit {
        let Some((_, cell)) = rest.as_ref().filter(|it| &*it.0 == CONS) else { break };
        let Some((_, element)) = constructor(cell.word(WORD)).filter(|it| &*it.0 == CHAR) else { break };
        text.push(char::from_u32(element.word(WORD) as u32).unwrap_or(char::REPLACEMENT_CHARACTER));
        rest = constructor(cell.word(2 * WORD));
    }
    (!text.is_empty()).then(|| (Value::Text(text), rest.is_none_or(|it| &*it.0 != NIL)))
}

pub fn text(closures: &mut Closures, address: Address, limit: usize) -> Option<String> {
    Some(match scalar(closures, address, limit)? {
        (Value::Text(text), true) => text + "…",
        (Value::Text(text), false) => text,
        (Value::Integer(number), _) => number.to_string(),
        (Value::Float(number), _) => format!("{number:?}"),
        (Value::Bool(flag), _) => if flag { "True" } else { "False" }.into(),
        (Value::Pointer(_), _) => return None,
    })
}
