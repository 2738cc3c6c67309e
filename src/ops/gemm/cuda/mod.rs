//! The grouped GEMMs on our own kernels.

mod launch;
pub(super) mod router;
pub(super) mod tiling;
mod widened;

use launch::{GemmLaunch, KernelOperand, is_aligned, sum_gemm_partials, value_type};

use super::checked::{Epilogue, MAX_SIDE, RowGemm, RowOperand, Wgrad, activation_type};
use super::groups::GroupBounds;
use super::unfused::WGRAD_RECIPE;
use super::{Groups, Weights, WgradPrecision, abi};
use crate::device::Op;
use crate::device::cuda::{Cuda, Kernel};
use crate::error::ensure;
use crate::ops::matmul::{Accumulate, Direction};
use crate::ops::quantize::QuantizeOutputs;
use crate::ops::quantize::cuda::BlockTileLaunch;
use crate::{
    Block, DType, F8E4M3, Matrix, Operand, Quantized, QuantizedViewMut, Result, Scheme, ViewMut,
};

const BLOCK: usize = abi::kQuantBlock as usize;

impl Groups<'_> {
    /// The groups as kernels take them, which keep each within `rows`.
    pub(crate) fn device_arg(&self, cuda: &Cuda, op: Op<'_>, rows: usize) -> abi::GroupsArg {
        let all = |rows| abi::GroupsArg {
            groups: self.count() as i32,
            ..abi::GroupsArg::uniform(cuda, op, rows, rows)
        };
        match self.bounds {
            GroupBounds::Whole(_) => all(rows),
            GroupBounds::Offsets(offsets) => {
                abi::GroupsArg { offsets: offsets.as_ptr(), ..all(rows) }
            }
            // The table that gathers ends at the capacity.
            GroupBounds::Plan(plan) => abi::GroupsArg {
                offsets: plan.offsets().as_ptr(),
                counts: plan.counts().as_ptr(),
                window_begin: self.window.map_or(0, |[begin, _]| begin as i32),
                window_end: self.window.map_or(i32::MAX, |[_, end]| end as i32),
                ..all(rows.min(plan.capacity()))
            },
            GroupBounds::SubBatch { group, .. } => abi::GroupsArg {
                first_group: group.expert as i32,
                ..all(rows.min(group.rows.len()))
            },
        }
    }
}

fn kernel_operand(
    op: Op<'_>,
    x: RowOperand<'_>,
    major: abi::Major,
    groups: &Groups<'_>,
    rows: usize,
) -> Result<KernelOperand> {
    let table = x.gather.then(|| groups.row_token(op, rows)).transpose()?;
    Ok(KernelOperand::new(x.values, major).gathered(table))
}

pub(super) fn row_gemm(cuda: &Cuda, op: Op<'_>, gemm: RowGemm<'_>) -> Result<()> {
    let RowGemm { x, weights, direction, groups, affine, side, epilogue, mut out } = gemm;
    let ctx = op.context();
    let [rows, cols] = out.data.shape();
    if let Some((scales, scheme)) = &mut out.scales {
        let codes = out.data.view_mut();
        let scales = scales.view_mut();
        QuantizedViewMut { codes, scales, scheme: *scheme }.clear_gaps(ctx)?;
    }
    let major = if direction == Direction::Forward { abi::kMajorK } else { abi::kMajorMn };
    let (mut b, weight_bytes) = match weights {
        Weights::Stack(stack) => (KernelOperand::new(stack, major), stack.bytes()),
        Weights::Packed(packed) => {
            (KernelOperand::packed(packed, x.dtype(), major), packed.bytes())
        }
        Weights::BlockScaled(_) => unreachable!("only cuBLASLt is given these"),
    };
    b.arg.group_rows = b.arg.rows / groups.count().max(1) as i32;

    let mut arg = abi::EpilogueArg::plain(abi::kLinear, out.view());
    arg.activation_type = value_type(activation_type(x.dtype()));
    let mut n = cols;
    // The epilogue's other matrices of activations, and the partial sums of `drow_weights`.
    let mut others = [None; 2];
    let mut partial_sums = None;
    arg.scale = affine.scale.unwrap_or(1.0);
    arg.accumulate = (affine.accumulate == Accumulate::Yes).into();
    arg.bias = abi::MatrixArg::optional(affine.bias);
    arg.row_weights = abi::MatrixArg::optional(affine.row_weights);
    match epilogue {
        Epilogue::Linear => {}
        Epilogue::Activation { activation, pre_activation } => {
            arg.kind = abi::kActivation;
            arg.activation = abi::ActivationArg::new(activation, side);
            others[0] = pre_activation.map(|view| view.region);
        }
        Epilogue::ActivationGrad(gradient) => {
            n /= gradient.activation.input_cols(1);
            arg.kind = abi::kActivationGrad;
            arg.activation = abi::ActivationArg::new(gradient.activation, side);
            others[0] = Some(gradient.pre_activation.map_or(out.data.region, |view| view.region));
            others[1] = gradient.activated.map(|view| view.region);
            if let Some(drow_weights) = gradient.drow_weights {
                let partials = Matrix::<f32>::scratch(ctx, [n.div_ceil(BLOCK), rows])?;
                arg.drow_weights = partials.view().region.into();
                partial_sums = Some((partials, drow_weights));
            }
        }
    }
    [arg.pre_activation, arg.activated] =
        others.map(|x| x.map_or(abi::MatrixArg::NONE, Into::into));

    let operands = [kernel_operand(op, x, abi::kMajorK, &groups, rows)?, b];
    let groups = groups.device_arg(cuda, op, rows);
    let mut launch = GemmLaunch::new(groups, operands, arg, [0, n, x.cols()], out.data.region);
    launch.has_aligned_epilogue &= others.into_iter().flatten().all(is_aligned);
    let other_bytes: usize = others.iter().flatten().map(|region| region.bytes()).sum();
    let bytes = x.values.bytes() + weight_bytes + out.view().bytes() + other_bytes;
    // SAFETY: `checked` has compared all shapes, a plan's table names only its tokens, and the
    // partial sums have a row for each 128 columns.
    unsafe { launch.run(cuda, op, bytes) }?;

    let Some((partials, drow_weights)) = partial_sums else { return Ok(()) };
    sum_gemm_partials(
        cuda,
        op,
        partials.view().reshape([partials.rows() * rows, 1])?,
        drow_weights,
        false,
    )
}

/// Gathers, transposes and quantises an operand of wgrad, each 128 rows of a group by themselves.
fn quantize_groups(
    cuda: &Cuda,
    op: Op<'_>,
    x: RowOperand<'_>,
    groups: &Groups<'_>,
    rows: usize,
) -> Result<Quantized<F8E4M3>> {
    let arg = groups.device_arg(cuda, op, rows);
    let blocks = arg.most_tiles(abi::kQuantBlock);
    ensure!(blocks * x.cols() <= MAX_SIDE, "{op}: {rows} rows of {} are too many", x.cols());
    let scheme = Scheme::new(Block::B1x128, WGRAD_RECIPE);
    let mut out = Quantized::scratch(op.context(), [blocks * x.cols(), BLOCK], scheme)?;
    let bytes = x.values.bytes() + out.view().bytes();

    let stack = QuantizedViewMut { scheme: scheme.stacked(blocks), ..out.view_mut().erase() };
    let first = QuantizeOutputs::one(stack.member(0)?, true);
    let tiles = BlockTileLaunch::new(cuda, op, [BLOCK, x.cols()], blocks, None, first, None)?;
    let is_fast = is_aligned(x.values.data.region) && x.dtype() != DType::F32;
    let width = if is_fast { "aligned" } else { "any" };
    let kernel = Kernel::variant("gemm_operands", "quantize_groups", width);
    let x = kernel_operand(op, x, abi::kMajorMn, groups, rows)?.arg;
    let params = abi::QuantizeGroupsParams { groups: arg, x, outputs: tiles.arg };
    op.context().op("quantize_groups")?.run(
        || Ok(bytes),
        // SAFETY: the groups stay within the checked rows, and each block of the grid has a block
        // tile of the output.
        |_| unsafe { cuda.launch(kernel, tiles.grid, &params) },
    )?;
    Ok(out)
}

pub(super) fn wgrad(cuda: &Cuda, op: Op<'_>, gemm: Wgrad<'_>) -> Result<()> {
    let Wgrad { dout, x, rows, groups, dweights, options } = gemm;
    if dweights.region.is_empty() {
        return Ok(());
    }
    let quantized;
    let operands = if options.precision == WgradPrecision::Fp8 {
        let quantize = |x| quantize_groups(cuda, op, x, &groups, rows);
        quantized = [quantize(dout)?, quantize(x)?];
        quantized
            .each_ref()
            .map(|x| KernelOperand::new(Operand::from(x).erase(), abi::kMajorKBlocks))
    } else {
        let plain = |x| kernel_operand(op, x, abi::kMajorMn, &groups, rows);
        [plain(dout)?, plain(x)?]
    };

    let accumulate = options.accumulate == Accumulate::Yes;
    let arg = weight_grad_epilogue(&dweights, accumulate);
    let sizes = [dout.cols(), x.cols(), 0];
    let mut launch =
        GemmLaunch::new(groups.device_arg(cuda, op, rows), operands, arg, sizes, dweights.region);
    for expert in (0..groups.count()).filter(|&expert| !options.is_trained(expert)) {
        launch.params.frozen[expert / 32] |= 1 << (expert % 32);
    }
    let out_bytes = (1 + usize::from(accumulate)) * dweights.region.bytes();
    // SAFETY: `checked` has compared all shapes, and a plan's table names only its tokens. A
    // quantised operand has as many blocks as any offsets can give.
    unsafe { launch.run(cuda, op, dout.values.bytes() + x.values.bytes() + out_bytes) }
}

fn weight_grad_epilogue(out: &ViewMut<'_, f32>, accumulate: bool) -> abi::EpilogueArg {
    let plain = abi::EpilogueArg::plain(abi::kWeightGrad, Operand::plain(out.view().erase()));
    abi::EpilogueArg { accumulate: accumulate.into(), ..plain }
}
