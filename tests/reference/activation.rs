//! The experts' activations, for one row, in f64.

#[derive(Clone, Copy, Debug)]
pub enum Function {
    Silu { alpha: f32 },
    GeluTanh,
    Relu2,
}

impl Function {
    /// The value and the derivative.
    fn at(self, g: f64) -> [f64; 2] {
        match self {
            Self::Silu { alpha } => {
                let alpha = f64::from(alpha);
                let sigmoid = 1.0 / (1.0 + (-alpha * g).exp());
                [g * sigmoid, sigmoid + g * alpha * sigmoid * (1.0 - sigmoid)]
            }
            Self::GeluTanh => {
                let root = (2.0 / std::f64::consts::PI).sqrt();
                let z = root * (g + 0.044715 * g.powi(3));
                let dz = root * (1.0 + 3.0 * 0.044715 * g * g);
                [g / 2.0 * (1.0 + z.tanh()), (1.0 + z.tanh() + g * dz / z.cosh().powi(2)) / 2.0]
            }
            Self::Relu2 => [g.max(0.0).powi(2), 2.0 * g.max(0.0)],
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Activation {
    pub function: Function,
    pub is_gated: bool,
    pub limit: f32,
    pub up_offset: f32,
    /// Whether the row's weight multiplies the input, and not the output.
    pub weights_input: bool,
}

/// One row's result, and its gradients for some gradient of that.
pub struct Row {
    pub y: Vec<f32>,
    pub dx: Vec<f32>,
    pub dweight: f32,
    /// The sum of the magnitudes of the terms of `dweight`.
    pub dweight_mass: f32,
}

impl Activation {
    pub fn input_cols(&self, cols: usize) -> usize {
        if self.is_gated { 2 * cols } else { cols }
    }

    pub fn row(&self, x: &[f32], weight: f32, dy: &[f32]) -> Row {
        let inner = dy.len();
        let limit = f64::from(self.limit);
        let before = if self.weights_input { weight.into() } else { 1.0 };
        let after = if self.weights_input { 1.0 } else { weight.into() };
        let mut y = Vec::new();
        let mut dx = vec![0.0; x.len()];
        let mut terms = Vec::new();
        for i in 0..inner {
            let gate = f64::from(x[i]);
            let up = if self.is_gated { f64::from(x[inner + i]) } else { 0.0 };
            let [f, slope] = self.function.at((gate * before).min(limit));
            let u = match self.is_gated {
                true => (up * before).clamp(-limit, limit) + f64::from(self.up_offset),
                false => 1.0,
            };
            y.push((f * u * after) as f32);

            let d = f64::from(dy[i]);
            let dgate = if gate * before > limit { 0.0 } else { d * after * slope * u };
            let dup = if (up * before).abs() > limit { 0.0 } else { d * after * f };
            dx[i] = (dgate * before) as f32;
            if self.is_gated {
                dx[inner + i] = (dup * before) as f32;
            }
            match self.weights_input {
                true => terms.extend([dgate * gate, dup * up]),
                false => terms.push(d * f * u),
            }
        }
        let dweight = terms.iter().sum::<f64>() as f32;
        let dweight_mass = terms.iter().map(|term| term.abs()).sum::<f64>() as f32;
        Row { y, dx, dweight, dweight_mass }
    }
}
