//! Cuts the operands of an elementwise op alike, into what each device does best.

use rayon::prelude::*;

use crate::device::cpu;
use crate::tensor::Region;

/// Elements of the narrowest float in 16 bytes.
const PACK: usize = 8;

/// Matrices of one shape, as one row each if none has gaps.
fn joined<const N: usize>(matrices: [Region; N]) -> [Region; N] {
    if !matrices.iter().all(Region::is_contiguous) {
        return matrices;
    }
    matrices.map(|m| Region { rows: 1, cols: m.len(), stride: m.len(), ..m })
}

/// The columns that make whole packs, and the rest. So an odd length slows only its last few.
pub(super) fn body_and_tail<const N: usize>(matrices: [Region; N]) -> [[Region; N]; 2] {
    let matrices = joined(matrices);
    let body = matrices[0].cols / PACK * PACK;
    [0..body, body..matrices[0].cols]
        .map(|cols| matrices.map(|m| m.slice_cols(cols.clone()).expect("they have one shape")))
}

/// Disjoint parts of rows that together are the matrices, for an op that moves this many bytes for
/// each element.
pub(super) fn par_chunks<const N: usize>(
    matrices: [Region; N],
    element_bytes: usize,
) -> impl ParallelIterator<Item = [Region; N]> {
    let matrices = joined(matrices);
    let [rows, cols] = matrices[0].shape();
    let most = cpu::task_rows(element_bytes).next_multiple_of(cpu::LINE_BYTES);
    let per_row = cols.div_ceil(most);
    (0..rows * per_row).into_par_iter().with_min_len(most.div_ceil(cols.max(1))).map(move |chunk| {
        let row = chunk / per_row;
        let start = chunk % per_row * most;
        let part = |m: Region| m.slice_rows(row..=row)?.slice_cols(start..cols.min(start + most));
        matrices.map(|m| part(m).expect("they have one shape"))
    })
}
