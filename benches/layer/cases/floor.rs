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
    /// Read and written, in a second.
    pub copy_bytes: f64,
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
        let mut to = Matrix::zeros(ctx, from.shape())?;
        let copy = least_seconds(|| Ok(ctx.copy(&from, &mut to).and_then(|()| ctx.wait())?))?;
        Ok(Self { copy_bytes: (8 * from.rows() * from.cols()) as f64 / copy, f32_flop, bf16_flop })
    }

    /// In seconds, where the tokens have `chosen` experts between them.
    pub(super) fn floor(
        &self,
        shape: Shape,
        work: Work,
        weights: Weights,
        tokens: usize,
        chosen: usize,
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
        flop(shape, work, tokens) / peak + bytes / self.copy_bytes
    }
}

fn least_seconds(work: impl FnMut() -> Result<()>) -> Result<f64> {
    Ok(time_runs(1.0, work)?.into_iter().fold(f64::INFINITY, f64::min))
}

fn gemm_seconds<T: Real>(ctx: &Context, side: usize) -> Result<f64> {
    let x = seeded::<T>(ctx, [side, side], 1.0)?;
    let mut out = Matrix::<T>::zeros(ctx, x.shape())?;
    least_seconds(|| {
        ops::grouped_gemm(ctx, &x, &x, Groups::whole(side), &mut out, Default::default())?;
        Ok(ctx.wait()?)
    })
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [copy, f32_flop, bf16_flop] =
            [self.copy_bytes, self.f32_flop, self.bf16_flop].map(|x| x / 1e9);
        write!(
            f,
            "A copy moves {copy:.1} GB/s, and a GEMM does {f32_flop:.0} GFLOP/s in f32 and {bf16_flop:.0} in bf16"
        )
    }
}
