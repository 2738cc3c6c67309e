//! Fused gate and up weights whose halves alternate by shard. Under tensor parallelism each of
//! Paddle's ranks holds `[gate | up]` of its own outputs, and saves that as one box. The whole tensor
//! is then right only for the same number of shards.

use std::collections::{BTreeMap, HashMap};

use super::catalog::Catalog;
use super::expr::{Expr, ExprOp};
use crate::error::mismatch;
use crate::shard::Share;
use crate::shard::local_tensor::LocalTensor;
use crate::{Error, Result};

/// Gate and up alternate on this axis, once for each shard.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Interleaving {
    pub axis: usize,
    pub shards: usize,
}

impl Interleaving {
    /// Whether a rank that holds this share gets one of the shards as it was saved.
    fn fits(self, share: &Share) -> bool {
        let len = share.global_shape()[self.axis] / self.shards;
        let is_shard =
            |range: &std::ops::Range<usize>| range.len() == len && range.start.is_multiple_of(len);
        share.is_empty() || matches!(share.ranges(self.axis), [only] if is_shard(only))
    }

    /// `what` is what cannot take it.
    pub fn refusal(self, key: &str, what: &str) -> Error {
        let Self { axis, shards } = self;
        mismatch(format!(
            "in {key:?} gate and up alternate, as Paddle saved it from {shards} shards of axis \
             {axis}, which {what} would misread: the rule `{key} -> {key}, fused_ffn, axis={axis}` \
             puts it in order, and {CURE}"
        ))
    }
}

/// Refuses to fill an entry from an interleaved tensor with anything but one of its shards.
pub(super) fn check_load<'a>(
    catalog: &'a Catalog,
    wanted: impl Iterator<Item = (&'a LocalTensor, &'a Expr)>,
) -> Result<()> {
    let mut tracker = InterleavingTracker::new(&catalog.extras.interleaved);
    for (LocalTensor { key, share, .. }, expr) in wanted {
        if let Some(interleaving) =
            tracker.interleaving(key, expr)?.filter(|interleaving| !interleaving.fits(share))
        {
            return Err(interleaving.refusal(key, "a job with other shards"));
        }
    }
    Ok(())
}

const CURE: &str = "`--keep-interleaved` or `LoadOptions::keep_interleaved` takes it as it is";

/// A tensor in which the halves alternate in no regular way.
#[derive(Clone, Copy)]
struct Irregular<'a> {
    stored: &'a str,
}

/// Follows the interleaved axes of a checkpoint through expressions.
pub(super) struct InterleavingTracker<'a> {
    axes: &'a BTreeMap<String, usize>,
    /// With the stored key, by the ids of living expressions.
    known: HashMap<usize, Traced<'a>>,
}

type Traced<'a> = Result<Option<(Interleaving, &'a str)>, Irregular<'a>>;

impl<'a> InterleavingTracker<'a> {
    pub fn new(axes: &'a BTreeMap<String, usize>) -> Self {
        Self { axes, known: HashMap::new() }
    }

    /// How the tensor `key` is interleaved, if it is. It is an error if rules have cut, joined or
    /// reshaped the axis without regard to its shards.
    pub fn interleaving(&mut self, key: &str, expr: &'a Expr) -> Result<Option<Interleaving>> {
        if self.axes.is_empty() {
            return Ok(None);
        }
        let found = self.find(expr).map_err(|Irregular { stored }| {
            mismatch(format!(
                "{key:?} would mix up gate and up, which alternate by shard in Paddle's {stored:?}: \
                 take them apart with `fused_ffn`, or else {CURE}"
            ))
        })?;
        Ok(found.map(|(interleaving, _)| interleaving))
    }

    fn find(&mut self, expr: &'a Expr) -> Traced<'a> {
        if let ExprOp::Stored(tensor) = &expr.op {
            let interleaving =
                |&axis: &usize| Some(Interleaving { axis, shards: *tensor.degrees.get(axis)? });
            let interleaving = self.axes.get(&tensor.key).and_then(interleaving);
            return Ok(interleaving
                .filter(|interleaving| interleaving.shards > 1)
                .map(|interleaving| (interleaving, &*tensor.key)));
        }
        if let Some(&found) = self.known.get(&expr.id()) {
            return found;
        }
        let found = self.follow(expr);
        self.known.insert(expr.id(), found);
        found
    }

    fn follow(&mut self, expr: &'a Expr) -> Traced<'a> {
        let count = if matches!(expr.op, ExprOp::Concat { .. }) { expr.inputs.len() } else { 1 };
        let inputs = expr.inputs.iter().take(count).map(|input| self.find(input));
        let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
        let Some(&(interleaving, stored)) = inputs.iter().flatten().next() else { return Ok(None) };
        let (old, new) = (&expr.inputs[0].shape, &expr.shape);
        // How many neighbours are all of the gate or all of up.
        let run = (old[interleaving.axis] / interleaving.shards / 2).max(1);
        let is_alike = |input: &Option<(Interleaving, _)>| {
            input.is_some_and(|(other, _)| other == interleaving)
        };
        let axis = match expr.op {
            ExprOp::Slice { axis, start } if axis == interleaving.axis => {
                let is_pure = start % run + new[axis] <= run;
                return if is_pure { Ok(None) } else { Err(Irregular { stored }) };
            }
            ExprOp::Concat { axis, .. }
                if axis == interleaving.axis || !inputs.iter().all(is_alike) =>
            {
                None
            }
            ExprOp::Permute { ref order } => {
                order.iter().position(|&axis| axis == interleaving.axis)
            }
            ExprOp::Reshape => {
                let stride =
                    |shape: &[usize], axis: usize| shape[axis + 1..].iter().product::<usize>();
                let own = stride(old, interleaving.axis);
                let axes = 0..new.len();
                if axes.clone().any(|axis| stride(new, axis) == own * run && new[axis] == 2) {
                    return Ok(None);
                }
                axes.into_iter()
                    .find(|&axis| stride(new, axis) == own && new[axis] == old[interleaving.axis])
            }
            _ => Some(interleaving.axis),
        };
        axis.map(|axis| Some((Interleaving { axis, ..interleaving }, stored)))
            .ok_or(Irregular { stored })
    }
}
