//! The layouts in which attention and feed-forward weights are fused.

use super::degree_range::DegreeRange;
use super::fault::{Checked, require};
use super::graph::{Graph, ValueId};
use super::tensors::Side;

#[derive(Clone, Copy, Debug)]
pub(super) struct Heads {
    query: usize,
    key_value: usize,
}

impl Heads {
    pub fn new(query: usize, key_value: usize) -> Checked<Self> {
        require!(
            query > 0 && query.is_multiple_of(key_value) && query.checked_mul(3).is_some(),
            Attribute,
            "{query} query heads cannot be shared out among {key_value} key/value heads"
        );
        Ok(Self { query, key_value })
    }
}

/// Each part is cut into equal pieces, and the pieces alternate.
#[derive(Clone, Copy, Debug)]
pub(super) enum FusedLayout {
    /// A piece for each key/value head.
    QkvByGroup(Heads),
    /// A piece for each rank.
    QkvByRank(Heads),
    /// A piece of gate and one of up for each rank.
    Ffn,
}

/// The fused axes of a run whose layout depends on a degree.
pub(super) struct FusedAxes {
    /// Each with its value, in the order in which the run met them.
    pub axes: Vec<(Side, ValueId, usize)>,
    /// What an earlier run found for each.
    degrees: Vec<DegreeRange>,
}

impl FusedAxes {
    pub fn new(degrees: Vec<DegreeRange>) -> Self {
        Self { axes: Vec::new(), degrees }
    }

    /// Of the axis that is added next.
    fn next_degree(&self) -> DegreeRange {
        self.degrees.get(self.axes.len()).copied().unwrap_or(DegreeRange::NOTHING)
    }
}

impl FusedLayout {
    /// Whether the longer side may have this many operands, and the rule.
    pub fn takes(self, count: usize) -> (bool, &'static str) {
        match self {
            Self::QkvByGroup(_) => (count == 3, "`fused_qkv` goes between three tensors and one"),
            Self::QkvByRank(_) => (
                count == 3 || count == 1,
                "`fused_qkv_old` goes between one tensor and three or one",
            ),
            Self::Ffn => (count <= 2, "`fused_ffn` goes between one tensor and two or one"),
        }
    }

    /// Of the lengths of the parts.
    fn ratio(self) -> Vec<usize> {
        match self {
            Self::QkvByGroup(heads) | Self::QkvByRank(heads) => {
                vec![heads.query, heads.key_value, heads.key_value]
            }
            Self::Ffn => vec![1, 1],
        }
    }

    pub fn apply(
        self,
        graph: &mut Graph,
        seen: &mut FusedAxes,
        inputs: &[ValueId],
        outputs: usize,
        axis: usize,
    ) -> Checked<Vec<ValueId>> {
        let parts = match *inputs {
            [fused] => self.unfuse(graph, seen, fused, axis)?,
            _ => inputs.to_vec(),
        };
        Ok(if outputs == 1 { vec![self.fuse(graph, seen, &parts, axis)?] } else { parts })
    }

    /// Into how many pieces a part is cut. `len` is that of the last part.
    fn pieces(self, seen: &FusedAxes, side: Side, len: usize) -> Checked<usize> {
        let (count, what) = match self {
            Self::QkvByGroup(heads) => return Ok(heads.key_value),
            Self::QkvByRank(heads) => (heads.key_value, "key/value heads"),
            Self::Ffn => (len, "elements of gate and of up"),
        };
        let degree = seen.next_degree().degree(side)?;
        require!(
            count.is_multiple_of(degree),
            Shape,
            "the {side} has {degree} shards on the fused axis, which does not divide the {count} {what}"
        );
        Ok(degree)
    }

    fn mark(self, seen: &mut FusedAxes, side: Side, fused: ValueId, axis: usize) {
        if !matches!(self, Self::QkvByGroup(_)) {
            seen.axes.push((side, fused, axis));
        }
    }

    fn fuse(
        self,
        graph: &mut Graph,
        seen: &mut FusedAxes,
        parts: &[ValueId],
        axis: usize,
    ) -> Checked<ValueId> {
        let ratio = self.ratio();
        let lens: Vec<_> = parts.iter().map(|&p| graph.len(p, axis)).collect::<Checked<_>>()?;
        let any_width = matches!(self, Self::QkvByGroup(_));
        let fits = |(&len, &share): (&usize, &usize)| {
            len.is_multiple_of(share) && (any_width || len / share == lens[0] / ratio[0])
        };
        let relation = if any_width { "multiples of" } else { "in the ratio" };
        require!(
            lens.iter().zip(&ratio).all(fits),
            Shape,
            "the lengths {lens:?} on axis {axis} are not {relation} {ratio:?}"
        );
        let count = self.pieces(seen, Side::Destination, lens[lens.len() - 1])?;
        let cut = parts.iter().map(|&part| graph.split(part, axis, count));
        let cut = cut.collect::<Checked<Vec<_>>>()?;
        let alternating = (0..count).flat_map(|piece| cut.iter().map(move |part| part[piece]));
        let fused = graph.concat(&alternating.collect::<Vec<_>>(), axis)?;
        self.mark(seen, Side::Destination, fused, axis);
        Ok(fused)
    }

    fn unfuse(
        self,
        graph: &mut Graph,
        seen: &mut FusedAxes,
        fused: ValueId,
        axis: usize,
    ) -> Checked<Vec<ValueId>> {
        let ratio = self.ratio();
        let len = graph.len(fused, axis)?;
        let shares = ratio.iter().sum();
        require!(
            len.is_multiple_of(shares),
            Shape,
            "the length {len} of axis {axis} cannot be cut in the ratio {ratio:?}"
        );
        let count = self.pieces(seen, Side::Source, len / shares)?;
        self.mark(seen, Side::Source, fused, axis);
        let mut parts = Vec::new();
        let mut offset = 0;
        for share in ratio {
            let width = len / shares * share / count;
            let starts = (0..count).map(|piece| piece * (len / count) + offset);
            let pieces = starts.map(|start| graph.slice(fused, axis, start, width));
            let pieces = pieces.collect::<Checked<Vec<_>>>()?;
            parts.push(graph.concat(&pieces, axis)?);
            offset += width;
        }
        Ok(parts)
    }
}
