//! What a configuration makes of a block, and what is refused.

use anyhow::{Context as _, ensure};
use fused_moe::model::{BlockSpec, Held, Model, Role};
use fused_moe::ops::{Activation, RouterOptions, Score};
use fused_moe::{Context, DType};
use safetensors::Dtype;
use serde_json::json;

use crate::common::{Outcome, tests};
use crate::folder::{Folder, Tensor, expect_refusal, golden};

tests! {
    cpu: routers_follow_the_configuration, activations_and_losses_follow_it,
        text_only_forms_and_lists_by_layer, optional_tensors_follow_it, settings_are_refused_by_name,
        tensors_are_refused_by_name;
}

fn spec(folder: &Folder) -> Outcome<BlockSpec> {
    let (_files, model) = folder.open()?;
    Ok(model.spec(0)?)
}

fn routers_follow_the_configuration(_: &Context) -> Outcome {
    let softmax = RouterOptions::softmax();
    let sigmoid = RouterOptions::new(Score::Sigmoid);
    let limited = json!({"topk_method": "group_limited_greedy", "n_group": 3, "topk_group": 2,
        "norm_topk_prob": true, "routed_scaling_factor": 16});
    let grouped = json!({"n_group": 2, "topk_group": 1, "norm_topk_prob": null,
        "routed_scaling_factor": null});
    let cases = [
        ("deepseek_v2", limited, softmax.groups(3, 2, 1).scale(16.0)),
        ("deepseek_v3", grouped, sigmoid.groups(2, 1, 2).scale(2.5)),
        ("deepseek_v4", json!({"scoring_func": "sigmoid"}), sigmoid.normalized().scale(1.5)),
        ("ernie4_5_moe", json!({"moe_norm_min": 0.5}), softmax.normalized().norm_min(0.5)),
        ("llama4", json!({"router_jitter_noise": 0.1}), sigmoid),
        ("olmoe", json!({"norm_topk_prob": true}), softmax.normalized()),
        (
            "lfm2_moe",
            json!({"norm_topk_prob": true, "routed_scaling_factor": 2}),
            sigmoid.normalized().norm_epsilon(1e-6).scale(2.0),
        ),
    ];
    for (family, settings, wanted) in cases {
        let found = spec(&Folder::model(family)?.with(settings))?.router;
        ensure!(format!("{found:?}") == format!("{wanted:?}"), "{family} has {found:?}");
    }
    Ok(())
}

fn activations_and_losses_follow_it(_: &Context) -> Outcome {
    let gpt_oss = json!({"swiglu_alpha": null, "swiglu_limit": 3, "hidden_act": "gelu"});
    let cases = [
        ("gpt_oss", gpt_oss, Activation::silu().alpha(1.702).clamp(3.0).up_offset(1.0), 0.25),
        ("mixtral", json!({"hidden_act": "gelu_new"}), Activation::gelu_tanh(), 0.25),
        ("nemotron_h", json!({}), Activation::relu2().ungated(), 0.0),
        ("llama4", json!({"hidden_act": null}), Activation::silu(), 0.0),
    ];
    for (family, settings, activation, loss) in cases {
        let folder = Folder::model(family)?.with(json!({"router_aux_loss_coef": 0.25}));
        let found = spec(&folder.with(settings))?;
        ensure!(format!("{:?}", found.activation) == format!("{activation:?}"), "{found:?}");
        ensure!(found.aux_loss_coefficient == loss, "{found:?}");
    }
    Ok(())
}

fn text_only_forms_and_lists_by_layer(_: &Context) -> Outcome {
    for family in ["gemma4", "llama4", "qwen3_5_moe", "qwen3_vl_moe"] {
        let mut folder = Folder::model(family)?;
        let wanted = spec(&folder)?.tensors;
        folder.config = folder.text().clone();
        folder.rename("language_model.", "");
        let (_files, model) = folder.open()?;
        ensure!(model.model_type() == format!("{family}_text"));
        let keys = wanted.iter().map(|tensor| tensor.key.replace("language_model.", ""));
        ensure!(keys.eq(model.spec(0)?.tensors.into_iter().map(|tensor| tensor.key)));
    }
    let settings = json!({"moe_topk": [1, 3], "num_hidden_layers": 2});
    let mut folder = Folder::model("hunyuan_v1_moe")?.with(settings);
    folder.copy("layers.0.", "layers.1.");
    folder.copy("layers.0.", "layers.2.");
    let (_files, model) = folder.open()?;
    ensure!(model.moe_layers() == [0, 1] && model.spec(0)?.topk == 1 && model.spec(1)?.topk == 3);
    Ok(())
}

fn optional_tensors_follow_it(_: &Context) -> Outcome {
    let mut latent = Folder::model("nemotron_h")?.with(json!({"moe_latent_size": 4}));
    for (key, tensor) in latent.tensors.iter_mut().filter(|(key, _)| key.contains(".experts.")) {
        let shape = if key.contains("up_proj") { [24, 4] } else { [4, 24] };
        *tensor = Tensor::random(Dtype::BF16, &shape, 0);
    }
    for (name, shape) in
        [("fc1_latent_proj", [4, 16]), ("fc2_latent_proj", [16, 4]), ("gate", [6, 16])]
    {
        let key = format!("backbone.layers.0.mixer.{name}.weight");
        latent.tensors.insert(key, Tensor::random(Dtype::F32, &shape, 0));
    }
    let found = spec(&latent)?;
    let tensor = |role| found.tensor(role).context("it is missing");
    ensure!(tensor(Role::GateUp)?.shape == [6, 24, 4] && tensor(Role::LatentOut)?.shape == [16, 4]);
    ensure!(tensor(Role::Router)?.held == Held::As(DType::F32));
    ensure!(tensor(Role::LatentIn)?.held == Held::AsActivations);

    let cases = [
        ("ernie4_5_moe", json!({"moe_num_shared_experts": 0, "use_bias": true}), "shared", 4),
        ("granitemoeshared", json!({"shared_intermediate_size": null}), "shared", 3),
        ("lfm2_moe", json!({"use_expert_bias": false}), "expert_bias", 3),
    ];
    for (family, settings, absent, count) in cases {
        let mut folder = Folder::model(family)?.with(settings);
        expect_refusal(spec(&folder), absent)?;
        folder.tensors.retain(|key, _| !key.contains(absent));
        ensure!(spec(&folder)?.tensors.len() == count, "{family}");
    }
    let frozen = Model::open(golden("gpt_oss", "model")?)?.frozen_experts().spec(0)?;
    ensure!(frozen.tensors.iter().all(|tensor| tensor.is_trained == tensor.role.makes_logits()));
    Ok(())
}

fn settings_are_refused_by_name(_: &Context) -> Outcome {
    expect_refusal(Model::open(golden("phimoe", "model")?), "\"phimoe\"")?;
    let cases = [
        ("mixtral", "model_type", json!("dbrx")),
        ("mixtral", "model_type", json!("mixtral_text")),
        ("mixtral", "hidden_act", json!("gelu")),
        ("mixtral", "router_jitter_noise", json!(0.01)),
        ("mixtral", "num_experts", json!(7)),
        ("mixtral", "num_experts_per_tok", json!(7)),
        ("mixtral", "hidden_size", json!(0)),
        ("mixtral", "intermediate_size", json!("24")),
        ("mixtral", "router_aux_loss_coef", json!(-1)),
        ("minimax_m2", "router_jitter_noise", json!(0.01)),
        ("deepseek_v2", "mlp_bias", json!(true)),
        ("deepseek_v2", "topk_method", json!("noaux_tc")),
        ("deepseek_v2", "num_experts_per_tok", json!(null)),
        ("deepseek_v3", "scoring_func", json!("softmax")),
        ("deepseek_v3", "n_group", json!(4)),
        ("gpt_oss", "swiglu_limit", json!(0)),
        ("deepseek_v4", "scoring_func", json!("tanh")),
        ("deepseek_v4", "mlp_layer_types", json!(["dense"])),
        ("ernie4_5_moe", "use_bias", json!(true)),
        ("nemotron_h", "mlp_bias", json!(true)),
        ("hunyuan_v1_moe", "moe_topk", json!([])),
        ("gemma4", "enable_moe_block", json!(false)),
        ("gemma4", "per_layer_config", json!({"0": {"top_k_experts": 1}})),
    ];
    for (family, key, value) in cases {
        let folder = Folder::model(family)?.with(json!({key: value}));
        expect_refusal(folder.open(), &format!("`{key}`")).context(family)?;
    }
    Ok(())
}

fn tensors_are_refused_by_name(_: &Context) -> Outcome {
    let folder = Folder::model("qwen3_moe")?;
    let key = |name: &str| format!("model.layers.0.mlp.{name}");
    let added = [
        ("gate.bias", Dtype::BF16, &[6][..]),
        ("experts.6.up_proj.weight", Dtype::BF16, &[24, 16]),
        ("experts.down_proj", Dtype::BF16, &[6, 16, 24]),
        ("experts.2.up_proj.weight", Dtype::BF16, &[16, 24]),
        ("experts.2.up_proj.weight", Dtype::I32, &[24, 16]),
    ];
    for (name, dtype, shape) in added {
        let mut changed = folder.clone();
        changed.tensors.insert(key(name), Tensor::random(dtype, shape, 0));
        expect_refusal(spec(&changed), &key(name))?;
    }
    for name in ["gate.weight", "experts.5.down_proj.weight"] {
        let mut changed = folder.clone();
        changed.tensors.remove(&key(name));
        expect_refusal(spec(&changed), &key(name))?;
    }
    let mut gptq = folder.with(json!({"quantization_config": {"quant_method": "gptq"}}));
    gptq.tensors.remove(&key("experts.0.up_proj.weight"));
    gptq.tensors.insert(key("experts.0.up_proj.qweight"), Tensor::random(Dtype::I32, &[2, 24], 0));
    expect_refusal(spec(&gptq), "quantised in a layout that is not known")
}
