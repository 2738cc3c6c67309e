//! Runs each bulk op in every launch shape that the crate offers, and names the fastest.
//!
//! A shape that means nothing to an op's kernel repeats its usual launch, and so shows the noise.

use std::path::Path;

use anyhow::{Context as _, Result};
use fused_moe::Context;

use crate::Pick;
use crate::common::probe::Call;
use crate::harness::Mode;
use crate::measure::median;
use crate::stopwatch::Stopwatch;
use crate::table::bench::{Benchmark, Driver, Reach, run_all};
use crate::table::models::Sizes;

const ROUNDS: usize = 7;
/// A shape wins only if it takes less than this share of the usual one's time.
const CLEAR_LEAD: f64 = 0.98;

struct Sweep<'a> {
    ctx: &'a Context,
    pick: &'a Pick,
    shapes: Vec<&'static str>,
    /// There is none on the simulator.
    stopwatch: Option<Stopwatch<'a>>,
    cases: usize,
}

/// Without a filter, the GEMMs' tilings follow.
pub fn run(pick: &Pick, winners: Option<&Path>) -> Result<()> {
    let ctx = &Context::cuda(0)?;
    let timed = !ctx.device_name().contains("simulator");
    let shapes = Vec::from_iter((0..).map_while(|number| ctx.set_launch_shape(number)));
    println!("Launch shapes on {}, as times over the usual one's\n", ctx.device_name());
    println!("| Op | Usual, µs | {} | Winner |", shapes[1..].join(" | "));
    println!("|---|{}---|", "--:|".repeat(shapes.len()));

    let stopwatch = timed.then(|| Stopwatch::new(ctx, Mode::Measure)).transpose()?;
    let mut sweep = Sweep { ctx, pick, shapes, stopwatch, cases: 0 };
    if timed {
        // The longest rows and the shortest.
        run_all(ctx, Sizes::MODELS[0].times(2), Reach::FirstModel, &mut sweep)?;
        run_all(ctx, Sizes::MODELS[1].times(2), Reach::AllModels, &mut sweep)?;
    } else {
        run_all(ctx, Sizes::SMALL, Reach::FirstModel, &mut sweep)?;
    }
    pick.expect_some(sweep.cases)?;
    println!("\nSwept {} ops in {} shapes.", sweep.cases, sweep.shapes.len());
    drop(sweep);
    ctx.set_launch_shape(0);
    if pick.filter.as_str().is_empty() { crate::tilings::run(ctx, timed, winners) } else { Ok(()) }
}

impl Driver for Sweep<'_> {
    fn picks(&self, name: &str, benchmark: &Benchmark) -> bool {
        benchmark.whole_rows && self.pick.matches(self.ctx, name)
    }

    fn measure(&mut self, name: &str, _: Benchmark, call: &mut Call<'_>) -> Result<()> {
        let choose = |number| self.ctx.set_launch_shape(number);
        let times = medians(self.ctx, self.stopwatch.as_mut(), choose, call)?;
        self.cases += 1;
        let (cells, best) = winner(&times);
        match self.stopwatch {
            Some(_) => {
                println!("| {name} | {:.1} | {cells} | {} |", times[0] * 1e6, self.shapes[best])
            }
            None => println!("| {name} |{} none: not timed |", " ran |".repeat(times.len())),
        }
        Ok(())
    }
}

/// The seconds of `call` in each form that `choose` has a name for. Without a stopwatch, each runs once
/// and takes 1.
pub fn medians(
    ctx: &Context,
    mut stopwatch: Option<&mut Stopwatch<'_>>,
    choose: impl Fn(usize) -> Option<&'static str>,
    call: &mut Call<'_>,
) -> Result<Vec<f64>> {
    let mut times = Vec::from_iter((0..).map_while(&choose).map(|_| Vec::new()));
    // The forms take turns, so that a drifting clock treats them alike.
    for _ in 0..if stopwatch.is_some() { ROUNDS } else { 1 } {
        for (number, times) in times.iter_mut().enumerate() {
            choose(number).context("the form has gone")?;
            times.push(match &mut stopwatch {
                Some(stopwatch) => stopwatch.time(&mut *call)?.as_secs_f64(),
                None => call().and_then(|()| ctx.wait()).map(|()| 1.0)?,
            });
        }
    }
    Ok(times.into_iter().map(|times| median(times.into_iter())).collect())
}

/// The times over the first one as cells of a table, and the number of the fastest if it has a clear
/// lead, or else 0.
pub fn winner(times: &[f64]) -> (String, usize) {
    let cells = Vec::from_iter(times[1..].iter().map(|time| format!("{:.3}", time / times[0])));
    let leaders = (1..times.len()).filter(|&number| times[number] < CLEAR_LEAD * times[0]);
    (cells.join(" | "), leaders.min_by(|&a, &b| times[a].total_cmp(&times[b])).unwrap_or(0))
}
