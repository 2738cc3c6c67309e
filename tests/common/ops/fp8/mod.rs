//! The ops that read or write FP8, with every option.

mod device;
mod reference;

use fused_moe::{Block, DType, Recipe, ScaleLayout, Scheme};

use super::{Array, Gated, Outcome, Routing, Rows};

/// Codes and their scales, both as they are stored.
#[derive(Clone)]
pub struct Fp8 {
    pub codes: Array,
    pub scales: Array,
}

impl Fp8 {
    /// See [`Array::blank`].
    pub fn blank(shape: [usize; 2], form: Form, stack: Stack) -> Self {
        let scales = Array::blank(form.scale_dtype(), form.scheme(stack).scale_shape(shape));
        Self { codes: Array::blank(form.dtype, shape), scales }
    }

    pub fn expect(&self, wanted: &Self, name: &str) -> Outcome {
        self.scales.expect(&wanted.scales, &format!("{name} scales"))?;
        self.codes.expect(&wanted.codes, &format!("{name} codes"))
    }

    /// Tells a NaN that was written from one that was left alone.
    pub fn expect_bits(&self, wanted: &Self, name: &str) -> Outcome {
        self.scales.expect_bits(&wanted.scales, &format!("{name} scales"))?;
        self.codes.expect_bits(&wanted.codes, &format!("{name} codes"))
    }

    /// Demands that nothing was written.
    pub fn expect_dirty(&self) -> Outcome {
        let dirty = |array: &Array| Array::dirty(array.dtype, array.shape());
        self.expect_bits(&Self { codes: dirty(&self.codes), scales: dirty(&self.scales) }, "unused")
    }
}

/// How a matrix is quantised and stored.
#[derive(Clone, Copy, Debug)]
pub struct Form {
    pub dtype: DType,
    pub block: Block,
    pub recipe: Recipe,
    pub layout: ScaleLayout,
    /// Only an output can be transposed or grouped.
    pub transposed: bool,
    pub grouped: bool,
}

impl Form {
    /// e4m3 with row-major scales.
    pub const fn new(block: Block, recipe: Recipe) -> Self {
        let (dtype, layout) = (DType::F8E4M3, ScaleLayout::RowMajor);
        Self { dtype, block, recipe, layout, transposed: false, grouped: false }
    }

    pub const fn with_layout(self, layout: ScaleLayout) -> Self {
        Self { layout, ..self }
    }

    /// The same blocks of the input, stored transposed.
    pub const fn transposed(self) -> Self {
        Self { block: self.block.transposed(), transposed: !self.transposed, ..self }
    }

    /// Transposed, with a matrix for each expert of a plan.
    pub const fn grouped(self) -> Self {
        Self { transposed: true, grouped: true, ..self }
    }

    /// The bytes of the codes and the scales that an input of `shape` becomes.
    pub fn bytes(self, shape: [usize; 2]) -> usize {
        let [down, across] = self.blocks(self.stored(shape));
        let scale_bytes = if self.layout == ScaleLayout::PackedUe8m0 { 1 } else { 4 };
        shape[0] * shape[1] + down * across * scale_bytes
    }

    pub fn scheme(self, stack: Stack) -> Scheme {
        let scheme = Scheme::new(self.block, self.recipe).with_layout(self.layout);
        match stack {
            _ if self.grouped => scheme.grouped(),
            Stack::Single => scheme,
            Stack::Matrix(count) | Stack::List(count) => scheme.stacked(count),
        }
    }

    /// How many blocks a stored matrix has, down and across.
    pub fn blocks(self, shape: [usize; 2]) -> [usize; 2] {
        [0, 1].map(|axis| shape[axis].div_ceil(self.block.shape()[axis]))
    }

    /// The stored shape of an input.
    pub fn stored(self, [rows, cols]: [usize; 2]) -> [usize; 2] {
        if self.transposed { [cols, rows] } else { [rows, cols] }
    }

    pub fn scale_dtype(self) -> DType {
        if self.layout == ScaleLayout::PackedUe8m0 { DType::I32 } else { DType::F32 }
    }
}

/// How many matrices the rows of an input are, and how the op gets them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stack {
    Single,
    Matrix(usize),
    /// Each in an allocation of its own.
    List(usize),
}

impl Stack {
    pub fn count(self) -> usize {
        match self {
            Self::Single => 1,
            Self::Matrix(count) | Self::List(count) => count,
        }
    }

    pub fn members(self, x: &Array) -> Vec<Array> {
        let rows = self.member_shape(x)[0];
        (0..self.count()).map(|i| x.slice(i * rows..(i + 1) * rows)).collect()
    }

    pub fn member_shape(self, x: &Array) -> [usize; 2] {
        [x.rows() / self.count().max(1), x.cols]
    }
}

/// The input and options of `quantize` or `dequantize`.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    /// Values, or codes.
    pub x: &'a Array,
    pub scales: Option<(&'a Array, Form)>,
    pub stack: Stack,
    pub pad_to_8: bool,
    pub stop_at: Option<&'a Routing>,
}

impl<'a> Input<'a> {
    /// With no options.
    pub fn new(x: &'a Array) -> Self {
        Self { x, scales: None, stack: Stack::Single, pad_to_8: false, stop_at: None }
    }

    pub fn of_fp8(x: &'a Fp8, form: Form) -> Self {
        Self { scales: Some((&x.scales, form)), ..Self::new(&x.codes) }
    }

    /// The shape of one member's codes in an output.
    fn member_codes(self, form: Form) -> [usize; 2] {
        let [rows, cols] = form.stored(self.stack.member_shape(self.x));
        [rows, if self.pad_to_8 { cols.next_multiple_of(8) } else { cols }]
    }
}

pub trait Quantizing {
    /// `quantize`, or `quantize_stack` for a list.
    fn quantize_to(&mut self, input: Input<'_>, form: Form) -> Outcome<Fp8>;
    /// The first form is straight, and the second transposed.
    fn quantize_both(&mut self, input: Input<'_>, forms: [Form; 2]) -> Outcome<[Fp8; 2]>;
    fn dequantize_from(&mut self, input: Input<'_>, to: DType) -> Outcome<Array>;
    /// `forms` are those of `x` and of the result.
    fn unzip_to(
        &mut self,
        x: &Fp8,
        forms: [Form; 2],
        routing: &Routing,
        rows: &Rows,
    ) -> Outcome<Fp8>;
    fn quantize_unzip(
        &mut self,
        x: &Array,
        form: Form,
        routing: &Routing,
        rows: &Rows,
    ) -> Outcome<Fp8>;
    /// `stop_at` takes the place of the input's.
    fn swiglu_to(
        &mut self,
        input: Gated<'_>,
        form: Form,
        stop_at: Option<&Routing>,
    ) -> Outcome<Fp8>;
}
