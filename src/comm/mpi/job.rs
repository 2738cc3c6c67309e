//! Starting and ending MPI, none of whose functions for that has a timeout.

use std::ffi::c_int;
use std::fmt::Display;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{process, ptr, thread};

use mpi::ffi;

use super::link::Link;
use super::raw::{Comm, check};
use crate::Result;
use crate::comm::remote::report;
use crate::error::ensure;

/// How long `MPI_Abort` may take to end this process.
const ABORT_TIME: Duration = Duration::from_secs(10);

/// Calls an MPI function, and kills the process if it takes too long. The launcher ends the rest.
fn within(timeout: Duration, function: &'static str, call: impl FnOnce() -> c_int) -> Result<()> {
    let (_running, finished) = mpsc::channel::<()>();
    // Without a thread to watch it, the call is still worth making.
    let _ = thread::Builder::new().spawn(move || {
        if finished.recv_timeout(timeout) == Err(RecvTimeoutError::Timeout) {
            report(format_args!("{function} did not return within {timeout:?}"));
            // `exit` would run MPI's clean-up beside the call that is stuck.
            process::abort();
        }
    });
    check(function, call())
}

/// Starts MPI, with this thread as the one that may call it.
pub(super) fn start(timeout: Duration) -> Result<Link> {
    static STARTED: AtomicBool = AtomicBool::new(false);
    ensure!(
        !STARTED.swap(true, Ordering::Relaxed) && !mpi::environment::is_initialized(),
        "MPI has been started before: a program that starts it itself uses `MpiComm::adopt`"
    );
    // SAFETY: it is a constant.
    let wanted = unsafe { ffi::RSMPI_THREAD_FUNNELED };
    let mut level = 0;
    // SAFETY: MPI has not been started, and needs no arguments.
    let started = within(timeout, "MPI_Init_thread", || unsafe {
        ffi::MPI_Init_thread(ptr::null_mut(), ptr::null_mut(), wanted, &mut level)
    });
    let started = started.and_then(|()| {
        ensure!(level >= wanted, "this MPI allows no threads: use one with MPI_THREAD_FUNNELED");
        Ok(())
    });
    // SAFETY: the world lives as long as MPI, and this thread has started it.
    let world = started.and_then(|()| unsafe {
        Comm::duplicate(ffi::RSMPI_Comm_c2f(ffi::RSMPI_COMM_WORLD), timeout)
    });
    Ok(Link::new(world.unwrap_or_else(|error| abort(error, 1)), timeout))
}

/// Ends MPI on the thread that started it, after all ranks have left.
pub(super) fn finish(timeout: Duration) -> Result<()> {
    // SAFETY: this thread started MPI. Communicators that outlive it notice that it has ended.
    within(timeout, "MPI_Finalize", || unsafe { ffi::MPI_Finalize() })
}

/// Prints the message and ends every process of the job.
pub(super) fn abort(message: impl Display, status: c_int) -> ! {
    let _ = std::io::stdout().flush();
    report(message);
    // SAFETY: this thread started MPI.
    let _ = within(ABORT_TIME, "MPI_Abort", || unsafe {
        ffi::MPI_Abort(ffi::RSMPI_COMM_WORLD, status)
    });
    process::exit(status)
}
