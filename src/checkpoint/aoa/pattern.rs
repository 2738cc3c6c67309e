//! Names with placeholders and stars, and the stored names that they match.

use super::fault::{Checked, require};
use super::limits::Budget;

/// Indices into [`HOLES`] and [`Digits`].
pub(super) const OFFSET: usize = 0;
pub(super) const LAYER: usize = 1;
pub(super) const EXPERT: usize = 2;
pub(super) const STAR: usize = 3;
/// The offset comes before the placeholder that it starts with.
const HOLES: [&str; 4] = ["$LAYER_ID_OFFSET", "$LAYER_ID", "$EXPERT_ID", "*"];

/// What stands in each hole, as it is spelt. It is empty for a hole that is open.
pub(super) type Digits<'a> = [&'a str; 4];

/// A key that sorts digits of any length by their number.
pub(super) fn by_number(digits: &str) -> (usize, &str, &str) {
    let significant = digits.trim_start_matches('0');
    (significant.len(), significant, digits)
}

pub(super) struct Pattern<'p> {
    prefix: &'p str,
    /// Each hole, and the literal text after it.
    holes: Vec<(usize, &'p str)>,
}

impl<'p> Pattern<'p> {
    pub fn new(name: &'p str) -> Self {
        let mut holes = Vec::new();
        let mut end = name.len();
        for (at, _) in name.rmatch_indices(['$', '*']) {
            if let Some(hole) = HOLES.iter().position(|hole| name[at..].starts_with(hole)) {
                holes.push((hole, &name[at + HOLES[hole].len()..end]));
                end = at;
            }
        }
        holes.reverse();
        Self { prefix: &name[..end], holes }
    }

    fn count(&self, hole: usize) -> usize {
        self.holes.iter().filter(|(own, _)| *own == hole).count()
    }

    pub fn placeholders(&self) -> [bool; 3] {
        [OFFSET, LAYER, EXPERT].map(|hole| self.count(hole) > 0)
    }

    pub fn check(&self) -> Checked<()> {
        require!(self.count(STAR) < 2, Pattern, "a name can hold only one star");
        require!(
            self.count(OFFSET) == 0 || self.count(LAYER) == 0,
            Pattern,
            "$LAYER_ID and $LAYER_ID_OFFSET cannot be mixed"
        );
        Ok(())
    }

    /// Open holes stay as they are written.
    pub fn fill(&self, digits: Digits<'_>) -> String {
        let mut name = self.prefix.to_owned();
        for &(hole, literal) in &self.holes {
            name.extend([
                if digits[hole].is_empty() { HOLES[hole] } else { digits[hole] },
                literal,
            ]);
        }
        name
    }

    /// Every way in which it matches one of the sorted `names`.
    pub fn search<'a>(&self, names: &[&'a str], work: &Work) -> Checked<Vec<Digits<'a>>> {
        let mut found = Vec::new();
        let names = &names[names.partition_point(|name| *name < self.prefix)..];
        let names = &names[..names.partition_point(|name| name.starts_with(self.prefix))];
        work.comparisons.spend_on(names.len(), self.prefix)?;
        let ending = self.holes.last().map_or("", |(_, literal)| literal);
        for name in names.iter().filter(|name| name.ends_with(ending)) {
            match_rest(&self.holes, &name[self.prefix.len()..], [""; 4], work, &mut found)?;
        }
        Ok(found)
    }
}

pub(super) struct Work {
    pub names: Budget,
    comparisons: Budget,
}

impl Work {
    pub fn new() -> Self {
        Self { names: Budget::names(), comparisons: Budget::comparisons() }
    }
}

/// Each call fills a hole, so they nest at most four deep.
fn match_rest<'a>(
    holes: &[(usize, &str)],
    mut rest: &'a str,
    mut digits: Digits<'a>,
    work: &Work,
    found: &mut Vec<Digits<'a>>,
) -> Checked<()> {
    work.comparisons.spend_on(1, rest)?;
    for (at, &(hole, literal)) in holes.iter().enumerate() {
        if digits[hole].is_empty() {
            for len in 1..=rest.bytes().take_while(u8::is_ascii_digit).count() {
                digits[hole] = &rest[..len];
                match_rest(&holes[at..], rest, digits, work, found)?;
            }
            return Ok(());
        }
        work.comparisons.spend(1)?;
        match rest.strip_prefix(digits[hole]).and_then(|rest| rest.strip_prefix(literal)) {
            Some(shorter) => rest = shorter,
            None => return Ok(()),
        }
    }
    if rest.is_empty() {
        work.names.spend(1)?;
        found.push(digits);
    }
    Ok(())
}
