//! The shape of a table of counts.

use super::abi;
use crate::device::Op;
use crate::error::ensure;
use crate::ops::plan::index_at;
use crate::{DType, Dyn, Result, View};

/// The tokens that are counted, and balanced, together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scope {
    /// All of them. Counts are `[E, 1]`, like a [plan's](crate::ops::Plan::counts).
    Batch,
    /// Each sequence of this many tokens, L; the last may be shorter. Counts are `[⌈T / L⌉, E]`.
    Sequence(usize),
}

impl Scope {
    /// The length of a sequence, from 1 to `tokens`.
    pub(in crate::ops) fn sequence_len(self, tokens: usize) -> usize {
        match self {
            Self::Batch => tokens.max(1),
            Self::Sequence(length) => length.min(tokens).max(1),
        }
    }

    /// The row and column of a count.
    pub(super) fn position(self, sequence: usize, expert: usize) -> [usize; 2] {
        match self {
            Self::Batch => [expert, 0],
            Self::Sequence(_) => [sequence, expert],
        }
    }
}

/// The argument `counts`, of i32 or i64.
#[derive(Clone, Copy)]
pub(in crate::ops) struct Counts<'a> {
    pub view: View<'a, Dyn>,
    pub scope: Scope,
}

impl Counts<'_> {
    pub fn experts(self) -> usize {
        if self.scope == Scope::Batch { self.view.rows() } else { self.view.cols() }
    }

    pub fn check(self, op: Op<'_>, tokens: usize, experts: usize) -> Result<()> {
        let shape = match self.scope {
            Scope::Batch => [experts, 1],
            Scope::Sequence(length) => {
                ensure!(length > 0, "{op}: `scope` has sequences of 0 tokens, expected at least 1");
                [tokens.div_ceil(length), experts]
            }
        };
        op.expect("counts", self.view, shape)
    }

    pub fn host_count(self, sequence: usize, expert: usize) -> i64 {
        let [row, col] = self.scope.position(sequence, expert);
        index_at(self.view, row, col)
    }

    pub fn arg(self) -> abi::CountsArg {
        let offset = |[row, col]: [usize; 2]| (row * self.view.stride() + col) as i64;
        abi::CountsArg {
            data: self.view.region.data.cast(),
            sequence_stride: offset(self.scope.position(1, 0)),
            expert_stride: offset(self.scope.position(0, 1)),
            is_i64: u32::from(self.view.dtype() == DType::I64),
        }
    }
}
