//! The self-test of the tensor-core kernels. A mistake that only hardware shows must be an error,
//! so before its first use on a GPU, each kernel has to agree with the CPU on a small GEMM.

use super::cuda::tiling::Tiling;
use super::{
    ActivationGrad, DgradOptions, GemmOptions, Weights, WgradOptions, dgrad, forward,
    grouped_gemm_wgrad,
};
use crate::device::Backend;
use crate::device::cuda::Cuda;
use crate::ops::{self, Activation, PlanOptions};
use crate::{
    Block, Context, DType, Dyn, Error, ErrorKind, F8E4M3, GemmBackend, Matrix, Operand, OperandMut,
    PackedCodes, PackedFormat, PackedWeights, Quantized, Recipe, Result, Scheme, View, bf16,
};

/// Expert 0 has all tokens: one whole tile and a ragged one. Expert 1 has a few.
const TOKENS: usize = 133;
const EXPERTS: usize = 2;
/// One whole tile across.
const WIDTH: usize = 256;

/// Stands for packed weights of any format, with bf16 activations, as the type of the operands.
pub(crate) const PACKED_CODES: DType = DType::U8;

/// Fails unless this backend's kernels for operands of `dtype` give the right answers on this GPU.
/// The first call for each waits for the device.
pub(crate) fn self_test_gemms(cuda: &Cuda, backend: GemmBackend, dtype: DType) -> Result<()> {
    if cuda.is_self_test {
        return Ok(());
    }
    let mut passed = cuda.tested_gemms();
    if passed.contains(&(backend, dtype)) {
        return Ok(());
    }
    let operands = if dtype == PACKED_CODES { "packed weights" } else { dtype.name() };
    let subject =
        format!("trying the {backend:?} GEMM kernels for {operands} before their first use");
    let found = cuda
        .for_self_test(backend)
        .and_then(|cuda| run_variants(&Context::on(Backend::Cuda(cuda)), dtype))
        .map_err(|error| error.about(&subject))?;
    for (found, wanted) in found.iter().zip(run_variants(&Context::cpu(), dtype)?) {
        let largest = wanted.values.iter().fold(0f32, |largest, value| largest.max(value.abs()));
        let is_near = |(a, b): (&f32, &f32)| (a - b).abs() <= wanted.tolerance * largest;
        if !found.values.iter().zip(&wanted.values).all(is_near) {
            let remedy = match dtype {
                PACKED_CODES => "load the model `dequantized`",
                _ => "set FUSED_MOE_GEMM=cublas or choose `GemmBackend::Cublas`",
            };
            let message = format!(
                "{} came out wrong on this GPU; please report it, and meanwhile {remedy}",
                wanted.name
            );
            return Err(Error::new(ErrorKind::Device, message).about(subject));
        }
    }
    passed.insert((backend, dtype));
    Ok(())
}

struct TestOutput {
    name: &'static str,
    values: Vec<f32>,
    /// Of the largest value: one step of the output's type. A misplaced product errs by far more.
    tolerance: f32,
}

/// A matrix as the kernels under test take it.
#[allow(clippy::large_enum_variant, reason = "three values on the stack, once for each GPU")]
enum TestOperand {
    Bf16(Matrix<bf16>),
    Fp8(Quantized<F8E4M3>),
}

impl TestOperand {
    fn operand(&self) -> Operand<'_, Dyn> {
        match self {
            Self::Bf16(x) => Operand::from(x).erase(),
            Self::Fp8(x) => Operand::from(x).erase(),
        }
    }
}

fn hash(i: usize) -> u64 {
    let mixed = (i as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    (mixed ^ (mixed >> 29)).wrapping_mul(0xBF58_476D_1CE4_E5B9) >> 32
}

/// Values of a few bits, without a pattern, and of another size in the next row or block.
fn noise(ctx: &Context, [rows, cols]: [usize; 2]) -> Result<Matrix<bf16>> {
    let value = |i: usize| {
        let digit = hash(i) % 5;
        let row = i / cols;
        let block = i % cols / 128;
        let divisor = 4 << ((row % 3 / 2 + row / 128 + block) % 2);
        bf16::from_f32((digit as f32 - 2.0) / divisor as f32)
    };
    Matrix::from_slice(ctx, &Vec::from_iter((0..rows * cols).map(value)), [rows, cols])
}

/// FP8 or FP4 weights whose codes are all small.
fn packed_noise(ctx: &Context, codes: PackedCodes, shape: [usize; 2]) -> Result<PackedWeights> {
    if codes == PackedCodes::E4m3 {
        let values = noise(ctx, [EXPERTS * shape[0], shape[1]])?;
        return PackedWeights::quantize_fp8(ctx, values.view(), EXPERTS);
    }
    let format = PackedFormat { codes, scales: DType::F8E8M0, group: 32, has_row_scales: false };
    let mut weights = PackedWeights::zeros(ctx, format, EXPERTS, shape)?;
    let bytes = |shape: [usize; 2], byte: fn(u64) -> u8| {
        Vec::from_iter((0..shape[0] * shape[1]).map(|i| byte(hash(i))))
    };
    let shape = weights.codes().shape();
    ctx.copy(View::new(&bytes(shape, |hash| hash as u8), shape)?, weights.codes_mut())?;
    let shape = weights.scales().shape();
    let exponents = bytes(shape, |hash| 123 + hash as u8 % 2);
    ctx.copy(View::new(&exponents, shape)?, weights.scales_mut().reinterpret::<u8>()?)?;
    Ok(weights)
}

/// Runs every variant of the kernels for operands of `dtype`.
fn run_variants(ctx: &Context, dtype: DType) -> Result<Vec<TestOutput>> {
    let is_fp8 = dtype == DType::F8E4M3;
    // Five steps, so that a stage is used again.
    let k = 5 * if is_fp8 { 128 } else { 64 };
    let ids = (0..TOKENS).flat_map(|token| [0, if token % 13 == 0 { 1 } else { -1 }]);
    let ids = Vec::from_iter(ids);
    let rows = ids.iter().filter(|&&id| id >= 0).count();
    let ids = Matrix::<i32>::from_slice(ctx, &ids, [TOKENS, 2])?;
    let plan = ops::plan(ctx, &ids, PlanOptions::new(EXPERTS).capacity(rows))?;
    let groups = (&plan).into();

    let row_blocks = Scheme::new(Block::B1x128, Recipe::PaddlePow2);
    let input = |shape, scheme| {
        let values = noise(ctx, shape)?;
        if !is_fp8 {
            return Ok(TestOperand::Bf16(values));
        }
        let mut codes = Quantized::scratch(ctx, shape, scheme)?;
        ops::quantize(ctx, &values, &mut codes, Default::default())
            .map(|()| TestOperand::Fp8(codes))
    };
    let weight_blocks = Scheme::new(Block::B128x128, Recipe::PaddlePow2).stacked(EXPERTS);
    let by_token = input([TOKENS, k], row_blocks)?;
    let by_row = input([rows, k], row_blocks)?;
    let weights = input([EXPERTS * WIDTH, k], weight_blocks)?;
    let weights = Weights::Stack(weights.operand());
    let untransposed = noise(ctx, [EXPERTS * k, WIDTH])?;
    let packed = |codes, shape| (dtype == PACKED_CODES).then(|| packed_noise(ctx, codes, shape));
    let fp8 = packed(PackedCodes::E4m3, [WIDTH, k]).transpose()?;
    let fp4 = packed(PackedCodes::E2m1, [k, WIDTH]).transpose()?;
    let (dgrad_weights, dgrad_options): (_, fn(_) -> _) = match is_fp8 {
        true => (weights, DgradOptions::transposed_weights),
        false => (Weights::Stack(Operand::from(&untransposed).erase()), |options| options),
    };
    let weights = fp8.as_ref().map_or(weights, Weights::Packed);
    let dgrad_weights = fp4.as_ref().map_or(dgrad_weights, Weights::Packed);

    let mut outputs = Vec::new();
    let mut note =
        |name, values: Vec<f32>, tolerance| outputs.push(TestOutput { name, values, tolerance });
    let widened = |x: &Matrix<bf16>| -> Result<_> {
        Ok(Vec::from_iter(x.to_vec(ctx)?.into_iter().map(f32::from)))
    };
    const BF16_STEP: f32 = 1.0 / 128.0;

    let mut out = Matrix::<bf16>::scratch(ctx, [rows, WIDTH])?;
    // The other GEMMs have only large tiles.
    for tiling in [Tiling::Small, Tiling::USUAL].into_iter().skip(is_fp8.into()) {
        tiling.force(ctx);
        let linear = OperandMut::from(&mut out).erase();
        forward(ctx, by_row.operand(), weights, groups, linear, GemmOptions::default())?;
        note("the forward GEMM", widened(&out)?, BF16_STEP);

        let options = GemmOptions::default().gather().activation(Activation::swiglu());
        let mut activated = Matrix::<bf16>::scratch(ctx, [rows, WIDTH / 2])?;
        if is_fp8 {
            let mut codes = Quantized::<F8E4M3>::scratch(ctx, activated.shape(), row_blocks)?;
            let out = OperandMut::from(&mut codes).erase();
            forward(ctx, by_token.operand(), weights, groups, out, options)?;
            ops::dequantize(ctx, &codes, &mut activated, Default::default())?;
        } else {
            let out = OperandMut::from(&mut activated).erase();
            forward(ctx, by_token.operand(), weights, groups, out, options)?;
        }
        note("the activation", widened(&activated)?, if is_fp8 { 1.0 / 8.0 } else { BF16_STEP });
        // The next kernels must not pass on these results.
        ctx.fill(&mut activated, 0).and_then(|()| ctx.fill(&mut out, 0))?;
    }

    let options = dgrad_options(DgradOptions::default());
    dgrad(ctx, by_row.operand(), dgrad_weights, groups, out.view_mut().erase(), options)?;
    note("dgrad", widened(&out)?, BF16_STEP);

    let mut dx = noise(ctx, [rows, 2 * WIDTH])?;
    let mut drow_weights = Matrix::<f32>::scratch(ctx, [rows, 1])?;
    let gradient = ActivationGrad::in_place(Activation::swiglu()).drow_weights(&mut drow_weights);
    let options = dgrad_options(DgradOptions::default()).gather().activation(gradient);
    dgrad(ctx, by_token.operand(), dgrad_weights, groups, dx.view_mut().erase(), options)?;
    note("the activation's gradient", widened(&dx)?, BF16_STEP);
    note("the row weights' gradient", drow_weights.to_vec(ctx)?, BF16_STEP);
    if dtype == PACKED_CODES {
        return Ok(outputs);
    }

    let dout = noise(ctx, [rows, WIDTH / 2])?;
    let x = noise(ctx, [TOKENS, WIDTH])?;
    let mut dweights = Matrix::<f32>::scratch(ctx, [EXPERTS * WIDTH / 2, WIDTH])?;
    let options = WgradOptions::default().gather_x();
    let options = if is_fp8 { options.fp8() } else { options };
    grouped_gemm_wgrad(ctx, &dout, &x, groups, &mut dweights, options)?;
    note("wgrad", dweights.to_vec(ctx)?, BF16_STEP);
    Ok(outputs)
}
