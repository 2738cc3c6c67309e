use super::ZipBwdOperands;
use crate::Result;
use crate::device::Op;
use crate::device::cuda::{Cuda, Grid, Kernel};
use crate::ops::Plan;
use crate::ops::dispatch::abi;

pub(super) fn zip_bwd(
    cuda: &Cuda,
    op: Op<'_>,
    plan: &Plan,
    ZipBwdOperands { dout, weights, y, dy, dweights }: ZipBwdOperands<'_>,
) -> Result<()> {
    let matrices = [dout.region, dy.region].into_iter().chain(y.map(|y| y.region));
    let kernel = Kernel::tiled("zip", "zip_bwd", [dout.dtype(), dy.dtype()], matrices);
    let blocks = plan.tokens_and_padding(dy.rows());
    let grid = Grid::row_blocks([blocks, dout.cols()], abi::kZipBwdTileCols)?;
    let params = abi::ZipBwdParams {
        dout: dout.region.into(),
        weights: abi::MatrixArg::optional(weights),
        y: abi::MatrixArg::optional(y),
        dy: dy.region.into(),
        dweights: abi::MatrixArg::optional(dweights.as_ref().map(|dweights| dweights.view())),
        rows: dy.rows() as i64,
        cols: dy.cols() as i64,
        plan: plan.into(),
        fault: cuda.fault_arg(op.site("dy", "row")),
    };
    // SAFETY: `dout` has the plan's tokens, and the weights and their gradient its slots. `dy` and
    // `y` have one shape, with the columns of `dout`, and the kernel checks each row against it.
    unsafe { cuda.launch(kernel, grid, &params) }
}
