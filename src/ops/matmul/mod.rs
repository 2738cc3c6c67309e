//! Unfused GEMMs over groups that the host knows: by our CPU kernel, or by cuBLAS.
//!
//! All sum in f32 and round once. On the CPU, a row of the result has the same bits whatever rows
//! surround it, and on any number of threads.

mod abi;
mod cpu;
mod cuda;
pub(crate) mod scaled;

use std::ops::Range;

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

/// A matrix as it enters a GEMM.
#[derive(Clone, Copy)]
struct MatmulOperand<'a, T> {
    view: View<'a, T>,
    transposed: bool,
}

impl<'a> MatmulOperand<'a, Dyn> {
    fn plain<T>(view: View<'a, T>) -> Self {
        Self { view: view.erase(), transposed: false }
    }

    fn transposed<T>(view: View<'a, T>) -> Self {
        Self { view: view.erase(), transposed: true }
    }

    fn shape(&self) -> [usize; 2] {
        let [rows, cols] = self.view.shape();
        if self.transposed { [cols, rows] } else { [rows, cols] }
    }

    fn part(self, rows: Range<usize>, cols: Range<usize>) -> Result<Self> {
        let (rows, cols) = if self.transposed { (cols, rows) } else { (rows, cols) };
        Ok(Self { view: self.view.slice_rows(rows)?.slice_cols(cols)?, ..self })
    }
}

/// Whether a result is added to the output's old values. Only an f32 output can be added to.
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

/// Makes `(sum + bias) · row weight` of each sum before it is rounded. Only the CPU can.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Affine<'a> {
    /// A row for each expert.
    pub bias: Option<View<'a, f32>>,
    pub row_weights: Option<View<'a, f32>>,
}

/// For each group, its rows of `a` times the `b` of its expert give its rows of `out`.
struct GroupedGemm<'a> {
    groups: &'a [Group],
    a: MatmulOperand<'a, Dyn>,
    b: &'a (dyn Fn(usize) -> Result<MatmulOperand<'a, Dyn>> + Sync),
    out: ViewMut<'a, Dyn>,
    accumulate: Accumulate,
    affine: Affine<'a>,
}

/// `out = x · weightᵀ` for `x` `[m, k]` and `weight` `[n, k]`. `out` is of their type, or f32.
pub(crate) fn matmul(
    ctx: &Context,
    x: View<'_, Dyn>,
    weight: View<'_, Dyn>,
    out: ViewMut<'_, Dyn>,
) -> Result<()> {
    let a = MatmulOperand::plain(x);
    let b = MatmulOperand::transposed(weight);
    single_gemm(ctx, ["matmul", "x", "weight", "out"], a, b, out, Accumulate::No)
}

/// Applies the `weight` of each group's expert to the group's rows. Other rows are left alone.
pub(crate) fn grouped_matmul<'a>(
    ctx: &Context,
    groups: &[Group],
    direction: Direction,
    x: View<'_, Dyn>,
    weight: impl Fn(usize) -> Result<View<'a, Dyn>> + Sync,
    affine: Affine<'_>,
    out: ViewMut<'_, Dyn>,
) -> Result<()> {
    let transposed = direction == Direction::Forward;
    let names = match direction {
        Direction::Forward => ["matmul", "x", "weight", "out"],
        Direction::Backward => ["matmul_dx", "dout", "weight", "dx"],
    };
    let b = |expert| Ok(MatmulOperand { view: weight(expert)?, transposed });
    let a = MatmulOperand::plain(x);
    GroupedGemm { groups, a, b: &b, out, accumulate: Accumulate::No, affine }.run(ctx, names)
}

/// `dx += dout · weight`.
pub(crate) fn add_matmul_dx(
    ctx: &Context,
    dout: View<'_, f32>,
    weight: View<'_, f32>,
    dx: ViewMut<'_, f32>,
) -> Result<()> {
    let [a, b] = [dout, weight].map(MatmulOperand::plain);
    single_gemm(ctx, ["matmul_dx", "dout", "weight", "dx"], a, b, dx.erase(), Accumulate::Yes)
}

/// `doutᵀ · x`, for operands of one type.
pub(crate) fn matmul_dweight(
    ctx: &Context,
    dout: View<'_, Dyn>,
    x: View<'_, Dyn>,
    dweight: ViewMut<'_, f32>,
    accumulate: Accumulate,
) -> Result<()> {
    let a = MatmulOperand::transposed(dout);
    let b = MatmulOperand::plain(x);
    single_gemm(ctx, ["matmul_dweight", "dout", "x", "dweight"], a, b, dweight.erase(), accumulate)
}

fn single_gemm(
    ctx: &Context,
    names: [&'static str; 4],
    a: MatmulOperand<'_, Dyn>,
    b: MatmulOperand<'_, Dyn>,
    out: ViewMut<'_, Dyn>,
    accumulate: Accumulate,
) -> Result<()> {
    let groups = &[Group { expert: 0, rows: 0..a.shape()[0] }];
    let affine = Affine::default();
    GroupedGemm { groups, a, b: &|_| Ok(b), out, accumulate, affine }.run(ctx, names)
}

impl GroupedGemm<'_> {
    fn run(self, ctx: &Context, [name, a_name, b_name, out_name]: [&'static str; 4]) -> Result<()> {
        let op = ctx.op(name)?;
        let [m, k] = self.a.shape();
        let n = self.out.cols();
        ensure!(k > 0 || self.accumulate == Accumulate::Yes, "{op}: `{a_name}` has no columns");
        op.expect_here(a_name, self.a.view)?;
        op.expect(out_name, self.out.view(), [m, n])?;
        let out_bytes =
            (1 + usize::from(self.accumulate == Accumulate::Yes)) * self.out.region.row_bytes();
        let mut bytes = 0;
        let mut end = 0;
        for Group { expert, rows } in self.groups {
            let b = (self.b)(*expert)?;
            op.expect(b_name, b.view, if b.transposed { [n, k] } else { [k, n] })?;
            ensure!(
                [end, rows.start, rows.end, m].is_sorted(),
                "{op}: the group {rows:?} is not within the rows {end}..{m}"
            );
            end = rows.end;
            bytes += b.view.region.bytes() + rows.len() * (k * b.view.dtype().size() + out_bytes);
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
