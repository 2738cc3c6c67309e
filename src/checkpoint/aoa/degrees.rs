//! Follows a fused axis to the stored tensors, to learn into how many shards it is cut.

use smallvec::{SmallVec, smallvec};

use super::degree_range::DegreeRange;
use super::run::Run;
use super::tensors::Side;

type Axes = SmallVec<[DegreeRange; 3]>;

fn add_stored(axes: &mut Axes, degrees: &[usize]) {
    for (axis, &degree) in axes.iter_mut().zip(degrees) {
        axis.add(DegreeRange::of_stored(degree), true);
    }
}

/// The reach of each of the run's fused tensors.
pub(super) fn find(run: &Run<'_>) -> Vec<DegreeRange> {
    if run.fused.axes.is_empty() {
        return Vec::new();
    }
    let graph = &run.graph;
    let ids = 0..run.graph.values.len();
    let blank = |id| -> Axes { smallvec![DegreeRange::NOTHING; graph.shape(id).len()] };
    let mut backward: Vec<_> = ids.clone().map(blank).collect();
    let mut forward = backward.clone();

    let source = &run.tensors.source;
    for (id, axes) in backward.iter_mut().enumerate().take(source.names.len()) {
        source.shape_sources(id).for_each(|tensor| add_stored(axes, &tensor.degrees));
    }
    if let Some(destination) = &run.tensors.destination {
        for (parameter, name) in destination.names.iter().enumerate() {
            let Some(binding) = run.bound.get(*name) else { continue };
            let axes = &mut forward[binding.value];
            destination
                .shape_sources(parameter)
                .for_each(|tensor| add_stored(axes, &tensor.degrees));
        }
    }
    let edges = |id: usize| {
        let inputs = &graph.values[id].inputs;
        let with_inputs = move |link: super::graph::Link| {
            inputs.iter().map(move |&from| ((id, link.output), (from, link.input), link.intact))
        };
        graph.links(id).into_iter().flat_map(with_inputs)
    };
    for (output, input, intact) in ids.clone().flat_map(edges) {
        let reach = backward[input.0][input.1];
        backward[output.0][output.1].add(reach, intact);
    }
    for (output, input, intact) in ids.rev().flat_map(edges) {
        let reach = forward[output.0][output.1];
        forward[input.0][input.1].add(reach, intact);
    }
    let reach = |&(side, id, axis): &(Side, usize, usize)| match side {
        Side::Source => backward[id][axis],
        Side::Destination => forward[id][axis],
    };
    run.fused.axes.iter().map(reach).collect()
}
