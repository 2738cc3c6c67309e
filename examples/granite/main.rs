//! Fine-tunes IBM's Granite MoE in candle, with this crate's layer, optimizer and checkpoints, and
//! exports a folder that transformers loads. `docs/candle.md` is the manual.

mod job;
#[path = "../common/message.rs"]
mod message;
mod model;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    let Err(error) = job::run(&job::Args::parse(), &mut std::io::stdout()) else {
        return ExitCode::SUCCESS;
    };
    eprintln!("error: {}", message::describe(&error));
    ExitCode::from(2)
}
