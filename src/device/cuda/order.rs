//! Which threads a stream orders work for: all of them, unless it is the per-thread default stream.

use std::thread::{self, ThreadId};

use cudarc::driver::{CudaStream, DriverError};

use crate::Result;
use crate::device::Place;
use crate::error::ensure;

/// The handle that means another stream on each thread.
const PER_THREAD_STREAM: usize = 2;

/// The thread whose default stream is meant, if the handle does not say which stream it is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StreamOrder(Option<ThreadId>);

/// The place of memory that this thread uses on a stream.
pub(crate) fn place_of(stream: &CudaStream) -> Place {
    StreamOrder::of(stream).place(stream)
}

/// cudarc keeps the error of a `Drop`, and its next call returns that and does nothing. This makes
/// the call all the same, and returns the error afterwards.
pub(super) fn despite_kept_error(
    stream: &CudaStream,
    call: impl FnOnce() -> Result<(), DriverError>,
) -> Result<(), DriverError> {
    stream.context().check_err().and(call())
}

impl StreamOrder {
    pub(super) fn of(stream: &CudaStream) -> Self {
        Self((stream.cu_stream().addr() == PER_THREAD_STREAM).then(|| thread::current().id()))
    }

    pub fn is_per_thread(self) -> bool {
        self.0.is_some()
    }

    fn is_elsewhere(self) -> bool {
        self.0.is_some_and(|owner| owner != thread::current().id())
    }

    pub(super) fn place(self, stream: &CudaStream) -> Place {
        Place::Cuda {
            ordinal: stream.context().ordinal(),
            context: stream.context().cu_ctx().addr(),
            stream: stream.cu_stream().addr(),
            thread: self.0,
        }
    }

    pub(super) fn expect_thread(self) -> Result<()> {
        ensure!(
            !self.is_elsewhere(),
            "this was made on another thread's default stream, which does not order this thread's \
             work: keep to one thread, or open the device with `Device::new_cuda_with_stream`"
        );
        Ok(())
    }

    /// Waits for the stream, from any thread.
    pub(super) fn wait(self, stream: &CudaStream) -> Result<(), DriverError> {
        // Even the owner cannot name its stream once the thread is ending.
        let context = stream.context();
        despite_kept_error(stream, || {
            if self.is_per_thread() { context.synchronize() } else { stream.synchronize() }
        })
    }

    /// Makes sure that a free from this thread comes after the stream's work.
    pub fn prepare_free(self, stream: &CudaStream) -> Result<(), DriverError> {
        // cudarc frees in whatever context is current, and this thread may have none or another.
        match self.is_elsewhere() {
            true => self.wait(stream),
            false => despite_kept_error(stream, || stream.context().bind_to_thread()),
        }
    }
}
