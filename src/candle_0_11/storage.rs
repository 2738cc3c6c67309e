//! The addresses of candle's storage, and new storage. All else is the same on both devices.

use std::ptr::slice_from_raw_parts_mut;

use candle_core::{CpuStorage, CudaStorage, DType, Device, Result, Shape, Storage};

use super::argument_error;
use super::device::unsupported;
use crate::interop::zeroed_vec;

/// Evaluates `$body` with `$data` as the typed vector or slice in `$storage`.
macro_rules! with_data {
    ($Storage:ident, $storage:expr, $data:ident => $body:expr) => {
        with_data!($Storage, $storage, $data => $body; U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3)
    };
    ($Storage:ident, $storage:expr, $data:ident => $body:expr; $($variant:ident)*) => {
        match $storage {
            $($Storage::$variant($data) => $body,)*
            _ => Err(argument_error("fused-moe does not take candle's packed types".into())),
        }
    };
}

pub(super) fn element_type(dtype: DType) -> Result<crate::DType> {
    macro_rules! namesakes {
        ($($variant:ident)*) => {
            match dtype {
                $(DType::$variant => Ok(crate::DType::$variant),)*
                _ => Err(argument_error(format!("fused-moe does not take {dtype:?} tensors"))),
            }
        };
    }
    namesakes!(U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3)
}

/// For reading. On a GPU it also tells cudarc of the reads enqueued so far, so a borrow calls it
/// when it begins and when it ends.
pub(super) fn readable(storage: &Storage) -> Result<*mut [u8]> {
    match storage {
        Storage::Cpu(host) => {
            with_data!(CpuStorage, host, data => Ok(slice_from_raw_parts_mut(data.as_ptr().cast_mut().cast(), size_of_val(&data[..]))))
        }
        #[cfg(feature = "candle-cuda")]
        Storage::Cuda(gpu) => {
            use candle_core::cuda_backend::CudaStorageSlice;
            use cudarc::driver::DevicePtr;
            let stream = gpu.device.cuda_stream();
            with_data!(CudaStorageSlice, &gpu.slice, data => Ok(on_gpu(data.device_ptr(&stream).0, data.num_bytes())))
        }
        _ => Err(unsupported(&storage.device())),
    }
}

pub(super) fn write_host<R>(
    storage: &mut CpuStorage,
    work: impl FnOnce(*mut [u8]) -> Result<R>,
) -> Result<R> {
    work(
        with_data!(CpuStorage, storage, data => Ok(slice_from_raw_parts_mut(data.as_mut_ptr().cast(), size_of_val(&data[..]))))?,
    )
}

/// cudarc hears of the writes that `work` enqueues.
#[cfg_attr(not(feature = "candle-cuda"), allow(unused_variables))]
pub(super) fn write_gpu<R>(
    storage: &mut CudaStorage,
    work: impl FnOnce(*mut [u8]) -> Result<R>,
) -> Result<R> {
    #[cfg(feature = "candle-cuda")]
    {
        use {candle_core::cuda_backend::CudaStorageSlice, cudarc::driver::DevicePtrMut};
        let stream = storage.device.cuda_stream();
        let (len, (address, _tracking)) = with_data!(CudaStorageSlice, &mut storage.slice, data => Ok((data.num_bytes(), data.device_ptr_mut(&stream))))?;
        work(on_gpu(address, len))
    }
    #[cfg(not(feature = "candle-cuda"))]
    Err(unsupported(&Device::Cuda(candle_core::backend::BackendStorage::device(storage).clone())))
}

#[cfg(feature = "candle-cuda")]
fn on_gpu(address: cudarc::driver::sys::CUdeviceptr, bytes: usize) -> *mut [u8] {
    slice_from_raw_parts_mut(std::ptr::without_provenance_mut(address as usize), bytes)
}

/// Like [`readable`], for writing.
pub(super) fn writable(storage: &mut Storage) -> Result<*mut [u8]> {
    match storage {
        Storage::Cpu(host) => write_host(host, Ok),
        Storage::Cuda(gpu) => write_gpu(gpu, Ok),
        Storage::Metal(_) => Err(unsupported(&storage.device())),
    }
}

/// Zeros on the CPU, where fresh pages cost no more than that. On a GPU it may hold anything.
pub(super) fn allocate(device: &Device, dtype: DType, shape: &Shape) -> Result<Storage> {
    let len = shape.dims().iter().try_fold(1usize, |len, &size| len.checked_mul(size));
    let len =
        len.ok_or_else(|| argument_error(format!("{shape:?} is more than memory can address")))?;
    macro_rules! on_host {
        ($($variant:ident)*) => {
            match dtype {
                $(DType::$variant => Ok(Storage::Cpu(CpuStorage::$variant(zeroed_vec(len)?))),)*
                _ => Err(argument_error(format!("fused-moe does not make {dtype:?} tensors"))),
            }
        };
    }
    match device {
        Device::Cpu => on_host!(U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3),
        #[cfg(feature = "candle-cuda")]
        Device::Cuda(gpu) => {
            use candle_core::backend::BackendDevice;
            // The driver refuses to allocate nothing.
            let shape = Shape::from(len.max(1));
            // SAFETY: any bits are valid elements, and the host sees them only through a copy.
            Ok(Storage::Cuda(unsafe { gpu.alloc_uninit(&shape, dtype) }?))
        }
        _ => Err(unsupported(device)),
    }
}
