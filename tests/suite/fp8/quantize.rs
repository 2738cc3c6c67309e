//! `quantize`, `quantize_stack` and `dequantize`, with their options drawn independently.

use anyhow::Context as _;
use fused_moe::DType::{BF16, F8E4M3};
use fused_moe::{Block, Context};

use super::draw::{self, BLOCKS, FLOATS, FORMATS, LAYOUTS, SOURCES, Source, for_all};
use crate::cases::Case;
use crate::common::ops::{Form, Input, Quantizing, Reference, Stack};
use crate::common::{Outcome, Placement, Stage, tests};
use crate::random::pick;

tests! {
    every_device: floats_match_the_reference, fp8_sources_match_the_reference,
        stacks_match_the_reference, dequantize_matches_the_reference, every_pair_of_types,
        every_form_in_runs_of_block_tiles, every_source_form_in_runs_of_block_tiles, stacks_of_257;
}

pub fn check(stage: &mut Stage<'_>, input: Input<'_>, form: Form) -> Outcome {
    let wanted = Reference.quantize_to(input, form)?;
    (stage.quantize_to(input, form).and_then(|found| found.expect_bits(&wanted, "out")))
        .with_context(|| format!("{form:?} {}", draw::describe(input)))
}

pub fn check_dequantize(stage: &mut Stage<'_>, input: Input<'_>, case: Case) -> Outcome {
    let wanted = Reference.dequantize_from(input, case.types[0])?;
    let live = input.stop_at.map_or(usize::MAX, |routing| routing.rows()).min(wanted.rows());
    let found = stage.dequantize_from(input, case.types[0]).and_then(|found| {
        found.expect_bits(&found.slice(0..live).resized(found.rows()), "rows past the limit")?;
        found.expect(&wanted, "out")
    });
    found.with_context(|| draw::describe(input))
}

fn quantize(stage: &mut Stage<'_>, case: Case, stack: Stack) -> Outcome {
    let rng = &mut stage.rng;
    let form = draw::output_form(rng, case.types[1]);
    let source = Source::new(rng, case, stack, form);
    let stop_at = draw::stop_at(rng, case.rows).filter(|_| stack.count() == 1);
    let input =
        Input { pad_to_8: rng.usize(..3) == 0, stop_at: stop_at.as_ref(), ..source.input() };
    check(stage, input, form)
}

fn dequantize(stage: &mut Stage<'_>, case: Case, stack: Stack, blocks: &[Block]) -> Outcome {
    let form = draw::form(&mut stage.rng, case.types[1], blocks);
    let x = draw::quantized(&mut stage.rng, case.shape(), form, stack);
    let stop_at = draw::stop_at(&mut stage.rng, case.rows).filter(|_| stack.count() == 1);
    let input = Input { stack, stop_at: stop_at.as_ref(), ..Input::of_fp8(&x, form) };
    check_dequantize(stage, input, case)
}

fn floats_match_the_reference(ctx: &Context) -> Outcome {
    for_all(ctx, &FLOATS, 256, |stage, case| quantize(stage, case, Stack::Single))
}

fn fp8_sources_match_the_reference(ctx: &Context) -> Outcome {
    for_all(ctx, &FORMATS, 160, |stage, case| quantize(stage, case, Stack::Single))
}

/// Under [`Placement::Mixed`], the matrices of a list differ in their strides.
fn stacks_match_the_reference(ctx: &Context) -> Outcome {
    for_all(ctx, &SOURCES, 96, |stage, case| {
        let most = if case.rows * case.cols < 5000 { 7 } else { 2 };
        let count = pick(&mut stage.rng, &[0, 1, 2, 2, 3, 7]).min(most);
        let stack = pick(&mut stage.rng, &[Stack::Matrix(count), Stack::List(count)]);
        quantize(stage, case, stack)
    })
}

fn dequantize_matches_the_reference(ctx: &Context) -> Outcome {
    for_all(ctx, &FLOATS, 160, |stage, case| {
        let count = pick(&mut stage.rng, &[0, 1, 2, 3]);
        let stack = pick(&mut stage.rng, &[Stack::Single, Stack::Single, Stack::Matrix(count)]);
        dequantize(stage, case, stack, &BLOCKS)
    })
}

/// Each kernel, whatever the random cases have drawn.
fn every_pair_of_types(ctx: &Context) -> Outcome {
    let pairs = SOURCES.into_iter().flat_map(|source| FORMATS.map(|format| [source, format]));
    pairs.zip(0..).try_for_each(|(types, seed)| {
        Case { rows: 16, cols: 528, types, seed, ..Case::PLAIN }.run_everywhere(
            ctx,
            |stage, case| {
                [Block::B1x128, Block::B128x1].into_iter().try_for_each(|block| {
                    let form = draw::form(&mut stage.rng, types[1], &[block]);
                    let source = Source::new(&mut stage.rng, case, Stack::Single, form);
                    check(stage, source.input(), form)?;
                    match FLOATS.contains(&types[0]) {
                        true => dequantize(stage, case, Stack::Single, &[block]),
                        false => Ok(()),
                    }
                })
            },
        )
    })
}

/// Runs `check` on each block and layout, for the wide kernels and for the others.
fn for_each_form(
    ctx: &Context,
    case: Case,
    check: impl Fn(&mut Stage<'_>, Case, Form) -> Outcome,
) -> Outcome {
    let forms = BLOCKS.into_iter().flat_map(|block| LAYOUTS.map(|layout| (block, layout)));
    forms.zip(0..).try_for_each(|((block, layout), seed)| {
        [0, 3].into_iter().try_for_each(|less| {
            let case = Case { rows: case.rows - less, cols: case.cols - less, seed, ..case };
            case.run(ctx, |stage, case| {
                let form = Form::new(block, draw::recipe(&mut stage.rng, layout));
                check(stage, case, form.with_layout(layout))
            })
        })
    })
}

/// Each way, a whole run of two squares and a ragged one.
fn every_form_in_runs_of_block_tiles(ctx: &Context) -> Outcome {
    let case = Case { rows: 272, cols: 400, types: [BF16, F8E4M3], ..Case::PLAIN };
    for_each_form(ctx, case, |stage, case, form| {
        let source = Source::new(&mut stage.rng, case, Stack::Single, form);
        [form, form.transposed()].into_iter().try_for_each(|to| check(stage, source.input(), to))
    })
}

/// An FP8 source has runs of four squares, along its blocks.
fn every_source_form_in_runs_of_block_tiles(ctx: &Context) -> Outcome {
    for_each_form(ctx, Case { rows: 144, cols: 656, ..Case::PLAIN }, |stage, case, from| {
        let tall = from.block.shape()[1] == 1;
        let shape = if tall { [case.cols, case.rows] } else { case.shape() };
        let x = draw::quantized(&mut stage.rng, shape, from, Stack::Single);
        let to = draw::output_form(&mut stage.rng, F8E4M3);
        check(stage, Input::of_fp8(&x, from), to)
    })
}

/// One more than a launch takes.
fn stacks_of_257(ctx: &Context) -> Outcome {
    let stacks = [Stack::Matrix(257), Stack::List(257)];
    let places = [Placement::Tight, Placement::Mixed];
    for (n, source) in [BF16, BF16, BF16, F8E4M3].into_iter().enumerate() {
        let (types, placement, seed) = ([source, F8E4M3], places[n / 2], n as u64);
        let case = Case { rows: 3, cols: 16, types, placement, seed, ..Case::PLAIN };
        case.run(ctx, |stage, case| quantize(stage, case, stacks[(n + n / 2) % 2]))?;
    }
    let case = Case { rows: 3, types: [BF16, F8E4M3], ..Case::PLAIN };
    case.run(ctx, |stage, case| dequantize(stage, case, stacks[0], &[Block::B128x128]))
}
