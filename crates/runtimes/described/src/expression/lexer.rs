//! The tokens of an expression.

/// Longer marks come before the shorter ones that they start with.
const MARKS: [&str; 29] = [
    "<<", ">>", "<=", ">=", "==", "!=", "&&", "||", "->", "<", ">", "+", "-", "*", "/", "%", "&", "|", "^", "~", "!",
    "?", ":", "(", ")", "[", "]", ".", ",",
];

/// The part of an expression that is not yet read.
pub(super) struct Lexer<'a> {
    pub rest: &'a str,
}

impl<'a> Lexer<'a> {
    pub fn mark(&self) -> Option<&'static str> {
        MARKS.into_iter().find(|mark| self.rest.trim_start().starts_with(mark))
    }

    pub fn eat(&mut self, mark: &str) -> bool {
        let found = self.mark() == Some(mark);
        if found {
            self.rest = &self.rest.trim_start()[mark.len()..];
        }
        found
    }

    pub fn expect(&mut self, mark: &str) -> Result<(), String> {
        self.eat(mark).then_some(()).ok_or_else(|| self.expected(&format!("`{mark}`")))
    }

    pub fn finish(&self) -> Result<(), String> {
        self.rest.trim().is_empty().then_some(()).ok_or_else(|| self.expected("an operator"))
    }

    pub fn expected(&self, what: &str) -> String {
        match self.rest.trim() {
            "" => format!("expected {what} at the end"),
            rest => format!("expected {what} before `{}`", rest.chars().take(24).collect::<String>()),
        }
    }

    /// A number, a name or a path such as `gc::collect`. Between backquotes, any name at all.
    pub fn word(&mut self) -> Option<&'a str> {
        let text = self.rest.trim_start();
        if let Some((name, rest)) = text.strip_prefix('`').and_then(|quoted| quoted.split_once('`')) {
            self.rest = rest;
            return Some(name);
        }
        let part = |from: usize| text[from..].find(|c: char| !c.is_alphanumeric() && c != '_' && c != '$');
        let mut end = part(0).unwrap_or(text.len());
        while end > 0 && text[end..].starts_with("::") {
            end = part(end + 2).map_or(text.len(), |length| end + 2 + length);
        }
        self.rest = &text[end..];
        (end > 0).then(|| &text[..end])
    }

    pub fn eat_word(&mut self, word: &str) -> bool {
        let before = self.rest;
        let found = self.word() == Some(word);
        if !found {
            self.rest = before;
        }
        found
    }
}

pub(super) fn number(word: &str) -> Result<u64, String> {
    let digits = word.replace('_', "").to_ascii_lowercase();
    let prefixed = [("0x", 16), ("0b", 2), ("0o", 8)].into_iter().find(|(prefix, _)| digits.starts_with(prefix));
    let (prefix, radix) = prefixed.unwrap_or(("", 10));
    u64::from_str_radix(&digits[prefix.len()..], radix).map_err(|_| format!("`{word}` is not a number of 64 bits"))
}
