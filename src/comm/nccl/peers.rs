//! Ranks that share a process. NCCL's kernels then reach straight into the other rank's buffers,
//! which a memory pool forbids until it is told otherwise. Enabling peer access is not enough.

use std::ffi::{c_int, c_uint};
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use cudarc::driver::{CudaContext, DriverError, result, sys};
use serde::{Deserialize, Serialize};

/// Where a rank runs.
#[derive(Serialize, Deserialize)]
pub(super) struct RankLocation {
    /// Process ids repeat across machines and containers.
    process: u64,
    gpu: sys::CUdevice,
}

impl RankLocation {
    pub fn of(context: &CudaContext) -> Self {
        static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        Self { process: KEY.hash_one(std::process::id()), gpu: context.cu_device() }
    }
}

/// `CUmemAccessDesc`, whose fields cudarc names differently from one CUDA version to the next.
#[repr(C)]
struct Access {
    location_type: c_uint,
    gpu: c_int,
    flags: c_uint,
}

const _: () = assert!(size_of::<Access>() == size_of::<sys::CUmemAccessDesc>());

/// `CU_MEM_LOCATION_TYPE_DEVICE`.
const DEVICE: c_uint = 1;
/// `CU_MEM_ACCESS_FLAGS_PROT_READWRITE`.
const READ_WRITE: c_uint = 3;

/// Opens this GPU's pool, with all that it has handed out, to the other GPUs of this process.
pub(super) fn share_pool(
    context: &CudaContext,
    locations: &[RankLocation],
) -> Result<(), DriverError> {
    let own = RankLocation::of(context);
    for peer in locations
        .iter()
        .filter(|location| location.process == own.process && location.gpu != own.gpu)
    {
        let access = Access { location_type: DEVICE, gpu: peer.gpu, flags: READ_WRITE };
        let mut reachable = 0;
        // SAFETY: the driver has given both handles to this process, and the pointers are to live
        // values of the layout that it expects.
        unsafe {
            sys::cuDeviceCanAccessPeer(&mut reachable, peer.gpu, own.gpu).result()?;
            if reachable != 0 && context.has_async_alloc() {
                let pool = result::device::get_mem_pool(own.gpu)?;
                sys::cuMemPoolSetAccess(pool, (&raw const access).cast(), 1).result()?;
            }
        }
    }
    Ok(())
}
