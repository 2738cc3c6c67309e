//! `token_ranks` and `map_experts`.

use fastrand::Rng;
use fused_moe::DType::I32;

use super::TOO_MANY_SLOTS;
use crate::common::ops::Reference;
use crate::common::routing::RoutingOps;
use crate::common::{Array, Outcome, Stage};
use crate::table::Op;
use crate::table::cases::Case;
use crate::table::random::pick;

const USUAL_RANKS: usize = 8;

pub fn rows() -> Vec<Op> {
    vec![
        Op::new("token_ranks", token_ranks)
            .small(&["token_ranks"], [2, 2])
            .any_cols("ids")
            .any_rows("expert_rank")
            .refuses("expert_rank", [4097, 1], "`expert_rank` has 4097 experts, more than 4096")
            .refuses("token_in_rank", [3, 4097], "`token_in_rank` has 4097 ranks, more than 4096"),
        Op::new("map_experts", map_experts)
            .small(&["map_experts"], [1, 1])
            .any_rows("table")
            .refuses("table", [4097, 1], "`table` has 4097 experts, more than 4096")
            .refuses("ids", [3, 33], TOO_MANY_SLOTS),
    ]
}

/// Experts lie on any rank, or on none.
pub fn any_table(rng: &mut Rng, experts: usize, ranks: usize) -> Array {
    Array::from_fn(I32, [experts, 1], |_, _| rng.i64(-1..ranks as i64) as u64)
}

fn any_ranks(rng: &mut Rng) -> usize {
    pick(rng, &[0, 1, 3, 8, 8, 200])
}

fn token_ranks(stage: &mut Stage<'_>, case: Case) -> Outcome {
    let ranks = stage.vary(USUAL_RANKS, any_ranks);
    let in_blocks =
        Array::from_fn(I32, [case.experts, 1], |e, _| (e * ranks / case.experts) as u64);
    let table = stage.vary(in_blocks, |rng| any_table(rng, case.experts, ranks));
    let ids = stage.routing(case).ids;
    stage.least_bytes(4 * case.slots() + case.rows * ranks);
    check_ranks(stage, &ids, &table, ranks)
}

pub fn check_ranks(stage: &mut Stage<'_>, ids: &Array, table: &Array, ranks: usize) -> Outcome {
    let [flags, counts] = stage.token_ranks(ids, table, ranks)?;
    stage.verify(|_| {
        let wanted = Reference.token_ranks(ids, table, ranks)?;
        flags.expect(&wanted[0], "token_in_rank")?;
        counts.expect(&wanted[1], "tokens_per_rank")
    })
}

fn map_experts(stage: &mut Stage<'_>, case: Case) -> Outcome {
    let local_id = |e: usize, _| if e < case.experts / USUAL_RANKS { e as u64 } else { !0 };
    let table = stage.vary(Array::from_fn(I32, [case.experts, 1], local_id), |rng| {
        let ranks = any_ranks(rng);
        any_table(rng, case.experts, ranks)
    });
    let ids = stage.routing(case).ids;
    stage.least_bytes(8 * case.slots());
    check_map(stage, &ids, &table)
}

pub fn check_map(stage: &mut Stage<'_>, ids: &Array, table: &Array) -> Outcome {
    let out = stage.map_experts(ids, table)?;
    stage.verify(|_| out.expect(&Reference.map_experts(ids, table)?, "out"))
}
