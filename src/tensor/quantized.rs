//! FP8 codes together with their scales.

use std::ops::Range;

use super::{Arrangement, Dyn, Element, Fp8, Matrix, Region, ScaleLayout, Scheme, View, ViewMut};
use crate::error::ensure;
use crate::{Context, Result};

/// A quantised matrix that owns its memory: each value is its code times its block's scale.
#[derive(Debug)]
#[doc(alias("Float8BlockwiseQTensor", "MXFP8Tensor"))]
pub struct Quantized<Q> {
    codes: Matrix<Q>,
    /// Scales of either type are words of 4 bytes.
    scales: Matrix<u32>,
    scheme: Scheme,
}

/// A borrowed [`Quantized`] matrix.
#[derive(Clone, Copy, Debug)]
pub struct QuantizedView<'a, Q> {
    pub(crate) codes: View<'a, Q>,
    pub(crate) scales: View<'a, Dyn>,
    pub(crate) scheme: Scheme,
}

/// A [`QuantizedView`] that may be written to.
#[derive(Debug)]
pub struct QuantizedViewMut<'a, Q> {
    pub(crate) codes: ViewMut<'a, Q>,
    pub(crate) scales: ViewMut<'a, Dyn>,
    pub(crate) scheme: Scheme,
}

fn check_scheme(scheme: Scheme, [rows, _]: [usize; 2]) -> Result<()> {
    let members = scheme.members();
    let recipe = scheme.recipe();
    ensure!(rows.is_multiple_of(members), "{rows} rows are not a stack of {members} matrices");
    ensure!(
        recipe.is_pow2() || scheme.layout() != ScaleLayout::PackedUe8m0,
        "packed UE8M0 scales are powers of two, and those of the recipe {recipe:?} are not"
    );
    Ok(())
}

fn check_parts(scheme: Scheme, codes: Region, scales: Region) -> Result<()> {
    let shape = codes.shape();
    let wanted = scheme.scale_shape(codes.shape());
    let dtype = scheme.scale_dtype();
    check_scheme(scheme, shape)?;
    ensure!(
        scales.shape() == wanted,
        "{shape:?} codes in {} blocks need {wanted:?} scales, not {:?}",
        scheme.block(),
        scales.shape()
    );
    ensure!(
        scales.dtype == dtype,
        "{:?} scales are {dtype}, not {}",
        scheme.layout(),
        scales.dtype
    );
    ensure!(
        codes.place == scales.place,
        "the codes are in {}, but the scales in {}",
        codes.place,
        scales.place
    );
    ensure!(
        scheme.arrangement != Arrangement::Groups || codes.is_contiguous(),
        "grouped codes cannot have gaps, but these have {} columns and a stride of {}",
        codes.cols,
        codes.stride
    );
    Ok(())
}

/// One member's part of the rows of a stack's codes and scales.
fn member_rows(scheme: Scheme, rows: [usize; 2], index: usize) -> Result<[Range<usize>; 2]> {
    let count = scheme.members();
    ensure!(scheme.arrangement != Arrangement::Groups, "a grouped matrix has groups, not members");
    ensure!(index < count, "there is no member {index} in a stack of {count}");
    Ok(rows.map(|rows| rows / count * index..rows / count * (index + 1)))
}

impl<Q: Fp8> Quantized<Q> {
    /// Allocates codes and scales that are all zero.
    pub fn zeros(ctx: &Context, shape: [usize; 2], scheme: Scheme) -> Result<Self> {
        check_scheme(scheme, shape)?;
        let scales = Matrix::zeros(ctx, scheme.scale_shape(shape))?;
        Ok(Self { codes: Matrix::zeros(ctx, shape)?, scales, scheme })
    }

    /// Like [`Matrix::scratch`].
    pub fn scratch(ctx: &Context, shape: [usize; 2], scheme: Scheme) -> Result<Self> {
        check_scheme(scheme, shape)?;
        let scales = Matrix::scratch(ctx, scheme.scale_shape(shape))?;
        Ok(Self { codes: Matrix::scratch(ctx, shape)?, scales, scheme })
    }

    fn scale_region(&self) -> Region {
        Region { dtype: self.scheme.scale_dtype(), ..self.scales.view().region }
    }

    /// Borrows the matrix for reading.
    pub fn view(&self) -> QuantizedView<'_, Q> {
        QuantizedView {
            codes: self.codes.view(),
            // SAFETY: these are the words of `self.scales`, which is borrowed for as long.
            scales: unsafe { View::wrap(self.scale_region()) },
            scheme: self.scheme,
        }
    }

    /// Borrows the matrix for writing.
    pub fn view_mut(&mut self) -> QuantizedViewMut<'_, Q> {
        // SAFETY: as above, and uniquely.
        let scales = unsafe { ViewMut::wrap(self.scale_region()) };
        QuantizedViewMut { codes: self.codes.view_mut(), scales, scheme: self.scheme }
    }
}

impl<'a, Q: Fp8> QuantizedView<'a, Q> {
    /// Pairs the caller's codes with their scales, which have the scheme's
    /// [shape](Scheme::scale_shape) and [type](Scheme::scale_dtype).
    pub fn new<S: 'a>(
        codes: impl Into<View<'a, Q>>,
        scales: impl Into<View<'a, S>>,
        scheme: Scheme,
    ) -> Result<Self> {
        let codes = codes.into();
        let scales = scales.into().erase();
        check_parts(scheme, codes.region, scales.region)?;
        Ok(Self { codes, scales, scheme })
    }
}

impl<'a, Q> QuantizedView<'a, Q> {
    /// `[rows, cols]` of the matrix.
    pub fn shape(&self) -> [usize; 2] {
        self.codes.shape()
    }

    /// The codes.
    pub fn codes(&self) -> View<'a, Q> {
        self.codes
    }

    /// The factors that turn codes back into values. `S` must be the scheme's
    /// [type](Scheme::scale_dtype): `f32`, or `i32` if they are packed.
    pub fn scales<S: Element>(&self) -> Result<View<'a, S>> {
        self.scales.typed()
    }

    /// How the matrix is quantised.
    pub fn scheme(&self) -> Scheme {
        self.scheme
    }

    /// One matrix of a [stack](Scheme::stacked).
    pub fn member(&self, index: usize) -> Result<Self> {
        let [codes, scales] =
            member_rows(self.scheme, [self.codes.rows(), self.scales.rows()], index)?;
        Ok(Self {
            codes: self.codes.slice_rows(codes)?,
            scales: self.scales.slice_rows(scales)?,
            scheme: self.scheme.single(),
        })
    }

    /// One expert of a [grouped](Scheme::grouped) matrix. `rows` runs from its entry of the plan's
    /// offsets to the next. With packed scales, it must begin on a whole word of four blocks.
    pub fn group(&self, rows: Range<usize>) -> Result<Self> {
        let scheme = self.scheme.single();
        let [height, width] = self.shape();
        ensure!(self.scheme.arrangement == Arrangement::Groups, "the matrix is not grouped");
        let rows = super::resolve(rows, width, "rows of the plan")?;
        let per_word = if scheme.layout() == ScaleLayout::PackedUe8m0 { 4 } else { 1 };
        let word_cols = scheme.block().shape()[1] * per_word;
        let step = word_cols.max(128);
        ensure!(
            rows.start.is_multiple_of(step) && rows.end.is_multiple_of(128),
            "the group {rows:?} must begin on a multiple of {step} and end on one of 128"
        );
        let codes = self
            .codes
            .reshape([1, height * width])?
            .slice_cols(height * rows.start..height * rows.end)?;
        let words = rows.start / word_cols..rows.end.div_ceil(word_cols);
        let scales = match scheme.layout() {
            ScaleLayout::RowMajor => self.scales.slice_cols(words)?,
            _ => self.scales.slice_rows(words)?,
        };
        Ok(Self { codes: codes.reshape([height, rows.len()])?, scales, scheme })
    }

    pub(crate) fn erase(self) -> QuantizedView<'a, Dyn> {
        QuantizedView { codes: self.codes.erase(), scales: self.scales, scheme: self.scheme }
    }

    /// The bytes of codes and scales together.
    pub(crate) fn bytes(&self) -> usize {
        self.codes.region.bytes() + self.scales.region.bytes()
    }
}

impl<'a, Q: Fp8> QuantizedViewMut<'a, Q> {
    /// Like [`QuantizedView::new`].
    pub fn new<S: 'a>(
        codes: impl Into<ViewMut<'a, Q>>,
        scales: impl Into<ViewMut<'a, S>>,
        scheme: Scheme,
    ) -> Result<Self> {
        let codes = codes.into();
        let scales = scales.into().erase();
        check_parts(scheme, codes.region, scales.region)?;
        Ok(Self { codes, scales, scheme })
    }
}

impl<'a, Q> QuantizedViewMut<'a, Q> {
    /// Lends the view for reading.
    pub fn view(&self) -> QuantizedView<'_, Q> {
        QuantizedView { codes: self.codes.view(), scales: self.scales.view(), scheme: self.scheme }
    }

    /// Lends the view for writing, so that it can be used again afterwards.
    pub fn view_mut(&mut self) -> QuantizedViewMut<'_, Q> {
        let Self { codes, scales, scheme } = self;
        QuantizedViewMut { codes: codes.view_mut(), scales: scales.view_mut(), scheme: *scheme }
    }

    /// One matrix of a [stack](Scheme::stacked).
    pub fn member(self, index: usize) -> Result<Self> {
        let [codes, scales] =
            member_rows(self.scheme, [self.codes.rows(), self.scales.rows()], index)?;
        Ok(Self {
            codes: self.codes.slice_rows(codes)?,
            scales: self.scales.slice_rows(scales)?,
            scheme: self.scheme.single(),
        })
    }

    /// The codes and the scales, to be filled by other means. `S` is as in
    /// [`QuantizedView::scales`].
    pub fn into_parts<S: Element>(self) -> Result<(ViewMut<'a, Q>, ViewMut<'a, S>)> {
        Ok((self.codes, self.scales.typed()?))
    }

    pub(crate) fn erase(self) -> QuantizedViewMut<'a, Dyn> {
        QuantizedViewMut { codes: self.codes.erase(), scales: self.scales, scheme: self.scheme }
    }

    /// Zeroes the bytes that the layout leaves between scales.
    pub(crate) fn clear_gaps(&mut self, ctx: &Context) -> Result<()> {
        self.clear_unused_scales(ctx, self.codes.cols())
    }

    /// Zeroes the gaps, and the scales of blocks that have none of the first `cols` columns.
    pub(crate) fn clear_unused_scales(&mut self, ctx: &Context, cols: usize) -> Result<()> {
        if self.codes.region.is_empty() {
            return Ok(());
        }
        let members = self.scheme.members();
        let [p, q] = self.scheme.blocks([self.codes.rows() / members, cols]);
        let per_word = match self.scheme.layout() {
            ScaleLayout::RowMajor => return ctx.fill(self.scales.view_mut().slice_cols(q..)?, 0),
            ScaleLayout::ColumnMajor => 1,
            ScaleLayout::PackedUe8m0 => 4,
        };
        ctx.fill(self.scales.view_mut().slice_cols(p..)?, 0)?;
        let rows = self.scales.rows() / members;
        for first in (0..members).map(|member| member * rows) {
            let used = first + q.div_ceil(per_word);
            ctx.fill(self.scales.view_mut().slice_rows(used..first + rows)?, 0)?;
            if q % per_word != 0 {
                let words = self.scales.view_mut().slice_rows(used - 1..used)?.slice_cols(..p)?;
                let bytes = words.reshape([p, 1])?.reinterpret::<u8>()?;
                ctx.fill(bytes.slice_cols(q % per_word..)?, 0)?;
            }
        }
        Ok(())
    }
}

impl<'a, Q: Fp8> From<&'a Quantized<Q>> for QuantizedView<'a, Q> {
    fn from(matrix: &'a Quantized<Q>) -> Self {
        matrix.view()
    }
}

impl<'a, Q: Fp8> From<&'a mut Quantized<Q>> for QuantizedViewMut<'a, Q> {
    fn from(matrix: &'a mut Quantized<Q>) -> Self {
        matrix.view_mut()
    }
}
