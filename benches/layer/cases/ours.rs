//! One of our layers with seeded weights, for one kind of work.

use anyhow::Result;
use fused_moe::comm::ThreadComm;
use fused_moe::layer::{
    ExpertGrads, Gradients, LayerConfig, MlpExperts, MoeLayer, Projection, ProjectionGrads, Router,
    WeightPass,
};
use fused_moe::ops::{Activation, RouterOptions};
use fused_moe::shard::ExpertMap;
use fused_moe::{Context, DType, Matrix, PackedCodes, PackedFormat, PackedWeights, View, ViewMut};

use super::{LORA_RANK, Shape, Weights, Work};
use crate::files::{Real, random};

/// Fills memory with a pattern, again and again. Drawing gigabytes would take longer than the cases.
fn repeat(ctx: &Context, pattern: &[u8], to: ViewMut<'_, u8>) -> Result<()> {
    let len = to.rows() * to.cols();
    let mut to = to.reshape([1, len])?;
    let mut done = pattern.len().min(len);
    ctx.copy(View::new(&pattern[..done], [1, done])?, to.view_mut().slice_cols(..done)?)?;
    while done < len {
        let (from, rest) = to.view_mut().split_cols(done)?;
        let more = done.min(len - done);
        ctx.copy(from.view().slice_cols(..more)?, rest.slice_cols(..more)?)?;
        done += more;
    }
    Ok(())
}

/// A prime, so that no two rows are equal.
const PATTERN: usize = 1_000_003;

pub fn seeded<T: Real>(ctx: &Context, shape: [usize; 2], deviation: f32) -> Result<Matrix<T>> {
    let values = random::<T>(shape[0] as u64, PATTERN.min(shape[0] * shape[1]), deviation);
    let mut matrix = Matrix::<T>::zeros(ctx, shape)?;
    repeat(ctx, bytemuck::cast_slice(&values), matrix.view_mut().reinterpret()?).map(|()| matrix)
}

enum Stored<T> {
    Plain(Matrix<T>),
    Packed(Box<PackedWeights>),
}

/// One of the two projections of all experts, with what the work needs of its adapter and gradients.
struct Stack<T> {
    weights: Stored<T>,
    lora: Option<[Matrix<T>; 2]>,
    /// Of the weights, or of the adapter's two factors.
    grads: Vec<Matrix<f32>>,
}

impl<T: Real> Stack<T> {
    fn new(
        ctx: &Context,
        experts: usize,
        [n, k]: [usize; 2],
        work: Work,
        weights: Weights,
    ) -> Result<Self> {
        let deviation = (k as f32).sqrt().recip();
        let packed = |codes, scales, group, scale: &[u8]| {
            let format = PackedFormat { codes, scales, group, has_row_scales: false };
            let mut packed = PackedWeights::zeros(ctx, format, experts, [n, k])?;
            let mut rng = fastrand::Rng::with_seed(1);
            // No code is a NaN.
            repeat(
                ctx,
                &Vec::from_iter((0..PATTERN).map(|_| rng.u8(..) & 0xF7)),
                packed.codes_mut(),
            )?;
            repeat(ctx, scale, packed.scales_mut().reinterpret()?)
                .map(|()| Stored::Packed(Box::new(packed)))
        };
        let weights = match weights {
            Weights::F32 | Weights::Bf16 => {
                Stored::Plain(seeded(ctx, [experts * n, k], deviation)?)
            }
            Weights::Fp8 => packed(PackedCodes::E4m3, DType::F32, 128, &3e-4f32.to_le_bytes())?,
            Weights::Fp4 => packed(PackedCodes::E2m1, DType::F8E8M0, 32, &[120])?,
        };
        let factors = [[experts * LORA_RANK, k], [experts * n, LORA_RANK]];
        let lora = match work {
            Work::Lora => {
                Some([seeded(ctx, factors[0], deviation)?, seeded(ctx, factors[1], 0.01)?])
            }
            _ => None,
        };
        let grads = match work {
            Work::Train => &[[experts * n, k]][..],
            Work::Lora => &factors,
            _ => &[],
        };
        // Unlike zeros, these have their pages mapped before they are timed.
        let grads = grads.iter().map(|&shape| seeded(ctx, shape, 1.0)).collect::<Result<_>>()?;
        Ok(Self { weights, lora, grads })
    }

    fn lend(&mut self) -> (Projection<'_, T>, ProjectionGrads<'_>) {
        let projection = match &self.weights {
            Stored::Plain(weights) => Projection::new(weights),
            Stored::Packed(weights) => Projection::packed(weights),
        };
        let mut grads = self.grads.iter_mut().map(Matrix::view_mut);
        match &self.lora {
            Some([a, b]) => (
                projection.lora(a, b, 2.0),
                ProjectionGrads {
                    lora_a: grads.next(),
                    lora_b: grads.next(),
                    ..Default::default()
                },
            ),
            None => (projection, ProjectionGrads { weights: grads.next(), ..Default::default() }),
        }
    }
}

pub struct Layer<'a, T> {
    ctx: &'a Context,
    comm: ThreadComm,
    work: Work,
    layer: MoeLayer<T>,
    gate: Matrix<T>,
    dgate: Matrix<f32>,
    stacks: [Stack<T>; 2],
    x: Matrix<T>,
    out: Matrix<T>,
    dx: Matrix<T>,
}

fn router<T: Real>(gate: &Matrix<T>) -> Router<'_, T> {
    Router::new(gate, RouterOptions::softmax().normalized())
}

impl<'a, T: Real> Layer<'a, T> {
    pub(super) fn new(
        ctx: &'a Context,
        shape: Shape,
        work: Work,
        weights: Weights,
        tokens: usize,
    ) -> Result<Self> {
        let Shape { hidden, inner, experts, topk, .. } = shape;
        let config = LayerConfig::new(hidden, topk, ExpertMap::blocks(experts, 1)?);
        // transformers keeps its activations too.
        let config = if work == Work::Forward { config } else { config.keep_activations() };
        let mut comm = ThreadComm::solo();
        let stack = |shape| Stack::new(ctx, experts, shape, work, weights);
        Ok(Self {
            ctx,
            work,
            layer: MoeLayer::new(ctx, &mut comm, config)?,
            comm,
            gate: seeded(ctx, [experts, hidden], (hidden as f32).sqrt().recip())?,
            dgate: Matrix::zeros(ctx, [experts, hidden])?,
            stacks: [stack([2 * inner, hidden])?, stack([hidden, inner])?],
            x: seeded(ctx, [tokens, hidden], 1.0)?,
            out: Matrix::zeros(ctx, [tokens, hidden])?,
            dx: Matrix::zeros(ctx, [tokens, hidden])?,
        })
    }

    /// Does the work for the first `tokens`, and waits.
    pub fn run(&mut self, tokens: usize) -> Result<()> {
        let Self { ctx, comm, layer, .. } = self;
        let [(gate_up, dgate_up), (down, ddown)] = self.stacks.each_mut().map(Stack::lend);
        let experts = MlpExperts::of(gate_up, Activation::swiglu(), down)?;
        let router = router(&self.gate);
        let x = self.x.view().slice_rows(..tokens)?;
        let out = self.out.view_mut().slice_rows(..tokens)?;
        let saved = layer.forward(ctx, comm, &router, &experts, x, out)?;
        if self.work != Work::Forward {
            let mut grads = ExpertGrads::of(self.gate.rows(), dgate_up, ddown);
            let pass = if self.work == Work::Frozen {
                WeightPass::Frozen
            } else {
                WeightPass::Now(&mut grads)
            };
            let gradients = Gradients::new(x, self.dx.view_mut().slice_rows(..tokens)?, pass);
            let dlogits = layer.backward(ctx, comm, &router, &experts, &saved, gradients)?;
            layer.add_router_grads(ctx, x, &dlogits, &mut self.dgate)?;
        }
        Ok(ctx.wait()?)
    }

    /// How many experts the first `tokens` have between them.
    pub fn chosen_experts(&self, tokens: usize) -> Result<usize> {
        let routing =
            self.layer.route(self.ctx, &router(&self.gate), self.x.view().slice_rows(..tokens)?)?;
        Ok(std::collections::HashSet::<_>::from_iter(routing.ids.to_vec(self.ctx)?).len())
    }
}
