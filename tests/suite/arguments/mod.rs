//! Arguments that the host refuses before anything is written.
//!
//! Each argument that a row of the table names is spoiled in turn: one more and one less along each
//! axis that is not free, with its axes swapped, and on a GPU in foreign memory.

mod options;

use anyhow::{Context as _, bail, ensure};
use fused_moe::DType::{F32, I32};
use fused_moe::{Context, Error, ErrorKind, Result};

use crate::cases::Case;
use crate::common::ops::Routing;
use crate::common::probe::{Call, Flaw, Notes, Probe, Purpose};
use crate::common::{Array, Outcome, Stage, Suite};
use crate::table::{self, Op};

pub fn register(suite: &mut Suite) {
    options::register(suite);
    for op in table::ops::all() {
        suite.every_device(&format!("arguments::{}", op.name), move |ctx| check(ctx, &op));
    }
}

/// Three tokens, two slots each, four experts and four rows.
fn routing() -> Routing {
    let ids = Array::of_ints(I32, 2, &[vec![0, 1], vec![1, -1], vec![-1, 3]]);
    Routing { ids, experts: 4, alignment: 1, capacity: None }
}

/// Runs a case on [`routing`] and 8 columns, with one argument spoiled.
fn attempt(
    ctx: &Context,
    with_optional: bool,
    spoiled: Option<(&str, Flaw<'_>)>,
    run: impl FnOnce(&mut Stage<'_>, Case) -> Outcome,
) -> (Outcome, Notes) {
    let routing = &routing();
    let meter = &mut |call: &mut Call<'_>, _| Ok(call().and_then(|()| ctx.wait())?);
    let probe = Probe { purpose: Purpose::Arguments(spoiled), routing, with_optional, meter };
    let mut stage = Stage::probed(ctx, probe);
    let outcome = run(&mut stage, Case::of(routing, 8, [F32; 2]));
    (outcome, stage.notes)
}

/// The message of an attempt, which must have been refused before it wrote anything.
fn refusal((outcome, notes): (Outcome, Notes)) -> Outcome<String> {
    let Err(error) = outcome else { bail!("it is accepted") };
    let error = error.downcast::<Error>()?;
    ensure!(error.kind() == ErrorKind::Argument, "{error:?}");
    ensure!(!notes.was_written(), "an operand is written before: {error}");
    Ok(error.to_string())
}

/// An op without its optional operands, or with them.
#[derive(Clone, Copy)]
struct Subject<'a> {
    ctx: &'a Context,
    op: &'a Op,
    with_optional: bool,
}

fn check(ctx: &Context, op: &Op) -> Outcome {
    let mut outcomes = Vec::new();
    let mut limits = op.limits.clone();
    for with_optional in [false, true] {
        let subject = Subject { ctx, op, with_optional };
        let (outcome, notes) = attempt(ctx, with_optional, None, op.run);
        outcome.context("a sound call")?;
        ensure!(notes.was_written() != op.owns_results, "a sound call wrote nothing, or an input");
        ensure!(!notes.arguments.is_empty(), "the case names no argument");
        for (argument, shape) in &notes.arguments {
            outcomes.push(subject.foreign_memory(argument));
            outcomes.extend(shape.iter().flat_map(|&shape| subject.wrong_shapes(argument, shape)));
            for (_, shape, words) in limits.extract_if(.., |limit| limit.0 == argument) {
                outcomes.push(subject.refuses(argument, Flaw::Shape(shape), words));
            }
        }
    }
    ensure!(limits.is_empty(), "the case does not name the arguments of {limits:?}");
    let failures =
        Vec::from_iter(outcomes.into_iter().filter_map(Outcome::err).map(|e| format!("{e:#}")));
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

impl Subject<'_> {
    /// What the error says after the op's name.
    fn problem(self, argument: &str, flaw: Flaw<'_>) -> Outcome<String> {
        let message =
            refusal(attempt(self.ctx, self.with_optional, Some((argument, flaw)), self.op.run))?;
        let problem =
            message.strip_prefix(self.op.function()).and_then(|rest| rest.strip_prefix(": "));
        Ok(problem.with_context(|| format!("the op is not named in: {message}"))?.into())
    }

    fn refuses(self, argument: &str, flaw: Flaw<'_>, wanted: &str) -> Outcome {
        let problem = self.problem(argument, flaw).context(wanted.to_owned())?;
        ensure!(problem == wanted, "the error says {problem:?}, expected {wanted:?}");
        Ok(())
    }

    fn wrong_shapes(self, argument: &str, right @ [rows, cols]: [usize; 2]) -> Vec<Outcome> {
        let mut shapes = vec![[rows + 1, cols], [rows, cols + 1], [cols, rows]];
        shapes.extend([[rows.saturating_sub(1), cols], [rows, cols.saturating_sub(1)]]);
        let is_fixed = |axis| !self.op.free_axes.contains(&(argument, axis));
        shapes.retain(|shape| (0..2).any(|axis| shape[axis] != right[axis] && is_fixed(axis)));
        let check = |wrong: [usize; 2]| {
            let problem = self.problem(argument, Flaw::Shape(wrong));
            let problem =
                problem.with_context(|| format!("`{argument}` as {wrong:?}, not {right:?}"))?;
            // The first argument to give a size is believed, so the blame may fall on a later one.
            let Some(shapes) = problem.strip_prefix(&format!("`{argument}` has shape ")) else {
                ensure!(problem.contains('`'), "no argument is named in: {problem}");
                return Ok(());
            };
            // An argument with its axes swapped may itself give one of its sizes.
            let is_swapped = wrong[0] != rows && wrong[1] != cols;
            let expected = if is_swapped { String::new() } else { format!("{right:?}") };
            let is_right = shapes.starts_with(&format!("{wrong:?}, expected {expected}"));
            ensure!(is_right, "{argument} is {wrong:?} and should be {right:?}, but: {problem}");
            Ok(())
        };
        shapes.into_iter().map(check).collect()
    }

    /// On a GPU, gives the op an argument in the memory of another device or stream.
    fn foreign_memory(self, argument: &str) -> Outcome {
        if !self.ctx.is_cuda() {
            return Ok(());
        }
        let place = |ctx: &Context| match ctx.raw_stream() {
            Some(stream) => format!("the memory of GPU 0 (stream {stream:p})"),
            None => "host memory".to_owned(),
        };
        let gpu = self.ctx;
        let cpu = &Context::cpu();
        let other_stream = &Context::cuda(0)?;
        [(gpu, cpu), (cpu, gpu), (gpu, other_stream)].into_iter().try_for_each(|(here, there)| {
            let wanted = format!(
                "`{argument}` is in {}, but the context uses {}",
                place(there),
                place(here)
            );
            Subject { ctx: here, ..self }.refuses(argument, Flaw::Memory(there), &wanted)
        })
    }
}

/// Demands an [`ErrorKind::Argument`] whose message contains `text`.
#[track_caller]
pub fn refused<T>(result: Result<T>, text: &str) {
    crate::common::expect_error(result, ErrorKind::Argument, &[text]).unwrap();
}
