use super::{QuantizeOutputs, abi};
use crate::device::Op;
use crate::device::cuda::{Cuda, Grid, Kernel, LIST_LENGTH, launch_lists};
use crate::ops::plan::{Plan, PlanRows};
use crate::tensor::Region;
use crate::{
    DType, Dyn, Operand, QuantizedView, QuantizedViewMut, Result, ScaleLayout, Scheme, View,
    ViewMut,
};

const SIDE: usize = abi::kQuantBlock as usize;

pub(super) fn quantize(
    cuda: &Cuda,
    op: Op<'_>,
    members: &[Operand<'_, Dyn>],
    mut outputs: QuantizeOutputs<'_>,
    stop_at: Option<&Plan>,
) -> Result<()> {
    if let ([Operand { data: x, scales: None }], Some(out)) = (members, outputs.in_row_blocks()) {
        let kernel = Kernel::tiled(
            "quantize",
            "quantize_rows",
            [x.dtype(), out.codes.dtype()],
            [x.region, out.codes.region],
        );
        let (grid, tile_grid) = Grid::row_quant_tiles(x.shape(), stop_at.map(Plan::num_rows))?;
        let params =
            abi::QuantizeRowsParams { tile_grid, x: x.region.into(), out: out.view().into() };
        // SAFETY: `x` and the codes have the tile grid's shape, and there is a scale for each
        // block.
        return unsafe { cuda.launch(kernel, grid, &params) };
    }

    // A launch has room for the scales of only one source.
    let regions: smallvec::SmallVec<[Region; 1]> = members.iter().map(|x| x.data.region).collect();
    let lists: smallvec::SmallVec<[_; 1]> = if members[0].scales.is_some() {
        regions.chunks(1).collect()
    } else if spacing(&regions).is_some() {
        smallvec::smallvec![&regions[..]]
    } else {
        launch_lists(&regions).collect()
    };
    let mut first = 0;
    for list in lists {
        let source = members[first].quantized();
        let tiles = BlockTileLaunch::new(
            cuda,
            op,
            list[0].shape(),
            list.len(),
            source.map(|x| x.scheme),
            outputs.member(first)?,
            stop_at,
        )?;
        let plain = abi::QuantizedArg { codes: list[0].into(), scales: abi::ScalesArg::NONE };
        let x = source.map_or(plain, Into::into);
        let mut params = abi::QuantizeBlockTilesParams {
            members: [std::ptr::null_mut(); LIST_LENGTH],
            member_bytes: spacing(list).unwrap_or(0),
            x,
            x_axis: abi::QuantAxisArg::new(&x.scales, false, &tiles.arg.grid),
            outputs: tiles.arg,
        };
        params.members.iter_mut().zip(list).for_each(|(entry, x)| *entry = x.data.cast());
        // SAFETY: the members have one shape and stride, and the stacks go on for as many more.
        unsafe {
            cuda.launch(
                tiles.kernel("quantize_block_tile", "quantize_block_tiles", list),
                tiles.grid,
                &params,
            )
        }?;
        first += list.len();
    }
    Ok(())
}

/// The bytes from each matrix to the next, if they have one stride and are evenly spaced, as in a
/// stack.
fn spacing(members: &[Region]) -> Option<i64> {
    let step = |pair: &[Region]| pair[1].data.addr().wrapping_sub(pair[0].data.addr()) as i64;
    let first = step(members.get(..2)?);
    let is_even = |pair: &[Region]| step(pair) == first && pair[0].stride == pair[1].stride;
    (first != 0 && members.windows(2).all(is_even)).then_some(first)
}

/// The launch of a kernel that quantises block tiles.
pub(in crate::ops) struct BlockTileLaunch<'a> {
    pub grid: Grid,
    pub arg: abi::BlockTileOutputs,
    outputs: QuantizeOutputs<'a>,
    /// How many matrices are written, one below the other.
    count: usize,
    stop_at: Option<&'a Plan>,
}

impl<'a> BlockTileLaunch<'a> {
    /// `outputs` are those of the first of `count` matrices of `shape`, which are quantised by
    /// `source` if at all.
    pub fn new(
        cuda: &Cuda,
        op: Op<'_>,
        shape: [usize; 2],
        count: usize,
        source: Option<Scheme>,
        outputs: QuantizeOutputs<'a>,
        stop_at: Option<&'a Plan>,
    ) -> Result<Self> {
        // Where a block tile has one scale in each of 128 sectors, the tiles of a thread block
        // share the sectors. An FP8 source moves fewer bytes per scale, and so takes more of them
        // if the GPU stays full.
        let [down, across] = shape.map(|side| side.div_ceil(SIDE));
        let is_plenty = down * across >= cuda.multiprocessors() * abi::kStagedScales as usize;
        let usual = if source.is_some() && is_plenty { abi::kStagedScales } else { 2 };
        let length = cuda.shape.tiles_in_turn(usual, abi::kStagedScales) as usize;
        let schemes = outputs.iter().map(|(output, transposed)| (output.scheme, transposed));
        let tiles_per_block =
            source.map(|scheme| (scheme, false)).into_iter().chain(schemes).find_map(
                |(scheme, transposed)| {
                    let along_rows = match (scheme.block().shape(), scheme.layout()) {
                        ([1, SIDE], ScaleLayout::RowMajor) => true,
                        ([SIDE, 1], ScaleLayout::ColumnMajor | ScaleLayout::PackedUe8m0) => false,
                        _ => return None,
                    };
                    Some(if along_rows != transposed { [1, length] } else { [length, 1] })
                },
            );
        let (grid, tile_grid) =
            block_tile_grid(shape, count, tiles_per_block.unwrap_or([1, 1]), stop_at)?;

        let groups = stop_at.filter(|_| outputs.is_grouped());
        let to_arg = |output: &Option<QuantizedViewMut<'_, Dyn>>| {
            output.as_ref().map_or(abi::QuantizedArg::NONE, |output| output.view().into())
        };
        let args = [to_arg(&outputs.untransposed), to_arg(&outputs.transposed)];
        let arg = abi::BlockTileOutputs {
            grid: tile_grid,
            matrices: args,
            axes: [0, 1].map(|i| abi::QuantAxisArg::new(&args[i].scales, i == 1, &tile_grid)),
            group_offsets: groups.map_or(std::ptr::null(), |plan| plan.offsets().as_ptr()),
            groups: groups.map_or(0, |plan| plan.experts() as i32),
            is_e5m2: outputs.iter().any(|(output, _)| output.codes.dtype() == DType::F8E5M2).into(),
            fault: cuda.fault_arg(op.site("x", "row")),
        };
        Ok(Self { grid, arg, outputs, count, stop_at })
    }

    /// The kernel for these inputs: the fast one if they and the outputs allow it.
    pub fn kernel(&self, module: &'static str, name: &'static str, inputs: &[Region]) -> Kernel {
        let written = |(output, transposed): (&QuantizedViewMut<'_, Dyn>, bool)| {
            let codes = Region { rows: self.count * output.codes.rows(), ..output.codes.region };
            let Some(plan) = self.stop_at.filter(|_| transposed) else { return codes };
            // The plan, not the view, says where a transposed row begins or ends. One that needs
            // more rows than it has ends at its capacity, and only the device knows that.
            let ends = plan.alignment() | plan.capacity();
            if self.outputs.is_grouped() {
                Region { cols: ends, stride: ends, ..codes }
            } else {
                Region { cols: codes.cols | ends, ..codes }
            }
        };
        let matrices = inputs.iter().copied().chain(self.outputs.iter().map(written));
        Kernel::tiled_by_name(module, name, [inputs[0].dtype.name(), "fp8"], matrices)
    }
}

impl abi::QuantAxisArg {
    /// For a matrix with these scales, in a kernel that takes the tiles of `grid`.
    fn new(scales: &abi::ScalesArg, transposed: bool, grid: &abi::BlockTileGrid) -> Self {
        let mut sides = [scales.log2_block_rows, scales.log2_block_cols].map(u32::from);
        sides.rotate_left(transposed.into());
        let rowwise = sides[0] == 0;
        let is_2d = !sides.contains(&0);
        let log2_length = sides[usize::from(rowwise)];
        // Tiles that follow the quantisation axis batch their scales, so that neighbours in memory
        // move together.
        let along = if rowwise { grid.cols_per_block } else { grid.rows_per_block };
        let batches_scales = along > abi::kQuantBlock && 1 << log2_length == abi::kQuantBlock;
        let along_stored_rows = scales.packed != 0 || scales.col_step == 1;
        Self {
            rowwise: rowwise.into(),
            is_2d: is_2d.into(),
            log2_length,
            batches_scales: batches_scales.into(),
            log2_staged: (if batches_scales { along } else { abi::kQuantBlock } >> log2_length)
                .ilog2(),
            line_major: (is_2d || (rowwise != transposed) == along_stored_rows).into(),
        }
    }
}

/// A thread block for every `tiles_per_block` block tiles, down and across, in each of `count`
/// matrices.
fn block_tile_grid(
    shape: [usize; 2],
    count: usize,
    tiles_per_block: [usize; 2],
    stop_at: Option<&Plan>,
) -> Result<(Grid, abi::BlockTileGrid)> {
    let [rows_per_block, cols_per_block] = tiles_per_block.map(|tiles| tiles * SIDE);
    let [down, across] = [shape[0].div_ceil(rows_per_block), shape[1].div_ceil(cols_per_block)];
    let grid = Grid::blocks(count * down * across, abi::kBlockTileThreads)?;
    let tile_grid = abi::TileGrid::new(shape, cols_per_block as u32, stop_at.map(Plan::num_rows));
    Ok((
        grid,
        abi::BlockTileGrid {
            tile_grid,
            blocks_down: down as u32,
            rows_per_block: rows_per_block as u32,
            cols_per_block: cols_per_block as u32,
        },
    ))
}

pub(super) fn quantize_unzip(
    cuda: &Cuda,
    op: Op<'_>,
    x: View<'_, Dyn>,
    rows: PlanRows<'_>,
    out: QuantizedViewMut<'_, Dyn>,
) -> Result<()> {
    let kernel = Kernel::tiled(
        "quantize",
        "quantize_unzip",
        [x.dtype(), out.codes.dtype()],
        [x.region, out.codes.region],
    );
    let (grid, rows) = rows.launch(cuda, op, out.codes.shape(), abi::kWarpTileCols)?;
    let params = abi::QuantizeUnzipParams { rows, x: x.region.into(), out: out.view().into() };
    // SAFETY: `x` has the plan's tokens and `out` the same columns, with a scale for each block.
    unsafe { cuda.launch(kernel, grid, &params) }
}

pub(super) fn dequantize(
    cuda: &Cuda,
    x: QuantizedView<'_, Dyn>,
    out: ViewMut<'_, Dyn>,
    stop_at: Option<&Plan>,
) -> Result<()> {
    let kernel = |module, name| {
        Kernel::tiled(module, name, [x.codes.dtype(), out.dtype()], [x.codes.region, out.region])
    };
    if x.scheme.block().shape()[1] == 1 {
        let (launch, grid) = block_tile_grid(x.shape(), 1, [1, 1], stop_at)?;
        let x = abi::QuantizedArg::from(x);
        let x_axis = abi::QuantAxisArg::new(&x.scales, false, &grid);
        let params = abi::DequantizeBlockTilesParams { grid, x, x_axis, out: out.region.into() };
        // SAFETY: the codes and `out` have the grid's shape, and there is a scale for each block.
        unsafe {
            cuda.launch(kernel("quantize_block_tile", "dequantize_block_tiles"), launch, &params)
        }
    } else {
        let (grid, tile_grid) = Grid::row_quant_tiles(x.shape(), stop_at.map(Plan::num_rows))?;
        let params = abi::DequantizeRowsParams { tile_grid, x: x.into(), out: out.region.into() };
        // SAFETY: the codes and `out` have the tile grid's shape, and there is a scale for each
        // block.
        unsafe { cuda.launch(kernel("quantize", "dequantize_rows"), grid, &params) }
    }
}
