//! Which parameters of the source supply a value's elements.

use std::collections::HashSet;

use super::fault::Checked;
use super::graph::{Graph, Op, ValueId};
use super::limits::Budget;
use crate::shard::rect::{Rect, locate, row_major};

/// The parameter that supplies the first element comes first. Behind a reshape, the others may
/// include some that supply only neighbouring elements.
pub(super) fn origins(graph: &Graph, id: ValueId, budget: &Budget) -> Checked<Vec<ValueId>> {
    let shape = graph.shape(id);
    if shape.contains(&0) {
        let first_input = |&id: &ValueId| graph.values[id].inputs.first().copied();
        let chain: Vec<_> = std::iter::successors(Some(id), first_input).collect();
        budget.spend(chain.len())?;
        return Ok(chain[chain.len() - 1..].to_vec());
    }
    let first_element = shape.iter().map(|_| 0..1).collect();
    let mut pending = vec![(id, Rect::whole(shape)), (id, first_element)];
    let mut found = Vec::new();
    let mut seen = HashSet::new();
    while let Some((id, mut rect)) = pending.pop() {
        let op = &graph.values[id].op;
        let inputs = &graph.values[id].inputs;
        let before = pending.len();
        match *op {
            Op::Source => found.extend(seen.insert(id).then_some(id)),
            Op::Unknown => {
                let filled = inputs.iter().rev().filter(|&&id| !graph.shape(id).contains(&0));
                pending.extend(filled.map(|&id| (id, Rect::whole(graph.shape(id)))));
            }
            Op::Cast(_) => pending.push((inputs[0], rect)),
            Op::Slice { axis, start } => {
                rect.offset[axis] += start;
                pending.push((inputs[0], rect));
            }
            Op::Permute(ref order) => {
                let mut restored = rect.clone();
                for (from, &to) in order.iter().enumerate() {
                    restored = restored.with_range(to, rect.range(from));
                }
                pending.push((inputs[0], restored));
            }
            Op::Reshape => pending.push((inputs[0], before_reshape(graph, id, &rect))),
            Op::Concat { axis, ref ends } => {
                let range = rect.range(axis);
                let from = ends.partition_point(|&end| end <= range.start);
                let to = ends.partition_point(|&end| end < range.end);
                budget.spend(to - from)?;
                for part in (from..=to).rev() {
                    let len = graph.shape(inputs[part])[axis];
                    if len > 0 {
                        let start = ends[part] - len;
                        let inside = range.start.saturating_sub(start)..len.min(range.end - start);
                        pending.push((inputs[part], rect.with_range(axis, inside)));
                    }
                }
            }
        }
        budget.spend(if matches!(op, Op::Unknown) { pending.len() - before } else { 1 })?;
    }
    Ok(found)
}

/// A box of the input that holds this box of the reshaped value, which is not empty.
fn before_reshape(graph: &Graph, id: ValueId, rect: &Rect) -> Rect {
    let input = Rect::whole(graph.shape(graph.values[id].inputs[0]));
    let strides = row_major(graph.shape(id), 1);
    let in_input = |element| input.coordinates(locate(&rect.coordinates(element), &strides));
    let first = in_input(0);
    let last = in_input(rect.len() - 1);
    // After the first axis on which the two ends differ, the elements may lie anywhere.
    let common = first.iter().zip(&last).take_while(|(first, last)| first == last).count();
    let along = |axis| if axis <= common { first[axis]..last[axis] + 1 } else { input.range(axis) };
    let mut around: Rect = (0..input.axes()).map(along).collect();
    for link in graph.links(id).iter().filter(|link| link.intact) {
        around = around.with_range(link.input, rect.range(link.output));
    }
    around
}
