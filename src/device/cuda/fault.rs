//! The record in mapped host memory through which kernels report bad indices without a wait.

use std::sync::Mutex;
use std::sync::atomic::{AtomicI64, AtomicU32, AtomicU64, Ordering};

use cudarc::driver::{CudaContext, result, sys};

use super::{During, abi};
use crate::device::{Fault, Site, lock};
use crate::{Error, ErrorKind, Result};

/// Records allocated at once. Pinning memory is slow, and making a context should not be.
const BATCH: usize = 64;

/// Kernels name a site by its position here.
static SITES: Mutex<Vec<Site>> = Mutex::new(Vec::new());

/// [`abi::FaultRecord`] as the host sees it while a GPU may be writing.
#[repr(C)]
struct Record {
    claimed: AtomicU32,
    kind: AtomicU32,
    site: AtomicU64,
    position: AtomicI64,
    value: AtomicI64,
    limit: AtomicI64,
}

const _: () = assert!(size_of::<Record>() == size_of::<abi::FaultRecord>());

#[derive(Clone, Copy)]
pub(super) struct FaultHandle {
    record: &'static Record,
    device_address: usize,
}

impl FaultHandle {
    pub fn arg(self, site: Site) -> abi::FaultArg {
        let mut sites = lock(&SITES);
        let number = sites.iter().position(|&known| known == site).unwrap_or_else(|| {
            sites.push(site);
            sites.len() - 1
        });
        let record = std::ptr::without_provenance_mut(self.device_address);
        abi::FaultArg { record, site: number as u64 }
    }

    pub fn check(self) -> Result<()> {
        let record = self.record;
        let kind = record.kind.load(Ordering::Acquire);
        if kind == abi::kFaultNone {
            return Ok(());
        }
        let [row, value, limit] =
            [&record.position, &record.value, &record.limit].map(|n| n.load(Ordering::Relaxed));
        let fault = match kind {
            abi::kFaultOutOfRange => Some(Fault::OutOfRange { row, value, limit }),
            abi::kFaultRepeated => Some(Fault::Repeated { row, value }),
            abi::kFaultTooFewRows => Some(Fault::TooFewRows { needed: value, available: limit }),
            abi::kFaultBadGroup => Some(Fault::BadGroup { group: row, rows: limit }),
            _ => None,
        };
        let site = lock(&SITES).get(record.site.load(Ordering::Relaxed) as usize).copied();
        Err(match fault.zip(site) {
            Some((fault, site)) => fault.at(site),
            None => Error::new(ErrorKind::Device, "the GPU's fault record was overwritten"),
        })
    }

    pub fn clear(self) {
        self.record.kind.store(abi::kFaultNone, Ordering::Relaxed);
        self.record.claimed.store(0, Ordering::Release);
    }
}

/// Clear slots that no context uses. Their memory is never freed, so a CUDA graph that outlives
/// its context still has somewhere to write.
#[derive(Default)]
pub(super) struct FaultPool(Mutex<Vec<FaultHandle>>);

impl FaultPool {
    pub fn take(&self, context: &CudaContext) -> Result<FaultHandle> {
        let mut free = lock(&self.0);
        loop {
            match free.pop() {
                Some(handle) => return Ok(handle),
                None => *free = allocate(context).during("mapping host memory for the GPU")?,
            }
        }
    }

    pub fn give_back(&self, handle: FaultHandle) {
        lock(&self.0).push(handle);
    }
}

fn allocate(context: &CudaContext) -> Result<Vec<FaultHandle>, result::DriverError> {
    context.bind_to_thread()?;
    let flags = sys::CU_MEMHOSTALLOC_DEVICEMAP | sys::CU_MEMHOSTALLOC_PORTABLE;
    let mut device_address = 0;
    // SAFETY: the context is current. The memory is page-aligned, large enough, zeroed before it is
    // borrowed (zero is a valid `Record`) and never freed.
    let records = unsafe {
        let host = result::malloc_host(BATCH * size_of::<Record>(), flags)?;
        sys::cuMemHostGetDevicePointer_v2(&mut device_address, host, 0).result()?;
        host.cast::<Record>().write_bytes(0, BATCH);
        std::slice::from_raw_parts(host.cast::<Record>(), BATCH)
    };
    let addresses = (device_address as usize..).step_by(size_of::<Record>());
    let handles = records.iter().zip(addresses);
    Ok(handles.map(|(record, device_address)| FaultHandle { record, device_address }).collect())
}
