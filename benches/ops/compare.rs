//! Our ops, a plain copy and PyTorch in turns, so that all three see the same drift of the machine.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use fused_moe::Context;

use crate::Compare;
use crate::common::probe::Call;
use crate::harness::{Mode, all_shapes, kind};
use crate::peer::Peer;
use crate::report::{Line, Report, Theirs};
use crate::stopwatch::Stopwatch;
use crate::table::bench::{Benchmark, Driver};

const TURNS: usize = 3;
/// A turn of ours has at least so many calls, and a turn of either side lasts at least so long.
const CALLS: usize = 3;
const TURN: Duration = Duration::from_millis(50);

struct Comparison<'a> {
    ctx: &'a Context,
    args: &'a Compare,
    stopwatch: Stopwatch<'a>,
    peer: Option<Peer<'a>>,
    report: Report,
    /// The JSON of the devices that are done.
    earlier_rows: &'a [String],
}

pub fn run(devices: &[Context], args: &Compare) -> Result<()> {
    let deadline = args.peer_seconds.map(|seconds| Instant::now() + Duration::from_secs(seconds));
    let mut rows = Vec::new();
    let mut cases = 0;
    let mut failures = 0;
    let mode = if args.small { Mode::Test } else { Mode::Measure };
    for ctx in devices {
        let stopwatch = Stopwatch::new(ctx, Mode::Measure)?;
        let report = Report::new(ctx);
        let peer = args.python.as_ref().zip(args.peer.as_ref());
        let peer = peer.map(|(python, script)| Peer::new(python, script, kind(ctx), deadline));
        let mut comparison = Comparison { ctx, args, stopwatch, peer, report, earlier_rows: &rows };
        all_shapes(ctx, mode, &mut comparison)?;
        let Comparison { peer, mut report, .. } = comparison;
        report.torch = peer.and_then(|peer| peer.version.clone());
        print!("{report}");
        rows.extend(report.json());
        cases += report.len();
        failures += report.failures().count();
    }
    args.pick.expect_some(cases)?;
    write_json(args, &rows)?;
    ensure!(failures == 0, "PyTorch failed {failures} times, as listed above");
    Ok(())
}

fn write_json(args: &Compare, rows: &[String]) -> Result<()> {
    let Some(path) = &args.json else { return Ok(()) };
    let text = format!("[\n{}\n]\n", rows.join(",\n"));
    fs::write(path, text).with_context(|| format!("cannot write {path:?}"))
}

impl Driver for Comparison<'_> {
    fn has_peer(&self) -> bool {
        self.peer.is_some()
    }

    fn picks(&self, name: &str, _: &Benchmark) -> bool {
        self.args.pick.matches(self.ctx, name)
    }

    fn measure(&mut self, name: &str, mut benchmark: Benchmark, call: &mut Call<'_>) -> Result<()> {
        let mut theirs = match (&mut self.peer, benchmark.peer.take()) {
            (Some(peer), Some(request)) => peer.prepare(&benchmark.form, request),
            _ => Theirs::None,
        };
        let mut samples = Vec::new();
        for turn in 1..=TURNS {
            let start = Instant::now();
            while samples.len() < turn * CALLS || start.elapsed() < TURN {
                samples.push(self.stopwatch.sample(&mut *call, benchmark.bytes)?);
            }
            if let Some(peer) = &mut self.peer {
                peer.time(TURN, &mut theirs);
            }
        }
        eprintln!("{}", self.report.push(Line::new(name, benchmark, &samples, theirs)));
        if self.args.as_they_come {
            let rows = self.earlier_rows.iter().cloned().chain(self.report.json());
            write_json(self.args, &Vec::from_iter(rows))?;
        }
        Ok(())
    }
}
