//! The choice of what computes a GPU's GEMMs.

use super::{Context, Cuda, lock};
use crate::{Error, ErrorKind, Result};

const VARIABLE: &str = "FUSED_MOE_GEMM";

/// What computes the [grouped GEMMs](crate::ops::grouped_gemm) and the router's on a GPU.
///
/// A context starts with the one that the environment variable `FUSED_MOE_GEMM` names (`wgmma`,
/// `mma` or `cublas`), or else with the default for its GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GemmBackend {
    /// Our kernels with `wgmma` and TMA, which only sm_90 has. The default there.
    Wgmma,
    /// Our kernels with `mma.sync`, for any GPU. The default on sm_80 to sm_89, and on sm_120.
    MmaSync,
    /// cuBLAS, with separate kernels to gather, dequantise and activate. It waits for the groups'
    /// sizes, and its bits may depend on them. The default on sm_100 to sm_110, whose fastest
    /// instructions our kernels don't use.
    Cublas,
}

impl GemmBackend {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Wgmma => "wgmma",
            Self::MmaSync => "mma",
            Self::Cublas => "cublas",
        }
    }

    /// The backend that a new context has on a GPU of this architecture.
    pub(super) fn usual(arch: u32, has_wgmma: bool) -> Result<Self> {
        let named = std::env::var_os(VARIABLE).unwrap_or_default();
        let backend = match named.to_str() {
            Some("") if has_wgmma => Self::Wgmma,
            Some("") if (100..120).contains(&arch) => Self::Cublas,
            Some("") => Self::MmaSync,
            _ => [Self::Wgmma, Self::MmaSync, Self::Cublas]
                .into_iter()
                .find(|backend| named == backend.name())
                .ok_or_else(|| {
                    let message = format!("{VARIABLE} is {named:?}, expected wgmma, mma or cublas");
                    Error::new(ErrorKind::Argument, message)
                })?,
        };
        backend.expect_on(arch, has_wgmma).map_err(|error| error.about(VARIABLE))?;
        Ok(backend)
    }

    pub(super) fn expect_on(self, arch: u32, has_wgmma: bool) -> Result<()> {
        if self != Self::Wgmma || has_wgmma {
            return Ok(());
        }
        let cause = match arch {
            90 => "FUSED_MOE_CUDA_ARCHS left it out of this build".to_owned(),
            _ => format!("this GPU is sm_{arch}"),
        };
        let message = format!("the wgmma kernels need sm_90, but {cause}");
        Err(Error::new(ErrorKind::Unavailable, message))
    }
}

impl Context {
    /// What computes this context's GEMMs. `None` on the CPU.
    pub fn gemm_backend(&self) -> Option<GemmBackend> {
        self.as_cuda().map(Cuda::gemm_backend)
    }

    /// Chooses what computes the GEMMs of this context and its clones from now on.
    ///
    /// Fails with [`ErrorKind::Unavailable`] on the CPU, and on a GPU that lacks the instructions.
    pub fn set_gemm_backend(&self, backend: GemmBackend) -> Result<()> {
        let Some(cuda) = self.as_cuda() else {
            let message = format!("{backend:?} is a GEMM backend for GPUs, but this is the CPU");
            return Err(Error::new(ErrorKind::Unavailable, message));
        };
        cuda.expect_backend(backend)?;
        *lock(&cuda.gemm_backend) = backend;
        Ok(())
    }

    /// Whether GEMMs are our CUDA kernels, which need nothing of their groups on the host.
    pub(crate) fn fuses_gemms(&self) -> bool {
        self.gemm_backend().is_some_and(|backend| backend != GemmBackend::Cublas)
    }
}
