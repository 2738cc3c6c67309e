//! Runs each bulk op in every launch shape that the crate offers, and names the fastest.
//!
//! A shape that means nothing to an op's kernel repeats its usual launch, and so shows the noise.

use std::time::Duration;

use anyhow::{Result, ensure};
use fused_moe::Context;

use crate::Pick;
use crate::common::probe::Call;
use crate::harness::Mode;
use crate::stopwatch::Stopwatch;
use crate::table::bench::{Benchmark, Driver, Reach, run_all};
use crate::table::models::Sizes;

const ROUNDS: usize = 7;
/// A shape wins only if it takes less than this share of the usual one's time.
const CLEAR_LEAD: f64 = 0.99;

struct Sweep<'a> {
    ctx: &'a Context,
    pick: &'a Pick,
    shapes: Vec<&'static str>,
    /// There is none on the simulator.
    stopwatch: Option<Stopwatch<'a>>,
    cases: usize,
}

pub fn run(pick: &Pick) -> Result<()> {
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
    Ok(())
}

impl Driver for Sweep<'_> {
    fn picks(&self, name: &str, benchmark: &Benchmark) -> bool {
        benchmark.whole_rows && self.pick.matches(self.ctx, name)
    }

    fn measure(&mut self, name: &str, _: Benchmark, call: &mut Call<'_>) -> Result<()> {
        // The shapes take turns, so that a drifting clock treats them alike.
        let mut times = vec![Vec::new(); self.shapes.len()];
        for _ in 0..if self.stopwatch.is_some() { ROUNDS } else { 1 } {
            for (number, times) in times.iter_mut().enumerate() {
                ensure!(self.ctx.set_launch_shape(number).is_some());
                match &mut self.stopwatch {
                    Some(stopwatch) => times.push(stopwatch.time(&mut *call)?),
                    None => call().and_then(|()| self.ctx.wait())?,
                }
            }
        }
        self.cases += 1;
        match self.stopwatch {
            Some(_) => println!("| {name} | {} |", verdict(&self.shapes, times)),
            None => println!("| {name} |{} none: not timed |", " ran |".repeat(times.len())),
        }
        Ok(())
    }
}

fn verdict(shapes: &[&str], mut times: Vec<Vec<Duration>>) -> String {
    times.iter_mut().for_each(|times| times.sort());
    let medians = Vec::from_iter(times.iter().map(|times| times[ROUNDS / 2].as_secs_f64()));
    let ratios = Vec::from_iter(medians[1..].iter().map(|median| median / medians[0]));
    let leaders = ratios.iter().zip(&shapes[1..]).filter(|&(&ratio, _)| ratio < CLEAR_LEAD);
    let winner = leaders.min_by(|a, b| a.0.total_cmp(b.0)).map_or(shapes[0], |(_, name)| name);
    let ratios = Vec::from_iter(ratios.iter().map(|ratio| format!("{ratio:.3}")));
    format!("{:.1} | {} | {winner}", medians[0] * 1e6, ratios.join(" | "))
}
