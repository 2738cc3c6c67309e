//! Cases, options and data for the FP8 ops.

use fastrand::Rng;
use fused_moe::DType::{self, BF16, F8E4M3, F8E5M2, F32, I32};
use fused_moe::{Block, Context, Recipe, ScaleLayout};
use proptest::prelude::*;
use proptest::sample::select;

use crate::cases::{Case, for_random};
use crate::common::ops::{Form, Fp8, Input, Routing, Stack};
use crate::common::{Array, Outcome, Placement, Stage};
use crate::random::{self, pick, signed};
use crate::reference::formats;
pub use crate::table::cases::FLOATS;
pub use crate::table::fp8::{LAYOUTS, ROW_BLOCKS};

pub const FORMATS: [DType; 2] = [F8E4M3, F8E5M2];
pub const SOURCES: [DType; 4] = [BF16, F32, F8E4M3, F8E5M2];
pub const BLOCKS: [Block; 5] =
    [Block::B1x128, Block::B1x32, Block::B128x1, Block::B32x1, Block::B128x128];
pub const POW2_RECIPES: [Recipe; 5] =
    [Recipe::PaddlePow2, Recipe::TePow2, Recipe::DeepSeekPow2, Recipe::DeepEpPow2, Recipe::Mx];
pub const OTHER_RECIPES: [Recipe; 5] =
    [Recipe::Paddle, Recipe::Te, Recipe::DeepSeek, Recipe::DeepGemm, Recipe::DeepEp];

/// Runs `check` on empty cases and on `count` random ones. Their types are one of `sources`, and
/// an FP8 format.
pub fn for_all(
    ctx: &Context,
    sources: &'static [DType],
    count: u32,
    check: impl Fn(&mut Stage<'_>, Case) -> Outcome,
) -> Outcome {
    for (seed, [rows, cols]) in (0..12).zip([[0, 16], [9, 0], [0, 0]].into_iter().cycle()) {
        let types = [sources[seed as usize % sources.len()], F8E4M3];
        Case { rows, cols, types, seed, ..Case::PLAIN }.run(ctx, &check)?;
    }
    // A thread block takes a run of up to four squares, down or across.
    let shapes = prop_oneof![
        2 => (1..40usize, 1..40usize),
        2 => (1..300usize, 1..300usize),
        1 => (1..10usize, 500..2200usize),
        1 => (500..1200usize, 1..20usize),
        1 => (129..150usize, 513..800usize),
        1 => (513..800usize, 129..150usize),
    ];
    // Half the cases suit the wide kernels.
    let placements = prop_oneof![
        (Just(16usize), select(&Placement::ALL[..2])),
        (select(&[1usize, 1, 16][..]), select(&Placement::ALL[..]))
    ];
    let types = (select(sources), select(&FORMATS[..]));
    let cases = (shapes, placements, types, any::<u64>().no_shrink()).prop_map(
        |((rows, cols), (step, placement), types, seed)| {
            let [rows, cols] = [rows, cols].map(|size| size.next_multiple_of(step));
            Case { rows, cols, types: types.into(), placement, seed, ..Case::PLAIN }
        },
    );
    for_random(ctx, cases, count, check)
}

/// Any recipe that suits the layout.
pub fn recipe(rng: &mut Rng, layout: ScaleLayout) -> Recipe {
    let pow2 = layout == ScaleLayout::PackedUe8m0 || rng.usize(..3) == 0;
    pick(rng, if pow2 { &POW2_RECIPES } else { &OTHER_RECIPES })
}

/// A form that is not transposed.
pub fn form(rng: &mut Rng, dtype: DType, blocks: &[Block]) -> Form {
    let layout = pick(rng, &LAYOUTS);
    Form { dtype, layout, ..Form::new(pick(rng, blocks), recipe(rng, layout)) }
}

/// Any form but a grouped one.
pub fn output_form(rng: &mut Rng, dtype: DType) -> Form {
    Form { transposed: rng.bool(), ..form(rng, dtype, &BLOCKS) }
}

/// Nothing, or a plan whose M may lie past the last row.
pub fn stop_at(rng: &mut Rng, rows: usize) -> Option<Routing> {
    let alignment = pick(rng, &[1, 1, 8, 16]);
    // The spare capacity tells M from the other sizes of the plan.
    let routing =
        |rows| Routing { alignment, capacity: Some(rows + 19), ..Routing::identity(rows) };
    random::stop_at(rng, rows).map(routing)
}

/// A plan in which the experts have these numbers of tokens.
pub fn groups(rng: &mut Rng, counts: &[usize], alignment: usize) -> Routing {
    let ids = counts.iter().zip(0..).flat_map(|(&count, expert)| vec![expert; count]);
    let mut ids: Vec<i64> = ids.collect();
    rng.shuffle(&mut ids);
    Routing { ids: Array::column(I32, &ids), experts: counts.len(), alignment, capacity: None }
}

/// A plan for a grouped output, of at most `rows` rows. Some of its experts are empty.
pub fn groups_within(rng: &mut Rng, mut rows: usize) -> Routing {
    let alignment = pick(rng, &[128, 128, 256]);
    let mut counts = vec![0; rng.usize(..2)];
    while rows >= alignment && rng.usize(..8) > 0 {
        let padded = alignment * rng.usize(1..=(rows / alignment).min(3));
        counts.push(padded - pick(rng, &[0, 1, alignment - 1]));
        counts.extend(vec![0; pick(rng, &[0, 0, 1, 2])]);
        rows -= padded;
    }
    counts.extend(vec![0; rng.usize(..2)]);
    groups(rng, &counts, alignment)
}

/// Each block of `form` is of one kind and has a magnitude of its own, from subnormal to the largest.
pub fn patchwork(rng: &mut Rng, dtype: DType, shape: [usize; 2], form: Form) -> Array {
    let ([block_rows, block_cols], seed) = (form.stored(form.block.shape()), rng.u64(..));
    let top = formats::largest(form.dtype);
    // The codes in two binades.
    let steps = if form.dtype == F8E4M3 { 16 } else { 8 };
    random::floats(dtype, shape, |r, c| {
        let mut block = Rng::with_seed(seed ^ ((r / block_rows) << 32 | (c / block_cols)) as u64);
        let (kind, power) = (block.usize(..12), 2f32.powi(block.i32(-20..20)));
        let first = r % block_rows == 0 && c % block_cols == 0;
        match kind {
            0 => 0.0 * signed(rng),
            1 => f32::NAN,
            2 if rng.usize(..40) == 0 => random::special(rng),
            3 => signed(rng) * pick(&mut block, &[1e-44, 1e-39, 1.3e-36, 1e-30, 1.1e-4, 3e38]),
            // The multiplier is a power of two, and the rest lie midway between codes.
            4 if first => top * power,
            4 => {
                let middle = (2 * rng.i32(-steps..steps) + 1) as f32;
                middle * top / 7.0 * 2f32.powi(-rng.i32(3..32)) * power
            }
            5 if first => {
                let step = top / 224.0;
                pick(rng, &[top - step, top.next_down(), top.next_up(), top + step]) * power
            }
            _ => signed(rng) * 2f32.powi(rng.i32(-16..1)) * power,
        }
    })
}

/// Any codes, with scales that the form could hold. `shape` is that of one matrix.
pub fn quantized(rng: &mut Rng, [rows, cols]: [usize; 2], form: Form, stack: Stack) -> Fp8 {
    let [p, q] = form.blocks([rows, cols]);
    let scales = random::floats(F32, [stack.count() * p, q], |_, _| match rng.usize(..40) {
        0 => pick(rng, &[f32::MIN_POSITIVE / 2.0, 2f32.powi(127), f32::INFINITY]),
        _ if form.recipe.is_pow2() => 2f32.powi(rng.i32(-20..20)),
        _ => rng.f32() * 2f32.powi(rng.i32(-20..20)),
    });
    // With infinities as common as other codes, most blocks of e5m2 would have one.
    let codes =
        Array::from_fn(form.dtype, [stack.count() * rows, cols], |_, _| match rng.u64(..256) {
            0x7C | 0xFC if rng.usize(..100) > 0 => 0,
            code => code,
        });
    Fp8 { codes, scales: form.lay_out(&scales, stack) }
}

/// What an [`Input`] borrows.
pub struct Source {
    x: Array,
    scales: Option<(Array, Form)>,
    stack: Stack,
}

impl Source {
    /// Matrices of the case's shape and first type, to be quantised to `to`.
    pub fn new(rng: &mut Rng, case: Case, stack: Stack, to: Form) -> Self {
        if FLOATS.contains(&case.types[0]) {
            let x = patchwork(rng, case.types[0], [stack.count() * case.rows, case.cols], to);
            return Self { x, scales: None, stack };
        }
        let form = form(rng, case.types[0], &BLOCKS);
        let Fp8 { codes, scales } = quantized(rng, case.shape(), form, stack);
        Self { x: codes, scales: Some((scales, form)), stack }
    }

    pub fn input(&self) -> Input<'_> {
        let scales = self.scales.as_ref().map(|(scales, form)| (scales, *form));
        Input { scales, stack: self.stack, ..Input::new(&self.x) }
    }
}

/// The options, for the message of a failure.
pub fn describe(input: Input<'_>) -> String {
    let (from, Input { stack, pad_to_8, .. }) = (input.scales.map(|(_, form)| form), input);
    let spans = input.stop_at.map(Routing::spans);
    format!("from {from:?}, {stack:?}, pad_to_8: {pad_to_8}, stop_at: {spans:?}")
}
