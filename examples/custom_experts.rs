//! Experts of your own in the layer: `down · relu(up · x)²`, forward and backward.
//!
//! The GEMMs are the crate's. The activation runs on the host, which works with any context but is
//! slow on a GPU, where you would launch a kernel instead. `main` checks the output and every
//! gradient against a plain model in f64. `docs/custom-experts.md` is the manual.

use fused_moe::comm::ThreadComm;
use fused_moe::layer::{
    Batch, BatchInput, Experts, ExpertsBackward, Gradients, LayerConfig, MoeLayer, Router,
    WeightGrads, WeightPass,
};
use fused_moe::ops::{self, DgradOptions, GemmOptions, Groups, RouterOptions, WgradOptions};
use fused_moe::shard::ExpertMap;
use fused_moe::{Context, Error, ErrorKind, Matrix, Result, View, ViewMut};

const TOKENS: usize = 12;
const HIDDEN: usize = 8;
const INNER: usize = 16;
const EXPERTS: usize = 4;
const TOPK: usize = 2;

fn activation(x: f32) -> f32 {
    x.max(0.0).powi(2)
}

fn activation_derivative(x: f32) -> f32 {
    2.0 * x.max(0.0)
}

/// This rank's experts.
struct Relu2Experts {
    /// `[E·I, H]`
    up: Matrix<f32>,
    /// `[E·H, I]`
    down: Matrix<f32>,
}

impl Experts<f32> for Relu2Experts {
    /// The input of the activation, `[rows, I]`.
    type Saved = Vec<f32>;

    fn count(&self) -> usize {
        EXPERTS
    }

    fn forward(
        &self,
        ctx: &Context,
        batch: &Batch<'_, f32>,
        out: ViewMut<'_, f32>,
    ) -> Result<Vec<f32>> {
        let offsets = offsets(ctx, batch)?;
        let groups = Groups::from_offsets(&offsets);
        let shape = [out.rows(), INNER];

        let mut pre = Matrix::<f32>::zeros(ctx, shape)?;
        ops::grouped_gemm(ctx, tokens(batch)?, &self.up, groups, &mut pre, GemmOptions::default())?;

        let pre = pre.to_vec(ctx)?;
        let activated: Vec<f32> = pre.iter().copied().map(activation).collect();
        let activated = Matrix::from_slice(ctx, &activated, shape)?;

        // The experts apply the routing weights. The combine only adds rows.
        let weighted = GemmOptions::default().row_weights(batch.weights);
        ops::grouped_gemm(ctx, &activated, &self.down, groups, out, weighted)?;
        Ok(pre)
    }
}

/// What dgrad and wgrad both need, each `[rows, I]`.
struct Relu2Partials {
    /// The gradient of the activation's input.
    dpre: Matrix<f32>,
    /// The activation's output, times the routing weight.
    weighted: Matrix<f32>,
}

impl ExpertsBackward<f32> for Relu2Experts {
    type Partials = Relu2Partials;

    /// Goes back through the second GEMM, the routing weight and the activation.
    fn partials(
        &self,
        ctx: &Context,
        batch: &Batch<'_, f32>,
        pre: &Vec<f32>,
        dout: View<'_, f32>,
        dweights: ViewMut<'_, f32>,
    ) -> Result<Relu2Partials> {
        let offsets = offsets(ctx, batch)?;
        let groups = Groups::from_offsets(&offsets);
        let rows = dout.rows();

        let mut dweighted = Matrix::<f32>::zeros(ctx, [rows, INNER])?;
        let options = DgradOptions::default();
        ops::grouped_gemm_dgrad(ctx, dout, &self.down, groups, &mut dweighted, options)?;

        let dweighted = dweighted.to_vec(ctx)?;
        let routing_weights = batch.weights.to_vec(ctx)?;
        let mut drouting_weights = vec![0.0; rows];
        let mut dpre = vec![0.0; pre.len()];
        let mut weighted = vec![0.0; pre.len()];
        for i in 0..pre.len() {
            let row = i / INNER;
            drouting_weights[row] += dweighted[i] * activation(pre[i]);
            dpre[i] = dweighted[i] * routing_weights[row] * activation_derivative(pre[i]);
            weighted[i] = routing_weights[row] * activation(pre[i]);
        }
        ctx.copy(View::new(&drouting_weights, [rows, 1])?, dweights)?;
        Ok(Relu2Partials {
            dpre: Matrix::from_slice(ctx, &dpre, [rows, INNER])?,
            weighted: Matrix::from_slice(ctx, &weighted, [rows, INNER])?,
        })
    }

    /// The dgrad of the first GEMM.
    fn input_grads(
        &self,
        ctx: &Context,
        batch: &Batch<'_, f32>,
        partials: &Relu2Partials,
        dx: ViewMut<'_, f32>,
    ) -> Result<()> {
        let offsets = offsets(ctx, batch)?;
        let groups = Groups::from_offsets(&offsets);
        ops::grouped_gemm_dgrad(ctx, &partials.dpre, &self.up, groups, dx, DgradOptions::default())
    }
}

/// The weight gradients, in the shapes of the weights.
struct Relu2Grads {
    up: Matrix<f32>,
    down: Matrix<f32>,
}

impl WeightGrads<f32, Relu2Partials> for Relu2Grads {
    fn count(&self) -> usize {
        EXPERTS
    }

    /// The wgrad of both GEMMs. It adds, so that sub-batches and micro-batches accumulate.
    fn add(
        &mut self,
        ctx: &Context,
        batch: &Batch<'_, f32>,
        dout: View<'_, f32>,
        partials: &Relu2Partials,
    ) -> Result<()> {
        let offsets = offsets(ctx, batch)?;
        let groups = Groups::from_offsets(&offsets);
        let add = WgradOptions::default().accumulate();
        ops::grouped_gemm_wgrad(ctx, &partials.dpre, tokens(batch)?, groups, &mut self.up, add)?;
        ops::grouped_gemm_wgrad(ctx, dout, &partials.weighted, groups, &mut self.down, add)
    }
}

/// The batch's tokens, in expert order.
fn tokens<'a>(batch: &Batch<'a, f32>) -> Result<View<'a, f32>> {
    match batch.x {
        BatchInput::Plain(x) => Ok(x),
        _ => Err(Error::new(ErrorKind::Argument, "Relu2Experts need a layer without `fp8`")),
    }
}

/// Each expert's first row, and then the number of rows. Padding rows are zero, so they may count
/// as part of the group before them.
fn offsets(ctx: &Context, batch: &Batch<'_, f32>) -> Result<Matrix<i32>> {
    let first_row = |expert| {
        let group = batch.groups.iter().find(|group| group.expert >= expert);
        group.map_or(batch.weights.rows(), |group| group.rows.start) as i32
    };
    let offsets: Vec<i32> = (0..=EXPERTS).map(first_row).collect();
    Matrix::from_slice(ctx, &offsets, [EXPERTS + 1, 1])
}

fn main() -> Result<()> {
    let ctx = Context::cpu(); // or Context::cuda(0)?
    let mut comm = ThreadComm::solo();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut random = |shape: [usize; 2]| {
        let values: Vec<f32> = (0..shape[0] * shape[1]).map(|_| rng.f32() - 0.5).collect();
        Matrix::from_slice(&ctx, &values, shape)
    };
    let zeros_like = |matrix: &Matrix<f32>| Matrix::<f32>::zeros(&ctx, matrix.shape());

    let x = random([TOKENS, HIDDEN])?;
    let gate = random([EXPERTS, HIDDEN])?;
    let experts = Relu2Experts {
        up: random([EXPERTS * INNER, HIDDEN])?,
        down: random([EXPERTS * HIDDEN, INNER])?,
    };
    let router = Router::new(&gate, RouterOptions::softmax().normalized());
    let config = LayerConfig::new(HIDDEN, TOPK, ExpertMap::blocks(EXPERTS, 1)?);
    let layer = MoeLayer::new(&ctx, &mut comm, config)?;

    let mut y = zeros_like(&x)?;
    let saved = layer.forward(&ctx, &mut comm, &router, &experts, &x, &mut y)?;

    // For the loss ½‖y‖², the output is its own gradient.
    let mut dx = zeros_like(&x)?;
    let mut dgate = zeros_like(&gate)?;
    let mut grads = Relu2Grads { up: zeros_like(&experts.up)?, down: zeros_like(&experts.down)? };
    let gradients = Gradients::new(&y, &mut dx, WeightPass::Now(&mut grads));
    let dlogits = layer.backward(&ctx, &mut comm, &router, &experts, &saved, gradients)?;
    layer.add_router_grads(&ctx, &x, &dlogits, &mut dgate)?;

    let widen = |matrix: &Matrix<f32>| -> Result<Vec<f64>> {
        Ok(matrix.to_vec(&ctx)?.into_iter().map(f64::from).collect())
    };
    let reference = Reference {
        x: widen(&x)?,
        gate: widen(&gate)?,
        up: widen(&experts.up)?,
        down: widen(&experts.down)?,
        ids: saved.routing.ids.to_vec(&ctx)?,
    };
    check("output", &widen(&y)?, &reference.output());
    check("gradient of x", &widen(&dx)?, &reference.gradient(|model| &mut model.x));
    check("gradient of the router", &widen(&dgate)?, &reference.gradient(|model| &mut model.gate));
    check("gradient of up", &widen(&grads.up)?, &reference.gradient(|model| &mut model.up));
    check("gradient of down", &widen(&grads.down)?, &reference.gradient(|model| &mut model.down));
    Ok(())
}

/// The same layer as plain loops, with each token's experts fixed.
#[derive(Clone)]
struct Reference {
    x: Vec<f64>,
    gate: Vec<f64>,
    up: Vec<f64>,
    down: Vec<f64>,
    ids: Vec<i32>,
}

impl Reference {
    fn output(&self) -> Vec<f64> {
        let mut y = vec![0.0; TOKENS * HIDDEN];
        for token in 0..TOKENS {
            let x = &self.x[token * HIDDEN..][..HIDDEN];
            let ids = &self.ids[token * TOPK..][..TOPK];
            let logits = matrix_times_vector(&self.gate, x);
            let total: f64 = ids.iter().map(|&id| logits[id as usize].exp()).sum();
            for expert in ids.iter().map(|&id| id as usize) {
                let size = INNER * HIDDEN;
                let pre = matrix_times_vector(&self.up[expert * size..][..size], x);
                let activated: Vec<f64> = pre.iter().map(|pre| pre.max(0.0).powi(2)).collect();
                let row = matrix_times_vector(&self.down[expert * size..][..size], &activated);
                for col in 0..HIDDEN {
                    y[token * HIDDEN + col] += logits[expert].exp() / total * row[col];
                }
            }
        }
        y
    }

    /// The gradient of ½‖y‖² by one tensor, from central differences.
    fn gradient(&self, tensor: fn(&mut Self) -> &mut Vec<f64>) -> Vec<f64> {
        const STEP: f64 = 1e-6;
        let loss = |index: usize, shift: f64| {
            let mut shifted = self.clone();
            tensor(&mut shifted)[index] += shift;
            shifted.output().iter().map(|y| y * y / 2.0).sum::<f64>()
        };
        let len = tensor(&mut self.clone()).len();
        (0..len).map(|index| (loss(index, STEP) - loss(index, -STEP)) / (2.0 * STEP)).collect()
    }
}

fn matrix_times_vector(matrix: &[f64], vector: &[f64]) -> Vec<f64> {
    let dot = |row: &[f64]| row.iter().zip(vector).map(|(a, b)| a * b).sum();
    matrix.chunks(vector.len()).map(dot).collect()
}

fn check(name: &str, found: &[f64], expected: &[f64]) {
    let difference: f64 = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    let size: f64 = expected.iter().map(|value| value.powi(2)).sum();
    let error = (difference / size).sqrt();
    println!("{name:<24} relative error {error:.1e}");
    assert!(error < 1e-5, "the {name} is wrong");
}
