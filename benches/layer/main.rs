//! Times a forward and a backward pass of one layer beside transformers and, on a GPU, beside
//! cuBLAS. See `docs/performance.md`.
//!
//! `cargo bench --bench layer -- cuda/fine` picks cases by a part of their names. Under `cargo test`
//! each runs once and small, and only its results are compared. The `cases` and the `trainer` of
//! `cpu/` or `cuda/` are timed only when they are named.

mod cases;
mod cpu;
mod dense;
#[allow(dead_code, reason = "the example uses the rest")]
#[path = "../../examples/moe_layer/files.rs"]
mod files;
mod gpu;
mod inputs;
mod lora;
#[allow(dead_code, reason = "the other benchmarks use the rest")]
#[path = "../common/measure.rs"]
mod measure;
mod model;
mod ours;
mod peer;
mod ranks;
mod results;
mod table;

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Result, ensure};
use fused_moe::{Context, ErrorKind};

const CPU_CASE: &str = "cpu/granite";
const LORA_CASE: &str = "cpu/lora";

fn setting(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let timed = arguments.iter().any(|a| a == "--bench");
    let json = arguments.iter().find_map(|a| a.strip_prefix("--json=")).map(Path::new);
    let filter = arguments.iter().find(|a| !a.starts_with('-'));
    if let Some(filter) = filter.filter(|filter| {
        json.is_some() || filter.contains("/cases") || filter.ends_with("/trainer")
    }) {
        ensure!(
            !timed || !filter.starts_with("cuda") || !is_simulated(&Context::cuda(0)?),
            "the simulator is never timed"
        );
        if json.is_none() && filter.ends_with("/trainer") {
            return cases::trainer::run(filter, timed);
        }
        return cases::run(filter, json, timed);
    }
    let is_picked = |name: &str| filter.is_none_or(|filter| name.contains(filter));
    let shapes = Vec::from_iter(gpu::SHAPES.iter().filter(|shape| is_picked(shape.name)));
    // `cargo test` hands its filter to every target.
    ensure!(
        !timed
            || [CPU_CASE, LORA_CASE, ranks::CASE].into_iter().any(is_picked)
            || !shapes.is_empty(),
        "the filter is in none of {CPU_CASE}, {LORA_CASE}, {}, {}",
        ranks::CASE,
        gpu::SHAPES.map(|shape| shape.name).join(", ")
    );

    if is_picked(CPU_CASE) {
        cpu::run(timed)?;
    }
    if is_picked(LORA_CASE) {
        lora::run(timed)?;
    }
    if !timed && is_picked("cpu/cases") {
        cases::run("cpu", None, false)?;
        cases::trainer::run("cpu", false)?;
    }
    if shapes.is_empty() && !is_picked(ranks::CASE) {
        return Ok(());
    }
    let ctx = match Context::cuda(0) {
        Err(error) if error.kind() == ErrorKind::Unavailable && filter.is_none() => {
            println!("\nNo GPU: {error}");
            return Ok(());
        }
        ctx => ctx?,
    };
    if timed && is_simulated(&ctx) {
        println!("\nThe simulator is never timed.");
        return Ok(());
    }
    let mut failures = 0;
    for shape in shapes {
        failures += gpu::run(&ctx, shape, timed)?;
    }
    if is_picked(ranks::CASE) {
        ranks::run(timed)?;
    }
    ensure!(failures == 0, "{failures} of the rows above failed");
    Ok(())
}

fn is_simulated(ctx: &Context) -> bool {
    ctx.device_name().contains("simulator")
}
