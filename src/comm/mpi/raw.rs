//! MPI's C interface. rsmpi's safe layer ignores status codes and cannot give up on a request.

use std::ffi::{CStr, c_int};
use std::mem::{self, MaybeUninit};
use std::ops::Range;
use std::time::Duration;

use mpi::environment::{is_finalized, is_initialized};
use mpi::ffi;

use crate::Result;
use crate::comm::comm_error;
use crate::comm::remote::poll;
use crate::error::ensure;

pub(super) fn check(function: &str, status: c_int) -> Result<()> {
    if status == ffi::MPI_SUCCESS as c_int {
        return Ok(());
    }
    let mut text = [0u8; ffi::MPI_MAX_ERROR_STRING as usize + 1];
    let mut len = 0;
    // SAFETY: the buffer has the size that MPI asks for.
    unsafe { ffi::MPI_Error_string(status, text.as_mut_ptr().cast(), &mut len) };
    let text = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
    Err(comm_error(format!("{function} failed: {text}")))
}

fn require_running() -> Result<()> {
    ensure!(is_initialized() && !is_finalized(), "MPI has not been started, or has ended");
    Ok(())
}

/// A communicator that nobody else uses. It is leaked unless it is freed, since MPI could deliver
/// a message that is still under way to the next one.
#[derive(Debug)]
pub(super) struct Comm {
    handle: ffi::MPI_Comm,
    pub rank: usize,
    pub ranks: usize,
    /// MPI's handles are integers in some libraries, which would let this leave its thread.
    _on_one_thread: std::marker::PhantomData<*const ()>,
}

impl Comm {
    /// # Safety
    /// `fortran` must name a live communicator, and this thread must be allowed to call MPI for as
    /// long as the result lives.
    pub unsafe fn duplicate(fortran: i32, timeout: Duration) -> Result<Self> {
        require_running()?;
        // SAFETY: the caller vouches for the handle and the thread. Every pointer is to a live
        // value; the new handle's is leaked if MPI may still write to it.
        unsafe {
            let original = ffi::RSMPI_Comm_f2c(fortran);
            ensure!(original != ffi::RSMPI_COMM_NULL, "the MPI communicator is MPI_COMM_NULL");
            let mut inter = 0;
            check("MPI_Comm_test_inter", ffi::MPI_Comm_test_inter(original, &mut inter))?;
            ensure!(inter == 0, "the MPI communicator joins two groups");

            let copy = Box::into_raw(Box::new(ffi::RSMPI_COMM_NULL));
            let mut request = ffi::RSMPI_REQUEST_NULL;
            check("MPI_Comm_idup", ffi::MPI_Comm_idup(original, copy, &mut request))?;
            let made = poll(timeout, || {
                let mut done = 0;
                check(
                    "MPI_Test",
                    ffi::MPI_Test(&mut request, &mut done, ffi::RSMPI_STATUS_IGNORE),
                )?;
                Ok(done != 0)
            })?;
            if !made {
                return Err(comm_error(format!("not all ranks joined within {timeout:?}")));
            }
            let handle = *Box::from_raw(copy);
            let mut rank = 0;
            let mut ranks = 0;
            let status = ffi::MPI_Comm_set_errhandler(handle, ffi::RSMPI_ERRORS_RETURN);
            check("MPI_Comm_set_errhandler", status)?;
            check("MPI_Comm_rank", ffi::MPI_Comm_rank(handle, &mut rank))?;
            check("MPI_Comm_size", ffi::MPI_Comm_size(handle, &mut ranks))?;
            let rank = rank as usize;
            let ranks = ranks as usize;
            Ok(Self { handle, rank, ranks, _on_one_thread: std::marker::PhantomData })
        }
    }

    /// Later transfers fail.
    pub fn free(&mut self) -> Result<()> {
        self.require_alive()?;
        // SAFETY: the handle is alive, and MPI sets it to null.
        check("MPI_Comm_free", unsafe { ffi::MPI_Comm_free(&mut self.handle) })
    }

    fn require_alive(&self) -> Result<()> {
        // SAFETY: it is a constant.
        ensure!(self.handle != unsafe { ffi::RSMPI_COMM_NULL }, "the communicator has been freed");
        require_running()
    }
}

/// The source of a message that may come from anywhere.
pub(super) const ANY_RANK: usize = usize::MAX;

/// Messages under way, with their bytes. MPI cannot be made to let go of a buffer, so it is given
/// none but these, and they are leaked if the messages are abandoned.
#[derive(Debug, Default)]
pub(super) struct Transfers {
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
    requests: Vec<ffi::MPI_Request>,
    /// The rank at the other end of each request that is not finished.
    unfinished: Vec<Option<usize>>,
}

impl Transfers {
    /// Sends ranges of `outgoing`, and receives parts of these lengths, back to back in `incoming`.
    /// Empty parts are left out.
    pub fn start(
        comm: &Comm,
        tag: c_int,
        outgoing: Vec<u8>,
        sends: impl IntoIterator<Item = (usize, Range<usize>)>,
        incoming: Vec<u8>,
        receives: impl IntoIterator<Item = (usize, usize)>,
    ) -> Result<Self> {
        comm.require_alive()?;
        let mut all = Self { outgoing, incoming, requests: Vec::new(), unfinished: Vec::new() };
        // SAFETY: they are constants.
        let (byte, anywhere) = unsafe { (ffi::RSMPI_UINT8_T, ffi::RSMPI_ANY_SOURCE) };
        let int = |n: usize| c_int::try_from(n).expect("ranks and rounds fit MPI's integers");
        let mut post = |function, peer, start: &dyn Fn(*mut ffi::MPI_Request) -> c_int| {
            let mut request = MaybeUninit::uninit();
            check(function, start(request.as_mut_ptr()))?;
            // SAFETY: the call succeeded, so it has written the request.
            all.requests.push(unsafe { request.assume_init() });
            all.unfinished.push(Some(peer));
            Ok::<_, crate::Error>(())
        };

        let mut free = all.incoming.as_mut_slice();
        for (peer, len) in receives.into_iter().filter(|&(_, len)| len > 0) {
            let part = free.split_off_mut(..len).expect("the parts fit the buffer").as_mut_ptr();
            let source = if peer == ANY_RANK { anywhere } else { int(peer) };
            // SAFETY: no two parts overlap, and none is touched or freed until its request is done.
            post("MPI_Irecv", peer, &|request| unsafe {
                ffi::MPI_Irecv(part.cast(), int(len), byte, source, tag, comm.handle, request)
            })?;
        }
        for (peer, range) in sends.into_iter().filter(|(_, range)| !range.is_empty()) {
            let len = int(range.len());
            let part = all.outgoing[range].as_ptr();
            // SAFETY: the bytes are not changed or freed until the request is done.
            post("MPI_Isend", peer, &|request| unsafe {
                ffi::MPI_Isend(part.cast(), len, byte, int(peer), tag, comm.handle, request)
            })?;
        }
        Ok(all)
    }

    /// Lets MPI work, and tells whether all messages are through.
    pub fn advance(&mut self) -> Result<bool> {
        require_running()?;
        if self.requests.is_empty() {
            return Ok(true);
        }
        let mut count = 0;
        let mut finished = vec![0; self.requests.len()];
        // SAFETY: the requests are live or null, and there is room for the index of each.
        let status = unsafe {
            ffi::MPI_Testsome(
                self.requests.len() as c_int,
                self.requests.as_mut_ptr(),
                &mut count,
                finished.as_mut_ptr(),
                ffi::RSMPI_STATUSES_IGNORE,
            )
        };
        check("MPI_Testsome", status)?;
        // The count is negative if no request was live.
        for &index in &finished[..count.max(0) as usize] {
            self.unfinished[index as usize] = None;
        }
        Ok(self.awaited().next().is_none())
    }

    /// The ranks of the messages that are not through. They may repeat.
    pub fn awaited(&self) -> impl Iterator<Item = usize> {
        self.unfinished.iter().flatten().copied()
    }

    /// The outgoing and the incoming buffer, once all messages are through.
    pub fn into_buffers(mut self) -> (Vec<u8>, Vec<u8>) {
        assert!(self.awaited().next().is_none(), "MPI still uses the buffers");
        (mem::take(&mut self.outgoing), mem::take(&mut self.incoming))
    }
}

impl Drop for Transfers {
    fn drop(&mut self) {
        if self.awaited().next().is_some() {
            mem::forget((mem::take(&mut self.outgoing), mem::take(&mut self.incoming)));
        }
    }
}
