//! Starts the ranks, as threads or as the processes of `mpirun`.

use std::fs;
use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use fused_moe::checkpoint::{Checkpoint, Series};
use fused_moe::comm::{Split, ThreadComm};
use fused_moe::{Context, F8E4M3, bf16};

use super::args::{Args, Device, PrecisionArg};
use super::progress::say;
use super::ranks::Ranks;
use super::text::Text;
use super::trainer::train;

/// The whole story: a run that stops and moves to other ranks ends like one that does neither.
pub fn tour(args: Args) -> Result<()> {
    if under_mpirun() {
        return run(&args);
    }
    let folder = tempfile::tempdir()?;
    let [resumed, straight] = ["resumed", "straight"].map(|name| folder.path().join(name));
    let half = args.steps / 2;
    let last = args.steps;
    for (title, ep, steps, dir) in [
        ("Train on 8 ranks, and stop halfway", 8, half, &resumed),
        ("Resume on 2 ranks", 2, last, &resumed),
        ("Train again on 3 ranks, without stopping", 3, last, &straight),
    ] {
        say(format_args!("== {title}: --ep {ep} --steps {steps} --dir {dir:?}"));
        run(&Args { ep: Some(ep), steps, dir: Some(dir.clone()), ..args.clone() })?;
        say("");
    }

    let open = |dir| Checkpoint::open(Series::new(dir).path(last.into()));
    let resumed = open(resumed)?;
    let straight = open(straight)?;
    if let Some(difference) = resumed.diff(&straight)?.differences().first() {
        bail!("the two runs differ: {difference}");
    }
    let tensors = resumed.tensors().len();
    say(format_args!(
        "== Both runs end with the same bits in all {tensors} tensors of their state"
    ));
    Ok(())
}

pub fn run(args: &Args) -> Result<()> {
    let text = Text::open(args.text.as_deref())?;
    if under_mpirun() {
        return run_process(args, &text);
    }
    let temporary;
    let dir = match &args.dir {
        Some(dir) => dir,
        None => {
            say("without --dir, the checkpoints are deleted at the end");
            temporary = tempfile::tempdir()?;
            temporary.path()
        }
    };
    let ep = args.ep.unwrap_or(1);
    ThreadComm::run(ep * args.dp, |world| run_rank(world, ep, args, dir, &text)).map(drop)
}

fn run_rank(world: &mut impl Split, ep: usize, args: &Args, dir: &Path, text: &Text) -> Result<()> {
    let ctx = match args.device {
        Device::Cpu => Context::cpu(),
        Device::Cuda => Context::cuda_device_count()
            .and_then(|gpus| Context::cuda(world.rank() % gpus.max(1)))
            .context("cannot use CUDA")?,
    };
    // Better to fail now than at the first save.
    ensure!(!dir.is_file(), "--dir {dir:?} is a file");
    fs::create_dir_all(dir).with_context(|| format!("cannot make the folder {dir:?}"))?;
    let train = match args.precision {
        PrecisionArg::F32 => train::<f32>,
        PrecisionArg::Bf16 => train::<bf16>,
        PrecisionArg::Fp8 => train::<F8E4M3>,
    };
    train(&ctx, Ranks::new(world, ep)?, args, dir, text)
}

/// As `MpiComm::launched`, which a build without MPI lacks.
fn under_mpirun() -> bool {
    let marks = ["OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK"];
    marks.iter().any(|name| std::env::var_os(name).is_some())
}

#[cfg(feature = "mpi")]
fn run_process(args: &Args, text: &Text) -> Result<()> {
    use fused_moe::comm::{Communicator, MpiComm};

    use super::parameters::EXPERTS;

    let dir =
        args.dir.as_ref().context("under mpirun, give --dir: a folder that all ranks share")?;
    MpiComm::run(std::time::Duration::from_secs(60), |world| {
        let processes = world.ranks();
        let dp = args.dp;
        let ep = args.ep.unwrap_or((processes / dp).clamp(1, EXPERTS));
        ensure!(
            ep * dp == processes,
            "--ep {ep} times --dp {dp} is not the number of processes, {processes}"
        );
        run_rank(world, ep, args, dir, text)
    })
}

/// Each process would take itself for the whole job, and all would write one folder.
#[cfg(not(feature = "mpi"))]
fn run_process(_: &Args, _: &Text) -> Result<()> {
    bail!("this was started by mpirun, but built without MPI: add `--features mpi`")
}
