//! One small call of each op.

use fused_moe::comm::ThreadComm;
use fused_moe::layer::{LayerConfig, MoeLayer, SwigluExperts};
use fused_moe::ops::{
    self, AdamwOptions, AdamwState, AuxLossOptions, BiasOptions, DgradOptions, DistinctIndices,
    DropOptions, GemmOptions, GradientNorm, ProbsMove, RmsNormOptions, RouterOptions, Scope, Score,
    SwigluGrads, SwigluOptions, WgradOptions, ZLossOptions, ZipGrads, ZipOptions,
};
use fused_moe::shard::ExpertMap;
use fused_moe::{Block, Float, Matrix, Recipe, Result, Scheme, bf16};

use super::inputs::{
    COUNTS, DENSE, EXPERTS, HIDDEN, INNER, Inputs, NARROW, Number, SLOTS, TOKENS, TOPK, WEIGHTS,
    WIDE,
};

/// All outputs of a call, end to end.
pub type Found = Result<Vec<f32>>;

pub struct Check {
    pub name: &'static str,
    /// How far two devices may differ, as a share of the largest value. Without it, not in a bit.
    pub tolerance: Option<f32>,
    pub run: fn(&Inputs<'_>) -> Found,
}

const fn exact(name: &'static str, run: fn(&Inputs<'_>) -> Found) -> Check {
    Check { name, tolerance: None, run }
}

const fn near(name: &'static str, tolerance: f32, run: fn(&Inputs<'_>) -> Found) -> Check {
    Check { name, tolerance: Some(tolerance), run }
}

pub const CHECKS: &[Check] = &[
    exact("router", |i| {
        let mut ids = i.zeros(SLOTS)?;
        let mut weights = i.zeros(SLOTS)?;
        ops::router(i.ctx, &i.logits, &mut ids, &mut weights, router())?;
        Ok([i.read(&ids)?, i.read(&weights)?].concat())
    }),
    exact("router_bwd", |i| {
        i.output(DENSE, |out| ops::router_bwd(i.ctx, &i.logits, &i.ids, &i.weights, out, router()))
    }),
    exact("router_replay", |i| {
        let mut ids = i.zeros(SLOTS)?;
        let mut weights = i.zeros(SLOTS)?;
        ops::router_replay(i.ctx, &i.logits, &i.ids, &mut ids, &mut weights, router())?;
        Ok([i.read(&ids)?, i.read(&weights)?].concat())
    }),
    exact("router_by_token", |i| {
        let token_ids = Vec::from_iter((0..TOKENS as i64).map(|t| t * t % 37));
        let token_ids = Matrix::from_slice(i.ctx, &token_ids, [TOKENS, 1])?;
        let mut ids = i.zeros(SLOTS)?;
        let mut weights = i.zeros(SLOTS)?;
        ops::router_by_token(
            i.ctx,
            &i.logits,
            &i.ids,
            &token_ids,
            &mut ids,
            &mut weights,
            router(),
        )?;
        Ok([i.read(&ids)?, i.read(&weights)?].concat())
    }),
    near("rms_norm", 2e-5, |i| {
        let x = i.draw(1, WIDE, f32::from)?;
        let weight = i.draw(4, [HIDDEN, 1], f32::from)?;
        i.output(WIDE, |out| ops::rms_norm(i.ctx, &x, &weight, out, RmsNormOptions::new(1e-6)))
    }),
    near("rms_norm_bwd", 2e-5, |i| {
        let x = i.draw(1, WIDE, f32::from)?;
        let weight = i.draw(4, [HIDDEN, 1], f32::from)?;
        let dout = i.draw(5, WIDE, f32::from)?;
        let mut dx = i.zeros(WIDE)?;
        let mut dweight = i.zeros([HIDDEN, 1])?;
        let options = RmsNormOptions::new(1e-6);
        ops::rms_norm_bwd(
            i.ctx,
            &x,
            &weight,
            &dout,
            Some(dx.view_mut()),
            Some(dweight.view_mut()),
            options,
        )?;
        Ok([i.read(&dx)?, i.read(&dweight)?].concat())
    }),
    exact("count_experts", |i| {
        i.output([5, EXPERTS], |out| ops::count_experts(i.ctx, &i.ids, out, Scope::Sequence(8)))
    }),
    exact("update_bias", |i| {
        i.output([EXPERTS, 1], |bias| ops::update_bias(i.ctx, &i.column(COUNTS)?, bias, 0.1))
    }),
    exact("drop_over_capacity", |i| {
        let Inputs { mut ids, mut weights, .. } = Inputs::new(i.ctx)?;
        let options = DropOptions::by_weight(0.8);
        ops::drop_over_capacity(i.ctx, &i.plan()?.0, &mut ids, &mut weights, options)?;
        Ok([i.read(&ids)?, i.read(&weights)?].concat())
    }),
    exact("aux_loss", |i| {
        i.output([1, 1], |out| ops::aux_loss(i.ctx, &i.logits, &i.column(COUNTS)?, out, aux()))
    }),
    exact("aux_loss_bwd", |i| {
        i.output(DENSE, |out| ops::aux_loss_bwd(i.ctx, &i.logits, &i.column(COUNTS)?, out, aux()))
    }),
    exact("z_loss", |i| {
        i.output([1, 1], |out| ops::z_loss(i.ctx, &i.logits, out, ZLossOptions::new(0.1)))
    }),
    exact("z_loss_bwd", |i| {
        i.output(DENSE, |out| ops::z_loss_bwd(i.ctx, &i.logits, out, ZLossOptions::new(0.1)))
    }),
    exact("token_ranks", |i| {
        let mut in_rank = i.zeros([TOKENS, 3])?;
        let mut counts = i.zeros([3, 1])?;
        let ranks = i.column([0, 1, 2, 0, 1, 2, 0, 1])?;
        ops::token_ranks(i.ctx, &i.ids, &ranks, &mut in_rank, &mut counts)?;
        Ok([i.read(&in_rank)?, i.read(&counts)?].concat())
    }),
    exact("map_experts", |i| {
        let table = i.column([1, -1, 0, 0, 2, -1, 3, 3])?;
        i.output(SLOTS, |out| ops::map_experts(i.ctx, &i.ids, &table, out))
    }),
    exact("plan", |i| {
        let (plan, rows) = i.plan()?;
        let [tokens, experts] = [plan.row_token(), plan.row_expert()].map(|t| t.slice_rows(..rows));
        let tables = [plan.counts(), plan.offsets(), plan.slot_row(), tokens?, experts?];
        Ok(tables.into_iter().map(|table| i.read(table)).collect::<Result<Vec<_>>>()?.concat())
    }),
    exact("unzip", |i| {
        let (plan, rows) = i.plan()?;
        i.output::<bf16>([rows, HIDDEN], |out| ops::unzip(i.ctx, &i.x, &plan, out))
    }),
    exact("unzip_bwd", |i| {
        let (plan, rows) = i.plan()?;
        let dout = i.draw(4, [rows, HIDDEN], bf16::from_f32)?;
        i.output::<bf16>(WIDE, |dx| ops::unzip_bwd(i.ctx, &dout, &plan, dx))
    }),
    exact("zip", |i| {
        let (plan, rows) = i.plan()?;
        let y = i.draw(4, [rows, HIDDEN], bf16::from_f32)?;
        let options = ZipOptions::default().weights(&i.weights);
        i.output::<bf16>(WIDE, |out| ops::zip(i.ctx, &y, &plan, out, options))
    }),
    // Its sums have no fixed order, but these are exact.
    exact("zip_bwd", |i| {
        let (plan, rows) = i.plan()?;
        let y = i.draw(4, [rows, HIDDEN], bf16::from_f32)?;
        let mut dy = i.zeros([rows, HIDDEN])?;
        let mut dweights = i.zeros(SLOTS)?;
        let grads = ZipGrads::new(&mut dy).dweights(&mut dweights, &y);
        ops::zip_bwd(i.ctx, &i.x, &plan, grads, ZipOptions::default().weights(&i.weights))?;
        Ok([i.read(&dy)?, i.read(&dweights)?].concat())
    }),
    exact("move_probs", |i| {
        let (plan, rows) = i.plan()?;
        let direction = ProbsMove::SlotsToRows(&plan, i.weights.view());
        i.output([rows, 1], |out| ops::move_probs(i.ctx, direction, out))
    }),
    exact("multihot", |i| i.output(DENSE, |out| ops::multihot(i.ctx, &i.ids, out))),
    exact("rowmap", |i| i.output(DENSE, |out| ops::rowmap(i.ctx, &i.plan()?.0, out))),
    exact("tokens_zip_unique_add_subbatch", |i| {
        let index = DistinctIndices::new(i.ctx, &i.column([39, 0, -1, 7, 24, 25, 3, 30])?, TOKENS)?;
        let mut acc = i.draw(4, WIDE, f32::from)?;
        let (first, second) = acc.view_mut().split_rows(25)?;
        ops::tokens_zip_unique_add_subbatch(i.ctx, [first, second], &index, &i.x)?;
        i.read(&acc)
    }),
    exact("merge_subbatch_cast", |i| {
        let chunk = |seed, rows| i.draw(seed, [rows, HIDDEN], |value| value * 1.7);
        let chunks = [chunk(4, 25)?, chunk(5, TOKENS - 25)?];
        i.output::<bf16>(WIDE, |out| ops::merge_subbatch_cast(i.ctx, &chunks, out))
    }),
    exact("cast", |i| i.output::<bf16>(DENSE, |out| ops::cast(i.ctx, &i.logits, out))),
    near("swiglu", 2e-5, |i| {
        i.output::<f32>(NARROW, |out| ops::swiglu(i.ctx, &i.x, out, SwigluOptions::default()))
    }),
    near("swiglu_bwd", 2e-5, |i| {
        let x = i.draw(1, WIDE, f32::from)?;
        let dy = i.draw(4, NARROW, f32::from)?;
        let options = SwigluOptions::default();
        i.output(WIDE, |dx| ops::swiglu_bwd(i.ctx, &x, &dy, SwigluGrads::new(dx), options))
    }),
    near("swiglu_bwd_in_place", 2e-5, |i| {
        let mut x = i.draw(1, WIDE, f32::from)?;
        let mut dy = i.draw(4, NARROW, f32::from)?;
        ops::swiglu_bwd_in_place(i.ctx, &mut x, &mut dy, None, SwigluOptions::default())?;
        i.read(&x)
    }),
    exact("quantize", |i| {
        let mut out = i.fp8_rows(WIDE)?;
        ops::quantize(i.ctx, &i.x, &mut out, Default::default())?;
        i.read_fp8(&out)
    }),
    exact("quantize_stack", |i| {
        let other = i.draw(4, WIDE, bf16::from_f32)?;
        let scheme = Scheme::new(Block::B128x128, Recipe::Paddle).stacked(2);
        let mut out = i.fp8([2 * TOKENS, HIDDEN], scheme)?;
        ops::quantize_stack(i.ctx, [&i.x, &other], &mut out, Default::default())?;
        i.read_fp8(&out)
    }),
    exact("quantize_both", |i| {
        let mut out = i.fp8_rows(WIDE)?;
        let mut transposed = i.fp8_rows([HIDDEN, TOKENS])?;
        ops::quantize_both(i.ctx, &i.x, &mut out, &mut transposed, Default::default())?;
        Ok([i.read_fp8(&out)?, i.read_fp8(&transposed)?].concat())
    }),
    exact("quantize_unzip", |i| {
        let (plan, rows) = i.plan()?;
        let mut out = i.fp8_rows([rows, HIDDEN])?;
        ops::quantize_unzip(i.ctx, &i.x, &plan, &mut out)?;
        i.read_fp8(&out)
    }),
    exact("dequantize", |i| {
        let mut codes = i.fp8_rows(WIDE)?;
        ops::quantize(i.ctx, &i.x, &mut codes, Default::default())?;
        i.output::<f32>(WIDE, |out| ops::dequantize(i.ctx, &codes, out, Default::default()))
    }),
    exact("GradientNorm", |i| Ok(vec![norm(i)?.read(i.ctx)?])),
    exact("adamw", |i| {
        let mut first = i.draw(4, DENSE, f32::from)?;
        let mut second = i.draw(5, DENSE, f32::abs)?;
        let mut master = i.draw(6, DENSE, f32::from)?;
        let mut weight = i.zeros::<bf16>(DENSE)?;
        let powers = Matrix::from_slice(i.ctx, &[0.9, 0.999], [1, 2])?;
        let state = AdamwState::new(&mut first, &mut second, &powers).master(&mut master);
        ops::adamw(i.ctx, &i.logits, &mut weight, state, Some(&norm(i)?), AdamwOptions::default())?;
        Ok([i.read(&first)?, i.read(&second)?, i.read(&master)?, i.read(&weight)?].concat())
    }),
    exact("advance_betas", |i| {
        let mut powers = Matrix::from_slice(i.ctx, &[0.81, 0.998], [1, 2])?;
        ops::advance_betas(i.ctx, &mut powers, None, AdamwOptions::default())?;
        i.read(&powers)
    }),
    near("grouped_gemm", 2e-5, |i| {
        let (plan, rows) = i.unpadded_plan()?;
        let weights = i.draw(5, WEIGHTS, bf16::from_f32)?;
        i.output::<f32>([rows, INNER], |out| {
            ops::grouped_gemm(i.ctx, &i.x, &weights, &plan, out, GemmOptions::default().gather())
        })
    }),
    near("grouped_gemm_dgrad", 2e-5, |i| {
        let (plan, rows) = i.unpadded_plan()?;
        let weights = i.draw(5, WEIGHTS, bf16::from_f32)?;
        let dout = i.draw(4, [rows, INNER], bf16::from_f32)?;
        i.output::<f32>([rows, HIDDEN], |dx| {
            ops::grouped_gemm_dgrad(i.ctx, &dout, &weights, &plan, dx, DgradOptions::default())
        })
    }),
    near("grouped_gemm_wgrad", 2e-5, |i| {
        let (plan, rows) = i.unpadded_plan()?;
        let dout = i.draw(4, [rows, INNER], bf16::from_f32)?;
        let options = WgradOptions::default().gather_x();
        i.output(WEIGHTS, |out| ops::grouped_gemm_wgrad(i.ctx, &dout, &i.x, &plan, out, options))
    }),
    exact("bias_grad", |i| {
        let (plan, rows) = i.plan()?;
        let weights = i.draw(4, [rows, 1], |value| value * 1.7)?;
        let options = BiasOptions::default().gather().row_weights(&weights);
        i.output([EXPERTS, HIDDEN], |dbias| ops::bias_grad(i.ctx, &i.x, &plan, dbias, options))
    }),
    // The devices sum in different orders, but these sums are exact.
    exact("bias_row_weights_grad", |i| {
        let (plan, rows) = i.plan()?;
        let bias = i.draw(4, [EXPERTS, HIDDEN], f32::from)?;
        let options = BiasOptions::default().gather();
        i.output([rows, 1], |out| {
            ops::bias_row_weights_grad(i.ctx, &i.x, &bias, &plan, out, options)
        })
    }),
    near("layer forward, f32", 2e-5, |i| layer(i, f32::from)),
    near("layer forward, bf16", 2e-2, |i| layer(i, bf16::from_f32)),
];

fn router() -> RouterOptions<'static> {
    RouterOptions::softmax().normalized()
}

fn aux() -> AuxLossOptions<'static> {
    AuxLossOptions::new(Score::Sigmoid, TOPK, 0.1)
}

fn norm(i: &Inputs<'_>) -> Result<GradientNorm> {
    let mut norm = GradientNorm::new(i.ctx)?;
    norm.add(i.ctx, &i.logits)?;
    norm.finish(i.ctx, &mut ThreadComm::solo(), 1.0)?;
    Ok(norm)
}

fn layer<T: Float + Number>(i: &Inputs<'_>, make: fn(f32) -> T) -> Found {
    let ctx = i.ctx;
    let comm = &mut ThreadComm::solo();
    let x = i.draw(1, WIDE, make)?;
    let gate_up = i.draw(5, [EXPERTS * 2 * INNER, HIDDEN], make)?;
    let down = i.draw(6, [EXPERTS * HIDDEN, INNER], make)?;
    let config = LayerConfig::new(HIDDEN, TOPK, ExpertMap::blocks(EXPERTS, 1)?);
    let dispatched =
        MoeLayer::new(ctx, comm, config)?.dispatch(ctx, comm, &x, &i.ids, &i.weights)?;
    let (outputs, _) = dispatched.run_experts(ctx, &SwigluExperts::new(&gate_up, &down)?)?;
    i.output::<T>(WIDE, |out| outputs.combine(ctx, comm, out))
}
