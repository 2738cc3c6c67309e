use super::{Counts, DropOptions, Scope, abi};
use crate::device::cuda::{Cuda, Grid, Kernel};
use crate::ops::Plan;
use crate::ops::slots::Ids;
use crate::{Dyn, Result, View, ViewMut};

/// Zeroes `counts`, whose rows may have gaps.
///
/// # Safety
/// They must be in this stream's memory, and have at most `i32::MAX` columns.
pub(in crate::ops) unsafe fn clear_counts(cuda: &Cuda, counts: ViewMut<'_, i32>) -> Result<()> {
    let [rows, cols] = counts.shape();
    let params = abi::ClearCountsParams {
        counts: counts.region.into(),
        rows: rows as i64,
        cols: cols as i64,
    };
    // SAFETY: the kernel writes the view's elements, and the caller vouches for their place.
    unsafe { cuda.launch(Kernel::new("balance", "clear_counts"), Grid::warps(rows)?, &params) }
}

pub(super) fn count_experts(
    cuda: &Cuda,
    ids: Ids<'_>,
    mut counts: ViewMut<'_, i32>,
    scope: Scope,
) -> Result<()> {
    let tokens = ids.view.rows();
    let sequence_len = scope.sequence_len(tokens);
    let tiles_per_sequence = sequence_len.div_ceil(ids.tile_tokens());
    let grid =
        Grid::blocks(tokens.div_ceil(sequence_len) * tiles_per_sequence, abi::kBlockThreads)?;
    let params = abi::CountExpertsParams {
        ids: ids.arg(cuda),
        counts: Counts { view: counts.view().erase(), scope }.arg(),
        tokens: tokens as i32,
        sequence_len: sequence_len as i32,
        tile_tokens: ids.tile_tokens() as i32,
        tiles_per_sequence: tiles_per_sequence as i32,
    };
    let kernel = Kernel::new("balance", "count_experts");
    // SAFETY: `counts` is on this stream, with an entry for each sequence and expert, and a block
    // has a shared word for each expert. The kernel checks each id.
    unsafe {
        clear_counts(cuda, counts.view_mut())?;
        cuda.launch(kernel, grid.with_shared_words(ids.experts), &params)
    }
}

pub(super) fn update_bias(
    cuda: &Cuda,
    counts: View<'_, Dyn>,
    bias: ViewMut<'_, f32>,
    rate: f32,
) -> Result<()> {
    let experts = counts.rows();
    let params = abi::UpdateBiasParams {
        counts: counts.region.into(),
        bias: bias.region.into(),
        experts: experts as i32,
        rate,
    };
    // SAFETY: both matrices are [E, 1].
    unsafe { cuda.launch(Kernel::new("balance", "update_bias"), Grid::threads(experts)?, &params) }
}

pub(super) fn drop_over_capacity(
    cuda: &Cuda,
    plan: &Plan,
    ids: ViewMut<'_, i32>,
    weights: ViewMut<'_, f32>,
    options: DropOptions<'_>,
) -> Result<()> {
    let tokens = plan.tokens();
    let experts = plan.experts();
    let workspace = cuda.workspace();
    let params = abi::DropParams {
        plan: plan.into(),
        counts: plan.counts().as_ptr(),
        offsets: plan.offsets().as_ptr(),
        ids: ids.region.into(),
        weights: weights.region.into(),
        // SAFETY: the mask has a row for each token, and a plan's sizes fit in an i32.
        padding: unsafe { options.padding.count_live(cuda, &workspace, tokens, tokens) }?,
        experts: experts as i32,
        factor: options.millionths(experts),
        by_weight: options.by_weight.into(),
    };
    let grid = Grid::blocks(experts, abi::kDropThreads)?;
    // SAFETY: `ids` and `weights` have the plan's shape, and every index comes from its tables.
    unsafe { cuda.launch(Kernel::new("balance", "drop_over_capacity"), grid, &params) }
}
