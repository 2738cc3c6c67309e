//! Page-locked host memory. cudarc's is write-combined, which the host reads very slowly.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream, result, sys};

use super::{Cuda, During, StreamOrder};
use crate::Result;

/// No copy is in flight while this is borrowed or dropped: those with the host wait for the device.
#[derive(Debug)]
pub(crate) struct Pinned {
    data: *mut u8,
    len: usize,
    context: Arc<CudaContext>,
}

impl Pinned {
    pub fn zeroed(cuda: &Cuda, len: usize) -> Result<Self> {
        Self::with_flags(cuda, len, 0)
    }

    fn with_flags(cuda: &Cuda, len: usize, flags: u32) -> Result<Self> {
        cuda.bind()?;
        // SAFETY: the context is current.
        let data = unsafe { result::malloc_host(len, sys::CU_MEMHOSTALLOC_PORTABLE | flags) }
            .during(format_args!("locking {len} bytes of host memory"))?;
        // SAFETY: the driver has just handed out this many bytes.
        unsafe { data.cast::<u8>().write_bytes(0, len) };
        Ok(Self { data: data.cast(), len, context: cuda.stream().context().clone() })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: this value owns the bytes, which are initialised.
        unsafe { std::slice::from_raw_parts_mut(self.data, self.len) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the memory came from `malloc_host`, and nothing borrows it any more.
        let free = |()| unsafe { result::free_host(self.data.cast()) };
        self.context.record_err(self.context.bind_to_thread().and_then(free));
    }
}

/// Page-locked host memory that the kernels of one stream read and write over the bus.
#[derive(Debug)]
pub(crate) struct Mapped {
    pinned: Pinned,
    device_address: usize,
    stream: Arc<CudaStream>,
    order: StreamOrder,
}

// SAFETY: this value owns the memory, and only hands out its addresses.
unsafe impl Send for Mapped {}
// SAFETY: as above.
unsafe impl Sync for Mapped {}

impl Mapped {
    pub fn zeroed(cuda: &Cuda, len: usize) -> Result<Self> {
        let pinned = Pinned::with_flags(cuda, len, sys::CU_MEMHOSTALLOC_DEVICEMAP)?;
        let mut address = 0;
        // SAFETY: the context is current, the memory is mapped, and the pointer is to a live value.
        unsafe { sys::cuMemHostGetDevicePointer_v2(&mut address, pinned.data.cast(), 0) }
            .result()
            .during("mapping host memory")?;
        let stream = cuda.stream().clone();
        let order = cuda.order;
        Ok(Self { pinned, device_address: address as usize, stream, order })
    }

    /// The host may use it only while no kernel does.
    pub fn host_address(&self) -> *mut u8 {
        self.pinned.data
    }

    pub fn device_address(&self) -> *mut u8 {
        std::ptr::without_provenance_mut(self.device_address)
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // Host memory is not freed in stream order.
        self.stream.context().record_err(self.order.wait(&self.stream));
    }
}
