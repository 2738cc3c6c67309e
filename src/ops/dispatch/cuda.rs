use super::abi;
use crate::device::Op;
use crate::device::cuda::{Cuda, Grid, Kernel};
use crate::ops::plan::PlanRows;
use crate::tensor::Region;
use crate::{Dyn, Operand, OperandMut, QuantizedView, Result, ScaleLayout};

pub(super) fn unzip(
    cuda: &Cuda,
    op: Op<'_>,
    x: Operand<'_, Dyn>,
    rows: PlanRows<'_>,
    out: OperandMut<'_, Dyn>,
) -> Result<()> {
    let out = out.view();
    // Row-major scales travel with their codes, and others in a launch of their own.
    let usual = |x: QuantizedView<'_, Dyn>| x.scheme.layout() == ScaleLayout::RowMajor;
    let mut quantized = x.quantized().zip(out.quantized());
    if let Some((x, out)) = quantized.take_if(|&mut (x, out)| !(usual(x) && usual(out))) {
        unzip_scales(cuda, x, rows, out)?;
    }

    let (access_bytes, width) = match x.data.region.alignment().min(out.data.region.alignment()) {
        16.. => (16, "wide"),
        4.. => (4, "by4"),
        2.. => (2, "by2"),
        _ => (1, "by1"),
    };
    let in_accesses = |region: Region| abi::MatrixArg {
        stride: (region.stride_bytes() / access_bytes) as i64,
        ..region.into()
    };
    let shape = [out.data.rows(), x.data.region.row_bytes() / access_bytes];
    let (grid, rows) = rows.launch(cuda, op, shape, abi::kCopyAccesses * abi::kWarpSize)?;
    let params = abi::UnzipParams {
        rows,
        x: in_accesses(x.data.region),
        out: in_accesses(out.data.region),
        x_scales: abi::MatrixArg::optional(quantized.map(|(x, _)| x.scales)),
        out_scales: abi::MatrixArg::optional(quantized.map(|(_, out)| out.scales)),
        scale_cols: quantized.map_or(0, |(x, _)| x.scales.cols() as i64),
        log2_block_cols: quantized.map_or(0, |(x, _)| x.scheme.block().shape()[1].ilog2()),
    };
    // SAFETY: `x` has the plan's tokens and `out` the same columns and scales, in whole aligned
    // accesses.
    unsafe { cuda.launch(Kernel::variant("dispatch", "unzip", width), grid, &params) }
}

fn unzip_scales(
    cuda: &Cuda,
    x: QuantizedView<'_, Dyn>,
    rows: PlanRows<'_>,
    out: QuantizedView<'_, Dyn>,
) -> Result<()> {
    let window = rows.window(out.codes.rows());
    let blocks = x.scheme.blocks(x.shape())[1];
    let [x, out] = [x, out].map(|matrix| abi::QuantizedArg::from(matrix).scales);
    let params = abi::UnzipScalesParams {
        x,
        out,
        window: window.into(),
        rows: window.len as i64,
        blocks: blocks as i64,
    };
    let grid = Grid::warps(window.len.div_ceil(4) * blocks.div_ceil(8))?;
    // SAFETY: `x` has scales for the plan's tokens, and `out` for the window's rows.
    unsafe { cuda.launch(Kernel::new("dispatch", "unzip_scales"), grid, &params) }
}
