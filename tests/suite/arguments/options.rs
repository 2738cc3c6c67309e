//! Options and types that an op refuses.

use anyhow::ensure;
use fused_moe::DType::{F32, I32};
use fused_moe::ops::{
    self, Activation, ActivationGrad, DgradOptions, DistinctIndices, DropOptions, GemmOptions,
    Groups, PlanOptions, Scope, WgradOptions,
};
use fused_moe::{Block, Context, F8E4M3, Matrix, Quantized, Recipe, Scheme, bf16};

use super::{attempt, refusal, refused, routing};
use crate::cases::Case;
use crate::common::routing::Router;
use crate::common::{Array, Outcome, Stage, tests};
use crate::table;

tests! {
    every_device: of_the_router, of_balancing, of_the_plan, of_distinct_indices, of_the_gemms;
}

fn refuses(
    ctx: &Context,
    text: &str,
    run: impl FnOnce(&mut Stage<'_>, Case) -> Outcome,
) -> Outcome {
    let message = refusal(attempt(ctx, false, None, run))?;
    ensure!(message.contains(text), "the error is {message:?}, expected {text:?}");
    Ok(())
}

fn of_the_router(ctx: &Context) -> Outcome {
    for (groups, problem) in [
        ([0, 1, 1], "`groups` has a count of 0, which does not divide the 4 experts"),
        ([3, 1, 1], "`groups` has a count of 3, which does not divide the 4 experts"),
        ([2, 0, 1], "`groups` keeps 0, expected 1 to 2"),
        ([2, 3, 1], "`groups` keeps 3, expected 1 to 2"),
        ([2, 1, 0], "`groups` are rated by 0 keys, expected 1 to 2"),
        ([2, 1, 3], "`groups` are rated by 3 keys, expected 1 to 2"),
        ([4, 1, 1], "`ids` has 2 slots per token, but `groups` keeps only 1 experts"),
    ] {
        let router = Router { groups: Some(groups), ..Router::plain(2) };
        refuses(ctx, problem, |stage, case| table::ops::router::forward(stage, case, &router))?;
    }
    Ok(())
}

fn of_balancing(ctx: &Context) -> Outcome {
    refuses(ctx, "`scope` has sequences of 0 tokens, expected at least 1", |stage, _| {
        let ids = stage.input(&routing().ids)?;
        let mut counts = stage.output(I32, [4, 1])?;
        stage.call(|ctx| {
            ops::count_experts(ctx, ids.view::<i32>(), counts.view_mut(), Scope::Sequence(0))
        })
    })?;
    [-0.5, f64::NAN].into_iter().try_for_each(|factor| {
        let text = format!("drop_over_capacity: `factor` is {factor}, expected at least 0");
        refuses(ctx, &text, |stage, _| {
            let plan = stage.make_plan(&routing())?;
            let mut ids = stage.in_place(&routing().ids)?;
            let mut weights = stage.in_place(&Array::blank(F32, [3, 2]))?;
            let options = DropOptions::by_weight(factor);
            stage.call(|ctx| {
                ops::drop_over_capacity(ctx, &plan, ids.view_mut(), weights.view_mut(), options)
            })
        })
    })
}

fn of_the_plan(ctx: &Context) -> Outcome {
    let plan = |topk, options| ops::plan(ctx, &Matrix::<i32>::zeros(ctx, [3, topk])?, options);
    let options = PlanOptions::new(4);
    refused(plan(1, PlanOptions::new(4097)), "plan: 4097 experts are more than 4096");
    refused(plan(1, options.alignment(0)), "plan: `alignment` is 0, expected at least 1");
    refused(
        plan(1, options.alignment(1 << 30)),
        "row numbers up to 3221225472, more than 2147483647",
    );
    refused(plan(1, options.alignment(usize::MAX)), "more than 2147483647");
    refused(plan(1, options.capacity(usize::MAX)), "more than 2147483647");

    let mut plan = Stage::tight(ctx).make_plan(&routing())?;
    refused(
        plan.update(ctx, &Matrix::from_slice(ctx, &[-1; 6], [2, 3])?),
        "`ids` has shape [2, 3]",
    );
    assert_eq!(plan.read_rows(ctx)?, 4);
    refused(plan.row_range(2..7), "2..7 is not a range within 6 rows of the plan");
    refused(plan.expert_rows(4, 0..1), "there is no expert 4 in a plan of 4");
    refused(plan.expert_rows(0, 0..usize::MAX), "is not a range within 2147483647 rows");
    Ok(())
}

fn of_distinct_indices(ctx: &Context) -> Outcome {
    let index = Matrix::<i32>::zeros(ctx, [1, 1])?;
    refused(DistinctIndices::new(ctx, &index, 1 << 31), "1 indices into 2147483648 tokens");
    Ok(())
}

fn of_the_gemms(ctx: &Context) -> Outcome {
    let plan = Stage::tight(ctx).make_plan(&routing())?;
    let x = Matrix::<f32>::zeros(ctx, [4, 4])?;
    let weights = Matrix::<f32>::zeros(ctx, [16, 4])?;
    let mut narrow = Matrix::<bf16>::zeros(ctx, [4, 4])?;
    let mut out = Matrix::<f32>::zeros(ctx, [4, 4])?;
    let plain = GemmOptions::default;
    refused(
        ops::grouped_gemm(ctx, &x, &weights, &plan, &mut narrow, plain()),
        "`out` is bf16, expected f32",
    );
    let offsets = Groups::from_offsets(plan.offsets());
    refused(
        ops::grouped_gemm(ctx, &x, &weights, offsets, &mut out, plain().gather()),
        "only the groups of a plan",
    );
    let mut kept = Matrix::<f32>::zeros(ctx, [4, 4])?;
    let options = plain().pre_activation(&mut kept);
    refused(ops::grouped_gemm(ctx, &x, &weights, &plan, &mut out, options), "needs an activation");
    let options = plain().activation(Activation::swiglu().clamp(0.0));
    let half = out.view_mut().slice_cols(..2)?;
    refused(ops::grouped_gemm(ctx, &x, &weights, &plan, half, options), "`clamp` is 0");
    let options = DgradOptions::default().transposed_weights();
    refused(ops::grouped_gemm_dgrad(ctx, &x, &weights, &plan, &mut out, options), "expected e4m3");

    let gradient = ActivationGrad::new(Activation::swiglu(), &x);
    let odd = out.view_mut().slice_cols(..3)?;
    let options = DgradOptions::default().activation(gradient);
    let result = ops::grouped_gemm_dgrad(ctx, &x, &weights, &plan, odd, options);
    refused(result, "`dx` has 3 columns, expected an even number");

    // One matrix of all experts would have blocks that straddle two.
    let unstacked = Scheme::new(Block::B128x128, Recipe::Paddle);
    let codes =
        Quantized::<F8E4M3>::zeros(ctx, [4, 4], Scheme::new(Block::B1x128, Recipe::Paddle))?;
    let unstacked = Quantized::<F8E4M3>::zeros(ctx, [16, 4], unstacked)?;
    let result = ops::grouped_gemm(ctx, &codes, &unstacked, &plan, &mut out, plain());
    refused(result, "expected a stack of 4 in 128x128 blocks");

    let mut dweights = Matrix::zeros(ctx, [16, 4])?;
    let result =
        ops::grouped_gemm_wgrad(ctx, &x, &narrow, &plan, &mut dweights, Default::default());
    refused(result, "`x` is bf16, expected f32");
    let options = WgradOptions::default().only(&[true; 3]);
    refused(
        ops::grouped_gemm_wgrad(ctx, &x, &x, &plan, &mut dweights, options),
        "`trained` has 3 entries, expected 4",
    );
    Ok(())
}
