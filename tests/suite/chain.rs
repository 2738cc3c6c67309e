//! Ops in the combinations that trainers use.

use fused_moe::ops::{
    self, AuxLossOptions, DequantizeOptions, DropOptions, PlanOptions, ProbsMove, QuantizeOptions,
    RouterOptions, Scope, Score, SwigluOptions, ZLossOptions, ZipGrads, ZipOptions,
};
use fused_moe::{
    Block, Context, ErrorKind, F8E4M3, Matrix, Quantized, Recipe, ScaleLayout, Scheme, bf16,
};

use crate::common::ranks::relative_error;
use crate::common::{Outcome, Sim, expect_error, tests};

tests! {
    sim: a_training_step_only_enqueues;
    every_device: experts_can_have_a_fixed_number_of_rows, valid_slots_can_be_packed;
}

/// Every op of a forward and a backward pass, of which none has been called before but `plan`.
/// Matrix products are not ops, so an expert is its activation alone. `around` runs the step.
/// Gives the gradients of the input and of the logits.
fn training_step(
    ctx: &Context,
    around: impl FnOnce(&mut dyn FnMut() -> Outcome) -> Outcome,
) -> Outcome<[Vec<f32>; 2]> {
    let ([tokens, hidden, experts, topk], mut rng) =
        ([150, 256, 8, 2], fastrand::Rng::with_seed(1));
    let mut random = |len| (0..len).map(|_| 2.0 * rng.f32() - 1.0).collect::<Vec<_>>();
    let narrow = |values: Vec<f32>| values.into_iter().map(bf16::from_f32).collect::<Vec<_>>();
    let x = Matrix::from_slice(ctx, &narrow(random(tokens * hidden)), [tokens, hidden])?;
    let dout = Matrix::from_slice(ctx, &narrow(random(tokens * hidden)), [tokens, hidden])?;
    let logits = Matrix::from_slice(ctx, &random(tokens * experts), [tokens, experts])?;

    let (floats, halves) =
        (|shape| Matrix::<f32>::zeros(ctx, shape), |shape| Matrix::<bf16>::zeros(ctx, shape));
    let fp8 = |shape, scheme| Quantized::<F8E4M3>::zeros(ctx, shape, scheme);
    let operand =
        Scheme::new(Block::B1x128, Recipe::PaddlePow2).with_layout(ScaleLayout::ColumnMajor);
    let mut ids = Matrix::from_slice(ctx, &vec![-1; tokens * topk], [tokens, topk])?;
    let mut plan = ops::plan(ctx, &ids, PlanOptions::new(experts).alignment(128))?;
    let (rows, slots) = ([plan.capacity(), hidden], ids.shape());
    let (mut weights, mut dweights, mut dlogits) =
        (floats(slots)?, floats(slots)?, floats(logits.shape())?);
    let (mut counts, mut bias, mut losses) =
        (Matrix::zeros(ctx, [experts, 1])?, floats([experts, 1])?, floats([2, 1])?);
    let (mut p, mut dp, mut out) =
        (floats([rows[0], 1])?, floats([rows[0], 1])?, halves(x.shape())?);
    let (mut x_rows, mut y_rows) = (fp8(rows, operand)?, fp8(rows, operand)?);
    let mut grouped = fp8([hidden, rows[0]], operand.grouped())?;
    let mut stack =
        fp8([2 * hidden, tokens], Scheme::new(Block::B128x128, Recipe::Paddle).stacked(2))?;
    let (mut gate, mut up, mut y, mut dy) =
        (halves(rows)?, halves(rows)?, halves(rows)?, halves(rows)?);
    let (mut sums, mut dx) =
        ([floats([128, hidden])?, floats([tokens - 128, hidden])?], floats(x.shape())?);

    around(&mut || {
        let router = RouterOptions::new(Score::Sigmoid).bias(&bias).groups(4, 2, 2).scale(2.5);
        let (aux, z) = (AuxLossOptions::new(Score::Sigmoid, topk, 0.01), ZLossOptions::new(0.001));
        ops::quantize_stack(ctx, [&x, &dout], &mut stack, QuantizeOptions::default().transposed())?;
        ops::router(ctx, &logits, &mut ids, &mut weights, router)?;
        ops::count_experts(ctx, &ids, &mut counts, Scope::Batch)?;
        ops::aux_loss(ctx, &logits, &counts, losses.view_mut().slice_rows(..1)?, aux)?;
        ops::z_loss(ctx, &logits, losses.view_mut().slice_rows(1..)?, z)?;
        plan.update(ctx, &ids)?;
        ops::drop_over_capacity(ctx, &plan, &mut ids, &mut weights, DropOptions::by_weight(1.0))?;
        plan.update(ctx, &ids)?;

        let (quantize, dequantize) = (
            QuantizeOptions::default().stop_at(&plan),
            DequantizeOptions::default().stop_at(&plan),
        );
        ops::move_probs(ctx, ProbsMove::SlotsToRows(&plan, weights.view()), &mut p)?;
        let swiglu = SwigluOptions::default().weights(&p).clamp(0.9).stop_at(&plan);
        ops::quantize_unzip(ctx, &x, &plan, &mut x_rows)?;
        ops::dequantize(ctx, &x_rows, &mut gate, dequantize)?;
        ops::unzip(ctx, &x, &plan, &mut up)?;
        ops::swiglu(ctx, (&gate, &up), &mut y_rows, swiglu)?;
        ops::dequantize(ctx, &y_rows, &mut y, dequantize)?;
        ops::zip(ctx, &y, &plan, &mut out, ZipOptions::default())?;

        ops::zip_bwd(ctx, &dout, &plan, ZipGrads::new(&mut dy), ZipOptions::default())?;
        ops::quantize_both(ctx, &dy, &mut y_rows, &mut grouped, quantize)?;
        ops::quantize(ctx, &x_rows, &mut grouped, quantize.transposed())?;
        ops::swiglu_bwd_in_place(ctx, (&mut gate, &mut up), &mut dy, Some(dp.view_mut()), swiglu)?;
        ops::unzip_bwd(ctx, &gate, &plan, &mut out)?;
        for expert in 0..experts {
            // After the drop, each expert has one block of rows.
            let piece = up.view().slice_rows(128 * expert..128 * (expert + 1))?;
            ops::tokens_zip_unique_add_subbatch(
                ctx,
                &mut sums,
                plan.expert_rows(expert, 0..128)?,
                piece,
            )?;
        }
        ops::merge_subbatch_cast(ctx, &sums, &mut dx)?;
        ops::move_probs(ctx, ProbsMove::RowsToSlots(&plan, &[dp.view()]), &mut dweights)?;
        ops::router_bwd(ctx, &logits, &ids, &dweights, &mut dlogits, router)?;
        ops::aux_loss_bwd(ctx, &logits, &counts, &mut dlogits, aux)?;
        ops::z_loss_bwd(ctx, &logits, &mut dlogits, z)?;
        Ok(ops::update_bias(ctx, &counts, &mut bias, 0.001)?)
    })?;
    assert_eq!(plan.read_rows(ctx)?, 128 * experts);
    Ok([dx.to_vec(ctx)?, dlogits.to_vec(ctx)?])
}

fn a_training_step_only_enqueues(ctx: &Context, sim: &Sim) -> Outcome {
    let found = training_step(ctx, |step| {
        sim.take_counters();
        step()?;
        let counted = sim.take_counters();
        assert!(counted.launches > 30, "{counted:?}");
        let stalls = [
            counted.host_waits,
            counted.allocations,
            counted.copies_to_host,
            counted.copies_to_device,
        ];
        assert_eq!(stalls, [0; 4], "{counted:?}");
        Ok(())
    })?;
    // The devices' sigmoids differ in the last bits, which now and then tips a bf16.
    let wanted = training_step(&Context::cpu(), |step| step())?;
    for ((found, wanted), limit) in found.iter().zip(&wanted).zip([1e-3, 1e-5]) {
        let error = relative_error(found, wanted);
        assert!(error < limit, "the devices differ by {error:e}");
    }
    Ok(())
}

fn experts_can_have_a_fixed_number_of_rows(ctx: &Context) -> Outcome {
    let ids = |values: [i32; 4]| Matrix::from_slice(ctx, &values, [4, 1]);
    let x = Matrix::from_slice(ctx, &[1.0f32, 2.0, 3.0, 4.0], [4, 1])?;
    let regroup = |plan: &ops::Plan| -> Outcome<_> {
        let mut out =
            Matrix::from_slice(ctx, &vec![f32::NAN; plan.capacity()], [plan.capacity(), 1])?;
        ops::unzip(ctx, &x, plan, &mut out)?;
        Ok(out.to_vec(ctx)?)
    };
    let single = ops::plan(ctx, &ids([-1, 2, -1, 0])?, PlanOptions::new(3).rows_per_expert(1))?;
    assert_eq!(regroup(&single)?, [4.0, 0.0, 2.0]);
    let mut plan = ops::plan(ctx, &ids([2, -1, 0, 2])?, PlanOptions::new(3).rows_per_expert(2))?;
    assert_eq!(plan.offsets().to_vec(ctx)?, [0, 2, 4, 6]);
    assert_eq!(plan.row_expert().to_vec(ctx)?, [0, -1, -1, -1, 2, 2]);
    assert_eq!(regroup(&plan)?, [3.0, 0.0, 0.0, 0.0, 1.0, 4.0]);

    // The token that does not fit must not spill into the next expert.
    let crowded = plan.update(ctx, &ids([1, 1, 1, 2])?).and_then(|()| ctx.wait());
    expect_error(
        crowded,
        ErrorKind::Capacity,
        &["plan: `rows_per_expert` has 2 rows, but the plan needs 3"],
    )?;
    ctx.clear_fault()?;
    assert_eq!(plan.slot_row().to_vec(ctx)?, [2, 3, -1, 4]);
    assert_eq!(regroup(&plan)?, [0.0, 0.0, 1.0, 2.0, 4.0, 0.0]);
    Ok(())
}

/// The recipe that `src/ops/names.md` gives for `filter_scores`.
fn valid_slots_can_be_packed(ctx: &Context) -> Outcome {
    let ids = Matrix::from_slice(ctx, &[2, -1, 0, -1, 1, 2], [2, 3])?;
    let probs = Matrix::from_slice(ctx, &[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0], [2, 3])?;
    let (mut valid, zeros) = (Matrix::zeros(ctx, [6, 1])?, Matrix::zeros(ctx, [3, 1])?);
    ops::map_experts(ctx, ids.view().reshape([6, 1])?, &zeros, &mut valid)?;
    let plan = ops::plan(ctx, &valid, PlanOptions::new(1))?;
    let (mut packed, mut back) = (Matrix::zeros(ctx, [4, 1])?, Matrix::zeros(ctx, [6, 1])?);
    ops::move_probs(
        ctx,
        ProbsMove::SlotsToRows(&plan, probs.view().reshape([6, 1])?),
        &mut packed,
    )?;
    assert_eq!(packed.to_vec(ctx)?, [1.0, 3.0, 5.0, 6.0]);
    ops::move_probs(ctx, ProbsMove::RowsToSlots(&plan, &[packed.view()]), &mut back)?;
    assert_eq!(back.to_vec(ctx)?, [1.0, 0.0, 3.0, 0.0, 5.0, 6.0]);
    Ok(())
}
