//! The same three GEMMs on e4m3 codes and their scales, by cuBLASLt on sm_90.
//!
//! It sums only along the rows of both operands. So weights are kept in both forms, and the
//! operands of their gradient are transposed as they are quantised.

use std::ops::Range;

use super::{Accumulate, Direction, Group, abi};
use crate::device::Op;
use crate::device::cuda::{Cuda, Grid, Kernel, LIST_LENGTH, ScaledOperand, Scaling};
use crate::error::ensure;
use crate::ops::quantize::quantize_any_type;
use crate::ops::{QuantizeOptions, quantize_both};
use crate::{
    Block, Context, Dyn, Error, ErrorKind, F8E4M3, Float, Matrix, Operand, Quantized,
    QuantizedView, QuantizedViewMut, Recipe, Result, ScaleLayout, Scheme, View, ViewMut, bf16,
};

/// Every size of a GEMM is a multiple of this: 16 bytes of codes. For the rows of `x` the manual
/// asks only for 4, but TransformerEngine has found that too few.
pub(crate) const SIZE_STEP: usize = 16;
/// What NVIDIA recommends for Hopper.
const WORKSPACE_BYTES: usize = 32 << 20;

/// A group's rows with as much of its padding as a GEMM takes.
pub(crate) fn padded_rows(Group { rows, .. }: &Group) -> Range<usize> {
    rows.start..rows.start + rows.len().next_multiple_of(SIZE_STEP)
}

/// The GPU, if it has these GEMMs.
pub(crate) fn expect_device<'a>(op: Op<'a>) -> Result<&'a Cuda> {
    let Some(cuda) = op.context().as_cuda() else {
        let message = "cuBLASLt's block-scaled FP8 GEMM needs an sm_90 GPU, but this is the CPU";
        return Err(Error::new(ErrorKind::Unavailable, message).about(op));
    };
    cuda.expect_scaled_gemm().map(|()| cuda).map_err(|error| error.about(op))
}

/// A weight in 128x128 blocks, as it is and transposed.
#[derive(Debug)]
pub(crate) struct ScaledWeight {
    /// Each row of scales is padded to a multiple of 4.
    orientations: [(Matrix<F8E4M3>, Matrix<f32>); 2],
    scheme: Scheme,
}

impl ScaledWeight {
    pub fn zeros(ctx: &Context, [rows, cols]: [usize; 2], recipe: Recipe) -> Result<Self> {
        let scheme = Scheme::new(Block::B128x128, recipe);
        let orientation = |shape| -> Result<_> {
            let [p, q] = scheme.scale_shape(shape);
            Ok((Matrix::zeros(ctx, shape)?, Matrix::zeros(ctx, [p, q.next_multiple_of(4)])?))
        };
        Ok(Self { orientations: [orientation([rows, cols])?, orientation([cols, rows])?], scheme })
    }

    pub fn quantize<W: Float>(&mut self, ctx: &Context, weight: View<'_, W>) -> Result<()> {
        let [untransposed, transposed] = self.orientations.each_mut().map(|(codes, scales)| {
            let used = scales.view_mut().slice_cols(..self.scheme.scale_shape(codes.shape())[1])?;
            QuantizedViewMut::new(codes, used, self.scheme)
        });
        quantize_both(ctx, weight, untransposed?, transposed?, Default::default())
    }

    fn orientation(&self, direction: Direction) -> (View<'_, F8E4M3>, ScaledOperand) {
        let (codes, scales) = &self.orientations[usize::from(direction == Direction::Backward)];
        let codes = codes.view();
        let scales = scales.view().as_ptr();
        (codes, ScaledOperand { codes: codes.region, scales, scaling: Scaling::Block128x128 })
    }
}

/// Like [`grouped_matmul`](super::grouped_matmul), but it also writes the [`padded_rows`]. `x` is
/// in 1x128 blocks with row-major scales.
pub(crate) fn grouped_matmul<'a>(
    ctx: &Context,
    groups: &[Group],
    direction: Direction,
    x: QuantizedView<'_, F8E4M3>,
    weight: impl Fn(usize) -> Result<&'a ScaledWeight>,
    out: ViewMut<'_, bf16>,
) -> Result<()> {
    let op = ctx.op("matmul_fp8")?;
    let cuda = expect_device(op)?;
    let [m, k] = x.shape();
    let n = out.cols();
    let scheme = x.scheme();
    let scales = x.scales::<f32>()?;
    ensure!(
        scheme == Scheme::new(Block::B1x128, scheme.recipe()) && m <= i32::MAX as usize,
        "{op}: `x` is {m} rows in {scheme:?}, expected 1x128 blocks with row-major scales"
    );
    op.expect_here("x", x.codes())?;
    op.expect("out", out.view(), [m, n])?;
    expect_aligned(op, "x", x.codes().erase())?;
    expect_aligned(op, "out", out.view().erase())?;
    let mut bytes = 0;
    let mut end = 0;
    for group in groups {
        let rows = padded_rows(group);
        let (codes, _) = weight(group.expert)?.orientation(direction);
        op.expect("weight", codes, [n, k])?;
        ensure!(
            rows.start.is_multiple_of(SIZE_STEP) && end <= rows.start && rows.end <= m,
            "{op}: the group {:?} is not padded to {SIZE_STEP} rows within {end}..{m}",
            group.rows
        );
        (bytes, end) = (bytes + n * k + rows.len() * (k + 2 * n), rows.end);
    }

    let mut by_group = Matrix::<f32>::scratch(ctx, scales.shape())?;
    let mut workspace = Matrix::<u8>::scratch(ctx, [1, WORKSPACE_BYTES])?;
    let gemm = |group: &Group, by_group: View<'_, f32>, workspace: ViewMut<'_, u8>| {
        let rows = || padded_rows(group);
        let codes = x.codes().slice_rows(rows())?;
        let scales = by_group.slice_rows(rows())?;
        let x = ScaledOperand {
            codes: codes.region,
            scales: scales.as_ptr(),
            scaling: Scaling::Vec128,
        };
        let (_, weight) = weight(group.expert)?.orientation(direction);
        let out = out.region.slice_rows(rows())?;
        // SAFETY: the shapes and alignments have been checked, and allocations start on 256 bytes.
        unsafe { cuda.scaled_gemm(x, weight, out, Accumulate::No.beta(), workspace.region) }
    };
    op.run(
        || Ok(bytes),
        |_| {
            groups.chunks(LIST_LENGTH).try_for_each(|groups| {
                // SAFETY: the groups have been checked against the rows of both.
                unsafe { transpose_scales(cuda, groups, scales, by_group.view_mut()) }?;
                groups.iter().try_for_each(|g| gemm(g, by_group.view(), workspace.view_mut()))
            })
        },
    )
}

/// cuBLASLt takes no stride for scales, so each group needs a column-major matrix of its own. It
/// takes the place of the group's rows in `out`.
///
/// # Safety
/// The 1 to [`LIST_LENGTH`] groups must ascend and lie, padded, within the rows of both matrices.
/// Those have one shape and fewer than 2³¹ rows, and `out` has no gaps.
unsafe fn transpose_scales(
    cuda: &Cuda,
    groups: &[Group],
    scales: View<'_, f32>,
    out: ViewMut<'_, f32>,
) -> Result<()> {
    let end = groups.last().map_or(0, |group| padded_rows(group).end);
    let rows = |i: usize| groups.get(i).map_or(end..end, padded_rows);
    let params = abi::TransposeScalesParams {
        starts: std::array::from_fn(|i| rows(i).start as i32),
        rows: std::array::from_fn(|i| rows(i).len() as i32),
        groups: groups.len() as i32,
        cols: scales.cols() as i32,
        scales: scales.region.into(),
        out: out.as_ptr(),
    };
    let grid = Grid::threads(end - rows(0).start)?;
    // SAFETY: the caller vouches for the rows.
    unsafe { cuda.launch(Kernel::new("matmul", "transpose_scales"), grid, &params) }
}

/// `dweight += doutᵀ · x`, with both quantised in blocks of 128 rows. The rows are a multiple of
/// [`SIZE_STEP`].
pub(crate) fn add_matmul_dweight(
    ctx: &Context,
    dout: Operand<'_, Dyn>,
    x: Operand<'_, Dyn>,
    recipe: Recipe,
    dweight: ViewMut<'_, f32>,
) -> Result<()> {
    let op = ctx.op("matmul_fp8_dweight")?;
    let cuda = expect_device(op)?;
    let [rows, n] = dout.data().shape();
    let k = x.data().cols();
    op.expect("x", x.data(), [rows, k])?;
    op.expect("dweight", dweight.view(), [n, k])?;
    expect_aligned(op, "dweight", dweight.view().erase())?;
    ensure!(
        [rows, n, k].iter().all(|size| size.is_multiple_of(SIZE_STEP)),
        "{op}: the sizes {rows}, {n} and {k} are not all multiples of {SIZE_STEP}"
    );

    let scheme = Scheme::new(Block::B1x128, recipe).with_layout(ScaleLayout::ColumnMajor);
    let room = |cols| Quantized::<F8E4M3>::scratch(ctx, [cols, rows], scheme);
    let (mut dout_t, mut x_t) = (room(n)?, room(k)?);
    for (from, to) in [(dout, &mut dout_t), (x, &mut x_t)] {
        quantize_any_type(
            ctx,
            from,
            to.view_mut().erase(),
            QuantizeOptions::default().transposed(),
        )?;
    }
    let [a, b] =
        [dout_t.view(), x_t.view()].map(|QuantizedView { codes, scales, .. }| ScaledOperand {
            codes: codes.region,
            scales: scales.region.data.cast(),
            scaling: Scaling::Vec128,
        });
    let mut workspace = Matrix::<u8>::scratch(ctx, [1, WORKSPACE_BYTES])?;
    let beta = Accumulate::Yes.beta();
    let workspace = workspace.view_mut().region;
    op.run(
        || Ok(rows * (n + k) + 2 * dweight.region.bytes()),
        // SAFETY: the shapes and alignments have been checked, and allocations start on 256 bytes.
        // With a multiple of 4 rows, column-major scales have no gaps.
        |_| unsafe { cuda.scaled_gemm(a, b, dweight.region, beta, workspace) },
    )
}

fn expect_aligned(op: Op<'_>, name: &str, view: View<'_, Dyn>) -> Result<()> {
    let bytes = view.region.alignment();
    ensure!(bytes >= 16, "{op}: the rows of `{name}` are aligned to {bytes} bytes, expected 16");
    Ok(())
}
