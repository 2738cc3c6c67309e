//! Runs ops in cudarc's own slices and on its stream, captures dispatch, the experts and combine in
//! one CUDA graph, and replays that with other routing. Each replay is compared with the CPU.

use std::process::ExitCode;

use anyhow::{Context as _, Result, ensure};
use cudarc::driver::CudaContext;
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use fused_moe::cudarc_0_19::{self, borrow, borrow_mut};
use fused_moe::ops::{self, Plan, PlanOptions, ZipOptions};
use fused_moe::{Context, Matrix, View, ViewMut};

const TOKENS: usize = 96;
const TOPK: usize = 2;
const EXPERTS: usize = 8;
const INNER: usize = 64;
/// A token holds a gate and an up half, so that SwiGLU can stand in for the experts.
const HIDDEN: usize = 2 * INNER;

/// The experts of a token. −1 is none.
type Routing = fn(i32) -> [i32; TOPK];

const ROUTINGS: [(&str, Routing); 4] = [
    ("even", |token| [token % 8, (token + 3) % 8]),
    ("all to two experts", |_| [5, 2]),
    ("half of the slots empty", |token| [-1, token % 3]),
    ("skewed", |token| [0, 1 + token * token % 7]),
];

/// The memory between dispatch and combine. A graph keeps its addresses, so it is made once, with
/// room for any routing.
struct Block {
    plan: Plan,
    inputs: Matrix<f32>,
    outputs: Matrix<f32>,
}

impl Block {
    fn new(ctx: &Context) -> Result<Self> {
        let no_experts = Matrix::from_slice(ctx, &[-1; TOKENS * TOPK], [TOKENS, TOPK])?;
        let plan = ops::plan(ctx, &no_experts, PlanOptions::new(EXPERTS).alignment(16))?;
        let rows = |cols| Matrix::zeros(ctx, [plan.capacity(), cols]);
        Ok(Self { inputs: rows(HIDDEN)?, outputs: rows(INNER)?, plan })
    }

    /// Neither allocates nor waits, and the number of rows never leaves the device.
    fn enqueue(
        &mut self,
        ctx: &Context,
        x: View<'_, f32>,
        ids: View<'_, i32>,
        weights: View<'_, f32>,
        y: ViewMut<'_, f32>,
    ) -> fused_moe::Result<()> {
        self.plan.update(ctx, ids)?;
        ops::unzip(ctx, x, &self.plan, &mut self.inputs)?;
        // Your own kernels go here. `Plan::offsets` tells them each expert's rows.
        let live_rows = ops::SwigluOptions::default().stop_at(&self.plan);
        ops::swiglu(ctx, &self.inputs, &mut self.outputs, live_rows)?;
        ops::zip(ctx, &self.outputs, &self.plan, y, ZipOptions::default().weights(weights))
    }
}

/// The same block on Rust's slices. It gives the output, and each row's token.
fn on_cpu(x: &[f32], ids: &[i32], weights: &[f32]) -> Result<(Vec<f32>, Vec<i32>)> {
    let cpu = Context::cpu();
    let mut y = vec![0.0; TOKENS * INNER];
    let ids = View::new(ids, [TOKENS, TOPK])?;
    let weights = View::new(weights, [TOKENS, TOPK])?;
    let x = View::new(x, [TOKENS, HIDDEN])?;
    let out = ViewMut::new(&mut y, [TOKENS, INNER])?;
    let mut block = Block::new(&cpu)?;
    block.enqueue(&cpu, x, ids, weights, out)?;
    Ok((y, row_tokens(&cpu, &block.plan)?))
}

fn row_tokens(ctx: &Context, plan: &Plan) -> fused_moe::Result<Vec<i32>> {
    plan.row_token().slice_rows(..plan.read_rows(ctx)?)?.to_vec(ctx)
}

/// Gives a line for each replay.
pub(crate) fn run() -> Result<Vec<String>> {
    // cudarc panics without a driver, so the crate looks for one first.
    Context::cuda_device_count().context("this example needs a GPU")?;
    let stream = CudaContext::new(0)?.new_stream()?;
    let mut x = stream.alloc_zeros::<f32>(TOKENS * HIDDEN)?;
    let mut ids = stream.alloc_zeros::<i32>(TOKENS * TOPK)?;
    let mut weights = stream.alloc_zeros::<f32>(TOKENS * TOPK)?;
    let mut y = stream.alloc_zeros::<f32>(TOKENS * INNER)?;

    let ctx = cudarc_0_19::context(stream.clone())?;
    let mut block = Block::new(&ctx)?;
    let graph = {
        // Borrowing waits for cudarc's events and the end of a borrow records them. Neither may
        // happen in the capture.
        let x = borrow(&ctx, &x, [TOKENS, HIDDEN])?;
        let ids = borrow(&ctx, &ids, [TOKENS, TOPK])?;
        let weights = borrow(&ctx, &weights, [TOKENS, TOPK])?;
        let mut y = borrow_mut(&ctx, &mut y, [TOKENS, INNER])?;

        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let enqueued = block.enqueue(&ctx, x.view(), ids.view(), weights.view(), y.view_mut());
        // A stream is unusable until its capture ends, so that comes before any return.
        let graph = stream.end_capture(CUgraphInstantiate_flags(0));
        enqueued?;
        graph?.context("the capture gave no graph")?
    };

    let mut lines = vec![format!("Captured plan, unzip, swiglu and zip on {}.", ctx.device_name())];
    for (step, (name, routing)) in ROUTINGS.into_iter().enumerate() {
        let values =
            |len| Vec::from_iter((step..step + len).map(|i| 0.25 + (i % 61) as f32 / 32.0));
        let new_x = values(TOKENS * HIDDEN);
        let new_weights = values(TOKENS * TOPK);
        let new_ids = Vec::from_iter((0..TOKENS as i32).flat_map(routing));
        stream.memcpy_htod(&new_x, &mut x)?;
        stream.memcpy_htod(&new_ids, &mut ids)?;
        stream.memcpy_htod(&new_weights, &mut weights)?;

        graph.launch()?;
        // A bad id in a replay becomes an error here.
        ctx.wait()?;

        let found = stream.clone_dtoh(&y)?;
        let rows = row_tokens(&ctx, &block.plan)?;
        let (wanted, wanted_rows) = on_cpu(&new_x, &new_ids, &new_weights)?;
        ensure!(rows == wanted_rows, "{name}: the rows are not those of the CPU");
        // Each device's SwiGLU is within 1e-5 of the exact value.
        let agree =
            found.iter().zip(wanted).all(|(gpu, cpu)| (gpu - cpu).abs() <= 2e-5 * cpu.abs());
        ensure!(agree, "{name}: the output is not that of the CPU");
        lines.push(format!("Replay {}, {name}: {} rows, as on the CPU.", step + 1, rows.len()));
    }
    Ok(lines)
}

pub(crate) fn main() -> ExitCode {
    match run() {
        Ok(lines) => {
            println!("{}", lines.join("\n"));
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::from(2)
        }
    }
}
