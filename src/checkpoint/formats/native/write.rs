//! Assigns boxes to ranks and files, and makes the manifest.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::manifest::{BLOCK_BYTES, Manifest, PieceRecord, TensorRecord};
use super::names::{MARK, SaveId};
use crate::DType;
use crate::checkpoint::catalog::Extras;
use crate::checkpoint::formats::safetensors::{
    METADATA, dtype_name, sort_for_alignment, write_header,
};
use crate::checkpoint::output::{OutputTensor, fill_files};
use crate::shard::exchange::ShardSlice;
use crate::shard::metadata::Tiling;
use crate::shard::rect::{Dims, Rect};

const FILE_BYTES: usize = 16 << 30;
/// Blocks grow with their file, to keep the manifest small.
const BLOCKS_PER_FILE: usize = 4096;

pub(crate) fn block_bytes(file_bytes: usize) -> usize {
    (file_bytes / BLOCKS_PER_FILE)
        .next_power_of_two()
        .clamp(*BLOCK_BYTES.start(), *BLOCK_BYTES.end())
}

/// A tensor to be saved.
pub(crate) struct SavedTensor {
    pub key: String,
    pub dtype: DType,
    pub shape: Dims,
    pub degrees: Dims,
    pub block: Option<[usize; 2]>,
    pub tiling: Tiling,
}

/// A data file to be written: the header, then the parts of its rank's boxes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct FilePlan {
    pub name: String,
    pub header: Vec<u8>,
    pub parts: Vec<ShardSlice>,
    pub bytes: usize,
}

/// All of a save but the checksums.
pub(crate) struct WritePlan {
    /// By rank.
    pub file_plans: Vec<Vec<FilePlan>>,
    /// It lacks the files' records, which go in the order of `file_plans`.
    pub manifest: Manifest,
}

/// Gives each element to one of its holders, so that the ranks write about as much as each other.
/// Replicas of more than `part_bytes` are written in parts.
fn distribute(
    tensors: &[SavedTensor],
    ranks: usize,
    part_bytes: usize,
) -> Vec<Vec<(usize, ShardSlice)>> {
    let mut parts = vec![Vec::new(); ranks];
    let mut loads = vec![0; ranks];
    let mut shared = Vec::new();
    for (number, SavedTensor { tiling, dtype, .. }) in tensors.iter().enumerate() {
        for (cell, of) in tiling.cells.items() {
            match &tiling.boxes[*of].1[..] {
                [only] => {
                    loads[only.rank] += cell.len() * dtype.size();
                    parts[only.rank]
                        .push((number, ShardSlice { shard: only.shard, rect: cell.clone() }));
                }
                replicas => shared.extend(
                    (cell.slabs(part_bytes / dtype.size()))
                        .map(|rect| (rect.len() * dtype.size(), number, rect, replicas)),
                ),
            }
        }
    }
    shared.sort_by_key(|(bytes, ..)| Reverse(*bytes));
    for (bytes, number, rect, replicas) in shared {
        let shard_id =
            replicas.iter().min_by_key(|shard_id| loads[shard_id.rank]).expect("a box has holders");
        loads[shard_id.rank] += bytes;
        parts[shard_id.rank].push((number, ShardSlice { shard: shard_id.shard, rect }));
    }
    parts
}

/// The names within a data file are for people and other tools. The manifest goes by position.
fn names(tensors: &[SavedTensor], parts: &[(usize, ShardSlice)]) -> Vec<String> {
    let mut taken = HashSet::from([METADATA.to_owned()]);
    let name = |(number, ShardSlice { rect, .. }): &(usize, ShardSlice)| {
        let SavedTensor { key, shape, .. } = &tensors[*number];
        let mut name = if rect.shape == *shape { key.clone() } else { format!("{key}{rect}") };
        while !taken.insert(name.clone()) {
            name.push('\'');
        }
        name
    };
    parts.iter().map(name).collect()
}

pub(crate) fn data_files(
    id: SaveId,
    tensors: Vec<SavedTensor>,
    extras: Extras,
    ranks: usize,
    part_bytes: usize,
) -> WritePlan {
    let mut pieces: Vec<SmallVec<_>> = tensors.iter().map(|_| SmallVec::new()).collect();
    let mut file_plans = vec![Vec::new(); ranks];
    let mut files = 0;
    let mark = id.to_string();
    for (rank, mut parts) in distribute(&tensors, ranks, part_bytes).into_iter().enumerate() {
        parts.sort_by(|a, b| (a.0, &a.1.rect).cmp(&(b.0, &b.1.rect)));
        let bytes =
            |(number, part): &(usize, ShardSlice)| part.rect.len() * tensors[*number].dtype.size();
        let sized = parts.into_iter().map(|part| (&tensors[part.0].key, part));
        for group in fill_files(sized, FILE_BYTES, |(key, part)| (key, bytes(part))) {
            let mut parts: Vec<_> = group.into_iter().map(|(_, part)| part).collect();
            if parts.is_empty() {
                continue;
            }
            sort_for_alignment(&mut parts, |(number, _)| tensors[*number].dtype);
            let names = names(&tensors, &parts);
            let entries = parts.iter().zip(&names).map(|((number, part), key)| OutputTensor {
                key,
                dtype: tensors[*number].dtype,
                shape: &part.rect.shape,
            });
            let header = write_header(&[(MARK, &mark)], entries);
            let mut end = header.len();
            for part in &parts {
                let Rect { offset, shape } = part.1.rect.clone();
                pieces[part.0].push(PieceRecord { file: files, start: end as u64, offset, shape });
                end += bytes(part);
            }
            let name =
                id.file(format_args!("rank-{rank:05}-{}.safetensors", file_plans[rank].len()));
            let parts = parts.into_iter().map(|(_, part)| part).collect();
            file_plans[rank].push(FilePlan { name, header, parts, bytes: end });
            files += 1;
        }
    }
    let record = |(SavedTensor { key, dtype, shape, degrees, block, .. }, pieces)| {
        let degrees =
            Some(degrees).filter(|degrees: &Dims| degrees.iter().any(|&degree| degree > 1));
        (key, TensorRecord { dtype: dtype_name(dtype).into(), shape, degrees, block, pieces })
    };
    let records: BTreeMap<_, _> = tensors.into_iter().zip(pieces).map(record).collect();
    WritePlan { file_plans, manifest: Manifest::new(ranks, records, extras.into()) }
}
