//! The matrices that an unfused GEMM reads.

use std::ops::Range;

use crate::tensor::resolve;
use crate::{
    DType, Dyn, F8E4M3, PackedCodes, PackedFormat, PackedWeights, QuantizedView, Result,
    ScaleLayout, View,
};

/// The rows of a view: all in their order, or those that a table names. Only the CPU takes a table.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a, T> {
    pub view: View<'a, T>,
    /// Each entry is a row of the view, or −1 for zeros.
    pub table: Option<&'a [i32]>,
}

impl<T> Rows<'_, T> {
    #[inline]
    pub fn shape(&self) -> [usize; 2] {
        [self.table.map_or(self.view.rows(), <[i32]>::len), self.view.cols()]
    }

    #[inline(always)]
    pub fn slice_rows(self, rows: Range<usize>) -> Result<Self> {
        Ok(match self.table {
            Some(table) => {
                Self { table: Some(&table[resolve(rows, table.len(), "rows")?]), ..self }
            }
            None => Self { view: self.view.slice_rows(rows)?, ..self },
        })
    }
}

impl<'a, T> From<View<'a, T>> for Rows<'a, Dyn> {
    fn from(view: View<'a, T>) -> Self {
        Self { view: view.erase(), table: None }
    }
}

/// The codes and scales of all experts' weights.
pub(crate) struct PackedStack<'a> {
    pub format: PackedFormat,
    /// Of one expert's matrix.
    pub shape: [usize; 2],
    pub codes: View<'a, u8>,
    pub scales: View<'a, Dyn>,
    /// The binary logarithm of how many rows of an expert share a row of `scales`.
    row_shift: u32,
    pub row_scales: Option<View<'a, f32>>,
}

impl<'a> PackedStack<'a> {
    pub fn of(weights: &'a PackedWeights) -> Self {
        Self {
            format: weights.format(),
            shape: weights.shape(),
            codes: weights.codes(),
            scales: weights.scales(),
            row_shift: 0,
            row_scales: weights.row_scales(),
        }
    }

    /// Only if the scales are row-major.
    pub fn of_fp8(stack: QuantizedView<'a, F8E4M3>, shape: [usize; 2]) -> Option<Self> {
        let QuantizedView { codes, scales, scheme } = stack;
        let [block_rows, group] = scheme.block().shape();
        let format = PackedFormat {
            codes: PackedCodes::E4m3,
            scales: DType::F32,
            group,
            has_row_scales: false,
        };
        let codes =
            codes.reinterpret().ok().filter(|_| scheme.layout() == ScaleLayout::RowMajor)?;
        Some(Self { format, shape, codes, scales, row_shift: block_rows.ilog2(), row_scales: None })
    }

    pub fn expert(&'a self, expert: usize) -> Stored<'a> {
        let rows = self.shape[0];
        Stored::Packed(PackedBlock {
            stack: self,
            expert_row: expert * rows,
            expert_scale_row: expert * rows.div_ceil(1 << self.row_shift),
            origin: [0, 0],
            shape: self.shape,
        })
    }
}

/// A part of one expert's packed weights.
#[derive(Clone, Copy)]
pub(crate) struct PackedBlock<'a> {
    pub stack: &'a PackedStack<'a>,
    /// Where the expert begins in the stack's codes.
    expert_row: usize,
    /// And in its scales.
    expert_scale_row: usize,
    /// Its first row and column in the expert's matrix.
    pub origin: [usize; 2],
    pub shape: [usize; 2],
}

impl<'a> PackedBlock<'a> {
    #[inline]
    pub fn codes(&self) -> Result<View<'a, u8>> {
        let Self { stack, origin: [_, first], shape: [rows, cols], .. } = *self;
        let per_byte = stack.format.codes.per_byte();
        let codes = stack.codes.slice_rows(self.stack_row(0)..self.stack_row(rows))?;
        codes.slice_cols(first / per_byte..(first + cols) / per_byte)
    }

    /// All those of its rows, of which it has some.
    pub fn scales(&self) -> Result<View<'a, Dyn>> {
        self.stack.scales.slice_rows(self.scale_row(0)..=self.scale_row(self.shape[0] - 1))
    }

    /// Where one of its rows is in the stack's codes and row scales.
    #[inline(always)]
    pub fn stack_row(&self, row: usize) -> usize {
        self.expert_row + self.origin[0] + row
    }

    /// And in its scales.
    #[inline(always)]
    pub fn scale_row(&self, row: usize) -> usize {
        self.expert_scale_row + ((self.origin[0] + row) >> self.stack.row_shift)
    }

    #[inline]
    pub fn part(self, rows: Range<usize>, cols: Range<usize>) -> Result<Self> {
        let rows = resolve(rows, self.shape[0], "rows")?;
        let cols = resolve(cols, self.shape[1], "columns")?;
        let origin = [self.origin[0] + rows.start, self.origin[1] + cols.start];
        Ok(Self { origin, shape: [rows.len(), cols.len()], ..self })
    }
}

/// A matrix as it is stored. Only the CPU takes a packed one, and only on the right.
#[derive(Clone, Copy)]
pub(crate) enum Stored<'a> {
    Plain(Rows<'a, Dyn>),
    Packed(PackedBlock<'a>),
}

impl<'a, T> From<View<'a, T>> for Stored<'a> {
    fn from(view: View<'a, T>) -> Self {
        Self::Plain(view.into())
    }
}

impl<'a> Stored<'a> {
    pub(super) fn shape(&self) -> [usize; 2] {
        match self {
            Self::Plain(rows) => rows.shape(),
            Self::Packed(block) => block.shape,
        }
    }

    /// Its values or codes, with any others that it is picked from.
    pub(super) fn source(&self) -> View<'a, Dyn> {
        match self {
            Self::Plain(rows) => rows.view,
            Self::Packed(block) => block.stack.codes.erase(),
        }
    }

    pub(super) fn bytes(&self) -> usize {
        let [rows, cols] = self.shape();
        match self {
            Self::Plain(plain) => rows * cols * plain.view.dtype().size(),
            Self::Packed(block) => rows * cols / block.stack.format.codes.per_byte(),
        }
    }
}

/// A matrix as it enters a GEMM.
#[derive(Clone, Copy)]
pub(super) struct MatmulOperand<'a> {
    pub stored: Stored<'a>,
    pub transposed: bool,
}

impl<'a> MatmulOperand<'a> {
    pub fn plain(rows: impl Into<Rows<'a, Dyn>>) -> Self {
        Self { stored: Stored::Plain(rows.into()), transposed: false }
    }

    pub fn transposed(rows: impl Into<Rows<'a, Dyn>>) -> Self {
        Self { transposed: true, ..Self::plain(rows) }
    }

    pub fn shape(&self) -> [usize; 2] {
        let [rows, cols] = self.stored.shape();
        if self.transposed { [cols, rows] } else { [rows, cols] }
    }

    #[inline(always)]
    pub fn part(self, mut rows: Range<usize>, mut cols: Range<usize>) -> Result<Self> {
        if self.transposed {
            std::mem::swap(&mut rows, &mut cols);
        }
        let stored = match self.stored {
            Stored::Plain(plain) => {
                let narrower = Rows { view: plain.view.slice_cols(cols)?, ..plain };
                Stored::Plain(narrower.slice_rows(rows)?)
            }
            Stored::Packed(block) => Stored::Packed(block.part(rows, cols)?),
        };
        Ok(Self { stored, ..self })
    }

    /// Its first rows and columns, as far as it has them.
    pub fn corner(self, [rows, cols]: [usize; 2]) -> Result<Self> {
        self.part(0..rows.min(self.shape()[0]), 0..cols.min(self.shape()[1]))
    }

    /// The view, unless the operand is gathered or packed.
    pub fn as_view(&self) -> Option<View<'a, Dyn>> {
        match self.stored {
            Stored::Plain(Rows { view, table: None }) => Some(view),
            _ => None,
        }
    }
}
