//! Arguments of the FP8 ops that the host refuses before anything is written.

use fused_moe::ops::{self, DequantizeOptions, Plan, PlanOptions, QuantizeOptions, SwigluOptions};
use fused_moe::{
    Block, Context, F8E4M3, Matrix, Quantized, QuantizedView, QuantizedViewMut, Recipe, Result,
    ScaleLayout, Scheme,
};

use super::draw::OTHER_RECIPES;
use crate::arguments::refused;
use crate::common::ops::{Form, Stack};
use crate::common::{Array, Outcome, Stage, tests};

tests! {
    every_device: quantize, stacks, groups, both_forms, unzipping, dequantize, schemes_and_parts;
    cuda: foreign_memory;
}

/// Its scales have gaps, which a call that went ahead would clear.
const ROWS: Form =
    Form::new(Block::B1x128, Recipe::PaddlePow2).with_layout(ScaleLayout::ColumnMajor);
const SINGLE: Stack = Stack::Single;

/// Demands that `call` is refused with `text`, and leaves its output alone.
#[track_caller]
fn refuses(
    ctx: &Context,
    (shape, form, stack): ([usize; 2], Form, Stack),
    text: &str,
    call: impl FnOnce(QuantizedViewMut<'_, F8E4M3>) -> Result<()>,
) -> Outcome {
    let mut out = Stage::tight(ctx).fp8_output(shape, form, stack)?;
    refused(call(out.view_mut()), text);
    out.read()?.expect_dirty()
}

fn floats(ctx: &Context, shape: [usize; 2]) -> Result<Matrix<f32>> {
    Matrix::zeros(ctx, shape)
}

fn codes(ctx: &Context, shape: [usize; 2], form: Form, stack: Stack) -> Result<Quantized<F8E4M3>> {
    Quantized::zeros(ctx, shape, form.scheme(stack))
}

/// Six tokens on one expert.
fn plan(ctx: &Context, alignment: usize) -> Result<Plan> {
    ops::plan(ctx, &Matrix::<i32>::zeros(ctx, [6, 1])?, PlanOptions::new(1).alignment(alignment))
}

fn quantize(ctx: &Context) -> Outcome {
    let (x, plain) = (floats(ctx, [6, 10])?, QuantizeOptions::default());
    for (options, wanted) in [
        (plain.transposed(), [10, 6]),
        (plain.pad_to_8(), [6, 16]),
        (plain.transposed().pad_to_8(), [10, 8]),
    ] {
        let text = format!("quantize: `out` has shape [6, 10], expected {wanted:?}");
        refuses(ctx, ([6, 10], ROWS, SINGLE), &text, |out| ops::quantize(ctx, &x, out, options))?;
    }

    let transposed = SwigluOptions::default().transposed();
    let text = "swiglu: `out` has shape [6, 5], expected [5, 6]";
    refuses(ctx, ([6, 5], ROWS, SINGLE), text, |out| ops::swiglu(ctx, &x, out, transposed))?;
    let mut out = Stage::tight(ctx).output(fused_moe::DType::F32, [5, 6])?;
    let result = ops::swiglu(ctx, &x, out.view_mut::<f32>(), transposed);
    refused(result, "swiglu: `out` is f32, and only FP8 can be transposed");
    out.read()?.expect_bits(&Array::dirty(out.dtype, out.shape), "out")
}

fn stacks(ctx: &Context) -> Outcome {
    let (x, plan, options) = (floats(ctx, [6, 10])?, plan(ctx, 1)?, QuantizeOptions::default());
    let stack = |rows, count| ([rows, 10], ROWS, Stack::Matrix(count));
    refuses(ctx, stack(4, 4), "quantize: the 6 rows of `x` are not a stack of 4", |out| {
        ops::quantize(ctx, &x, out, options)
    })?;
    refuses(ctx, stack(6, 2), "quantize: a stack cannot stop at a plan", |out| {
        ops::quantize(ctx, &x, out, options.stop_at(&plan))
    })?;
    let three = codes(ctx, [6, 10], ROWS, Stack::Matrix(3))?;
    refuses(ctx, stack(6, 2), "quantize: `x` is a stack of 3, but `out` is one of 2", |out| {
        ops::quantize(ctx, &three, out, options)
    })?;
    let text = "quantize_stack: there are 3 matrices, but `out` is a stack of 2";
    refuses(ctx, stack(18, 2), text, |out| ops::quantize_stack(ctx, [&x; 3], out, options))?;
    let other = floats(ctx, [6, 9])?;
    let text = "quantize_stack: `matrices[1]` has shape [6, 9], expected [6, 10]";
    refuses(ctx, stack(12, 2), text, |out| ops::quantize_stack(ctx, [&x, &other], out, options))?;
    let text = "quantize_stack: `matrices[0]` is itself a stack, or grouped";
    refuses(ctx, stack(6, 1), text, |out| ops::quantize_stack(ctx, [&three], out, options))?;
    let text = "swiglu: there are 1 matrices, but `out` is a stack of 2";
    refuses(ctx, ([6, 5], ROWS, Stack::Matrix(2)), text, |out| {
        ops::swiglu(ctx, &x, out, Default::default())
    })
}

fn groups(ctx: &Context) -> Outcome {
    let (x, plain) = (floats(ctx, [128, 128])?, QuantizeOptions::default());
    let (aligned, unaligned) = (plan(ctx, 128)?, plan(ctx, 64)?);
    let (transposed, not_both) = (plain.transposed(), "so it must be transposed and not padded");
    for (options, text) in [
        (plain.stop_at(&aligned), not_both),
        (transposed.pad_to_8().stop_at(&aligned), not_both),
        (transposed, "quantize: `out` is grouped, so it needs a plan in `stop_at`"),
        (transposed.stop_at(&unaligned), "alignment of 64, but groups need a multiple of 128"),
    ] {
        let form = Form { block: Block::B128x128, ..ROWS }.grouped();
        refuses(ctx, ([128, 128], form, SINGLE), text, |out| ops::quantize(ctx, &x, out, options))?;
    }

    let x = codes(ctx, [6, 256], ROWS.grouped(), SINGLE)?;
    let text = "quantize: `x` is grouped; take one `group` at a time";
    refuses(ctx, ([6, 256], ROWS, SINGLE), text, |out| ops::quantize(ctx, &x, out, plain))?;
    refused(x.view().member(0), "a grouped matrix has groups, not members");
    refused(x.view().group(128..384), "128..384 is not a range within 256 rows of the plan");
    refused(x.view().group(64..128), "the group 64..128 must begin on a multiple of 128");
    refused(x.view().group(0..100), "and end on one of 128");
    refused(codes(ctx, [6, 256], ROWS, SINGLE)?.view().group(0..128), "the matrix is not grouped");
    Ok(())
}

/// A flaw in one output leaves the other alone too.
fn both_forms(ctx: &Context) -> Outcome {
    let (x, plain) = (floats(ctx, [6, 10])?, QuantizeOptions::default());
    for (second, options, text) in [
        (([10, 6], ROWS, SINGLE), plain.transposed(), "so `transposed` has no meaning"),
        (([6, 10], ROWS, SINGLE), plain, "`out_transposed` has shape [6, 10], expected [10, 6]"),
        (([10, 6], ROWS, Stack::Matrix(2)), plain, "but `out_transposed` is a stack of 2"),
        (
            ([10, 6], ROWS.grouped(), SINGLE),
            plain,
            "`out_transposed` is grouped, so it needs a plan",
        ),
    ] {
        let mut first = Stage::tight(ctx).fp8_output([6, 10], ROWS, SINGLE)?;
        refuses(ctx, second, text, |out| {
            ops::quantize_both(ctx, &x, first.view_mut(), out, options)
        })?;
        first.read()?.expect_dirty()?;
    }
    Ok(())
}

fn unzipping(ctx: &Context) -> Outcome {
    let (x, quantized) = (floats(ctx, [6, 10])?, codes(ctx, [6, 10], ROWS, SINGLE)?);
    let (plan, in_blocks) = (plan(ctx, 1)?, |block| Form { block, ..ROWS });
    for (out, text) in [
        (([6, 10], in_blocks(Block::B128x1), SINGLE), "has 128x1 blocks, expected 1x128 or 1x32"),
        (([6, 10], ROWS, Stack::Matrix(2)), "is a stack or grouped, expected one matrix"),
        (([6, 10], ROWS.grouped(), SINGLE), "is a stack or grouped, expected one matrix"),
        (([6, 9], ROWS, SINGLE), "has shape [6, 9], expected [6, 10]"),
    ] {
        let text = format!("unzip: `out` {text}");
        refuses(ctx, out, &text, |out| ops::unzip(ctx, &quantized, &plan, out))?;
        let text = format!("quantize_{text}");
        refuses(ctx, out, &text, |out| ops::quantize_unzip(ctx, &x, &plan, out))?;
    }
    for (form, text) in [
        (in_blocks(Block::B128x128), "unzip: `x` has 128x128 blocks, expected 1x128 or 1x32"),
        (
            in_blocks(Block::B1x32),
            "`x` has 1x32 blocks by the recipe PaddlePow2, but `out` has 1x128",
        ),
        (Form { recipe: Recipe::Mx, ..ROWS }, "recipe Mx, but `out` has 1x128 by PaddlePow2"),
    ] {
        let x = codes(ctx, [6, 10], form, SINGLE)?;
        refuses(ctx, ([6, 10], ROWS, SINGLE), text, |out| ops::unzip(ctx, &x, &plan, out))?;
    }
    let (few, text) = (floats(ctx, [5, 10])?, "`x` has shape [5, 10], expected [6, 10]");
    refuses(ctx, ([6, 10], ROWS, SINGLE), text, |out| ops::quantize_unzip(ctx, &few, &plan, out))
}

fn dequantize(ctx: &Context) -> Outcome {
    let (plan, plain) = (plan(ctx, 1)?, DequantizeOptions::default());
    let mut out = Stage::tight(ctx).output(fused_moe::DType::F32, [6, 128])?;
    for (form, stack, options, text) in [
        (ROWS.grouped(), SINGLE, plain, "dequantize: `x` is grouped; take one `group` at a time"),
        (ROWS, Stack::Matrix(2), plain.stop_at(&plan), "dequantize: a stack cannot stop at a plan"),
    ] {
        let x = codes(ctx, out.shape, form, stack)?;
        refused(ops::dequantize(ctx, &x, out.view_mut::<f32>(), options), text);
    }
    out.read()?.expect_bits(&Array::dirty(out.dtype, out.shape), "out")
}

fn schemes_and_parts(ctx: &Context) -> Outcome {
    let packed = ROWS.with_layout(ScaleLayout::PackedUe8m0);
    for recipe in OTHER_RECIPES {
        let text = format!("powers of two, and those of the recipe {recipe:?} are not");
        refused(codes(ctx, [6, 10], Form { recipe, ..packed }, SINGLE), &text);
    }
    refused(codes(ctx, [6, 10], ROWS, Stack::Matrix(4)), "6 rows are not a stack of 4 matrices");
    refused(codes(ctx, [6, 10], ROWS, Stack::Matrix(0)), "6 rows are not a stack of 0 matrices");
    let stack = codes(ctx, [6, 10], packed, Stack::Matrix(2))?;
    refused(stack.view().member(2), "there is no member 2 in a stack of 2");
    refused(stack.view().scales::<f32>(), "the view holds i32, not f32");

    let (codes, scales) = (Matrix::<F8E4M3>::zeros(ctx, [6, 256])?, floats(ctx, [1, 8])?);
    let pair =
        |scheme: Scheme| QuantizedView::new(codes.view().slice_cols(..128)?, &scales, scheme);
    assert_eq!(pair(ROWS.scheme(SINGLE))?.shape(), [6, 128]);
    refused(pair(packed.scheme(SINGLE)), "PackedUe8m0 scales are i32, not f32");
    refused(pair(ROWS.scheme(Stack::Matrix(2))), "need [2, 4] scales, not [1, 8]");
    refused(pair(ROWS.grouped().scheme(SINGLE)), "grouped codes cannot have gaps");
    Ok(())
}

fn foreign_memory(gpu: &Context) -> Outcome {
    let cpu = &Context::cpu();
    [(gpu, cpu), (cpu, gpu)].into_iter().try_for_each(|(ctx, other)| {
        let (ours, theirs) = (floats(ctx, [6, 6])?, floats(other, [6, 6])?);
        let (plans, options) = ([plan(ctx, 1)?, plan(other, 1)?], QuantizeOptions::default());
        let square = ([6, 6], ROWS, SINGLE);
        let text = "quantize_stack: `matrices[1]` is in";
        refuses(ctx, ([12, 6], ROWS, Stack::Matrix(2)), text, |out| {
            ops::quantize_stack(ctx, [&ours, &theirs], out, options)
        })?;
        let mut foreign = codes(other, [6, 6], ROWS, SINGLE)?;
        refuses(ctx, square, "quantize: `x` is in", |out| {
            ops::quantize(ctx, &foreign, out, options)
        })?;
        refuses(ctx, square, "quantize_both: `out_transposed` is in", |out| {
            ops::quantize_both(ctx, &ours, out, &mut foreign, options)
        })?;
        for (x, plan, name) in [(&theirs, &plans[0], "x"), (&ours, &plans[1], "plan")] {
            let text = format!("quantize_unzip: `{name}` is in");
            refuses(ctx, square, &text, |out| ops::quantize_unzip(ctx, x, plan, out))?;
        }
        refuses(other, square, "quantize_unzip: `out` is in", |out| {
            ops::quantize_unzip(ctx, &ours, &plans[0], out)
        })
    })
}
