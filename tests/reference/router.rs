//! The top-k router of one token and its gradient, in f64.

use fused_moe::ops::Score;

#[derive(Clone, Debug)]
pub struct Router {
    pub score: Score,
    pub topk: usize,
    pub bias: Option<Vec<f32>>,
    /// How many groups there are, how many are kept, and how many keys rate one.
    pub groups: Option<[usize; 3]>,
    pub normalize: bool,
    pub divisor: Divisor,
    pub scale: f32,
}

/// What normalizing makes of the sum of the chosen scores.
#[derive(Clone, Copy, Debug)]
pub enum Divisor {
    Usual,
    Plus(f32),
    AtLeast(f32),
}

pub fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

fn sigmoid(z: f64) -> f64 {
    1.0 / (1.0 + (-z).exp())
}

pub fn scores(score: Score, logits: &[f64]) -> Vec<f64> {
    let top = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = logits.iter().map(|z| (z - top).exp()).sum();
    let of = |&z: &f64| match score {
        Score::Softmax => (z - top).exp() / total,
        Score::Sigmoid => sigmoid(z),
        Score::SqrtSoftplus => (z.max(0.0) + (-z.abs()).exp().ln_1p()).sqrt(),
        _ => panic!("no reference for {score:?}"),
    };
    logits.iter().map(of).collect()
}

/// The gradient by the logits, from that by the scores.
pub fn scores_bwd(score: Score, logits: &[f64], dp: &[f64]) -> Vec<f64> {
    let p = scores(score, logits);
    let mean: f64 = (0..p.len()).map(|e| p[e] * dp[e]).sum();
    let of = |e: usize| match score {
        Score::Softmax => p[e] * (dp[e] - mean),
        _ if dp[e] == 0.0 || p[e] == 0.0 => 0.0,
        Score::Sigmoid => dp[e] * p[e] * (1.0 - p[e]),
        _ => dp[e] * sigmoid(logits[e]) / (2.0 * p[e]),
    };
    (0..p.len()).map(of).collect()
}

/// Sorts by descending key, with NaN as −inf. Of equal keys the lower index comes first.
pub fn best_first(mut indices: Vec<usize>, keys: &[f64]) -> Vec<usize> {
    let key = |i: usize| if keys[i].is_nan() { f64::NEG_INFINITY } else { keys[i] };
    indices.sort_by(|&a, &b| key(b).partial_cmp(&key(a)).unwrap().then(a.cmp(&b)));
    indices
}

impl Router {
    /// A normalised softmax.
    pub fn plain(topk: usize) -> Self {
        Self {
            score: Score::Softmax,
            topk,
            bias: None,
            groups: None,
            normalize: true,
            divisor: Divisor::Usual,
            scale: 1.0,
        }
    }

    /// The experts, best first, and whether f32 must agree: whether every two keys that were
    /// compared are equal or apart by far more than their rounding.
    pub fn choose(&self, logits: &[f64]) -> (Vec<i64>, bool) {
        let bias = self.bias.as_deref().map_or(vec![0.0; logits.len()], widen);
        let keys: Vec<f64> =
            scores(self.score, logits).iter().zip(&bias).map(|(p, b)| p + b).collect();
        let largest_bias = bias.iter().fold(0.0, |largest, b| b.abs().max(largest));
        let close = |a: f64, b: f64| a != b && (a - b).abs() < 4e-6 * (a.abs() + largest_bias);

        let mut eligible: Vec<usize> = (0..keys.len()).collect();
        let mut clear = true;
        if let Some([count, kept, rated_by]) = self.groups {
            let members: Vec<_> = eligible.chunks(keys.len() / count).map(Vec::from).collect();
            let rate = |group: &Vec<usize>| {
                let best = best_first(group.clone(), &keys);
                best[..rated_by].iter().map(|&e| keys[e].max(f64::NEG_INFINITY)).sum::<f64>()
            };
            let ratings: Vec<f64> = members.iter().map(rate).collect();
            let order = best_first((0..count).collect(), &ratings);
            let mean = |place: usize| ratings[order[place]] / rated_by as f64;
            clear = kept == count || !close(mean(kept - 1), mean(kept));
            eligible = order[..kept].iter().flat_map(|&group| members[group].clone()).collect();
        }
        let order = best_first(eligible, &keys);
        clear &= !order.windows(2).take(self.topk).any(|two| close(keys[two[0]], keys[two[1]]));
        (order[..self.topk].iter().map(|&e| e as i64).collect(), clear)
    }

    /// The score of each slot, and what it is divided by.
    fn chosen(&self, logits: &[f64], ids: &[i64]) -> (Vec<f64>, f64) {
        let p = scores(self.score, logits);
        let chosen: Vec<f64> =
            ids.iter().map(|&e| if e < 0 { 0.0 } else { p[e as usize] }).collect();
        let sum: f64 = chosen.iter().sum();
        let divisor = match self.divisor {
            _ if !self.normalize => 1.0,
            Divisor::Usual => sum + 1e-20,
            Divisor::Plus(epsilon) => sum + f64::from(epsilon),
            Divisor::AtLeast(min) if sum < f64::from(min) => min.into(),
            Divisor::AtLeast(_) => sum,
        };
        (chosen, divisor)
    }

    pub fn weights(&self, logits: &[f64], ids: &[i64]) -> Vec<f64> {
        let (chosen, divisor) = self.chosen(logits, ids);
        chosen.iter().map(|p| f64::from(self.scale) * p / divisor).collect()
    }

    pub fn weights_bwd(&self, logits: &[f64], ids: &[i64], dweights: &[f64]) -> Vec<f64> {
        let (chosen, divisor) = self.chosen(logits, ids);
        let slots = || (0..ids.len()).filter(|&k| ids[k] >= 0);
        let mean: f64 = slots().map(|k| dweights[k] * chosen[k] / divisor).sum();
        let is_constant = !self.normalize
            || matches!(self.divisor, Divisor::AtLeast(_)) && divisor > chosen.iter().sum();
        let mut dp = vec![0.0; logits.len()];
        for k in slots() {
            let dweight = if is_constant { dweights[k] } else { dweights[k] - mean };
            dp[ids[k] as usize] = f64::from(self.scale) * dweight / divisor;
        }
        scores_bwd(self.score, logits, &dp)
    }
}
