//! The grouped GEMMs of an expert's first matrix. Arithmetic bounds them, so `suite/gemm/counts.rs`
//! has their costs, and each benchmark's name its GFLOP.

use std::rc::Rc;

use fused_moe::DType::{BF16, F32, I32};
use fused_moe::ops::{
    self, Activation, ActivationGrad, DgradOptions, GemmOptions, Groups, WgradOptions,
};
use fused_moe::{Block, F8E4M3, Recipe};

use crate::common::ops::{Form, Fp8, Routing, Stack};
use crate::common::{Array, Outcome, Placed, Stage, typed};
use crate::table::Op;
use crate::table::bench::{Bench, Benchmark};
use crate::table::cases::Case;
use crate::table::fp8::ROWS;

/// The inner size, outside the benchmarks.
const INNER: usize = 3;

pub fn rows() -> Vec<Op> {
    let row = |name, run| Op::new(name, run).values_in("gemm::matches").no_benchmark();
    vec![
        row("grouped_gemm", |stage, case| forward(stage, case, INNER))
            .any_rows("out")
            .refuses(
                "x",
                [3, 0],
                "`x` has shape [3, 0], expected at least one column, and sides up to 536870912",
            )
            .benchmarks(benchmarks),
        row("grouped_gemm_dgrad", |stage, case| dgrad(stage, case, INNER)),
        row("grouped_gemm_wgrad", |stage, case| wgrad(stage, case, INNER, false))
            .any_rows("dout")
            .refuses(
                "offsets",
                [0, 1],
                "`offsets` has 0 rows and a stride of 1, expected 1 to 4097 without gaps",
            ),
    ]
}

fn blank(stage: &mut Stage<'_>, name: &str, case: Case, shape: [usize; 2]) -> Outcome<Placed> {
    stage.named(name).input(&Array::blank(case.types[0], shape))
}

fn weight_shape(case: Case, inner: usize) -> [usize; 2] {
    [case.experts * 2 * inner, case.cols]
}

fn least_bytes(case: Case, inner: usize, weight_bytes: usize, value_bytes: usize) -> usize {
    let [rows, cols] = weight_shape(case, inner);
    weight_bytes * rows * cols + value_bytes * case.rows * (cols + 2 * inner)
}

fn gathered_swiglu<'a>() -> GemmOptions<'a> {
    GemmOptions::default().gather().activation(Activation::swiglu())
}

fn forward(stage: &mut Stage<'_>, case: Case, inner: usize) -> Outcome {
    let routing = stage.routing(case);
    let rows = routing.rows();
    let dtype = case.types[0];
    let x = blank(stage, "x", case, case.shape())?;
    let weights = blank(stage, "weights", case, weight_shape(case, inner))?;
    let plan = stage.make_plan(&routing)?;
    let mut out = stage.named("out").output(dtype, [rows, inner])?;
    let mut epilogue = None;
    if stage.with_optional() {
        epilogue = Some([
            stage.named("bias").input(&Array::blank(F32, [case.experts, 2 * inner]))?,
            stage.named("row_weights").input(&Array::blank(F32, [rows, 1]))?,
            stage.named("pre_activation").output(dtype, [rows, 2 * inner])?,
        ]);
    }
    stage.least_bytes(least_bytes(case, inner, dtype.size(), dtype.size()));
    stage.call(|ctx| {
        typed!(float T = dtype => {
            let mut options = gathered_swiglu();
            if let Some([bias, row_weights, pre_activation]) = &mut epilogue {
                options = options.bias(bias.view()).row_weights(row_weights.view());
                options = options.pre_activation(pre_activation.view_mut::<T>());
            }
            let out = out.view_mut::<T>();
            ops::grouped_gemm(ctx, x.view::<T>(), weights.view::<T>(), &plan, out, options)
        })
    })
}

fn forward_fp8(stage: &mut Stage<'_>, case: Case, inner: usize) -> Outcome {
    let routing = stage.routing(case);
    let tiles = Form::new(Block::B128x128, Recipe::PaddlePow2);
    let stack = Stack::Matrix(case.experts);
    let x = stage.fp8_input(&Fp8::blank(case.shape(), ROWS, Stack::Single), ROWS, Stack::Single)?;
    let weights =
        stage.fp8_input(&Fp8::blank(weight_shape(case, inner), tiles, stack), tiles, stack)?;
    let plan = stage.make_plan(&routing)?;
    let mut out = stage.fp8_output([routing.rows(), inner], ROWS, Stack::Single)?;
    stage.least_bytes(least_bytes(case, inner, 1, 1));
    stage.call(|ctx| {
        let out = out.view_mut::<F8E4M3>();
        ops::grouped_gemm(ctx, x.view::<F8E4M3>(), weights.view(), &plan, out, gathered_swiglu())
    })
}

/// With its optional operands, it also differentiates an activation whose output is `case.cols` wide.
fn dgrad(stage: &mut Stage<'_>, case: Case, inner: usize) -> Outcome {
    let routing = stage.routing(case);
    let rows = routing.rows();
    let dtype = case.types[0];
    let dout = blank(stage, "dout", case, [rows, 2 * inner])?;
    let weights = blank(stage, "weights", case, weight_shape(case, inner))?;
    let plan = stage.make_plan(&routing)?;
    let dx_shape = [rows, if stage.with_optional() { 2 * case.cols } else { case.cols }];
    let mut dx = stage.named("dx").output(dtype, dx_shape)?;
    let mut epilogue = None;
    if stage.with_optional() {
        epilogue = Some([
            blank(stage, "pre_activation", case, dx_shape)?,
            stage.named("row_weights").input(&Array::blank(F32, [rows, 1]))?,
            stage.named("activated").output(dtype, [rows, case.cols])?,
            stage.named("drow_weights").output(F32, [rows, 1])?,
        ]);
    }
    stage.least_bytes(least_bytes(case, inner, dtype.size(), dtype.size()));
    stage.call(|ctx| {
        typed!(float T = dtype => {
            let mut options = DgradOptions::default();
            if let Some([pre_activation, row_weights, activated, drow_weights]) = &mut epilogue {
                let gradient = ActivationGrad::new(Activation::swiglu(), pre_activation.view::<T>())
                    .row_weights(row_weights.view())
                    .activated(activated.view_mut::<T>())
                    .drow_weights(drow_weights.view_mut());
                options = options.activation(gradient);
            }
            let dx = dx.view_mut::<T>();
            ops::grouped_gemm_dgrad(ctx, dout.view::<T>(), weights.view::<T>(), &plan, dx, options)
        })
    })
}

/// It gathers by a plan, or with its optional operands has dense rows between offsets.
fn wgrad(stage: &mut Stage<'_>, case: Case, inner: usize, in_fp8: bool) -> Outcome {
    let routing = stage.routing(case);
    let rows = routing.rows();
    let options = WgradOptions::default().accumulate();
    let options = if in_fp8 { options.fp8() } else { options };
    let (plan, offsets);
    let (groups, x_rows, options) = if stage.with_optional() {
        offsets = stage.named("offsets").input(&Array::column(I32, &routing.tables().offsets))?;
        (Groups::from_offsets(offsets.view()), rows, options)
    } else {
        plan = stage.make_plan(&routing)?;
        (Groups::from(&plan), case.rows, options.gather_x())
    };
    let dout = blank(stage, "dout", case, [rows, 2 * inner])?;
    let x = blank(stage, "x", case, [x_rows, case.cols])?;
    let mut dweights = stage.named("dweights").output(F32, weight_shape(case, inner))?;
    stage.least_bytes(least_bytes(case, inner, 8, x.dtype.size()));
    stage.call(|ctx| {
        typed!(float T = x.dtype => {
            let dweights = dweights.view_mut();
            ops::grouped_gemm_wgrad(ctx, dout.view::<T>(), x.view::<T>(), groups, dweights, options)
        })
    })
}

/// One rank's experts. Each token has one of them, and the groups are ragged.
fn benchmarks(bench: &mut Bench<'_>) -> Outcome {
    const EXPERTS: usize = 4;
    let sizes = bench.sizes;
    let rows = sizes.tokens / if bench.ctx.is_cuda() { 1 } else { 8 };
    let mut rng = fastrand::Rng::with_seed(1);
    let ids = Array::from_fn(I32, [rows, 1], |_, _| rng.i32(0..EXPERTS as i32) as u64);
    let routing = Rc::new(Routing { ids, experts: EXPERTS, alignment: 1, capacity: None });
    let gflop = (4 * rows * sizes.hidden * sizes.inner) as f64 / 1e9;
    let mut run = |form: &str, gemm: fn(&mut Stage<'_>, Case, usize) -> Outcome| {
        let benchmark = Benchmark::new(format!("{form}, {gflop:.0} GFLOP")).routing(&routing);
        let case = Case::of(&routing, sizes.hidden, [BF16; 2]);
        bench.run(benchmark, case, |stage, case| gemm(stage, case, sizes.inner))
    };
    run("grouped_gemm/bf16, gathered, SwiGLU", forward)?;
    run("grouped_gemm/e4m3, gathered, SwiGLU", forward_fp8)?;
    run("grouped_gemm_dgrad/bf16", dgrad)?;
    run("grouped_gemm_wgrad/bf16, gathered", |stage, case, inner| {
        wgrad(stage, case, inner, false)
    })?;
    run("grouped_gemm_wgrad/bf16 as e4m3, gathered", |stage, case, inner| {
        wgrad(stage, case, inner, true)
    })
}
