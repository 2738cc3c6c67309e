use std::borrow::Cow;
use std::collections::BTreeMap;
use std::marker::PhantomData;

use super::local_tensor::LocalTensor;
use super::{NameTable, ShardedWeight, Share, Value};
use crate::error::ensure;
use crate::{Context, Dyn, Fp8, QuantizedView, QuantizedViewMut, Result, View, ViewMut};

/// All that one rank holds of a job's state: borrowed local tensors, each with its place in a named
/// whole tensor, and small [`Value`]s.
///
/// A key names the whole tensor, the same on every rank and under every layout, so experts go by
/// their global numbers. A rank may hold several shares of one key, and ranks may hold different
/// keys. Data lies on the host or a GPU, shaped as for a [`ShardedWeight`]. What is added for
/// writing can be both saved and filled.
///
/// ```
/// # use fused_moe::{Context, Matrix, bf16};
/// use fused_moe::shard::{Piece, StateDict};
///
/// let mut down = Matrix::<bf16>::zeros(&Context::cpu(), [2 * 64, 32])?;
/// let mut state = StateDict::new();
/// state.insert_mut("experts.down_proj", Piece::new([8, 64, 32], [2, 0, 0], [2, 64, 32])?, &mut down)?;
/// state.set_value("step", 1200)?;
/// # Ok::<(), fused_moe::Error>(())
/// ```
///
/// No two entries can be filled through the same memory:
///
/// ```compile_fail,E0499
/// # use fused_moe::{Matrix, shard::{Share, StateDict}};
/// # fn tie(mut matrix: Matrix<f32>, share: &Share) {
/// let mut state = StateDict::new();
/// let _ = state.insert_mut("embedding", share, &mut matrix);
/// let _ = state.insert_mut("head", share, &mut matrix);
/// # }
/// ```
#[doc(alias("ShardedStateDict", "sharded_state_dict", "state_dict"))]
#[derive(Debug, Default)]
pub struct StateDict<'a> {
    pub(crate) entries: Vec<LocalTensor>,
    pub(crate) values: BTreeMap<String, Value>,
    pub(crate) rank_values: BTreeMap<String, Value>,
    pub(crate) names: Option<NameTable>,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> StateDict<'a> {
    /// An empty one.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a local tensor for reading.
    pub fn insert<T: 'a>(
        &mut self,
        key: impl Into<String>,
        share: impl Into<Share>,
        data: impl Into<View<'a, T>>,
    ) -> Result<()> {
        self.entries.push(LocalTensor::new(key.into(), share.into(), data.into().region, false)?);
        Ok(())
    }

    /// Adds a local tensor for reading and writing.
    pub fn insert_mut<T: 'a>(
        &mut self,
        key: impl Into<String>,
        share: impl Into<Share>,
        data: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        self.entries.push(LocalTensor::new(key.into(), share.into(), data.into().region, true)?);
        Ok(())
    }

    /// Like [`insert`](Self::insert).
    pub fn push(&mut self, weight: ShardedWeight<View<'a, Dyn>>) -> Result<()> {
        self.insert(weight.key, weight.piece, weight.data)
    }

    /// Like [`insert_mut`](Self::insert_mut).
    pub fn push_mut(&mut self, weight: ShardedWeight<ViewMut<'a, Dyn>>) -> Result<()> {
        self.insert_mut(weight.key, weight.piece, weight.data)
    }

    /// Adds FP8 codes as `key`, and their scales as `{key}_scale_inv`, cut to match. Blocks lie in
    /// the share's last two axes.
    ///
    /// Saving and resharding need row-major scales, and cuts on the boundaries of blocks. Loading
    /// does too, unless it is told to requantise. The recipe is not stored: scales that fit are
    /// loaded as they are, powers of two or not.
    pub fn insert_quantized<Q: Fp8>(
        &mut self,
        key: impl Into<String>,
        share: impl Into<Share>,
        data: impl Into<QuantizedView<'a, Q>>,
    ) -> Result<()> {
        let QuantizedView { codes, scales, scheme } = data.into();
        let entry = LocalTensor::new(key.into(), share.into(), codes.region, false)?;
        self.entries.push(entry.scaled(scales.region, scheme)?);
        Ok(())
    }

    /// Like [`insert_quantized`](Self::insert_quantized), for reading and writing.
    pub fn insert_quantized_mut<Q: Fp8>(
        &mut self,
        key: impl Into<String>,
        share: impl Into<Share>,
        data: impl Into<QuantizedViewMut<'a, Q>>,
    ) -> Result<()> {
        let QuantizedViewMut { codes, scales, scheme } = data.into();
        let entry = LocalTensor::new(key.into(), share.into(), codes.region, true)?;
        self.entries.push(entry.scaled(scales.region, scheme)?);
        Ok(())
    }

    /// Gives the tensor that was added as `key` another name, as when a model's head is its embedding.
    ///
    /// It is saved under all its names. It loads from a checkpoint that has any of them, and those
    /// that are there must be equal. Resharding goes by `key` alone.
    #[doc(alias("tie_weights", "share_embeddings_and_output_weights"))]
    pub fn tie(&mut self, key: &str, alias: &str) -> Result<()> {
        let is_taken =
            |entry: &LocalTensor| entry.key == alias || entry.aliases.iter().any(|a| a == alias);
        ensure!(!self.entries.iter().any(is_taken), "there is already a tensor {alias:?}");
        let tied = Vec::from_iter(self.entries.iter_mut().filter(|entry| entry.key == key));
        ensure!(!tied.is_empty(), "there is no tensor {key:?} to tie {alias:?} to");
        ensure!(
            tied.iter().all(|entry| entry.scales.is_none()),
            "{key:?} is quantised, and cannot be tied"
        );
        tied.into_iter().for_each(|entry| entry.aliases.push(alias.to_owned()));
        Ok(())
    }

    /// Sets a value of the whole job, such as the step. The ranks that set it must agree.
    #[doc(alias("common_state"))]
    pub fn set_value(&mut self, key: impl Into<String>, value: impl Into<Value>) -> Result<()> {
        set(&mut self.values, key.into(), value.into())
    }

    /// Sets a value of this rank, such as its random generator. A checkpoint holds the list of all.
    #[doc(alias("ShardedObject", "rng_state"))]
    pub fn set_rank_value(
        &mut self,
        key: impl Into<String>,
        value: impl Into<Value>,
    ) -> Result<()> {
        set(&mut self.rank_values, key.into(), value.into())
    }

    /// Says which generated name each parameter has in this run. The table is saved, and a load
    /// that has one too finds keys that were saved under other generated names. Each rank may give
    /// only a part of it, or none.
    pub fn set_names(&mut self, names: NameTable) {
        self.names = Some(names);
    }

    /// Adds the tensors and values of `inner`, each as `{prefix}.{key}`. Its table of names is
    /// taken if this one has none.
    pub fn nest(&mut self, prefix: &str, inner: Self) -> Result<()> {
        let nested = |key: &str| format!("{prefix}.{key}");
        for (own, added) in [(&self.values, &inner.values), (&self.rank_values, &inner.rank_values)]
        {
            let taken = added.keys().map(|key| nested(key)).find(|key| own.contains_key(key));
            ensure!(taken.is_none(), "there is already a value {:?}", taken.unwrap_or_default());
        }
        ensure!(self.names.is_none() || inner.names.is_none(), "both have a table of names");
        self.entries.extend(inner.entries.into_iter().map(|entry| LocalTensor {
            key: nested(&entry.key),
            aliases: entry.aliases.iter().map(|alias| nested(alias)).collect(),
            ..entry
        }));
        self.values.extend(inner.values.into_iter().map(|(key, value)| (nested(&key), value)));
        self.rank_values
            .extend(inner.rank_values.into_iter().map(|(key, value)| (nested(&key), value)));
        self.names = self.names.take().or(inner.names);
        Ok(())
    }

    /// The key and the share of each local tensor, in the order of adding.
    pub fn shares(&self) -> impl ExactSizeIterator<Item = (&str, &Share)> {
        self.entries.iter().map(|entry| (&*entry.key, &entry.share))
    }

    /// The entries, checked for use on this context, with scales as entries of their own.
    pub(crate) fn flat(&self, ctx: &Context, writing: bool) -> Result<Vec<Cow<'_, LocalTensor>>> {
        let mut flat = Vec::with_capacity(self.entries.len());
        for entry in &self.entries {
            entry.expect_usable(ctx, writing)?;
            flat.push(Cow::Borrowed(entry));
            flat.extend(entry.scale_entry()?.map(Cow::Owned));
        }
        Ok(flat)
    }
}

fn set(values: &mut BTreeMap<String, Value>, key: String, value: Value) -> Result<()> {
    let depth = Value::MAX_DEPTH;
    ensure!(value.is_within(depth), "the value {key:?} is nested more than {depth} deep");
    values.insert(key, value);
    Ok(())
}
