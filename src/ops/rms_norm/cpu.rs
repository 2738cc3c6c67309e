//! A row comes from memory for its sums, and then from the cache for its outputs.

use fearless_simd::prelude::*;
use rayon::prelude::*;

use super::{Input, RmsNormOptions};
use crate::device::cpu::{self, Format, LaneOrder, Pack, RowSum, SharedRows, Sink, lanewise};
use crate::ops::partials::add_partials;
use crate::tensor::with_float;
use crate::{Dyn, Result, View, ViewMut};

/// The rows of a task in the backward pass, which share a partial sum of the weight's gradient.
const CHUNK_ROWS: usize = 64;

impl RmsNormOptions {
    fn inverse_rms(self, sum_of_squares: f32, len: usize) -> f32 {
        1.0 / (sum_of_squares / len as f32 + self.epsilon).sqrt()
    }
}

pub(super) fn rms_norm(input: Input<'_>, out: ViewMut<'_, Dyn>) -> Result<()> {
    let Input { x, weight, options } = input;
    with_float!(x.dtype(), X => cpu::for_each_row::<X>(out, x.region.row_bytes(), |row, out| {
        cpu::vectorize!(simd => normalize(simd, x.row(row), weight.row(0), options, out));
    }));
    Ok(())
}

#[inline(always)]
fn normalize<S: Simd, X: Format>(
    simd: S,
    x: &[X],
    weight: &[f32],
    options: RmsNormOptions,
    mut out: Sink<'_, X>,
) {
    let len = Pack::<S>::LEN;
    let mut squares = RowSum::ZERO;
    for (number, x) in x.chunks(len).enumerate() {
        cpu::prefetch::<S, _>(x, cpu::LOOKAHEAD);
        let x = Pack::load(simd, x);
        squares.add(simd, number, lanewise!(x => x * x));
    }
    let r = options.inverse_rms(squares.total(LaneOrder::best_for::<f32>(simd)), x.len());
    let factor = r * options.scale;
    for (x, weight) in x.chunks(len).zip(weight.chunks(len)) {
        let x = Pack::load(simd, x);
        let weight = Pack::load(simd, weight);
        out.push(lanewise!(x, weight => x * factor * weight));
    }
}

pub(super) fn rms_norm_bwd(
    input: Input<'_>,
    dout: View<'_, Dyn>,
    dx: Option<ViewMut<'_, Dyn>>,
    dweight: Option<ViewMut<'_, f32>>,
) -> Result<()> {
    let dx = dx.map(SharedRows::new);
    let partial_len = dweight.as_ref().map_or(0, |dweight| dweight.rows());
    let chunks = cpu::ranges(dout.rows(), CHUNK_ROWS).map(|rows| {
        let mut partial = vec![0.0; partial_len];
        with_float!(dout.dtype(), X => for row in rows {
            let dout = dout.row::<X>(row);
            if all_zero(dout) {
                continue;
            }
            // SAFETY: each row is visited once.
            let dx = dx.as_ref().map_or(&mut [][..], |dx| unsafe { dx.take::<X>(row) });
            cpu::vectorize!(simd => add_gradients(simd, input, row, dout, dx, &mut partial));
        });
        partial
    });
    let partials: Vec<_> = chunks.collect();
    if let Some(dweight) = dweight {
        add_partials(&partials, dweight.into_slice()?);
    }
    Ok(())
}

/// Whether no bit is set but signs.
fn all_zero<X: Format>(values: &[X]) -> bool {
    if X::IS_BF16 {
        bytemuck::cast_slice::<X, u16>(values).iter().all(|bits| bits << 1 == 0)
    } else {
        bytemuck::cast_slice::<X, u32>(values).iter().all(|bits| bits << 1 == 0)
    }
}

/// Adds one row's gradients. A gradient that is not wanted is empty.
#[inline(always)]
fn add_gradients<S: Simd, X: Format>(
    simd: S,
    input: Input<'_>,
    row: usize,
    dout: &[X],
    dx: &mut [X],
    dweight: &mut [f32],
) {
    let len = Pack::<S>::LEN;
    let x = input.x.row::<X>(row);
    let weight = input.weight.row::<f32>(0);
    let scale = input.options.scale;
    let mut squares = RowSum::ZERO;
    let mut dot = RowSum::ZERO;
    let mut dx = dx.chunks_mut(len);
    let mut dweight = dweight.chunks_mut(len);
    let packs = x.chunks(len).zip(dout.chunks(len)).zip(weight.chunks(len));
    for (number, ((x, dout), weight)) in packs.clone().enumerate() {
        let x = Pack::load(simd, x);
        let dout = Pack::load(simd, dout);
        let weight = Pack::load(simd, weight);
        squares.add(simd, number, lanewise!(x => x * x));
        dot.add(simd, number, lanewise!(x, dout, weight => dout * scale * weight * x));
    }
    let order = LaneOrder::best_for::<f32>(simd);
    let r = input.options.inverse_rms(squares.total(order), x.len());
    let mean = dot.total(order) * r / x.len() as f32;

    for ((x, dout), weight) in packs {
        let x = Pack::load(simd, x);
        let dout = Pack::load(simd, dout);
        let n = lanewise!(x => x * r);
        let g = lanewise!(dout => dout * scale);
        if let Some(dx) = dx.next() {
            let weight = Pack::load(simd, weight);
            let old = Pack::load(simd, dx);
            Sink::new(dx).push(lanewise!(old, g, weight, n => old + (g * weight - n * mean) * r));
        }
        if let Some(dweight) = dweight.next() {
            let old = Pack::load(simd, dweight);
            Sink::new(dweight).push(lanewise!(old, g, n => old + g * n));
        }
    }
}
