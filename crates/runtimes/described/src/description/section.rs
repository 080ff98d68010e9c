//! One table of a description, read with the line of every key at hand.

use std::ops::Range;

use toml::Spanned;
use toml::de::{DeTable, DeValue};
use tospace_heap::suggest;

use crate::expression::{Compiler, Formula, Node, Scope, Template};
use crate::threads::Code;

/// Something wrong in a description.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Mistake {
    pub line: usize,
    pub message: String,
}

pub(super) type Outcome<T> = Result<T, Mistake>;

/// The offset at which each line of a text starts.
pub(super) struct LineStarts(Vec<usize>);

impl LineStarts {
    pub fn new(text: &str) -> Self {
        Self(std::iter::once(0).chain(text.match_indices('\n').map(|(offset, _)| offset + 1)).collect())
    }

    pub fn line(&self, span: Range<usize>) -> usize {
        self.0.partition_point(|&start| start <= span.start)
    }
}

/// A value, with its key for messages.
#[derive(Clone, Copy)]
pub(super) struct Item<'a> {
    pub key: &'a str,
    value: &'a Spanned<DeValue<'a>>,
    lines: &'a LineStarts,
}

impl<'a> Item<'a> {
    pub fn line(self) -> usize {
        self.lines.line(self.value.span())
    }

    pub fn mistake(self, what: impl std::fmt::Display) -> Mistake {
        Mistake { line: self.line(), message: format!("`{}`: {what}", self.key) }
    }

    fn expected(self, what: &str) -> Mistake {
        self.mistake(format!("expected {what}, and found a TOML {}", self.value.get_ref().type_str()))
    }

    pub fn text(self) -> Outcome<&'a str> {
        self.value.get_ref().as_str().ok_or_else(|| self.expected("a string"))
    }

    pub fn flag(self) -> Outcome<bool> {
        self.value.get_ref().as_bool().ok_or_else(|| self.expected("true or false"))
    }

    pub fn whole_number(self) -> Outcome<u64> {
        let number = self.value.get_ref().as_integer().and_then(|it| u64::from_str_radix(it.as_str(), it.radix()).ok());
        number.ok_or_else(|| self.expected("a whole number, not below 0"))
    }

    /// An expression's text. A number or a boolean is one too.
    pub fn source(self) -> Outcome<String> {
        match self.value.get_ref() {
            DeValue::String(text) => Ok(text.to_string()),
            DeValue::Integer(number) => Ok(number.to_string().trim_start_matches('+').to_owned()),
            DeValue::Boolean(flag) => Ok(flag.to_string()),
            _ => Err(self.expected("an expression")),
        }
    }

    pub fn formula(self, compiler: &Compiler<'_>, scope: Scope<'_>) -> Outcome<Formula> {
        let node = compiler.compile(&self.source()?, scope).map_err(|why| self.mistake(why))?;
        Ok(Formula { node, line: self.line() })
    }

    pub fn template(self, compiler: &Compiler<'_>, scope: Scope<'_>) -> Outcome<Template> {
        Template::compile(compiler, self.text()?, scope, self.line()).map_err(|why| self.mistake(why))
    }

    pub fn constant(self, compiler: &Compiler<'_>) -> Outcome<u64> {
        let constant = self.formula(compiler, &[])?.node.constant();
        constant.ok_or_else(|| self.mistake("this must be a constant, not something that is read from the target"))
    }

    pub fn function(self, compiler: &Compiler<'_>) -> Outcome<Vec<Code>> {
        compiler.function(&self.source()?).map_err(|why| self.mistake(why))
    }

    /// The items of an array, or else this one alone.
    pub fn each(self) -> impl Iterator<Item = Self> {
        let values = self.value.get_ref().as_array().map_or(std::slice::from_ref(self.value), |array| array);
        values.iter().map(move |value| Self { value, ..self })
    }

    pub fn table(self) -> Outcome<Section<'a>> {
        let table = self.value.get_ref().as_table().ok_or_else(|| self.expected("a table"))?;
        Ok(Section { title: self.key, table: Some(table), line: self.line(), lines: self.lines })
    }
}

/// A table. One that is absent has no keys.
#[derive(Clone, Copy)]
pub(super) struct Section<'a> {
    title: &'a str,
    table: Option<&'a DeTable<'a>>,
    pub line: usize,
    lines: &'a LineStarts,
}

impl<'a> Section<'a> {
    pub fn top(table: &'a DeTable<'a>, lines: &'a LineStarts) -> Self {
        Self { title: "description", table: Some(table), line: 1, lines }
    }

    pub fn items(self) -> impl Iterator<Item = Item<'a>> {
        let entries = self.table.into_iter().flatten();
        entries.map(move |(key, value)| Item { key: key.get_ref(), value, lines: self.lines })
    }

    /// Refuses any key that is not among the words of `keys`.
    pub fn allow(self, keys: &str) -> Outcome<Self> {
        let Some(stray) = self.items().find(|item| !keys.split(' ').any(|key| key == item.key)) else {
            return Ok(self);
        };
        let advice =
            suggest(stray.key, keys.split(' ')).unwrap_or_else(|| format!("it has {}", keys.replace(' ', ", ")));
        Err(stray.mistake(format!("`{}` has no such key: {advice}", self.title)))
    }

    pub fn mistake(self, what: impl std::fmt::Display) -> Mistake {
        Mistake { line: self.line, message: format!("`{}` {what}", self.title) }
    }

    /// Refuses a key that is there, if it contradicts something.
    pub fn refuse_if(self, contradicts: bool, key: &str, why: impl std::fmt::Display) -> Outcome<()> {
        self.get(key).filter(|_| contradicts).map_or(Ok(()), |item| Err(item.mistake(why)))
    }

    pub fn get(self, key: &str) -> Option<Item<'a>> {
        self.items().find(|item| item.key == key)
    }

    pub fn need(self, key: &str) -> Outcome<Item<'a>> {
        self.get(key).ok_or_else(|| self.mistake(format!("needs the key `{key}`")))
    }

    pub fn optional<T>(self, key: &str, read: impl FnOnce(Item<'a>) -> Outcome<T>) -> Outcome<Option<T>> {
        self.get(key).map(read).transpose()
    }

    /// Reads one item, or each of an array.
    pub fn list<T>(self, key: &str, read: impl FnMut(Item<'a>) -> Outcome<T>) -> Outcome<Vec<T>> {
        self.get(key).into_iter().flat_map(Item::each).map(read).collect()
    }

    pub fn section(self, title: &'a str) -> Outcome<Self> {
        Ok(self.optional(title, Item::table)?.unwrap_or(Self { title, table: None, ..self }))
    }

    pub fn flag(self, key: &str) -> Outcome<bool> {
        Ok(self.optional(key, Item::flag)?.unwrap_or(false))
    }

    pub fn text_or(self, key: &str, default: &'a str) -> Outcome<&'a str> {
        Ok(self.optional(key, Item::text)?.unwrap_or(default))
    }

    pub fn formula(self, key: &str, compiler: &Compiler<'_>, scope: Scope<'_>) -> Outcome<Option<Formula>> {
        self.optional(key, |item| item.formula(compiler, scope))
    }

    pub fn formula_or(self, key: &str, compiler: &Compiler<'_>, scope: Scope<'_>, default: u64) -> Outcome<Formula> {
        Ok(self.formula(key, compiler, scope)?.unwrap_or(Formula { node: Node::Constant(default), line: self.line }))
    }

    /// A constant that `fits`, which `rule` puts in words.
    pub fn constant_or(
        self,
        key: &str,
        compiler: &Compiler<'_>,
        default: u64,
        (fits, rule): (fn(u64) -> bool, &str),
    ) -> Outcome<u64> {
        let Some(item) = self.get(key) else { return Ok(default) };
        Some(item.constant(compiler)?)
            .filter(|&it| fits(it))
            .ok_or_else(|| item.mistake(format!("this must be {rule}")))
    }
}

pub(super) const ANY: (fn(u64) -> bool, &str) = (|_| true, "");
