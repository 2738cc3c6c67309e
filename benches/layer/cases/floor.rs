//! The least time that a case can take: its FLOP at the measured peak, plus its bytes at a copy's speed.

use std::fmt;

use anyhow::Result;
use fused_moe::ops::{self, Groups};
use fused_moe::{Context, DType, Matrix, bf16};
use serde_json::json;

use super::ours::seeded;
use super::{LORA_RANK, Shape, Weights, Work, time_runs};
use crate::files::Real;
use crate::peer::Python;

pub struct Machine {
    /// What a copy reads and writes.
    buffers: [Matrix<f32>; 2],
    f32_flop: f64,
    bf16_flop: f64,
}

/// How many GEMMs the experts' weights, or the router's, take part in.
fn passes(work: Work) -> [usize; 2] {
    match work {
        Work::Forward => [1, 1],
        Work::Frozen | Work::Lora => [2, 3],
        Work::Train => [3, 3],
    }
}

pub(super) fn flop(shape: Shape, work: Work, tokens: usize) -> f64 {
    let Shape { hidden, inner, experts, topk, .. } = shape;
    let [of_experts, of_router] = passes(work);
    let adapter = if work == Work::Lora { 3 * LORA_RANK * (2 * hidden + 3 * inner) } else { 0 };
    let per_token =
        topk * (of_experts * 3 * hidden * inner + adapter) + of_router * experts * hidden;
    2.0 * tokens as f64 * per_token as f64
}

impl Machine {
    /// The peak is that of a square GEMM: ours, or PyTorch's if that is faster.
    pub fn measure(ctx: &Context, mut peer: Option<&mut Python>, timed: bool) -> Result<Self> {
        let side = if !timed {
            128
        } else if ctx.is_cuda() {
            8192
        } else {
            2048
        };
        let mut peak = |dtype: DType, ours: f64| {
            let request = json!({"case": format!("gemm {dtype}"), "sizes": [side], "tokens": []});
            let theirs = peer.as_mut().map(|peer| peer.ask::<[f64; 1]>(&request.to_string()));
            let best = theirs.transpose()?.map_or(ours, |[theirs]| ours.min(theirs));
            anyhow::Ok(2.0 * (side as f64).powi(3) / best)
        };
        let f32_flop = peak(DType::F32, gemm_seconds::<f32>(ctx, side)?)?;
        let bf16_flop = peak(DType::BF16, gemm_seconds::<bf16>(ctx, side)?)?;

        let from = seeded::<f32>(ctx, [if timed { 1 << 15 } else { 1 }, 4096], 1.0)?;
        let to = seeded::<f32>(ctx, from.shape(), 1.0)?;
        Ok(Self { buffers: [from, to], f32_flop, bf16_flop })
    }

    /// Does `work` between two copies, and also gives the bytes that the faster moves in a second. A
    /// shared machine's memory changes its speed within seconds.
    pub fn between_copies<R>(
        &mut self,
        ctx: &Context,
        work: impl FnOnce() -> Result<R>,
    ) -> Result<(R, f64)> {
        let [from, to] = &mut self.buffers;
        let bytes = (8 * from.rows() * from.cols()) as f64;
        let mut copy =
            || least_seconds(0.02, || Ok(ctx.copy(&*from, &mut *to).and_then(|()| ctx.wait())?));
        let before = copy()?;
        let result = work()?;
        Ok((result, bytes / before.min(copy()?)))
    }

    /// In seconds, where the tokens have `chosen` experts between them.
    pub(super) fn floor(
        &self,
        shape: Shape,
        work: Work,
        weights: Weights,
        tokens: usize,
        chosen: usize,
        copy_speed: f64,
    ) -> f64 {
        let weight_bytes = match weights {
            Weights::F32 => 4.0,
            Weights::Bf16 => 2.0,
            Weights::Fp8 => 1.0 + 4.0 / 128.0,
            Weights::Fp4 => 0.5 + 1.0 / 32.0,
        };
        let directions = if work == Work::Forward { 1.0 } else { 2.0 };
        // A gradient is f32, and is read and written.
        let per_weight = directions * weight_bytes + if work == Work::Train { 8.0 } else { 0.0 };
        let rows = (2 * tokens + shape.experts) * shape.hidden * weights.activations().size();
        let bytes = (chosen * 3 * shape.hidden * shape.inner) as f64 * per_weight
            + directions * rows as f64;
        let peak = if weights == Weights::F32 { self.f32_flop } else { self.bf16_flop };
        flop(shape, work, tokens) / peak + bytes / copy_speed
    }
}

fn least_seconds(span: f64, work: impl FnMut() -> Result<()>) -> Result<f64> {
    Ok(time_runs(span, work)?.into_iter().fold(f64::INFINITY, f64::min))
}

fn gemm_seconds<T: Real>(ctx: &Context, side: usize) -> Result<f64> {
    let x = seeded::<T>(ctx, [side, side], 1.0)?;
    let mut out = Matrix::<T>::zeros(ctx, x.shape())?;
    least_seconds(1.0, || {
        ops::grouped_gemm(ctx, &x, &x, Groups::whole(side), &mut out, Default::default())?;
        Ok(ctx.wait()?)
    })
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [f32_flop, bf16_flop] = [self.f32_flop, self.bf16_flop].map(|x| x / 1e9);
        write!(f, "A GEMM does {f32_flop:.0} GFLOP/s in f32 and {bf16_flop:.0} in bf16")
    }
}
