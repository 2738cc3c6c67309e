//! The grouped GEMMs for types that are known at run time: their checks, and who runs them.

use super::{
    Activation, ActivationGrad, DgradOptions, GemmOptions, Groups, WgradOptions, WgradPrecision,
    cuda, unfused,
};
use crate::device::Op;
use crate::error::ensure;
use crate::ops::matmul::scaled::ScaledWeight;
use crate::ops::matmul::{Affine, Direction};
use crate::tensor::Arrangement;
use crate::{
    Block, Context, DType, Dyn, Operand, OperandMut, Result, ScaleLayout, Scheme, View, ViewMut,
};

/// Keeps every row and column number of a kernel, and every count of tiles, within 31 bits.
pub(super) const MAX_SIDE: usize = 1 << 29;

/// The experts' weights.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Weights<'a> {
    Stack(Operand<'a, Dyn>),
    /// In the forms that cuBLASLt takes, which checks their shapes.
    BlockScaled(&'a [ScaledWeight]),
}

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
    pub epilogue: Epilogue<'a>,
    pub out: OperandMut<'a, Dyn>,
}

pub(super) enum Epilogue<'a> {
    Linear(Affine<'a>),
    Activation {
        activation: Activation,
        affine: Affine<'a>,
        pre_activation: Option<ViewMut<'a, Dyn>>,
    },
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
        let Self::Stack(stack) = self else { return Ok(self) };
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

pub(crate) fn forward(
    ctx: &Context,
    x: Operand<'_, Dyn>,
    weights: Weights<'_>,
    groups: Groups<'_>,
    out: OperandMut<'_, Dyn>,
    options: GemmOptions<'_>,
) -> Result<()> {
    let op = ctx.op("grouped_gemm")?;
    let GemmOptions { gather, affine, activation, pre_activation } = options;
    let [rows, cols] = out.data.shape();
    groups.expect_usable(op, rows)?;
    op.expect_here("out", out.data.view())?;
    expect_sides(op, "out", [rows, cols])?;
    let x = RowOperand { values: x, gather }.check(op, "x", &groups, rows)?;
    let n = if activation.is_some() { 2 * cols } else { cols };
    let weights = weights.check(op, groups.count(), [n, x.cols()], x.dtype())?;
    expect_optional(op, "bias", affine.bias, [groups.count(), n], DType::F32)?;
    expect_optional(op, "row_weights", affine.row_weights, [rows, 1], DType::F32)?;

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
            Epilogue::Activation { activation, affine, pre_activation }
        }
        None => {
            ensure!(kept.is_none(), "{op}: `pre_activation` needs an activation");
            Epilogue::Linear(affine)
        }
    };
    RowGemm { x, weights, direction: Direction::Forward, groups, epilogue, out }.run(op)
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
    let DgradOptions { gather, transposed_weights, activation } = options;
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
    if let Some(gradient) = &activation {
        ensure!(cols % 2 == 0, "{op}: `dx` has {cols} columns, expected an even number");
        k /= 2;
        gradient.activation.expect_usable(op)?;
        expect_optional(op, "pre_activation", gradient.pre_activation, [rows, cols], rounded)?;
        expect_optional(op, "row_weights", gradient.row_weights, [rows, 1], DType::F32)?;
        let drow_weights = gradient.drow_weights.as_ref().map(ViewMut::view);
        expect_optional(op, "drow_weights", drow_weights, [rows, 1], DType::F32)?;
        let activated = gradient.activated.as_ref().map(ViewMut::view);
        expect_optional(op, "activated", activated, [rows, k], rounded)?;
    }
    let (direction, shape) = if transposed_weights {
        expect_type(op, "dout", x.dtype(), &[DType::F8E4M3])?;
        (Direction::Forward, [k, x.cols()])
    } else {
        (Direction::Backward, [x.cols(), k])
    };
    let weights = weights.check(op, groups.count(), shape, x.dtype())?;
    let epilogue = activation.map_or(Epilogue::Linear(Affine::default()), Epilogue::ActivationGrad);
    RowGemm { x, weights, direction, groups, epilogue, out: OperandMut::plain(dx) }.run(op)
}

impl RowGemm<'_> {
    fn run(self, op: Op<'_>) -> Result<()> {
        let ctx = op.context();
        let Weights::Stack(stack) = self.weights else { return unfused::row_gemm(op, self) };
        let is_plain = match &self.epilogue {
            Epilogue::Linear(affine) => affine.bias.or(affine.row_weights).is_none(),
            Epilogue::Activation { affine, .. } => affine.bias.is_none(),
            Epilogue::ActivationGrad(_) => true,
        };
        let suits_cublas = is_plain && [self.x.values, stack].iter().all(unfused::fits_bf16);
        match ctx.as_cuda() {
            Some(gpu) if ctx.fuses_gemms() || !suits_cublas => cuda::row_gemm(gpu, op, stack, self),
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
