//! Trains a small byte-level Mixture-of-Experts language model, which can stop on some number of
//! ranks and resume on another with the very same bits. `docs/training.md` is the manual.
//!
//! Start reading at `trainer.rs` for a step, saving and resuming, and at `model.rs` for the layer's
//! forward and backward calls.

pub(crate) mod args;
mod dense;
mod launch;
#[path = "../common/message.rs"]
mod message;
pub(crate) mod model;
pub(crate) mod parameters;
pub(crate) mod precision;
mod progress;
pub(crate) mod ranks;
pub(crate) mod text;
pub(crate) mod trainer;

use std::process::ExitCode;

use clap::Parser;

pub(crate) fn main() -> ExitCode {
    let args = args::Args::parse();
    let outcome =
        if std::env::args_os().len() > 1 { launch::run(&args) } else { launch::tour(args) };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    eprintln!("error: {}", message::describe(&error));
    ExitCode::from(2)
}
