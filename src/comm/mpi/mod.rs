//! Ranks that are MPI processes.

mod job;
mod link;
mod raw;

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use super::remote::{ProcessGroup, forward_to_group};
use crate::{Error, Result};
use link::Link;

/// One rank of a group of MPI processes. It needs the Cargo feature `mpi`.
///
/// Calls return when their data has arrived, and pass it through host memory, so MPI need not know
/// about CUDA. When a rank fails, leaves, is late or disagrees about a count, the others get a
/// [`Comm`](crate::ErrorKind::Comm) error that names it. Neither this group nor any related to it by
/// [`split`](super::Split::split) can then be used again.
///
/// It stays on the thread that made it.
///
/// ```no_run
/// use std::time::Duration;
/// use fused_moe::comm::{Communicator, MpiComm, ThreadComm};
///
/// fn train(comm: &mut dyn Communicator) -> fused_moe::Result<()> {
///     println!("rank {} of {}", comm.rank(), comm.ranks());
///     Ok(())
/// }
///
/// if MpiComm::launched() {
///     MpiComm::run(Duration::from_secs(600), |comm| train(comm))?;
/// } else {
///     ThreadComm::run(4, |comm| train(comm))?;
/// }
/// # Ok::<(), fused_moe::Error>(())
/// ```
#[derive(Debug)]
pub struct MpiComm(ProcessGroup<Link>);

impl MpiComm {
    /// Whether `mpirun`, `mpiexec` or an `srun` set up for MPI started this process, judging by the
    /// environment. It does not start MPI.
    pub fn launched() -> bool {
        let marks = ["OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK"];
        marks.iter().any(|name| std::env::var_os(name).is_some())
    }

    /// Starts MPI, runs `work` as one rank of all processes, waits for the others, and ends MPI.
    /// No step waits for another rank for longer than `timeout`.
    ///
    /// **If `work` fails or panics, this does not return.** It prints the error and ends the whole
    /// job with a non-zero status, as it does when another rank fails or is late. An error is
    /// returned only if MPI was started before, which a process can do once.
    pub fn run<R, E: From<Error> + Display>(
        timeout: Duration,
        work: impl FnOnce(&mut Self) -> Result<R, E>,
    ) -> Result<R, E> {
        let link = job::start(timeout)?;
        let rank = link.rank();
        let mut comm = Self::whole(link, timeout);
        // `work` may swap `comm` for another group.
        let link = comm.0.link();
        let (message, status) = match catch_unwind(AssertUnwindSafe(|| work(&mut comm))) {
            Ok(Ok(value)) => {
                let left = link.borrow_mut().leave(comm.0.timeout);
                match left.and_then(|()| job::finish(comm.0.timeout)) {
                    Ok(()) => return Ok(value),
                    Err(error) => (error.to_string(), 1),
                }
            }
            Ok(Err(error)) => (format!("{error:#}"), 1),
            Err(_) => ("it panicked".to_owned(), 101),
        };
        job::abort(format_args!("on rank {rank}: {message}"), status)
    }

    /// The ranks of a communicator in a program that starts and ends MPI itself. All of them call
    /// this. Messages travel on a duplicate, and never meet the program's own.
    ///
    /// Ops and saves run threads, so start MPI with `MPI_THREAD_FUNNELED` or more.
    ///
    /// `handle` is what `MPI_Comm_c2f` gives, or `py2f()` in mpi4py: a plain integer in every MPI.
    ///
    /// Dropping the last of the groups that come from it waits for the other ranks to do so, up to
    /// `timeout`. Nothing here ends the process. After an error, call `MPI_Abort`, because
    /// `MPI_Finalize` may wait for ever.
    ///
    /// # Safety
    /// `handle` must name a live communicator. For as long as the result or a group split from it
    /// lives, MPI's level of thread support must allow calls from this thread.
    pub unsafe fn adopt(handle: i32, timeout: Duration) -> Result<Self> {
        // SAFETY: the caller vouches for the handle and the thread.
        Ok(Self::whole(
            Link::new(unsafe { raw::Comm::duplicate(handle, timeout) }?, timeout),
            timeout,
        ))
    }

    fn whole(link: Link, timeout: Duration) -> Self {
        Self(ProcessGroup::whole(link.rank(), link.ranks(), link, timeout))
    }

    /// Sets how long a call on this group waits for the other ranks.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.0.timeout = timeout;
    }
}

forward_to_group!(MpiComm);
