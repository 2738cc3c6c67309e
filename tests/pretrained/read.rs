//! Reading blocks from every form that their files may have.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context as _, ensure};
use fused_moe::checkpoint::{Checkpoint, ConvertOptions, Rules, SaveOptions, convert, save};
use fused_moe::model::{LoraConfig, Model, Role};
use fused_moe::shard::Layout;
use fused_moe::{Context, Matrix, bf16};
use safetensors::Dtype;
use serde_json::json;

use crate::common::ranks::on_ranks;
use crate::common::{Outcome, tests};
use crate::folder::{Folder, Tensor, expect_refusal, golden, read_tensors, write_tensors};
use crate::state::{Local, read, whole};

tests! {
    every_device: every_family_comes_back_as_stored, hash_layers_have_their_table;
    cpu: experts_are_gate_first_and_outputs_first, a_square_stack_is_not_transposed,
        converted_checkpoints_give_the_same_block, a_saved_state_is_a_model_and_is_dealt_out,
        a_rank_reads_only_its_experts, absent_shards_leave_the_other_layers,
        wrong_arguments_are_refused;
}

fn every_family_comes_back_as_stored(ctx: &Context) -> Outcome {
    for family in Model::families() {
        let model = Model::open(golden(family, "model")?)?;
        let files = Folder::model(family)?.tensors;
        let mut gradients = BTreeSet::new();
        for tensor in &model.spec(0)?.tensors {
            let values = read(ctx, &model, 0, tensor, &[0, 1, 2, 3, 4, 5])?;
            for stored in model.to_stored(0, tensor.role, &values)? {
                let wanted = &files[&stored.key];
                ensure!(
                    stored.shape == wanted.shape && stored.values == wanted.floats(),
                    stored.key
                );
                gradients.extend(tensor.is_trained.then(|| format!("grad.{}", stored.key)));
            }
            if let Some(published) = files.get(&tensor.key) {
                ensure!(published.shape == tensor.shape && published.floats() == values);
            }
            if !tensor.role.is_expert_parallel() {
                continue;
            }
            let each = Vec::from_iter(values.chunks(values.len() / 6));
            for experts in [&[0, 3][..], &[1, 2, 5], &[]] {
                let wanted = Vec::from_iter(experts.iter().map(|&expert| each[expert])).concat();
                let mut out = Matrix::<bf16>::zeros(ctx, [experts.len(), each[0].len()])?;
                model.read(ctx, 0, tensor.role, experts, out.view_mut().erase())?;
                ensure!(out.to_vec(ctx)?.into_iter().map(f32::from).eq(wanted), "{}", tensor.key);
            }
        }
        let expected = read_tensors(&golden(family, "expected.safetensors")?)?;
        let wanted = expected.keys().filter(|key| key.starts_with("grad."));
        ensure!(gradients.iter().eq(wanted), "{family} trains {gradients:?}");
    }
    Ok(())
}

fn experts_are_gate_first_and_outputs_first(_: &Context) -> Outcome {
    // The key and the element that hold an expert's row and column of the first matrix.
    type Place = fn(usize, usize, usize) -> (String, usize);
    let cases: [(&str, Place); 3] = [
        ("mixtral", |expert, row, col| {
            let name = if row < 24 { "w1" } else { "w3" };
            (format!("block_sparse_moe.experts.{expert}.{name}.weight"), row % 24 * 16 + col)
        }),
        ("llama4", |expert, row, col| {
            ("feed_forward.experts.gate_up_proj".into(), (expert * 16 + col) * 48 + row)
        }),
        ("gpt_oss", |expert, row, col| {
            ("mlp.experts.gate_up_proj".into(), (expert * 16 + col) * 48 + row % 24 * 2 + row / 24)
        }),
    ];
    for (family, place) in cases {
        let files = Folder::model(family)?.tensors;
        let found = whole(&Model::open(golden(family, "model")?)?, 0, Role::GateUp)?;
        for (at, value) in found.into_iter().enumerate().step_by(7) {
            let (name, element) = place(at / (48 * 16), at / 16 % 48, at % 16);
            let stored = files.iter().find(|(key, _)| key.ends_with(&name)).context(name)?;
            ensure!(stored.1.floats()[element] == value, "{family}: element {at}");
        }
    }
    Ok(())
}

fn a_square_stack_is_not_transposed(_: &Context) -> Outcome {
    let folder = Folder::resized("qwen3_vl_moe", 32, 16)?;
    let (_files, model) = folder.open()?;
    let stack =
        |name| folder.tensors[&format!("model.language_model.layers.0.mlp.{name}")].floats();
    ensure!(whole(&model, 0, Role::GateUp)? == stack("experts.gate_up_proj"));
    ensure!(whole(&model, 0, Role::Down)?[1] == stack("experts.down_proj")[32]);
    Ok(())
}

fn expect_same_block(found: &Model, wanted: &Model) -> Outcome {
    for (own, other) in found.spec(0)?.tensors.iter().zip(&wanted.spec(0)?.tensors) {
        ensure!((&own.key, &own.shape) == (&other.key, &other.shape), "{own:?}, not {other:?}");
        ensure!(whole(found, 0, own.role)? == whole(wanted, 0, other.role)?, "{}", own.key);
    }
    ensure!(found.spec(0)?.tensors.len() == wanted.spec(0)?.tensors.len());
    Ok(())
}

pub fn conversions() -> Outcome<Vec<(&'static str, ConvertOptions)>> {
    let dealt = ConvertOptions::default().layout(Layout::expert_parallel(4)?);
    let by = |name| Rules::shipped(name).map(|rules| dealt.clone().rules(rules));
    let cut = Layout::builder().tensor_parallel(2).build()?;
    Ok(vec![
        ("llama4", dealt.clone()),
        ("gpt_oss", ConvertOptions::default().layout(cut)),
        ("deepseek_v3", by("deepseek-v3")?),
        ("qwen2_moe", by("qwen-moe")?),
        ("mixtral", by("mixtral")?),
        ("minimax_m2", by("mixtral")?),
        ("gpt_oss", by("gpt-oss")?),
        ("granitemoeshared", dealt.rules(Rules::shipped("granite")?.reversed())),
    ])
}

fn converted_checkpoints_give_the_same_block(_: &Context) -> Outcome {
    for (family, options) in conversions()? {
        let published = Model::open(golden(family, "model")?)?;
        let folder = tempfile::tempdir()?;
        convert(published.checkpoint(), &folder, &options)?;
        expect_same_block(&Model::open(&folder)?, &published).context(family)?;
    }
    Ok(())
}

fn a_saved_state_is_a_model_and_is_dealt_out(ctx: &Context) -> Outcome {
    for family in Model::families() {
        let published = Model::open(golden(family, "model")?)?;
        let model = published.with_new_adapter(LoraConfig::new(2).seed(1))?;
        let config = published.checkpoint().attachment("config.json")?;
        let options = SaveOptions::default().attach("config.json", config);
        let [saved, dealt] = [tempfile::tempdir()?, tempfile::tempdir()?];
        on_ranks(ctx, 3, |ctx, comm| {
            let mut local = Local::of(ctx, comm, &published, |_, value| value)?;
            let factors = Local::of(ctx, comm, &model, |_, value| value)?.0;
            local.0.extend(factors.into_iter().filter(|(key, ..)| key.contains(".lora_")));
            Ok(save(ctx, comm, &local.state()?, &saved, &options)?)
        })?;
        let layout = ConvertOptions::default().layout(Layout::expert_parallel(2)?);
        convert(&Checkpoint::open(&saved)?, &dealt, &layout)?;

        let reopened = Model::open(&dealt)?;
        expect_refusal(reopened.spec(0), "lora_A")?;
        let reopened = reopened.with_new_adapter(LoraConfig::new(2).seed(2))?;
        expect_same_block(&reopened, &model).context(family)?;
        for tensor in model.spec(0)?.tensors {
            let pieces = reopened.checkpoint().tensor(&tensor.key)?.pieces().len();
            let is_stack = tensor.role.is_expert_parallel() && tensor.shape.len() > 1;
            ensure!(!is_stack || pieces == 2, "{} is in {pieces} pieces", tensor.key);
        }
    }
    Ok(())
}

fn a_rank_reads_only_its_experts(ctx: &Context) -> Outcome {
    let bytes_read = || -> Outcome<usize> {
        let counts = fs::read_to_string("/proc/thread-self/io")
            .map_err(|_| crate::common::skip("the system does not count what a thread reads"))?;
        Ok(counts.split_whitespace().nth(1).context("no count")?.parse()?)
    };
    let one_thread = rayon::ThreadPoolBuilder::new().num_threads(1).build()?;
    for family in ["qwen3_moe", "granitemoe", "gpt_oss"] {
        let (_files, model) = Folder::resized(family, 256, 256)?.open()?;
        let tensor = model.spec(0)?.tensor(Role::GateUp).context("no stack")?.clone();
        let found = one_thread.install(|| -> Outcome<usize> {
            let before = bytes_read()?;
            read(ctx, &model, 0, &tensor, &[1, 4])?;
            Ok(bytes_read()? - before)
        })?;
        let own = 2 * 512 * 256 * size_of::<bf16>();
        ensure!((own..own * 11 / 10).contains(&found), "{family}: {found} bytes for {own}");
    }
    Ok(())
}

fn absent_shards_leave_the_other_layers(_: &Context) -> Outcome {
    let mut folder = Folder::model("qwen3_moe")?.with(json!({"num_hidden_layers": 3}));
    folder.copy("layers.0.", "layers.2.");
    let files = tempfile::tempdir()?;
    let shard = |key: &str| match key {
        _ if !key.contains("layers.2.") => "model-00001-of-00003.safetensors",
        _ if key.contains("experts.3") => "model-00002-of-00003.safetensors",
        _ => "model-00003-of-00003.safetensors",
    };
    let map =
        serde_json::Map::from_iter(folder.tensors.keys().map(|k| (k.clone(), shard(k).into())));
    let index = json!({"weight_map": map}).to_string();
    fs::write(files.path().join("model.safetensors.index.json"), index)?;
    fs::write(files.path().join("config.json"), format!("\u{FEFF}{}", folder.config))?;
    for name in [shard("layers.2.experts.3"), shard("layers.2.")] {
        let mut own = folder.tensors.clone();
        own.retain(|key, _| shard(key) == name);
        write_tensors(&files.path().join(name), &own)?;
    }

    let model = Model::open(&files)?;
    ensure!(model.moe_layers() == [0, 2]);
    let published = Model::open(golden("qwen3_moe", "model")?)?;
    ensure!(whole(&model, 2, Role::GateUp)? == whole(&published, 0, Role::GateUp)?);
    let adapted = model.with_new_adapter(fused_moe::model::LoraConfig::new(1))?;
    let out = tempfile::tempdir()?;
    let solo = &mut fused_moe::comm::ThreadComm::solo();
    adapted.export(&Context::cpu(), solo, &Default::default(), &out, &Default::default())?;
    let keys = Vec::from_iter(Folder::read(out.path())?.tensors.into_keys());
    ensure!(keys.len() == 4 && keys.iter().all(|key| key.contains("layers.2.")), "{keys:?}");
    expect_refusal(model.spec(0), "model-00001-of-00003.safetensors")?;
    expect_refusal(model.spec(1), "the layers that have one are [0, 2]")
}

fn hash_layers_have_their_table(ctx: &Context) -> Outcome {
    let mut folder = Folder::model("deepseek_v4")?;
    folder.tensors.remove("model.layers.0.ffn.gate.bias");
    let ids = Vec::from_iter((0..16).map(|at| at % 6));
    let with_table = |folder: &Folder, last: i32| {
        let mut values = Vec::from_iter(ids.iter().map(|&id| id as f32));
        values[15] = last as f32;
        let mut folder = folder.clone();
        let table = Tensor::new(Dtype::I64, &[8, 2], &values);
        folder.tensors.insert("model.layers.0.ffn.gate.tid2eid".into(), table);
        folder.open()
    };
    let mut out = Matrix::<i32>::zeros(ctx, [8, 2])?;
    for settings in [json!({"mlp_layer_types": ["hash_moe"]}), json!({"mlp_layer_types": null})] {
        folder = folder.with(settings);
        let (_files, model) = with_table(&folder, ids[15])?;
        model.read(ctx, 0, Role::TokenExperts, &[], out.view_mut().erase())?;
        ensure!(out.to_vec(ctx)? == ids && model.spec(0)?.tensor(Role::SelectionBias).is_none());
    }
    let (_files, model) = with_table(&folder, 6)?;
    let read = model.read(ctx, 0, Role::TokenExperts, &[], out.view_mut().erase());
    expect_refusal(read, "names expert 6")
}

fn wrong_arguments_are_refused(ctx: &Context) -> Outcome {
    let model = Model::open(golden("qwen3_moe", "model")?)?;
    let mut out = Matrix::<f32>::zeros(ctx, [32, 24])?;
    let mut read = |role, experts| model.read(ctx, 0, role, experts, out.view_mut().erase());
    expect_refusal(read(Role::Down, &[3, 1]), "ascending")?;
    expect_refusal(read(Role::Down, &[1, 6]), "below 6")?;
    expect_refusal(read(Role::Down, &[1]), "[1, 16, 24]")?;
    expect_refusal(read(Role::DownBias, &[1, 2]), "has no DownBias")?;
    let ints = out.view_mut().reinterpret::<i32>()?.erase();
    expect_refusal(model.read(ctx, 0, Role::Down, &[1, 2], ints), "`out` is i32")?;
    expect_refusal(model.read_packed(ctx, 0, Role::Down, &[1]), "is not packed")?;
    expect_refusal(model.to_stored(0, Role::Router, &[0.0; 95]), "95 elements")
}
