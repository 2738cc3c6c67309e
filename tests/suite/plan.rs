//! `plan`.

use anyhow::ensure;
use fused_moe::DType::I32;
use fused_moe::{Context, Matrix, ops};

use crate::common::ops::{Ops, Routing};
use crate::common::{Array, Outcome, Stage, tests};
use crate::table::ops::plan::expect_tables;

tests! {
    every_device: most_experts_and_slots, many_tiles, all_on_one_expert,
        one_token_for_each_expert, update_rewrites_the_tables_in_place;
}

pub fn check_routing(stage: &mut Stage<'_>, routing: &Routing) -> Outcome {
    expect_tables(&stage.plan(routing)?, routing)
}

/// Ids with no empty slot that go round all the experts.
fn round_robin(rows: usize, topk: usize, experts: usize, alignment: usize) -> Routing {
    let ids =
        Array::from_fn(I32, [rows, topk], |t, k| ((t * t + 7 * (t * topk + k)) % experts) as u64);
    Routing { ids, experts, alignment, capacity: None }
}

fn most_experts_and_slots(ctx: &Context) -> Outcome {
    let (experts, topk) = (ops::MAX_EXPERTS, ops::MAX_TOPK);
    ensure!(experts >= 4096 && topk >= 32);
    check_routing(&mut Stage::tight(ctx), &round_robin(300, topk, experts, 2))
}

/// The tiles are as many as can be, and grow. The last ones may be empty.
fn many_tiles(ctx: &Context) -> Outcome {
    check_routing(&mut Stage::tight(ctx), &round_robin(23_003, 3, 37, 128))?;
    check_routing(&mut Stage::tight(ctx), &round_robin(4_200, 32, 33, 1))
}

fn all_on_one_expert(ctx: &Context) -> Outcome {
    [127, 128, 129, 70_000].into_iter().try_for_each(|tokens| {
        let ids = Array::column(I32, &vec![2; tokens]);
        check_routing(
            &mut Stage::tight(ctx),
            &Routing { ids, experts: 5, alignment: 128, capacity: None },
        )
    })
}

/// The most padding that there can be, which the default capacity has to hold.
fn one_token_for_each_expert(ctx: &Context) -> Outcome {
    check_routing(&mut Stage::tight(ctx), &round_robin(1, 10, 10, 128))
}

fn update_rewrites_the_tables_in_place(ctx: &Context) -> Outcome {
    let ids = |ids: [i64; 4]| Matrix::from_slice(ctx, &ids, [2, 2]);
    let mut plan = ops::plan(ctx, &ids([2, 0, 1, 2])?, ops::PlanOptions::new(3).alignment(2))?;
    let address = plan.row_token().as_ptr();
    plan.update(ctx, &ids([-1, -1, -1, 1])?)?;

    assert_eq!([plan.tokens(), plan.topk(), plan.experts(), plan.alignment()], [2, 2, 3, 2]);
    assert_eq!(plan.row_token().as_ptr(), address);
    assert_eq!(plan.counts().to_vec(ctx)?, [0, 1, 0]);
    assert_eq!(plan.offsets().to_vec(ctx)?, [0, 0, 2, 2]);
    assert_eq!(plan.slot_row().to_vec(ctx)?, [-1, -1, -1, 0]);
    assert_eq!(plan.row_token().to_vec(ctx)?, [1, -1, -1, -1, -1, -1]);
    assert_eq!(plan.row_expert().to_vec(ctx)?, [1, -1, -1, -1, -1, -1]);
    Ok(())
}
