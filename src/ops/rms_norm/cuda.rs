use super::{Input, abi};
use crate::device::Op;
use crate::device::cuda::{Cuda, Grid, Kernel};
use crate::{Dyn, Matrix, Result, View, ViewMut};

/// The backward kernel aims for this many blocks, each of which has a row of partial sums.
const CHUNKS: usize = 512;

impl Input<'_> {
    fn arg(self) -> abi::RmsNormInput {
        abi::RmsNormInput {
            x: self.x.region.into(),
            weight: self.weight.region.into(),
            rows: self.x.rows() as i64,
            cols: self.x.cols() as i64,
            epsilon: self.options.epsilon,
            scale: self.options.scale,
        }
    }
}

pub(super) fn rms_norm(cuda: &Cuda, input: Input<'_>, out: ViewMut<'_, Dyn>) -> Result<()> {
    let matrices = [input.x.region, input.weight.region, out.region];
    let kernel = Kernel::tiled("rms_norm", "rms_norm", [out.dtype(); 2], matrices);
    let grid = Grid::row_blocks(out.shape(), abi::kWarpTileCols)?;
    let params = abi::RmsNormParams { input: input.arg(), out: out.region.into() };
    // SAFETY: `x` and `out` have one shape and type, with a block for each row, and the weight has
    // their columns.
    unsafe { cuda.launch(kernel, grid, &params) }
}

pub(super) fn rms_norm_bwd(
    cuda: &Cuda,
    op: Op<'_>,
    input: Input<'_>,
    dout: View<'_, Dyn>,
    dx: Option<ViewMut<'_, Dyn>>,
    dweight: Option<ViewMut<'_, f32>>,
) -> Result<()> {
    let [rows, cols] = dout.shape();
    let chunk_rows = rows.div_ceil(CHUNKS).clamp(4, 16);
    let chunks = rows.div_ceil(chunk_rows);
    let tiles = cols.div_ceil(abi::kRmsNormBwdTileCols as usize);
    let threads = (tiles * abi::kWarpSize as usize).min(abi::kRmsNormBwdThreads as usize);
    let grid = Grid::blocks(chunks, threads as u32)?;
    let scratch = || Matrix::<f32>::scratch(op.context(), [chunks, cols]);
    let partials = dweight.is_some().then(scratch).transpose()?;
    let dx = dx.as_ref().map(ViewMut::view);
    // The partials have the weight's row length, and so are as aligned as it can be.
    let matrices = [input.x.region, input.weight.region, dout.region];
    let matrices = matrices.into_iter().chain(dx.map(|dx| dx.region));
    let kernel = Kernel::tiled("rms_norm", "rms_norm_bwd", [dout.dtype(); 2], matrices);
    let params = abi::RmsNormBwdParams {
        input: input.arg(),
        dout: dout.region.into(),
        dx: abi::MatrixArg::optional(dx),
        partials: abi::MatrixArg::optional(partials.as_ref().map(Matrix::view)),
        dweight: dweight.as_ref().map_or(std::ptr::null_mut(), ViewMut::as_ptr),
        chunk_rows: chunk_rows as i32,
        chunks: chunks as i32,
    };
    // SAFETY: `x`, `dout` and `dx` have one shape and type, the weight and the partials have their
    // columns, and each chunk has a block and a row of partials.
    unsafe { cuda.launch(kernel, grid, &params) }?;
    if dweight.is_none() {
        return Ok(());
    }
    let grid = Grid::blocks(cols.div_ceil(abi::kWarpSize as usize), abi::kRowThreads)?;
    // SAFETY: every partial has been written, and `dweight` has their columns without gaps.
    unsafe { cuda.launch(Kernel::new("rms_norm", "rms_norm_dweight"), grid, &params) }
}
