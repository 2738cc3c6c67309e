//! Which tensors of the ranks' state an export takes, and their way into one checkpoint.

use std::collections::HashMap;
use std::path::Path;

use super::Model;
use super::block::Block;
use super::files;
use crate::checkpoint::error::{count_with_example, suggestion};
use crate::checkpoint::{SaveOptions, save};
use crate::comm::Communicator;
use crate::comm::messages::{agree, all_gather};
use crate::error::{ensure, mismatch};
use crate::model::{Held, Role};
use crate::shard::StateDict;
use crate::shard::local_tensor::LocalTensor;
use crate::shard::state_keys::{is_optimizers, state_keys};
use crate::{Context, Result};

/// A tensor that the state may have.
struct Known {
    shape: Vec<usize>,
    /// Whether it may differ from what the files have.
    may_change: bool,
}

impl Model {
    /// Saves those tensors of `state` that may have changed. Every rank calls it.
    pub(super) fn save_trained(
        &self,
        ctx: &Context,
        comm: &mut dyn Communicator,
        state: &StateDict<'_>,
        blocks: &[Block],
        folder: &Path,
    ) -> Result<()> {
        let own =
            state.entries.iter().flat_map(|entry| [&entry.key].into_iter().chain(&entry.aliases));
        let mut keys = all_gather(comm, Ok(Vec::from_iter(own.cloned())))?.concat();
        keys.sort_unstable();
        keys.dedup();
        let taken = agree(comm, self.taken(state, blocks, &keys))?;
        save(ctx, comm, &taken, folder, &SaveOptions::default()).map(drop)
    }

    /// `keys` are those of all ranks, sorted.
    fn taken<'a>(
        &self,
        state: &StateDict<'a>,
        blocks: &[Block],
        keys: &[String],
    ) -> Result<StateDict<'a>> {
        let known = self.known(blocks, keys)?;
        let names = Vec::from_iter(keys.iter().map(String::as_str));
        let parameters = Vec::from_iter(known.keys().map(String::as_str));
        let states = state_keys(&names, &parameters, |key| known.contains_key(key));
        let mut of_optimizer = Vec::new();
        for (key, state) in names.iter().zip(states) {
            if let Some(parameter) = state.and_then(|state| state.parameter) {
                ensure!(
                    names.binary_search(&parameter).is_ok(),
                    "the state has {key:?}, but not the {parameter:?} that it trains"
                );
            }
            of_optimizer.extend((state.is_some() || is_optimizers(key)).then_some(*key));
        }

        let mut taken = StateDict::new();
        for entry in &state.entries {
            let names = [&entry.key].into_iter().chain(&entry.aliases);
            let names = Vec::from_iter(names.filter(|key| known.contains_key(*key)));
            if names.is_empty() && of_optimizer.binary_search(&&*entry.key).is_err() {
                let near = suggestion(&entry.key, parameters.iter().copied());
                return Err(mismatch(format!(
                    "the state has {:?}, which is no tensor of the model{near}",
                    entry.key
                )));
            }
            for key in names {
                ensure!(
                    known[key].may_change,
                    "the state has {key:?}, which this `Model` keeps frozen and would write as it is \
                     stored: export by the `Model` that the blocks were loaded from"
                );
                let shape = entry.share.global_shape();
                let wanted = &known[key].shape;
                if shape != wanted {
                    let cause = format!("{key:?} is {shape:?} in the state, expected {wanted:?}");
                    return Err(mismatch(cause));
                }
                ensure!(
                    entry.scales.is_none(),
                    "{key:?} is quantised in the state, expected floats"
                );
                taken.entries.push(LocalTensor {
                    key: key.clone(),
                    aliases: Vec::new(),
                    ..entry.clone()
                });
            }
        }
        Ok(taken)
    }

    /// The blocks' tensors, and those of the others that are among `keys`.
    fn known(&self, blocks: &[Block], keys: &[String]) -> Result<HashMap<String, Known>> {
        let mut known = HashMap::new();
        let outside = self.adapter_keys_outside_blocks();
        let adapter = self.adapter.as_ref().and_then(|adapter| adapter.checkpoint());
        for key in keys {
            let source = adapter.filter(|_| outside.contains(key)).unwrap_or(self.checkpoint());
            let is_weight = files::weight_key(source, key) == key;
            if let Some(stored) = files::find(source, key).filter(|_| is_weight) {
                known.insert(key.clone(), Known { shape: stored.shape.to_vec(), may_change: true });
            }
        }
        let parameters = Vec::from_iter(known.keys().cloned());
        let names = Vec::from_iter(parameters.iter().map(String::as_str));
        for (key, state) in names.iter().zip(state_keys(&names, &[], |_| false)) {
            // A model that is a checkpoint of a run has optimizer state too.
            if state.is_some() || is_optimizers(key) {
                known.remove(*key);
            }
        }
        for located in blocks.iter().flat_map(|block| &block.tensors) {
            let tensor = &located.tensor;
            let others = located.own.keys.iter().filter(|key| **key != tensor.key);
            if let Some(stored) =
                count_with_example(others.filter(|key| keys.binary_search(key).is_ok()))
            {
                return Err(mismatch(format!(
                    "the state has {stored}, which a block holds as {:?}",
                    tensor.key
                )));
            }
            let is_as_stored = tensor.role == Role::TokenExperts
                || tensor.held == Held::Packed
                || located.is_quantized()
                || self.adapter.is_some() && tensor.role != Role::SelectionBias;
            let may_change = tensor.is_trained || !is_as_stored;
            known.insert(tensor.key.clone(), Known { shape: tensor.shape.clone(), may_change });
        }
        Ok(known)
    }
}
