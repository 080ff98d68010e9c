//! Addresses as people type and paste them.

use std::str::FromStr;

use tospace_protocol::{Address, Stamp};

/// An ADDR argument.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ObjectArg {
    /// `0x…`, or `0x…@gc`.
    Address(Address, Option<u64>),
    /// `$1`: an object held at the prompt.
    Held(usize),
    /// `App.CACHE["k"].tags`, `$1.next` or `0x…@gc.next`, with the `@gc` taken out; or `symbol`, `&symbol` or `symbol+0x8`.
    Path(String, Option<u64>),
}

impl FromStr for ObjectArg {
    type Err = String;

    /// Takes the one `0x…` word out of such text as `$1 = (Obj *) 0x7f00 <heap+8>`, `RAX=0x7f00,` or `{0x7f00}`.
    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if let Some(number) = text.strip_prefix('$').and_then(|number| number.parse().ok()) {
            return Ok(Self::Held(number));
        }
        if is_of_symbol(text) {
            return Ok(Self::Path(text.into(), None));
        }
        if let Some(path) = path(text) {
            return path;
        }
        let symbol_free = text.split_once(" <").filter(|(before, _)| before.contains("0x")).map_or(text, |it| it.0);
        let words = symbol_free.split(|it: char| !it.is_alphanumeric() && !"@_+-".contains(it));
        let words: Vec<_> = words.map(|word| word.trim_start_matches('@')).filter(|word| !word.is_empty()).collect();
        let marked: Vec<_> = words.iter().filter(|word| word.starts_with("0x") || word.starts_with("0X")).collect();
        let word = match (&marked[..], &words[..]) {
            ([word], _) => **word,
            ([], [word]) => *word,
            ([], _) => return Err(NOT_AN_ADDRESS.into()),
            _ => return Err("it holds several addresses: give each as an argument of its own".into()),
        };
        let (number, gc) = match word.split_once('@') {
            Some((number, gc)) => (number, Some(Stamp::parse(gc)?)),
            None => (word, None),
        };
        Ok(Self::Address(if marked.is_empty() { unmarked(number)? } else { hexadecimal(&number[2..])? }, gc))
    }
}

/// `&name`, `*name` or `name+0x8`.
fn is_of_symbol(text: &str) -> bool {
    let operand = text.trim_start_matches(['&', '*']);
    let (name, rest) = operand.split_at(operand.find(['+', '[']).unwrap_or(operand.len()));
    let is_name = name.starts_with(|it: char| !it.is_ascii_digit())
        && name.trim_end().chars().all(|it| it.is_alphanumeric() || "_`".contains(it));
    is_name && (operand != text || rest.starts_with('+'))
}

/// `None` for an address, and for pasted text that has one among other words.
fn path(text: &str) -> Option<Result<ObjectArg, String>> {
    let is_names = |part: &str| {
        part.replace("->", ".").replace("::", "").chars().all(|it| it.is_alphanumeric() || "_$@.`".contains(it))
    };
    let (before, after) = (text.split('[').next()?, text.rsplit(']').next()?);
    let (start, steps) = text.split_at(text.find(['.', '[', '-']).unwrap_or(text.len()));
    if start.is_empty() || !is_names(before) || text.contains(']') && !is_names(after) {
        return None;
    }
    let is_number = start.starts_with(|it: char| it.is_ascii_digit() || it == '@')
        || steps.is_empty() && start.chars().all(|it| it.is_ascii_hexdigit() || it == '@');
    match (is_number, steps) {
        (false, _) => Some(Ok(ObjectArg::Path(text.into(), None))),
        (true, "" | ".") => None,
        (true, _) => Some(start.parse().map(|start| match start {
            ObjectArg::Address(address, gc) => ObjectArg::Path(format!("{address}{steps}"), gc),
            other => other,
        })),
    }
}

const NOT_AN_ADDRESS: &str = "write an address as 0x and up to 16 hexadecimal digits, such as 0x7f3a1c000010";

fn hexadecimal(digits: &str) -> Result<Address, String> {
    format!("0x{}", digits.replace('_', "")).parse().map_err(|_| NOT_AN_ADDRESS.into())
}

/// Kernel logs and `/proc` print hexadecimal with no `0x`, and gdb prints an integer in decimal.
fn unmarked(digits: &str) -> Result<Address, String> {
    match digits.parse::<u64>() {
        Ok(decimal) if !digits.starts_with('0') => {
            Err(format!("write 0x{digits} if it is hexadecimal, or {decimal:#x} if it is decimal"))
        }
        _ => hexadecimal(digits),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_what_debuggers_and_logs_print() {
        let pasted = [
            "0x7f3a1c000010",
            " 0X00007F3A1C000010\r\n",
            "00007f3a1c000010",
            "7f3a1c000010",
            "0x7f3a1c000010:",
            "0x7f3a_1c00_0010",
            "$12 = (struct obj *) 0x7f3a1c000010",
            "0x7f3a1c000010 <heap+0x10>",
            "(Obj &) @0x7f3a1c000010:",
            "RAX=0x00007f3a1c000010,",
            "si_addr: 0x00007f3a1c000010",
            "{0x00007f3a1c000010}",
            "locked <0x00007f3a1c000010>",
            "\"0x7f3a1c000010\",",
        ];
        for text in pasted {
            assert_eq!(text.parse(), Ok(ObjectArg::Address(Address(0x7f3a1c000010), None)), "{text}");
        }
        assert_eq!("0x10@3".parse(), Ok(ObjectArg::Address(Address(16), Some(3))));
        assert_eq!("$2".parse(), Ok(ObjectArg::Held(2)));
    }

    #[test]
    fn takes_paths() {
        for path in [
            "globals",
            "App.CACHE[\"a 0x10\"].tags",
            "$1.next",
            "rows[0x10]",
            "gc::HEAP->top",
            "&kept[1]",
            "*kept",
            "kept+0x8",
        ] {
            assert_eq!(path.parse(), Ok(ObjectArg::Path(path.into(), None)));
        }
        assert_eq!("0x10@3.next".parse(), Ok(ObjectArg::Path("0x10.next".into(), Some(3))));
        assert_eq!("rows[1] = 0x10".parse(), Ok(ObjectArg::Address(Address(16), None)));
    }

    #[test]
    fn never_guesses() {
        for text in ["", "0x", "0x10 0x20", "0x10+8", "-0x10", "0x10@", "0x10@x", "0x1g", "0x10000000000000000"] {
            assert!(text.parse::<ObjectArg>().is_err(), "{text}");
        }
        assert_eq!(
            "4096".parse::<ObjectArg>().unwrap_err(),
            "write 0x4096 if it is hexadecimal, or 0x1000 if it is decimal"
        );
    }
}
