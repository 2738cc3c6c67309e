//! From written statements to steps that name single tensors: ids, then ranges, then stars.

use std::collections::HashMap;

use super::action::Action;
use super::fault::{Checked, Fault, Span, abridged, fault, require};
use super::parameters::ProgramTensors;
use super::parse::{Operand, Statement, nothing_is_read};
use super::pattern::{Digits, EXPERT, LAYER, OFFSET, Pattern, STAR, Work, by_number};
use super::reserved::{refuse_entry_if, refuse_reserved};
use super::tensors::Side;
use crate::shard::names::{MASTER, is_generated};

pub(super) struct ExpandedName<'s> {
    /// It still has its star if the length of an unstacked axis says what that stands for.
    pub text: String,
    pub operand: &'s Operand,
}

/// A statement with one combination of ids.
pub(super) struct Step<'s> {
    pub statement: &'s Statement,
    pub inputs: Vec<ExpandedName<'s>>,
    pub outputs: Vec<ExpandedName<'s>>,
}

impl Step<'_> {
    pub fn blame(&self, fault: Fault) -> Fault {
        let show = |name: &ExpandedName| {
            format!("{}{}", name.text, if name.operand.transposed { "^T" } else { "" })
        };
        let [inputs, outputs] = [&self.inputs, &self.outputs].map(|side| abridged(side, show));
        let Statement { attributes, reversed, span, .. } = self.statement;
        fault.at(span).note(match reversed {
            true => format!("expanded, and run in reverse: {outputs} -> {inputs}{attributes}"),
            false => format!("expanded: {inputs} -> {outputs}{attributes}"),
        })
    }
}

/// A statement that does not do all that it says, which may be a mistake.
#[derive(Clone)]
pub(super) struct Skip<'s> {
    pub statement: &'s Statement,
    /// Of the operand that matches nothing.
    pub span: &'s Span,
    pub reason: String,
}

impl<'s> Skip<'s> {
    pub fn new(statement: &'s Statement, operand: &'s Operand, reason: String) -> Self {
        Self { statement, span: &operand.span, reason }
    }
}

pub(super) struct Expansion<'s> {
    pub steps: Vec<Step<'s>>,
    pub skipped: Vec<Skip<'s>>,
    work: Work,
}

impl<'s> Expansion<'s> {
    pub fn new(statements: &'s [Statement], tensors: &ProgramTensors<'_>) -> Checked<Self> {
        let mut this = Self { steps: Vec::new(), skipped: Vec::new(), work: Work::new() };
        for statement in statements {
            this.add(statement, tensors).map_err(|fault| fault.at(&statement.span))?;
        }
        Ok(this)
    }

    /// Whether the source has the results of a skipped statement.
    pub fn fits_the_other_way(&self, tensors: &ProgramTensors<'_>) -> Checked<bool> {
        for result in self.skipped.iter().filter_map(|skip| anchor(&skip.statement.right)) {
            let found =
                Pattern::new(&result.member(0)).search(&tensors.source.names, &self.work)?;
            if !found.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// `X.w_0` can be named where it is a weight, but not where it is the master of `X`.
    fn refuse_masters(
        &self,
        statement: &Statement,
        source: &[&str],
        destination: Option<&[&str]>,
    ) -> Checked<()> {
        let reads_one = statement.left.iter().any(|operand| operand.name.ends_with(MASTER));
        for (operands, stored) in [(&statement.left, Some(source)), (&statement.right, destination)]
        {
            for Operand { name, span, .. } in operands {
                let Some(parameter) = name.strip_suffix(MASTER) else { continue };
                let pattern = Pattern::new(parameter);
                let is_master = match stored {
                    Some(names) => !pattern.search(names, &self.work)?.is_empty(),
                    None => !reads_one && !is_generated(&pattern.fill(["0"; 4])),
                };
                refuse_entry_if(is_master, name, parameter).map_err(|fault| fault.at(span))?;
            }
        }
        Ok(())
    }

    fn add(&mut self, statement: &'s Statement, tensors: &ProgramTensors<'_>) -> Checked<()> {
        let Statement { left, right, action, reversed, .. } = statement;
        let source = &tensors.source.names[..];
        let destination = tensors.destination.as_ref().map(|declared| &declared.names[..]);
        let (side, operands, stored) = match (action, destination) {
            (Action::Add, None) => return Ok(()),
            (Action::Add, Some(declared)) => (Side::Destination, right, declared),
            _ => (Side::Source, left, source),
        };
        let anchor = anchor(operands).ok_or_else(nothing_is_read)?;
        self.refuse_masters(statement, source, destination)?;
        let mut combinations = combinations(anchor, statement.optional, stored, &self.work)?;
        if combinations.is_empty() {
            let reason = format!("{:?} matches no tensor of the {side}", anchor.member(0));
            self.skipped.push(Skip::new(statement, anchor, reason));
            return Ok(());
        }
        // Layers that move up start from the top, so that none is overwritten before it is read.
        if *reversed && !combinations[0][OFFSET].is_empty() {
            combinations.reverse();
        }
        let offsets = combinations.iter().map(|ids| ids[OFFSET]);
        let padded = offsets.filter(|id| id.starts_with('0')).map(str::len).max().unwrap_or(0);

        let numbered = matches!(action, Action::Stack { .. });
        let mut inputs = Stars::new(Side::Source, Some(source), numbered, &self.work);
        let mut outputs = Stars::new(Side::Destination, destination, false, &self.work);
        outputs.kept = matches!(action, Action::Unstack { .. });
        for ids in combinations {
            let shifted = shift(ids[OFFSET], *reversed, padded)?;
            let step = Step {
                statement,
                inputs: inputs.expand(left, ids)?,
                outputs: outputs.expand(right, [&shifted, ids[LAYER], ids[EXPERT], ""])?,
            };
            action
                .check_counts(step.inputs.len(), step.outputs.len())
                .map_err(|fault| step.blame(fault))?;
            self.steps.push(step);
        }
        Ok(())
    }
}

fn anchor(side: &[Operand]) -> Option<&Operand> {
    side.iter().find(|operand| !operand.is_nothing())
}

/// The ids with which the anchor matches, in order. An anchor without placeholders gives no ids,
/// once, unless it is `optional` and has a star that matches nothing.
fn combinations<'a>(
    anchor: &Operand,
    optional: bool,
    names: &[&'a str],
    work: &Work,
) -> Checked<Vec<Digits<'a>>> {
    let first = anchor.member(0);
    let pattern = Pattern::new(&first);
    if !(pattern.placeholders().contains(&true) || optional && anchor.has_star()) {
        return Ok(vec![[""; 4]]);
    }
    let mut found = pattern.search(names, work)?;
    found.iter_mut().for_each(|digits| digits[STAR] = "");
    found.dedup();
    found.sort_by_key(|ids| [EXPERT, LAYER, OFFSET].map(|hole| by_number(ids[hole])));
    found.dedup();
    Ok(found)
}

/// What `$LAYER_ID_OFFSET` is on the right.
fn shift(id: &str, up: bool, width: usize) -> Checked<String> {
    if id.is_empty() {
        return Ok(String::new());
    }
    let shifted =
        id.parse::<u64>().ok().and_then(|id| id.checked_add_signed(if up { 1 } else { -1 }));
    let way = if up { "after" } else { "before" };
    let shifted = shifted.ok_or_else(|| fault!(Pattern, "there is no layer {way} layer {id}"))?;
    // Formatting refuses widths above 65,535.
    let digits = shifted.to_string();
    Ok("0".repeat(width.saturating_sub(digits.len())) + &digits)
}

/// Expands one side of a statement. Each pattern is searched for once, for all ids.
struct Stars<'a> {
    side: Side,
    stored: Option<&'a [&'a str]>,
    /// Whether a star must match 0, 1, 2 and so on.
    numbered: bool,
    /// Whether stars are left for later.
    kept: bool,
    /// Sorted by ids, and then by the star's number.
    found: HashMap<String, Vec<Digits<'a>>>,
    work: &'a Work,
}

impl<'a> Stars<'a> {
    fn new(side: Side, stored: Option<&'a [&'a str]>, numbered: bool, work: &'a Work) -> Self {
        Self { side, stored, numbered, kept: false, found: HashMap::new(), work }
    }

    fn expand<'s>(
        &mut self,
        side: &'s [Operand],
        ids: Digits<'_>,
    ) -> Checked<Vec<ExpandedName<'s>>> {
        let mut names = Vec::with_capacity(side.len());
        for operand in side {
            self.add(operand, ids, &mut names).map_err(|fault| fault.at(&operand.span))?;
        }
        Ok(names)
    }

    fn add<'s>(
        &mut self,
        operand: &'s Operand,
        ids: Digits<'_>,
        names: &mut Vec<ExpandedName<'s>>,
    ) -> Checked<()> {
        let work = self.work;
        work.names.spend_on(operand.count(), &Pattern::new(&operand.name).fill(ids))?;
        for member in (0..operand.count()).map(|index| operand.member(index)) {
            let pattern = Pattern::new(&member);
            let mut push = |text: String| {
                refuse_reserved(&text)?;
                names.push(ExpandedName { text, operand });
                Ok(())
            };
            if self.kept || !operand.has_star() {
                push(pattern.fill(ids))?;
                continue;
            }
            for &digits in self.matches(&member, &pattern, ids)? {
                let text = pattern.fill(digits);
                work.names.spend_on(1, &text)?;
                push(text)?;
            }
        }
        Ok(())
    }

    fn matches(&mut self, name: &str, pattern: &Pattern, ids: Digits) -> Checked<&[Digits<'a>]> {
        let Some(stored) = self.stored else {
            return Err(fault!(Pattern, "a star on the right needs a destination to search")
                .note("name the parts with a range, or use `unstack`, which counts them itself"));
        };
        if !self.found.contains_key(name) {
            let mut found = pattern.search(stored, self.work)?;
            found
                .sort_by_key(|digits| ([digits[0], digits[1], digits[2]], by_number(digits[STAR])));
            self.found.insert(name.to_owned(), found);
        }
        let found = &self.found[name];
        let found = &found[found.partition_point(|digits| digits[..STAR] < ids[..STAR])..];
        let found = &found[..found.partition_point(|digits| digits[..STAR] == ids[..STAR])];
        let shown = || pattern.fill(ids);
        require!(
            !found.is_empty(),
            Pattern,
            "{:?} matches no tensor of the {}",
            shown(),
            self.side
        );
        for (index, digits) in found.iter().enumerate().filter(|_| self.numbered) {
            require!(
                digits[STAR] == index.to_string(),
                Pattern,
                "a stack is numbered from 0 without gaps, but {:?} has {} in the place of {index}",
                shown(),
                digits[STAR]
            );
        }
        Ok(found)
    }
}
