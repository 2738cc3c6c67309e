//! The protocol between MPI ranks.
//!
//! In a call, each pair of ranks compares its headers, and then moves the data in rounds. Apart from
//! that, each rank sends every other one farewell, when it fails or leaves.

use std::ffi::c_int;
use std::ops::Range;
use std::time::Duration;
use std::{mem, thread};

use serde::{Deserialize, Serialize};

use super::raw::{ANY_RANK, Comm, Transfers};
use crate::comm::comm_error;
use crate::comm::remote::{self, CallHeader, Link as _, Peer, PeerBuffers, poll};
use crate::device::{Staging, zeroed_vec};
use crate::{Context, Result, View, ViewMut};

const CALL_TAG: c_int = 0;
const FAREWELL_TAG: c_int = 1;

/// The least that a round carries for one peer, however many there are.
const MIN_SHARE: usize = 16 << 10;
/// Small enough for MPI to send without the receiver's help.
const FAREWELL_BYTES: usize = 1024;
/// How long a rank that has failed tries to say so.
const FAREWELL_TIME: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
enum Farewell {
    /// With the number of calls made with the receiver, which may still be in the last of them.
    Left {
        rank: usize,
        calls: u64,
    },
    Failed(String),
}

#[derive(Debug)]
pub(super) struct Link {
    comm: Comm,
    /// For leaving when dropped.
    timeout: Duration,
    /// The calls begun with each rank.
    calls: Vec<u64>,
    /// The calls that each rank had made with this one when it left.
    left_after: Vec<Option<u64>>,
    farewells_due: usize,
    next_farewell: Option<Transfers>,
    has_left: bool,
    failure: Option<String>,
    /// The buffers of the latest round, for the next.
    spare: (Vec<u8>, Vec<u8>),
}

impl Link {
    pub fn new(comm: Comm, timeout: Duration) -> Self {
        Self {
            timeout,
            calls: vec![0; comm.ranks],
            left_after: vec![None; comm.ranks],
            farewells_due: comm.ranks - 1,
            next_farewell: None,
            has_left: false,
            failure: None,
            spare: Default::default(),
            comm,
        }
    }

    pub fn rank(&self) -> usize {
        self.comm.rank
    }

    pub fn ranks(&self) -> usize {
        self.comm.ranks
    }

    fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let own = self.rank();
        (0..self.ranks()).filter(move |&rank| rank != own)
    }

    /// Reads the farewells that have come, and fails if one tells of a failure.
    fn listen(&mut self) -> Result<()> {
        while self.farewells_due > 0 {
            let mut next = match self.next_farewell.take() {
                Some(next) => next,
                None => {
                    let incoming = vec![0; FAREWELL_BYTES];
                    let receives = [(ANY_RANK, FAREWELL_BYTES)];
                    Transfers::start(&self.comm, FAREWELL_TAG, Vec::new(), [], incoming, receives)?
                }
            };
            if !next.advance()? {
                self.next_farewell = Some(next);
                break;
            }
            self.farewells_due -= 1;
            match postcard::from_bytes(&next.into_buffers().1) {
                Ok(Farewell::Left { rank, calls }) if rank < self.ranks() => {
                    self.left_after[rank] = Some(calls);
                }
                Ok(Farewell::Failed(message)) => {
                    self.fail(message.clone());
                    return Err(comm_error(message));
                }
                _ => return Err(comm_error("a rank runs another version of fused-moe")),
            }
        }
        Ok(())
    }

    fn say_farewell(&mut self, to: impl Fn(&Self, usize) -> Farewell) -> Result<Transfers> {
        self.has_left = true;
        let mut bytes = Vec::new();
        let mut sends = Vec::new();
        for rank in self.others() {
            let start = bytes.len();
            bytes.extend(postcard::to_stdvec(&to(self, rank)).expect("it is plain data"));
            sends.push((rank, start..bytes.len()));
        }
        Transfers::start(&self.comm, FAREWELL_TAG, bytes, sends, Vec::new(), [])
    }

    /// Tells the others that this rank is done, and waits until they all are.
    pub fn leave(&mut self, timeout: Duration) -> Result<()> {
        if let Some(failure) = &self.failure {
            return Err(comm_error(failure));
        }
        let farewell =
            |link: &Self, to: usize| Farewell::Left { rank: link.rank(), calls: link.calls[to] };
        let mut sent = self.say_farewell(farewell)?;
        let all_left = poll(timeout, || {
            self.listen()?;
            Ok(sent.advance()? && self.farewells_due == 0)
        })?;
        if !all_left {
            let late: Vec<_> = self.others().filter(|&r| self.left_after[r].is_none()).collect();
            return Err(comm_error(format!("ranks {late:?} did not finish within {timeout:?}")));
        }
        self.comm.free()
    }

    /// Waits for a call's messages, and gives their buffers back.
    fn complete(
        &mut self,
        mut transfers: Transfers,
        timeout: Duration,
    ) -> Result<(Vec<u8>, Vec<u8>)> {
        let through = poll(timeout, || {
            if transfers.advance()? {
                return Ok(true);
            }
            self.listen()?;
            let gone = |&rank: &usize| self.left_after[rank].is_some_and(|n| n < self.calls[rank]);
            match transfers.awaited().find(gone) {
                Some(rank) => Err(comm_error(format!("rank {rank} has left the group"))),
                None => Ok(false),
            }
        })?;
        if !through {
            let late: std::collections::BTreeSet<_> = transfers.awaited().collect();
            let late = Vec::from_iter(late);
            return Err(comm_error(format!("ranks {late:?} did not arrive within {timeout:?}")));
        }
        Ok(transfers.into_buffers())
    }

    fn compare_headers(&mut self, parts: &PeerBuffers<'_>, timeout: Duration) -> Result<()> {
        const SIZE: usize = size_of::<CallHeader>();
        let ranks = parts.peers.iter().map(|peer| peer.rank);
        let sends = ranks.clone().enumerate().map(|(i, rank)| (rank, i * SIZE..(i + 1) * SIZE));
        let incoming = vec![0; parts.peers.len() * SIZE];
        let receives = ranks.map(|rank| (rank, SIZE));
        let transfers =
            Transfers::start(&self.comm, CALL_TAG, parts.headers(), sends, incoming, receives)?;
        parts.check_headers(&self.complete(transfers, timeout)?.1)
    }

    /// Moves the bytes at `window` of each peer's part, as far as it has any.
    fn round(
        &mut self,
        ctx: &Context,
        parts: &mut PeerBuffers<'_>,
        window: Range<usize>,
        timeout: Duration,
    ) -> Result<()> {
        let cut = |part: &Range<usize>| {
            part.start + window.start.min(part.len())..part.start + window.end.min(part.len())
        };
        let (mut outgoing, mut incoming) = mem::take(&mut self.spare);

        // An all-gather sends the same bytes to all, and stages them once.
        let mut staged: Vec<(Range<usize>, Range<usize>)> = Vec::new();
        let mut sends = Vec::new();
        for peer in &parts.peers {
            let source = cut(&peer.sent);
            let end = staged.last().map_or(0, |(_, at)| at.end);
            if staged.last().is_none_or(|(last, _)| *last != source) {
                staged.push((source.clone(), end..end + source.len()));
            }
            sends.extend(staged.last().map(|(_, at)| (peer.rank, at.clone())));
        }
        grow(&mut outgoing, staged.last().map_or(0, |(_, at)| at.end))?;
        for (source, at) in staged.into_iter().filter(|(source, _)| !source.is_empty()) {
            let target = ViewMut::new(&mut outgoing[at], [1, source.len()])?;
            ctx.copy(parts.send.slice_cols(source)?, target)?;
        }

        let receives = parts.peers.iter().map(|peer| (peer.rank, cut(&peer.received).len()));
        grow(&mut incoming, receives.clone().map(|(_, len)| len).sum())?;
        let transfers =
            Transfers::start(&self.comm, CALL_TAG, outgoing, sends, incoming, receives)?;
        self.spare = self.complete(transfers, timeout)?;

        let mut arrived = self.spare.1.as_slice();
        for target in parts.peers.iter().map(|peer| cut(&peer.received)).filter(|t| !t.is_empty()) {
            let bytes;
            (bytes, arrived) = arrived.split_at(target.len());
            ctx.copy(
                View::new(bytes, [1, bytes.len()])?,
                parts.recv.view_mut().slice_cols(target)?,
            )?;
        }
        Ok(())
    }
}

fn grow(buffer: &mut Vec<u8>, len: usize) -> Result<()> {
    if buffer.len() < len {
        *buffer = zeroed_vec(len.next_power_of_two())?;
    }
    Ok(())
}

impl remote::Link for Link {
    fn exchange(
        &mut self,
        ctx: &Context,
        mut parts: PeerBuffers<'_>,
        timeout: Duration,
    ) -> Result<()> {
        if self.has_left {
            return Err(comm_error("this rank has left the group"));
        }
        parts.peers.iter().for_each(|peer| self.calls[peer.rank] += 1);
        self.compare_headers(&parts, timeout)?;
        parts.keep_own(ctx)?;
        // Rounds bound the staging memory, and keep every count far below MPI's limit of 2^31.
        let share = (Staging::BYTES / parts.peers.len().max(1)).max(MIN_SHARE);
        let longer = |peer: &Peer| peer.sent.len().max(peer.received.len());
        let longest = parts.peers.iter().map(longer).max().unwrap_or(0);
        let mut starts = (0..longest).step_by(share);
        starts.try_for_each(|start| self.round(ctx, &mut parts, start..start + share, timeout))
    }

    fn fail(&mut self, message: String) {
        let message = self.failure.get_or_insert(message);
        if self.has_left {
            return;
        }
        let fits = |&end: &usize| message.is_char_boundary(end);
        let end = (0..=FAREWELL_BYTES - 8).rfind(fits).unwrap_or(0);
        let message = message[..end].to_owned();
        // If this fails too, the others have their timeout.
        let _ = (self.say_farewell(|_, _| Farewell::Failed(message.clone())))
            .and_then(|mut sent| poll(FAREWELL_TIME, || sent.advance()));
    }

    fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if thread::panicking() {
            self.fail(format!("rank {} panicked", self.rank()));
        } else if !self.has_left {
            // Ranks that still make calls get the error. This one has finished all of its own.
            let _ = self.leave(self.timeout);
        }
    }
}
