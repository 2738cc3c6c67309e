//! The backward pass, for an input file that has `grad_output`.

use anyhow::Result;
use fused_moe::comm::Communicator;
use fused_moe::layer::{
    ExpertGrads, ExpertsBackward, Gradients, MoeLayer, Router, Saved, SwigluPartials, WeightPass,
};
use fused_moe::{Context, Matrix};

use super::files::{Real, download, upload};
use super::model::Model;

/// One rank's part of the gradients. The parts of all ranks, end to end, are the whole.
pub struct RankGrads {
    pub input: Vec<f32>,
    /// Only rank 0 has it.
    pub router: Vec<f32>,
    /// The norm of each own expert's gradient, for its first and for its second matrix.
    pub norms: [Vec<f32>; 2],
}

pub struct Backward<'a> {
    pub model: &'a Model,
    /// All ranks' tokens, and the gradient of their output.
    pub input: &'a [f32],
    pub grad_output: &'a [f32],
    /// How many tokens each rank has.
    pub tokens: &'a [usize],
}

/// What one rank's backward pass reads and writes.
pub struct Buffers<T> {
    dout: Matrix<T>,
    dx: Matrix<T>,
    gate_up: Matrix<f32>,
    down: Matrix<f32>,
}

impl<T: Real> Buffers<T> {
    /// Enqueues the backward pass, and gives the logits' gradient.
    pub fn fill<E: ExpertsBackward<T, Partials = SwigluPartials<T>>>(
        &mut self,
        ctx: &Context,
        comm: &mut dyn Communicator,
        layer: &MoeLayer<T>,
        router: &Router<'_, T>,
        experts: &E,
        saved: &Saved<T, E::Saved>,
    ) -> fused_moe::Result<Matrix<f32>> {
        let mut grads = ExpertGrads::new(&mut self.gate_up, &mut self.down)?;
        let gradients = Gradients::new(&self.dout, &mut self.dx, WeightPass::Now(&mut grads));
        layer.backward(ctx, comm, router, experts, saved, gradients)
    }
}

impl Backward<'_> {
    /// For a rank that has this many experts.
    pub fn buffers<T: Real>(
        &self,
        ctx: &Context,
        rank: usize,
        experts: usize,
    ) -> Result<Buffers<T>> {
        let Model { hidden, inner, .. } = *self.model;
        let first: usize = self.tokens[..rank].iter().sum();
        let dout =
            upload(ctx, &self.grad_output[first * hidden..][..self.tokens[rank] * hidden], hidden)?;
        Ok(Buffers {
            dx: Matrix::zeros(ctx, dout.shape())?,
            dout,
            gate_up: Matrix::zeros(ctx, [experts * 2 * inner, hidden])?,
            down: Matrix::zeros(ctx, [experts * hidden, inner])?,
        })
    }

    /// Reads the gradients back, and adds the router's.
    pub fn finish<T: Real>(
        &self,
        ctx: &Context,
        comm: &mut dyn Communicator,
        layer: &MoeLayer<T>,
        buffers: &Buffers<T>,
        dlogits: &Matrix<f32>,
    ) -> Result<RankGrads> {
        let Model { hidden, inner, .. } = *self.model;
        Ok(RankGrads {
            input: download(ctx, &buffers.dx)?,
            router: self.router_grad(ctx, comm, layer, dlogits)?,
            norms: [norms(ctx, &buffers.gate_up, 2 * inner)?, norms(ctx, &buffers.down, hidden)?],
        })
    }

    /// One product over all tokens, so that its bits don't depend on the number of ranks.
    fn router_grad<T: Real>(
        &self,
        ctx: &Context,
        comm: &mut dyn Communicator,
        layer: &MoeLayer<T>,
        dlogits: &Matrix<f32>,
    ) -> Result<Vec<f32>> {
        let Model { hidden, experts, .. } = *self.model;
        let mut all = Matrix::<f32>::zeros(ctx, [self.tokens.iter().sum(), experts])?;
        let send = dlogits.view().reinterpret()?;
        let recv = all.view_mut().reinterpret()?;
        comm.all_gather(ctx, send, recv, self.tokens)?;
        if comm.rank() > 0 {
            return Ok(Vec::new());
        }
        let mut grad = Matrix::zeros(ctx, [experts, hidden])?;
        layer.add_router_grads(ctx, &upload(ctx, self.input, hidden)?, &all, &mut grad)?;
        Ok(grad.to_vec(ctx)?)
    }
}

/// The norm of each run of `rows` rows.
fn norms(ctx: &Context, stack: &Matrix<f32>, rows: usize) -> Result<Vec<f32>> {
    let norm = |first| {
        let values = stack.view().slice_rows(first..first + rows)?.to_vec(ctx)?;
        Ok(values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt() as f32)
    };
    (0..stack.rows()).step_by(rows).map(norm).collect()
}
