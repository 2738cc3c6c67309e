//! The grouped GEMMs for types that are known at run time: their checks, and who runs them.

use super::{
    ActivationGrad, DgradOptions, GemmOptions, Groups, Weights, WgradOptions, WgradPrecision, cuda,
    unfused,
};
use crate::device::Op;
use crate::error::ensure;
use crate::ops::Activation;
use crate::ops::activation::WeightSide;
use crate::ops::matmul::{Accumulate, Affine, Direction};
use crate::tensor::Arrangement;
use crate::{
    Block, Context, DType, Dyn, Operand, OperandMut, Result, ScaleLayout, Scheme, View, ViewMut,
};

/// Keeps every row and column number of a kernel, and every count of tiles, within 31 bits.
pub(super) const MAX_SIDE: usize = 1 << 29;

/// An operand with a row for each row of the groups, or for each token.
#[derive(Clone, Copy)]
pub(super) struct RowOperand<'a> {
    pub values: Operand<'a, Dyn>,
    pub gather: bool,
}

/// A GEMM whose groups divide its rows: forward or dgrad.
pub(super) struct RowGemm<'a> {
    pub x: RowOperand<'a>,
    pub weights: Weights<'a>,
    /// `Forward` if each weight has a row for each column of the sums.
    pub direction: Direction,
    pub groups: Groups<'a>,
    /// With an activation, its row weights are the activation's, on the side that this says.
    pub affine: Affine<'a>,
    pub side: WeightSide,
    pub epilogue: Epilogue<'a>,
    pub out: OperandMut<'a, Dyn>,
}

#[allow(clippy::large_enum_variant, reason = "one value on the stack, for the length of a call")]
pub(super) enum Epilogue<'a> {
    Linear,
    Activation { activation: Activation, pre_activation: Option<ViewMut<'a, Dyn>> },
    ActivationGrad(ActivationGrad<'a>),
}

/// A GEMM whose groups divide K, the axis that it sums over.
pub(super) struct Wgrad<'a> {
    pub dout: RowOperand<'a>,
    pub x: RowOperand<'a>,
    pub rows: usize,
    pub groups: Groups<'a>,
    pub dweights: ViewMut<'a, f32>,
    pub options: WgradOptions<'a>,
}

/// The type of an activation's input and output, for operands of this type.
pub(super) fn activation_type(operands: DType) -> DType {
    if operands == DType::F32 { DType::F32 } else { DType::BF16 }
}

fn expect_type(op: Op<'_>, name: &str, found: DType, allowed: &[DType]) -> Result<()> {
    ensure!(
        allowed.contains(&found),
        "{op}: `{name}` is {found}, expected {}",
        Vec::from_iter(allowed.iter().map(|dtype| dtype.name())).join(" or ")
    );
    Ok(())
}

fn expect_sides(op: Op<'_>, name: &str, [rows, cols]: [usize; 2]) -> Result<()> {
    ensure!(
        rows <= MAX_SIDE && (1..=MAX_SIDE).contains(&cols),
        "{op}: `{name}` has shape {:?}, expected at least one column, and sides up to {MAX_SIDE}",
        [rows, cols]
    );
    Ok(())
}

/// Checks that an FP8 matrix is `members` matrices in these blocks.
fn expect_blocks(
    op: Op<'_>,
    name: &str,
    scheme: Scheme,
    block: Block,
    members: usize,
) -> Result<()> {
    ensure!(
        scheme.block() == block
            && scheme.members() == members
            && scheme.arrangement != Arrangement::Groups,
        "{op}: `{name}` is in {scheme:?}, expected a stack of {members} in {block} blocks"
    );
    Ok(())
}

impl RowOperand<'_> {
    fn check(self, op: Op<'_>, name: &str, groups: &Groups<'_>, rows: usize) -> Result<Self> {
        let data = self.values.data;
        expect_type(op, name, data.dtype(), &[DType::F32, DType::BF16, DType::F8E4M3])?;
        expect_sides(op, name, data.shape())?;
        op.expect(name, data, [if self.gather { groups.tokens(op)? } else { rows }, data.cols()])?;
        if let Some((_, scheme)) = self.values.scales {
            expect_blocks(op, name, scheme, Block::B1x128, 1)?;
        }
        Ok(self)
    }

    pub fn cols(&self) -> usize {
        self.values.data.cols()
    }

    pub fn dtype(&self) -> DType {
        self.values.data.dtype()
    }
}

impl Weights<'_> {
    /// Checks that there are `experts` weights of `shape`, for operands of `dtype`.
    fn check(self, op: Op<'_>, experts: usize, shape: [usize; 2], dtype: DType) -> Result<Self> {
        let stack = match self {
            Self::Stack(stack) => stack,
            Self::BlockScaled(_) => return Ok(self),
            Self::Packed(packed) => {
                ensure!(dtype != DType::F8E4M3, "{op}: packed `weights` take f32 or bf16, not FP8");
                ensure!(
                    packed.experts() == experts && packed.shape() == shape,
                    "{op}: `weights` are {} of shape {:?}, expected {experts} of {shape:?}",
                    packed.experts(),
                    packed.shape()
                );
                op.expect_here("weights", packed.codes())?;
                expect_sides(op, "weights", [packed.codes().rows(), shape[1]])?;
                return Ok(self);
            }
        };
        expect_type(op, "weights", stack.data.dtype(), &[dtype])?;
        op.expect("weights", stack.data, [experts * shape[0], shape[1]])?;
        expect_sides(op, "weights", stack.data.shape())?;
        if let Some((_, scheme)) = stack.scales {
            expect_blocks(op, "weights", scheme, Block::B128x128, experts)?;
        }
        Ok(self)
    }
}

/// Checks a matrix that an option gives.
fn expect_optional<T>(
    op: Op<'_>,
    name: &str,
    view: Option<View<'_, T>>,
    shape: [usize; 2],
    dtype: DType,
) -> Result<()> {
    let Some(view) = view else { return Ok(()) };
    expect_type(op, name, view.dtype(), &[dtype])?;
    op.expect(name, view, shape)
}

/// Checks the weights of a GEMM's rows, puts those of either side in `affine`, and says which.
fn merge_weights<'a>(
    op: Op<'_>,
    affine: &mut Affine<'a>,
    input_weights: Option<View<'a, f32>>,
    rows: usize,
) -> Result<WeightSide> {
    expect_optional(op, "row_weights", affine.row_weights, [rows, 1], DType::F32)?;
    expect_optional(op, "input_weights", input_weights, [rows, 1], DType::F32)?;
    if input_weights.is_none() {
        return Ok(WeightSide::Output);
    }
    ensure!(affine.row_weights.is_none(), "{op}: `input_weights` cannot go with `row_weights`");
    ensure!(affine.bias.is_none(), "{op}: `input_weights` cannot go with a `bias`");
    affine.row_weights = input_weights;
    Ok(WeightSide::Input)
}

pub(crate) fn forward(
    ctx: &Context,
    x: Operand<'_, Dyn>,
    weights: Weights<'_>,
    groups: Groups<'_>,
    out: OperandMut<'_, Dyn>,
    options: GemmOptions<'_>,
) -> Result<()> {
    let op = ctx.op("grouped_gemm")?;
    let GemmOptions { gather, mut affine, input_weights, activation, pre_activation } = options;
    let [rows, cols] = out.data.shape();
    groups.expect_usable(op, rows)?;
    op.expect_here("out", out.data.view())?;
    expect_sides(op, "out", [rows, cols])?;
    let x = RowOperand { values: x, gather }.check(op, "x", &groups, rows)?;
    let n = activation.map_or(cols, |activation| activation.input_cols(cols));
    let weights = weights.check(op, groups.count(), [n, x.cols()], x.dtype())?;
    expect_optional(op, "bias", affine.bias, [groups.count(), n], DType::F32)?;
    let side = merge_weights(op, &mut affine, input_weights, rows)?;

    let rounded = activation_type(x.dtype());
    let other = if activation.is_some() { x.dtype() } else { DType::F32 };
    let out_types = [rounded, other];
    expect_type(op, "out", out.data.dtype(), &out_types[..1 + usize::from(rounded != other)])?;
    if let Some((_, scheme)) = &out.scales {
        expect_blocks(op, "out", *scheme, Block::B1x128, 1)?;
    }
    let kept = pre_activation.as_ref().map(ViewMut::view);
    expect_optional(op, "pre_activation", kept, [rows, n], rounded)?;
    let epilogue = match activation {
        Some(activation) => {
            activation.expect_usable(op)?;
            ensure!(
                affine.accumulate == Accumulate::No || kept.is_some(),
                "{op}: with an activation, `accumulate` needs `pre_activation`"
            );
            Epilogue::Activation { activation, pre_activation }
        }
        None => {
            ensure!(kept.is_none(), "{op}: `pre_activation` needs an activation");
            ensure!(side == WeightSide::Output, "{op}: `input_weights` needs an activation");
            Epilogue::Linear
        }
    };
    RowGemm { x, weights, direction: Direction::Forward, groups, affine, side, epilogue, out }
        .run(op)
}

pub(crate) fn dgrad(
    ctx: &Context,
    dout: Operand<'_, Dyn>,
    weights: Weights<'_>,
    groups: Groups<'_>,
    dx: ViewMut<'_, Dyn>,
    options: DgradOptions<'_>,
) -> Result<()> {
    let op = ctx.op("grouped_gemm_dgrad")?;
    let DgradOptions { gather, transposed_weights, mut affine, activation } = options;
    let [rows, cols] = dx.shape();
    groups.expect_usable(op, rows)?;
    op.expect_here("dx", dx.view())?;
    expect_sides(op, "dx", [rows, cols])?;
    let x = RowOperand { values: dout, gather }.check(op, "dout", &groups, rows)?;
    let rounded = activation_type(x.dtype());
    if activation.is_some() || dx.dtype() != DType::F32 {
        expect_type(op, "dx", dx.dtype(), &[rounded])?;
    }

    let mut k = cols;
    let mut side = WeightSide::Output;
    if let Some(gradient) = &activation {
        if gradient.activation.is_gated() {
            ensure!(cols % 2 == 0, "{op}: `dx` has {cols} columns, expected an even number");
            k /= 2;
        }
        gradient.activation.expect_usable(op)?;
        expect_optional(op, "pre_activation", gradient.pre_activation, [rows, cols], rounded)?;
        affine.row_weights = gradient.row_weights;
        side = merge_weights(op, &mut affine, gradient.input_weights, rows)?;
        let drow_weights = gradient.drow_weights.as_ref().map(ViewMut::view);
        expect_optional(op, "drow_weights", drow_weights, [rows, 1], DType::F32)?;
        let activated = gradient.activated.as_ref().map(ViewMut::view);
        expect_optional(op, "activated", activated, [rows, k], rounded)?;
        ensure!(
            affine.accumulate == Accumulate::No || activated.is_some(),
            "{op}: with an activation, `accumulate` needs `activated`"
        );
    }
    let (direction, shape) = if transposed_weights {
        expect_type(op, "dout", x.dtype(), &[DType::F8E4M3])?;
        (Direction::Forward, [k, x.cols()])
    } else {
        (Direction::Backward, [x.cols(), k])
    };
    let weights = weights.check(op, groups.count(), shape, x.dtype())?;
    let epilogue = activation.map_or(Epilogue::Linear, Epilogue::ActivationGrad);
    let out = OperandMut::plain(dx);
    RowGemm { x, weights, direction, groups, affine, side, epilogue, out }.run(op)
}

impl RowGemm<'_> {
    pub fn activation(&self) -> Option<Activation> {
        match &self.epilogue {
            Epilogue::Linear => None,
            Epilogue::Activation { activation, .. } => Some(*activation),
            Epilogue::ActivationGrad(gradient) => Some(gradient.activation),
        }
    }

    /// Whether a plain GEMM and the `swiglu` ops make up the epilogue.
    fn has_separable_epilogue(&self) -> bool {
        let Some(activation) = self.activation() else { return self.affine.is_identity() };
        Affine { row_weights: None, ..self.affine }.is_identity()
            && activation.is_swiglu()
            && self.side == WeightSide::Output
    }

    fn run(self, op: Op<'_>) -> Result<()> {
        let ctx = op.context();
        if let Some(scale) = self.affine.scale {
            ensure!(scale.is_finite(), "{op}: `scale` is {scale}, expected a finite number");
            ensure!(self.activation().is_none(), "{op}: `scale` cannot go with an activation");
        }
        let is_separable = self.has_separable_epilogue();
        let suits_cublas = match self.weights {
            Weights::Stack(stack) => [self.x.values, stack].iter().all(unfused::fits_bf16),
            Weights::Packed(_) => false,
            Weights::BlockScaled(_) => {
                ensure!(is_separable, "{op}: cuBLASLt's FP8 GEMM has no epilogue but SwiGLU");
                return unfused::row_gemm(op, self);
            }
        };
        match ctx.as_cuda() {
            Some(gpu) if ctx.fuses_gemms() || !(suits_cublas && is_separable) => {
                cuda::row_gemm(gpu, op, self)
            }
            _ => unfused::row_gemm(op, self),
        }
    }
}

pub(crate) fn wgrad(
    ctx: &Context,
    dout: Operand<'_, Dyn>,
    x: Operand<'_, Dyn>,
    groups: Groups<'_>,
    dweights: ViewMut<'_, f32>,
    options: WgradOptions<'_>,
) -> Result<()> {
    let op = ctx.op("grouped_gemm_wgrad")?;
    let dout = RowOperand { values: dout, gather: options.gather_dout };
    let x = RowOperand { values: x, gather: options.gather_x };
    let rows = match [dout, x].into_iter().find(|operand| !operand.gather) {
        Some(dense) => dense.values.data.rows(),
        None => groups.row_token(op, MAX_SIDE)?.rows(),
    };
    groups.expect_usable(op, rows)?;
    for (name, operand) in [("dout", dout), ("x", x)] {
        operand.check(op, name, &groups, rows)?;
        let layout = operand.values.scales.map_or(ScaleLayout::RowMajor, |(_, s)| s.layout());
        ensure!(layout == ScaleLayout::RowMajor, "{op}: `{name}` has {layout:?} scales");
    }
    if options.precision == WgradPrecision::Plain {
        expect_type(op, "dout", dout.dtype(), &[DType::F32, DType::BF16])?;
        expect_type(op, "x", x.dtype(), &[dout.dtype()])?;
    }
    let experts = groups.count();
    let listed = options.trained.map_or(experts, <[bool]>::len);
    ensure!(listed == experts, "{op}: `trained` has {listed} entries, expected {experts}");
    let trained = (0..experts).filter(|&expert| options.is_trained(expert)).count();
    op.expect("dweights", dweights.view(), [trained * dout.cols(), x.cols()])?;

    let gemm = Wgrad { dout, x, rows, groups, dweights, options };
    match ctx.as_cuda() {
        Some(gpu) if ctx.fuses_gemms() && options.precision != WgradPrecision::Fp8ByCublasLt => {
            cuda::wgrad(gpu, op, gemm)
        }
        _ => unfused::wgrad(op, gemm),
    }
}
