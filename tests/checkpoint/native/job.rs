//! A small job to save, and ways to look at folders.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, ensure};
use fused_moe::checkpoint::{Checkpoint, LoadOptions, LoadReport, SaveOptions, save};
use fused_moe::comm::{Communicator, ThreadComm};
use fused_moe::shard::{Piece, StateDict};
use fused_moe::{Context, Element, Result, View};

use crate::common::Outcome;

pub const MANIFEST: &str = "fused-moe.manifest.json";
pub const EXPERTS: &str = "layers.0.mlp.experts.down_proj";
pub const NORM: &str = "layers.0.norm.weight";

/// One rank's expert, and the norm that all ranks have. Every number tells the step.
pub struct Job {
    step: u64,
    rank: usize,
    ranks: usize,
    pub expert: Vec<u32>,
    pub norm: [u32; 3],
}

impl Job {
    pub fn new(comm: &dyn Communicator, step: u64, width: usize) -> Self {
        let rank = comm.rank();
        let ranks = comm.ranks();
        let expert = Self::experts(step, ranks, width)[rank * width..][..width].to_vec();
        Self { step, rank, ranks, expert, norm: [step as u32; 3] }
    }

    fn experts(step: u64, ranks: usize, width: usize) -> Vec<u32> {
        (0..ranks * width).map(|i| (step as u32) << 24 | i as u32).collect()
    }

    pub fn state(&self) -> Result<StateDict<'_>> {
        let mut state = StateDict::new();
        let width = self.expert.len();
        let piece = Piece::new([self.ranks, 1, width], [self.rank, 0, 0], [1, 1, width])?;
        state.insert(EXPERTS, piece, View::new(&self.expert, [1, width])?)?;
        state.insert(NORM, Piece::whole([3])?, View::new(&self.norm, [1, 3])?)?;
        state.set_value("step", self.step)?;
        state.set_rank_value("seed", self.rank)?;
        Ok(state)
    }

    /// With the attachment `config.json`.
    pub fn save(folder: &Path, step: u64, ranks: usize, width: usize) -> Outcome {
        let options = SaveOptions::default().attach("config.json", "{}");
        let save = |comm: &mut ThreadComm| {
            let job = Self::new(comm, step, width);
            save(&Context::cpu(), comm, &job.state()?, folder, &options)
        };
        Ok(ThreadComm::run(ranks, save).map(drop)?)
    }

    /// The step of the checkpoint in a folder, which must be sound and have all that step's numbers.
    pub fn step_in(folder: &Path) -> Outcome<u64> {
        let checkpoint = Checkpoint::open(folder)?;
        let faults = checkpoint.verify();
        ensure!(faults.is_empty(), "{faults:?}");
        let norm = read::<u32>(&checkpoint, NORM)?;
        let shape = checkpoint.tensor(EXPERTS)?.shape();
        let step = norm[0].into();
        ensure!(
            norm == [norm[0]; 3]
                && read::<u32>(&checkpoint, EXPERTS)? == Self::experts(step, shape[0], shape[2])
        );
        Ok(step)
    }
}

pub fn read<T: Element>(checkpoint: &Checkpoint, key: &str) -> Result<Vec<T>> {
    Ok(bytemuck::pod_collect_to_vec(&checkpoint.read_bytes(key)?))
}

/// A vector as a whole tensor of this shape.
pub fn add<'a, T: Element>(
    state: &mut StateDict<'a>,
    key: &str,
    shape: &[usize],
    data: &'a mut [T],
) -> Result<()> {
    let len = data.len();
    state.insert_mut(key, Piece::whole(shape)?, fused_moe::ViewMut::new(data, [1, len])?)
}

/// Saves on one rank, in a new folder.
pub fn saved(ctx: &Context, state: &StateDict<'_>) -> Outcome<(tempfile::TempDir, Checkpoint)> {
    let folder = tempfile::tempdir()?;
    save(ctx, &mut ThreadComm::solo(), state, &folder, &SaveOptions::default())?;
    let checkpoint = Checkpoint::open(&folder)?;
    Ok((folder, checkpoint))
}

pub fn load(
    ctx: &Context,
    checkpoint: &Checkpoint,
    state: &mut StateDict<'_>,
    options: LoadOptions,
) -> Result<LoadReport> {
    checkpoint.load(ctx, &mut ThreadComm::solo(), state, &options)
}

/// In tensors and in values.
pub fn expect_the_same(a: &Checkpoint, b: &Checkpoint) -> Outcome {
    let found = a.diff(b)?;
    ensure!(found.is_equal() && found.notes().is_empty(), "{a:?} and {b:?}: {found:?}");
    Ok(())
}

/// Every file under a folder, by its relative path.
pub fn contents(folder: &Path) -> Outcome<BTreeMap<PathBuf, Vec<u8>>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(folder)? {
        let (name, path) = entry.map(|entry| (PathBuf::from(entry.file_name()), entry.path()))?;
        if path.is_dir() {
            files.extend(
                contents(&path)?.into_iter().map(|(inner, bytes)| (name.join(inner), bytes)),
            );
        } else {
            files.insert(name, fs::read(path)?);
        }
    }
    Ok(files)
}

/// The first file of a folder whose name has this text.
pub fn file_with(folder: &Path, text: &str) -> Outcome<PathBuf> {
    let name = contents(folder)?.into_keys().find(|name| name.to_string_lossy().contains(text));
    Ok(folder.join(name.with_context(|| format!("no file has {text:?} in its name"))?))
}

pub fn flip(path: &Path, byte: usize, bit: usize) -> Outcome {
    use std::os::unix::fs::FileExt;
    let file = fs::File::options().read(true).write(true).open(path)?;
    let mut value = [0];
    file.read_exact_at(&mut value, byte as u64)?;
    Ok(file.write_all_at(&[value[0] ^ 1 << bit], byte as u64)?)
}

/// Leaves what a save does that is killed just before it commits.
pub fn undo_commit(folder: &Path) -> Outcome {
    let data = file_with(folder, "-rank-")?;
    let name = data.file_name().unwrap().to_str().unwrap();
    let mark = format!("{}-manifest", name.split_once("-rank-").unwrap().0);
    Ok(fs::rename(folder.join(MANIFEST), folder.join(mark))?)
}
