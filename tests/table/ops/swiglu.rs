//! `swiglu`, `swiglu_bwd` and `swiglu_bwd_in_place`.

use fused_moe::DType::{self, BF16, F32};
use serde_json::{Value, json};

use crate::common::ops::{
    Backward, Form, Gated, Ops, Outputs, Quantizing, Reference, SwigluResults,
};
use crate::common::{Array, Outcome, Stage, tolerance};
use crate::table::bench::Reach::{AllModels, FirstModel};
use crate::table::bench::{Bench, Benchmark};
use crate::table::cases::{Case, FLOATS};
use crate::table::fp8::{self, OPERAND, ROWS, TALL, TRANSPOSED};
use crate::table::random::{self, floats, pick, signed, uniform};
use crate::table::traffic::{Job, TOKENS};
use crate::table::{Op, Run};

const USUAL_CLAMP: f32 = 7.0;

pub fn rows() -> Vec<Op> {
    vec![
        Op::new("swiglu", swiglu)
            .bulk_in_forms("swiglu", |job| {
                job.check_type_pairs("swiglu", [job.rows(TOKENS), job.model.inner], swiglu)
            })
            .refuses("x", [3, 17], "`x` has 17 columns, expected an even number")
            .benchmarks(benchmarks),
        Op::new("swiglu/e4m3", |stage, case| to_fp8(stage, case, ROWS, true))
            .values_in("fp8::fused")
            .bulk_in_forms("swiglu_rows", fp8_rows_traffic)
            .bulk_in_forms("swiglu_block_tiles", fp8_transposed_traffic)
            .no_benchmark(),
        Op::new("swiglu_bwd", backward)
            .bulk_in_forms("swiglu_bwd", |job| backward_traffic(job, "swiglu_bwd", backward))
            .refuses("dx", [3, 8], "each half of `dx` has shape [3, 4], expected [3, 8]")
            .refuses("dx", [3, 17], "`dx` has 17 columns, expected an even number")
            .benchmarks(backward_benchmarks),
        Op::new("swiglu_bwd_in_place", in_place)
            .values_in("swiglu_bwd::every_form_has_the_same_bits")
            .bulk_in_forms("swiglu_bwd", |job| {
                backward_traffic(job, "swiglu_bwd in place", in_place)
            })
            .no_benchmark(),
    ]
}

/// Draws an input and options. A row's first value is ordinary, so the tolerance never vanishes.
pub fn with_input(
    stage: &mut Stage<'_>,
    case: Case,
    check: impl FnOnce(&mut Stage<'_>, Gated<'_>) -> Outcome,
) -> Outcome {
    let specials =
        [0.0, -0.0, 1e-40, 80.0, -80.0, -200.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
    let x = stage.draw(case.types[0], [case.rows, 2 * case.cols], |rng, dtype, shape| {
        floats(dtype, shape, |r, c| match rng.usize(..200) {
            0 if c % case.cols > 0 => pick(rng, &specials),
            _ if c < case.cols => 8.0 * signed(rng),
            _ => signed(rng) * [1.0, 1e-6, 1e6][r % 3],
        })
    });
    let weights = stage.vary(true, |rng| rng.bool()).then(|| {
        stage.draw(F32, [case.rows, 1], |rng, dtype, shape| {
            floats(dtype, shape, |r, _| if r % 5 == 4 { 0.0 } else { signed(rng) })
        })
    });
    let stop_at = stage.optional(case.rows, |rng| random::stop_at(rng, case.rows));
    let clamp = stage.optional(USUAL_CLAMP, |rng| pick(rng, &[None, None, Some(0.5), Some(7.0)]));
    check(stage, Gated { x: &x, weights: weights.as_ref(), clamp, stop_at })
}

/// The gate, up, and each row's weight.
fn input_bytes(case: Case) -> usize {
    case.rows * (2 * case.cols * case.types[0].size() + 4)
}

fn swiglu(stage: &mut Stage<'_>, case: Case) -> Outcome {
    stage.least_bytes(input_bytes(case) + case.rows * case.cols * case.types[1].size());
    with_input(stage, case, |stage, input| {
        let out = stage.swiglu(input, case.types[1])?;
        stage.verify(|_| {
            let live = input.stop_at.map_or(case.rows, |rows| rows.min(case.rows));
            out.expect_bits(&out.slice(0..live).resized(case.rows), "rows past the limit")?;
            tolerance::swiglu(&out, &Reference.swiglu(input, F32)?)
        })
    })
}

fn to_fp8(stage: &mut Stage<'_>, case: Case, form: Form, stops_at_plan: bool) -> Outcome {
    let routing = stops_at_plan.then(|| stage.routing(case));
    stage.least_bytes(input_bytes(case) + form.bytes(case.shape()));
    with_input(stage, case, |stage, input| stage.swiglu_to(input, form, routing.as_ref()).map(drop))
}

fn fp8_traffic(
    job: &mut Job<'_>,
    from: DType,
    shape: [usize; 2],
    form: Form,
    stops: bool,
) -> Outcome {
    let name = format!("swiglu {from} to {}", fp8::name(form));
    job.check(name, job.case([from; 2]).with_shape(shape), |stage, case| {
        to_fp8(stage, case, form, stops)
    })
}

fn fp8_rows_traffic(job: &mut Job<'_>) -> Outcome {
    let inner = job.model.inner;
    fp8::row_forms()
        .try_for_each(|form| fp8_traffic(job, BF16, [job.rows(16), inner], form, false))?;
    for form in fp8::in_formats(job, [ROWS]) {
        for from in FLOATS {
            fp8_traffic(job, from, [job.rows(TOKENS), inner], form, true)?;
        }
    }
    Ok(())
}

fn fp8_transposed_traffic(job: &mut Job<'_>) -> Outcome {
    for cols in job.widths(2048) {
        let shape = [job.rows(TALL), cols];
        TRANSPOSED.into_iter().try_for_each(|form| fp8_traffic(job, BF16, shape, form, false))?;
        if job.is_first() {
            fp8_traffic(job, F32, shape, TRANSPOSED[0], false)?;
        }
    }
    Ok(())
}

/// Arithmetic bounds SwiGLU on the CPU, more than memory does.
fn benchmark(form: String, peer: Value) -> Benchmark {
    let mut benchmark = Benchmark::bulk(form, peer);
    benchmark.cpu.copy = Some(0.5);
    benchmark
}

/// Every form is from bf16, with weights.
fn benchmarks(bench: &mut Bench<'_>) -> Outcome {
    let shape @ [rows, inner] = [bench.sizes.rows_of(2 * bench.sizes.inner), bench.sizes.inner];
    let to = |to: DType, suffix: &str, scheme: Value| {
        let peer = json!({ "op": "swiglu", "rows": rows, "inner": inner, "to": to.name(), "scheme": scheme });
        benchmark(format!("swiglu/bf16 to {to}{suffix}"), peer)
    };
    for dtype in [F32, BF16] {
        bench.run(
            to(dtype, "", Value::Null),
            bench.case([BF16, dtype]).with_shape(shape),
            swiglu,
        )?;
    }
    let transposed = Form { transposed: true, ..OPERAND };
    for (form, suffix, reach) in [(ROWS, "", AllModels), (transposed, ", transposed", FirstModel)] {
        let benchmark = to(form.dtype, suffix, fp8::for_peer(form)).fused().reach(reach);
        bench.run(benchmark, bench.case([BF16; 2]).with_shape(shape), |stage, case| {
            to_fp8(stage, case, form, false)
        })?;
    }
    Ok(())
}

/// Draws an input, options and `dy`. A row's first gate is far from where the slope of the
/// activation is zero, so the tolerance of `dx` never vanishes.
pub fn with_dy(
    stage: &mut Stage<'_>,
    case: Case,
    check: impl FnOnce(&mut Stage<'_>, Gated<'_>, &Array) -> Outcome,
) -> Outcome {
    // `x`, `dx`, `dy`, `y`, and each row's weight and its gradient.
    stage.least_bytes(case.rows * (6 * case.cols * case.types[0].size() + 8));
    with_input(stage, case, |stage, input| {
        let x = stage.draw(input.x.dtype, input.x.shape(), |_, dtype, shape| {
            let drawn = input.x.floats();
            floats(dtype, shape, |r, c| if c == 0 { 0.25 } else { drawn[r][c] })
        });
        let dy = stage.draw(x.dtype, case.shape(), uniform);
        check(stage, Gated { x: &x, ..input }, &dy)
    })
}

pub fn expect_gradients(found: &SwigluResults, input: Gated<'_>, dy: &Array) -> Outcome {
    let wanted = Reference.swiglu_bwd(input, dy, Outputs::ALL)?;
    let y = Reference.swiglu(Gated { weights: None, ..input }, F32)?.floats();
    let dy = dy.floats();
    let mass = floats(F32, [dy.len(), 1], |r, _| {
        y[r].iter().zip(&dy[r]).map(|(y, dy)| (y * dy).abs()).sum()
    });
    tolerance::swiglu_result(&found.dx, &wanted.dx, "dx")?;
    tolerance::sums(&found.dweights, &wanted.dweights, &mass, "dweights")?;
    tolerance::swiglu(&found.y, &wanted.y)
}

fn backward(stage: &mut Stage<'_>, case: Case) -> Outcome {
    with_dy(stage, case, |stage, input, dy| {
        let found = stage.swiglu_bwd(input, dy, Outputs::ALL)?;
        stage.verify(|stage| {
            found.y.expect(&stage.swiglu(input, dy.dtype)?, "y beside the forward op's")?;
            expect_gradients(&found, input, dy)
        })
    })
}

/// Each call of a benchmark works on the results of the last, which the clamp keeps finite.
fn in_place(stage: &mut Stage<'_>, case: Case) -> Outcome {
    with_dy(stage, case, |stage, input, dy| {
        let input = Gated { clamp: Some(USUAL_CLAMP), ..input };
        stage.swiglu_bwd(input, dy, Outputs::InPlace { dweights: true }).map(drop)
    })
}

fn backward_traffic(job: &mut Job<'_>, name: &str, run: Run) -> Outcome {
    let shape = [job.rows(TOKENS), job.model.inner];
    FLOATS.into_iter().try_for_each(|dtype| {
        job.check(format!("{name}, {dtype}"), job.case([dtype; 2]).with_shape(shape), run)
    })
}

fn backward_benchmarks(bench: &mut Bench<'_>) -> Outcome {
    let shape @ [rows, inner] = [bench.sizes.rows_of(4 * bench.sizes.inner), bench.sizes.inner];
    for (dtype, suffix, clamp, run, reach) in [
        (BF16, "", None, backward as Run, AllModels),
        (F32, "", None, backward, FirstModel),
        (BF16, ", in place", Some(USUAL_CLAMP), in_place, FirstModel),
    ] {
        let peer = json!({
            "op": "swiglu_bwd", "rows": rows, "inner": inner, "dtype": dtype.name(), "clamp": clamp
        });
        let benchmark = benchmark(format!("swiglu_bwd/{dtype}{suffix}"), peer).fused().reach(reach);
        bench.run(benchmark, bench.case([dtype; 2]).with_shape(shape), run)?;
    }
    Ok(())
}
