//! `adamw`, `advance_betas` and `GradientNorm::add`.

use fused_moe::DType::{BF16, F32};
use fused_moe::ops::{self, AdamwOptions, AdamwState, GradientNorm};
use serde_json::json;

use crate::common::{Array, Outcome, Stage, typed};
use crate::table::Op;
use crate::table::bench::{Bench, Benchmark};
use crate::table::cases::Case;
use crate::table::random::floats;
use crate::table::traffic::Job;

pub fn rows() -> Vec<Op> {
    vec![
        Op::new("adamw", adamw)
            .values_in("optim::ops::adamw")
            .bulk_in_forms("adamw", |job| job.check_type_pairs("adamw", job.weight_shape(), adamw))
            .benchmarks(benchmarks),
        Op::new("advance_betas", advance_betas)
            .values_in("optim::ops::adamw")
            .small(&["advance_betas"], [1, 1])
            .any_rows("powers")
            .no_benchmark(),
        Op::new("GradientNorm::add", |stage, case| add(stage, &Array::blank(F32, case.shape())))
            .values_in("optim::ops::norm")
            .owns_results()
            .any_rows("gradient")
            .any_cols("gradient")
            .bulk_in_forms("norm_add", norm_traffic)
            .no_benchmark(),
    ]
}

fn powers() -> Array {
    Array::of_floats(F32, 2, &[vec![0.9, 0.999]])
}

/// The case's types are those of the weights and of the moments.
fn adamw(stage: &mut Stage<'_>, case: Case) -> Outcome {
    let [weights, moments] = case.types;
    let shape = case.shape();
    let gradient = stage.named("gradient").input(&Array::blank(F32, shape))?;
    let mut weight = stage.named("weight").output(weights, shape)?;
    let mut master =
        stage.named_if(weights == BF16, "master").in_place(&Array::blank(F32, shape))?;
    let mut first = stage.named("moment1").output(moments, shape)?;
    let mut second = stage.named("moment2").output(moments, shape)?;
    let powers = stage.named("powers").input(&powers())?;
    let norm =
        stage.with_optional().then(|| GradientNorm::new(stage.context_of("norm"))).transpose()?;
    let element_bytes = if weights == BF16 { 14 } else { 12 } + 4 * moments.size();
    stage.least_bytes(case.rows * case.cols * element_bytes);
    stage.call(|ctx| {
        typed!(float W = weights, float M = moments => {
            let state = AdamwState::<M>::new(first.view_mut(), second.view_mut(), powers.view());
            let state = if weights == BF16 { state.master(master.view_mut()) } else { state };
            let options = AdamwOptions::default();
            ops::adamw::<W, M>(ctx, gradient.view(), weight.view_mut(), state, norm.as_ref(), options)
        })
    })
}

fn advance_betas(stage: &mut Stage<'_>, _: Case) -> Outcome {
    let mut powers = stage.named("powers").in_place(&powers())?;
    stage.call(|ctx| ops::advance_betas(ctx, powers.view_mut(), None, AdamwOptions::default()))
}

fn add(stage: &mut Stage<'_>, values: &Array) -> Outcome {
    let gradient = stage.named("gradient").input(values)?;
    let mut norm = GradientNorm::new(stage.context_of("self"))?;
    stage.least_bytes(4 * values.rows() * values.cols);
    stage.call(|ctx| norm.add(ctx, gradient.view()))
}

fn norm_traffic(job: &mut Job<'_>) -> Outcome {
    let shape = job.weight_shape();
    let gradient = match job.is_full_size {
        true => Array::blank(F32, shape),
        // Each of many magnitudes costs a block an atomic.
        false => floats(F32, shape, |r, c| 0.5f32.powi((r * shape[1] + c) as i32 % 61)),
    };
    job.check("GradientNorm::add".into(), job.case([F32; 2]), |stage, _| add(stage, &gradient))
}

fn benchmarks(bench: &mut Bench<'_>) -> Outcome {
    let shape @ [rows, cols] = [bench.sizes.tokens / 2, bench.sizes.hidden];
    for moments in [F32, BF16] {
        let peer = json!({ "op": "adamw", "rows": rows, "cols": cols, "moments": moments.name() });
        // It is no op of the layer, but is held to their targets.
        let benchmark =
            Benchmark { bulk: false, ..Benchmark::bulk(format!("adamw/{moments} moments"), peer) };
        bench.run(benchmark, bench.case([BF16, moments]).with_shape(shape), adamw)?;
    }
    let gradient = Array::blank(F32, [2 * bench.sizes.tokens, cols]);
    let benchmark = Benchmark { whole_rows: true, ..Benchmark::new("GradientNorm::add") };
    bench.run(benchmark, bench.case([F32; 2]), |stage, _| add(stage, &gradient))
}
