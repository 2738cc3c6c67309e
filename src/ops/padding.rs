//! The mask of the tokens that are padding. The others are live.

use std::ops::Range;

use crate::device::Op;
use crate::device::cuda::{Cuda, Grid, Kernel, Workspace, abi};
use crate::{Result, View};

/// Fewer tokens would not repay a warp.
const MIN_TILE_TOKENS: usize = 128;

/// A `[T, 1]` mask in which padding is nonzero, or none.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Padding<'a>(pub Option<View<'a, u8>>);

impl Padding<'_> {
    pub fn check(self, op: Op<'_>, tokens: usize) -> Result<()> {
        self.0.map_or(Ok(()), |mask| op.expect("padding", mask, [tokens, 1]))
    }

    pub fn host_is_live(self, token: usize) -> bool {
        self.0.is_none_or(|mask| mask.row::<u8>(token)[0] == 0)
    }

    pub fn host_count_live(self, tokens: Range<usize>) -> usize {
        tokens.filter(|&token| self.host_is_live(token)).count()
    }

    /// Lets later launches tell the live tokens in each sequence of `sequence_len`, while the
    /// workspace stays locked.
    ///
    /// # Safety
    /// The mask must have passed [`check`](Self::check) for `tokens`, and both numbers must fit in
    /// an i32.
    pub unsafe fn count_live(
        self,
        cuda: &Cuda,
        workspace: &Workspace,
        tokens: usize,
        sequence_len: usize,
    ) -> Result<abi::PaddingArg> {
        let sequence_len = sequence_len.max(1);
        let tile_tokens = tokens.div_ceil(abi::kPaddingTiles as usize).max(MIN_TILE_TOKENS);
        let tiles = tokens.div_ceil(tile_tokens);
        let arg = abi::PaddingArg {
            mask: abi::MatrixArg::optional(self.0),
            workspace: workspace.as_ptr(),
            tokens: tokens as i32,
            sequence_len: sequence_len as i32,
            sequences: tokens.div_ceil(sequence_len) as i32,
            tile_tokens: tile_tokens as i32,
            tiles: tiles as i32,
        };
        if self.0.is_some() {
            // SAFETY: the caller vouches for the mask, and the workspace has room for every tile.
            unsafe {
                cuda.launch(Kernel::new("padding", "count_live"), Grid::warps(tiles)?, &arg)
            }?;
        }
        Ok(arg)
    }
}
