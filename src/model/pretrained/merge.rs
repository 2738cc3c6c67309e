//! `W + s · B · A`, a matrix at a time.

use rayon::prelude::*;

use super::adapter::{ADAPTED, Adapter, WRAPPER};
use super::block::{Block, Located};
use super::export::{Exporter, float_type};
use super::files::{self, floats};
use super::read::{select, to_vec};
use crate::checkpoint::error::count_with_example;
use crate::checkpoint::expr::Expr;
use crate::error::ensure;
use crate::{DType, Result};

/// For one matrix, in f32. Each element of `B · A` is summed in order, and then scaled and added.
fn merged(weight: &Expr, factors: [&Expr; 2], scale: f32) -> Result<Vec<f32>> {
    let mut values = to_vec::<f32>(weight)?;
    let a = to_vec::<f32>(factors[0])?;
    let b = to_vec::<f32>(factors[1])?;
    let cols = weight.shape[weight.shape.len() - 1];
    let rows = values.par_chunks_mut(cols).zip(b.par_chunks(a.len() / cols));
    rows.for_each_init(
        || vec![0.0; cols],
        |update, (row, b_row)| {
            update.fill(0.0);
            for (b, a_row) in b_row.iter().zip(a.chunks(cols)) {
                update.iter_mut().zip(a_row).for_each(|(sum, a)| *sum += b * a);
            }
            row.iter_mut().zip(&*update).for_each(|(value, sum)| *value += scale * sum);
        },
    );
    Ok(values)
}

/// A linear layer outside the blocks that an adapter has factors for.
pub(super) struct Linear {
    /// That of its weight in the model.
    key: String,
    factors: [String; 2],
    scale: f32,
}

/// It is an error if the adapter has anything else outside the blocks.
pub(super) fn linear_layers(model: &super::Model, adapter: &Adapter) -> Result<Vec<Linear>> {
    let Some(checkpoint) = adapter.checkpoint() else { return Ok(Vec::new()) };
    let mut all = Vec::new();
    for first in &adapter.outside {
        let module = first.strip_prefix(WRAPPER).and_then(|key| key.strip_suffix(".lora_A.weight"));
        let Some(module) = module else { continue };
        let key = match module.strip_prefix(adapter.root) {
            Some(rest) => format!("{}{rest}.weight", model.base.root),
            None => format!("{module}.weight"),
        };
        let Some(weight) = files::find(model.checkpoint(), &key) else { continue };
        let [rows, cols] = weight.shape[..] else { continue };
        let (rank, scale) = adapter.config.rank_and_scale(module)?;
        let factors = [first.clone(), format!("{WRAPPER}{module}.lora_B.weight")];
        for (factor, shape) in factors.iter().zip([[rank, cols], [rows, rank]]) {
            files::expect(checkpoint, factor, &shape, "the model with the adapter's `r`")?;
        }
        all.push(Linear { key, factors, scale });
    }
    let is_left = |key: &&String| all.iter().all(|linear| !linear.factors.contains(key));
    let left = count_with_example(adapter.outside.iter().filter(is_left));
    ensure!(
        left.is_none(),
        "cannot merge the adapter's {}: it is not LoRA on a linear weight of the model's files. \
         Export the adapter, and let PEFT merge it",
        left.unwrap_or_default()
    );
    Ok(all)
}

impl Exporter<'_> {
    /// Stages a stack with its factors merged, if it has any. Gives whether it has.
    pub fn merge_stack(&mut self, block: &Block, stack: &Located) -> Result<bool> {
        let Some(matrix) = ADAPTED.iter().position(|roles| roles[0] == stack.tensor.role) else {
            return Ok(false);
        };
        let [_, a, b] = ADAPTED[matrix];
        if block.find(a).is_none() {
            return Ok(false);
        }
        let weight = self.current(block, stack, DType::F32)?;
        let a = self.current(block, block.get(a)?, DType::F32)?;
        let b = self.current(block, block.get(b)?, DType::F32)?;
        let dtype = float_type(&stack.stored()[0]);
        for expert in 0..block.spec.experts {
            let own = |stack| select(stack, &[expert]);
            let scale = block.spec.lora_scales[matrix];
            let values = merged(&own(&weight)?, [&own(&a)?, &own(&b)?], scale)?;
            let mapping = stack.exported.of_expert(expert);
            let values = block.constant(&values, &mapping.shape)?.cast(dtype)?;
            for (key, part) in mapping.keys.iter().zip(mapping.split(&values)?) {
                self.staging.append(key, &stack.exported.stored_shape, &part)?;
            }
        }
        Ok(true)
    }

    pub fn merge_linear(&mut self, block: &Block, linear: &Linear) -> Result<()> {
        let stored =
            files::find(self.model.checkpoint(), &linear.key).expect("it was found before");
        let weight = self.changed(&linear.key).unwrap_or_else(|| stored.clone());
        let a = floats(&self.of_adapter(&linear.factors[0]), DType::F32)?;
        let b = floats(&self.of_adapter(&linear.factors[1]), DType::F32)?;
        let values = merged(&floats(&weight, DType::F32)?, [&a, &b], linear.scale)?;
        let values = block.constant(&values, &stored.shape)?.cast(float_type(&stored))?;
        self.staging.append(&linear.key, &stored.shape, &values)
    }
}
