//! How many tokens and rows pass between the ranks for one micro-batch, and in which order.

use super::LayerSetup;
use crate::comm::Communicator;
use crate::ops::{self, Plan, PlanOptions};
use crate::{Context, Element, Error, ErrorKind, Float, Matrix, Result, View, ViewMut};

/// Gives every rank each rank's row of counts, on the host. Waits for the device.
pub(super) fn gather_to_host(
    ctx: &Context,
    comm: &mut dyn Communicator,
    own: View<'_, i32>,
) -> Result<Vec<Vec<usize>>> {
    let ranks = comm.ranks();
    let mut all = Matrix::<i32>::scratch(ctx, [ranks, own.cols()])?;
    comm.all_gather(ctx, own.reinterpret()?, all.view_mut().reinterpret()?, &vec![1; ranks])?;
    comm.wait(ctx)?;
    let count = |&value: &i32| {
        usize::try_from(value)
            .map_err(|_| Error::new(ErrorKind::Comm, format!("a rank sent a count of {value}")))
    };
    ctx.read_counts(all.view(), |all| {
        all.chunks(own.cols()).map(|row| row.iter().map(count).collect()).collect()
    })?
}

/// [`Communicator::all_to_all`] for rows of any type.
pub(super) fn all_to_all<T: Element>(
    ctx: &Context,
    comm: &mut dyn Communicator,
    send: View<'_, T>,
    send_rows: &[usize],
    recv: ViewMut<'_, T>,
    recv_rows: &[usize],
) -> Result<()> {
    comm.all_to_all(ctx, send.reinterpret()?, send_rows, recv.reinterpret()?, recv_rows)
}

/// The running sums of `counts`, from 0 to the total.
pub(super) fn prefix_sums(counts: impl IntoIterator<Item = usize>) -> Vec<usize> {
    let sums = counts.into_iter().scan(0, |sum, count| {
        *sum += count;
        Some(*sum)
    });
    [0].into_iter().chain(sums).collect()
}

#[derive(Debug)]
pub(super) struct AllToAllSplits {
    /// This rank's tokens by the ranks that they go to. A token goes to a rank once.
    pub by_rank: Plan,
    /// This rank's slots by global expert.
    pub by_expert: Plan,
    /// Tokens that go to each rank.
    pub send_rows: Vec<usize>,
    /// Tokens that come from each rank.
    pub recv_rows: Vec<usize>,
    /// For each rank, how many of its tokens chose each global expert.
    pub slots: Vec<Vec<usize>>,
}

impl AllToAllSplits {
    /// Sorts this rank's tokens and learns what all ranks send. Waits for the device, once.
    pub fn new(
        ctx: &Context,
        comm: &mut dyn Communicator,
        setup: &LayerSetup,
        ids: View<'_, i32>,
    ) -> Result<Self> {
        let experts = setup.config.experts.experts();
        let ranks = setup.config.experts.ranks();
        let by_expert = ops::plan(ctx, ids, PlanOptions::new(experts))?;
        let mut rank_ids = Matrix::scratch(ctx, ids.shape())?;
        ops::map_experts(ctx, ids, &setup.expert_rank, &mut rank_ids)?;
        let by_rank = ops::plan(ctx, &rank_ids, PlanOptions::new(ranks))?;

        let mut counts = Matrix::scratch(ctx, [experts + ranks, 1])?;
        ctx.copy(by_expert.counts(), counts.view_mut().slice_rows(..experts)?)?;
        ctx.copy(by_rank.counts(), counts.view_mut().slice_rows(experts..)?)?;
        let mut slots = gather_to_host(ctx, comm, counts.view().reshape([1, experts + ranks])?)?;
        let mut tokens: Vec<_> = slots.iter_mut().map(|counts| counts.split_off(experts)).collect();
        let recv_rows = tokens.iter().map(|sent| sent[setup.rank]).collect();
        Ok(Self { by_rank, by_expert, send_rows: tokens.swap_remove(setup.rank), recv_rows, slots })
    }

    /// Sends a row for each token here back to its rank, which adds up a token's in rank order.
    pub fn return_sums<T: Float>(
        &self,
        ctx: &Context,
        comm: &mut dyn Communicator,
        rows: View<'_, T>,
        out: ViewMut<'_, T>,
    ) -> Result<()> {
        let mut returned = Matrix::scratch(ctx, [self.send_rows.iter().sum(), rows.cols()])?;
        all_to_all(ctx, comm, rows, &self.recv_rows, returned.view_mut(), &self.send_rows)?;
        ops::zip(ctx, &returned, &self.by_rank, out, Default::default())
    }

    /// How many tokens of all ranks chose a global expert.
    pub fn total(&self, expert: usize) -> usize {
        self.slots.iter().map(|slots| slots[expert]).sum()
    }

    /// How many slots of `source`'s tokens name one of these experts.
    pub fn rows_from(&self, source: usize, experts: &[usize]) -> usize {
        experts.iter().map(|&expert| self.slots[source][expert]).sum()
    }
}
