//! What the backward pass leaves, for an input file that has `grad_output`.

use std::collections::BTreeMap;

use anyhow::Result;
use fused_moe::comm::{Communicator, all_reduce};
use fused_moe::model::{MoeBlock, Role};
use fused_moe::{Context, Matrix};

use super::files::{Real, download, upload};

/// One rank's part of the gradients. The parts of all ranks, end to end, are the whole.
pub struct RankGrads {
    pub input: Vec<f32>,
    /// Those of the trained tensors. Only rank 0 has those that are not the experts'.
    pub tensors: BTreeMap<Role, Vec<f32>>,
}

/// Reads the gradients back, and adds up those that every rank has a part of. `input` has all
/// ranks' tokens, and `tokens` says how many each has.
pub fn collect<T: Real>(
    ctx: &Context,
    comm: &mut dyn Communicator,
    block: &mut MoeBlock<T>,
    dx: &Matrix<T>,
    dlogits: &Matrix<f32>,
    input: &[f32],
    tokens: &[usize],
) -> Result<RankGrads> {
    let trained = block.spec().tensors.iter().filter(|tensor| tensor.is_trained);
    let roles = Vec::from_iter(trained.map(|tensor| tensor.role));
    for &role in roles.iter().filter(|role| !role.is_expert_parallel()) {
        let gradient = block.gradient_mut(role).expect("it is trained");
        if role.makes_logits() { ctx.zero(gradient) } else { all_reduce(ctx, comm, gradient) }?;
    }

    // The router's are one GEMM over all tokens, so that their bits don't depend on the ranks.
    let mut all = Matrix::<f32>::zeros(ctx, [tokens.iter().sum(), dlogits.cols()])?;
    comm.all_gather(ctx, dlogits.view().reinterpret()?, all.view_mut().reinterpret()?, tokens)?;
    if comm.rank() == 0 {
        block.add_router_grads(ctx, &upload::<T>(ctx, input, dx.cols())?, &all)?;
    }

    let mut tensors = BTreeMap::new();
    for role in roles.into_iter().filter(|role| comm.rank() == 0 || role.is_expert_parallel()) {
        tensors.insert(role, block.gradient(role).expect("it is trained").to_vec(ctx)?);
    }
    Ok(RankGrads { input: download(ctx, dx)?, tensors })
}
