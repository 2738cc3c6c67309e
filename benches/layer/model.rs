//! The layer's weights: those of a published Granite, or seeded ones.

use std::path::Path;

use anyhow::{Context as _, Result};
use fused_moe::model::{self, Role};
use fused_moe::{Context, ViewMut, bf16};

use crate::files::random;

pub struct Model {
    pub hidden: usize,
    pub inner: usize,
    pub experts: usize,
    pub topk: usize,
    /// The model and the number of the layer, unless it is seeded.
    pub stored: Option<(model::Model, usize)>,
}

impl Model {
    /// Granite's sizes, with random weights.
    pub fn seeded() -> Self {
        Self { hidden: 1024, inner: 512, experts: 32, topk: 8, stored: None }
    }

    pub fn granite(folder: &Path, layer: usize) -> Result<Self> {
        let model = model::Model::open(folder)?;
        let spec = model.spec(layer)?;
        let inner = spec.tensor(Role::Down).context("it has no experts")?.shape[2];
        let stored = Some((model, layer));
        Ok(Self { hidden: spec.hidden, inner, experts: spec.experts, topk: spec.topk, stored })
    }

    /// One expert's part of the router, of `gate_up` or of `down`.
    pub fn load(&self, role: Role, expert: usize) -> Result<Vec<bf16>> {
        let Self { hidden, inner, experts, .. } = *self;
        let (number, [rows, cols]) = match role {
            Role::Router => (1, [1, hidden]),
            Role::GateUp => (2, [2 * inner, hidden]),
            _ => (3, [hidden, inner]),
        };
        let Some((model, layer)) = &self.stored else {
            return Ok(random(
                number + 3 * expert as u64,
                rows * cols,
                (cols as f32).sqrt().recip(),
            ));
        };
        // A router is read whole.
        let [held, first] = if role == Role::Router { [experts, expert] } else { [1, 0] };
        let mut values = vec![bf16::ZERO; held * rows * cols];
        let out = ViewMut::new(&mut values, [held * rows, cols])?.erase();
        model.read(&Context::cpu(), *layer, role, &[expert], out)?;
        Ok(values[first * rows * cols..][..rows * cols].to_vec())
    }
}
