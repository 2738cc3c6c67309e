//! Layouts that no golden folder has, those that are not known, and values that do not fit.

use std::fs;

use fused_moe::{Context, bf16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value as Json, json};

use super::Desk;
use crate::common::{Outcome, tests};
use crate::native::job::read;

tests! {
    cpu: one_scale_or_a_grid_under_any_name, padding_of_packed_words_is_dropped,
        unknown_layouts_are_copied_and_nothing_else, rules_move_all_parts_or_none,
        a_cut_within_a_group_is_refused, narrow_and_complex_types_pass_through,
        what_is_not_finite_is_not_quantised, dequantising_never_overflows,
        scales_without_codes_are_not_dequantised, codes_in_floats_keep_their_parts,
        stacks_keep_the_scales_of_their_module;
}

const MODULE: &str = "model.layers.0.mlp.experts.0.down_proj";
const WEIGHT: &str = "model.layers.0.mlp.experts.0.down_proj.weight";
/// The e4m3 code of 1.5.
const CODE: u8 = 0x3C;

/// The end of a key, a type, a shape, and bytes that are repeated to fill it.
type Part<'a> = (&'a str, Dtype, &'a [usize], &'a [u8]);

impl Desk {
    /// Writes a model that has these tensors of [`MODULE`].
    fn module(&self, folder: &str, quantization: Json, parts: &[Part<'_>]) -> Outcome {
        let filled = |(_, dtype, shape, bytes): &Part<'_>| {
            let len = shape.iter().product::<usize>() * dtype.bitsize() / 8;
            Vec::from_iter(bytes.iter().copied().cycle().take(len))
        };
        let data = Vec::from_iter(parts.iter().map(filled));
        let mut views = Vec::new();
        for ((end, dtype, shape, _), data) in parts.iter().zip(&data) {
            views.push((format!("{MODULE}.{end}"), TensorView::new(*dtype, shape.to_vec(), data)?));
        }
        self.write(&format!("{folder}/model.safetensors"), safetensors::serialize(views, None)?)?;
        self.write(
            &format!("{folder}/config.json"),
            json!({"quantization_config": quantization}).to_string(),
        )
    }

    fn dequantized(&self, folder: &str) -> Outcome<Vec<f32>> {
        self.run(&format!("convert {folder} floats --dequantize --force"))?;
        let floats = self.open("floats")?;
        assert_eq!(floats.tensors().len(), 1);
        Ok(read::<bf16>(&floats, WEIGHT)?.into_iter().map(f32::from).collect())
    }
}

fn bytes(values: &[f32]) -> &[u8] {
    bytemuck::cast_slice(values)
}

fn compressed_tensors(format: &str, weights: Json) -> Json {
    let groups = json!({"group_0": {"weights": weights}});
    json!({"quant_method": "compressed-tensors", "format": format, "config_groups": groups})
}

fn int4(group_size: usize) -> Json {
    let weights =
        json!({"num_bits": 4, "type": "int", "strategy": "group", "group_size": group_size});
    compressed_tensors("pack-quantized", weights)
}

fn one_scale_or_a_grid_under_any_name(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    let codes: Part = ("weight", Dtype::F8_E4M3, &[2, 3], &[CODE]);
    let per_tensor = json!({"num_bits": 8, "type": "float", "strategy": "tensor"});
    let blocks = json!({"quant_method": "fp8", "weight_block_size": [1, 2]});
    let grid = [3.0, 3.0, 6.0, 12.0, 12.0, 0.75];
    let cases: [(Json, Part, [f32; 6]); 5] = [
        (
            compressed_tensors("float-quantized", per_tensor),
            ("weight_scale", Dtype::F32, &[1], bytes(&[2.0])),
            [3.0; 6],
        ),
        (
            json!({"quant_method": "fp8"}),
            ("weight_scale_inv", Dtype::F32, &[], bytes(&[2.0])),
            [3.0; 6],
        ),
        (json!({"quant_algo": "FP8"}), ("weight_scale", Dtype::F32, &[], bytes(&[2.0])), [3.0; 6]),
        (blocks.clone(), ("scale", Dtype::F32, &[2, 2], bytes(&[2.0, 4.0, 8.0, 0.5])), grid),
        (blocks, ("weight_scale_inv", Dtype::F8_E8M0, &[2, 2], &[128, 129, 130, 126]), grid),
    ];
    for (quantization, scales, expected) in cases {
        let input = ("input_scale", Dtype::F32, &[][..], bytes(&[7.0]));
        desk.module("model", quantization, &[codes, scales, input])?;
        assert_eq!(desk.dequantized("model")?, expected, "{scales:?}");
    }
    Ok(())
}

/// One row of 10 codes in two words, in groups of 4.
fn padded(desk: &Desk, folder: &str) -> Outcome {
    let parts: [Part; 3] = [
        ("weight_packed", Dtype::I32, &[1, 2], &[0x10, 0x32, 0x54, 0x76, 0xF8, 0, 0, 0]),
        ("weight_scale", Dtype::F32, &[1, 3], bytes(&[1.0, 2.0, 4.0])),
        ("weight_shape", Dtype::I64, &[2], bytemuck::cast_slice(&[1i64, 10])),
    ];
    desk.module(folder, int4(4), &parts)
}

fn padding_of_packed_words_is_dropped(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    padded(&desk, "model")?;
    desk.expect("inspect model", 0, &["i32: int4 [1, 10] in 1x4"])?;
    desk.expect("inspect model --json", 0, &[r#""quantization":"int4 [1, 10] in 1x4""#])?;
    assert_eq!(
        desk.dequantized("model")?,
        [-8.0, -7.0, -6.0, -5.0, -8.0, -6.0, -4.0, -2.0, 0.0, 28.0]
    );
    Ok(())
}

fn unknown_layouts_are_copied_and_nothing_else(_: &Context) -> Outcome {
    let scales: Part = ("weight_scale", Dtype::F32, &[8, 2], bytes(&[2.0]));
    let packed: Part = ("weight_packed", Dtype::I32, &[8, 2], &[0x21]);
    let int8 = json!({"num_bits": 8, "type": "int", "strategy": "group", "group_size": 4});
    let cases: [(Json, &[Part]); _] = [
        (
            Json::Null,
            &[
                ("weight._data", Dtype::I8, &[8, 16], &[1]),
                ("weight._scale", Dtype::F32, &[8, 1], &[1]),
            ],
        ),
        (
            Json::Null,
            &[
                ("_weight_qdata", Dtype::I8, &[8, 16], &[1]),
                ("_weight_scale", Dtype::F32, &[8, 1], &[1]),
            ],
        ),
        (
            json!({"quant_method": "gptq"}),
            &[("qweight", Dtype::I32, &[2, 8], &[1]), ("scales", Dtype::F16, &[1, 8], &[1])],
        ),
        (
            json!({"quant_method": "hqq"}),
            &[("W_q", Dtype::U8, &[2, 8], &[1]), ("zero", Dtype::F16, &[1, 8], &[1])],
        ),
        (
            Json::Null,
            &[("weight", Dtype::U8, &[64, 1], &[1]), ("weight.absmax", Dtype::F32, &[2], &[1])],
        ),
        (Json::Null, &[("weight", Dtype::F8_E4M3, &[8, 16], &[CODE]), scales]),
        (
            Json::Null,
            &[("weight", Dtype::F8_E4M3, &[8, 16], &[CODE]), ("alpha", Dtype::F32, &[8], &[1])],
        ),
        (compressed_tensors("pack-quantized", int8), &[packed, scales]),
        // The columns are in another order than the groups.
        (int4(8), &[packed, scales, ("weight_g_idx", Dtype::I32, &[16], &[0])]),
    ];
    for (quantization, parts) in cases {
        let desk = Desk::new()?;
        desk.module("model", quantization, parts)?;
        let codes = format!("{MODULE}.{}", parts[0].0);
        let unknown = [&*codes, "a layout that is not known"];
        desk.expect("inspect model", 0, &unknown)?;
        desk.run("convert model dealt --ep 2")?;
        desk.run("convert dealt back --to hf")?;
        desk.run("diff model back")?;

        desk.expect("convert model out --dequantize", 2, &unknown)?;
        desk.expect("convert dealt out --dequantize", 2, &unknown)?;
        desk.expect("convert model out --quantize fp8", 2, &["another way", "--dequantize"])?;
        desk.write("rules", format!("{codes} -> other"))?;
        desk.expect("convert model out --rules rules", 2, &unknown)?;
        desk.write("cut.toml", format!("tp = 2\n[[tensor]]\nmatch = '{codes}'\ncut = 0"))?;
        desk.expect("convert model out --layout cut.toml", 2, &unknown)?;
        desk.module("tune", Json::Null, &parts[..1])?;
        desk.expect("convert tune/model.safetensors out --base model", 2, &unknown)?;
    }
    Ok(())
}

fn codes_in_floats_keep_their_parts(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    let parts: [Part; _] = [
        ("weight", Dtype::BF16, &[32, 1], &[1]),
        ("weight.absmax", Dtype::F32, &[2], &[1]),
        ("weight.quant_state.bitsandbytes__nf4", Dtype::U8, &[8], &[1]),
    ];
    desk.module("model", json!({"quant_method": "bitsandbytes"}), &parts)?;
    let unknown = [WEIGHT, "a layout that is not known"];
    desk.expect("convert model out --dequantize", 2, &unknown)?;
    desk.expect("convert model out --quantize fp8", 2, &["another way"])?;
    desk.write("cut.toml", format!("tp = 2\n[[tensor]]\nmatch = '{WEIGHT}'\ncut = 0"))?;
    desk.expect("convert model out --layout cut.toml", 2, &unknown)?;

    let rules = parts.map(|(end, ..)| format!("{MODULE}.{end} -> other.{end}"));
    desk.write("rules", &rules[0])?;
    desk.expect("convert model out --rules rules", 2, &["weight.absmax", "may belong to"])?;
    desk.write("rules", rules[..2].join("\n"))?;
    desk.expect("convert model out --rules rules", 2, &[unknown[1], "bitsandbytes__nf4"])?;
    desk.write("rules", rules.join("\n"))?;
    desk.run("convert model out --rules rules")?;
    assert_eq!(desk.open("out")?.read_bytes("other.weight")?, [1; 64]);
    Ok(())
}

fn stacks_keep_the_scales_of_their_module(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    let stack = |name| -> Part { (name, Dtype::F8_E4M3, &[2, 4, 8], &[CODE]) };
    let scales: Part = ("fc_scales", Dtype::F32, &[2, 4], &[1]);
    desk.module("model", Json::Null, &[stack("w1"), stack("w3"), scales])?;
    for name in ["w1", "w3"] {
        desk.write("rules", format!("{MODULE}.{name} -> a, b, axis=1"))?;
        desk.expect("convert model out --rules rules", 2, &[name, "not known", "fc_scales"])?;
    }
    desk.module("bare", Json::Null, &[stack("w1"), stack("w3")])?;
    desk.run("convert bare out --rules rules").map(drop)
}

fn scales_without_codes_are_not_dequantised(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    let fp8 = json!({"quant_method": "fp8", "weight_block_size": [128, 128]});
    let scales: Part = ("weight_scale_inv", Dtype::F32, &[1, 1], bytes(&[2.0]));
    let floats: Part = ("weight", Dtype::F32, &[8, 16], bytes(&[1.5]));
    desk.module("lost", fp8.clone(), &[scales])?;
    desk.module("floats", fp8, &[floats, scales])?;
    for source in ["lost", "floats"] {
        desk.expect(&format!("convert {source} out --dequantize"), 2, &["_scale_inv", "-> _"])?;
    }
    desk.write("rules", format!("{WEIGHT}_scale_inv -> _"))?;
    desk.run("convert floats out --dequantize --rules rules")?;
    assert_eq!(desk.open("out")?.read_bytes(WEIGHT)?, bytes(&[1.5]).repeat(8 * 16));
    Ok(())
}

fn rules_move_all_parts_or_none(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    padded(&desk, "model")?;
    let rule = |end| format!("{WEIGHT}_{end} -> other.weight_{end}\n");
    for ends in [&["packed"][..], &["scale"], &["packed", "shape"]] {
        desk.write("rules", String::from_iter(ends.iter().map(rule)))?;
        desk.expect("convert model out --rules rules", 2, &["must move all", WEIGHT])?;
    }
    desk.write("each", String::from_iter(["packed", "scale", "shape"].iter().map(rule)))?;
    desk.write("one", format!("{WEIGHT} -> other.weight"))?;
    desk.run("convert model a --rules each")?;
    desk.run("convert model b --rules one")?;
    desk.run("diff a b")?;
    desk.expect("inspect a", 0, &["int4 [1, 10] in 1x4"]).map(drop)
}

fn a_cut_within_a_group_is_refused(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    padded(&desk, "model")?;
    desk.write("rules", format!("{WEIGHT} -> a, b, axis=1"))?;
    desk.expect("convert model out --rules rules", 2, &["at 5", "off a boundary", "--dequantize"])?;
    desk.write("cut.toml", "tp = 2")?;
    desk.expect("convert model out --layout cut.toml", 2, &["cut at 5", "whole_blocks"])?;
    desk.write("cut.toml", "tp = 2\nwhole_blocks = true")?;
    desk.run("convert model out --layout cut.toml")?;
    // A word holds two groups, so rank 0 has both.
    desk.expect("inspect out", 0, &["axis 1: 0:1 on 0, 1:2 on 1", "axis 1: 0:2 on 0, 2:3 on 1"])?;
    assert_eq!(desk.dequantized("out")?, desk.dequantized("model")?);
    Ok(())
}

fn narrow_and_complex_types_pass_through(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    let types = [
        Dtype::F4,
        Dtype::F6_E2M3,
        Dtype::F6_E3M2,
        Dtype::C64,
        Dtype::F8_E4M3FNUZ,
        Dtype::F8_E5M2FNUZ,
    ];
    let names = types.map(|dtype| dtype.to_string());
    let counting = Vec::from_iter(1..=255);
    let parts =
        types.iter().zip(&names).map(|(&dtype, name)| (&**name, dtype, &[3, 4][..], &*counting));
    desk.module("model", Json::Null, &Vec::from_iter(parts))?;
    desk.run("convert model dealt --ep 2")?;
    desk.run("verify dealt")?;
    desk.run("convert dealt back --to hf")?;
    desk.run("diff model back")?;
    let [before, after] =
        ["model", "back"].map(|name| fs::read(desk.path(name).join("model.safetensors")));
    let [before, after] = [before?, after?];
    let after = SafeTensors::deserialize(&after)?;
    for (key, tensor) in SafeTensors::deserialize(&before)?.tensors() {
        assert_eq!(after.tensor(&key)?, tensor);
    }

    desk.write("rules", format!("{MODULE}.F4^T -> turned"))?;
    desk.expect("convert model out --rules rules", 2, &["F4", "can only rename"])?;
    desk.module("odd", Json::Null, &[("w", Dtype::F4, &[2, 3], &[1])])?;
    desk.expect("inspect odd", 2, &["end within a byte"]).map(drop)
}

fn what_is_not_finite_is_not_quantised(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    for (value, text) in [(f32::INFINITY, "inf"), (f32::NAN, "NaN"), (-f32::MAX, "e38")] {
        let values = [1.0, 2.0, value, 4.0];
        desk.module("model", Json::Null, &[("weight", Dtype::F32, &[2, 2], bytes(&values))])?;
        desk.expect("convert model out --quantize fp8", 2, &["cannot quantise", WEIGHT, text])?;
    }
    desk.module("model", Json::Null, &[("weight", Dtype::F64, &[2, 2], &1e39f64.to_le_bytes())])?;
    desk.expect("convert model out --quantize fp8", 2, &[WEIGHT, "would become infinite"]).map(drop)
}

fn dequantising_never_overflows(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    let write = |code: u8, scale: f32| {
        let scale = [scale];
        let parts: [Part; 2] = [
            ("weight", Dtype::F8_E4M3, &[1, 1], &[code]),
            ("weight_scale", Dtype::F32, &[], bytes(&scale)),
        ];
        desk.module("model", json!({"quant_method": "fp8"}), &parts)
    };
    write(CODE, 2f32.powi(127))?;
    assert_eq!(desk.dequantized("model")?, [1.5 * 2f32.powi(127)]);
    // The first is infinite in f32 already, and the second only in bf16.
    for (code, scale) in [(CODE, f32::MAX), (0x38, f32::MAX)] {
        write(code, scale)?;
        desk.expect("convert model out --dequantize", 2, &[WEIGHT, "infinite"])?;
    }
    Ok(())
}
