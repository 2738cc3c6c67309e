//! The ops under criterion, which keeps baselines and tells a change from noise.

use std::time::Duration;

use anyhow::Result;
use clap::Args;
use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, Criterion, SamplingMode, Throughput};
use fused_moe::Context;

use crate::Pick;
use crate::common::probe::Call;
use crate::harness::{Mode, all_shapes, kind};
use crate::stopwatch::Stopwatch;
use crate::table::bench::{Benchmark, Driver};

#[derive(Args)]
pub struct Baselines {
    /// Keeps this run's times under a name
    #[arg(long)]
    save_baseline: Option<String>,
    /// Compares with the run of that name, and not with the last one
    #[arg(long, conflicts_with = "save_baseline")]
    baseline: Option<String>,
    #[command(flatten)]
    pick: Pick,
}

struct Sampler<'a> {
    ctx: &'a Context,
    pick: &'a Pick,
    group: BenchmarkGroup<'a, WallTime>,
    stopwatch: Stopwatch<'a>,
    count: usize,
}

pub fn run(devices: &[Context], args: Baselines) -> Result<()> {
    let criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_millis(2500))
        .sample_size(20);
    let mut criterion = match (args.save_baseline, args.baseline) {
        (Some(name), _) => criterion.save_baseline(name),
        (_, Some(name)) => criterion.retain_baseline(name, true),
        _ => criterion,
    };
    let mut count = 0;
    for ctx in devices {
        let mut group = criterion.benchmark_group(kind(ctx));
        group.sampling_mode(SamplingMode::Flat);
        let stopwatch = Stopwatch::new(ctx, Mode::Measure)?;
        let mut sampler = Sampler { ctx, pick: &args.pick, group, stopwatch, count };
        all_shapes(ctx, Mode::Measure, &mut sampler)?;
        count = sampler.count;
    }
    criterion.final_summary();
    args.pick.expect_some(count)
}

impl Driver for Sampler<'_> {
    fn picks(&self, name: &str, _: &Benchmark) -> bool {
        self.pick.matches(self.ctx, name)
    }

    fn measure(&mut self, name: &str, benchmark: Benchmark, call: &mut Call<'_>) -> Result<()> {
        self.group.throughput(Throughput::BytesDecimal(benchmark.bytes as u64));
        self.group.bench_function(name, |bencher| {
            let mut time = |_| self.stopwatch.time(&mut *call).expect(name);
            bencher.iter_custom(|calls| (0..calls).map(&mut time).sum());
        });
        self.count += 1;
        Ok(())
    }
}
