//! Outputs so large that the CPU writes them past its caches, in rows that straddle cache lines.

use fused_moe::DType::{BF16, F8E4M3, F32};
use fused_moe::{Block, Context, Recipe};

use crate::cases::Case;
use crate::common::ops::{
    Backward, Form, Fp8, Gated, Input, Ops, Outputs, Quantizing, Reference, Routing, Rows,
};
use crate::common::{Array, Outcome, Placement, Stage, tests, tolerance};
use crate::random::{floats, noise, signed};

tests! {
    cpu: copies_and_sums, quantize, dequantize, swiglu, gradients;
}

const FORM: Form = Form::new(Block::B1x128, Recipe::Paddle);
const COLS: usize = 4099;
/// Rows of f32 that make a little over 16 MiB.
const ROWS: usize = 1030;

fn stage(ctx: &Context) -> Stage<'_> {
    Stage::new(ctx, Placement::Skewed, 1)
}

fn copies_and_sums(ctx: &Context) -> Outcome {
    let (mut stage, routing) = (stage(ctx), Routing { alignment: 128, ..Routing::identity(ROWS) });
    let x = floats(F32, [ROWS, COLS], |_, _| signed(&mut stage.rng));
    let rows = routing.rows();
    let y = Reference.unzip(&x, &routing, &Rows::All(rows))?;
    stage.unzip(&x, &routing, &Rows::All(rows))?.expect(&y, "scattered")?;
    stage.unzip(&x, &routing, &Rows::Range(0..rows))?.expect(&y, "gathered")?;
    stage.zip(&y, &routing, None, F32)?.expect(&x, "zipped")?;
    let narrow = x.cast(BF16);
    stage.merge(&crate::random::chunks(&narrow, 100), F32)?.expect(&narrow.cast(F32), "merged")
}

/// The rows repeat, so that the reference has few to do.
fn quantize(ctx: &Context) -> Outcome {
    let mut stage = stage(ctx);
    let repeated = |x: &Array| x.with_bits(x.bits.iter().cycle().take(4 * ROWS).cloned().collect());
    let x = floats(BF16, [7, COLS], |_, _| signed(&mut stage.rng));
    let Fp8 { codes, scales } = Reference.quantize_to(Input::new(&x), FORM)?;
    let wanted = Fp8 { codes: repeated(&codes), scales: repeated(&scales) };
    stage.quantize_to(Input::new(&repeated(&x)), FORM)?.expect(&wanted, "out")
}

fn dequantize(ctx: &Context) -> Outcome {
    let mut stage = stage(ctx);
    let scales = floats(F32, [ROWS, COLS.div_ceil(128)], |_, _| signed(&mut stage.rng));
    let x = Fp8 { codes: noise(&mut stage.rng, F8E4M3, [ROWS, COLS]), scales };
    let wanted = Reference.dequantize_from(Input::of_fp8(&x, FORM), F32)?;
    stage.dequantize_from(Input::of_fp8(&x, FORM), F32)?.expect(&wanted, "out")
}

fn swiglu(ctx: &Context) -> Outcome {
    let mut stage = stage(ctx);
    let x = floats(F32, [ROWS, 2 * COLS], |_, _| signed(&mut stage.rng));
    let input = Gated::new(&x);
    tolerance::swiglu(&stage.swiglu(input, F32)?, &Reference.swiglu(input, F32)?)
}

fn gradients(ctx: &Context) -> Outcome {
    let (mut stage, routing) = (stage(ctx), Routing { alignment: 128, ..Routing::identity(ROWS) });
    let case = Case { cols: COLS, types: [BF16, F32], ..Case::PLAIN };
    crate::table::ops::dispatch::check_zip_bwd(&mut stage, case, &routing, routing.rows())?;
    let [x, dy] =
        [2 * COLS, COLS].map(|cols| floats(F32, [ROWS, cols], |_, _| signed(&mut stage.rng)));
    let found = stage.swiglu_bwd(Gated::new(&x), &dy, Outputs::ALL)?;
    crate::table::ops::swiglu::expect_gradients(&found, Gated::new(&x), &dy)
}
