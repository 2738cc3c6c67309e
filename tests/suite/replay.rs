//! `router_replay`, `router_by_token` and the router's divisors, beyond their rows of the table.

use fused_moe::DType::{F32, I32, I64};
use fused_moe::{Context, Error, ErrorKind};

use crate::arguments::refused;
use crate::cases::{Case, for_all};
use crate::common::routing::{Divisor, Router, RoutingOps, Tokens};
use crate::common::{Array, Outcome, Stage, expect_error, gradient, tests};
use crate::random::{self, floats, signed};
use crate::router::extreme_tokens;
use crate::table::ops::replay::{Choice, check, replay};
use crate::table::ops::router::{DIVISORS, SCORES, any_router};

tests! {
    every_device: the_routers_own_choice_has_its_bits, the_gradient_matches_finite_differences,
        an_empty_slot_weighs_nothing, bad_ids_are_reported, bad_divisors_are_refused;
    cuda: has_the_bits_of_the_cpu;
}

fn the_routers_own_choice_has_its_bits(ctx: &Context) -> Outcome {
    let check = |stage: &mut Stage<'_>, case: Case| {
        let router = any_router(&mut stage.rng, case);
        let tokens = extreme_tokens(&mut stage.rng, case);
        let [ids, weights] = stage.router(&tokens, &router)?;
        let replayed = replay(stage, &tokens, &router, Choice::Recorded(&ids))?;
        replayed[0].expect(&ids, "ids")?;
        replayed[1].expect(&weights, "weights")
    };
    for_all(ctx, check)?;
    // The router has code of its own for these sizes.
    (0..8).try_for_each(|seed| Case { experts: 256, topk: 8, seed, ..Case::PLAIN }.run(ctx, check))
}

/// The tokens have every pattern of empty slots, whose `dweights` are NaN.
fn the_gradient_matches_finite_differences(ctx: &Context) -> Outcome {
    let stage = &mut Stage::tight(ctx);
    let id = |t: usize, k: usize| if t >> k & 1 == 0 { ((t + 2 * k) % 5) as u64 } else { !0 };
    let ids = Array::from_fn(I64, [16, 3], id);
    let plain = Router { scale: 2.5, ..Router::plain(3) };
    let normalized = DIVISORS.map(|divisor| Router { divisor, ..plain.clone() });
    for router in normalized.into_iter().chain([Router { normalize: false, ..plain }]) {
        for score in SCORES {
            let router = Router { score, ..router.clone() };
            let tokens = Tokens::from(floats(F32, [16, 5], |_, _| 3.0 * signed(&mut stage.rng)));
            let dweights = floats(F32, ids.shape(), |_, _| signed(&mut stage.rng));
            let spoil = |t: usize, k: usize| if id(t, k) == !0 { !0 } else { dweights.bits[t][k] };
            let spoiled = Array::from_fn(F32, ids.shape(), spoil);
            let found = stage.router_bwd(&tokens, &router, &ids, &spoiled)?;
            let ids = ids.ints();
            gradient::expect(&found, "dlogits", &tokens.logits, &dweights, |logits| {
                logits.iter().zip(&ids).map(|(logits, ids)| router.weights(logits, ids)).collect()
            })?;
        }
    }
    Ok(())
}

/// Even where the divisor is 0 or NaN, or the scale negative.
fn an_empty_slot_weighs_nothing(ctx: &Context) -> Outcome {
    let tokens = floats(F32, [3, 2], |t, _| if t == 1 { f32::NAN } else { 1.0 }).into();
    let recorded = Array::of_ints(I32, 2, &[vec![-1, -1], vec![-1, 0], vec![1, -1]]);
    let router = Router { divisor: Divisor::Plus(0.0), scale: -1.0, ..Router::plain(2) };
    let found = replay(&mut Stage::tight(ctx), &tokens, &router, Choice::Recorded(&recorded))?;
    let wanted = [vec![0.0, 0.0], vec![0.0, f32::NAN], vec![-1.0, 0.0]];
    found[1].expect(&Array::of_floats(F32, 2, &wanted), "weights")
}

/// The first error of the ops that `run` calls.
fn error_of(
    ctx: &Context,
    run: impl FnOnce(&mut Stage<'_>) -> Outcome,
) -> Outcome<Result<(), Error>> {
    let stage = &mut Stage::tight(ctx);
    stage.faults = Some(Vec::new());
    run(stage)?;
    Ok(stage.faults.take().into_iter().flatten().next().map_or(Ok(()), Err))
}

/// A bad id counts as none, and the other slots are still routed.
fn bad_ids_are_reported(ctx: &Context) -> Outcome {
    let tokens = floats(F32, [2, 4], |t, e| (t + e) as f32).into();
    let expect_fault = |choice: Choice<'_>, second_token: [i64; 2], problem: String| {
        let ids = vec![vec![3, 0], second_token.into()];
        let error = error_of(ctx, |stage| check(stage, &tokens, &Router::plain(2), choice, ids))?;
        expect_error(error, ErrorKind::Index, &[&problem])
    };
    let table = |id| Array::of_ints(I32, 2, &[vec![3, 0], vec![9, 9], vec![1, id]]);
    for id in [4, -2, 1, (1 << 32) + 2] {
        let problem = format!("{} expert {id} in row", if id == 1 { "repeats" } else { "names" });
        let recorded = &Array::of_ints(I64, 2, &[vec![3, 0], vec![1, id]]);
        let message = format!("router_replay: `recorded` {problem} 1");
        expect_fault(Choice::Recorded(recorded), [1, -1], message)?;
        if i32::try_from(id).is_ok() {
            let token_ids = &Array::column(I32, &[0, 2]);
            let choice = Choice::ByToken { table: &table(id), token_ids };
            expect_fault(choice, [1, -1], format!("router_by_token: `table` {problem} 2"))?;
        }
    }
    for id in [3, -1, 1 << 32] {
        let choice = Choice::ByToken { table: &table(2), token_ids: &Array::column(I64, &[0, id]) };
        let message = format!("router_by_token: `token_ids` names token {id} in row 1");
        expect_fault(choice, [-1, -1], message)?;
    }
    Ok(())
}

fn bad_divisors_are_refused(ctx: &Context) -> Outcome {
    let tokens = floats(F32, [1, 2], |_, _| 0.0).into();
    for (divisor, problem) in [
        (Divisor::Plus(-1.0), "`norm_epsilon` is -1, expected a finite number from 0 up"),
        (Divisor::Plus(f32::INFINITY), "`norm_epsilon` is inf"),
        (Divisor::AtLeast(f32::NAN), "`norm_min` is NaN"),
    ] {
        let router = Router { divisor, ..Router::plain(1) };
        refused(error_of(ctx, |stage| stage.router(&tokens, &router).map(drop))?, problem);
    }
    Ok(())
}

fn has_the_bits_of_the_cpu(ctx: &Context) -> Outcome {
    let cpu = Context::cpu();
    for_all(ctx, |stage, case| {
        let router = any_router(&mut stage.rng, case);
        let tokens = extreme_tokens(&mut stage.rng, case);
        let choice = Choice::Recorded(&random::routing(&mut stage.rng, case).ids);
        let [_, wanted] = replay(&mut Stage::tight(&cpu), &tokens, &router, choice)?;
        replay(stage, &tokens, &router, choice)?[1].expect(&wanted, "weights")
    })
}
