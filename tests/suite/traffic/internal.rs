//! Kernels that no public op launches on its own, so that the table has no row for them.

use fused_moe::DType::F32;
use fused_moe::comm::ThreadComm;
use fused_moe::layer::{LayerConfig, MoeLayer};
use fused_moe::ops::{self, Groups, WgradOptions};
use fused_moe::optim::{Options, Parameter, StatePlacement, shard_optimizer};
use fused_moe::shard::{ExpertMap, Share};
use fused_moe::{Context, GemmBackend, Matrix, PackedWeights, bf16};

use crate::common::{Outcome, Sim, tests};
use crate::gemm::packed::FORMATS;
use crate::gemm::tilings;
use crate::table::Forms;
use crate::table::traffic::{Job, MODELS};

tests! {
    sim: operands_of_wgrad_move_once, packed_weights_are_widened_once;
}

pub const BULK: [(&str, Forms); 2] =
    [("ema", |job| in_a_step(job, "ema")), ("sum_partials", |job| in_a_step(job, "sum_partials"))];

pub const SMALL: [&str; 11] = [
    "check_counts",
    "find_padding",
    "norm_finish",
    "norm_spoil",
    "record_load",
    "slot_senders",
    "split",
    "store_pointers",
    "sum_counts",
    "sum_gemm_partials",
    "transpose_scales",
];

/// Arithmetic bounds the GEMMs, whose counts are in `gemm::counts`. The bytes of the kernels that move
/// rows between ranks are in `layer::exchange::costs`. The rest are below.
pub fn is_held_elsewhere(stem: &str) -> bool {
    ["gemm_", "move_rows", "sum_rows", "quantize_groups", "widen_rows", "widen_weights"]
        .iter()
        .any(|start| stem.starts_with(start))
}

/// For a parameter with an average and two partial gradients. A step copies, and that cannot be
/// probed, so the smallest weight stands for all.
fn in_a_step(job: &mut Job<'_>, stem: &str) -> Outcome {
    if job.model != MODELS[1] {
        return Ok(());
    }
    let ctx = job.ctx;
    let comm = &mut ThreadComm::solo();
    let len = job.weight_shape().iter().product::<usize>();
    let parameter = Parameter::new("w", F32, Share::whole([len])?).gradient_terms(0..2, 2);
    let options = Options::default().ema(0.9, 1);
    let mut optimizer = shard_optimizer(ctx, comm, &[parameter], StatePlacement::Follow, &options)?;
    let mut gradients = optimizer.new_gradients(ctx)?;
    job.check_part(stem, 12 * len, || Ok(optimizer.step(ctx, comm, &mut gradients, 0.1)?))
}

/// The kernels that prepare an FP8 wgrad, and the tokens for cuBLAS's wgrad of the router.
fn operands_of_wgrad_move_once(ctx: &Context, sim: &Sim) -> Outcome {
    let [rows, cols] = [256, 256];
    let x = Matrix::<bf16>::zeros(ctx, [rows, cols])?;
    let offsets = Matrix::from_slice(ctx, &[0, rows as i32], [2, 1])?;
    let mut out = Matrix::zeros(ctx, [cols, cols])?;
    let dlogits = Matrix::from_slice(ctx, &vec![1f32; rows * 8], [rows, 8])?;
    let config = LayerConfig::new(cols, 1, ExpertMap::blocks(8, 1)?);
    let layer = MoeLayer::new(ctx, &mut ThreadComm::solo(), config.fp8())?;
    let (result, launches) = sim.watch(|| {
        let options = WgradOptions::default().fp8();
        ops::grouped_gemm_wgrad(ctx, &x, &x, Groups::from_offsets(&offsets), &mut out, options)?;
        ctx.set_gemm_backend(GemmBackend::Cublas)?;
        layer.add_router_grads(ctx, &x, &dlogits, out.view_mut().slice_rows(..8)?)
    });
    result?;
    for (kernel, bytes_each) in [("quantize_groups_aligned", 3), ("widen_rows", 6)] {
        let (_, costs) = launches.iter().find(|(name, _)| name == kernel).expect(kernel);
        let least = (bytes_each * rows * cols) as u64;
        assert!((least..least * 11 / 10).contains(&(32 * costs.sectors)), "{kernel}: {costs:?}");
        assert_eq!(costs.bank_conflicts, 0, "{kernel}");
    }
    Ok(())
}

fn packed_weights_are_widened_once(ctx: &Context, sim: &Sim) -> Outcome {
    let [rows, side] = [128, 256];
    tilings::force(ctx, "widened");
    let packed = PackedWeights::zeros(ctx, FORMATS[2], 1, [side, side])?;
    let x = Matrix::<bf16>::zeros(ctx, [rows, side])?;
    let mut out = Matrix::<bf16>::zeros(ctx, [rows, side])?;
    let (result, launches) = sim.watch(|| {
        ops::grouped_gemm(ctx, &x, &packed, Groups::whole(rows), &mut out, Default::default())
    });
    result?;
    let (_, costs) = launches.iter().find(|(name, _)| name == "widen_weights").expect("it ran");
    // Half a byte of code and a thirty-second of scale become two bytes.
    let least = (side * side * 81 / 32) as u64;
    assert!((least..least * 11 / 10).contains(&(32 * costs.sectors)), "{costs:?}");
    Ok(())
}
