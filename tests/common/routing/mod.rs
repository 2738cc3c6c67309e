//! The router and the ops around it as functions on host matrices, like [`Ops`](super::ops::Ops).

mod device;
mod reference;

use super::{Array, Outcome};
pub use crate::reference::loss::{Aux, Loss};
pub use crate::reference::router::{Divisor, Router};

/// Logits, and the mask of those that are padding.
#[derive(Clone)]
pub struct Tokens {
    pub logits: Array,
    pub padding: Option<Array>,
}

impl From<Array> for Tokens {
    fn from(logits: Array) -> Self {
        Self { logits, padding: None }
    }
}

impl Tokens {
    pub fn live(&self) -> Vec<bool> {
        live(self.padding.as_ref(), self.logits.rows())
    }
}

pub fn live(padding: Option<&Array>, tokens: usize) -> Vec<bool> {
    (0..tokens).map(|t| padding.is_none_or(|mask| mask.bits[t][0] == 0)).collect()
}

/// The options of the capacity drop.
#[derive(Clone, Copy)]
pub struct Limit<'a> {
    pub experts: usize,
    /// The capacity factor, times 100.
    pub percent: usize,
    pub by_weight: bool,
    pub padding: Option<&'a Array>,
}

/// `sequence` is the length of one, or `None` for the whole batch.
pub trait RoutingOps {
    /// Ids and weights.
    fn router(&mut self, tokens: &Tokens, router: &Router) -> Outcome<[Array; 2]>;
    fn router_bwd(
        &mut self,
        tokens: &Tokens,
        router: &Router,
        ids: &Array,
        dweights: &Array,
    ) -> Outcome<Array>;
    fn loss(&mut self, tokens: &Tokens, loss: &Loss) -> Outcome<Array>;
    /// `dlogits` plus the gradient.
    fn loss_bwd(&mut self, tokens: &Tokens, loss: &Loss, dlogits: &Array) -> Outcome<Array>;
    fn count(&mut self, ids: &Array, experts: usize, sequence: Option<usize>) -> Outcome<Array>;
    fn update_bias(&mut self, counts: &Array, bias: &Array, rate: f32) -> Outcome<Array>;
    /// What is left of the ids and weights.
    fn drop_over(&mut self, ids: &Array, weights: &Array, limit: Limit<'_>) -> Outcome<[Array; 2]>;
    /// `token_in_rank` and `tokens_per_rank`.
    fn token_ranks(&mut self, ids: &Array, table: &Array, ranks: usize) -> Outcome<[Array; 2]>;
    fn map_experts(&mut self, ids: &Array, table: &Array) -> Outcome<Array>;
}
