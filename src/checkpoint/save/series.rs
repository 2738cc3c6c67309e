//! The checkpoints of one run.

use std::cell::Cell;
use std::fs;
use std::path::PathBuf;

use super::blocking::save;
use super::commit::{SaveOptions, SaveReport};
use super::draft::{make_folder, sync_folder};
use super::lock::Lock;
use super::pruning::Pruning;
use super::{PendingSave, save_async};
use crate::checkpoint::error::OnPath;
use crate::checkpoint::formats::native::{REWOUND, RunFolder, StepFolder, StepStatus, step_folder};
use crate::checkpoint::{Checkpoint, files};
use crate::comm::Communicator;
use crate::comm::messages::agree;
use crate::error::ensure;
use crate::shard::StateDict;
use crate::{Context, Result};

/// A folder with a checkpoint in `step-N` for each step that was saved.
///
/// The latest is the highest step whose save has finished. It is found by looking, so there is no
/// pointer that could be moved too early. Every rank keeps a `Series` and makes the same calls.
///
/// Steps only go up, unless the run is [rewound](Self::rewind). From its first save or rewind until
/// it is dropped, rank 0's `Series` holds a lock that keeps other jobs from saving to the run.
/// Reading needs no lock.
#[doc(alias("CheckpointManager"))]
#[derive(Debug)]
pub struct Series {
    folder: PathBuf,
    keep: Option<usize>,
    options: SaveOptions,
    /// The step that this job last saved or that `latest` gave it, or 0 for none.
    known: Cell<Option<u64>>,
    pending: Option<PendingSave>,
    /// After `pending`, so that it is dropped once that save has ended.
    lock: Option<Lock>,
}

impl Series {
    /// The folder need not exist yet.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self {
            folder: folder.into(),
            keep: None,
            options: SaveOptions::default(),
            known: Cell::new(None),
            pending: None,
            lock: None,
        }
    }

    /// Once a step is safely saved, deletes earlier ones so that `count` sound ones are left with
    /// it, or at least that one. A damaged step does not count, and gets a
    /// [warning](SaveReport::warnings). Files of others are never deleted.
    #[doc(alias("save_total_limit", "keep_latest_k"))]
    #[must_use]
    pub fn keep_last(self, count: usize) -> Self {
        Self { keep: Some(count), ..self }
    }

    /// The options of each save.
    #[must_use]
    pub fn with_options(self, options: SaveOptions) -> Self {
        Self { options, ..self }
    }

    /// Where a step is saved.
    pub fn path(&self, step: u64) -> PathBuf {
        step_folder(&self.folder, step)
    }

    /// The steps whose saves have finished, ascending.
    pub fn steps(&self) -> Result<Vec<u64>> {
        Ok(RunFolder::list(&self.folder)?.finished().collect())
    }

    /// Opens the highest of the [`steps`](Self::steps). It passes over saves that did not finish,
    /// and gives `None` only if there is nothing to resume from.
    ///
    /// It fails rather than go back or start afresh unasked: if that step is damaged, if a later
    /// one has lost its manifest, has another format or spelling, or lies behind a link to nothing,
    /// or if the folder is itself a checkpoint.
    #[doc(alias("resume", "latest_checkpointed_iteration"))]
    pub fn latest(&self) -> Result<Option<(u64, Checkpoint)>> {
        let run = RunFolder::list(&self.folder)?;
        run.expect_no_checkpoint()?;
        let latest = run.open_latest()?;
        let step = latest.as_ref().map_or(0, |(step, _)| *step);
        // A save in the background may not have finished yet.
        self.known.set(self.known.get().max(Some(step)));
        Ok(latest.map(|(step, catalog)| (step, Checkpoint::new(self.path(step), catalog))))
    }

    /// Goes back: sets aside every step after `step`, or with `None` all of them. Every rank calls
    /// it, before [`latest`](Self::latest).
    ///
    /// Nothing is deleted. `step-300` becomes `rewound-1-step-300`, with a new number for each
    /// rewind, and is no longer part of the run. It is an error if no step would be left, but for
    /// `None`.
    pub fn rewind(
        &mut self,
        comm: &mut dyn Communicator,
        step: impl Into<Option<u64>>,
    ) -> Result<()> {
        self.wait(comm)?;
        let own = if comm.rank() == 0 { self.set_aside(step.into()) } else { Ok(()) };
        agree(comm, own)
    }

    /// [Waits](Self::wait) for the save before, then does a [`save`].
    ///
    /// It is an error if the run has reached `step` already, if another job holds its lock, or if
    /// another job has saved to it since this one did, or asked for the [`latest`](Self::latest).
    pub fn save(
        &mut self,
        ctx: &Context,
        comm: &mut dyn Communicator,
        state: &StateDict<'_>,
        step: u64,
    ) -> Result<SaveReport> {
        self.wait(comm)?;
        let options = self.begin(comm, step)?;
        save(ctx, comm, state, self.path(step), &options)
    }

    /// Like [`save`](Self::save), but begins a [`save_async`], and gives what
    /// [waiting](Self::wait) for the save before gave. If that save failed, this one is not begun.
    pub fn save_async(
        &mut self,
        ctx: &Context,
        comm: &mut dyn Communicator,
        state: &StateDict<'_>,
        step: u64,
    ) -> Result<Option<SaveReport>> {
        let earlier = self.wait(comm)?;
        let options = self.begin(comm, step)?;
        self.pending = Some(save_async(ctx, comm, state, self.path(step), &options)?);
        Ok(earlier)
    }

    /// Waits for the save in the background, if there is one. Call it before the job ends.
    pub fn wait(&mut self, comm: &mut dyn Communicator) -> Result<Option<SaveReport>> {
        self.pending.take().map(|pending| pending.wait(comm)).transpose()
    }

    /// Gives the options for a step that may be saved.
    fn begin(&mut self, comm: &mut dyn Communicator, step: u64) -> Result<SaveOptions> {
        let own = if comm.rank() == 0 { self.claim(step) } else { Ok(()) };
        agree(comm, own)?;
        let folder = std::path::absolute(&self.folder).ok();
        let pruning = folder.zip(self.keep).map(|(folder, keep)| Pruning { folder, step, keep });
        Ok(SaveOptions { pruning, ..self.options.clone() })
    }

    fn new_lock(&self) -> Result<Lock> {
        let folder = std::path::absolute(&self.folder).on("write in", &self.folder)?;
        make_folder(&folder, &mut Vec::new())?;
        Lock::on_run(&folder)
    }

    /// A job that is refused its first save keeps no lock.
    fn claim(&mut self, step: u64) -> Result<()> {
        let lock = self.lock.is_none().then(|| self.new_lock()).transpose()?;
        let run = RunFolder::list(&self.folder)?;
        run.expect_no_checkpoint()?;
        let folder = &self.folder;
        let is_in_the_way = |other: &&StepFolder| match other.status {
            StepStatus::Finished | StepStatus::Lost => other.number >= step,
            StepStatus::Stray => other.number >= step && other.path != self.path(step),
            StepStatus::Unfinished | StepStatus::Export => false,
        };
        let last = run.steps.iter().rfind(is_in_the_way);
        ensure!(
            last.is_none(),
            "cannot save step {step}, as the run has reached {:?}: to go back, call \
             `Series::rewind`, which sets the later steps aside",
            last.map_or(folder, |last| &last.path)
        );
        // This also shows up another job where the file system has no locks.
        let latest = run.finished().next_back().unwrap_or(0);
        ensure!(
            self.known.get().is_none_or(|known| latest <= known),
            "another job has saved step {latest} to {folder:?} since this one looked: resume \
             from `Series::latest` again, or set that job's steps aside with `Series::rewind`"
        );
        self.known.set(Some(step));
        self.lock = self.lock.take().or(lock);
        Ok(())
    }

    /// The highest goes first, so that a crash leaves a run that has gone part of the way back.
    fn set_aside(&mut self, kept: Option<u64>) -> Result<()> {
        if self.lock.is_none() {
            self.lock = Some(self.new_lock()?);
        }
        let folder = &self.folder;
        let names = files::list(folder)?;
        let prefix = (1..)
            .map(|number| format!("{REWOUND}{number}-"))
            .find(|prefix| !names.iter().any(|name| name.starts_with(prefix)))
            .expect("only so many names are taken");
        let run = RunFolder::list(folder)?;
        if let Some(kept) = kept {
            let first = run.finished().next();
            ensure!(
                first.is_some_and(|first| first <= kept),
                "cannot go back to step {kept}, as the earliest finished step in {folder:?} is {}: \
                 to start afresh, rewind to `None`",
                first.map_or("none".into(), |first| first.to_string())
            );
        }
        let is_later = |step: &&StepFolder| match step.status {
            StepStatus::Export => kept.is_none(),
            _ => Some(step.number) > kept,
        };
        for StepFolder { path, .. } in run.steps.iter().rev().filter(is_later) {
            let name = path.file_name().unwrap_or_default().display();
            fs::rename(path, folder.join(format!("{prefix}{name}"))).on("set aside", path)?;
            sync_folder(folder)?;
        }
        self.known.set(Some(kept.unwrap_or(0)));
        Ok(())
    }
}
