//! The tensors of a model's blocks, as ranks would hold them.

use std::path::Path;

use fused_moe::comm::Communicator;
use fused_moe::model::{BlockTensor, ExportOptions, Model, Role};
use fused_moe::shard::{Share, StateDict};
use fused_moe::{Context, Matrix};

use crate::common::Outcome;
use crate::common::ranks::on_ranks;

/// Some experts of a tensor, or all of one that has none.
pub fn read(
    ctx: &Context,
    model: &Model,
    layer: usize,
    tensor: &BlockTensor,
    experts: &[usize],
) -> Outcome<Vec<f32>> {
    let mut out = Matrix::<f32>::zeros(ctx, [share(tensor, experts)?.len(), 1])?;
    model.read(ctx, layer, tensor.role, experts, out.view_mut().erase())?;
    Ok(out.to_vec(ctx)?)
}

pub fn whole(model: &Model, layer: usize, role: Role) -> Outcome<Vec<f32>> {
    let spec = model.spec(layer)?;
    let tensor = spec.tensor(role).ok_or_else(|| anyhow::anyhow!("there is no {role:?}"))?;
    read(&Context::cpu(), model, layer, tensor, &Vec::from_iter(0..spec.experts))
}

fn share(tensor: &BlockTensor, experts: &[usize]) -> Outcome<Share> {
    let whole = Share::whole(tensor.shape.clone())?;
    match tensor.role.is_expert_parallel() {
        true => Ok(whole.select(0, experts.iter().map(|&expert| expert..expert + 1))?),
        false => Ok(whole),
    }
}

/// A rank's tensors, each with its key and share.
#[derive(Default)]
pub struct Local(pub Vec<(String, Share, Matrix<f32>)>);

impl Local {
    /// The state of all blocks after `step`. Rank r has every so many experts from r on.
    pub fn of(
        ctx: &Context,
        comm: &dyn Communicator,
        model: &Model,
        step: impl Fn(&BlockTensor, f32) -> f32,
    ) -> Outcome<Self> {
        let mut all = Vec::new();
        for layer in model.moe_layers() {
            let spec = model.spec(layer)?;
            let experts = Vec::from_iter((comm.rank()..spec.experts).step_by(comm.ranks()));
            for tensor in spec.tensors.iter().filter(|tensor| spec.is_state(tensor)) {
                let mut values = read(ctx, model, layer, tensor, &experts)?;
                values.iter_mut().for_each(|value| *value = step(tensor, *value));
                let matrix = Matrix::from_slice(ctx, &values, [1, values.len()])?;
                all.push((tensor.key.clone(), share(tensor, &experts)?, matrix));
            }
        }
        Ok(Self(all))
    }

    /// Adds a whole tensor on the host.
    pub fn with(mut self, key: &str, shape: &[usize], values: &[f32]) -> Outcome<Self> {
        let matrix = Matrix::from_slice(&Context::cpu(), values, [1, values.len()])?;
        self.0.push((key.to_owned(), Share::whole(shape)?, matrix));
        Ok(self)
    }

    pub fn state(&self) -> Outcome<StateDict<'_>> {
        let mut state = StateDict::new();
        for (key, share, matrix) in &self.0 {
            state.insert(key, share, matrix)?;
        }
        Ok(state)
    }
}

/// A step of training that is exact in every type.
pub fn doubled(tensor: &BlockTensor, value: f32) -> f32 {
    if tensor.is_trained { 2.0 * value } else { value }
}

pub fn export(
    ctx: &Context,
    ranks: usize,
    model: &Model,
    step: impl Fn(&BlockTensor, f32) -> f32 + Sync,
    destination: &Path,
    options: &ExportOptions,
) -> Outcome {
    on_ranks(ctx, ranks, |ctx, comm| {
        let local = Local::of(ctx, comm, model, &step)?;
        Ok(model.export(ctx, comm, &local.state()?, destination, options)?)
    })?;
    Ok(())
}
