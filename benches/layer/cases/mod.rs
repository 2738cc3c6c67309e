//! The layer as users call it, at sizes and in shapes that nothing was tuned for. Each case stands
//! beside transformers, and beside its floor.

mod floor;
mod ours;
pub mod trainer;

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use fused_moe::{Context, DType, bf16};
use serde_json::json;

use crate::measure::median;
use crate::peer::{PYTHON, Python};
use floor::Machine;
use ours::Layer;

#[derive(Clone, Copy)]
struct Shape {
    name: &'static str,
    hidden: usize,
    inner: usize,
    experts: usize,
    topk: usize,
}

const SHAPES: [Shape; 4] = [
    Shape { name: "granite", hidden: 1024, inner: 512, experts: 32, topk: 8 },
    Shape { name: "gpt-oss", hidden: 2880, inner: 2880, experts: 32, topk: 4 },
    Shape { name: "qwen3-next", hidden: 2048, inner: 512, experts: 512, topk: 10 },
    Shape { name: "mixtral", hidden: 4096, inner: 14336, experts: 8, topk: 2 },
];
const SMALL: Shape = Shape { name: "small", hidden: 128, inner: 128, experts: 4, topk: 2 };
const TOKENS: [usize; 4] = [1, 16, 512, 8192];
const LORA_RANK: usize = 8;
/// A CPU takes no case of more FLOP than this.
const MOST_CPU_FLOP: f64 = 2e12;

#[derive(Clone, Copy, PartialEq)]
enum Work {
    Forward,
    /// Both passes, with gradients for the tokens and the router, but not for the experts.
    Frozen,
    Lora,
    Train,
}

#[derive(Clone, Copy, PartialEq)]
enum Weights {
    F32,
    Bf16,
    /// Frozen in block FP8, beside bf16 activations.
    Fp8,
    /// The same in MXFP4.
    Fp4,
}

const CASES: [(&str, Work, Weights); 8] = [
    ("forward bf16", Work::Forward, Weights::Bf16),
    ("forward fp8", Work::Forward, Weights::Fp8),
    ("forward fp4", Work::Forward, Weights::Fp4),
    ("frozen bf16", Work::Frozen, Weights::Bf16),
    ("lora bf16", Work::Lora, Weights::Bf16),
    ("lora fp4", Work::Lora, Weights::Fp4),
    ("train bf16", Work::Train, Weights::Bf16),
    ("train f32", Work::Train, Weights::F32),
];

impl Weights {
    fn activations(self) -> DType {
        if self == Self::F32 { DType::F32 } else { DType::BF16 }
    }
}

/// The seconds of each run of `work`, over about `span` seconds. A long first run is the only one.
fn time_runs(span: f64, mut work: impl FnMut() -> Result<()>) -> Result<Vec<f64>> {
    let mut once = || {
        let start = Instant::now();
        work().map(|()| start.elapsed().as_secs_f64())
    };
    let first = once()?;
    if first > 4.0 {
        return Ok(vec![first]);
    }
    (0..((span / first) as usize).clamp(1, 500)).map(|_| once()).collect()
}

/// For each number of tokens: our seconds, and those of the floor.
fn measure<T: crate::files::Real>(
    ctx: &Context,
    machine: &mut Machine,
    shape: Shape,
    (work, weights): (Work, Weights),
    all_tokens: &[usize],
) -> Result<Vec<[f64; 2]>> {
    let mut layer = Layer::<T>::new(ctx, shape, work, weights, all_tokens[all_tokens.len() - 1])?;
    let case = |&tokens: &usize| {
        let (times, copy_speed) =
            machine.between_copies(ctx, || time_runs(0.3, || layer.run(tokens)))?;
        let chosen = layer.chosen_experts(tokens)?;
        Ok([
            median(times.into_iter()),
            machine.floor(shape, work, weights, tokens, chosen, copy_speed),
        ])
    };
    all_tokens.iter().map(case).collect()
}

/// The device that a filter begins with.
fn open(filter: &str) -> Result<Context> {
    Ok(if filter.starts_with("cuda") { Context::cuda(0)? } else { Context::cpu() })
}

/// Times the cases whose names have `filter` in them, and writes them to `json` if there is one.
/// Untimed, each runs once and small.
pub fn run(filter: &str, json: Option<&Path>, timed: bool) -> Result<()> {
    let ctx = open(filter)?;
    let device = if ctx.is_cuda() { "cuda" } else { "cpu" };
    let threads = rayon::current_num_threads().to_string();
    let mut peer = Python::start(&ctx, include_str!("block_peer.py"), [threads])?;
    let mut machine = Machine::measure(&ctx, peer.as_mut(), timed)?;
    println!(
        "\nThe layer's cases on {}{}",
        ctx.device_name(),
        if timed { "" } else { ", not timed" }
    );
    if timed {
        println!(
            "{machine}{}\n",
            if peer.is_none() { format!("; {PYTHON} is not set") } else { String::new() }
        );
        println!(
            "| Case | Tokens | ms | transformers, ms | Times as fast | Floor, ms | Over the floor |"
        );
        println!("|---|--:|--:|--:|--:|--:|--:|");
    }

    let mut rows = Vec::new();
    for &shape in if timed { &SHAPES[..] } else { &[SMALL] } {
        for (name, work, weights) in CASES {
            let case = format!("{device}/cases/{}/{name}", shape.name);
            // In f32 the larger shapes and their gradients would take over 12 GiB.
            let is_too_large = weights == Weights::F32 && shape.experts * shape.inner > 1 << 14;
            if !case.contains(filter) || is_too_large {
                continue;
            }
            let fits = |&tokens: &usize| {
                ctx.is_cuda() || floor::flop(shape, work, tokens) <= MOST_CPU_FLOP
            };
            let all_tokens =
                Vec::from_iter(TOKENS.into_iter().take(if timed { 4 } else { 1 }).filter(fits));
            let ours = match weights {
                Weights::F32 => {
                    measure::<f32>(&ctx, &mut machine, shape, (work, weights), &all_tokens)
                }
                _ => measure::<bf16>(&ctx, &mut machine, shape, (work, weights), &all_tokens),
            };
            ctx.release_scratch();
            let theirs = match &mut peer {
                Some(peer) if matches!(weights, Weights::F32 | Weights::Bf16) => {
                    let Shape { hidden, inner, experts, topk, .. } = shape;
                    let sizes = [hidden, inner, experts, topk, LORA_RANK];
                    let request = json!({"case": name, "sizes": sizes, "tokens": all_tokens});
                    peer.ask::<Vec<Option<f64>>>(&request.to_string())?
                }
                _ => vec![None; all_tokens.len()],
            };
            for ((tokens, [ours, floor]), theirs) in all_tokens.into_iter().zip(ours?).zip(theirs) {
                let [ms, floor_ms] = [ours, floor].map(|seconds| 1e3 * seconds);
                let peer_ms = theirs.map(|seconds| 1e3 * seconds);
                let beside = peer_ms
                    .map_or(" | ".to_owned(), |peer| format!("{peer:.3} | {:.2}", peer / ms));
                if timed {
                    println!(
                        "| {case} | {tokens} | {ms:.3} | {beside} | {floor_ms:.3} | {:.2} |",
                        ms / floor_ms
                    );
                }
                rows.push(json!({"case": case, "tokens": tokens, "ms": ms, "peer_ms": peer_ms, "floor_ms": floor_ms}));
            }
        }
    }
    ensure!(!rows.is_empty(), "no case has {filter:?} in its name");
    println!("Ran {} cases.", rows.len());
    let Some(path) = json.filter(|_| timed) else { return Ok(()) };
    Ok(std::fs::write(path, serde_json::to_string_pretty(&rows)? + "\n")?)
}
