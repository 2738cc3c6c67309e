//! What each bulk kernel must do on sm_90.

use std::collections::BTreeSet;

use anyhow::{Context as _, ensure};
use fused_moe::Context;

use super::{internal, is_verbose};
use crate::common::{Outcome, Sim, Suite};
use crate::sass::code::kernels;
use crate::table;
use crate::table::traffic::{Job, MODELS, MOST_INSTRUCTIONS, SLOW_PATHS, Tally, stem_of};

/// What hides the latency of an H100's memory, for each multiprocessor.
const LEAST_BYTES_IN_FLIGHT: u64 = 32 << 10;
pub fn register(suite: &mut Suite) {
    suite.no_device("traffic::bulk::no_kernel_is_left_out", no_kernel_is_left_out);
    suite.sim("traffic::bulk::all_fill_the_gpu", all_fill_the_gpu);
    for stem in bulk_stems() {
        suite.sim(&format!("traffic::bulk::{stem}"), move |ctx, sim| {
            keeps_its_limits(ctx, sim, stem)
        });
    }
}

fn bulk_stems() -> BTreeSet<&'static str> {
    let of_ops = table::ops::all().into_iter().flat_map(|op| op.bulk).map(|(stem, _)| stem);
    of_ops.chain(internal::BULK.map(|(stem, _)| stem)).collect()
}

/// Gives a job every form of the ops that launch the kernels of one stem.
fn run_forms(job: &mut Job<'_>, stem: &str) -> Outcome {
    for op in table::ops::all() {
        for (_, forms) in op.bulk.iter().filter(|(own, _)| *own == stem) {
            match forms {
                Some(forms) => forms(job)?,
                None => job.check_type_pairs(op.name, [job.tokens, job.model.hidden], op.run)?,
            }
        }
    }
    internal::BULK.iter().filter(|(own, _)| *own == stem).try_for_each(|(_, forms)| forms(job))
}

/// The figure reached, where that is above the limit.
fn most_sass(kernel: &str) -> f64 {
    match kernel {
        "quantize_block_tiles_e4m3_fp8_wide" | "quantize_block_tiles_e5m2_fp8_wide" => 6.35,
        "swiglu_block_tiles_bf16_fp8_wide" => 5.1,
        _ => MOST_INSTRUCTIONS,
    }
}

fn no_kernel_is_left_out() -> Outcome {
    let bulk = bulk_stems();
    let small = Vec::from_iter(
        table::ops::all().iter().flat_map(|op| op.small).chain(&internal::SMALL).copied(),
    );
    for name in kernels()?.keys() {
        let stem = &*stem_of(name);
        let is_small = small.contains(&stem) && !name.ends_with("_wide");
        ensure!(
            is_small || bulk.contains(stem) || internal::is_held_elsewhere(stem),
            "no row of tests/table names {stem}, the stem of {name}"
        );
    }
    Ok(())
}

/// Traffic, bank conflicts and instructions on the simulator, and then the machine code.
fn keeps_its_limits(ctx: &Context, sim: &Sim, stem: &str) -> Outcome {
    let mut tally = Tally::default();
    for model in MODELS {
        run_forms(&mut Job::few_tokens(ctx, sim, model, &mut tally), stem)
            .context(format!("{model:?}"))?;
    }
    if is_verbose() {
        tally.print();
    }

    let is_fast = |name: &str| !SLOW_PATHS.iter().any(|end| name.ends_with(end));
    let own = kernels()?.iter().filter(|(name, _)| stem_of(name) == stem && is_fast(name));
    ensure!(own.clone().count() > 0, "there is no such kernel");
    for (name, kernel) in own {
        let shapes = tally.launched.get(name).context(format!("no form launches {name}"))?;
        // It has no loop and moves no data but scales.
        if stem == "unzip_scales" {
            continue;
        }
        let threads = shapes.iter().map(|&shape| kernel.resident_threads(shape)).min().unwrap();
        let in_flight = threads * kernel.bytes_in_flight();
        let instructions = kernel.instructions_per_byte();
        if is_verbose() {
            println!("{name:44} {} KiB in flight, {instructions:.2} SASS a byte", in_flight >> 10);
        }
        ensure!(in_flight >= LEAST_BYTES_IN_FLIGHT, "{name} has {in_flight} bytes in flight");
        ensure!(instructions <= most_sass(name), "{name} takes {instructions:.2} SASS a byte");
    }
    Ok(())
}

/// Each other model is at least as large as one of these three in H, I and K.
fn all_fill_the_gpu(ctx: &Context, sim: &Sim) -> Outcome {
    for model in [MODELS[1], MODELS[3], MODELS[5]] {
        for skewed in [false, true] {
            let tally = &mut Tally::default();
            let mut job = Job::full_size(ctx, sim, model, skewed, tally);
            for stem in bulk_stems() {
                run_forms(&mut job, stem)
                    .context(format!("{stem}, {model:?}, skewed: {skewed}"))?;
            }
        }
    }
    Ok(())
}
