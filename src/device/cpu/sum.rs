//! Sums along a row, in one order at every level.

use fearless_simd::prelude::*;

use super::pack::MAX_LEN;
use super::{LaneOrder, Pack, Sink, lanewise};

/// Column `c` goes to running sum `c % 64`, and those are folded in halves at the end.
///
/// The sums start from +0 and so never are −0: the zeros that pad a pack change nothing.
#[repr(align(64))]
pub(crate) struct RowSum([f32; MAX_LEN]);

impl RowSum {
    pub const ZERO: Self = Self([0.0; MAX_LEN]);

    /// Adds the values of the row's pack with this number.
    #[inline(always)]
    pub fn add<S: Simd>(&mut self, simd: S, number: usize, values: Pack<S>) {
        let sums = &mut self.0[number * Pack::<S>::LEN % MAX_LEN..][..Pack::<S>::LEN];
        let before = Pack::load(simd, sums);
        Sink::new(sums).push(lanewise!(before, values => before + values));
    }

    /// The sum of values that came in this order.
    #[inline(always)]
    pub fn total<S: Simd>(mut self, order: LaneOrder<S>) -> f32 {
        for sums in self.0.chunks_exact_mut(Pack::<S>::LEN) {
            let ordered = order.load(sums);
            Sink::new(sums).push(ordered);
        }
        for half in (0..MAX_LEN.ilog2()).rev().map(|level| 1 << level) {
            let (low, high) = self.0.split_at_mut(half);
            low.iter_mut().zip(high).for_each(|(low, high)| *low += *high);
        }
        self.0[0]
    }
}
