//! Saving and loading a `VarMap` and its optimizer.

use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, Ordering};

use anyhow::ensure;
use candle_core::{CpuStorage, DType, Device, Var};
use candle_nn::{Optimizer, VarMap};
use fused_moe::candle_0_11::{AdamW, Ranks, State, var_builder};
use fused_moe::checkpoint::{Checkpoint, ConvertOptions, Format, LoadOptions, convert};
use fused_moe::comm::{Communicator, ThreadComm};
use fused_moe::optim::{Parameter, StatePlacement, shard_optimizer};
use fused_moe::shard::Share;
use fused_moe::{Context, Error, ErrorKind, View, ViewMut};

use crate::common::{Outcome, tests};
use crate::optim::{params, store};
use crate::tensors::{CPU, expect_error, noise, replace_storage, values, variable};

tests! {
    every_candle_device: resumes_bit_for_bit, a_misfit_changes_nothing, builds_frozen_tensors;
    cpu: the_sharded_optimizer_reads_the_same_keys;
    no_device: holds_thousands_of_variables, a_broken_variable_changes_no_other, half_a_step_is_refused,
        a_tied_head_moves_with_its_embedding;
}

struct Job {
    map: VarMap,
    vars: [Var; 2],
    optimizer: AdamW,
}

impl Job {
    fn new(seed: u64, device: &Device) -> Outcome<Self> {
        let up = variable(&noise(seed, (2, 3, 4))?, DType::BF16, device)?;
        let norm = variable(&noise(seed + 1, 5)?, DType::F32, device)?;
        let (map, named) = (VarMap::new(), [("up", &up), ("up_tied", &up), ("norm", &norm)]);
        map.data().lock().unwrap().extend(named.map(|(name, var)| (name.to_owned(), var.clone())));
        Ok(Self { optimizer: AdamW::new(map.all_vars(), params())?, map, vars: [up, norm] })
    }

    fn train(&mut self, steps: std::ops::Range<u64>) -> Outcome {
        for step in steps {
            let gradients = self.vars.iter().map(|var| Ok((var, noise(100 + step, var.shape())?)));
            self.optimizer.step(&store(gradients.collect::<Outcome<Vec<_>>>()?)?)?;
        }
        Ok(())
    }

    fn state(&self) -> State<'_> {
        State::new(&self.map).optimizer(&self.optimizer)
    }
}

fn resumes_bit_for_bit(device: &Device) -> Outcome {
    let (folder, mut first, mut second) =
        (tempfile::tempdir()?, Job::new(1, device)?, Job::new(7, device)?);
    let [half, straight, resumed] =
        ["half", "straight", "resumed"].map(|name| folder.path().join(name));
    first.train(0..3)?;
    first.state().save(&half)?;
    second.state().load(&half)?;
    for (job, end) in [(&mut first, &straight), (&mut second, &resumed)] {
        job.train(3..6)?;
        job.state().save(end)?;
    }
    let [half, straight, resumed] = [half, straight, resumed].map(Checkpoint::open);
    let straight = straight?;
    ensure!(straight.diff(&resumed?)?.is_equal() && !straight.diff(&half?)?.is_equal());
    ensure!(second.optimizer.report()?.steps == 6);
    Ok(())
}

fn a_misfit_changes_nothing(device: &Device) -> Outcome {
    let (folder, saved, job) = (tempfile::tempdir()?, Job::new(1, device)?, Job::new(7, device)?);
    saved.state().save(folder.path())?;
    let before = values(&job.vars[0])?;
    expect_error(State::new(&job.map).load(folder.path()), ErrorKind::Mismatch, &["moment1_0"])?;
    expect_error(
        State::new(&job.map).optimizer(&saved.optimizer).load(folder.path()),
        ErrorKind::Argument,
        &["the map has not"],
    )?;
    ensure!(values(&job.vars[0])? == before);
    expect_error(
        job.state().lend(|_, _, _| Ok(job.optimizer.report()))?,
        ErrorKind::Argument,
        &["lent"],
    )?;

    State::new(&job.map)
        .load_from(&Checkpoint::open(folder.path())?, &LoadOptions::default().subset())?;
    ensure!(values(&job.vars[0])? == values(&saved.vars[0])?);
    Ok(())
}

fn builds_frozen_tensors(device: &Device) -> Outcome {
    let (folder, job) = (tempfile::tempdir()?, Job::new(1, CPU)?);
    State::new(&job.map).save(folder.path())?;
    let builder = var_builder(Checkpoint::open(folder.path())?, DType::F32, device);
    let (up, norm) = (builder.get((2, 3, 4), "up")?, builder.get(5, "norm")?);
    ensure!(!up.track_op() && up.dtype() == DType::F32 && up.device().same_device(device));
    ensure!([values(&up)?, values(&norm)?] == [values(&job.vars[0])?, values(&job.vars[1])?]);
    ensure!(builder.contains_tensor("up") && !builder.contains_tensor("down"));
    expect_error(builder.get((6, 4), "up"), ErrorKind::Argument, &["[2, 3, 4]", "[6, 4]"])
}

fn the_sharded_optimizer_reads_the_same_keys(ctx: &Context) -> Outcome {
    let (folder, mut job, comm) =
        (tempfile::tempdir()?, Job::new(1, CPU)?, &mut ThreadComm::solo());
    job.train(0..2)?;
    job.state().save(folder.path())?;
    let parameters = [
        Parameter::new("up", fused_moe::DType::BF16, Share::whole([2, 3, 4])?),
        Parameter::new("norm", fused_moe::DType::F32, Share::whole([5])?),
    ];
    let mut other =
        shard_optimizer(ctx, comm, &parameters, StatePlacement::Follow, &Default::default())?;
    let mut state = other.state_mut(ctx)?;
    state.tie("up", "up_tied")?;
    Checkpoint::open(folder.path())?.load(ctx, comm, &mut state, &Default::default())?;
    ensure!(other.report(ctx, comm)?.steps == 2);
    ensure!(other.weight(1)?.typed::<f32>()?.to_vec(ctx)? == values(&job.vars[1])?);
    Ok(())
}

/// Their locks nest, far beyond what this thread's stack would hold.
fn holds_thousands_of_variables() -> Outcome {
    let map = VarMap::new();
    for at in 0..5000 {
        map.get(1, &at.to_string(), candle_nn::Init::Const(1.0), DType::F32, CPU)?;
    }
    let count = move || State::new(&map).lend(|_, _, state| Ok(state.shares().len()));
    ensure!(
        std::thread::Builder::new().stack_size(256 << 10).spawn(count)?.join().unwrap()? == 5000
    );
    Ok(())
}

fn a_broken_variable_changes_no_other() -> Outcome {
    let mut job = Job::new(1, CPU)?;
    let before = values(&job.vars[0])?;
    replace_storage(&job.vars[1], CpuStorage::F32(vec![]))?;
    ensure!(job.train(0..1).is_err() && values(&job.vars[0])? == before);
    replace_storage(&job.vars[1], CpuStorage::F32(vec![0.0; 5]))?;
    job.train(0..1)
}

/// Fails the all-to-all at which a countdown ends, and then works on.
struct Flaky(ThreadComm, Arc<AtomicIsize>);

impl Communicator for Flaky {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn ranks(&self) -> usize {
        self.0.ranks()
    }

    fn all_gather(
        &mut self,
        ctx: &Context,
        send: View<'_, u8>,
        recv: ViewMut<'_, u8>,
        rows: &[usize],
    ) -> fused_moe::Result<()> {
        self.0.all_gather(ctx, send, recv, rows)
    }

    fn all_to_all(
        &mut self,
        ctx: &Context,
        send: View<'_, u8>,
        send_rows: &[usize],
        recv: ViewMut<'_, u8>,
        recv_rows: &[usize],
    ) -> fused_moe::Result<()> {
        if self.1.fetch_sub(1, Ordering::Relaxed) == 1 {
            return Err(Error::new(ErrorKind::Comm, "the link is down"));
        }
        self.0.all_to_all(ctx, send, send_rows, recv, recv_rows)
    }

    fn abort(&mut self, _: &Error) {}
}

fn half_a_step_is_refused() -> Outcome {
    let folder = tempfile::tempdir()?;
    ThreadComm::run(2, |comm| {
        let countdown = Arc::new(AtomicIsize::new(0));
        let ranks =
            Ranks::new(Flaky(std::mem::replace(comm, ThreadComm::solo()), countdown.clone()));
        let mut job = Job::new(1, CPU)?;
        job.optimizer = AdamW::on_ranks(&ranks, &job.map, params())?;
        job.train(0..1)?;
        let weights = State::on_ranks(&ranks, &job.map);
        weights.clone().optimizer(&job.optimizer).save(folder.path())?;
        let after_a_step = |job: &mut Job| {
            job.train(1..2)?;
            anyhow::Ok([values(&job.vars[0])?, values(&job.vars[1])?])
        };
        let expected = after_a_step(&mut job)?;

        // A step's first all-to-all has the gradients, and its second the updated weights.
        countdown.store(2, Ordering::Relaxed);
        ensure!(job.train(2..3).is_err());

        // A load that fails, writes nothing or leaves the optimizer out mends nothing.
        let weights = State::on_ranks(&ranks, &job.map);
        let state = weights.clone().optimizer(&job.optimizer);
        let saved = Checkpoint::open(folder.path())?;
        ensure!(state.load(folder.path().join("absent")).is_err());
        state.load_from(&saved, &LoadOptions::default().dry_run())?;
        weights.load_from(&saved, &LoadOptions::default().subset())?;
        for result in [
            state.save(folder.path()).map(drop),
            state.lend(|_, _, _| Ok(())),
            job.optimizer.step(&Default::default()),
        ] {
            expect_error(result, ErrorKind::Argument, &["a step failed halfway"])?;
        }

        State::on_ranks(&ranks, &job.map).optimizer(&job.optimizer).load(folder.path())?;
        ensure!(after_a_step(&mut job)? == expected);
        Ok(())
    })
    .map(drop)
}

fn a_tied_head_moves_with_its_embedding() -> Outcome {
    const NAMES: [&str; 2] = ["model.embed_tokens.weight", "lm_head.weight"];
    let folder = tempfile::tempdir()?;
    let [published, tuned, export] =
        ["published", "tuned", "export"].map(|name| folder.path().join(name));
    let original = noise(1, (4, 3))?;
    std::fs::create_dir(&published)?;
    original.save_safetensors(NAMES[0], published.join("model.safetensors"))?;
    std::fs::write(published.join("config.json"), r#"{"tie_word_embeddings": true}"#)?;

    let map = VarMap::new();
    let tied = Var::zeros((4, 3), DType::F32, CPU)?;
    map.data().lock().unwrap().extend(NAMES.map(|name| (name.to_owned(), tied.clone())));
    State::new(&map).load(&published)?;
    ensure!(values(&tied)? == values(&original)?);

    tied.set(&noise(2, (4, 3))?)?;
    State::new(&map).save(&tuned)?;
    let options = ConvertOptions::default().to(Format::HuggingFace);
    convert(&Checkpoint::open(&tuned)?, &export, &options.base(Checkpoint::open(&published)?))?;
    let exported = var_builder(Checkpoint::open(&export)?, DType::F32, CPU);
    for name in NAMES {
        ensure!(values(&exported.get((4, 3), name)?)? == values(&tied)?);
    }
    Ok(())
}
