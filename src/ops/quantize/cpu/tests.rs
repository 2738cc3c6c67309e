//! Each form must equal the plain one that is made of f32 values, which no short cut serves.

use crate::device::cpu::testing::{assert_same_bits, at_each_level, converted, values};
use crate::ops::{self, QuantizeOptions};
use crate::{Block, Context, F8E4M3, Matrix, Operand, Quantized, Recipe, Scheme, View, bf16};

type E4m3Matrix = Quantized<F8E4M3>;

fn quantized<'a, X: crate::Element>(
    x: impl Into<Operand<'a, X>>,
    shape: [usize; 2],
    scheme: Scheme,
    options: QuantizeOptions<'_>,
) -> E4m3Matrix {
    let mut out = E4m3Matrix::zeros(&Context::cpu(), shape, scheme).unwrap();
    ops::quantize(&Context::cpu(), x, &mut out, options).unwrap();
    out
}

/// Both forms of `x`, the second from a transposed copy.
fn plain(x: &[f32], [rows, cols]: [usize; 2], scheme: Scheme) -> [E4m3Matrix; 2] {
    let flipped = Vec::from_iter((0..x.len()).map(|i| x[i % rows * cols + i / rows]));
    [(x, [rows, cols]), (&flipped, [cols, rows])].map(|(x, shape)| {
        quantized(View::new(x, shape).unwrap(), shape, scheme, Default::default())
    })
}

#[track_caller]
fn assert_same(found: &E4m3Matrix, expected: &E4m3Matrix) {
    let ctx = &Context::cpu();
    let both = [found.view(), expected.view()];
    let scales = both.map(|matrix| matrix.scales::<f32>().unwrap().to_vec(ctx).unwrap());
    assert_same_bits(&scales[0], &scales[1]);
    let codes = both.map(|matrix| matrix.codes().to_vec(ctx).unwrap());
    assert_same_bits(&codes[0], &codes[1]);
}

/// Ordinary values but for the first row, so that most panels can take short cuts. Some codes are
/// subnormal, and some values zero or too small for any code.
fn input([rows, cols]: [usize; 2]) -> Vec<bf16> {
    let mut x = values::<f32>(rows * cols);
    for (i, x) in x.iter_mut().enumerate().skip(cols) {
        let factor = [1e-4, 1e-7, 0.0].get(i % 701).unwrap_or(&1.0);
        *x = if x.abs() <= 8.0 { *x * factor } else { 1.0 };
    }
    converted(&x)
}

#[test]
fn every_form_of_bf16_at_each_level() {
    // More than a batch of block tiles each way, and ragged.
    let ctx = Context::cpu();
    let shape @ [rows, cols] = [643, 651];
    let narrow = input(shape);
    let x = View::new(&narrow, shape).unwrap();
    let wide = converted(&narrow);
    for block in [Block::B1x128, Block::B1x32, Block::B128x1, Block::B32x1, Block::B128x128] {
        let scheme = Scheme::new(block, Recipe::DeepSeekPow2);
        let [untransposed, transposed] = plain(&wide, shape, scheme);
        at_each_level(|| {
            assert_same(&quantized(x, shape, scheme, Default::default()), &untransposed);
            let [mut first, mut second] =
                [shape, [cols, rows]].map(|shape| E4m3Matrix::zeros(&ctx, shape, scheme).unwrap());
            ops::quantize_both(&ctx, x, &mut first, &mut second, Default::default()).unwrap();
            assert_same(&first, &untransposed);
            assert_same(&second, &transposed);
        });
    }
}

#[test]
fn fp8_is_transposed_through_bf16_only_where_that_is_exact() {
    let ctx = Context::cpu();
    let shape @ [rows, cols] = [259, 300];
    let narrow = input(shape);
    let scheme = Scheme::new(Block::B1x128, Recipe::PaddlePow2);
    for from in
        [scheme, Scheme::new(Block::B1x32, Recipe::Mx), Scheme::new(Block::B1x128, Recipe::Paddle)]
    {
        let x = quantized(View::new(&narrow, shape).unwrap(), shape, from, Default::default());
        let mut wide = Matrix::<f32>::zeros(&ctx, shape).unwrap();
        ops::dequantize(&ctx, &x, &mut wide, Default::default()).unwrap();
        let [_, expected] = plain(&wide.to_vec(&ctx).unwrap(), shape, scheme);
        let options = QuantizeOptions::default().transposed();
        at_each_level(|| assert_same(&quantized(&x, [cols, rows], scheme, options), &expected));
    }
}

#[test]
fn large_transposed_codes_are_streamed_whole() {
    let ctx = Context::cpu();
    let scheme = Scheme::new(Block::B1x128, Recipe::Mx);
    let [rows, cols] = [384, 3900];
    let part = input([rows, cols]);
    let repeats = 12;
    let [_, expected] = plain(&converted(&part), [rows, cols], scheme);
    // Half a block tile more, to end on a single cache line.
    let all = rows * repeats + 64;
    let x = Vec::from_iter(part.iter().copied().cycle().take(all * cols));
    let options = QuantizeOptions::default().transposed();
    let found = quantized(View::new(&x, [all, cols]).unwrap(), [cols, all], scheme, options);
    let [_, end] = plain(&converted(&part[..64 * cols]), [64, cols], scheme);
    for (number, expected) in std::iter::repeat_n(&expected, repeats).chain([&end]).enumerate() {
        let expected = expected.view().codes();
        let found = found
            .view()
            .codes()
            .slice_cols(number * rows..number * rows + expected.cols())
            .unwrap();
        let [found, expected] = [found, expected].map(|codes| codes.to_vec(&ctx).unwrap());
        assert!(
            bytemuck::cast_slice::<_, u8>(&found) == bytemuck::cast_slice::<_, u8>(&expected),
            "part {number}"
        );
    }
}
