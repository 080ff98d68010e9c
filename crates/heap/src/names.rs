//! Near names for one that is unknown.

const MOST: usize = 5;
const LEAST_LIKENESS: f64 = 0.7;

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
