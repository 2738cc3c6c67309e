//! All that a binding to a tensor framework needs. The candle binding uses nothing else of this
//! crate that is not public, and a test compiles it from outside to prove that.
//!
//! A framework owns its tensors, knows their types only at run time, and runs the backward pass
//! when it chooses. So everything here takes [`Dyn`](crate::Dyn) views for the length of a call.
//!
//! | A binding has to | With |
//! |---|---|
//! | Lend a tensor's memory | [`RawTensor`], and a context from [`cpu_context`] or [`thread_context`] |
//! | Reach the other ranks, also from a backward closure | [`Job`] |
//! | Run the layer and its gradients | [`DynLayer`] and [`DynSaved`] |
//! | Balance the experts over all ranks | [`ExpertLoad`] |
//! | Train | [`AdamW`] |
//! | Save and load the variables with the optimizer's state | [`Variables`] |
//!
//! What is left to the binding is its framework's own: allocating tensors, locking them, and
//! recording a node of the autograd graph.

mod adamw;
mod balance;
mod context;
mod job;
mod layer;
mod registry;
mod state;
mod tensor;

pub use adamw::AdamW;
pub use balance::ExpertLoad;
pub use context::{cpu_context, take_fault, thread_context};
pub use job::Job;
pub use layer::{DynLayer, DynSaved, ExpertInputs};
pub use registry::TensorId;
pub use state::Variables;
pub use tensor::{RawTensor, expect_same_tokens, zeroed_vec};
