//! Where the block's weights come from: a published model, or a seed.

use std::path::Path;

use anyhow::Result;
use fused_moe::comm::Communicator;
use fused_moe::layer::LayerConfig;
use fused_moe::model::{BlockSpec, Held, Model, MoeBlock, Role};
use fused_moe::ops::RouterOptions;
use fused_moe::{Context, View};

use super::files::{Real, random};

pub struct Source {
    pub spec: BlockSpec,
    /// The model and the number of the layer, unless the block is seeded.
    pub stored: Option<(Model, usize)>,
}

impl Source {
    /// Granite's sizes, with random weights.
    pub fn seeded() -> Self {
        let router = RouterOptions::softmax().normalized();
        Self { spec: BlockSpec::swiglu(1024, 512, 32, 8, router), stored: None }
    }

    /// Reads the configuration and the metadata, but no weights. Beside an adapter the experts are
    /// frozen, so `fp8` is then the form in which they are kept.
    pub fn open(folder: &Path, layer: usize, adapter: Option<&Path>, fp8: bool) -> Result<Self> {
        let mut model = Model::open(folder)?;
        if let Some(adapter) = adapter {
            model = model.with_adapter(adapter)?;
            if fp8 {
                model = model.with_fp8_experts();
            }
        }
        Ok(Self { spec: model.spec(layer)?, stored: Some((model, layer)) })
    }

    /// Whether the experts stay in 4 or 8 bits, and the GEMMs widen them.
    pub fn is_packed(&self) -> bool {
        self.spec.tensor(Role::Down).is_some_and(|down| down.held == Held::Packed)
    }

    pub fn load<T: Real>(
        &self,
        ctx: &Context,
        comm: &mut dyn Communicator,
        config: LayerConfig,
    ) -> Result<MoeBlock<T>> {
        if let Some((model, layer)) = &self.stored {
            return Ok(MoeBlock::load_with(ctx, comm, model, *layer, config)?);
        }
        let all = Vec::from_iter(0..self.spec.experts);
        Ok(MoeBlock::new(ctx, comm, self.spec.clone(), config, |tensor, own, out| {
            let (number, experts) = match tensor.role {
                Role::Router => (1, &all[..]),
                Role::GateUp => (2, own),
                _ => (3, own),
            };
            let mut out = out.typed::<T>()?;
            let [rows, cols] = [out.rows() / experts.len().max(1), out.cols()];
            for (local, &expert) in experts.iter().enumerate() {
                // Seeded by the global number, so that the layout does not change the model.
                let seed = number + 3 * expert as u64;
                let values: Vec<T> = random(seed, rows * cols, (cols as f32).sqrt().recip());
                let part = out.view_mut().slice_rows(local * rows..(local + 1) * rows)?;
                ctx.copy(View::new(&values, [rows, cols])?, part)?;
            }
            Ok(())
        })?)
    }
}
