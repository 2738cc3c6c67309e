//! `zip_bwd`.

use fused_moe::Context;

use crate::cases::{Case, TYPE_PAIRS};
use crate::common::ops::Routing;
use crate::common::{Array, Outcome, Placement, Stage, tests};
use crate::table::ops::dispatch::{check_zip_bwd, compare_zip_bwd, zip_bwd_inputs};

tests! {
    every_device: more_than_65535_rows, long_rows_have_the_same_bits_in_any_place,
        nan_stays_in_its_slot;
}

fn more_than_65535_rows(ctx: &Context) -> Outcome {
    let case = Case { cols: 8, ..Case::PLAIN };
    check_zip_bwd(&mut Stage::tight(ctx), case, &Routing::identity(66_000), 66_000)
}

/// These rows have more strips than a block has warps.
fn long_rows_have_the_same_bits_in_any_place(ctx: &Context) -> Outcome {
    let routing = Routing { alignment: 4, ..Routing::identity(3) };
    TYPE_PAIRS.into_iter().try_for_each(|types| {
        let case = Case { cols: 17 * 1024 + 8, types, ..Case::PLAIN };
        let inputs = zip_bwd_inputs(&mut Stage::tight(ctx), case, &routing, 4);
        let [tight, skewed] = [Placement::Tight, Placement::Skewed].map(|placement| {
            compare_zip_bwd(&mut Stage::new(ctx, placement, 1), &inputs, &routing, None)
        });
        skewed?.expect_bits(&tight?, "dweights")
    })
}

fn nan_stays_in_its_slot(ctx: &Context) -> Outcome {
    let ids = Array::of_ints(fused_moe::DType::I32, 3, &[vec![1, -1, 0], vec![-1, 0, 1]]);
    let routing = Routing { ids, experts: 2, alignment: 4, capacity: None };
    Case::PLAIN.run_everywhere(ctx, |stage, case| {
        let mut inputs = zip_bwd_inputs(stage, case, &routing, 8);
        inputs[1].bits[0] = Array::dirty(case.types[1], [1, case.cols]).bits.remove(0);
        let dweights = compare_zip_bwd(stage, &inputs, &routing, None)?.floats().concat();
        assert_eq!(Vec::from_iter((0..6).filter(|&slot| dweights[slot].is_nan())), [2]);
        Ok(())
    })
}
