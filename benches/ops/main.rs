//! Times every op on every device that is present, each beside a plain copy of as many bytes.
//!
//! `cargo bench --bench ops -- cuda` picks by name. With `--test` each benchmark runs once, small and
//! untimed, which is all that ever happens on the simulator. `scripts/bench` uses the commands below.
//! The benchmarks themselves are rows of `tests/table`. See `benches/README.md`.

#[path = "../../tests/common/mod.rs"]
mod common;
#[allow(dead_code, reason = "no value is verified here")]
#[path = "../../tests/reference/mod.rs"]
mod reference;
#[path = "../../tests/table/mod.rs"]
mod table;

#[cfg(feature = "criterion")]
mod baselines;
mod compare;
#[path = "../common/growth.rs"]
mod growth;
mod harness;
#[path = "../common/measure.rs"]
mod measure;
mod peer;
mod report;
mod scale;
mod stopwatch;
mod sweep;
mod tilings;
mod untimed;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, Parser, Subcommand};
use fused_moe::{Context, ErrorKind};
use harness::{Mode, kind};
use regex::Regex;

#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    /// Runs each benchmark once, small and untimed
    #[arg(long)]
    test: bool,
    #[command(flatten)]
    pick: Pick,
}

#[derive(Subcommand)]
enum Command {
    /// Times the ops, a plain copy and PyTorch in turns
    #[command(long_flag = "compare")]
    Compare(Compare),
    /// Times the ops at one size and at ten times it
    #[command(long_flag = "scale")]
    Scale(Pick),
    /// Times the bulk ops on a GPU in each launch shape, and the GEMMs in each tiling
    #[command(long_flag = "sweep")]
    Sweep {
        /// Writes the table of the fastest tilings, to replace src/ops/gemm/cuda/winners.csv
        #[arg(long, conflicts_with = "filter")]
        winners: Option<PathBuf>,
        #[command(flatten)]
        pick: Pick,
    },
    /// Times the ops under criterion
    #[cfg(feature = "criterion")]
    #[command(long_flag = "criterion")]
    Criterion(baselines::Baselines),
}

#[derive(Args)]
struct Compare {
    /// A Python with PyTorch; without it there are no peers
    #[arg(long, requires = "peer")]
    python: Option<PathBuf>,
    /// Where torch_peer/serve.py is
    #[arg(long)]
    peer: Option<PathBuf>,
    /// Fails the peers that have not begun after so long, and goes on without them
    #[arg(long)]
    peer_seconds: Option<u64>,
    /// Takes tiny shapes, which tries the peers but measures nothing of use
    #[arg(long, conflicts_with = "json")]
    small: bool,
    /// Also writes the figures to this file
    #[arg(long)]
    json: Option<PathBuf>,
    /// Writes that file anew after each case, for a run that may be cut short
    #[arg(long, requires = "json")]
    as_they_come: bool,
    #[command(flatten)]
    pick: Pick,
}

impl Compare {
    fn without_peer(pick: Pick) -> Self {
        Self {
            python: None,
            peer: None,
            peer_seconds: None,
            small: false,
            json: None,
            as_they_come: false,
            pick,
        }
    }
}

#[derive(Args)]
struct Pick {
    /// A regular expression, sought in names such as "cpu/zip/bf16, weighted @ Qwen3-30B, skewed"
    #[arg(default_value = "")]
    filter: Regex,
    /// Cargo passes it
    #[arg(long, hide = true)]
    bench: bool,
}

impl Pick {
    fn matches(&self, ctx: &Context, name: &str) -> bool {
        self.filter.is_match(&format!("{}/{name}", kind(ctx)))
    }

    fn expect_some(&self, cases: usize) -> Result<()> {
        ensure!(cases > 0, "no benchmark's name matches {:?}", self.filter.as_str());
        Ok(())
    }
}

fn main() -> Result<()> {
    let Cli { command, test, pick } = Cli::parse();
    match command {
        Some(Command::Compare(args)) => compare::run(&devices(Mode::Measure)?, &args),
        Some(Command::Scale(pick)) => scale::run(&devices(Mode::Measure)?, &pick),
        Some(Command::Sweep { winners, pick }) => sweep::run(&pick, winners.as_deref()),
        #[cfg(feature = "criterion")]
        Some(Command::Criterion(args)) => baselines::run(&devices(Mode::Measure)?, args),
        // `cargo test` does not pass `--bench`.
        None if test || !pick.bench => untimed::run(&devices(Mode::Test)?, &pick),
        None => compare::run(&devices(Mode::Measure)?, &Compare::without_peer(pick)),
    }
}

fn devices(mode: Mode) -> Result<Vec<Context>> {
    let mut devices = vec![Context::cpu()];
    match Context::cuda(0) {
        Ok(gpu) if mode == Mode::Measure && gpu.device_name().contains("simulator") => {
            eprintln!("Skipping CUDA: a simulator is never timed. `--test` runs on it untimed.");
        }
        Ok(gpu) => devices.push(gpu),
        Err(error) if error.kind() == ErrorKind::Unavailable => eprintln!("Skipping CUDA: {error}"),
        Err(error) => return Err(error.into()),
    }
    Ok(devices)
}
