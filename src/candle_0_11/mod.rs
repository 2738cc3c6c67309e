//! The ops, the layer, AdamW and checkpoints for the tensors of [candle](https://docs.rs/candle-core/0.11) 0.11.
//!
//! They work on candle's own memory and stream, and its `backward` sees through them. No other part
//! of the API names a candle type, so other releases can get a module beside this. The feature
//! `candle` serves the CPU, and `candle-cuda` adds GPUs. `docs/candle.md` has examples.
//!
//! - Activations and weights are f32 or bf16. All axes of a tensor but the last count its rows.
//! - Ids and counts are u32, and `u32::MAX` marks an empty slot, as in candle's own indexing. The
//!   ops also take i32 and i64, with −1.
//! - A tensor is copied only if its rows do not lie evenly in memory, as after a transpose.
//! - A call either has a gradient or refuses a tensor that needs one. There are no second derivatives.
//! - A bad id is an error of the call that gets it, so on a GPU such calls wait for the device.
//! - An [`Error`](crate::Error) of this crate becomes candle's `WrappedContext`, which holds it.
//! - `Device::new_cuda` gives each thread a stream of its own, so a layer, a plan or an optimizer made
//!   there is an error on any other thread. Drop it on its own thread too, since candle frees a tensor on
//!   the stream of whichever thread drops it. `Device::new_cuda_with_stream` has no such limit.

mod adamw;
mod autograd;
mod backward;
mod device;
mod layer;
mod memory;
pub mod ops;
mod pretrained;
mod ranks;
mod state;
mod storage;
mod weights;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use adamw::AdamW;
pub use backward::backward;
pub use device::context;
pub use layer::MoeLayer;
pub use memory::{Borrowed, borrow, borrow_mut};
pub use ops::router::{RouterOptions, Routing};
pub use ranks::Ranks;
pub use state::{State, var_builder};
pub use weights::Weights;

/// Nothing here is left half changed under a lock, so a panic elsewhere does not matter.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An [`Argument`](crate::ErrorKind::Argument) error, as candle's.
fn argument_error(message: String) -> candle_core::Error {
    crate::Error::new(crate::ErrorKind::Argument, message).into()
}

/// Returns an [`argument_error`] with a formatted message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::candle_0_11::argument_error(format!($($message)+)));
        }
    };
}
use ensure;
