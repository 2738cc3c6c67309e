//! One MoE block of Granite's shape in candle, forward and backward: ours beside plain candle ops, and
//! beside the core.

#[path = "common/core_step.rs"]
mod core_step;
#[allow(dead_code, reason = "the other benchmarks use the rest")]
#[path = "common/measure.rs"]
mod measure;
#[path = "../tests/candle/plain.rs"]
mod plain;

use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Module, Tensor, Var};
use fused_moe::candle_0_11::{MoeLayer, RouterOptions, Weights, backward, context};
use fused_moe::layer::LayerConfig;
use fused_moe::shard::ExpertMap;
use fused_moe::{Float, bf16};
use measure::median;

const EXPERTS: usize = 32;
const TOPK: usize = 8;
const TARGET: f64 = 3.0;

fn noise(rng: &mut fastrand::Rng, shape: &[usize], scale: f32, device: &Device) -> Result<Var> {
    let values = (0..shape.iter().product()).map(|_| (rng.f32() - 0.5) * scale);
    Ok(Var::from_vec(values.collect(), shape, device)?)
}

fn layer([router, gate_up, down]: [&Var; 3]) -> Result<MoeLayer> {
    // candle keeps every activation too.
    let config =
        LayerConfig::new(router.dim(1)?, TOPK, ExpertMap::blocks(EXPERTS, 1)?).keep_activations();
    Ok(MoeLayer::new(
        config,
        Weights::new(router, gate_up, down),
        RouterOptions::softmax().normalized(),
    )?)
}

/// The loss is a plain sum, which the core's turn also takes of the tokens.
fn beside_the_core<T: Float>(dtype: DType, variables: [&Var; 4], rounds: usize) -> Result<()> {
    let [x, router, gate_up, down] =
        variables.map(|var| Var::from_tensor(&var.detach().to_dtype(dtype)?));
    let x = x?;
    let layer = layer([&router?, &gate_up?, &down?])?;
    let (tokens, hidden) = x.dims2()?;
    let sizes = [tokens, hidden, layer.weights().down.dim(2)?, EXPERTS, TOPK];
    let mut step = core_step::core_step::<T>(&context(x.device())?, sizes)?;
    let mut core = || {
        x.sum_all()?.backward()?;
        step()
    };
    let mut binding = || {
        backward(&layer.forward(&x)?.sum_all()?)?;
        Ok(x.device().synchronize()?)
    };
    core_step::compare(
        &format!("{tokens} tokens, {}", dtype.as_str()),
        rounds,
        [&mut core, &mut binding],
    )
}

fn main() -> Result<()> {
    // `cargo test` runs it without this flag: once, small and untimed.
    let is_timed = std::env::args().any(|argument| argument == "--bench");
    let (hidden, inner, sizes, rounds) =
        if is_timed { (1024, 512, &[128, 512, 2048][..], 5) } else { (32, 16, &[16][..], 0) };
    let (device, rng) = (Device::cuda_if_available(0)?, &mut fastrand::Rng::with_seed(1));
    let router = noise(rng, &[EXPERTS, hidden], 0.1, &device)?;
    let gate_up = noise(rng, &[EXPERTS, 2 * inner, hidden], 0.1, &device)?;
    let down = noise(rng, &[EXPERTS, hidden, inner], 0.1, &device)?;
    let plain = plain::PlainLayer::new(&router, &gate_up, &down, TOPK)?;
    let ours = layer([&router, &gate_up, &down])?;

    println!("{device:?}, f32. The target is {TARGET} times as fast.\n");
    println!("| Tokens | Plain candle, s | Ours, s | Times as fast | With `loss.backward()` |");
    println!("|--:|--:|--:|--:|--:|");
    for &tokens in sizes {
        let x = noise(rng, &[tokens, hidden], 2.0, &device)?;
        let step = |layer: &dyn Module, backward: fn(&Tensor) -> candle_core::Result<GradStore>| {
            let start = Instant::now();
            let gradients = backward(&layer.forward(&x)?.sqr()?.sum_all()?)?;
            device.synchronize().map(|()| (start.elapsed().as_secs_f64(), gradients))
        };
        let of_plain = |x: &Tensor| plain.forward(x);
        let ways = [
            (&of_plain as &dyn Module, Tensor::backward as fn(&_) -> _),
            (&ours, backward),
            (&ours, Tensor::backward),
        ];

        let (theirs, own) = (step(ways[0].0, ways[0].1)?.1, step(&ours, backward)?.1);
        for (weight, expected) in
            [&router, &gate_up, &down].into_iter().zip(plain.gradients(&theirs)?)
        {
            let norm = |tensor: Tensor| tensor.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>();
            let found = own.get(weight).expect("every variable has a gradient");
            let distance = norm((found - &expected)?)? / norm(expected)?;
            ensure!(distance < 1e-4, "a gradient of {:?} is off by {distance}", weight.shape());
        }
        drop((own, theirs));
        let round = || ways.iter().map(|&(layer, backward)| Ok(step(layer, backward)?.0)).collect();
        let times: Vec<Vec<f64>> = (0..rounds).map(|_| round()).collect::<Result<_>>()?;
        if is_timed {
            let of = |figure: fn(&Vec<f64>) -> f64| median(times.iter().map(figure));
            let (plain, ours) = (of(|t| t[0]), of(|t| t[1]));
            let (direct, through_candle) = (of(|t| t[0] / t[1]), of(|t| t[0] / t[2]));
            println!("| {tokens} | {plain:.3} | {ours:.3} | {direct:.2} | {through_candle:.2} |");
        }
    }

    core_step::print_header("candle");
    for &tokens in if is_timed { &[512, 2048, 8192][..] } else { sizes } {
        let x = noise(rng, &[tokens, hidden], 2.0, &device)?;
        let variables = [&x, &router, &gate_up, &down];
        beside_the_core::<f32>(DType::F32, variables, 2 * rounds)?;
        beside_the_core::<bf16>(DType::BF16, variables, 2 * rounds)?;
    }
    Ok(())
}
