//! Bad ids in the ops around the router.

use fused_moe::DType::{F32, I32};
use fused_moe::{Context, ErrorKind};

use super::{BEYOND_FOUR, faulty, out_of_range, routing, with_id};
use crate::common::routing::Router;
use crate::common::{Array, Outcome, Stage, tests};
use crate::random::floats;
use crate::table::ops::balance::check_counts;
use crate::table::ops::placement::{check_map, check_ranks};
use crate::table::ops::router::check_gradient;

tests! {
    every_device: a_bad_id_is_an_empty_slot, a_bad_rank_is_none;
}

type Check = fn(&mut Stage<'_>, &Array) -> Outcome;

const OPS: [(&str, Check); 4] = [
    ("router_bwd", |stage, ids| {
        let dweights = floats(F32, ids.shape(), |_, k| k as f32 - 0.5);
        check_gradient(stage, &Router::plain(2), &[ids.clone(), dweights], 4)
    }),
    ("count_experts", |stage, ids| check_counts(stage, ids, 4)),
    ("token_ranks", |stage, ids| check_ranks(stage, ids, &Array::column(I32, &[1, 0, 2, 0]), 3)),
    ("map_experts", |stage, ids| check_map(stage, ids, &Array::column(I32, &[1, 0, 2, 0]))),
];

fn a_bad_id_is_an_empty_slot(ctx: &Context) -> Outcome {
    let beyond = BEYOND_FOUR.map(|id| (id, out_of_range("expert", id, 2, 4)));
    for (id, problem) in beyond.into_iter().chain([(0, "repeats expert 0 in row 2".to_owned())]) {
        for (name, check) in OPS {
            let message = format!("{name}: `ids` {problem}");
            faulty(ctx, ErrorKind::Index, &message, |stage| check(stage, &with_id(id).ids))?;
        }
    }
    Ok(())
}

fn a_bad_rank_is_none(ctx: &Context) -> Outcome {
    [2, -2, i32::MAX.into()].into_iter().try_for_each(|rank| {
        let message = format!("token_ranks: `expert_rank` {}", out_of_range("rank", rank, 3, 2));
        let table = Array::column(I32, &[1, 0, 0, rank]);
        faulty(ctx, ErrorKind::Index, &message, |stage| {
            check_ranks(stage, &routing().ids, &table, 2)
        })
    })
}
