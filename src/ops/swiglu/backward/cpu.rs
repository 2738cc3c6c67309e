use fearless_simd::prelude::*;
use rayon::prelude::*;

use super::{SwigluBwdOperands, SwigluBwdWeighting};
use crate::ViewMut;
use crate::device::cpu::{
    self, Format, LaneOrder, Pack, RowSum, SharedRows, Sink, Stores, lanewise,
};
use crate::ops::Plan;
use crate::ops::quantize::cpu::live_rows;
use crate::ops::swiglu::cpu::{SIGMOID_CHUNK, Sigmoids, clamp_up};
use crate::tensor::with_float;

const Y_REPLACES_DY: &str = "in place, `y` is the buffer of `dy`";

pub(super) fn swiglu_bwd(
    matrices: SwigluBwdOperands<'_>,
    weighting: SwigluBwdWeighting<'_>,
    stop_at: Option<&Plan>,
) {
    let rows = live_rows(matrices.dx[0].rows(), stop_at);
    with_float!(matrices.dx[0].dtype(), T => match weighting.limit.is_finite() {
        true => by_row::<T, true>(matrices, weighting, rows),
        false => by_row::<T, false>(matrices, weighting, rows),
    });
}

fn by_row<T: Format, const CLAMPS: bool>(
    SwigluBwdOperands { inputs, dx, y }: SwigluBwdOperands<'_>,
    SwigluBwdWeighting { weights, dweights, limit }: SwigluBwdWeighting<'_>,
    rows: usize,
) {
    let stores = Stores::for_output(dx[0].view());
    let row_bytes = dx[0].region.row_bytes();
    let replaced = || [&dx[0], &dx[1], y.as_ref().expect(Y_REPLACES_DY)].map(ViewMut::view);
    let strides = inputs.unwrap_or_else(replaced).map(|input| input.region.stride_bytes());
    let [dgate, dup] = dx.map(SharedRows::new);
    let y = y.map(SharedRows::new);
    let dweights = dweights.map(|dweights| SharedRows::new(dweights.erase()));
    cpu::ranges(rows, cpu::task_rows(6 * row_bytes)).for_each(|rows| {
        let writer = stores.writer();
        for row in rows {
            // SAFETY: each row is visited once.
            let (dgate, dup, y, dweight) = unsafe {
                let dweight = dweights.as_ref().map(|dweights| dweights.take::<f32>(row));
                (dgate.take::<T>(row), dup.take(row), y.as_ref().map(|y| y.take(row)), dweight)
            };
            let weight = weights.map_or(1.0, |weights| weights.row(row)[0]);
            let state = RowGradient::<CLAMPS> { weight, limit, strides, dweight: RowSum::ZERO };
            let total = match inputs {
                Some(inputs) => {
                    let inputs = inputs.map(|input| input.row(row));
                    let dx = [writer.sink(dgate), writer.sink(dup)];
                    let y = y.map(|y| writer.sink(y));
                    cpu::vectorize!(simd => state.apart(simd, inputs, dx, y))
                }
                None => {
                    let buffers = [dgate, dup, y.expect(Y_REPLACES_DY)];
                    cpu::vectorize!(simd => state.in_place(simd, buffers))
                }
            };
            if let Some(dweight) = dweight {
                dweight[0] = total;
            }
        }
    });
}

/// The work on one row. Either way of doing it returns the gradient of the weight.
struct RowGradient<const CLAMPS: bool> {
    weight: f32,
    limit: f32,
    /// The bytes to the next row of each input, which is fetched meanwhile.
    strides: [usize; 3],
    dweight: RowSum,
}

impl<const CLAMPS: bool> RowGradient<CLAMPS> {
    #[inline(always)]
    fn apart<S: Simd, T: Format>(
        mut self,
        simd: S,
        [gate, up, dy]: [&[T]; 3],
        [mut dgate, mut dup]: [Sink<'_, T>; 2],
        mut y: Option<Sink<'_, T>>,
    ) -> f32 {
        let order = LaneOrder::best_for::<T>(simd);
        let len = Pack::<S>::LEN;
        let mut sigmoids = Sigmoids::new(simd);
        let (up, dy) = (&up[..gate.len()], &dy[..gate.len()]);
        for col in (0..gate.len()).step_by(len) {
            let results =
                self.step(simd, &mut sigmoids, col, [&gate[col..], &up[col..], &dy[col..]]);
            order.push(&mut dgate, results[0]);
            order.push(&mut dup, results[1]);
            if let Some(y) = &mut y {
                order.push(y, results[2]);
            }
        }
        self.dweight.total(order)
    }

    /// The lines were just read, so ordinary stores cost no traffic that streaming would save.
    #[inline(always)]
    fn in_place<S: Simd, T: Format>(mut self, simd: S, [gate, up, dy]: [&mut [T]; 3]) -> f32 {
        let order = LaneOrder::best_for::<T>(simd);
        let len = Pack::<S>::LEN;
        let mut sigmoids = Sigmoids::new(simd);
        let (up, dy) = (&mut up[..gate.len()], &mut dy[..gate.len()]);
        for col in (0..gate.len()).step_by(len) {
            let gate = &mut gate[col..];
            let up = &mut up[col..];
            let dy = &mut dy[col..];
            let results = self.step(simd, &mut sigmoids, col, [gate, up, dy]);
            order.push(&mut Sink::new(gate), results[0]);
            order.push(&mut Sink::new(up), results[1]);
            order.push(&mut Sink::new(dy), results[2]);
        }
        self.dweight.total(order)
    }

    /// The gradients of the gate and of up, and `y`, for the pack at this column. The inputs
    /// begin there.
    #[inline(always)]
    fn step<S: Simd, T: Format>(
        &mut self,
        simd: S,
        sigmoids: &mut Sigmoids<S>,
        col: usize,
        inputs: [&[T]; 3],
    ) -> [Pack<S>; 3] {
        let Self { weight, limit, strides, .. } = *self;
        let [gate, up, dy] = inputs;
        let order = LaneOrder::best_for::<T>(simd);
        if col.is_multiple_of(SIGMOID_CHUNK) {
            sigmoids.prepare(gate, CLAMPS.then_some(limit));
        }
        for (input, stride) in inputs.into_iter().zip(strides) {
            cpu::prefetch::<S, _>(input, stride);
        }
        let gate = order.load(gate);
        let mut u = order.load(up);
        let dy = order.load(dy);
        let g = if CLAMPS { lanewise!(gate => cpu::at_most::<S>(gate, limit)) } else { gate };
        let s = sigmoids.of(col, g);
        let h = lanewise!(g, s => g * s);
        let d = lanewise!(dy => dy * weight);
        let mut to_gate = d;
        let mut to_up = d;
        if CLAMPS {
            to_gate = lanewise!(d, gate => passed::<S>(d, gate, limit));
            to_up = lanewise!(d, u => passed::<S>(d, u.abs(), limit));
            u = lanewise!(u => clamp_up::<S>(u, limit));
        }
        self.dweight.add(simd, col / Pack::<S>::LEN, lanewise!(dy, h, u => dy * (h * u)));
        [
            lanewise!(to_gate, u, s, g, h => to_gate * u * s * (g - h + 1.0)),
            lanewise!(to_up, h => to_up * h),
            lanewise!(h, u => h * u * weight),
        ]
    }
}

/// What the clamp lets through of a gradient. A product with zero, unlike a plain zero, keeps NaN.
#[inline(always)]
fn passed<S: Simd>(gradient: S::f32s, input: S::f32s, limit: f32) -> S::f32s {
    input.simd_gt(limit).select(gradient * 0.0, gradient)
}

#[cfg(test)]
mod tests {
    use crate::device::cpu::testing::{assert_same_bits, same_at_each_level, values};
    use crate::ops::{self, SwigluGrads, SwigluOptions};
    use crate::{Context, Matrix, View};

    #[test]
    fn both_forms_give_the_same_bits_at_each_level() {
        let ctx = Context::cpu();
        let [rows, cols] = [40, 331];
        let x = values::<f32>(rows * 2 * cols);
        let dy = values(rows * cols);
        let weights = values(rows);
        let weights = View::new(&weights, [rows, 1]).unwrap();
        let options = SwigluOptions::default().weights(weights).clamp(7.0);
        let inputs = || {
            [(&x, 2 * cols), (&dy, cols)]
                .map(|(values, cols)| Matrix::from_slice(&ctx, values, [rows, cols]).unwrap())
        };
        let [apart, in_place] = [false, true].map(|in_place| {
            same_at_each_level(|| {
                let ([x, dy], [mut dx, mut y]) = (inputs(), inputs());
                let mut dweights = Matrix::zeros(&ctx, [rows, 1]).unwrap();
                let result = if in_place {
                    let dweights = Some(dweights.view_mut());
                    ops::swiglu_bwd_in_place(&ctx, &mut dx, &mut y, dweights, options)
                } else {
                    let grads = SwigluGrads::new(&mut dx).y(&mut y).dweights(&mut dweights);
                    ops::swiglu_bwd(&ctx, &x, &dy, grads, options)
                };
                result.unwrap();
                [dx, y, dweights].map(|out| out.to_vec(&ctx).unwrap()).concat()
            })
        });
        assert_same_bits(&in_place, &apart);
        let finite_sums = apart.iter().rev().take(rows).filter(|sum| sum.is_finite());
        assert!(finite_sums.count() > rows / 2);
    }
}
