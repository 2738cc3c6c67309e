//! One thread's part of a GEMM: the choice of its kernel, and its epilogue.

use std::cell::RefCell;
use std::ops::Range;

use fearless_simd::Simd;

use super::kernel::{self, MC, NC};
use super::{direct, skinny};
use crate::device::cpu::{
    AlignedFloats, Format, LINE_BYTES, Pack, Sink, lanewise, prefetch_bytes, rows_mut, vectorize,
};
use crate::ops::matmul::{Accumulate, Affine, MatmulOperand, Stored};
use crate::tensor::with_float;
use crate::{DType, Dyn, Result, ViewMut};

/// The most elements of a tile. Each tile packs its columns of `b` again, so tall ones are better.
pub(super) const MAX_AREA: usize = 16 * MC * NC;
/// The room for a kernel's own use.
const KERNEL_LEN: usize = kernel::PACKED_LEN + direct::SUMS_LEN;

thread_local! {
    /// That room, and the f32 sums of a tile. Nothing yields to rayon while it has them.
    static MEMORY: RefCell<AlignedFloats> = RefCell::new(AlignedFloats::new(KERNEL_LEN + MAX_AREA));
}

#[derive(Clone, Copy)]
pub(super) struct Tile<'a> {
    pub operands: [MatmulOperand<'a>; 2],
    /// The `b` that the thread reads next.
    pub following: Option<MatmulOperand<'a>>,
    pub affine: Affine<'a>,
}

impl Tile<'_> {
    pub fn write(self, out: ViewMut<'_, Dyn>) -> Result<()> {
        let Self { operands: [a, b], affine, .. } = self;
        if let [Stored::Plain(a), Stored::Plain(b)] = [a.stored, b.stored] {
            assert_eq!(a.view.dtype(), b.view.dtype(), "the operands of a GEMM have one type");
        }
        MEMORY.with_borrow_mut(|memory| {
            let [rows, cols] = out.shape();
            let (memory, sums) = memory.as_mut_slice().split_at_mut(KERNEL_LEN);
            let sums = &mut sums[..rows * cols];
            if out.dtype() != DType::F32 || !affine.only_accumulates() {
                self.multiply(ViewMut::new(sums, [rows, cols])?, Accumulate::No, memory)?;
                with_float!(out.dtype(), T => vectorize!(simd => affine.finish::<_, T>(simd, sums, out)));
                Ok(())
            } else if a.transposed && !b.transposed && cols <= direct::MAX_ROWS && cols < rows {
                self.multiply_transposed(out.typed()?, sums, memory)
            } else {
                self.multiply(out.typed()?, affine.accumulate, memory)
            }
        })
    }

    fn multiply(
        self,
        out: ViewMut<'_, f32>,
        accumulate: Accumulate,
        memory: &mut [f32],
    ) -> Result<()> {
        let Self { operands, following, .. } = self;
        let gemm = if skinny::takes(operands, memory) {
            skinny::gemm
        } else if direct::takes(operands) {
            direct::gemm
        } else {
            kernel::gemm
        };
        gemm(operands, out, accumulate, following, memory)
    }

    /// The gradient of a low-rank factor has too few columns to fill a vector. Its transpose has
    /// many.
    fn multiply_transposed(
        self,
        mut out: ViewMut<'_, f32>,
        sums: &mut [f32],
        memory: &mut [f32],
    ) -> Result<()> {
        let [rows, cols] = out.shape();
        let [a, b] = self.operands.map(|x| MatmulOperand { transposed: !x.transposed, ..x });
        let accumulate = self.affine.accumulate;
        if accumulate == Accumulate::Yes {
            for (row, old) in rows_mut::<f32, _>(out.view_mut()).enumerate() {
                old.iter().enumerate().for_each(|(col, old)| sums[col * rows + row] = *old);
            }
        }
        let transposed = Self { operands: [b, a], following: None, ..self };
        transposed.multiply(ViewMut::new(sums, [cols, rows])?, accumulate, memory)?;
        for (row, out) in rows_mut::<f32, _>(out).enumerate() {
            out.iter_mut().enumerate().for_each(|(col, out)| *out = sums[col * rows + row]);
        }
        Ok(())
    }
}

impl Affine<'_> {
    /// What concerns a part of the output. Any bias has one row.
    pub(super) fn part(self, rows: Range<usize>, cols: Range<usize>) -> Result<Self> {
        let bias = self.bias.map(|bias| bias.slice_cols(cols));
        let row_weights = self.row_weights.map(|weights| weights.slice_rows(rows));
        Ok(Self { bias: bias.transpose()?, row_weights: row_weights.transpose()?, ..self })
    }

    /// Writes a tile, from its sums without gaps.
    #[inline(always)]
    fn finish<S: Simd, T: Format>(self, simd: S, sums: &[f32], out: ViewMut<'_, Dyn>) {
        let bias = self.bias.map(|bias| bias.row::<f32>(0));
        let region = out.region;
        for (row, (sums, out)) in sums.chunks(out.cols()).zip(rows_mut::<T, _>(out)).enumerate() {
            prefetch_bytes(region.row_start(row + 8), region.row_bytes().min(16 * LINE_BYTES));
            let weight = self.row_weights.map(|weights| weights.row::<f32>(row)[0]);
            for col in (0..sums.len()).step_by(Pack::<S>::LEN) {
                let mut sum = Pack::load(simd, &sums[col..]);
                if let Some(scale) = self.scale {
                    sum = lanewise!(sum => sum * scale);
                }
                if self.accumulate == Accumulate::Yes {
                    let old = Pack::load(simd, &out[col..]);
                    sum = lanewise!(sum, old => sum + old);
                }
                if let Some(bias) = bias {
                    let bias = Pack::load(simd, &bias[col..]);
                    sum = lanewise!(sum, bias => sum + bias);
                }
                if let Some(weight) = weight {
                    sum = lanewise!(sum => sum * weight);
                }
                Sink::new(&mut out[col..]).push(sum);
            }
        }
    }
}
