//! Bad input gives an error that names it, and leaves no rank waiting.

use anyhow::ensure;
use fused_moe::DType::{BF16, F16, F32};
use fused_moe::ErrorKind::{Argument, Comm, Mismatch};
use fused_moe::comm::{Communicator, ThreadComm};
use fused_moe::ops::{self, AdamwOptions, AdamwState, GradientNorm};
use fused_moe::optim::{Options, Parameter, StatePlacement, shard_optimizer};
use fused_moe::shard::{Sharding, Share, reshard};
use fused_moe::{Context, Matrix, bf16};

use crate::common::ranks::on_ranks;
use crate::common::{Outcome, expect_error, tests};

tests! {
    cpu: lists_must_fit_together, settings_are_checked, a_failing_rank_stops_the_others,
        a_step_can_start_again_after_a_load;
    every_device: calls_are_checked, ops_check_their_operands;
}

fn lists_must_fit_together(ctx: &Context) -> Outcome {
    on_ranks(ctx, 2, |ctx, comm| {
        let (rank, whole, options) = (comm.rank(), Share::whole([4])?, Options::default());
        let part = |ranges: [_; 2]| -> Outcome<_> {
            Ok(Parameter::new("w", F32, whole.clone().select(0, ranges.into_iter().nth(rank))?))
        };
        let w = Parameter::new("w", F32, &whole);
        for (parameters, kind, text) in [
            (vec![w.clone(); 1 + rank], Argument, "on rank 1: \"w\" is listed twice"),
            (vec![Parameter::new("w", F16, &whole)], Argument, "it is f16"),
            (vec![Parameter::new("w", F32, whole.clone().flattened(0..2)?)], Argument, "flattened"),
            (vec![w.clone().gradient_terms(0..3, 2)], Argument, "0..3 is not a range of its 2"),
            (vec![w.clone().gradient_terms(0..1, usize::MAX)], Argument, "expected 1 to"),
            (vec![w.clone().learning_rate_factor(-1.0)], Argument, "`learning_rate` is -1"),
            (vec![w.clone().weight_decay(rank as f32)], Mismatch, "but rank 1 has"),
            (
                vec![w.clone().gradient_terms(rank..rank + 1, 3)],
                Mismatch,
                "in partial 2, no rank holds",
            ),
            (vec![part([0..3, 2..4])?], Mismatch, "distinct shares have 5"),
            (vec![part([0..2, 1..3])?], Mismatch, "no rank holds [3:4]"),
        ] {
            let result = shard_optimizer(ctx, comm, &parameters, StatePlacement::Follow, &options);
            expect_error(result, kind, &[text])?;
        }
        let half = |_: &Parameter| whole.clone().flattened(0..2);
        let other = |_: &Parameter| Share::whole([5]);
        for (placement, options, kind, text) in [
            (StatePlacement::Function(&half), options, Mismatch, "the state: \"w\": no rank holds"),
            (StatePlacement::Function(&other), options, Argument, "placed as [5]"),
            (StatePlacement::Stage1(Sharding::None), options, Argument, "a stage needs"),
            (
                StatePlacement::Follow,
                options.max_norm(1.0 + rank as f32),
                Mismatch,
                "but rank 1 has",
            ),
        ] {
            let result = shard_optimizer(ctx, comm, std::slice::from_ref(&w), placement, &options);
            expect_error(result, kind, &[text])?;
        }
        Ok(())
    })
    .map(drop)
}

fn settings_are_checked(ctx: &Context) -> Outcome {
    let usual = Options::default();
    for (options, text) in [
        (usual.betas(0.9, 1.0), "`betas` are [0.9, 1.0]"),
        (usual.epsilon(0.0), "`epsilon` is 0"),
        (usual.weight_decay(f32::NAN), "`weight_decay` is NaN"),
        (usual.max_norm(f32::NAN), "`max_norm` is NaN"),
        (usual.moments(F16), "not f16"),
        (usual.moments(fused_moe::DType::BF16), "would stall"),
        (usual.ema(1.5, 1), "decay is 1.5"),
        (usual.ema(0.5, 0), "every 0 steps"),
    ] {
        let result =
            shard_optimizer(ctx, &mut ThreadComm::solo(), &[], StatePlacement::Follow, &options);
        expect_error(result, Argument, &[text])?;
    }
    Ok(())
}

fn a_failing_rank_stops_the_others(ctx: &Context) -> Outcome {
    on_ranks(ctx, 3, |ctx, comm| {
        let parameters = [Parameter::new("w", F32, Share::whole([4])?)];
        let mut optimizer =
            shard_optimizer(ctx, comm, &parameters, StatePlacement::Follow, &Options::default())?;
        let (len, kind) = if comm.rank() == 1 { (5, Argument) } else { (4, Comm) };
        let result = optimizer.step(ctx, comm, [&mut Matrix::zeros(ctx, [len, 1])?], 0.1);
        expect_error(result, kind, &["\"w\": its gradient is [5, 1], expected 4 elements"])
    })
    .map(drop)
}

fn calls_are_checked(ctx: &Context) -> Outcome {
    let (comm, parameters) =
        (&mut ThreadComm::solo(), [Parameter::new("w", BF16, Share::whole([2, 2])?)]);
    let mut optimizer =
        shard_optimizer(ctx, comm, &parameters, StatePlacement::Follow, &Options::default())?;
    let (mut gradients, mut wide) = (optimizer.new_gradients(ctx)?, Matrix::zeros(ctx, [2, 3])?);
    let gapped = wide.view_mut().slice_cols(..2)?;
    expect_error(optimizer.step(ctx, comm, [gapped], 0.1), Argument, &["\"w\"", "row stride"])?;
    expect_error(
        optimizer.step(ctx, comm, &mut gradients[..0], 0.1),
        Argument,
        &["0 gradients for 1"],
    )?;
    expect_error(optimizer.step(ctx, comm, &mut gradients, f32::NAN), Argument, &["is NaN"])?;
    expect_error(optimizer.set_weights(ctx, comm, [&wide]), Argument, &["its weight is [2, 3]"])?;
    expect_error(optimizer.update(ctx, comm, 0.1), Argument, &["have not been reduced"])?;
    expect_error(optimizer.gather(ctx, comm, 7), Argument, &["no parameter is in group 7"])?;
    expect_error(optimizer.weight(1), Argument, &["no parameter 1 among 1"])?;
    let stranger = &mut ThreadComm::group(2)?.remove(1);
    expect_error(optimizer.update(ctx, stranger, 0.1), Argument, &["not for rank 1 of 2"])?;
    if ctx.is_cuda() {
        let mut on_host = optimizer.new_gradients(&Context::cpu())?;
        expect_error(optimizer.step(ctx, comm, &mut on_host, 0.1), Argument, &["host memory"])?;
        expect_error(optimizer.state(&Context::cpu()), Argument, &["the context uses host"])?;
    }
    optimizer.reduce(ctx, comm, 0, &mut gradients)?;
    expect_error(optimizer.reduce(ctx, comm, 0, &mut gradients), Argument, &["already"])?;
    optimizer.update(ctx, comm, 0.1)?;
    ensure!(optimizer.report(ctx, comm)?.steps == 1);
    Ok(())
}

fn ops_check_their_operands(ctx: &Context) -> Outcome {
    let [mut weight, mut m, mut v, gradient, mut long] =
        [2, 2, 2, 2, 3].map(|cols| Matrix::<f32>::zeros(ctx, [1, cols]).unwrap());
    let (options, mut narrow) = (AdamwOptions::default(), Matrix::<bf16>::zeros(ctx, [1, 2])?);
    let state = AdamwState::new(&mut m, &mut v, &gradient);
    expect_error(
        ops::adamw(ctx, &gradient, &mut narrow, state, None, options),
        Argument,
        &["needs a master"],
    )?;
    let state = AdamwState::new(&mut m, &mut long, &gradient);
    expect_error(
        ops::adamw(ctx, &gradient, &mut weight, state, None, options),
        Argument,
        &["`moment2` has shape [1, 3]"],
    )?;
    let state = AdamwState::new(&mut m, &mut v, &long);
    expect_error(
        ops::adamw(ctx, &gradient, &mut weight, state, None, options),
        Argument,
        &["`powers`"],
    )?;
    expect_error(ops::advance_betas(ctx, &mut long, None, options), Argument, &["`powers`"])?;
    expect_error(
        GradientNorm::new(ctx)?.finish(ctx, &mut ThreadComm::solo(), 0.0),
        Argument,
        &["`max_norm` is 0"],
    )
}

fn a_step_can_start_again_after_a_load(ctx: &Context) -> Outcome {
    let (comm, one) = (&mut ThreadComm::solo(), Share::whole([1])?);
    let parameters = [Parameter::new("a", F32, &one), Parameter::new("b", F32, &one).group(1)];
    let mut new =
        || shard_optimizer(ctx, comm, &parameters, StatePlacement::Follow, &Options::default());
    let (saved, mut failed) = (new()?, new()?);
    let gradient = |value: f32| Matrix::from_slice(ctx, &[value], [1, 1]);
    failed.reduce(ctx, comm, 0, [&mut gradient(100.0)?])?;

    reshard(ctx, comm, &saved.state(ctx)?, &mut failed.state_mut(ctx)?)?;
    failed.step(ctx, comm, [&mut gradient(3.0)?, &mut gradient(4.0)?], 0.1)?;
    ensure!(failed.report(ctx, comm)?.gradient_norm == 5.0);

    for group in 0..2 {
        failed.reduce(ctx, comm, group, [&mut gradient(100.0)?])?;
    }
    reshard(ctx, comm, &saved.state(ctx)?, &mut failed.state_mut(ctx)?)?;
    failed.reduce(ctx, comm, 0, [&mut gradient(3.0)?])?;
    expect_error(failed.update(ctx, comm, 0.1), Argument, &["group 1 have not been reduced"])
}
