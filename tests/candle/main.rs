//! The candle binding. With the feature `candle-cuda`, most tests also run on both kinds of stream.

#[path = "../common/mod.rs"]
mod common;
mod granite;
mod layer;
mod memory;
#[cfg(feature = "nccl")]
mod nccl;
mod ops;
mod optim;
mod plain;
mod pretrained;
mod ranks;
#[allow(dead_code, reason = "only the shared helpers use it here")]
#[path = "../reference/mod.rs"]
mod reference;
mod state;
mod tensors;

fn main() -> std::process::ExitCode {
    common::main(&[
        granite::register,
        layer::register,
        memory::register,
        #[cfg(feature = "nccl")]
        nccl::register,
        ops::register,
        optim::register,
        pretrained::register,
        ranks::register,
        state::register,
    ])
}
