//! The tensors that every contender gets.

use std::fmt;

use anyhow::Result;
use fused_moe::bf16;
use fused_moe::model::Role;
use rayon::prelude::*;

use crate::files::random;
use crate::model::Model;

/// A matrix on the host. Its values are bf16, so that every precision gets the same.
pub struct Input {
    pub values: Vec<bf16>,
    pub cols: usize,
}

impl Input {
    pub fn shape(&self) -> [usize; 2] {
        [self.values.len() / self.cols, self.cols]
    }
}

pub struct Inputs {
    pub model: Model,
    pub tokens: usize,
    pub x: Input,
    pub dout: Input,
    pub router: Input,
    pub gate_up: Input,
    pub down: Input,
}

impl Inputs {
    pub fn new(model: Model, tokens: usize) -> Result<Self> {
        let load = |role, cols| -> Result<Input> {
            let part = |expert| model.load(role, expert);
            let parts: Result<Vec<_>> = (0..model.experts).into_par_iter().map(part).collect();
            Ok(Input { values: parts?.concat(), cols })
        };
        let router = load(Role::Router, model.hidden)?;
        let gate_up = load(Role::GateUp, model.hidden)?;
        let down = load(Role::Down, model.inner)?;

        let row = |seed| random::<bf16>(seed, model.hidden, 1.0);
        let rows = |make: &(dyn Fn(u64) -> Vec<bf16> + Sync)| Input {
            values: (1..=tokens as u64).into_par_iter().flat_map_iter(make).collect(),
            cols: model.hidden,
        };
        let x = rows(&|token| {
            let mut candidates = (token << 32..).map(row);
            candidates.find(|x| has_clear_routing(x, &router, model.topk)).expect("it is endless")
        });
        let dout = rows(&|token| row(!token));
        Ok(Self { model, tokens, x, dout, router, gate_up, down })
    }

    /// Those of the experts' six GEMMs. The router's are not counted.
    pub fn flop(&self) -> f64 {
        let Model { hidden, inner, topk, .. } = self.model;
        (18 * self.tokens * topk * hidden * inner) as f64
    }
}

impl fmt::Display for Inputs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Model { hidden, inner, experts, topk, .. } = self.model;
        write!(f, "{} tokens, H {hidden}, I {inner}, top-{topk} of {experts} experts", self.tokens)
    }
}

/// Where two experts nearly tie, the order of a sum may decide between them.
fn has_clear_routing(x: &[bf16], router: &Input, topk: usize) -> bool {
    let logit = |row: &[bf16]| row.iter().zip(x).map(|(w, x)| w.to_f32() * x.to_f32()).sum::<f32>();
    let mut logits = Vec::from_iter(router.values.chunks(router.cols).map(logit));
    logits.sort_by(|a, b| b.total_cmp(a));
    logits[topk - 1] - logits[topk] > 1e-3
}
