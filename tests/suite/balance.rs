//! `count_experts`, `update_bias` and `drop_over_capacity`.

use fused_moe::DType::{F32, I32, I64};
use fused_moe::ops::{self, DropOptions};
use fused_moe::{Context, Matrix};

use crate::common::ops::Routing;
use crate::common::routing::{Limit, RoutingOps};
use crate::common::{Array, Outcome, Stage, tests};
use crate::random;

tests! {
    every_device: more_than_65535_tokens, the_sign_of_the_bias_update_is_exact,
        the_capacity_is_exact, a_drop_keeps_within_a_plan_that_overflowed;
}

/// All on one expert and of one weight, so that only their position tells them apart.
fn more_than_65535_tokens(ctx: &Context) -> Outcome {
    let (stage, ids) = (&mut Stage::tight(ctx), Routing::identity(70_000).ids);
    assert_eq!(stage.count(&ids, 1, None)?.ints(), [[70_000]]);
    assert_eq!(stage.count(&ids, 1, Some(66_000))?.ints(), [[66_000], [4000]]);
    let weights = random::floats(F32, ids.shape(), |_, _| 0.5);
    let wanted = Array::from_fn(I32, ids.shape(), |t, _| if t < 66_500 { 0 } else { !0 });
    [false, true].into_iter().try_for_each(|by_weight| {
        let limit = Limit { experts: 1, percent: 95, by_weight, padding: None };
        stage.drop_over(&ids, &weights, limit)?[0].expect(&wanted, "ids")
    })
}

/// No float tells these counts from their mean, and the sum of the larger ones overflows an i64.
fn the_sign_of_the_bias_update_is_exact(ctx: &Context) -> Outcome {
    for (dtype, mean) in [(I32, i64::from(i32::MAX) - 1), (I64, 1 << 32), (I64, i64::MAX - 1)] {
        let counts = Array::column(dtype, &[mean - 1, mean, mean + 1]);
        let bias = random::floats(F32, [3, 1], |_, _| 1.0);
        let found = Stage::tight(ctx).update_bias(&counts, &bias, 0.25)?;
        assert_eq!(found.floats(), [[1.25], [1.0], [0.75]]);
    }
    Ok(())
}

/// In f64, 1.1 · 100 / 2 is a little more than 55.
fn the_capacity_is_exact(ctx: &Context) -> Outcome {
    let (ids, weights) = (Routing::identity(100).ids, Array::dirty(F32, [100, 1]));
    for (percent, capacity) in [(110, 55), (111, 56), (1, 1)] {
        let limit = Limit { experts: 2, percent, by_weight: false, padding: None };
        let [kept, _] = Stage::tight(ctx).drop_over(&ids, &weights, limit)?;
        assert_eq!(kept.ints().concat().iter().filter(|&&id| id == 0).count(), capacity);
    }
    Ok(())
}

/// The plan has rows for four of the six tokens, and the drop knows only those.
fn a_drop_keeps_within_a_plan_that_overflowed(ctx: &Context) -> Outcome {
    let mut stage = Stage::tight(ctx);
    stage.faults = Some(Vec::new());
    let plan = stage.make_plan(&Routing { capacity: Some(4), ..Routing::identity(6) })?;
    let mut ids = Matrix::zeros(ctx, [6, 1])?;
    let mut weights = Matrix::from_slice(ctx, &[0.1, 0.4, 0.2, 0.3, 0.5, 0.6], [6, 1])?;
    ops::drop_over_capacity(ctx, &plan, &mut ids, &mut weights, DropOptions::by_weight(0.25))?;
    assert_eq!(ids.to_vec(ctx)?, [-1, 0, -1, 0, 0, 0]);
    Ok(())
}
