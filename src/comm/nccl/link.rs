//! Calls as groups of NCCL's sends and receives, and waits that can give up.

use std::ops::Range;
use std::thread;
use std::time::Duration;

use cudarc::driver::{DriverError, sys};

use super::peers::{RankLocation, share_pool};
use super::raw::{Comm, Message, Nccl};
use crate::comm::remote::{self, CallHeader, Link as _, Peer, PeerBuffers, poll, report};
use crate::comm::{Communicator, comm_error, messages};
use crate::device::Backend;
use crate::device::cuda::Cuda;
use crate::error::ensure;
use crate::{Context, Error, ErrorKind, Matrix, Result, View, ViewMut};

/// How long a rank that is done waits for NCCL to flush. That may take the others, which a rank
/// that is leaving because of an error must not wait for.
const FLUSH_TIME: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(super) struct Link {
    /// Or why it was aborted. First, so that no stream is stuck when the contexts are dropped.
    comm: Result<Comm, String>,
    /// A stream of its own for data from the host, so that a caller's fault can still be told.
    /// It also stands in for the per-thread default stream.
    staging: Context,
    /// The contexts with calls that nobody has waited for.
    busy: Vec<Context>,
    /// For finishing when dropped.
    timeout: Duration,
}

fn driver_error(error: DriverError) -> Error {
    Error::new(ErrorKind::Device, format!("the CUDA driver failed with {:?}", error.0))
}

/// Makes the GPU of `ctx` current, which is how NCCL learns of it.
fn bind(ctx: &Context) -> Result<&Cuda> {
    let cuda = ctx.as_cuda().ok_or_else(|| {
        Error::new(ErrorKind::Argument, "NCCL needs a context on a GPU, not on the CPU")
    })?;
    cuda.stream().context().bind_to_thread().map_err(driver_error)?;
    Ok(cuda)
}

fn is_idle(ctx: &Context) -> Result<bool> {
    // SAFETY: the context keeps its stream alive.
    match unsafe { sys::cuStreamQuery(bind(ctx)?.stream().cu_stream()) } {
        sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
        status => status.result().map(|()| true).map_err(driver_error),
    }
}

fn in_time(timeout: Duration, done: impl FnMut() -> Result<bool>) -> Result<()> {
    let late = || comm_error(format!("some ranks did not arrive within {timeout:?}"));
    poll(timeout, done)?.then_some(()).ok_or_else(late)
}

impl Link {
    pub fn new(ctx: &Context, bootstrap: &mut dyn Communicator, timeout: Duration) -> Result<Self> {
        let rank = bootstrap.rank();
        let ranks = bootstrap.ranks();
        let prepare = || {
            let stream = bind(ctx)?.stream().context().new_stream().map_err(driver_error)?;
            let nccl = Nccl::get()?;
            let id = if rank == 0 { nccl.unique_id()? } else { Vec::new() };
            Ok((nccl, Context::on(Backend::Cuda(Cuda::on_stream(stream)?)), id))
        };
        let (nccl, staging, id) = messages::agree(bootstrap, prepare())?;
        let own = bind(ctx).map(|cuda| (id, RankLocation::of(cuda.stream().context())));
        let (ids, locations): (Vec<_>, Vec<_>) =
            messages::all_gather(bootstrap, own)?.into_iter().unzip();
        let join = || {
            share_pool(bind(ctx)?.stream().context(), &locations).map_err(driver_error)?;
            let comm = Comm::join(nccl, &ids[0], rank, ranks)?;
            in_time(timeout, || comm.is_ready()).map(|()| comm)
        };
        let comm = join().map_err(|error| error.about("starting NCCL"));
        let comm = comm.inspect_err(|error| bootstrap.abort(error))?;
        Ok(Self { comm: Ok(comm), staging, busy: Vec::new(), timeout })
    }

    fn comm(&self) -> Result<&Comm> {
        self.comm.as_ref().map_err(comm_error)
    }

    /// Enqueues what passes between this rank and its peers. The views are single rows on `ctx`.
    fn enqueue(
        &mut self,
        ctx: &Context,
        send: View<'_, u8>,
        recv: ViewMut<'_, u8>,
        peers: &[Peer],
        timeout: Duration,
    ) -> Result<()> {
        let spare = bind(&self.staging)?.stream();
        let cuda = bind(ctx)?;
        let ours = spare.context();
        let stream = cuda.stream();
        ensure!(
            stream.context().cu_ctx() == ours.cu_ctx(),
            "the context is on GPU {}, but NCCL was started in another CUDA context, on GPU {}",
            stream.context().ordinal(),
            ours.ordinal()
        );
        if self.busy.iter().all(|other| other.place() != ctx.place()) {
            self.busy.push(ctx.clone());
        }
        let sends = peers.iter().filter(|peer| !peer.sent.is_empty()).map(|peer| Message {
            rank: peer.rank,
            data: send.as_ptr().wrapping_add(peer.sent.start),
            len: peer.sent.len(),
        });
        let receives = peers.iter().filter(|peer| !peer.received.is_empty()).map(|peer| Message {
            rank: peer.rank,
            data: recv.as_ptr().wrapping_add(peer.received.start),
            len: peer.received.len(),
        });
        let comm = self.comm()?;
        // NCCL launches from a thread of its own, whose default stream is not this thread's.
        let relay = cuda.order().is_per_thread().then_some(spare);
        let enqueue = || {
            relay.map_or(Ok(()), |relay| relay.join(stream)).map_err(driver_error)?;
            // SAFETY: the ranges lie in views that are lent on `stream`, which any relay follows.
            // Before they go back, `stream` is behind the work or the communicator is dropped.
            unsafe { comm.enqueue(relay.unwrap_or(stream).cu_stream().cast(), sends, receives) }?;
            // This waits for other ranks only while NCCL connects a pair for the first time.
            in_time(timeout, || comm.is_ready())?;
            relay.map_or(Ok(()), |relay| stream.join(relay)).map_err(driver_error)
        };
        enqueue().inspect_err(|error| self.fail(error.to_string()))
    }

    /// Like [`enqueue`](Self::enqueue) for views on the host, and waits. It overwrites all of `recv`.
    fn stage(
        &mut self,
        send: View<'_, u8>,
        recv: ViewMut<'_, u8>,
        peers: &[Peer],
        timeout: Duration,
    ) -> Result<()> {
        let gpu = self.staging.clone();
        let mut from = Matrix::<u8>::scratch(&gpu, send.shape())?;
        let mut to = Matrix::<u8>::scratch(&gpu, recv.shape())?;
        gpu.copy(send, &mut from)?;
        self.enqueue(&gpu, from.view(), to.view_mut(), peers, timeout)?;
        self.wait(timeout)?;
        gpu.copy(&to, recv)
    }

    fn compare_headers(&mut self, parts: &PeerBuffers<'_>, timeout: Duration) -> Result<()> {
        let slot = |i: usize| -> Range<usize> {
            i * size_of::<CallHeader>()..(i + 1) * size_of::<CallHeader>()
        };
        let in_slot =
            |(i, peer): (usize, &Peer)| Peer { sent: slot(i), received: slot(i), ..*peer };
        let peers: Vec<_> = parts.peers.iter().enumerate().map(in_slot).collect();
        let ours = parts.headers();
        let shape = [1, ours.len()];
        let mut theirs = vec![0; ours.len()];
        self.stage(View::new(&ours, shape)?, ViewMut::new(&mut theirs, shape)?, &peers, timeout)?;
        parts.check_headers(&theirs)
    }
}

impl remote::Link for Link {
    fn exchange(
        &mut self,
        ctx: &Context,
        mut parts: PeerBuffers<'_>,
        timeout: Duration,
    ) -> Result<()> {
        if ctx.is_cuda() {
            parts.keep_own(ctx)?;
            return self.enqueue(ctx, parts.send, parts.recv, &parts.peers, timeout);
        }
        // Staging waits for the device, which must not be stuck in an earlier call.
        self.wait(timeout)?;
        self.compare_headers(&parts, timeout)?;
        self.stage(parts.send, parts.recv.view_mut(), &parts.peers, timeout)?;
        parts.keep_own(ctx)
    }

    fn wait(&mut self, timeout: Duration) -> Result<()> {
        let comm = self.comm()?;
        let done = in_time(timeout, || {
            let idle =
                self.busy.iter().try_fold(true, |all, ctx| Ok::<_, Error>(all && is_idle(ctx)?))?;
            // Asked last, since a stream also goes idle when NCCL gives up.
            Ok(comm.is_ready()? && idle)
        });
        done.inspect_err(|error| self.fail(error.to_string()))?;
        self.busy.clear();
        Ok(())
    }

    fn fail(&mut self, message: String) {
        if self.comm.is_ok() {
            let _ = bind(&self.staging);
            self.comm = Err(message);
        }
    }

    fn failure(&self) -> Option<&str> {
        self.comm.as_ref().err().map(String::as_str)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let _ = bind(&self.staging);
        if self.comm.is_err() || thread::panicking() {
            return;
        }
        if let Err(error) = self.wait(self.timeout) {
            report(format_args!("NCCL was dropped with calls that never finished: {error}"));
        }
        if let Ok(comm) = std::mem::replace(&mut self.comm, Err(String::new())) {
            let flushed = comm.finalize().and_then(|()| poll(FLUSH_TIME, || comm.is_ready()));
            if flushed.unwrap_or(false) {
                comm.destroy();
            }
        }
    }
}
