//! Any blocks, as they are and transposed, from any source, a 128x128 block tile at a time. All
//! forms of a block tile are made while it is in the cache, and meanwhile the next is fetched.

use std::mem::take;
use std::ops::Range;

use fearless_simd::prelude::*;
use rayon::prelude::*;

use super::dequantize::{fits_bf16, rescale};
use super::panel::{Panel, QuantizeSpec, Quantizer};
use super::transpose::{CodeTile, transpose};
use super::{ScalesMut, live_rows};
use crate::device::Op;
use crate::device::cpu::{self, AlignedFloats, QUANT_BLOCK, Sink, Stores};
use crate::ops::Plan;
use crate::ops::quantize::QuantizeOutputs;
use crate::tensor::{Arrangement, Region};
use crate::{DType, Dyn, QuantizedView, QuantizedViewMut, Result, View, bf16};

/// What is to be quantised.
#[derive(Clone, Copy)]
pub(in crate::ops) enum TileSource<'a> {
    Plain(View<'a, Dyn>),
    Quantized(QuantizedView<'a, Dyn>),
    /// A function computes the values of each block tile, from matrices that are laid out like this
    /// one.
    Computed(View<'a, Dyn>, &'a (dyn Fn(BlockTile<'_>) + Sync)),
}

/// A part of the input, and where its values go.
pub(in crate::ops) struct BlockTile<'a> {
    pub rows: Range<usize>,
    pub cols: Range<usize>,
    /// How many bytes after its inputs to prefetch.
    pub ahead: usize,
    /// A segment for each row.
    pub values: &'a mut [f32],
}

#[derive(Clone, Copy, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct CacheAligned<T>(T);

/// How many block tiles wait to be written side by side. Memory takes shorter rows at half its
/// speed.
const BATCH: usize = 4;

/// Codes that wait, and where they go.
type PendingTiles = (Box<CacheAligned<[CodeTile; BATCH]>>, Vec<Region>);

/// What a thread needs for one form.
struct TileScratch {
    quantizer: Quantizer,
    /// Codes before and while they are transposed.
    spare: CacheAligned<[CodeTile; 2]>,
    /// One for each row of tiles in the output.
    batches: Vec<PendingTiles>,
}

/// One output.
struct TileWriter<'a> {
    /// Lent uniquely for `'a`.
    codes: Region,
    scales: ScalesMut<'a>,
    spec: QuantizeSpec,
    /// As the blocks lie in the input.
    block_rows: usize,
    transposed: bool,
    /// The plan's offsets, if the form is grouped.
    groups: Option<&'a [i32]>,
    stores: Stores,
}

pub(in crate::ops) fn quantize_block_tiles(
    op: Op<'_>,
    source: TileSource<'_>,
    outputs: QuantizeOutputs<'_>,
    stop_at: Option<&Plan>,
) -> Result<()> {
    let (x, dtype) = match source {
        TileSource::Plain(x) => (x, x.dtype()),
        TileSource::Quantized(QuantizedView { codes: x, .. }) | TileSource::Computed(x, _) => {
            (x, DType::F32)
        }
    };
    let mut offsets = None;
    if let Some(plan) = stop_at.filter(|_| outputs.is_grouped()) {
        plan.check_host_rows(op, "x", x.rows())?;
        offsets = Some(plan.offsets().as_slice()?);
    }
    // A task goes down each of its columns of block tiles, which fills a batch of a transposed
    // form.
    let task_rows = if outputs.transposed.is_some() { BATCH * QUANT_BLOCK } else { QUANT_BLOCK };
    let task_cols = 2 * BATCH * QUANT_BLOCK;
    let outputs = [(outputs.untransposed, false), (outputs.transposed, true)].into_iter();
    let writers =
        Vec::from_iter(outputs.filter_map(|(out, transposed)| {
            Some(TileWriter::new(out?, transposed, dtype, offsets))
        }));

    let rows = live_rows(x.rows(), stop_at);
    let cols = x.cols();
    let across = cols.div_ceil(task_cols);
    let corner = |task: usize| [task / across * task_rows, task % across * task_cols];
    let place = |[row, col]: [usize; 2]| {
        x.region.row_start(row).addr().wrapping_add(col * x.dtype().size())
    };
    let scratch = || {
        let tile_rows = task_rows.min(rows).div_ceil(QUANT_BLOCK);
        let scratches = Vec::from_iter(writers.iter().map(|writer| writer.scratch(tile_rows)));
        (AlignedFloats::new(QUANT_BLOCK * QUANT_BLOCK), scratches)
    };
    let tasks = (0..rows.div_ceil(task_rows) * across).into_par_iter();
    tasks.try_for_each_init(scratch, |(values, scratches), task| {
        let [top, left] = corner(task);
        let [bottom, right] = [rows.min(top + task_rows), cols.min(left + task_cols)];
        let column = |col| (top..bottom).step_by(QUANT_BLOCK).map(move |row| [row, col]);
        let mut corners = (left..right).step_by(QUANT_BLOCK).flat_map(column).peekable();
        while let Some([row, col]) = corners.next() {
            // The next task mostly falls to the same thread.
            let next = corners.peek().copied().unwrap_or(corner(task + 1));
            let ahead = place(next).wrapping_sub(place([row, col]));
            let rows = row..bottom.min(row + QUANT_BLOCK);
            let cols = col..right.min(col + QUANT_BLOCK);
            let tile = BlockTile {
                rows: rows.clone(),
                cols: cols.clone(),
                ahead,
                values: values.as_mut_slice(),
            };
            let values = source.tile(tile)?;
            // The first form fetches the next block tile, unless staging has.
            let mut ahead = if matches!(source, TileSource::Plain(_)) { ahead } else { 0 };
            for (writer, TileScratch { quantizer, spare, batches }) in
                writers.iter().zip(&mut *scratches)
            {
                let (codes, places) =
                    &mut batches[if writer.transposed { 0 } else { (row - top) / QUANT_BLOCK }];
                let out = &mut codes.0[places.len()];
                let last = if writer.transposed {
                    writer.encode(
                        quantizer,
                        values,
                        [row, col],
                        take(&mut ahead),
                        &mut spare.0[0],
                    )?;
                    cpu::vectorize!(simd => transpose(simd, &mut spare.0, out));
                    places.push(writer.place(cols.clone(), rows.clone())?);
                    rows.end == bottom
                } else {
                    writer.encode(quantizer, values, [row, col], take(&mut ahead), out)?;
                    places.push(writer.place(rows.clone(), cols.clone())?);
                    cols.end == right
                };
                if last || places.len() == BATCH {
                    cpu::vectorize!(simd => writer.store(simd, &codes.0, places));
                    places.clear();
                }
            }
        }
        Ok(())
    })
}

impl<'a> TileSource<'a> {
    /// The values of a block tile, in place or else staged.
    fn tile(self, BlockTile { rows, cols, ahead, values }: BlockTile<'a>) -> Result<View<'a, Dyn>> {
        let values = &mut values[..rows.len() * QUANT_BLOCK];
        let shape = [rows.len(), QUANT_BLOCK];
        let width = cols.len();
        match self {
            Self::Plain(x) => return x.slice_rows(rows)?.slice_cols(cols),
            Self::Quantized(x) if fits_bf16(&x, [rows.clone(), cols.clone()]) => {
                let values =
                    &mut bytemuck::cast_slice_mut::<_, bf16>(values)[..rows.len() * QUANT_BLOCK];
                rescale(&x, [rows, cols], ahead, Sink::new(values));
                return View::new(values, shape)?.erase().slice_cols(..width);
            }
            Self::Quantized(x) => rescale(&x, [rows, cols], ahead, Sink::new(values)),
            Self::Computed(_, compute) => compute(BlockTile { rows, cols, ahead, values }),
        }
        View::new(values, shape)?.erase().slice_cols(..width)
    }
}

impl<'a> TileWriter<'a> {
    fn new(
        out: QuantizedViewMut<'a, Dyn>,
        transposed: bool,
        source: DType,
        offsets: Option<&'a [i32]>,
    ) -> Self {
        let QuantizedViewMut { codes, scales, scheme } = out;
        let groups = offsets.filter(|_| scheme.arrangement == Arrangement::Groups);
        // A block tile's row is two cache lines, and must be streamed whole.
        let whole_lines = codes.region.alignment() >= cpu::LINE_BYTES;
        let [block_rows, block_cols] =
            if transposed { scheme.block().transposed() } else { scheme.block() }.shape();
        Self {
            codes: codes.region,
            scales: ScalesMut::new(scales, scheme.layout()),
            spec: QuantizeSpec {
                codes: codes.dtype(),
                block_cols,
                recipe: scheme.recipe(),
                source,
            },
            block_rows,
            transposed,
            groups,
            stores: if whole_lines { Stores::for_output(codes.view()) } else { Stores::CACHED },
        }
    }

    /// For a task with so many rows of tiles in the input.
    fn scratch(&self, tile_rows: usize) -> TileScratch {
        let batches = (0..if self.transposed { 1 } else { tile_rows })
            .map(|_| (bytemuck::zeroed_box(), Vec::new()));
        TileScratch {
            quantizer: Quantizer::new(self.spec),
            spare: CacheAligned([[[0; QUANT_BLOCK]; QUANT_BLOCK]; 2]),
            batches: batches.collect(),
        }
    }

    /// Stages the codes of the block tile with this corner, and stores its scales.
    fn encode(
        &self,
        quantizer: &mut Quantizer,
        values: View<'_, Dyn>,
        [top, left]: [usize; 2],
        ahead: usize,
        codes: &mut CodeTile,
    ) -> Result<()> {
        let block_rows = self.block_rows;
        let block_cols = self.spec.block_cols;
        let panel_rows = if block_rows == 1 { QUANT_BLOCK } else { block_rows };
        let out = &mut [Sink::new(codes.as_flattened_mut())];
        for first in (0..values.rows()).step_by(panel_rows) {
            let values = values.slice_rows(first..values.rows().min(first + panel_rows))?;
            let panel = if block_rows == 1 {
                Panel::end_to_end(values)
            } else {
                Panel::side_by_side(values)
            };
            let scales = quantizer.quantize(panel, ahead, out);
            let is = (top + first) / block_rows..(top + first + values.rows()).div_ceil(block_rows);
            let js = left / block_cols..(left + values.cols()).div_ceil(block_cols);
            if self.transposed {
                self.scales.set_all([js, is], scales, [1, QUANT_BLOCK / block_cols]);
            } else {
                self.scales.set_all([is, js], scales, [QUANT_BLOCK / block_cols, 1]);
            }
        }
        Ok(())
    }

    /// Where a part of the stored matrix lies.
    fn place(&self, rows: Range<usize>, mut cols: Range<usize>) -> Result<Region> {
        let mut matrix = self.codes;
        if let Some(offsets) = self.groups {
            let next = offsets.partition_point(|&offset| offset as usize <= cols.start);
            let first = offsets[next - 1] as usize;
            let width = (offsets[next] - offsets[next - 1]) as usize;
            matrix = Region {
                data: matrix.data.wrapping_add(first * matrix.rows),
                cols: width,
                stride: width,
                ..matrix
            };
            cols = cols.start - first..cols.end - first;
        }
        matrix.slice_rows(rows)?.slice_cols(cols)
    }

    /// Writes a batch of block tiles to places of one height.
    #[inline(always)]
    fn store<S: Simd>(&self, simd: S, batch: &[CodeTile; BATCH], places: &[Region]) {
        let writer = self.stores.writer();
        let mut vectors = [S::u8s::splat(simd, 0); QUANT_BLOCK / 16];
        let vectors = &mut vectors[..QUANT_BLOCK / S::u8s::LEN];
        for row in 0..places[0].rows {
            for (codes, place) in batch.iter().zip(places) {
                for (number, vector) in vectors.iter_mut().enumerate() {
                    *vector = cpu::vector(simd, &codes[row], number);
                }
                // SAFETY: the codes were lent uniquely, and block tiles do not overlap. A group
                // lies within the codes, since they have no gaps and at least the plan's rows as
                // columns.
                let out = unsafe { &mut *place.host_row::<u8>(row) };
                let len = out.len().min(QUANT_BLOCK);
                writer.sink(&mut out[..len]).push_vectors::<S>(vectors);
            }
        }
    }
}
