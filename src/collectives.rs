//! All-reduce and broadcast. Both are reshardings, so they stand above `shard`; `comm` exports them.

use crate::comm::{Communicator, abort_on_error};
use crate::error::ensure;
use crate::optim::deal;
use crate::shard::{Reduction, Share, StateDict, reshard};
use crate::{Context, Dyn, Matrix, Result, ViewMut};

/// Replaces `data` with its sum over all ranks. All ranks call it together, with the same shape and
/// type. It waits for the device.
///
/// It is a reduce-scatter and an all-gather. Each element is added up in the order of the ranks, so
/// the bits are the same on every rank, network and device. bf16 is added in f32 and rounded once.
///
/// ```
/// # use fused_moe::{Context, Error, ViewMut};
/// use fused_moe::comm::{Communicator, ThreadComm, all_reduce};
///
/// let sums = ThreadComm::run(3, |comm| {
///     let mut loss = [comm.rank() as f32, 1.0];
///     all_reduce(&Context::cpu(), comm, ViewMut::new(&mut loss, [1, 2])?)?;
///     Ok::<_, Error>(loss)
/// })?;
/// assert_eq!(sums, [[3.0, 3.0]; 3]);
/// # Ok::<(), Error>(())
/// ```
pub fn all_reduce<'a, T: 'a>(
    ctx: &Context,
    comm: &mut dyn Communicator,
    data: impl Into<ViewMut<'a, T>>,
) -> Result<()> {
    const KEY: &str = "all_reduce";
    let mut data = data.into().erase();
    abort_on_error(comm, |comm| {
        let dtype = data.dtype();
        let whole = Share::whole(data.shape())?;
        let partial = whole.clone().partial(Reduction::Sum, comm.rank(), comm.ranks())?;
        let own = deal(whole.len(), comm.rank(), comm.ranks());
        let mut bytes = Matrix::<u8>::scratch(ctx, [1, own.len() * dtype.size()])?;
        let mut sums = StateDict::new();
        let shard = bytes.view_mut().reinterpret_as(dtype)?;
        sums.insert_mut(KEY, whole.clone().flattened(own)?, shard)?;

        let mut partials = StateDict::new();
        partials.insert(KEY, partial, data.view())?;
        reshard(ctx, comm, &partials, &mut sums)?;

        let mut result = StateDict::new();
        result.insert_mut(KEY, whole, data.view_mut())?;
        reshard(ctx, comm, &sums, &mut result)
    })
}

/// Replaces `data` with that of the rank `root`. All ranks call it together, with the same root,
/// shape and type. It waits for the device.
pub fn broadcast<'a, T: 'a>(
    ctx: &Context,
    comm: &mut dyn Communicator,
    data: impl Into<ViewMut<'a, T>>,
    root: usize,
) -> Result<()> {
    abort_on_error(comm, |comm| {
        ensure!(root < comm.ranks(), "broadcast: `root` is {root}, of {} ranks", comm.ranks());
        // Ranks that name different roots then lack each other's key.
        let key = format!("the broadcast from rank {root}");
        let is_source = comm.rank() == root;
        broadcast_all(ctx, comm, [Broadcast { key, is_source, data: data.into().erase() }])
    })
}

/// One rank's side of a broadcast.
pub(crate) struct Broadcast<'a> {
    pub key: String,
    pub is_source: bool,
    pub data: ViewMut<'a, Dyn>,
}

/// Many broadcasts in one exchange. Each key has its own source, and only some ranks need have it.
pub(crate) fn broadcast_all<'a>(
    ctx: &Context,
    comm: &mut dyn Communicator,
    tensors: impl IntoIterator<Item = Broadcast<'a>>,
) -> Result<()> {
    let mut sources = StateDict::new();
    let mut targets = StateDict::new();
    for Broadcast { key, is_source, data } in tensors {
        let side = if is_source { &mut sources } else { &mut targets };
        side.insert_mut(key, Share::whole(data.shape())?, data)?;
    }
    reshard(ctx, comm, &sources, &mut targets)
}
