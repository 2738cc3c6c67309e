//! Quantised weights. One [`Description`] says how any of them is stored.
//!
//! `storage` is the table of published layouts, `config` reads which of them a model claims, and
//! `recognize` finds the weights among some tensors, as `open` does for a checkpoint. `sources`
//! shows each to rules and loads as one tensor under its unquantised name, and `parts` does to its
//! codes, scales and zero points what was done to that.

pub(crate) mod config;
mod description;
mod open;
mod parts;
mod recognize;
mod sources;
mod storage;

pub(crate) use description::{Description, Spec, Specs, WHOLE};
pub(crate) use open::{RECORDS, Records, recognize};
pub(crate) use parts::{Parts, Weight};
pub(crate) use recognize::{Membership, Quantization, StatedShapes};
pub(crate) use storage::{Code, Role, Storage};
