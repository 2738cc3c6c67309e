//! `unzip`, `zip` and `move_probs`.

use fused_moe::Context;
use fused_moe::DType::{F32, I32};

use crate::cases::Case;
use crate::common::ops::{Ops, Reference, Routing, Rows};
use crate::common::{Array, Outcome, Stage, tests};
use crate::random::{self, noise};
use crate::table::ops::dispatch::{BY_IDS, rowmap};

tests! {
    every_device: more_than_65535_rows, dense_forms_of_more_than_65535_tokens, rows_in_600_pieces,
        a_lone_negative_zero_becomes_positive;
}

/// All of them choose one expert.
fn dense_forms_of_more_than_65535_tokens(ctx: &Context) -> Outcome {
    let stage = &mut Stage::tight(ctx);
    let ids = Array::column(I32, &vec![1; 66_000]);
    let routing = Routing { ids, experts: 3, alignment: 1, capacity: None };
    BY_IDS.iter().try_for_each(|(_, check)| check(stage, Case::PLAIN, &routing))?;
    rowmap(stage, Case::PLAIN, &routing)
}

fn more_than_65535_rows(ctx: &Context) -> Outcome {
    let (stage, routing) = (&mut Stage::tight(ctx), Routing::identity(66_000));
    let x = random::floats(F32, [66_000, 4], |r, c| (4 * r + c) as f32);
    stage.unzip(&x, &routing, &Rows::All(66_000))?.expect(&x, "scattered")?;
    stage.unzip(&x, &routing, &Rows::Range(0..66_000))?.expect(&x, "gathered")?;
    stage.zip(&x, &routing, None, F32)?.expect(&x, "zipped")
}

/// A third of the pieces are empty, the first and the last among them.
fn rows_in_600_pieces(ctx: &Context) -> Outcome {
    Case::PLAIN.run_everywhere(ctx, |stage, _| {
        let pieces: Vec<_> = (0..=600).map(|i| noise(&mut stage.rng, F32, [i % 3, 1])).collect();
        let mut routing = Routing::identity(601);
        routing.ids.bits[5][0] = u32::MAX.into();
        let wanted = Reference.rows_to_slots(&pieces, &routing, F32)?;
        stage.rows_to_slots(&pieces, &routing, F32)?.expect_bits(&wanted, "slots")
    })
}

fn a_lone_negative_zero_becomes_positive(ctx: &Context) -> Outcome {
    crate::cases::TYPE_PAIRS.into_iter().try_for_each(|[from, to]| {
        let y = Array::of_floats(from, 64, &[vec![-0.0; 64]]);
        let sum = Stage::tight(ctx).zip(&y, &Routing::identity(1), None, to)?;
        sum.expect(&Array::of_floats(to, 64, &[vec![0.0; 64]]), "sum")
    })
}
