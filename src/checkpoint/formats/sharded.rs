//! What the readers of Paddle's and PyTorch's formats share.

use std::path::Path;

use rayon::prelude::*;

use crate::checkpoint::catalog::{Listing, StoredPiece};
use crate::checkpoint::error::damaged;
use crate::checkpoint::files;
use crate::shard::rect::Dims;
use crate::{DType, Result};

/// The key in the `__metadata__` of PyTorch's safetensors files that says where their pieces belong.
pub(super) const SHARDING: &str = "DCP_SHARDING_INFO";

/// Works on a few files at a time. The error is that of the first file that has one.
pub(super) fn in_parallel<T: Send, R: Send>(
    files: Vec<T>,
    work: impl Fn(T) -> Result<R> + Send + Sync,
) -> Result<Vec<R>> {
    let results: Vec<_> = files.into_par_iter().map(work).collect();
    results.into_iter().collect()
}

/// Adds a piece from the file at `path` to the tensor `key`, whose type it must have.
pub(super) fn add_piece(
    key: &str,
    listing: &mut Listing,
    dtype: DType,
    piece: StoredPiece,
    path: &Path,
) -> Result<()> {
    if listing.dtype != dtype {
        let cause = format_args!("{key:?} is {dtype} here and {} elsewhere", listing.dtype);
        return Err(damaged(path, cause));
    }
    listing.pieces.push(piece);
    Ok(())
}

/// The smallest shape around some pieces. If none fits them all, the catalog refuses the result.
pub(super) fn implied_shape(pieces: &[StoredPiece]) -> Dims {
    let mut shape = pieces.first().map(|piece| piece.rect.shape.clone()).unwrap_or_default();
    for StoredPiece { rect, .. } in pieces {
        for (len, (offset, own)) in shape.iter_mut().zip(rect.offset.iter().zip(&rect.shape)) {
            *len = offset.saturating_add(*own).max(*len);
        }
    }
    shape
}

pub(super) fn is_pickle_or_archive(path: &Path) -> bool {
    let mut start = [0; 2];
    let read = files::open(path).map(|(file, len)| (files::read_at(&file, &mut start, 0), len));
    // PyTorch leaves an empty file where a writer had nothing to write.
    matches!(read, Ok((_, 0))) || matches!(start, [0x80, 2..=5] | [b'P', b'K'])
}
