//! The [ops](crate::ops) on tensors, with their gradients. Each has the bits of its namesake there.

mod balance;
mod dispatch;
mod quantize;
pub(super) mod router;
mod subbatch;
mod swiglu;

pub use balance::{aux_loss, count_experts, update_bias, z_loss};
pub use dispatch::{Plan, plan, unzip, zip};
pub use quantize::{Quantized, dequantize, quantize};
pub use router::router;
pub use subbatch::{merge_subbatch_cast, tokens_zip_unique_add_subbatch};
pub use swiglu::swiglu;

#[doc(no_inline)]
pub use crate::ops::{AuxLossOptions, PlanOptions, Scope, Score, SwigluOptions};
