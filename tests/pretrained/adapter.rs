//! PEFT's adapters, and new ones.

use anyhow::{Context as _, ensure};
use fused_moe::comm::ThreadComm;
use fused_moe::model::{BlockTensor, ExportOptions, LoraConfig, Model, Role};
use fused_moe::{Context, bf16};
use safetensors::Dtype;
use serde_json::json;
use tempfile::TempDir;

use crate::common::{Outcome, tests};
use crate::folder::{Folder, Tensor, expect_equal, expect_refusal, golden};
use crate::state::{Local, doubled, export, read, whole};

tests! {
    every_device: adapters_come_back_as_stored;
    cpu: a_merge_adds_what_peft_does, older_releases_exchange_the_factors, patterns_and_lone_targets,
        a_new_adapter_starts_as_peft_draws_it, tensors_outside_blocks_are_kept_or_merged,
        an_adapter_cannot_hold_a_moved_bias, trained_weights_are_not_dropped,
        one_oblong_matrix_tells_the_convention, fields_and_tensors_are_refused_by_name;
}

const EXPERTS: &str = "base_model.model.model.layers.0.mlp.experts.";
const CASES: [&str; 2] = ["lora_stacked", "lora_gpt_oss"];

fn adapted(case: &str, adapter: &Folder) -> Outcome<(TempDir, Model)> {
    let files = adapter.write()?;
    let model = Model::open(golden(case, "model")?)?.with_adapter(&files)?;
    Ok((files, model))
}

fn exported(model: &Model, options: ExportOptions) -> Outcome<Folder> {
    let out = tempfile::tempdir()?;
    export(&Context::cpu(), 2, model, |_, value| value, out.path(), &options)?;
    Folder::read(out.path())
}

fn adapters_come_back_as_stored(ctx: &Context) -> Outcome {
    for case in CASES {
        let mut adapter = Folder::adapter(case)?;
        let (_files, model) = adapted(case, &adapter)?;
        let spec = model.spec(0)?;
        ensure!(spec.lora_scales == [2.5; 2]);
        let mut stored = Vec::new();
        for tensor in spec.tensors.iter().filter(|tensor| tensor.is_trained) {
            stored.extend(model.to_stored(0, tensor.role, &whole(&model, 0, tensor.role)?)?);
        }
        let stored =
            stored.into_iter().map(|of| (of.key, Tensor::new(Dtype::F32, &of.shape, &of.values)));
        expect_equal(&stored.collect(), &adapter.tensors)?;

        for tensor in adapter.tensors.values_mut() {
            let values = Vec::from_iter(tensor.floats().into_iter().map(|value| 2.0 * value));
            *tensor = Tensor::new(Dtype::F32, &tensor.shape, &values);
        }
        for ranks in [1, 3] {
            let out = tempfile::tempdir()?;
            export(ctx, ranks, &model, doubled, out.path(), &ExportOptions::default())?;
            let found = Folder::read(out.path())?;
            expect_equal(&found.tensors, &adapter.tensors)?;
            ensure!(found.config == adapter.config && out.path().read_dir()?.count() == 2);
        }
    }
    Ok(())
}

/// An element of an expert's `B · A`, for an adapter of rank 2 on 6 experts.
fn update(adapter: &Folder, inner: &str, expert: usize) -> impl Fn(usize, usize) -> f32 {
    let [a, b] =
        ["A", "B"].map(|name| &adapter.tensors[&format!("{EXPERTS}{inner}lora_{name}.weight")]);
    let cols = a.shape[1];
    let [a, b] = [a, b].map(Tensor::floats);
    move |row, col| {
        (0..2).map(|r| b[row * 12 + r * 6 + expert] * a[(expert * 2 + r) * cols + col]).sum()
    }
}

fn expect_merged(found: &Tensor, base: &Tensor, update: impl Fn(usize) -> f32) -> Outcome {
    let merge = |(at, value): (usize, f32)| bf16::from_f32(value + 2.5 * update(at)).to_f32();
    ensure!(base.floats().into_iter().enumerate().map(merge).eq(found.floats()) && found != base);
    Ok(())
}

/// `is_exchanged` says that the update is `(B · A)ᵀ`.
fn check_merge(case: &str, adapter: &Folder, is_exchanged: bool) -> Outcome {
    let (_files, model) = adapted(case, adapter)?;
    let merged = exported(&model, ExportOptions::default().merge_adapter())?.tensors;
    let base = Folder::model(case)?.tensors;
    ensure!(merged.keys().eq(base.keys()));
    let first = Vec::from_iter((0..6).map(|expert| update(adapter, "base_layer.", expert)));
    let second = Vec::from_iter((0..6).map(|expert| update(adapter, "", expert)));
    let oriented = |update: &dyn Fn(usize, usize) -> f32, output, input| match is_exchanged {
        true => update(input, output),
        false => update(output, input),
    };
    let check = |name: &str, update: &dyn Fn(usize) -> f32| {
        let key = format!("model.layers.0.mlp.experts.{name}");
        expect_merged(&merged[&key], &base[&key], update).context(key)
    };
    if case == "lora_gpt_oss" {
        check("gate_up_proj", &|at| oriented(&first[at / 768], at % 48, at / 48 % 16))?;
        check("down_proj", &|at| oriented(&second[at / 384], at % 16, at / 16 % 24))
    } else {
        check("1.gate_proj.weight", &|at| oriented(&first[1], at / 16, at % 16))?;
        check("4.up_proj.weight", &|at| oriented(&first[4], 24 + at / 16, at % 16))?;
        check("5.down_proj.weight", &|at| oriented(&second[5], at / 24, at % 24))
    }
}

fn a_merge_adds_what_peft_does(_: &Context) -> Outcome {
    CASES.iter().try_for_each(|case| check_merge(case, &Folder::adapter(case)?, false))
}

fn older_releases_exchange_the_factors(_: &Context) -> Outcome {
    let cases = [
        ("lora_stacked", json!("0.18.1"), true),
        ("lora_stacked", json!("0.19.0"), true),
        ("lora_stacked", json!("0.19.1"), false),
        ("lora_stacked", json!(null), true),
        ("lora_gpt_oss", json!("0.18.1"), false),
        ("lora_gpt_oss", json!("0.19.0"), true),
    ];
    for (case, version, is_exchanged) in cases {
        let mut adapter = Folder::adapter(case)?.with(json!({"peft_version": version}));
        if is_exchanged {
            for (inner, rows, cols) in [("base_layer.", 48, 16), ("", 16, 24)] {
                for (name, shape) in [("A", [12, rows]), ("B", [cols, 12])] {
                    let tensor = Tensor::random(Dtype::F32, &shape, shape[0] as u64);
                    adapter.tensors.insert(format!("{EXPERTS}{inner}lora_{name}.weight"), tensor);
                }
            }
        }
        check_merge(case, &adapter, is_exchanged).context(format!("{case} of {version}"))?;
        let (_files, model) = adapted(case, &adapter)?;
        check_merge(case, &exported(&model, ExportOptions::default())?, false)?;
    }
    Ok(())
}

fn patterns_and_lone_targets(_: &Context) -> Outcome {
    let settings = json!({"r": 7, "rank_pattern": {r".*\.(gate_up|down)_proj": 2},
        "alpha_pattern": {r"layers.\d+.mlp.experts.down_proj": 8, "proj": 1}, "use_rslora": true});
    let mut adapter = Folder::adapter("lora_stacked")?.with(settings);
    let (_files, model) = adapted("lora_stacked", &adapter)?;
    ensure!(model.spec(0)?.lora_scales == [5.0, 8.0].map(|alpha| (alpha / 2f64.sqrt()) as f32));

    adapter.tensors.retain(|key, _| key.contains("base_layer"));
    adapter.rename("base_layer.", "");
    let adapter =
        adapter.with(json!({"target_parameters": ["gate_up_proj"], "layers_to_transform": [0]}));
    let mut folder = Folder::model("lora_stacked")?.with(json!({"num_hidden_layers": 2}));
    folder.copy("layers.0.", "layers.1.");
    let (_files, base) = folder.open()?;
    let files = adapter.write()?;
    let lone = base.with_adapter(&files)?;
    ensure!(whole(&lone, 0, Role::GateUpLoraB)? == whole(&model, 0, Role::GateUpLoraB)?);
    ensure!(lone.spec(0)?.tensor(Role::DownLoraA).is_none());
    ensure!(lone.spec(1)?.tensors.iter().all(|tensor| !tensor.is_trained));
    let files = adapter.with(json!({"layers_to_transform": null})).write()?;
    expect_refusal(base.with_adapter(&files)?.spec(1), "layers.1.mlp.experts.lora_A")
}

fn a_new_adapter_starts_as_peft_draws_it(ctx: &Context) -> Outcome {
    let mut folder = Folder::model("mixtral")?.with(json!({"num_hidden_layers": 3}));
    folder.copy("layers.0.", "layers.1.");
    folder.copy("layers.0.", "layers.2.");
    let (_files, base) = folder.open()?;
    let config = LoraConfig::new(16).alpha(8.0).rslora().layers([0, 2]).seed(3);
    let model = base.with_new_adapter(config.clone())?;
    let spec = model.spec(0)?;
    ensure!(spec.lora_scales == [2.0; 2] && model.spec(1)?.tensor(Role::DownLoraA).is_none());
    ensure!(whole(&model, 0, Role::DownLoraB)? == [0.0; 6 * 16 * 16]);

    let a = whole(&model, 0, Role::GateUpLoraA)?;
    let mean =
        |power| a.iter().map(|value| (4.0 * value).powi(power)).sum::<f32>() / a.len() as f32;
    ensure!(a.iter().all(|value| value.abs() <= 0.25));
    // Four standard errors of 1536 uniform values.
    ensure!(mean(1).abs() < 0.06 && (mean(2) - 1.0 / 3.0).abs() < 0.03);
    let tensor = spec.tensor(Role::GateUpLoraA).context("no factor")?;
    ensure!(read(ctx, &model, 0, tensor, &[5])? == a[5 * 256..] && a[..256] != a[256..512]);
    ensure!(whole(&model, 2, Role::GateUpLoraA)? != a);
    ensure!(whole(&base.with_new_adapter(config.seed(4))?, 0, Role::GateUpLoraA)? != a);

    let files = exported(&model, ExportOptions::default())?.write()?;
    let loaded = base.with_adapter(&files)?;
    ensure!(whole(&loaded, 0, Role::GateUpLoraA)? == a && loaded.spec(2)?.lora_scales == [2.0; 2]);
    expect_refusal(base.with_new_adapter(LoraConfig::new(0)), "rank 0")?;
    expect_refusal(base.with_new_adapter(LoraConfig::new(1).alpha(f32::NAN)), "finite")?;
    expect_refusal(base.with_new_adapter(LoraConfig::new(1).layers([3])), "[0, 1, 2]")?;
    expect_refusal(model.with_adapter(&files), "has an adapter already")
}

fn tensors_outside_blocks_are_kept_or_merged(_: &Context) -> Outcome {
    let key = "model.layers.0.self_attn.q_proj.weight";
    let weight = &Folder::model("lora_stacked")?.tensors[key];
    let names = ["A", "B"]
        .map(|name| format!("base_model.model.model.layers.0.self_attn.q_proj.lora_{name}.weight"));
    let factors =
        [[2, 16], [weight.shape[0], 2]].map(|shape| Tensor::random(Dtype::F32, &shape, 1));
    let mut adapter = Folder::adapter("lora_stacked")?;
    adapter.tensors.extend(names.clone().into_iter().zip(factors.clone()));
    let (_files, model) = adapted("lora_stacked", &adapter)?;
    ensure!(model.adapter_keys_outside_blocks() == names);
    expect_equal(&exported(&model, ExportOptions::default())?.tensors, &adapter.tensors)?;
    let merged = exported(&model, ExportOptions::default().merge_adapter())?;
    let [a, b] = factors.each_ref().map(Tensor::floats);
    let update = |at: usize| (0..2).map(|r| b[at / 16 * 2 + r] * a[r * 16 + at % 16]).sum();
    expect_merged(&merged.tensors[key], weight, update)?;

    let embedding = "base_model.model.model.embed_tokens.lora_embedding_A";
    adapter.tensors.insert(embedding.into(), factors[0].clone());
    let (_files, model) = adapted("lora_stacked", &adapter)?;
    expect_refusal(exported(&model, ExportOptions::default().merge_adapter()), embedding)
}

fn an_adapter_cannot_hold_a_moved_bias(ctx: &Context) -> Outcome {
    let base = Folder::model("deepseek_v3")?;
    let (_files, model) = base.open()?;
    let model = model.with_new_adapter(LoraConfig::new(2))?;
    let step =
        |tensor: &BlockTensor, value| if tensor.role == Role::SelectionBias { 1.0 } else { value };
    let spec = model.spec(0)?;
    ensure!(spec.is_state(spec.tensor(Role::SelectionBias).context("no bias")?));
    let out = tempfile::tempdir()?;
    let options = ExportOptions::default().force();
    expect_refusal(
        export(ctx, 2, &model, step, out.path(), &options),
        "correction_bias\" has changed",
    )?;
    let norm = "model.norm.weight";
    let write = |values: &[f32]| -> Outcome {
        let local = Local::default().with(norm, &[16], values)?;
        Ok(model.export(ctx, &mut ThreadComm::solo(), &local.state()?, &out, &options)?)
    };
    write(&base.tensors[norm].floats())?;
    expect_refusal(write(&[7.0; 16]), "norm.weight\" has changed")?;
    export(ctx, 2, &model, step, out.path(), &options.merge_adapter())?;
    ensure!(whole(&Model::open(&out)?, 0, Role::SelectionBias)? == [1.0; 6]);
    Ok(())
}

/// The blocks have trained in full, but a `Model` that freezes their experts is to export them.
fn trained_weights_are_not_dropped(ctx: &Context) -> Outcome {
    let base = Model::open(golden("qwen3_moe", "model")?)?;
    let comm = &mut ThreadComm::solo();
    let local = Local::of(ctx, comm, &base, doubled)?;
    let out = tempfile::tempdir()?;
    for frozen in [base.with_fp8_experts(), base.with_new_adapter(LoraConfig::new(1))?] {
        let result = frozen.export(ctx, comm, &local.state()?, &out, &ExportOptions::default());
        expect_refusal(result, "keeps frozen")?;
    }
    Ok(())
}

/// As in gpt-oss, whose `down_proj` is square, with an adapter from before PEFT stored its version.
fn one_oblong_matrix_tells_the_convention(_: &Context) -> Outcome {
    let (_files, base) = Folder::resized("lora_stacked", 16, 16)?.open()?;
    let new = exported(&base.with_new_adapter(LoraConfig::new(2))?, ExportOptions::default())?;
    let [stated, unstated] = [new.write()?, new.with(json!({"peft_version": null})).write()?];
    let factor = |files| whole(&base.with_adapter(files)?, 0, Role::DownLoraA);
    ensure!(factor(&stated)? == factor(&unstated)?);
    Ok(())
}

fn fields_and_tensors_are_refused_by_name(_: &Context) -> Outcome {
    let adapter = Folder::adapter("lora_stacked")?;
    let spec = |adapter: &Folder| -> Outcome {
        let (_files, model) = adapted("lora_stacked", adapter)?;
        Ok(model.spec(0).map(drop)?)
    };
    let fields = [
        ("peft_type", json!("IA3")),
        ("use_dora", json!(true)),
        ("bias", json!("all")),
        ("lora_bias", json!(true)),
        ("lora_dropout", json!(0.1)),
        ("fan_in_fan_out", json!(true)),
        ("init_lora_weights", json!("pissa")),
        ("layer_replication", json!([[0, 1]])),
        ("a_later_variant", json!({"size": 1})),
        ("r", json!(3)),
        ("lora_alpha", json!("5")),
        ("peft_version", json!("0.18.1")),
        ("rank_pattern", json!({"(": 2})),
        ("alpha_pattern", json!({"down_proj": 1, "experts.down_proj": 2})),
        ("target_parameters", json!(null)),
    ];
    for (field, value) in fields {
        expect_refusal(spec(&adapter.clone().with(json!({field: value}))), &format!("`{field}`"))?;
    }
    for name in ["0.mlp.gate", "0.mlp.experts.0.up_proj", "1.mlp.experts"] {
        let key = format!("base_model.model.model.layers.{name}.lora_A.weight");
        let mut changed = adapter.clone();
        changed.tensors.insert(key.clone(), Tensor::random(Dtype::F32, &[2, 16], 0));
        expect_refusal(spec(&changed), &key)?;
    }
    let (_files, square) = Folder::resized("lora_stacked", 32, 16)?.open()?;
    let mut lone =
        adapter.with(json!({"peft_version": null, "target_parameters": ["gate_up_proj"]}));
    lone.tensors.retain(|key, _| key.contains("base_layer"));
    lone.rename("base_layer.", "");
    let files = lone.write()?;
    expect_refusal(square.with_adapter(&files)?.spec(0), "`peft_version`")
}
