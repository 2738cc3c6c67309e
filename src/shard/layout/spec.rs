//! What a layout needs to know of a tensor.

use crate::DType;

/// A whole tensor, as a [`Layout`](super::Layout) needs to know it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorSpec {
    pub(super) key: String,
    pub(super) dtype: DType,
    pub(super) shape: Vec<usize>,
    pub(super) block: Option<[usize; 2]>,
}

impl TensorSpec {
    /// Describes a tensor. [`Layout::assign`](super::Layout::assign) checks it.
    pub fn new(key: impl Into<String>, dtype: DType, shape: impl Into<Vec<usize>>) -> Self {
        Self { key: key.into(), dtype, shape: shape.into(), block: None }
    }

    /// Says that these are FP8 codes, and that the tensor `{key}_scale_inv` has a scale for each
    /// block of this size on the last two axes.
    pub fn with_block(self, block: [usize; 2]) -> Self {
        Self { block: Some(block), ..self }
    }

    /// The name of the tensor.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Its whole shape.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The length of a block along an axis, or 1.
    pub(super) fn block_along(&self, axis: usize) -> usize {
        let at = (axis + 2).checked_sub(self.shape.len());
        self.block.zip(at).map_or(1, |(block, at)| block[at])
    }
}
