//! Block quantisation to FP8 and back.

mod abi;
pub(super) mod cpu;
pub(super) mod cuda;
mod outputs;

pub(super) use outputs::{QuantizeOutputs, expect_row_blocks};

use super::plan::{Plan, PlanRows};
use crate::device::{Backend, Op};
use crate::error::ensure;
use crate::tensor::Arrangement;
use crate::{
    Context, Dyn, Element, Float, Fp8, Operand, QuantizedView, QuantizedViewMut, Result, View,
    ViewMut,
};

/// The options of [`quantize`]. Blocks, recipe and scale layout are the output's
/// [`Scheme`](crate::Scheme).
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct QuantizeOptions<'a> {
    transposed: bool,
    pad_to_8: bool,
    stop_at: Option<&'a Plan>,
}

impl<'a> QuantizeOptions<'a> {
    /// Quantises the transpose of the input, or of each matrix of a stack.
    pub fn transposed(self) -> Self {
        Self { transposed: true, ..self }
    }

    /// The output's columns are rounded up to a multiple of 8, and the added codes are zero.
    pub fn pad_to_8(self) -> Self {
        Self { pad_to_8: true, ..self }
    }

    /// Takes the input to end at the plan's M. Later rows are not read, and what would be made of
    /// them is not written.
    pub fn stop_at(self, plan: &'a Plan) -> Self {
        Self { stop_at: Some(plan), ..self }
    }
}

/// Quantises `x` block by block into `out`.
///
/// A block's largest magnitude, NaN ignored, gives a multiplier `m` and a scale by the
/// [`Recipe`](crate::Recipe). Each code is `x · m`, rounded to f32 and then straight to FP8: to
/// nearest even, keeping subnormals and the sign of zero, and saturating at the largest code.
/// NaN gives the NaN code and leaves the rest of its block alone.
///
/// `x` is f32, bf16, or itself quantised in any scheme; then its values are each code times its
/// scale in f32. If `out` is a [stack](crate::Scheme::stacked), the rows of `x` are its matrices.
///
/// ```
/// # use fused_moe::{Block, Context, F8E4M3, Quantized, Recipe, Scheme, View, ops};
/// let ctx = Context::cpu();
/// let scheme = Scheme::new(Block::B1x128, Recipe::PaddlePow2);
/// let mut q = Quantized::<F8E4M3>::zeros(&ctx, [1, 2], scheme)?;
/// ops::quantize(&ctx, View::new(&[7.0f32, -1.0], [1, 2])?, &mut q, Default::default())?;
/// assert_eq!(q.view().scales::<f32>()?.to_vec(&ctx)?, [7.0 / 448.0]);
/// # Ok::<(), fused_moe::Error>(())
/// ```
#[doc(alias(
    "per_token_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_block_cast_to_fp8",
    "fused_act_quant",
    "fused_transpose_quant",
    "fused_transpose_split_quant",
    "fused_act_dequant_transpose_act_quant"
))]
pub fn quantize<'a, 'b, X: Element, Q: Fp8>(
    ctx: &Context,
    x: impl Into<Operand<'a, X>>,
    out: impl Into<QuantizedViewMut<'b, Q>>,
    options: QuantizeOptions<'_>,
) -> Result<()> {
    quantize_any_type(ctx, x.into().erase(), out.into().erase(), options)
}

pub(super) fn quantize_any_type(
    ctx: &Context,
    x: Operand<'_, Dyn>,
    out: QuantizedViewMut<'_, Dyn>,
    options: QuantizeOptions<'_>,
) -> Result<()> {
    let op = ctx.op("quantize")?;
    let members = split_stack(op, x, out.scheme.members())?;
    run(op, &members, QuantizeOutputs::one(out, options.transposed), options)
}

/// [`quantize`] for matrices of one shape that lie anywhere, such as the weights of each expert.
/// `out` is a [stack](crate::Scheme::stacked) of as many. Nothing is uploaded, whatever their
/// number.
#[doc(alias("fused_stack_quant", "fused_stack_transpose_quant"))]
pub fn quantize_stack<'a, 'b, X: Element, Q: Fp8>(
    ctx: &Context,
    matrices: impl IntoIterator<Item: Into<Operand<'a, X>>>,
    out: impl Into<QuantizedViewMut<'b, Q>>,
    options: QuantizeOptions<'_>,
) -> Result<()> {
    let op = ctx.op("quantize_stack")?;
    let members: Vec<_> = matrices.into_iter().map(|x| x.into().erase()).collect();
    for (i, x) in members.iter().enumerate() {
        op.expect(format_args!("matrices[{i}]"), x.data, members[0].data.shape())?;
        let single = x.scales.is_none_or(|(_, scheme)| scheme.arrangement == Arrangement::Single);
        ensure!(single, "{op}: `matrices[{i}]` is itself a stack, or grouped");
    }
    run(op, &members, QuantizeOutputs::one(out.into().erase(), options.transposed), options)
}

/// Reads `x` once and writes both its forms, with the bits of two calls of [`quantize`]: `out` as
/// it is and `out_transposed` transposed, each in its own scheme. A backward pass needs both, one
/// for the gradient of the input and one for that of the weights.
///
/// The option `transposed` is an error here.
#[doc(alias = "cast_transpose")]
pub fn quantize_both<'a, 'b, 'c, X: Element, Q: Fp8>(
    ctx: &Context,
    x: impl Into<Operand<'a, X>>,
    out: impl Into<QuantizedViewMut<'b, Q>>,
    out_transposed: impl Into<QuantizedViewMut<'c, Q>>,
    options: QuantizeOptions<'_>,
) -> Result<()> {
    let op = ctx.op("quantize_both")?;
    let out = out.into().erase();
    ensure!(!options.transposed, "{op}: it writes both forms, so `transposed` has no meaning");
    let members = split_stack(op, x.into().erase(), out.scheme.members())?;
    run(
        op,
        &members,
        QuantizeOutputs {
            untransposed: Some(out),
            transposed: Some(out_transposed.into().erase()),
        },
        options,
    )
}

/// The `count` matrices of a stack.
fn split_stack<'a>(
    op: Op<'_>,
    x: Operand<'a, Dyn>,
    count: usize,
) -> Result<smallvec::SmallVec<[Operand<'a, Dyn>; 1]>> {
    let rows = x.data.rows();
    if let Some(x) = x.quantized() {
        let found = x.scheme.members();
        ensure!(found == count, "{op}: `x` is a stack of {found}, but `out` is one of {count}");
        ensure!(
            x.scheme.arrangement != Arrangement::Groups,
            "{op}: `x` is grouped; take one `group` at a time"
        );
    }
    ensure!(rows.is_multiple_of(count), "{op}: the {rows} rows of `x` are not a stack of {count}");
    let member = |i: usize| match x.quantized() {
        Some(x) => x.member(i).map(Operand::of_quantized),
        None => Ok(Operand {
            data: x.data.slice_rows(rows / count * i..rows / count * (i + 1))?,
            scales: None,
        }),
    };
    // Members without elements are all alike, and there may be absurdly many.
    let mut members = smallvec::SmallVec::new();
    members
        .try_reserve(count)
        .map_err(|_| crate::device::out_of_host_memory(count, size_of::<Operand<'_, Dyn>>()))?;
    (0..count).try_for_each(|i| member(i).map(|member| members.push(member)))?;
    Ok(members)
}

fn run(
    op: Op<'_>,
    members: &[Operand<'_, Dyn>],
    outputs: QuantizeOutputs<'_>,
    options: QuantizeOptions<'_>,
) -> Result<()> {
    let QuantizeOptions { stop_at, pad_to_8, .. } = options;
    let shape = members.first().map_or([0, 0], |x| x.data.shape());
    members.iter().try_for_each(|x| op.expect_here("x", x.data))?;
    let outputs = outputs.prepare(op, shape, members.len(), stop_at, pad_to_8)?;
    if members.first().is_none_or(|x| x.data.region.is_empty()) {
        return Ok(());
    }
    let bytes = members.iter().map(Operand::bytes).sum::<usize>() + outputs.bytes();
    op.run(
        || Ok(bytes),
        |backend| match backend {
            Backend::Cpu => cpu::quantize(op, members, outputs, stop_at),
            Backend::Cuda(cuda) => cuda::quantize(cuda, op, members, outputs, stop_at),
        },
    )
}

/// [`quantize`] and [`unzip`](super::unzip) in one pass, with the same bits: each token of `x`
/// `[T, H]` is read once and lands as FP8 in each of its rows. Blocks are 1x128 or 1x32.
#[doc(alias = "fp8_permute")]
pub fn quantize_unzip<'a, 'b, 'c, X: Float, Q: Fp8>(
    ctx: &Context,
    x: impl Into<View<'a, X>>,
    rows: impl Into<PlanRows<'b>>,
    out: impl Into<QuantizedViewMut<'c, Q>>,
) -> Result<()> {
    let x = x.into().erase();
    let rows = rows.into();
    let mut out = out.into().erase();
    let op = ctx.op("quantize_unzip")?;
    rows.expect_operands(op, x, out.codes.view())?;
    expect_row_blocks(op, "out", out.scheme)?;
    out.clear_gaps(ctx)?;
    let row_bytes = out.view().bytes() / out.codes.rows().max(1);
    op.run(
        || rows.read_traffic(ctx, x.region.row_bytes(), row_bytes),
        |backend| match backend {
            Backend::Cpu => cpu::quantize_unzip(op, x, rows, out),
            Backend::Cuda(cuda) => cuda::quantize_unzip(cuda, op, x, rows, out),
        },
    )
}

/// The options of [`dequantize`].
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct DequantizeOptions<'a> {
    stop_at: Option<&'a Plan>,
}

impl<'a> DequantizeOptions<'a> {
    /// Neither reads nor writes rows from the plan's M on.
    pub fn stop_at(mut self, plan: &'a Plan) -> Self {
        self.stop_at = Some(plan);
        self
    }
}

/// Multiplies each code of `x` by its block's scale in f32, and rounds that to the type of `out`.
///
/// `x` may have any blocks and scale layout, and may be a stack.
#[doc(alias = "fused_act_dequant")]
pub fn dequantize<'a, 'b, Q: Fp8, Out: Float>(
    ctx: &Context,
    x: impl Into<QuantizedView<'a, Q>>,
    out: impl Into<ViewMut<'b, Out>>,
    options: DequantizeOptions<'_>,
) -> Result<()> {
    let x = x.into().erase();
    let mut out = out.into().erase();
    let stop_at = options.stop_at;
    let op = ctx.op("dequantize")?;
    op.expect_here("x", x.codes)?;
    op.expect("out", out.view(), x.shape())?;
    ensure!(
        x.scheme.arrangement != Arrangement::Groups,
        "{op}: `x` is grouped; take one `group` at a time"
    );
    ensure!(stop_at.is_none() || x.scheme.members() == 1, "{op}: a stack cannot stop at a plan");
    Plan::row_limit(stop_at, op)?;
    if out.region.is_empty() {
        return Ok(());
    }
    let bytes = x.bytes() + out.region.bytes();
    let rows = out.rows() / x.scheme.members();
    op.run(
        || Ok(bytes),
        |backend| {
            (0..x.scheme.members()).try_for_each(|i| {
                let x = x.member(i)?;
                let out = out.view_mut().slice_rows(i * rows..(i + 1) * rows)?;
                match backend {
                    Backend::Cpu => cpu::dequantize(x, out, stop_at),
                    Backend::Cuda(cuda) => cuda::dequantize(cuda, x, out, stop_at),
                }
            })
        },
    )
}
