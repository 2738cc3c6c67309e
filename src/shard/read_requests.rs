//! The boxes that a rank wants in a resharding, each matched with what the ranks hold of its key.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};

use super::Reduction;
use super::exchange::{CopyRequest, ShardSlice};
use super::local_tensor::{LocalShard, LocalTensor};
use super::metadata::{GlobalTensor, Tiling};
use super::rect::Dims;
use crate::error::mismatch;
use crate::{DType, Result};

/// What the ranks hold of a tensor that is read.
pub(super) struct ReadSource {
    pub dtype: DType,
    shape: Dims,
    block: Option<[usize; 2]>,
    pub reduction: Option<Reduction>,
    pub partials: Vec<Tiling>,
}

/// A box of a tensor that this rank needs, and where it goes.
pub(super) struct ReadRequest<'a> {
    pub key: &'a str,
    pub source: &'a ReadSource,
    pub target: ShardSlice,
}

/// Those of the tensors that `to` wants.
pub(super) fn sources(
    mut tensors: BTreeMap<String, GlobalTensor>,
    to: &[Cow<'_, LocalTensor>],
) -> Result<HashMap<String, ReadSource>> {
    let mut sources = HashMap::new();
    for (key, mut tensor) in to.iter().filter_map(|entry| tensors.remove_entry(&entry.key)) {
        let partials = tensor.take_partials(&key)?;
        let reduction = tensor.reduced_by.map(|(how, _)| how);
        let GlobalTensor { dtype, shape, block, .. } = tensor;
        sources.insert(key, ReadSource { dtype, shape, block, reduction, partials });
    }
    Ok(sources)
}

pub(super) fn read_requests<'a>(
    sources: &'a HashMap<String, ReadSource>,
    to: &'a [Cow<'_, LocalTensor>],
) -> Result<Vec<ReadRequest<'a>>> {
    let mut reads = Vec::new();
    for entry in to {
        let key = &*entry.key;
        let dtype = entry.dtype();
        let shape = entry.share.global_shape();
        let source =
            sources.get(key).ok_or_else(|| mismatch(format!("{key:?}: no rank holds it")))?;
        if (source.dtype, &source.shape[..]) != (dtype, shape) {
            let held = format!("{} {:?}", source.dtype, source.shape);
            return Err(mismatch(format!(
                "{key:?}: it is held as {held}, but wanted as {dtype} {shape:?}"
            )));
        }
        if let Some((held, wanted)) = source.block.zip(entry.block()).filter(|(a, b)| a != b) {
            return Err(mismatch(format!(
                "{key:?}: it is held in blocks of {held:?}, but wanted in {wanted:?}"
            )));
        }
        for LocalShard { rect, .. } in entry.shards() {
            reads.push(ReadRequest {
                key,
                source,
                target: ShardSlice { shard: reads.len(), rect },
            });
        }
    }
    Ok(reads)
}

impl ReadSource {
    pub fn needs_reducing(&self) -> bool {
        let is_its_own_sum = self.partials.len() == 1 && self.reduction == Some(Reduction::Sum);
        self.reduction.is_some() && !is_its_own_sum
    }

    /// Asks for each element of a partial once: from this rank if it can, else spread over the
    /// replicas.
    pub fn request(
        &self,
        partial: usize,
        target: &ShardSlice,
        rank: usize,
        requests: &mut Vec<CopyRequest>,
    ) {
        let tiling = &self.partials[partial];
        tiling.cells.intersecting(&target.rect, |cell, &of| {
            let replicas = &tiling.boxes[of].1;
            let own = replicas.binary_search_by_key(&rank, |shard_id| shard_id.rank);
            let shard_id = replicas[own.unwrap_or(rank % replicas.len())];
            let rect = cell.intersect(&target.rect);
            let bytes = rect.len() * self.dtype.size();
            requests.push(CopyRequest {
                shard_id,
                target: ShardSlice { shard: target.shard, rect },
                bytes,
            });
        });
    }
}
