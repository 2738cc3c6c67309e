//! Into how many shards the stored tensors behind one axis are cut.

use super::fault::{Checked, require};
use super::tensors::Side;

/// The degrees of the stored tensors that an axis leads to.
#[derive(Clone, Copy)]
pub(super) struct DegreeRange {
    least: usize,
    most: usize,
    /// Whether the axis is cut or joined on the way to a degree above 1.
    broken: bool,
}

impl DegreeRange {
    pub const NOTHING: Self = Self { least: usize::MAX, most: 1, broken: false };

    pub fn of_stored(degree: usize) -> Self {
        Self { least: degree, most: degree, broken: false }
    }

    pub fn is_unsharded(&self) -> bool {
        self.most == 1
    }

    pub fn degree(self, side: Side) -> Checked<usize> {
        let Self { least, most, broken } = self;
        require!(
            !broken,
            Shape,
            "the fused axis has {most} shards in the {side}, but it is joined, split or reshaped \
             on the way, so the layout is unclear"
        );
        require!(
            least >= most,
            Shape,
            "the fused axis has {least} shards in one tensor of the {side}, and {most} in another"
        );
        Ok(most)
    }

    pub fn add(&mut self, other: Self, intact: bool) {
        self.least = self.least.min(other.least);
        self.most = self.most.max(other.most);
        self.broken |= other.broken || (!intact && other.most > 1);
    }
}
