//! The client side of the simulator's control interface. Tests include it with `#[path]`.
//!
//! Counters, reports and settings all belong to the calling thread, so parallel tests don't
//! disturb one another.

#![allow(dead_code, reason = "each test binary uses its own part of the interface")]

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr;

use libloading::Library;

/// The names under which cudarc looks for the driver, in its order.
const DRIVER_NAMES: [&str; 2] = ["libcuda.so", "libcuda.so.1"];

/// What one thread has asked of the simulated device.
#[repr(C)]
#[derive(Debug, Default, Clone, Copy)]
pub struct Counters {
    /// Kernel launches.
    pub launches: u64,
    /// Blocks that ran.
    pub blocks: u64,
    /// PTX instructions, counted once for each thread that reached them.
    pub thread_instructions: u64,
    /// Distinct bytes of global memory in each warp's load, summed.
    pub bytes_loaded: u64,
    /// Distinct bytes of global memory in each warp's store, summed.
    pub bytes_stored: u64,
    /// Distinct 32-byte sectors of global memory in each warp's load, summed.
    pub sectors_loaded: u64,
    /// Distinct 32-byte sectors of global memory in each warp's store, summed.
    pub sectors_stored: u64,
    /// Passes over shared memory beyond the fewest that an access of that width can take.
    pub bank_conflicts: u64,
    /// Waits for a stream, an event or the context, and blocking copies.
    pub host_waits: u64,
    /// Allocations of device or page-locked host memory.
    pub allocations: u64,
    /// Copies from the host to the device.
    pub copies_to_device: u64,
    /// Copies from the device to the host.
    pub copies_to_host: u64,
    /// cuBLAS matrix products.
    pub gemms: u64,
    /// The calls that made them: a grouped call makes several.
    pub gemm_calls: u64,
    /// Those of the products that were cuBLASLt's, in FP8.
    pub fp8_gemms: u64,
    /// The bytes of all `allocations`.
    pub bytes_allocated: u64,
    /// Those of them that are page-locked host memory.
    pub host_bytes_allocated: u64,
    /// The work of tensor cores and asynchronous copies.
    pub tensor: TensorCounters,
    /// Bytes that crossed between devices: a kernel's loads and stores of another device's memory,
    /// counted as `bytes_loaded` is, copies from one device to another, and NCCL's sends.
    pub peer_bytes: u64,
    /// Launches, copies and the like on another stream than the thread's one before.
    pub stream_changes: u64,
}

impl Counters {
    /// Waits, copies with the host and allocations.
    pub fn stalls(&self) -> u64 {
        self.host_waits + self.copies_to_host + self.copies_to_device + self.allocations
    }
}

/// The work of tensor cores and asynchronous copies. Their bytes are in no other counter.
#[repr(C)]
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct TensorCounters {
    /// 2 · M · N · K for each `mma` and `wgmma`.
    pub flop: u64,
    /// The most `flop` of one block, summed over launches.
    pub busiest_block_flop: u64,
    /// Bytes of global memory that TMA read. A multicast reads them once, and zero fill none.
    pub tma_bytes_loaded: u64,
    /// Bytes of global memory that TMA wrote.
    pub tma_bytes_stored: u64,
    /// Bytes of global memory that `cp.async` read.
    pub cp_async_bytes: u64,
    /// Bytes of shared memory that `wgmma` read.
    pub wgmma_shared_bytes: u64,
    /// The bank conflicts of `ldmatrix` and `cp.async`, which `bank_conflicts` leaves out.
    pub main_loop_bank_conflicts: u64,
}

/// What one launch took.
#[repr(C)]
#[derive(Debug, Default, Clone, Copy)]
pub struct Costs {
    /// The size of a block.
    pub block_threads: u64,
    /// The shared memory that the launch adds to the kernel's own.
    pub dynamic_shared_bytes: u64,
    /// Blocks in which a lane moved 16 bytes of global memory at once.
    pub working_blocks: u64,
    /// As in [`Counters`].
    pub thread_instructions: u64,
    /// Loaded and stored, as in [`Counters`].
    pub bytes: u64,
    /// Loaded and stored, as in [`Counters`].
    pub sectors: u64,
    /// As in [`Counters`].
    pub bank_conflicts: u64,
    /// The most instructions that a warp issued, with those that it awaited at barriers.
    pub serial_instructions: u64,
    /// Likewise, the most waits for global memory. Loads that are in flight together make one.
    pub serial_waits: u64,
    /// As in [`Counters`].
    pub tensor: TensorCounters,
}

/// The kernels that were launched, in order, and what each took.
pub type Launches = Vec<(String, Costs)>;

/// What the GPU and cuBLAS pass for.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct Machine {
    pub capability: [u32; 2],
    /// 10,000 · major + 100 · minor + patch.
    pub cublas_version: usize,
    /// Up to 256. They share one capacity, but each has its own memory, streams and kernels.
    pub gpus: i32,
    /// The SMs of each.
    pub sms: u32,
    /// Whether they can reach one another's memory, as `cuDeviceCanAccessPeer` tells.
    pub peer_access: bool,
}

impl Machine {
    pub const USUAL: Machine = Machine {
        capability: [9, 0],
        cublas_version: 130_000,
        gpus: 1,
        sms: 132,
        peer_access: true,
    };

    /// The capability as in `sm_90`.
    pub fn arch(&self) -> u32 {
        self.capability[0] * 10 + self.capability[1]
    }
}

/// The simulator that stands in for the CUDA driver in this process.
pub struct Sim {
    take_counters: unsafe extern "C" fn() -> Counters,
    pretend: unsafe extern "C" fn(Machine),
    stop_pretending: unsafe extern "C" fn(),
    early_frees: unsafe extern "C" fn() -> usize,
    reserve_gpus: unsafe extern "C" fn(usize) -> usize,
    take_report: unsafe extern "C" fn(*mut u8, usize) -> usize,
    run_only_blocks: unsafe extern "C" fn(u64, u64),
    run_only_last_blocks: unsafe extern "C" fn(u64),
    substitute_ptx: unsafe extern "C" fn(*const u8, usize),
    was_launched: unsafe extern "C" fn(*const u8, usize) -> bool,
    watch: unsafe extern "C" fn(u64),
    take_launch: unsafe extern "C" fn(*mut u8, usize, &mut Costs) -> usize,
}

impl Sim {
    /// Opens the driver library. Gives `None` if there is none, or if it is a real driver.
    pub fn find() -> Option<Sim> {
        // SAFETY: loading a CUDA driver, real or simulated, has no preconditions.
        let library = DRIVER_NAMES.iter().find_map(|&name| unsafe { Library::new(name) }.ok())?;
        // SAFETY: the fields' types are the signatures in the simulator's `control.rs`.
        let sim = unsafe {
            Sim {
                take_counters: *library.get("fused_moe_sim_take_counters").ok()?,
                pretend: *library.get("fused_moe_sim_pretend").ok()?,
                stop_pretending: *library.get("fused_moe_sim_stop_pretending").ok()?,
                early_frees: *library.get("fused_moe_sim_early_frees").ok()?,
                reserve_gpus: *library.get("fused_moe_sim_reserve_gpus").ok()?,
                take_report: *library.get("fused_moe_sim_take_report").ok()?,
                run_only_blocks: *library.get("fused_moe_sim_run_only_blocks").ok()?,
                run_only_last_blocks: *library.get("fused_moe_sim_run_only_last_blocks").ok()?,
                substitute_ptx: *library.get("fused_moe_sim_substitute_ptx").ok()?,
                was_launched: *library.get("fused_moe_sim_was_launched").ok()?,
                watch: *library.get("fused_moe_sim_watch").ok()?,
                take_launch: *library.get("fused_moe_sim_take_launch").ok()?,
            }
        };
        // Never unloading the library keeps the function pointers, and its state, alive.
        std::mem::forget(library);
        Some(sim)
    }

    /// Returns the counters and sets them to zero.
    pub fn take_counters(&self) -> Counters {
        // SAFETY: the function has no preconditions.
        unsafe { (self.take_counters)() }
    }

    /// Runs `work`, and lists its launches.
    pub fn watch<T>(&self, work: impl FnOnce() -> T) -> (T, Launches) {
        self.probe(0, work)
    }

    /// The same, but only to count `working_blocks`, which is quick for any size: a block ends as
    /// soon as it has work, and a launch when `enough` have had some. 0 runs everything.
    pub fn probe<T>(&self, enough: u64, work: impl FnOnce() -> T) -> (T, Launches) {
        // SAFETY: the function has no preconditions.
        unsafe { (self.watch)(enough) };
        // The watch must end even if `work` panics, because the thread goes on to other tests.
        let result = catch_unwind(AssertUnwindSafe(work));
        let next = || {
            let (mut name, mut costs) = ([0; 256], Costs::default());
            // SAFETY: `name` has room for `name.len()` bytes.
            let len = unsafe { (self.take_launch)(name.as_mut_ptr(), name.len(), &mut costs) };
            (len > 0).then(|| (String::from_utf8_lossy(&name[..len]).into_owned(), costs))
        };
        let launches = std::iter::from_fn(next).collect();
        (result.unwrap_or_else(|panic| resume_unwind(panic)), launches)
    }

    /// Makes the GPU and cuBLAS pass for other ones.
    pub fn pretend(&self, machine: Machine) {
        // SAFETY: the function has no preconditions.
        unsafe { (self.pretend)(machine) }
    }

    /// Goes back to the GPU that the environment asks for, or else to the usual one.
    pub fn stop_pretending(&self) {
        // SAFETY: the function has no preconditions.
        unsafe { (self.stop_pretending)() }
    }

    /// How often any thread has freed memory that work on another stream may still have used.
    pub fn early_frees(&self) -> usize {
        // SAFETY: the function has no preconditions.
        unsafe { (self.early_frees)() }
    }

    /// Gives the ordinals of GPUs that no other test has, and makes this thread see them.
    ///
    /// On a GPU that tests share, one's opened memory is open to all, and one's wait for the context
    /// orders the streams of all.
    pub fn reserve_gpus(&self, count: usize) -> Range<usize> {
        // SAFETY: the function has no preconditions.
        let first = unsafe { (self.reserve_gpus)(count) };
        first..first + count
    }

    /// Returns the report of the latest call that failed, and forgets it.
    pub fn take_report(&self) -> Option<String> {
        // SAFETY: with no capacity, the function only tells the length.
        let mut report = vec![0; unsafe { (self.take_report)(ptr::null_mut(), 0) }];
        // SAFETY: `report` has room for `report.len()` bytes.
        unsafe { (self.take_report)(report.as_mut_ptr(), report.len()) };
        (!report.is_empty()).then(|| String::from_utf8_lossy(&report).into_owned())
    }

    /// Whether any thread of the process has launched the kernel of this name.
    pub fn was_launched(&self, kernel: &str) -> bool {
        // SAFETY: the pointer is to `kernel.len()` bytes.
        unsafe { (self.was_launched)(kernel.as_ptr(), kernel.len()) }
    }

    /// Makes later launches run only the blocks with these linear indices, or all for `None`.
    pub fn run_only_blocks(&self, blocks: Option<Range<u64>>) {
        let blocks = blocks.unwrap_or(0..u64::MAX);
        // SAFETY: the function has no preconditions.
        unsafe { (self.run_only_blocks)(blocks.start, blocks.end) }
    }

    /// Makes later launches run only their last `count` blocks, or all for `None`.
    ///
    /// This and [`Sim::run_only_blocks`] are one setting: the later call holds.
    pub fn run_only_last_blocks(&self, count: Option<u64>) {
        // SAFETY: the function has no preconditions.
        unsafe { (self.run_only_last_blocks)(count.unwrap_or(u64::MAX)) }
    }

    /// Makes later launches run the kernel of the same name in `ptx` in place of the loaded one.
    /// They fail if `ptx` has no such kernel.
    pub fn substitute_ptx(&self, ptx: Option<&str>) {
        let (text, len) = ptx.map_or((ptr::null(), 0), |ptx| (ptx.as_ptr(), ptx.len()));
        // SAFETY: `text` is null, or points to `len` bytes, which the simulator copies.
        unsafe { (self.substitute_ptx)(text, len) }
    }
}
