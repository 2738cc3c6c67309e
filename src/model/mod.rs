//! The MoE blocks of published models, ready to train.
#![allow(dead_code)]

#[cfg(feature = "checkpoint")]
mod pretrained;
mod spec;

#[cfg(feature = "checkpoint")]
pub use pretrained::*;
pub use spec::{BlockSpec, BlockTensor, Held, Role};
