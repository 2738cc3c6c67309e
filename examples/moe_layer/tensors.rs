//! The tensors of the input file and of the output file.

use std::path::Path;

use anyhow::{Result, ensure};
use fused_moe::checkpoint::Checkpoint;
use fused_moe::model::Role;
use fused_moe::shard::Piece;
use fused_moe::{Context, DType, Element, ViewMut};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::files::{random, write_whole};
use super::model::Source;
use super::report::RankReport;

const SEEDED_TOKENS: usize = 1024;

/// All ranks' tokens.
pub struct Input {
    pub values: Vec<f32>,
    pub shape: Vec<usize>,
    pub grad_output: Option<Vec<f32>>,
    /// The experts to replay.
    pub recorded: Option<Vec<i64>>,
    /// For a layer that routes by token id.
    pub token_ids: Option<Vec<i64>>,
}

impl Input {
    pub fn seeded(hidden: usize) -> Self {
        let values = random(0, SEEDED_TOKENS * hidden, 1.0);
        let shape = vec![SEEDED_TOKENS, hidden];
        Self { values, shape, grad_output: None, recorded: None, token_ids: None }
    }

    pub fn read(path: &Path, source: &Source, replay: bool) -> Result<Self> {
        let file = Checkpoint::open(path)?;
        let hidden = source.spec.hidden;
        let shape = file.tensor("input")?.shape();
        ensure!(
            shape.last() == Some(&hidden),
            "`input` in {path:?} has shape {shape:?}, expected [..., {hidden}]"
        );
        let tokens = &shape[..shape.len() - 1];
        let ids = |key, shape: &[usize]| -> Result<Vec<i64>> {
            Ok(match file.tensor(key)?.dtype() {
                DType::I32 => read::<i32>(&file, key, shape)?.into_iter().map(i64::from).collect(),
                _ => read(&file, key, shape)?,
            })
        };
        let has_gradient = file.tensor("grad_output").is_ok();
        let by_token_id = !replay && source.spec.tensor(Role::TokenExperts).is_some();
        Ok(Self {
            values: read(&file, "input", shape)?,
            shape: shape.to_vec(),
            grad_output: has_gradient.then(|| read(&file, "grad_output", shape)).transpose()?,
            recorded: replay
                .then(|| ids("topk_experts", &[tokens, &[source.spec.topk]].concat()))
                .transpose()?,
            token_ids: by_token_id.then(|| ids("input_ids", tokens)).transpose()?,
        })
    }
}

fn read<T: Element>(file: &Checkpoint, key: &str, shape: &[usize]) -> Result<Vec<T>> {
    let found = file.tensor(key)?.shape();
    ensure!(found == shape, "`{key}` in {:?} has shape {found:?}, expected {shape:?}", file.path());
    let piece = Piece::whole(shape)?;
    let len = piece.len();
    let mut values = vec![T::zeroed(); len];
    file.read_cast(&Context::cpu(), key, piece, ViewMut::new(&mut values, [1, len])?)?;
    Ok(values)
}

/// The norm of each expert's part.
fn norms(stack: &[f32], experts: usize) -> Vec<f32> {
    let squares = |part: &[f32]| part.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>();
    stack.chunks(stack.len() / experts).map(|part| squares(part).sqrt() as f32).collect()
}

pub fn write_output(
    path: &Path,
    ranks: &[RankReport],
    shape: &[usize],
    source: &Source,
) -> Result<()> {
    let spec = &source.spec;
    let output = ranks.iter().flat_map(|rank| &rank.output).copied().collect();
    let mut floats: Vec<(String, _, Vec<f32>)> = vec![("output".into(), shape.to_vec(), output)];
    if let Some(grads) = ranks.iter().map(|rank| rank.grads.as_ref()).collect::<Option<Vec<_>>>() {
        let input = grads.iter().flat_map(|rank| &rank.input).copied().collect();
        floats.push(("grad_input".into(), shape.to_vec(), input));
        for tensor in spec.tensors.iter().filter(|tensor| tensor.is_trained) {
            let parts = grads.iter().filter_map(|rank| rank.tensors.get(&tensor.role));
            let whole = Vec::from_iter(parts.flatten().copied());
            let norms = |name: &str| (name.into(), vec![spec.experts], norms(&whole, spec.experts));
            floats.extend(match tensor.role {
                Role::Router => Some(("grad_router".into(), tensor.shape.clone(), whole.clone())),
                Role::GateUp => Some(norms("grad_input_linear_norms")),
                Role::Down => Some(norms("grad_output_linear_norms")),
                _ => None,
            });
            match &source.stored {
                Some((model, layer)) => {
                    let stored = model.to_stored(*layer, tensor.role, &whole)?.into_iter();
                    floats.extend(
                        stored.map(|own| (format!("grad.{}", own.key), own.shape, own.values)),
                    );
                }
                None => floats.push((format!("grad.{}", tensor.key), tensor.shape.clone(), whole)),
            }
        }
    }
    let ids: Vec<i32> = ranks.iter().flat_map(|rank| &rank.ids).copied().collect();
    let ids_shape = [&shape[..shape.len() - 1], &[spec.topk]].concat();
    let mut tensors =
        vec![("topk_experts", TensorView::new(Dtype::I32, ids_shape, bytemuck::cast_slice(&ids))?)];
    for (name, shape, values) in &floats {
        let bytes = bytemuck::cast_slice(values);
        tensors.push((name, TensorView::new(Dtype::F32, shape.clone(), bytes)?));
    }
    write_whole(path, &safetensors::serialize(tensors, None)?)
}
