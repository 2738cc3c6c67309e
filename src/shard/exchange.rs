//! Fetches boxes from the ranks that hold them, in rounds of bounded size.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::local_tensor::LocalShard;
use super::memory::{self, Memory};
use super::metadata::ShardId;
use super::rect::Rect;
use super::strided_copy;
use crate::comm::Communicator;
use crate::comm::messages::{all_gather, all_to_all};
use crate::device::Place;
use crate::{Context, Error, ErrorKind, Matrix, Result};

/// What a rank sends, and what it receives, in one round.
const ROUND_BYTES: usize = 64 << 20;

/// A box within one of the shards in a list.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ShardSlice {
    pub shard: usize,
    pub rect: Rect,
}

impl ShardSlice {
    pub fn of(&self, list: &[LocalShard]) -> LocalShard {
        list[self.shard].part(self.rect.clone())
    }
}

/// A part of a target, to be filled from a rank's shard.
pub(super) struct CopyRequest {
    pub shard_id: ShardId,
    pub target: ShardSlice,
    pub bytes: usize,
}

/// The boxes that travel between this rank and one other, as one string of bytes.
#[derive(Debug, Default)]
struct PeerMessage {
    /// Each with its bytes in the string.
    boxes: Vec<(Range<usize>, ShardSlice)>,
    len: usize,
}

impl PeerMessage {
    fn push(&mut self, part: ShardSlice, bytes: usize) {
        self.boxes.push((self.len..self.len + bytes, part));
        self.len += bytes;
    }

    /// Both ends cut a message alike, so no counts need to be sent.
    fn part(&self, round: usize, rounds: usize) -> Range<usize> {
        let step = self.len.div_ceil(rounds);
        (round * step).min(self.len)..((round + 1) * step).min(self.len)
    }

    /// Copies a part of the message to or from `buffer`, where it starts at `at`.
    ///
    /// # Safety
    /// Both sides must be lent: one for reading and the other for writing, as `packing` says.
    unsafe fn copy(
        &self,
        ctx: &Context,
        list: &[LocalShard],
        part: Range<usize>,
        buffer: Memory,
        at: usize,
        packing: bool,
    ) -> Result<()> {
        let first = self.boxes.partition_point(|(bytes, _)| bytes.end <= part.start);
        for (bytes, of) in self.boxes[first..].iter().take_while(|(b, _)| b.start < part.end) {
            let local_shard = of.of(list);
            let packed = LocalShard::packed(
                local_shard.rect.clone(),
                local_shard.dtype,
                buffer,
                bytes.start,
            );
            let mut copies = Vec::new();
            packed.copy_plan_to(&local_shard).bytewise(local_shard.dtype.size()).clip(
                0,
                part.clone(),
                &mut strided_copy::into(&mut copies),
            )?;
            for mut copy in copies {
                copy.from[0] = copy.from[0] - part.start + at;
                let (copy, from, to) = if packing {
                    (copy.swapped(), local_shard.memory, buffer)
                } else {
                    (copy, buffer, local_shard.memory)
                };
                // SAFETY: the copy names a part of the box and its place in the buffer.
                unsafe { memory::copy(ctx, copy, from, to, 1) }?;
            }
        }
        Ok(())
    }
}

/// Who sends what to whom. It holds no address, so it serves any lists of the same boxes.
#[derive(Debug)]
pub(super) struct Exchange {
    /// Targets that this rank fills itself, each with the number of its own box.
    pub local: Vec<(usize, ShardSlice)>,
    incoming: Vec<PeerMessage>,
    outgoing: Vec<PeerMessage>,
    rounds: usize,
}

impl Exchange {
    /// Every rank calls this. `own` are the boxes that a [`ShardId`] of this rank counts.
    pub fn plan(
        comm: &mut dyn Communicator,
        own: &[LocalShard],
        requests: Vec<CopyRequest>,
    ) -> Result<Self> {
        let messages = || (0..comm.ranks()).map(|_| PeerMessage::default()).collect::<Vec<_>>();
        let mut local = Vec::new();
        let mut incoming = messages();
        let mut outgoing = messages();
        let mut asked: Vec<Vec<(usize, Rect)>> = vec![Vec::new(); comm.ranks()];
        for CopyRequest { shard_id, target, bytes } in requests {
            if shard_id.rank == comm.rank() {
                local.push((shard_id.shard, target));
            } else {
                asked[shard_id.rank].push((shard_id.shard, target.rect.clone()));
                incoming[shard_id.rank].push(target, bytes);
            }
        }
        let mut understood = Ok(());
        for (rank, asked) in all_to_all(comm, Ok(asked))?.into_iter().enumerate() {
            for (shard, rect) in asked {
                let Some(local_shard) =
                    own.get(shard).filter(|local_shard| local_shard.holds(&rect))
                else {
                    let cause = format!("a request from rank {rank} has arrived garbled");
                    understood = Err(Error::new(ErrorKind::Comm, cause));
                    break;
                };
                let bytes = rect.len() * local_shard.dtype.size();
                outgoing[rank].push(ShardSlice { shard, rect }, bytes);
            }
        }
        let busiest =
            [&incoming, &outgoing].map(|messages| messages.iter().map(|s| s.len).sum::<usize>());
        let busiest = all_gather(comm, understood.map(|()| busiest))?
            .into_iter()
            .flatten()
            .max()
            .unwrap_or(0);
        Ok(Self { local, incoming, outgoing, rounds: busiest.div_ceil(ROUND_BYTES) })
    }

    /// Every rank calls this. If all boxes are on the context's GPU, it only enqueues work.
    ///
    /// # Safety
    /// `own` must be lent for reading, and `targets` for writing, until that work has run.
    pub unsafe fn run(
        &self,
        ctx: &Context,
        comm: &mut dyn Communicator,
        own: &[LocalShard],
        targets: &[LocalShard],
    ) -> Result<()> {
        // A copy from or to the host waits for the device, and a lost peer must show before that.
        let on_host = |local_shard: &LocalShard| local_shard.memory.place == Place::Host;
        let waits = !ctx.is_cuda() || own.iter().chain(targets).any(on_host);
        if waits {
            comm.wait(ctx)?;
        }
        for (shard, target) in &self.local {
            // SAFETY: the caller vouches for both boxes.
            unsafe { own[*shard].part(target.rect.clone()).copy_to(ctx, &target.of(targets)) }?;
        }
        let Self { incoming, outgoing, rounds, .. } = self;
        let counts = |messages: &[PeerMessage], round| -> Vec<usize> {
            messages.iter().map(|message| message.part(round, *rounds.max(&1)).len()).collect()
        };
        let buffer = |messages| Matrix::<u8>::scratch(ctx, [counts(messages, 0).iter().sum(), 1]);
        let (mut send, mut recv) = (buffer(outgoing)?, buffer(incoming)?);
        let copy = |messages: &[PeerMessage], list, round, buffer: &mut Matrix<u8>, packing| {
            let buffer = Memory::of(buffer.view_mut().region);
            let mut at = 0;
            messages.iter().try_for_each(|message| {
                let part = message.part(round, *rounds);
                let start = at;
                at += part.len();
                // SAFETY: the caller vouches for the boxes, and the buffer is borrowed uniquely.
                unsafe { message.copy(ctx, list, part, buffer, start, packing) }
            })
        };
        for round in 0..*rounds {
            let (sent, received) = (counts(outgoing, round), counts(incoming, round));
            copy(outgoing, own, round, &mut send, true)?;
            let from = send.view().slice_rows(..sent.iter().sum::<usize>())?;
            let to = recv.view_mut().slice_rows(..received.iter().sum::<usize>())?;
            comm.all_to_all(ctx, from, &sent, to, &received)?;
            if waits {
                comm.wait(ctx)?;
            }
            copy(incoming, targets, round, &mut recv, false)?;
        }
        Ok(())
    }
}
