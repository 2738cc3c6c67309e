//! The same f32 operations in the same order as `cuda/loss.cu`.

use rayon::prelude::*;

use super::Loss;
use super::cuda::PARTIALS;
use crate::device::cpu;
use crate::ops::router::score::{LANES, Scorer, TINY_SUM, warp_sum};
use crate::{Result, ViewMut};

pub(super) fn forward(loss: Loss<'_>, mut out: ViewMut<'_, f32>) -> Result<()> {
    let factors = sequence_factors(loss);
    let task_partials = Scorer::task_tokens(loss.logits.cols()).div_ceil(loss.tokens_per_partial());
    let partials: Vec<f32> = (cpu::ranges(loss.tokens(), loss.tokens_per_partial())
        .with_min_len(task_partials))
    .map_init(
        || TokenLoss::new(loss, &factors),
        |token_loss, tokens| {
            let live = tokens.filter(|&token| loss.padding.host_is_live(token));
            live.fold(0.0, |sum, token| sum + token_loss.value(token))
        },
    )
    .collect();
    let sums: Vec<f32> = partials.chunks(PARTIALS / LANES).map(warp_sum).collect();
    out.row_mut(0)[0] = warp_sum(&sums);
    Ok(())
}

pub(super) fn backward(loss: Loss<'_>, dlogits: ViewMut<'_, f32>) -> Result<()> {
    let factors = sequence_factors(loss);
    let blocks = cpu::row_blocks(dlogits, Scorer::task_tokens(loss.logits.cols()));
    blocks.for_each(|(tokens, dlogits)| {
        let mut token_loss = TokenLoss::new(loss, &factors);
        (tokens.zip(cpu::rows_mut(dlogits)))
            .filter(|(token, _)| loss.padding.host_is_live(*token))
            .for_each(|(token, dlogits)| token_loss.add_gradient(token, dlogits));
    });
    Ok(())
}

/// What the terms of each sequence are multiplied by.
fn sequence_factors(loss: Loss<'_>) -> Vec<f32> {
    let live: Vec<usize> = (cpu::ranges(loss.tokens(), loss.sequence_len()))
        .map(|sequence| loss.padding.host_count_live(sequence))
        .collect();
    let sequences = live.iter().filter(|&&tokens| tokens > 0).count() as f32;
    let divisor =
        |tokens: f32| if loss.counts.is_some() { tokens * tokens * sequences } else { tokens };
    live.iter().map(|&tokens| loss.scale / divisor(tokens as f32)).collect()
}

/// Works out the terms of one token after another.
struct TokenLoss<'a> {
    loss: Loss<'a>,
    factors: &'a [f32],
    scorer: Scorer,
    /// The sequence of the latest token, and its counts.
    sequence: Option<usize>,
    counts: Vec<f32>,
    weighted_counts: Vec<f32>,
}

impl<'a> TokenLoss<'a> {
    fn new(loss: Loss<'a>, factors: &'a [f32]) -> Self {
        let scorer = Scorer::new(loss.score, loss.logits.cols());
        Self {
            loss,
            factors,
            scorer,
            sequence: None,
            counts: Vec::new(),
            weighted_counts: Vec::new(),
        }
    }

    /// Loads a token's scores and counts, and gives its factor.
    fn load(&mut self, token: usize) -> f32 {
        let sequence = token / self.loss.sequence_len();
        self.scorer.load(self.loss.logits.row(token));
        if let Some(counts) = self.loss.counts.filter(|_| self.sequence != Some(sequence)) {
            let experts = 0..self.loss.logits.cols();
            self.counts =
                experts.map(|expert| counts.host_count(sequence, expert) as f32).collect();
            self.sequence = Some(sequence);
        }
        self.factors[sequence]
    }

    /// The mean of the counts under the scores, and the sum that it is divided by.
    fn mean_count(&mut self) -> (f32, f32) {
        self.weighted_counts.clear();
        self.weighted_counts
            .extend(self.counts.iter().zip(&self.scorer.scores).map(|(n, p)| n * p));
        let divisor = warp_sum(&self.scorer.scores) + TINY_SUM;
        (warp_sum(&self.weighted_counts) / divisor, divisor)
    }

    fn value(&mut self, token: usize) -> f32 {
        let factor = self.load(token);
        if self.loss.counts.is_some() {
            return factor * self.mean_count().0;
        }
        let log_sum = self.scorer.log_sum_exp();
        factor * (log_sum * log_sum)
    }

    fn add_gradient(&mut self, token: usize, dlogits: &mut [f32]) {
        let factor = self.load(token);
        if self.loss.counts.is_some() {
            let (mean, divisor) = self.mean_count();
            let factor = factor / divisor;
            let logits = self.loss.logits.row(token);
            for (e, dlogit) in dlogits.iter_mut().enumerate() {
                *dlogit += factor * self.scorer.derivative(e, logits[e]) * (self.counts[e] - mean);
            }
        } else {
            let factor = factor * (2.0 * self.scorer.log_sum_exp()) / self.scorer.sum_exp;
            dlogits
                .iter_mut()
                .zip(&self.scorer.exps)
                .for_each(|(d, exponential)| *d += factor * exponential);
        }
    }
}
