use super::abi;
use crate::device::cuda::{Cuda, Grid, Kernel};
use crate::{Result, ViewMut};

pub(super) fn sum_partials(cuda: &Cuda, partials: ViewMut<'_, f32>, divisor: f32) -> Result<()> {
    let (grid, tile_grid) = Grid::warp_tiles([1, partials.cols()], abi::kWarpTileCols, None)?;
    let count = partials.rows() as i64;
    let params =
        abi::SumPartialsParams { tile_grid, partials: partials.region.into(), count, divisor };
    // SAFETY: the tile grid covers one row, there are `count` of them, and they are aligned.
    unsafe { cuda.launch(Kernel::new("reduce", "sum_partials"), grid, &params) }
}
