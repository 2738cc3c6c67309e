//! Counting each expert's tokens, and evening them out by the bias or by dropping slots.

mod abi;
mod counts;
mod cpu;
mod cuda;

pub(super) use counts::Counts;
pub use counts::Scope;
pub(super) use cuda::clear_counts;

use super::padding::Padding;
use super::slots::{Ids, expect_countable, expect_experts};
use super::{IndexElement, Plan};
use crate::device::Backend;
use crate::error::ensure;
use crate::{Context, Result, View, ViewMut};

/// Writes how many slots of `ids` `[T, K]` name each expert to `counts`, whose shape follows from
/// the [`Scope`] and gives E.
///
/// An id below −1 or from E on, or an expert that one token names twice, is an
/// [`Index`](crate::ErrorKind::Index) error. Padding has ids of −1, so it is not counted.
///
/// ```
/// # use fused_moe::{Context, Matrix, View, ops::{self, Scope}};
/// let ctx = Context::cpu();
/// let ids = View::new(&[2, 0, -1, 2, 1, 2], [3, 2])?;
/// let mut counts = Matrix::zeros(&ctx, [2, 3])?;
/// ops::count_experts(&ctx, ids, &mut counts, Scope::Sequence(2))?;
/// assert_eq!(counts.to_vec(&ctx)?, [1, 0, 2, 0, 1, 1]);
/// # Ok::<(), fused_moe::Error>(())
/// ```
#[doc(alias("tokens_per_expert", "bincount"))]
pub fn count_experts<'a, 'b, I: IndexElement>(
    ctx: &Context,
    ids: impl Into<View<'a, I>>,
    counts: impl Into<ViewMut<'b, i32>>,
    scope: Scope,
) -> Result<()> {
    let ids = ids.into().erase();
    let counts = counts.into();
    let op = ctx.op("count_experts")?;
    let table = Counts { view: counts.view().erase(), scope };
    expect_experts(op, "counts", table.experts())?;
    expect_countable(op, "ids", ids.rows())?;
    table.check(op, ids.rows(), table.experts())?;
    let bytes = ids.region.bytes() + counts.region.bytes();
    let ids = Ids::new(op, ids, table.experts())?;
    op.run(
        || Ok(bytes),
        |backend| match backend {
            Backend::Cpu => cpu::count_experts(ids, counts, scope),
            Backend::Cuda(cuda) => cuda::count_experts(cuda, ids, counts, scope),
        },
    )
}

/// Adds rate · sign(mean(n) − n_e) to each entry of a router's `bias` `[E, 1]`, for `counts` n
/// `[E, 1]`. This balances the load without a loss.
///
/// The sign is exact for any counts. They are usually those of all ranks and of a whole step.
#[doc(alias("get_updated_expert_bias", "aux_loss_free"))]
pub fn update_bias<'a, 'b, I: IndexElement>(
    ctx: &Context,
    counts: impl Into<View<'a, I>>,
    bias: impl Into<ViewMut<'b, f32>>,
    rate: f32,
) -> Result<()> {
    let counts = counts.into().erase();
    let bias = bias.into();
    let op = ctx.op("update_bias")?;
    expect_experts(op, "counts", counts.rows())?;
    op.expect_cols("counts", counts, 1)?;
    op.expect("bias", bias.view(), counts.shape())?;
    op.run(
        || Ok(counts.region.bytes() + 8 * counts.rows()),
        |backend| match backend {
            Backend::Cpu => cpu::update_bias(counts, bias, rate),
            Backend::Cuda(cuda) => cuda::update_bias(cuda, counts, bias, rate),
        },
    )
}

/// The options of [`drop_over_capacity`].
///
/// The factor is rounded to the nearest millionth and the capacity is then exact, so 1.1 times 10
/// slots is 11.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct DropOptions<'a> {
    factor: f64,
    by_weight: bool,
    padding: Padding<'a>,
}

impl<'a> DropOptions<'a> {
    /// Keeps each expert's heaviest slots. Ties go to the earlier token, and NaN ranks as −inf.
    pub fn by_weight(factor: f64) -> Self {
        Self { factor, by_weight: true, padding: Padding::default() }
    }

    /// Keeps each expert's earliest tokens.
    pub fn by_position(factor: f64) -> Self {
        Self { by_weight: false, ..Self::by_weight(factor) }
    }

    /// Leaves the tokens whose entry of `mask` `[T, 1]` is nonzero out of T. Their ids should be
    /// −1, as [`router`](super::router) makes them.
    pub fn padding(self, mask: impl Into<View<'a, u8>>) -> Self {
        Self { padding: Padding(Some(mask.into())), ..self }
    }

    /// The factor in millionths. Beyond E it would keep nothing more, so it stops there.
    fn millionths(&self, experts: usize) -> u32 {
        (self.factor.min(experts as f64) * f64::from(abi::kFactorUnit)).round() as u32
    }
}

/// Leaves each expert at most ⌈factor · T·K / E⌉ slots, in place. The others get −1 in `ids`
/// `[T, K]` and 0 in `weights` `[T, K]`, and nothing is renormalized.
///
/// `plan` is a plan of these ids, and says which slots an expert has. It still describes the old
/// ids afterwards, so [`update`](Plan::update) it before dispatching. A normalized router's
/// [gradient](super::router_bwd) needs a copy of the old ids.
///
/// ```
/// # use fused_moe::{Context, Matrix, ops::{self, DropOptions, PlanOptions}};
/// let ctx = Context::cpu();
/// let mut ids = Matrix::from_slice(&ctx, &[0, 0, 1, 0], [4, 1])?;
/// let mut weights = Matrix::from_slice(&ctx, &[0.6, 0.7, 0.8, 0.9], [4, 1])?;
/// let mut plan = ops::plan(&ctx, &ids, PlanOptions::new(2))?;
/// ops::drop_over_capacity(&ctx, &plan, &mut ids, &mut weights, DropOptions::by_weight(1.0))?;
/// plan.update(&ctx, &ids)?;
/// assert_eq!(ids.to_vec(&ctx)?, [-1, 0, 1, 0]);
/// # Ok::<(), fused_moe::Error>(())
/// ```
#[doc(alias("capacity_factor", "token_dropping"))]
pub fn drop_over_capacity<'a, 'b>(
    ctx: &Context,
    plan: &Plan,
    ids: impl Into<ViewMut<'a, i32>>,
    weights: impl Into<ViewMut<'b, f32>>,
    options: DropOptions<'_>,
) -> Result<()> {
    let ids = ids.into();
    let weights = weights.into();
    let op = ctx.op("drop_over_capacity")?;
    let shape = [plan.tokens(), plan.topk()];
    let factor = options.factor;
    ensure!((0.0..).contains(&factor), "{op}: `factor` is {factor}, expected at least 0");
    plan.expect_usable(op)?;
    op.expect("ids", ids.view(), shape)?;
    op.expect("weights", weights.view(), shape)?;
    options.padding.check(op, plan.tokens())?;
    op.run(
        || Ok(12 * plan.tokens() * plan.topk()),
        |backend| match backend {
            Backend::Cpu => cpu::drop_over_capacity(plan, ids, weights, options),
            Backend::Cuda(cuda) => cuda::drop_over_capacity(cuda, plan, ids, weights, options),
        },
    )
}
