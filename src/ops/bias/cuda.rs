use super::{Rows, abi};
use crate::device::cuda::{Cuda, Grid, Kernel};
use crate::{Matrix, Result, View, ViewMut};

impl Rows<'_> {
    fn arg(self, cuda: &Cuda) -> abi::BiasRows {
        abi::BiasRows {
            groups: self.groups.device_arg(cuda, self.op, self.count),
            dout: self.dout.region.into(),
            gather: self.row_token.map_or(std::ptr::null(), |table| table.as_ptr()),
            cols: self.dout.cols() as i64,
        }
    }

    /// No fewer than the items that the groups make, if each is cut into items of `item_rows`. With
    /// any group it is at least 1, so that a warp looks at the offsets.
    fn most_items(self, item_rows: u32) -> usize {
        self.count / item_rows as usize + self.groups.count()
    }
}

pub(super) fn bias_grad(
    cuda: &Cuda,
    rows: Rows<'_>,
    row_weights: Option<View<'_, f32>>,
    dbias: ViewMut<'_, f32>,
) -> Result<()> {
    let [groups, cols] = dbias.shape();
    let chunks = rows.most_items(abi::kBiasChunkRows);
    let warps = chunks * cols.div_ceil(abi::kBiasTileCols as usize);
    let chunk_grid = Grid::blocks(warps, abi::kWarpSize)?;
    let finish_grid =
        Grid::blocks(groups * cols.div_ceil(abi::kWarpSize as usize), abi::kRowThreads)?;
    let partials = Matrix::<f32>::scratch(rows.op.context(), [chunks, cols])?;
    let matrices = [rows.dout.region, partials.view().region];
    let kernel = Kernel::tiled("bias", "bias_grad", [rows.dout.dtype(); 2], matrices);
    let params = abi::BiasGradParams {
        rows: rows.arg(cuda),
        row_weights: abi::MatrixArg::optional(row_weights),
        partials: partials.view().region.into(),
        dbias: dbias.region.into(),
    };
    // SAFETY: the kernels keep each group within the rows, for which the weights, and `dout` or the
    // plan's table of its rows, have entries. A chunk's partial lies before `chunks`, and `dbias`
    // has a row for each group. All three matrices have the same columns.
    unsafe {
        cuda.launch(kernel, chunk_grid, &params)?;
        cuda.launch(Kernel::new("bias", "bias_grad_finish"), finish_grid, &params)
    }
}

pub(super) fn row_weights_grad(
    cuda: &Cuda,
    rows: Rows<'_>,
    bias: View<'_, f32>,
    drow_weights: ViewMut<'_, f32>,
) -> Result<()> {
    let matrices = [rows.dout.region, bias.region];
    let kernel = Kernel::tiled("bias", "bias_row_weights_grad", [rows.dout.dtype(); 2], matrices);
    let tiles = bias.cols().div_ceil(abi::kBiasTileCols as usize);
    let threads = (tiles * abi::kWarpSize as usize).min(abi::kBlockThreads as usize);
    let grid = Grid::blocks(rows.most_items(abi::kBiasTileRows), threads as u32)?;
    let params = abi::BiasRowWeightsGradParams {
        rows: rows.arg(cuda),
        bias: bias.region.into(),
        drow_weights: drow_weights.region.into(),
    };
    // SAFETY: the kernel keeps each group within the rows, for which `drow_weights`, and `dout` or
    // the plan's table of its rows, have entries. `bias` has the groups and the columns of `dout`.
    unsafe { cuda.launch(kernel, grid, &params) }
}
