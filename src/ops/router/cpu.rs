//! The same f32 operations in the same order as `cuda/router.cu`.

use rayon::prelude::*;

use super::replay::Recorded;
use super::score::{PackedScoreIndex, Scorer};
use super::{ExpertGroups, Norm, RouterOptions, Score};
use crate::device::cpu;
use crate::ops::slots::Ids;
use crate::{Result, View, ViewMut};

pub(super) fn router(
    logits: View<'_, f32>,
    ids: ViewMut<'_, i32>,
    weights: ViewMut<'_, f32>,
    options: RouterOptions<'_>,
) -> Result<()> {
    let (experts, topk) = (logits.cols(), ids.cols());
    let bias_of = |expert| options.bias.map_or(0.0, |bias| bias.row::<f32>(expert)[0]);
    let bias: Vec<_> = (0..experts).map(bias_of).collect();
    let rows = Scorer::task_tokens(experts);
    let blocks = cpu::row_blocks(ids, rows).zip(cpu::row_blocks(weights, rows));
    blocks.for_each(|((tokens, ids), (_, weights))| {
        let mut scorer = Scorer::new(options.score, experts);
        let mut keys = Vec::new();
        let mut group_scores = Vec::new();
        let outputs = cpu::rows_mut::<i32, _>(ids).zip(cpu::rows_mut::<f32, _>(weights));
        for (token, (ids, weights)) in tokens.zip(outputs) {
            if !options.padding.host_is_live(token) {
                ids.fill(-1);
                weights.fill(0.0);
                continue;
            }
            scorer.load(logits.row(token));
            let biased = scorer.scores.iter().zip(&bias).map(|(score, bias)| score + bias);
            keys.clear();
            keys.extend(biased.enumerate().map(|(expert, key)| PackedScoreIndex::new(key, expert)));
            if let Some(groups) = options.limiting_groups() {
                keep_best_groups(groups, &mut keys, &mut group_scores);
            }
            for (k, key) in PackedScoreIndex::best(&mut keys, topk).iter().enumerate() {
                (ids[k], weights[k]) = (key.index() as i32, scorer.scores[key.index()]);
            }
            scores_to_weights(weights, options);
        }
    });
    Ok(())
}

/// What normalizing divides the scores of a token's slots by.
struct Divisor {
    value: f32,
    /// Whether it is the least allowed, and so does not depend on the scores.
    clamped: bool,
}

impl Divisor {
    fn new(norm: Norm, scores: impl Iterator<Item = f32>) -> Self {
        let sum = sum(scores) + norm.epsilon;
        let clamped = sum < norm.min;
        Self { value: if clamped { norm.min } else { sum }, clamped }
    }
}

fn scores_to_weights(slots: &mut [f32], options: RouterOptions<'_>) {
    let divisor = options.norm.map_or(1.0, |norm| Divisor::new(norm, slots.iter().copied()).value);
    slots.iter_mut().for_each(|slot| *slot = *slot / divisor * options.scale);
}

pub(super) fn replay(
    logits: View<'_, f32>,
    recorded: Recorded<'_>,
    ids: ViewMut<'_, i32>,
    weights: ViewMut<'_, f32>,
    options: RouterOptions<'_>,
) -> Result<()> {
    let rows = Scorer::task_tokens(logits.cols());
    let blocks = cpu::row_blocks(ids, rows).zip(cpu::row_blocks(weights, rows));
    let errors = blocks.map(|((tokens, ids), (_, weights))| {
        let mut scorer = Scorer::new(options.score, logits.cols());
        let mut error = None;
        let outputs = cpu::rows_mut::<i32, _>(ids).zip(cpu::rows_mut::<f32, _>(weights));
        for (token, (ids, weights)) in tokens.zip(outputs) {
            ids.fill(-1);
            weights.fill(0.0);
            if !options.padding.host_is_live(token) {
                continue;
            }
            let Some(row) = recorded.host_row(token, &mut error) else { continue };
            scorer.load(logits.row(token));
            for (k, expert) in recorded.ids.host_experts(row, &mut error).enumerate() {
                let Some(expert) = expert else { continue };
                ids[k] = expert as i32;
                weights[k] = scorer.scores[expert];
            }
            scores_to_weights(weights, options);
            // An empty slot's weight is +0 whatever the divisor and the scale.
            (0..ids.len()).filter(|&k| ids[k] < 0).for_each(|k| weights[k] = 0.0);
        }
        error
    });
    errors.reduce(|| None, Option::or).map_or(Ok(()), Err)
}

/// Removes the keys of all but the best groups. `group_scores` is scratch.
fn keep_best_groups(
    groups: ExpertGroups,
    keys: &mut Vec<PackedScoreIndex>,
    group_scores: &mut Vec<PackedScoreIndex>,
) {
    let size = keys.len() / groups.count;
    group_scores.clear();
    group_scores.extend(keys.chunks_mut(size).enumerate().map(|(group, keys)| {
        PackedScoreIndex::new(
            sum(PackedScoreIndex::best(keys, groups.rated_by).iter().map(|key| key.value())),
            group,
        )
    }));
    for group in PackedScoreIndex::best(group_scores, groups.kept)
        .iter()
        .map(|group_score| group_score.index())
    {
        keys.extend_from_within(group * size..(group + 1) * size);
    }
    keys.drain(..groups.count * size);
}

fn sum(values: impl Iterator<Item = f32>) -> f32 {
    values.fold(0.0, |sum, value| sum + value)
}

/// A slot that names an expert.
struct SelectedExpert {
    expert: usize,
    score: f32,
    dscore: f32,
}

pub(super) fn router_bwd(
    logits: View<'_, f32>,
    ids: Ids<'_>,
    dweights: View<'_, f32>,
    mut dlogits: ViewMut<'_, f32>,
    options: RouterOptions<'_>,
) -> Result<()> {
    let experts = logits.cols();
    let blocks = cpu::row_blocks(dlogits.view_mut(), Scorer::task_tokens(experts));
    let errors = blocks.map(|(tokens, dlogits)| {
        let mut scorer = Scorer::new(options.score, experts);
        let mut selected = Vec::new();
        let mut error = None;
        for (token, dlogits) in tokens.zip(cpu::rows_mut::<f32, _>(dlogits)) {
            dlogits.fill(0.0);
            if !options.padding.host_is_live(token) {
                continue;
            }
            scorer.load(logits.row(token));
            let slots = ids.host_experts(token, &mut error).zip(dweights.row::<f32>(token));
            selected.clear();
            selected.extend(slots.filter_map(|(expert, dweight)| {
                let expert = expert?;
                let dscore = options.scale * dweight;
                Some(SelectedExpert { expert, score: scorer.scores[expert], dscore })
            }));
            if let Some(norm) = options.norm {
                let divisor = Divisor::new(norm, selected.iter().map(|c| c.score));
                let terms = selected.iter().map(|c| c.dscore * (c.score / divisor.value));
                let mean = if divisor.clamped { 0.0 } else { sum(terms) };
                selected.iter_mut().for_each(|c| c.dscore = (c.dscore - mean) / divisor.value);
            }
            if options.score == Score::Softmax {
                let mean = sum(selected.iter().map(|c| c.dscore * c.score));
                dlogits.iter_mut().zip(&scorer.scores).for_each(|(d, p)| *d = (0.0 - mean) * p);
                selected.iter_mut().for_each(|c| c.dscore -= mean);
            }
            for &SelectedExpert { expert, dscore, .. } in &selected {
                dlogits[expert] = dscore * scorer.derivative(expert, logits.row(token)[expert]);
            }
        }
        error
    });
    errors.reduce(|| None, Option::or).map_or(Ok(()), Err)
}
