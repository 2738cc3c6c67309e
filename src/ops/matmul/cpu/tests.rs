use super::super::{Accumulate, Group, GroupedGemm, MatmulOperand};
use super::kernel::KC;
use crate::device::cpu::testing::{assert_same_bits, at_each_level, converted};
use crate::device::cpu::{Format, vectorize};
use crate::{Context, View, ViewMut, bf16};

/// A GEMM of `[m, k]` and `[k, n]`, in which each matrix has a column that is not part of it.
#[derive(Clone, Copy)]
struct Case {
    sizes: [usize; 3],
    transposed: [bool; 2],
    accumulate: Accumulate,
}

/// A matrix as it is stored, with NaN in its last column.
struct Stored<T> {
    values: Vec<T>,
    wide: Vec<f32>,
    shape: [usize; 2],
    transposed: bool,
}

impl<T: Format> Stored<T> {
    fn new(seed: u64, [rows, cols]: [usize; 2], transposed: bool) -> Self {
        let shape = if transposed { [cols, rows + 1] } else { [rows, cols + 1] };
        let mut rng = fastrand::Rng::with_seed(seed);
        let value = |i| if (i + 1) % shape[1] == 0 { f32::NAN } else { rng.f32() - 0.5 };
        let values = converted(&Vec::from_iter((0..shape[0] * shape[1]).map(value)));
        Self { wide: converted(&values), values, shape, transposed }
    }

    fn at(&self, row: usize, col: usize) -> f32 {
        let (row, col) = if self.transposed { (col, row) } else { (row, col) };
        self.wide[row * self.shape[1] + col]
    }

    fn operand(&self) -> MatmulOperand<'_> {
        let view = View::new(&self.values, self.shape).unwrap().slice_cols(..self.shape[1] - 1);
        MatmulOperand { stored: view.unwrap().into(), transposed: self.transposed }
    }
}

/// Whether this level's multiply-add rounds once.
#[inline(always)]
fn is_fused<S: fearless_simd::Simd>(simd: S) -> bool {
    use fearless_simd::prelude::*;
    let x = S::f32s::splat(simd, 1.0 + f32::EPSILON);
    x.mul_add(1.0 - f32::EPSILON, -1.0)[0] != 0.0
}

impl Case {
    /// Two experts share the rows, but for one between them. Each element must have the bits of a
    /// plain loop, which knows nothing of its place, of tiles or of threads.
    fn check<T: Format, Out: Format>(self) {
        let Self { sizes: [m, n, k], transposed, accumulate } = self;
        let a = Stored::<T>::new(1, [m, k], transposed[0]);
        let b = [2, 3].map(|seed| Stored::<T>::new(seed, [k, n], transposed[1]));
        let groups = [Group { expert: 1, rows: 0..1 }, Group { expert: 0, rows: 2..m }];
        let mut out = Stored::<Out>::new(4, [m, n], false);

        let fused = vectorize!(simd => is_fused(simd));
        let mut expected = out.wide.clone();
        for Group { expert, rows } in &groups {
            for (row, col) in rows.clone().flat_map(|row| (0..n).map(move |col| (row, col))) {
                let add = |sum: f32, k_index| {
                    let a = a.at(row, k_index);
                    let b = b[*expert].at(k_index, col);
                    if fused { a.mul_add(b, sum) } else { a * b + sum }
                };
                let partials = (0..k).step_by(KC).map(|at| (at..k.min(at + KC)).fold(0.0, add));
                let start = if accumulate == Accumulate::Yes { out.at(row, col) } else { 0.0 };
                expected[row * (n + 1) + col] = partials.fold(start, |sum, partial| sum + partial);
            }
        }

        let view = ViewMut::new(&mut out.values, out.shape).unwrap().slice_cols(..n).unwrap();
        let b = &|expert: usize| Ok(b[expert].operand());
        let affine = accumulate.into();
        let problem = GroupedGemm { groups: &groups, a: a.operand(), b, out: view.erase(), affine };
        problem.run(&Context::cpu(), ["matmul", "a", "b", "out"]).unwrap();
        assert_same_bits(&out.values, &converted::<f32, Out>(&expected));
    }
}

#[test]
fn every_element_has_the_bits_of_a_plain_loop() {
    // Each size crosses its blocks in turn, and ends inside a vector.
    for sizes in [
        [3, 1, 1],
        [50, 64, 32],
        [23, 19, 531],
        [21, 531, 19],
        [53, 8, 300],
        [53, 3, 9],
        [1601, 67, 17],
    ] {
        for transposed in [[false, true], [false, false], [true, false]] {
            at_each_level(|| {
                let case = Case { sizes, transposed, accumulate: Accumulate::No };
                case.check::<f32, f32>();
                case.check::<bf16, bf16>();
                Case { accumulate: Accumulate::Yes, ..case }.check::<bf16, f32>();
            });
        }
    }
}

#[test]
fn the_number_of_threads_changes_no_bit() {
    for threads in [1, 3, 16] {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        let case =
            Case { sizes: [203, 259, 261], transposed: [false, true], accumulate: Accumulate::Yes };
        pool.install(|| case.check::<f32, f32>());
    }
}
