//! The experts' GEMMs over ragged groups, with their dgrad and wgrad, and the router's.
//!
//! Each is checked into a `RowGemm` or a `Wgrad`. Our CUDA kernels take that whole. The CPU and
//! cuBLAS get it in unfused steps.
//!
//! # Where the gather happens
//!
//! With the option `gather`, an operand has a row for each token, and row r of the GEMM reads row
//! `plan.row_token()[r]` of it.
//!
//! - **Our CUDA kernels** make no permuted copy. `cuda::kernel_operand` passes that table as
//!   `GemmOperand::gather`, `OperandWindow::source_row` in `cuda/gemm/operands.cuh` looks each row
//!   up, and `StepLoader` in `cuda/gemm/stage.cuh` copies it to shared memory by `cp.async`. FP8
//!   wgrad gathers as it quantises instead, in `quantize_groups` of `cuda/gemm_operands.cu`.
//! - **The CPU** looks f32 and bf16 rows up as it packs them: see `Rows` in `ops/matmul`.
//! - **cuBLAS, and FP8 on the CPU,** first [`unzip`](super::unzip) the tokens into scratch memory,
//!   in `GatheredOperand` of `unfused.rs`.

pub(crate) mod abi;
mod checked;
mod cuda;
mod groups;
mod options;
mod router;
mod self_test;
mod unfused;
mod weights;

pub(crate) use checked::{dgrad, forward, wgrad};
pub use groups::Groups;
pub(crate) use groups::HostGroups;
pub(crate) use options::WgradPrecision;
pub use options::{ActivationGrad, DgradOptions, GemmOptions, WgradOptions};
pub(crate) use router::{add_router_dgrad, add_router_wgrad, router_logits};
pub(crate) use self_test::{PACKED_CODES, self_test_gemms};
pub use weights::GemmWeights;
pub(crate) use weights::Weights;

use crate::{Context, Element, Float, Operand, OperandMut, Result, ViewMut};

/// `out[r] = x[r] · weights[e]ᵀ` for each row `r` of each group `e`, with the options' epilogue.
///
/// `x` is `[rows, K]`, `weights` is `[E·N, K]`, and `out` is `[rows, N]`, with N and K at least 1.
/// What rows of an output outside every group hold afterwards is unspecified.
///
/// | `x` and `weights` | `out` | `out` with an activation |
/// |---|---|---|
/// | f32 | f32 | f32 |
/// | bf16 | bf16 or f32 | bf16 |
/// | e4m3: `x` in 1x128 blocks, and `weights` a [stack](crate::Scheme::stacked) in 128x128 | bf16 or f32 | bf16, or e4m3 in 1x128 blocks |
///
/// With an f32 or bf16 `x`, the weights may also be [`PackedWeights`](crate::PackedWeights).
///
/// Sums are f32, and are rounded once. A row's bits depend on the device and its
/// [`GemmBackend`](crate::GemmBackend), but, except with cuBLAS, on no other row and no group's
/// size.
///
/// # On a GPU
/// It is one launch. Tensor cores take bf16 and FP8 whose rows start on 16 bytes and are a multiple
/// of 16 bytes long, if N is a multiple of 8, and with FP8 and an activation, I one of 32. Scales
/// must be f32. Tensor cores keep 13 bits in each sum of 128 FP8 products. They take packed weights
/// with a multiple of 16 columns, for bf16 activations, by `mma.sync` on every GPU. All else goes
/// to a far slower kernel that multiplies in f32.
///
/// The first call on a GPU for each type tries the kernels on known answers, which waits for the
/// device. With cuBLAS as the backend, every call waits for the groups' sizes; what cuBLAS lacks runs
/// on `mma.sync`: packed weights, FP8 scales that are not powers of two, and any epilogue but
/// SwiGLU with its clamp and row weights.
///
/// ```
/// # use fused_moe::{Context, Matrix, View, ops};
/// let ctx = Context::cpu();
/// // Two tokens, which choose the experts 1 and 0, whose weights are [[1, 1]] and [[10, 0]].
/// let plan = ops::plan(&ctx, View::new(&[1, 0], [2, 1])?, ops::PlanOptions::new(2))?;
/// let x = View::new(&[1f32, 2.0, 3.0, 4.0], [2, 2])?;
/// let weights = View::new(&[1f32, 1.0, 10.0, 0.0], [2, 2])?;
/// let mut out = Matrix::<f32>::zeros(&ctx, [plan.capacity(), 1])?;
/// ops::grouped_gemm(&ctx, x, weights, &plan, &mut out, ops::GemmOptions::default().gather())?;
/// assert_eq!(out.to_vec(&ctx)?, [7.0, 10.0]);
/// # Ok::<(), fused_moe::Error>(())
/// ```
///
#[doc = include_str!("kernels.md")]
#[doc(alias("grouped_mm", "gmm", "GroupedLinear", "m_grouped_fp8_gemm_nt_contiguous"))]
pub fn grouped_gemm<'a, 'b, 'c, 'd, X: Element, Out: Element>(
    ctx: &Context,
    x: impl Into<Operand<'a, X>>,
    weights: impl Into<GemmWeights<'b, X>>,
    groups: impl Into<Groups<'c>>,
    out: impl Into<OperandMut<'d, Out>>,
    options: GemmOptions<'_>,
) -> Result<()> {
    let weights = weights.into().weights;
    forward(ctx, x.into().erase(), weights, groups.into(), out.into().erase(), options)
}

/// The gradient of [`grouped_gemm`]'s input: `dx[r] = dout[r] · weights[e]`.
///
/// `dout` is `[rows, N]`, `weights` is `[E·N, K]`, and `dx` is `[rows, K]`. Types, rounding and
/// waits are as there. Through an activation, `dx` is bf16 unless the operands are f32, and the row
/// weights' gradient takes a little scratch memory and a second launch, which adds up the sums of
/// each 128 columns in order.
pub fn grouped_gemm_dgrad<'a, 'b, 'c, 'd, X: Element, Out: Float>(
    ctx: &Context,
    dout: impl Into<Operand<'a, X>>,
    weights: impl Into<GemmWeights<'b, X>>,
    groups: impl Into<Groups<'c>>,
    dx: impl Into<ViewMut<'d, Out>>,
    options: DgradOptions<'_>,
) -> Result<()> {
    let weights = weights.into().weights;
    dgrad(ctx, dout.into().erase(), weights, groups.into(), dx.into().erase(), options)
}

/// The gradient of [`grouped_gemm`]'s weights: `dweights[e] = doutᵀ · x` over the rows of group
/// `e`.
///
/// `dout` is `[rows, N]`, `x` is `[rows, K]`, and `dweights` is `[E·N, K]`. Rows outside every
/// group may hold anything. Both operands are f32 or both bf16; with [`WgradOptions::fp8`], each
/// may be either, or e4m3 in 1x128 blocks with row-major scales.
///
/// One block sums all rows of a group, in order, so the bits repeat. Tensor cores and waits are as
/// for `grouped_gemm`.
#[doc(alias("tgmm", "k_grouped_fp8_gemm_nt_contiguous"))]
pub fn grouped_gemm_wgrad<'a, 'b, 'c, 'd, D: Element, X: Element>(
    ctx: &Context,
    dout: impl Into<Operand<'a, D>>,
    x: impl Into<Operand<'b, X>>,
    groups: impl Into<Groups<'c>>,
    dweights: impl Into<ViewMut<'d, f32>>,
    options: WgradOptions<'_>,
) -> Result<()> {
    wgrad(ctx, dout.into().erase(), x.into().erase(), groups.into(), dweights.into(), options)
}
