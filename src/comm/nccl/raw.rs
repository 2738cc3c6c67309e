//! NCCL's C interface, with cudarc's types and signatures.
//!
//! The functions are looked up here, because cudarc panics if one is missing and never tries
//! `libnccl.so.2`, the only name in NVIDIA's wheels and run-time packages.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::LazyLock;

use cudarc::nccl::sys::{
    self, cudaStream_t, ncclComm_t, ncclDataType_t, ncclResult_t, ncclUniqueId,
};
use libloading::Library;

use crate::comm::comm_error;
use crate::{Error, ErrorKind, Result};

/// The version code of NCCL 2.18.0.
const OLDEST: c_int = 21800;

/// A `ncclResult_t`. Newer libraries add values, which a Rust enum could not hold.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
struct Status(c_uint);

impl Status {
    const SUCCESS: Self = Self(ncclResult_t::ncclSuccess as c_uint);
    const IN_PROGRESS: Self = Self(ncclResult_t::ncclInProgress as c_uint);
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $Ours:ty as $Theirs:ty;)*) => {
        #[allow(non_snake_case)]
        #[derive(Debug)]
        pub(super) struct Nccl {
            $($name: unsafe extern "C" fn($($argument),*) -> $Ours,)*
            _library: Library,
        }

        $(const _: unsafe fn($($argument),*) -> $Theirs = sys::$name;)*

        impl Nccl {
            fn look_up(library: Library) -> Result<Self, String> {
                let missing = |name| format!("NCCL is too old: it has no {name}");
                Ok(Self {
                    // SAFETY: the signature is cudarc's, and the library is kept open.
                    $($name: *unsafe { library.get(stringify!($name)) }
                        .map_err(|_| missing(stringify!($name)))?,)*
                    _library: library,
                })
            }
        }
    };
}

functions! {
    ncclGetVersion(*mut c_int) -> Status as ncclResult_t;
    ncclGetUniqueId(*mut ncclUniqueId) -> Status as ncclResult_t;
    ncclGetLastError(ncclComm_t) -> *const c_char as *const c_char;
    ncclCommInitRankConfig(*mut ncclComm_t, c_int, ncclUniqueId, c_int, *mut sys::ncclConfig_t)
        -> Status as ncclResult_t;
    ncclCommGetAsyncError(ncclComm_t, *mut ncclResult_t) -> Status as ncclResult_t;
    ncclCommFinalize(ncclComm_t) -> Status as ncclResult_t;
    ncclCommDestroy(ncclComm_t) -> Status as ncclResult_t;
    ncclCommAbort(ncclComm_t) -> Status as ncclResult_t;
    ncclGroupStart() -> Status as ncclResult_t;
    ncclGroupEnd() -> Status as ncclResult_t;
    ncclSend(*const c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t)
        -> Status as ncclResult_t;
    ncclRecv(*mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t)
        -> Status as ncclResult_t;
}

/// `ncclConfig_t` as of NCCL 2.14. Later versions read `size` bytes and fill in the rest.
#[repr(C)]
struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
}

/// The version of the library, if it is there and new enough.
pub(crate) fn version() -> Result<String> {
    let code = Nccl::get()?.version_code();
    Ok(format!("{}.{}.{}", code / 10000, code / 100 % 100, code % 100))
}

impl Nccl {
    pub fn get() -> Result<&'static Self> {
        static NCCL: LazyLock<Result<Nccl, String>> = LazyLock::new(Nccl::open);
        NCCL.as_ref().map_err(|reason| Error::new(ErrorKind::Unavailable, reason.as_str()))
    }

    fn open() -> Result<Self, String> {
        // SAFETY: NCCL's initialisers are harmless.
        let open = |name| unsafe { Library::new(name) }.ok();
        let library = open("libnccl.so.2").or_else(|| open("libnccl.so")).ok_or(
            "NCCL (libnccl.so.2) was not found: install it, or add its folder to the library path",
        )?;
        let cure = |lack| format!("{lack}: install NCCL 2.18 or later");
        let nccl = Self::look_up(library).map_err(cure)?;
        match nccl.version_code() {
            OLDEST.. => Ok(nccl),
            code => Err(cure(format!("NCCL is too old: its version code is {code}"))),
        }
    }

    fn version_code(&self) -> c_int {
        let mut code = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { (self.ncclGetVersion)(&mut code) };
        code
    }

    /// Whether the work is done, as opposed to in progress.
    fn check(&self, what: &str, status: Status) -> Result<bool> {
        let meaning = match status {
            Status::SUCCESS => return Ok(true),
            Status::IN_PROGRESS => return Ok(false),
            Status(1) => "a CUDA error",
            Status(2) => "a system error",
            Status(3) => "an internal error",
            Status(4) => "an invalid argument",
            Status(5) => "invalid usage",
            Status(6) => "a lost rank or a network error",
            Status(8) => "a timeout",
            Status(_) => "an unknown error",
        };
        // SAFETY: the argument is unused, and the result is null or a string that NCCL keeps.
        let detail = unsafe {
            let text = (self.ncclGetLastError)(ptr::null_mut());
            if text.is_null() { c"" } else { CStr::from_ptr(text) }.to_string_lossy()
        };
        Err(comm_error(format!("{what} failed with {meaning} (code {}): {detail:?}", status.0)))
    }

    /// The name of a new communicator.
    pub fn unique_id(&self) -> Result<Vec<u8>> {
        let mut id = ncclUniqueId { internal: [0; _] };
        // SAFETY: the pointer is to a live value.
        self.check("ncclGetUniqueId", unsafe { (self.ncclGetUniqueId)(&mut id) })?;
        Ok(bytemuck::cast_slice(&id.internal).to_vec())
    }
}

/// A non-blocking communicator: after each call, ask [`is_ready`](Self::is_ready) until it is.
/// Dropping it aborts whatever it is doing.
#[derive(Debug)]
pub(super) struct Comm {
    nccl: &'static Nccl,
    /// Boxed, since NCCL is given its address and goes on working in the background.
    handle: Box<ncclComm_t>,
}

/// Bytes of device memory to or from a rank.
pub(super) struct Message<P> {
    pub rank: usize,
    pub data: P,
    pub len: usize,
}

impl Comm {
    /// Begins to join the other ranks, on the current CUDA context.
    pub fn join(nccl: &'static Nccl, id: &[u8], rank: usize, ranks: usize) -> Result<Self> {
        let internal = bytemuck::try_pod_read_unaligned(id)
            .map_err(|_| comm_error("rank 0 is in another collective call"))?;
        let size = size_of::<Config>();
        let mut config = Config { size, magic: 0xcafe_beef, version: 21400, blocking: 0 };
        let mut comm = Self { nccl, handle: Box::new(ptr::null_mut()) };
        // SAFETY: the pointers are to live values, and NCCL copies the configuration at once.
        let status = unsafe {
            let id = ncclUniqueId { internal };
            let config = (&raw mut config).cast();
            (nccl.ncclCommInitRankConfig)(
                &mut *comm.handle,
                ranks as c_int,
                id,
                rank as c_int,
                config,
            )
        };
        nccl.check("ncclCommInitRankConfig", status)?;
        Ok(comm)
    }

    /// Whether the latest call has finished on the host. Fails with any error that NCCL has met.
    pub fn is_ready(&self) -> Result<bool> {
        let mut state = Status::SUCCESS;
        // SAFETY: the handle is alive, and `Status` has the layout of `ncclResult_t`.
        let status =
            unsafe { (self.nccl.ncclCommGetAsyncError)(*self.handle, (&raw mut state).cast()) };
        self.nccl.check("ncclCommGetAsyncError", status)?;
        self.nccl.check("NCCL", state)
    }

    /// Begins to enqueue these messages as one group.
    ///
    /// # Safety
    /// The memory must be lent on `stream`, which is of this communicator's GPU. Nothing else may be
    /// enqueued there, nor the memory freed, until the communicator is ready or dropped.
    pub unsafe fn enqueue(
        &self,
        stream: cudaStream_t,
        mut sends: impl Iterator<Item = Message<*const u8>>,
        mut receives: impl Iterator<Item = Message<*mut u8>>,
    ) -> Result<()> {
        let nccl = self.nccl;
        let comm = *self.handle;
        let byte = ncclDataType_t::ncclUint8;
        // SAFETY: the handle is alive, and the caller vouches for the rest.
        unsafe {
            nccl.check("ncclGroupStart", (nccl.ncclGroupStart)())?;
            let sent = sends.try_for_each(|Message { rank, data, len }| {
                let status = (nccl.ncclSend)(data.cast(), len, byte, rank as c_int, comm, stream);
                nccl.check("ncclSend", status).map(drop)
            });
            let posted = sent.and_then(|()| {
                receives.try_for_each(|Message { rank, data, len }| {
                    let status =
                        (nccl.ncclRecv)(data.cast(), len, byte, rank as c_int, comm, stream);
                    nccl.check("ncclRecv", status).map(drop)
                })
            });
            // The group belongs to the thread, so it is closed even after an error.
            posted.and(nccl.check("ncclGroupEnd", (nccl.ncclGroupEnd)()).map(drop))
        }
    }

    /// Begins to flush what has been sent.
    pub fn finalize(&self) -> Result<()> {
        // SAFETY: the handle is alive.
        let status = unsafe { (self.nccl.ncclCommFinalize)(*self.handle) };
        self.nccl.check("ncclCommFinalize", status).map(drop)
    }

    /// Frees a communicator that is finalised and ready.
    pub fn destroy(mut self) {
        // SAFETY: the handle is alive, and is not used again.
        unsafe {
            (self.nccl.ncclCommDestroy)(std::mem::replace(&mut *self.handle, ptr::null_mut()))
        };
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        if !self.handle.is_null() {
            // SAFETY: the handle is alive, and is not used again.
            unsafe { (self.nccl.ncclCommAbort)(*self.handle) };
        }
    }
}
