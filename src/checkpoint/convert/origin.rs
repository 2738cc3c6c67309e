//! Says in words where a converted tensor comes from.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;

use super::converted::ConvertedTensor;
use crate::checkpoint::expr::{Expr, ExprOp};
use crate::error::ensure;
use crate::{DType, Result};

/// How much work may go into steps that another tensor's trace has passed already.
const MAX_REPEATS: usize = 1 << 24;

/// Where a tensor of a conversion comes from. It displays as one line.
#[derive(Clone, Debug)]
pub struct Origin {
    key: String,
    dtype: DType,
    shape: Vec<usize>,
    trace: Trace,
    from_base: bool,
}

/// What lies behind a step.
#[derive(Clone, Debug, Default)]
struct Trace {
    sources: Arc<Vec<String>>,
    steps: Vec<&'static str>,
}

impl Trace {
    fn add(&mut self, step: &ExprOp) {
        let step = match step {
            ExprOp::Stored(tensor) => {
                return Arc::make_mut(&mut self.sources).push(tensor.key.clone());
            }
            ExprOp::Slice { .. } => "cut",
            ExprOp::Concat { .. } => "joined",
            ExprOp::Permute { .. } => "transposed",
            ExprOp::Reshape => "reshaped",
            ExprOp::Cast { .. } => "cast",
            ExprOp::Weight(_) => return,
            ExprOp::Constant(_) => "restated",
            ExprOp::Dequantize(_) => "dequantised",
            ExprOp::Quantize { .. } => "quantised",
        };
        if !self.steps.contains(&step) {
            self.steps.push(step);
        }
    }
}

/// The parts of one join share its trace. Joins of joins cannot, so their work is counted.
#[derive(Default)]
struct Tracer {
    joins: HashMap<usize, Trace>,
    passed: HashSet<usize>,
    repeats: usize,
}

impl Tracer {
    fn trace(&mut self, expr: &Expr) -> Result<Trace> {
        let mut trace = match &expr.inputs[..] {
            [] => Trace::default(),
            [input] => self.trace(input)?,
            _ => return self.trace_join(expr),
        };
        trace.add(&expr.op);
        Ok(trace)
    }

    fn trace_join(&mut self, expr: &Expr) -> Result<Trace> {
        if !self.joins.contains_key(&expr.id()) {
            let mut trace = Trace::default();
            self.walk(expr, &mut HashSet::new(), &mut trace)?;
            self.joins.insert(expr.id(), trace);
        }
        Ok(self.joins[&expr.id()].clone())
    }

    fn walk(&mut self, expr: &Expr, seen: &mut HashSet<usize>, trace: &mut Trace) -> Result<()> {
        if !seen.insert(expr.id()) {
            return Ok(());
        }
        if !self.passed.insert(expr.id()) {
            self.repeats += match &expr.op {
                ExprOp::Stored(tensor) => 1 + tensor.key.len() / 16,
                _ => expr.inputs.len(),
            };
            ensure!(
                self.repeats <= MAX_REPEATS,
                "a dry run needs more than {MAX_REPEATS} steps to list the sources of these tensors, which is the limit"
            );
        }
        expr.inputs.iter().try_for_each(|input| self.walk(input, seen, trace))?;
        trace.add(&expr.op);
        Ok(())
    }
}

impl Origin {
    pub(super) fn of_each(outputs: &[ConvertedTensor]) -> Result<Vec<Self>> {
        let mut tracer = Tracer::default();
        let origin = |ConvertedTensor { key, expr, from_base, .. }: &ConvertedTensor| {
            let key = key.clone();
            let shape = expr.shape.to_vec();
            let trace = tracer.trace(expr)?;
            Ok(Self { key, dtype: expr.dtype, shape, trace, from_base: *from_base })
        };
        outputs.iter().map(origin).collect()
    }

    /// The key in the result.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// The stored tensors that it is made of.
    pub fn sources(&self) -> &[String] {
        &self.trace.sources
    }

    /// Its size in the result.
    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {} {:?}, {} bytes <- ", self.key, self.dtype, self.shape, self.bytes())?;
        match self.sources() {
            [first, _, _, _, .., last] => {
                write!(f, "{first:?} ... {last:?} ({} tensors)", self.sources().len())?
            }
            few => f.write_str(
                &few.iter().map(|key| format!("{key:?}")).collect::<Vec<_>>().join(", "),
            )?,
        }
        f.write_str(if self.from_base { " of the base" } else { "" })?;
        self.trace.steps.iter().try_for_each(|step| write!(f, ", {step}"))
    }
}
