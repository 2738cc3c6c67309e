//! The command line, and what each rank does.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use clap::{Parser, ValueEnum};
use fused_moe::checkpoint::Checkpoint;
use fused_moe::comm::{Communicator, ThreadComm};
use fused_moe::layer::{
    Combine, ExpertsBackward, Fp8Experts, LayerConfig, MoeLayer, Router, SwigluExperts,
    SwigluPartials,
};
use fused_moe::ops::RouterOptions;
use fused_moe::shard::{ExpertMap, Piece};
use fused_moe::{Context, ErrorKind, GemmBackend, Matrix, ViewMut, bf16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::backward::{Backward, RankGrads};
use super::files::{Real, download, upload, write_whole};
use super::model::{Model, Weight, random};
use super::report::{RankReport, Report, Timing};

const SEEDED_TOKENS: usize = 1024;

/// Runs one Mixture-of-Experts layer with its experts dealt out to ranks, each a thread.
#[derive(Parser)]
#[command(name = "moe_layer")]
pub struct Args {
    /// A Granite MoE model, as a Hugging Face folder or a sharded checkpoint [default: a seeded layer]
    #[arg(long, value_name = "DIR", requires = "layer")]
    model: Option<PathBuf>,
    /// Which of the model's layers to run, from 0
    #[arg(long, value_name = "N", requires = "model")]
    layer: Option<usize>,
    /// A safetensors file whose `input` is [..., hidden]; with `grad_output`, the backward pass runs too [default: seeded tokens]
    #[arg(long, value_name = "FILE")]
    input: Option<PathBuf>,
    /// A safetensors file to get `output` (f32) and `topk_experts` (i32, best first), and any gradients (f32)
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The type of the weights and the activations
    #[arg(long, value_enum, default_value_t = Precision::Bf16)]
    precision: Precision,
    /// The number of ranks; it need not divide the experts
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1024))]
    ep: u16,
    /// Run each expert on at most S rows at a time, a multiple of 128
    #[arg(long, value_name = "S", value_parser = parse_subbatch_rows)]
    subbatch_rows: Option<usize>,
    /// Where the rows of a token's experts are added up
    #[arg(long, value_enum, default_value_t = CombineArg::Ordered)]
    combine: CombineArg,
    /// Where to run [default: the GPU if there is one]
    #[arg(long, value_enum)]
    device: Option<Device>,
    /// Capture both passes as one CUDA graph, and replay it; for one rank, without sub-batches
    #[arg(long, conflicts_with = "subbatch_rows")]
    graph: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Precision {
    F32,
    Bf16,
    Fp8,
}

#[derive(Clone, Copy, ValueEnum)]
enum CombineArg {
    /// On the token's rank, in the order of the experts
    Ordered,
    /// First on each expert's rank, which sends less
    PerRank,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Device {
    Cpu,
    Cuda,
}

fn parse_subbatch_rows(text: &str) -> Result<usize, String> {
    let rows = text.parse().ok().filter(|&rows: &usize| rows > 0 && rows.is_multiple_of(128));
    rows.ok_or_else(|| "expected a positive multiple of 128".into())
}

fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

struct Job<'a> {
    args: &'a Args,
    model: Model,
    map: ExpertMap,
    input: Input,
    /// How many GPUs the ranks share; none for the CPU.
    gpus: usize,
}

pub fn run(args: &Args) -> Result<Report> {
    ensure!(!args.graph || args.ep == 1, "--graph takes one rank, not --ep {}", args.ep);
    let (gpus, why_cpu) = choose_device(args.device.or(args.graph.then_some(Device::Cuda)))?;
    ensure!(!args.graph || gpus > 0, "--graph needs --device cuda");
    let model = match args.model.as_ref().zip(args.layer) {
        Some((folder, layer)) => Model::granite(folder, layer)?,
        None => Model::seeded(),
    };
    if let Some(output) = &args.output {
        let stored = model.stored.iter().flat_map(|(checkpoint, _)| checkpoint.files());
        check_output(output, args.input.as_deref().into_iter().chain(stored))?;
    }
    let input = match &args.input {
        Some(path) => read_input(path, model.hidden)?,
        None => Input {
            values: random(0, SEEDED_TOKENS * model.hidden, 1.0),
            shape: vec![SEEDED_TOKENS, model.hidden],
            grad_output: None,
        },
    };
    let map = ExpertMap::blocks(model.experts, args.ep.into())?;
    let job = Job { args, model, map, input, gpus };

    let ranks = ThreadComm::run(args.ep.into(), |comm| job.run_rank(comm))?;
    if let Some(path) = &args.output {
        write_output(path, &ranks, &job.input.shape, &job.model)
            .with_context(|| format!("cannot write {path:?}"))?;
    }
    Ok(Report {
        layer: job.describe_layer(),
        run: job.describe_run(),
        why_cpu,
        map: job.map,
        ranks,
    })
}

/// Gives the number of GPUs to use and, if CUDA was welcome but is not there, the reason.
fn choose_device(wanted: Option<Device>) -> Result<(usize, Option<String>)> {
    if wanted == Some(Device::Cpu) {
        return Ok((0, None));
    }
    match Context::cuda(0) {
        Ok(_) => Ok((Context::cuda_device_count()?, None)),
        Err(error) if wanted.is_none() && error.kind() == ErrorKind::Unavailable => {
            Ok((0, Some(error.to_string())))
        }
        Err(error) => Err(error).context("cannot use CUDA"),
    }
}

/// Fails before the work is done if the output has no folder or would replace an input.
fn check_output<'a>(output: &Path, mut inputs: impl Iterator<Item = &'a Path>) -> Result<()> {
    let folder = output.parent().filter(|folder| !folder.as_os_str().is_empty());
    ensure!(folder.is_none_or(Path::is_dir), "the folder of --output {output:?} does not exist");
    if let Ok(existing) = output.canonicalize() {
        ensure!(existing.is_file(), "--output {output:?} exists and is not a file");
        let is_output = |input: &Path| input.canonicalize().is_ok_and(|input| input == existing);
        ensure!(
            !inputs.any(is_output),
            "--output {output:?} would replace a file that this run reads"
        );
    }
    Ok(())
}

struct Input {
    /// All ranks' tokens.
    values: Vec<f32>,
    shape: Vec<usize>,
    grad_output: Option<Vec<f32>>,
}

fn read_input(path: &Path, hidden: usize) -> Result<Input> {
    let file = Checkpoint::open(path)?;
    let shape = file.tensor("input")?.shape();
    ensure!(
        shape.last() == Some(&hidden),
        "`input` in {path:?} has shape {shape:?}, expected [..., {hidden}]"
    );
    let read = |key| {
        let found = file.tensor(key)?.shape();
        ensure!(found == shape, "`{key}` in {path:?} has shape {found:?}, expected {shape:?}");
        let piece = Piece::whole(shape)?;
        let mut values = vec![0.0; piece.len()];
        let len = piece.len();
        file.read_cast(&Context::cpu(), key, piece, ViewMut::new(&mut values, [1, len])?)?;
        Ok(values)
    };
    let grad_output =
        file.tensor("grad_output").is_ok().then(|| read("grad_output")).transpose()?;
    Ok(Input { values: read("input")?, shape: shape.to_vec(), grad_output })
}

fn write_output(path: &Path, ranks: &[RankReport], shape: &[usize], model: &Model) -> Result<()> {
    let output = ranks.iter().flat_map(|rank| &rank.output).copied().collect();
    let mut floats: Vec<(_, _, Vec<f32>)> = vec![("output", shape.to_vec(), output)];
    if let Some(grads) = ranks.iter().map(|rank| rank.grads.as_ref()).collect::<Option<Vec<_>>>() {
        let join = |part: fn(&RankGrads) -> &Vec<f32>| {
            grads.iter().flat_map(|&rank| part(rank)).copied().collect()
        };
        floats.extend([
            ("grad_input", shape.to_vec(), join(|rank| &rank.input)),
            ("grad_router", vec![model.experts, model.hidden], join(|rank| &rank.router)),
            ("grad_input_linear_norms", vec![model.experts], join(|rank| &rank.norms[0])),
            ("grad_output_linear_norms", vec![model.experts], join(|rank| &rank.norms[1])),
        ]);
    }
    let ids: Vec<i32> = ranks.iter().flat_map(|rank| &rank.ids).copied().collect();
    let ids_shape = [&shape[..shape.len() - 1], &[model.topk]].concat();
    let mut tensors =
        vec![("topk_experts", TensorView::new(Dtype::I32, ids_shape, bytemuck::cast_slice(&ids))?)];
    for (name, shape, values) in &floats {
        let bytes = bytemuck::cast_slice(values);
        tensors.push((*name, TensorView::new(Dtype::F32, shape.clone(), bytes)?));
    }
    write_whole(path, &safetensors::serialize(tensors, None)?)
}

fn time(ctx: &Context, mut work: impl FnMut() -> fused_moe::Result<()>) -> Result<Duration> {
    ctx.wait()?;
    let start = Instant::now();
    work()?;
    ctx.wait()?;
    Ok(start.elapsed())
}

impl Job<'_> {
    fn run_rank(&self, comm: &mut ThreadComm) -> Result<RankReport> {
        let ctx =
            &if self.gpus == 0 { Context::cpu() } else { Context::cuda(comm.rank() % self.gpus)? };
        ensure!(
            !self.args.graph || ctx.gemm_backend() != Some(GemmBackend::Cublas),
            "--graph cannot hold cuBLAS's GEMMs, which wait for the counts: set FUSED_MOE_GEMM=mma"
        );
        let own = self.map.experts_of(comm.rank());
        if self.args.precision == Precision::F32 {
            let [gate_up, down] = self.load_experts::<f32>(ctx, own)?;
            return self.run_layer(ctx, comm, &SwigluExperts::new(&gate_up, &down)?);
        }
        let [gate_up, down] = self.load_experts::<bf16>(ctx, own)?;
        let experts = SwigluExperts::new(&gate_up, &down)?;
        match self.args.precision {
            Precision::Fp8 => self.run_layer(ctx, comm, &Fp8Experts::new(ctx, &experts)?),
            _ => self.run_layer(ctx, comm, &experts),
        }
    }

    fn load_experts<T: Real>(&self, ctx: &Context, own: &[usize]) -> Result<[Matrix<T>; 2]> {
        Ok([self.model.load(ctx, Weight::GateUp, own)?, self.model.load(ctx, Weight::Down, own)?])
    }

    fn config(&self) -> LayerConfig {
        let combine = match self.args.combine {
            CombineArg::Ordered => Combine::Ordered,
            CombineArg::PerRank => Combine::PerRank,
        };
        let mut config =
            LayerConfig::new(self.model.hidden, self.model.topk, self.map.clone()).combine(combine);
        if self.args.precision == Precision::Fp8 {
            config = config.fp8();
        }
        match self.args.subbatch_rows {
            Some(rows) => config.subbatch_rows(rows),
            None if self.input.grad_output.is_some() => config.keep_activations(),
            None => config,
        }
    }

    fn run_layer<T: Real>(
        &self,
        ctx: &Context,
        comm: &mut ThreadComm,
        experts: &impl ExpertsBackward<T, Partials = SwigluPartials<T>>,
    ) -> Result<RankReport> {
        let hidden = self.model.hidden;
        let Input { values: input, grad_output, .. } = &self.input;
        let rank = comm.rank();
        let ranks = comm.ranks();
        let first = |rank: usize| input.len() / hidden * rank / ranks;
        let x = upload::<T>(ctx, &input[first(rank) * hidden..first(rank + 1) * hidden], hidden)?;
        let mut out = Matrix::zeros(ctx, x.shape())?;

        let all_experts: Vec<_> = (0..self.model.experts).collect();
        let gate = self.model.load::<T>(ctx, Weight::Router, &all_experts)?;
        let router = Router::new(&gate, RouterOptions::softmax().normalized());
        let layer = MoeLayer::new(ctx, comm, self.config())?;

        let tokens = &Vec::from_iter((0..ranks).map(|rank| first(rank + 1) - first(rank)));
        let backward = grad_output.as_ref().map(|grad_output| Backward {
            model: &self.model,
            input,
            grad_output,
            tokens,
        });
        let buffers = backward.as_ref().map(|pass| pass.buffers::<T>(ctx, rank, experts.count()));
        let mut buffers = buffers.transpose()?;
        let mut step = || {
            let saved = layer.forward(ctx, comm, &router, experts, &x, &mut out)?;
            let dlogits =
                buffers.as_mut().map(|to| to.fill(ctx, comm, &layer, &router, experts, &saved));
            Ok((saved, dlogits.transpose()?))
        };
        let (graph, (saved, dlogits)) = match self.args.graph {
            // SAFETY: the results are used only after a replay.
            true => unsafe { ctx.capture(step) }.map(|(graph, results)| (Some(graph), results))?,
            false => (None, step()?),
        };
        // SAFETY: the layer, the weights and all buffers live until this function returns.
        let replay = || graph.as_ref().map_or(Ok(()), |graph| unsafe { graph.replay() });
        replay()?;

        let device = ctx.device_name().to_owned();
        let output = download(ctx, &out)?;
        let ids = saved.routing.ids.to_vec(ctx)?;
        let expert_tokens = saved.dispatched.expert_tokens().to_vec();
        let mut grads = None;
        if let (Some(backward), Some(buffers), Some(dlogits)) = (&backward, &buffers, dlogits) {
            grads = Some(backward.finish(ctx, comm, &layer, buffers, &dlogits)?);
        }
        drop(saved);

        let mut timing = None;
        if !device.contains("simulator") {
            let mut forward = || layer.forward(ctx, comm, &router, experts, &x, &mut out).map(drop);
            // A first pass pays for scratch memory and library handles.
            forward()?;
            let whole = time(ctx, &mut forward)?;
            let replay = graph.is_some().then(|| time(ctx, replay)).transpose()?;
            ctx.start_profile();
            forward()?;
            timing = Some(Timing { whole, replay, ops: ctx.finish_profile() });
        }
        Ok(RankReport { device, output, ids, expert_tokens, grads, timing })
    }

    fn describe_layer(&self) -> String {
        let Model { hidden, inner, experts, topk, .. } = self.model;
        let source = match self.args.model.as_ref().zip(self.args.layer) {
            Some((folder, layer)) => format!("{layer} of {folder:?}"),
            None => "seeded".into(),
        };
        format!("{source}: {experts} experts, top-{topk}, hidden size {hidden}, inner size {inner}")
    }

    fn describe_run(&self) -> String {
        let Args { precision, ep, combine, subbatch_rows, graph, .. } = *self.args;
        let tokens = self.input.values.len() / self.model.hidden;
        let plural = if ep == 1 { "" } else { "s" };
        let batches = subbatch_rows
            .map_or("no sub-batches".into(), |rows| format!("sub-batches of {rows} rows"));
        format!(
            "{tokens} tokens in {} on {ep} rank{plural}, {} combine, {batches}{}",
            name(precision),
            name(combine),
            if graph { ", from a CUDA graph" } else { "" }
        )
    }
}
