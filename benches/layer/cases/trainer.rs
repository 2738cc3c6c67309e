//! Granite's layer in bf16 with its optimizer, on ranks that are threads and share one device. The work
//! is the same for any number of them, so what more time they take is the cost of being several.

use anyhow::Result;
use fused_moe::comm::{Communicator, ThreadComm};
use fused_moe::layer::{
    ExpertGrads, Gradients, LayerConfig, MoeLayer, Router, SwigluExperts, WeightPass,
};
use fused_moe::ops::RouterOptions;
use fused_moe::optim::{Options, Parameter, StatePlacement, shard_optimizer};
use fused_moe::shard::{ExpertMap, Share};
use fused_moe::{Context, DType, Matrix, bf16};

use super::floor::Machine;
use super::ours::seeded;
use super::{SHAPES, SMALL, Shape, open};
use crate::measure::{median, timed};

/// An element's gradient is read and cleared, its master and moments are updated, and its weight is
/// written.
const OPTIMIZER_BYTES: usize = 4 + 4 + 3 * 8 + 2;

/// The median seconds of both passes, and of the optimizer's step.
fn train(
    ctx: &Context,
    comm: &mut ThreadComm,
    shape: Shape,
    tokens: usize,
    steps: usize,
) -> Result<[f64; 2]> {
    let Shape { hidden, inner, experts, topk, .. } = shape;
    let map = ExpertMap::blocks(experts, comm.ranks())?;
    let stack = |name, [n, k]: [usize; 2]| {
        let share = map.share(&[experts, n, k], comm.rank())?;
        let weights = seeded::<bf16>(ctx, [share.len() / k, k], (k as f32).sqrt().recip())?;
        anyhow::Ok((Parameter::new(name, DType::BF16, share).expert(), weights))
    };
    let (of_gate_up, gate_up) = stack("gate_up", [2 * inner, hidden])?;
    let (of_down, down) = stack("down", [hidden, inner])?;
    let of_gate = Parameter::new("router", DType::BF16, Share::whole([experts, hidden])?);
    let options = Options::default().max_norm(1.0);
    let parameters = [of_gate, of_gate_up, of_down];
    let mut optimizer = shard_optimizer(ctx, comm, &parameters, StatePlacement::Follow, &options)?;
    let mut gradients = optimizer.new_gradients(ctx)?;

    let gate = seeded::<bf16>(ctx, [experts, hidden], (hidden as f32).sqrt().recip())?;
    let router = Router::new(&gate, RouterOptions::softmax().normalized());
    let mlp = SwigluExperts::new(&gate_up, &down)?;
    let layer = MoeLayer::new(ctx, comm, LayerConfig::new(hidden, topk, map).keep_activations())?;
    let all = seeded::<bf16>(ctx, [tokens, hidden], 1.0)?;
    let own = tokens / comm.ranks();
    let x = all.view().slice_rows(comm.rank() * own..(comm.rank() + 1) * own)?;
    let mut out = Matrix::zeros(ctx, x.shape())?;
    let mut dx = Matrix::zeros(ctx, x.shape())?;

    let mut times = Vec::new();
    for _ in 0..=steps {
        let (passes, ()) = timed(|| {
            let [dgate, dgate_up, ddown] = &mut gradients[..] else { unreachable!() };
            let saved = layer.forward(ctx, comm, &router, &mlp, x, &mut out)?;
            let mut grads = ExpertGrads::new(dgate_up, ddown)?;
            let gradients = Gradients::new(x, &mut dx, WeightPass::Now(&mut grads));
            let dlogits = layer.backward(ctx, comm, &router, &mlp, &saved, gradients)?;
            layer.add_router_grads(ctx, x, &dlogits, dgate)?;
            Ok(ctx.wait()?)
        })?;
        let (update, report) = timed(|| {
            optimizer.step(ctx, comm, &mut gradients, 1e-3)?;
            Ok(optimizer.report(ctx, comm)?)
        })?;
        anyhow::ensure!(!report.skipped, "the optimizer skipped its step");
        times.push([passes, update]);
    }
    Ok([0, 1].map(|part| median(times[steps.min(1)..].iter().map(|times| times[part]))))
}

pub fn run(filter: &str, is_timed: bool) -> Result<()> {
    let ctx = open(filter)?;
    let (shape, all_tokens, steps) =
        if is_timed { (SHAPES[0], &[16, 512, 8192][..], 7) } else { (SMALL, &[4][..], 0) };
    let elements = shape.experts * shape.hidden * (3 * shape.inner + 1);
    let mut machine = Machine::measure(&ctx, None, is_timed)?;
    println!("\nTraining on {}{}\n", ctx.device_name(), if is_timed { "" } else { ", not timed" });
    println!("| Tokens | Ranks | Passes, ms | Over one rank's | Optimizer, ms | Over its floor |");
    println!("|--:|--:|--:|--:|--:|--:|");
    for &tokens in all_tokens {
        let mut alone = None;
        for ranks in [1, 2, 4] {
            let (times, copy_speed) = machine.between_copies(&ctx, || {
                ThreadComm::run(ranks, |comm| train(&open(filter)?, comm, shape, tokens, steps))
            })?;
            let floor = (OPTIMIZER_BYTES * elements) as f64 / copy_speed;
            let [passes, update] = times[0];
            let figures =
                [1e3 * passes, passes / *alone.get_or_insert(passes), 1e3 * update, update / floor];
            let figures =
                figures.map(|figure| if is_timed { format!("{figure:.2}") } else { String::new() });
            println!("| {tokens} | {ranks} | {} |", figures.join(" | "));
        }
    }
    Ok(())
}
