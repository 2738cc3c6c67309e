//! The grouped GEMMs, for one row or one expert. The order of their sums is open, so those are f64.

use super::layer::Rows;

fn dot(terms: impl Iterator<Item = (f32, f32)>) -> f32 {
    terms.map(|(a, b)| f64::from(a) * f64::from(b)).sum::<f64>() as f32
}

/// `x · weightᵀ` for a weight `[N, K]`.
pub fn forward(x: &[f32], weight: &[Vec<f32>]) -> Vec<f32> {
    (0..weight.len()).map(|n| dot((0..x.len()).map(|k| (x[k], weight[n][k])))).collect()
}

/// `dout · weight`.
pub fn dgrad(dout: &[f32], weight: &[Vec<f32>]) -> Vec<f32> {
    (0..weight[0].len()).map(|k| dot((0..dout.len()).map(|n| (dout[n], weight[n][k])))).collect()
}

/// `doutᵀ · x`, which is `[N, K]`.
pub fn wgrad(dout: &[Vec<f32>], x: &[Vec<f32>], shape: [usize; 2]) -> Rows {
    let sum = |n: usize, k: usize| dot((0..x.len()).map(|r| (dout[r][n], x[r][k])));
    (0..shape[0]).map(|n| (0..shape[1]).map(|k| sum(n, k)).collect()).collect()
}
