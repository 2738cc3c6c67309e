//! What the test binaries share.
//!
//! | Variable | Effect |
//! |---|---|
//! | `FUSED_MOE_TEST_REQUIRE` | `sim` or `gpu`: fail without that device, and with `sim` without the tools |
//! | `FUSED_MOE_TEST_CASES` | the number of cases of each property, at least 1 |
//! | `FUSED_MOE_TEST_VERBOSE` | `1`: print the figures of the traffic tests |
//! | `FUSED_MOE_TEST_SLOW` | `1`: also run the tests that train for long |
//! | `FUSED_MOE_GOLDEN` | a folder to read in place of `tests/data` |
//! | `FUSED_MOE_MODEL` | the folder of the Granite model |
//! | `FUSED_MOE_TORCH_PYTHON` | a Python with transformers |
//! | `FUSED_MOE_PADDLE_PYTHON` | a Python with `paddlepaddle`, `ml_dtypes` and `safetensors` |
//! | `FUSED_MOE_CUTLASS` | the folder of CUTLASS's headers, for the simulator's own tests |
//!
//! `scripts/peers.sh` fetches the last four.

#![allow(unused, reason = "each test binary uses its own part")]

mod array;
pub mod example;
mod files;
pub mod gradient;
mod harness;
pub mod mpirun;
pub mod ops;
pub mod probe;
pub mod property;
pub mod ranks;
pub mod routing;
#[path = "../sim/client.rs"]
pub mod sim;
mod stage;
pub mod tolerance;
pub mod tools;

pub use array::Array;
pub use files::{Tensors, data_file, own_file};
pub(crate) use harness::tests;
pub use harness::{Outcome, Suite, main, skip};
pub use sim::Sim;
pub(crate) use stage::typed;
pub use stage::{Placed, Placement, Stage};

/// An environment variable. Empty counts as unset.
pub fn setting(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The number of cases of a property. A setting that is no number, or 0, would test nothing.
pub fn cases(usual: u32) -> u32 {
    cases_setting().unwrap().unwrap_or(usual)
}

fn cases_setting() -> Result<Option<u32>, String> {
    let parse = |text: String| match text.parse() {
        Ok(count @ 1..) => Ok(count),
        _ => Err(format!("FUSED_MOE_TEST_CASES is {text:?}, expected a number from 1 up")),
    };
    setting("FUSED_MOE_TEST_CASES").map(parse).transpose()
}

/// Demands an error of this kind whose message holds each of `texts`.
pub fn expect_error<T>(
    result: fused_moe::Result<T>,
    kind: fused_moe::ErrorKind,
    texts: &[&str],
) -> Outcome {
    let Err(error) = result else { anyhow::bail!("no error, expected {texts:?}") };
    let fits = error.kind() == kind && texts.iter().all(|text| error.to_string().contains(text));
    anyhow::ensure!(fits, "the error is {error:?}, expected {texts:?} ({kind:?})");
    Ok(())
}
