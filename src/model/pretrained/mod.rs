//! All that lies between a model's files and its blocks' tensors.
//!
//! `families` is the table, and `settings` reads a layer's arithmetic and shapes by it. `names` lists
//! the forms that files may give a tensor, and `block` finds the one that they do. Its `mapping` then
//! serves `read`, `packed` and `export` alike.

mod adapter;
mod block;
mod config;
mod export;
mod families;
mod family;
mod files;
mod lora;
mod mapping;
mod merge;
mod names;
mod packed;
mod peft_config;
mod read;
mod settings;
mod staging;
mod trained;

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::BlockSpec;
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::checkpoint::error::unsupported;
use crate::error::ensure;
use adapter::Adapter;
use config::Config;
use families::FAMILIES;
use files::Files;
use names::{ROOTS, in_layer};
use settings::Settings;

pub use export::ExportOptions;
pub use lora::LoraConfig;
pub use read::StoredTensor;

/// A published MoE model, or a checkpoint of one, and which of its tensors are to train.
///
/// Only metadata has been read, and clones share that. A block computes what transformers does with
/// the same `config.json`. A setting or a tensor that it would not honour is an error.
///
/// Routed and shared experts that are stored in e4m3, MXFP4 or NVFP4 stay so, and are frozen. Other
/// quantised weights are dequantised as they are read, and are frozen too.
#[doc(alias("from_pretrained", "AutoModel", "PeftModel"))]
#[derive(Clone)]
pub struct Model {
    base: Arc<Base>,
    adapter: Option<Arc<Adapter>>,
    is_dequantized: bool,
    has_fp8_experts: bool,
    has_frozen_experts: bool,
}

struct Base {
    files: Files,
    config: Config,
    /// What comes before the number of a layer in its keys.
    root: &'static str,
    layers: Vec<usize>,
}

impl Model {
    /// Opens a Hugging Face folder, or any [`Checkpoint`] that carries `config.json`. Its experts may
    /// have the published keys, those of transformers 5 or the shipped rules, or those of a block's
    /// state. A folder that lacks some of its shards still serves the layers in the others.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let files = Files::open(path.as_ref())?;
        let config = Config::of(&files.checkpoint)?;
        // Later layers predict further tokens, and transformers leaves them out.
        let count = config.get(family::setting(&["num_hidden_layers"], usize::MAX), 0)?;
        let layers_under = |root| {
            let places = files.keys().filter_map(|key| in_layer(key, root));
            let moe =
                places.filter(|&(layer, rest)| layer < count && config.family.marks_moe(rest));
            Vec::from_iter(BTreeSet::from_iter(moe.map(|(layer, _)| layer)))
        };
        let mut found = ROOTS.map(|root| (root, layers_under(root))).to_vec();
        found.retain(|(_, layers)| !layers.is_empty());
        let path = files.checkpoint.path();
        if let [(first, _), (second, _), ..] = found[..] {
            let cause = format_args!("it has MoE layers under both {first:?} and {second:?}");
            return Err(unsupported(path, cause));
        }
        let Some((root, layers)) = found.pop() else {
            Settings { config: &config, layer: 0 }.block()?;
            let name = &config.model_type;
            let mut cause = format!("it has no keys of a {name} MoE layer");
            if count < usize::MAX {
                cause += &format!(" below its `num_hidden_layers`, {count}");
            }
            return Err(unsupported(path, cause));
        };
        for &layer in &layers {
            Settings { config: &config, layer }.block()?;
        }
        Ok(Self {
            base: Arc::new(Base { files, config, root, layers }),
            adapter: None,
            is_dequantized: false,
            has_fp8_experts: false,
            has_frozen_experts: false,
        })
    }

    /// The `model_type` of each family. The text-only forms of multimodal ones add `_text`.
    pub fn families() -> Vec<&'static str> {
        FAMILIES.iter().map(|family| family.name).collect()
    }

    /// Its files, from which the tensors outside the blocks can be read.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.base.files.checkpoint
    }

    /// The `model_type` of its `config.json`.
    pub fn model_type(&self) -> &str {
        &self.base.config.model_type
    }

    /// The layers that have an MoE block, in order.
    pub fn moe_layers(&self) -> Vec<usize> {
        self.base.layers.clone()
    }

    /// What a layer's block computes, and its tensors. Their stored shapes have been checked.
    pub fn spec(&self, layer: usize) -> Result<BlockSpec> {
        Ok(self.block(layer)?.spec)
    }

    /// Holds every quantised weight as floats, which then train like the rest.
    #[must_use]
    pub fn dequantized(&self) -> Self {
        Self { is_dequantized: true, ..self.clone() }
    }

    /// Quantises the routed experts' matrices to FP8 as they are read, and so freezes them. Those that
    /// are packed already stay as they are.
    #[must_use]
    pub fn with_fp8_experts(&self) -> Self {
        Self { has_fp8_experts: true, ..self.clone() }
    }

    /// Freezes the routed experts as they are, with their biases and scales.
    #[must_use]
    pub fn frozen_experts(&self) -> Self {
        Self { has_frozen_experts: true, ..self.clone() }
    }

    /// Adds the LoRA adapter in a PEFT folder. Only its tensors then train.
    ///
    /// Within the blocks it may adapt the stacks of routed experts, by `target_parameters`, and
    /// nothing else. See [`adapter_keys_outside_blocks`](Self::adapter_keys_outside_blocks) for the rest.
    #[doc(alias = "load_adapter")]
    pub fn with_adapter(&self, folder: impl AsRef<Path>) -> Result<Self> {
        self.adapted(Adapter::open(self, folder.as_ref())?)
    }

    /// Adds a new LoRA adapter. Only its tensors then train. If the model is a checkpoint that was
    /// saved from blocks with such an adapter, it goes on from the factors there.
    #[doc(alias = "get_peft_model")]
    pub fn with_new_adapter(&self, config: LoraConfig) -> Result<Self> {
        self.adapted(Adapter::new(self, &config)?)
    }

    fn adapted(&self, adapter: Adapter) -> Result<Self> {
        ensure!(self.adapter.is_none(), "the model has an adapter already, and can have only one");
        Ok(Self { adapter: Some(Arc::new(adapter)), ..self.clone() })
    }

    /// The keys of the adapter's tensors that lie in no MoE block, such as those for attention. It is
    /// for the rest of the model to apply them. An export keeps or merges them.
    pub fn adapter_keys_outside_blocks(&self) -> &[String] {
        self.adapter.as_ref().map_or(&[], |adapter| &adapter.outside)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Model").field(&self.model_type()).field(&self.checkpoint().path()).finish()
    }
}
