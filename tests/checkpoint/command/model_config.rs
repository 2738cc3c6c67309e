//! A model's `config.json` is read as transformers reads it, and stays true to the tensors.

use std::fs;

use fused_moe::Context;
use serde_json::{Value as Json, json};

use super::Desk;
use crate::common::{Outcome, data_file, tests};

tests! {
    cpu: python_s_floats_are_read_and_kept, a_block_may_be_in_floats_and_in_the_text_config,
        the_configured_file_has_the_weights, copies_of_a_tensor_must_agree,
        what_transformers_misreads_is_not_exported, float_experts_over_fp8_are_listed,
        no_claim_outlives_its_weights, the_base_s_claim_goes_with_its_weights,
        another_model_s_config_is_not_kept,
        new_codes_leave_the_list, an_export_lists_only_what_would_pass_for_fp8, codes_need_a_claim, a_model_without_fp8_experts_is_dequantised_or_refused;
}

const KEY: &str = "quantization_config";
const LIST: &str = "modules_to_not_convert";
const FIRST: &str = "model.layers.0.mlp.experts.0.down_proj.weight";
const SECOND: &str = "model.layers.1.mlp.experts.0.down_proj.weight";
const STACK: &str = "model.layers.0.mlp.experts.down_proj";

fn config(desk: &Desk, folder: &str) -> Outcome<Json> {
    Ok(fs::read_to_string(desk.path(folder).join("config.json"))?.parse()?)
}

/// Writes a model of two layers as `bf16`, and as `fp8`.
fn models(desk: &Desk, config: &str) -> Outcome {
    desk.model("bf16/model.safetensors", 1, &[(FIRST, &[4, 256]), (SECOND, &[4, 256])])?;
    desk.write("bf16/config.json", config)?;
    desk.run("convert bf16 fp8 --to hf --quantize fp8").map(drop)
}

fn python_s_floats_are_read_and_kept(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    let entries = r#""limit":[0.0,Infinity,-Infinity,NaN],"name":"\"NaN\\","text":"Infinity""#;
    models(&desk, &format!("{{{entries}}}"))?;
    desk.run("convert fp8 back --to hf --dequantize")?;
    let text = fs::read_to_string(desk.path("back/config.json"))?;
    assert_eq!(String::from_iter(text.split_whitespace()), format!("{{{entries}}}"));
    desk.write("fp8/config.json", r#"{"limit": Infinit}"#)?;
    desk.expect("inspect fp8", 1, &["config.json", "damaged"]).map(drop)
}

fn a_block_may_be_in_floats_and_in_the_text_config(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    models(&desk, "{}")?;
    desk.run("convert fp8 expected --to hf --dequantize")?;
    let claim = json!({"quant_method": "fp8", "weight_block_size": [128.0, 128.0]});
    for before in [json!({KEY: claim}), json!({"text_config": {KEY: claim}})] {
        desk.write("fp8/config.json", before.to_string())?;
        desk.run("convert fp8 out --to hf --dequantize --force")?;
        desk.run("diff expected/model.safetensors out/model.safetensors")?;
        assert!(!config(&desk, "out")?.to_string().contains(KEY));
    }
    Ok(())
}

fn the_configured_file_has_the_weights(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    let name = |name: &str| {
        desk.write("model/config.json", json!({"transformers_weights": name}).to_string())
    };
    desk.model("model/model.safetensors", 1, &[("stale", &[2])])?;
    desk.model("model/tuned.safetensors", 2, &[("w", &[2])])?;
    desk.model("model/inner/tuned.safetensors", 2, &[("w", &[2])])?;
    desk.write("model/t.safetensors.index.json", r#"{"weight_map": {"w": "tuned.safetensors"}}"#)?;
    for weights in ["tuned.safetensors", "t.safetensors.index.json", "inner/tuned.safetensors"] {
        name(weights)?;
        desk.run("convert model out --to hf --force")?;
        desk.run("diff model/tuned.safetensors out/model.safetensors")?;
        assert_eq!(config(&desk, "out")?, json!({}));
    }
    for (weights, status, text) in [
        ("../out/model.safetensors", 1, "not in its folder"),
        ("lost.safetensors", 1, "is missing"),
        ("adapter_model.bin", 2, "no safetensors file"),
    ] {
        name(weights)?;
        desk.expect("inspect model", status, &[text])?;
    }
    // A configuration that stays in the destination must not lead to the older weights.
    name("tuned.safetensors")?;
    desk.model("new.safetensors", 3, &[("w", &[2])])?;
    desk.run("convert new.safetensors model --to hf --force")?;
    assert_eq!(
        desk.open("model")?.read_bytes("w")?,
        desk.open("new.safetensors")?.read_bytes("w")?
    );
    Ok(())
}

fn copies_of_a_tensor_must_agree(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    let index = json!({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}});
    desk.write("model/model.safetensors.index.json", index.to_string())?;
    desk.model("model/1.safetensors", 1, &[("a", &[4])])?;
    desk.model("model/2.safetensors", 1, &[("a", &[4]), ("b", &[4])])?;
    desk.run("verify model")?;
    desk.model("model/2.safetensors", 2, &[("a", &[4]), ("b", &[4])])?;
    desk.expect("convert model out", 1, &["2.safetensors", r#"its "a" is not the one"#]).map(drop)
}

fn what_transformers_misreads_is_not_exported(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    let refusal = ["transformers would load", "stacked experts", "--allow-unloadable"];
    for key in [STACK, "model.layers.0.block_sparse_moe.output_linear.weight"] {
        desk.model("stacked/model.safetensors", 1, &[(key, &[2, 4, 256])])?;
        desk.write("stacked/config.json", "{}")?;
        desk.expect("convert stacked out --to hf --quantize fp8", 2, &refusal)?;
        desk.run("convert stacked ours --quantize fp8 --force")?;
        desk.expect("convert ours out --to hf", 2, &refusal)?;
        desk.run("convert ours theirs --to hf --allow-unloadable --force")?;
        desk.run("convert theirs copy --to hf --force")?;
    }
    models(&desk, "{}")?;
    desk.write("stack", format!("{FIRST}, {SECOND} -> {STACK}, stack=0"))?;
    desk.expect("convert fp8 out --to hf --rules stack", 2, &refusal)?;

    // The grid of scales is the same for both blocks.
    desk.write("fp8/config.json", json!({KEY: {"weight_block_size": [200, 129]}}).to_string())?;
    desk.write("turn", format!("{FIRST}^T -> {FIRST}"))?;
    desk.expect("convert fp8 out --to hf --rules turn", 2, &["room for one block size"]).map(drop)
}

fn float_experts_over_fp8_are_listed(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    models(&desk, "{}")?;
    desk.model("tune", 2, &[(FIRST, &[4, 256])])?;
    desk.run("convert tune out --base fp8 --to hf")?;
    let listed = json!(["lm_head", "model.layers.0.mlp.experts"]);
    assert_eq!(config(&desk, "out")?[KEY][LIST], listed);

    // As a trainer saves it, with the configuration that it started from.
    fs::copy(desk.path("fp8/config.json"), desk.path("out/config.json"))?;
    desk.run("convert out saved")?;
    desk.run("convert saved export --to hf")?;
    assert_eq!(config(&desk, "export")?[KEY][LIST], listed);
    Ok(())
}

fn no_claim_outlives_its_weights(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    models(&desk, "{}")?;
    desk.run("convert bf16/model.safetensors tuned --base fp8 --to hf")?;
    assert_eq!(config(&desk, "tuned")?, json!({}));

    fs::copy(desk.path("fp8/config.json"), desk.path("bf16/config.json"))?;
    desk.run("convert bf16 saved")?;
    desk.run("convert saved export --to hf")?;
    assert_eq!(config(&desk, "export")?, json!({}));
    desk.run("convert bf16/model.safetensors fp8 --to hf --force")?;
    assert_eq!(config(&desk, "fp8")?, json!({}));

    for case in ["gpt-oss-mxfp4-a", "modelopt-nvfp4-a"] {
        std::os::unix::fs::symlink(data_file(&format!("foreign/{case}"))?, desk.path(case))?;
        desk.run(&format!(
            "convert {case}/expected.safetensors out --base {case}/ckpt --to hf --force"
        ))?;
        desk.run(&format!("diff {case}/expected.safetensors out/model.safetensors"))?;
        assert!(
            config(&desk, "out")?[KEY].is_null() && !desk.path("out/hf_quant_config.json").exists()
        );
    }
    desk.model("one", 1, &[(FIRST, &[48, 32])])?;
    let line = "convert one mixed --base modelopt-nvfp4-a/ckpt";
    desk.expect(line, 2, &[FIRST, "quantised by modelopt", "--dequantize"])?;
    desk.run(&format!("{line} --dequantize")).map(drop)
}

fn the_base_s_claim_goes_with_its_weights(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    std::os::unix::fs::symlink(data_file("foreign/deepseek-v4-fp4/ckpt")?, desk.path("base"))?;
    desk.model("tune/model.safetensors", 1, &[("layers.0.ffn.gate.weight", &[4, 64])])?;
    desk.write("tune/config.json", r#"{"model_type": "deepseek_v4"}"#)?;
    desk.run("convert tune out --base base --to hf")?;
    assert_eq!(config(&desk, "out")?, config(&desk, "base")?);
    Ok(())
}

fn new_codes_leave_the_list(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    let listed =
        ["model.layers.0", "mlp.experts", "model.layers.*.mlp", "model.layers.*.self_attn"];
    let claim =
        json!({"quant_method": "fp8", "weight_block_size": [128, 128], "ignored_layers": listed});
    models(&desk, &json!({KEY: claim, "expert_dtype": "fp4"}).to_string())?;
    assert_eq!(config(&desk, "fp8")?["expert_dtype"], "fp8");
    let claim = &config(&desk, "fp8")?[KEY];
    assert_eq!(claim[LIST], json!(["lm_head", "model.layers.*.self_attn"]));
    assert_eq!(claim[LIST], claim["ignored_layers"]);
    Ok(())
}

fn a_model_without_fp8_experts_is_dequantised_or_refused(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    let line = "convert model out --to hf --quantize fp8 --force";
    for (model_type, key, dequantize) in [
        ("qwen3_moe", FIRST, Json::Null),
        ("nemotron_h", FIRST, json!(true)),
        ("nllb-moe", "encoder.layers.0.ffn.experts.expert_0.fc1.weight", json!(true)),
    ] {
        desk.model("model/model.safetensors", 1, &[(key, &[4, 4])])?;
        desk.write("model/config.json", json!({"model_type": model_type}).to_string())?;
        desk.run(line)?;
        assert_eq!(config(&desk, "out")?[KEY]["dequantize"], dequantize);
    }
    desk.write("model/config.json", r#"{"model_type": "ernie4_5_vl_moe"}"#)?;
    desk.expect(line, 2, &["transformers would load", "ernie4_5_vl_moe"]).map(drop)
}

fn an_export_lists_only_what_would_pass_for_fp8(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    let modules =
        ["model.layers.0.self_attn.q_proj", "visual.blocks.0.qkv", "model.layers.0.eh_proj"];
    let keys = modules.map(|module| format!("{module}.weight"));
    let tensors = keys.iter().map(String::as_str).chain([FIRST]).map(|key| (key, &[4, 4][..]));
    desk.model("bf16", 1, &Vec::from_iter(tensors))?;
    desk.run("convert bf16 fp8 --to hf --quantize fp8")?;
    for (before, after) in [
        (json!(["visual"]), json!([modules[0], "visual"])),
        (json!(["qkv", "model.layers.*.self_attn"]), json!(["qkv", "model.layers.*.self_attn"])),
        (Json::Null, json!(["lm_head", modules[0], modules[1]])),
    ] {
        let claim = json!({"quant_method": "fp8", "weight_block_size": [128, 128], LIST: before});
        desk.write("fp8/config.json", json!({KEY: claim}).to_string())?;
        desk.run("convert fp8 saved --force")?;
        desk.run("convert saved export --to hf --force")?;
        assert_eq!(config(&desk, "export")?[KEY][LIST], after);
    }
    Ok(())
}

fn codes_need_a_claim(_: &Context) -> Outcome {
    let desk = Desk::new()?;
    models(&desk, "{}")?;
    let line = "convert fp8/model.safetensors out --base bf16 --extend-base --to hf";
    desk.expect(line, 2, &[FIRST, "config.json cannot say"])?;

    // The configuration is that of the model before it was quantised.
    desk.write("keep/config.json", "{}")?;
    desk.run("convert bf16/model.safetensors bare --quantize fp8")?;
    desk.run("convert bare keep --to hf --force")?;
    assert_eq!(config(&desk, "keep")?, config(&desk, "fp8")?);
    Ok(())
}

fn another_model_s_config_is_not_kept(_: &Context) -> Outcome {
    type Tensors<'a> = &'a [(&'a str, &'a [usize])];
    let desk = Desk::new()?;
    let shape = &[4, 8][..];
    let model = [(FIRST, shape), (SECOND, shape)];
    let other_expert = "model.layers.1.mlp.experts.1.down_proj.weight";
    desk.model("out/model.safetensors", 1, &model)?;
    let kept = json!({"model_type": "qwen3_moe", "num_hidden_layers": 2});
    desk.write("out/config.json", kept.to_string())?;
    let line = "convert new out --to hf --force";
    let others: [(Tensors, &str); _] = [
        (&[model[0], (SECOND, &[4, 16])], "is [4, 16], and was [4, 8]"),
        (&model[..1], "1 layers, and there were 2"),
        (&[model[0], model[1], (other_expert, shape)], "2 experts, and there were 1"),
    ];
    for (tensors, difference) in others {
        desk.model("new", 2, tensors)?;
        desk.expect(line, 2, &["config.json", "another model's", difference])?;
    }
    desk.model("new", 2, &model)?;
    desk.expect(line, 0, &["kept the destination's \"config.json\""])?;
    assert_eq!(config(&desk, "out")?, kept);

    desk.model("new", 2, &model[..1])?;
    fs::remove_file(desk.path("out/config.json"))?;
    desk.run(line).map(drop)
}
