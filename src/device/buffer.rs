//! Owned memory, and the pool that lets scratch memory be used again.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use cudarc::driver::CudaSlice;

use super::cuda::{SideStream, StreamOrder};
use super::{Backend, Context, Cuda, lock};
use crate::{Error, ErrorKind, Result};

/// Host buffers start on a cache line, so that vector accesses do not straddle two.
const HOST_ALIGNMENT: usize = 64;

pub(crate) fn out_of_host_memory(len: usize, size: usize) -> Error {
    let bytes = len as u128 * size as u128;
    Error::new(ErrorKind::OutOfMemory, format!("cannot allocate {bytes} bytes of host memory"))
}

/// A vector of zeros, or an error where `vec!` would abort.
pub(crate) fn zeroed_vec<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| out_of_host_memory(len, size_of::<T>()))
}

/// A vector of zeros for an op to read or write.
pub(crate) fn operand_vec<T: bytemuck::Pod>(len: usize) -> Result<Vec<T>> {
    let mut vector = zeroed_vec(len)?;
    prefer_huge_pages(bytemuck::cast_slice_mut(&mut vector));
    Ok(vector)
}

/// Asks for huge pages wherever a whole one fits. They are mapped faster, and ops that jump from
/// row to row wait less for addresses to be translated. A refusal costs only that speed.
#[cfg(target_os = "linux")]
fn prefer_huge_pages(memory: &mut [u8]) {
    const HUGE_PAGE: usize = 2 << 20;
    let skip = memory.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
    let len = memory.len().saturating_sub(skip) / HUGE_PAGE * HUGE_PAGE;
    if len > 0 {
        // SAFETY: the range lies within `memory`, and this advice leaves its contents alone.
        unsafe { libc::madvise(memory[skip..].as_mut_ptr().cast(), len, libc::MADV_HUGEPAGE) };
    }
}

#[cfg(not(target_os = "linux"))]
fn prefer_huge_pages(_: &mut [u8]) {}

/// Initialised memory.
struct Allocation {
    address: *mut u8,
    bytes: usize,
    /// How many allocations were made before this one.
    serial: u64,
    _host: Vec<u8>,
    device: Option<(CudaSlice<u8>, StreamOrder)>,
}

// SAFETY: `address` points into memory that this value owns, and nothing here reads through it.
unsafe impl Send for Allocation {}
// SAFETY: as above.
unsafe impl Sync for Allocation {}

impl Allocation {
    /// During a capture, `side` makes the memory, so that it is no part of the graph.
    fn zeroed(backend: &Backend, bytes: usize, side: Option<&SideStream>) -> Result<Self> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let serial = MADE.fetch_add(1, Ordering::Relaxed);
        Ok(match backend {
            Backend::Cpu => {
                let mut host = operand_vec::<u8>(bytes + HOST_ALIGNMENT)?;
                let start = host.as_mut_ptr();
                let address = start.map_addr(|start| start.next_multiple_of(HOST_ALIGNMENT));
                Self { address, bytes, serial, _host: host, device: None }
            }
            Backend::Cuda(cuda) => {
                let (address, slice) = match side {
                    Some(side) => side.allocate_zeroed(cuda, bytes)?,
                    None => cuda.allocate_zeroed(bytes)?,
                };
                Self {
                    address,
                    bytes,
                    serial,
                    _host: Vec::new(),
                    device: Some((slice, cuda.order())),
                }
            }
        })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Some((slice, order)) = &self.device {
            slice.context().record_err(order.prepare_free(slice.stream()));
        }
    }
}

/// The memory of one matrix. It goes back to its pool, if it has one, when dropped.
#[derive(Default)]
pub(crate) struct Buffer {
    allocation: Option<Allocation>,
    pool: Weak<ScratchPool>,
}

impl Buffer {
    pub fn address(&self) -> *mut u8 {
        self.allocation.as_ref().map_or(std::ptr::null_mut(), |allocation| allocation.address)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(pool) = self.pool.upgrade() {
            // Work still enqueued on this memory runs before that of its next user: one stream.
            lock(&pool.free).extend(self.allocation.take());
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.allocation.as_ref().map_or(0, |allocation| allocation.bytes))
    }
}

#[derive(Default)]
pub(super) struct ScratchPool {
    free: Mutex<Vec<Allocation>>,
    /// What stands in for this pool while a graph is captured.
    pub capture: Mutex<Option<CapturePool>>,
}

/// A graph keeps the addresses that it captured, so its scratch memory must have no other owner for
/// as long as it lives. That memory returns to a pool of the graph's own.
pub(super) struct CapturePool {
    pub pool: Arc<ScratchPool>,
    pub side: SideStream,
}

impl ScratchPool {
    /// The oldest free allocation that holds `bytes` and is at most twice as large. Younger ones
    /// then change no choice, so each round of a loop is served as the first was.
    fn take(&self, bytes: usize) -> Option<Allocation> {
        let mut free = lock(&self.free);
        let fitting = (0..free.len()).filter(|&i| (bytes..=2 * bytes).contains(&free[i].bytes));
        let oldest = fitting.min_by_key(|&i| free[i].serial)?;
        Some(free.swap_remove(oldest))
    }

    pub fn release(&self) {
        lock(&self.free).clear();
    }
}

impl Context {
    pub(crate) fn zeroed_buffer(&self, bytes: usize) -> Result<Buffer> {
        if bytes == 0 {
            return Ok(Buffer::default());
        }
        self.as_cuda().map_or(Ok(()), Cuda::refuse_capture)?;
        Ok(Buffer { allocation: Some(self.allocate(bytes)?), pool: Weak::new() })
    }

    pub(crate) fn scratch_buffer(&self, bytes: usize) -> Result<Buffer> {
        if bytes == 0 {
            return Ok(Buffer::default());
        }
        // Sizes that follow the routing change a little in every step. Rounding up to one of eight
        // sizes per doubling lets them meet the same allocations again.
        let rounded = bytes.next_multiple_of(1 << bytes.ilog2().saturating_sub(3));
        let scratch = &self.0.scratch;
        if let Some(CapturePool { pool, side }) = &*lock(&scratch.capture) {
            let allocation = match pool.take(bytes).or_else(|| scratch.take(bytes)) {
                Some(allocation) => allocation,
                None => Allocation::zeroed(self.backend(), rounded, Some(side))?,
            };
            return Ok(Buffer { allocation: Some(allocation), pool: Arc::downgrade(pool) });
        }
        self.as_cuda().map_or(Ok(()), Cuda::refuse_capture)?;
        let allocation = scratch.take(bytes).map_or_else(|| self.allocate(rounded), Ok)?;
        Ok(Buffer { allocation: Some(allocation), pool: Arc::downgrade(scratch) })
    }

    fn allocate(&self, bytes: usize) -> Result<Allocation> {
        Allocation::zeroed(self.backend(), bytes, None).or_else(|error| {
            if error.kind() != ErrorKind::OutOfMemory {
                return Err(error);
            }
            self.0.scratch.release();
            Allocation::zeroed(self.backend(), bytes, None)
        })
    }
}
