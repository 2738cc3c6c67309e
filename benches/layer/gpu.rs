//! The GPU's cases: layers of realistic sizes, on which each contender is checked and then timed.

use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use cudarc::driver::result::{device, mem_pool};
use cudarc::driver::sys::CUmemPool_attribute::{
    CU_MEMPOOL_ATTR_USED_MEM_CURRENT as USED, CU_MEMPOOL_ATTR_USED_MEM_HIGH as MOST_USED,
};
use fused_moe::{Context, DType, ErrorKind, GemmBackend, cudarc_0_19};

use crate::dense;
use crate::inputs::Inputs;
use crate::measure::{median, timed};
use crate::model::Model;
use crate::ours::{profile, with_step};
use crate::peer::{Implementation, PYTHON, Peer};
use crate::results::{Precision, Results};
use crate::table::{Contender, Figures, HEADER, Table, Target};

pub struct Shape {
    pub name: &'static str,
    tokens: usize,
    hidden: usize,
    inner: usize,
    experts: usize,
    topk: usize,
    targets: &'static [Target],
}

pub const SHAPES: [Shape; 3] = [
    Shape {
        name: "cuda/coarse",
        tokens: 32768,
        hidden: 4096,
        inner: 1024,
        experts: 64,
        topk: 4,
        targets: &[Target::Tflops(Contender::Bf16, 555.0), Target::Tflops(Contender::Fp8, 850.0)],
    },
    Shape {
        name: "cuda/fine",
        tokens: 24576,
        hidden: 1536,
        inner: 256,
        experts: 128,
        topk: 8,
        targets: &[Target::Tflops(Contender::Bf16, 385.0)],
    },
    Shape {
        name: "cuda/qwen3",
        tokens: 16384,
        hidden: 2048,
        inner: 768,
        experts: 128,
        topk: 8,
        targets: &[],
    },
];

/// The results have a billion values. Rows this far apart meet every tile, each time at another row.
const EVERY_NTH_ROW: usize = 61;
/// Long enough for the clocks to settle at the power limit.
const WARM_UP: Duration = Duration::from_millis(500);
const MEASURING: Duration = Duration::from_secs(1);
const FEWEST_STEPS: usize = 5;

/// Prints each row as soon as it is known. Gives the number of those that failed.
pub fn run(ctx: &Context, shape: &Shape, timed: bool) -> Result<usize> {
    let &Shape { name, tokens, hidden, inner, experts, topk, targets } = shape;
    let model = Model { hidden, inner, experts, topk, stored: None };
    let inputs = if timed {
        Inputs::new(model, tokens)?
    } else {
        let small =
            Model { hidden: 128, inner: 128, experts: experts / 16, topk: topk / 2, ..model };
        Inputs::new(small, 24)?
    };
    let mode = if timed { "" } else { ", not timed" };
    let backend = ctx.gemm_backend().expect("it is a GPU");
    println!("\n{name} on {}, ours by {backend:?}: {inputs}{mode}", ctx.device_name());
    println!("\n{HEADER}");

    let every_nth_row = if timed { EVERY_NTH_ROW } else { 3 };
    let mut bench = Bench { inputs: &inputs, timed, every_nth_row, reference: None, notes: vec![] };
    let mut table = Table::new(inputs.flop());
    let mut failures = 0;
    for contender in Contender::ALL {
        let name = contender.name();
        match bench.measure(contender) {
            Ok(Some(figures)) => println!("{}", table.push(contender, figures)),
            Ok(None) => println!("| {name:<24} | not run: {PYTHON} is not set"),
            Err(error) if contender.is_baseline() && is_unavailable(&error) => {
                println!("| {name:<24} | not run: {error:#}");
            }
            Err(error) => {
                failures += 1;
                println!("| {name:<24} | FAILED: {error:#}");
            }
        }
    }
    println!("\n{}", bench.notes.join("\n"));
    println!("\nThe targets for an H100:\n{}", table.standing(targets).join("\n"));
    Ok(failures)
}

fn is_unavailable(error: &anyhow::Error) -> bool {
    error.downcast_ref().map(fused_moe::Error::kind) == Some(ErrorKind::Unavailable)
}

struct Bench<'a> {
    inputs: &'a Inputs,
    timed: bool,
    every_nth_row: usize,
    /// The results in f32.
    reference: Option<Results>,
    notes: Vec<String>,
}

impl Bench<'_> {
    /// Each contender has a context of its own, and gives its memory back before the next begins.
    fn measure(&mut self, contender: Contender) -> Result<Option<Figures>> {
        let precision = match contender {
            Contender::Dense => return self.dense().map(Some),
            Contender::Transformers => return self.transformers(),
            Contender::CublasBf16 | Contender::Bf16 => Precision::Bf16,
            Contender::CublasFp8 | Contender::Fp8 => Precision::Fp8,
            Contender::CublasLtFp8 => Precision::Fp8ByCublasLt,
        };
        self.layer(contender, precision).map(Some)
    }

    fn dense(&self) -> Result<Figures> {
        dense::with_gemm(&Context::cuda(0)?, self.inputs, |gemm| {
            gemm()?;
            let seconds = self.median_seconds(|| Ok(timed(&mut *gemm)?.0))?;
            Ok(Figures { seconds, ..Figures::default() })
        })
    }

    /// Its bf16 results are not compared: it rounds the logits, and so routes some tokens elsewhere.
    fn transformers(&mut self) -> Result<Option<Figures>> {
        let Some(mut peer) = Peer::start(&Context::cuda(0)?, self.inputs)? else { return Ok(None) };
        self.reference = Some(peer.reference(self.inputs.tokens, self.every_nth_row)?);
        self.notes.push(format!("Errors are against the f32 results of {}.", peer.versions()?));

        let mut step = || peer.step(Implementation::GroupedMm, DType::BF16, self.inputs.tokens);
        step()?;
        let seconds = self.median_seconds(step)?;
        Ok(Some(Figures { seconds, peak_bytes: peer.peak_bytes()?, error: None }))
    }

    fn layer(&mut self, contender: Contender, precision: Precision) -> Result<Figures> {
        let tokens = self.inputs.tokens;
        let ctx = Context::cuda(0)?;
        if contender.is_baseline() {
            ctx.set_gemm_backend(GemmBackend::Cublas)?;
        }
        if self.reference.is_none() {
            let exact = with_step(&ctx, self.inputs, Precision::F32, |step| {
                step.run(tokens).and_then(|()| step.results(self.every_nth_row))
            });
            self.reference = Some(exact.context("the reference in f32 failed")?);
            self.notes.push("Errors are against our f32 results.".to_owned());
        }
        with_step(&ctx, self.inputs, precision, |step| {
            let peak_bytes = peak_bytes(&ctx, || step.run(tokens))?;
            let reference = self.reference.as_ref().expect("it was made above");
            let error = step.results(self.every_nth_row)?.error(reference, precision)?;
            let seconds = self.median_seconds(|| Ok(timed(|| step.run(tokens))?.0))?;
            if self.timed {
                let ops = profile(&ctx, step, tokens);
                let ops = ops.unwrap_or_else(|error| format!("no profile: {error:#}"));
                self.notes.push(format!("{}: {ops}", contender.name()));
            }
            Ok(Figures { seconds, peak_bytes: Some(peak_bytes), error: Some(error) })
        })
    }

    /// `step` gives its own seconds.
    fn median_seconds(&self, mut step: impl FnMut() -> Result<f64>) -> Result<Option<f64>> {
        if !self.timed {
            return Ok(None);
        }
        let mut repeat = |duration| {
            let start = Instant::now();
            let mut times = Vec::new();
            while times.len() < FEWEST_STEPS || start.elapsed() < duration {
                times.push(step()?);
            }
            anyhow::Ok(times)
        };
        repeat(WARM_UP)?;
        Ok(Some(median(repeat(MEASURING)?.into_iter())))
    }
}

/// The most that the GPU's memory pool lends during `work`, beyond what stays in use after it.
fn peak_bytes(ctx: &Context, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let gpu = cudarc_0_19::stream(ctx)?.context().cu_device();
    // SAFETY: the driver has given this device to the context.
    let pool = unsafe { device::get_mem_pool(gpu) }?;
    let read = |attribute| {
        let mut bytes = 0u64;
        // SAFETY: the pool is alive, and both attributes are `u64`s.
        unsafe { mem_pool::get_attribute(pool, attribute, (&raw mut bytes).cast()) }.map(|()| bytes)
    };
    ctx.release_scratch();
    let mut zero = 0u64;
    // SAFETY: as above.
    unsafe { mem_pool::set_attribute(pool, MOST_USED, (&raw mut zero).cast()) }?;
    work()?;
    let most = read(MOST_USED)?;
    ctx.release_scratch();
    Ok(most.saturating_sub(read(USED)?) as f64)
}
