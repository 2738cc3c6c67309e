//! Quantised weights in expressions: how the parts follow, and the ways to and from floats.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use super::description::{covered, grid, swapped};
use super::{Code, Description, Role, Storage, WHOLE};
use crate::checkpoint::dtypes::is_castable;
use crate::checkpoint::expr::{Expr, ExprOp};
use crate::error::{ensure, mismatch};
use crate::shard::rect::{Dims, block_per_axis, row_major};
use crate::{Block, DType, Error, Recipe, Result};

/// A quantised weight as a file holds it.
#[derive(Clone, Debug)]
pub(crate) struct Weight {
    pub description: Arc<Description>,
    pub parts: BTreeMap<Role, Expr>,
}

/// A part with the weight's axes.
#[derive(Clone, Debug)]
struct Grid {
    expr: Expr,
    span: Dims,
}

/// The parts of a weight on their way through some steps.
#[derive(Clone, Debug)]
pub(crate) struct Parts {
    /// The first stored weight that it is made of.
    source: Arc<Weight>,
    grids: BTreeMap<Role, Grid>,
}

fn off_boundary(cause: impl Display) -> Error {
    mismatch(format!("{cause}, so the scales cannot be copied"))
}

impl Weight {
    /// e4m3 codes and f32 scales for some floats, in 128x128 blocks of the last two axes.
    pub fn quantize(floats: &Expr, recipe: Recipe) -> Result<Self> {
        let shape = floats.shape.clone();
        ensure!(shape.len() >= 2, "the shape {shape:?} has no blocks");
        let input =
            if floats.dtype == DType::BF16 { floats.clone() } else { floats.cast(DType::F32)? };
        let part = |dtype, shape, scales| {
            Expr::new(dtype, shape, ExprOp::Quantize { recipe, scales }, vec![input.clone()])
        };
        let block = block_per_axis(Block::B128x128.shape(), shape.len());
        let parts = BTreeMap::from([
            (Role::Codes, part(DType::F8E4M3, shape.clone(), false)?),
            (Role::Scales, part(DType::F32, grid(&shape, &block), true)?),
        ]);
        let spans = [(Role::Codes, Dims::from_elem(1, shape.len())), (Role::Scales, block)].into();
        let description =
            Description { storage: Storage::Fp8ScaleInv, shape, transposed: false, spans };
        Ok(Self { description: Arc::new(description), parts })
    }

    /// The weight as one tensor. FP8 has its codes' type, and packed codes count as a byte each.
    pub(super) fn into_expr(self) -> Result<Expr> {
        let description = &self.description;
        let codes = self.turn(self.grid(Role::Codes)?)?;
        let dtype = if description.storage.code() == Code::Fp8 { codes.dtype } else { DType::U8 };
        let shape = description.turned(&description.shape);
        Expr::new(dtype, shape, ExprOp::Weight(Arc::new(self)), vec![codes])
    }

    fn grid(&self, role: Role) -> Result<Expr> {
        self.parts[&role].reshape(&grid(&self.description.shape, &self.description.spans[&role]))
    }

    /// From the parts' order of axes to the weight's.
    fn turn(&self, expr: Expr) -> Result<Expr> {
        if self.description.transposed {
            expr.permute(&swapped(expr.shape.len()))
        } else {
            Ok(expr)
        }
    }

    fn dequantized(&self) -> Result<Expr> {
        let description = &self.description;
        let input = |role| match self.grid(role)? {
            floats if is_castable(floats.dtype) => floats.cast(DType::F32),
            bits => Ok(bits),
        };
        let inputs = description.value_roles().map(input).collect::<Result<_>>()?;
        let op = ExprOp::Dequantize(description.clone());
        self.turn(Expr::new(DType::F32, description.shape.clone(), op, inputs)?)
    }
}

impl Expr {
    /// Whether this is a quantised weight, or made of some.
    pub fn is_scaled(&self) -> bool {
        self.has_scaled_source
    }

    /// For a [quantised](Self::is_scaled) weight: its values in f32.
    pub fn dequantized(&self) -> Result<Self> {
        self.floats.get(|| match &self.op {
            ExprOp::Weight(weight) => weight.dequantized(),
            _ => {
                self.check_scaled()?;
                let inputs = self.inputs.iter().map(Self::dequantized).collect::<Result<_>>()?;
                Self::new(DType::F32, self.shape.clone(), self.op.clone(), inputs)
            }
        })
    }

    fn check_scaled(&self) -> Result<()> {
        let cause = || {
            let key = &self.first_source().key;
            format!("{key:?} has no scales, and is joined with codes that have")
        };
        self.is_scaled().then_some(()).ok_or_else(|| mismatch(cause()))
    }

    /// For a [quantised](Self::is_scaled) weight: its parts, moved as it was, to be stored as `key`.
    pub fn weight(&self, key: &str) -> Result<Weight> {
        if let ExprOp::Weight(weight) = &self.op
            && weight.description.transposed == weight.description.storage.transposes(key)
        {
            return Ok(Weight::clone(weight));
        }
        let Parts { source, mut grids } = self.moved_parts()?;
        let storage = source.description.storage;
        let axes = self.shape.len();
        let mut shape = self.shape.clone();
        let transposed =
            storage.transposes(key) && axes >= 2 && grids[&Role::Codes].span[axes - 2] > 1;
        if transposed {
            shape.swap(axes - 2, axes - 1);
            for grid in grids.values_mut() {
                *grid = grid.permute(&swapped(axes))?;
            }
        }
        let spans = grids.iter().map(|(&role, grid)| (role, grid.span.clone())).collect();
        let mut description = Description { storage, shape, transposed, spans };
        description.check().map_err(off_boundary)?;
        let mut parts = BTreeMap::new();
        for (role, Grid { expr, .. }) in grids {
            let is_lone = expr.len() == 1
                && (role > Role::Zeros || role == Role::Scales && description.is_per_matrix());
            let part = match source.parts[&role].shape.len() {
                axes @ ..2 if is_lone => expr.reshape(&Dims::from_elem(1, axes))?,
                _ if is_lone => expr.reshape(storage.lone_shape())?,
                _ => expr.reshape(&description.stored_shape(role))?,
            };
            parts.insert(role, part);
        }
        if let Some(stated) = source.parts.get(&Role::Shape) {
            let bytes =
                |&len: &usize| (len as u64).to_le_bytes().into_iter().take(stated.dtype.size());
            let op = ExprOp::Constant(description.shape.iter().flat_map(bytes).collect());
            parts.insert(
                Role::Shape,
                Self::new(stated.dtype, Dims::from_elem(axes, 1), op, vec![stated.clone()])?,
            );
            description.spans.insert(Role::Shape, Dims::from_elem(WHOLE, axes));
        }
        Ok(Weight { description: Arc::new(description), parts })
    }

    fn moved_parts(&self) -> Result<Parts> {
        self.parts.get(|| {
            if let ExprOp::Weight(weight) = &self.op {
                let description = &weight.description;
                let spans = description.spans.iter().filter(|(role, _)| **role != Role::Shape);
                let grids = spans.map(|(&role, span)| {
                    let expr = weight.turn(weight.grid(role)?)?;
                    Ok((role, Grid { expr, span: description.turned(span) }))
                });
                return Ok(Parts { source: weight.clone(), grids: grids.collect::<Result<_>>()? });
            }
            self.check_scaled()?;
            let inputs = self.inputs.iter().map(Self::moved_parts).collect::<Result<Vec<_>>>()?;
            let first = &inputs[0];
            let is_alike = |other: &Parts| {
                other.source.description.storage == first.source.description.storage
                    && other.grids.keys().eq(first.grids.keys())
            };
            if !inputs.iter().all(is_alike) {
                return Err(off_boundary("weights of different layouts are joined"));
            }
            // The codes come last, since the blocks of the scales make the better error.
            let grids = first.grids.keys().rev().map(|role| {
                let inputs = Vec::from_iter(inputs.iter().map(|input| &input.grids[role]));
                Ok((*role, self.move_grid(&inputs)?))
            });
            Ok(Parts { source: first.source.clone(), grids: grids.collect::<Result<_>>()? })
        })
    }

    /// Does to one part of each input what this step does to the inputs.
    fn move_grid(&self, inputs: &[&Grid]) -> Result<Grid> {
        let Grid { expr, span } = inputs[0];
        match &self.op {
            ExprOp::Slice { axis, .. } if span[*axis] == WHOLE => Ok(inputs[0].clone()),
            &ExprOp::Slice { axis, start } => {
                let first = boundary(axis, start, span[axis])?;
                let cells = first..first + self.shape[axis].div_ceil(span[axis]);
                Ok(Grid { expr: expr.slice(axis, cells)?, span: span.clone() })
            }
            ExprOp::Concat { axis, starts } => self.join_grids(inputs, *axis, starts),
            ExprOp::Permute { order } => inputs[0].permute(order),
            ExprOp::Reshape => {
                let cause = || format!("the shape {:?} breaks the blocks up", self.shape);
                let span = reshape_span(&self.inputs[0].shape, span, &self.shape);
                let span = span.ok_or_else(|| off_boundary(cause()))?;
                Ok(Grid { expr: expr.reshape(&grid(&self.shape, &span))?, span })
            }
            _ => Err(off_boundary("the codes are computed")),
        }
    }

    /// What covered all of the axis in each input becomes a block of that length.
    fn join_grids(&self, inputs: &[&Grid], axis: usize, starts: &[usize]) -> Result<Grid> {
        let mut span = inputs[0].span.clone();
        if span[axis] == WHOLE {
            span[axis] = self.inputs[0].shape[axis].max(1);
        }
        for ((grid, input), &start) in inputs.iter().zip(&self.inputs).zip(starts) {
            boundary(axis, start, span[axis])?;
            let agrees =
                |(at, &len): (usize, &usize)| covered(len, grid.span[at]) == covered(len, span[at]);
            if !input.shape.iter().enumerate().all(agrees) {
                return Err(off_boundary("blocks of different shapes are joined"));
            }
        }
        Ok(Grid {
            expr: Self::concat(inputs.iter().map(|grid| grid.expr.clone()).collect(), axis)?,
            span,
        })
    }
}

impl Grid {
    fn permute(&self, order: &[usize]) -> Result<Self> {
        let span = order.iter().map(|&axis| self.span[axis]).collect();
        Ok(Self { expr: self.expr.permute(order)?, span })
    }
}

/// The block that starts `at` an element.
fn boundary(axis: usize, at: usize, span: usize) -> Result<usize> {
    match at.is_multiple_of(span) {
        true => Ok(at / span),
        false => Err(off_boundary(format_args!(
            "a cut or join at {at} on axis {axis} is off a boundary of the blocks of {span}"
        ))),
    }
}

/// The same blocks in another shape. Each axis that has blocks must become one whose neighbours
/// are as far apart, and a short last block must stay last.
fn reshape_span(shape: &[usize], span: &[usize], new_shape: &[usize]) -> Option<Dims> {
    if span.iter().all(|&span| span == WHOLE) {
        return Some(Dims::from_elem(WHOLE, new_shape.len()));
    }
    let strides = row_major(shape, 1);
    let new_strides = row_major(new_shape, 1);
    let mut new_span = Dims::from_elem(1, new_shape.len());
    let mut free = new_shape.len();
    for axis in (0..shape.len()).rev() {
        let size = if span[axis] == WHOLE { shape[axis] } else { span[axis] };
        if size == 1 {
            continue;
        }
        let whole = |len: usize| size > 0 && len.is_multiple_of(size);
        let fits = |len| len == shape[axis] || whole(len) && whole(shape[axis]);
        free = (0..free).rfind(|&new| new_strides[new] == strides[axis] && fits(new_shape[new]))?;
        new_span[free] = if new_shape[free] == shape[axis] { span[axis] } else { size };
    }
    Some(new_span)
}
