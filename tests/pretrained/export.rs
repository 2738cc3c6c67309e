//! Exports of whole models.

use std::fs;

use anyhow::{Context as _, ensure};
use fused_moe::Context;
use fused_moe::checkpoint::convert;
use fused_moe::comm::ThreadComm;
use fused_moe::model::{BlockTensor, ExportOptions, Model};

use crate::common::{Outcome, tests};
use crate::folder::{Folder, Tensor, Tensors, expect_equal, expect_refusal, golden, read_tensors};
use crate::read::conversions;
use crate::state::{Local, export};

tests! {
    every_device: every_family_keeps_its_keys_and_types;
    cpu: converted_checkpoints_get_the_published_keys, other_tensors_are_taken_or_refused,
        a_failure_leaves_the_destination;
}

fn all_doubled(_: &BlockTensor, value: f32) -> f32 {
    2.0 * value
}

/// A golden model with twice the values for all that has a gradient, and for the selection bias.
fn trained(family: &str) -> Outcome<Tensors> {
    let expected = read_tensors(&golden(family, "expected.safetensors")?)?;
    let mut tensors = Folder::model(family)?.tensors;
    for (key, tensor) in &mut tensors {
        let is_bias =
            ["correction_bias", "expert_bias", "gate.bias"].iter().any(|end| key.ends_with(end));
        if is_bias || expected.contains_key(&format!("grad.{key}")) {
            let values = Vec::from_iter(tensor.floats().into_iter().map(|value| 2.0 * value));
            *tensor = Tensor::new(tensor.dtype, &tensor.shape, &values);
        }
    }
    Ok(tensors)
}

fn every_family_keeps_its_keys_and_types(ctx: &Context) -> Outcome {
    for family in Model::families() {
        let source = golden(family, "model")?;
        let model = Model::open(&source)?;
        for ranks in [1, 3] {
            let parent = tempfile::tempdir()?;
            let out = parent.path().join("out");
            export(ctx, ranks, &model, all_doubled, &out, &ExportOptions::default())
                .context(family)?;
            expect_equal(&Folder::read(&out)?.tensors, &trained(family)?).context(family)?;
            for name in ["config.json", "generation_config.json"] {
                ensure!(fs::read(out.join(name))? == fs::read(source.join(name))?, "{name}");
            }
            ensure!(out.read_dir()?.count() == 3 && parent.path().read_dir()?.count() == 1);
        }
    }
    Ok(())
}

fn converted_checkpoints_get_the_published_keys(ctx: &Context) -> Outcome {
    for (family, options) in conversions()? {
        let [converted, out] = [tempfile::tempdir()?, tempfile::tempdir()?];
        convert(Model::open(golden(family, "model")?)?.checkpoint(), &converted, &options)?;
        let model = Model::open(&converted)?;
        let options = ExportOptions::default().force();
        export(ctx, 2, &model, all_doubled, out.path(), &options).context(family)?;
        expect_equal(&Folder::read(out.path())?.tensors, &trained(family)?).context(family)?;
        model.export(ctx, &mut ThreadComm::solo(), &Local::default().state()?, &out, &options)?;
        expect_equal(&Folder::read(out.path())?.tensors, &Folder::model(family)?.tensors)?;
    }
    Ok(())
}

fn other_tensors_are_taken_or_refused(ctx: &Context) -> Outcome {
    let (_files, model) = Folder::model("gpt_oss")?.open()?;
    let out = tempfile::tempdir()?;
    let write = |local: Local| -> Outcome {
        let options = ExportOptions::default().force();
        Ok(model.export(ctx, &mut ThreadComm::solo(), &local.state()?, &out, &options)?)
    };
    let one = |key, len| Local::default().with(key, &[len], &vec![3.0; len]);
    let norm = "model.norm.weight";
    write(one(norm, 16)?.with("model.norm.weight.moment1_0", &[16], &[1.0; 16])?)?;
    let mut wanted = Folder::model("gpt_oss")?.tensors;
    wanted.insert(norm.into(), Tensor::new(wanted[norm].dtype, &[16], &[3.0; 16]));
    expect_equal(&Folder::read(out.path())?.tensors, &wanted)?;

    expect_refusal(write(one("model.nrom.weight", 16)?), "no tensor of the model")?;
    expect_refusal(write(one(norm, 15)?), "expected [16]")?;
    expect_refusal(write(one("model.layers.0.mlp.router.bias.w_0", 6)?), "but not the")?;
    expect_refusal(
        write(one("model.layers.0.mlp.experts.down_proj", 1)?),
        "which a block holds as",
    )?;
    expect_equal(&Folder::read(out.path())?.tensors, &wanted)
}

fn a_failure_leaves_the_destination(ctx: &Context) -> Outcome {
    let folder = Folder::model("mixtral")?;
    let (files, model) = folder.open()?;
    let parent = tempfile::tempdir()?;
    let out = parent.path().join("out");
    let plain = ExportOptions::default();
    let forced = plain.clone().force();
    export(ctx, 3, &model, |_, value| value, &out, &plain)?;
    expect_refusal(export(ctx, 3, &model, all_doubled, &out, &plain), "is not empty")?;
    expect_refusal(export(ctx, 3, &model, |_, _| f32::MAX, &out, &forced), "too large for bf16")?;
    expect_refusal(
        export(ctx, 3, &model, all_doubled, files.path(), &forced),
        "contains the source",
    )?;
    let merged = forced.merge_adapter();
    expect_refusal(export(ctx, 3, &model, all_doubled, &out, &merged), "no adapter")?;
    ensure!(parent.path().read_dir()?.count() == 1);
    expect_equal(&Folder::read(files.path())?.tensors, &folder.tensors)?;
    expect_equal(&Folder::read(&out)?.tensors, &folder.tensors)
}
