//! The gradients around the experts' biases, in f64. Row r has the values `dout[r]`, and belongs to
//! group `row_group[r]`, if to any.

pub fn add_bias_grad(
    dout: &[Vec<f64>],
    row_group: &[Option<usize>],
    weights: &[f64],
    dbias: &mut [Vec<f64>],
) {
    for r in 0..row_group.len() {
        let Some(e) = row_group[r] else { continue };
        for n in 0..dbias[e].len() {
            dbias[e][n] += dout[r][n] * weights[r];
        }
    }
}

pub fn add_row_weights_grad(
    dout: &[Vec<f64>],
    row_group: &[Option<usize>],
    bias: &[Vec<f64>],
    drow_weights: &mut [Vec<f64>],
) {
    for r in 0..row_group.len() {
        let Some(e) = row_group[r] else { continue };
        for n in 0..bias[e].len() {
            drow_weights[r][0] += dout[r][n] * bias[e][n];
        }
    }
}
