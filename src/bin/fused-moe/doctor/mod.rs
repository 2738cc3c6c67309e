//! `doctor`: the library's survey, and a quick check of each op on each device.
//!
//! A GPU is compared with the CPU, and the CPU with its own code for another SIMD level.

mod checks;
mod inputs;
mod other_level;

use checks::{CHECKS, Check, Found};
use fused_moe::{Context, ErrorKind, Finding};
use inputs::Inputs;

use crate::Outcome;
use crate::text::{count, shown, table};

/// The result that a device is compared with, or why there is none.
type Wanted = Result<Vec<f32>, String>;

enum Verdict {
    Passed,
    /// It gave a result, but there is nothing to compare that with.
    OnlyRan,
    Failed(String),
    /// Something that it needs is missing.
    NotRun(String),
}

/// A device, and a verdict for each check.
struct Column {
    device: String,
    verdicts: Vec<Verdict>,
}

pub fn run() -> Outcome {
    let on_cpu = run_checks(&Context::cpu());
    if other_level::is_child() {
        return Outcome { lines: vec![other_level::message(&on_cpu)], ..Outcome::default() };
    }
    let survey = fused_moe::survey();
    let level = other_level::choose(&survey);
    let mut columns = vec![cpu_column(&on_cpu, level)];
    let mut notes = Vec::new();
    let mut broken_gpus = 0;
    for ordinal in 0..Context::cuda_device_count().unwrap_or(0) {
        match Context::cuda(ordinal) {
            Ok(gpu) => columns.push(gpu_column(&gpu, ordinal, &on_cpu)),
            Err(error) => {
                broken_gpus += usize::from(error.kind() != ErrorKind::Unavailable);
                notes.push(format!("GPU {ordinal} was not checked: {error}"));
            }
        }
    }
    notes.extend(columns.iter().flat_map(Column::notes));

    let total = |is_counted: fn(&Verdict) -> bool| {
        columns.iter().flat_map(|column| &column.verdicts).filter(|v| is_counted(v)).count()
    };
    let passed = total(|verdict| matches!(verdict, Verdict::Passed));
    let failed = total(|verdict| matches!(verdict, Verdict::Failed(_))) + broken_gpus;
    let not_run = total(|verdict| matches!(verdict, Verdict::NotRun(_)));

    let mut lines = survey_table(&survey);
    lines.push(String::new());
    lines.extend(verdict_table(&columns));
    lines.push(String::new());
    lines.extend(notes.iter().map(|note| shown(note)));
    lines.push(match level {
        Some(level) => {
            format!("The CPU was compared with its own code for the SIMD level {level}.")
        }
        None => "The CPU was compared with nothing, for lack of a second SIMD level.".into(),
    });
    let with_gpu = columns.len() > 1;
    lines.push(
        if with_gpu { "Each GPU was compared with the CPU." } else { "No GPU was checked." }.into(),
    );
    lines.extend(summary(passed, failed, not_run));
    Outcome { lines, differs: failed + not_run > 0, ..Outcome::default() }
}

fn run_checks(ctx: &Context) -> Vec<Found> {
    let run = |check: &Check| {
        // One check's fault must not fail the next.
        ctx.clear_fault()?;
        (check.run)(&Inputs::new(ctx)?)
    };
    CHECKS.iter().map(run).collect()
}

fn cpu_column(on_cpu: &[Found], level: Option<&str>) -> Column {
    let other = level.map(|level| (level, other_level::results(level)));
    let verdict = |(at, (check, found)): (usize, (&Check, &Found))| match &other {
        None => judge(check, found, None),
        Some((_, Err(why))) => Verdict::Failed(why.clone()),
        Some((level, Ok(results))) => match &results[at] {
            Ok(wanted) => judge(check, found, Some((level, wanted))),
            Err(why) => Verdict::Failed(format!("at the SIMD level {level}: {why}")),
        },
    };
    Column {
        device: "CPU".into(),
        verdicts: CHECKS.iter().zip(on_cpu).enumerate().map(verdict).collect(),
    }
}

fn gpu_column(gpu: &Context, ordinal: usize, on_cpu: &[Found]) -> Column {
    let verdict = |((check, found), wanted): ((&Check, Found), &Found)| {
        judge(check, &found, wanted.as_deref().ok().map(|wanted| ("the CPU", wanted)))
    };
    let verdicts = CHECKS.iter().zip(run_checks(gpu)).zip(on_cpu).map(verdict).collect();
    Column { device: format!("GPU {ordinal}"), verdicts }
}

/// `other` is the result to compare with, after the name of what gave it.
fn judge(check: &Check, found: &Found, other: Option<(&str, &[f32])>) -> Verdict {
    let found = match found {
        Ok(found) => found,
        Err(lack) if lack.kind() == ErrorKind::Unavailable => {
            return Verdict::NotRun(lack.to_string());
        }
        Err(error) => return Verdict::Failed(error.to_string()),
    };
    let Some((other, wanted)) = other else { return Verdict::OnlyRan };
    if found.len() != wanted.len() {
        return Verdict::Failed(format!(
            "{} values, but {other} gives {}",
            found.len(),
            wanted.len()
        ));
    }
    let largest = wanted.iter().fold(0.0, |most: f32, value| most.max(value.abs()));
    let agree = |(found, wanted): (&f32, &f32)| match check.tolerance {
        Some(tolerance) => (found - wanted).abs() <= tolerance * largest,
        None => found.to_bits() == wanted.to_bits(),
    };
    found.iter().zip(wanted).position(|pair| !agree(pair)).map_or(Verdict::Passed, |at| {
        Verdict::Failed(format!(
            "value {at} is {:?}, but {other} gives {:?}",
            found[at], wanted[at]
        ))
    })
}

impl Column {
    fn notes(&self) -> impl Iterator<Item = String> {
        CHECKS.iter().zip(&self.verdicts).filter_map(|(check, verdict)| match verdict {
            Verdict::Passed | Verdict::OnlyRan => None,
            Verdict::Failed(why) | Verdict::NotRun(why) => {
                Some(format!("{} on {}: {why}", check.name, self.device))
            }
        })
    }
}

fn survey_table(survey: &[Finding]) -> Vec<String> {
    let row = |finding: &Finding| {
        let text = match &finding.found {
            Ok(found) => shown(found),
            Err(lack) => format!("missing: {}", shown(&lack.to_string())),
        };
        vec![finding.subject.clone(), text]
    };
    table(&Vec::from_iter(survey.iter().map(row)), &[])
}

fn verdict_table(columns: &[Column]) -> Vec<String> {
    let mut header = vec!["Self-check".to_owned(), "Compared".into()];
    header.extend(columns.iter().map(|column| column.device.clone()));
    let mut rows = vec![header];
    for (at, check) in CHECKS.iter().enumerate() {
        let way = check.tolerance.map_or("bit for bit".into(), |share| format!("within {share:e}"));
        let words = columns.iter().map(|column| match column.verdicts[at] {
            Verdict::Passed => "ok",
            Verdict::OnlyRan => "ran",
            Verdict::Failed(_) => "FAILED",
            Verdict::NotRun(_) => "not run",
        });
        rows.push([check.name, &way].into_iter().chain(words).map(String::from).collect());
    }
    table(&rows, &[])
}

fn summary(passed: usize, failed: usize, not_run: usize) -> Vec<String> {
    let mut lines = vec![format!("{} passed, {failed} failed.", count(passed, "check"))];
    if not_run > 0 {
        let checks = count(not_run, "check");
        lines.push(format!("{checks} could not run, and nor can training. The cure is above."));
    }
    if failed > 0 {
        lines.push(
            "Do not train with this build here. Build again without custom compiler flags, and try \
             another driver or machine. If the failure stays, report this output as a bug."
                .into(),
        );
    }
    lines
}
