//! The local step of a reduction: adding up the partial sums that the ranks have sent.

mod abi;
mod cpu;
mod cuda;

use crate::device::Backend;
use crate::{Context, Result, ViewMut};

/// Adds the later rows to the first, in order, and divides it. There is at least one row, and each
/// starts on 16 bytes and is a multiple of that long.
pub(crate) fn sum_partials(ctx: &Context, partials: ViewMut<'_, f32>, divisor: f32) -> Result<()> {
    let op = ctx.op("sum_partials")?;
    op.expect_here("partials", partials.view())?;
    let region = partials.region;
    assert!(region.rows > 0 && region.alignment() >= 16);
    op.run(
        || Ok(region.bytes() + region.row_bytes()),
        |backend| match backend {
            Backend::Cpu => cpu::sum_partials(partials, divisor),
            Backend::Cuda(cuda) => cuda::sum_partials(cuda, partials, divisor),
        },
    )
}
