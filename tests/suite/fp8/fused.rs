//! The ops that stand for two, against the reference and against those two on the same device.

use anyhow::{Context as _, ensure};
use fastrand::Rng;
use fused_moe::DType::{BF16, F32};
use fused_moe::{Block, Context, ErrorKind, Recipe};

use super::draw::{self, BLOCKS, FLOATS, FORMATS, LAYOUTS, ROW_BLOCKS, SOURCES, Source, for_all};
use crate::cases::{self, Case};
use crate::common::ops::{Form, Gated, Input, Ops, Quantizing, Reference, Routing, Rows, Stack};
use crate::common::{Outcome, Stage, expect_error, tests};
use crate::random::{self, pick};
use crate::table::ops::dispatch::selections;
use crate::table::ops::swiglu::with_input;

tests! {
    every_device: quantize_both_equals_two_calls, quantize_unzip_equals_two_calls,
        unzip_changes_the_layout_of_scales, unzipping_stops_at_the_end_of_a_short_buffer,
        swiglu_equals_quantize_of_its_f32_result, every_pair_of_types;
}

/// Groups a transposed form now and then, and draws a plan that suits it.
fn with_plan(rng: &mut Rng, form: Form, rows: usize) -> (Form, Option<Routing>) {
    match form.transposed && rows >= 128 && rng.usize(..3) == 0 {
        true => (Form::grouped(form), Some(draw::groups_within(rng, rows))),
        false => (form, draw::stop_at(rng, rows)),
    }
}

fn quantize_both_equals_two_calls(ctx: &Context) -> Outcome {
    for_all(ctx, &SOURCES, 96, |stage, case| {
        let rng = &mut stage.rng;
        let [straight, other] = [(); 2].map(|()| draw::form(rng, case.types[1], &BLOCKS));
        let (transposed, stop_at) = with_plan(rng, other.transposed(), case.rows);
        let stacked = stop_at.is_none() && rng.usize(..4) == 0;
        let stack = if stacked { Stack::Matrix(2) } else { Stack::Single };
        let (forms, pad_to_8) = ([straight, transposed], !transposed.grouped && rng.bool());
        let pattern = pick(rng, &forms);
        let source = Source::new(rng, case, stack, pattern);
        let input = Input { pad_to_8, stop_at: stop_at.as_ref(), ..source.input() };

        let mut check = || {
            stage.quantize_both(input, forms)?.iter().zip(forms).try_for_each(|(found, form)| {
                found
                    .expect_bits(&Reference.quantize_to(input, form)?, "against the reference,")?;
                found.expect_bits(&stage.quantize_to(input, form)?, "against `quantize`,")
            })
        };
        check().with_context(|| format!("{forms:?} {}", draw::describe(input)))
    })
}

fn quantize_unzip(stage: &mut Stage<'_>, case: Case, form: Form) -> Outcome {
    let routing = random::routing(&mut stage.rng, case);
    let x = draw::patchwork(&mut stage.rng, case.types[0], case.shape(), form);
    let quantized = stage.quantize_to(Input::new(&x), form)?;
    selections(&mut stage.rng, &routing).iter().try_for_each(|rows| {
        let name = format!("{rows:?} in {form:?}:");
        let found = stage.quantize_unzip(&x, form, &routing, rows)?;
        found.expect_bits(&Reference.quantize_unzip(&x, form, &routing, rows)?, &name)?;
        found.expect_bits(&stage.unzip_to(&quantized, [form; 2], &routing, rows)?, &name)
    })
}

fn quantize_unzip_equals_two_calls(ctx: &Context) -> Outcome {
    cases::for_all(ctx, |stage, case| {
        let format = pick(&mut stage.rng, &FORMATS);
        let form = draw::form(&mut stage.rng, format, &ROW_BLOCKS);
        quantize_unzip(stage, case, form)
    })
}

fn unzip_changes_the_layout_of_scales(ctx: &Context) -> Outcome {
    cases::for_all(ctx, |stage, case| {
        let rng = &mut stage.rng;
        let (routing, dtype) = (random::routing(rng, case), pick(rng, &FORMATS));
        let form = Form { dtype, ..Form::new(pick(rng, &ROW_BLOCKS), Recipe::Mx) };
        let layouts = [(); 2].map(|()| pick(rng, &LAYOUTS));
        let recipe = draw::recipe(rng, layouts[usize::from(layouts[1] == LAYOUTS[2])]);
        let forms = layouts.map(|layout| Form { layout, recipe, ..form });
        let x = draw::quantized(rng, case.shape(), forms[0], Stack::Single);
        selections(rng, &routing).iter().try_for_each(|rows| {
            let wanted = Reference.unzip_to(&x, forms, &routing, rows)?;
            let found = stage.unzip_to(&x, forms, &routing, rows)?;
            found.expect(&wanted, &format!("{rows:?} of {forms:?}:"))?;
            found.codes.expect_bits(&wanted.codes, "codes")
        })
    })
}

fn unzipping_stops_at_the_end_of_a_short_buffer(ctx: &Context) -> Outcome {
    Case::PLAIN.run_everywhere(ctx, |stage, _| {
        let routing = draw::groups(&mut stage.rng, &[3, 0, 6], 4);
        for (layout, len) in LAYOUTS.into_iter().flat_map(|at| [0, 3, 9].map(|len| (at, len))) {
            let form = Form::new(Block::B1x32, Recipe::Mx).with_layout(layout);
            let (x, rows) = (draw::patchwork(&mut stage.rng, BF16, [9, 80], form), Rows::All(len));
            let quantized = Reference.quantize_to(Input::new(&x), form)?;
            let wanted = Reference.quantize_unzip(&x, form, &routing, &rows)?;
            stage.faults = Some(Vec::new());
            stage.quantize_unzip(&x, form, &routing, &rows)?.expect_bits(&wanted, "fused")?;
            stage.unzip_to(&quantized, [form; 2], &routing, &rows)?.expect_bits(&wanted, "out")?;

            let faults = stage.faults.take().unwrap_or_default();
            ensure!(faults.len() == 2, "the faults are {faults:?}");
            for (fault, op) in faults.into_iter().zip(["quantize_unzip", "unzip"]) {
                let text = format!("{op}: `out` has {len} rows, but the plan needs 12");
                expect_error::<()>(Err(fault), ErrorKind::Capacity, &[&text])?;
            }
        }
        Ok(())
    })
}

fn swiglu(stage: &mut Stage<'_>, case: Case, form: Form) -> Outcome {
    let (form, stop_at) = with_plan(&mut stage.rng, form, case.rows);
    with_input(stage, case, |stage, input| {
        let y = stage.swiglu(Gated { stop_at: None, ..input }, F32)?;
        let y = Input { stop_at: stop_at.as_ref(), ..Input::new(&y) };
        let found = stage.swiglu_to(input, form, y.stop_at)?;
        (found.expect_bits(&Reference.quantize_to(y, form)?, "out"))
            .with_context(|| format!("{form:?} {}", draw::describe(y)))
    })
}

fn swiglu_equals_quantize_of_its_f32_result(ctx: &Context) -> Outcome {
    for_all(ctx, &FLOATS, 96, |stage, case| {
        let form = draw::output_form(&mut stage.rng, case.types[1]);
        swiglu(stage, case, form)
    })
}

/// Each kernel, whatever the random cases have drawn.
fn every_pair_of_types(ctx: &Context) -> Outcome {
    let pairs = FLOATS.into_iter().flat_map(|source| FORMATS.map(|format| [source, format]));
    pairs.zip(0..).try_for_each(|(types, seed)| {
        Case { rows: 16, cols: 528, types, seed, ..Case::PLAIN }.run_everywhere(
            ctx,
            |stage, case| {
                let form = draw::form(&mut stage.rng, types[1], &ROW_BLOCKS);
                quantize_unzip(stage, case, form)?;
                swiglu(stage, case, form)?;
                swiglu(stage, case, Form { block: Block::B128x1, ..form })
            },
        )
    })
}
