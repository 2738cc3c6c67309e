//! Reading a rank's part of a tensor, and giving a whole one the form that it has in files.

use std::sync::Arc;

use super::block::{Block, Located, Source};
use super::files::floats;
use super::{Model, lora};
use crate::checkpoint::expr::{Expr, ExprOp};
use crate::checkpoint::load::zip_checksums::check_boxes;
use crate::checkpoint::load::{LoadPlan, Task};
use crate::checkpoint::plan::read_box;
use crate::error::{ensure, mismatch};
use crate::model::Role;
use crate::shard::Share;
use crate::shard::local_tensor::LocalTensor;
use crate::shard::rect::{Dims, Rect};
use crate::{Context, DType, Dyn, Element, Result, View, ViewMut};

/// A tensor with the key and the layout that it has in a model's or an adapter's files.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct StoredTensor {
    /// Its name there. A quantised weight has its unquantised one.
    pub key: String,
    /// Its shape there.
    pub shape: Vec<usize>,
    /// Its elements, row-major.
    pub values: Vec<f32>,
}

impl Model {
    /// Fills `out` with a tensor of a layer's block, in the [shape of its role](Role).
    ///
    /// Of an [expert-parallel](Role::is_expert_parallel) tensor it reads only `experts`, which are
    /// global numbers in ascending order. `out` has that many elements with no gaps, in any shape. It
    /// is f32 or bf16, and i32 for [`Role::TokenExperts`]. Quantised weights are dequantised in f32,
    /// and values are rounded once, to nearest even.
    pub fn read(
        &self,
        ctx: &Context,
        layer: usize,
        role: Role,
        experts: &[usize],
        out: ViewMut<'_, Dyn>,
    ) -> Result<()> {
        let block = self.block(layer)?;
        let located = block.get(role)?;
        let key = &located.tensor.key;
        let mut shape = located.tensor.shape.clone();
        if role.is_expert_parallel() {
            check_experts(key, experts, shape[0])?;
            shape[0] = experts.len();
        }
        let dtype = out.region.dtype;
        let dtypes: &[DType] =
            if role == Role::TokenExperts { &[DType::I32] } else { &[DType::F32, DType::BF16] };
        ensure!(dtypes.contains(&dtype), "{key:?}: `out` is {dtype}, expected one of {dtypes:?}");
        let len: usize = shape.iter().product();
        let [rows, cols] = out.region.shape();
        ensure!(
            rows * cols == len,
            "{key:?}: `out` is [{rows}, {cols}], expected the elements of {shape:?}"
        );
        if len == 0 {
            return Ok(());
        }
        if role == Role::TokenExperts {
            let ids = token_experts(&located.stored()[0], block.spec.experts)?;
            return ctx.copy(View::new(&ids, [rows, cols])?, out.typed::<i32>()?);
        }
        fill(ctx, &block.values(located, experts, dtype)?, out)
    }

    /// A whole tensor of a layer's block, or its gradient, as the model's or the adapter's files
    /// would have it. `whole` has the [shape of its role](Role).
    pub fn to_stored(&self, layer: usize, role: Role, whole: &[f32]) -> Result<Vec<StoredTensor>> {
        let block = self.block(layer)?;
        let Located { tensor, own, .. } = block.get(role)?;
        ensure!(
            whole.len() == tensor.shape.iter().product::<usize>(),
            "{:?}: `whole` has {} elements, expected those of {:?}",
            tensor.key,
            whole.len(),
            tensor.shape
        );
        let parts = own.split(&block.constant(whole, &tensor.shape)?)?;
        let stored = |(key, part): (&String, Expr)| {
            let shape = part.shape.to_vec();
            Ok(StoredTensor { key: key.clone(), shape, values: to_vec(&part)? })
        };
        own.keys.iter().zip(parts).map(stored).collect()
    }
}

impl Block {
    /// A tensor's values. Of an expert-parallel one, those of `experts`, which is not empty.
    pub fn values(&self, located: &Located, experts: &[usize], dtype: DType) -> Result<Expr> {
        let tensor = &located.tensor;
        match &located.source {
            Source::Stored(mapping, stored) => {
                let stored = stored.iter().map(|stored| floats(stored, dtype));
                let whole = mapping.join(stored.collect::<Result<_>>()?)?;
                if tensor.role.is_expert_parallel() { select(&whole, experts) } else { Ok(whole) }
            }
            &Source::Drawn(seed) => {
                let values = lora::draw(seed, self.layer, tensor, experts)?;
                let shape = [experts.len(), tensor.shape[1], tensor.shape[2]];
                self.constant(&values, &shape)?.cast(dtype)
            }
        }
    }

    /// Values in memory, as a tensor that can be moved like a stored one.
    pub fn constant(&self, values: &[f32], shape: &[usize]) -> Result<Expr> {
        // Errors name the input of a constant.
        let subject = self.get(Role::GateUp)?.stored()[0].clone();
        let bytes = Arc::from(bytemuck::cast_slice::<_, u8>(values));
        Expr::new(DType::F32, Dims::from_slice(shape), ExprOp::Constant(bytes), vec![subject])
    }
}

pub(super) fn check_experts(key: &str, experts: &[usize], count: usize) -> Result<()> {
    ensure!(
        experts.is_sorted_by(|a, b| a < b) && experts.last().is_none_or(|&last| last < count),
        "{key:?}: `experts` is {experts:?}, expected ascending numbers below {count}"
    );
    Ok(())
}

/// Some experts of a stack.
pub(super) fn select(stack: &Expr, experts: &[usize]) -> Result<Expr> {
    let runs = experts.chunk_by(|a, b| a + 1 == *b);
    let runs = runs.map(|run| stack.slice(0, run[0]..run[0] + run.len()));
    Expr::concat(runs.collect::<Result<_>>()?, 0)
}

/// Reads all of `values` into `out`, which has their type and their number.
pub(super) fn fill(ctx: &Context, values: &Expr, out: ViewMut<'_, Dyn>) -> Result<()> {
    let key = values.first_source().key.clone();
    let out = out.reshape([1, values.len()])?;
    let entry = LocalTensor::new(key, Share::whole(values.shape.to_vec())?, out.region, true)?;
    entry.expect_usable(ctx, true)?;
    check_boxes(values, &[Rect::whole(&values.shape)])?;
    let tasks = [Task::copy(&entry, values.clone())];
    // SAFETY: the entry is `out`, which is borrowed uniquely until this returns.
    unsafe { LoadPlan::new(&tasks)?.run(ctx) }
}

/// All of a tensor, as elements of its own type or as bytes.
pub(super) fn to_vec<T: Element>(values: &Expr) -> Result<Vec<T>> {
    let whole = Rect::whole(&values.shape);
    check_boxes(values, std::slice::from_ref(&whole))?;
    read_box(values, whole)
}

fn token_experts(stored: &Expr, experts: usize) -> Result<Vec<i32>> {
    let ids: Vec<i64> = match stored.dtype {
        DType::I32 => to_vec::<i32>(stored)?.into_iter().map(i64::from).collect(),
        _ => to_vec(stored)?,
    };
    let narrow = |id: i64| {
        (0..experts as i64).contains(&id).then_some(id as i32).ok_or_else(|| {
            let key = &stored.first_source().key;
            mismatch(format!("{key:?} names expert {id}, but there are {experts}"))
        })
    };
    ids.into_iter().map(narrow).collect()
}
