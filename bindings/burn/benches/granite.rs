//! One MoE block of Granite's shape on Flex, forward and backward: ours beside plain Burn ops, and
//! beside the core.

#[path = "../../../benches/common/core_step.rs"]
mod core_step;
#[allow(dead_code, reason = "the core's benchmarks use the rest")]
#[path = "../../../benches/common/measure.rs"]
mod measure;
#[path = "../tests/burn/plain.rs"]
mod plain;

use std::time::Instant;

use anyhow::{Result, ensure};
use burn::tensor::activation::softmax;
use burn::tensor::{Device, Distribution, Gradients, Tensor};
use fused_moe_burn::{MoeLayer, MoeLayerConfig};

use measure::median;
use plain::{Expert, run_experts};

const EXPERTS: usize = 32;
const TOPK: usize = 8;
const TARGET: f64 = 2.0;

/// Each matrix is a contiguous leaf of its own. Slices of one stack would each get a gradient of
/// the whole stack's size.
struct PlainLayer {
    router: Tensor<2>,
    experts: Vec<Expert>,
}

impl PlainLayer {
    fn copy_of(layer: &MoeLayer) -> Self {
        let device = layer.router.device();
        let leaf =
            |tensor: Tensor<2>| Tensor::from_data(tensor.into_data(), &device).require_grad();
        let stacks = [&layer.gate_up, &layer.down].map(|stack| stack.as_ref().unwrap().val());
        let expert = |at| {
            let [gate_up, down] =
                stacks.clone().map(|stack| stack.inner().narrow(0, at, 1).squeeze_dim(0));
            let Expert { gate, up, down } = Expert::new(gate_up, down);
            Expert { gate: leaf(gate), up: leaf(up), down: leaf(down) }
        };
        Self {
            router: leaf(layer.router.val().transpose()),
            experts: (0..EXPERTS).map(expert).collect(),
        }
    }

    fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        let logits = x.clone().matmul(self.router.clone());
        let (_, ids) = logits.clone().detach().topk_with_indices(TOPK, 1);
        let weights = softmax(logits.gather(1, ids.clone()), 1);
        run_experts(&self.experts, x, ids, weights)
    }
}

fn step(x: &Tensor<2>, forward: impl Fn(Tensor<2>) -> Tensor<2>) -> Gradients {
    forward(x.clone()).square().sum().backward()
}

fn seconds<R>(work: impl FnOnce() -> R) -> f64 {
    let start = Instant::now();
    drop(work());
    start.elapsed().as_secs_f64()
}

fn check(ours: &MoeLayer, plain: &PlainLayer, x: &Tensor<2>) -> Result<()> {
    let found = step(x, |x| ours.forward(x));
    let expected = step(x, |x| plain.forward(x));
    let of = |tensor: &Tensor<2>| {
        tensor.grad(&expected).unwrap_or_else(|| tensor.clone().inner().zeros_like())
    };
    let downs = plain.experts.iter().map(|expert| of(&expert.down).transpose());
    let down = ours.down.as_ref().unwrap().grad(&found).unwrap();
    for (name, found, expected) in [
        ("x", x.grad(&found).unwrap(), of(x)),
        ("router", ours.router.grad(&found).unwrap(), of(&plain.router).transpose()),
        ("down", down.flatten(0, 1), Tensor::cat(downs.collect(), 0)),
    ] {
        let norm = |tensor: Tensor<2>| tensor.square().sum().sqrt().into_scalar::<f32>();
        let distance = norm(found - expected.clone()) / norm(expected);
        ensure!(distance < 1e-5, "the gradient of {name} is off by {distance}");
    }
    Ok(())
}

fn main() -> Result<()> {
    // `cargo test` runs it without this flag: once, small and untimed.
    let is_timed = std::env::args().any(|argument| argument == "--bench");
    let device = Device::flex().autodiff();
    device.seed(1);
    let [hidden, inner] = if is_timed { [1024, 512] } else { [32, 16] };
    let ours = MoeLayerConfig::new(hidden, inner, EXPERTS, TOPK).init(&device);
    let plain = PlainLayer::copy_of(&ours);
    let tokens = |count| {
        Tensor::random([count, hidden], Distribution::Normal(0.0, 1.0), &device).require_grad()
    };
    check(&ours, &plain, &tokens(32))?;
    if !is_timed {
        return Ok(());
    }

    println!("Flex, f32, medians of 7 interleaved rounds. The target is {TARGET} times as fast.\n");
    println!("| Tokens | Plain Burn, ms | Ours, ms | Times as fast |\n|--:|--:|--:|--:|");
    for count in [128, 512, 2048] {
        let x = tokens(count);
        let round = |_| {
            [seconds(|| step(&x, |x| plain.forward(x))), seconds(|| step(&x, |x| ours.forward(x)))]
        };
        // The first warms up.
        let rounds = Vec::from_iter((0..8).map(round)).split_off(1);
        let theirs = 1e3 * median(rounds.iter().map(|times| times[0]));
        let own = 1e3 * median(rounds.iter().map(|times| times[1]));
        let ratio = median(rounds.iter().map(|times| times[0] / times[1]));
        println!("| {count} | {theirs:.0} | {own:.0} | {ratio:.2} |");
    }

    // The loss is a plain sum, which the core's turn also takes of the tokens.
    core_step::print_header("Burn");
    for count in [512, 2048, 8192] {
        let x = tokens(count);
        let sizes = [count, hidden, inner, EXPERTS, TOPK];
        let mut step = core_step::core_step::<f32>(&fused_moe::Context::cpu(), sizes)?;
        let mut core = || {
            drop(x.clone().sum().backward());
            step()
        };
        let mut binding = || {
            drop(ours.forward(x.clone()).sum().backward());
            Ok(())
        };
        core_step::compare(&format!("{count} tokens, f32"), 10, [&mut core, &mut binding])?;
    }
    Ok(())
}
