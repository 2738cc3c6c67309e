//! PyTorch's checksums cover whole pieces, so the reads of a load cannot check them. They are
//! checked before it.

use std::collections::HashSet;

use rayon::prelude::*;

use crate::Result;
use crate::checkpoint::data_file::{Checksums, DataFile};
use crate::checkpoint::expr::Expr;
use crate::checkpoint::stored::StoredTensor;
use crate::comm::Communicator;
use crate::shard::rect::Rect;

/// The file and the first byte of each such piece of a tensor that `is_needed` picks.
fn pieces(
    tensor: &StoredTensor,
    is_needed: impl Fn(&Rect) -> bool,
) -> impl Iterator<Item = (&DataFile, u64)> {
    let chunks = tensor.chunks.items().iter().filter(move |(rect, _)| is_needed(rect));
    let places = chunks.map(|(_, chunk)| (&tensor.files[chunk.file], chunk.start as u64));
    places.filter(|(file, _)| matches!(file.checksums, Checksums::Zip(_)))
}

fn check(pieces: Vec<(&DataFile, u64)>) -> Result<()> {
    pieces.into_par_iter().try_for_each(|(file, start)| file.check_zip_member_at(start))
}

/// This rank's part of the work, which all ranks share by giving the same tensors.
pub(super) fn check_across_ranks<'a>(
    comm: &dyn Communicator,
    tensors: impl Iterator<Item = &'a StoredTensor>,
) -> Result<()> {
    let all = tensors.flat_map(|tensor| pieces(tensor, |_| true));
    check(all.skip(comm.rank()).step_by(comm.ranks()).collect())
}

/// The pieces that some boxes of a stored tensor are read from, and all those of its scales.
pub(crate) fn check_boxes(value: &Expr, boxes: &[Rect]) -> Result<()> {
    let mut needed = Vec::new();
    value.sources(&mut HashSet::new(), &mut |tensor| {
        let is_needed = |rect: &Rect| {
            tensor.shape != value.shape || boxes.iter().any(|wanted| wanted.intersects(rect))
        };
        needed.extend(pieces(tensor, is_needed));
    });
    check(needed)
}
