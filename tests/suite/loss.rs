//! `aux_loss`, `z_loss` and their gradients.

use fastrand::Rng;
use fused_moe::DType::{F32, U8};
use fused_moe::ops::{self, AuxLossOptions, PlanOptions, Score, ZLossOptions};
use fused_moe::{Context, Matrix};

use crate::cases::{Case, for_all};
use crate::common::routing::{Loss, RoutingOps, Tokens};
use crate::common::{Array, Outcome, Stage, gradient, tests};
use crate::random::{self, pick};
use crate::router::extreme_tokens;
use crate::table::ops::balance::any_sequence;
use crate::table::ops::loss::{Z_LOSS, any_logits, aux_loss, backward, forward};
use crate::table::ops::router::SCORES;

tests! {
    every_device: more_than_65535_tokens,
        gradients_match_finite_differences, padding_is_as_if_absent,
        an_even_load_costs_the_coefficient, threads_take_turns_in_the_workspace;
    cuda: have_the_bits_of_the_cpu;
}

fn both_losses(rng: &mut Rng, case: Case) -> [Loss; 2] {
    let (score, sequence) = (pick(rng, &SCORES), any_sequence(rng, case.rows));
    [aux_loss(rng, case, score, sequence), Z_LOSS]
}

fn zeros(tokens: &Tokens) -> Array {
    Array::from_fn(F32, tokens.logits.shape(), |_, _| 0)
}

/// Parts of several tokens straddle sequences, which straddle the tiles of the mask.
fn more_than_65535_tokens(ctx: &Context) -> Outcome {
    Case { rows: 66_000, experts: 2, topk: 1, ..Case::PLAIN }.run(ctx, |stage, case| {
        let is_padding = |t: usize, _| u64::from(t % 7 > 2 || t % 9000 < 2500);
        let padding = Some(Array::from_fn(U8, [case.rows, 1], is_padding));
        let tokens = Tokens { logits: any_logits(&mut stage.rng, case), padding };
        let losses = [aux_loss(&mut stage.rng, case, Score::Sigmoid, Some(1000)), Z_LOSS];
        for loss in losses {
            forward(stage, &tokens, &loss)?;
            backward(stage, &tokens, &loss)?;
            let on_cpu = Stage::tight(&Context::cpu()).loss(&tokens, &loss)?;
            stage.loss(&tokens, &loss)?.expect(&on_cpu, "loss")?;
        }
        Ok(())
    })
}

fn gradients_match_finite_differences(ctx: &Context) -> Outcome {
    let (stage, case) = (&mut Stage::tight(ctx), Case::PLAIN);
    let mut losses = vec![Z_LOSS];
    for score in SCORES {
        losses.extend([None, Some(4)].map(|length| aux_loss(&mut stage.rng, case, score, length)));
    }
    let padding = Some(Array::column(U8, &[0, 1, 0, 0, 0, 0, 1, 1, 1]));
    let tokens = Tokens { logits: any_logits(&mut stage.rng, case), padding };
    let one = Array::of_floats(F32, 1, &[vec![1.0]]);
    losses.iter().try_for_each(|loss| {
        let found = stage.loss_bwd(&tokens, loss, &zeros(&tokens))?;
        gradient::expect(&found, "dlogits", &tokens.logits, &one, |logits| {
            vec![vec![loss.evaluate(logits, &tokens.live()).0]]
        })
    })
}

/// The padding makes up a whole sequence and the end of another.
fn padding_is_as_if_absent(ctx: &Context) -> Outcome {
    let (stage, case) = (&mut Stage::tight(ctx), Case { rows: 6, ..Case::PLAIN });
    let short = Tokens::from(any_logits(&mut stage.rng, case));
    let from = |first: usize| Tokens {
        logits: short.logits.clone().resized(12),
        padding: Some(Array::from_fn(U8, [12, 1], |t, _| (t >= first).into())),
    };
    let [per_batch, per_sequence] =
        [None, Some(4)].map(|length| aux_loss(&mut stage.rng, case, Score::Softmax, length));
    for mut loss in [Z_LOSS, per_batch, per_sequence] {
        let wanted = [stage.loss(&short, &loss)?, stage.loss_bwd(&short, &loss, &zeros(&short))?];
        if let Some(aux) = loss.aux.as_mut().filter(|aux| aux.sequence.is_some()) {
            aux.counts.push(vec![7; case.experts]);
        }
        stage.loss(&from(6), &loss)?.expect(&wanted[0], "loss")?;
        let dlogits = stage.loss_bwd(&from(6), &loss, &zeros(&short).resized(12))?;
        dlogits.expect_bits(&wanted[1].clone().resized(12), "dlogits")?;
        assert_eq!(stage.loss(&from(0), &loss)?.bits, [[0]]);
    }
    Ok(())
}

/// With the counts of a plan.
fn an_even_load_costs_the_coefficient(ctx: &Context) -> Outcome {
    let ids = Matrix::from_slice(ctx, &[0, 1, 2, 3, 3, 0, 1, 2], [4, 2])?;
    let plan = ops::plan(ctx, &ids, PlanOptions::new(4).alignment(8))?;
    let (logits, mut loss) = (Matrix::zeros(ctx, [4, 4])?, Matrix::zeros(ctx, [1, 1])?);
    let options = AuxLossOptions::new(Score::Sigmoid, 2, 0.125);
    ops::aux_loss(ctx, &logits, plan.counts(), &mut loss, options)?;
    assert_eq!(loss.to_vec(ctx)?, [0.125]);
    Ok(())
}

/// With one expert, the z-loss is the square of the logit.
fn threads_take_turns_in_the_workspace(ctx: &Context) -> Outcome {
    let work = |logit: f32| -> Outcome {
        let logits = Matrix::from_slice(ctx, &[logit; 64], [64, 1])?;
        let mut loss = Matrix::zeros(ctx, [1, 1])?;
        for _ in 0..50 {
            ops::z_loss(ctx, &logits, &mut loss, ZLossOptions::new(1.0))?;
            assert_eq!(loss.to_vec(ctx)?, [logit * logit]);
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads = [1.0, 2.0, 3.0, 4.0].map(|logit| scope.spawn(move || work(logit)));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

fn have_the_bits_of_the_cpu(ctx: &Context) -> Outcome {
    let cpu = Context::cpu();
    for_all(ctx, |stage, case| {
        let (tokens, twin) = (extreme_tokens(&mut stage.rng, case), &mut Stage::tight(&cpu));
        let dlogits = random::rough(&mut stage.rng, F32, tokens.logits.shape());
        both_losses(&mut stage.rng, case).iter().try_for_each(|loss| {
            stage.loss(&tokens, loss)?.expect(&twin.loss(&tokens, loss)?, "loss")?;
            let wanted = twin.loss_bwd(&tokens, loss, &dlogits)?;
            stage.loss_bwd(&tokens, loss, &dlogits)?.expect(&wanted, "dlogits")
        })
    })
}
