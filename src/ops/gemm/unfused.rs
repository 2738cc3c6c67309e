//! The grouped GEMMs in separate steps, around the CPU's kernel or cuBLAS: gather, dequantise,
//! multiply, activate.

use super::checked::{Epilogue, RowGemm, RowOperand, Wgrad, activation_type};
use super::{ActivationGrad, Groups, Weights, WgradPrecision};
use crate::device::Op;
use crate::ops::dispatch::unzip_any_type;
use crate::ops::matmul::{self, Accumulate, Affine, Direction, Group, PackedStack, Rows, scaled};
use crate::ops::quantize::quantize_any_type;
use crate::ops::swiglu::swiglu_of_any_type;
use crate::ops::{self, SwigluGrads, SwigluOptions};
use crate::tensor::with_float;
use crate::{
    Block, Context, DType, Dyn, F8E4M3, Float, Matrix, Operand, OperandMut, Quantized,
    QuantizedView, Recipe, Result, Scheme, View, ViewMut, bf16,
};

/// How wgrad quantises: it sums over rows, so blocks run down the columns.
pub(super) const WGRAD_RECIPE: Recipe = Recipe::PaddlePow2;

/// Whether an FP8 operand's values are exactly bf16, so that a bf16 GEMM adds the very same
/// products.
pub(super) fn fits_bf16(x: &Operand<'_, Dyn>) -> bool {
    x.scales.is_none_or(|(_, scheme)| scheme.recipe().is_pow2())
}

/// An operand with a row for each row of the groups.
#[allow(clippy::large_enum_variant, reason = "one value on the stack, for the length of a call")]
enum GatheredOperand<'a> {
    Given(Operand<'a, Dyn>),
    /// The tokens, and the token of each row, for the CPU's kernel.
    LookedUp(View<'a, Dyn>, &'a [i32]),
    Gathered(Matrix<Dyn>),
    GatheredFp8(Quantized<F8E4M3>),
}

impl<'a> GatheredOperand<'a> {
    /// For a GEMM that reads the operand as it is.
    fn of(op: Op<'_>, x: RowOperand<'a>, groups: &Groups<'a>, rows: usize) -> Result<Self> {
        if x.gather && x.values.scales.is_none() && !op.context().is_cuda() {
            return Ok(Self::LookedUp(x.values.data, groups.row_token(op, rows)?.as_slice()?));
        }
        Self::dense(op, x, groups, rows)
    }

    fn dense(op: Op<'_>, x: RowOperand<'a>, groups: &Groups<'_>, rows: usize) -> Result<Self> {
        if !x.gather {
            return Ok(Self::Given(x.values));
        }
        let ctx = op.context();
        let shape = [rows, x.cols()];
        let rows = groups.plan_rows(op, rows)?;
        Ok(match x.values.scales {
            Some((_, scheme)) => {
                let mut out = Quantized::scratch(ctx, shape, scheme)?;
                unzip_any_type(ctx, x.values, rows, OperandMut::from(&mut out).erase())?;
                Self::GatheredFp8(out)
            }
            None => {
                let mut out = Matrix::scratch_of(ctx, shape, x.dtype())?;
                unzip_any_type(ctx, x.values, rows, OperandMut::plain(out.view_mut()))?;
                Self::Gathered(out)
            }
        })
    }

    fn rows(&self) -> Rows<'_, Dyn> {
        let table = if let Self::LookedUp(_, table) = self { Some(*table) } else { None };
        Rows { view: self.operand().data, table }
    }

    /// Without any table.
    fn operand(&self) -> Operand<'_, Dyn> {
        match self {
            Self::Given(x) => *x,
            Self::LookedUp(tokens, _) => Operand::plain(*tokens),
            Self::Gathered(x) => Operand::plain(x.view()),
            Self::GatheredFp8(x) => Operand::from(x).erase(),
        }
    }
}

fn as_e4m3(x: QuantizedView<'_, Dyn>) -> Result<QuantizedView<'_, F8E4M3>> {
    Ok(QuantizedView { codes: x.codes.typed()?, scales: x.scales, scheme: x.scheme })
}

fn dequantize(ctx: &Context, x: QuantizedView<'_, Dyn>, out: ViewMut<'_, Dyn>) -> Result<()> {
    match out.dtype() {
        DType::F32 => ops::dequantize(ctx, as_e4m3(x)?, out.typed::<f32>()?, Default::default()),
        _ => ops::dequantize(ctx, as_e4m3(x)?, out.typed::<bf16>()?, Default::default()),
    }
}

fn dequantized(ctx: &Context, x: QuantizedView<'_, Dyn>, dtype: DType) -> Result<Matrix<Dyn>> {
    let mut out = Matrix::scratch_of(ctx, x.shape(), dtype)?;
    dequantize(ctx, x, out.view_mut()).map(|()| out)
}

/// The multiplication of a `RowGemm`.
#[derive(Clone, Copy)]
struct UnfusedGemm<'a> {
    ctx: &'a Context,
    x: &'a GatheredOperand<'a>,
    weights: Weights<'a>,
    direction: Direction,
    experts: usize,
    groups: &'a [Group],
}

impl UnfusedGemm<'_> {
    fn write(self, affine: Affine<'_>, out: ViewMut<'_, Dyn>) -> Result<()> {
        let Self { ctx, groups, direction, .. } = self;
        let x = self.x.rows();
        // A plan's table ends at its capacity, and so do its groups.
        let mut out = out.slice_rows(..x.shape()[0])?;
        let stack = match self.weights {
            Weights::Stack(stack) => stack,
            Weights::Packed(packed) => {
                let packed = PackedStack::of(packed);
                let weight = |expert| Ok(packed.expert(expert));
                return matmul::grouped_matmul(ctx, groups, direction, x, weight, affine, out);
            }
            Weights::BlockScaled(all) => {
                let x = as_e4m3(self.x.operand().quantized().expect("the layer gives these FP8"))?;
                let weight = |expert: usize| Ok(&all[expert]);
                return scaled::grouped_matmul(ctx, groups, direction, x, weight, out.typed()?);
            }
        };
        let [rows, cols] = [stack.data.rows() / self.experts.max(1), stack.data.cols()];
        let (Some(x), Some(weights)) = (self.x.operand().quantized(), stack.quantized()) else {
            let weight =
                |expert| stack.data.slice_rows(expert * rows..(expert + 1) * rows).map(Into::into);
            return matmul::grouped_matmul(ctx, groups, direction, x, weight, affine, out);
        };

        let dtype =
            if [self.x.operand(), stack].iter().all(fits_bf16) { DType::BF16 } else { DType::F32 };
        let x = dequantized(ctx, x, dtype)?;
        if !ctx.is_cuda()
            && let Some(packed) = PackedStack::of_fp8(as_e4m3(weights)?, [rows, cols])
        {
            let weight = |expert| Ok(packed.expert(expert));
            return matmul::grouped_matmul(
                ctx,
                groups,
                direction,
                x.view().into(),
                weight,
                affine,
                out,
            );
        }
        // A grouped call needs all its weights at once. The CPU gains nothing from one.
        let together = if ctx.is_cuda() && groups.len() > 1 { self.experts } else { 1 };
        let mut wide = Matrix::scratch_of(ctx, [together * rows, cols], dtype)?;
        let place = |expert: usize| expert % together * rows..(expert % together + 1) * rows;
        groups.chunks(together).try_for_each(|groups| {
            for &Group { expert, .. } in groups {
                dequantize(
                    ctx,
                    weights.member(expert)?,
                    wide.view_mut().slice_rows(place(expert))?,
                )?;
            }
            let weight = |expert| wide.view().slice_rows(place(expert)).map(Into::into);
            let x = x.view().into();
            matmul::grouped_matmul(ctx, groups, direction, x, weight, affine, out.view_mut())
        })
    }

    /// The sums of a GEMM whose activation's gradient follows, and that gradient.
    fn differentiate<T: Float>(
        self,
        gradient: ActivationGrad<'_>,
        affine: Affine<'_>,
        options: SwigluOptions<'_>,
        dx: ViewMut<'_, T>,
    ) -> Result<()> {
        let ctx = self.ctx;
        let shape = [dx.rows(), dx.cols() / gradient.activation.input_cols(1)];
        let mut activated = gradient.activated.map(ViewMut::typed::<T>).transpose()?;
        // In place, the activation's output replaces its gradient.
        let lent = activated.take_if(|_| gradient.pre_activation.is_none());
        let mut own = Matrix::<T>::scratch(ctx, if lent.is_some() { [0, 0] } else { shape })?;
        let mut dy = lent.unwrap_or(own.view_mut());
        if let (Accumulate::Yes, Some(old)) = (affine.accumulate, &activated) {
            ctx.copy(old, &mut dy)?;
        }
        self.write(affine, dy.view_mut().erase())?;
        let Some(pre_activation) = gradient.pre_activation else {
            return ops::swiglu_bwd_in_place(ctx, dx, dy, gradient.drow_weights, options);
        };
        let mut grads = SwigluGrads::new(dx);
        if let Some(drow_weights) = gradient.drow_weights {
            grads = grads.dweights(drow_weights);
        }
        if let Some(activated) = activated {
            grads = grads.y(activated);
        }
        ops::swiglu_bwd(ctx, pre_activation.typed::<T>()?, dy.view(), grads, options)
    }
}

pub(super) fn row_gemm(op: Op<'_>, gemm: RowGemm<'_>) -> Result<()> {
    let RowGemm { x, weights, direction, groups, affine, side, epilogue, out } = gemm;
    let ctx = op.context();
    let [rows, cols] = out.data.shape();
    let rounded = activation_type(x.dtype());
    groups.on_host(op, rows, |host| {
        let x = GatheredOperand::of(op, x, &groups, rows)?;
        let experts = groups.count();
        let unfused = UnfusedGemm { ctx, x: &x, weights, direction, experts, groups: host };
        let unweighted = Affine { row_weights: None, ..affine };
        let options = |activation| SwigluOptions::of(activation, affine.row_weights, side);
        match epilogue {
            Epilogue::Linear => unfused.write(affine, out.data),
            Epilogue::Activation { activation, pre_activation } => {
                let own_rows = if pre_activation.is_some() { 0 } else { rows };
                let own_shape = [own_rows, activation.input_cols(cols)];
                let mut own = Matrix::scratch_of(ctx, own_shape, rounded)?;
                let mut sums = pre_activation.unwrap_or(own.view_mut());
                unfused.write(unweighted, sums.view_mut())?;
                swiglu_of_any_type(ctx, sums.view().into(), out, options(activation))
            }
            Epilogue::ActivationGrad(gradient) => with_float!(rounded, T => {
                let options = options(gradient.activation);
                unfused.differentiate::<T>(gradient, unweighted, options, out.data.typed()?)
            }),
        }
    })
}

/// What an FP8 wgrad sees of one group's rows.
fn through_fp8(ctx: &Context, x: Operand<'_, Dyn>) -> Result<Matrix<Dyn>> {
    let scheme = Scheme::new(Block::B128x1, WGRAD_RECIPE);
    let mut codes = Quantized::<F8E4M3>::scratch(ctx, x.data.shape(), scheme)?;
    quantize_any_type(ctx, x, codes.view_mut().erase(), Default::default())?;
    dequantized(ctx, codes.view().erase(), DType::BF16)
}

pub(super) fn wgrad(op: Op<'_>, gemm: Wgrad<'_>) -> Result<()> {
    let Wgrad { dout, x, rows, groups, dweights, options } = gemm;
    let ctx = op.context();
    let height = dout.cols();
    groups.on_host(op, rows, |host| {
        let gathered = |x| match options.precision {
            WgradPrecision::Plain => GatheredOperand::of(op, x, &groups, rows),
            _ => GatheredOperand::dense(op, x, &groups, rows),
        };
        let dout = gathered(dout)?;
        let x = gathered(x)?;
        let trained = (0..groups.count()).filter(|&expert| options.is_trained(expert));
        let is_plain = options.precision == WgradPrecision::Plain;
        let mut plain = Vec::with_capacity(if is_plain { host.len() } else { 0 });
        let mut rest = dweights;
        for expert in trained {
            let dweight;
            (dweight, rest) = rest.split_rows(height)?;
            let at = host.binary_search_by_key(&expert, |group| group.expert).ok();
            let Some(at) = at.filter(|&at| !host[at].rows.is_empty()) else {
                if options.accumulate == Accumulate::No {
                    ctx.fill(dweight, 0)?;
                }
                continue;
            };
            let rows = &host[at].rows;
            match options.precision {
                WgradPrecision::Plain => {
                    let dout = dout.rows().slice_rows(rows.clone())?;
                    plain.push(matmul::Dweight {
                        dout,
                        x: x.rows().slice_rows(rows.clone())?,
                        dweight,
                    });
                }
                WgradPrecision::Fp8 => {
                    let dout = through_fp8(ctx, dout.operand().slice_rows(rows.clone())?)?;
                    let x = through_fp8(ctx, x.operand().slice_rows(rows.clone())?)?;
                    let [dout, x] = [dout.view().into(), x.view().into()];
                    matmul::matmul_dweight(ctx, dout, x, dweight, options.accumulate)?;
                }
                WgradPrecision::Fp8ByCublasLt => {
                    let dout = dout.operand().slice_rows(scaled::padded_rows(&host[at]))?;
                    let x = x.operand().slice_rows(scaled::padded_rows(&host[at]))?;
                    scaled::add_matmul_dweight(ctx, dout, x, WGRAD_RECIPE, dweight)?;
                }
            }
        }
        matmul::matmul_dweights(ctx, plain, options.accumulate)
    })
}
