//! Every op at one size and at ten times it.

use anyhow::Result;
use fused_moe::Context;

use crate::Pick;
use crate::common::probe::Call;
use crate::growth::{self, Cost};
use crate::harness::Mode;
use crate::measure::{median, with_peak};
use crate::report::title;
use crate::stopwatch::Stopwatch;
use crate::table::bench::{Benchmark, Driver, Reach, run_all};
use crate::table::models::Sizes;

/// Half the usual size, so that ten times it fits in 12 GB. With fewer experts, padding stays rare.
const WIDE: Sizes = Sizes { tokens: 2048, rows: 6144, experts: 32, ..Sizes::DEEPSEEK };
/// For the ops that move a few values a token, which need so many to outgrow the caches.
const NARROW: Sizes = Sizes { tokens: 1 << 18, ..WIDE };
/// A copy that moves so much follows each call, and leaves nothing of it in the caches.
const FLUSH_BYTES: usize = 256 << 20;

struct Pass<'a> {
    ctx: &'a Context,
    pick: &'a Pick,
    stopwatch: Stopwatch<'a>,
    /// Whether it takes the ops that move whole rows, or the others.
    wide: bool,
    costs: Vec<(String, Cost)>,
}

pub fn run(devices: &[Context], pick: &Pick) -> Result<()> {
    let mut cases = 0;
    for ctx in devices {
        let stopwatch = Stopwatch::new(ctx, Mode::Measure)?;
        let mut pass = Pass { ctx, pick, stopwatch, wide: true, costs: Vec::new() };
        let mut rows = Vec::new();
        for (wide, sizes) in [(true, WIDE), (false, NARROW)] {
            pass.wide = wide;
            let mut costs = |factor| {
                run_all(ctx, sizes.times(factor), Reach::FirstModel, &mut pass)?;
                anyhow::Ok(std::mem::take(&mut pass.costs))
            };
            let pairs = costs(1)?.into_iter().zip(costs(10)?);
            rows.extend(pairs.map(|((name, once), (_, tenfold))| (name, [once, tenfold])));
        }
        growth::print(&title(ctx), &rows);
        cases += rows.len();
    }
    pick.expect_some(cases)
}

impl Driver for Pass<'_> {
    fn picks(&self, name: &str, benchmark: &Benchmark) -> bool {
        benchmark.whole_rows == self.wide && self.pick.matches(self.ctx, name)
    }

    fn measure(&mut self, _: &str, benchmark: Benchmark, call: &mut Call<'_>) -> Result<()> {
        self.stopwatch.sample(|| Ok(()), FLUSH_BYTES)?;
        // The operands are mapped by now, so what the calls add is their scratch.
        self.ctx.release_scratch();
        let samples = (0..3).map(|_| self.stopwatch.sample(&mut *call, FLUSH_BYTES));
        let (_, mebibytes, samples) = with_peak(|| samples.collect::<Result<Vec<_>>>())?;
        let seconds = median(samples.iter().map(|sample| sample.op.as_secs_f64()));
        eprintln!("{}: {:.0} MB in {seconds:.4} s", benchmark.form, benchmark.bytes as f64 / 1e6);
        self.costs.push((benchmark.form, Cost { bytes: benchmark.bytes, seconds, mebibytes }));
        Ok(())
    }
}
