//! What a row says of its benchmarks, and running them at one model's sizes.

use std::rc::Rc;

use anyhow::Context as _;
use fastrand::Rng;
use fused_moe::Context;
use fused_moe::DType::{self, F32, I32};
use serde_json::{Value, json};

use super::cases::Case;
use super::models::Sizes;
use crate::common::ops::Routing;
use crate::common::probe::{Call, Probe, Purpose};
use crate::common::{Array, Outcome, Stage};

/// The row alignment of plans, as FP8 GEMMs want it.
pub const ALIGNMENT: usize = 128;

/// Where a form of an op is measured. Each includes those before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Reach {
    FirstModel,
    AllModels,
    AllRoutings,
}

/// What an op should reach on one device.
#[derive(Clone, Copy, Default)]
pub struct Targets {
    /// Its share of the copy's speed.
    pub copy: Option<f64>,
    /// How many times as fast as PyTorch it is.
    pub peer: Option<f64>,
    pub most_micros: Option<f64>,
}

#[derive(Clone)]
pub struct Benchmark {
    /// The function's name, and after a slash what tells this form from its others.
    pub form: String,
    /// The least that it must read and write, which its case states.
    pub bytes: usize,
    /// Otherwise it moves a few values a token.
    pub whole_rows: bool,
    /// It moves whole rows, and is an op of the layer.
    pub bulk: bool,
    pub reach: Reach,
    pub cpu: Targets,
    pub h100: Targets,
    /// The request to `torch_peer/serve.py` for the same work.
    pub peer: Option<Value>,
    /// In place of [`Bench::padded`].
    pub routing: Option<Rc<Routing>>,
}

impl Benchmark {
    /// One without targets.
    pub fn new(form: impl Into<String>) -> Self {
        Self {
            form: form.into(),
            bytes: 0,
            whole_rows: false,
            bulk: false,
            reach: Reach::FirstModel,
            cpu: Targets::default(),
            h100: Targets::default(),
            peer: None,
            routing: None,
        }
    }

    pub fn bulk(form: impl Into<String>, peer: Value) -> Self {
        Self {
            whole_rows: true,
            bulk: true,
            cpu: Targets { copy: Some(0.8), peer: Some(1.0), most_micros: None },
            h100: Targets { copy: Some(0.93), ..Targets::default() },
            ..Self::new(form).peer(peer)
        }
    }

    pub fn peer(self, request: Value) -> Self {
        Self { peer: Some(request), ..self }
    }

    pub fn reach(self, reach: Reach) -> Self {
        Self { reach, ..self }
    }

    pub fn routing(self, routing: &Rc<Routing>) -> Self {
        Self { routing: Some(routing.clone()), ..self }
    }

    /// It does several steps in one pass.
    pub fn fused(self) -> Self {
        Self { h100: Targets { peer: Some(1.5), ..self.h100 }, ..self }
    }
}

/// A way of measuring. `name` is a benchmark's form, followed by its model and routing.
pub trait Driver {
    fn picks(&self, name: &str, benchmark: &Benchmark) -> bool;

    /// The call has been made once, which touches the outputs' pages and loads the kernel.
    fn measure(&mut self, name: &str, benchmark: Benchmark, call: &mut Call<'_>) -> Outcome;

    fn has_peer(&self) -> bool {
        false
    }
}

/// The benchmarks of one device, model and routing.
pub struct Bench<'a> {
    pub ctx: &'a Context,
    pub sizes: Sizes,
    /// Random ids, with the padding that FP8 needs.
    pub padded: Rc<Routing>,
    /// The same ids. As in the layer, only FP8 is padded.
    pub unpadded: Rc<Routing>,
    least_reach: Reach,
    driver: &'a mut dyn Driver,
}

/// Runs the benchmarks that reach at least so far.
pub fn run_all(
    ctx: &Context,
    sizes: Sizes,
    least_reach: Reach,
    driver: &mut dyn Driver,
) -> Outcome {
    let padded = routing(sizes, ALIGNMENT);
    let unpadded = Rc::new(Routing { alignment: 1, ..Routing::clone(&padded) });
    let mut bench = Bench { ctx, sizes, padded, unpadded, least_reach, driver };
    for op in super::ops::all() {
        let Some(benchmarks) = op.benchmarks else {
            let benchmark =
                Benchmark { whole_rows: !op.bulk.is_empty(), ..Benchmark::new(op.name) };
            bench.run(benchmark, bench.case([F32; 2]), op.run)?;
            continue;
        };
        benchmarks(&mut bench)?;
    }
    Ok(())
}

impl Bench<'_> {
    /// The model's T, H, E and K.
    pub fn case(&self, types: [DType; 2]) -> Case {
        Case::of(&self.padded, self.sizes.hidden, types)
    }

    /// A routing for the peer's request. Without a peer it is left out, as it may be very long.
    pub fn tables(&self, routing: &Routing) -> Value {
        self.for_peer(|| {
            let tables = routing.tables();
            let slot_row = tables.slot_row.concat();
            json!({ "slot_row": slot_row, "topk": routing.ids.cols, "rows": tables.row_token.len() })
        })
    }

    pub fn for_peer(&self, table: impl FnOnce() -> Value) -> Value {
        if self.driver.has_peer() { table() } else { Value::Null }
    }

    /// Makes the operands only if the driver picks the benchmark.
    pub fn run(
        &mut self,
        benchmark: Benchmark,
        case: Case,
        run: impl FnOnce(&mut Stage<'_>, Case) -> Outcome,
    ) -> Outcome {
        let name = format!("{} @ {}", benchmark.form, self.sizes);
        if benchmark.reach < self.least_reach || !self.driver.picks(&name, &benchmark) {
            return Ok(());
        }
        let routing = benchmark.routing.as_ref().unwrap_or(&self.padded);
        let meter = &mut |call: &mut Call<'_>, bytes| {
            anyhow::ensure!(bytes > 0, "the case states no least bytes");
            call()?;
            self.driver.measure(&name, Benchmark { bytes, ..benchmark.clone() }, call)
        };
        let probe = Probe { purpose: Purpose::Time, routing, with_optional: false, meter };
        run(&mut Stage::probed(self.ctx, probe), case).context(name.clone())
    }
}

pub fn routing(sizes: Sizes, alignment: usize) -> Rc<Routing> {
    let Sizes { tokens, topk, experts, skewed, .. } = sizes;
    let ids = choices([tokens, topk], experts, skewed);
    let ids = Array::from_fn(I32, [tokens, topk], |t, k| ids[t * topk + k] as u64);
    Rc::new(Routing { ids, experts, alignment, capacity: None })
}

/// `[rows, cols]` random numbers below `limit`, none twice in a row of the matrix. If `skewed`, the
/// chance of n falls about as 1 / (n + 1).
pub fn choices([rows, cols]: [usize; 2], limit: usize, skewed: bool) -> Vec<i64> {
    let mut rng = Rng::with_seed(2);
    let mut chosen = Vec::new();
    let mut last_row = vec![0; limit];
    for row in 1..=rows {
        while chosen.len() < row * cols {
            let draw = match skewed {
                true => ((limit as f64 + 1.0).powf(rng.f64()) as usize).min(limit) - 1,
                false => rng.usize(..limit),
            };
            if std::mem::replace(&mut last_row[draw], row) != row {
                chosen.push(draw as i64);
            }
        }
    }
    chosen
}
