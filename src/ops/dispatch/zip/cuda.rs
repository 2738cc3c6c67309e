use super::{ZipOptions, ZipOrder};
use crate::device::Site;
use crate::device::cuda::{Cuda, Grid, Kernel};
use crate::ops::Plan;
use crate::ops::dispatch::abi;
use crate::{Dyn, Result, View, ViewMut};

pub(super) fn zip(
    cuda: &Cuda,
    y_site: Site,
    y: View<'_, Dyn>,
    plan: &Plan,
    ZipOptions { weights, order }: ZipOptions<'_>,
    out: ViewMut<'_, Dyn>,
) -> Result<()> {
    let kernel = Kernel::tiled("zip", "zip", [y.dtype(), out.dtype()], [y.region, out.region]);
    let (grid, tile_grid) = Grid::warp_tiles(out.shape(), abi::kWarpTileCols, None)?;
    let params = abi::ZipParams {
        tile_grid,
        y: y.region.into(),
        weights: abi::MatrixArg::optional(weights),
        out: out.region.into(),
        y_rows: y.rows() as i64,
        by_slot: u32::from(order == ZipOrder::Slot),
        plan: plan.into(),
        fault: cuda.fault_arg(y_site),
    };
    // SAFETY: `out` and `weights` have the plan's tokens, `y` has the columns of `out`, and the
    // kernel checks each row against `y_rows`.
    unsafe { cuda.launch(kernel, grid, &params) }
}
