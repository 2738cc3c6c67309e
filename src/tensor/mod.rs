//! Element types, matrices and the views that ops take.

mod element;
mod matrix;
mod operand;
mod packed;
mod quantized;
mod region;
mod scheme;
mod view;

pub(crate) use element::with_float;
pub use element::{DType, Dyn, Element, Float, Fp8};
pub use matrix::Matrix;
pub use operand::{Operand, OperandMut};
pub use packed::{PackedCodes, PackedFormat, PackedWeights};
pub use quantized::{Quantized, QuantizedView, QuantizedViewMut};
pub(crate) use region::{Region, resolve};
pub(crate) use scheme::Arrangement;
pub use scheme::{Block, Recipe, ScaleLayout, Scheme};
pub use view::{View, ViewMut};
