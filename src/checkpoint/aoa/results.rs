//! From a finished run to the tensors of the destination.

use super::build::{Built, ExprBuilder};
use super::fault::{Checked, Fault, abridged, fault, require};
use super::graph::ValueId;
use super::parameters::{ITSELF, Parameters, StateKindId};
use super::run::Run;
use super::tensors::{Applied, DeclaredTensor};
use crate::checkpoint::expr::Expr;

/// A parameter of the destination that has a value.
pub(super) struct OutputParam<'a> {
    pub name: &'a str,
    pub value: ValueId,
    /// The step that bound it, unless it comes straight from the source.
    pub step: Option<usize>,
    /// Its place in a declared destination.
    declared: Option<usize>,
}

impl OutputParam<'_> {
    fn blame(&self, run: &Run<'_>, fault: Fault) -> Fault {
        match self.step {
            Some(step) => run.steps[step].blame(fault),
            None => fault.note("no statement makes it, so it is the source's tensor of that name"),
        }
    }

    fn lacks(&self, run: &Run<'_>, key: &str, parameter: ValueId, kind: StateKindId) -> Fault {
        let needed = run.tensors.kinds[kind].key(run.tensors.source.names[parameter]);
        self.blame(run, fault!(Unfilled, "{key:?} needs {needed:?}, which the source lacks"))
    }
}

/// The parameters of the destination, less the untouched ones.
pub(super) fn outputs<'a>(run: &'a Run<'_>) -> Checked<Vec<OutputParam<'a>>> {
    match &run.tensors.destination {
        Some(destination) => declared_outputs(run, destination),
        None => Ok(inferred_outputs(run)),
    }
}

fn inferred_outputs<'a>(run: &'a Run<'_>) -> Vec<OutputParam<'a>> {
    let source = &run.tensors.source;
    let kept = |&(id, &name): &(ValueId, &&str)| {
        !run.read[id] && !run.removed.contains(name) && !run.bound.contains_key(name)
    };
    let passed = source.names.iter().enumerate().filter(kept);
    let mut outputs: Vec<_> = passed
        .map(|(value, &name)| OutputParam { name, value, step: None, declared: None })
        .collect();
    for (name, binding) in &run.bound {
        let removed = run.removed.contains(&name[..]) && source.find(name).is_none();
        if !binding.read && !removed {
            let step = Some(binding.step);
            outputs.push(OutputParam { name, value: binding.value, step, declared: None });
        }
    }
    outputs.sort_by_key(|output| output.name);
    outputs
}

fn declared_outputs<'a>(
    run: &Run<'_>,
    destination: &Parameters<'a, DeclaredTensor>,
) -> Checked<Vec<OutputParam<'a>>> {
    let mut outputs = Vec::new();
    let mut unfilled = Vec::new();
    for (parameter, &name) in destination.names.iter().enumerate() {
        let (value, step) = match (run.bound.get(name), run.tensors.source.find(name)) {
            (Some(binding), _) => (binding.value, Some(binding.step)),
            _ if run.added.contains(name) => continue,
            (None, Some(_)) if run.removed.contains(name) => continue,
            (None, Some(id)) => (id, None),
            (None, None) => {
                let entries = destination.entries[parameter].iter();
                unfilled.extend(entries.filter(|e| !e.tensor.optional).map(|entry| entry.key));
                continue;
            }
        };
        outputs.push(OutputParam { name, value, step, declared: Some(parameter) });
    }
    if !unfilled.is_empty() {
        let keys = abridged(&unfilled, |key| format!("{key:?}"));
        return Err(fault!(Unfilled, "neither a statement nor the source gives {keys}")
            .note("`_ -> name` lets a tensor keep its contents"));
    }
    Ok(outputs)
}

/// The outputs with all their entries.
pub(super) fn collect(
    run: &Run,
    outputs: &[OutputParam],
    allow_overflow: bool,
) -> Checked<Applied> {
    let mut applied = Applied::default();
    let source = &run.tensors.source;
    for id in run.removed.iter().filter_map(|name| source.find(name)) {
        applied.removed.extend(source.entries[id].iter().map(|entry| entry.key.to_owned()));
    }
    let mut builder = ExprBuilder::new(run, allow_overflow);
    for kind in 0..run.tensors.kinds.len() {
        let wanted = Vec::from_iter(outputs.iter().flat_map(|output| wanted(run, output, kind)));
        let values = Vec::from_iter(wanted.iter().map(|wanted| wanted.output.value));
        for (wanted, built) in wanted.into_iter().zip(builder.build(kind, &values)?) {
            wanted.finish(run, kind, built, &mut applied)?;
        }
    }
    Ok(applied)
}

/// A tensor that the destination has, or that it gets if the source has what that takes.
struct TargetTensor<'a> {
    output: &'a OutputParam<'a>,
    /// Known unless a statement makes it for an inferred destination.
    key: Option<&'a str>,
    declared: Option<&'a DeclaredTensor>,
}

fn wanted<'a>(run: &'a Run, output: &'a OutputParam, kind: StateKindId) -> Vec<TargetTensor<'a>> {
    let tensors = run.tensors;
    if let Some((destination, parameter)) = tensors.destination.as_ref().zip(output.declared) {
        let entries = destination.entries[parameter].iter().filter(|entry| entry.kind == kind);
        return entries
            .map(|entry| TargetTensor {
                output,
                key: Some(entry.key),
                declared: Some(entry.tensor),
            })
            .collect();
    }
    if output.step.is_some() {
        return vec![TargetTensor { output, key: None, declared: None }];
    }
    let entries = tensors.source.entries[output.value].iter().filter(|entry| entry.kind == kind);
    entries.map(|entry| TargetTensor { output, key: Some(entry.key), declared: None }).collect()
}

impl TargetTensor<'_> {
    fn finish(
        &self,
        run: &Run,
        kind: StateKindId,
        built: Built,
        applied: &mut Applied,
    ) -> Checked<()> {
        let Self { output, declared, .. } = *self;
        let key =
            || self.key.map_or_else(|| run.tensors.kinds[kind].key(output.name), str::to_owned);
        let expr = match built {
            Built::Whole(expr) => expr,
            Built::Disputed(candidates) => {
                let first = candidates[0].clone();
                applied.should_agree.push((key(), candidates));
                first
            }
            Built::Lacking { parameter, partly } => {
                let fault = || output.lacks(run, &key(), parameter, kind);
                return match declared {
                    Some(declared) if !declared.optional => Err(fault()),
                    None if partly && kind == ITSELF => Err(fault()),
                    None if partly => Err(fault().note("`--weights-only` leaves all state out")),
                    _ => Ok(()),
                };
            }
        };
        let key = key();
        let fits = declared.map_or(Ok(()), |declared| check(&key, &expr, declared));
        fits.map_err(|fault| output.blame(run, fault))?;
        if applied.values.contains_key(&key) {
            return Err(output.blame(run, fault!(Overwrite, "two tensors would be named {key:?}")));
        }
        applied.values.insert(key, expr);
        Ok(())
    }
}

fn check(
    key: &str,
    expr: &Expr,
    DeclaredTensor { dtype, shape, .. }: &DeclaredTensor,
) -> Checked<()> {
    let found = &expr.shape;
    let dtype = dtype.unwrap_or(expr.dtype);
    require!(found == shape, Shape, "{key:?} has the shape {shape:?}, but gets {found:?}");
    require!(expr.dtype == dtype, Dtype, "{key:?} is {dtype}, but gets {}", expr.dtype);
    Ok(())
}
