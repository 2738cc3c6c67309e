//! The closing table in Markdown, and its JSON.

use std::collections::BTreeMap;
use std::fmt;

use fused_moe::Context;
use serde::Serialize;

use crate::harness::kind;
use crate::measure::median;
use crate::stopwatch::Sample;
use crate::table::bench::{Benchmark, Targets};

/// How many times as fast as PyTorch the CPU's bulk ops should be, in the geometric mean.
const MEAN_TARGET: f64 = 2.0;

/// What became of a case's peer.
pub enum Theirs {
    None,
    /// `failures` are those of other ways, which might have been faster.
    Timed {
        way: String,
        seconds: Vec<f64>,
        failures: Vec<String>,
    },
    Failed(String),
}

/// Medians of one op's samples.
pub struct Line {
    name: String,
    benchmark: Benchmark,
    op_seconds: f64,
    copy_seconds: f64,
    theirs: Theirs,
}

impl Line {
    /// There is at least one sample.
    pub fn new(name: &str, benchmark: Benchmark, samples: &[Sample], theirs: Theirs) -> Self {
        let op_seconds = median(samples.iter().map(|sample| sample.op.as_secs_f64()));
        let copy_seconds = median(samples.iter().map(|sample| sample.copy.as_secs_f64()));
        Self { name: name.to_owned(), benchmark, op_seconds, copy_seconds, theirs }
    }

    fn peer_seconds(&self) -> Option<f64> {
        let Theirs::Timed { seconds, .. } = &self.theirs else { return None };
        Some(median(seconds.iter().copied()))
    }

    fn speedup(&self) -> Option<f64> {
        Some(self.peer_seconds()? / self.op_seconds)
    }

    fn gbps(&self, seconds: f64) -> f64 {
        self.benchmark.bytes as f64 / seconds / 1e9
    }

    /// Each target that could be checked, and whether it is met.
    fn verdicts(&self, device: &str) -> Vec<(String, bool)> {
        let Targets { copy, peer, most_micros } =
            if device == "cpu" { self.benchmark.cpu } else { self.benchmark.h100 };
        let share = self.copy_seconds / self.op_seconds;
        let verdicts = [
            copy.map(|least| (format!("{:.0}% of the copy", 100.0 * least), share >= least)),
            peer.zip(self.speedup()).map(|(least, x)| (format!("{least}x PyTorch"), x >= least)),
            most_micros.map(|most| (format!("{most} µs"), 1e6 * self.op_seconds <= most)),
        ];
        verdicts.into_iter().flatten().collect()
    }
}

#[derive(Serialize)]
struct Row<'a> {
    op: &'a str,
    device: &'a str,
    bulk: bool,
    gbps: f64,
    copy_gbps: f64,
    peer_gbps: Option<f64>,
}

pub struct Report {
    device: &'static str,
    title: String,
    /// PyTorch's version, if it ran.
    pub torch: Option<String>,
    lines: Vec<Line>,
}

pub fn title(ctx: &Context) -> String {
    match ctx.is_cuda() {
        true => ctx.device_name().to_owned(),
        false => format!("CPU, {} threads", rayon::current_num_threads()),
    }
}

fn verdict(met: bool) -> &'static str {
    if met { "met" } else { "MISSED" }
}

impl Report {
    pub fn new(ctx: &Context) -> Self {
        Self { device: kind(ctx), title: title(ctx), torch: None, lines: Vec::new() }
    }

    /// Gives the line's row of the table.
    pub fn push(&mut self, line: Line) -> String {
        let row = self.row(&line);
        self.lines.push(line);
        row
    }

    pub fn len(&self) -> usize {
        self.lines.len()
    }

    /// A case whose peer failed is left out, since null would say that it has none.
    pub fn json(&self) -> impl Iterator<Item = String> {
        self.lines.iter().filter(|line| !matches!(line.theirs, Theirs::Failed(_))).map(|line| {
            let row = Row {
                op: &line.name,
                device: self.device,
                bulk: line.benchmark.bulk,
                gbps: line.gbps(line.op_seconds),
                copy_gbps: line.gbps(line.copy_seconds),
                peer_gbps: line.peer_seconds().map(|seconds| line.gbps(seconds)),
            };
            serde_json::to_string(&row).expect("a row has no map")
        })
    }

    /// The names of cases, each with what went wrong in PyTorch.
    pub fn failures(&self) -> impl Iterator<Item = (&str, &str)> {
        self.lines.iter().flat_map(|line| {
            let failures = match &line.theirs {
                Theirs::None => &[],
                Theirs::Timed { failures, .. } => &failures[..],
                Theirs::Failed(failure) => std::slice::from_ref(failure),
            };
            failures.iter().map(|failure| (&*line.name, &**failure))
        })
    }

    fn row(&self, line: &Line) -> String {
        let (peer, way) = match (&line.theirs, line.peer_seconds()) {
            (Theirs::Timed { way, .. }, Some(seconds)) => {
                (format!("{:.2}", line.gbps(seconds)), &**way)
            }
            (Theirs::Failed(_), _) => ("FAILED".into(), ""),
            _ => (String::new(), ""),
        };
        let verdicts = line.verdicts(self.device).into_iter();
        let targets = verdicts.map(|(target, met)| format!("{target} {}", verdict(met)));
        format!(
            "| {:<66} | {:>6.1} | {:>8.1} | {:>7.2} | {:>7.1} | {:>6.0}% | {peer:>7} | {:>7} | {:<42} | {way} |",
            line.name,
            line.benchmark.bytes as f64 / 1e6,
            1e6 * line.op_seconds,
            line.gbps(line.op_seconds),
            line.gbps(line.copy_seconds),
            100.0 * line.copy_seconds / line.op_seconds,
            line.speedup().map_or(String::new(), |speedup| format!("{speedup:.2}x")),
            targets.collect::<Vec<_>>().join(", "),
        )
    }

    fn summary(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut tallies = BTreeMap::<_, [usize; 2]>::new();
        for (target, met) in self.lines.iter().flat_map(|line| line.verdicts(self.device)) {
            tallies.entry(target).or_default()[usize::from(met)] += 1;
        }
        for (target, [missed, met]) in tallies {
            writeln!(f, "- Target of {target}: met by {met} of {} cases.", met + missed)?;
        }
        let bulk = self.lines.iter().filter(|line| line.benchmark.bulk);
        let logs: Vec<_> = bulk.filter_map(Line::speedup).map(f64::ln).collect();
        if !logs.is_empty() {
            let mean = (logs.iter().sum::<f64>() / logs.len() as f64).exp();
            write!(f, "- Geometric mean of {} bulk cases: {mean:.2}x PyTorch.", logs.len())?;
            if self.device == "cpu" {
                write!(f, " Target of {MEAN_TARGET}x: {}.", verdict(mean >= MEAN_TARGET))?;
            }
            writeln!(f)?;
        }
        if self.device != "cpu" {
            writeln!(f, "- The targets are those of an H100.")?;
        }
        let mut failures = BTreeMap::<_, Vec<_>>::new();
        self.failures().for_each(|(name, why)| failures.entry(why).or_default().push(name));
        failures.iter().try_for_each(|(why, names)| match names.len() {
            1 => writeln!(f, "- PyTorch FAILED in {}: {why}", names[0]),
            count => writeln!(f, "- PyTorch FAILED in {count} cases, first in {}: {why}", names[0]),
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.lines.is_empty() {
            return Ok(());
        }
        match &self.torch {
            Some(version) => writeln!(f, "\n{}, beside PyTorch {version}\n", self.title)?,
            None => writeln!(f, "\n{}, without PyTorch\n", self.title)?,
        }
        writeln!(
            f,
            "| {:<66} |     MB |       µs |    GB/s |    Copy | Of copy | PyTorch | Speedup | {:<42} | PyTorch's way |",
            "Op", "Targets"
        )?;
        writeln!(
            f,
            "|{:-<68}|-------:|---------:|--------:|--------:|--------:|--------:|--------:|{:-<44}|---|",
            "", ""
        )?;
        self.lines.iter().try_for_each(|line| writeln!(f, "{}", self.row(line)))?;
        writeln!(f)?;
        self.summary(f)
    }
}
