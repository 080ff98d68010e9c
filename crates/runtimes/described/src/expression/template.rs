//! Text with expressions between braces, for names and for the values of strings and boxes.

use std::fmt::Write;

use tospace_expression::{Expression, parse};
use tospace_heap::HeapError;

use super::{Compiler, Context, Formula, Scope};

#[derive(Clone, Debug)]
enum Part {
    Literal(String),
    Decimal(Formula),
    Hex(Formula),
    Float(Formula),
    /// The address of UTF-8, and its length unless it ends with a NUL.
    Text(Formula, Option<Formula>),
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Template(Vec<Part>);

impl Template {
    pub fn compile(compiler: &Compiler<'_>, text: &str, scope: Scope<'_>, line: usize) -> Result<Self, String> {
        let (mut parts, mut rest) = (Vec::new(), text);
        let literal = |text: &str| (!text.is_empty()).then(|| Part::Literal(text.replace("}}", "}")));
        while let Some((before, after)) = rest.split_once('{') {
            parts.extend(literal(before));
            if let Some(after) = after.strip_prefix('{') {
                parts.extend(literal("{"));
                rest = after;
                continue;
            }
            let (hole, after) = after.split_once('}').ok_or("a `{` is not closed: write `{{` for a plain one")?;
            parts.push(Self::hole(compiler, &parse(hole)?, scope, line)?);
            rest = after;
        }
        parts.extend(literal(rest));
        Ok(Self(parts))
    }

    fn hole(compiler: &Compiler<'_>, hole: &Expression, scope: Scope<'_>, line: usize) -> Result<Part, String> {
        let formula = |expression| compiler.lower(expression, scope).map(|node| Formula { node, line });
        let Expression::Call(form, arguments) = hole else { return formula(hole).map(Part::Decimal) };
        Ok(match (form.as_str(), &arguments[..]) {
            ("hex", [number]) => Part::Hex(formula(number)?),
            ("float", [bits]) => Part::Float(formula(bits)?),
            ("text", [address]) => Part::Text(formula(address)?, None),
            ("text", [address, length]) => Part::Text(formula(address)?, Some(formula(length)?)),
            _ => Part::Decimal(formula(hole)?),
        })
    }

    /// The text, if it has no expression in it.
    pub fn literal(&self) -> Option<String> {
        self.0.iter().map(|part| if let Part::Literal(text) = part { Some(text.as_str()) } else { None }).collect()
    }

    /// Each of the target's strings is cut at `limit` bytes.
    pub fn render(&self, context: &mut Context<'_, '_>, limit: usize) -> Result<String, HeapError> {
        let mut text = String::new();
        for part in &self.0 {
            let _ = match part {
                Part::Literal(literal) => write!(text, "{literal}"),
                Part::Decimal(formula) => write!(text, "{}", formula.number(context)? as i64),
                Part::Hex(formula) => write!(text, "{:#x}", formula.number(context)?),
                Part::Float(formula) => write!(text, "{:?}", f64::from_bits(formula.number(context)?)),
                Part::Text(address, length) => {
                    let address = address.address(context)?;
                    let length = length.as_ref().map(|length| length.number(context)).transpose()?;
                    let mut bytes = Vec::new();
                    for index in 0..length.unwrap_or(u64::MAX).min(limit as u64) {
                        match context.pages.uint(address + index, 1)? {
                            0 if length.is_none() => break,
                            byte => bytes.push(byte as u8),
                        }
                    }
                    let cut = bytes.len() == limit && length != Some(limit as u64);
                    write!(text, "{}{}", String::from_utf8_lossy(&bytes), if cut { "…" } else { "" })
                }
            };
        }
        Ok(text)
    }
}
