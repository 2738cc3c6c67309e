//! Hands every benchmark of `tests/table`, on every shape, to one way of measuring.

use anyhow::Result;
use fused_moe::Context;

use crate::table::bench::{Driver, Reach, run_all};
use crate::table::models::Sizes;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Measure,
    /// At a small size, which measures nothing of use.
    Test,
}

/// `cpu` or `cuda`, with which the name that a filter sees begins.
pub fn kind(ctx: &Context) -> &'static str {
    if ctx.is_cuda() { "cuda" } else { "cpu" }
}

/// Every form on the first model, and the main ones on the others and with skewed routing.
pub fn all_shapes(ctx: &Context, mode: Mode, driver: &mut dyn Driver) -> Result<()> {
    let models = match mode {
        // A GPU needs more work to outweigh the start and the end of a kernel.
        Mode::Measure if ctx.is_cuda() => &Sizes::MODELS.map(|sizes| sizes.times(2))[..],
        Mode::Measure => &Sizes::MODELS,
        Mode::Test => &[Sizes::SMALL],
    };
    for (i, &sizes) in models.iter().enumerate() {
        run_all(ctx, sizes, if i == 0 { Reach::FirstModel } else { Reach::AllModels }, driver)?;
        run_all(ctx, Sizes { skewed: true, ..sizes }, Reach::AllRoutings, driver)?;
    }
    Ok(())
}
