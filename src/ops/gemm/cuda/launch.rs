//! The arguments of a GEMM kernel, and the choice of that kernel.

use super::super::{PACKED_CODES, abi, self_test_gemms};
use super::tiling::Tiling;
use crate::device::Op;
use crate::device::cuda::{Cuda, Grid, Kernel, WGMMA_MODULE};
use crate::error::ensure;
use crate::ops::Activation;
use crate::ops::activation::{Function, WeightSide};
use crate::tensor::Region;
use crate::{DType, Dyn, GemmBackend, Operand, PackedCodes, PackedWeights, Result, View};

const _: () = assert!(abi::kPackedRun as usize == PackedWeights::GROUP_STEP);

pub(super) fn value_type(dtype: DType) -> abi::ValueType {
    match dtype {
        DType::F32 => abi::kF32,
        DType::BF16 => abi::kBf16,
        DType::F8E8M0 => abi::kE8m0,
        _ => abi::kE4m3,
    }
}

/// Whether a kernel can count a matrix's bytes in 32 bits, in units of `unit`.
fn is_within_reach(region: Region, unit: u32) -> bool {
    let bytes = region.rows.saturating_sub(1) * region.stride_bytes() + region.row_bytes();
    bytes / (unit as usize) < u32::MAX as usize
}

/// Whether tensor-core kernels can move this matrix.
pub(super) fn is_aligned(region: Region) -> bool {
    region.alignment() >= abi::kPackBytes as usize
        && !region.is_empty()
        && is_within_reach(region, abi::kPackBytes)
}

/// One operand of a kernel.
pub(super) struct KernelOperand {
    pub arg: abi::GemmOperand,
    region: Region,
    /// Whether tensor-core kernels can read its scales, if it has any.
    has_plain_scales: bool,
}

impl KernelOperand {
    /// Its sides must fit in an i32.
    pub fn new(x: Operand<'_, Dyn>, major: abi::Major) -> Self {
        let region = x.data.region;
        let arg = abi::GemmOperand {
            matrix: region.into(),
            scales: x.quantized().map_or(abi::QuantizedArg::NONE, Into::into).scales,
            packed: abi::PackedArg {
                scales: abi::MatrixArg::NONE,
                row_scales: std::ptr::null(),
                group: 0,
                code_type: 0,
                scale_type: 0,
            },
            gather: std::ptr::null(),
            rows: region.rows as i32,
            cols: region.cols as i32,
            group_rows: 0,
            component_rows: 0,
            pass_components: 0,
            type_: value_type(region.dtype),
            major,
        };
        let has_plain_scales = x.quantized().is_none_or(|x| {
            arg.scales.packed == 0 && is_within_reach(x.scales.region, size_of::<f32>() as u32)
        });
        Self { arg, region, has_plain_scales }
    }

    /// Weights that are widened to `dtype`. Their sides must fit in an i32.
    pub fn packed(weights: &PackedWeights, dtype: DType, major: abi::Major) -> Self {
        let format = weights.format();
        let cols = weights.shape()[1];
        let mut operand = Self::new(Operand::plain(weights.codes().erase()), major);
        operand.arg.cols = cols as i32;
        operand.arg.type_ = value_type(dtype);
        operand.arg.packed = abi::PackedArg {
            scales: weights.scales().region.into(),
            row_scales: weights.row_scales().map_or(std::ptr::null(), |scales| scales.as_ptr()),
            group: format.group.min(cols) as u32,
            code_type: if format.codes == PackedCodes::E2m1 { abi::kE2m1 } else { abi::kE4m3 },
            scale_type: value_type(format.scales),
        };
        operand
    }

    /// Each entry of `table` must be −1 or one of the rows.
    pub fn gathered(mut self, table: Option<View<'_, i32>>) -> Self {
        self.arg.gather = table.map_or(std::ptr::null(), |table| table.as_ptr());
        self
    }
}

impl abi::ActivationArg {
    pub(super) fn new(activation: Activation, side: WeightSide) -> Self {
        let [a, b] = activation.sigmoid_coefficients();
        let weights_input = side == WeightSide::Input;
        Self {
            limit: activation.limit,
            is_general: (weights_input || !activation.is_swiglu()).into(),
            is_gated: activation.is_gated().into(),
            is_relu2: (activation.function == Function::Relu2).into(),
            weights_input: weights_input.into(),
            a,
            b,
            up_offset: activation.up_offset,
        }
    }
}

impl abi::EpilogueArg {
    /// Writes the sums as they are.
    pub(super) fn plain(kind: abi::EpilogueKind, out: Operand<'_, Dyn>) -> Self {
        let codes = out.data.region.into();
        Self {
            kind,
            out_type: value_type(out.data.dtype()),
            activation_type: abi::kBf16,
            accumulate: 0,
            scale: 1.0,
            activation: abi::ActivationArg::new(Activation::swiglu(), WeightSide::Output),
            out: out
                .quantized()
                .map_or(abi::QuantizedArg { codes, ..abi::QuantizedArg::NONE }, Into::into),
            bias: abi::MatrixArg::NONE,
            row_weights: abi::MatrixArg::NONE,
            pre_activation: abi::MatrixArg::NONE,
            activated: abi::MatrixArg::NONE,
            drow_weights: abi::MatrixArg::NONE,
        }
    }
}

pub(super) struct GemmLaunch {
    pub params: abi::GemmParams,
    operands: [Region; 2],
    has_plain_scales: bool,
    /// Whether the matrices of the epilogue are all aligned.
    pub has_aligned_epilogue: bool,
    /// Whether b stands in for packed weights.
    is_widened: bool,
}

impl GemmLaunch {
    /// `sizes` are m, n and k, with 0 for the one that the groups divide.
    pub fn new(
        groups: abi::GroupsArg,
        [a, b]: [KernelOperand; 2],
        epilogue: abi::EpilogueArg,
        sizes: [usize; 3],
        out: Region,
    ) -> Self {
        let [m, n, k] = sizes.map(|size| size as i32);
        let is_gated = epilogue.activation.is_gated != 0;
        let params = abi::GemmParams {
            groups,
            a: a.arg,
            b: b.arg,
            epilogue,
            m,
            n,
            k,
            right_first: if is_gated { n } else { abi::kTileCols as i32 / 2 },
            right_end: if is_gated { 2 * n } else { n },
            passes: 1,
            stages: 0,
            frozen: [0; _],
        };
        Self {
            params,
            operands: [a.region, b.region],
            has_plain_scales: a.has_plain_scales && b.has_plain_scales,
            has_aligned_epilogue: is_aligned(out),
            is_widened: false,
        }
    }

    /// Puts wide weights in the place of the packed ones, and gives those.
    pub(super) fn widen(&mut self, wide: KernelOperand) -> abi::GemmOperand {
        self.operands[1] = wide.region;
        self.is_widened = true;
        std::mem::replace(&mut self.params.b, wide.arg)
    }

    fn has_packed_weights(&self) -> bool {
        self.params.b.packed.group != 0
    }

    /// The name of the tensor-core kernels for this GEMM, if there are any.
    fn variant(&self) -> Option<&'static str> {
        let abi::GemmParams { a, b, epilogue, n, .. } = &self.params;
        let is_b_aligned = match self.has_packed_weights() {
            // They own their codes, which have no gaps.
            true => (b.cols as u32).is_multiple_of(abi::kPackedRun) && b.rows > 0,
            false => is_aligned(self.operands[1]),
        };
        let is_aligned = self.has_aligned_epilogue && is_aligned(self.operands[0]) && is_b_aligned;
        let is_multiple = |of: u32| (*n as u32).is_multiple_of(of);
        if !is_aligned
            || !self.has_plain_scales
            || !is_multiple(abi::kVecCols)
            || a.type_ != b.type_
        {
            return None;
        }
        Some(match (a.type_, b.major, epilogue.kind) {
            (abi::kBf16, abi::kMajorK, abi::kLinear) => "bf16",
            (abi::kBf16, abi::kMajorK, abi::kActivation) => "activation_bf16",
            (abi::kBf16, abi::kMajorMn, abi::kLinear) => "dgrad_bf16",
            (abi::kBf16, abi::kMajorMn, abi::kActivationGrad) => "activation_grad_bf16",
            (abi::kBf16, abi::kMajorMn, abi::kWeightGrad) => "wgrad_bf16",
            (abi::kE4m3, abi::kMajorK, abi::kLinear) => "e4m3",
            (abi::kE4m3, abi::kMajorK, abi::kActivation) if is_multiple(abi::kScaleCols) => {
                "activation_e4m3"
            }
            (abi::kE4m3, abi::kMajorK, abi::kActivationGrad) => "activation_grad_e4m3",
            (abi::kE4m3, abi::kMajorKBlocks, abi::kWeightGrad) => "wgrad_e4m3",
            _ => return None,
        })
    }

    /// The columns of the output in a tile of this many columns of sums.
    fn tile_outputs(&self, cols: u32) -> usize {
        let epilogue = &self.params.epilogue;
        let is_gated = epilogue.kind == abi::kActivation && epilogue.activation.is_gated != 0;
        cols as usize >> usize::from(is_gated)
    }

    /// Of a GEMM that tensor cores take.
    fn suits_small_tiles(&self) -> bool {
        let abi::GemmParams { b, epilogue, k, passes, .. } = &self.params;
        let is_forward = b.type_ == abi::kBf16 && b.major == abi::kMajorK && *passes == 1;
        is_forward && epilogue.out_type == abi::kBf16 && (*k as u32).is_multiple_of(abi::kVecCols)
    }

    /// The most tiles that any offsets can give.
    fn most_tiles(&self) -> usize {
        let abi::GemmParams { groups, epilogue, m, n, .. } = &self.params;
        let across = (*n as usize).div_ceil(self.tile_outputs(abi::kTileCols));
        across
            * match epilogue.kind {
                abi::kWeightGrad => {
                    groups.groups as usize * (*m as usize).div_ceil(abi::kTileRows as usize)
                }
                _ => groups.most_tiles(abi::kTileRows),
            }
    }

    /// Enqueues the kernel. `bytes` is its least memory traffic.
    ///
    /// # Safety
    /// The parameters must describe memory of `cuda`'s stream, in shapes that agree as
    /// `cuda/abi/gemm.h` says.
    pub unsafe fn run(mut self, cuda: &Cuda, op: Op<'_>, bytes: usize) -> Result<()> {
        let may_widen = self.has_packed_weights()
            && self.variant().is_some()
            && Tiling::of(cuda, &self.params) == Tiling::Widened;
        // SAFETY: the caller vouches for the parameters.
        unsafe {
            match may_widen.then(|| self.room_to_widen(op)).flatten() {
                Some(wide) => self.run_widened(cuda, op, wide, bytes),
                None => self.run_once(cuda, op, bytes),
            }
        }
    }

    /// # Safety
    /// As for [`run`](Self::run).
    pub(super) unsafe fn run_once(&mut self, cuda: &Cuda, op: Op<'_>, bytes: usize) -> Result<()> {
        let tiles = self.most_tiles();
        ensure!(tiles < 1 << 31, "{op}: {tiles} tiles are more than one launch can number");
        let blocks = tiles.min(cuda.multiprocessors());
        let grid = Grid::blocks(blocks, abi::kTileThreads)?;
        let Some(variant) = self.variant() else {
            // The plain kernel makes one pass. Only their size can bring split operands here.
            ensure!(
                self.params.passes == 1,
                "{op}: an operand takes 64 GiB or more once it is split"
            );
            let epilogue = match self.params.epilogue.kind {
                abi::kActivation => "activation",
                abi::kActivationGrad => "activation_grad",
                _ => "linear",
            };
            let kernel = Kernel::variant("gemm_plain", "gemm_plain", epilogue);
            // SAFETY: the caller vouches for the parameters.
            let launch = |_: &_| unsafe { cuda.launch(kernel, grid, &self.params) };
            return op.run(|| Ok(bytes), launch);
        };

        // The producer of wgmma has too few threads and registers to widen weights. Its consumers add up
        // the row weights' gradient in another order, which must not come to depend on the rows.
        let as_packed = self.has_packed_weights()
            || self.is_widened && self.params.epilogue.kind == abi::kActivationGrad;
        let backend = match op.context().gemm_backend() {
            Some(GemmBackend::Wgmma) if !as_packed => GemmBackend::Wgmma,
            _ => GemmBackend::MmaSync,
        };
        let was_packed = self.has_packed_weights() || self.is_widened;
        let dtype = if was_packed && backend == GemmBackend::MmaSync {
            PACKED_CODES
        } else {
            self.operands[0].dtype
        };
        self_test_gemms(cuda, backend, dtype).map_err(|error| error.about(op))?;
        let tiling = Tiling::of(cuda, &self.params);
        op.run(
            || Ok(bytes),
            |_| {
                if tiling == Tiling::Small && self.suits_small_tiles() {
                    let across =
                        (self.params.n as usize).div_ceil(self.tile_outputs(abi::kFewRowsCols));
                    let tiles = across * self.params.groups.most_tiles(abi::kFewRows);
                    let stem = if self.has_packed_weights() {
                        "gemm_few_rows_packed"
                    } else {
                        "gemm_few_rows"
                    };
                    let kernel = Kernel::variant("gemm_mma", stem, variant);
                    let grid = Grid::blocks(tiles, abi::kTileThreads)?;
                    // SAFETY: the caller vouches for the parameters, and `variant` for their
                    // alignment.
                    return unsafe { cuda.launch(kernel, grid, &self.params) };
                }
                if backend == GemmBackend::Wgmma {
                    let [a_map, b_map] = self.operands.map(|x| cuda.tensor_map(x, abi::kBoxRows));
                    let params = abi::WgmmaParams {
                        a_map: abi::TensorMap { opaque: a_map? },
                        b_map: abi::TensorMap { opaque: b_map? },
                        // SAFETY: it is plain data, which bindgen cannot see.
                        gemm: unsafe { std::ptr::read(&self.params) },
                    };
                    let kernel = Kernel::variant(WGMMA_MODULE, "gemm_wgmma", variant);
                    let blocks = blocks.next_multiple_of(abi::kWgmmaClusterBlocks as usize);
                    let grid = Grid::blocks(blocks, abi::kWgmmaThreads)?
                        .with_shared_bytes(abi::kWgmmaSharedBytes);
                    // SAFETY: as above.
                    return unsafe { cuda.launch(kernel, grid, &params) };
                }
                let scale_bytes = if dtype == DType::F8E4M3 { abi::kStageScaleBytes } else { 0 };
                let stage_bytes = abi::kStageBytes + scale_bytes;
                let stages = (cuda.shared_bytes() / stage_bytes).clamp(2, tiling.stages());
                self.params.stages = stages as i32;
                let grid = grid.with_shared_bytes(stages * stage_bytes);
                // SAFETY: as above.
                unsafe {
                    cuda.launch(
                        Kernel::variant("gemm_mma", "gemm_mma", variant),
                        grid,
                        &self.params,
                    )
                }
            },
        )
    }
}

impl abi::GroupsArg {
    /// Rows that the host cuts into groups of one size.
    pub(super) fn uniform(cuda: &Cuda, op: Op<'_>, rows: usize, uniform_rows: usize) -> Self {
        let uniform_groups = rows.div_ceil(uniform_rows.max(1)) as i32;
        Self {
            offsets: std::ptr::null(),
            counts: std::ptr::null(),
            groups: uniform_groups,
            rows: rows as i32,
            first_group: 0,
            uniform_groups,
            uniform_rows: uniform_rows as i32,
            window_begin: i32::MIN,
            window_end: i32::MAX,
            fault: cuda.fault_arg(op.site("groups", "group")),
        }
    }

    /// The most runs of this many rows, counted from each group's first.
    pub(super) fn most_tiles(&self, tile_rows: u32) -> usize {
        let ragged =
            if self.offsets.is_null() { self.uniform_groups } else { self.groups.min(self.rows) };
        let spare = ragged as usize * (tile_rows as usize - 1);
        // Even without rows, one block looks at the offsets.
        ((self.rows as usize + spare) / tile_rows as usize).max(1)
    }
}

/// Writes or adds the sum of `partials`, each of the shape of `out`, in their order.
pub(super) fn sum_gemm_partials(
    cuda: &Cuda,
    op: Op<'_>,
    partials: View<'_, f32>,
    out: crate::ViewMut<'_, f32>,
    accumulate: bool,
) -> Result<()> {
    let params = abi::SumGemmPartialsParams {
        partials: partials.region.into(),
        out: out.region.into(),
        count: (partials.rows() / out.rows().max(1)) as i32,
        rows: out.rows() as i32,
        cols: out.cols() as i32,
        accumulate: accumulate.into(),
    };
    let grid = Grid::threads(out.region.len())?;
    op.context().op("sum_gemm_partials")?.run(
        || Ok(partials.region.bytes() + out.region.bytes()),
        // SAFETY: both are this stream's scratch or checked memory, and `partials` is whole
        // matrices.
        |_| unsafe {
            cuda.launch(Kernel::new("gemm_operands", "sum_gemm_partials"), grid, &params)
        },
    )
}
