//! Runs each benchmark and its copy once, at a small size, to show that it works.

use anyhow::Result;
use fused_moe::Context;

use crate::Pick;
use crate::common::probe::Call;
use crate::harness::{Mode, all_shapes, kind};
use crate::stopwatch::Stopwatch;
use crate::table::bench::{Benchmark, Driver};

struct Untimed<'a> {
    ctx: &'a Context,
    pick: &'a Pick,
    stopwatch: Stopwatch<'a>,
    count: usize,
}

pub fn run(devices: &[Context], pick: &Pick) -> Result<()> {
    let mut count = 0;
    for ctx in devices {
        let mut driver = Untimed { ctx, pick, stopwatch: Stopwatch::new(ctx, Mode::Test)?, count };
        all_shapes(ctx, Mode::Test, &mut driver)?;
        count = driver.count;
    }
    pick.expect_some(count)?;
    println!("Ran {count} benchmarks once, not timed.");
    Ok(())
}

impl Driver for Untimed<'_> {
    fn picks(&self, name: &str, _: &Benchmark) -> bool {
        self.pick.matches(self.ctx, name)
    }

    fn measure(&mut self, name: &str, benchmark: Benchmark, call: &mut Call<'_>) -> Result<()> {
        self.stopwatch.sample(call, benchmark.bytes)?;
        println!("{}/{name}: {} bytes", kind(self.ctx), benchmark.bytes);
        self.count += 1;
        Ok(())
    }
}
