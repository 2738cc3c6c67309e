//! The CPU's case: one Granite layer, which takes turns with transformers.

use anyhow::Result;
use fused_moe::{Context, DType};

use crate::inputs::Inputs;
use crate::measure::{median, timed};
use crate::model::Model;
use crate::ours::{Step, profile, with_step};
use crate::peer::{Implementation, PYTHON, Peer};
use crate::results::{Precision, Results};
use crate::{CPU_CASE, setting};

const ROUNDS: usize = 5;

pub fn run(timed: bool) -> Result<()> {
    let small = Model { hidden: 48, inner: 16, experts: 4, topk: 2, ..Model::seeded() };
    let inputs = match setting("FUSED_MOE_MODEL") {
        _ if !timed => Inputs::new(small, 24)?,
        Some(folder) => Inputs::new(Model::granite(folder.as_ref(), 12)?, 2048)?,
        None => Inputs::new(Model::seeded(), 2048)?,
    };
    let weights = if inputs.model.stored.is_none() { "seeded weights" } else { "layer 12" };
    let threads = rayon::current_num_threads();
    let ctx = Context::cpu();
    println!("\n{CPU_CASE} on {}, {threads} threads: {inputs}, {weights}", ctx.device_name());
    let peer = Peer::start(&ctx, &inputs)?;
    if peer.is_none() {
        println!("  set {PYTHON} to compare with transformers");
    }
    let mut bench = Bench { ctx: &ctx, peer, tokens: inputs.tokens, timed };

    let exact = with_step(&ctx, &inputs, Precision::F32, |step| {
        bench.race(step, DType::F32, inputs.tokens)?;
        bench.alone(step, DType::F32)
    })?;
    let (whose, reference) = match &mut bench.peer {
        Some(peer) => {
            let theirs = peer.reference(inputs.tokens, 1)?;
            println!("    {:.1e} from transformers' f32", exact.error(&theirs, Precision::F32)?);
            ("transformers'", theirs)
        }
        None => ("our", exact),
    };
    let rounded = with_step(&ctx, &inputs, Precision::Bf16, |step| {
        if let Some(peer) = &mut bench.peer {
            let tokens = affordable_in_bf16(peer, inputs.tokens)?;
            bench.race(step, DType::BF16, tokens)?;
        }
        bench.alone(step, DType::BF16)
    })?;
    println!("    {:.1e} from {whose} f32", rounded.error(&reference, Precision::Bf16)?);
    Ok(())
}

struct Bench<'a> {
    ctx: &'a Context,
    peer: Option<Peer>,
    tokens: usize,
    timed: bool,
}

impl Bench<'_> {
    /// Takes turns with the peer, if there is one.
    fn race(&mut self, step: &mut dyn Step, dtype: DType, tokens: usize) -> Result<()> {
        let Some(peer) = &mut self.peer else { return Ok(()) };
        let implementation = fastest(peer, dtype, tokens)?;
        if !self.timed {
            return Ok(());
        }
        seconds(step, tokens)?;
        let round = |_| Ok([seconds(step, tokens)?, peer.step(implementation, dtype, tokens)?]);
        let pairs = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
        let [ours, theirs] = [0, 1].map(|i| 1e3 * median(pairs.iter().map(|pair| pair[i])));
        let ratio = median(pairs.iter().map(|[ours, theirs]| theirs / ours));
        println!(
            "  {dtype}, {tokens} tokens: {ours:.1} ms; transformers ({implementation}): \
             {theirs:.1} ms; {ratio:.2} times as fast"
        );
        Ok(())
    }

    /// Runs all tokens, and says where the time goes.
    fn alone(&self, step: &mut dyn Step, dtype: DType) -> Result<Results> {
        seconds(step, self.tokens)?;
        let results = step.results(1)?;
        if !self.timed {
            println!("  {dtype}: ran, not timed");
            return Ok(results);
        }
        let times = (0..3).map(|_| seconds(step, self.tokens)).collect::<Result<Vec<_>>>()?;
        let total = 1e3 * median(times.into_iter());
        println!("  {dtype}, {} tokens, by itself: {total:.1} ms", self.tokens);
        println!("    {}", profile(self.ctx, step, self.tokens)?);
        Ok(results)
    }
}

/// The layer adds to its gradients where PyTorch makes new ones, so clearing them counts.
fn seconds(step: &mut dyn Step, tokens: usize) -> Result<f64> {
    Ok(timed(|| step.clear_gradients().and_then(|()| step.run(tokens)))?.0)
}

/// The implementation that a trial finds fastest.
fn fastest(peer: &mut Peer, dtype: DType, tokens: usize) -> Result<Implementation> {
    let mut best = (f64::INFINITY, Implementation::Eager);
    for implementation in [Implementation::GroupedMm, Implementation::Eager] {
        let mut seconds = peer.step(implementation, dtype, tokens)?;
        // A short first call may be mostly the cost of starting.
        if seconds < 2.0 {
            seconds = peer.step(implementation, dtype, tokens)?;
        }
        best = if seconds < best.0 { (seconds, implementation) } else { best };
    }
    Ok(best.1)
}

/// The most tokens, by halving `tokens`, that bf16 gets through in a few seconds. On a CPU without
/// bf16 instructions, PyTorch takes about a minute for all.
fn affordable_in_bf16(peer: &mut Peer, tokens: usize) -> Result<usize> {
    let mut seconds = |tokens| peer.step(Implementation::GroupedMm, DType::BF16, tokens);
    let mut tried = tokens.div_ceil(64);
    seconds(tried)?;
    while tried < tokens && seconds(tried)? < 1.5 {
        tried *= 2;
    }
    Ok(tried.min(tokens))
}
