//! The ranks of a training job, in a form that a framework's graph can hold.

use std::cell::RefCell;
use std::fmt::{self, Display};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use fragile::Sticky;

use super::registry::Registry;
use crate::comm::{Communicator, Split, ThreadComm, abort_on_error, messages};
use crate::error::ensure;
use crate::{Error, ErrorKind, Result};

/// One rank's place in a job: one expert-parallel group, or several data-parallel replicas of one.
///
/// Clones share it, and may go to any thread. The communicators work only on the thread that gave
/// them, since MPI's and NCCL's must.
#[derive(Clone)]
pub struct Job(Arc<JobState>);

struct JobState {
    rank: usize,
    ranks: usize,
    expert_ranks: usize,
    /// A job of one rank has none, and so works on any thread.
    world: Option<SharedComm>,
    /// This rank's expert-parallel group, unless that is the world.
    expert_group: Option<SharedComm>,
    /// How many forward passes there have been.
    passes: AtomicU64,
    registry: Arc<Mutex<Registry>>,
}

type SharedComm = Sticky<RefCell<Box<dyn Communicator>>>;

fn shared(comm: impl Communicator + 'static) -> SharedComm {
    Sticky::new(RefCell::new(Box::new(comm)))
}

impl Job {
    /// A job of one rank.
    pub fn solo() -> Self {
        Self::of(&ThreadComm::solo(), 1).build()
    }

    /// A job whose ranks are one expert-parallel group.
    pub fn new(world: impl Communicator + 'static) -> Self {
        let state = Self::of(&world, world.ranks());
        JobState { world: Some(shared(world)), ..state }.build()
    }

    /// A job in which each run of `expert_ranks` ranks is an expert-parallel group with a replica of
    /// the model. All ranks call it together.
    pub fn with_replicas(mut world: impl Split + 'static, expert_ranks: usize) -> Result<Self> {
        let sizes = messages::all_gather(&mut world, Ok(expert_ranks))?;
        let ranks = world.ranks();
        ensure!(
            sizes.iter().all(|&size| size == expert_ranks && ranks.is_multiple_of(size)),
            "{ranks} ranks cannot form equal expert-parallel groups of {sizes:?}"
        );
        if expert_ranks == ranks {
            return Ok(Self::new(world));
        }
        let group = world.split(world.rank() / expert_ranks, world.rank())?;
        let state = Self::of(&world, expert_ranks);
        Ok(JobState { world: Some(shared(world)), expert_group: Some(shared(group)), ..state }
            .build())
    }

    /// Runs `work` on a thread for each of `ranks` ranks, [with replicas](Self::with_replicas). It
    /// gives the results in the order of the ranks, or the error of the one that failed first.
    pub fn run<R: Send, E: From<Error> + Send>(
        ranks: usize,
        expert_ranks: usize,
        work: impl Fn(Self) -> Result<R, E> + Sync,
    ) -> Result<Vec<R>, E> {
        ThreadComm::run(ranks, |comm| {
            work(Self::with_replicas(std::mem::replace(comm, ThreadComm::solo()), expert_ranks)?)
        })
    }

    fn of(world: &dyn Communicator, expert_ranks: usize) -> JobState {
        JobState {
            rank: world.rank(),
            ranks: world.ranks(),
            expert_ranks,
            world: None,
            expert_group: None,
            passes: 0.into(),
            registry: Registry::new(world.ranks()),
        }
    }

    /// This rank's number in the job.
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// How many ranks the job has.
    pub fn ranks(&self) -> usize {
        self.0.ranks
    }

    /// This rank's number in its expert-parallel group.
    pub fn expert_rank(&self) -> usize {
        self.0.rank % self.0.expert_ranks
    }

    /// How many ranks an expert-parallel group has.
    pub fn expert_ranks(&self) -> usize {
        self.0.expert_ranks
    }

    /// Lends the communicator of all ranks.
    pub fn with_comm<R, E: From<Error>>(
        &self,
        work: impl FnOnce(&mut dyn Communicator) -> Result<R, E>,
    ) -> Result<R, E> {
        lend(self.0.world.as_ref(), work)
    }

    pub(super) fn with_expert_comm<R>(
        &self,
        work: impl FnOnce(&mut dyn Communicator) -> Result<R>,
    ) -> Result<R> {
        lend(self.0.expert_group.as_ref().or(self.0.world.as_ref()), work)
    }

    /// [`abort_on_error`] for all of the job's communicators, which `work` is free to borrow.
    pub fn abort_on_error<R, E: Display + 'static>(
        &self,
        work: impl FnOnce() -> Result<R, E>,
    ) -> Result<R, E> {
        work().inspect_err(|error| {
            for comm in [&self.0.world, &self.0.expert_group].into_iter().flatten() {
                // Where a communicator is out of reach, the others wait for its timeout.
                let cause = Error::new(ErrorKind::Other, error.to_string());
                let _ = lend::<(), _>(Some(comm), |comm| abort_on_error(comm, |_| Err(cause)));
            }
        })
    }

    /// Gives every rank the first error that any has met, such as in opening a checkpoint. All
    /// ranks call it together, and the communicator stays usable.
    pub fn agree<T>(&self, own: Result<T>) -> Result<T> {
        self.with_comm(|comm| messages::agree(comm, own))
    }

    pub(super) fn registry(&self) -> &Mutex<Registry> {
        &self.0.registry
    }

    /// Numbers a forward pass, alike on every rank.
    pub(super) fn next_pass(&self) -> u64 {
        self.0.passes.fetch_add(1, Ordering::Relaxed)
    }
}

impl JobState {
    fn build(self) -> Job {
        Job(Arc::new(self))
    }
}

fn lend<R, E: From<Error>>(
    comm: Option<&SharedComm>,
    work: impl FnOnce(&mut dyn Communicator) -> Result<R, E>,
) -> Result<R, E> {
    let Some(comm) = comm else { return work(&mut ThreadComm::solo()) };
    let refuse = |cause| Error::new(ErrorKind::Argument, format!("the communicator {cause}"));
    fragile::stack_token!(token);
    let comm = comm.try_get(token).map_err(|_| refuse("belongs to the thread that gave it"))?;
    work(&mut **comm.try_borrow_mut().map_err(|_| refuse("is lent already"))?)
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}", self.rank(), self.ranks())
    }
}
