//! From a line to statements.

pub enum Expression {
    Integer(i64),
    Float(f64),
    Text(String),
    Name(String),
    Call(String, Vec<Expression>),
    Field(Box<Expression>, String),
    Element(Box<Expression>, Box<Expression>),
}

pub struct Statement {
    pub place: Option<Expression>,
    pub value: Expression,
}

pub fn parse(line: &str) -> Result<Vec<Statement>, String> {
    let mut parser = Parser { rest: line };
    let mut statements = Vec::new();
    while !parser.rest.trim().is_empty() {
        let first = parser.expression()?;
        statements.push(match parser.eat('=') {
            true => Statement { place: Some(first), value: parser.expression()? },
            false => Statement { place: None, value: first },
        });
        if !parser.rest.trim().is_empty() {
            parser.expect(';')?;
        }
    }
    Ok(statements)
}

struct Parser<'a> {
    rest: &'a str,
}

impl<'a> Parser<'a> {
    fn eat(&mut self, mark: char) -> bool {
        self.rest.trim_start().strip_prefix(mark).map(|rest| self.rest = rest).is_some()
    }

    fn expect(&mut self, mark: char) -> Result<(), String> {
        self.eat(mark).then_some(()).ok_or_else(|| format!("expected {mark} before {:?}", self.rest))
    }

    fn take(&mut self, belongs: fn(char) -> bool) -> &'a str {
        let (taken, rest) = self.rest.split_at(self.rest.find(|c| !belongs(c)).unwrap_or(self.rest.len()));
        self.rest = rest;
        taken
    }

    fn name(&mut self) -> Result<String, String> {
        match self.take(|c| c.is_alphanumeric() || c == '_') {
            "" => Err(format!("expected a name before {:?}", self.rest)),
            name => Ok(name.to_owned()),
        }
    }

    fn expression(&mut self) -> Result<Expression, String> {
        let mut expression = self.atom()?;
        loop {
            if self.eat('.') {
                expression = Expression::Field(expression.into(), self.name()?);
            } else if self.eat('[') {
                expression = Expression::Element(expression.into(), self.expression()?.into());
                self.expect(']')?;
            } else {
                return Ok(expression);
            }
        }
    }

    fn atom(&mut self) -> Result<Expression, String> {
        self.rest = self.rest.trim_start();
        if self.eat('"') {
            let text = self.take(|c| c != '"').to_owned();
            return self.expect('"').map(|()| Expression::Text(text));
        }
        if self.rest.starts_with(|c: char| c.is_ascii_digit() || c == '-') {
            let digits = self.take(|c| c.is_ascii_alphanumeric() || c == '.' || c == '-');
            let integer = digits.strip_prefix("0x").map_or_else(|| digits.parse(), |hex| i64::from_str_radix(hex, 16));
            let number = integer.map(Expression::Integer).or_else(|_| digits.parse().map(Expression::Float));
            return number.map_err(|_| format!("{digits} is not a number"));
        }
        let name = self.name()?;
        if !self.eat('(') {
            return Ok(Expression::Name(name));
        }
        let mut arguments = Vec::new();
        while !self.eat(')') {
            if !arguments.is_empty() {
                self.expect(',')?;
            }
            arguments.push(self.expression()?);
        }
        Ok(Expression::Call(name, arguments))
    }
}
