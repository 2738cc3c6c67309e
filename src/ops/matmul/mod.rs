//! Unfused GEMMs over groups that the host knows: by our CPU kernel, or by cuBLAS.
//!
//! All sum in f32 and round once. On the CPU, a row of the result has the same bits whatever rows
//! surround it, and on any number of threads.

mod abi;
mod cpu;
mod cuda;
mod operand;
pub(crate) mod scaled;

use std::ops::Range;

use operand::MatmulOperand;
pub(crate) use operand::{PackedBlock, PackedStack, Rows, Stored};

use crate::device::Backend;
use crate::error::ensure;
use crate::{Context, Dyn, Result, View, ViewMut};

/// One expert's rows in a [`Batch`](crate::layer::Batch).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Group {
    /// The expert's number on this rank.
    pub expert: usize,
    /// Its rows, without the padding that may follow them.
    pub rows: Range<usize>,
}

/// How a weight `[n, k]` is applied.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Direction {
    /// `out = x · weightᵀ`.
    Forward,
    /// `dx = dout · weight`.
    Backward,
}

/// Whether a result is added to the output's old values.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Accumulate {
    #[default]
    No,
    Yes,
}

impl Accumulate {
    fn beta(self) -> f32 {
        if self == Self::Yes { 1.0 } else { 0.0 }
    }
}

/// Makes `(sum · scale + old value + bias) · row weight` of each sum before it is rounded. cuBLAS
/// is given only the old value, and that only in f32.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Affine<'a> {
    pub scale: Option<f32>,
    pub accumulate: Accumulate,
    /// A row for each expert.
    pub bias: Option<View<'a, f32>>,
    pub row_weights: Option<View<'a, f32>>,
}

impl Affine<'_> {
    /// Whether it leaves the sums as they are.
    pub fn is_identity(&self) -> bool {
        self.only_accumulates() && self.accumulate == Accumulate::No
    }

    fn only_accumulates(&self) -> bool {
        self.scale.is_none() && self.bias.or(self.row_weights).is_none()
    }
}

impl From<Accumulate> for Affine<'_> {
    fn from(accumulate: Accumulate) -> Self {
        Self { accumulate, ..Self::default() }
    }
}

/// For each group, its rows of `a` times the `b` of its expert give its rows of `out`.
struct GroupedGemm<'a> {
    groups: &'a [Group],
    a: MatmulOperand<'a>,
    b: &'a (dyn Fn(usize) -> Result<MatmulOperand<'a>> + Sync),
    out: ViewMut<'a, Dyn>,
    affine: Affine<'a>,
}

/// `out = x · weightᵀ` for `x` `[m, k]` and `weight` `[n, k]`. `out` is of their type, or f32.
pub(crate) fn matmul(
    ctx: &Context,
    x: View<'_, Dyn>,
    weight: View<'_, Dyn>,
    affine: Affine<'_>,
    out: ViewMut<'_, Dyn>,
) -> Result<()> {
    let a = MatmulOperand::plain(x);
    let b = MatmulOperand::transposed(weight);
    single_gemm(ctx, ["matmul", "x", "weight", "out"], a, b, out, affine)
}

/// Applies the `weight` of each group's expert to the group's rows. Other rows are left alone.
pub(crate) fn grouped_matmul<'a>(
    ctx: &Context,
    groups: &[Group],
    direction: Direction,
    x: Rows<'_, Dyn>,
    weight: impl Fn(usize) -> Result<Stored<'a>> + Sync,
    affine: Affine<'_>,
    out: ViewMut<'_, Dyn>,
) -> Result<()> {
    let transposed = direction == Direction::Forward;
    let names = match direction {
        Direction::Forward => ["matmul", "x", "weight", "out"],
        Direction::Backward => ["matmul_dx", "dout", "weight", "dx"],
    };
    let b = |expert| Ok(MatmulOperand { stored: weight(expert)?, transposed });
    let a = MatmulOperand::plain(x);
    GroupedGemm { groups, a, b: &b, out, affine }.run(ctx, names)
}

/// `dx += dout · weight`.
pub(crate) fn add_matmul_dx(
    ctx: &Context,
    dout: View<'_, f32>,
    weight: View<'_, f32>,
    dx: ViewMut<'_, f32>,
) -> Result<()> {
    let [a, b] = [dout, weight].map(MatmulOperand::plain);
    single_gemm(
        ctx,
        ["matmul_dx", "dout", "weight", "dx"],
        a,
        b,
        dx.erase(),
        Accumulate::Yes.into(),
    )
}

/// `doutᵀ · x`, for operands of one type.
pub(crate) fn matmul_dweight(
    ctx: &Context,
    dout: Rows<'_, Dyn>,
    x: Rows<'_, Dyn>,
    dweight: ViewMut<'_, f32>,
    accumulate: Accumulate,
) -> Result<()> {
    let a = MatmulOperand::transposed(dout);
    let b = MatmulOperand::plain(x);
    single_gemm(
        ctx,
        ["matmul_dweight", "dout", "x", "dweight"],
        a,
        b,
        dweight.erase(),
        accumulate.into(),
    )
}

/// The operands and the output of a [`matmul_dweight`].
pub(crate) struct Dweight<'a> {
    pub dout: Rows<'a, Dyn>,
    pub x: Rows<'a, Dyn>,
    pub dweight: ViewMut<'a, f32>,
}

/// Those of many experts, which have rows and checked shapes. The CPU's threads share out all at once.
pub(crate) fn matmul_dweights(
    ctx: &Context,
    all: Vec<Dweight<'_>>,
    accumulate: Accumulate,
) -> Result<()> {
    if ctx.is_cuda() {
        let mut all = all.into_iter();
        return all
            .try_for_each(|one| matmul_dweight(ctx, one.dout, one.x, one.dweight, accumulate));
    }
    let mut bytes = 0;
    let mut gemms = Vec::with_capacity(all.len());
    for Dweight { dout, x, dweight } in all.into_iter().filter(|one| !one.dweight.region.is_empty())
    {
        let operands = [MatmulOperand::transposed(dout), MatmulOperand::plain(x)];
        bytes += operands[0].stored.bytes() + operands[1].stored.bytes();
        bytes += (1 + usize::from(accumulate == Accumulate::Yes)) * dweight.region.bytes();
        gemms.push(cpu::Gemm::new(operands, dweight.erase(), accumulate.into()));
    }
    ctx.op("matmul_dweight")?.run(|| Ok(bytes), |_| cpu::run(&gemms))
}

fn single_gemm(
    ctx: &Context,
    names: [&'static str; 4],
    a: MatmulOperand<'_>,
    b: MatmulOperand<'_>,
    out: ViewMut<'_, Dyn>,
    affine: Affine<'_>,
) -> Result<()> {
    let groups = &[Group { expert: 0, rows: 0..a.shape()[0] }];
    GroupedGemm { groups, a, b: &|_| Ok(b), out, affine }.run(ctx, names)
}

impl GroupedGemm<'_> {
    fn run(self, ctx: &Context, [name, a_name, b_name, out_name]: [&'static str; 4]) -> Result<()> {
        let op = ctx.op(name)?;
        let [m, k] = self.a.shape();
        let n = self.out.cols();
        let accumulates = self.affine.accumulate == Accumulate::Yes;
        ensure!(k > 0 || accumulates, "{op}: `{a_name}` has no columns");
        let a = self.a.stored.source();
        op.expect_here(a_name, a)?;
        op.expect(out_name, self.out.view(), [m, n])?;
        let out_bytes = (1 + usize::from(accumulates)) * self.out.region.row_bytes();
        let mut bytes = 0;
        let mut end = 0;
        for Group { expert, rows } in self.groups {
            let b = (self.b)(*expert)?;
            let found = b.stored.shape();
            let shape = if b.transposed { [n, k] } else { [k, n] };
            ensure!(found == shape, "{op}: `{b_name}` has shape {found:?}, expected {shape:?}");
            op.expect_here(b_name, b.stored.source())?;
            ensure!(
                [end, rows.start, rows.end, m].is_sorted(),
                "{op}: the group {rows:?} is not within the rows {end}..{m}"
            );
            end = rows.end;
            bytes += b.stored.bytes() + rows.len() * (k * a.dtype().size() + out_bytes);
        }
        if end == 0 || n == 0 || k == 0 {
            return Ok(());
        }
        op.run(
            || Ok(bytes),
            |backend| match backend {
                Backend::Cpu => cpu::grouped_gemm(self),
                Backend::Cuda(cuda) => cuda::grouped_gemm(ctx, cuda, self),
            },
        )
    }
}
