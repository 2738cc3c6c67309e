//! A tensor that a conversion writes.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::checkpoint::aoa::SourceTensor;
use crate::checkpoint::expr::Expr;
use crate::checkpoint::quant::{Description, Membership, Role, Spec};
use crate::shard::rect::Dims;

pub(super) struct ConvertedTensor {
    pub key: String,
    pub expr: Expr,
    /// The quantised weight that it is a part of.
    pub member: Option<Membership>,
    /// Those of the source, on the axes that stay as they were: cutting a fused tensor in
    /// another way does not change how its parts are interleaved.
    pub degrees: Dims,
    /// Whether it comes from the base.
    pub from_base: bool,
}

impl ConvertedTensor {
    /// For codes: the key and the description of their weight.
    pub fn weight(&self) -> Option<(&str, &Arc<Description>)> {
        match &self.member {
            Some(Membership::Part { weight, description, role: Role::Codes }) => {
                Some((weight, description))
            }
            _ => None,
        }
    }

    /// For FP8 codes whose scales are `{key}_scale_inv`: the rows and columns that share one.
    pub fn block(&self) -> Option<[usize; 2]> {
        self.weight()?.1.fp8_block()
    }

    pub fn spec(&self) -> Spec<'_> {
        Spec { dtype: self.expr.dtype, shape: &self.expr.shape, block: self.block() }
    }
}

/// The tensors of one input, by key.
pub(super) type SourceTensors = BTreeMap<String, SourceTensor>;
