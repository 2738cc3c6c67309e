//! `token_ranks` and `map_experts`.

use fused_moe::shard::ExpertMap;
use fused_moe::{Context, ErrorKind};

use crate::cases::Case;
use crate::common::{Outcome, Stage, expect_error, tests};
use crate::table::ops::placement::{any_table, check_map, check_ranks};

tests! {
    every_device: most_experts_and_ranks, more_than_65535_tokens, an_expert_map_gives_the_tables;
}

fn check(stage: &mut Stage<'_>, case: Case, ranks: usize) -> Outcome {
    let table = any_table(&mut stage.rng, case.experts, ranks);
    let ids = stage.routing(case).ids;
    check_ranks(stage, &ids, &table, ranks)?;
    check_map(stage, &ids, &table)
}

fn most_experts_and_ranks(ctx: &Context) -> Outcome {
    Case { rows: 40, experts: 4096, topk: 32, ..Case::PLAIN }
        .run_everywhere(ctx, |stage, case| check(stage, case, 4096))
}

fn more_than_65535_tokens(ctx: &Context) -> Outcome {
    Case { rows: 66_000, ..Case::PLAIN }.run(ctx, |stage, case| check(stage, case, 3))
}

fn an_expert_map_gives_the_tables(ctx: &Context) -> Outcome {
    let map = ExpertMap::new([2, 0, 2, 2, 0], 3)?;
    assert_eq!(map.rank_table(ctx)?.to_vec(ctx)?, [2, 0, 2, 2, 0]);
    assert_eq!(map.local_table(ctx, 1)?.to_vec(ctx)?, [-1; 5]);
    assert_eq!(map.local_table(ctx, 2)?.to_vec(ctx)?, [0, -1, 1, 2, -1]);
    expect_error(map.local_table(ctx, 3), ErrorKind::Argument, &["there is no rank 3 among 3"])
}
