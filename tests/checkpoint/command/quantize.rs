//! `convert` to and from block FP8.

use std::fs;

use fused_moe::checkpoint::Checkpoint;
use fused_moe::{Context, DType, bf16};
use serde_json::{Value as Json, json};

use super::Desk;
use crate::common::{Array, Outcome, tests};
use crate::native::job::read;

tests! {
    cpu: dequantizes_by_the_configured_block, quantizes_the_experts, scales_follow_rules_or_are_made_anew,
        an_unknown_block_is_never_guessed, codes_of_a_fine_tune_take_the_block_of_the_base,
        a_configuration_stays_while_fp8_does, a_float_tensor_replaces_codes_and_scales_of_the_base;
}

const GATE: &str = "model.layers.0.mlp.experts.0.gate_proj.weight";
const UP: &str = "model.layers.0.mlp.experts.0.up_proj.weight";
const DOWN: &str = "model.layers.0.mlp.experts.0.down_proj.weight";
const STACKED: &str = "model.layers.0.mlp.experts.gate_up_proj";

/// A tensor's values, by plain loops.
fn values(checkpoint: &Checkpoint, key: &str, block: [usize; 2]) -> Outcome<Vec<f32>> {
    let tensor = checkpoint.tensor(key)?;
    let bytes = checkpoint.read_bytes(key)?;
    let codes = Array::from_bytes(tensor.dtype(), [1, bytes.len() / tensor.dtype().size()], &bytes)
        .floats()
        .concat();
    let (DType::F8E4M3, &[.., rows, cols]) = (tensor.dtype(), tensor.shape()) else {
        return Ok(codes);
    };
    let scales = read::<f32>(checkpoint, &format!("{key}_scale_inv"))?;
    let grid = [rows.div_ceil(block[0]), cols.div_ceil(block[1])];
    let scale = |i: usize| {
        scales[(i / cols / rows * grid[0] + i / cols % rows / block[0]) * grid[1]
            + i % cols / block[1]]
    };
    Ok(codes.iter().enumerate().map(|(i, code)| code * scale(i)).collect())
}

fn config(desk: &Desk, folder: &str) -> Outcome<Json> {
    Ok(fs::read_to_string(desk.path(folder).join("config.json"))?.parse::<Json>()?["quantization_config"].take())
}

fn model(desk: &Desk, inner: usize) -> Outcome {
    let wide = [inner, 256];
    let tall = [256, inner];
    let tensors: [(_, &[_]); 5] = [
        (GATE, &wide),
        (UP, &wide),
        (DOWN, &tall),
        ("model.layers.0.mlp.gate.weight", &[1, 256]),
        ("model.norm.weight", &[256]),
    ];
    desk.model("bf16/model.safetensors", 1, &tensors)?;
    desk.write("bf16/config.json", r#"{"model_type": "qwen3_moe"}"#)
}

fn dequantizes_by_the_configured_block(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    desk.copy("hf_deepseek_v3_fp8", "published")?;
    model(&desk, 256)?;
    desk.run("convert bf16 odd --to hf --quantize fp8")?;
    // These blocks have the same grid, so only the configuration tells them from 128x128.
    let odd =
        json!({"quantization_config": {"quant_method": "fp8", "weight_block_size": [200, 129]}});
    desk.write("odd/config.json", odd.to_string())?;
    desk.run("convert bf16 usual --quantize fp8")?;
    desk.expect("diff usual odd", 1, &["blocks of [128, 128] against [200, 129]"])?;
    for (name, block) in [("published", [128, 128]), ("odd", [200, 129])] {
        desk.run(&format!("convert {name} {name}-out --to hf --dequantize"))?;
        let (from, to) = (desk.open(name)?, desk.open(&format!("{name}-out"))?);
        let scaled =
            Vec::from_iter(from.tensors().filter(|tensor| tensor.dtype() == DType::F8E4M3));
        assert!(scaled.len() >= 3 && to.tensors().len() == from.tensors().len() - scaled.len());
        for key in scaled.iter().map(|tensor| tensor.key()) {
            assert!(
                read::<bf16>(&to, key)?
                    .into_iter()
                    .eq(values(&from, key, block)?.into_iter().map(bf16::from_f32)),
                "{key}"
            );
        }
        assert!(config(&desk, &format!("{name}-out"))?.is_null());
    }
    Ok(())
}

fn quantizes_the_experts(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    model(&desk, 144)?;
    let line = "convert bf16 fp8 --to hf --quantize fp8";
    desk.expect(line, 2, &["transformers would load", "are short", "--allow-unloadable"])?;
    desk.run("convert bf16 ours --quantize fp8")?;
    desk.expect("convert ours fp8 --to hf", 2, &["are short"])?;
    desk.expect(&format!("{line} --allow-unloadable"), 0, &["quantised 3 tensors"])?;
    let (from, to) = (desk.open("bf16")?, desk.open("fp8")?);
    let exact = values(&from, GATE, [128; 2])?;
    let found = values(&to, GATE, [128; 2])?;
    let largest = |rows: std::ops::Range<usize>, half: usize| {
        rows.flat_map(|row| &exact[row * 256 + half * 128..][..128])
            .fold(0f32, |most, x| most.max(x.abs()))
            / 448.0
    };
    let scales =
        [largest(0..128, 0), largest(0..128, 1), largest(128..144, 0), largest(128..144, 1)];
    assert_eq!(read::<f32>(&to, &format!("{GATE}_scale_inv"))?, scales);
    // Half a step of three bits, or of the subnormals.
    assert!(
        exact
            .iter()
            .zip(found)
            .all(|(x, y)| (x - y).abs() <= (x.abs() / 16.0).max(2.0 / 448.0 / 1024.0))
    );
    let listed = ["lm_head", "model.layers.0.mlp.gate", "model.norm"];
    let expected = json!({"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128], "modules_to_not_convert": listed});
    assert_eq!(config(&desk, "fp8")?, expected);
    desk.model("dense", 1, &[("w", &[4, 4])])?;
    desk.expect("convert dense out --quantize fp8", 2, &["nothing to quantise"]).map(drop)
}

fn scales_follow_rules_or_are_made_anew(_: &Context) -> Outcome {
    for (inner, aligned) in [(128, true), (144, false)] {
        let desk = Desk::new()?;
        model(&desk, inner)?;
        desk.run("convert bf16 fp8 --quantize fp8")?;
        if !aligned {
            desk.expect(
                "convert fp8 out --rules qwen-moe",
                2,
                &[STACKED, "at 144", "off a boundary"],
            )?;
        }
        desk.run("convert fp8 out --rules qwen-moe --quantize fp8")?;
        let (from, to) = (desk.open("fp8")?, desk.open("out")?);
        let before = [values(&from, GATE, [128; 2])?, values(&from, UP, [128; 2])?].concat();
        let after = values(&to, STACKED, [128; 2])?;
        assert!(
            (before == after) == aligned
                && crate::common::ranks::relative_error(&after, &before) < 0.03
        );

        desk.write("turn", format!("{DOWN}^T -> turned"))?;
        desk.run("convert fp8 turned --rules turn")?;
        let down = values(&from, DOWN, [128; 2])?;
        let turned = values(&desk.open("turned")?, "turned", [128; 2])?;
        assert!(
            turned.iter().enumerate().all(|(i, value)| *value == down[i % 256 * inner + i / 256])
        );
    }
    Ok(())
}

fn an_unknown_block_is_never_guessed(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    model(&desk, 128)?;
    desk.run("convert bf16/model.safetensors fp8 --to hf --quantize fp8")?;
    desk.run("convert fp8 known --dequantize")?;
    desk.expect("convert fp8/model.safetensors out --dequantize", 2, &["weight_block_size"])?;
    desk.expect("convert fp8/model.safetensors out --rules qwen-moe", 2, &["weight_block_size"])
        .map(drop)
}

fn a_float_tensor_replaces_codes_and_scales_of_the_base(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    model(&desk, 128)?;
    desk.run("convert bf16 base --to hf --quantize fp8")?;
    desk.model("tune", 2, &[(UP, &[128, 256])])?;
    let line = "convert tune mixed --base base --to hf";
    desk.expect(line, 2, &[UP, "all of a layer's experts", "--quantize fp8"])?;
    desk.run(&format!("{line} --allow-unloadable"))?;
    assert!(desk.open("mixed")?.tensor(&format!("{UP}_scale_inv")).is_err());
    assert!(
        config(&desk, "mixed")?["modules_to_not_convert"]
            .as_array()
            .unwrap()
            .contains(&json!(UP.replace(".weight", "")))
    );
    desk.run("convert tune out --base base --to hf --quantize fp8")?;
    let found = desk.open("base")?.diff(&desk.open("out")?)?;
    let differences = found.differences();
    assert!(!differences.is_empty() && differences.iter().all(|found| found.key().starts_with(UP)));
    Ok(())
}

/// Writes these tensors of the quantised `base` to a folder, by way of rules that drop the rest.
fn part_of_base(desk: &Desk, folder: &str, keys: &[&str]) -> Outcome {
    let base = desk.open("base")?;
    let dropped = base.tensors().filter(|tensor| !keys.contains(&tensor.key()));
    desk.write(
        "drop",
        dropped.map(|tensor| format!("{} -> _\n", tensor.key())).collect::<String>(),
    )?;
    desk.run(&format!("convert base/model.safetensors {folder} --to hf --rules drop")).map(drop)
}

fn codes_of_a_fine_tune_take_the_block_of_the_base(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    model(&desk, 128)?;
    desk.run("convert bf16 base --to hf --quantize fp8")?;
    part_of_base(&desk, "both", &[UP, &format!("{UP}_scale_inv")])?;
    desk.run("convert both out --base base --to hf")?;
    assert_eq!(config(&desk, "out")?, config(&desk, "base")?);
    part_of_base(&desk, "codes", &[UP])?;
    desk.expect("convert codes other --base base", 2, &[UP, "has no _scale_inv"]).map(drop)
}

fn a_configuration_stays_while_fp8_does(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    model(&desk, 128)?;
    desk.run("convert bf16 base --to hf --quantize fp8")?;
    part_of_base(&desk, "codes", &[UP])?;
    desk.write("codes/config.json", r#"{"quantization_config": {"quant_method": "fp8"}}"#)?;
    desk.expect("convert codes out --dequantize", 2, &["cannot dequantise", UP])?;
    desk.write("codes.safetensors", fs::read(desk.path("codes/model.safetensors"))?)?;
    desk.expect("convert codes.safetensors out --dequantize", 2, &[UP, "there are no scales"])?;
    desk.run("convert codes out --to hf")?;
    assert_eq!(config(&desk, "out")?, config(&desk, "codes")?);
    Ok(())
}
