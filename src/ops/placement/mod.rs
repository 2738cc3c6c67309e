//! The tables of expert parallelism, for any placement of the experts.

mod abi;
mod cpu;
mod cuda;

use super::slots::{Ids, expect_countable, expect_experts};
use super::{IndexElement, MAX_EXPERTS};
use crate::device::Backend;
use crate::error::ensure;
use crate::{Context, Matrix, Result, View, ViewMut};

/// Tells which of W ranks each token of `ids` `[T, K]` must travel to.
///
/// `expert_rank` `[E, 1]` holds each expert's rank, or −1 for none; see
/// [`ExpertMap::rank_table`](crate::shard::ExpertMap::rank_table). `token_in_rank` `[T, W]` gets 1
/// where any of the token's experts lives and 0 elsewhere, and `tokens_per_rank` `[W, 1]` its
/// column sums: a token travels to a rank once. A table of nodes gives the same for nodes.
///
/// An id that is out of range or repeated within a token, or that leads to a rank out of range, is
/// an [`Index`](crate::ErrorKind::Index) error. W is at most [`MAX_EXPERTS`].
#[doc(alias("get_dispatch_layout", "is_token_in_rank"))]
pub fn token_ranks<'a, 'b, 'c, 'd, I: IndexElement>(
    ctx: &Context,
    ids: impl Into<View<'a, I>>,
    expert_rank: impl Into<View<'b, i32>>,
    token_in_rank: impl Into<ViewMut<'c, u8>>,
    tokens_per_rank: impl Into<ViewMut<'d, i32>>,
) -> Result<()> {
    let ids = ids.into().erase();
    let table = expert_rank.into();
    let flags = token_in_rank.into();
    let counts = tokens_per_rank.into();
    let op = ctx.op("token_ranks")?;
    let tokens = ids.rows();
    let ranks = flags.cols();
    ensure!(
        ranks <= MAX_EXPERTS,
        "{op}: `token_in_rank` has {ranks} ranks, more than {MAX_EXPERTS}"
    );
    expect_experts(op, "expert_rank", table.rows())?;
    expect_countable(op, "ids", tokens)?;
    op.expect_cols("expert_rank", table, 1)?;
    op.expect("token_in_rank", flags.view(), [tokens, ranks])?;
    op.expect("tokens_per_rank", counts.view(), [ranks, 1])?;
    let ids = Ids::new(op, ids, table.rows())?;
    let bad_rank = op.site("expert_rank", "rank");
    op.run(
        || Ok(ids.view.region.bytes() + (tokens + 4) * ranks),
        |backend| match backend {
            Backend::Cpu => cpu::token_ranks(ids, table, flags, counts, bad_rank),
            Backend::Cuda(cuda) => cuda::token_ranks(cuda, ids, table, flags, counts, bad_rank),
        },
    )
}

/// Writes to `out` `[T, K]` the entry of `table` `[E, 1]` for each of `ids` `[T, K]`. An empty slot
/// gets −1, and so does one whose entry an earlier slot of the token has, so `out` can be planned.
///
/// With [`ExpertMap::local_table`](crate::shard::ExpertMap::local_table) that gives a receiver its
/// local ids, with −1 for other ranks' experts. With a table of ranks, the [`plan`](super::plan) of
/// `out` sorts tokens by the ranks that they travel to.
///
/// An id that is out of range or repeated within a token is an [`Index`](crate::ErrorKind::Index)
/// error.
///
/// ```
/// # use fused_moe::{Context, Matrix, View, ops, shard::ExpertMap};
/// let ctx = Context::cpu();
/// let table = ExpertMap::new([1, 0, 1, 0], 2)?.local_table(&ctx, 1)?;
/// let mut local = Matrix::zeros(&ctx, [2, 2])?;
/// ops::map_experts(&ctx, View::new(&[2, 3, -1, 0], [2, 2])?, &table, &mut local)?;
/// assert_eq!(local.to_vec(&ctx)?, [1, -1, -1, 0]);
/// # Ok::<(), fused_moe::Error>(())
/// ```
pub fn map_experts<'a, 'b, 'c, I: IndexElement>(
    ctx: &Context,
    ids: impl Into<View<'a, I>>,
    table: impl Into<View<'b, i32>>,
    out: impl Into<ViewMut<'c, i32>>,
) -> Result<()> {
    let ids = ids.into().erase();
    let table = table.into();
    let out = out.into();
    let op = ctx.op("map_experts")?;
    expect_experts(op, "table", table.rows())?;
    let ids = Ids::new(op, ids, table.rows())?;
    op.expect_cols("table", table, 1)?;
    op.expect("out", out.view(), ids.view.shape())?;
    op.run(
        || Ok(ids.view.region.bytes() + 4 * ids.view.region.len()),
        |backend| match backend {
            Backend::Cpu => cpu::map_experts(ids, table, out),
            Backend::Cuda(cuda) => cuda::map_experts(cuda, ids, table, out),
        },
    )
}

/// Which tokens have only empty slots, in two forms `[T, 1]`.
pub(crate) struct PaddedTokens {
    /// 1 for them, and 0 for the others.
    pub mask: Matrix<u8>,
    /// The ids of a layer with one expert: −1 for them, and 0 for the others.
    pub single_expert: Matrix<i32>,
}

/// Finds the tokens of `ids` `[T, K]` that go to no expert.
pub(crate) fn find_padding(ctx: &Context, ids: View<'_, i32>) -> Result<PaddedTokens> {
    let op = ctx.op("find_padding")?;
    op.expect_here("ids", ids)?;
    let shape = [ids.rows(), 1];
    let mut out = PaddedTokens {
        mask: Matrix::scratch(ctx, shape)?,
        single_expert: Matrix::scratch(ctx, shape)?,
    };
    op.run(
        || Ok(ids.region.bytes() + 5 * ids.rows()),
        |backend| match backend {
            Backend::Cpu => cpu::find_padding(ids, &mut out),
            Backend::Cuda(cuda) => cuda::find_padding(cuda, ids, &mut out),
        },
    )?;
    Ok(out)
}
