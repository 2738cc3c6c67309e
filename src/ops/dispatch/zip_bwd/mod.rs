//! The gradients of the weighted sum of each token's rows.

mod cpu;
mod cuda;

use super::ZipOptions;
use crate::device::Backend;
use crate::ops::Plan;
use crate::{Context, Dyn, Float, Result, View, ViewMut};

/// The outputs of [`zip_bwd`].
#[derive(Debug)]
#[must_use]
pub struct ZipGrads<'a, Y> {
    dy: ViewMut<'a, Y>,
    dweights: Option<(ViewMut<'a, f32>, View<'a, Y>)>,
}

impl<'a, Y> ZipGrads<'a, Y> {
    /// Only the gradient of the rows, `[M or more, H]`.
    pub fn new(dy: impl Into<ViewMut<'a, Y>>) -> Self {
        Self { dy: dy.into(), dweights: None }
    }

    /// Also the gradient of the weights, `[T, K]`. It needs the rows `y` that were summed, in the
    /// shape of `dy`.
    pub fn dweights(
        mut self,
        dweights: impl Into<ViewMut<'a, f32>>,
        y: impl Into<View<'a, Y>>,
    ) -> Self {
        self.dweights = Some((dweights.into(), y.into()));
        self
    }
}

/// The checked operands. `y` and `dweights` come together.
struct ZipBwdOperands<'a> {
    dout: View<'a, Dyn>,
    weights: Option<View<'a, f32>>,
    y: Option<View<'a, Dyn>>,
    dy: ViewMut<'a, Dyn>,
    dweights: Option<ViewMut<'a, f32>>,
}

/// The gradients of [`zip`](crate::ops::zip) with the same options, from one read of `dout`
/// `[T, H]`.
///
/// For slot `(t, k)` with row `r` and weight `w`, which is 1 without weights:
///
/// ```text
/// dy[r]          = w · dout[t]
/// dweights[t, k] = Σ_h dout[t, h] · y[r, h]
/// ```
///
/// `dy` is an f32 product, rounded to its type. Its padding gets +0, and its rows from M on are
/// left alone; fewer than M are an [`ErrorKind::Capacity`](crate::ErrorKind::Capacity) error. An
/// empty slot's `dweights` is +0, and the padding of `y` is never read.
///
/// The sum is in f32, in an order that depends only on the device, H and the types. The CPU keeps
/// 64 running sums, by column, and folds them in halves. CUDA sums within a lane, then over the
/// lanes of a tile of 512 columns as a tree, then over a warp's tiles, and then over the warps.
///
/// ```
/// # use fused_moe::ops::{self, PlanOptions, ZipGrads, ZipOptions};
/// # use fused_moe::{Context, Matrix, View};
/// let ctx = Context::cpu();
/// let plan = ops::plan(&ctx, View::new(&[1, 0], [1, 2])?, PlanOptions::new(2))?;
/// let (y, dout) = (View::new(&[3.0f32, 5.0], [2, 1])?, View::new(&[2.0f32], [1, 1])?);
/// let options = ZipOptions::default().weights(View::new(&[0.75, 0.25], [1, 2])?);
/// let (mut dy, mut dweights) = (Matrix::zeros(&ctx, [2, 1])?, Matrix::zeros(&ctx, [1, 2])?);
/// ops::zip_bwd(&ctx, dout, &plan, ZipGrads::new(&mut dy).dweights(&mut dweights, y), options)?;
/// assert_eq!(dy.to_vec(&ctx)?, [0.5, 1.5]);
/// assert_eq!(dweights.to_vec(&ctx)?, [10.0, 6.0]);
/// # Ok::<(), fused_moe::Error>(())
/// ```
#[doc(alias("unpermute_backward", "combine_backward"))]
pub fn zip_bwd<'a, Out: Float, Y: Float>(
    ctx: &Context,
    dout: impl Into<View<'a, Out>>,
    plan: &Plan,
    grads: ZipGrads<'_, Y>,
    options: ZipOptions<'_>,
) -> Result<()> {
    let dout = dout.into().erase();
    let dy = grads.dy.erase();
    let op = ctx.op("zip_bwd")?;
    plan.expect_usable(op)?;
    op.expect("dout", dout, [plan.tokens(), dout.cols()])?;
    op.expect_cols("dy", dy.view(), dout.cols())?;
    let weights = options.weights_for(op, plan)?;
    if let Some((dweights, y)) = &grads.dweights {
        op.expect("dweights", dweights.view(), [plan.tokens(), plan.topk()])?;
        op.expect("y", *y, dy.shape())?;
    }
    let (dweights, y) = grads.dweights.map(|(dweights, y)| (dweights, y.erase())).unzip();

    let row_bytes = dy.region.row_bytes();
    let slot_tables = 1 + usize::from(weights.is_some()) + usize::from(dweights.is_some());
    let bytes = || {
        let rows = plan.read_rows(ctx)? + y.map_or(Ok(0), |_| plan.read_slots(ctx))?;
        Ok(dout.region.bytes() + rows * row_bytes + slot_tables * plan.slot_row().region.bytes())
    };
    let operands = ZipBwdOperands { dout, weights, y, dy, dweights };
    op.run(bytes, |backend| match backend {
        Backend::Cpu => cpu::zip_bwd(op, plan, operands),
        Backend::Cuda(cuda) => cuda::zip_bwd(cuda, op, plan, operands),
    })
}
