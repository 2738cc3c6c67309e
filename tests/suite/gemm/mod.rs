//! The grouped GEMMs, on the CPU and on every backend of a GPU.

mod counts;
mod draw;
mod edges;
mod matches;
pub mod packed;
pub mod tilings;

use fused_moe::{Context, ErrorKind, GemmBackend};

use crate::common::{Outcome, Suite};

pub fn register(suite: &mut Suite) {
    matches::register(suite);
    edges::register(suite);
    packed::register(suite);
    counts::register(suite);
    tilings::register(suite);
}

/// Runs `test` with each of these backends that the GPU has, or once on the CPU.
pub fn on_backends(ctx: &Context, backends: &[GemmBackend], test: impl Fn() -> Outcome) -> Outcome {
    if !ctx.is_cuda() {
        return test();
    }
    for &backend in backends {
        match ctx.set_gemm_backend(backend) {
            Err(error)
                if backend == GemmBackend::Wgmma && error.kind() == ErrorKind::Unavailable => {}
            chosen => {
                chosen?;
                test().map_err(|error| error.context(format!("with {backend:?}")))?;
            }
        }
    }
    Ok(())
}

pub const OWN_KERNELS: &[GemmBackend] = &[GemmBackend::Wgmma, GemmBackend::MmaSync];
pub const ALL_BACKENDS: &[GemmBackend] =
    &[GemmBackend::Wgmma, GemmBackend::MmaSync, GemmBackend::Cublas];
