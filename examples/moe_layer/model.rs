//! Where the layer's weights come from: a checkpoint of a Granite MoE model, or a seed.

use std::fs;
use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use fused_moe::checkpoint::Checkpoint;
use fused_moe::shard::Share;
use fused_moe::{Context, Matrix, View};

use super::files::Real;

#[derive(Clone, Copy)]
pub enum Weight {
    /// `[E, H]`
    Router,
    /// `[E, 2I, H]`
    GateUp,
    /// `[E, H, I]`
    Down,
}

impl Weight {
    const ALL: [Self; 3] = [Self::Router, Self::GateUp, Self::Down];

    fn granite_name(self) -> &'static str {
        match self {
            Self::Router => "router.layer.weight",
            Self::GateUp => "input_linear.weight",
            Self::Down => "output_linear.weight",
        }
    }
}

pub struct Model {
    pub hidden: usize,
    pub inner: usize,
    pub experts: usize,
    pub topk: usize,
    /// Where each `Weight` is, and its key. Empty for a seeded layer.
    pub stored: Vec<(Checkpoint, String)>,
}

impl Model {
    /// Granite's sizes, with random weights.
    pub fn seeded() -> Self {
        Self { hidden: 1024, inner: 512, experts: 32, topk: 8, stored: Vec::new() }
    }

    /// Reads the configuration and the metadata of a checkpoint of any format, but no weights.
    pub fn granite(folder: &Path, layer: usize) -> Result<Self> {
        let whole = Checkpoint::open(folder);
        let path = folder.join("config.json");
        let text = match &whole {
            Ok(checkpoint) => checkpoint.attachment("config.json")?,
            Err(error) => fs::read(&path).ok().with_context(|| error.to_string())?,
        };
        let config = parse_json(&text).with_context(|| format!("cannot read {path:?}"))?;
        for (key, wanted) in [("model_type", "granitemoe"), ("hidden_act", "silu")] {
            ensure!(
                config[key] == wanted,
                "{path:?} has {key} {}, expected {wanted:?}",
                config[key]
            );
        }
        let size = |key: &str| {
            let value = config[key].as_u64().and_then(|value| u32::try_from(value).ok());
            let value = value.filter(|&value| value > 0).map(|value| value as usize);
            value.with_context(|| {
                format!("{path:?} has {key} {}, expected a positive integer", config[key])
            })
        };
        let layers = size("num_hidden_layers")?;
        ensure!(
            layer < layers,
            "there is no --layer {layer}: the model has layers 0 to {}",
            layers - 1
        );

        let mut model = Self {
            hidden: size("hidden_size")?,
            inner: size("intermediate_size")?,
            experts: size("num_local_experts")?,
            topk: size("num_experts_per_tok")?,
            stored: Vec::new(),
        };
        for weight in Weight::ALL {
            let name = format!("model.layers.{layer}.block_sparse_moe.{}", weight.granite_name());
            let checkpoint = match &whole {
                Ok(checkpoint) => checkpoint.clone(),
                Err(error) => shard_with(folder, &name).with_context(|| error.to_string())?,
            };
            let found = checkpoint.tensor(&name)?.shape();
            let wanted = model.shape(weight);
            ensure!(
                found == wanted,
                "{name:?} has shape {found:?}, but {path:?} makes it {wanted:?}"
            );
            model.stored.push((checkpoint, name));
        }
        Ok(model)
    }

    fn shape(&self, weight: Weight) -> Vec<usize> {
        let Self { hidden, inner, experts, .. } = *self;
        match weight {
            Weight::Router => vec![experts, hidden],
            Weight::GateUp => vec![experts, 2 * inner, hidden],
            Weight::Down => vec![experts, hidden, inner],
        }
    }

    /// Loads these experts' parts of a weight onto the device, one below the other.
    pub fn load<T: Real>(
        &self,
        ctx: &Context,
        weight: Weight,
        experts: &[usize],
    ) -> Result<Matrix<T>> {
        let shape = self.shape(weight);
        let cols = shape[shape.len() - 1];
        let rows = shape[1..].iter().product::<usize>() / cols;
        let mut matrix = Matrix::zeros(ctx, [experts.len() * rows, cols])?;
        if let Some((checkpoint, key)) = self.stored.get(weight as usize) {
            let share = Share::whole(shape)?.select(0, experts.iter().map(|&e| e..e + 1))?;
            checkpoint.read_cast(ctx, key, share, &mut matrix)?;
            return Ok(matrix);
        }
        for (local, &expert) in experts.iter().enumerate() {
            // Seeded by the global number, so that the layout does not change the model.
            let seed = 1 + 3 * expert as u64 + weight as u64;
            let values: Vec<T> = random(seed, rows * cols, (cols as f32).sqrt().recip());
            let part = matrix.view_mut().slice_rows(local * rows..(local + 1) * rows)?;
            ctx.copy(View::new(&values, [rows, cols])?, part)?;
        }
        Ok(matrix)
    }
}

fn parse_json(text: &[u8]) -> serde_json::Result<serde_json::Value> {
    serde_json::from_slice(text.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(text))
}

/// The file that a Hugging Face index names for a key. One layer needs no other shards.
fn shard_with(folder: &Path, key: &str) -> Option<Checkpoint> {
    let index = parse_json(&fs::read(folder.join("model.safetensors.index.json")).ok()?).ok()?;
    let name = index["weight_map"][key].as_str()?;
    (Path::new(name).file_name()? == name).then(|| Checkpoint::open(folder.join(name)).ok())?
}

/// Uniform values with a mean of 0 and this standard deviation.
pub fn random<T: Real>(seed: u64, len: usize, deviation: f32) -> Vec<T> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let width = deviation * 12f32.sqrt();
    (0..len).map(|_| T::from_f32((rng.f32() - 0.5) * width)).collect()
}
