//! What every op does around its kernel: look for a fault, check arguments, take the time.

use std::fmt;

use super::{Backend, Context, Site};
use crate::error::ensure;
use crate::{Result, View};

/// One call of an op. It displays as the op's name, for messages.
#[derive(Clone, Copy)]
pub(crate) struct Op<'a> {
    ctx: &'a Context,
    name: &'static str,
}

impl Context {
    /// Begins an op, unless an earlier kernel has recorded a fault.
    pub(crate) fn op(&self, name: &'static str) -> Result<Op<'_>> {
        super::cpu::chosen_level()?;
        if let Some(cuda) = self.as_cuda() {
            cuda.check_fault()?;
        }
        Ok(Op { ctx: self, name })
    }
}

impl<'a> Op<'a> {
    pub fn context(self) -> &'a Context {
        self.ctx
    }

    /// Checks that an argument is in the context's memory.
    pub fn expect_here<T>(self, argument: impl fmt::Display, view: View<'_, T>) -> Result<()> {
        let there = view.region.place;
        let here = self.ctx.place();
        ensure!(there == here, "{self}: `{argument}` is in {there}, but the context uses {here}");
        Ok(())
    }

    /// Checks that an argument is in the context's memory and has this shape.
    pub fn expect<T>(
        self,
        argument: impl fmt::Display,
        view: View<'_, T>,
        shape: [usize; 2],
    ) -> Result<()> {
        let found = view.shape();
        ensure!(found == shape, "{self}: `{argument}` has shape {found:?}, expected {shape:?}");
        self.expect_here(argument, view)
    }

    /// Checks that an argument is in the context's memory and has this many columns.
    pub fn expect_cols<T>(
        self,
        argument: impl fmt::Display,
        view: View<'_, T>,
        cols: usize,
    ) -> Result<()> {
        self.expect(argument, view, [view.rows(), cols])
    }

    pub fn site(self, argument: &'static str, entry: &'static str) -> Site {
        Site { op: self.name, argument, entry }
    }

    /// Does the work. `bytes` is its least memory traffic, asked for only while profiling.
    pub fn run(
        self,
        bytes: impl FnOnce() -> Result<usize>,
        work: impl FnOnce(&Backend) -> Result<()>,
    ) -> Result<()> {
        let backend = self.ctx.backend();
        self.ctx.0.profiler.measure(self.name, backend, bytes, || match backend {
            Backend::Cpu => work(backend),
            Backend::Cuda(_) => work(backend).map_err(|error| error.about(self)),
        })
    }
}

impl fmt::Display for Op<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}
