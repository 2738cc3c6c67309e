//! Tensors with several names. A checkpoint may have any of them, and those that it has must agree.

use std::collections::BTreeSet;

use super::options::LoadOptions;
use super::resolve::{Resolver, Task};
use crate::Result;
use crate::checkpoint::expr::Expr;
use crate::checkpoint::plan::read_box;
use crate::comm::Communicator;
use crate::comm::messages::all_gather;
use crate::error::mismatch;
use crate::shard::StateDict;
use crate::shard::local_tensor::LocalTensor;
use crate::shard::rect::Rect;

const SLAB_BYTES: usize = 16 << 20;

fn names(entry: &LocalTensor) -> impl Iterator<Item = &String> {
    [&entry.key].into_iter().chain(&entry.aliases)
}

/// Makes each name of a tied tensor optional by itself. Every rank calls this.
pub(super) fn relax(
    comm: &mut dyn Communicator,
    state: &StateDict<'_>,
    options: &LoadOptions,
) -> Result<LoadOptions> {
    let tied = state.entries.iter().filter(|entry| !entry.aliases.is_empty());
    let mut tied: BTreeSet<_> = tied.flat_map(names).cloned().collect();
    if options.rules.is_some() {
        // Rules are applied to the keys of all ranks.
        tied = all_gather(comm, Ok(tied))?.into_iter().flatten().collect();
    }
    Ok(LoadOptions { tied, ..options.clone() })
}

/// The same state with an entry for each name.
pub(super) fn spelt_out<'a>(state: &StateDict<'a>) -> StateDict<'a> {
    let mut all = StateDict::new();
    all.entries.extend(state.entries.iter().cloned());
    all.entries.extend(state.entries.iter().flat_map(LocalTensor::alias_entries));
    all
}

/// A tied tensor, and what is stored under each of its names.
pub(super) struct Tie<'a> {
    entry: &'a LocalTensor,
    stored: Vec<(String, Expr)>,
}

impl<'a> Tie<'a> {
    /// Adds the task that fills the entry from the first name that is stored.
    pub fn resolve(
        entry: &'a LocalTensor,
        resolver: &mut Resolver<'_>,
        options: &LoadOptions,
        tasks: &mut Vec<Task<'a>>,
    ) -> Self {
        let alias_entries = Vec::from_iter(entry.alias_entries());
        let untouched = resolver.untouched.len();
        let mut found = Vec::new();
        [entry]
            .into_iter()
            .chain(&alias_entries)
            .for_each(|named| resolver.resolve(named, &mut found));
        if resolver.untouched.split_off(untouched).len() == names(entry).count() {
            match names(entry).any(|name| options.is_optional(name)) {
                true => resolver.untouched.push(entry.key.clone()),
                false => resolver.problems.missing(&entry.key),
            }
        }
        let stored =
            Vec::from_iter(found.into_iter().map(|task| (task.entry.key.clone(), task.expr)));
        tasks.extend(stored.first().map(|(_, value)| Task::copy(entry, value.clone())));
        Self { entry, stored }
    }

    /// Reads this rank's share under each name.
    pub fn expect_equal(&self) -> Result<()> {
        let [(key, value), others @ ..] = &self.stored[..] else { return Ok(()) };
        for (other_key, other) in others {
            let boxes = self.entry.shards().into_iter().map(|shard| shard.rect);
            if !is_same_in(value, other, boxes)? {
                return Err(mismatch(format!(
                    "{key:?} and {other_key:?} are tied here, but differ in the checkpoint: \
                     untie them, or choose one by rules"
                )));
            }
        }
        Ok(())
    }
}

/// Whether two tensors of one type and shape have the same bits in these boxes.
pub(crate) fn is_same_in(
    a: &Expr,
    b: &Expr,
    boxes: impl IntoIterator<Item = Rect>,
) -> Result<bool> {
    let boxes = boxes.into_iter().filter(|rect| !rect.is_empty());
    for slab in boxes.flat_map(|rect| rect.slabs(SLAB_BYTES / a.dtype.size())) {
        if read_box::<u8>(a, slab.clone())? != read_box::<u8>(b, slab)? {
            return Ok(false);
        }
    }
    Ok(true)
}
