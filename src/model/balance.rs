//! How evenly the experts are loaded, over all ranks.

use crate::comm::{Communicator, abort_on_error, all_reduce};
use crate::error::ensure;
use crate::ops::{self, AuxLossOptions, RouterOptions, Scope, Score};
use crate::{Context, Matrix, Result, View, ViewMut};

/// How many tokens of some batches chose each expert, on all ranks together.
#[derive(Clone, Debug)]
pub struct ExpertLoad {
    counts: Vec<i64>,
    /// Of each of this rank's batches.
    slots: Vec<i64>,
    topk: usize,
}

impl ExpertLoad {
    /// Counts the `ids` `[T, K]` of any number of batches. All ranks call it together, and it waits
    /// for the device.
    pub fn count(
        ctx: &Context,
        comm: &mut dyn Communicator,
        experts: usize,
        ids: &[View<'_, i32>],
    ) -> Result<Self> {
        abort_on_error(comm, |comm| {
            let mut of_batch = Matrix::<i32>::scratch(ctx, [experts, 1])?;
            let mut counts = vec![0; experts];
            let mut slots = Vec::new();
            let topk = ids.first().map_or(0, |ids| ids.cols());
            for &ids in ids {
                ensure!(
                    ids.cols() == topk,
                    "the batches have a top-k of {topk} and of {}",
                    ids.cols()
                );
                ops::count_experts(ctx, ids, &mut of_batch, Scope::Batch)?;
                comm.wait(ctx)?;
                let own = Vec::from_iter(of_batch.to_vec(ctx)?.into_iter().map(i64::from));
                counts.iter_mut().zip(&own).for_each(|(sum, count)| *sum += count);
                slots.push(own.iter().sum());
            }
            if comm.ranks() > 1 {
                all_reduce(&Context::cpu(), comm, ViewMut::new(&mut counts, [experts, 1])?)?;
            }
            Ok(Self { counts, slots, topk })
        })
    }

    /// Counts as transformers' auxiliary loss does: the top `topk` of each token's `logits` `[T, E]`,
    /// whatever the router chose. There is a batch for each layer, with its mask of padding.
    pub fn of_logits(
        ctx: &Context,
        comm: &mut dyn Communicator,
        topk: usize,
        layers: &[(View<'_, f32>, Option<View<'_, u8>>)],
    ) -> Result<Self> {
        abort_on_error(comm, |comm| {
            let experts = layers.first().map_or(0, |(logits, _)| logits.cols());
            ensure!(experts > 0, "the auxiliary loss needs at least one layer");
            let mut all = Vec::new();
            for &(logits, padding) in layers {
                ensure!(
                    logits.cols() == experts,
                    "the layers have {experts} and {} experts",
                    logits.cols()
                );
                let mut ids = Matrix::scratch(ctx, [logits.rows(), topk])?;
                let mut weights = Matrix::scratch(ctx, ids.shape())?;
                let softmax = RouterOptions::softmax();
                let options = padding.map_or(softmax, |mask| softmax.padding(mask));
                ops::router(ctx, logits, &mut ids, &mut weights, options)?;
                all.push(ids);
            }
            Self::count(ctx, comm, experts, &Vec::from_iter(all.iter().map(Matrix::view)))
        })
    }

    /// `[E]`, for [`ops::aux_loss`] and [`ops::update_bias`].
    pub fn counts(&self) -> &[i64] {
        &self.counts
    }

    /// Makes [`ops::aux_loss`], of one batch's logits and these counts, that batch's part of the loss
    /// of all batches on all ranks. The parts add up to the loss of all tokens as one batch.
    pub fn aux_loss_options(
        &self,
        batch: usize,
        score: Score,
        coefficient: f32,
    ) -> AuxLossOptions<'static> {
        // The op divides by the square of the batch's tokens.
        let own = self.slots.get(batch).copied().unwrap_or(0);
        let fraction = own as f64 / self.counts.iter().sum::<i64>().max(1) as f64;
        AuxLossOptions::new(score, self.topk, coefficient * fraction.powi(2) as f32)
    }

    /// The same for the loss that transformers adds with this `router_aux_loss_coef`, from the
    /// counts [of the logits](Self::of_logits). It is K times that of Megatron and DeepSeek.
    pub fn transformers_options(&self, layer: usize, coefficient: f32) -> AuxLossOptions<'static> {
        self.aux_loss_options(layer, Score::Softmax, coefficient * self.topk as f32)
    }
}
