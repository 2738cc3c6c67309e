//! `bias_grad` does the same f32 operations in the same order as `cuda/bias.cu`.

use std::ops::Range;

use fearless_simd::prelude::*;
use rayon::prelude::*;

use super::{Rows, abi};
use crate::device::cpu::{self, Format, LaneOrder, Pack, RowSum, Sink, lanewise};
use crate::ops::matmul::Group;
use crate::ops::partials::add_partials;
use crate::tensor::with_float;
use crate::{Result, View, ViewMut};

const CHUNK_ROWS: usize = abi::kBiasChunkRows as usize;

impl<'a> Rows<'a> {
    /// A row that lies in a group, and so has a token.
    fn values<T: Format>(self, row: usize) -> &'a [T] {
        self.dout.row(self.row_token.map_or(row, |table| table.row::<i32>(row)[0] as usize))
    }

    /// Has `compute` make a result of each chunk of each group, in parallel, and then hands `apply`
    /// each group with its chunks' results.
    fn by_chunks(
        self,
        compute: &(dyn Fn(&Group, Range<usize>) -> Vec<f32> + Sync),
        apply: &mut dyn FnMut(&Group, &[Vec<f32>]),
    ) -> Result<()> {
        self.groups.on_host(self.op, self.count, |groups| {
            let of_group = |group: &Group| {
                let first = group.rows.start;
                let chunks = cpu::ranges(group.rows.len(), CHUNK_ROWS);
                chunks.map(|chunk| compute(group, first + chunk.start..first + chunk.end)).collect()
            };
            let results: Vec<Vec<_>> = groups.par_iter().map(of_group).collect();
            groups.iter().zip(&results).for_each(|(group, results)| apply(group, results));
            Ok(())
        })
    }
}

pub(super) fn bias_grad(
    rows: Rows<'_>,
    row_weights: Option<View<'_, f32>>,
    mut dbias: ViewMut<'_, f32>,
) -> Result<()> {
    let sum_chunk = |_: &Group, chunk: Range<usize>| {
        let mut sums = vec![0.0; rows.dout.cols()];
        with_float!(rows.dout.dtype(), T => for row in chunk {
            let weight = row_weights.map_or(1.0, |weights| weights.row(row)[0]);
            let dout = rows.values::<T>(row);
            cpu::vectorize!(simd => add_weighted(simd, dout, weight, &mut sums));
        });
        sums
    };
    rows.by_chunks(&sum_chunk, &mut |group, sums| add_partials(sums, dbias.row_mut(group.expert)))
}

#[inline(always)]
fn add_weighted<S: Simd, T: Format>(simd: S, dout: &[T], weight: f32, sums: &mut [f32]) {
    for (dout, sums) in dout.chunks(Pack::<S>::LEN).zip(sums.chunks_mut(Pack::<S>::LEN)) {
        cpu::prefetch::<S, _>(dout, cpu::LOOKAHEAD);
        let dout = Pack::load(simd, dout);
        let old = Pack::load(simd, sums);
        Sink::new(sums).push(lanewise!(old, dout => old + dout * weight));
    }
}

pub(super) fn row_weights_grad(
    rows: Rows<'_>,
    bias: View<'_, f32>,
    mut drow_weights: ViewMut<'_, f32>,
) -> Result<()> {
    let dots = |group: &Group, chunk: Range<usize>| {
        let bias = bias.row(group.expert);
        with_float!(rows.dout.dtype(), T => {
            let all = chunk.map(|row| rows.values::<T>(row));
            all.map(|dout| cpu::vectorize!(simd => dot(simd, dout, bias))).collect()
        })
    };
    rows.by_chunks(&dots, &mut |group, dots| {
        for (row, dot) in group.rows.clone().zip(dots.iter().flatten()) {
            drow_weights.row_mut::<f32>(row)[0] += dot;
        }
    })
}

#[inline(always)]
fn dot<S: Simd, T: Format>(simd: S, dout: &[T], bias: &[f32]) -> f32 {
    let len = Pack::<S>::LEN;
    let mut sum = RowSum::ZERO;
    for (number, (dout, bias)) in dout.chunks(len).zip(bias.chunks(len)).enumerate() {
        cpu::prefetch::<S, _>(dout, cpu::LOOKAHEAD);
        let dout = Pack::load(simd, dout);
        let bias = Pack::load(simd, bias);
        sum.add(simd, number, lanewise!(dout, bias => dout * bias));
    }
    sum.total(LaneOrder::best_for::<f32>(simd))
}
