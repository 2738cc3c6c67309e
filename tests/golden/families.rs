//! A block of each published family, and two with a LoRA adapter, through the `moe_layer` example.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use fused_moe::checkpoint::Checkpoint;
use fused_moe::model::Model;
use fused_moe::shard::Share;
use fused_moe::{Context, ViewMut};

use crate::common::ranks::relative_error;
use crate::common::{Outcome, Suite, data_file, example};

const ADAPTED: [&str; 2] = ["lora_stacked", "lora_gpt_oss"];

pub fn register(suite: &mut Suite) {
    for name in Model::families().into_iter().chain(ADAPTED) {
        suite.every_device(&format!("families::{name}::f32"), move |ctx| {
            [1, 4].into_iter().try_for_each(|ranks| {
                agrees(ctx, name, &format!("--precision f32 --ep {ranks}"), 1e-5)
            })
        });
        suite.every_device(&format!("families::{name}::rounded"), move |ctx| {
            agrees(ctx, name, "--precision bf16 --ep 2 --subbatch-rows 128", 3e-2)?;
            agrees(ctx, name, "--precision fp8", 0.2)
        });
    }
    suite.no_device("families::every_folder_has_a_test", || {
        let mut known =
            Vec::from_iter(Model::families().into_iter().chain(ADAPTED).chain(["phimoe"]));
        let folders = data_file("families")?.read_dir()?.map(|entry| Ok(entry?.file_name()));
        let mut folders = folders.collect::<Outcome<Vec<_>>>()?;
        folders.sort();
        known.sort_unstable();
        ensure!(folders == known, "{folders:?}");
        Ok(())
    });
    suite.every_device("families::replays_what_it_chose", replays_what_it_chose);
}

fn folder(name: &str) -> Outcome<PathBuf> {
    data_file(&format!("families/{name}"))
}

type Floats = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

fn read_floats(path: &Path) -> Outcome<Floats> {
    let file = Checkpoint::open(path)?;
    let read = |key: &str, shape: &[usize]| {
        let share = Share::whole(shape)?;
        let len = share.len();
        let mut values = vec![0f32; len];
        file.read_cast(&Context::cpu(), key, share, ViewMut::new(&mut values, [1, len])?)?;
        Ok((key.to_owned(), (shape.to_vec(), values)))
    };
    file.tensors().map(|tensor| read(tensor.key(), tensor.shape())).collect()
}

/// Demands the output, the input's gradient and exactly the trained tensors' gradients.
fn agrees(ctx: &Context, name: &str, flags: &str, limit: f64) -> Outcome {
    let folder = folder(name)?;
    let file = folder.join("expected.safetensors");
    let (model, adapter) = (folder.join("model"), folder.join("adapter"));
    let mut paths = vec![("--model", &*model), ("--input", &file)];
    let mut expected = read_floats(&file)?;
    expected.retain(|key, _| key != "input" && key != "grad_output");
    if ADAPTED.contains(&name) {
        paths.push(("--adapter", &adapter));
        expected.retain(|key, _| !key.starts_with("grad.") || key.contains(".lora_"));
    }

    let run = example::run_with(ctx, &format!("--layer 0 {flags}"), &paths)?;
    let mut found = run.stored_grads;
    found.insert("output".into(), (run.output_shape, run.output));
    found.insert("grad_input".into(), run.grads["grad_input"].clone());
    ensure!(
        found.keys().eq(expected.keys()),
        "{flags}: it wrote {:?}",
        Vec::from_iter(found.keys())
    );
    for (key, (shape, values)) in &expected {
        ensure!(found[key].0 == *shape, "{key} has shape {:?}, expected {shape:?}", found[key].0);
        let error = relative_error(&found[key].1, values);
        ensure!(error <= limit, "{flags}: {key} is off by {error:.1e}");
    }
    Ok(())
}

fn replays_what_it_chose(ctx: &Context) -> Outcome {
    use safetensors::Dtype;
    use safetensors::tensor::TensorView;

    let folder = folder("deepseek_v3")?;
    let (model, file) = (folder.join("model"), folder.join("expected.safetensors"));
    let chosen = example::run_on(ctx, "--layer 0 --precision f32", &model, &file)?;
    let floats = read_floats(&file)?;
    let temporary = tempfile::tempdir()?;
    let input = temporary.path().join("input.safetensors");
    let replay = |dtype, ids: &[u8]| {
        let float = |key: &'static str| {
            let (shape, values) = &floats[key];
            Ok((key, TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values))?))
        };
        let ids = Ok(("topk_experts", TensorView::new(dtype, chosen.ids_shape.clone(), ids)?));
        let tensors =
            [float("input"), float("grad_output"), ids].into_iter().collect::<Outcome<Vec<_>>>()?;
        safetensors::serialize_to_file(tensors, None, &input)?;
        example::run_on(ctx, "--layer 0 --precision f32 --replay", &model, &input)
    };

    let wide = Vec::from_iter(chosen.ids.iter().copied().map(i64::from));
    for same in [
        replay(Dtype::I32, bytemuck::cast_slice(&chosen.ids))?,
        replay(Dtype::I64, bytemuck::cast_slice(&wide))?,
    ] {
        ensure!(
            same.output_bits() == chosen.output_bits() && same.stored_grads == chosen.stored_grads
        );
    }
    let shifted = Vec::from_iter(chosen.ids.iter().map(|id| (id + 1) % 6));
    let other = replay(Dtype::I32, bytemuck::cast_slice(&shifted))?;
    ensure!(other.ids == shifted && relative_error(&other.output, &chosen.output) > 0.1);
    let error = replay(Dtype::I32, bytemuck::cast_slice(&vec![6i32; shifted.len()])).err();
    ensure!(error.is_some_and(|error| format!("{error:#}").contains('6')));
    Ok(())
}
