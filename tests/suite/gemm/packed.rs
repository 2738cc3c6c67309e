//! Frozen weights in 4 and 8 bits.

use fastrand::Rng;
use fused_moe::DType::{self, BF16, F8E4M3, F8E8M0, F32};
use fused_moe::PackedCodes::{E2m1, E4m3};
use fused_moe::ops::{self, Activation, ActivationGrad, DgradOptions, GemmOptions, Groups};
use fused_moe::{Context, ErrorKind, Matrix, PackedFormat, PackedWeights, View, bf16};

use super::tilings::force;
use super::{ALL_BACKENDS, OWN_KERNELS, on_backends};
use crate::common::property::pick;
use crate::common::{Array, Outcome, Sim, expect_error, skip, tests, tolerance, typed};
use crate::reference::formats::{decode, encode};
use crate::reference::layer::{Rows, round};

tests! {
    every_device: every_code_and_scale_gives_its_weight;
    cuda: many_rows_have_the_bits_of_few, large_stacks_are_widened_in_turns;
    cpu: refuses_what_does_not_fit;
}

/// Block FP8 with both kinds of scales, MXFP4 and NVFP4.
pub const FORMATS: [PackedFormat; 4] = [
    PackedFormat { codes: E4m3, scales: F32, group: 128, has_row_scales: false },
    PackedFormat { codes: E4m3, scales: F8E8M0, group: 128, has_row_scales: false },
    PackedFormat { codes: E2m1, scales: F8E8M0, group: 32, has_row_scales: false },
    PackedFormat { codes: E2m1, scales: F8E4M3, group: 16, has_row_scales: true },
];

fn code_value(format: PackedFormat, code: u8) -> f32 {
    if format.codes == E4m3 {
        return decode(F8E4M3, code.into());
    }
    let magnitude = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code % 8)];
    if code < 8 { magnitude } else { -magnitude }
}

fn scale_value(dtype: DType, bits: u32) -> f32 {
    match (dtype, bits) {
        (F8E8M0, 255) => f32::NAN,
        (F8E8M0, _) => 2f64.powi(bits as i32 - 127) as f32,
        _ => decode(dtype, bits),
    }
}

/// The parts of a stack, row after row, with a code to a byte.
struct Parts {
    codes: Vec<u8>,
    scale_bits: Vec<u32>,
    row_scales: Vec<f32>,
}

impl Parts {
    /// The weights on the device, and their values in f32.
    fn pack(
        &self,
        ctx: &Context,
        format: PackedFormat,
        experts: usize,
        [rows, cols]: [usize; 2],
    ) -> Outcome<(PackedWeights, Rows)> {
        let mut packed = PackedWeights::zeros(ctx, format, experts, [rows, cols])?;
        let bytes = match format.codes {
            E4m3 => self.codes.clone(),
            E2m1 => self.codes.chunks(2).map(|pair| pair[0] | pair[1] << 4).collect(),
        };
        ctx.copy(View::new(&bytes, packed.codes().shape())?, packed.codes_mut())?;
        let shape = packed.scales().shape();
        if format.scales == F32 {
            let scales = Vec::from_iter(self.scale_bits.iter().map(|&bits| f32::from_bits(bits)));
            ctx.copy(View::new(&scales, shape)?, packed.scales_mut().reinterpret::<f32>()?)?;
        } else {
            let scales = Vec::from_iter(self.scale_bits.iter().map(|&bits| bits as u8));
            ctx.copy(View::new(&scales, shape)?, packed.scales_mut().reinterpret::<u8>()?)?;
        }
        if let Some(row_scales) = packed.row_scales_mut() {
            ctx.copy(View::new(&self.row_scales, [experts * rows, 1])?, row_scales)?;
        }
        let value = |row: usize, col: usize| {
            let scale = self.scale_bits[row * shape[1] + col / format.group];
            let row_scale = if format.has_row_scales { self.row_scales[row] } else { 1.0 };
            let code = code_value(format, self.codes[row * cols + col]);
            code * scale_value(format.scales, scale) * row_scale
        };
        let values = (0..experts * rows).map(|row| (0..cols).map(|col| value(row, col)).collect());
        Ok((packed, values.collect()))
    }
}

/// Weights of so few bits that their sums are exact.
pub fn draw(
    ctx: &Context,
    rng: &mut Rng,
    experts: usize,
    [rows, cols]: [usize; 2],
) -> Outcome<(PackedWeights, Rows)> {
    let format = pick(rng, &FORMATS[..if cols % 2 == 0 { 4 } else { 2 }]);
    let all_rows = experts * rows;
    let codes = Vec::from_iter((0..all_rows * cols).map(|_| match format.codes {
        E4m3 => encode(F8E4M3, rng.i32(-6..=6) as f32) as u8,
        E2m1 => rng.u8(..16),
    }));
    let scales = (0..all_rows * cols.div_ceil(format.group)).map(|_| match format.scales {
        F8E8M0 => rng.u32(123..=124),
        dtype => encode(dtype, pick(rng, &[0.0625, 0.09375, 0.125])),
    });
    let scale_bits = scales.collect();
    let row_scales = (0..all_rows).map(|_| pick(rng, &[0.5, 1.0])).collect();
    Parts { codes, scale_bits, row_scales }.pack(ctx, format, experts, [rows, cols])
}

/// Each row has one code among zeros, so a row of ones reads it. The scales have all their bits,
/// so the product must be rounded.
fn every_code_and_scale_gives_its_weight(ctx: &Context) -> Outcome {
    const ROWS: usize = 256;
    const COLS: usize = 48;
    let rng = &mut Rng::with_seed(1);
    let whole = |rows: usize| Matrix::from_slice(ctx, &[0, rows as i32], [2, 1]);
    for format in FORMATS {
        let code = |row: usize| if format.codes == E4m3 { row as u8 } else { row as u8 % 16 };
        let at = |i: usize| if i % COLS == i / COLS % COLS { code(i / COLS) } else { 0 };
        let scale = |_| match format.scales {
            F8E8M0 => rng.u32(20..230),
            F8E4M3 => rng.u32(1..127),
            _ => (rng.f32() + 1e-3).to_bits(),
        };
        let parts = Parts {
            codes: (0..ROWS * COLS).map(at).collect(),
            scale_bits: (0..ROWS * COLS.div_ceil(format.group)).map(scale).collect(),
            row_scales: (0..ROWS).map(|_| rng.f32() + 1e-3).collect(),
        };
        let (packed, values) = parts.pack(ctx, format, 1, [ROWS, COLS])?;
        for dtype in [F32, BF16] {
            let weights = (0..ROWS).map(|row| round(dtype, values[row][row % COLS]));
            let wanted = Array::of_floats(F32, ROWS, &[weights.collect()]);
            on_backends(ctx, ALL_BACKENDS, || {
                let mut out = Matrix::<f32>::zeros(ctx, [1, ROWS])?;
                let offsets = whole(1)?;
                let groups = Groups::from_offsets(&offsets);
                typed!(float T = dtype => {
                    let mut ones = Matrix::<T>::zeros(ctx, [1, COLS])?;
                    ops::cast(ctx, &Matrix::from_slice(ctx, &[1f32; COLS], [1, COLS])?, &mut ones)?;
                    ops::grouped_gemm(ctx, &ones, &packed, groups, &mut out, Default::default())?;
                });
                let name = format!("{format:?} for {dtype}");
                tolerance::within(&Array::read(ctx, out.view())?, &wanted, &name, |_, _| 0.0)
            })?;
        }
    }
    Ok(())
}

/// A GPU has other kernels for few rows, and widens the weights first for many.
fn many_rows_have_the_bits_of_few(ctx: &Context) -> Outcome {
    const FEW: usize = 35;
    const MANY: usize = 300;
    let [n, k] = [272usize, 304];
    let rng = &mut Rng::with_seed(2);
    for format in [FORMATS[0], FORMATS[3]] {
        let codes = (0..3 * n * k)
            .map(|_| if format.codes == E4m3 { rng.u8(..) & 0xF7 } else { rng.u8(..16) });
        let codes = codes.collect();
        let scale_bits = (0..3 * n * k.div_ceil(format.group)).map(|_| match format.scales {
            F32 => (rng.f32() / 256.0).to_bits(),
            _ => rng.u32(1..60),
        });
        let scale_bits = scale_bits.collect();
        let parts =
            Parts { codes, scale_bits, row_scales: (0..3 * n).map(|_| rng.f32()).collect() };
        let (packed, _) = parts.pack(ctx, format, 3, [n, k])?;
        let mut noise = |shape: [usize; 2]| {
            let values = (0..shape[0] * shape[1]).map(|_| bf16::from_f32(rng.f32() - 0.5));
            Matrix::from_slice(ctx, &Vec::from_iter(values), shape)
        };
        let [x, dout, kept] = [noise([MANY, k])?, noise([MANY, n])?, noise([MANY, 2 * k])?];
        let weights = Matrix::from_slice(ctx, &[0.7f32; MANY], [MANY, 1])?;
        let bias = Vec::from_iter((0..3 * n).map(|i| i as f32 / 999.0));
        let bias = Matrix::from_slice(ctx, &bias, [3, n])?;

        let first_rows = |rows: usize| -> Outcome<_> {
            let offsets = Matrix::from_slice(ctx, &[0, 8, 8, rows as i32], [4, 1])?;
            let groups = Groups::from_offsets(&offsets);
            let [x, dout, kept] = [&x, &dout, &kept].map(|all| all.view().slice_rows(..rows));
            let [x, dout] = [x?, dout?];
            let weights = weights.view().slice_rows(..rows)?;
            let zeros = |cols| Matrix::<bf16>::zeros(ctx, [rows, cols]);
            let [mut y, mut activated, mut dx, mut dpre] =
                [zeros(n)?, zeros(n / 2)?, zeros(k)?, zeros(2 * k)?];
            let mut dweights = Matrix::<f32>::zeros(ctx, [rows, 1])?;
            let options = || GemmOptions::default().bias(&bias).row_weights(weights);
            ops::grouped_gemm(ctx, x, &packed, groups, &mut y, options())?;
            ops::grouped_gemm(
                ctx,
                x,
                &packed,
                groups,
                &mut activated,
                options().activation(Activation::swiglu()),
            )?;
            ops::grouped_gemm_dgrad(ctx, dout, &packed, groups, &mut dx, Default::default())?;
            let gradient = ActivationGrad::new(Activation::swiglu(), kept?).row_weights(weights);
            let options = DgradOptions::default().activation(gradient.drow_weights(&mut dweights));
            ops::grouped_gemm_dgrad(ctx, dout, &packed, groups, &mut dpre, options)?;
            let all = [&y, &activated, &dx, &dpre].map(|out| out.view().erase()).into_iter();
            let read =
                |out: View<'_, _>| Ok(out.slice_rows(..FEW)?.reinterpret::<u8>()?.to_vec(ctx)?);
            all.chain([dweights.view().erase()]).map(read).collect::<Outcome<Vec<_>>>()
        };
        on_backends(ctx, OWN_KERNELS, || {
            let with = |tiling, rows| {
                force(ctx, tiling);
                first_rows(rows)
            };
            let few = with("16x64", FEW)?;
            let some = with("128x256 in 3 stages", 200)?;
            let many = with("widened", MANY)?;
            let differ = Vec::from_iter(
                few.iter().cycle().zip(some.iter().chain(&many)).map(|(few, more)| few != more),
            );
            anyhow::ensure!(!differ.contains(&true), "{format:?}: {differ:?}");
            Ok(())
        })?;
    }
    Ok(())
}

fn large_stacks_are_widened_in_turns(ctx: &Context) -> Outcome {
    if Sim::find().is_some() {
        return Err(skip("the simulator would take minutes"));
    }
    force(ctx, "widened");
    // Two of the three experts fit in a gibibyte of bf16.
    let [n, k] = [16384, 12288];
    let mut packed = PackedWeights::zeros(ctx, FORMATS[2], 3, [n, k])?;
    for (expert, codes) in [0x22, 0x44, 0x66].into_iter().enumerate() {
        let own = packed.codes_mut().slice_rows(expert * n..(expert + 1) * n)?;
        ctx.copy(View::new(&vec![codes; n * k / 2], own.shape())?, own)?;
    }
    let scales = packed.scales_mut().reinterpret::<u8>()?;
    ctx.copy(View::new(&vec![127; 3 * n * k / 32], scales.shape())?, scales)?;
    let bias = Matrix::from_slice(ctx, &Vec::from_iter((0..3 * n).map(|i| i as f32)), [3, n])?;
    let x = Matrix::from_slice(ctx, &vec![bf16::ONE; 300 * k], [300, k])?;
    let offsets = Matrix::from_slice(ctx, &[0, 100, 200, 300], [4, 1])?;
    let mut y = Matrix::<f32>::zeros(ctx, [300, n])?;
    let options = GemmOptions::default().bias(&bias);
    ops::grouped_gemm(ctx, &x, &packed, Groups::from_offsets(&offsets), &mut y, options)?;
    let wanted = |i: usize| ((k << (i / n / 100)) + i / n / 100 * n + i % n) as f32;
    anyhow::ensure!(y.to_vec(ctx)?.into_iter().eq((0..300 * n).map(wanted)));

    let offsets = Matrix::from_slice(ctx, &[0, 100, 200, 301], [4, 1])?;
    let groups = Groups::from_offsets(&offsets);
    let result = ops::grouped_gemm(ctx, &x, &packed, groups, &mut y, Default::default());
    let error = result.and_then(|()| ctx.wait()).expect_err("the last group is too long");
    anyhow::ensure!(error.to_string().contains("group 2"), "{error}");
    Ok(())
}

fn refuses_what_does_not_fit(ctx: &Context) -> Outcome {
    let mxfp4 = FORMATS[2];
    for (format, cols, text) in [
        (PackedFormat { scales: BF16, ..mxfp4 }, 32, "`scales` is bf16"),
        (PackedFormat { group: 24, ..mxfp4 }, 48, "`group` is 24"),
        (PackedFormat { group: 0, ..mxfp4 }, 48, "`group` is 0"),
        (mxfp4, 33, "not whole bytes"),
    ] {
        expect_error(
            PackedWeights::zeros(ctx, format, 2, [8, cols]),
            ErrorKind::Argument,
            &[text],
        )?;
    }
    let packed = PackedWeights::zeros(ctx, mxfp4, 2, [8, 32])?;
    let x = Matrix::<bf16>::zeros(ctx, [4, 64])?;
    let mut out = Matrix::<bf16>::zeros(ctx, [4, 8])?;
    let groups = Groups::from_offsets(View::new(&[0, 1, 4], [3, 1])?);
    let result = ops::grouped_gemm(ctx, &x, &packed, groups, &mut out, Default::default());
    expect_error(result, ErrorKind::Argument, &["2 of shape [8, 32], expected 2 of [8, 64]"])
}
