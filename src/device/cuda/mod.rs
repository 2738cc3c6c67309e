//! The CUDA device: one stream of one GPU.

pub(crate) mod abi;
mod args;
mod blas;
mod blas_lt;
mod event;
mod fault;
mod gpu;
mod graph;
mod library;
mod memory;
mod order;
mod pinned;
mod pool;
mod readback;
mod shape;
mod side;
mod survey;
mod tensor_map;
mod workspace;

use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

pub(crate) use args::{Grid, Kernel, LIST_LENGTH, launch_lists};
use blas::Blas;
pub(crate) use blas::CublasGemm;
use blas_lt::BlasLt;
pub(crate) use blas_lt::{ScaledOperand, Scaling};
use cudarc::driver::{CudaStream, DriverError, result, sys};
pub(crate) use event::Event;
use fault::FaultHandle;
use gpu::Gpu;
pub(crate) use gpu::WGMMA_MODULE;
pub(super) use gpu::device_count;
pub(super) use graph::AllocationStream;
pub use graph::Graph;
pub(crate) use order::{StreamOrder, place_of};
pub(crate) use pinned::Mapped;
pub(super) use pinned::Pinned;
use shape::LaunchShape;
pub(crate) use survey::survey;
pub(crate) use workspace::Workspace;

use super::{GemmBackend, Place, Site, lock};
use crate::error::ensure;
use crate::{DType, Error, ErrorKind, Result};

pub(crate) struct Cuda {
    /// First, so that it is destroyed while its stream is alive.
    blas: Mutex<Option<Box<Blas>>>,
    blas_lt: Mutex<Option<Box<BlasLt>>>,
    readback: Mutex<readback::Readback>,
    gpu: Arc<Gpu>,
    stream: Arc<CudaStream>,
    /// For a side stream: the stream whose memory it uses.
    home: Option<Arc<CudaStream>>,
    /// How many forks want multiprocessors for the side stream.
    reservations: AtomicUsize,
    /// That of the home stream.
    order: StreamOrder,
    fault: FaultHandle,
    workspace: Mutex<Workspace>,
    pub shape: LaunchShape,
    pub(super) gemm_backend: Mutex<GemmBackend>,
    /// Whether this is the context in which the GEMM kernels run their self-test.
    pub is_self_test: bool,
    /// How many graphs have been replayed.
    replays: AtomicU64,
    /// The records of load meters that have been dropped.
    pub spare_meters: Mutex<Vec<Mapped>>,
    late_checks: Mutex<Vec<Weak<dyn LateCheck>>>,
}

/// Finds out whether enqueued work was right, once it has run.
pub(crate) trait LateCheck: Send + Sync {
    /// It must not wait.
    fn check(&self) -> Result<()>;
}

/// Words a driver error, saying what was being done.
trait During<T> {
    fn during(self, action: impl std::fmt::Display) -> Result<T>;
}

impl<T> During<T> for Result<T, DriverError> {
    fn during(self, action: impl std::fmt::Display) -> Result<T> {
        self.map_err(|error| {
            let kind = match error.0 {
                sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
                _ => ErrorKind::Device,
            };
            let text = error.error_string().map(|text| text.to_string_lossy()).unwrap_or_default();
            let advice = match error.0 {
                // How a kernel's trap or crash comes back, from whichever call is next.
                sys::CUresult::CUDA_ERROR_LAUNCH_FAILED
                | sys::CUresult::CUDA_ERROR_ILLEGAL_INSTRUCTION
                | sys::CUresult::CUDA_ERROR_ILLEGAL_ADDRESS
                | sys::CUresult::CUDA_ERROR_MISALIGNED_ADDRESS => {
                    "; if one of fused-moe's GEMM kernels is at fault, FUSED_MOE_GEMM=cublas avoids it"
                }
                sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
                | sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED => {
                    "; a graph cannot wait for the device, as reading counts or values does"
                }
                _ => "",
            };
            let message = format!("{action} failed: {text} ({:?}){advice}", error.0);
            Error::with_source(kind, message, error)
        })
    }
}

/// The stream's context must be current.
fn is_captured(stream: &CudaStream) -> Result<bool> {
    let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: the stream is alive, and the pointer is to a live value.
    unsafe { sys::cuStreamIsCapturing(stream.cu_stream(), &mut status) }
        .result()
        .during("asking for the stream's state")?;
    Ok(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
}

impl Cuda {
    pub(super) fn open(ordinal: usize) -> Result<Self> {
        let gpu = Gpu::by_ordinal(ordinal)?;
        let stream = gpu.context.new_stream().during("creating a stream")?;
        Self::new(gpu, stream)
    }

    pub fn on_stream(stream: Arc<CudaStream>) -> Result<Self> {
        ensure!(
            !StreamOrder::of(&stream).is_per_thread(),
            "the per-thread default stream is another stream on each thread, so it cannot order a \
             context's work: use `new_stream` or `default_stream`"
        );
        Self::on_any_stream(stream)
    }

    /// On the per-thread default stream, the result works for this thread alone.
    pub fn on_any_stream(stream: Arc<CudaStream>) -> Result<Self> {
        Self::new(Gpu::of_context(stream.context())?, stream)
    }

    fn new(gpu: Arc<Gpu>, stream: Arc<CudaStream>) -> Result<Self> {
        stream.context().bind_to_thread().during("making the CUDA context current")?;
        // The workspace would be the graph's memory, which is not there outside a replay.
        ensure!(!is_captured(&stream)?, "a context cannot be made while its stream is captured");
        pool::keep_freed_memory(stream.context())?;
        let workspace = Mutex::new(Workspace::new(&stream)?);
        let gemm_backend = Mutex::new(GemmBackend::usual(gpu.arch, gpu.has_wgmma())?);
        Ok(Self {
            blas: Mutex::default(),
            blas_lt: Mutex::default(),
            readback: Mutex::default(),
            order: StreamOrder::of(&stream),
            fault: gpu.faults.take(&gpu.context)?,
            gpu,
            stream,
            home: None,
            reservations: AtomicUsize::new(0),
            workspace,
            shape: LaunchShape::default(),
            gemm_backend,
            is_self_test: false,
            replays: AtomicU64::new(0),
            spare_meters: Mutex::default(),
            late_checks: Mutex::default(),
        })
    }

    /// Another context on this stream, which runs GEMM kernels that have not yet passed their
    /// self-test.
    pub fn for_self_test(&self, backend: GemmBackend) -> Result<Self> {
        ensure!(
            !self.is_captured()?,
            "a graph cannot hold that: make the call once before the capture"
        );
        let mut self_test = Self::new(self.gpu.clone(), self.stream.clone())?;
        self_test.gemm_backend = Mutex::new(backend);
        self_test.is_self_test = true;
        Ok(self_test)
    }

    /// The tensor-core kernels that have passed their self-test on this GPU.
    pub fn tested_gemms(&self) -> MutexGuard<'_, HashSet<(GemmBackend, DType)>> {
        lock(&self.gpu.tested_gemms)
    }

    /// Such as 90.
    pub fn arch(&self) -> u32 {
        self.gpu.arch
    }

    pub fn gemm_backend(&self) -> GemmBackend {
        *lock(&self.gemm_backend)
    }

    /// The most shared memory that a block can have.
    pub fn shared_bytes(&self) -> u32 {
        self.gpu.shared_bytes
    }

    pub(super) fn expect_backend(&self, backend: GemmBackend) -> Result<()> {
        backend.expect_on(self.gpu.arch, self.gpu.has_wgmma())
    }

    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    pub(super) fn name(&self) -> &str {
        &self.gpu.name
    }

    pub fn order(&self) -> StreamOrder {
        self.order
    }

    pub(super) fn place(&self) -> Place {
        self.order.place(self.home_stream())
    }

    fn bind(&self) -> Result<()> {
        self.order.expect_thread()?;
        self.stream.context().bind_to_thread().during("making the CUDA context current")
    }

    /// Lends a library's handle, which is made on first use, to one thread at a time.
    fn with_handle<H, R>(
        &self,
        slot: &Mutex<Option<Box<H>>>,
        make: fn(&Self) -> Result<H>,
        call: impl FnOnce(&H) -> Result<R>,
    ) -> Result<R> {
        self.bind()?;
        match &mut *lock(slot) {
            Some(handle) => call(handle),
            none => call(none.insert(Box::new(make(self)?))),
        }
    }

    fn synchronize(&self) -> Result<()> {
        self.order.expect_thread()?;
        order::despite_kept_error(&self.stream, || self.stream.synchronize())
            .during("waiting for the GPU")
    }

    pub(super) fn wait(&self) -> Result<()> {
        self.synchronize()?;
        self.check_fault()?;
        lock(&self.late_checks).iter().filter_map(Weak::upgrade).try_for_each(|late| late.check())
    }

    /// Has every wait for this stream make a check, for as long as that lives.
    #[cfg(feature = "nccl")]
    pub fn check_after_waits(&self, check: Weak<dyn LateCheck>) {
        let mut checks = lock(&self.late_checks);
        checks.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&check));
        checks.push(check);
    }

    pub(super) fn check_fault(&self) -> Result<()> {
        self.order.expect_thread()?;
        self.fault.check()
    }

    pub(super) fn clear_fault(&self) -> Result<()> {
        self.synchronize()?;
        self.fault.clear();
        Ok(())
    }

    /// A graph keeps the addresses that it captured. Memory that is allocated meanwhile belongs to
    /// the graph, and scratch memory would get other owners that each replay overwrites.
    pub(super) fn refuse_capture(&self) -> Result<()> {
        ensure!(
            !self.is_captured()?,
            "memory cannot be taken while the stream is captured: make matrices, plans and indices \
             beforehand and `update` them in the graph, or capture with `Context::capture`"
        );
        Ok(())
    }

    /// Whether anyone is capturing the stream as a graph.
    pub fn is_captured(&self) -> Result<bool> {
        self.bind()?;
        is_captured(&self.stream)
    }

    /// Tells a kernel where to report a fault in this argument.
    pub fn fault_arg(&self, site: Site) -> abi::FaultArg {
        self.fault.arg(site)
    }

    /// Enqueues a kernel. An empty grid does nothing.
    ///
    /// # Safety
    /// `P` must be the kernel's parameter struct, and `params` and `grid` must describe memory of
    /// this stream that the kernel may access as it does.
    pub unsafe fn launch<P>(&self, kernel: Kernel, grid: Grid, params: &P) -> Result<()> {
        const { assert!(size_of::<P>() <= 4096, "older drivers take 4 KiB of parameters") };
        if grid.blocks == 0 {
            return Ok(());
        }
        self.bind()?;
        let function = self.gpu.function(kernel, grid.shared_bytes)?;
        let grid = self.shape.regroup(grid);
        let mut arguments = [std::ptr::from_ref(params).cast_mut().cast()];
        // SAFETY: the function and the stream are alive, the driver only reads `arguments`, and
        // the caller vouches for what they describe.
        unsafe {
            result::launch_kernel(
                function,
                (grid.blocks, 1, 1),
                (grid.threads, 1, 1),
                grid.shared_bytes,
                self.stream.cu_stream(),
                &mut arguments,
            )
        }
        .during(format_args!("launching {kernel}"))
    }

    /// The device time of what `work` enqueues.
    pub(super) fn time(&self, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
        let mark = || self.stream.record_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT));
        let start = mark().during("recording an event")?;
        work()?;
        let end = mark().during("recording an event")?;
        self.synchronize()?;
        let elapsed = library::event_elapsed_time()?;
        let mut milliseconds = 0.0;
        // SAFETY: both events are alive and have been recorded, and the pointer is to a live f32.
        unsafe { elapsed(&mut milliseconds, start.cu_event(), end.cu_event()) }
            .result()
            .during("timing an op")?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        // Another context may have the slot only when no kernel can write it any more.
        if self.order.wait(&self.stream).is_ok() && !self.is_side() {
            self.fault.clear();
            self.gpu.faults.give_back(self.fault);
            // If this fails, the pool merely keeps the memory.
            let _ = self.trim_pool();
        }
    }
}
