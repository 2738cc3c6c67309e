//! Changes of shape: `reshape='[2, -1]'`, and `rearrange='e h (i 2) -> e (2 i) h'`.

use super::fault::{Checked, fault, require};
use super::graph::{Graph, ValueId};
use crate::shard::rect::{Dims, MAX_AXES};

/// Splits axes into named factors, reorders these and merges them again.
#[derive(Clone, Debug)]
pub(super) struct Rearrangement {
    /// The factors of each axis, slowest first.
    from: Vec<Dims>,
    to: Vec<Dims>,
    /// The name of each factor, and its length if that is given.
    factors: Vec<(String, Option<usize>)>,
}

impl Rearrangement {
    pub fn parse(text: &str) -> Checked<Self> {
        let no_arrow = || fault!(Attribute, "`rearrange` needs two sides, as in '(a 2) -> 2 a'");
        let (from, to) = text.split_once("->").ok_or_else(no_arrow)?;
        let mut this = Self { from: Vec::new(), to: Vec::new(), factors: Vec::new() };
        this.from = this.side(from)?;
        this.to = this.side(to)?;
        require!(this.factors.len() <= MAX_AXES, Limit, "there are more than {MAX_AXES} factors");
        for (factor, (name, _)) in this.factors.iter().enumerate() {
            let once = |side: &[Dims]| side.iter().flatten().filter(|&&f| f == factor).count() == 1;
            require!(
                once(&this.from) && once(&this.to),
                Attribute,
                "the factor {name:?} must stand once on each side"
            );
        }
        Ok(this)
    }

    fn side(&mut self, text: &str) -> Checked<Vec<Dims>> {
        let mut axes = Vec::new();
        let mut open = None::<Dims>;
        for word in text.replace('(', " ( ").replace(')', " ) ").split_whitespace() {
            match (word, &mut open) {
                ("(", None) => open = Some(Dims::new()),
                (")", Some(_)) => axes.extend(open.take()),
                (_, Some(group)) => group.extend(self.factor(word)?),
                (_, None) => axes.push(self.factor(word)?.into_iter().collect()),
            }
        }
        require!(open.is_none(), Attribute, "a `(` is not closed");
        Ok(axes)
    }

    /// A `1` is no factor, so an axis of that length can come and go.
    fn factor(&mut self, word: &str) -> Checked<Option<usize>> {
        if word == "1" {
            return Ok(None);
        }
        let is_number = word.starts_with(|c: char| c.is_ascii_digit());
        let (name, given) = match word.split_once('=') {
            Some((name, len)) if !is_number => (name, Some(len)),
            _ => (word, is_number.then_some(word)),
        };
        let len = given.and_then(|len| len.parse().ok()).filter(|&len| len > 0);
        let is_word = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        require!(
            is_word && !name.is_empty() && len.is_some() == given.is_some(),
            Attribute,
            "{word:?} is not a factor, such as `e`, `2` or `e=8`"
        );
        let factor =
            self.factors.iter().position(|(known, _)| known == name).unwrap_or_else(|| {
                self.factors.push((name.to_owned(), None));
                self.factors.len() - 1
            });
        let known = &mut self.factors[factor].1;
        *known = known.or(len);
        require!(len.is_none() || *known == len, Attribute, "{name:?} is given two lengths");
        Ok(Some(factor))
    }

    pub fn reversed(&self) -> Self {
        Self { from: self.to.clone(), to: self.from.clone(), factors: self.factors.clone() }
    }

    pub fn apply(&self, graph: &mut Graph, input: ValueId) -> Checked<ValueId> {
        let shape = graph.shape(input);
        let axes = self.from.len();
        require!(shape.len() == axes, Shape, "`rearrange` takes {axes} axes, not {shape:?}");
        let mut split = Dims::new();
        for (axis, (factors, &len)) in self.from.iter().zip(shape).enumerate() {
            let given: Vec<_> = factors.iter().map(|&factor| self.factors[factor].1).collect();
            let mut unknown = factors.iter().map(|&f| &self.factors[f]).filter(|f| f.1.is_none());
            if let (Some((a, _)), Some((b, _))) = (unknown.next(), unknown.next()) {
                return Err(fault!(Attribute, "to split {a:?} from {b:?}, give a length: `{a}=8`"));
            }
            let misfit =
                || fault!(Shape, "the factors of axis {axis} do not make its length {len}");
            split.extend(complete(&given, len).ok_or_else(misfit)?);
        }
        let mut place: Dims = split.clone();
        self.from.iter().flatten().enumerate().for_each(|(at, &factor)| place[factor] = at);
        let order: Dims = self.to.iter().flatten().map(|&factor| place[factor]).collect();
        let factored = graph.reshape(input, &split)?;
        let merge = |factors: &Dims| factors.iter().map(|&factor| split[place[factor]]).product();
        let merged: Dims = self.to.iter().map(merge).collect();
        let moved = graph.permute(factored, &order)?;
        graph.reshape(moved, &merged)
    }
}

pub(super) fn reshape(
    graph: &mut Graph,
    input: ValueId,
    lengths: &[Option<usize>],
) -> Checked<ValueId> {
    let len = graph.shape(input).iter().product();
    let misfit = || fault!(Shape, "the new shape cannot hold exactly {len} elements");
    graph.reshape(input, &complete(lengths, len).ok_or_else(misfit)?)
}

/// Fills in the one length that may be missing, so that the product is `total`.
fn complete(lengths: &[Option<usize>], total: usize) -> Option<Dims> {
    let known = lengths.iter().flatten().try_fold(1usize, |all, &len| all.checked_mul(len))?;
    let fits = if lengths.contains(&None) { total.is_multiple_of(known) } else { total == known };
    fits.then(|| lengths.iter().map(|len| len.unwrap_or(total / known)).collect())
}
