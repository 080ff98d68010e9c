//! From text to a tree, by recursive descent.

use crate::lexer::{Lexer, integer};
use crate::{Binary, Expression, Unary};

/// The most operands, members and casts in one expression.
pub const STEPS: usize = 1000;
pub const NESTING: usize = 40;
/// The most members, subscripts or casts in a row. With [`NESTING`] and [`STEPS`] it bounds the depth of a tree.
const CHAIN: usize = 100;

/// Loosest first, and as in Rust: `a & 1 == 0` compares `a & 1`.
const LEVELS: [&[(&str, Binary)]; 9] = {
    use Binary::*;
    [
        &[("||", LogicalOr)],
        &[("&&", LogicalAnd)],
        &[("==", Equal), ("!=", NotEqual), ("<", Less), (">=", NotLess), (">", Greater), ("<=", NotGreater)],
        &[("|", Or)],
        &[("^", Xor)],
        &[("&", And)],
        &[("<<", ShiftLeft), (">>", ShiftRight)],
        &[("+", Add), ("-", Subtract)],
        &[("*", Multiply), ("/", Divide), ("%", Remainder)],
    ]
};

const PREFIXES: [(&str, Unary); 5] = [
    ("-", Unary::Negate),
    ("~", Unary::Complement),
    ("!", Unary::Not),
    ("&", Unary::AddressOf),
    ("*", Unary::Dereference),
];

type Parsed = Result<Expression, String>;

/// The error says what was expected, and where.
pub fn parse(text: &str) -> Parsed {
    let mut parser = Parser { lexer: Lexer { rest: text }, depth: 0, steps: 0 };
    let expression = parser.expression()?;
    parser.lexer.finish().map(|()| expression)
}

struct Parser<'a> {
    lexer: Lexer<'a>,
    depth: usize,
    steps: usize,
}

impl Parser<'_> {
    fn step(&mut self) -> Result<(), String> {
        self.steps += 1;
        (self.steps <= STEPS).then_some(()).ok_or_else(|| format!("the expression has more than {STEPS} steps"))
    }

    fn nested(&mut self, parse: fn(&mut Self) -> Parsed) -> Parsed {
        if self.depth == NESTING {
            return Err(format!("the expression nests more than {NESTING} deep"));
        }
        self.depth += 1;
        let expression = parse(self);
        self.depth -= 1;
        expression
    }

    fn expression(&mut self) -> Parsed {
        self.nested(|this| {
            let condition = this.binary(0)?;
            if !this.lexer.eat("?") {
                return Ok(condition);
            }
            let yes = this.expression()?;
            this.lexer.expect(":")?;
            Ok(Expression::Choose(Box::new([condition, yes, this.expression()?])))
        })
    }

    /// Operands joined by operators of `loosest` or a tighter level.
    fn binary(&mut self, loosest: usize) -> Parsed {
        let (first, mut rest) = (self.cast()?, Vec::new());
        loop {
            let next = self.lexer.mark();
            let mut operators =
                (loosest..LEVELS.len()).flat_map(|level| LEVELS[level].iter().map(move |it| (level, it)));
            let Some((level, &(mark, operator))) = operators.find(|(_, (mark, _))| Some(*mark) == next) else {
                return Ok(if rest.is_empty() { first } else { Expression::Binary(first.into(), rest) });
            };
            self.lexer.eat(mark);
            rest.push((operator, self.binary(level + 1)?));
        }
    }

    fn cast(&mut self) -> Parsed {
        let mut expression = self.unary()?;
        for _ in 0..=CHAIN {
            if !self.lexer.eat_word("as") {
                return Ok(expression);
            }
            self.step()?;
            expression = Expression::Cast(expression.into(), self.type_name()?);
        }
        Err(format!("the expression has more than {CHAIN} casts in a row"))
    }

    fn unary(&mut self) -> Parsed {
        self.step()?;
        match PREFIXES.into_iter().find(|(mark, _)| self.lexer.eat(mark)) {
            Some((_, operator)) => Ok(Expression::Unary(operator, self.nested(Self::unary)?.into())),
            None => self.postfix(),
        }
    }

    fn postfix(&mut self) -> Parsed {
        let mut expression = self.atom()?;
        for _ in 0..=CHAIN {
            if self.lexer.eat(".") || self.lexer.eat("->") {
                self.step()?;
                let name = self.lexer.word().ok_or_else(|| self.lexer.expected("a member's name"))?;
                expression = Expression::Member(expression.into(), name.into());
            } else if self.lexer.eat("[") {
                expression = Expression::Index(Box::new([expression, self.expression()?]));
                self.lexer.expect("]")?;
            } else {
                return Ok(expression);
            }
        }
        Err(format!("the expression has more than {CHAIN} members and subscripts in a row"))
    }

    fn atom(&mut self) -> Parsed {
        if let Some(text) = self.lexer.text()? {
            return Ok(Expression::Text(text));
        } else if let Some(number) = self.lexer.float() {
            return Ok(Expression::Float(number));
        }
        let expression = if self.lexer.eat("(") {
            self.expression()?
        } else {
            let word = self.lexer.word().ok_or_else(|| self.lexer.expected("a name or a number"))?;
            if word.starts_with(|c: char| c.is_ascii_digit()) {
                return integer(word).map(Expression::Integer);
            } else if !self.lexer.eat("(") {
                return Ok(Expression::Name(word.into()));
            }
            if word == "sizeof" {
                self.skip_type_keyword();
            }
            let mut arguments = vec![self.expression()?];
            while self.lexer.eat(",") {
                arguments.push(self.expression()?);
            }
            Expression::Call(word.into(), arguments)
        };
        self.lexer.expect(")").map(|()| expression)
    }

    fn skip_type_keyword(&mut self) {
        let _ = self.lexer.eat_word("struct") || self.lexer.eat_word("union");
    }

    fn type_name(&mut self) -> Result<String, String> {
        self.skip_type_keyword();
        self.lexer.word().map(String::from).ok_or_else(|| self.lexer.expected("a type's name"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn operators_bind_as_documented() {
        for (text, same) in [
            ("a & 1 == 0 || b && c", "((a & 1) == 0) || (b && c)"),
            ("-a.b[1] as struct T", "(-((a.b)[1])) as T"),
            ("a ? b : c ? d : e", "a ? b : (c ? d : e)"),
            ("a->0.1 < 1.5", "((a.`0`).`1`) < 1.50"),
            (r#"m['\u00e9"\ud83d\ude00']"#, r#"m["é\"😀"]"#),
        ] {
            let flat = |text| {
                format!("{:?}", parse(text).unwrap()).replace(|c| "()[], ".contains(c), "").replace("Binary", "")
            };
            assert_eq!(flat(text), flat(same), "{text}");
        }
        let [one, two, three] = [1, 2, 3].map(Expression::Integer);
        let product = Expression::Binary(two.into(), vec![(Binary::Multiply, three)]);
        assert_eq!(parse("1 + 2 * 3"), Ok(Expression::Binary(one.into(), vec![(Binary::Add, product)])));
    }

    #[test]
    fn errors_say_where() {
        assert_eq!(parse("a = 1").unwrap_err(), "expected an operator before `= 1`");
        assert_eq!(parse("a[\"k]").unwrap_err(), "a quote is not closed");
        assert!(parse(&"(".repeat(100_000)).unwrap_err().contains("nests more than"));
        assert!(parse(&"a.".repeat(100_000)).unwrap_err().contains("in a row"));
    }

    #[test]
    fn any_text_is_parsed_or_refused() {
        let mut random = fastrand::Rng::with_seed(1);
        let parts =
            ["a", "1", "1.5", ".", "[", "]", "(", ")", "\"", "\\", "u", "é", "`", "::", "as ", "-", "==", "?", ":"];
        let texts =
            (0..20_000).map(|length| String::from_iter((0..length % 9).map(|_| parts[random.usize(..parts.len())])));
        assert!(texts.filter(|text| parse(text).is_ok()).count() > 100);
    }
}
