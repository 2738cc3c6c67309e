//! Dealing rows out to threads.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytemuck::Pod;
use rayon::prelude::*;

use super::{Sink, Stores};
use crate::tensor::Region;
use crate::{Dyn, Result, ViewMut};

/// The bytes that a task reads and writes. They take about as long as waking a thread, and an op
/// that is a single task stays on the caller's.
const TASK_BYTES: usize = 512 << 10;
/// For a shorter wait than this, sleeping does not pay.
const WAKING: Duration = Duration::from_micros(100);

/// How many rows make a task, if each moves this many bytes.
pub(crate) fn task_rows(row_traffic: usize) -> usize {
    TASK_BYTES.div_ceil(row_traffic.max(1))
}

/// Cuts `0..len` into ranges of `step`.
pub(crate) fn ranges(len: usize, step: usize) -> impl IndexedParallelIterator<Item = Range<usize>> {
    (0..len).into_par_iter().step_by(step).map(move |start| start..len.min(start + step))
}

/// Cuts a view into blocks of `rows` rows, each with its place. An empty view has none.
pub(crate) fn row_blocks<'a, T: Send>(
    view: ViewMut<'a, T>,
    rows: usize,
) -> impl IndexedParallelIterator<Item = (Range<usize>, ViewMut<'a, T>)> {
    let region = view.region;
    ranges(if region.is_empty() { 0 } else { region.rows }, rows).map(move |rows| {
        let part = Region { data: region.row_start(rows.start), rows: rows.len(), ..region };
        // SAFETY: the view lent its rows uniquely, the blocks are disjoint, and each is made once.
        (rows, unsafe { ViewMut::wrap(part) })
    })
}

/// Runs all tasks on the caller's thread and `threads - 1` of rayon's. The caller begins at once and
/// seldom sleeps, which counts where the work takes less than a millisecond.
///
/// `work` is also given the task that its thread takes next. Near the end there is none, since another
/// thread may be free sooner.
pub(crate) fn share_tasks<T: Sync>(
    tasks: &[T],
    threads: usize,
    work: impl Fn(&T, Option<&T>) -> Result<()> + Sync,
) -> Result<()> {
    let taken = AtomicUsize::new(0);
    let take = || tasks.get(taken.fetch_add(1, Relaxed));
    let error = OnceLock::new();
    let run = || {
        let mut next = None;
        while let Some(task) = next.or_else(take) {
            next = (taken.load(Relaxed) + 2 * (threads - 1) < tasks.len()).then(take).flatten();
            if let Err(failure) = work(task, next) {
                error.get_or_init(|| failure);
            }
        }
    };
    let helpers = AtomicUsize::new(threads.min(tasks.len()).saturating_sub(1));
    rayon::in_place_scope(|scope| {
        for _ in 0..helpers.load(Relaxed) {
            scope.spawn(|_| {
                run();
                helpers.fetch_sub(1, Relaxed);
            });
        }
        run();
        let start = Instant::now();
        while helpers.load(Relaxed) > 0 && start.elapsed() < WAKING {
            std::hint::spin_loop();
        }
    });
    error.into_inner().map_or(Ok(()), Err)
}

/// The rows of a host view, each for as long as the view was lent.
pub(crate) fn rows_mut<'a, U: Pod, T>(view: ViewMut<'a, T>) -> impl Iterator<Item = &'a mut [U]> {
    let region = view.region;
    // SAFETY: the view lent its rows uniquely, they do not overlap, and each is yielded once.
    (0..region.rows).map(move |row| unsafe { &mut *region.host_row(row) })
}

/// Has `write` produce each row of `out`, in parallel. It reads `read_bytes` for one.
pub(crate) fn for_each_row<T: Pod>(
    out: ViewMut<'_, Dyn>,
    read_bytes: usize,
    write: impl Fn(usize, Sink<'_, T>) + Sync,
) {
    let stores = Stores::for_output(out.view());
    let rows = task_rows(read_bytes + out.region.row_bytes());
    row_blocks(out, rows).for_each(|(rows, out)| {
        let writer = stores.writer();
        rows.zip(rows_mut(out)).for_each(|(row, out)| write(row, writer.sink(out)));
    });
}

/// A host view whose rows threads take in any order, by indices that are known to be distinct.
pub(crate) struct SharedRows<'a> {
    region: Region,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> SharedRows<'a> {
    pub fn new(view: ViewMut<'a, Dyn>) -> Self {
        Self { region: view.region, borrow: PhantomData }
    }

    /// Where a row starts, for prefetching.
    pub fn address(&self, row: usize) -> *const u8 {
        self.region.row_start(row)
    }

    /// # Safety
    /// No row may be taken twice.
    #[inline]
    pub unsafe fn take<U: Pod>(&self, row: usize) -> &'a mut [U] {
        // SAFETY: `host_row` checks place, bounds and alignment. The view was lent uniquely, and
        // the caller vouches that this is the row's only borrow.
        unsafe { &mut *self.region.host_row(row) }
    }
}
