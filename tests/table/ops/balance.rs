//! `count_experts`, `update_bias` and `drop_over_capacity`.

use fastrand::Rng;
use fused_moe::DType::{F32, I32};

use super::TOO_MANY_SLOTS;
use super::router::{any_padding, no_padding};
use crate::common::ops::Reference;
use crate::common::routing::{Limit, RoutingOps};
use crate::common::{Array, Outcome, Stage};
use crate::table::Op;
use crate::table::bench::{Bench, Benchmark};
use crate::table::cases::Case;
use crate::table::random::{self, pick, signed, uniform};

const TOO_MANY_COUNTS: &str = "`counts` has 4097 experts, more than 4096";

pub fn rows() -> Vec<Op> {
    let drop_row = |name, run| Op::new(name, run).small(&["drop_over_capacity"], [1, 2]);
    vec![
        Op::new("count_experts", count_experts)
            .small(&["clear_counts", "count_experts"], [2, 2])
            .any_rows("ids")
            .any_cols("ids")
            .any_rows("counts")
            .refuses("counts", [4097, 1], TOO_MANY_COUNTS)
            .refuses("ids", [3, 33], TOO_MANY_SLOTS)
            .refuses("ids", [1 << 31, 0], "`ids` has 2147483648 tokens, more than 2147483647"),
        Op::new("update_bias", update_bias).small(&["update_bias"], [1, 1]).refuses(
            "counts",
            [4097, 1],
            TOO_MANY_COUNTS,
        ),
        drop_row("drop_over_capacity/by weight", |stage, case| drop_over(stage, case, true, 50))
            .benchmarks(drop_benchmarks),
        drop_row("drop_over_capacity/by position", |stage, case| drop_over(stage, case, false, 50))
            .no_benchmark(),
    ]
}

/// The whole batch, or a length that need not divide it.
pub fn any_sequence(rng: &mut Rng, tokens: usize) -> Option<usize> {
    let length = rng.usize(1..tokens + 3);
    pick(rng, &[None, None, Some(1), Some(length), Some(length), Some(usize::MAX)])
}

fn count_experts(stage: &mut Stage<'_>, case: Case) -> Outcome {
    let ids = stage.routing(case).ids;
    stage.least_bytes(4 * (case.slots() + case.experts));
    check_counts(stage, &ids, case.experts)
}

pub fn check_counts(stage: &mut Stage<'_>, ids: &Array, experts: usize) -> Outcome {
    let sequence = stage.vary(None, |rng| any_sequence(rng, ids.rows()));
    let counts = stage.count(ids, experts, sequence)?;
    stage.verify(|_| counts.expect(&Reference.count(ids, experts, sequence)?, "counts"))
}

fn update_bias(stage: &mut Stage<'_>, case: Case) -> Outcome {
    let shape = [case.experts, 1];
    let counts = stage.vary(Array::from_fn(I32, shape, |e, _| e as u64), |rng| {
        let dtype = random::index_type(rng);
        let most = pick(rng, &[0, 2, 1000, u64::MAX]);
        Array::from_fn(dtype, shape, |_, _| rng.u64(..=most))
    });
    let bias = stage.draw(F32, shape, uniform);
    let rate = stage.vary(0.001, signed);
    stage.least_bytes(12 * case.experts);
    let found = stage.update_bias(&counts, &bias, rate)?;
    stage.verify(|_| found.expect(&Reference.update_bias(&counts, &bias, rate)?, "bias"))
}

/// Weights are of any kind, or differ only in their last bits, or mostly tie. `percent` is the
/// capacity factor under a probe.
fn drop_over(stage: &mut Stage<'_>, case: Case, by_weight: bool, percent: usize) -> Outcome {
    let ids = stage.routing(case).ids;
    let padding = stage.vary(no_padding(stage, case.rows), |rng| any_padding(rng, case.rows));
    let weights = stage.draw(F32, ids.shape(), |rng, dtype, shape| match rng.usize(..3) {
        0 => random::rough(rng, dtype, shape),
        1 => Array::from_fn(dtype, shape, |_, _| 0x3E00_0000 + rng.u64(..600)),
        _ => random::floats(dtype, shape, |_, _| pick(rng, &[0.0, -0.0, 0.5, f32::NAN])),
    });
    let percent = stage.vary(percent, |rng| pick(rng, &[0, 10, 50, 70, 100, 100, 110, 1 << 30]));
    let limit = Limit { experts: case.experts, percent, by_weight, padding: padding.as_ref() };
    stage.least_bytes(12 * case.slots());
    let found = stage.drop_over(&ids, &weights, limit)?;
    stage.verify(|_| {
        let wanted = Reference.drop_over(&ids, &weights, limit)?;
        found[0].expect(&wanted[0], "ids")?;
        found[1].expect(&wanted[1], "weights")
    })
}

/// The plan is never updated, so every call has as many slots to drop.
fn drop_benchmarks(bench: &mut Bench<'_>) -> Outcome {
    [("by weight", true), ("by position", false)].into_iter().try_for_each(|(form, by_weight)| {
        let benchmark = Benchmark::new(format!("drop_over_capacity/{form}"));
        bench.run(benchmark, bench.case([F32; 2]), |stage, case| {
            drop_over(stage, case, by_weight, 100)
        })
    })
}
