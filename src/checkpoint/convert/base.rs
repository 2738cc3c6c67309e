//! Completes a partial fine-tune from the model that it started from.

use std::collections::{BTreeMap, HashSet};

use super::converted::SourceTensors;
use super::options::ConvertOptions;
use crate::checkpoint::aoa::SourceTensor;
use crate::checkpoint::dtypes::is_castable;
use crate::checkpoint::error::{count_with_example, suggestion};
use crate::checkpoint::formats::model_config;
use crate::checkpoint::formats::model_config::CONFIG;
use crate::checkpoint::{Checkpoint, Rules};
use crate::error::ensure;
use crate::shard::state_keys::{StateKey, is_optimizers, state_keys};
use crate::{Error, ErrorKind, Result};

/// Keeps those of the base's `tensors` that `own` does not replace.
pub(super) fn complete(
    own: &mut SourceTensors,
    base: &Checkpoint,
    tensors: &mut SourceTensors,
    attachments: &BTreeMap<String, Vec<u8>>,
    options: &ConvertOptions,
    notes: &mut Vec<String>,
) -> Result<()> {
    let path = &base.path;
    if options.weights_only {
        super::transform::keep_weights(tensors, None, &mut Vec::new());
    }
    add_weights_of_masters(own, tensors)?;
    if options.weights_only {
        // Only the base tells some masters from weights.
        let state =
            states(own, tensors).filter(|(_, state)| state.is_some_and(|s| s.parameter.is_some()));
        let state: HashSet<_> = state.map(|(key, _)| key.clone()).collect();
        own.retain(|key, _| !state.contains(key));
    }
    let config = attachments.get(CONFIG).and_then(|bytes| model_config::parse(path, bytes).ok());
    let head = super::tied::keep_tied(own, tensors, config.as_ref())?;
    let mut new = new_keys(own, base, tensors);
    // A model that ties its head to its embedding stores only the embedding.
    if base.catalog.config().is_none_or(|all| all["tie_word_embeddings"] != false) {
        new.retain(|key| Some(*key) != head.as_ref());
    }
    if let Some(keys) = count_with_example(new.iter().copied()) {
        let rules = fitting_rules(own, base, tensors);
        let replaces = own.keys().any(|key| tensors.contains_key(key));
        if rules.is_some() || !replaces || !options.extend_base {
            let near = suggestion(new[0], tensors.keys().map(String::as_str));
            let cure = match rules {
                Some(rules) => format!("{rules} gives them the base's names"),
                None if replaces => {
                    "rename them by `--rules`, or add them by `--extend-base`".into()
                }
                None => "the source would replace nothing, so rename them by `--rules`".into(),
            };
            let cause = format!("the base {path:?} has no {keys}: {cure}{near}");
            return Err(Error::new(ErrorKind::Argument, cause));
        }
        notes.push(format!("the base has no {keys}: added, replacing nothing"));
    }

    let pairs =
        || own.iter().filter_map(|(key, new)| Some((key, &new.expr, &tensors.get(key)?.expr)));
    if let Some((key, new, old)) = pairs().find(|(_, new, old)| new.shape != old.shape) {
        let cause = format!("{key:?} is {:?}, but {:?} in the base", new.shape, old.shape);
        ensure!(
            options.extend_base,
            "{cause}: restate it by `--rules`, or take it by `--extend-base`"
        );
        notes.push(cause);
    }
    let retyped = pairs().filter(|(_, new, old)| new.dtype != old.dtype).map(|(key, ..)| key);
    notes.extend(
        count_with_example(retyped).map(|keys| format!("the base has another type for {keys}")),
    );

    // The base's master of a weight that is replaced would undo the fine-tune at the next step.
    let is_stale = |state: &StateKey<'_>| state.parameter.is_some_and(|key| own.contains_key(key));
    let stale = states(tensors, own).filter(|(_, state)| state.as_ref().is_some_and(is_stale));
    let stale: HashSet<_> = stale.map(|(key, _)| key.clone()).collect();
    let before = tensors.len();
    tensors.retain(|key, _| !own.contains_key(key) && !stale.contains(key));
    let taken = tensors.len();
    let replaced = before - tensors.len();
    notes.push(format!("took {taken} tensors from {path:?}, and replaced {replaced}"));
    Ok(())
}

/// Each key, and what it is as state of a parameter on either side.
fn states<'a>(
    tensors: &'a SourceTensors,
    others: &'a SourceTensors,
) -> impl Iterator<Item = (&'a String, Option<StateKey<'a>>)> {
    let [keys, others] =
        [tensors, others].map(|all| Vec::from_iter(all.keys().map(String::as_str)));
    tensors.keys().zip(state_keys(&keys, &others, |_| false))
}

/// A trainer may save only the master of a weight, and the base's weight is older than that.
fn add_weights_of_masters(own: &mut SourceTensors, base: &SourceTensors) -> Result<()> {
    let mut weights = Vec::new();
    for (key, state) in states(own, base) {
        let weight =
            state.filter(|state| state.affixes.is_master()).and_then(|state| state.parameter);
        let Some(weight) = weight.filter(|&weight| !own.contains_key(weight)) else { continue };
        let SourceTensor { expr, degrees } = &own[key];
        let dtype = base[weight].expr.dtype;
        let expr = if is_castable(dtype) { expr.cast(dtype)? } else { expr.clone() };
        weights.push((weight.to_owned(), SourceTensor { expr, degrees: degrees.clone() }));
    }
    own.extend(weights);
    Ok(())
}

/// The keys that the base lacks, other than an optimizer's.
fn new_keys<'a>(
    own: &'a SourceTensors,
    base: &Checkpoint,
    tensors: &'a SourceTensors,
) -> Vec<&'a String> {
    let is_new = |(key, state): &(&String, Option<StateKey<'_>>)| {
        let is_known = tensors.contains_key(*key) || base.catalog.tensors.contains_key(*key);
        let is_state = match state {
            Some(state) if state.parameter.is_none() => !state.affixes.is_master(),
            state => state.is_some(),
        };
        !is_known && !is_state && !is_optimizers(key)
    };
    states(own, tensors).filter(is_new).map(|(key, _)| key).collect()
}

/// The flags of shipped rules whose results the base has.
fn fitting_rules(
    own: &SourceTensors,
    base: &Checkpoint,
    tensors: &SourceTensors,
) -> Option<String> {
    let mut found = Vec::new();
    for name in Rules::shipped_names() {
        let written = Rules::shipped(name).ok()?.allow_skips();
        for (rules, way) in [(written.clone(), ""), (written.reversed(), " --reverse")] {
            let Ok(applied) = rules.apply(own, None) else { continue };
            let skips = if applied.warnings.is_empty() { "" } else { " --allow-skips" };
            let (made, _) = super::degrees::with_degrees(applied.values);
            if new_keys(&made, base, tensors).iter().all(|key| own.contains_key(*key)) {
                found.push(format!("`--rules {name}{way}{skips}`"));
            }
        }
    }
    (!found.is_empty()).then(|| found.join(" or "))
}
