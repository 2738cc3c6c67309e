//! The command line, the training loop, resuming and the export.

use std::fs;
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Instant;

use anyhow::{Context as _, Result, anyhow, ensure};
use candle_core::{Device, Tensor};
use candle_nn::{Optimizer, ParamsAdamW};
use clap::builder::RangedU64ValueParser as Within;
use fused_moe::candle_0_11::{AdamW, Ranks, State};
use fused_moe::checkpoint::{Checkpoint, Series};
use fused_moe::model::{ExportOptions, LoraConfig, Model};
use fused_moe::optim::deal;

use super::model::Decoder;

const MAX_TEXT_BYTES: u64 = 64 << 20;

/// Fine-tunes a Granite MoE or a Qwen3-MoE on a text: its routers and the last block's experts, or a
/// LoRA adapter on all experts.
#[derive(clap::Parser)]
pub struct Args {
    /// A folder such as that of ibm-granite/granite-3.1-1b-a400m-instruct
    #[arg(long, value_name = "DIR")]
    model: PathBuf,
    /// UTF-8, up to 64 MiB
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// Gets `checkpoints`, from which another run resumes, and the tuned `model` or `adapter`
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Train only an adapter of this rank
    #[arg(long, value_name = "RANK", value_parser = Within::<usize>::new().range(1..=1024))]
    lora: Option<usize>,
    /// Keep the frozen experts in FP8; those that are stored in 4 or 8 bits stay so in any case
    #[arg(long, requires = "lora")]
    fp8: bool,
    /// Expert-parallel ranks, each a thread; a run resumes on any number
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = Within::<usize>::new().range(1..=64))]
    ranks: usize,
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

/// A rank's sequences of a step. They go through the text in order, and then begin again.
fn batch(
    args: &Args,
    tokens: &[u32],
    step: u64,
    rows: Range<usize>,
    device: &Device,
) -> Result<Tensor> {
    let count = (tokens.len() - 1) / args.length;
    let starts = rows.map(|row| (step as usize * args.batch + row) % count * args.length);
    Ok(Tensor::new(Vec::from_iter(starts.map(|at| &tokens[at..=at + args.length])), device)?)
}

/// Gives the loss of each step that it took.
pub fn run(args: &Args, log: &mut (dyn Write + Send)) -> Result<Vec<f32>> {
    let mut pretrained = Model::open(&args.model)?;
    if let Some(rank) = args.lora {
        pretrained = pretrained.with_new_adapter(LoraConfig::new(rank))?;
    }
    if args.fp8 {
        pretrained = pretrained.with_fp8_experts();
    }
    let text = &args.text;
    let tokens = read_tokens(pretrained.checkpoint(), text)
        .with_context(|| format!("cannot use {text:?}"))?;
    let count = tokens.len();
    let length = args.length;
    ensure!(count > length, "{text:?} has {count} tokens, and --length {length} needs more");
    ensure!(
        args.ranks <= args.batch,
        "--batch {} has no sequence for each of the --ranks",
        args.batch
    );
    let exported = args.out.join(if args.lora.is_some() { "adapter" } else { "model" });
    let is_ours = !args.series().steps()?.is_empty();
    ensure!(is_ours || !exported.exists(), "{exported:?} exists, and is not from this job");

    let job = Job { args, pretrained, tokens, exported, log: Mutex::new(log) };
    Ok(Ranks::run(args.ranks, |ranks| job.run_rank(ranks))?.remove(0))
}

impl Args {
    fn series(&self) -> Series {
        Series::new(self.out.join("checkpoints")).keep_last(1)
    }
}

struct Job<'a> {
    args: &'a Args,
    pretrained: Model,
    tokens: Vec<u32>,
    exported: PathBuf,
    log: Mutex<&'a mut (dyn Write + Send)>,
}

impl Job<'_> {
    fn say(&self, ranks: &Ranks, line: String) -> Result<()> {
        let mut log = self.log.lock().expect("no rank has panicked");
        Ok(if ranks.rank() == 0 { writeln!(log, "{line}") } else { Ok(()) }?)
    }

    fn run_rank(&self, ranks: &Ranks) -> Result<Vec<f32>> {
        let Self { args, tokens, .. } = self;
        let device = match &*args.device {
            "cuda" => {
                Device::new_cuda(ranks.rank() % fused_moe::Context::cuda_device_count()?.max(1))?
            }
            _ => Device::Cpu,
        };
        let model = Decoder::load(ranks, &self.pretrained, &device)?;
        let params =
            ParamsAdamW { lr: args.learning_rate, weight_decay: 0.0, ..Default::default() };
        let mut optimizer = AdamW::on_ranks(ranks, &model.trained, params)?.max_norm(1.0)?;
        let mut series = args.series();
        let state = State::on_ranks(ranks, &model.trained);
        let resumed = state.clone().optimizer(&optimizer).resume(&series)?;
        let first = resumed.unwrap_or(0);
        ensure!(first <= args.steps, "{:?} is at step {first}, past --steps", args.out);

        let rows = deal(args.batch, ranks.rank(), ranks.count());
        let fraction = rows.len() as f64 / args.batch as f64;
        let mut losses = Vec::new();
        for step in first..args.steps {
            let start = Instant::now();
            let loss =
                (model.loss(&batch(args, tokens, step, rows.clone(), &device)?)? * fraction)?;
            optimizer.backward_step(&loss)?;
            let loss = ranks.sum(&loss)?.to_scalar::<f32>()?;
            let norm = optimizer.report()?.gradient_norm;
            let seconds = start.elapsed().as_secs_f32();
            let step = step + 1;
            self.say(
                ranks,
                format!("step {step:>4}  loss {loss:.4}  gradient norm {norm:.3}  {seconds:.1} s"),
            )?;
            losses.push(loss);
        }
        if resumed != Some(args.steps) {
            state.clone().optimizer(&optimizer).save_step(&mut series, args.steps)?;
        }
        // What was trained stays f32, so that no small change is rounded away.
        let options = ExportOptions::default().as_trained().force();
        state.export(&self.pretrained, &self.exported, &options)?;
        self.say(ranks, format!("wrote {:?}", self.exported))?;

        if let Some(path) = &args.logits {
            let tokens = Tensor::new(&tokens[..args.length], &device)?.unsqueeze(0)?;
            let tensors = [("logits", model.logits(&tokens)?), ("tokens", tokens)];
            if ranks.rank() == 0 {
                candle_core::safetensors::save(&tensors.into(), path)?;
            }
        }
        Ok(losses)
    }
}
