//! `router` and `router_bwd`.

use anyhow::ensure;
use fastrand::Rng;
use fused_moe::Context;
use fused_moe::DType::{F32, I32};
use fused_moe::ops::Score;

use crate::cases::{Case, for_all};
use crate::common::ops::Reference;
use crate::common::routing::{Limit, Router, RoutingOps, Tokens};
use crate::common::{Array, Outcome, Stage, gradient, tests};
use crate::random::{self, signed};
use crate::table::ops::router::{SCORES, any_router, any_slots, backward, forward, padded};

tests! {
    every_device: the_sizes_with_code_of_their_own, any_number_of_ties,
        most_experts_and_slots, more_than_65535_tokens,
        non_finite_rows_give_distinct_ids, negative_keys_stay_within_the_kept_groups,
        a_tiny_score_survives_a_large_bias, a_score_of_zero_has_a_gradient_of_zero,
        the_gradient_matches_finite_differences_after_a_drop;
    cuda: has_the_bits_of_the_cpu;
}

/// Logits so close that rounding decides, or so far apart that scores are subnormal.
pub fn extreme_tokens(rng: &mut Rng, case: Case) -> Tokens {
    let logit = |r: usize, _| signed(rng) * [3e-7, 4.0, 60.0, 300.0][r % 4];
    let logits = random::floats(F32, [case.rows, case.experts], logit);
    padded(rng, logits)
}

fn check(stage: &mut Stage<'_>, case: Case) -> Outcome {
    let router = any_router(&mut stage.rng, case);
    check_router(stage, case, &router)
}

fn check_router(stage: &mut Stage<'_>, case: Case, router: &Router) -> Outcome {
    forward(stage, case, router)?;
    backward(stage, case, router)
}

fn the_sizes_with_code_of_their_own(ctx: &Context) -> Outcome {
    let others = [(Score::Sigmoid, 256, Some([8, 3, 2])), (Score::Softmax, 128, None)];
    for (score, experts, groups) in SCORES.map(|score| (score, 256, None)).into_iter().chain(others)
    {
        let router = Router { score, groups, ..Router::plain(8) };
        Case { rows: 40, experts, topk: 8, ..Case::PLAIN }
            .run_everywhere(ctx, |stage, case| check_router(stage, case, &router))?;
    }
    Ok(())
}

/// Those sizes rank a shortlist of up to 32 experts. Token t has t equal best logits, side by side or
/// as few lanes' own.
fn any_number_of_ties(ctx: &Context) -> Outcome {
    let (stage, router) = (&mut Stage::tight(ctx), Router::plain(8));
    for place in [|e: usize| 255 - e, |e: usize| e % 32 * 8 + e / 32] {
        let logit = |t, e| if place(e) < t { 2.0 } else { -((e * 37 % 256) as f32) / 64.0 };
        let tokens = random::floats(F32, [40, 256], logit).into();
        stage.router(&tokens, &router)?[0]
            .expect(&Reference.router(&tokens, &router)?[0], "ids")?;
    }
    Ok(())
}

/// From 2,856 experts on, fewer warps share a block, and with a group for each expert only one.
fn most_experts_and_slots(ctx: &Context) -> Outcome {
    [32, 2855, 2856, 4096].into_iter().try_for_each(|experts| {
        Case { experts, topk: 32, ..Case::PLAIN }.run_everywhere(ctx, check)
    })?;
    [[4096, 40, 1], [64, 1, 64], [2, 1, 40]].into_iter().try_for_each(|groups| {
        let router = Router { groups: Some(groups), ..Router::plain(32) };
        Case { rows: 2, experts: 4096, topk: 32, ..Case::PLAIN }
            .run(ctx, |stage, case| check_router(stage, case, &router))
    })
}

fn more_than_65535_tokens(ctx: &Context) -> Outcome {
    Case { rows: 66_000, experts: 2, topk: 1, ..Case::PLAIN }.run(ctx, check)
}

fn one_token(logits: &[f32]) -> Tokens {
    Array::of_floats(F32, logits.len(), &[logits.to_vec()]).into()
}

fn non_finite_rows_give_distinct_ids(ctx: &Context) -> Outcome {
    let fills = [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY];
    let tokens = random::floats(F32, [4, 70], |r, _| fills[r]).into();
    for score in SCORES {
        for groups in [None, Some([14, 2, 2])] {
            let router = Router { score, groups, ..Router::plain(8) };
            let [ids, weights] = Stage::tight(ctx).router(&tokens, &router)?;
            ids.expect(&Array::from_fn(I32, [4, 8], |_, k| k as u64), "ids")?;
            let undefined = if score == Score::Softmax { 4 } else { 2 };
            weights.slice(0..undefined).expect(&Array::dirty(F32, [undefined, 8]), "weights")?;
        }
    }
    Ok(())
}

/// Expert 0 has the best key of all, and 0 would beat any key.
fn negative_keys_stay_within_the_kept_groups(ctx: &Context) -> Outcome {
    let bias = Some(vec![-2.0, -9.0, -9.0, -5.0, -3.0, -4.0]);
    let router =
        Router { score: Score::Sigmoid, bias, groups: Some([2, 1, 2]), ..Router::plain(3) };
    let [ids, _] = Stage::tight(ctx).router(&one_token(&[0.0; 6]), &router)?;
    assert_eq!(ids.ints(), [[4, 5, 3]]);
    Ok(())
}

fn a_tiny_score_survives_a_large_bias(ctx: &Context) -> Outcome {
    let bias = Some(vec![0.0, 12.0]);
    let router = Router { score: Score::Sigmoid, bias, normalize: false, ..Router::plain(1) };
    let [ids, weights] = Stage::tight(ctx).router(&one_token(&[0.0, 1e-8f32.ln()]), &router)?;
    let (id, weight) = (ids.ints()[0][0], weights.floats()[0][0]);
    ensure!(id == 1 && (weight / 1e-8 - 1.0).abs() < 1e-5, "expert {id} has weight {weight}");
    Ok(())
}

fn a_score_of_zero_has_a_gradient_of_zero(ctx: &Context) -> Outcome {
    let tokens = one_token(&[-200.0, f32::NEG_INFINITY]);
    let (ids, dweights) = (Array::of_ints(I32, 2, &[vec![0, 1]]), one_token(&[1.0, -2.0]).logits);
    for normalize in [false, true] {
        let router = Router { score: Score::SqrtSoftplus, normalize, ..Router::plain(2) };
        let dlogits = Stage::tight(ctx).router_bwd(&tokens, &router, &ids, &dweights)?;
        assert_eq!(dlogits.floats(), [[0.0, 0.0]]);
    }
    Ok(())
}

/// The first factor drops nothing. The ids are those from before the drop.
fn the_gradient_matches_finite_differences_after_a_drop(ctx: &Context) -> Outcome {
    let (stage, [rows, experts, topk]) = (&mut Stage::tight(ctx), [6, 8, 3]);
    for score in SCORES {
        for (normalize, percent) in [(false, 800), (true, 800), (false, 50), (true, 50)] {
            let router = Router { score, normalize, scale: 2.5, ..Router::plain(topk) };
            let logits = random::floats(F32, [rows, experts], |_, _| 3.0 * signed(&mut stage.rng));
            let tokens = Tokens::from(logits);
            let [ids, weights] = stage.router(&tokens, &router)?;
            let limit = Limit { experts, percent, by_weight: true, padding: None };
            let kept = stage.drop_over(&ids, &weights, limit)?[0].ints();
            assert_eq!(kept.concat().contains(&-1), percent == 50);
            let dweight =
                |t: usize, k: usize| if kept[t][k] < 0 { 0.0 } else { signed(&mut stage.rng) };
            let dweights = random::floats(F32, [rows, topk], dweight);

            let found = stage.router_bwd(&tokens, &router, &ids, &dweights)?;
            let ids = ids.ints();
            gradient::expect(&found, "dlogits", &tokens.logits, &dweights, |logits| {
                (0..rows).map(|t| router.weights(&logits[t], &ids[t])).collect()
            })?;
        }
    }
    Ok(())
}

fn has_the_bits_of_the_cpu(ctx: &Context) -> Outcome {
    let cpu = Context::cpu();
    for_all(ctx, |stage, case| {
        let (rng, twin) = (&mut stage.rng, &mut Stage::tight(&cpu));
        let (tokens, router) = (extreme_tokens(rng, case), any_router(rng, case));
        let [ids, dweights] = any_slots(stage, case);
        let (found, wanted) = (stage.router(&tokens, &router)?, twin.router(&tokens, &router)?);
        found[0].expect(&wanted[0], "ids")?;
        found[1].expect(&wanted[1], "weights")?;
        let wanted = twin.router_bwd(&tokens, &router, &ids, &dweights)?;
        stage.router_bwd(&tokens, &router, &ids, &dweights)?.expect(&wanted, "dlogits")
    })
}
