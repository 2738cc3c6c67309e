//! How the examples word a failure.

/// An error with its causes. The message of a `fused_moe::Error` includes those of its sources.
pub fn describe(error: &anyhow::Error) -> String {
    let ours = error.chain().position(|cause| cause.is::<fused_moe::Error>());
    let causes = error.chain().take(ours.map_or(usize::MAX, |position| position + 1));
    // Messages quote from files, which must not steer the terminal.
    Vec::from_iter(causes.map(ToString::to_string))
        .join(": ")
        .replace(|c: char| c.is_control() && c != '\n', "\u{FFFD}")
}
