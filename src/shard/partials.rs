//! Brings the partials of tensors side by side, a batch at a time, and reduces them.

use super::Reduction;
use super::exchange::{Exchange, ShardSlice};
use super::local_tensor::LocalShard;
use super::memory::Memory;
use super::read_requests::ReadRequest;
use crate::comm::Communicator;
use crate::comm::messages::all_gather;
use crate::device::zeroed_vec;
use crate::{Context, DType, Matrix, Result, ops};

/// How many bytes of partials a rank reduces at a time.
const BATCH_BYTES: usize = 128 << 20;

/// Partials on the device start at multiples of this many bytes, for the fast kernel.
const ALIGNMENT: usize = 16;

/// One box to be reduced, and where its partials go in the batch's buffer on the device or the
/// host.
#[derive(Debug)]
struct ReduceOp {
    key: String,
    target: ShardSlice,
    dtype: DType,
    reduction: Reduction,
    partials: usize,
    start: usize,
}

impl ReduceOp {
    fn on_device(&self) -> bool {
        self.dtype == DType::F32 && matches!(self.reduction, Reduction::Sum | Reduction::Avg)
    }

    /// The bytes from one partial to the next.
    fn stride(&self) -> usize {
        let bytes = self.target.rect.len() * self.dtype.size();
        if self.on_device() { bytes.next_multiple_of(ALIGNMENT) } else { bytes }
    }

    fn bytes(&self) -> usize {
        self.partials * self.stride()
    }

    fn partial(&self, partial: usize, buffer: Memory) -> LocalShard {
        LocalShard::packed(
            self.target.rect.clone(),
            self.dtype,
            buffer,
            self.start + partial * self.stride(),
        )
    }
}

#[derive(Debug)]
pub(super) struct ReduceBatch {
    reduce_ops: Vec<ReduceOp>,
    /// The sizes of the buffers on the host and on the device.
    bytes: [usize; 2],
    exchange: Exchange,
}

impl ReduceBatch {
    /// Every rank calls this, and gets as many batches.
    pub fn plan_all(
        comm: &mut dyn Communicator,
        own: &[LocalShard],
        reads: Vec<ReadRequest<'_>>,
    ) -> Result<Vec<Self>> {
        let mut batches = batches(reads);
        let rounds = all_gather(comm, Ok(batches.len()))?.into_iter().max().unwrap_or(0);
        batches.resize_with(rounds, Vec::new);
        batches.into_iter().map(|reads| Self::plan(comm, own, reads)).collect()
    }

    fn plan(
        comm: &mut dyn Communicator,
        own: &[LocalShard],
        reads: Vec<ReadRequest<'_>>,
    ) -> Result<Self> {
        let mut reduce_ops = Vec::new();
        let mut bytes = [0; 2];
        let mut requests = Vec::new();
        let mut shards = 0..;
        for ReadRequest { key, source, target } in reads {
            let dtype = source.dtype;
            let partials = source.partials.len();
            for (partial, shard) in (0..partials).zip(&mut shards) {
                let place = ShardSlice { shard, rect: target.rect.clone() };
                source.request(partial, &place, comm.rank(), &mut requests);
            }
            let key = key.to_owned();
            let reduction = source.reduction.unwrap_or_default();
            let mut op = ReduceOp { key, target, dtype, reduction, partials, start: 0 };
            let used = &mut bytes[usize::from(op.on_device())];
            op.start = *used;
            *used += op.bytes();
            reduce_ops.push(op);
        }
        Ok(Self { reduce_ops, bytes, exchange: Exchange::plan(comm, own, requests)? })
    }

    /// The inner error is that of a reduction.
    ///
    /// # Safety
    /// As for [`Exchange::run`].
    pub unsafe fn run(
        &self,
        ctx: &Context,
        comm: &mut dyn Communicator,
        own: &[LocalShard],
        targets: &[LocalShard],
    ) -> Result<Result<()>> {
        let mut host = zeroed_vec::<u8>(self.bytes[0])?;
        let mut device = Matrix::<u8>::scratch(ctx, [1, self.bytes[1]])?;
        let buffers = [Memory::writing(&mut host), Memory::of(device.view_mut().region)];
        let mut places = Vec::new();
        for op in &self.reduce_ops {
            let buffer = buffers[usize::from(op.on_device())];
            places.extend((0..op.partials).map(|partial| op.partial(partial, buffer)));
        }
        // SAFETY: the caller vouches for `own`, and the buffers are not used meanwhile.
        unsafe { self.exchange.run(ctx, comm, own, &places) }?;

        for op @ &ReduceOp { dtype, reduction, partials, start, .. } in &self.reduce_ops {
            let bytes = start..start + op.bytes();
            let target = op.target.of(targets);
            let buffer = if op.on_device() {
                let rows = device.view_mut().slice_cols(bytes)?.reshape([partials, op.stride()])?;
                let divisor = if reduction == Reduction::Avg { partials as f32 } else { 1.0 };
                ops::sum_partials(ctx, rows.reinterpret()?, divisor)?;
                if target.memory.place != ctx.place() {
                    // The copy will wait for the device.
                    comm.wait(ctx)?;
                }
                Memory::of(device.view().region)
            } else if let Err(error) = reduction.apply(dtype, &mut host[bytes], partials) {
                return Ok(Err(error.about(format_args!("{:?}", op.key))));
            } else {
                Memory::reading(&host)
            };
            // SAFETY: the buffer is alive, and the caller vouches for the box.
            unsafe { op.partial(0, buffer).copy_to(ctx, &target) }?;
        }
        Ok(Ok(()))
    }
}

fn batches(reads: Vec<ReadRequest<'_>>) -> Vec<Vec<ReadRequest<'_>>> {
    let mut batches = Vec::<Vec<_>>::new();
    let mut room = 0;
    for read in reads {
        let element_bytes = read.source.partials.len() * read.source.dtype.size();
        for rect in read.target.rect.slabs(BATCH_BYTES / element_bytes) {
            let bytes = rect.len() * element_bytes;
            if room < bytes {
                batches.push(Vec::new());
                room = BATCH_BYTES;
            }
            room = room.saturating_sub(bytes);
            let target = ShardSlice { shard: read.target.shard, rect };
            batches.last_mut().expect("one was just added").push(ReadRequest { target, ..read });
        }
    }
    batches
}
