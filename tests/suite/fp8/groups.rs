//! Transposed outputs that hold a matrix for each expert of a plan.

use anyhow::{Context as _, ensure};
use fused_moe::DType::{BF16, F8E4M3, F32};
use fused_moe::ops::{self, QuantizeOptions};
use fused_moe::{Block, Context, ErrorKind, Recipe, ScaleLayout};

use super::draw::{self, BLOCKS, LAYOUTS, SOURCES, Source, for_all};
use super::quantize::check;
use crate::arguments::refused;
use crate::cases::Case;
use crate::common::ops::{Form, Fp8, Gated, Input, Quantizing, Reference, Stack};
use crate::common::{Array, Outcome, Stage, expect_error, tests, typed};

tests! {
    every_device: groups_match_the_reference, empty_and_exactly_full_experts,
        a_group_is_its_expert_quantised_alone, a_short_input_is_a_fault;
}

fn groups_match_the_reference(ctx: &Context) -> Outcome {
    for_all(ctx, &SOURCES, 64, |stage, case| {
        let rng = &mut stage.rng;
        let case = Case { rows: case.rows.max(case.cols), cols: case.rows.min(case.cols), ..case };
        let form = Form::grouped(draw::form(rng, case.types[1], &BLOCKS));
        let (source, routing) =
            (Source::new(rng, case, Stack::Single, form), draw::groups_within(rng, case.rows));
        check(stage, Input { stop_at: Some(&routing), ..source.input() }, form)
    })
}

fn empty_and_exactly_full_experts(ctx: &Context) -> Outcome {
    let plans: [(&[usize], _); 3] =
        [(&[0, 128, 0, 0, 129, 1, 0], 128), (&[0, 128, 257, 0], 256), (&[0, 0], 128)];
    plans.into_iter().try_for_each(|(counts, alignment)| {
        Case { cols: 144, ..Case::PLAIN }.run_everywhere(ctx, |stage, case| {
            let routing = draw::groups(&mut stage.rng, counts, alignment);
            let form = Form::grouped(draw::form(&mut stage.rng, F8E4M3, &[Block::B1x128]));
            let x = draw::patchwork(&mut stage.rng, BF16, [routing.rows() + 5, case.cols], form);
            check(stage, Input { stop_at: Some(&routing), ..Input::new(&x) }, form)
        })
    })
}

fn a_group_is_its_expert_quantised_alone(ctx: &Context) -> Outcome {
    type Q = fused_moe::F8E4M3;
    let stage = &mut Stage::tight(ctx);
    let routing = draw::groups(&mut stage.rng, &[0, 128, 300, 0, 1, 0], 128);
    let plan = stage.make_plan(&routing)?;
    for (block, layout) in BLOCKS.into_iter().flat_map(|block| LAYOUTS.map(|at| (block, at))) {
        let form = Form::grouped(Form::new(block, Recipe::Mx).with_layout(layout));
        let x = draw::patchwork(&mut stage.rng, BF16, [routing.rows() + 128, 37], form);
        let mut out = stage.fp8_output(form.stored(x.shape()), form, Stack::Single)?;
        let options = QuantizeOptions::default().transposed().stop_at(&plan);
        let input = stage.input(&x)?;
        ops::quantize(ctx, input.view::<fused_moe::bf16>(), out.view_mut::<Q>(), options)?;

        for rows in routing.spans() {
            let group = out.view::<Q>().group(rows.clone());
            if layout == ScaleLayout::PackedUe8m0 && rows.start % (4 * block.shape()[1]) != 0 {
                refused(group, "must begin on a multiple of 512");
                continue;
            }
            let (group, alone) = (group?, Form { grouped: false, ..form });
            let wanted = Reference.quantize_to(Input::new(&x.slice(rows.clone())), alone)?;
            let codes = Array::read(ctx, group.codes())?;
            let scales = typed!([F32 f32, I32 i32] S = form.scale_dtype() => {
                Array::read(ctx, group.scales::<S>()?)?
            });
            ensure!(scales.shape() == wanted.scales.shape(), "{form:?}: {:?}", scales.shape());
            // The last packed word may go on with the next expert's scales.
            let by_block = |x: &Fp8| Fp8 {
                codes: x.codes.clone(),
                scales: form.gather(&x.scales, x.codes.shape()),
            };
            let name = format!("{rows:?} of {form:?}");
            by_block(&Fp8 { codes, scales }).expect_bits(&by_block(&wanted), &name)?;

            let mut values = stage.output(F32, group.shape())?;
            ops::dequantize(ctx, group, values.view_mut::<f32>(), Default::default())?;
            let wanted = Reference.dequantize_from(Input::of_fp8(&wanted, alone), F32)?;
            values.read()?.expect(&wanted, "values").context(name)?;
        }
    }
    Ok(())
}

/// An expert that is cut short has no place for its codes, so nothing is written.
fn a_short_input_is_a_fault(ctx: &Context) -> Outcome {
    let straight = Form::new(Block::B1x128, Recipe::Paddle);
    let form = Form::grouped(straight);
    Case::PLAIN.run_everywhere(ctx, |stage, _| {
        let routing = draw::groups(&mut stage.rng, &[100, 130], 128);
        let x = draw::patchwork(&mut stage.rng, BF16, [256, 32], form);
        let input = Input { stop_at: Some(&routing), ..Input::new(&x) };
        stage.faults = Some(Vec::new());
        let [first, second] = stage.quantize_both(input, [straight, form])?;
        let alone = stage.quantize_to(input, form)?;
        let activated = stage.swiglu_to(Gated::new(&x), form, Some(&routing))?;

        let faults = stage.faults.take().unwrap_or_default();
        ensure!(faults.len() == 3, "the faults are {faults:?}");
        for (fault, op) in faults.into_iter().zip(["quantize_both", "quantize", "swiglu"]) {
            let text = format!("{op}: `x` has 256 rows, but the plan needs 384");
            expect_error::<()>(Err(fault), ErrorKind::Capacity, &[&text])?;
        }
        [first, second, alone, activated].iter().try_for_each(Fp8::expect_dirty)
    })
}
