//! What a program that runs to its end may still have lost, missed or left behind.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::action::Action;
use super::expand::{Skip, Step};
use super::fault::{Checked, Fault, Span, fault};
use super::graph::{Op, ValueId};
use super::parameters::ITSELF;
use super::results::OutputParam;
use super::run::Run;
use crate::checkpoint::dtypes::is_castable;
use crate::shard::names::{MASTER, number};
use crate::shard::state_keys::{is_optimizers, possible_originals};

/// Refuses a statement that hides a tensor which nothing has read or removed.
pub(super) fn refuse_overwrites(run: &Run<'_>) -> Checked<()> {
    let source = &run.tensors.source;
    let hides_the_source = |name: &str| {
        source.find(name).is_some_and(|id| !run.read[id]) && !run.removed.contains(name)
    };
    let of_the_source = run.bound.iter().filter(|(name, _)| hides_the_source(name));
    if let Some((name, binding)) = of_the_source.min_by_key(|(name, _)| *name) {
        let fault = fault!(Overwrite, "the source has a tensor {name:?}, which would be lost")
            .note(format_args!("if that is meant, add `{name} -> _`, or pass `--allow-overwrite`"));
        return Err(run.steps[binding.step].blame(fault));
    }
    let Some((name, step)) = &run.first_rebound else { return Ok(()) };
    let fault = fault!(Overwrite, "an earlier statement makes {name:?} too, which would be lost")
        .note("if that is meant, pass `--allow-overwrite`");
    Err(run.steps[*step].blame(fault))
}

/// For each statement that removes a tensor which does not exist, one such. That is allowed.
pub(super) fn idle_removes<'a>(run: &Run<'a>) -> Vec<(&'a Span, &'a str)> {
    let removes = run.steps.iter().filter(|step| matches!(step.statement.action, Action::Remove));
    let names = removes.filter(|step| !step.statement.optional).flat_map(|step| &step.inputs);
    let idle = names.filter(|name| !run.knows(&name.text));
    let mut idle = Vec::from_iter(idle.map(|name| (&name.operand.span, &*name.text)));
    idle.dedup_by_key(|(span, _)| span.start);
    idle
}

/// For each value, the parameter of the source that it is, if only renamed or cast.
fn unmoved(run: &Run<'_>) -> Vec<Option<ValueId>> {
    let mut found: Vec<Option<ValueId>> = Vec::with_capacity(run.graph.values.len());
    for (id, value) in run.graph.values.iter().enumerate() {
        found.push(match value.op {
            Op::Source => Some(id),
            Op::Cast(_) => found[value.inputs[0]],
            _ => None,
        });
    }
    found
}

/// For each parameter of the source, the first step that cuts, joins or reorders its elements.
pub(super) fn moves(run: &Run<'_>) -> Vec<Option<usize>> {
    let unmoved = unmoved(run);
    let mut steps = vec![None; run.tensors.source.names.len()];
    for (value, _) in run.graph.values.iter().zip(&unmoved).filter(|(_, is)| is.is_none()) {
        for parameter in value.inputs.iter().filter_map(|&input| unmoved[input]) {
            steps[parameter].get_or_insert(value.step);
        }
    }
    steps
}

/// The statements whose results a declared destination ignores, while it takes their inputs as
/// they are stored. A mistyped output looks like that.
pub(super) fn ignored<'s>(
    run: &Run<'s>,
    outputs: &[OutputParam],
    moves: &[Option<usize>],
) -> Vec<Skip<'s>> {
    let Some(destination) = &run.tensors.destination else { return Vec::new() };
    let mut matters = vec![false; run.graph.values.len()];
    outputs.iter().for_each(|output| matters[output.value] = true);
    let mut has_effect = vec![false; run.steps.len()];
    for (id, value) in run.graph.values.iter().enumerate().rev() {
        if matters[id] && !value.inputs.is_empty() {
            has_effect[value.step] = true;
            value.inputs.iter().for_each(|&input| matters[input] = true);
        }
    }
    let mut found = BTreeMap::new();
    for output in outputs.iter().filter(|output| output.step.is_none()) {
        let Some(step) = moves[output.value].filter(|&step| !has_effect[step]) else { continue };
        let step = &run.steps[step];
        let result = &step.outputs[0];
        if destination.find(&result.text).is_none() {
            let reason = || {
                let result = &result.text;
                let input = output.name;
                format!("the destination has no {result:?}, and takes {input:?} as it is stored")
            };
            let skip = || Skip::new(step.statement, result.operand, reason());
            found.entry(step.statement.span.start).or_insert_with(skip);
        }
    }
    found.into_values().collect()
}

/// Refuses to pass a tensor on unchanged that may belong to a parameter whose elements move, or
/// whose name goes to another.
pub(super) fn refuse_strays(
    run: &Run,
    outputs: &[OutputParam],
    moves: &[Option<usize>],
) -> Checked<()> {
    let source = &run.tensors.source;
    let graph = &run.graph;
    let has_state = |id: ValueId| source.entries[id][1..].iter().any(|entry| !entry.is_counter);
    let is_stored = |id: ValueId| source.get(id, ITSELF).is_some();
    let has_master =
        |id: ValueId| source.entries[id].iter().any(|entry| entry.key.ends_with(MASTER));
    // Those whose state, if they have any, has not been found.
    let mut by_shape = HashMap::new();
    for id in (0..moves.len()).rev().filter(|&id| moves[id].is_some()) {
        if is_stored(id) && !has_state(id) {
            by_shape.insert(graph.shape(id), id);
        }
    }
    let any = by_shape.values().min().copied();
    let unmoved = unmoved(run);
    for output in outputs.iter().filter(|output| output.step.is_none()) {
        let name = output.name;
        let shape = graph.shape(output.value);
        if shape.iter().product::<usize>() < 2 {
            continue;
        }
        let parent = parent(run, name);
        let alike = by_shape.get(shape).copied();
        let is_moved = |&id: &ValueId| moves[id].is_some() && is_stored(id);
        let originals = possible_originals(name).filter_map(|name| source.find(name));
        let original = originals.filter(is_moved).find(|&id| graph.shape(id) == shape);
        let owner = match parent.filter(is_moved).or(original) {
            Some(parent) => Some(parent),
            // A flat buffer may hold the state of any parameter.
            None if is_optimizers(name) && shape.len() == 1 && is_stored(output.value) => any,
            None if is_optimizers(name) => alike,
            // A master may stand for a parameter that is left out.
            None if !is_stored(output.value) && !has_master(output.value) => alike,
            None => None,
        };
        if let Some((owner, step)) = owner.and_then(|id| Some((id, moves[id]?))) {
            return Err(run.steps[step].blame(stray(run, output, owner)));
        }
        // Under its old name, it would pass for that of the tensor which takes its parameter's.
        if let Some(parent) = parent.filter(|&id| is_stored(id) && run.read[id])
            && let Some(heir) = run.bound.get(source.names[parent])
            && unmoved[heir.value] != Some(parent)
        {
            return Err(run.steps[heir.step].blame(stray(run, output, parent)));
        }
    }
    Ok(())
}

/// Refuses to leave a tensor such as `a.momentum` under its name when `a` has lost its own. A
/// declared destination has asked for that name, and quantised weights have a check of their own.
pub(super) fn refuse_orphans(run: &Run<'_>, outputs: &[OutputParam<'_>]) -> Checked<()> {
    if run.tensors.destination.is_some() {
        return Ok(());
    }
    let source = &run.tensors.source;
    let kept: HashSet<_> = outputs.iter().map(|output| output.name).collect();
    let is_renamed = |&id: &ValueId| {
        let is_float = run.graph.values[id].dtype.is_some_and(is_castable);
        is_float && run.read[id] && !kept.contains(source.names[id])
    };
    for output in outputs.iter().filter(|output| output.step.is_none()) {
        let is_alike = |&id: &ValueId| run.graph.shape(id) == run.graph.shape(output.value);
        let originals = possible_originals(output.name).filter_map(|name| source.find(name));
        let mut owners = parent(run, output.name).into_iter().chain(originals.filter(is_alike));
        let Some(owner) = owners.find(is_renamed) else { continue };
        let reads_it =
            |step: &&Step| step.inputs.iter().any(|name| name.text == source.names[owner]);
        let fault = stray(run, output, owner);
        return Err(match run.steps.iter().find(reads_it) {
            Some(step) => step.blame(fault),
            None => fault,
        });
    }
    Ok(())
}

/// The parameter `a` of the source, for a name such as `a.row_var`.
fn parent(run: &Run<'_>, name: &str) -> Option<ValueId> {
    let (parent, word) = name.rsplit_once('.')?;
    let is_part = matches!(word, "weight" | "bias") || number(word).is_some();
    run.tensors.source.find(parent).filter(|_| !is_part)
}

fn stray(run: &Run<'_>, output: &OutputParam<'_>, owner: ValueId) -> Fault {
    let source = &run.tensors.source;
    let name = output.name;
    let key = source.entries[output.value][0].key;
    let owner = source.names[owner];
    fault!(Stray, "{key:?} may belong to {owner:?}, but its name does not let it follow")
        .note(format_args!("give {name:?} a statement: `{name} -> {name}` keeps it as it is"))
        .note("`--weights-only` leaves optimizer state out")
}
