use super::Piece;
use super::local_tensor::row_axes;
use crate::{Dyn, Result, View, ViewMut};

/// One rank's piece of a named tensor, with its data on the CPU or a GPU.
///
/// `D` is `View<'_, Dyn>` for a piece to be read and `ViewMut<'_, Dyn>` for one to be filled, so
/// pieces of any element types go in one list. The data holds the piece's elements in row-major
/// order, and its rows are some leading axes of the box: an `[E, H, I]` box may be `[E·H, I]` or
/// `[E, H·I]`. A [flattened](Piece::flattened) piece is one row or one column.
///
/// A rank may hold several pieces of one key, and ranks may hold different keys.
///
/// ```
/// # use fused_moe::{Context, Matrix, bf16};
/// use fused_moe::shard::{Piece, ShardedWeight};
///
/// // Experts 2 and 3 of eight.
/// let local = Matrix::<bf16>::zeros(&Context::cpu(), [2 * 64, 32])?;
/// let piece = Piece::new([8, 64, 32], [2, 0, 0], [2, 64, 32])?;
/// let weight = ShardedWeight::new("experts.down_proj", piece, &local)?;
/// # Ok::<(), fused_moe::Error>(())
/// ```
#[doc(alias("ShardedTensor", "DTensor"))]
#[derive(Clone, Debug)]
pub struct ShardedWeight<D> {
    pub(super) key: String,
    pub(super) piece: Piece,
    pub(super) data: D,
}

fn check(key: &str, piece: &Piece, data_shape: [usize; 2]) -> Result<()> {
    row_axes(key, &piece.extent.data_shape(), data_shape).map(drop)
}

impl<D> ShardedWeight<D> {
    /// The name of the whole tensor, the same on every rank and under every layout.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// Where the data lies in the whole tensor.
    pub fn piece(&self) -> &Piece {
        &self.piece
    }
}

impl<'a> ShardedWeight<View<'a, Dyn>> {
    /// A piece to be read.
    pub fn new<T: 'a>(
        key: impl Into<String>,
        piece: Piece,
        data: impl Into<View<'a, T>>,
    ) -> Result<Self> {
        let key = key.into();
        let data = data.into().erase();
        check(&key, &piece, data.shape())?;
        Ok(Self { key, piece, data })
    }

    /// The piece's elements.
    pub fn data(&self) -> View<'a, Dyn> {
        self.data
    }
}

impl<'a> ShardedWeight<ViewMut<'a, Dyn>> {
    /// A piece to be filled.
    pub fn new_mut<T: 'a>(
        key: impl Into<String>,
        piece: Piece,
        data: impl Into<ViewMut<'a, T>>,
    ) -> Result<Self> {
        let key = key.into();
        let data = data.into().erase();
        check(&key, &piece, data.shape())?;
        Ok(Self { key, piece, data })
    }

    /// The piece's elements.
    pub fn data(&self) -> View<'_, Dyn> {
        self.data.view()
    }

    /// The piece's elements, for writing.
    pub fn data_mut(&mut self) -> ViewMut<'_, Dyn> {
        self.data.view_mut()
    }
}
