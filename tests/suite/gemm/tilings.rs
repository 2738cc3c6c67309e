//! The tilings that the sweep chooses from all give the same bits.

use std::collections::BTreeSet;

use anyhow::ensure;
use fused_moe::ops::{self, Activation, GemmOptions, Groups, PlanOptions, WgradOptions};
use fused_moe::{Context, GemmBackend, Matrix, PackedWeights, View, bf16};

use super::{OWN_KERNELS, on_backends};
use crate::common::{Outcome, Sim, setting, tests};

tests! {
    cuda: all_give_the_same_bits;
    sim: each_launches_differently, the_table_chooses_by_the_rows, the_gpu_is_the_one_asked_for;
}

const N: usize = 80;

fn noise(ctx: &Context, shape: [usize; 2]) -> Outcome<Matrix<bf16>> {
    let mut rng = fastrand::Rng::with_seed(shape[0] as u64);
    let values = (0..shape[0] * shape[1]).map(|_| bf16::from_f32(rng.f32() - 0.5));
    Ok(Matrix::from_slice(ctx, &Vec::from_iter(values), shape)?)
}

/// Of each pass, with plain and packed weights, for three experts of which one has no rows.
fn results(ctx: &Context, tokens: usize, k: usize) -> Outcome<Vec<Vec<u8>>> {
    let ids = Vec::from_iter((0..tokens).map(|token| if token % 5 == 0 { 0 } else { 2 }));
    let ids = Matrix::<i32>::from_slice(ctx, &ids, [tokens, 1])?;
    let plan = &ops::plan(ctx, &ids, PlanOptions::new(3).capacity(tokens))?;
    let x = noise(ctx, [tokens, k])?;
    let weights = noise(ctx, [3 * N, k])?;
    let packed = PackedWeights::quantize_fp8(ctx, weights.view(), 3)?;
    let bias = Matrix::from_slice(ctx, &[0.25f32; 3 * N], [3, N])?;
    let linear = || GemmOptions::default().gather().bias(&bias);
    let activated = || linear().activation(Activation::swiglu());

    let zeros = |cols| Matrix::<bf16>::zeros(ctx, [tokens, cols]);
    let mut out = [zeros(N)?, zeros(N)?, zeros(N / 2)?, zeros(N / 2)?, zeros(k)?, zeros(k)?];
    let [y, packed_y, h, packed_h, dx, packed_dx] = &mut out;
    ops::grouped_gemm(ctx, &x, &weights, plan, &mut *y, linear())?;
    ops::grouped_gemm(ctx, &x, &packed, plan, packed_y, linear())?;
    ops::grouped_gemm(ctx, &x, &weights, plan, h, activated())?;
    ops::grouped_gemm(ctx, &x, &packed, plan, packed_h, activated())?;
    ops::grouped_gemm_dgrad(ctx, &*y, &weights, plan, dx, Default::default())?;
    ops::grouped_gemm_dgrad(ctx, &*y, &packed, plan, packed_dx, Default::default())?;
    let mut gradients = [0; 2].map(|_| Matrix::<f32>::zeros(ctx, weights.shape()).unwrap());
    let options = WgradOptions::default().gather_x();
    for (dweights, options) in gradients.iter_mut().zip([options, options.fp8()]) {
        ops::grouped_gemm_wgrad(ctx, &*y, &x, plan, dweights, options)?;
    }
    let all =
        out.iter().map(|x| x.view().erase()).chain(gradients.iter().map(|x| x.view().erase()));
    all.map(|x: View<'_, _>| Ok(x.reinterpret::<u8>()?.to_vec(ctx)?)).collect()
}

/// Puts the context in each tiling in turn.
fn tilings(ctx: &Context) -> impl Iterator<Item = &'static str> {
    (0..).map_while(|number| ctx.set_gemm_tiling(Some(number)))
}

fn all_give_the_same_bits(ctx: &Context) -> Outcome {
    on_backends(ctx, OWN_KERNELS, || {
        // Both have more steps than stages. The second ends on half a run of 16.
        for k in [336, 328] {
            let chosen = results(ctx, 37, k)?;
            for tiling in tilings(ctx) {
                let differing = results(ctx, 37, k)?.iter().zip(&chosen).position(|(a, b)| a != b);
                ensure!(
                    differing.is_none(),
                    "output {differing:?} differs with {tiling} at K = {k}"
                );
            }
        }
        Ok(())
    })
}

/// Gives all later GEMMs the tiling of this name.
pub fn force(ctx: &Context, name: &str) {
    assert!(tilings(ctx).any(|known| known == name), "no tiling is called {name}");
}

/// The kernels that `work` launches, and their stages' bytes.
fn launches<R>(sim: &Sim, work: impl FnOnce() -> Outcome<R>) -> Outcome<Vec<(String, u64)>> {
    let (outcome, launches) = sim.watch(work);
    outcome?;
    Ok(launches.into_iter().map(|(name, costs)| (name, costs.dynamic_shared_bytes)).collect())
}

/// Otherwise the sweep, and the test above, would compare a launch with itself.
fn each_launches_differently(ctx: &Context, sim: &Sim) -> Outcome {
    ctx.set_gemm_backend(GemmBackend::MmaSync)?;
    // The first GEMMs also try the kernels.
    results(ctx, 5, 64)?;
    // The simulated GPU may have too little shared memory for more stages.
    let repeats: &[_] = match setting("FUSED_MOE_SIM_ARCH").as_deref() {
        None | Some("90" | "100") => &[],
        Some("80") => &["128x256 in 4 stages"],
        Some(_) => &["128x256 in 2 stages", "128x256 in 4 stages"],
    };
    let mut seen = BTreeSet::new();
    for tiling in tilings(ctx) {
        let is_new = seen.insert(launches(sim, || results(ctx, 5, 64))?);
        assert_eq!(is_new, !repeats.contains(&tiling), "whether {tiling} changes anything");
    }
    ensure!(seen.len() > 1);
    Ok(())
}

fn the_table_chooses_by_the_rows(ctx: &Context, sim: &Sim) -> Outcome {
    let table = include_str!("../../../src/ops/gemm/cuda/winners.csv");
    let lines_of = |gpu: &str| {
        let lines = table
            .lines()
            .filter_map(|line| line.strip_prefix(gpu)?.strip_prefix(",packed forward,"));
        Vec::from_iter(lines.map(|line| line.split_once(',').expect("it has a tiling")))
    };
    let own = lines_of(&ctx.gemm_winners_key().expect("this is a GPU"));
    let lines = if own.is_empty() { lines_of("any") } else { own };
    ensure!(!lines.is_empty());

    let packed = PackedWeights::quantize_fp8(ctx, noise(ctx, [N, 64])?.view(), 1)?;
    let gemm = |rows: usize| -> Outcome<_> {
        let x = noise(ctx, [rows, 64])?;
        let mut y = Matrix::<bf16>::zeros(ctx, [rows, N])?;
        let groups = Groups::whole(rows);
        launches(sim, || {
            Ok(ops::grouped_gemm(ctx, &x, &packed, groups, &mut y, Default::default())?)
        })
    };
    for (place, (from, tiling)) in lines.iter().enumerate() {
        let end: usize = lines.get(place + 1).map_or(Ok(700), |(from, _)| from.parse())?;
        for rows in [from.parse::<usize>()?.max(1), end - 1] {
            force(ctx, tiling);
            // The first may also try the kernels.
            let forced = gemm(rows).and_then(|_| gemm(rows))?;
            ctx.set_gemm_tiling(None);
            assert_eq!(gemm(rows)?, forced, "for {rows} rows");
        }
    }
    Ok(())
}

/// The crate reads a GPU's sizes once, but the simulator applies its limits in each test.
fn the_gpu_is_the_one_asked_for(ctx: &Context, _: &Sim) -> Outcome {
    let stream = fused_moe::cudarc_0_19::stream(ctx)?;
    let (major, minor) = stream.context().compute_capability()?;
    assert_eq!(format!("{major}{minor}"), setting("FUSED_MOE_SIM_ARCH").unwrap_or("90".into()));
    Ok(())
}
