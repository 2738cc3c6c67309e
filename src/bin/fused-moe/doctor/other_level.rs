//! The checks' results at another SIMD level. A process keeps to one level, so a child computes them.

use std::process::{Command, Stdio};

use fused_moe::{Error, Finding};

use super::Wanted;

const LEVEL_VARIABLE: &str = "FUSED_MOE_SIMD";
/// Makes `doctor` print the CPU's results for its parent, in place of its report.
const CHILD_VARIABLE: &str = "FUSED_MOE_DOCTOR_CHILD";

/// As bits, which JSON can hold even if they are NaN.
type Message = Vec<Result<Vec<u32>, String>>;

pub fn is_child() -> bool {
    std::env::var_os(CHILD_VARIABLE).is_some()
}

pub fn message(results: &[Result<Vec<f32>, Error>]) -> String {
    let bits = |result: &Result<Vec<f32>, Error>| match result {
        Ok(values) => Ok(bytemuck::cast_slice(values).to_vec()),
        Err(error) => Err(error.to_string()),
    };
    serde_json::to_string(&Message::from_iter(results.iter().map(bits))).expect("it has no map")
}

/// The lowest level, or the best if the lowest is in use. There is none if they are the same.
pub fn choose(survey: &[Finding]) -> Option<&str> {
    let found = |subject| survey.iter().find(|f| f.subject == subject)?.found.as_deref().ok();
    let in_use = found("CPU")?.strip_prefix("SIMD level ")?.split(',').next()?;
    let levels = Vec::from_iter(found("SIMD")?.split_once(" can be ")?.1.split(", "));
    [*levels.first()?, *levels.last()?].into_iter().find(|&level| level != in_use)
}

/// A result for each check, or why there are none.
pub fn results(level: &str) -> Result<Vec<Wanted>, String> {
    let output = std::env::current_exe().and_then(|program| {
        let mut child = Command::new(program);
        child.arg("doctor").env(CHILD_VARIABLE, "1").env(LEVEL_VARIABLE, level);
        child.stderr(Stdio::inherit()).output()
    });
    let output = output.map_err(|error| format!("cannot start a second process: {error}"))?;
    let message: Message = serde_json::from_slice(&output.stdout).map_err(|_| {
        format!("the process at the SIMD level {level} ended with {}", output.status)
    })?;
    Ok(message.into_iter().map(|result| result.map(bytemuck::cast_vec)).collect())
}
