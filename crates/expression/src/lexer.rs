//! The tokens of an expression.

/// Longer marks come before the shorter ones that they start with.
const MARKS: [&str; 29] = [
    "<<", ">>", "<=", ">=", "==", "!=", "&&", "||", "->", "<", ">", "+", "-", "*", "/", "%", "&", "|", "^", "~", "!",
    "?", ":", "(", ")", "[", "]", ".", ",",
];

/// The part of an expression that is not yet read.
pub struct Lexer<'a> {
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

    /// Digits, a point and more digits.
    pub fn float(&mut self) -> Option<f64> {
        let text = self.rest.trim_start();
        let digits = |text: &str| Some(text.bytes().take_while(u8::is_ascii_digit).count()).filter(|&count| count > 0);
        let whole = digits(text)?;
        let (number, rest) = text.split_at(whole + 1 + digits(text[whole..].strip_prefix('.')?)?);
        self.rest = rest;
        number.parse().ok()
    }

    /// A string between single or double quotes, with the escapes that tospace prints strings with.
    pub fn text(&mut self) -> Result<Option<String>, String> {
        let mut characters = self.rest.trim_start().chars();
        let Some(quote @ ('"' | '\'')) = characters.next() else { return Ok(None) };
        let mut units = Vec::new();
        loop {
            let character = match characters.next().ok_or("a quote is not closed")? {
                '\\' => match characters.next() {
                    Some('n') => '\n',
                    Some('r') => '\r',
                    Some('t') => '\t',
                    Some(plain @ ('\\' | '"' | '\'')) => plain,
                    Some('u') => {
                        let digits: String = characters.by_ref().take(4).collect();
                        units.push(
                            u16::from_str_radix(&digits, 16)
                                .map_err(|_| "four hexadecimal digits must follow `\\u`")?,
                        );
                        continue;
                    }
                    _ => return Err("one of n, r, t, u, a quote or a backslash must follow a backslash".into()),
                },
                end if end == quote => break,
                plain => plain,
            };
            units.extend_from_slice(character.encode_utf16(&mut [0; 2]));
        }
        self.rest = characters.as_str();
        Ok(Some(String::from_utf16_lossy(&units)))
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

pub fn integer(word: &str) -> Result<u64, String> {
    let digits = word.replace('_', "").to_ascii_lowercase();
    let prefixed = [("0x", 16), ("0b", 2), ("0o", 8)].into_iter().find(|(prefix, _)| digits.starts_with(prefix));
    let (prefix, radix) = prefixed.unwrap_or(("", 10));
    u64::from_str_radix(&digits[prefix.len()..], radix).map_err(|_| format!("`{word}` is not a number of 64 bits"))
}
