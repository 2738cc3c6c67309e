//! The table of ops. A row describes one form of one op, and four kinds of checks come from it:
//!
//! | Check | Runs the row's case | In |
//! |---|---|---|
//! | `reference::` | At many sizes, with random inputs in awkward places, against plain loops | `suite/reference_checks.rs` |
//! | `arguments::` | With each named argument in a wrong shape, and in foreign memory | `suite/arguments` |
//! | `traffic::` | On the simulator, which counts its launches, waits and bytes | `suite/traffic` |
//! | Benchmarks | At the sizes of real models, beside a copy of its least bytes | `benches/ops` |
//!
//! Each family has its rows in `ops/FAMILY.rs`. `cast` in `ops/subbatch.rs` is the shortest.

#![allow(dead_code, reason = "the tests and the benchmarks each use their own part")]

pub mod bench;
pub mod cases;
pub mod fp8;
pub mod models;
pub mod ops;
pub mod random;
pub mod traffic;

use bench::Bench;
use cases::Case;
use traffic::Job;

use crate::common::{Outcome, Stage};

/// Makes an op's inputs at the sizes of a case, states its least bytes, calls it once, and verifies
/// the results. See [`probe`](crate::common::probe).
pub type Run = fn(&mut Stage<'_>, Case) -> Outcome;

/// Gives a job the forms of an op whose traffic is counted.
pub type Forms = fn(&mut Job<'_>) -> Outcome;

#[derive(Clone)]
pub struct Op {
    /// The function, and after a slash what tells this form from its others.
    pub name: &'static str,
    pub run: Run,
    /// The tests that compare its values, if `run` verifies nothing.
    pub values_in: Option<&'static str>,
    /// Arguments, each with the axis along which more than one size is right.
    pub free_axes: Vec<(&'static str, usize)>,
    /// Arguments, each with a shape beyond a limit and the words of the error.
    pub limits: Vec<(&'static str, [usize; 2], &'static str)>,
    /// Its results are not operands: it keeps them in a plan, say.
    pub owns_results: bool,
    /// The stems of its kernels that move whole rows: their names without the types.
    pub bulk: Vec<(&'static str, Option<Forms>)>,
    /// The stems of its kernels that move only a few values for each token, expert or parameter.
    pub small: &'static [&'static str],
    /// How many kernels such an op launches, without its optional operands and with them.
    pub launches: Option<[u64; 2]>,
    /// Without this, it has one benchmark, under its own name.
    pub benchmarks: Option<fn(&mut Bench<'_>) -> Outcome>,
}

impl Op {
    pub fn new(name: &'static str, run: Run) -> Self {
        Self {
            name,
            run,
            values_in: None,
            free_axes: Vec::new(),
            limits: Vec::new(),
            owns_results: false,
            bulk: Vec::new(),
            small: &[],
            launches: None,
            benchmarks: None,
        }
    }

    /// The name with which its errors begin.
    pub fn function(&self) -> &'static str {
        self.name.split('/').next().unwrap_or(self.name)
    }

    pub fn values_in(self, tests: &'static str) -> Self {
        Self { values_in: Some(tests), ..self }
    }

    pub fn any_rows(mut self, argument: &'static str) -> Self {
        self.free_axes.push((argument, 0));
        self
    }

    pub fn any_cols(mut self, argument: &'static str) -> Self {
        self.free_axes.push((argument, 1));
        self
    }

    /// The other arguments are those of 3 tokens, 2 slots, 4 experts, 4 rows and 8 columns.
    pub fn refuses(
        mut self,
        argument: &'static str,
        shape: [usize; 2],
        words: &'static str,
    ) -> Self {
        self.limits.push((argument, shape, words));
        self
    }

    pub fn owns_results(self) -> Self {
        Self { owns_results: true, ..self }
    }

    /// Counts its traffic on `[T, H]`, for each pair of types.
    pub fn bulk(mut self, stem: &'static str) -> Self {
        self.bulk.push((stem, None));
        self
    }

    pub fn bulk_in_forms(mut self, stem: &'static str, forms: Forms) -> Self {
        self.bulk.push((stem, Some(forms)));
        self
    }

    pub fn small(self, stems: &'static [&'static str], launches: [u64; 2]) -> Self {
        Self { small: stems, launches: Some(launches), ..self }
    }

    pub fn benchmarks(self, benchmarks: fn(&mut Bench<'_>) -> Outcome) -> Self {
        Self { benchmarks: Some(benchmarks), ..self }
    }

    /// Another row's benchmarks time the same kernel.
    pub fn no_benchmark(self) -> Self {
        self.benchmarks(|_| Ok(()))
    }
}
