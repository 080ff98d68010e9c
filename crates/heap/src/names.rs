//! The names of types and objects, and near names for one that is unknown.

use std::sync::Arc;

use crate::{Libraries, Object, TypeKind, Types};

const MOST: usize = 5;
const LEAST_LIKENESS: f64 = 0.7;
const LONGEST_NAME: usize = 100;

/// The name under which a type is counted: see [`Libraries::base_name`].
pub fn base_name(libraries: Option<&dyn Libraries>, name: Arc<str>) -> Arc<str> {
    libraries.and_then(|libraries| libraries.base_name(&name)).map_or(name, Arc::from)
}

/// The type that a class object stands for, or the name of a thread or a class loader in quotes.
pub fn object_name(libraries: &dyn Libraries, types: &dyn Types, object: &Object) -> Option<String> {
    match libraries.kind(object.type_id) {
        TypeKind::Class => Some(types.name(libraries.represented_type(object).ok()??).to_string()),
        TypeKind::Thread | TypeKind::ClassLoader => {
            let name = libraries.name(object).ok()?.filter(|name| !name.is_empty())?;
            Some(format!("{:?}", name.chars().take(LONGEST_NAME).collect::<String>()))
        }
        _ => None,
    }
}

/// "did you mean …?", if some of `known` are like `asked`: a slip of the keys, or the same name qualified otherwise.
pub fn suggest<'a>(asked: &str, known: impl IntoIterator<Item = &'a str>) -> Option<String> {
    let asked = asked.to_lowercase();
    let likeness = |name: &str| {
        let name = name.to_lowercase();
        let whole = strsim::normalized_damerau_levenshtein(&asked, &name);
        whole.max(0.9 * strsim::normalized_damerau_levenshtein(last_part(&asked), last_part(&name)))
    };
    // The measure is quadratic, and no name is this long.
    let known = known.into_iter().filter(|_| asked.len() <= 1000);
    let mut near: Vec<_> = known.map(|name| (likeness(name), name)).filter(|near| near.0 >= LEAST_LIKENESS).collect();
    near.sort_by(|one, other| other.0.total_cmp(&one.0).then(one.1.cmp(other.1)));
    near.dedup();
    let names: Vec<_> = near.iter().take(MOST).map(|&(_, name)| name).collect();
    (!names.is_empty()).then(|| format!("did you mean {}?", names.join(", ")))
}

fn last_part(name: &str) -> &str {
    name.rsplit(['.', '$', '/', ':']).next().unwrap_or(name)
}
