//! Finds the tensors of one layer's block, and decides how each is held.

use std::collections::HashSet;

use super::Model;
use super::files::{self, floats};
use super::mapping::Mapping;
use super::names::{Candidate, Naming, candidates, in_layer};
use super::packed::Packing;
use super::settings::Settings;
use crate::checkpoint::Format;
use crate::checkpoint::error::{count_with_example, unsupported};
use crate::checkpoint::expr::Expr;
use crate::checkpoint::formats::model_config::CONFIG;
use crate::error::ensure;
use crate::model::{BlockSpec, BlockTensor, Held, Role};
use crate::shard::names::split_state_suffix;
use crate::{DType, Error, ErrorKind, Result};

/// Where a tensor's values come from.
pub(super) enum Source {
    /// A tensor for each key of the mapping.
    Stored(Mapping, Vec<Expr>),
    /// A factor of a new adapter. Without a seed it is zeros.
    Drawn(Option<u64>),
}

/// A block's tensor, and all that ties it to files.
pub(super) struct Located {
    pub tensor: BlockTensor,
    pub source: Source,
    /// To the model's or the adapter's own keys.
    pub own: Mapping,
    /// To those of an export.
    pub exported: Mapping,
}

impl Located {
    pub fn stored(&self) -> &[Expr] {
        match &self.source {
            Source::Stored(_, stored) => stored,
            Source::Drawn(_) => &[],
        }
    }

    pub fn is_quantized(&self) -> bool {
        self.stored().iter().any(Expr::is_scaled)
    }

    /// Its codes and scales, if a GEMM can take them as they are stored.
    pub fn packing(&self) -> Option<Packing> {
        match (&self.source, self.tensor.role) {
            (
                Source::Stored(mapping, stored),
                Role::GateUp | Role::Down | Role::SharedGateUp | Role::SharedDown,
            ) => Packing::of(mapping, stored),
            _ => None,
        }
    }
}

pub(super) struct Block {
    pub layer: usize,
    pub spec: BlockSpec,
    /// In the order of their roles.
    pub tensors: Vec<Located>,
}

impl Block {
    pub fn find(&self, role: Role) -> Option<&Located> {
        self.tensors.iter().find(|located| located.tensor.role == role)
    }

    pub fn get(&self, role: Role) -> Result<&Located> {
        self.find(role).ok_or_else(|| {
            let cause = format!("the block of layer {} has no {role:?}", self.layer);
            Error::new(ErrorKind::Argument, cause)
        })
    }
}

impl Model {
    pub(super) fn block(&self, layer: usize) -> Result<Block> {
        let base = &*self.base;
        ensure!(
            base.layers.contains(&layer),
            "layer {layer} of {:?} has no MoE block: the layers that have one are {:?}",
            self.checkpoint().path(),
            base.layers
        );
        base.files.expect_present(|key| self.is_in_block(key, layer))?;
        let (spec, shapes) = Settings { config: &base.config, layer }.block()?;
        let tensors = shapes.iter().map(|(role, shape)| self.locate(layer, *role, shape));
        let mut block = Block { layer, spec, tensors: tensors.collect::<Result<_>>()? };
        if let Some(adapter) = &self.adapter {
            adapter.add_factors(self, &mut block)?;
        }
        self.refuse_unused(&block)?;
        block.tensors.sort_by_key(|located| located.tensor.role);
        block.spec.tensors = block.tensors.iter().map(|located| located.tensor.clone()).collect();
        Ok(block)
    }

    /// Whether the folder has every shard with a tensor of this layer's block.
    pub(super) fn has_files_of(&self, layer: usize) -> bool {
        self.base.files.expect_present(|key| self.is_in_block(key, layer)).is_ok()
    }

    fn is_in_block(&self, key: &str, layer: usize) -> bool {
        let family = self.base.config.family;
        in_layer(key, self.base.root).is_some_and(|(own, rest)| own == layer && family.owns(rest))
    }

    fn candidates(&self, layer: usize, role: Role, shape: &[usize]) -> Vec<Candidate> {
        let start = format!("{}{layer}.", self.base.root);
        candidates(self.base.config.family, &start, role, shape)
    }

    fn locate(&self, layer: usize, role: Role, shape: &[usize]) -> Result<Located> {
        let checkpoint = self.checkpoint();
        let all = self.candidates(layer, role, shape);
        let first = |mapping: &Mapping| files::find(checkpoint, &mapping.keys[0]);
        let fits = |Candidate { mapping, .. }: &&Candidate| {
            first(mapping).is_some_and(|found| found.shape[..] == mapping.stored_shape)
        };
        let is_there = |candidate: &&Candidate| first(&candidate.mapping).is_some();
        let found = all.iter().find(fits).or_else(|| all.iter().find(is_there)).unwrap_or(&all[0]);
        let own = &found.mapping;
        let expect = |key: &String| files::expect(checkpoint, key, &own.stored_shape, CONFIG);
        let stored = own.keys.iter().map(expect).collect::<Result<Vec<_>>>()?;
        for tensor in &stored {
            if role == Role::TokenExperts {
                let dtype = tensor.dtype;
                let is_index = matches!(dtype, DType::I32 | DType::I64);
                ensure!(is_index, "{:?} is {dtype}, expected i32 or i64", own.keys[0]);
            } else {
                floats(tensor, DType::F32)?;
            }
        }

        // No key may stand for one order in the state and for another in the model.
        let is_free =
            |mapping: &&Mapping| mapping.is_same() && (own.is_same() || mapping.keys != own.keys);
        let mut mappings = all.iter().map(|candidate| &candidate.mapping);
        let in_state = if found.naming == Naming::Own { Some(own) } else { mappings.find(is_free) };
        let key = in_state.expect("every role has a name for its order in memory").keys[0].clone();
        let stays = found.naming == Naming::Published || checkpoint.format() == Format::HuggingFace;
        let mut located = Located {
            tensor: BlockTensor {
                role,
                key,
                shape: shape.to_vec(),
                held: Held::AsActivations,
                is_trained: false,
            },
            source: Source::Stored(own.clone(), stored),
            own: own.clone(),
            exported: if stays { own.clone() } else { all[0].mapping.clone() },
        };
        self.decide_holding(&mut located);
        Ok(located)
    }

    fn decide_holding(&self, located: &mut Located) {
        let role = located.tensor.role;
        let is_routed = matches!(role, Role::GateUp | Role::Down);
        let is_vector = located.tensor.shape.len() == 1;
        let stays_quantized = located.is_quantized() && !self.is_dequantized;
        let held = match role {
            Role::TokenExperts => Held::As(DType::I32),
            Role::Router if located.stored()[0].dtype == DType::F32 => Held::As(DType::F32),
            Role::GateUpBias | Role::DownBias => Held::As(DType::F32),
            _ if is_vector => Held::As(DType::F32),
            _ if is_routed && self.has_fp8_experts => Held::Packed,
            _ if stays_quantized && located.packing().is_some() => Held::Packed,
            _ => Held::AsActivations,
        };
        let is_frozen = matches!(role, Role::SelectionBias | Role::TokenExperts)
            || held == Held::Packed
            || stays_quantized
            || self.adapter.is_some()
            || self.has_frozen_experts && role.is_expert_parallel();
        located.tensor.held = held;
        located.tensor.is_trained = !is_frozen;
    }

    /// A tensor that the block would ignore may be one that its model needs.
    fn refuse_unused(&self, block: &Block) -> Result<()> {
        let checkpoint = self.checkpoint();
        let mut used = HashSet::<&str>::new();
        for located in &block.tensors {
            if let Source::Stored(mapping, _) = &located.source {
                used.extend(mapping.keys.iter().map(String::as_str));
            }
        }
        // A shared expert of no width still has its gate.
        let gates = self.candidates(block.layer, Role::SharedGate, &[1, block.spec.hidden]);
        used.extend(gates.iter().map(|gate| &*gate.mapping.keys[0]));

        let start = format!("{}{}.", self.base.root, block.layer);
        let after = checkpoint.catalog.tensors.range(start.clone()..);
        let unused =
            after.take_while(|(key, _)| key.starts_with(&start)).filter(|(key, tensor)| {
                self.is_in_block(key, block.layer)
                    && !used.contains(files::weight_key(checkpoint, key))
                    && split_state_suffix(key).1.is_empty()
                    && !tensor.shape.contains(&0)
            });
        let Some(keys) = count_with_example(unused.map(|(key, _)| key)) else { return Ok(()) };
        let cause = format_args!(
            "it has {keys}, which a {} block with this {CONFIG} would ignore",
            self.model_type()
        );
        Err(unsupported(checkpoint.path(), cause))
    }
}
