//! Runs steps from top to bottom over one table of names.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap, HashSet};

use super::action::Action;
use super::degree_range::DegreeRange;
use super::expand::{ExpandedName, Skip, Step};
use super::fault::{Checked, Fault, abridged, fault, require};
use super::fused::FusedAxes;
use super::graph::{Graph, ValueId};
use super::limits::Budget;
use super::parameters::{ITSELF, ProgramTensors};
use super::parse::{NOTHING, nothing_is_read};
use super::rearrange::reshape;
use super::reserved::refuse_reserved;

pub(super) struct Binding {
    pub value: ValueId,
    pub step: usize,
    pub read: bool,
}

pub(super) struct Run<'a> {
    pub steps: &'a [Step<'a>],
    pub tensors: &'a ProgramTensors<'a>,
    pub graph: Graph,
    /// The last value that a step gave each name.
    pub bound: HashMap<Cow<'a, str>, Binding>,
    /// Whether a step read each parameter of the source.
    pub read: Vec<bool>,
    pub added: HashSet<&'a str>,
    pub removed: HashSet<&'a str>,
    pub fused: FusedAxes,
    /// At most one for each statement, by where that starts.
    pub skipped: BTreeMap<usize, Skip<'a>>,
    /// The first name that a step bound again before any had read it, and that step.
    pub first_rebound: Option<(String, usize)>,

    names: Budget,
}

impl<'a> Run<'a> {
    pub fn new(
        steps: &'a [Step],
        tensors: &'a ProgramTensors,
        degrees: Vec<DegreeRange>,
    ) -> Checked<Self> {
        let source = &tensors.source;
        let shape_and_dtype = |parameter| {
            let shape =
                source.shape_sources(parameter).next().map(|tensor| tensor.expr.shape.clone());
            (shape, source.get(parameter, ITSELF).map(|tensor| tensor.expr.dtype))
        };
        let mut run = Self {
            steps,
            tensors,
            graph: Graph::new((0..source.names.len()).map(shape_and_dtype)),
            bound: HashMap::new(),
            read: vec![false; tensors.source.names.len()],
            added: HashSet::new(),
            removed: HashSet::new(),
            fused: FusedAxes::new(degrees),
            skipped: BTreeMap::new(),
            first_rebound: None,
            names: Budget::names(),
        };
        for (index, step) in steps.iter().enumerate() {
            run.graph.step = index;
            run.step(step)?;
        }
        Ok(run)
    }

    fn step(&mut self, step: &'a Step<'a>) -> Checked<()> {
        let texts = |side: &'a [ExpandedName]| side.iter().map(|name| name.text.as_str());
        match step.statement.action {
            Action::Add => self.added.extend(texts(&step.outputs)),
            Action::Remove => self.removed.extend(texts(&step.inputs)),
            _ if step.statement.optional && !self.knows(&step.inputs[0].text) => {
                let ExpandedName { text, operand } = &step.inputs[0];
                let reason = format!("{text:?} is not in the source");
                self.skip(Skip::new(step.statement, operand, reason));
            }
            _ => {
                let inputs = step.inputs.iter().map(|name| self.look_up(name));
                let inputs = inputs.collect::<Checked<Vec<_>>>().map_err(|f| step.blame(f))?;
                self.compute(step, &inputs).map_err(|fault| self.blame(step, &inputs, fault))?;
            }
        }
        Ok(())
    }

    pub fn knows(&self, name: &str) -> bool {
        self.bound.contains_key(name) || self.tensors.source.find(name).is_some()
    }

    fn skip(&mut self, skip: Skip<'a>) {
        self.skipped.entry(skip.statement.span.start).or_insert(skip);
    }

    fn blame(&self, step: &Step, inputs: &[ValueId], fault: Fault) -> Fault {
        let inputs: Vec<_> = step.inputs.iter().zip(inputs).collect();
        let show = |&(name, &id): &(&ExpandedName, &ValueId)| {
            format!("{:?} is {}", name.text, self.graph.describe(id))
        };
        step.blame(fault).note(abridged(&inputs, show))
    }

    fn look_up(&mut self, ExpandedName { text, operand }: &ExpandedName) -> Checked<ValueId> {
        if let Some(binding) = self.bound.get_mut(text.as_str()) {
            binding.read = true;
            return Ok(binding.value);
        }
        let fault = match self.tensors.source.find(text) {
            _ if text == NOTHING => nothing_is_read(),
            None => fault!(
                Undefined,
                "{text:?} is not in the source, and no earlier statement makes it"
            ),
            Some(id) => {
                self.read[id] = true;
                return Ok(id);
            }
        };
        Err(fault.at(&operand.span))
    }

    fn oriented(&mut self, name: &ExpandedName, id: ValueId) -> Checked<ValueId> {
        if name.operand.transposed { self.graph.transpose(id) } else { Ok(id) }
    }

    fn bind(&mut self, text: Cow<'a, str>, name: &ExpandedName, id: ValueId) -> Checked<()> {
        if text != NOTHING {
            let value = self.oriented(name, id)?;
            let step = self.graph.step;
            if self.bound.get(&text).is_some_and(|old| !old.read && old.value != value) {
                self.first_rebound.get_or_insert_with(|| (text.to_string(), step));
            }
            self.bound.insert(text, Binding { value, step, read: false });
        }
        Ok(())
    }

    fn compute(&mut self, step: &'a Step<'a>, inputs: &[ValueId]) -> Checked<()> {
        let inputs = step.inputs.iter().zip(inputs).map(|(name, &id)| self.oriented(name, id));
        let inputs = inputs.collect::<Checked<Vec<_>>>()?;
        let first = inputs[0];
        let count = step.outputs.len();
        let graph = &mut self.graph;
        let results = match step.statement.action {
            Action::Unstack { axis, join } => return self.unstack(step, first, axis, join),
            _ if !inputs.iter().all(|&id| graph.has_shape(id)) => {
                vec![graph.unknown(&inputs)?; count]
            }
            Action::Move { axis: Some(axis) } if count > 1 => graph.split(first, axis, count)?,
            Action::Move { axis: Some(axis) } if inputs.len() > 1 => {
                vec![graph.concat(&inputs, axis)?]
            }
            Action::Move { .. } | Action::Add | Action::Remove => inputs,
            Action::Permute(ref order) if order.is_empty() => vec![graph.transpose(first)?],
            Action::Permute(ref order) => vec![graph.permute(first, order)?],
            Action::Cast { from, to } => vec![graph.cast(first, from, to)?],
            Action::Reshape(ref lengths) => vec![reshape(graph, first, lengths)?],
            Action::Rearrange(ref rearrangement) => vec![rearrangement.apply(graph, first)?],
            Action::Stack { axis, join } => {
                let mut stacks = Vec::new();
                let mut rest = &inputs[..];
                for group in groups(&step.inputs, join) {
                    let members;
                    (members, rest) = rest.split_at(group.len());
                    stacks.push(graph.stack(members, axis)?);
                }
                vec![graph.concat(&stacks, join.unwrap_or(axis))?]
            }
            Action::Fused { layout, axis } => {
                layout.apply(graph, &mut self.fused, &inputs, count, axis)?
            }
        };
        let mut results = step.outputs.iter().zip(results);
        results.try_for_each(|(name, id)| self.bind(Cow::Borrowed(&name.text), name, id))
    }

    fn unstack(
        &mut self,
        step: &'a Step,
        id: ValueId,
        axis: usize,
        join: Option<usize>,
    ) -> Checked<()> {
        require!(
            self.graph.has_shape(id),
            Shape,
            "the source has only beta powers here, so the length of the stack is unknown"
        );
        let groups: Vec<_> = groups(&step.outputs, join).collect();
        let stacks = self.graph.split(id, join.unwrap_or(axis), groups.len())?;
        for (group, stack) in groups.into_iter().zip(stacks) {
            let len = self.graph.len(stack, axis)?;
            match group {
                [only] if only.operand.is_nothing() => {}
                [only] if only.operand.has_star() => self.unstack_star(step, only, stack, axis)?,
                _ => {
                    let count = group.len();
                    require!(count == len, Shape, "axis {axis} holds {len} tensors, not {count}");
                    for (index, name) in group.iter().enumerate() {
                        let member = self.graph.member(stack, axis, index)?;
                        self.bind(Cow::Borrowed(&name.text), name, member)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn unstack_star(
        &mut self,
        step: &'a Step,
        name: &'a ExpandedName,
        stack: ValueId,
        axis: usize,
    ) -> Checked<()> {
        let len = self.graph.len(stack, axis)?;
        let mut declared = 0;
        self.names.spend_on(len, &name.text)?;
        let destination = self.tensors.destination.as_ref();
        for index in 0..len {
            let text = name.text.replace('*', &index.to_string());
            refuse_reserved(&text)?;
            declared += usize::from(destination.is_some_and(|all| all.find(&text).is_some()));
            let member = self.graph.member(stack, axis, index)?;
            self.bind(Cow::Owned(text), name, member)?;
        }
        if (1..len).contains(&declared) {
            let text = &name.text;
            let reason = format!("the destination takes only {declared} of the {len} of {text:?}");
            self.skip(Skip::new(step.statement, name.operand, reason));
        }
        Ok(())
    }
}

/// The names of each stack.
fn groups<'n>(
    names: &'n [ExpandedName],
    join: Option<usize>,
) -> impl Iterator<Item = &'n [ExpandedName<'n>]> {
    names.chunk_by(move |a, b| join.is_none() || std::ptr::eq(a.operand, b.operand))
}
