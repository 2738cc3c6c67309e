//! A published model, and transformers reading what the command writes.

use std::path::PathBuf;
use std::process::Command;

use anyhow::ensure;
use fused_moe::Context;

use super::Desk;
use crate::common::{Outcome, data_file, example, setting, skip, tests, tools};

tests! {
    cpu: granite_goes_to_eight_ranks_to_three_and_back, transformers_reads_granite_after_per_expert_keys,
        transformers_reads_a_quantised_qwen, every_architecture_is_dealt_out_and_quantised;
}

fn needed(variable: &str) -> Outcome<PathBuf> {
    setting(variable)
        .map(PathBuf::from)
        .ok_or_else(|| skip(format_args!("needs {variable}: use scripts/test --full")))
}

fn with_granite() -> Outcome<Desk> {
    let desk = Desk::new()?;
    std::os::unix::fs::symlink(needed("FUSED_MOE_MODEL")?.canonicalize()?, desk.path("granite"))?;
    Ok(desk)
}

fn transformers(desk: &Desk, arguments: &[&str]) -> Outcome<String> {
    let script = tools::source_file("tests/interop/transformers_check.py")?;
    tools::run(
        Command::new(needed("FUSED_MOE_TORCH_PYTHON")?)
            .arg(script)
            .args(arguments)
            .current_dir(desk.path("")),
    )
}

/// The relative distance between the logits of two models.
fn distance(desk: &Desk, a: &str, b: &str) -> Outcome<f64> {
    Ok(transformers(desk, &["compare", a, b])?.trim().parse()?)
}

fn granite_goes_to_eight_ranks_to_three_and_back(ctx: &Context) -> Outcome {
    let desk = with_granite()?;
    let input = data_file("granite/layer12.safetensors")?;
    let output = |model| example::run_on(ctx, "--layer 12 --ep 5", &desk.path(model), &input);
    for line in [
        "convert granite eight --ep 8",
        "convert eight three --ep 3",
        "convert three back --to hf",
        "diff granite back",
    ] {
        desk.run(line)?;
    }
    ensure!(output("three")?.output_bits() == output("granite")?.output_bits());
    let before = desk.open("granite")?;
    let after = desk.open("back")?;
    ensure!(before.attachments().eq(after.attachments()));
    for name in before.attachments() {
        ensure!(before.attachment(name)? == after.attachment(name)?, "{name} differs");
    }
    Ok(())
}

fn transformers_reads_granite_after_per_expert_keys(_: &Context) -> Outcome {
    let desk = needed("FUSED_MOE_TORCH_PYTHON").and_then(|_| with_granite())?;
    desk.run("convert granite apart --rules granite --reverse --ep 4")?;
    ensure!(desk.open("apart")?.tensors().len() > 24 * 32 * 2);
    desk.run("convert apart back --rules granite --to hf")?;
    ensure!(distance(&desk, "granite", "back")? == 0.0);
    Ok(())
}

fn transformers_reads_a_quantised_qwen(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    transformers(&desk, &["make-qwen", "bf16"])?;
    desk.run("convert bf16 fp8 --to hf --quantize fp8")?;
    desk.run("convert fp8 back --to hf --dequantize")?;
    let found = distance(&desk, "bf16", "fp8")?;
    println!("the logits differ by {found:.2e}");
    // The experts weigh enough in this model that FP8 shows, and wrong scales would be far off.
    ensure!((5e-3..6e-2).contains(&found), "{found}");
    ensure!(distance(&desk, "fp8", "back")? == 0.0, "transformers dequantises to other values");
    Ok(())
}

fn every_architecture_is_dealt_out_and_quantised(_: &Context) -> Outcome {
    let mut python = Command::new(needed("FUSED_MOE_TORCH_PYTHON")?);
    python.arg(tools::source_file("tests/interop/architectures.py")?);
    println!("{}", tools::run(python.arg(env!("CARGO_BIN_EXE_fused-moe")))?);
    Ok(())
}
