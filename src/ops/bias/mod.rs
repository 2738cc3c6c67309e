//! The gradients around the bias of a grouped GEMM, where `out[r] = (x[r] · Wᵀ + bias[e]) · w[r]`.

mod abi;
mod cpu;
mod cuda;

use super::Groups;
use crate::device::{Backend, Op};
use crate::error::ensure;
use crate::{Context, Dyn, Float, Result, View, ViewMut};

/// The options of [`bias_grad`] and [`bias_row_weights_grad`].
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct BiasOptions<'a> {
    gather: bool,
    row_weights: Option<View<'a, f32>>,
}

impl<'a> BiasOptions<'a> {
    /// `dout` has a row for each token of the groups' plan, and each row takes its token's.
    pub fn gather(self) -> Self {
        Self { gather: true, ..self }
    }

    /// Multiplies each row by its entry of `weights` `[rows, 1]`. Only for [`bias_grad`].
    pub fn row_weights(self, weights: impl Into<View<'a, f32>>) -> Self {
        Self { row_weights: Some(weights.into()), ..self }
    }
}

/// The checked rows of `dout`, in groups.
#[derive(Clone, Copy)]
struct Rows<'a> {
    op: Op<'a>,
    dout: View<'a, Dyn>,
    groups: Groups<'a>,
    count: usize,
    /// The row of `dout` that each row stands for, if they are gathered.
    row_token: Option<View<'a, i32>>,
}

impl<'a> Rows<'a> {
    /// Gathered rows are as many as those of `per_row`, or else as the plan has room for.
    fn new(
        op: Op<'a>,
        dout: View<'a, Dyn>,
        groups: Groups<'a>,
        gather: bool,
        per_row: Option<View<'_, f32>>,
    ) -> Result<Self> {
        let count = match per_row {
            _ if !gather => dout.rows(),
            Some(per_row) => per_row.rows(),
            None => groups.row_token(op, i32::MAX as usize)?.rows(),
        };
        groups.expect_usable(op, count)?;
        op.expect("dout", dout, [if gather { groups.tokens(op)? } else { count }, dout.cols()])?;
        let row_token = gather.then(|| groups.row_token(op, count)).transpose()?;
        Ok(Self { op, dout, groups, count, row_token })
    }

    /// The shape of the biases.
    fn bias_shape(self) -> [usize; 2] {
        [self.groups.count(), self.dout.cols()]
    }

    /// The least traffic of an op that moves these bytes more for each row and each bias element.
    fn bytes(self, per_row: usize, per_bias: usize) -> Result<usize> {
        let row_bytes = self.dout.region.row_bytes() + per_row;
        let mut bytes = 0;
        self.groups.on_host(self.op, self.count, |groups| {
            let rows: usize = groups.iter().map(|group| group.rows.len()).sum();
            bytes = rows * row_bytes + groups.len() * self.dout.cols() * per_bias;
            Ok(())
        })?;
        Ok(bytes)
    }
}

/// **Adds** to each group's row of `dbias` `[E, N]` the sum of its rows of `dout` `[rows, N]`, or
/// `[T, N]` if they are [gathered](BiasOptions::gather).
///
/// ```text
/// dbias[e] += Σ dout[r] · w[r]    over the rows r of group e
/// ```
///
/// w is 1 without [`row_weights`](BiasOptions::row_weights). Rows outside every group are not read,
/// and the `dbias` of an empty group is left alone.
///
/// The products and sums are f32, in an order that depends only on a row's place in its group: each
/// chunk of 112 rows in order, chunk i into running sum i % 8, and those in order. On CUDA the
/// chunks' sums take (rows / 112 + E) · N floats of scratch memory.
///
/// ```
/// # use fused_moe::{Context, Matrix, View, ops::{self, BiasOptions, Groups}};
/// let ctx = Context::cpu();
/// let dout = View::new(&[1.0f32, 2.0, 4.0], [3, 1])?;
/// let groups = Groups::from_offsets(View::new(&[0, 2, 3], [3, 1])?);
/// let mut dbias = Matrix::zeros(&ctx, [2, 1])?;
/// ops::bias_grad(&ctx, dout, groups, &mut dbias, BiasOptions::default())?;
/// assert_eq!(dbias.to_vec(&ctx)?, [3.0, 4.0]);
/// # Ok::<(), fused_moe::Error>(())
/// ```
#[doc(alias("dbias", "bgrad"))]
pub fn bias_grad<'a, 'b, 'c, T: Float>(
    ctx: &Context,
    dout: impl Into<View<'a, T>>,
    groups: impl Into<Groups<'b>>,
    dbias: impl Into<ViewMut<'c, f32>>,
    options: BiasOptions<'_>,
) -> Result<()> {
    add_dbias(ctx, dout.into().erase(), groups.into(), dbias.into(), options)
}

fn add_dbias(
    ctx: &Context,
    dout: View<'_, Dyn>,
    groups: Groups<'_>,
    dbias: ViewMut<'_, f32>,
    options: BiasOptions<'_>,
) -> Result<()> {
    let op = ctx.op("bias_grad")?;
    let weights = options.row_weights;
    let rows = Rows::new(op, dout, groups, options.gather, weights)?;
    weights.map_or(Ok(()), |weights| op.expect("row_weights", weights, [rows.count, 1]))?;
    op.expect("dbias", dbias.view(), rows.bias_shape())?;
    if dbias.region.is_empty() {
        return Ok(());
    }
    op.run(
        || rows.bytes(if weights.is_some() { 4 } else { 0 }, 8),
        |backend| match backend {
            Backend::Cpu => cpu::bias_grad(rows, weights, dbias),
            Backend::Cuda(cuda) => cuda::bias_grad(cuda, rows, weights, dbias),
        },
    )
}

/// **Adds** to `drow_weights` `[rows, 1]` the share of `bias` `[E, N]` in the gradient of the row
/// weights. `dout` is `[rows, N]`, or `[T, N]` if it is [gathered](BiasOptions::gather).
///
/// ```text
/// drow_weights[r] += Σ_n dout[r, n] · bias[e, n]    for each row r of group e
/// ```
///
/// Rows outside every group are neither read nor written. The sum is f32, in an order that depends
/// only on the device, N and the type.
pub fn bias_row_weights_grad<'a, 'b, 'c, 'd, T: Float>(
    ctx: &Context,
    dout: impl Into<View<'a, T>>,
    bias: impl Into<View<'b, f32>>,
    groups: impl Into<Groups<'c>>,
    drow_weights: impl Into<ViewMut<'d, f32>>,
    options: BiasOptions<'_>,
) -> Result<()> {
    let dout = dout.into().erase();
    add_drow_weights(ctx, dout, bias.into(), groups.into(), drow_weights.into(), options)
}

fn add_drow_weights(
    ctx: &Context,
    dout: View<'_, Dyn>,
    bias: View<'_, f32>,
    groups: Groups<'_>,
    drow_weights: ViewMut<'_, f32>,
    options: BiasOptions<'_>,
) -> Result<()> {
    let op = ctx.op("bias_row_weights_grad")?;
    ensure!(options.row_weights.is_none(), "{op}: `row_weights` play no part in their gradient");
    let rows = Rows::new(op, dout, groups, options.gather, Some(drow_weights.view()))?;
    op.expect("bias", bias, rows.bias_shape())?;
    op.expect("drow_weights", drow_weights.view(), [rows.count, 1])?;
    if bias.region.is_empty() {
        return Ok(());
    }
    op.run(
        || rows.bytes(8, 4),
        |backend| match backend {
            Backend::Cpu => cpu::row_weights_grad(rows, bias, drow_weights),
            Backend::Cuda(cuda) => cuda::row_weights_grad(cuda, rows, bias, drow_weights),
        },
    )
}
