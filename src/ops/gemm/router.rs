//! The router's GEMM and its two gradients, all with the accuracy of f32. The callers have compared
//! the shapes: `x` is `[T, H]`, `weight` is `[E, H]`, and the logits are `[T, E]`.

use super::checked::MAX_SIDE;
use super::cuda;
use crate::device::Op;
use crate::device::cuda::Cuda;
use crate::error::ensure;
use crate::ops::cast;
use crate::ops::matmul::{self, Accumulate, Affine};
use crate::{Context, DType, Float, Matrix, Result, View, ViewMut};

/// The GPU, if our kernels are to run a GEMM of these many tokens.
fn fusing_gpu(op: Op<'_>, tokens: usize) -> Result<Option<&Cuda>> {
    ensure!(tokens <= MAX_SIDE, "{op}: {tokens} tokens are more than {MAX_SIDE}");
    Ok(op.context().as_cuda().filter(|_| op.context().fuses_gemms() && tokens > 0))
}

/// `out = x · weightᵀ + bias`, where `bias` is `[1, E]`.
pub(crate) fn router_logits<T: Float, W: Float>(
    ctx: &Context,
    x: View<'_, T>,
    weight: View<'_, W>,
    out: ViewMut<'_, f32>,
    bias: Option<View<'_, f32>>,
) -> Result<()> {
    let op = ctx.op("router_logits")?;
    op.expect_here("x", x)?;
    op.expect("weight", weight, [out.cols(), x.cols()])?;
    op.expect("out", out.view(), [x.rows(), weight.rows()])?;
    bias.map_or(Ok(()), |bias| op.expect("bias", bias, [1, weight.rows()]))?;
    // cuBLAS has no bias.
    let biased_gpu = ctx.as_cuda().filter(|_| bias.is_some());
    if let Some(gpu) = fusing_gpu(op, x.rows())?.or(biased_gpu) {
        return cuda::router::logits(gpu, op, x.erase(), weight.erase(), bias, out);
    }
    let affine = Affine { bias, ..Affine::default() };
    if T::DTYPE == W::DTYPE {
        return matmul::matmul(ctx, x.erase(), weight.erase(), affine, out.erase());
    }
    let x = AsF32::of(ctx, x)?;
    let weight = AsF32::of(ctx, weight)?;
    matmul::matmul(ctx, x.view().erase(), weight.view().erase(), affine, out.erase())
}

/// `dx += dlogits · weight`, rounded once.
pub(crate) fn add_router_dgrad<T: Float, W: Float>(
    ctx: &Context,
    dlogits: View<'_, f32>,
    weight: View<'_, W>,
    dx: ViewMut<'_, T>,
) -> Result<()> {
    let op = ctx.op("router_dgrad")?;
    if let Some(gpu) = fusing_gpu(op, dx.rows())? {
        return cuda::router::add_dgrad(gpu, op, dlogits, weight.erase(), dx.erase());
    }
    let weight = AsF32::of(ctx, weight)?;
    if T::DTYPE == DType::F32 {
        return matmul::add_matmul_dx(ctx, dlogits, weight.view(), dx.reinterpret()?);
    }
    let mut sum = widened(ctx, dx.view())?;
    matmul::add_matmul_dx(ctx, dlogits, weight.view(), sum.view_mut())?;
    cast(ctx, &sum, dx)
}

/// `dweight += dlogitsᵀ · x`, without the tokens whose `dlogits` are all zero. Padding is such a
/// token, and may hold NaN.
pub(crate) fn add_router_wgrad<T: Float>(
    ctx: &Context,
    dlogits: View<'_, f32>,
    x: View<'_, T>,
    dweight: ViewMut<'_, f32>,
) -> Result<()> {
    let op = ctx.op("router_wgrad")?;
    if let Some(gpu) = fusing_gpu(op, x.rows())? {
        return cuda::router::add_wgrad(gpu, op, dlogits, x.erase(), dweight);
    }
    let mut wide = Matrix::scratch(ctx, x.shape())?;
    if let Some(gpu) = ctx.as_cuda() {
        cuda::router::widen_tokens_with_gradients(gpu, op, dlogits, x.erase(), wide.view_mut())?;
    } else {
        cast(ctx, x, &mut wide)?;
        for token in (0..x.rows()).filter(|&t| dlogits.row::<f32>(t).iter().all(|&d| d == 0.0)) {
            wide.view_mut().row_mut::<f32>(token).fill(0.0);
        }
    }
    matmul::matmul_dweight(ctx, dlogits.into(), wide.view().into(), dweight, Accumulate::Yes)
}

/// A matrix in f32, copied only if it was not.
enum AsF32<'a> {
    Borrowed(View<'a, f32>),
    Copied(Matrix<f32>),
}

impl<'a> AsF32<'a> {
    fn of<X: Float>(ctx: &Context, x: View<'a, X>) -> Result<Self> {
        match X::DTYPE {
            DType::F32 => x.reinterpret().map(Self::Borrowed),
            _ => widened(ctx, x).map(Self::Copied),
        }
    }

    fn view(&self) -> View<'_, f32> {
        match self {
            Self::Borrowed(view) => *view,
            Self::Copied(matrix) => matrix.view(),
        }
    }
}

fn widened<X: Float>(ctx: &Context, x: View<'_, X>) -> Result<Matrix<f32>> {
    let mut wide = Matrix::scratch(ctx, x.shape())?;
    cast(ctx, x, &mut wide)?;
    Ok(wide)
}
