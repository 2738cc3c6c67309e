//! The router's weights for experts that were chosen elsewhere.

use super::{RouterOptions, Score, cpu, cuda};
use crate::device::{Backend, Fault, Op, Site};
use crate::ops::IndexElement;
use crate::ops::plan::index_at;
use crate::ops::slots::Ids;
use crate::{Context, Dyn, Error, Result, View, ViewMut};

/// Where each token's ids are.
#[derive(Clone, Copy)]
pub(super) struct Recorded<'a> {
    pub ids: Ids<'a>,
    /// The row of `ids` that each token has. Without them, token t has row t.
    pub token_ids: Option<View<'a, Dyn>>,
    pub token_site: Site,
}

impl Recorded<'_> {
    /// A token's row of `ids`. A bad token id has none, and becomes the `error` unless there is one
    /// already.
    pub fn host_row(self, token: usize, error: &mut Option<Error>) -> Option<usize> {
        let Some(token_ids) = self.token_ids else { return Some(token) };
        let value = index_at(token_ids, token, 0);
        let limit = self.ids.view.rows() as i64;
        if (0..limit).contains(&value) {
            return Some(value as usize);
        }
        let fault = Fault::OutOfRange { row: token as i64, value, limit };
        error.get_or_insert_with(|| fault.at(self.token_site));
        None
    }
}

/// Routes each token to the experts in `recorded` `[T, K]`, with weights from `logits` `[T, E]`.
///
/// `ids` `[T, K]` gets the recorded ids in their order, and `weights` `[T, K]` what
/// [`router`](super::router) gives for that choice: the same bits, if the choice is its own. The
/// selection bias and the groups play no part. [`router_bwd`](super::router_bwd) is the gradient.
///
/// A slot with an id of −1 is empty: its weight is +0, and it enters no sum. Padding gets only
/// empty slots, and its recorded ids are not read. Any other id out of range, or repeated within a
/// token, is an [`Index`](crate::ErrorKind::Index) error.
///
/// ```
/// # use fused_moe::{Context, Matrix, View, ops::{self, RouterOptions}};
/// let ctx = Context::cpu();
/// let logits = View::new(&[0.0, 9.0, 0.0], [1, 3])?;
/// let recorded = View::new(&[2i64, 0], [1, 2])?;
/// let mut ids = Matrix::zeros(&ctx, [1, 2])?;
/// let mut weights = Matrix::zeros(&ctx, [1, 2])?;
/// let options = RouterOptions::softmax().normalized();
/// ops::router_replay(&ctx, logits, recorded, &mut ids, &mut weights, options)?;
/// assert_eq!(ids.to_vec(&ctx)?, [2, 0]);
/// assert_eq!(weights.to_vec(&ctx)?, [0.5, 0.5]);
/// # Ok::<(), fused_moe::Error>(())
/// ```
#[doc(alias("routing_replay", "R3"))]
pub fn router_replay<'a, 'b, 'c, 'd, I: IndexElement>(
    ctx: &Context,
    logits: impl Into<View<'a, f32>>,
    recorded: impl Into<View<'b, I>>,
    ids: impl Into<ViewMut<'c, i32>>,
    weights: impl Into<ViewMut<'d, f32>>,
    options: RouterOptions<'_>,
) -> Result<()> {
    let op = ctx.op("router_replay")?;
    replay(op, logits.into(), recorded.into().erase(), None, ids.into(), weights.into(), options)
}

/// Like [`router_replay`], for a layer that routes by token id: token t goes to the experts in row
/// `token_ids[t]` of `table` `[vocabulary, K]`. `token_ids` is `[T, 1]`.
///
/// A token id outside the table, −1 included, is an [`Index`](crate::ErrorKind::Index) error unless
/// the token is padding. Only the rows of the table that are used are checked.
#[doc(alias("hash_routing", "tid2eid"))]
pub fn router_by_token<'a, 'b, 'c, 'd, 'e, I: IndexElement>(
    ctx: &Context,
    logits: impl Into<View<'a, f32>>,
    table: impl Into<View<'b, i32>>,
    token_ids: impl Into<View<'c, I>>,
    ids: impl Into<ViewMut<'d, i32>>,
    weights: impl Into<ViewMut<'e, f32>>,
    options: RouterOptions<'_>,
) -> Result<()> {
    let op = ctx.op("router_by_token")?;
    let token_ids = Some(token_ids.into().erase());
    replay(op, logits.into(), table.into().erase(), token_ids, ids.into(), weights.into(), options)
}

fn replay(
    op: Op<'_>,
    logits: View<'_, f32>,
    recorded: View<'_, Dyn>,
    token_ids: Option<View<'_, Dyn>>,
    ids: ViewMut<'_, i32>,
    weights: ViewMut<'_, f32>,
    options: RouterOptions<'_>,
) -> Result<()> {
    let [tokens, experts] = logits.shape();
    let topk = ids.cols();
    options.check(op, logits, topk)?;
    op.expect("ids", ids.view(), [tokens, topk])?;
    op.expect("weights", weights.view(), [tokens, topk])?;
    let argument = if let Some(token_ids) = token_ids {
        op.expect("token_ids", token_ids, [tokens, 1])?;
        op.expect_cols("table", recorded, topk)?;
        "table"
    } else {
        op.expect("recorded", recorded, [tokens, topk])?;
        "recorded"
    };
    if topk == 0 {
        return Ok(());
    }
    let logits_read = if options.score == Score::Softmax { experts } else { topk };
    let token_bytes = 4 * logits_read + recorded.region.row_bytes() + 8 * topk;
    let bytes = tokens * token_bytes + token_ids.map_or(0, |token_ids| token_ids.region.bytes());
    let recorded = Recorded {
        ids: Ids::named(op, argument, recorded, experts)?,
        token_ids,
        token_site: op.site("token_ids", "token"),
    };
    op.run(
        || Ok(bytes),
        |backend| match backend {
            Backend::Cpu => cpu::replay(logits, recorded, ids, weights, options),
            Backend::Cuda(cuda) => cuda::replay(cuda, logits, recorded, ids, weights, options),
        },
    )
}
