//! Brings the copies in a tensor-parallel group back together.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use super::Optimizer;
use super::param_state::{Entries, FlatBuffer};
use super::placement::ranges_of;
use super::state::shard_entries;
use crate::comm::Communicator;
use crate::comm::messages::{agree, all_gather, settle};
use crate::shard::local_tensor::LocalTensor;
use crate::shard::reshard::reshard_entries;
use crate::shard::{Reduction, Share};
use crate::{Context, Dyn, Error, ErrorKind, Result, View, ViewMut};

/// What copies that differ become.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum SyncMode {
    /// That of the group's first rank.
    #[default]
    Broadcast,
    /// Their [average](Reduction::Avg).
    Average,
}

/// What [`Optimizer::sync`] does. By default it broadcasts weights and masters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct SyncOptions {
    mode: SyncMode,
    weights: bool,
    moments: bool,
}

impl Default for SyncOptions {
    fn default() -> Self {
        Self { mode: SyncMode::Broadcast, weights: true, moments: false }
    }
}

impl SyncOptions {
    /// Broadcast or average.
    pub fn mode(self, mode: SyncMode) -> Self {
        Self { mode, ..self }
    }

    /// Whether weights and their masters are synced.
    pub fn weights(self, weights: bool) -> Self {
        Self { weights, ..self }
    }

    /// Whether both moments are synced.
    pub fn moments(self, moments: bool) -> Self {
        Self { moments, ..self }
    }
}

impl Optimizer {
    /// Makes copies equal within a tensor-parallel group, whose ranks are those of `group`.
    ///
    /// It takes the parameters that are marked as [synced](super::Parameter::synced), but never an
    /// [expert](super::Parameter::expert). If the ranks have optimizers of their own, those must
    /// have cut the state alike. It waits for the device.
    pub fn sync(
        &mut self,
        ctx: &Context,
        group: &mut dyn Communicator,
        options: &SyncOptions,
    ) -> Result<()> {
        self.release_all();
        let mut list = || {
            self.expect_intact()?;
            self.expect_context(ctx).and_then(|()| settle(ctx, group))?;
            let mut entries = Entries::new();
            for param in self.params.iter().filter(|param| param.parameter.is_synced()) {
                let key = param.parameter.key();
                if options.weights {
                    entries.extend(self.weight_entries(param)?);
                    entries.extend(shard_entries(key, &param.shards.state, param.masters())?);
                }
                if options.moments {
                    entries.extend(shard_entries(key, &param.shards.state, param.moments())?);
                }
            }
            Ok(entries)
        };
        let entries = list();
        // Two ranks of one optimizer have different numbers, and one copy of what a stage has cut.
        let numbers = all_gather(group, Ok(self.rank))?;
        let apart = HashSet::<usize>::from_iter(numbers).len() < group.ranks();
        // SAFETY: the entries are this value's, which is borrowed uniquely, and no kernel uses them.
        unsafe { sync(ctx, group, entries, options.mode, apart) }
    }

    /// Like [`sync`](Self::sync), for the [gradients](Self::new_gradients) of all parameters, before
    /// a step. A partial is synced if every rank of the group computes it, for the same share.
    pub fn sync_gradients<'a>(
        &self,
        ctx: &Context,
        group: &mut dyn Communicator,
        gradients: impl IntoIterator<Item: Into<ViewMut<'a, f32>>>,
        mode: SyncMode,
    ) -> Result<()> {
        let entries = self.gradient_rows(ctx, &self.all(), gradients).and_then(|rows| {
            let dense =
                self.params.iter().zip(rows).filter(|(param, _)| param.parameter.is_synced());
            dense.flat_map(|(param, row)| param.partials(row)).collect()
        });
        // SAFETY: the caller lends the gradients uniquely.
        unsafe { sync(ctx, group, entries, mode, false) }
    }
}

/// Entries that some rank lacks are left alone, unless all are `required`.
///
/// # Safety
/// The entries must be lent for writing. Each is one row.
unsafe fn sync(
    ctx: &Context,
    comm: &mut dyn Communicator,
    entries: Result<Entries>,
    mode: SyncMode,
    required: bool,
) -> Result<()> {
    let entries = agree(comm, entries)?;
    let identity = |LocalTensor { key, share, .. }: &LocalTensor| {
        (
            key.clone(),
            ranges_of(share),
            share.elements(),
            share.partial.map(|partial| partial.index),
        )
    };
    // A weight and its part are two places with one identity, if their shares are equal.
    let mut own = HashMap::<_, Vec<_>>::new();
    entries.iter().for_each(|entry| own.entry(identity(entry)).or_default().push(entry.data));
    let all = all_gather(comm, Ok(Vec::from_iter(own.keys().cloned())))?;
    let mut holders = HashMap::<_, usize>::new();
    all.iter().flatten().for_each(|identity| *holders.entry(identity).or_default() += 1);
    let rank = comm.rank();
    let ranks = comm.ranks();

    let lacking = all.iter().flatten().find(|identity| required && holders[identity] < ranks);
    if let Some((key, ..)) = lacking {
        let cause = format!(
            "{key:?} cannot be synced: the ranks of the group do not hold the same part of it"
        );
        return Err(Error::new(ErrorKind::Mismatch, cause));
    }

    // The sources are copies, so that nothing is read after it has been written.
    let mut from = Entries::new();
    let mut to = Entries::new();
    let mut copies = Vec::new();
    let mut prepare = || {
        for identity in all[0].iter().filter(|identity| holders[identity] == ranks) {
            let places = &own[identity];
            let (key, _, elements, partial) = identity;
            let name = format!("{key} {elements:?} {partial:?} {:?}", identity.1);
            let entry =
                |share, data| LocalTensor::new(name.clone(), share, data, true).map(Cow::Owned);
            let whole = Share::whole([elements.len()])?;
            for &place in places {
                to.push(entry(whole.clone(), place)?);
            }
            let source = match mode {
                SyncMode::Broadcast if rank > 0 => continue,
                SyncMode::Broadcast => whole,
                SyncMode::Average => whole.partial(Reduction::Avg, rank, ranks)?,
            };
            let copy = FlatBuffer::scratch(ctx, elements.len(), places[0].dtype)?;
            // SAFETY: the caller vouches for the entries, and the copy is new.
            unsafe { ctx.copy(View::<Dyn>::wrap(places[0]), ViewMut::wrap(copy.region)) }?;
            from.push(entry(source, copy.region)?);
            copies.push(copy);
        }
        Ok(())
    };
    agree(comm, prepare())?;
    // SAFETY: the copies are alive, and the caller vouches for the entries.
    unsafe { reshard_entries(ctx, comm, &from, &to) }
}
