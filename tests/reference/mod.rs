//! What each op computes, as plain scalar loops. Of the crate it uses only the names of types.
//!
//! A matrix is a list of rows. Values of every floating-point type are held as f32, which is exact.

#![allow(clippy::needless_range_loop, reason = "the loops are to read like the formulas")]

pub mod activation;
pub mod balance;
pub mod bias;
pub mod dispatch;
pub mod formats;
pub mod gemm;
pub mod layer;
pub mod layouts;
pub mod loss;
pub mod optim;
pub mod placement;
pub mod plan;
pub mod quantize;
pub mod rms_norm;
pub mod router;
pub mod subbatch;
pub mod swiglu;
