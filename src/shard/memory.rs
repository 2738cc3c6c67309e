//! Runs a [`StridedCopy`] between two buffers.

use half::{bf16, f16};

use super::strided_copy::{Loop, StridedCopy};
use crate::device::Place;
use crate::device::cpu::Stores;
use crate::tensor::Region;
use crate::{Context, DType, Result, View, ViewMut};

/// Bytes on the host or a GPU, with no borrow: whoever holds this sees to that.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Memory {
    data: *mut u8,
    pub len: usize,
    pub place: Place,
}

// SAFETY: this is an address and a size. Every access is an `unsafe` function.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    /// From a region's first element to its last. The gaps between its rows belong to others.
    pub fn of(region: Region) -> Self {
        let last_row = region.rows.saturating_sub(1) * region.stride_bytes();
        let len = if region.is_empty() { 0 } else { last_row + region.row_bytes() };
        Self { data: region.data, len, place: region.place }
    }

    pub fn reading(bytes: &[u8]) -> Self {
        Self { data: bytes.as_ptr().cast_mut(), len: bytes.len(), place: Place::Host }
    }

    pub fn writing(bytes: &mut [u8]) -> Self {
        Self { data: bytes.as_mut_ptr(), len: bytes.len(), place: Place::Host }
    }

    /// # Safety
    /// These bytes must be lent for reading for `'a`.
    pub unsafe fn bytes<'a>(self, start: usize, len: usize) -> &'a [u8] {
        assert!(self.place == Place::Host && start.saturating_add(len) <= self.len);
        // SAFETY: the range is within host memory, and the caller vouches for the borrow.
        unsafe { std::slice::from_raw_parts(self.data.add(start), len) }
    }

    fn rows(self, start: usize, rows: usize, stride: usize, cols: usize) -> Region {
        let data = self.data.wrapping_add(start);
        Region { data, rows, cols, stride: stride.max(cols), dtype: DType::U8, place: self.place }
    }
}

const ONCE: Loop = Loop { len: 1, axis: 0, from: 0, to: 0 };

/// Every raw access here rests on this. A copy's numbers come from files and other ranks, so no sum
/// may wrap, whatever the build's settings.
fn check_bounds(copy: &StridedCopy, from: Memory, to: Memory, sizes: [usize; 2]) {
    let end = |start: usize, size: usize, step: fn(&Loop) -> usize| {
        copy.loops.iter().try_fold(start.checked_add(size)?, |end, one| {
            end.checked_add(one.len.checked_sub(1)?.checked_mul(step(one))?)
        })
    };
    assert!(end(copy.from[0], sizes[0], |one| one.from).is_some_and(|end| end <= from.len));
    assert!(end(copy.to, sizes[1], |one| one.to).is_some_and(|end| end <= to.len));
}

/// Calls `body` with the two places of each round of some loops.
fn nest(loops: &[Loop], from: usize, to: usize, body: &mut impl FnMut(usize, usize)) {
    match loops {
        [] => body(from, to),
        [one] => (0..one.len).for_each(|i| body(from + i * one.from, to + i * one.to)),
        [one, inner @ ..] => {
            (0..one.len).for_each(|i| nest(inner, from + i * one.from, to + i * one.to, body));
        }
    }
}

/// Copies elements of `size` bytes. Each side is on the host or the context's device.
///
/// # Safety
/// What the copy names of `from` must be lent for reading, and of `to` for writing.
pub(crate) unsafe fn copy(
    ctx: &Context,
    copy: StridedCopy,
    from: Memory,
    to: Memory,
    size: usize,
) -> Result<()> {
    let mut copy = copy.bytewise(size);
    if (from.place, to.place) == (Place::Host, Place::Host) {
        // SAFETY: the caller vouches for the same.
        unsafe { copy_on_host(copy, from, to, &[DType::U8], 0) };
        return Ok(());
    }
    check_bounds(&copy, from, to, [1, 1]);
    let run = take_run(&mut copy, 1).map_or(1, |run| run.len);
    // The driver copies a matrix at a time.
    let longest = (0..copy.loops.len()).max_by_key(|&i| copy.loops[i].len);
    let rows = longest.map_or(ONCE, |i| copy.loops.remove(i));
    let mut result = Ok(());
    nest(&copy.loops, copy.from[0], copy.to, &mut |source, target| {
        if result.is_ok() {
            let source = from.rows(source, rows.len, rows.from, run);
            let target = to.rows(target, rows.len, rows.to, run);
            // SAFETY: the copy is within bounds, and the caller lends what it names.
            result = unsafe { ctx.copy(View::<u8>::wrap(source), ViewMut::wrap(target)) };
        }
    });
    result
}

/// Takes the innermost loop of a simplified copy, if it has no gaps on either side.
fn take_run(copy: &mut StridedCopy, size: usize) -> Option<Loop> {
    let is_run = copy.loops.last().is_some_and(|one| (one.from, one.to) == (size, size));
    if is_run { copy.loops.pop() } else { None }
}

/// Copies elements of the last of `dtypes`, casting them to each earlier one in turn. The copy is
/// part of a job that writes `job_bytes`, which may be more than the caches hold.
///
/// Gives whether a cast made a finite value infinite.
///
/// # Safety
/// As for [`copy`].
pub(crate) unsafe fn copy_on_host(
    copy: StridedCopy,
    from: Memory,
    to: Memory,
    dtypes: &[DType],
    job_bytes: usize,
) -> bool {
    let mut overflowed = false;
    let size = dtypes[0].size();
    assert!((from.place, to.place) == (Place::Host, Place::Host));
    check_bounds(&copy, from, to, [dtypes[dtypes.len() - 1].size(), size]);
    let mut copy = copy.simplified();
    let from = from.data.cast_const();
    let to = to.data;
    // SAFETY: every element of the copy is within bounds, and the caller vouches for the borrows.
    unsafe {
        if dtypes.len() > 1 {
            let run = copy.loops.pop().unwrap_or(ONCE);
            nest(&copy.loops, copy.from[0], copy.to, &mut |source, target| {
                overflowed |= cast(from.add(source), to.add(target), run, dtypes);
            });
        } else if let Some(run) = take_run(&mut copy, size) {
            let len = run.len * size;
            let writer = Stores::for_rows(job_bytes, len, 1).writer();
            nest(&copy.loops, copy.from[0], copy.to, &mut |source, target| {
                let source = std::slice::from_raw_parts(from.add(source), len);
                writer
                    .sink(std::slice::from_raw_parts_mut(to.add(target), len))
                    .copy(source, source);
            });
        } else {
            match size {
                1 => gather::<u8>(copy, from, to),
                2 => gather::<u16>(copy, from, to),
                4 => gather::<u32>(copy, from, to),
                _ => gather::<u64>(copy, from, to),
            }
        }
    }
    overflowed
}

/// Copies elements that are not neighbours on both sides. A transpose goes by square tiles, which
/// use each cache line whole on both.
///
/// # Safety
/// Every element of the copy must be readable at `from` and writable at `to`.
unsafe fn gather<T: bytemuck::Pod>(mut copy: StridedCopy, from: *const u8, to: *mut u8) {
    const TILE: usize = 32;
    let size = size_of::<T>();
    let cols = copy.loops.pop().unwrap_or(ONCE);
    let across = copy.loops.iter().position(|one| one.from == size).filter(|_| cols.to == size);
    let rows = across.map_or(ONCE, |i| copy.loops.remove(i));
    let (whole_rows, whole_cols) = (rows.len / TILE * TILE, cols.len / TILE * TILE);
    let mut tile = [[T::zeroed(); TILE]; TILE];
    nest(&copy.loops, copy.from[0], copy.to, &mut |source, target| {
        let from = |row, col| from.wrapping_add(source + row * rows.from + col * cols.from);
        let to = |row, col| to.wrapping_add(target + row * rows.to + col * cols.to);
        for col in (0..whole_cols).step_by(TILE) {
            for row in (0..whole_rows).step_by(TILE) {
                for (i, line) in tile.iter_mut().enumerate() {
                    // SAFETY: these are `TILE` elements of the copy, with no gaps in the source.
                    *line = unsafe { from(row, col + i).cast::<[T; TILE]>().read_unaligned() };
                }
                for (i, line) in (0..TILE).map(|i| (i, tile.each_ref().map(|line| line[i]))) {
                    // SAFETY: these are `TILE` elements of the copy, with no gaps in the target.
                    unsafe { to(row + i, col).cast::<[T; TILE]>().write_unaligned(line) };
                }
            }
        }
        for row in 0..rows.len {
            for col in if row < whole_rows { whole_cols } else { 0 }..cols.len {
                // SAFETY: this is an element of the copy.
                unsafe {
                    to(row, col)
                        .cast::<T>()
                        .write_unaligned(from(row, col).cast::<T>().read_unaligned())
                };
            }
        }
    });
}

/// Casts the elements of one loop, by way of f32. Gives whether a finite one became infinite.
///
/// # Safety
/// As for [`gather`].
unsafe fn cast(from: *const u8, to: *mut u8, run: Loop, dtypes: &[DType]) -> bool {
    let mut buffer = [0f32; 256];
    let last = dtypes.len() - 1;
    let limit = rounds_to_infinity(dtypes[0]);
    let mut overflowed = false;
    for first in (0..run.len).step_by(buffer.len()) {
        let values = &mut buffer[..(run.len - first).min(256)];
        let (from, to) = (from.wrapping_add(first * run.from), to.wrapping_add(first * run.to));
        // SAFETY: these are elements of the loop, with the types that the caller states.
        unsafe {
            match (dtypes[last], dtypes[last - 1]) {
                (DType::F64, DType::F32) => read(from, run.from, values, |x: f64| x as f32),
                (dtype, _) => read_floats(from, run.from, values, dtype),
            }
            for dtype in dtypes[1..last].iter().rev() {
                match dtype {
                    DType::F16 => values.iter_mut().for_each(|x| *x = f16::from_f32(*x).to_f32()),
                    DType::BF16 => values.iter_mut().for_each(|x| *x = bf16::from_f32(*x).to_f32()),
                    _ => {}
                }
            }
            match dtypes[0] {
                DType::F16 => write(values, to, run.to, f16::from_f32),
                DType::BF16 => write(values, to, run.to, bf16::from_f32),
                DType::F32 => write(values, to, run.to, |x| x),
                _ => write(values, to, run.to, f64::from),
            }
            let infinite = values.iter().map(|x| u32::from(x.abs() >= limit)).sum::<u32>();
            if infinite > 0 {
                read_floats(from, run.from, values, dtypes[last]);
                overflowed |= values.iter().filter(|x| x.is_infinite()).count() < infinite as usize;
            }
        }
    }
    overflowed
}

/// A finite value stays finite.
///
/// # Safety
/// As for [`read`].
unsafe fn read_floats(from: *const u8, step: usize, values: &mut [f32], dtype: DType) {
    // SAFETY: the caller vouches for elements of this type.
    unsafe {
        match dtype {
            DType::F16 => read(from, step, values, f16::to_f32),
            DType::BF16 => read(from, step, values, bf16::to_f32),
            DType::F32 => read(from, step, values, |x: f32| x),
            _ => read(from, step, values, round_to_odd),
        }
    }
}

/// The least f32 that becomes infinite in a type.
fn rounds_to_infinity(dtype: DType) -> f32 {
    match dtype {
        DType::F16 => 65520.0,
        DType::BF16 => f32::from_bits(0x7f7f_8000),
        _ => f32::INFINITY,
    }
}

/// Narrows so that rounding the result to 16 bits gives what rounding `x` itself would.
fn round_to_odd(x: f64) -> f32 {
    let nearest = x as f32;
    if f64::from(nearest) == x || x.is_nan() {
        return nearest;
    }
    let overshot = f64::from(nearest).abs() > x.abs();
    f32::from_bits((nearest.to_bits() - u32::from(overshot)) | 1)
}

/// # Safety
/// There must be a readable `T` for each value, `step` bytes apart.
unsafe fn read<T>(from: *const u8, step: usize, values: &mut [f32], widen: impl Fn(T) -> f32) {
    let mut run = |step: usize| {
        for (i, value) in values.iter_mut().enumerate() {
            // SAFETY: the caller vouches for it.
            *value = widen(unsafe { from.add(i * step).cast::<T>().read_unaligned() });
        }
    };
    // A constant step lets the compiler use vectors.
    if step == size_of::<T>() { run(size_of::<T>()) } else { run(step) }
}

/// # Safety
/// There must be a writable `T` for each value, `step` bytes apart.
unsafe fn write<T>(values: &[f32], to: *mut u8, step: usize, narrow: impl Fn(f32) -> T) {
    let run = |step: usize| {
        for (i, &value) in values.iter().enumerate() {
            // SAFETY: the caller vouches for it.
            unsafe { to.add(i * step).cast::<T>().write_unaligned(narrow(value)) };
        }
    };
    if step == size_of::<T>() { run(size_of::<T>()) } else { run(step) }
}
