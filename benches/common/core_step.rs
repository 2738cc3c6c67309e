//! A training step of Granite's layer without a framework, for the bindings to stand beside. Its
//! buffers are made once, and its f32 gradients are added to and never cleared.

use anyhow::Result;
use fused_moe::comm::ThreadComm;
use fused_moe::layer::{
    ExpertGrads, Gradients, LayerConfig, MoeLayer, Router, SwigluExperts, WeightPass,
};
use fused_moe::ops::{self, RouterOptions};
use fused_moe::shard::ExpertMap;
use fused_moe::{Context, Float, Matrix};

use crate::measure::{median, timed};

/// A binding may take this many times as long, from 512 tokens up.
pub const TARGET: f64 = 1.1;

/// `sizes` are the tokens, H, I, the experts and the top.
pub fn core_step<T: Float>(
    ctx: &Context,
    sizes: [usize; 5],
) -> Result<impl FnMut() -> Result<()> + use<T>> {
    let [tokens, hidden, inner, experts, topk] = sizes;
    let ctx = ctx.clone();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut noise = |shape: [usize; 2], scale: f32| -> Result<Matrix<T>> {
        let values = Vec::from_iter((0..shape[0] * shape[1]).map(|_| (rng.f32() - 0.5) * scale));
        let mut out = Matrix::zeros(&ctx, shape)?;
        ops::cast(&ctx, &Matrix::from_slice(&ctx, &values, shape)?, &mut out)?;
        Ok(out)
    };
    let x = noise([tokens, hidden], 2.0)?;
    let gate = noise([experts, hidden], 0.1)?;
    let gate_up = noise([experts * 2 * inner, hidden], 0.1)?;
    let down = noise([experts * hidden, inner], 0.1)?;
    let mut out = Matrix::zeros(&ctx, x.shape())?;
    let mut dx = Matrix::zeros(&ctx, x.shape())?;
    let mut dgate = Matrix::zeros(&ctx, gate.shape())?;
    let mut dgate_up = Matrix::zeros(&ctx, gate_up.shape())?;
    let mut ddown = Matrix::zeros(&ctx, down.shape())?;
    let mut comm = ThreadComm::solo();
    let config = LayerConfig::new(hidden, topk, ExpertMap::blocks(experts, 1)?).keep_activations();
    let layer = MoeLayer::<T>::new(&ctx, &mut comm, config)?;
    Ok(move || {
        let router = Router::new(&gate, RouterOptions::softmax().normalized());
        let experts = SwigluExperts::new(&gate_up, &down)?;
        let saved = layer.forward(&ctx, &mut comm, &router, &experts, &x, &mut out)?;
        let mut grads = ExpertGrads::new(&mut dgate_up, &mut ddown)?;
        let gradients = Gradients::new(&x, &mut dx, WeightPass::Now(&mut grads));
        let dlogits = layer.backward(&ctx, &mut comm, &router, &experts, &saved, gradients)?;
        layer.add_router_grads(&ctx, &x, &dlogits, &mut dgate)?;
        Ok(ctx.wait()?)
    })
}

/// Runs both steps in turns, and prints a row with the medians. Their first runs are not counted.
pub fn compare(
    name: &str,
    rounds: usize,
    mut steps: [&mut dyn FnMut() -> Result<()>; 2],
) -> Result<()> {
    let mut times = [const { Vec::new() }; 3];
    for _ in 0..=rounds {
        for (step, times) in steps.iter_mut().zip(&mut times) {
            times.push(1e3 * timed(step)?.0);
        }
        let [core, binding, ratios] = &mut times;
        ratios.push(binding[ratios.len()] / core[ratios.len()]);
    }
    if rounds > 0 {
        let [core, binding, ratio] = times.map(|times| median(times.into_iter().skip(1)));
        println!("| {name} | {core:.1} | {binding:.1} | {ratio:.2} |");
    }
    Ok(())
}

pub fn print_header(binding: &str) {
    println!("\nBeside the core. The target is at most {TARGET} times as long.\n");
    println!("| Case | Core, ms | In {binding}, ms | Times as long |\n|---|--:|--:|--:|");
}
