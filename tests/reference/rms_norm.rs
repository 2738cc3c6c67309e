//! RMS normalisation of one row and its gradients, in f64.

#[derive(Clone, Copy, Debug)]
pub struct RmsNorm {
    pub epsilon: f32,
    pub scale: f32,
}

impl RmsNorm {
    fn rms(self, x: &[f64]) -> f64 {
        let squares: f64 = x.iter().map(|x| x * x).sum();
        (squares / x.len() as f64 + f64::from(self.epsilon)).sqrt()
    }

    pub fn forward(self, x: &[f64], weight: &[f64]) -> Vec<f64> {
        let rms = self.rms(x);
        (0..x.len()).map(|h| x[h] / rms * weight[h] * f64::from(self.scale)).collect()
    }

    /// Adds to `dx` and `dweight`.
    pub fn backward(
        self,
        x: &[f64],
        weight: &[f64],
        dout: &[f64],
        dx: &mut [f64],
        dweight: &mut [f64],
    ) {
        if dout.iter().all(|&dout| dout == 0.0) {
            return;
        }
        let rms = self.rms(x);
        let scale = f64::from(self.scale);
        let drms: f64 = (0..x.len()).map(|h| -dout[h] * scale * weight[h] * x[h] / rms / rms).sum();
        for h in 0..x.len() {
            dx[h] += dout[h] * scale * weight[h] / rms + drms * x[h] / (x.len() as f64 * rms);
            dweight[h] += dout[h] * scale * x[h] / rms;
        }
    }
}
