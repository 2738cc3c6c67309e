//! `tokens_zip_unique_add_subbatch` and `merge_subbatch_cast`.

use fused_moe::DType::{BF16, F32};
use fused_moe::{Context, Matrix, View, ViewMut, ops};

use crate::cases::{Case, TYPE_PAIRS, for_all};
use crate::common::ops::{Index, Ops, Reference};
use crate::common::{Array, Outcome, Stage, tests};
use crate::random::{self, chunks, rough};
use crate::table::ops::subbatch::{any_chunk_rows, merge, zip_add};

tests! {
    every_device: zip_add_by_expert_then_merge_equals_zip, any_number_of_chunks, more_than_65535_rows,
        no_chunks_at_all, merge_rounds_every_bf16_tie;
}

/// Each expert comes in two pieces, the second of which reaches past its end.
fn zip_add_by_expert_then_merge_equals_zip(ctx: &Context) -> Outcome {
    for_all(ctx, |stage, case| {
        let case = Case {
            rows: case.rows.min(40),
            experts: case.experts.min(5),
            topk: case.topk.min(5),
            ..case
        };
        let [from, to] = case.types;
        let routing = random::routing(&mut stage.rng, case);
        let y = random::expert_outputs(&mut stage.rng, &routing, from, case.cols);
        let mut acc =
            chunks(&Array::from_fn(F32, case.shape(), |_, _| 0), any_chunk_rows(stage, case));
        for (expert, span) in routing.spans().into_iter().enumerate() {
            let cut = stage.rng.usize(..=span.len());
            for rows in [0..cut, cut..span.len() + 2] {
                let piece = y.slice(span.start + rows.start..span.start + rows.end);
                acc = stage.zip_add(&acc, Index::OfExpert(&routing, expert, rows), &piece)?;
            }
        }
        stage.merge(&acc, to)?.expect(&Reference.zip(&y, &routing, None, to)?, "merged")
    })
}

fn any_number_of_chunks(ctx: &Context) -> Outcome {
    // One launch takes 256 chunks. Where S divides T, the last chunk is empty.
    let sizes = [(5, 9), (511, 2), (512, 2), (513, 2), (770, 3), (600, 1)];
    sizes.into_iter().zip(TYPE_PAIRS.into_iter().cycle()).try_for_each(
        |((rows, chunk_rows), types)| {
            Case { rows, types, ..Case::PLAIN }.run_everywhere(ctx, |stage, case| {
                zip_add(stage, case, chunk_rows, Vec::new())?;
                merge(stage, case, chunk_rows)
            })
        },
    )
}

fn more_than_65535_rows(ctx: &Context) -> Outcome {
    let (stage, rows) = (&mut Stage::tight(ctx), 66_000);
    let acc = chunks(&rough(&mut stage.rng, F32, [rows, 4]), rows - 100);
    let y = rough(&mut stage.rng, F32, [rows, 4]);
    let index = Array::from_fn(fused_moe::DType::I64, [rows, 1], |r, _| (rows - 1 - r) as u64);
    let [found, wanted] = [stage as &mut dyn Ops, &mut Reference].map(|ops| {
        ops.zip_add(&acc, Index::Given(&index), &y).and_then(|acc| ops.merge(&acc, F32))
    });
    found?.expect(&wanted?, "merged")
}

fn no_chunks_at_all(ctx: &Context) -> Outcome {
    let index = ops::DistinctIndices::new(ctx, &Matrix::from_slice(ctx, &[-1], [1, 1])?, 0)?;
    assert_eq!(index.view().to_vec(ctx)?, [-1]);
    let y = Matrix::<f32>::zeros(ctx, [1, 8])?;
    ops::tokens_zip_unique_add_subbatch(ctx, Vec::<ViewMut<'_, f32>>::new(), &index, &y)?;
    let mut out = Matrix::<f32>::zeros(ctx, [0, 8])?;
    Ok(ops::merge_subbatch_cast(ctx, Vec::<View<'_, f32>>::new(), &mut out)?)
}

fn merge_rounds_every_bf16_tie(ctx: &Context) -> Outcome {
    let low_bits = [0, 0x7FFF, 0x8000, 0x8001];
    let x = [Array::from_fn(F32, [256, 1024], |r, c| {
        ((r * 256 + c / 4) << 16 | low_bits[c % 4]) as u64
    })];
    Stage::tight(ctx).merge(&x, BF16)?.expect(&Reference.merge(&x, BF16)?, "out")
}
