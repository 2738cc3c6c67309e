//! The end of a sum down the columns of a tall matrix, whose chunks of rows each have a row of
//! partial sums.

use crate::device::cuda::abi;

/// As many as the warps of `cuda/partials.cuh`.
const RUNNING_SUMS: usize = (abi::kRowThreads / abi::kWarpSize) as usize;

/// Adds the sum of `partials`, each as long as `out`, to `out`. Partial i goes to running sum
/// i % 8, and those are then added in order.
pub(super) fn add_partials(partials: &[Vec<f32>], out: &mut [f32]) {
    let add = |sum: &mut [f32], row: &[f32]| sum.iter_mut().zip(row).for_each(|(s, x)| *s += x);
    let mut total = vec![0.0; out.len()];
    let mut running = vec![0.0; out.len()];
    for first in 0..RUNNING_SUMS.min(partials.len()) {
        running.fill(0.0);
        partials[first..].iter().step_by(RUNNING_SUMS).for_each(|row| add(&mut running, row));
        add(&mut total, &running);
    }
    add(out, &total);
}
