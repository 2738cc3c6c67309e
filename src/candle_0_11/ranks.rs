//! The ranks of a job.

use candle_core::{Result, Tensor};

use super::memory::tensor_id;
use super::{borrow_mut, context};
use crate::comm::{Communicator, Split, all_reduce};
use crate::interop::Job;
use crate::shard::Share;

/// One rank's place in a job. The layers, the optimizer and the state share it.
///
/// Each rank has its own tokens, its group's share of the experts, and a copy of every other
/// variable. All ranks make the same calls in the same order, `backward` included. The
/// communicator stays on the thread that made this. `docs/candle.md` has an example.
///
/// - candle leaves out of its graph what is empty or multiplied by a literal 0. So a rank that has
///   no tokens gives [padding](super::MoeLayer::route), and still takes part in the backward pass.
/// - candle gives every GPU the same seed. Call `device.set_seed` with one for each rank before
///   drawing new experts, or all ranks draw the same ones. On the CPU it draws anew each time.
#[derive(Clone, Debug)]
pub struct Ranks {
    pub(super) job: Job,
}

/// For [`Job::rank`], [`Job::expert_rank`] and [`Job::expert_ranks`].
impl std::ops::Deref for Ranks {
    type Target = Job;

    fn deref(&self) -> &Job {
        &self.job
    }
}

impl Ranks {
    /// One expert-parallel group. It takes this rank's communicator, such as an `MpiComm`.
    pub fn new(comm: impl Communicator + 'static) -> Self {
        Self { job: Job::new(comm) }
    }

    /// Data-parallel replicas of the model, each on a run of `expert_ranks` ranks.
    pub fn with_replicas(comm: impl Split + 'static, expert_ranks: usize) -> Result<Self> {
        Ok(Self { job: Job::with_replicas(comm, expert_ranks)? })
    }

    /// A job of one rank.
    pub fn solo() -> Self {
        Self { job: Job::solo() }
    }

    /// Runs `work` on a thread for each of `count` ranks. It gives the results in the order of the
    /// ranks, or the error of the one that failed first.
    pub fn run<R: Send, E: From<crate::Error> + Send>(
        count: usize,
        work: impl Fn(&Self) -> crate::Result<R, E> + Sync,
    ) -> crate::Result<Vec<R>, E> {
        Self::run_with_replicas(count, count, work)
    }

    /// The same [with replicas](Self::with_replicas).
    pub fn run_with_replicas<R: Send, E: From<crate::Error> + Send>(
        count: usize,
        expert_ranks: usize,
        work: impl Fn(&Self) -> crate::Result<R, E> + Sync,
    ) -> crate::Result<Vec<R>, E> {
        Job::run(count, expert_ranks, |job| work(&Self { job }))
    }

    /// How many ranks there are.
    pub fn count(&self) -> usize {
        self.job.ranks()
    }

    /// Lends the communicator of all ranks to the crate's other calls.
    pub fn with_comm<R>(&self, work: impl FnOnce(&mut dyn Communicator) -> Result<R>) -> Result<R> {
        self.job.with_comm(work)
    }

    /// The [all-reduce](all_reduce) of a tensor, such as a loss. It has no gradient.
    pub fn sum(&self, tensor: &Tensor) -> Result<Tensor> {
        self.abort_on_error(|| {
            let ctx = context(tensor.device())?;
            let sum = tensor.detach().force_contiguous()?;
            borrow_mut([&sum], |[sum]| self.with_comm(|comm| Ok(all_reduce(&ctx, comm, sum)?)))?;
            Ok(sum)
        })
    }

    /// Says that a variable is no copy, but this rank's own share of a larger tensor, which only its
    /// replicas hold too. [`MoeLayer::on_ranks`](super::MoeLayer::on_ranks) says so of its experts.
    pub fn set_share(&self, variable: &Tensor, share: Share) -> Result<()> {
        Ok(self.job.set_share(tensor_id(variable), share)?)
    }

    /// Says that every rank has the same variable, such as a low-rank factor that all experts use.
    /// Only those that [experts are made from](super::MoeLayer::with_weights), or that are named as
    /// experts are, need it.
    pub fn set_copy(&self, variable: &Tensor) -> Result<()> {
        Ok(self.job.set_copy(tensor_id(variable))?)
    }
}
