//! Bounds the memory and the time of a plan. A few rules can ask for a copy of each element.

use std::collections::HashSet;

use crate::Result;
use crate::checkpoint::stored::StoredTensor;
use crate::error::ensure;

/// How often a plan may cut a copy in two: this often, and this often for each stored piece.
const CUTS: [usize; 2] = [1 << 22, 4];
const STEPS_PER_CUT: usize = 8;
const CAUSE: &str =
    "which is the limit: look for rules that repeat a tensor, or reshape a transposed one";

#[derive(Debug, Default)]
pub(super) struct PlanBudget {
    cuts: usize,
    steps: usize,
    /// The addresses of the tensors that are read, and the number of their pieces.
    tensors: HashSet<usize>,
    stored: usize,
}

impl PlanBudget {
    fn most_cuts(&self) -> usize {
        CUTS[0] + CUTS[1] * self.stored
    }

    /// Makes room for a tensor's own pieces, so that a checkpoint of any size can be read.
    pub fn allow(&mut self, tensor: &StoredTensor) {
        if self.tensors.insert(std::ptr::from_ref(tensor).addr()) {
            self.stored += tensor.chunks.items().len();
        }
    }

    /// Counts one of the parts of a copy, of which the first is no cut. They count from 1.
    pub fn part(&mut self, number: usize) -> Result<()> {
        self.cuts += usize::from(number > 1);
        let most = self.most_cuts();
        ensure!(self.cuts <= most, "the tensors need more than {most} copies, {CAUSE}");
        Ok(())
    }

    pub fn step(&mut self) -> Result<()> {
        self.steps += 1;
        let most = STEPS_PER_CUT * self.most_cuts();
        ensure!(self.steps <= most, "the tensors need more than {most} steps to plan, {CAUSE}");
        Ok(())
    }
}
