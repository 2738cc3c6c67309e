//! `router_replay` and `router_by_token`.

use fused_moe::DType::{F32, I32};
use fused_moe::ops::{self, Score};

use super::TOO_MANY_SLOTS;
use super::router::{TOO_MANY_LOGITS, with_padding, with_router};
use crate::common::gradient::exact;
use crate::common::routing::{Router, Tokens};
use crate::common::{Array, Outcome, Stage, tolerance, typed};
use crate::table::Op;
use crate::table::cases::Case;
use crate::table::random::{self, floats, signed};

pub fn rows() -> Vec<Op> {
    let row = |name, run| {
        Op::new(name, run)
            .small(&["router_replay"], [1, 1])
            .any_cols("logits")
            .refuses("logits", [3, 4097], TOO_MANY_LOGITS)
            .refuses("ids", [3, 33], TOO_MANY_SLOTS)
    };
    vec![
        row("router_replay", |stage, case| with_router(stage, case, recorded)),
        row("router_by_token", |stage, case| with_router(stage, case, by_token))
            .any_rows("table")
            .no_benchmark(),
    ]
}

/// Where the experts come from.
#[derive(Clone, Copy)]
pub enum Choice<'a> {
    Recorded(&'a Array),
    ByToken { table: &'a Array, token_ids: &'a Array },
}

/// The ids and the weights.
pub fn replay(
    stage: &mut Stage<'_>,
    tokens: &Tokens,
    router: &Router,
    choice: Choice<'_>,
) -> Outcome<[Array; 2]> {
    let ctx = stage.ctx;
    let shape = [tokens.logits.rows(), router.topk];
    let mut ids = stage.named("ids").output(I32, shape)?;
    let mut weights = stage.named("weights").output(F32, shape)?;
    match choice {
        Choice::Recorded(recorded) => {
            let recorded = stage.named("recorded").input(recorded)?;
            stage.with_router(tokens, router, |logits, options| {
                let ids = ids.view_mut();
                let weights = weights.view_mut();
                typed!(index I = recorded.dtype => {
                    let recorded = recorded.view::<I>();
                    ops::router_replay(ctx, logits.view(), recorded, ids, weights, options)
                })
            })?;
        }
        Choice::ByToken { table, token_ids } => {
            let table = stage.named("table").input(table)?;
            let token_ids = stage.named("token_ids").input(token_ids)?;
            stage.with_router(tokens, router, |logits, options| {
                let logits = logits.view();
                let ids = ids.view_mut();
                let weights = weights.view_mut();
                typed!(index I = token_ids.dtype => {
                    let token_ids = token_ids.view::<I>();
                    ops::router_by_token(ctx, logits, table.view(), token_ids, ids, weights, options)
                })
            })?;
        }
    }
    Ok([ids.read()?, weights.read()?])
}

/// Demands these ids, but none for padding, and the reference's weights for them.
pub fn check(
    stage: &mut Stage<'_>,
    tokens: &Tokens,
    router: &Router,
    choice: Choice<'_>,
    mut wanted_ids: Vec<Vec<i64>>,
) -> Outcome {
    let logits_read = if router.score == Score::Softmax { tokens.logits.cols } else { router.topk };
    stage.least_bytes(wanted_ids.len() * (4 * logits_read + 12 * router.topk));
    let [ids, weights] = replay(stage, tokens, router, choice)?;
    stage.verify(|_| {
        let padding = wanted_ids.iter_mut().zip(tokens.live()).filter(|(_, live)| !live);
        padding.for_each(|(slots, _)| slots.fill(-1));
        ids.expect(&Array::of_ints(I32, router.topk, &wanted_ids), "ids")?;
        let logits = exact(&tokens.logits);
        let of_token = |t: usize| router.weights(&logits[t], &wanted_ids[t]);
        let wanted = Vec::from_iter((0..ids.rows()).map(of_token));
        let wanted = floats(F32, ids.shape(), |t, k| wanted[t][k] as f32);
        tolerance::router(&weights, &wanted, "weights", 1e-9)
    })
}

/// The logits of padding are NaN.
fn any_tokens(stage: &mut Stage<'_>, case: Case) -> Tokens {
    let logits = stage.draw(F32, [case.rows, case.experts], |rng, dtype, shape| {
        floats(dtype, shape, |_, _| 3.0 * signed(rng))
    });
    with_padding(stage, logits)
}

/// The ids of padding would be faults.
fn recorded(stage: &mut Stage<'_>, case: Case, router: &Router) -> Outcome {
    let tokens = any_tokens(stage, case);
    let ids = stage.routing(case).ids;
    let live = tokens.live();
    let id = |t: usize, k: usize| if live[t] { ids.bits[t][k] } else { 9999 };
    let recorded = Array::from_fn(ids.dtype, ids.shape(), id);
    check(stage, &tokens, router, Choice::Recorded(&recorded), ids.ints())
}

/// The token ids of padding would be faults.
fn by_token(stage: &mut Stage<'_>, case: Case, router: &Router) -> Outcome {
    let tokens = any_tokens(stage, case);
    let rows = stage.rng.usize(1..50);
    let table = stage.routing(Case { rows, ..case }).ids.ints();
    let draw_token = |live| if live { stage.rng.i64(0..table.len() as i64) } else { -100 };
    let token_ids = Vec::from_iter(tokens.live().into_iter().map(draw_token));
    let ids = token_ids.iter().map(|&id| table[id.max(0) as usize].clone()).collect();
    let choice = Choice::ByToken {
        table: &Array::of_ints(I32, case.topk, &table),
        token_ids: &Array::column(stage.vary(I32, random::index_type), &token_ids),
    };
    check(stage, &tokens, router, choice, ids)
}
