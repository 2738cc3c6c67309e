//! The ops that move only a few values a token: their launches, and the length of the longest two.

use anyhow::ensure;
use fused_moe::DType::{F32, I32};
use fused_moe::ops::{self, PlanOptions, RouterOptions, Score};
use fused_moe::{Context, Matrix};

use super::is_verbose;
use crate::cases::Case;
use crate::common::ops::Routing;
use crate::common::probe::{Call, Probe, Purpose};
use crate::common::sim::Launches;
use crate::common::{Array, Outcome, Sim, Stage, Suite};
use crate::table::traffic::{TOKENS, enqueued};
use crate::table::{self, Op};

pub fn register(suite: &mut Suite) {
    suite.sim("traffic::small::the_router_is_short", the_router_is_short);
    suite.sim("traffic::small::the_plan_is_short", the_plan_is_short);
    for op in table::ops::all() {
        let Some(launches) = op.launches else { continue };
        suite.sim(&format!("traffic::small::{}", op.name), move |ctx, sim| {
            let found =
                [count_launches(ctx, sim, &op, false)?, count_launches(ctx, sim, &op, true)?];
            ensure!(found == launches, "it launches {found:?} kernels, expected {launches:?}");
            Ok(())
        });
    }
}

/// With the 256 experts and top-8 of DeepSeek-V3. The op must do nothing but launch kernels.
fn count_launches(ctx: &Context, sim: &Sim, op: &Op, with_optional: bool) -> Outcome<u64> {
    let ids = Array::from_fn(I32, [TOKENS, 8], |t, k| (t + 32 * k) as u64);
    let routing = &Routing { ids, experts: 256, alignment: 1, capacity: None };
    let mut launches = 0;
    let meter = &mut |call: &mut Call<'_>, _| {
        // Only an op that keeps its results in scratch memory may rely on a warm pool.
        match op.owns_results {
            true => call()?,
            false => ctx.release_scratch(),
        }
        let counted = enqueued(sim, op.name, call)?;
        if is_verbose() {
            let each = counted.thread_instructions / (32 * TOKENS as u64);
            println!("{:36} {each} warp instructions a token", op.name);
        }
        launches = counted.launches;
        Ok(())
    };
    let probe = Probe { purpose: Purpose::Traffic, routing, with_optional, meter };
    (op.run)(&mut Stage::probed(ctx, probe), Case::of(routing, 16, [F32; 2]))?;
    Ok(launches)
}

/// `most` has each launch's warp instructions a token, and the instructions and the waits for
/// memory of its longest chain.
fn expect_at_most(launches: Launches, tokens: usize, most: &[[u64; 3]]) -> Outcome {
    ensure!(launches.len() == most.len(), "{launches:?}");
    for ((name, costs), most) in launches.iter().zip(most) {
        let each = costs.thread_instructions.div_ceil(32 * tokens as u64);
        let found = [each, costs.serial_instructions, costs.serial_waits];
        if is_verbose() {
            println!("{name:12} {each} warp instructions a token, a chain of {:?}", &found[1..]);
        }
        ensure!((0..3).all(|i| found[i] <= most[i]), "{name} takes {found:?}, not {most:?}");
    }
    Ok(())
}

/// For 256 experts and top-8. A warp takes a token, so a few stand for any number.
fn the_router_is_short(ctx: &Context, sim: &Sim) -> Outcome {
    let tokens = 128;
    let mut rng = fastrand::Rng::with_seed(1);
    let values = Vec::from_iter((0..tokens * 256).map(|_| rng.f32()));
    let logits = Matrix::from_slice(ctx, &values, [tokens, 256])?;
    let bias = Matrix::zeros(ctx, [256, 1])?;
    let mut ids = Matrix::zeros(ctx, [tokens, 8])?;
    let mut weights = Matrix::zeros(ctx, [tokens, 8])?;
    let grouped = RouterOptions::new(Score::Sigmoid).bias(&bias).groups(8, 4, 2);
    for (options, most) in [(grouped, [1050, 1150, 3]), (RouterOptions::softmax(), [880, 970, 2])] {
        let (done, launches) =
            sim.watch(|| ops::router(ctx, &logits, &mut ids, &mut weights, options.normalized()));
        done?;
        assert_eq!(launches[0].1.bank_conflicts, 0);
        expect_at_most(launches, tokens, &[most])?;
    }
    Ok(())
}

/// For 8,192 tokens, 256 experts and top-8.
fn the_plan_is_short(ctx: &Context, sim: &Sim) -> Outcome {
    let tokens = 8192;
    let mut rng = fastrand::Rng::with_seed(1);
    let ids = Vec::from_iter(
        (0..tokens * 8).map(|slot| slot as i32 % 8 * 32 + rng.i32(..).rem_euclid(32)),
    );
    let ids = Matrix::from_slice(ctx, &ids, [tokens, 8])?;
    let (plan, launches) = sim.watch(|| ops::plan(ctx, &ids, PlanOptions::new(256).alignment(128)));
    plan?;
    expect_at_most(launches, tokens, &[[25, 380, 1], [34, 90, 1], [116, 380, 2]])
}
