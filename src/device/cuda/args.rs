//! Kernel names, launch geometry, and views as kernel arguments.

use std::fmt;

use super::abi;
use crate::error::ensure;
use crate::tensor::Region;
use crate::{DType, Dyn, QuantizedView, Recipe, Result, ScaleLayout, View};

/// A kernel of `cuda/MODULE.cu`, named by the parts that are not empty, joined with `_`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Kernel {
    module: &'static str,
    parts: [&'static str; 4],
}

impl Kernel {
    pub fn new(module: &'static str, name: &'static str) -> Self {
        Self::variant(module, name, "")
    }

    pub fn variant(module: &'static str, name: &'static str, variant: &'static str) -> Self {
        Self { module, parts: [name, variant, "", ""] }
    }

    /// A kernel made by `TILE_KERNELS`: the fast one if every row of `matrices` allows it.
    pub fn tiled(
        module: &'static str,
        name: &'static str,
        types: [DType; 2],
        matrices: impl IntoIterator<Item = Region>,
    ) -> Self {
        Self::tiled_by_name(module, name, types.map(DType::name), matrices)
    }

    pub fn tiled_by_name(
        module: &'static str,
        name: &'static str,
        [a, b]: [&'static str; 2],
        matrices: impl IntoIterator<Item = Region>,
    ) -> Self {
        let wide = matrices.into_iter().all(|m| m.alignment() >= abi::kPackBytes as usize);
        Self { module, parts: [name, a, b, if wide { "wide" } else { "any" }] }
    }

    pub(super) fn module(self) -> &'static str {
        self.module
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rest = self.parts[1..].iter().filter(|part| !part.is_empty());
        f.write_str(self.parts[0])?;
        rest.try_for_each(|part| write!(f, "_{part}"))
    }
}

/// A one-dimensional launch.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
    /// The warps that have work, if each does it alone, so that the block size is free.
    pub(super) lone_warps: Option<u32>,
}

impl Grid {
    /// Kernels number their warps in 32 bits.
    const MAX_BLOCKS: usize = (1 << 30) - 1;

    pub fn blocks(blocks: usize, threads: u32) -> Result<Self> {
        ensure!(
            blocks <= Self::MAX_BLOCKS,
            "the input needs {blocks} thread blocks, and a launch has at most {}",
            Self::MAX_BLOCKS
        );
        Ok(Self { blocks: blocks as u32, threads, shared_bytes: 0, lone_warps: None })
    }

    /// At least this many threads, in blocks of the usual size.
    pub fn threads(threads: usize) -> Result<Self> {
        Self::blocks(threads.div_ceil(abi::kBlockThreads as usize), abi::kBlockThreads)
    }

    /// At least this many warps, in blocks of the usual size.
    pub fn warps(warps: usize) -> Result<Self> {
        Self::threads(warps.saturating_mul(abi::kWarpSize as usize))
    }

    /// A warp for each tile of `tile_cols` columns.
    pub fn warp_tiles(
        shape: [usize; 2],
        tile_cols: u32,
        row_limit: Option<View<'_, i32>>,
    ) -> Result<(Self, abi::TileGrid)> {
        let tile_grid = abi::TileGrid::new(shape, tile_cols, row_limit);
        let warps = shape[0] * shape[1].div_ceil(tile_cols as usize);
        Ok((Self { lone_warps: Some(warps as u32), ..Self::warps(warps)? }, tile_grid))
    }

    /// A warp for each tile of the kernels for blocks along rows.
    pub fn row_quant_tiles(
        shape: [usize; 2],
        row_limit: Option<View<'_, i32>>,
    ) -> Result<(Self, abi::TileGrid)> {
        let tile_rows_and_cols = [shape[0].div_ceil(abi::kRowQuantTileRows as usize), shape[1]];
        Ok((
            Self::warp_tiles(tile_rows_and_cols, abi::kRowQuantTileCols, None)?.0,
            abi::TileGrid::new(shape, abi::kRowQuantTileCols, row_limit),
        ))
    }

    /// A block for each row, with a warp for each tile as far as they go: see `row_block.cuh`.
    pub fn row_blocks([rows, cols]: [usize; 2], tile_cols: u32) -> Result<Self> {
        let most = (abi::kRowThreads / abi::kWarpSize) as usize;
        let warps = cols.div_ceil(tile_cols as usize).clamp(1, most);
        Self::blocks(rows, warps as u32 * abi::kWarpSize)
    }

    pub fn with_shared_bytes(self, shared_bytes: u32) -> Self {
        Self { shared_bytes, ..self }
    }

    pub fn with_shared_words(self, words: usize) -> Self {
        self.with_shared_bytes(4 * words as u32)
    }
}

impl abi::TileGrid {
    /// A grid that could be launched has so few tiles that their number fits.
    pub fn new([rows, cols]: [usize; 2], tile_cols: u32, row_limit: Option<View<'_, i32>>) -> Self {
        Self {
            rows: rows as i64,
            cols: cols as i64,
            tiles_per_row: cols.div_ceil(tile_cols as usize) as u32,
            row_limit: row_limit.map_or(std::ptr::null(), |limit| limit.as_ptr()),
        }
    }
}

impl abi::MatrixArg {
    /// A matrix that is not there.
    pub const NONE: Self = Self { data: std::ptr::null_mut(), stride: 0 };

    pub fn optional<T>(view: Option<View<'_, T>>) -> Self {
        view.map_or(Self::NONE, |view| view.region.into())
    }
}

impl From<Region> for abi::MatrixArg {
    fn from(region: Region) -> Self {
        Self { data: region.data.cast(), stride: region.stride as i64 }
    }
}

impl From<Region> for abi::IndexArg {
    fn from(region: Region) -> Self {
        Self { matrix: region.into(), is_i64: u32::from(region.dtype == DType::I64) }
    }
}

impl abi::ScalesArg {
    pub const NONE: Self = Self {
        data: std::ptr::null_mut(),
        row_step: 0,
        col_step: 0,
        member_step: 0,
        log2_block_rows: 0,
        log2_block_cols: 0,
        packed: 0,
        recipe: 0,
        pow2: 0,
    };
}

impl abi::QuantizedArg {
    pub const NONE: Self = Self { codes: abi::MatrixArg::NONE, scales: abi::ScalesArg::NONE };
}

/// For a stack, or for one matrix of it. The next one's scales follow below.
impl From<QuantizedView<'_, Dyn>> for abi::QuantizedArg {
    fn from(QuantizedView { codes, scales, scheme }: QuantizedView<'_, Dyn>) -> Self {
        let recipe = match scheme.recipe() {
            Recipe::Paddle | Recipe::PaddlePow2 => abi::kRecipePaddle,
            Recipe::Te | Recipe::TePow2 => abi::kRecipeTe,
            Recipe::DeepSeek | Recipe::DeepSeekPow2 => abi::kRecipeDeepSeek,
            Recipe::DeepGemm => abi::kRecipeDeepGemm,
            Recipe::DeepEp | Recipe::DeepEpPow2 => abi::kRecipeDeepEp,
            Recipe::Mx => abi::kRecipeMx,
        };
        let stride = scales.stride() as i64;
        let [row_step, col_step] =
            if scheme.layout() == ScaleLayout::RowMajor { [stride, 1] } else { [1, stride] };
        let [log2_block_rows, log2_block_cols] =
            scheme.block().shape().map(|side| side.ilog2() as u8);
        let scales = abi::ScalesArg {
            data: scales.region.data.cast(),
            row_step,
            col_step,
            member_step: (scales.rows() / scheme.members().max(1)) as i64 * stride,
            log2_block_rows,
            log2_block_cols,
            packed: (scheme.layout() == ScaleLayout::PackedUe8m0).into(),
            recipe: recipe as u8,
            pow2: scheme.recipe().is_pow2().into(),
        };
        Self { codes: codes.region.into(), scales }
    }
}

/// The buffers of a list that one launch can take.
pub(crate) const LIST_LENGTH: usize = abi::kListLength as usize;

/// Cuts a list into parts that one launch can take: of one stride, and short enough.
pub(crate) fn launch_lists(list: &[Region]) -> impl Iterator<Item = &[Region]> {
    list.chunk_by(|a, b| a.stride == b.stride)
        .flat_map(|same_stride| same_stride.chunks(LIST_LENGTH))
}
