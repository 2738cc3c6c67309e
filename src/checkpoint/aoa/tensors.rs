//! The tensors that a program takes and gives.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use crate::DType;
use crate::checkpoint::expr::Expr;
use crate::shard::rect::Dims;

#[derive(Clone)]
pub(crate) struct SourceTensor {
    pub expr: Expr,
    pub degrees: Dims,
}

pub(crate) struct DeclaredTensor {
    /// `None` if the caller checks it.
    pub dtype: Option<DType>,
    pub shape: Dims,
    pub degrees: Dims,
    /// Whether it is left untouched if nothing fills it.
    pub optional: bool,
}

#[derive(Default)]
pub(crate) struct Applied {
    /// The destination's tensors, less the untouched ones.
    pub values: BTreeMap<String, Expr>,
    /// The source keys that are discarded on purpose.
    pub removed: BTreeSet<String>,
    pub warnings: Vec<String>,
    /// The destination's beta powers and steps that have several candidates.
    pub should_agree: Vec<(String, Vec<Expr>)>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Source,
    Destination,
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Source { "source" } else { "destination" })
    }
}
