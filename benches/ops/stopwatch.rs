//! How each device is timed, and the plain copy that its ops are held against.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use cudarc::driver::sys::CUevent_flags;
use cudarc::driver::{CudaEvent, CudaSlice, CudaStream};
use fused_moe::{Context, Matrix, cudarc_0_19};
use rayon::prelude::*;

use crate::common::probe::fill_gaussian;
use crate::harness::Mode;

/// One call of an op, and the copy that followed it.
#[derive(Clone, Copy)]
pub struct Sample {
    pub op: Duration,
    pub copy: Duration,
}

/// The values in a row of the copy's buffers.
const ROW: usize = 256;

pub struct Stopwatch<'a> {
    ctx: &'a Context,
    timer: Option<EventTimer<'a>>,
    /// They are allocated as the ops' operands are, and grow to the largest copy so far.
    from: Matrix<f32>,
    to: Matrix<f32>,
}

impl<'a> Stopwatch<'a> {
    pub fn new(ctx: &'a Context, mode: Mode) -> Result<Self> {
        let timer = ctx.is_cuda().then(|| EventTimer::new(ctx, mode)).transpose()?;
        Ok(Self { ctx, timer, from: buffer(ctx, 1)?, to: buffer(ctx, 1)? })
    }

    /// The copy reads half of `bytes` and writes the other half.
    pub fn sample(
        &mut self,
        call: impl FnMut() -> fused_moe::Result<()>,
        bytes: usize,
    ) -> Result<Sample> {
        let rows = bytes.div_ceil(2 * ROW * size_of::<f32>());
        if self.from.rows() < rows {
            self.from = buffer(self.ctx, rows)?;
            self.to = buffer(self.ctx, rows)?;
        }
        Ok(Sample { op: self.time(call)?, copy: self.time_copy(rows)? })
    }

    pub fn time(&mut self, call: impl FnMut() -> fused_moe::Result<()>) -> Result<Duration> {
        match &mut self.timer {
            Some(timer) => timer.time(call),
            None => by_clock(call),
        }
    }

    /// On the CPU this is the faster of two copies on all threads: the C library's `memcpy`, and
    /// the crate's own, which prefetches and streams as the ops do.
    fn time_copy(&mut self, rows: usize) -> Result<Duration> {
        let (ctx, from) = (self.ctx, self.from.view().slice_rows(..rows)?);
        let copy = || ctx.copy(from, self.to.view_mut().slice_rows(..rows)?);
        if let Some(timer) = &mut self.timer {
            return timer.time(copy);
        }
        let ours = by_clock(copy)?;
        let (from, to) = (from.as_slice()?, self.to.view_mut().slice_rows(..rows)?.into_slice()?);
        let share = ROW * rows.div_ceil(rayon::current_num_threads());
        let memcpy = by_clock(|| {
            let shares = to.par_chunks_mut(share).zip(from.par_chunks(share));
            shares.for_each(|(to, from)| to.copy_from_slice(from));
            Ok(())
        })?;
        Ok(ours.min(memcpy))
    }
}

/// Pages of zeros would not be mapped yet.
fn buffer(ctx: &Context, rows: usize) -> Result<Matrix<f32>> {
    let mut buffer = Matrix::zeros(ctx, [rows, ROW])?;
    fill_gaussian(ctx, buffer.view_mut())?;
    Ok(buffer)
}

fn by_clock(mut call: impl FnMut() -> fused_moe::Result<()>) -> Result<Duration> {
    let start = Instant::now();
    call()?;
    Ok(start.elapsed())
}

/// Times work on a GPU between two events, starting from a cold L2.
struct EventTimer<'a> {
    ctx: &'a Context,
    stream: &'a Arc<CudaStream>,
    events: [CudaEvent; 2],
    flush: CudaSlice<u8>,
    mode: Mode,
}

impl<'a> EventTimer<'a> {
    fn new(ctx: &'a Context, mode: Mode) -> Result<Self> {
        // Many times any L2. Clearing it also keeps the GPU busy for over 100 µs, during which the
        // host enqueues the work, so the time that a launch takes the host is not counted.
        let flush_bytes = if mode == Mode::Measure { 1 << 30 } else { 1 << 10 };
        let stream = cudarc_0_19::stream(ctx)?;
        let event = || stream.context().new_event(Some(CUevent_flags::CU_EVENT_DEFAULT));
        Ok(Self {
            ctx,
            stream,
            events: [event()?, event()?],
            flush: stream.alloc_zeros(flush_bytes)?,
            mode,
        })
    }

    fn time(&mut self, mut call: impl FnMut() -> fused_moe::Result<()>) -> Result<Duration> {
        let [start, end] = &self.events;
        self.stream.memset_zeros(&mut self.flush)?;
        start.record(self.stream)?;
        call()?;
        end.record(self.stream)?;
        self.ctx.wait()?;
        Ok(match self.mode {
            Mode::Measure => Duration::try_from_secs_f32(start.elapsed_ms(end)? / 1e3)?,
            Mode::Test => Duration::ZERO,
        })
    }
}
