//! Which names a program has among its operands, before any is expanded.

use std::collections::HashSet;

use super::parse::{Operand, Statement};
use super::pattern::Pattern;

pub(crate) struct Named<'s> {
    literal: HashSet<&'s str>,
    /// Patterns and ranges, as [`without_numbers`] leaves them.
    general: HashSet<String>,
}

impl<'s> Named<'s> {
    pub(super) fn new(statements: &'s [Statement]) -> Self {
        let mut this = Self { literal: HashSet::new(), general: HashSet::new() };
        for operand @ Operand { name, range, .. } in statements.iter().flat_map(Statement::operands)
        {
            let example = Pattern::new(&operand.member(0)).fill(["0"; 4]);
            match range.is_none() && example == *name {
                true => this.literal.insert(name),
                false => this.general.insert(without_numbers(&example)),
            };
        }
        this
    }

    /// Beside a placeholder, any other number of the operand matches every number too.
    pub fn contains(&self, name: &str) -> bool {
        self.literal.contains(name)
            || !self.general.is_empty() && self.general.contains(&without_numbers(name))
    }
}

/// Each run of digits becomes one zero.
fn without_numbers(name: &str) -> String {
    let mut text = String::with_capacity(name.len());
    for c in name.chars() {
        match c.is_ascii_digit() {
            true if text.ends_with('0') => {}
            true => text.push('0'),
            false => text.push(c),
        }
    }
    text
}
