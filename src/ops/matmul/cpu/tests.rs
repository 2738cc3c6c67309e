use super::kernel::KC;
use super::skinny::MAX_ROWS;
use crate::device::cpu::testing::{assert_same_bits, at_each_level, converted};
use crate::device::cpu::{Format, level, level_name, vectorize};
use crate::ops::matmul::{self, Accumulate, Group, GroupedGemm, MatmulOperand, PackedStack};
use crate::{
    Block, Context, DType, F8E4M3, PackedCodes, PackedFormat, PackedWeights, Quantized, Recipe,
    Scheme, View, ViewMut, bf16, ops,
};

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
        [9, 275, 531],
        [50, 64, 32],
        [23, 19, 531],
        [21, 531, 19],
        [53, 8, 300],
        [53, 3, 9],
        [1601, 67, 17],
        [6, 4131, 37],
        [26, 100, 291],
        [105, 1100, 3],
        [900, 24, 259],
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

/// The rows of a batch, which are too many for the kernels of few rows.
const BATCH: usize = MAX_ROWS + 6;

/// Seeded values within ±`scale` / 2.
fn drawn<T: Format>(len: usize, scale: f32) -> Vec<T> {
    let mut rng = fastrand::Rng::with_seed(len as u64);
    converted(&Vec::from_iter((0..len).map(|_| (rng.f32() - 0.5) * scale)))
}

/// `a · b` for groups of `rows` rows, each of which has all of `b`.
fn in_groups_of<T: Format>(rows: usize, a: &[T], b: MatmulOperand<'_>) -> Vec<f32> {
    let [k, n] = b.shape();
    let m = a.len() / k;
    let group = |first| Group { expert: 0, rows: first..m.min(first + rows) };
    let mut out = vec![0.0; m * n];
    let problem = GroupedGemm {
        groups: &Vec::from_iter((0..m).step_by(rows).map(group)),
        a: MatmulOperand::plain(View::new(a, [m, k]).unwrap()),
        b: &|_| Ok(b),
        out: ViewMut::new(&mut out, [m, n]).unwrap().erase(),
        affine: Default::default(),
    };
    problem.run(&Context::cpu(), ["matmul", "a", "b", "out"]).unwrap();
    out
}

/// However they are grouped, rows must get from `weights` what a batch gets from their `values`.
fn check_weights<T: Format>(weights: matmul::Stored<'_>, values: &[f32], scale: f32) {
    let values: Vec<T> = converted(values);
    let plain = View::new(&values, weights.shape()).unwrap().into();
    for (transposed, group_sizes) in
        [(true, &[1, 7, MAX_ROWS, BATCH][..]), (false, &[3, BATCH - 1])]
    {
        let b = MatmulOperand { stored: weights, transposed };
        let a = drawn::<T>(BATCH * b.shape()[0], scale);
        let expected = in_groups_of(BATCH, &a, MatmulOperand { stored: plain, transposed });
        assert!(expected.iter().all(|sum| sum.is_finite()));
        for &rows in group_sizes {
            assert_same_bits(&in_groups_of(rows, &a, b), &expected);
        }
    }
}

fn check_plain<T: Format>(shape: [usize; 2], scale: f32) {
    let values = drawn::<T>(shape[0] * shape[1], scale);
    check_weights::<T>(View::new(&values, shape).unwrap().into(), &converted(&values), scale);
}

#[test]
fn a_row_has_the_same_bits_alone_even_if_its_sums_underflow() {
    at_each_level(|| {
        for (shape, scale) in [([19, 275], 1.0), ([5, 35], 1e-18), ([5, 35], 1e-30)] {
            check_plain::<f32>(shape, scale);
            check_plain::<bf16>(shape, scale);
        }
    });
}

/// Two experts of seeded codes and scales.
fn drawn_packed(format: PackedFormat, [rows, cols]: [usize; 2]) -> PackedWeights {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut weights = PackedWeights::zeros(&Context::cpu(), format, 2, [rows, cols]).unwrap();
    let not_nan = |code: u8| if code & 0x7F == 0x7F { 0 } else { code };
    weights.codes_mut().into_slice().unwrap().fill_with(|| not_nan(rng.u8(..)));
    let scales = weights.scales_mut();
    if format.scales == DType::F32 {
        scales.typed::<f32>().unwrap().into_slice().unwrap().fill_with(|| rng.f32() - 0.5);
    } else {
        scales.reinterpret::<u8>().unwrap().into_slice().unwrap().fill_with(|| rng.u8(110..127));
    }
    if let Some(row_scales) = weights.row_scales_mut() {
        row_scales.into_slice().unwrap().fill_with(|| rng.f32());
    }
    weights
}

/// Of the second expert, at each level.
fn check_packed(weights: &PackedWeights, scale: f32) {
    let format = weights.format();
    let [rows, cols] = weights.shape();
    let value = |row: usize, col: usize| {
        let codes = weights.codes().row::<u8>(row);
        let code = if format.codes == PackedCodes::E4m3 {
            F8E4M3::from_bits(codes[col]).to_f32()
        } else {
            let nibble = usize::from(codes[col / 2] >> (col % 2 * 4) & 15);
            [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][nibble % 8] * [1.0, -1.0][nibble / 8]
        };
        let group = col / format.group;
        let byte = weights.scales().row::<u8>(row)[group];
        let scale = match format.scales {
            DType::F8E8M0 => 2f64.powi(i32::from(byte) - 127) as f32,
            DType::F8E4M3 => F8E4M3::from_bits(byte).to_f32(),
            _ => weights.scales().row::<f32>(row)[group],
        };
        code * scale * weights.row_scales().map_or(1.0, |scales| scales.row::<f32>(row)[0])
    };
    let values = Vec::from_iter((0..rows * cols).map(|i| value(rows + i / cols, i % cols)));
    let stack = PackedStack::of(weights);
    at_each_level(|| {
        check_weights::<f32>(stack.expert(1), &values, scale);
        check_weights::<bf16>(stack.expert(1), &values, scale);
    });
}

#[test]
fn a_row_has_the_same_bits_alone_in_every_packed_format() {
    use PackedCodes::{E2m1, E4m3};
    for (codes, scales, group, has_row_scales) in [
        (E4m3, DType::F32, 128, false),
        (E4m3, DType::F8E8M0, 128, true),
        (E4m3, DType::F8E4M3, 48, false),
        (E2m1, DType::F8E8M0, 32, false),
        (E2m1, DType::F8E4M3, 16, true),
        (E2m1, DType::F32, usize::MAX, false),
    ] {
        for shape in [[17, 1078], [67, 34]] {
            let format = PackedFormat { codes, scales, group, has_row_scales };
            check_packed(&drawn_packed(format, shape), 1.0);
        }
    }
}

#[test]
fn mxfp4_keeps_its_bits_at_the_ends_of_the_scales() {
    let format = PackedFormat {
        codes: PackedCodes::E2m1,
        scales: DType::F8E8M0,
        group: 32,
        has_row_scales: false,
    };
    // A row has more scales than a cache line.
    let mut weights = drawn_packed(format, [70, 2200]);
    for (scales, scale) in [(2..6, 1e30), (1..3, 1e30), (0..9, 1e30), (248..253, 1e-30)] {
        let bytes = weights.scales_mut().reinterpret::<u8>().unwrap().into_slice().unwrap();
        let mut rng = fastrand::Rng::with_seed(2);
        bytes.fill_with(|| rng.u8(scales.clone()));
        check_packed(&weights, scale);
    }
}

#[test]
fn fp8_keeps_its_bits_where_rows_share_their_scales() {
    for (group, cols) in [(128, 580), (256, 1028), (usize::MAX, 300), (128, 302)] {
        let format = PackedFormat {
            codes: PackedCodes::E4m3,
            scales: DType::F32,
            group,
            has_row_scales: false,
        };
        let mut weights = drawn_packed(format, [150, cols]);
        let across = weights.scales().cols();
        let scales = weights.scales_mut().typed::<f32>().unwrap().into_slice().unwrap();
        // The last row of the second panel has scales of its own.
        scales[..across].iter_mut().for_each(|scale| *scale = scale.abs());
        for row in (1..300).filter(|&row| row != 150 + 127) {
            scales.copy_within(..across, row * across);
        }
        check_packed(&weights, 1.0);
    }
}

#[test]
fn an_fp8_stack_is_read_as_it_dequantises() {
    let ctx = Context::cpu();
    let [rows, cols] = [131, 141];
    let shape = [2 * rows, cols];
    let mut values = drawn::<f32>(2 * rows * cols, 1.0);
    let scheme = Scheme::new(Block::B128x128, Recipe::Paddle).stacked(2);
    let mut codes = Quantized::<F8E4M3>::zeros(&ctx, shape, scheme).unwrap();
    ops::quantize(&ctx, View::new(&values, shape).unwrap(), &mut codes, Default::default())
        .unwrap();
    let out = ViewMut::new(&mut values, shape).unwrap();
    ops::dequantize(&ctx, &codes, out, Default::default()).unwrap();
    let stack = PackedStack::of_fp8(codes.view(), [rows, cols]).unwrap();
    at_each_level(|| check_weights::<bf16>(stack.expert(1), &values[rows * cols..], 1.0));
}

#[test]
fn only_the_bf16_instructions_take_subnormals_as_zeros() {
    let b = [bf16::from_f32(1024.0)];
    let b = MatmulOperand::transposed(View::new(&b, [1, 1]).unwrap());
    let subnormal = bf16::MIN_POSITIVE_SUBNORMAL;
    at_each_level(|| {
        let kept = if level_name(level()) == "AVX512BF16" { 0.0 } else { subnormal.to_f32() };
        assert_eq!(in_groups_of(1, &[subnormal], b), [1024.0 * kept]);
    });
}

#[test]
fn a_nan_code_spoils_only_its_own_column() {
    let ones = vec![bf16::ONE; 64 * 128];
    let ctx = Context::cpu();
    let mut weights =
        PackedWeights::quantize_fp8(&ctx, View::new(&ones, [64, 128]).unwrap(), 1).unwrap();
    let codes = weights.codes_mut().into_slice().unwrap();
    codes[3 * 128 + 5] = 0x7F;
    codes[40 * 128 + 126] = 0xFF;
    let stack = PackedStack::of(&weights);
    let b = MatmulOperand { stored: stack.expert(0), transposed: true };
    let expected =
        Vec::from_iter((0..64).map(|col| if col == 3 || col == 40 { f32::NAN } else { 128.0 }));
    at_each_level(|| assert_same_bits(&in_groups_of(1, &ones[..128], b), &expected));
}
