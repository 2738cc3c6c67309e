//! Runs one Mixture-of-Experts layer with its experts dealt out to ranks, each a thread.

mod backward;
mod files;
mod job;
#[path = "../common/message.rs"]
mod message;
mod model;
mod report;
mod tensors;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    let printed = job::run(&job::Args::parse()).and_then(|report| {
        match write!(io::stdout(), "{report}") {
            // `| head` is no failure.
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(()),
        }
    });
    match printed {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {}", message::describe(&error).replace('\n', "\u{FFFD}"));
            ExitCode::from(2)
        }
    }
}
