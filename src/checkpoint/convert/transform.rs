//! The steps of a conversion that choose and rename tensors: leaving state out, and rules.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::degrees::with_degrees;
use crate::checkpoint::Rules;
use crate::checkpoint::aoa::{Applied, SourceTensor};
use crate::checkpoint::error::count_with_example;
use crate::shard::names::{MASTER, is_generated, number};
use crate::shard::state_keys::{StateKey, is_optimizers, state_keys};

/// Leaves out the optimizer's tensors, but for those that `rules` name. A master whose weight is
/// not stored is the only copy of that weight, and takes its place.
pub(super) fn keep_weights(
    tensors: &mut BTreeMap<String, SourceTensor>,
    rules: Option<&Rules>,
    notes: &mut Vec<String>,
) {
    let named = rules.map(Rules::named);
    let is_named = |name: &str| named.as_ref().is_some_and(|named| named.contains(name));
    let keys = Vec::from_iter(tensors.keys().cloned());
    let keys = Vec::from_iter(keys.iter().map(String::as_str));
    let states = state_keys(&keys, &[], is_named);
    let mut entries = HashMap::<_, usize>::new();
    let mut shapes = HashSet::new();
    for (&key, state) in keys.iter().zip(&states) {
        match state {
            Some(state) => *entries.entry(state.name).or_default() += 1,
            None => _ = shapes.insert(tensors[key].expr.shape.clone()),
        }
    }
    let mut promoted = Vec::new();
    for (&key, state) in keys.iter().zip(&states) {
        let weight = match *state {
            None if is_optimizers(key) && !is_named(key) => None,
            None => continue,
            Some(StateKey { parameter: None, name, affixes }) if affixes.is_master() => {
                let is_anonymous =
                    number(name).is_some() || name.strip_suffix(MASTER).is_some_and(is_generated);
                let is_certain = entries[name] > 1
                    || affixes.suffix != MASTER
                    || ["weight", "bias"].iter().any(|end| name.ends_with(end));
                match (is_anonymous, is_certain) {
                    (true, _) if shapes.contains(&tensors[key].expr.shape) => None,
                    (false, true) if !tensors.contains_key(name) => Some(name),
                    _ => continue,
                }
            }
            Some(_) => None,
        };
        if let Some((tensor, weight)) = tensors.remove(key).zip(weight) {
            tensors.insert(weight.to_owned(), tensor);
            promoted.push(weight.to_owned());
        }
    }
    notes.push(format!("left out {} tensors of optimizer state", keys.len() - tensors.len()));
    let promoted = count_with_example(promoted.iter());
    notes.extend(
        promoted.map(|keys| format!("took {keys} from the masters, as no weight is stored")),
    );
}

/// What rules have made, ready for the next step.
pub(super) fn results(applied: Applied, notes: &mut Vec<String>) -> BTreeMap<String, SourceTensor> {
    let (tensors, mixed) = with_degrees(applied.values);
    notes.extend(applied.warnings);
    notes.extend(count_with_example(mixed.iter()).map(|keys| {
        format!(
            "the parts of {keys} had different numbers of shards: later rules will take them \
             for unsharded, which is wrong for `fused_ffn` and `fused_qkv_old`"
        )
    }));
    tensors
}
