//! A small DeepSeek-V3 block, forward and backward, against transformers.

use anyhow::ensure;
use fused_moe::comm::Communicator;
use fused_moe::layer::{
    Combine, ExpertGrads, Gradients, LayerConfig, MoeLayer, Router, SwigluExperts, WeightPass,
};
use fused_moe::ops::{RouterOptions, Score};
use fused_moe::shard::ExpertMap;
use fused_moe::{Context, Matrix};

use crate::common::ranks::{on_ranks, relative_error};
use crate::common::{Outcome, Tensors, own_file, tests};

const FILE: &str = "deepseek/block.safetensors";
/// The results that are the ranks' parts end to end, and those that are their sum.
const JOINED: [&str; 4] = ["output", "grad_input", "grad_gate_up", "grad_down"];
const SUMMED: [&str; 3] = ["grad_router", "grad_shared_gate_up", "grad_shared_down"];

struct Found {
    ids: Vec<i32>,
    joined: Vec<Vec<f32>>,
    summed: Vec<Vec<f32>>,
}

fn run_rank(
    ctx: &Context,
    comm: &mut dyn Communicator,
    configure: fn(LayerConfig) -> LayerConfig,
) -> Outcome<Found> {
    let file = Tensors::read(&own_file(FILE)?)?;
    let rank = comm.rank();
    let ranks = comm.ranks();
    let part = |name: &str, index: usize, parts: usize| -> Outcome<Matrix<f32>> {
        let whole = file.get(name)?;
        let rows = whole.rows() / parts;
        let values = whole.slice(index * rows..(index + 1) * rows).floats().concat();
        Ok(Matrix::from_slice(ctx, &values, [rows, whole.cols])?)
    };
    let own = |name| part(name, rank, ranks);
    let whole = |name| part(name, 0, 1);
    let x = own("input")?;
    let dout = own("grad_output")?;
    let gate = whole("router")?;
    let bias = whole("bias")?;
    let weights = [own("gate_up")?, own("down")?, whole("shared_gate_up")?, whole("shared_down")?];
    let routed = SwigluExperts::new(&weights[0], &weights[1])?;
    let shared = SwigluExperts::new(&weights[2], &weights[3])?;
    let options = (RouterOptions::new(Score::Sigmoid).bias(&bias).normalized())
        .groups(file.parameter("n_group")?, file.parameter("topk_group")?, 2)
        .scale(file.parameter("routed_scaling_factor")?);
    let router = Router::new(&gate, options);
    let topk = file.parameter("num_experts_per_tok")?;
    let config = LayerConfig::new(x.cols(), topk, ExpertMap::blocks(gate.rows(), ranks)?);
    let layer = MoeLayer::new(ctx, comm, configure(config))?;

    let like = |matrix: &Matrix<f32>| Matrix::<f32>::zeros(ctx, matrix.shape());
    let mut joined = [like(&x)?, like(&x)?, like(&weights[0])?, like(&weights[1])?];
    let mut summed = [like(&gate)?, like(&weights[2])?, like(&weights[3])?];
    let [y, dx, dgate_up, ddown] = &mut joined;
    let [dgate, dshared_up, dshared_down] = &mut summed;
    let saved = layer.forward(ctx, comm, &router, &routed, &x, &mut *y)?;
    let saved_shared = layer.add_shared(ctx, &shared, &x, y)?;
    let mut grads = ExpertGrads::new(dgate_up, ddown)?;
    let gradients = Gradients::new(&dout, &mut *dx, WeightPass::Now(&mut grads));
    let dlogits = layer.backward(ctx, comm, &router, &routed, &saved, gradients)?;
    layer.add_router_grads(ctx, &x, &dlogits, dgate)?;
    let mut grads = ExpertGrads::new(dshared_up, dshared_down)?;
    saved_shared.backward(ctx, &shared, &dout, dx, WeightPass::Now(&mut grads))?;

    let mut ids = saved.routing.ids.to_vec(ctx)?;
    ids.chunks_mut(topk).for_each(<[i32]>::sort);
    let read = |all: &[Matrix<f32>]| all.iter().map(|m| m.to_vec(ctx)).collect::<Result<_, _>>();
    Ok(Found { ids, joined: read(&joined)?, summed: read(&summed)? })
}

fn matches_transformers(ctx: &Context) -> Outcome {
    type Configure = fn(LayerConfig) -> LayerConfig;
    let layouts: [(usize, Configure); 3] = [
        (1, |config| config),
        (2, LayerConfig::keep_activations),
        (4, |config| config.combine(Combine::PerRank).subbatch_rows(128)),
    ];
    let file = Tensors::read(&own_file(FILE)?)?;
    for (ranks, configure) in layouts {
        let found = on_ranks(ctx, ranks, |ctx, comm| run_rank(ctx, comm, configure))?;
        let ids = found.iter().flat_map(|rank| rank.ids.clone());
        ensure!(ids.eq(file.get("topk_experts")?.to_vec::<i32>()), "{ranks} ranks: other experts");

        let join = |i: usize| Vec::from_iter(found.iter().flat_map(|rank| rank.joined[i].clone()));
        let sum = |i: usize| {
            let total = |at: usize| found.iter().map(|rank| rank.summed[i][at]).sum::<f32>();
            Vec::from_iter((0..found[0].summed[i].len()).map(total))
        };
        let results = (0..JOINED.len()).map(join).chain((0..SUMMED.len()).map(sum));
        for (name, values) in JOINED.iter().chain(&SUMMED).zip(results) {
            let error = relative_error(&values, &file.get(name)?.to_vec());
            println!("{}, {ranks} ranks, {name}: error {error:.2e}", ctx.device_name());
            ensure!(error <= 1e-5, "{ranks} ranks: the error of {name} is {error:e}");
        }
    }
    Ok(())
}

tests! {
    every_device: matches_transformers;
}
