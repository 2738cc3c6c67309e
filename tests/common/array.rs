//! Matrices on the host, whose type is a value, so that one test body serves every type.

use std::ops::Range;

use anyhow::{bail, ensure};
use fused_moe::{Context, DType, Element, View};

use super::Outcome;
use crate::reference::formats;

/// A matrix held as the bits of its elements.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    pub dtype: DType,
    pub cols: usize,
    pub bits: Vec<Vec<u64>>,
}

impl Array {
    /// Keeps as many low bits of each number as the type has.
    pub fn from_fn(
        dtype: DType,
        [rows, cols]: [usize; 2],
        mut bits: impl FnMut(usize, usize) -> u64,
    ) -> Self {
        let mask = u64::MAX >> (64 - 8 * dtype.size());
        let bits = (0..rows).map(|r| (0..cols).map(|c| bits(r, c) & mask).collect()).collect();
        Self { dtype, cols, bits }
    }

    pub fn from_bytes(dtype: DType, shape: [usize; 2], bytes: &[u8]) -> Self {
        Self::from_fn(dtype, shape, |r, c| {
            let element = &bytes[(r * shape[1] + c) * dtype.size()..][..dtype.size()];
            element.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte))
        })
    }

    /// All bits set: NaN, or −1. Outputs start like this.
    pub fn dirty(dtype: DType, shape: [usize; 2]) -> Self {
        Self::from_fn(dtype, shape, |_, _| !0)
    }

    /// A type and a shape without values, which is cheap at any size. See [`probe`](super::probe).
    pub fn blank(dtype: DType, [rows, cols]: [usize; 2]) -> Self {
        Self { dtype, cols, bits: vec![Vec::new(); rows] }
    }

    pub fn is_blank(&self) -> bool {
        self.bits.first().is_some_and(|row| row.len() < self.cols)
    }

    /// Rounds each value to f32, bf16 or FP8.
    pub fn of_floats(dtype: DType, cols: usize, rows: &[Vec<f32>]) -> Self {
        Self::from_fn(dtype, [rows.len(), cols], |r, c| formats::encode(dtype, rows[r][c]).into())
    }

    pub fn of_ints(dtype: DType, cols: usize, rows: &[Vec<i64>]) -> Self {
        Self::from_fn(dtype, [rows.len(), cols], |r, c| rows[r][c] as u64)
    }

    /// One column of integers.
    pub fn column(dtype: DType, values: &[i64]) -> Self {
        Self::from_fn(dtype, [values.len(), 1], |r, _| values[r] as u64)
    }

    /// Copies a view back from its device.
    pub fn read<T: Element>(ctx: &Context, view: View<'_, T>) -> Outcome<Self> {
        Ok(Self::from_bytes(T::DTYPE, view.shape(), bytemuck::cast_slice(&view.to_vec(ctx)?)))
    }

    pub fn rows(&self) -> usize {
        self.bits.len()
    }

    pub fn shape(&self) -> [usize; 2] {
        [self.rows(), self.cols]
    }

    pub fn floats(&self) -> Vec<Vec<f32>> {
        self.map(|bits| formats::decode(self.dtype, bits as u32))
    }

    pub fn ints(&self) -> Vec<Vec<i64>> {
        let unused = 64 - 8 * self.dtype.size();
        self.map(|bits| (bits << unused) as i64 >> unused)
    }

    /// The elements row by row, as their own type.
    pub fn to_vec<T: Element>(&self) -> Vec<T> {
        assert_eq!(self.dtype, T::DTYPE);
        let element =
            |bits: u64| bytemuck::pod_read_unaligned(&bits.to_le_bytes()[..size_of::<T>()]);
        self.map(element).concat()
    }

    pub fn cast(&self, dtype: DType) -> Self {
        Self::of_floats(dtype, self.cols, &self.floats())
    }

    /// The magnitudes of floating-point values.
    pub fn abs(&self) -> Self {
        let sign = 1 << (8 * self.dtype.size() - 1);
        self.with_bits(self.map(|bits| bits & !sign))
    }

    /// Other rows of the same type and width.
    pub fn with_bits(&self, bits: Vec<Vec<u64>>) -> Self {
        Self { bits, ..*self }
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        self.with_bits(self.bits[rows].to_vec())
    }

    pub fn transposed(&self) -> Self {
        Self::from_fn(self.dtype, [self.cols, self.rows()], |r, c| self.bits[c][r])
    }

    /// Cuts off rows, or adds dirty ones: what an output of `rows` rows holds after an op.
    pub fn resized(mut self, rows: usize) -> Self {
        self.bits.resize(rows, Self::dirty(self.dtype, [1, self.cols]).bits.remove(0));
        self
    }

    fn map<T>(&self, element: impl Fn(u64) -> T) -> Vec<Vec<T>> {
        self.bits.iter().map(|row| row.iter().map(|&bits| element(bits)).collect()).collect()
    }

    /// Demands equal bits, NaN payloads included.
    pub fn expect_bits(&self, wanted: &Self, name: &str) -> Outcome {
        self.expect_each(wanted, name, |r, c| self.bits[r][c] == wanted.bits[r][c])
    }

    /// Demands equal bits, except that any NaN matches any NaN.
    pub fn expect(&self, wanted: &Self, name: &str) -> Outcome {
        self.expect_each(wanted, name, |r, c| {
            let both = [self.bits[r][c], wanted.bits[r][c]];
            both[0] == both[1] || both.iter().all(|&bits| self.value(bits).is_some_and(f32::is_nan))
        })
    }

    /// Demands one type and shape, and that `agree` holds in every row and column.
    pub fn expect_each(
        &self,
        wanted: &Self,
        name: &str,
        agree: impl Fn(usize, usize) -> bool,
    ) -> Outcome {
        let forms = [self, wanted].map(|array| (array.dtype, array.shape()));
        ensure!(forms[0] == forms[1], "{name} is {:?}, expected {:?}", forms[0], forms[1]);
        let places = (0..self.rows()).flat_map(|r| (0..self.cols).map(move |c| (r, c)));
        let mut wrong = places.filter(|&(r, c)| !agree(r, c));
        let Some((r, c)) = wrong.next() else { return Ok(()) };
        let [found, wanted] = [self, wanted].map(|array| match array.value(array.bits[r][c]) {
            Some(value) => format!("{value:e} ({:#x})", array.bits[r][c]),
            None => array.slice(r..r + 1).ints()[0][c].to_string(),
        });
        bail!("{name}[{r}, {c}] is {found}, expected {wanted}; {} more differ", wrong.count())
    }

    /// The value of an element, unless it is an integer.
    fn value(&self, bits: u64) -> Option<f32> {
        let is_float =
            matches!(self.dtype, DType::F32 | DType::BF16 | DType::F8E4M3 | DType::F8E5M2);
        is_float.then(|| formats::decode(self.dtype, bits as u32))
    }
}
