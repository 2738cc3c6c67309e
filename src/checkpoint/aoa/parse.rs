//! From text to statements.

use std::ops::Range;

use super::action::{Action, Attribute, AttributeValue, FLAGS, KEYWORDS};
use super::fault::{Checked, Fault, Span, fault, require};
use super::limits::{Budget, TOKEN_BYTES};
use super::pattern::Pattern;
use super::reserved::refuse_reserved;

/// The name that stands for no tensor.
pub(super) const NOTHING: &str = "_";

pub(super) fn nothing_is_read() -> Fault {
    fault!(Undefined, "`{NOTHING}` is no tensor, so it cannot be read")
}

#[derive(Clone, Debug)]
pub(super) struct Operand {
    pub name: String,
    pub range: Option<Range<usize>>,
    pub transposed: bool,
    pub span: Span,
}

impl Operand {
    pub fn is_nothing(&self) -> bool {
        self.name == NOTHING && self.range.is_none()
    }

    pub fn has_star(&self) -> bool {
        self.name.contains('*')
    }

    /// How many names it stands for, if a star stands for one.
    pub fn count(&self) -> usize {
        self.range.as_ref().map_or(1, Range::len)
    }

    /// One of the [`count`](Self::count) names.
    pub fn member(&self, index: usize) -> String {
        match &self.range {
            Some(range) => format!("{}_{}", self.name, range.start + index),
            None => self.name.clone(),
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Statement {
    pub left: Vec<Operand>,
    pub right: Vec<Operand>,
    pub action: Action,
    /// As they are written, for messages.
    pub attributes: String,
    pub reversed: bool,
    /// Whether it may match nothing.
    pub optional: bool,
    pub span: Span,
}

impl Statement {
    pub fn operands(&self) -> impl DoubleEndedIterator<Item = &Operand> {
        self.left.iter().chain(&self.right)
    }

    pub fn reversed(&self) -> Checked<Self> {
        let action = self.action.reversed().map_err(|fault| fault.at(&self.span))?;
        let mut this = Self { action, reversed: !self.reversed, ..self.clone() };
        std::mem::swap(&mut this.left, &mut this.right);
        Ok(this)
    }

    /// The same for the tensors whose names start with `prefix`.
    pub fn under(&self, prefix: &str) -> Self {
        let mut this = self.clone();
        for operand in this.left.iter_mut().chain(&mut this.right) {
            operand.name.insert_str(0, prefix);
        }
        this
    }

    /// Finds what is wrong whatever the tensors are, so that it shows in a skipped statement too.
    fn check(&self) -> Checked<()> {
        let mut named = self.operands().filter(|operand| !operand.is_nothing()).peekable();
        let anchor =
            *named.peek().ok_or_else(|| fault!(Syntax, "the statement names no tensor"))?;
        let wanted = Pattern::new(&anchor.name).placeholders();
        for operand in named {
            let name = &operand.name;
            let pattern = Pattern::new(&operand.name);
            let check = || {
                pattern.check()?;
                require!(
                    pattern.placeholders() == wanted,
                    Pattern,
                    "{name:?} and {:?} hold different placeholders",
                    anchor.name
                );
                refuse_reserved(&operand.member(0))
            };
            check().map_err(|fault| fault.at(&operand.span))?;
        }
        if let Action::Stack { join, .. } | Action::Unstack { join, .. } = self.action {
            let stacks = matches!(self.action, Action::Stack { .. });
            let members = if stacks { &self.left } else { &self.right };
            let alone = join.is_some() || members.len() == 1;
            require!(
                members.iter().all(|o| !o.has_star() || (alone && o.range.is_none())),
                Pattern,
                "a star numbers a whole stack, so it takes no range, and no neighbour without `axis`"
            );
        }
        let count = |side: &[Operand]| side.iter().fold(0, |n, o| o.count().saturating_add(n));
        let inputs = count(&self.left);
        let outputs = count(&self.right);
        match self.operands().any(Operand::has_star) && (inputs == 1 || outputs == 1) {
            true => Ok(()),
            false => self.action.check_counts(inputs, outputs),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Token<'a> {
    Name(&'a str),
    Number(usize),
    Quoted(&'a str),
    Symbol(&'static str),
    /// Of the line, or of what comes before a comment.
    End,
}

/// Reads one line, a token ahead.
#[derive(Clone)]
struct Parser<'a> {
    /// Up to the end of the line.
    text: &'a str,
    token: Token<'a>,
    span: Span,
    previous_end: usize,
    operands: &'a Budget,
}

pub(super) fn program(text: &str) -> Checked<Vec<Statement>> {
    let mut statements = Vec::new();
    let mut start = 0;
    let operands = &Budget::operands();
    for line in text.split('\n') {
        let text = &text[..start + line.len()];
        let span = start..start;
        let mut parser = Parser { text, token: Token::End, span, previous_end: start, operands };
        parser.advance()?;
        while parser.token != Token::End {
            statements.push(parser.statement()?);
        }
        start = text.len() + 1;
    }
    Ok(statements)
}

impl<'a> Parser<'a> {
    fn advance(&mut self) -> Checked<()> {
        self.previous_end = self.span.end;
        let rest = self.text[self.span.end..].trim_start_matches([' ', '\t']);
        let start = self.text.len() - rest.len();
        let run = |fits: fn(char) -> bool| rest.find(|c| !fits(c)).unwrap_or(rest.len());
        let refuse = |fault: Fault, len: usize| Err(fault.at(&(start..start + len)));
        let (token, len) = match rest.chars().next() {
            None | Some('#') => (Token::End, 0),
            Some('a'..='z' | 'A'..='Z' | '_') => {
                let len = run(|c| c.is_ascii_alphanumeric() || "_.$*".contains(c));
                (Token::Name(&rest[..len]), len)
            }
            Some('0'..='9') => {
                let len = run(|c| c.is_ascii_digit());
                match rest[..len].parse() {
                    Ok(number) => (Token::Number(number), len),
                    Err(_) => return refuse(fault!(Syntax, "the number is too large"), len),
                }
            }
            Some(quote @ ('\'' | '"')) => match rest[1..].find(quote) {
                Some(len) => (Token::Quoted(&rest[1..=len]), len + 2),
                None => return refuse(fault!(Syntax, "the string does not end on its line"), 1),
            },
            Some(c) => {
                let symbols = ["->", "^T", ",", "=", "[", ":", "]"];
                match symbols.into_iter().find(|symbol| rest.starts_with(symbol)) {
                    Some(symbol) => (Token::Symbol(symbol), symbol.len()),
                    None => return refuse(fault!(Syntax, "stray character {c:?}"), c.len_utf8()),
                }
            }
        };
        if len > TOKEN_BYTES {
            let fault = fault!(Limit, "this has {len} bytes, and the limit is {TOKEN_BYTES}");
            return refuse(fault, len);
        }
        self.token = token;
        self.span = start..start + len;
        Ok(())
    }

    fn expected<T>(&self, what: &str) -> Checked<T> {
        let found = match self.token {
            Token::End => "the end of the line".to_owned(),
            _ => format!("{:?}", &self.text[self.span.clone()]),
        };
        Err(fault!(Syntax, "expected {what}, found {found}").at(&self.span))
    }

    fn accept(&mut self, symbol: &'static str) -> Checked<bool> {
        let found = self.token == Token::Symbol(symbol);
        if found {
            self.advance()?;
        }
        Ok(found)
    }

    fn expect(&mut self, symbol: &'static str) -> Checked<()> {
        if self.accept(symbol)? { Ok(()) } else { self.expected(&format!("`{symbol}`")) }
    }

    fn number(&mut self) -> Checked<usize> {
        let Token::Number(number) = self.token else { return self.expected("a number") };
        self.advance()?;
        Ok(number)
    }

    fn statement(&mut self) -> Checked<Statement> {
        let start = self.span.start;
        let optional = self.accept_optional()?;
        let mut left = vec![self.operand(true)?];
        while self.accept(",")? {
            left.push(self.operand(true)?);
        }
        self.expect("->")?;
        let mut right = vec![self.operand(false)?];
        let mut attributes = Vec::new();
        let mut operands_end = self.previous_end;
        while self.accept(",")? {
            if attributes.is_empty() && !self.is_at_attribute()? {
                right.push(self.operand(false)?);
                operands_end = self.previous_end;
            } else {
                attributes.push(self.attribute(&attributes)?);
            }
        }
        if !matches!(self.token, Token::End | Token::Name(_)) {
            return self.expected("`,` or the end of the statement");
        }
        let span = start..self.previous_end;
        let here = |fault: Fault| fault.at(&span);
        let is_nothing = |side: &[Operand]| matches!(side, [only] if only.is_nothing());
        let action =
            Action::new(attributes, is_nothing(&left), is_nothing(&right)).map_err(here)?;
        let attributes =
            self.text[operands_end..span.end].replace('\t', " ").chars().take(400).collect();
        let statement = Statement {
            left,
            right,
            action,
            attributes,
            reversed: false,
            optional,
            span: span.clone(),
        };
        statement.check().map_err(here)?;
        Ok(statement)
    }

    /// Only the `:` tells the mark from a tensor of that name.
    fn accept_optional(&mut self) -> Checked<bool> {
        if self.token != Token::Name("optional") {
            return Ok(false);
        }
        let mut ahead = self.clone();
        ahead.advance()?;
        let found = ahead.accept(":")?;
        if found {
            *self = ahead;
        }
        Ok(found)
    }

    fn operand(&mut self, on_the_left: bool) -> Checked<Operand> {
        let start = self.span.start;
        self.operands.spend(1).map_err(|fault| fault.at(&self.span))?;
        let name = match self.token {
            Token::Name(name) if !FLAGS.contains(&name) && !KEYWORDS.contains(&name) => name,
            Token::Name(_) => return self.expected("a tensor's name, which cannot be a keyword"),
            _ => return self.expected("a tensor's name"),
        };
        self.advance()?;
        let mut range = None;
        if self.accept("[")? {
            let first = self.number()?;
            self.expect(":")?;
            let end = self.number()?;
            self.expect("]")?;
            if first >= end {
                let fault = fault!(Syntax, "the range {first}:{end} is empty");
                return Err(fault.at(&(start..self.previous_end)));
            }
            range = Some(first..end);
        }
        if !on_the_left && self.token == Token::Symbol("^T") {
            return Err(fault!(Syntax, "`^T` can only stand on the left").at(&self.span));
        }
        let transposed = self.accept("^T")?;
        Ok(Operand { name: name.to_owned(), range, transposed, span: start..self.previous_end })
    }

    /// Only the `=` tells an attribute such as `stack` from a tensor of that name.
    fn is_at_attribute(&self) -> Checked<bool> {
        let Token::Name(name) = self.token else { return Ok(false) };
        let mut ahead = self.clone();
        ahead.advance()?;
        Ok(FLAGS.contains(&name) || ahead.token == Token::Symbol("="))
    }

    fn attribute(&mut self, earlier: &[Attribute<'_>]) -> Checked<Attribute<'a>> {
        let Token::Name(name) = self.token else { return self.expected("an attribute") };
        let start = self.span.start;
        self.advance()?;
        let mut setting = AttributeValue::Flag;
        if !FLAGS.contains(&name) {
            self.expect("=")?;
            setting = match self.token {
                Token::Number(number) => AttributeValue::Number(number),
                Token::Quoted(text) => AttributeValue::Text(text),
                _ => return self.expected("a number or a string in quotes"),
            };
            self.advance()?;
        }
        let attribute = Attribute { name, setting, span: start..self.previous_end };
        attribute.check_name(earlier).map_err(|fault| fault.at(&attribute.span))?;
        Ok(attribute)
    }
}
