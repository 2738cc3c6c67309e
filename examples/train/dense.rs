//! The parts of the model that are not MoE layers, in f32 on the host: a framework's job in a real
//! trainer. No row of a result depends on the rows around it.

use super::parameters::{EMBEDDED, HIDDEN, VOCABULARY};
use super::text::Token;

/// One token's activations, or their gradient.
pub type Row = [f32; HIDDEN];
pub type Logits = [f32; VOCABULARY];

pub fn add(sum: &mut [f32], term: &[f32]) {
    sum.iter_mut().zip(term).for_each(|(sum, term)| *sum += term);
}

pub fn embed(table: &[f32], tokens: &[Token]) -> Vec<Row> {
    let value = |token: &Token, i| {
        table[usize::from(token.context[i / EMBEDDED]) * EMBEDDED + i % EMBEDDED]
    };
    tokens.iter().map(|token| std::array::from_fn(|i| value(token, i))).collect()
}

pub fn add_embedding_grads(tokens: &[Token], dout: &[Row], dtable: &mut [f32]) {
    let bytes = tokens.iter().flat_map(|token| token.context);
    for (byte, dout) in bytes.zip(dout.as_flattened().chunks(EMBEDDED)) {
        add(&mut dtable[usize::from(byte) * EMBEDDED..], dout);
    }
}

fn inverse_rms(x: &Row) -> f32 {
    (x.iter().map(|x| x * x).sum::<f32>() / HIDDEN as f32 + 1e-6).sqrt().recip()
}

pub fn rms_norm(gain: &[f32], x: &[Row]) -> Vec<Row> {
    let norm = |x: &Row| {
        let scale = inverse_rms(x);
        std::array::from_fn(|i| x[i] * scale * gain[i])
    };
    x.iter().map(norm).collect()
}

/// **Adds** the gradient of the norm's input to `dx`.
pub fn rms_norm_bwd(gain: &[f32], x: &[Row], dout: &[Row], dx: &mut [Row]) {
    for ((x, dout), dx) in x.iter().zip(dout).zip(dx) {
        let scale = inverse_rms(x);
        let along = (0..HIDDEN).map(|i| dout[i] * gain[i] * x[i]).sum::<f32>() / HIDDEN as f32;
        (0..HIDDEN)
            .for_each(|i| dx[i] += scale * (dout[i] * gain[i] - x[i] * scale * scale * along));
    }
}

pub fn add_gain_grads(x: &[Row], dout: &[Row], dgain: &mut [f32]) {
    for (x, dout) in x.iter().zip(dout) {
        let scale = inverse_rms(x);
        (0..HIDDEN).for_each(|i| dgain[i] += dout[i] * x[i] * scale);
    }
}

pub fn head(weight: &[f32], x: &[Row]) -> Vec<Logits> {
    let mut logits = vec![[0.0; VOCABULARY]; x.len()];
    let x = Factor::new(x.as_flattened(), HIDDEN);
    let weight = Factor::new(weight, HIDDEN);
    add_product(x, weight.transpose(), logits.as_flattened_mut());
    logits
}

pub fn head_bwd(weight: &[f32], dlogits: &[Logits]) -> Vec<Row> {
    let mut dx = vec![[0.0; HIDDEN]; dlogits.len()];
    let dlogits = Factor::new(dlogits.as_flattened(), VOCABULARY);
    add_product(dlogits, Factor::new(weight, HIDDEN), dx.as_flattened_mut());
    dx
}

pub fn add_head_grads(x: &[Row], dlogits: &[Logits], dweight: &mut [f32]) {
    let dlogits = Factor::new(dlogits.as_flattened(), VOCABULARY);
    add_product(dlogits.transpose(), Factor::new(x.as_flattened(), HIDDEN), dweight);
}

/// Gives the cross-entropy in nats, and replaces the logits by its gradient times `scale`.
pub fn cross_entropy(logits: &mut Logits, target: u8, scale: f32) -> f32 {
    let largest = logits.iter().copied().fold(f32::MIN, f32::max);
    let target = usize::from(target);
    let behind = largest - logits[target];
    logits.iter_mut().for_each(|logit| *logit = (*logit - largest).exp());
    let sum: f32 = logits.iter().sum();
    logits.iter_mut().for_each(|weight| *weight *= scale / sum);
    logits[target] -= scale;
    sum.ln() + behind
}

/// A matrix whose shape and steps stay within its values.
struct Factor<'a> {
    values: &'a [f32],
    shape: [usize; 2],
    steps: [isize; 2],
}

impl<'a> Factor<'a> {
    fn new(values: &'a [f32], cols: usize) -> Self {
        Self { values, shape: [values.len() / cols, cols], steps: [cols as isize, 1] }
    }

    fn transpose(mut self) -> Self {
        self.shape.reverse();
        self.steps.reverse();
        self
    }
}

/// `out += a · b`.
fn add_product(a: Factor<'_>, b: Factor<'_>, out: &mut [f32]) {
    let [m, k] = a.shape;
    let [rows, n] = b.shape;
    assert!(rows == k && out.len() == m * n);
    let [a_row, a_col] = a.steps;
    let [b_row, b_col] = b.steps;
    let a = a.values.as_ptr();
    let b = b.values.as_ptr();
    let out = out.as_mut_ptr();
    // SAFETY: each factor stays within its values, and `out` is m rows of n, borrowed uniquely.
    unsafe {
        matrixmultiply::sgemm(m, k, n, 1.0, a, a_row, a_col, b, b_row, b_col, 1.0, out, n as _, 1)
    }
}
