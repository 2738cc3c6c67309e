use super::{Loss, Pass, abi};
use crate::device::cuda::{Cuda, Grid, Kernel};
use crate::ops::balance::Counts;
use crate::ops::router::row_warps;
use crate::{Result, ViewMut};

/// The partial sums that the workspace holds: about 32 warps for each of an H100's multiprocessors.
pub(super) const PARTIALS: usize = abi::kLossPartials as usize;

const NO_COUNTS: abi::CountsArg =
    abi::CountsArg { data: std::ptr::null_mut(), sequence_stride: 0, expert_stride: 0, is_i64: 0 };

pub(super) fn loss(cuda: &Cuda, loss: Loss<'_>, pass: Pass, out: ViewMut<'_, f32>) -> Result<()> {
    let tokens = loss.tokens();
    let experts = loss.logits.cols();
    let partials = tokens.div_ceil(loss.tokens_per_partial());
    let (grid, warp_words) = row_warps(partials, experts, 0)?;
    let workspace = cuda.workspace();
    let params = abi::LossParams {
        logits: loss.logits.region.into(),
        counts: loss.counts.map_or(NO_COUNTS, Counts::arg),
        out: out.region.into(),
        // SAFETY: the mask has a row for each token, and their number fits in an i32.
        padding: unsafe { loss.padding.count_live(cuda, &workspace, tokens, loss.sequence_len()) }?,
        experts: experts as i32,
        score: loss.score.arg(),
        scale: loss.scale,
        partials: partials as i32,
        tokens_per_partial: loss.tokens_per_partial() as i32,
        warp_words,
    };
    // SAFETY: there are counts for each sequence and expert, `out` has the shape of this pass, each
    // warp has shared words for its experts, and the locked workspace has room for every partial.
    unsafe { cuda.launch(Kernel::new("loss", loss.name(pass)), grid, &params) }?;
    if pass == Pass::Forward {
        let grid = Grid::blocks(1, abi::kLossTotalThreads)?;
        // SAFETY: `out` is [1, 1], and the launch above writes every partial.
        unsafe { cuda.launch(Kernel::new("loss", "loss_total"), grid, &params) }?;
    }
    Ok(())
}
