//! The launch shapes that the benchmarks' sweep tries all give the same bits.

use std::collections::BTreeSet;

use anyhow::ensure;
use fused_moe::ScaleLayout::ColumnMajor;
use fused_moe::comm::ThreadComm;
use fused_moe::ops::{
    self, AdamwOptions, AdamwState, GradientNorm, QuantizeOptions, SwigluOptions,
};
use fused_moe::{Context, Element, F8E4M3, Matrix, Quantized, View, bf16};

use crate::common::ops::{Form, Stack};
use crate::common::{Outcome, Sim, Stage, tests};
use crate::table::fp8::{COLUMNS, ROWS};
use crate::table::traffic::few_tokens;

tests! {
    cuda: all_give_the_same_bits, a_long_run_of_the_norm_does_not_overflow;
    sim: each_launches_differently;
}

/// Neither the warps nor the squares divide evenly among blocks.
const SHAPE: [usize; 2] = [144, 592];

/// Every output of one op for each kernel that has a choice of shapes.
fn results(ctx: &Context, [rows, cols]: [usize; 2]) -> Outcome<Vec<Vec<u8>>> {
    let (rng, mut results) = (&mut fastrand::Rng::with_seed(1), Vec::new());
    let values = Vec::from_iter((0..rows * cols).map(|_| (rng.f32() - 0.5) * 8.0));
    let x = Matrix::from_slice(ctx, &values, [rows, cols])?;
    let fp8 = |form: Form, shape| {
        Quantized::<F8E4M3>::zeros(ctx, form.stored(shape), form.scheme(Stack::Single))
    };
    let (plain, transposed) = (QuantizeOptions::default(), QuantizeOptions::default().transposed());

    let (mut q, mut back) = (fp8(ROWS, x.shape())?, Matrix::<bf16>::zeros(ctx, x.shape())?);
    ops::quantize(ctx, &x, &mut q, plain)?;
    ops::dequantize(ctx, &q, &mut back, Default::default())?;
    let mut across = fp8(COLUMNS.transposed().with_layout(ColumnMajor), x.shape())?;
    ops::quantize(ctx, &q, &mut across, transposed)?;
    let tall = View::from(&x).slice_cols(..32)?;
    let (mut down, mut activated) =
        (fp8(COLUMNS.transposed(), [rows, 16])?, fp8(ROWS, [rows, 16])?);
    ops::swiglu(ctx, tall, &mut down, SwigluOptions::default().transposed())?;
    ops::swiglu(ctx, tall, &mut activated, SwigluOptions::default())?;

    let plan = Stage::tight(ctx).make_plan(&few_tokens(3))?;
    let (tokens, unzipped) = (x.view().slice_rows(..plan.tokens())?, [plan.capacity(), cols]);
    let (mut y, mut y_fp8) = (Matrix::zeros(ctx, unzipped)?, fp8(ROWS, unzipped)?);
    let (mut sum, mut merged) =
        (Matrix::<f32>::zeros(ctx, tokens.shape())?, Matrix::<f32>::zeros(ctx, tokens.shape())?);
    ops::unzip(ctx, tokens, &plan, &mut y)?;
    ops::quantize_unzip(ctx, tokens, &plan, &mut y_fp8)?;
    ops::zip(ctx, &y, &plan, &mut sum, Default::default())?;
    ops::tokens_zip_unique_add_subbatch(ctx, [&mut sum], plan.expert_rows(0, 0..7)?, &y)?;
    ops::merge_subbatch_cast(ctx, [&sum], &mut merged)?;
    let mut half = Matrix::<f32>::zeros(ctx, [plan.tokens(), cols / 2])?;
    ops::swiglu(ctx, &merged, &mut half, SwigluOptions::default())?;

    let mut norm = GradientNorm::new(ctx)?;
    norm.add(ctx, &x)?;
    norm.finish(ctx, &mut ThreadComm::solo(), 1.0)?;
    let (mut m, mut v) =
        (Matrix::<f32>::zeros(ctx, sum.shape())?, Matrix::zeros(ctx, sum.shape())?);
    let powers = Matrix::from_slice(ctx, &[0.9, 0.999], [1, 2])?;
    let state = AdamwState::new(&mut m, &mut v, &powers);
    ops::adamw(ctx, tokens, &mut sum, state, Some(&norm), AdamwOptions::default())?;

    results.extend([norm.read(ctx)?.to_ne_bytes().to_vec(), bits(ctx, back.view())?]);
    for matrix in [y, sum, merged, half, m, v] {
        results.push(bits(ctx, matrix.view())?);
    }
    for matrix in [q, across, down, activated, y_fp8] {
        results.extend([
            bits(ctx, matrix.view().codes())?,
            bits(ctx, matrix.view().scales::<f32>()?)?,
        ]);
    }
    Ok(results)
}

fn bits<T: Element>(ctx: &Context, view: View<'_, T>) -> Outcome<Vec<u8>> {
    Ok(bytemuck::cast_slice(&view.to_vec(ctx)?).to_vec())
}

/// Puts the context in each shape in turn.
fn shapes(ctx: &Context) -> impl Iterator<Item = &'static str> {
    (0..).map_while(|number| ctx.set_launch_shape(number))
}

fn all_give_the_same_bits(ctx: &Context) -> Outcome {
    let usual = results(ctx, SHAPE)?;
    for shape in shapes(ctx).skip(1) {
        let differing = results(ctx, SHAPE)?.iter().zip(&usual).position(|(a, b)| a != b);
        ensure!(differing.is_none(), "output {differing:?} differs with {shape}");
    }
    Ok(())
}

/// The largest number below 2 has the largest square of its bin.
fn a_long_run_of_the_norm_does_not_overflow(ctx: &Context) -> Outcome {
    let x = Matrix::from_slice(ctx, &vec![2f32.next_down(); 1 << 16], [1, 1 << 16])?;
    for shape in shapes(ctx) {
        let mut norm = GradientNorm::new(ctx)?;
        norm.add(ctx, &x)?;
        norm.finish(ctx, &mut ThreadComm::solo(), 1.0)?;
        let found = norm.read(ctx)?;
        ensure!(found == 512f32.next_down(), "the norm is {found} with {shape}");
    }
    Ok(())
}

/// Otherwise the sweep, and the test above, would compare a launch with itself.
fn each_launches_differently(ctx: &Context, sim: &Sim) -> Outcome {
    let mut seen = BTreeSet::new();
    for shape in shapes(ctx).skip(1) {
        let (outcome, launches) = sim.watch(|| results(ctx, SHAPE));
        outcome?;
        let grids = launches.iter().map(|(_, costs)| [costs.block_threads, costs.working_blocks]);
        ensure!(seen.insert(Vec::from_iter(grids)), "{shape} changes nothing");
    }
    ensure!(seen.len() > 1);
    Ok(())
}
