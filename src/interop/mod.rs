//! All that a binding to a tensor framework needs. The bindings use nothing else of this crate
//! that is not public: Burn's is a crate of its own, and a test compiles candle's from outside.
//!
//! A framework owns its tensors, knows their types only at run time, and runs the backward pass
//! when it chooses. So everything here takes [`Dyn`](crate::Dyn) views for the length of a call.
//!
//! | A binding has to | With |
//! |---|---|
//! | Lend a tensor's memory | [`RawTensor`], and a context from [`cpu_context`] or [`thread_context`](crate::cudarc_0_19::thread_context) |
//! | Reach the other ranks, also from a backward closure | [`Job`] |
//! | Run a block, a published model's too, and its gradients | [`DynLayer`], [`DynRouter`] and [`DynSaved`] |
//! | Balance the experts over all ranks | [`ExpertLoad`](crate::model::ExpertLoad) and [`DynLoss`] |
//! | Train | [`AdamW`] |
//! | Save and load the variables with the optimizer's state | [`Variables`] |
//!
//! What is left to the binding is its framework's own: allocating tensors, locking them, and
//! recording a node of the autograd graph.

mod adamw;
mod context;
mod job;
mod layer;
mod loss;
mod registry;
mod router;
mod state;
mod sums;
mod tensor;

#[doc(inline)]
pub use crate::__with_ids as with_ids;
pub use adamw::AdamW;
pub(crate) use context::cached_context;
pub use context::{cpu_context, take_fault};
pub use job::Job;
pub use layer::{DynLayer, DynSaved, ExpertInputs};
pub use loss::DynLoss;
pub use registry::TensorId;
pub use router::DynRouter;
pub use state::{Variables, exclusively};
pub use tensor::{RawTensor, expect_same_tokens, zeroed_vec};
