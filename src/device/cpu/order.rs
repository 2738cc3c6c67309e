//! The order of the elements in a pack.

use fearless_simd::prelude::*;

use super::{Format, Pack, Sink, on_avx2};

/// How a kernel's packs hold their elements. One that computes each element by itself is free to
/// choose, as long as all its packs agree.
#[derive(Clone, Copy)]
pub(crate) struct LaneOrder<S> {
    simd: S,
    /// The second and third group of four change places in every 16 elements. That is how AVX2
    /// converts bf16 with the fewest instructions.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    shuffled: bool,
}

impl<S: Simd> LaneOrder<S> {
    /// The fastest for a kernel that mostly reads `T`.
    #[inline(always)]
    pub fn best_for<T: Format>(simd: S) -> Self {
        Self { simd, shuffled: T::IS_BF16 }
    }

    /// Like [`Pack::load`].
    #[inline(always)]
    pub fn load<T: Format>(self, values: &[T]) -> Pack<S> {
        on_avx2!(self.simd, avx2 => if T::IS_BF16 && self.shuffled {
            let mut spare = std::mem::MaybeUninit::uninit();
            let values = super::padded::<T, 32>(values, &mut spare);
            return avx2.widen_shuffled([super::vector(self.simd, values, 0).bitcast(), super::vector(self.simd, values, 1).bitcast()]);
        });
        self.exchange(Pack::load(self.simd, values))
    }

    /// Like [`Sink::push`].
    #[inline(always)]
    pub fn push<T: Format>(self, out: &mut Sink<'_, T>, pack: Pack<S>) {
        on_avx2!(self.simd, avx2 => if T::IS_BF16 && self.shuffled {
            let Pack([a, b, c, d]) = pack;
            let vectors = [avx2.round_to_bf16(a, b).to_bytes(), avx2.round_to_bf16(c, d).to_bytes()];
            return out.push_vectors::<S>(&vectors);
        });
        out.push(self.exchange(pack));
    }

    /// Turns the order of memory into this one, or back.
    #[inline(always)]
    pub fn exchange(self, pack: Pack<S>) -> Pack<S> {
        on_avx2!(self.simd, avx2 => if self.shuffled {
            return avx2.exchange(pack);
        });
        pack
    }
}
