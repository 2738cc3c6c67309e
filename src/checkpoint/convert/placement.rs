//! Which rank writes which box of each tensor. A layout places a quantised weight as one tensor,
//! and its parts go where the elements that need them go.

use std::collections::HashMap;

use super::converted::ConvertedTensor;
use crate::Result;
use crate::checkpoint::formats::native::SavedTensor;
use crate::checkpoint::quant::{Membership, Role};
use crate::error::ensure;
use crate::shard::metadata::{ShardId, Tiling};
use crate::shard::rect::Rect;
use crate::shard::{Assignment, Layout, TensorSpec};

/// A conversion keeps at least 16 bytes for each piece of each rank, replicas included.
const MAX_HOLDINGS: usize = 1 << 30;

/// The key of the tensor that a layout places for this one.
fn placed_key(output: &ConvertedTensor) -> &str {
    match &output.member {
        Some(Membership::Part { weight, .. }) => weight,
        Some(Membership::Unknown(unknown)) => &unknown.keys[0],
        None => &output.key,
    }
}

/// What a layout is told of this tensor, unless it follows another.
fn spec(output: &ConvertedTensor) -> Option<TensorSpec> {
    let ConvertedTensor { key, expr, .. } = output;
    match &output.member {
        Some(Membership::Part { weight, description, role: Role::Codes }) => {
            let shape = description.turned(&description.shape).to_vec();
            Some(TensorSpec::new(&**weight, expr.dtype, shape).with_block(description.unit()))
        }
        Some(Membership::Part { .. }) => None,
        _ => (placed_key(output) == key)
            .then(|| TensorSpec::new(key, expr.dtype, expr.shape.to_vec())),
    }
}

/// The box of a tensor that goes with a box of the one that is placed for it, which has this
/// `shape`.
fn box_for(output: &ConvertedTensor, shape: &[usize], rect: Rect) -> Result<Rect> {
    let own = &output.expr.shape;
    match &output.member {
        None => Ok(rect),
        Some(Membership::Part { description, role, .. }) => {
            Ok(description.stored_cells(*role, own, &rect))
        }
        Some(Membership::Unknown(_)) if rect.shape[..] == *shape => Ok(Rect::whole(own)),
        Some(Membership::Unknown(unknown)) => {
            // Whatever the layout, the members of a stack are apart.
            let is_of_stack =
                shape.len() >= 3 && rect.shape[1..] == shape[1..] && own.first() == shape.first();
            ensure!(
                is_of_stack,
                "{}, so it cannot be cut: keep it whole by a rule of the layout",
                unknown.about()
            );
            Ok(Rect::whole(own).with_range(0, rect.range(0)))
        }
    }
}

/// The tensors of a layout, and where it puts them.
struct PlacedTensors {
    specs: Vec<TensorSpec>,
    assignment: Assignment,
    places: HashMap<String, usize>,
}

impl PlacedTensors {
    fn new(layout: &Layout, outputs: &[ConvertedTensor]) -> Result<Self> {
        let specs = Vec::from_iter(outputs.iter().filter_map(spec));
        let assignment = layout.assign(&specs)?;
        let holdings = assignment.holdings();
        ensure!(
            holdings <= MAX_HOLDINGS,
            "the layout's ranks would hold {holdings} pieces in all, and the limit is {MAX_HOLDINGS}"
        );
        let places = specs.iter().map(|spec| spec.key().to_owned()).zip(0..).collect();
        Ok(Self { specs, assignment, places })
    }

    /// Each box of a tensor with each of its holders, sorted.
    fn shards(&self, output: &ConvertedTensor, shard: usize) -> Result<Vec<(Rect, ShardId)>> {
        let place = self.places[placed_key(output)];
        let mut shards = Vec::new();
        for (share, ranks) in self.assignment.holders(place) {
            for (rect, _) in share.boxes(share.elements()) {
                let rect = box_for(output, self.specs[place].shape(), rect)?;
                shards.extend(ranks.iter().map(|&rank| (rect.clone(), ShardId { rank, shard })));
            }
        }
        shards.retain(|(rect, _)| !rect.is_empty());
        shards.sort_unstable();
        shards.dedup();
        Ok(shards)
    }
}

/// The tensors as they are saved, and the number of ranks.
pub(super) fn lay_out(
    outputs: &[ConvertedTensor],
    layout: Option<&Layout>,
    notes: &mut Vec<String>,
) -> Result<(Vec<SavedTensor>, usize)> {
    let placed = layout.map(|layout| PlacedTensors::new(layout, outputs)).transpose()?;
    if let Some(PlacedTensors { specs, assignment, .. }) = &placed {
        notes.extend_from_slice(assignment.notes());
        let followers = outputs.len() - specs.len();
        notes.extend((followers > 0).then(|| {
            format!("placed {followers} tensors of scales and the like with their codes")
        }));
    }
    let contents = |(shard, output): (usize, &ConvertedTensor)| {
        let ConvertedTensor { key, expr, degrees, .. } = output;
        let whole = Rect::whole(&expr.shape);
        let shards = match &placed {
            _ if whole.is_empty() => Vec::new(),
            Some(placed) => placed.shards(output, shard)?,
            None => vec![(whole, ShardId { rank: 0, shard })],
        };
        Ok(SavedTensor {
            key: key.clone(),
            dtype: expr.dtype,
            shape: expr.shape.clone(),
            degrees: degrees.clone(),
            block: output.block(),
            tiling: Tiling::new(shards.into_iter(), &expr.shape)?,
        })
    };
    let contents = outputs.iter().enumerate().map(contents).collect::<Result<_>>()?;
    Ok((contents, layout.map_or(1, Layout::ranks)))
}
