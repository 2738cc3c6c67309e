//! The `granite` example, on a tiny model whose logits and gradients transformers computed.

#[path = "../../examples/granite/job.rs"]
mod job;
#[path = "../../examples/granite/model.rs"]
pub mod model;

use std::ffi::OsString;
use std::fs;
use std::path::Path;

use anyhow::ensure;
use candle_core::Tensor;
use clap::Parser;
use fused_moe::candle_0_11::Ranks;
use fused_moe::checkpoint::Checkpoint;
use fused_moe::model::Model;

use crate::common::ranks::relative_error;
use crate::common::{Outcome, own_file, tests};
use crate::tensors::{CPU, expect_near, gradient};

tests! {
    no_device: matches_transformers, learns_resumes_and_exports, an_adapter_resumes_on_fewer_ranks,
        names_what_is_wrong;
}

fn run(flags: &str, text: &Path, out: &Path) -> Outcome<Vec<f32>> {
    let model = own_file("tiny-granite/model")?;
    let paths = [("--model", &*model), ("--text", text), ("--out", out)];
    let paths = paths.into_iter().flat_map(|(flag, path)| [flag.into(), path.into()]);
    let line = format!("granite --batch 2 --length 8 --learning-rate 0.02 {flags}");
    let line = Vec::from_iter(line.split_whitespace().map(OsString::from));
    job::run(&job::Args::try_parse_from(line.into_iter().chain(paths))?, &mut Vec::new())
}

fn matches_transformers() -> Outcome {
    let expected =
        candle_core::safetensors::load(own_file("tiny-granite/expected.safetensors")?, CPU)?;
    let model =
        model::Decoder::load(&Ranks::solo(), &Model::open(own_file("tiny-granite/model")?)?, CPU)?;
    let tokens: &Tensor = &expected["tokens"];
    expect_near("the logits", &model.logits(tokens)?, &expected["logits"], 1e-5)?;
    let (loss, trained) = (model.loss(tokens)?, model.trained.data().lock().unwrap());
    expect_near("the loss", &loss, &expected["loss"], 1e-6)?;
    // The first router's gradient passes through every kind of op in the model.
    let store = loss.backward()?;
    ensure!(trained.len() == 4);
    trained
        .iter()
        .try_for_each(|(key, var)| expect_near(key, &gradient(&store, var)?, &expected[key], 1e-4))
}

fn learns_resumes_and_exports() -> Outcome {
    let folder = tempfile::tempdir()?;
    let [text, variant, straight, stopped] =
        ["a.txt", "b.txt", "one run", "two runs"].map(|name| folder.path().join(name));
    fs::write(&text, "abc\n".repeat(20))?;
    fs::write(&variant, format!("\u{FEFF}{}", "abc\r\n".repeat(20)))?;
    let losses = run("--steps 8", &text, &straight)?;
    ensure!(losses[7] < 0.9 * losses[0], "{losses:?}");
    ensure!(
        [run("--steps 3", &variant, &stopped)?, run("--steps 8", &variant, &stopped)?].concat()
            == losses
    );

    let (base, tuned) = (
        Checkpoint::open(own_file("tiny-granite/model")?)?,
        Checkpoint::open(straight.join("model"))?,
    );
    ensure!(tuned.diff(&Checkpoint::open(stopped.join("model"))?)?.is_equal());
    ensure!(
        base.attachments().eq(tuned.attachments()) && base.tensors().len() == tuned.tensors().len()
    );
    for key in base.tensors().map(|tensor| tensor.key()) {
        let is_trained = key.contains("router") || key.contains("layers.1.block_sparse_moe");
        ensure!((base.read_bytes(key)? != tuned.read_bytes(key)?) == is_trained, "{key}");
    }
    Ok(())
}

fn an_adapter_resumes_on_fewer_ranks() -> Outcome {
    let folder = tempfile::tempdir()?;
    let [text, straight, stopped] =
        ["a.txt", "one run", "two runs"].map(|name| folder.path().join(name));
    fs::write(&text, "abc\n".repeat(20))?;
    let run = |flags: &str, out| run(&format!("--lora 4 --fp8 {flags}"), &text, out);
    let losses = run("--steps 8", &straight)?;
    let again = [run("--steps 3 --ranks 2", &stopped)?, run("--steps 8", &stopped)?].concat();
    ensure!(losses[7] < 0.9 * losses[0], "{losses:?}");
    ensure!(again.len() == 8 && relative_error(&again, &losses) < 1e-4, "{again:?} and {losses:?}");

    let adapted = Model::open(own_file("tiny-granite/model")?)?.with_fp8_experts();
    let adapted =
        model::Decoder::load(&Ranks::solo(), &adapted.with_adapter(stopped.join("adapter"))?, CPU)?;
    let tokens = Tensor::new(&[[0u32, 1, 2, 27, 0, 1, 2, 27, 0]], CPU)?;
    let loss = adapted.loss(&tokens)?.to_scalar::<f32>()?;
    ensure!(loss < losses[7], "the exported adapter has a loss of {loss}, after {losses:?}");
    Ok(())
}

fn names_what_is_wrong() -> Outcome {
    let folder = tempfile::tempdir()?;
    let [text, out] = ["a.txt", "out"].map(|name| folder.path().join(name));
    for (content, flags, cause) in [
        (&b"abc"[..], "", "3 tokens"),
        (b"\xFF", "", "UTF-8"),
        (b"abcdefghijklmnop", "--device tpu", "cpu"),
    ] {
        fs::write(&text, content)?;
        let error = format!("{:#}", run(flags, &text, &out).unwrap_err());
        ensure!(error.contains(cause) && !out.exists(), "{error}");
    }
    Ok(())
}
