//! The names of Haskell's symbols: `[package_]Module_name_suffix`, in which `z` and `Z` escape all but letters and digits.

const SUFFIXES: [&str; 5] = ["_con_info", "_info", "_closure", "_slow", "_entry"];

/// Whether the Haskell compiler, and not the C compiler, made what a symbol names.
pub fn is_haskell(symbol: &str) -> bool {
    is_runtime(symbol) && symbol != "stg_exit" || SUFFIXES.iter().any(|suffix| symbol.ends_with(suffix))
}

fn is_runtime(symbol: &str) -> bool {
    symbol.trim_start_matches('_').starts_with("stg_")
}

/// `Module.name`. The runtime's own symbols only lose their suffix.
pub fn demangle(symbol: &str) -> String {
    let stem = SUFFIXES.iter().find_map(|suffix| symbol.strip_suffix(suffix)).unwrap_or(symbol);
    match Vec::from_iter(stem.split('_'))[..] {
        [module, name] | [_, module, name] if !is_runtime(symbol) => format!("{}.{}", decode(module), decode(name)),
        _ => stem.into(),
    }
}

fn decode(mut rest: &str) -> String {
    let mut text = String::new();
    while let Some(first) = rest.chars().next() {
        let (decoded, length) = escape(rest).unwrap_or_else(|| (first.into(), first.len_utf8()));
        text += &decoded;
        rest = &rest[length..];
    }
    text
}

/// What the escape at the start of `text` stands for, and its length.
fn escape(text: &str) -> Option<(String, usize)> {
    let paired = |codes: &str, meanings: &str| {
        let meaning = meanings.chars().nth(codes.find(text[1..].chars().next()?)?)?;
        Some((meaning.into(), 2))
    };
    let numbered = |end: char, radix| {
        let digits = &text[1..text.find(end)?];
        let number = u32::from_str_radix(digits, radix).ok()?;
        digits.starts_with(|it: char| it.is_ascii_digit()).then_some((number, digits.len() + 2))
    };
    match text.chars().next()? {
        'z' => paired("zabcdeghilmnpqrstuv", "z&|^$=>#.<-!+'\\/*_%")
            .or_else(|| numbered('U', 16).and_then(|(code, length)| Some((char::from_u32(code)?.into(), length)))),
        'Z' => paired("ZLRMNC", "Z()[]:").or_else(|| {
            let (arity, length) = numbered('T', 10).filter(|&(arity, _)| arity <= 64)?;
            Some((format!("({})", ",".repeat(arity.saturating_sub(1) as usize)), length))
        }),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn symbols_read_as_the_source_spells_them() {
        for (symbol, name) in [
            (
                "containerszm0zi6zi4zi1_DataziMapziInternal_linkzuzdsinsertMin_info",
                "Data.Map.Internal.link_$sinsertMin",
            ),
            ("ghczmprim_GHCziTuple_Z3T_con_info", "GHC.Tuple.(,,)"),
            ("ghczmprim_GHCziTypes_ZC_con_info", "GHC.Types.:"),
            ("Main_sizzezq_closure", "Main.size'"),
            ("Main_z3bbU_info", "Main.λ"),
            ("Main_cutz_info", "Main.cutz"),
            ("stg_ap_2_upd_info", "stg_ap_2_upd"),
        ] {
            assert_eq!(demangle(symbol), name);
        }
    }
}
