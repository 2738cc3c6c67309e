//! Moving one value per slot: between slots `[T, K]`, rows `[M, 1]` and the dense form `[T, E]`.

mod cpu;
mod cuda;

use crate::device::{Backend, Op};
use crate::ops::slots::{expect_experts, expect_topk};
use crate::ops::{IndexElement, Plan};
use crate::{Context, Dyn, Float, Matrix, Result, View, ViewMut};

/// The expert of each slot, `[T, K]`, or −1 for none. It converts from a matrix or view of `i32`
/// or `i64`.
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub struct ExpertIds<'a>(View<'a, Dyn>);

impl<'a, I: IndexElement> From<View<'a, I>> for ExpertIds<'a> {
    fn from(ids: View<'a, I>) -> Self {
        Self(ids.erase())
    }
}

impl<'a, I: IndexElement> From<&'a Matrix<I>> for ExpertIds<'a> {
    fn from(ids: &'a Matrix<I>) -> Self {
        ids.view().into()
    }
}

impl<'a> ExpertIds<'a> {
    /// The ids, checked together with the `[T, E]` argument that they index.
    fn checked<T>(self, op: Op<'_>, argument: &str, dense: View<'_, T>) -> Result<View<'a, Dyn>> {
        let [tokens, topk] = self.0.shape();
        let experts = dense.cols();
        expect_topk(op, topk)?;
        expect_experts(op, argument, experts)?;
        op.expect_here("ids", self.0)?;
        op.expect(argument, dense, [tokens, experts])?;
        Ok(self.0)
    }
}

/// What [`move_probs`] moves, and which way. Each direction is the gradient of its reverse.
///
/// `ExpertIds` are `ids.into()`, for `ids` as [`multihot`] takes them.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum ProbsMove<'a, T> {
    /// From `[T, K]` to `[M or more, 1]`: `out[slot_row[t, k]] = slots[t, k]`.
    SlotsToRows(&'a Plan, View<'a, T>),
    /// To `[T, K]`: `out[t, k] = rows[slot_row[t, k]]`.
    ///
    /// The rows are these columns laid end to end, M or more in all: one buffer, one per expert
    /// with its padding, or one per sub-batch.
    RowsToSlots(&'a Plan, &'a [View<'a, T>]),
    /// From `[T, K]` to `[T, E]`: `out[t, ids[t, k]] = slots[t, k]`.
    SlotsToDense(ExpertIds<'a>, View<'a, T>),
    /// From `[T, E]` to `[T, K]`: `out[t, k] = dense[t, ids[t, k]]`.
    DenseToSlots(ExpertIds<'a>, View<'a, T>),
}

/// Copies one value per slot, such as a routing weight, as bits. Whatever has no source gets +0.
///
/// Fewer than M rows are an [`ErrorKind::Capacity`](crate::ErrorKind::Capacity) error.
///
/// ```
/// # use fused_moe::ops::{self, ProbsMove};
/// # use fused_moe::{Context, Matrix, View};
/// let ctx = Context::cpu();
/// let (ids, weights) = (View::new(&[2, 0], [1, 2])?, View::new(&[0.75f32, 0.25], [1, 2])?);
/// let mut dense = Matrix::zeros(&ctx, [1, 4])?;
/// ops::move_probs(&ctx, ProbsMove::SlotsToDense(ids.into(), weights), &mut dense)?;
/// assert_eq!(dense.to_vec(&ctx)?, [0.25, 0.0, 0.75, 0.0]);
/// # Ok::<(), fused_moe::Error>(())
/// ```
#[doc(alias(
    "moe_permute_with_probs",
    "probs_topk_guided_unzip",
    "tokens_zip_prob",
    "tokens_zip_prob_seq_subbatch",
    "fused_multihot_prob_backto_topk"
))]
pub fn move_probs<'a, T: Float>(
    ctx: &Context,
    direction: ProbsMove<'_, T>,
    out: impl Into<ViewMut<'a, T>>,
) -> Result<()> {
    let out = out.into();
    let op = ctx.op("move_probs")?;
    let out_bytes = out.region.bytes();
    let by_plan = |plan: &Plan| {
        Ok(out_bytes + plan.slot_row().region.bytes() + plan.read_slots(ctx)? * size_of::<T>())
    };
    let by_ids =
        |ids: View<'_, Dyn>| Ok(out_bytes + ids.region.bytes() + ids.region.len() * size_of::<T>());
    match direction {
        ProbsMove::SlotsToRows(plan, slots) => {
            plan.expect_usable(op)?;
            op.expect("slots", slots, [plan.tokens(), plan.topk()])?;
            op.expect_cols("out", out.view(), 1)?;
            let work = |backend: &Backend| match backend {
                Backend::Cpu => cpu::slots_to_rows(op, slots, plan, out),
                Backend::Cuda(cuda) => cuda::slots_to_rows(cuda, op, slots, plan, out),
            };
            op.run(|| by_plan(plan), work)
        }
        ProbsMove::RowsToSlots(plan, pieces) => {
            plan.expect_usable(op)?;
            pieces.iter().try_for_each(|&piece| op.expect_cols("rows", piece, 1))?;
            op.expect("out", out.view(), [plan.tokens(), plan.topk()])?;
            let work = |backend: &Backend| match backend {
                Backend::Cpu => cpu::rows_to_slots(op, pieces, plan, out),
                Backend::Cuda(cuda) => cuda::rows_to_slots(cuda, op, pieces, plan, out),
            };
            op.run(|| by_plan(plan), work)
        }
        ProbsMove::SlotsToDense(ids, slots) => {
            let ids = ids.checked(op, "out", out.view())?;
            op.expect("slots", slots, ids.shape())?;
            let work = |backend: &Backend| match backend {
                Backend::Cpu => cpu::scatter(op, ids, |token, k| slots.row(token)[k], out),
                Backend::Cuda(cuda) => cuda::slots_to_dense(cuda, op, ids, slots, out),
            };
            op.run(|| by_ids(ids), work)
        }
        ProbsMove::DenseToSlots(ids, dense) => {
            let ids = ids.checked(op, "dense", dense)?;
            op.expect("out", out.view(), ids.shape())?;
            let work = |backend: &Backend| match backend {
                Backend::Cpu => cpu::dense_to_slots(op, ids, dense, out),
                Backend::Cuda(cuda) => cuda::dense_to_slots(cuda, op, ids, dense, out),
            };
            op.run(|| by_ids(ids), work)
        }
    }
}

/// Writes the mask `out` `[T, E]`: 1 where a slot of token t names expert e, and 0 elsewhere.
///
/// `ids` `[T, K]` holds the expert of each slot, or −1 for none. An id below −1 or from E on, or an
/// expert that one token names twice, is an [`ErrorKind::Index`](crate::ErrorKind::Index) error.
/// The limits are [`MAX_EXPERTS`](crate::ops::MAX_EXPERTS) and [`MAX_TOPK`](crate::ops::MAX_TOPK).
#[doc(alias("routing_map", "fused_topk_to_multihot", "indices_to_multihot"))]
pub fn multihot<'a, 'b>(
    ctx: &Context,
    ids: impl Into<ExpertIds<'a>>,
    out: impl Into<ViewMut<'b, i32>>,
) -> Result<()> {
    let out = out.into();
    let op = ctx.op("multihot")?;
    let ids = ids.into().checked(op, "out", out.view())?;
    let bytes = ids.region.bytes() + out.region.bytes();
    op.run(
        || Ok(bytes),
        |backend| match backend {
            Backend::Cpu => cpu::scatter(op, ids, |_, _| 1, out),
            Backend::Cuda(cuda) => cuda::multihot(cuda, op, ids, out),
        },
    )
}

/// Writes [`Plan::slot_row`] by expert: `out` `[T, E]` gets the row that token t has among those of
/// expert e, counted from the plan's first, or −1 if t did not choose e.
#[doc(alias = "row_id_map")]
pub fn rowmap<'a>(ctx: &Context, plan: &Plan, out: impl Into<ViewMut<'a, i32>>) -> Result<()> {
    let out = out.into();
    let op = ctx.op("rowmap")?;
    plan.expect_usable(op)?;
    op.expect("out", out.view(), [plan.tokens(), plan.experts()])?;
    let fixed_bytes = plan.slot_row().region.bytes() + out.region.bytes();
    op.run(
        || Ok(fixed_bytes + 4 * plan.read_slots(ctx)?),
        |backend| match backend {
            Backend::Cpu => {
                cpu::rowmap(plan, out);
                Ok(())
            }
            Backend::Cuda(cuda) => cuda::rowmap(cuda, op, plan, out),
        },
    )
}
