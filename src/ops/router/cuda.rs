use super::replay::Recorded;
use super::{ExpertGroups, RouterOptions, Score, abi};
use crate::device::cuda::{Cuda, Grid, Kernel};
use crate::ops::slots::Ids;
use crate::{Result, View, ViewMut};

/// The shared memory that a block gets without asking for more, less the router's candidates.
const SHARED_WORDS: usize = 46 * 1024 / 4;
const WARP: usize = abi::kWarpSize as usize;

/// A grid of warps that each have a `Row` and `extra` more words of shared memory, and the words
/// that each has in all.
pub(in crate::ops) fn row_warps(warps: usize, experts: usize, extra: usize) -> Result<(Grid, i32)> {
    let words = experts + experts / WARP + extra;
    let block_warps = (SHARED_WORDS / words.max(1)).min(abi::kBlockThreads as usize / WARP);
    let grid = Grid::blocks(warps.div_ceil(block_warps), (block_warps * WARP) as u32)?;
    Ok((grid.with_shared_words(block_warps * words), words as i32))
}

impl Score {
    pub(in crate::ops) fn arg(self) -> abi::Score {
        match self {
            Self::Softmax => abi::kScoreSoftmax,
            Self::Sigmoid => abi::kScoreSigmoid,
            Self::SqrtSoftplus => abi::kScoreSqrtSoftplus,
        }
    }
}

fn input(
    logits: View<'_, f32>,
    topk: usize,
    extra_words: usize,
    options: RouterOptions<'_>,
) -> Result<(Grid, abi::RouterInput)> {
    let [tokens, experts] = logits.shape();
    let (grid, warp_words) = row_warps(tokens, experts, extra_words)?;
    let norm = options.norm.unwrap_or_default();
    let input = abi::RouterInput {
        logits: logits.region.into(),
        padding: abi::MatrixArg::optional(options.padding.0),
        tokens: tokens as i64,
        experts: experts as i32,
        topk: topk as i32,
        score: options.score.arg(),
        normalize: options.norm.is_some().into(),
        norm_epsilon: norm.epsilon,
        norm_min: norm.min,
        scale: options.scale,
        warp_words,
    };
    Ok((grid, input))
}

pub(super) fn router(
    cuda: &Cuda,
    logits: View<'_, f32>,
    ids: ViewMut<'_, i32>,
    weights: ViewMut<'_, f32>,
    options: RouterOptions<'_>,
) -> Result<()> {
    let ExpertGroups { count, kept, rated_by } = options.limiting_groups().unwrap_or_default();
    let (grid, input) = input(logits, ids.cols(), count, options)?;
    let params = abi::RouterParams {
        input,
        bias: abi::MatrixArg::optional(options.bias),
        groups: abi::ExpertGroupsArg {
            count: count as i32,
            size: (logits.cols() / count.max(1)) as i32,
            kept: kept as i32,
            rated_by: rated_by as i32,
            log2_subwarp: (WARP / count.clamp(1, WARP)).ilog2() as i32,
        },
        ids: ids.region.into(),
        weights: weights.region.into(),
    };
    // SAFETY: the outputs are [T, K] with 1 <= K <= 32, at least K experts are eligible, the bias
    // and the mask have E and T rows, and each warp has shared words for its experts and groups.
    unsafe { cuda.launch(Kernel::new("router", "router"), grid, &params) }
}

pub(super) fn replay(
    cuda: &Cuda,
    logits: View<'_, f32>,
    recorded: Recorded<'_>,
    ids: ViewMut<'_, i32>,
    weights: ViewMut<'_, f32>,
    options: RouterOptions<'_>,
) -> Result<()> {
    let (grid, input) = input(logits, ids.cols(), 0, options)?;
    let no_token_ids = abi::IndexArg { matrix: abi::MatrixArg::NONE, is_i64: 0 };
    let params = abi::RouterReplayParams {
        input,
        recorded: recorded.ids.arg(cuda),
        token_ids: recorded.token_ids.map_or(no_token_ids, |token_ids| token_ids.region.into()),
        vocabulary: recorded.ids.view.rows() as i64,
        token_fault: cuda.fault_arg(recorded.token_site),
        ids: ids.region.into(),
        weights: weights.region.into(),
    };
    // SAFETY: the outputs are [T, K] with K <= 32, and the recorded ids have K columns. Either they
    // or the token ids have T rows, as does the mask, and each warp has shared words for its
    // experts. The kernel checks each id of either kind.
    unsafe { cuda.launch(Kernel::new("router", "router_replay"), grid, &params) }
}

pub(super) fn router_bwd(
    cuda: &Cuda,
    logits: View<'_, f32>,
    ids: Ids<'_>,
    dweights: View<'_, f32>,
    dlogits: ViewMut<'_, f32>,
    options: RouterOptions<'_>,
) -> Result<()> {
    let (grid, input) = input(logits, ids.view.cols(), 0, options)?;
    let params = abi::RouterBwdParams {
        input,
        ids: ids.arg(cuda),
        dweights: dweights.region.into(),
        dlogits: dlogits.region.into(),
    };
    // SAFETY: `ids` and `dweights` are [T, K] with K <= 32, `dlogits` is [T, E], the mask has T
    // rows, and each warp has shared words for its experts. The kernel checks each id.
    unsafe { cuda.launch(Kernel::new("router", "router_bwd"), grid, &params) }
}
