//! The command line, the training loop, resuming and the export.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context as _, Result, anyhow, ensure};
use candle_core::{Device, Tensor};
use candle_nn::{Optimizer, ParamsAdamW};
use clap::builder::RangedU64ValueParser as Within;
use fused_moe::candle_0_11::{AdamW, State};
use fused_moe::checkpoint::{Checkpoint, ConvertOptions, Format, Series, convert};

use super::model::Granite;

const MAX_TEXT_BYTES: u64 = 64 << 20;

/// Fine-tunes the routers and the last block's experts of a Granite MoE on a text.
#[derive(clap::Parser)]
pub struct Args {
    /// A folder such as that of ibm-granite/granite-3.1-1b-a400m-instruct
    #[arg(long, value_name = "DIR")]
    model: PathBuf,
    /// UTF-8, up to 64 MiB
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// Gets `checkpoints`, from which another run resumes, and the tuned `model`
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The step to stop at
    #[arg(long, default_value_t = 20)]
    steps: u64,
    /// Sequences in a step
    #[arg(long, default_value_t = 2, value_parser = Within::<usize>::new().range(1..=4096))]
    batch: usize,
    /// Tokens in a sequence
    #[arg(long, default_value_t = 64, value_parser = Within::<usize>::new().range(1..=8192))]
    length: usize,
    #[arg(long, default_value_t = 3e-4)]
    learning_rate: f64,
    /// `cuda` needs the feature candle-cuda
    #[arg(long, default_value = "cpu", value_parser = ["cpu", "cuda"])]
    device: String,
    /// Writes the text's first `tokens` and the final model's `logits` to a safetensors file
    #[arg(long, value_name = "FILE")]
    logits: Option<PathBuf>,
}

fn read_tokens(model: &Checkpoint, path: &Path) -> Result<Vec<u32>> {
    let bytes = fs::metadata(path)?.len();
    ensure!(bytes <= MAX_TEXT_BYTES, "it has {bytes} bytes, more than {MAX_TEXT_BYTES}");
    let text = fs::read_to_string(path)?.trim_start_matches('\u{FEFF}').replace("\r\n", "\n");
    let tokenizer = tokenizers::Tokenizer::from_bytes(model.attachment("tokenizer.json")?);
    let encoded = tokenizer.and_then(|tokenizer| tokenizer.encode_fast(text, false));
    Ok(encoded.map_err(|error| anyhow!("the tokenizer failed: {error}"))?.get_ids().to_vec())
}

/// A step's sequences. They go through the text in order, and then begin again.
fn batch(args: &Args, tokens: &[u32], step: u64, device: &Device) -> Result<Tensor> {
    let count = (tokens.len() - 1) / args.length;
    let starts =
        (0..args.batch).map(|row| (step as usize * args.batch + row) % count * args.length);
    Ok(Tensor::new(Vec::from_iter(starts.map(|at| &tokens[at..=at + args.length])), device)?)
}

/// Gives the loss of each step that it took.
pub fn run(args: &Args, log: &mut dyn Write) -> Result<Vec<f32>> {
    let device = if args.device == "cuda" { Device::new_cuda(0)? } else { Device::Cpu };
    let base = Checkpoint::open(&args.model)?;
    let text = &args.text;
    let tokens = read_tokens(&base, text).with_context(|| format!("cannot use {text:?}"))?;
    let count = tokens.len();
    let length = args.length;
    ensure!(count > length, "{text:?} has {count} tokens, and --length {length} needs more");
    let exported = args.out.join("model");
    let mut series = Series::new(args.out.join("checkpoints")).keep_last(1);
    let is_ours = !series.steps()?.is_empty();
    ensure!(is_ours || !exported.exists(), "{exported:?} exists, and is not from this job");

    let model = Granite::load(&args.model, &device)?;
    let params = ParamsAdamW { lr: args.learning_rate, weight_decay: 0.0, ..Default::default() };
    let mut optimizer = AdamW::new(model.trained.all_vars(), params)?.max_norm(1.0)?;
    let resumed = State::new(&model.trained).optimizer(&optimizer).resume(&series)?;
    let first = resumed.unwrap_or(0);
    ensure!(first <= args.steps, "{:?} is at step {first}, past --steps", args.out);

    let mut losses = Vec::new();
    for step in first..args.steps {
        let start = Instant::now();
        let loss = model.loss(&batch(args, &tokens, step, &device)?)?;
        optimizer.backward_step(&loss)?;
        let loss = loss.to_scalar::<f32>()?;
        let norm = optimizer.report()?.gradient_norm;
        let seconds = start.elapsed().as_secs_f32();
        writeln!(
            log,
            "step {:>4}  loss {loss:.4}  gradient norm {norm:.3}  {seconds:.1} s",
            step + 1
        )?;
        losses.push(loss);
    }
    let state = State::new(&model.trained);
    if resumed != Some(args.steps) {
        state.clone().optimizer(&optimizer).save_step(&mut series, args.steps)?;
    }

    // The export is the trained weights alone, over the published model.
    let weights = tempfile::tempdir_in(&args.out)?;
    state.save(weights.path())?;
    let options = ConvertOptions::default().to(Format::HuggingFace).base(base).force();
    convert(&Checkpoint::open(weights.path())?, &exported, &options)?;
    writeln!(log, "wrote {exported:?}")?;

    if let Some(path) = &args.logits {
        let tokens = Tensor::new(&tokens[..length], &device)?.unsqueeze(0)?;
        let tensors = [("logits", model.logits(&tokens)?), ("tokens", tokens)];
        candle_core::safetensors::save(&tensors.into(), path)?;
    }
    Ok(losses)
}
