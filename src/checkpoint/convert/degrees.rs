//! Into how many shards the axes of a tensor count as cut, after rules have made it.

use std::collections::{BTreeMap, HashMap};

use crate::checkpoint::aoa::SourceTensor;
use crate::checkpoint::expr::{Expr, ExprOp};
use crate::shard::rect::Dims;

/// In place of a degree: the axis comes from tensors that differ in theirs.
const MIXED: usize = 0;

/// Gives the tensors with their degrees, and the keys of those for which no one degree is right.
pub(super) fn with_degrees(
    made: BTreeMap<String, Expr>,
) -> (BTreeMap<String, SourceTensor>, Vec<String>) {
    let mut known = HashMap::new();
    let mut tensors = BTreeMap::new();
    let mut mixed = Vec::new();
    for (key, expr) in made {
        let found = degrees(&expr, &mut known);
        mixed.extend(found.contains(&MIXED).then(|| key.clone()));
        let degrees = found.iter().map(|&degree| degree.max(1)).collect();
        tensors.insert(key, SourceTensor { expr, degrees });
    }
    (tensors, mixed)
}

/// An axis that is carried over whole keeps its degree, since the parts of a fused tensor are still
/// interleaved as they were. Any other has the degree 1. `known` goes by the ids of living
/// expressions.
fn degrees(expr: &Expr, known: &mut HashMap<usize, Dims>) -> Dims {
    if let Some(found) = known.get(&expr.id()) {
        return found.clone();
    }
    let inputs: Vec<_> = expr.inputs.iter().map(|input| degrees(input, known)).collect();
    let axes = 0..expr.shape.len();
    let found: Dims = match &expr.op {
        ExprOp::Stored(tensor) => tensor.degrees.clone(),
        ExprOp::Cast { .. } | ExprOp::Dequantize(_) | ExprOp::Quantize { .. } => inputs[0].clone(),
        ExprOp::Weight(_) | ExprOp::Constant(_) => inputs[0].clone(),
        ExprOp::Permute { order } => order.iter().map(|&axis| inputs[0][axis]).collect(),
        ExprOp::Slice { axis: changed, .. } | ExprOp::Concat { axis: changed, .. } => {
            let degree = |axis: usize| match inputs[0][axis] {
                _ if axis == *changed => 1,
                first if inputs.iter().all(|own| own[axis] == first) => first,
                _ => MIXED,
            };
            axes.map(degree).collect()
        }
        ExprOp::Reshape => {
            let span = |shape: &[usize], axis: usize| {
                (shape[..axis].iter().product::<usize>(), shape[axis])
            };
            let old = &expr.inputs[0].shape;
            let same = |axis| (0..old.len()).find(|&of| span(old, of) == span(&expr.shape, axis));
            axes.map(|axis| same(axis).map_or(1, |of| inputs[0][of])).collect()
        }
    };
    known.insert(expr.id(), found.clone());
    found
}
