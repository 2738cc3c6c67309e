//! How evenly the experts are loaded, over all ranks.

use super::{DynLayer, take_fault};
use crate::comm::all_reduce;
use crate::ops::{self, AuxLossOptions, Scope, Score};
use crate::{Context, Matrix, Result, View, ViewMut};

/// How many tokens chose each expert, on all ranks of a job. [`DynLayer::count_experts`] gives it.
#[derive(Clone, Debug)]
pub struct ExpertLoad {
    counts: Vec<i64>,
    own_slots: i64,
    topk: usize,
}

impl DynLayer {
    /// Counts the `ids` `[T, K]` of any number of micro-batches. All ranks call it together, and it
    /// waits for the device.
    pub fn count_experts(&self, ids: &[View<'_, i32>]) -> Result<ExpertLoad> {
        let Self { ctx, job, config, .. } = self;
        job.abort_on_error(|| {
            let shape = [config.experts.experts(), 1];
            let mut counts = vec![0; shape[0]];
            let mut of_batch = Matrix::<i32>::scratch(ctx, shape)?;
            for &ids in ids {
                take_fault(ctx, ops::count_experts(ctx, ids, &mut of_batch, Scope::Batch))?;
                for (sum, count) in counts.iter_mut().zip(of_batch.to_vec(ctx)?) {
                    *sum += i64::from(count);
                }
            }
            let own_slots = counts.iter().sum();
            if job.ranks() > 1 {
                let counts = ViewMut::new(&mut counts, shape)?;
                job.with_comm(|comm| all_reduce(&Context::cpu(), comm, counts))?;
            }
            Ok(ExpertLoad { counts, own_slots, topk: config.topk })
        })
    }
}

impl ExpertLoad {
    /// `[E]`, for [`ops::aux_loss`] and [`ops::update_bias`].
    pub fn counts(&self) -> &[i64] {
        &self.counts
    }

    /// Makes [`ops::aux_loss`], of this rank's logits and these counts, this rank's part of the loss
    /// of all ranks' tokens. The parts add up to what one rank would compute with all of them.
    pub fn aux_loss_options(&self, score: Score, coefficient: f32) -> AuxLossOptions<'static> {
        // The op divides by the square of this rank's tokens.
        let fraction = self.own_slots as f64 / self.counts.iter().sum::<i64>().max(1) as f64;
        AuxLossOptions::new(score, self.topk, coefficient * fraction.powi(2) as f32)
    }
}
