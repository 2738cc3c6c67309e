//! Runs ops on the streams and in the memory of [cudarc](https://docs.rs/cudarc/0.19) 0.19.
//!
//! No other part of the API names a cudarc type, so other releases can get a module beside this.
//!
//! ```no_run
//! use cudarc::driver::CudaContext;
//! use fused_moe::{bf16, cudarc_0_19, ops};
//!
//! let stream = CudaContext::new(0)?.new_stream()?;
//! let (wide, mut narrow) = (stream.alloc_zeros::<f32>(512)?, stream.alloc_zeros::<bf16>(512)?);
//!
//! let ctx = cudarc_0_19::context(stream.clone())?;
//! let wide = cudarc_0_19::borrow(&ctx, &wide, [4, 128])?;
//! let mut narrow = cudarc_0_19::borrow_mut(&ctx, &mut narrow, [4, 128])?;
//! ops::cast(&ctx, wide.view(), narrow.view_mut())?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # CUDA graphs
//! `examples/cudarc_graph.rs` captures dispatch to combine, and replays it with other routing.
//! Borrow before the capture begins, and drop the borrows after it ends: cudarc orders a slice by
//! events, which cannot cross the edge of a capture. With `CudaContext::disable_event_tracking`,
//! any place will do.
//!
//! # What is trusted
//! Like cudarc's own safe calls, these cannot see when a graph is launched after its memory has
//! been dropped, when a [`Borrowed`] is forgotten so that other streams do not wait for its work,
//! or when an implementation of `DevicePtr` gives a wrong address or length.

use std::sync::Arc;

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DriverError, SyncOnDrop, sys};

use crate::device::Backend;
use crate::device::cuda::{Cuda, place_of};
use crate::error::ensure;
use crate::interop::cached_context;
use crate::tensor::Region;
use crate::{Context, Element, Error, ErrorKind, Result, View, ViewMut};

/// A context that enqueues its work on the caller's stream, which cannot be the per-thread one.
///
/// It allocates a workspace of 24 KiB there. Make it before a CUDA graph's capture begins, and keep
/// it for as long as the graph.
pub fn context(stream: Arc<CudaStream>) -> Result<Context> {
    Ok(Context::on(Backend::Cuda(Cuda::on_stream(stream)?)))
}

/// This thread's context on a stream, which may be the per-thread default one. It keeps its scratch
/// memory until [`release_scratch`](Context::release_scratch) or the end of the thread.
pub fn thread_context(stream: Arc<CudaStream>) -> Result<Context> {
    let open = |stream| Ok(Context::on(Backend::Cuda(Cuda::on_any_stream(stream)?)));
    cached_context(place_of(&stream), || open(stream))
}

/// The stream of a CUDA context.
pub fn stream(ctx: &Context) -> Result<&Arc<CudaStream>> {
    let on_cpu = || Error::new(ErrorKind::Argument, "a CPU context has no CUDA stream");
    ctx.as_cuda().map(Cuda::stream).ok_or_else(on_cpu)
}

/// A cudarc slice or view, lent to ops. Dropping it tells cudarc of the work enqueued meanwhile.
#[derive(Debug)]
pub struct Borrowed<'a, V> {
    view: V,
    _tracking: SyncOnDrop<'a>,
}

impl<T> Borrowed<'_, View<'_, T>> {
    /// The memory, for reading.
    pub fn view(&self) -> View<'_, T> {
        self.view
    }
}

impl<T> Borrowed<'_, ViewMut<'_, T>> {
    /// The memory, for reading.
    pub fn view(&self) -> View<'_, T> {
        self.view.view()
    }

    /// The memory, for writing.
    pub fn view_mut(&mut self) -> ViewMut<'_, T> {
        self.view.view_mut()
    }
}

/// Lends a slice or view of the context's stream as a matrix of this shape.
pub fn borrow<'a, T: Element>(
    ctx: &'a Context,
    slice: &'a impl DevicePtr<T>,
    shape: [usize; 2],
) -> Result<Borrowed<'a, View<'a, T>>> {
    let stream = shared_stream(ctx, slice.stream())?;
    let (address, _tracking) = slice.device_ptr(stream);
    let _tracking = checked(stream, _tracking)?;
    let region = region::<T>(ctx, address, slice.len(), shape)?;
    // SAFETY: the region is the slice, which is borrowed for `'a` and belongs to this stream.
    Ok(Borrowed { view: unsafe { View::wrap(region) }, _tracking })
}

/// Like [`borrow`], for writing.
pub fn borrow_mut<'a, T: Element>(
    ctx: &'a Context,
    slice: &'a mut impl DevicePtrMut<T>,
    shape: [usize; 2],
) -> Result<Borrowed<'a, ViewMut<'a, T>>> {
    let stream = shared_stream(ctx, slice.stream())?;
    let len = slice.len();
    let (address, _tracking) = slice.device_ptr_mut(stream);
    let _tracking = checked(stream, _tracking)?;
    let region = region::<T>(ctx, address, len, shape)?;
    // SAFETY: as in `borrow`, and the slice is borrowed uniquely.
    Ok(Borrowed { view: unsafe { ViewMut::wrap(region) }, _tracking })
}

/// A slice is freed on its own stream, so only there is the free sure to follow our kernels.
fn shared_stream<'a>(ctx: &'a Context, owner: &CudaStream) -> Result<&'a CudaStream> {
    let stream = stream(ctx)?;
    let there = place_of(owner);
    let here = ctx.place();
    ensure!(there == here, "the slice is in {there}, but the context uses {here}");
    Ok(stream)
}

/// cudarc keeps a failure to wait for a slice's events, and would return it from some later call.
fn checked<'a>(stream: &CudaStream, tracking: SyncOnDrop<'a>) -> Result<SyncOnDrop<'a>> {
    use sys::CUresult::{
        CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
    };
    let context = stream.context();
    match context.check_err() {
        Err(DriverError(
            CUDA_ERROR_STREAM_CAPTURE_ISOLATION | CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
        )) => {
            // Recording its event fails too, which would keep cudarc from ending the capture.
            drop(tracking);
            _ = context.check_err();
            Err(Error::new(
                ErrorKind::Argument,
                "the capture has failed, as it does when cudarc waits for a slice's earlier work: \
                 borrow before the capture begins, or use `disable_event_tracking`",
            ))
        }
        other => {
            context.record_err(other);
            Ok(tracking)
        }
    }
}

fn region<T: Element>(
    ctx: &Context,
    address: sys::CUdeviceptr,
    len: usize,
    shape: [usize; 2],
) -> Result<Region> {
    let data = std::ptr::without_provenance_mut(address as usize);
    Region::filling(data, len, shape, T::DTYPE, ctx.place())
}
