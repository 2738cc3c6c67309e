//! Between a tensor as a block holds it and the tensors that files have for it, in both directions.

use crate::Result;
use crate::checkpoint::expr::Expr;

/// With its axes reordered, a block's tensor is the stored tensors' elements one after another.
#[derive(Clone, Debug)]
pub(super) struct Mapping {
    /// That of the block's tensor.
    pub shape: Vec<usize>,
    /// Whether the two halves of its axis 1 alternate in the files.
    pub alternates: bool,
    /// Its axes, in the files' order.
    pub axes: Vec<usize>,
    pub keys: Vec<String>,
    /// That of each stored tensor.
    pub stored_shape: Vec<usize>,
}

impl Mapping {
    /// For a tensor that is stored as it is held.
    pub fn same(key: String, shape: &[usize]) -> Self {
        Self {
            shape: shape.to_vec(),
            alternates: false,
            axes: (0..shape.len()).collect(),
            keys: vec![key],
            stored_shape: shape.to_vec(),
        }
    }

    pub fn is_same(&self) -> bool {
        self.stored_shape == self.shape && self.axes.is_sorted() && !self.alternates
    }

    /// The block's tensor, from the stored ones.
    pub fn join(&self, stored: Vec<Expr>) -> Result<Expr> {
        let ordered = Vec::from_iter(self.axes.iter().map(|&axis| self.shape[axis]));
        let mut inverse = Vec::from_iter(0..self.axes.len());
        inverse.sort_by_key(|&place| self.axes[place]);
        let whole = Expr::concat(stored, 0)?.reshape(&ordered)?.permute(&inverse)?;
        if self.alternates { regroup(&whole, self.shape[1] / 2) } else { Ok(whole) }
    }

    /// The stored tensors, from the block's.
    pub fn split(&self, whole: &Expr) -> Result<Vec<Expr>> {
        let whole = if self.alternates { regroup(whole, 2)? } else { whole.clone() };
        let rows = self.stored_shape[0];
        let mut joined = self.stored_shape.clone();
        joined[0] *= self.keys.len();
        let joined = whole.permute(&self.axes)?.reshape(&joined)?;
        (0..self.keys.len()).map(|at| joined.slice(0, at * rows..(at + 1) * rows)).collect()
    }

    /// For the matrices of routed experts: that of one expert alone, as a stack of one.
    pub fn of_expert(&self, expert: usize) -> Self {
        let mut one = Self { keys: Vec::new(), ..self.clone() };
        one.shape[0] = 1;
        if self.stored_shape.len() == self.shape.len() {
            one.stored_shape[0] = 1;
            one.keys.clone_from(&self.keys);
        } else {
            let each = self.keys.len() / self.shape[0];
            one.keys = self.keys[expert * each..][..each].to_vec();
        }
        one
    }
}

/// Takes axis 1 for so many runs, and gives the first element of each, then the second, and so on.
fn regroup(expr: &Expr, runs: usize) -> Result<Expr> {
    let shape = &expr.shape;
    let factored = [shape[0], runs, shape[1] / runs, shape[2..].iter().product()];
    expr.reshape(&factored)?.permute(&[0, 2, 1, 3])?.reshape(shape)
}
