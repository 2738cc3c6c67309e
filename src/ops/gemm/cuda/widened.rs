//! Packed weights for many rows. Each tile would widen its weights again, so a kernel does it once for
//! all. The bits are the same either way, since `wgmma` and `mma.sync` sum bf16 alike.

use super::abi;
use super::launch::{GemmLaunch, KernelOperand};
use crate::device::Op;
use crate::device::cuda::{Cuda, Grid, Kernel};
use crate::{Matrix, Operand, Result, bf16};

/// The copy has as many experts at a time as fit in this many bytes.
const MOST_BYTES: usize = 1 << 30;

impl GemmLaunch {
    /// Scratch memory for the wide weights of some experts, if it can be had.
    pub(super) fn room_to_widen(&self, op: Op<'_>) -> Option<Matrix<bf16>> {
        let abi::GemmParams { groups, b, .. } = &self.params;
        let [experts, rows, cols] = [groups.groups, b.group_rows, b.cols].map(|size| size as usize);
        let is_sub_batch = groups.offsets.is_null() && experts > 1;
        let at_once = MOST_BYTES / (2 * rows * cols);
        if at_once == 0 || is_sub_batch {
            return None;
        }
        let at_once = experts.div_ceil(experts.div_ceil(at_once));
        Matrix::scratch(op.context(), [at_once * rows, cols]).ok()
    }

    /// # Safety
    /// As for [`run`](Self::run). `wide` is from [`room_to_widen`](Self::room_to_widen).
    pub(super) unsafe fn run_widened(
        &mut self,
        cuda: &Cuda,
        op: Op<'_>,
        wide: Matrix<bf16>,
        bytes: usize,
    ) -> Result<()> {
        let experts = self.params.groups.groups;
        let mut operand = KernelOperand::new(Operand::from(&wide).erase(), self.params.b.major);
        operand.arg.group_rows = self.params.b.group_rows;
        let mut packed = self.widen(operand);
        let at_once = wide.rows() as i32 / packed.group_rows;
        let runs = packed.group_rows as u32 * (packed.cols as u32 / abi::kPackedRun);
        let group_blocks = runs.div_ceil(abi::kWidenedRuns * abi::kBlockThreads);
        for first in (0..experts).step_by(at_once as usize) {
            let abi::GemmParams { groups, epilogue, .. } = &mut self.params;
            let skipped = first.min(at_once) as usize;
            let skip = |table: *const i32| {
                if table.is_null() { table } else { table.wrapping_add(skipped) }
            };
            groups.offsets = skip(groups.offsets);
            groups.counts = skip(groups.counts);
            groups.first_group = first;
            groups.groups = at_once.min(experts - first);
            let bias = &mut epilogue.bias;
            bias.data =
                bias.data.wrapping_byte_add(skipped * bias.stride as usize * size_of::<f32>());

            let grid =
                Grid::blocks(groups.groups as usize * group_blocks as usize, abi::kBlockThreads)?;
            let params = abi::WidenWeightsParams {
                groups: abi::GroupsArg { ..*groups },
                first_row: first * packed.group_rows,
                x: packed,
                out: wide.view().as_ptr().cast_mut().cast(),
                group_blocks,
            };
            op.context().op("widen_weights")?.run(
                || Ok(wide.view().region.bytes()),
                // SAFETY: `wide` is ours, and has room for these groups, which the weights have.
                |_| unsafe {
                    cuda.launch(Kernel::new("gemm_operands", "widen_weights"), grid, &params)
                },
            )?;
            packed = params.x;
            // SAFETY: the tables and the bias now begin at the first of these groups.
            unsafe { self.run_once(cuda, op, bytes * at_once as usize / experts as usize) }?;
        }
        Ok(())
    }
}
