//! Names for functions, and for as much of a block's type as can be known.

use std::sync::Arc;

use parking_lot::RwLock;
use rustc_hash::FxHashMap;
use tospace_heap::{Object, TypeId, Types};

use super::block::{Header, WORD};

/// Blocks whose tag and size are both below this have a type id that needs no table.
const SMALL: u64 = 16;
/// The types that have no parameter. Their ids follow those of the small blocks.
const PLAIN: [&str; 9] =
    ["string", "float", "float array", "abstract", "ephemeron", "lazy", "forced lazy", "object", "continuation"];
const FIXED: u32 = (SMALL * SMALL) as u32 + PLAIN.len() as u32;

const fn plain(index: u32) -> TypeId {
    TypeId((SMALL * SMALL) as u32 + index)
}

pub const STRING: TypeId = plain(0);
pub const FLOAT: TypeId = plain(1);
pub const FLOAT_ARRAY: TypeId = plain(2);
pub const ABSTRACT: TypeId = plain(3);
pub const EPHEMERON: TypeId = plain(4);
pub const LAZY: TypeId = plain(5);
pub const FORCED_LAZY: TypeId = plain(6);
pub const OBJECT: TypeId = plain(7);
pub const CONTINUATION: TypeId = plain(8);

#[inline]
pub fn small_block(header: Header) -> Option<TypeId> {
    let (tag, fields) = (u64::from(header.tag()), header.fields());
    (tag | fields < SMALL).then_some(TypeId((tag * SMALL + fields) as u32))
}

pub fn block_name(tag: u64, fields: u64) -> String {
    format!("block tag {tag} size {fields}")
}

/// Every type name that has been given an id.
#[derive(Default)]
pub struct TypeNames(RwLock<Table>);

#[derive(Default)]
struct Table {
    names: Vec<Arc<str>>,
    ids: FxHashMap<Arc<str>, TypeId>,
}

impl TypeNames {
    pub fn id(&self, name: &str) -> TypeId {
        let mut table = self.0.write();
        if let Some(&id) = table.ids.get(name) {
            return id;
        }
        let (name, id) = (Arc::<str>::from(name), TypeId(FIXED + table.names.len() as u32));
        table.names.push(name.clone());
        table.ids.insert(name, id);
        id
    }
}

impl Types for TypeNames {
    fn name(&self, TypeId(id): TypeId) -> Arc<str> {
        match (id.checked_sub(FIXED), id.checked_sub(STRING.0)) {
            (Some(index), _) => self.0.read().names[index as usize].clone(),
            (None, Some(index)) => PLAIN[index as usize].into(),
            (None, None) => block_name(u64::from(id) / SMALL, u64::from(id) % SMALL).into(),
        }
    }

    fn field_at(&self, object: &Object, offset: u64) -> Option<String> {
        let width = if object.type_id == STRING { 1 } else { WORD };
        (offset < object.size - WORD).then(|| format!("[{}]", offset / width))
    }
}

/// Whether a symbol is one of an OCaml module's, or a helper that the linker made for them.
pub fn is_ocaml(symbol: &str) -> bool {
    let helpers = ["_curry", "_apply", "_send", "_tuplify"];
    symbol.strip_prefix("caml").is_some_and(|rest| {
        rest.starts_with(|first: char| first.is_ascii_uppercase()) || helpers.iter().any(|it| rest.starts_with(it))
    })
}

/// `Stdlib.List.map` for `camlStdlib__List__map_123` and `camlStdlib__List.map_123`. Anonymous functions keep their
/// number, which alone tells them apart.
pub fn demangle(symbol: &str) -> String {
    let Some(path) = symbol.strip_prefix("caml").filter(|path| path.starts_with(|it: char| it.is_ascii_uppercase()))
    else {
        return symbol.to_owned();
    };
    let path = path.replace("__", ".");
    let unstamped = path.rsplit_once('_').filter(|(name, stamp)| {
        name.contains('.') && !name.ends_with(".fun") && stamp.bytes().all(|digit| digit.is_ascii_digit())
    });
    let mut pieces = unstamped.map_or(&*path, |(name, _)| name).split('$');
    let mut name = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        match piece.split_at_checked(2).and_then(|(code, rest)| Some((u8::from_str_radix(code, 16).ok()?, rest))) {
            Some((code, rest)) => name.extend([char::from(code)].into_iter().chain(rest.chars())),
            None => name.extend(['$'].into_iter().chain(piece.chars())),
        }
    }
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn symbols_read_as_in_source() {
        for (symbol, name) in [
            ("camlStdlib__List__map_123", "Stdlib.List.map"),
            ("camlStdlib__List.rev_map_87", "Stdlib.List.rev_map"),
            ("camlStdlib.$40_196", "Stdlib.@"),
            ("camlShop.fun_412", "Shop.fun_412"),
            ("camlLexer_2", "Lexer_2"),
            ("caml_curry2_1", "caml_curry2_1"),
        ] {
            assert_eq!(demangle(symbol), name);
        }
    }

    #[test]
    fn every_id_has_the_name_that_it_was_made_for() {
        let types = TypeNames::default();
        assert_eq!(&*types.name(small_block(Header(3 << 10 | 7)).unwrap()), "block tag 7 size 3");
        assert_eq!(small_block(Header(16 << 10)), None);
        assert_eq!(&*types.name(CONTINUATION), "continuation");
        assert_eq!(&*types.name(types.id("custom _j")), "custom _j");
        assert_eq!(types.id("custom _j"), TypeId(FIXED));
    }
}
