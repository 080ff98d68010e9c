//! Text for people: lines, tables and figures. All of it passes through [`Safe`], since much comes from the target.

use std::fmt::{self, Display, Write};

use bytesize::ByteSize;
use console::{Style, measure_text_width};
use tospace_protocol::{Address, Frame, Phase, Stamp};

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dim();
pub const GOOD: Style = Style::new().green();
pub const BAD: Style = Style::new().red();
pub const WARNING: Style = Style::new().yellow();

/// Characters that a terminal obeys rather than shows, and those that reorder what it shows.
fn is_hazard(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Whether each byte is one column, and harmless. It has no early exit, so that it is done many bytes at a time.
fn is_plain(text: &str) -> bool {
    text.bytes().fold(true, |plain, byte| plain & (b' '..=b'~').contains(&byte))
}

/// Displays its content with every control character spelt out.
pub struct Safe<T>(pub T);

impl<T: Display> Display for Safe<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(Escaping(f), "{}", self.0)
    }
}

struct Escaping<W>(W);

impl<W: Write> Write for Escaping<W> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if is_plain(text) {
            return self.0.write_str(text);
        }
        text.chars().try_for_each(|character| match is_hazard(character) {
            true => write!(self.0, "{}", character.escape_default()),
            false => self.0.write_char(character),
        })
    }
}

/// The same JSON value as a line, with the hazards that JSON lets through in strings escaped.
pub fn json_line(json: &str) -> String {
    if json.is_ascii() && !json.contains('\x7f') {
        return format!("{json}\n");
    }
    let mut line = String::with_capacity(json.len() + 1);
    for character in json.chars() {
        match is_hazard(character) && character >= '\x7f' {
            true => line += &format!("\\u{:04x}", character as u32),
            false => line.push(character),
        }
    }
    line + "\n"
}

/// An answer being laid out.
#[derive(Default)]
pub struct Text {
    buffer: String,
    colour: bool,
}

impl Text {
    pub fn new(colour: bool) -> Self {
        Self { buffer: String::new(), colour }
    }

    pub fn line(&mut self, line: impl Display) {
        let _ = write!(Escaping(&mut self.buffer), "{line}");
        self.blank();
    }

    pub fn styled(&mut self, style: Style, line: impl Display) {
        if !self.colour {
            return self.line(line);
        }
        let _ = writeln!(self.buffer, "{}", style.force_styling(true).apply_to(Safe(line)));
    }

    pub fn blank(&mut self) {
        self.buffer.push('\n');
    }

    /// Something that the reader must know about the answer.
    pub fn note(&mut self, note: impl Display) {
        self.styled(WARNING, format_args!("note: {note}"));
    }

    /// Aligned columns. A heading that starts with `>` sets its column flush right; empty headings take no line,
    /// and an empty column no room.
    pub fn table<const N: usize>(&mut self, headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
        self.styled_table(headings, rows.into_iter().map(|row| (PLAIN, row)));
    }

    pub fn styled_table<const N: usize>(
        &mut self,
        headings: [&str; N],
        rows: impl IntoIterator<Item = (Style, [String; N])>,
    ) {
        let names = headings.map(|heading| heading.trim_start_matches('>').to_owned());
        let heading = names.iter().any(|name| !name.is_empty()).then_some((BOLD, names));
        // All cells lie in one text, each with its end there and its width.
        let (mut all, mut table, mut widths) = (String::new(), Vec::new(), [0; N]);
        for (style, cells) in heading.into_iter().chain(rows) {
            let lay_out = |column: usize| {
                let start = all.len();
                let _ = Escaping(&mut all).write_str(&cells[column]);
                let cell = &all[start..];
                let width = if cell.is_ascii() { cell.len() } else { measure_text_width(cell) };
                widths[column] = width.max(widths[column]);
                (all.len(), width)
            };
            table.push((style, std::array::from_fn::<_, N, _>(lay_out)));
        }
        let (mut start, mut line) = (0, String::new());
        for (style, cells) in table {
            line.clear();
            for (column, (end, width)) in cells.into_iter().enumerate().filter(|&(column, _)| widths[column] > 0) {
                let room = widths[column] - width;
                let before = if headings[column].starts_with('>') { room } else { 0 };
                line.extend(std::iter::repeat_n(' ', before));
                line += &all[std::mem::replace(&mut start, end)..end];
                line.extend(std::iter::repeat_n(' ', room - before + 2));
            }
            self.styled(style, line.trim_end());
        }
    }

    /// One address a line, each as [`at`] has it.
    pub fn addresses(&mut self, addresses: &[Address], gc: u64) {
        let end = format!("{}\n", Stamp::suffix(gc));
        for address in addresses {
            let _ = write!(self.buffer, "{:#x}", address.0);
            self.buffer += &end;
        }
    }

    /// A stack, innermost first.
    pub fn frames(&mut self, frames: &[Frame]) {
        self.frames_from(0, frames);
    }

    /// A part of a stack, which begins at `depth`.
    pub fn frames_from(&mut self, depth: usize, frames: &[Frame]) {
        for (depth, each) in (depth..).zip(frames) {
            self.line(format_args!("  {:<4}{}", format!("#{depth}"), frame(each)));
        }
    }

    pub fn finish(self) -> String {
        self.buffer
    }
}

/// `1.5 MiB`, with a sign if negative.
pub fn size(bytes: impl Into<i128>) -> String {
    let bytes = bytes.into();
    format!("{}{}", if bytes < 0 { "-" } else { "" }, ByteSize(bytes.unsigned_abs() as u64).display().iec())
}

/// `1,234,567`, with a sign if negative.
pub fn count(number: impl Into<i128>) -> String {
    let number = number.into();
    format!("{}{}", if number < 0 { "-" } else { "" }, indicatif::HumanCount(number.unsigned_abs() as u64))
}

/// A difference: `figure` of it, with `+` if it is positive.
pub fn signed(figure: fn(i64) -> String, difference: i64) -> String {
    format!("{}{}", if difference > 0 { "+" } else { "" }, figure(difference))
}

/// `1 object`, `2,000 objects`.
pub fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

/// `mutating; 3 collections completed`.
pub fn cycle(phase: Phase, completed: u64) -> String {
    format!("{phase}; {} completed", counted(completed, "collection"))
}

/// `12.5%`.
pub fn share(part: f64, whole: f64) -> String {
    if whole > 0.0 { format!("{:.1}%", 100.0 * part / whole) } else { String::new() }
}

/// An address that says which collection it is good until, as commands take it back.
pub fn at(address: Address, gc: u64) -> String {
    format!("{address}{}", Stamp::suffix(gc))
}

/// As much of a text as fits on a line beside other things.
pub fn brief(text: &str) -> String {
    console::truncate_str(text, 100, "…").into_owned()
}

/// The text of a value, or nothing.
pub fn or_blank(value: Option<impl Display>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// `function at file:line (module)`, with whatever of that is known.
pub fn frame(frame: &Frame) -> String {
    let name = frame.function.clone().or(frame.pc.map(|pc| pc.to_string())).unwrap_or_else(|| "?".into());
    let module = or_blank(frame.module.as_ref().map(|module| format!(" ({module})")));
    format!("{name}{}{module}", source(frame.file.as_deref(), frame.line))
}

/// ` at file:line`, or nothing.
pub fn source(file: Option<&str>, line: Option<u32>) -> String {
    or_blank(file.map(|file| format!(" at {file}{}", or_blank(line.map(|line| format!(":{line}"))))))
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "a\x1b[2J\n\u{9b}\x7f\u{202e}é";

    #[test]
    fn control_characters_are_spelt_out_and_columns_stay_aligned() {
        let mut text = Text::new(false);
        text.table(["NAME", ">N"], [["\x1b".into(), "1".into()], ["日本".into(), "200".into()]]);
        text.line(HOSTILE);
        let expected = "NAME      N\n\\u{1b}    1\n日本    200\na\\u{1b}[2J\\n\\u{9b}\\u{7f}\\u{202e}é\n";
        assert_eq!(text.finish(), expected);
    }

    #[test]
    fn json_keeps_its_value_and_loses_its_hazards() {
        let line = json_line(&serde_json::to_string(HOSTILE).unwrap());
        assert!(!line.trim_end().contains(is_hazard), "{line:?}");
        assert_eq!(serde_json::from_str::<String>(&line).unwrap(), HOSTILE);
    }

    #[test]
    fn figures_keep_their_sign() {
        assert_eq!(
            [size(-1536), signed(size, 1 << 20), signed(count, -1234567)],
            ["-1.5 KiB", "+1.0 MiB", "-1,234,567"]
        );
    }
}
