//! Data that makes mistakes show.

use std::ops::Range;

use fastrand::Rng;
use fused_moe::DType::{self, I32, I64};

use super::cases::Case;
use crate::common::ops::Routing;
pub use crate::common::property::pick;
use crate::common::{Array, Stage};

/// Zero, infinity, NaN with its payload in the low bits, subnormals, the largest f32 and bf16, and
/// values at and beside the middle between two bf16.
const SPECIAL_BITS: [u32; 12] = [
    0,
    0x7F80_0000,
    0x7F80_0001,
    1,
    0x8000,
    0x1_8000,
    0x40_0000,
    0x7F7F_FFFF,
    0x7F7F_0000,
    0x3F80_8000,
    0x3F81_8000,
    0x3F80_8001,
];

/// Uniform between −1 and 1.
pub fn signed(rng: &mut Rng) -> f32 {
    (2.0 * rng.f64() - 1.0) as f32
}

pub fn special(rng: &mut Rng) -> f32 {
    f32::from_bits(pick(rng, &SPECIAL_BITS) | rng.u32(..2) << 31)
}

pub fn floats(
    dtype: DType,
    [rows, cols]: [usize; 2],
    mut value: impl FnMut(usize, usize) -> f32,
) -> Array {
    let rows: Vec<Vec<f32>> = (0..rows).map(|r| (0..cols).map(|c| value(r, c)).collect()).collect();
    Array::of_floats(dtype, cols, &rows)
}

/// Between −1 and 1.
pub fn uniform(rng: &mut Rng, dtype: DType, shape: [usize; 2]) -> Array {
    floats(dtype, shape, |_, _| signed(rng))
}

/// Any bits at all.
pub fn noise(rng: &mut Rng, dtype: DType, shape: [usize; 2]) -> Array {
    Array::from_fn(dtype, shape, |_, _| rng.u64(..))
}

/// Mixed magnitudes, so that the order of a sum shows in its low bits, and some special values.
pub fn rough(rng: &mut Rng, dtype: DType, shape: [usize; 2]) -> Array {
    floats(dtype, shape, |_, _| match rng.usize(..50) {
        0 => special(rng),
        _ => signed(rng) * 2f32.powi(rng.i32(-10..10)),
    })
}

pub fn index_type(rng: &mut Rng) -> DType {
    pick(rng, &[I32, I64])
}

/// A range that starts within `0..=len` and ends there too.
pub fn range(rng: &mut Rng, len: usize) -> Range<usize> {
    let start = rng.usize(..=len);
    start..rng.usize(start..=len)
}

/// Nothing, or a row to stop at, which may lie past the last.
pub fn stop_at(rng: &mut Rng, rows: usize) -> Option<usize> {
    (rng.usize(..3) == 0).then(|| rng.usize(..rows + 3))
}

/// Each token names distinct experts. None of the slots may be empty, or some, or all, and some
/// experts may get no token.
pub fn routing(rng: &mut Rng, case: Case) -> Routing {
    let Case { rows, experts, topk, alignment, .. } = case;
    let empty = pick(rng, &[0.0, 0.0, 0.0, 0.2, 0.2, 0.2, 0.7, 1.0]);
    let mut pool: Vec<u64> = (0..experts as u64).collect();
    rng.shuffle(&mut pool);
    pool.truncate(rng.usize(topk..=2 * experts));
    let ids = Array::from_fn(index_type(rng), [rows, topk], |_, k| {
        let other = rng.usize(k..pool.len());
        pool.swap(k, other);
        if rng.f64() < empty { !0 } else { pool[k] }
    });
    let routing = Routing { ids, experts, alignment, capacity: None };
    let spare = pick(rng, &[None, None, Some(0), Some(5)]);
    Routing { capacity: spare.map(|spare| routing.rows() + spare), ..routing }
}

impl Stage<'_> {
    /// A random routing, or that of the probe.
    pub fn routing(&mut self, case: Case) -> Routing {
        match &self.probe {
            Some(probe) => probe.routing.clone(),
            None => routing(&mut self.rng, case),
        }
    }
}

/// Rows of `dtype` for a plan and two more, with NaN wherever no slot has the row.
pub fn expert_outputs(rng: &mut Rng, routing: &Routing, dtype: DType, cols: usize) -> Array {
    let row_token = routing.tables().row_token;
    let mut y = rough(rng, dtype, [row_token.len(), cols]).resized(row_token.len() + 2);
    let nan = y.bits[row_token.len()].clone();
    y.bits
        .iter_mut()
        .zip(row_token)
        .filter(|(_, t)| *t < 0)
        .for_each(|(row, _)| row.clone_from(&nan));
    y
}

/// A weight for each slot, a few of them special, and NaN for the empty ones.
pub fn slot_weights(rng: &mut Rng, routing: &Routing) -> Array {
    let ids = routing.ids.ints();
    floats(DType::F32, routing.ids.shape(), |t, k| match ids[t][k] {
        -1 => f32::NAN,
        _ if rng.usize(..30) == 0 => special(rng),
        _ => signed(rng),
    })
}

/// Cuts a matrix into chunks of `rows` rows and a shorter last one, which may be empty.
pub fn chunks(x: &Array, rows: usize) -> Vec<Array> {
    (0..=x.rows()).step_by(rows).map(|first| x.slice(first..x.rows().min(first + rows))).collect()
}
