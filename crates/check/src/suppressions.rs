//! The file that names findings to be set aside. A line is `KIND: PATTERN`, or a pattern alone for every kind.

use std::path::Path;

use tospace_files::read_stored;
use tospace_protocol::{Error, ErrorKind, Finding, FindingKind};
use wildmatch::WildMatch;

use crate::run::file_name;

const MOST_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub struct Suppressions(Vec<Suppression>);

struct Suppression {
    line: String,
    kind: Option<FindingKind>,
    pattern: WildMatch,
    is_used: bool,
}

impl Suppressions {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let text = read_stored(path, "file of suppressions", MOST_BYTES)?;
        Self::parse(&text)
            .map_err(|(line, why)| Error::new(ErrorKind::BadFile, format!("{}:{line}: {why}", path.display())))
    }

    /// An error has the number of its line.
    pub fn parse(text: &str) -> Result<Self, (usize, String)> {
        let lines =
            text.lines().flat_map(|line| line.split('\r')).map(|line| line.split('#').next().unwrap_or(line).trim());
        let parse = |(number, line)| Suppression::parse(line).map_err(|why| (number, why));
        (1..).zip(lines).filter(|(_, line)| !line.is_empty()).map(parse).collect::<Result<_, _>>().map(Self)
    }

    /// The first line that matches.
    pub fn matching(&mut self, program: &Path, finding: &Finding) -> Option<String> {
        let file = finding.file.as_ref().map(|file| file_name(file.as_ref()));
        let names = [finding.function.clone(), finding.file.clone(), file, place(finding), Some(file_name(program))];
        let matches = |it: &&mut Suppression| {
            it.kind.is_none_or(|kind| kind == finding.kind)
                && names.iter().flatten().any(|name| it.pattern.matches(name))
        };
        let mut first = None;
        for suppression in self.0.iter_mut().filter(matches) {
            suppression.is_used = true;
            first.get_or_insert_with(|| suppression.line.clone());
        }
        first
    }

    pub fn unused(self) -> Vec<String> {
        self.0.into_iter().filter(|it| !it.is_used).map(|it| it.line).collect()
    }
}

impl Suppression {
    fn parse(line: &str) -> Result<Self, String> {
        // Two colons are part of a name.
        let (kind, pattern) = line.split_once(':').filter(|(_, rest)| !rest.starts_with(':')).unwrap_or(("*", line));
        let kind = match kind.trim().to_lowercase().replace(['_', ' '], "-") {
            any if any == "*" => None,
            word => Some(serde_json::from_value(word.into()).map_err(|why| format!("no such kind of finding: {why}"))?),
        };
        if pattern.trim().is_empty() {
            return Err("name a function, a file, a field or a program after the colon, or write * for all".into());
        }
        Ok(Self { line: line.into(), kind, pattern: WildMatch::new_case_insensitive(pattern.trim()), is_used: false })
    }
}

/// The damaged place, with no index or address: `Pair.tail`, `Vector[]`, or the name of a root.
pub fn place(finding: &Finding) -> Option<String> {
    let (holder, field) = (finding.holder_type.as_deref(), finding.field.as_deref());
    let is_address = |name: &&str| name.starts_with("0x");
    match (holder, field.filter(|name| !is_address(name))) {
        (Some(holder), Some(field)) if field.starts_with('[') => Some(format!("{holder}[]")),
        (Some(holder), Some(field)) => Some(format!("{holder}.{field}")),
        (holder, field) => holder.or(field).map(Into::into),
    }
}

/// The narrowest line that suppresses a finding.
pub fn line_for(program: &Path, finding: &Finding) -> String {
    let name = finding.function.clone().or_else(|| place(finding)).unwrap_or_else(|| file_name(program));
    format!("{}: {}", finding.kind, name.replace('#', "?"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn finding() -> Finding {
        let (function, file) = (Some("vm::car".into()), Some("/src/lists.rs".into()));
        let (holder_type, field) = (Some("Pair".into()), Some("tail".into()));
        Finding { kind: FindingKind::StalePointer, function, file, holder_type, field, ..Finding::default() }
    }

    fn matches(text: &str) -> bool {
        Suppressions::parse(text).unwrap().matching("/bin/lisp".as_ref(), &finding()).is_some()
    }

    #[test]
    fn a_line_matches_a_function_a_file_a_field_or_a_program() {
        let typed = "# Theirs.\r\n\r\n  Stale-Pointer :  VM::*  # Reported.\r\n";
        for text in ["vm::car", "*: lists.rs", "/src/*", "stale-pointer:Pair.tail", "lisp", typed] {
            assert!(matches(text), "{text}");
        }
        assert!(matches(&line_for("lisp".as_ref(), &finding())));
        for text in ["", "car", "bad-root: *", "Pair.head", "# vm::car"] {
            assert!(!matches(text), "{text}");
        }
    }

    #[test]
    fn a_mistake_is_refused_with_its_line() {
        let (line, why) = Suppressions::parse("a\r\n\r\nstale: b").err().unwrap();
        assert!(line == 3 && why.contains("`stale`") && why.contains("`stale-pointer`"), "{line}: {why}");
        assert_eq!(Suppressions::parse("bad-root:").err().unwrap().0, 1);
    }
}
