use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;
use std::{panic, thread};

use super::call::Collective;
use super::{Communicator, Split, abort_on_error, comm_error, split};
use crate::device::lock;
use crate::error::ensure;
use crate::tensor::Region;
use crate::{Context, Error, Result, View, ViewMut};

/// One rank of a group of threads in this process, on the CPU or on GPUs.
///
/// A rank copies straight from the others' buffers, so every call waits for the device. When a
/// rank fails, is dropped or is late, the others get an [`Comm`](crate::ErrorKind::Comm) error that
/// names it, and the group cannot be used again.
///
/// ```
/// # use fused_moe::{Context, Error, View, ViewMut};
/// use fused_moe::comm::{Communicator, ThreadComm};
///
/// let seen = ThreadComm::run(3, |comm| {
///     let (own, mut all) = ([comm.rank() as u8], [0; 3]);
///     let (send, recv) = (View::new(&own, [1, 1])?, ViewMut::new(&mut all, [3, 1])?);
///     comm.all_gather(&Context::cpu(), send, recv, &[1; 3])?;
///     Ok::<_, Error>(all)
/// })?;
/// assert_eq!(seen, [[0, 1, 2]; 3]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct ThreadComm {
    rank: usize,
    timeout: Duration,
    group: Arc<ThreadGroup>,
    /// Whether another rank's failure has reached this one, here or in a group split from here.
    peer_failed: Arc<AtomicBool>,
}

#[derive(Debug)]
struct ThreadGroup {
    ranks: usize,
    state: Mutex<GroupState>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct GroupState {
    /// What the ranks that have arrived offer in the round that has not begun yet.
    waiting: Vec<Option<SendBuffer>>,
    /// The offers of the latest round to begin.
    current: Arc<[SendBuffer]>,
    rounds_begun: u64,
    /// The ranks that may still read from the current offers.
    readers: usize,
    /// The first rank to fail, and what the others are told.
    failure: Option<(usize, String)>,
    /// New groups by round and color, with the number of ranks that have yet to join them.
    forming: HashMap<(u64, usize), (Arc<ThreadGroup>, usize)>,
}

impl ThreadGroup {
    fn new(ranks: usize) -> Arc<Self> {
        let state =
            GroupState { waiting: (0..ranks).map(|_| None).collect(), ..GroupState::default() };
        Arc::new(Self { ranks, state: Mutex::new(state), changed: Condvar::new() })
    }
}

/// A rank's send buffer, lent to the group for one round.
#[derive(Debug)]
struct SendBuffer {
    call: &'static str,
    buffer: Region,
    /// The rows meant for each rank.
    parts: Vec<Range<usize>>,
}

/// A round that has begun. Every rank is inside a call and stays there until all have dropped this.
struct Round<'a> {
    group: &'a ThreadGroup,
    offers: Arc<[SendBuffer]>,
    number: u64,
}

impl Drop for Round<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.group.state);
        state.readers -= 1;
        if state.readers == 0 {
            self.group.changed.notify_all();
        }
        // No timeout here: the others only copy, and this rank's buffer must outlive that.
        let reading =
            |state: &mut GroupState| state.rounds_begun == self.number && state.readers > 0;
        drop(self.group.changed.wait_while(state, reading));
    }
}

impl ThreadComm {
    /// The largest group.
    pub const MAX_RANKS: usize = 4096;
    const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

    /// A group of one, for a layer that is not expert-parallel.
    pub fn solo() -> Self {
        Self::members(1).remove(0)
    }

    /// All ranks of a new group, in order, each to be moved to a thread of its own.
    pub fn group(ranks: usize) -> Result<Vec<Self>> {
        let most = Self::MAX_RANKS;
        ensure!(
            (1..=most).contains(&ranks),
            "a group of threads has 1 to {most} ranks, not {ranks}"
        );
        Ok(Self::members(ranks))
    }

    fn members(ranks: usize) -> Vec<Self> {
        let group = ThreadGroup::new(ranks);
        let timeout = Self::DEFAULT_TIMEOUT;
        let member =
            |rank| Self { rank, timeout, group: group.clone(), peer_failed: Arc::default() };
        (0..ranks).map(member).collect()
    }

    /// Runs `work` on a thread per rank, and returns the results in rank order, or the error of the
    /// rank that failed first.
    pub fn run<R: Send, E: From<Error> + Send>(
        ranks: usize,
        work: impl Fn(&mut Self) -> Result<R, E> + Sync,
    ) -> Result<Vec<R>, E> {
        let members = Self::group(ranks)?;
        let group = members[0].group.clone();
        let work = &work;
        let peer_failed: Vec<_> = members.iter().map(|member| member.peer_failed.clone()).collect();
        let mut results: Vec<Result<R, E>> = thread::scope(|scope| {
            let spawn = |mut comm: Self| {
                let builder = thread::Builder::new().name(format!("rank {}", comm.rank));
                builder.spawn_scoped(scope, move || work(&mut comm))
            };
            let threads: Vec<_> = members.into_iter().map(spawn).collect();
            let join = |thread: std::io::Result<thread::ScopedJoinHandle<'_, _>>| match thread {
                Ok(thread) => thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload)),
                Err(error) => {
                    Err(comm_error(format!("cannot start a rank's thread: {error}")).into())
                }
            };
            threads.into_iter().map(join).collect()
        });
        // A rank that a failure reaches in a smaller group may leave this one before the culprit does.
        let first = lock(&group.state).failure.as_ref().map(|&(rank, _)| rank);
        let failed = first.into_iter().chain(0..ranks).filter(|&rank| results[rank].is_err());
        if let Some(first) = failed.min_by_key(|&rank| peer_failed[rank].load(Ordering::Relaxed)) {
            results.swap(0, first);
        }
        results.into_iter().collect()
    }

    /// Sets how long a call waits for the other ranks to make it. The default is ten minutes.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    /// The message is made beforehand: a caller's `Display` that panicked under the lock would
    /// poison it, and a [`Round`] would then stop waiting for its readers.
    fn fail(&self, message: String) {
        lock(&self.group.state).failure.get_or_insert((self.rank, message));
        self.group.changed.notify_all();
    }

    /// Waits until every rank has made an offer. If that fails, nobody has seen this one.
    fn begin_round(&self, offer: SendBuffer) -> Result<Round<'_>> {
        let group = &*self.group;
        let call = offer.call;
        let mut state = lock(&group.state);
        let number = state.rounds_begun + 1;
        state.waiting[self.rank] = Some(offer);
        if state.failure.is_none() && state.waiting.iter().all(Option::is_some) {
            state.current = state.waiting.iter_mut().filter_map(Option::take).collect();
            (state.rounds_begun, state.readers) = (number, group.ranks);
            group.changed.notify_all();
        }
        let pending =
            |state: &mut GroupState| state.rounds_begun < number && state.failure.is_none();
        let (mut state, _) = (group.changed.wait_timeout_while(state, self.timeout, pending))
            .unwrap_or_else(PoisonError::into_inner);
        if state.rounds_begun == number {
            return Ok(Round { group, offers: state.current.clone(), number });
        }
        if state.failure.as_ref().is_some_and(|&(culprit, _)| culprit != self.rank) {
            self.peer_failed.store(true, Ordering::Relaxed);
        }
        let late: Vec<_> = (0..group.ranks).filter(|&rank| state.waiting[rank].is_none()).collect();
        let timed_out =
            || (self.rank, format!("ranks {late:?} did not arrive within {:?}", self.timeout));
        let message = format!("{call}: {}", state.failure.get_or_insert_with(timed_out).1);
        state.waiting[self.rank] = None;
        Err(comm_error(message))
    }

    /// Lends `send` to the group, and fills `recv` with what each rank offers to this one.
    fn exchange(&self, ctx: &Context, call: Collective<'_>) -> Result<()> {
        let Collective { name: call, send, sent: parts, mut recv, received: targets } = call;
        ctx.wait()?;

        let round = self.begin_round(SendBuffer { call, buffer: send.region, parts })?;
        let copied = round.offers.iter().zip(targets).enumerate().try_for_each(|(peer, (offer, target))| {
            // SAFETY: the peer lends its buffer, with all work on it done, while `round` lives.
            let buffer = unsafe { View::<u8>::wrap(offer.buffer) };
            let part = buffer.slice_rows(offer.parts[self.rank].clone())?;
            let target = recv.view_mut().slice_rows(target)?;
            if (offer.call, part.shape()) != (call, target.shape()) {
                return Err(comm_error(format!(
                    "{call}: rank {} expects {:?} bytes from rank {peer}, which sends {:?} in {}",
                    self.rank,
                    target.shape(),
                    part.shape(),
                    offer.call
                )));
            }
            ctx.copy_finished(part, target)
        });
        // Even after an error, no copy may be in flight when the round ends.
        copied.and(ctx.wait())
    }
}

impl Communicator for ThreadComm {
    fn rank(&self) -> usize {
        self.rank
    }

    fn ranks(&self) -> usize {
        self.group.ranks
    }

    fn all_gather(
        &mut self,
        ctx: &Context,
        send: View<'_, u8>,
        recv: ViewMut<'_, u8>,
        recv_rows: &[usize],
    ) -> Result<()> {
        let result = Collective::new(ctx, self.ranks(), send, None, recv, recv_rows)
            .and_then(|call| self.exchange(ctx, call));
        abort_on_error(self, |_| result)
    }

    fn all_to_all(
        &mut self,
        ctx: &Context,
        send: View<'_, u8>,
        send_rows: &[usize],
        recv: ViewMut<'_, u8>,
        recv_rows: &[usize],
    ) -> Result<()> {
        let result = Collective::new(ctx, self.ranks(), send, Some(send_rows), recv, recv_rows)
            .and_then(|call| self.exchange(ctx, call));
        abort_on_error(self, |_| result)
    }

    fn abort(&mut self, cause: &Error) {
        // Alone, nobody is left waiting, and the next call can start afresh.
        if self.ranks() > 1 {
            self.fail(format!("rank {} failed: {cause}", self.rank));
        }
    }
}

impl Split for ThreadComm {
    fn split(&mut self, color: usize, key: usize) -> Result<Self> {
        let (rank, members) = split::choose(self, color, key)?;
        let mut state = lock(&self.group.state);
        // No round begins without this rank, so all members see the same number.
        let name = (state.rounds_begun, color);
        let ranks = members.len();
        let (group, missing) =
            state.forming.remove(&name).unwrap_or_else(|| (ThreadGroup::new(ranks), ranks));
        if missing > 1 {
            state.forming.insert(name, (group.clone(), missing - 1));
        }
        Ok(Self { rank, timeout: self.timeout, group, peer_failed: self.peer_failed.clone() })
    }
}

impl Drop for ThreadComm {
    fn drop(&mut self) {
        self.fail(format!("rank {} has left the group", self.rank));
    }
}
