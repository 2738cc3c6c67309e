//! The crate's optimizer on blocks.

use super::owned::not_dense;
use super::{BlockTensor, MoeBlock};
use crate::comm::{Communicator, abort_on_error};
use crate::optim::{BorrowingOptimizer, Options, Parameter, Report};
use crate::shard::{Share, StateDict};
use crate::{Context, Float, Matrix, Result};

/// AdamW for the trained tensors of some blocks, which keep their weights. It is the step of
/// [`Optimizer`](crate::optim::Optimizer), under ZeRO stage 2.
///
/// Every call takes the same blocks in the same order. `comm` has all ranks of the job, which may be
/// several replicas of the blocks' expert-parallel group. Gradients are **added** over the ranks.
#[derive(Debug)]
pub struct BlockAdamW {
    optimizer: BorrowingOptimizer,
    /// The key and the share of each trained tensor.
    weights: Vec<(String, Share)>,
}

fn trained<T: Float>(block: &MoeBlock<T>) -> impl Iterator<Item = &BlockTensor> {
    block.spec().tensors.iter().filter(|tensor| tensor.is_trained)
}

impl BlockAdamW {
    /// All ranks call it together.
    pub fn new<T: Float>(
        ctx: &Context,
        comm: &mut dyn Communicator,
        blocks: &[MoeBlock<T>],
        options: &Options,
    ) -> Result<Self> {
        abort_on_error(comm, |comm| {
            let mut parameters = Vec::new();
            let mut views = Vec::new();
            let mut weights = Vec::new();
            for block in blocks {
                for tensor in trained(block) {
                    let view = block.tensor(tensor.role).ok_or_else(|| not_dense(tensor))?;
                    let share = block.share(tensor)?;
                    parameters.push(Parameter::new(&tensor.key, view.dtype(), &share));
                    views.push(view);
                    weights.push((tensor.key.clone(), share));
                }
            }
            Ok(Self {
                optimizer: BorrowingOptimizer::new(ctx, comm, &parameters, &views, options)?,
                weights,
            })
        })
    }

    /// Takes a step with the blocks' gradients, and leaves those as zeros. All ranks call it together.
    pub fn step<T: Float>(
        &mut self,
        ctx: &Context,
        comm: &mut dyn Communicator,
        blocks: &mut [MoeBlock<T>],
        learning_rate: f32,
    ) -> Result<()> {
        abort_on_error(comm, |comm| {
            let mut weights = Vec::new();
            let mut gradients = Vec::new();
            for MoeBlock { block, dense, is_stale, gradients: sums, .. } in &mut *blocks {
                *is_stale = true;
                let sums = &*sums;
                let mut views = dense.map_mut(Matrix::view_mut);
                for tensor in block.spec.tensors.iter().filter(|tensor| tensor.is_trained) {
                    weights.push(views.take(tensor.role).ok_or_else(|| not_dense(tensor))?);
                    gradients.push(sums.get(tensor.role).map(|sum| sum.view().erase()));
                }
            }
            self.optimizer.step(ctx, comm, &mut weights, &gradients, learning_rate)?;
            blocks.iter_mut().try_for_each(|block| block.zero_gradients(ctx))
        })
    }

    /// Waits for the device, and tells how the latest step went.
    pub fn report(&self, ctx: &Context, comm: &mut dyn Communicator) -> Result<Report> {
        self.optimizer.core.report(ctx, comm)
    }

    /// All that a run needs to resume, on any number of ranks: the blocks' [state](MoeBlock::state)
    /// and this optimizer's.
    pub fn state<'a, T: Float>(
        &'a self,
        ctx: &Context,
        blocks: &'a [MoeBlock<T>],
    ) -> Result<StateDict<'a>> {
        self.optimizer.expect_intact()?;
        let mut state = MoeBlock::state(blocks)?;
        // SAFETY: the entries are only for reading.
        state.entries.extend(unsafe { self.optimizer.state(ctx, &self.weights, false) }?.entries);
        Ok(state)
    }

    /// The same, to be loaded.
    pub fn state_mut<'a, T: Float>(
        &'a mut self,
        ctx: &Context,
        blocks: &'a mut [MoeBlock<T>],
    ) -> Result<StateDict<'a>> {
        self.optimizer.set_loaded();
        let mut state = MoeBlock::state_mut(blocks)?;
        // SAFETY: this value is borrowed uniquely for as long as the result.
        state.entries.extend(unsafe { self.optimizer.state(ctx, &self.weights, true) }?.entries);
        Ok(state)
    }
}
