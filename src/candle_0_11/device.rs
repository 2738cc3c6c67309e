//! The context of each of candle's devices.

use candle_core::{Device, Result};

use super::argument_error;
use crate::{Context, interop};

/// The context that this thread's calls use on a device. On a GPU it has candle's stream.
///
/// It keeps its scratch memory until [`release_scratch`](Context::release_scratch) or the end of
/// the thread.
pub fn context(device: &Device) -> Result<Context> {
    match device {
        Device::Cpu => Ok(interop::cpu_context()?),
        #[cfg(feature = "candle-cuda")]
        Device::Cuda(device) => Ok(crate::cudarc_0_19::thread_context(device.cuda_stream())?),
        _ => Err(unsupported(device)),
    }
}

pub(super) fn unsupported(device: &Device) -> candle_core::Error {
    argument_error(match device {
        Device::Cuda(_) => "tensors on a GPU need fused-moe's feature `candle-cuda`".into(),
        _ => format!("fused-moe runs on the CPU and on CUDA, not on {:?}", device.location()),
    })
}
