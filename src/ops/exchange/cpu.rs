use rayon::prelude::*;
use smallvec::SmallVec;

use super::{RowMoves, SumSlots, SumSource};
use crate::device::cpu::{self, SharedRows, Stores};
use crate::device::{Fault, Site};
use crate::ops::MAX_TOPK;
use crate::ops::dispatch::cpu::within;
use crate::ops::dispatch::sum_token_rows;
use crate::{Dyn, Result, View, ViewMut};

/// # Safety
/// No row may occur twice in `moves.to`.
pub(super) unsafe fn move_rows(
    sources: &[View<'_, Dyn>],
    moves: RowMoves<'_>,
    items: usize,
    out: ViewMut<'_, Dyn>,
) -> Result<()> {
    let ends = Vec::from_iter(sources.iter().scan(0, |end, source| {
        *end += source.rows();
        Some(*end)
    }));
    let from = moves.from.map(View::as_slice).transpose()?;
    let to = moves.to.map(View::as_slice).transpose()?;
    let entry = |table: Option<&[i32]>, item: usize| table.map_or(item as i32, |table| table[item]);
    let source_row = |item: usize| {
        let row = within(entry(from, item), *ends.last()?)?;
        let source = ends.partition_point(|&end| end <= row);
        Some(sources[source].row::<u8>(row + sources[source].rows() - ends[source]))
    };

    let out_rows = out.rows();
    let task_items = cpu::task_rows(2 * out.region.row_bytes());
    let stores = Stores::for_output(out.view());
    let out = SharedRows::new(out);
    cpu::ranges(items, task_items).for_each(|task| {
        let writer = stores.writer();
        for item in task {
            let Some((bytes, row)) = source_row(item).zip(within(entry(to, item), out_rows)) else {
                continue;
            };
            let next = source_row((item + 1).min(items - 1)).unwrap_or(bytes);
            // SAFETY: the caller vouches that no other item has this row.
            writer.sink(unsafe { out.take(row) }).copy(bytes, next);
        }
    });
    Ok(())
}

pub(super) fn sum_rows(sources: &[SumSource<'_>], slots: SumSlots<'_>, out: ViewMut<'_, Dyn>) {
    sum_token_rows(out.dtype(), slots.keys.cols(), out, &|token, add| {
        let slot = |(k, &key): (usize, &i32)| {
            let number = slots.sources.map_or(0, |table| table.row(token)[k]);
            let SumSource { rows, slot_row } = &sources[within(number, sources.len())?];
            let row = slot_row.map_or(token as i32, |table| table.row(token)[k]);
            Some((usize::try_from(key).ok()?, rows.row(within(row, rows.rows())?)))
        };
        let mut filled = SmallVec::<[_; MAX_TOPK]>::new();
        filled.extend(slots.keys.row(token).iter().enumerate().filter_map(slot));
        filled.sort_by_key(|&(key, ..)| key);
        filled.dedup_by_key(|&mut (key, ..)| key);
        filled.iter().for_each(|&(_, row)| add(row, None));
    });
}

pub(super) fn slot_senders(ids: View<'_, i32>, run: usize, out: ViewMut<'_, i32>) -> Result<()> {
    for (slot, (sender, &id)) in out.into_slice()?.iter_mut().zip(ids.as_slice()?).enumerate() {
        *sender = if id < 0 { -1 } else { (slot / run) as i32 };
    }
    Ok(())
}

pub(super) fn sum_counts(received: View<'_, i32>, out: ViewMut<'_, i32>) -> Result<()> {
    let out = out.into_slice()?;
    out.fill(0);
    for counts in received.as_slice()?.chunks(received.cols()) {
        out[0] = out[0].max(counts[0]);
        out[1] = out[1].max(counts[1..].iter().fold(0, |rows, count| count.wrapping_add(rows)));
        for (total, &count) in out[2..].iter_mut().zip(&counts[1..]) {
            *total = total.wrapping_add(count);
        }
    }
    Ok(())
}

pub(super) fn check_counts(counts: View<'_, i32>, limit: i32, site: Site) -> Result<()> {
    match counts.as_slice()?.iter().find(|&&count| count > limit) {
        Some(&count) => {
            Err(Fault::TooFewRows { needed: count.into(), available: limit.into() }.at(site))
        }
        None => Ok(()),
    }
}
