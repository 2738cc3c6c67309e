use super::abi;
use crate::device::Op;
use crate::device::cuda::{Cuda, Grid, Kernel, LIST_LENGTH, launch_lists};
use crate::ops::plan::TokenWindow;
use crate::tensor::Region;
use crate::{Dyn, Result, View, ViewMut};

pub(super) fn distinct(
    cuda: &Cuda,
    op: Op<'_>,
    index: View<'_, Dyn>,
    first_use: ViewMut<'_, u32>,
    out: ViewMut<'_, i32>,
) -> Result<()> {
    let params = abi::DistinctParams {
        index: index.region.into(),
        length: index.rows() as i64,
        tokens: first_use.cols() as i64,
        first_use: first_use.as_ptr(),
        out: out.as_ptr(),
        fault: cuda.fault_arg(op.site("index", "token")),
    };
    let grid = Grid::threads(index.rows())?;
    ["distinct_claim", "distinct_keep"].into_iter().try_for_each(|name| {
        // SAFETY: `out` has a row per index and no gaps, and the kernels check each index against
        // the length of `first_use`.
        unsafe { cuda.launch(Kernel::new("subbatch", name), grid, &params) }
    })
}

/// Calls `launch` for each list of chunks that one launch can take, unless it has no rows.
///
/// A list with more than `u32::MAX` rows cannot be launched, so the casts below lose nothing.
fn for_each_list(
    chunks: &[Region],
    mut launch: impl FnMut(abi::ChunkList, &[Region], usize) -> Result<()>,
) -> Result<()> {
    let mut first_row = 0;
    for listed in launch_lists(chunks) {
        let rows: usize = listed.iter().map(|chunk| chunk.rows).sum();
        let mut list = abi::ChunkList {
            chunks: [std::ptr::null_mut(); LIST_LENGTH],
            stride: listed[0].stride as i64,
            first_row: first_row as i64,
            chunk_rows: listed[0].rows as u32,
            rows: rows as u32,
        };
        list.chunks.iter_mut().zip(listed).for_each(|(entry, chunk)| *entry = chunk.data.cast());
        if rows > 0 {
            launch(list, listed, rows)?;
        }
        first_row += rows;
    }
    Ok(())
}

pub(super) fn zip_add(
    cuda: &Cuda,
    acc: Vec<ViewMut<'_, Dyn>>,
    window: TokenWindow<'_>,
    y: View<'_, Dyn>,
) -> Result<()> {
    let chunks: Vec<Region> = acc.iter().map(|chunk| chunk.region).collect();
    let (grid, tile_grid) = Grid::warp_tiles(y.shape(), abi::kWarpTileCols, None)?;
    for_each_list(&chunks, |acc, listed, _| {
        let matrices = listed.iter().copied().chain([y.region]);
        let kernel = Kernel::tiled("subbatch", "zip_add", [y.dtype(), listed[0].dtype], matrices);
        let params =
            abi::ZipAddParams { acc, tile_grid, y: y.region.into(), window: window.into() };
        // SAFETY: `y` has a row per index and the chunks' columns. The tokens are distinct, and
        // the kernel skips those that are not in this list.
        unsafe { cuda.launch(kernel, grid, &params) }
    })
}

pub(super) fn merge_cast(
    cuda: &Cuda,
    chunks: &[View<'_, Dyn>],
    out: ViewMut<'_, Dyn>,
) -> Result<()> {
    let chunks: smallvec::SmallVec<[Region; 1]> = chunks.iter().map(|chunk| chunk.region).collect();
    for_each_list(&chunks, |source, listed, rows| {
        let matrices = listed.iter().copied().chain([out.region]);
        let kernel =
            Kernel::tiled("subbatch", "merge_cast", [listed[0].dtype, out.dtype()], matrices);
        let (grid, tile_grid) = Grid::warp_tiles([rows, out.cols()], abi::kWarpTileCols, None)?;
        let params = abi::MergeCastParams { source, tile_grid, out: out.region.into() };
        // SAFETY: the tile grid covers the list's rows, and `out` has the rows of all chunks.
        unsafe { cuda.launch(kernel, grid, &params) }
    })
}
