//! Allocating and freeing device memory and page-locked host memory.

use std::iter::once;
use std::sync::Arc;

use super::stream::{self, check_stream, check_uncaptured};
use super::{capture, current_device, in_context, pool};
use crate::control;
use crate::error::{Result, Status, ensure, guard};
use crate::handles::{Handle, Out};
use crate::memory::{self, Kind, Owner, Region, Space};
use crate::order::{self, Operation};

fn allocate(address: Out<u64>, len: usize, allocator: impl Fn(usize) -> Result<u64>) -> Result {
    ensure!(len > 0, InvalidValue, "the size is 0");
    address.set(allocator(len)?)?;
    control::count(|counters| {
        counters.allocations += 1;
        counters.bytes_allocated += len as u64;
    });
    Ok(())
}

/// Allocating and freeing in stream order count as writes of every byte, since the pool may give
/// them to others before the one and after the other.
fn claim(operation: &Arc<Operation>, region: &Region) -> Result {
    operation.access(region, Kind::Write, once(0..region.len))
}

fn allocate_from_pool(
    name: &str,
    address: Out<u64>,
    len: usize,
    pool: Handle,
    stream: Handle,
) -> Result {
    let operation = stream::begin(stream, name)?;
    let owner = pool::owner(pool)?;
    if len == 0 {
        return address.set(0);
    }
    allocate(address, len, |len| {
        let address = memory::allocate_device(owner, len)?;
        claim(&operation, &memory::locate("allocation", address, len)?.0).map(|()| address)
    })?;
    pool::note_allocation(pool, len as u64)
}

/// The memory is freed even if `check` finds it in use.
fn free(address: u64, space: Space, check: impl FnOnce(&Region) -> Result) -> Result {
    if address == 0 {
        return Ok(());
    }
    let region = memory::free(address, space)?;
    pool::note_free(&region);
    check(&region).inspect_err(|_| control::note_early_free())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: Out<u64>, len: usize) -> Status {
    in_context("cuMemAlloc", || {
        capture::forbid_by_mode()?;
        let owner = Owner { device: current_device()?, pool: None };
        allocate(address, len, |len| memory::allocate_device(owner, len))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocAsync(address: Out<u64>, len: usize, stream: Handle) -> Status {
    const NAME: &str = "cuMemAllocAsync";
    in_context(NAME, || {
        let pool = pool::current(stream::describe(stream)?.device);
        allocate_from_pool(NAME, address, len, pool, stream)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocFromPoolAsync(
    address: Out<u64>,
    len: usize,
    pool: Handle,
    stream: Handle,
) -> Status {
    const NAME: &str = "cuMemAllocFromPoolAsync";
    in_context(NAME, || allocate_from_pool(NAME, address, len, pool, stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> Status {
    in_context("cuMemFree", || {
        capture::forbid_by_mode().and_then(|()| free(address, Space::Global, order::check_idle))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync(address: u64, stream: Handle) -> Status {
    guard("cuMemFreeAsync", || {
        // A created stream brings its own context. cudarc relies on that when a buffer is dropped.
        if stream::is_default(stream) { check_uncaptured(stream) } else { check_stream(stream) }?;
        let operation = order::begin(stream::id(stream)?, "cuMemFreeAsync");
        free(address, Space::Global, |region| claim(&operation, region))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) -> Status {
    in_context("cuMemGetInfo", || free.set(memory::free_bytes()).and(total.set(memory::CAPACITY)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(address: Out<u64>, len: usize, flags: u32) -> Status {
    in_context("cuMemHostAlloc", || {
        capture::forbid_by_mode()?;
        // With unified addressing, all page-locked memory is portable and mapped.
        ensure!(flags < 8, InvalidValue, "the flags {flags:#x} are unknown");
        allocate(address, len, memory::allocate_host)?;
        control::count(|counters| counters.host_bytes_allocated += len as u64);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostGetDevicePointer_v2(address: Out<u64>, host: u64, flags: u32) -> Status {
    in_context("cuMemHostGetDevicePointer", || {
        ensure!(flags == 0, InvalidValue, "the flags are {flags}, not 0");
        let (region, _) = memory::locate("pointer", host, 1)?;
        ensure!(region.space == Space::Host, InvalidValue, "{host:#x} is not host memory");
        address.set(host)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(address: u64) -> Status {
    in_context("cuMemFreeHost", || {
        capture::forbid_by_mode().and_then(|()| free(address, Space::Host, |_| Ok(())))
    })
}
