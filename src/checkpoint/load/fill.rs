//! Proves a rank's tasks, and then runs them into host or GPU memory.

use super::resolve::Task;
use crate::checkpoint::expr::Expr;
use crate::checkpoint::plan::{Plan, batches, check_quantizable, fill};
use crate::device::{Place, Staging};
use crate::shard::local_tensor::{LocalShard, LocalTensor};
use crate::shard::memory::Memory;
use crate::{
    Context, DType, F8E4M3, F8E5M2, Fp8, Matrix, QuantizedViewMut, Result, View, ViewMut, ops,
};

/// Tasks for which every element is stored, in files that are there and of the right length.
#[derive(Default)]
pub(crate) struct LoadPlan<'a> {
    /// What goes straight into host memory.
    direct: Plan<'a>,
    uploads: Vec<(&'a Expr, LocalShard)>,
    quantized: Vec<(&'a LocalTensor, &'a Expr)>,
}

impl<'a> LoadPlan<'a> {
    pub fn new(tasks: &'a [Task<'a>]) -> Result<Self> {
        let mut this = Self::default();
        let mut trial = Plan::default();
        for Task { entry, expr, quantize } in tasks {
            let shards = entry.shards();
            if !quantize && entry.data.place == Place::Host {
                shards.iter().try_for_each(|shard| this.direct.add(expr, shard))?;
                continue;
            }
            shards.iter().try_for_each(|shard| trial.add_trial(expr, shard.rect.clone()))?;
            if *quantize {
                this.quantized.push((entry, expr));
            } else {
                this.uploads.extend(shards.into_iter().map(|shard| (expr, shard)));
            }
        }
        this.direct.check_files().and_then(|()| trial.check_files())?;
        Ok(this)
    }

    /// # Safety
    /// The tasks' entries must be lent for writing.
    pub unsafe fn run(self, ctx: &Context) -> Result<()> {
        // SAFETY: the caller vouches for the entries, each of which is in one task.
        unsafe {
            self.direct.run()?;
            upload(ctx, &self.uploads)?;
            self.quantized.into_iter().try_for_each(|(entry, expr)| match entry.dtype() {
                DType::F8E4M3 => quantize::<F8E4M3>(ctx, entry, expr),
                _ => quantize::<F8E5M2>(ctx, entry, expr),
            })
        }
    }
}

/// Fills boxes of GPU memory, a batch at a time, through page-locked memory.
///
/// # Safety
/// The boxes must be lent for writing.
unsafe fn upload(ctx: &Context, boxes: &[(&Expr, LocalShard)]) -> Result<()> {
    let mut staging = Staging::new(ctx);
    for batch in
        batches(boxes.iter().map(|both| (both, both.0, both.1.rect.clone())), Staging::BYTES)
    {
        let buffer = staging.bytes(batch[batch.len() - 1].2.end)?;
        fill(
            buffer,
            batch.iter().map(|((expr, _), rect, bytes)| (*expr, rect.clone(), bytes.start)),
        )?;
        for ((_, shard), rect, bytes) in batch {
            let staged =
                LocalShard::packed(rect.clone(), shard.dtype, Memory::reading(buffer), bytes.start);
            // SAFETY: the buffer is borrowed, and the caller vouches for the box.
            unsafe { staged.copy_to(ctx, &shard.part(rect)) }?;
        }
    }
    Ok(())
}

/// Reads an entry's values as f32, and quantises them where the entry lies, a matrix at a time.
///
/// # Safety
/// The entry must be lent for writing.
unsafe fn quantize<Q: Fp8>(ctx: &Context, entry: &LocalTensor, values: &Expr) -> Result<()> {
    let Some((scales, scheme)) = entry.scales.filter(|_| !entry.share.is_empty()) else {
        return Ok(());
    };
    let cpu = Context::cpu();
    let shape = [entry.data.rows / scheme.members(), entry.data.cols];
    let ctx = if entry.data.place == Place::Host { &cpu } else { ctx };
    let mut host = Matrix::<f32>::zeros(&cpu, shape)?;
    let len = shape[0] * shape[1];
    for member in 0..scheme.members() {
        let share = entry.share.clone().flattened(member * len..(member + 1) * len)?;
        let target = LocalTensor::new(
            entry.key.clone(),
            share,
            host.view_mut().reshape([1, len])?.region,
            true,
        )?;
        let tasks = [Task::copy(&target, values.clone())];
        // SAFETY: the target is `host`, which is not used meanwhile.
        unsafe { LoadPlan::new(&tasks)?.run(&cpu) }?;
        check_quantizable(host.view().as_slice()?, values)?;
        let uploaded = ctx
            .is_cuda()
            .then(|| Matrix::from_slice(ctx, host.view().as_slice()?, shape))
            .transpose()?;
        let x: View<'_, f32> = uploaded.as_ref().unwrap_or(&host).view();
        // SAFETY: the caller lends the entry.
        let (codes, scales) = unsafe { (ViewMut::wrap(entry.data), ViewMut::wrap(scales)) };
        let out = QuantizedViewMut::<Q> { codes, scales, scheme };
        ops::quantize(ctx, x, out.member(member)?, Default::default())?;
    }
    ctx.wait()
}
