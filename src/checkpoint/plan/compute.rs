//! Runs the steps that compute their elements, on a tile of one matrix at a time.

use rayon::prelude::*;

use super::dequantize::dequantize;
use super::{Computed, read_box};
use crate::checkpoint::expr::{Expr, ExprOp};
use crate::device::zeroed_vec;
use crate::error::mismatch;

use crate::shard::memory::Memory;
use crate::shard::rect::{Dims, Rect, block_per_axis, row_major};
use crate::shard::strided_copy::{self, StridedCopy};
use crate::{
    Block, Context, DType, F8E4M3, Float, QuantizedViewMut, Recipe, Result, Scheme, View, ViewMut,
    bf16, ops,
};

const TILE_ELEMENTS: usize = 4 << 20;

/// The blocks of a tensor that is quantised here.
struct Blocks<'a> {
    sizes: Dims,
    shape: &'a [usize],
}

impl<'a> Blocks<'a> {
    fn of(floats: &'a Expr) -> Self {
        let shape = &floats.shape;
        Self { sizes: block_per_axis(Block::B128x128.shape(), shape.len()), shape }
    }

    /// The blocks that a copy over the codes, or else over the `scales`, touches.
    fn touched(&self, copy: &StridedCopy, scales: bool) -> Rect {
        let bounds = copy.bounds();
        if scales { bounds } else { bounds.blocks(&self.sizes) }
    }

    /// The elements of these blocks.
    fn elements(&self, blocks: &Rect) -> Rect {
        let elements = |axis: usize| {
            let range = blocks.range(axis);
            range.start * self.sizes[axis]..self.shape[axis].min(range.end * self.sizes[axis])
        };
        (0..blocks.axes()).map(elements).collect()
    }
}

/// The last two of some numbers.
pub(super) fn matrix(numbers: &[usize]) -> [usize; 2] {
    *numbers.last_chunk().expect("a weight has two axes")
}

/// Boxes of at most `most` cells, each within one matrix.
fn tiles(rect: &Rect, most: usize) -> impl Iterator<Item = Rect> {
    rect.slabs(most.min(matrix(&rect.shape).iter().product()))
}

/// The box of each input that a step needs for these elements.
pub(super) fn inputs<'a>(expr: &'a Expr, copy: &StridedCopy) -> Vec<(&'a Expr, Rect)> {
    let first = &expr.inputs[0];
    match &expr.op {
        ExprOp::Dequantize(description) => {
            let bounds = copy.bounds();
            let cells = description.value_roles().map(|role| description.cells(role, &bounds));
            expr.inputs.iter().zip(cells).collect()
        }
        &ExprOp::Quantize { scales, .. } => {
            let blocks = Blocks::of(first);
            vec![(first, blocks.elements(&blocks.touched(copy, scales)))]
        }
        _ => Vec::new(),
    }
}

impl Computed<'_> {
    /// # Safety
    /// The target must be lent for writing.
    pub(super) unsafe fn run(&self, buffers: &[Memory]) -> Result<()> {
        let expr = self.expr;
        let clip = |made: &Rect| {
            let mut parts = Vec::new();
            self.copy.clip_to(made, &mut strided_copy::into(&mut parts))?;
            Result::Ok(parts)
        };
        let deliver = |parts: Vec<StridedCopy>, made: &Rect, bytes: &[u8]| {
            let strides = row_major(&made.shape, expr.dtype.size());
            parts.into_iter().try_for_each(|part| {
                let copy = part.flatten(&made.offset, 0, &strides);
                // SAFETY: the bytes are borrowed, and the caller vouches for the target.
                unsafe { self.target.fill(copy, Memory::reading(bytes), buffers, 0) }
            })
        };
        match &expr.op {
            ExprOp::Constant(bytes) => {
                deliver(vec![self.copy.clone()], &Rect::whole(&expr.shape), bytes)?;
            }
            ExprOp::Dequantize(description) => {
                for tile in tiles(&self.copy.bounds(), TILE_ELEMENTS) {
                    let parts = clip(&tile)?;
                    if !parts.is_empty() {
                        let values = dequantize(description, &expr.inputs, &tile)?;
                        deliver(parts, &tile, bytemuck::cast_slice(&values))?;
                    }
                }
            }
            &ExprOp::Quantize { recipe, scales: makes_scales } => {
                let input = &expr.inputs[0];
                let blocks = Blocks::of(input);
                let most = TILE_ELEMENTS / blocks.sizes.iter().product::<usize>();
                for tile in tiles(&blocks.touched(&self.copy, makes_scales), most) {
                    let elements = blocks.elements(&tile);
                    let parts = clip(if makes_scales { &tile } else { &elements })?;
                    if parts.is_empty() {
                        continue;
                    }
                    let (codes, scales) = match input.dtype {
                        DType::BF16 => quantize::<bf16>(input, &elements, recipe)?,
                        _ => quantize::<f32>(input, &elements, recipe)?,
                    };
                    match makes_scales {
                        true => deliver(parts, &tile, bytemuck::cast_slice(&scales))?,
                        false => deliver(parts, &elements, &codes)?,
                    }
                }
            }
            _ => unreachable!("other steps are copies"),
        }
        Ok(())
    }
}

/// Refuses values of `source` that would spoil the scale of their block, or could round to infinity.
pub(crate) fn check_quantizable<X: Float + Into<f32>>(values: &[X], source: &Expr) -> Result<()> {
    /// 1.75 * 2^127. Past that, two bits of mantissa can round up to 2^128.
    const LARGEST: f32 = f32::from_bits(0x7f60_0000);
    let is_sound = |value: &X| (*value).into().abs() <= LARGEST;
    // Without an early exit, the loop is vectorised.
    let is_spoilt = |run: &&[X]| !run.iter().fold(true, |all, value| all & is_sound(value));
    let spoilt = values.par_chunks(1 << 16).find_first(is_spoilt);
    let Some(value) = spoilt.into_iter().flatten().find(|value| !is_sound(value)) else {
        return Ok(());
    };
    let key = &source.first_source().key;
    Err(mismatch(format!(
        "cannot quantise the tensor that is made of {key:?}: it holds {value:?}, which would \
         leave its block with values that are not finite"
    )))
}

fn quantize<X: Float + Into<f32>>(
    input: &Expr,
    rect: &Rect,
    recipe: Recipe,
) -> Result<(Vec<u8>, Vec<f32>)> {
    let x = read_box::<X>(input, rect.clone())?;
    check_quantizable(&x, input)?;
    let shape = matrix(&rect.shape);
    let scheme = Scheme::new(Block::B128x128, recipe);
    let grid = scheme.scale_shape(shape);
    let mut codes = zeroed_vec::<u8>(x.len())?;
    let mut scales = zeroed_vec::<f32>(grid[0] * grid[1])?;
    let out = ViewMut::new(&mut codes, shape)?.reinterpret::<F8E4M3>()?;
    let out = QuantizedViewMut::new(out, ViewMut::new(&mut scales, grid)?, scheme)?;
    ops::quantize(&Context::cpu(), View::new(&x, shape)?, out, Default::default())?;
    Ok((codes, scales))
}
