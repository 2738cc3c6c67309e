//! Keeps interleaved gate and up weights from a destination that would misread them.

use std::collections::BTreeMap;

use super::converted::ConvertedTensor;
use super::options::ConvertOptions;
use crate::Result;
use crate::checkpoint::interleaved::InterleavingTracker;
use crate::checkpoint::{Checkpoint, Format};

/// The interleaved axis of each output that has one. Only this crate's format remembers it.
pub(super) fn axes(
    source: &Checkpoint,
    outputs: &[ConvertedTensor],
    options: &ConvertOptions,
) -> Result<BTreeMap<String, usize>> {
    let inputs = [source, options.base.as_ref().unwrap_or(source)];
    let mut trackers =
        inputs.map(|input| InterleavingTracker::new(&input.catalog.extras.interleaved));
    let degree = options.layout.as_ref().map_or(1, |layout| layout.tensor_parallel());
    let mut axes = BTreeMap::new();
    for ConvertedTensor { key, expr, from_base, .. } in outputs {
        let interleaving = match trackers[usize::from(*from_base)].interleaving(key, expr) {
            Ok(Some(interleaving)) => interleaving,
            Err(error) if !options.keep_interleaved => return Err(error),
            _ => continue,
        };
        let reader = match options.format {
            Format::Native if degree == 1 || degree == interleaving.shards => None,
            Format::Native => Some(format!("{degree} tensor-parallel ranks")),
            format => Some(format!("a reader of the {format} format, where it is whole,")),
        };
        if let Some(reader) = reader.filter(|_| !options.keep_interleaved) {
            return Err(interleaving.refusal(key, &reader));
        }
        axes.insert(key.clone(), interleaving.axis);
    }
    Ok(axes)
}
