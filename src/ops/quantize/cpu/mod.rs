//! Quantising on the CPU, a [`panel`] at a time. The usual forms stream through [`block_row`], and
//! those that are transposed or need their values computed first go through [`block_tiles`].

mod amax;
mod block_row;
mod block_tiles;
mod dequantize;
mod panel;
mod scales;
#[cfg(test)]
mod tests;
mod transpose;
mod unzip;

pub(in crate::ops) use block_row::{BlockRow, PANEL_COLS, for_each_block_row};
pub(in crate::ops) use block_tiles::{BlockTile, TileSource, quantize_block_tiles};
pub(super) use dequantize::dequantize;
pub(in crate::ops) use scales::{Scales, ScalesMut};
pub(super) use unzip::quantize_unzip;

use super::QuantizeOutputs;
use crate::device::Op;
use crate::ops::Plan;
use crate::{Dyn, Operand, Result};

/// The rows that an op covers.
pub(in crate::ops) fn live_rows(rows: usize, stop_at: Option<&Plan>) -> usize {
    stop_at.map_or(rows, |plan| plan.host_rows().min(rows))
}

pub(super) fn quantize(
    op: Op<'_>,
    members: &[Operand<'_, Dyn>],
    mut outputs: QuantizeOutputs<'_>,
    stop_at: Option<&Plan>,
) -> Result<()> {
    members
        .iter()
        .enumerate()
        .try_for_each(|(i, &x)| quantize_one(op, x, outputs.member(i)?, stop_at))
}

fn quantize_one(
    op: Op<'_>,
    x: Operand<'_, Dyn>,
    outputs: QuantizeOutputs<'_>,
    stop_at: Option<&Plan>,
) -> Result<()> {
    match (x.quantized(), x.data, outputs) {
        (Some(x), _, outputs) => {
            quantize_block_tiles(op, TileSource::Quantized(x), outputs, stop_at)
        }
        (None, x, QuantizeOutputs { untransposed: Some(out), transposed: None }) => {
            let write = |block_row: &mut BlockRow| {
                block_row.quantize_rows(x, block_row.first_row, block_row.rows().end)
            };
            let rows = live_rows(x.rows(), stop_at);
            for_each_block_row(out, rows, x.dtype(), x.region.row_bytes(), || write)
        }
        (None, x, outputs) => quantize_block_tiles(op, TileSource::Plain(x), outputs, stop_at),
    }
}
