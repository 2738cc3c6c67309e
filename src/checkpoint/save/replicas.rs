//! Proves that ranks which hold the same elements hold the same bits, by comparing digests.

use crc_fast::{CrcAlgorithm, Digest};

use crate::comm::Communicator;
use crate::comm::messages::{agree, gather, scatter};
use crate::device::Staging;
use crate::shard::local_tensor::LocalShard;
use crate::shard::metadata::{ShardId, Tiling};
use crate::shard::rect::Rect;
use crate::{Context, Error, ErrorKind, Result};

/// The boxes that must be compared. Only rank 0 knows any.
#[derive(Default)]
pub(super) struct ReplicaChecks(Vec<(String, Rect, Vec<ShardId>)>);

impl ReplicaChecks {
    pub fn add(&mut self, key: &str, Tiling { boxes, overlaps, .. }: &Tiling) {
        for (rect, replicas) in boxes.iter().filter(|(_, replicas)| replicas.len() > 1) {
            self.0.push((key.to_owned(), rect.clone(), replicas.to_vec()));
        }
        for [(a, in_a), (b, in_b)] in overlaps.iter().map(|pair| pair.map(|i| &boxes[i])) {
            self.0.push((key.to_owned(), a.intersect(b), vec![in_a[0], in_b[0]]));
        }
    }

    /// Every rank calls this.
    ///
    /// # Safety
    /// `own` must be lent for reading.
    pub unsafe fn run(
        &self,
        ctx: &Context,
        comm: &mut dyn Communicator,
        own: &[LocalShard],
    ) -> Result<()> {
        let mut asked = vec![Vec::new(); comm.ranks()];
        for (_, rect, replicas) in &self.0 {
            replicas
                .iter()
                .for_each(|shard_id| asked[shard_id.rank].push((shard_id.shard, rect.clone())));
        }
        let mut staging = Staging::new(ctx);
        let digest = |(shard, rect): (usize, Rect)| {
            let mut digest = Digest::new(CrcAlgorithm::Crc64Nvme);
            let take = |bytes: &[u8]| {
                digest.update(bytes);
                Ok(())
            };
            // SAFETY: the caller vouches for it.
            unsafe { own[shard].part(rect).stream(&mut staging, take) }?;
            Ok(digest.finalize())
        };
        let digests: Result<Vec<_>> = scatter(comm, Ok(asked))?.into_iter().map(digest).collect();
        let digests = gather(comm, digests)?.unwrap_or_default();
        agree(comm, self.judge(digests))
    }

    fn judge(&self, digests: Vec<Vec<u64>>) -> Result<()> {
        let mut digests: Vec<_> = digests.into_iter().map(Vec::into_iter).collect();
        let mut differences = self.0.iter().filter_map(|(key, rect, replicas)| {
            let found: Vec<_> =
                replicas.iter().map(|shard_id| digests[shard_id.rank].next()).collect();
            let other = found.iter().position(|digest| *digest != found[0])?;
            Some((key, rect, replicas[0].rank, replicas[other].rank))
        });
        let Some((key, rect, first, second)) = differences.next() else { return Ok(()) };
        let more = match differences.count() {
            0 => String::new(),
            count => format!(", as do those of {count} more pieces"),
        };
        let cause = format!(
            "{key:?}: the replicas of {rect} on ranks {first} and {second} differ{more}. \
             Synchronise them; if they are different tensors, such as experts, give them different keys"
        );
        Err(Error::new(ErrorKind::Mismatch, cause))
    }
}
