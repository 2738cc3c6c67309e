//! Between models' files and their blocks' tensors: reading, adapters and exports.

#[path = "../common/mod.rs"]
mod common;
#[allow(dead_code, reason = "only the shared helpers use it here")]
#[path = "../reference/mod.rs"]
mod reference;

mod adapter;
mod export;
mod folder;
mod packed;
mod peft;
mod read;
mod settings;
mod state;

fn main() -> std::process::ExitCode {
    common::main(&[
        adapter::register,
        export::register,
        packed::register,
        peft::register,
        read::register,
        settings::register,
    ])
}
