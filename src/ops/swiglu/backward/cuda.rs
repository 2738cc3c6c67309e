use super::{SwigluBwdOperands, SwigluBwdWeighting};
use crate::device::cuda::{Cuda, Grid, Kernel};
use crate::ops::swiglu::abi;
use crate::ops::swiglu::gate_up::Halves;
use crate::{Result, View, ViewMut};

pub(super) fn swiglu_bwd(
    cuda: &Cuda,
    SwigluBwdOperands { inputs, dx: Halves { gate: dgate, up: dup }, y }: SwigluBwdOperands<'_>,
    SwigluBwdWeighting { weights, dweights, activation, .. }: SwigluBwdWeighting<'_>,
    row_limit: Option<View<'_, i32>>,
) -> Result<()> {
    let outputs =
        [Some(dgate.view()), dup.as_ref().map(ViewMut::view), y.as_ref().map(ViewMut::view)];
    let inputs = inputs.map_or(outputs, |inputs| inputs.map(Some));
    let matrices = inputs.into_iter().chain(outputs).flatten().map(|view| view.region);
    let kernel = Kernel::tiled("swiglu_bwd", "swiglu_bwd", [dgate.dtype(); 2], matrices);
    let grid = Grid::row_blocks(dgate.shape(), abi::kSwigluTileCols)?;
    let tile_grid = abi::TileGrid::new(dgate.shape(), abi::kSwigluTileCols, row_limit);
    let [[gate, up, dy], [dgate, dup, y]] =
        [inputs, outputs].map(|views| views.map(abi::MatrixArg::optional));
    let [weights, dweights] =
        [weights, dweights.as_ref().map(ViewMut::view)].map(abi::MatrixArg::optional);
    let limit = activation.limit;
    let params =
        abi::SwigluBwdParams { tile_grid, gate, up, dy, weights, dgate, dup, y, dweights, limit };
    // SAFETY: all matrices have the tile grid's shape, and the weights and their gradient its rows.
    // An output either overlaps no input or is the very one that the kernel lets it replace.
    unsafe { cuda.launch(kernel, grid, &params) }
}
