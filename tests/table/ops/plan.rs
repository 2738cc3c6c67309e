//! `plan` and `Plan::update`.

use fused_moe::DType::F32;
use fused_moe::ops;
use serde_json::json;

use super::TOO_MANY_SLOTS;
use crate::common::ops::{Ops, Reference, Routing, TABLES};
use crate::common::{Array, Outcome, Stage, typed};
use crate::table::Op;
use crate::table::bench::{ALIGNMENT, Bench, Benchmark, Reach};
use crate::table::cases::Case;

const KERNELS: &[&str] = &["plan_count", "plan_fill", "plan_scan"];

pub fn rows() -> Vec<Op> {
    vec![
        Op::new("plan", new)
            .small(KERNELS, [3, 3])
            .owns_results()
            .any_rows("ids")
            .any_cols("ids")
            .refuses("ids", [3, 33], TOO_MANY_SLOTS)
            .no_benchmark(),
        Op::new("plan/update", update).small(KERNELS, [3, 3]).owns_results().benchmarks(benchmarks),
    ]
}

pub fn expect_tables(found: &[Array; 5], routing: &Routing) -> Outcome {
    let wanted = Reference.plan(routing)?;
    (0..TABLES.len()).try_for_each(|i| found[i].expect(&wanted[i], TABLES[i]))
}

pub fn least_bytes(slots: usize, rows: usize) -> usize {
    8 * slots + 8 * rows
}

/// The tables come from scratch memory, so each case finds those of earlier ones there.
fn new(stage: &mut Stage<'_>, case: Case) -> Outcome {
    let routing = stage.routing(case);
    let ids = stage.named("ids").input(&routing.ids)?;
    let mut plans = Vec::new();
    stage.call(|ctx| {
        plans.clear();
        plans.push(
            typed!(index I = ids.dtype => ops::plan(ctx, ids.view::<I>(), routing.options()))?,
        );
        Ok(())
    })?;
    stage.verify(|stage| expect_tables(&stage.read_plan(&plans[0], &routing)?, &routing))
}

fn update(stage: &mut Stage<'_>, case: Case) -> Outcome {
    let routing = stage.routing(case);
    let ids = stage.named("ids").input(&routing.ids)?;
    let mut plan = stage.make_plan_without_ids(&routing)?;
    stage.least_bytes(least_bytes(case.slots(), routing.rows()));
    stage.call(|ctx| typed!(index I = ids.dtype => plan.update(ctx, ids.view::<I>())))?;
    stage.verify(|stage| expect_tables(&stage.read_plan(&plan, &routing)?, &routing))
}

fn benchmarks(bench: &mut Bench<'_>) -> Outcome {
    let case = bench.case([F32; 2]);
    let ids = bench.for_peer(|| bench.padded.ids.ints().concat().into());
    let peer = json!({
        "op": "plan", "ids": ids, "topk": case.topk, "experts": case.experts, "alignment": ALIGNMENT
    });
    bench.run(Benchmark::new("plan").peer(peer).reach(Reach::AllRoutings), case, update)
}
