use super::{PaddedTokens, abi};
use crate::device::Site;
use crate::device::cuda::{Cuda, Grid, Kernel};
use crate::ops::balance::clear_counts;
use crate::ops::slots::Ids;
use crate::{Result, View, ViewMut};

fn tiles(ids: Ids<'_>) -> Result<Grid> {
    Grid::blocks(ids.view.rows().div_ceil(ids.tile_tokens()), abi::kBlockThreads)
}

pub(super) fn token_ranks(
    cuda: &Cuda,
    ids: Ids<'_>,
    expert_rank: View<'_, i32>,
    token_in_rank: ViewMut<'_, u8>,
    mut tokens_per_rank: ViewMut<'_, i32>,
    bad_rank: Site,
) -> Result<()> {
    let [tokens, ranks] = token_in_rank.shape();
    let params = abi::TokenRanksParams {
        ids: ids.arg(cuda),
        expert_rank: expert_rank.region.into(),
        token_in_rank: token_in_rank.region.into(),
        tokens_per_rank: tokens_per_rank.region.into(),
        tokens: tokens as i64,
        tile_tokens: ids.tile_tokens() as i32,
        ranks: ranks as i32,
        bad_rank: cuda.fault_arg(bad_rank),
    };
    let grid = tiles(ids)?.with_shared_words(ranks);
    // SAFETY: the outputs are [T, W] and [W, 1] on this stream, and a block has a shared word for
    // each rank. The kernel checks each id against the table's rows, and each rank against W.
    unsafe {
        clear_counts(cuda, tokens_per_rank.view_mut())?;
        cuda.launch(Kernel::new("placement", "token_ranks"), grid, &params)
    }
}

pub(super) fn map_experts(
    cuda: &Cuda,
    ids: Ids<'_>,
    table: View<'_, i32>,
    out: ViewMut<'_, i32>,
) -> Result<()> {
    let params = abi::MapExpertsParams {
        ids: ids.arg(cuda),
        table: table.region.into(),
        out: out.region.into(),
        tokens: out.rows() as i64,
        tile_tokens: ids.tile_tokens() as i32,
    };
    // SAFETY: `out` has the shape of `ids`, and the kernel checks each id against the table's rows.
    unsafe { cuda.launch(Kernel::new("placement", "map_experts"), tiles(ids)?, &params) }
}

pub(super) fn find_padding(cuda: &Cuda, ids: View<'_, i32>, out: &mut PaddedTokens) -> Result<()> {
    let params = abi::FindPaddingParams {
        ids: ids.region.into(),
        mask: out.mask.view_mut().region.into(),
        single_expert: out.single_expert.view_mut().region.into(),
        tokens: ids.rows() as i64,
        topk: ids.cols() as i32,
    };
    let grid = Grid::threads(ids.rows())?;
    // SAFETY: all three are this stream's, and have a row for each token.
    unsafe { cuda.launch(Kernel::new("placement", "find_padding"), grid, &params) }
}
