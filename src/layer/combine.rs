//! The fourth stage: the experts' rows return to their tokens and are added up.

use std::ops::Range;
use std::sync::Arc;

use super::Combine;
use super::all_to_all::{AllToAllSplits, all_to_all, prefix_sums};
use super::dispatch::DispatchState;
use super::subbatch::SubBatch;
use crate::comm::Communicator;
use crate::{Context, Float, Matrix, Result, View, ViewMut, ops};

/// What this rank's experts computed, ready to be [combined](Self::combine).
#[derive(Debug)]
pub struct ExpertOutputs<T> {
    pub(super) state: Arc<DispatchState<T>>,
    rows: CombineRows<T>,
}

#[derive(Debug)]
enum CombineRows<T> {
    /// To be added up here: every row, in the order of the plan.
    Unzipped(Matrix<T>),
    /// Being added up here: each token's f32 sum, in chunks.
    Sums(Vec<Matrix<f32>>),
    /// To be added up on the token's rank: every row, by the token's rank, then by expert, then by token.
    Returning(Matrix<T>),
}

/// Takes the experts' rows as they are computed, into the form that the combine needs.
pub(super) struct CombineBuffer<T> {
    outputs: ExpertOutputs<T>,
    /// For `CombineRows::Returning`: where each rank's rows of each local expert start, rank by rank.
    starts: Vec<usize>,
}

impl<T: Float> CombineBuffer<T> {
    pub fn new(ctx: &Context, state: &Arc<DispatchState<T>>) -> Result<Self> {
        let config = &state.setup.config;
        let tokens = state.plan.tokens();
        let mut return_starts = Vec::new();
        let rows = match (&state.splits, config.combine, config.subbatch_rows) {
            (Some(splits), Combine::Ordered, _) => {
                let local = state.setup.local_experts();
                return_starts = prefix_sums(
                    splits.slots.iter().flat_map(|slots| local.iter().map(|&e| slots[e])),
                );
                CombineRows::Returning(Matrix::scratch(
                    ctx,
                    [state.host_counts()?.counts.iter().sum(), config.hidden],
                )?)
            }
            (_, _, Some(chunk_rows)) => {
                let zeros = |first: usize| {
                    let mut chunk =
                        Matrix::scratch(ctx, [chunk_rows.min(tokens - first), config.hidden])?;
                    ctx.fill(&mut chunk, 0).map(|()| chunk)
                };
                CombineRows::Sums(
                    (0..tokens).step_by(chunk_rows).map(zeros).collect::<Result<_>>()?,
                )
            }
            (_, _, None) => CombineRows::Unzipped(Matrix::scratch(ctx, [0, config.hidden])?),
        };
        Ok(Self { outputs: ExpertOutputs { state: state.clone(), rows }, starts: return_starts })
    }

    /// Takes one batch's rows. Batches come in order.
    pub fn take(&mut self, ctx: &Context, subbatch: &SubBatch, y: Matrix<T>) -> Result<()> {
        if let CombineRows::Unzipped(rows) = &mut self.outputs.rows {
            *rows = y;
            return Ok(());
        }
        let state = self.outputs.state.clone();
        subbatch.host_groups(&state)?.iter().try_for_each(|group| {
            let y = y.view().slice_rows(group.rows.clone())?;
            self.take_group(ctx, y, group.expert, subbatch.first)
        })
    }

    /// Takes the rows of a local expert from its row `first` on. Experts come in ascending order.
    fn take_group(
        &mut self,
        ctx: &Context,
        y: View<'_, T>,
        expert: usize,
        first: usize,
    ) -> Result<()> {
        let state = &self.outputs.state;
        let piece = first..first + y.rows();
        match &mut self.outputs.rows {
            CombineRows::Sums(sums) => ops::tokens_zip_unique_add_subbatch(
                ctx,
                sums,
                state.plan.expert_rows(expert, piece)?,
                y,
            ),
            CombineRows::Returning(returning) => {
                // An expert's rows are those of rank 0's tokens, then of rank 1's, and so on.
                let mut run = 0..0;
                for bounds in self.starts.windows(2).skip(expert).step_by(state.plan.experts()) {
                    run = run.end..run.end + bounds[1] - bounds[0];
                    let both = run.start.max(piece.start)..run.end.min(piece.end);
                    if !both.is_empty() {
                        let from = both.start - piece.start;
                        let to = bounds[0] + both.start - run.start;
                        copy_rows(ctx, y, from..from + both.len(), returning, to)?;
                    }
                }
                Ok(())
            }
            CombineRows::Unzipped(_) => unreachable!("without sub-batches, all rows come at once"),
        }
    }

    pub fn finish(self) -> ExpertOutputs<T> {
        self.outputs
    }
}

fn copy_rows<T: Float>(
    ctx: &Context,
    from: View<'_, T>,
    rows: Range<usize>,
    to: &mut Matrix<T>,
    at: usize,
) -> Result<()> {
    ctx.copy(from.slice_rows(rows.clone())?, to.view_mut().slice_rows(at..at + rows.len())?)
}

impl<T: Float> ExpertOutputs<T> {
    /// Writes the sum over each of this rank's tokens' experts to `out` `[T, H]`, as the layer's
    /// [`Combine`] says. All ranks call it together. On an error it
    /// [aborts](Communicator::abort) the communicator.
    #[doc(alias("token_unpermutation", "unpermute"))]
    pub fn combine<'a>(
        self,
        ctx: &Context,
        comm: &mut dyn Communicator,
        out: impl Into<ViewMut<'a, T>>,
    ) -> Result<()> {
        let out = out.into();
        let Self { state, rows } = self;
        let hidden = state.setup.config.hidden;
        state.setup.collective(comm, |comm| {
            ctx.op("combine")?.expect("out", out.view(), [state.local_tokens, hidden])?;
            let sum_here = |rows: CombineRows<T>, out: ViewMut<'_, T>| match rows {
                CombineRows::Sums(sums) => ops::merge_subbatch_cast(ctx, &sums, out),
                CombineRows::Unzipped(y) => ops::zip(ctx, &y, &state.plan, out, Default::default()),
                CombineRows::Returning(_) => {
                    unreachable!("these rows are added up on the token's rank")
                }
            };
            match (&state.splits, rows) {
                (None, rows) => sum_here(rows, out),
                (Some(splits), CombineRows::Returning(rows)) => {
                    let returned = return_rows(ctx, comm, &state, splits, rows)?;
                    ops::zip(ctx, &returned, &splits.by_expert, out, Default::default())
                }
                (Some(splits), rows) => {
                    let mut sums = Matrix::scratch(ctx, [state.plan.tokens(), hidden])?;
                    sum_here(rows, sums.view_mut())?;
                    splits.return_sums(ctx, comm, sums.view(), out)
                }
            }
        })
    }
}

/// Sends every row to its token's rank. Gives this rank's, by global expert and then by token.
fn return_rows<T: Float>(
    ctx: &Context,
    comm: &mut dyn Communicator,
    state: &DispatchState<T>,
    splits: &AllToAllSplits,
    rows: Matrix<T>,
) -> Result<Matrix<T>> {
    let setup = &state.setup;
    let map = &state.setup.config.experts;
    let ranks = 0..map.ranks();
    let rows_out: Vec<_> =
        ranks.clone().map(|rank| splits.rows_from(rank, setup.local_experts())).collect();
    let rows_in: Vec<_> =
        ranks.clone().map(|rank| splits.rows_from(setup.rank, map.experts_of(rank))).collect();
    let mut by_rank = Matrix::scratch(ctx, [rows_in.iter().sum(), rows.cols()])?;
    all_to_all(ctx, comm, rows.view(), &rows_out, by_rank.view_mut(), &rows_in)?;
    drop(rows);
    if map.table().is_sorted() {
        return Ok(by_rank);
    }

    let counts = &splits.slots[setup.rank];
    let offsets = prefix_sums(counts.iter().copied());
    let mut next = 0;
    let mut by_expert = Matrix::scratch(ctx, by_rank.shape())?;
    for &expert in ranks.flat_map(|rank| map.experts_of(rank)) {
        copy_rows(
            ctx,
            by_rank.view(),
            next..next + counts[expert],
            &mut by_expert,
            offsets[expert],
        )?;
        next += counts[expert];
    }
    Ok(by_expert)
}
