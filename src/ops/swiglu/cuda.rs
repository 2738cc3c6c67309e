use super::{SwigluOperands, SwigluOutput, abi};
use crate::Result;
use crate::device::Op;
use crate::device::cuda::{Cuda, Grid, Kernel};
use crate::ops::Plan;
use crate::ops::quantize::cuda::BlockTileLaunch;

pub(super) fn swiglu(
    cuda: &Cuda,
    op: Op<'_>,
    inputs: SwigluOperands<'_>,
    mut out: SwigluOutput<'_>,
    stop_at: Option<&Plan>,
) -> Result<()> {
    let SwigluOperands { gate, up, weights, activation, .. } = inputs;
    let x = abi::SwigluInputs {
        gate: gate.region.into(),
        up: up.region.into(),
        weights: abi::MatrixArg::optional(weights),
        limit: activation.limit,
    };
    let shape = gate.shape();
    let row_limit = stop_at.map(Plan::num_rows);
    let (name, (grid, tile_grid), region, out) = match &mut out {
        SwigluOutput::Plain(out) => {
            let arg = abi::QuantizedArg { codes: out.region.into(), scales: abi::ScalesArg::NONE };
            ("swiglu", Grid::warp_tiles(shape, abi::kSwigluTileCols, row_limit)?, out.region, arg)
        }
        SwigluOutput::Fp8(outputs) => match outputs.in_row_blocks() {
            Some(out) => (
                "swiglu_rows",
                Grid::row_quant_tiles(shape, row_limit)?,
                out.codes.region,
                out.view().into(),
            ),
            None => {
                let tiles = BlockTileLaunch::new(
                    cuda,
                    op,
                    gate.shape(),
                    1,
                    None,
                    outputs.member(0)?,
                    stop_at,
                )?;
                let kernel =
                    tiles.kernel("swiglu", "swiglu_block_tiles", &[gate.region, up.region]);
                let params = abi::SwigluBlockTilesParams { x, outputs: tiles.arg };
                // SAFETY: the gate and up have the shape that the output was checked against, and
                // the weights its rows.
                return unsafe { cuda.launch(kernel, tiles.grid, &params) };
            }
        },
    };
    let kernel = Kernel::tiled(
        "swiglu",
        name,
        [gate.dtype(), region.dtype],
        [gate.region, up.region, region],
    );
    // SAFETY: the gate, up and the output have the tile grid's shape, and the weights its rows. FP8
    // has a scale for each block.
    unsafe { cuda.launch(kernel, grid, &abi::SwigluParams { tile_grid, x, out }) }
}
