//! From the values of a run to expressions, for the parameters or for one kind of optimizer entry.

use super::fault::{Checked, fault, require};
use super::graph::{Op, ValueId};
use super::limits::Budget;
use super::origins::origins;
use super::parameters::{ITSELF, StateKindId};
use super::run::Run;
use crate::checkpoint::expr::Expr;

/// One kind of state of a value.
#[derive(Clone)]
pub(super) enum Built {
    Whole(Expr),
    /// A counter whose suppliers each have one. The first counts.
    Disputed(Vec<Expr>),
    /// A parameter of the source lacks this kind. `partly` says that another has it.
    Lacking {
        parameter: ValueId,
        partly: bool,
    },
}

impl Built {
    fn is_absent(&self) -> bool {
        matches!(self, Self::Lacking { partly: false, .. })
    }
}

pub(super) struct ExprBuilder<'a> {
    run: &'a Run<'a>,
    allow_overflow: bool,
    /// The origins of the values whose counters have been built.
    suppliers: Vec<Option<Vec<ValueId>>>,
    budget: Budget,
}

impl<'a> ExprBuilder<'a> {
    pub fn new(run: &'a Run<'a>, allow_overflow: bool) -> Self {
        let suppliers = vec![None; run.graph.values.len()];
        Self { run, allow_overflow, suppliers, budget: Budget::origins() }
    }

    /// One kind of state of each of the `wanted` values.
    pub fn build(&mut self, kind: StateKindId, wanted: &[ValueId]) -> Checked<Vec<Built>> {
        match self.run.tensors.kinds[kind].affixes.is_counter() {
            true => wanted.iter().map(|&id| self.counter(kind, id)).collect(),
            false => self.moved(kind, wanted),
        }
    }

    fn stored(&self, parameter: ValueId, kind: StateKindId) -> Option<Expr> {
        self.run.tensors.source.get(parameter, kind).map(|tensor| tensor.expr.clone())
    }

    fn counter(&mut self, kind: StateKindId, id: ValueId) -> Checked<Built> {
        if self.suppliers[id].is_none() {
            self.suppliers[id] = Some(origins(&self.run.graph, id, &self.budget)?);
        }
        let suppliers = self.suppliers[id].as_deref().unwrap_or_default();
        self.budget.spend(suppliers.len())?;
        let mut found = Vec::from_iter(suppliers.iter().filter_map(|&id| self.stored(id, kind)));
        Ok(match self.stored(suppliers[0], kind) {
            None => Built::Lacking { parameter: suppliers[0], partly: !found.is_empty() },
            Some(_) if found.len() > 1 => Built::Disputed(found),
            Some(_) => Built::Whole(found.remove(0)),
        })
    }

    fn moved(&self, kind: StateKindId, wanted: &[ValueId]) -> Checked<Vec<Built>> {
        let values = &self.run.graph.values;
        let mut needed = vec![false; values.len()];
        wanted.iter().for_each(|&id| needed[id] = true);
        for (id, value) in values.iter().enumerate().rev() {
            if needed[id] {
                value.inputs.iter().for_each(|&input| needed[input] = true);
            }
        }
        let mut built: Vec<Built> = Vec::with_capacity(values.len());
        for (id, value) in values.iter().enumerate() {
            let absent = Built::Lacking { parameter: id, partly: false };
            let inputs = || value.inputs.iter().map(|&input| &built[input]);
            let expr = |input: &Built| match *input {
                Built::Whole(ref expr) => Ok(expr.clone()),
                Built::Lacking { parameter, .. } => Err(parameter),
                Built::Disputed(_) => unreachable!("only counters are"),
            };
            let result = match value.op {
                _ if !needed[id] => absent,
                Op::Source => self.stored(id, kind).map_or(absent, Built::Whole),
                _ => match inputs().map(expr).collect() {
                    Ok(inputs) => {
                        let blame = |fault| self.run.steps[value.step].blame(fault);
                        Built::Whole(self.apply(id, kind, inputs).map_err(blame)?)
                    }
                    Err(parameter) => {
                        Built::Lacking { parameter, partly: !inputs().all(Built::is_absent) }
                    }
                },
            };
            built.push(result);
        }
        Ok(wanted.iter().map(|&id| built[id].clone()).collect())
    }

    /// The run has checked the parameters. Their entries may still be unlike them, or each other.
    fn apply(&self, id: ValueId, kind: StateKindId, inputs: Vec<Expr>) -> Checked<Expr> {
        let graph = &self.run.graph;
        let first = &inputs[0];
        let example_key = || self.run.tensors.kinds[kind].key("");
        for (&input, expr) in graph.values[id].inputs.iter().zip(&inputs) {
            let found = &expr.shape[..];
            let shape = graph.shape(input);
            require!(
                found == shape,
                Shape,
                "a {} entry is {found:?}, and its parameter {shape:?}",
                example_key()
            );
            let (a, b) = (first.dtype, expr.dtype);
            require!(a == b, Dtype, "{} entries of {a} and {b} cannot be joined", example_key());
        }
        let shape = graph.shape(id);
        let result = match graph.values[id].op {
            Op::Slice { axis, start } => first.slice(axis, start..start + shape[axis]),
            Op::Concat { axis, .. } => Expr::concat(inputs, axis),
            Op::Permute(ref order) => first.permute(order),
            Op::Reshape => first.reshape(shape),
            Op::Cast(dtype) if kind == ITSELF && self.allow_overflow => {
                first.cast_allowing_overflow(dtype)
            }
            Op::Cast(dtype) if kind == ITSELF => first.cast(dtype),
            // A value without a shape always lacks an input, so it does not come here.
            Op::Cast(_) | Op::Source | Op::Unknown => Ok(first.clone()),
        };
        result.map_err(|error| fault!(Limit, "a tensor cannot be made: {error}"))
    }
}
