//! Decides where each parameter goes.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use super::assignment::{AssignedTensor, Assignment, Cut, ParamPlacement};
use super::conventions::{Conventions, Experts, Stage, TpCut, Traits, weight_of_bias};
use super::params::{Param, Params, TensorRole};
use super::settings::Layout;
use super::spec::TensorSpec;
use super::summary::Summary;
use crate::error::mismatch;
use crate::shard::Sharding;
use crate::shard::partition::ParamSplit;
use crate::shard::placement::fused_parts;
use crate::shard::rect::{Dims, gcd};
use crate::{Error, Result};

fn about(key: &str) -> impl Fn(Error) -> Error {
    move |error| error.about(format_args!("{key:?}"))
}

impl Layout {
    /// Decides which rank holds what. Every rank must pass all of the model's tensors, in the same
    /// order: the layers and experts are counted from them, and optimizer sharding takes the
    /// parameters in that order.
    ///
    /// Tensors that do not fit the layout, such as FP8 codes that would be cut inside a block, give
    /// an [`ErrorKind::Mismatch`](crate::ErrorKind::Mismatch).
    pub fn assign(&self, tensors: &[TensorSpec]) -> Result<Assignment> {
        assign(self, tensors)
    }
}

fn assign(layout: &Layout, tensors: &[TensorSpec]) -> Result<Assignment> {
    let params = Params::of(tensors)?;
    let parameters = params.all.iter().map(|param| (param.key, param.shape()));
    let conventions = Conventions::of(parameters, layout.transposed);
    let mut summary = Summary::new(layout, conventions.transposed);
    let mut traits = Vec::with_capacity(params.all.len());
    let mut experts_among = HashMap::new();
    let mut rule_used = vec![false; layout.rules.len()];
    for param in &params.all {
        let mut own = conventions.traits(param.key, param.shape());
        if let Stage::OfLayer(layer) = own.stage {
            summary.layers = summary.layers.max(layer.saturating_add(1));
        }
        if let Some(&axis) = layout.interleaved.get(param.key) {
            own.cut = Some(TpCut { axis, parts: &[1], unit: 1 });
        }
        if let Some(rule) = layout.rules.iter().position(|rule| rule.matches(param.key)) {
            layout.rules[rule].apply(param.key, &mut own).map_err(about(param.key))?;
            rule_used[rule] = true;
        }
        if let Experts::One { number, among } = own.experts {
            let experts = experts_among.entry(among).or_insert(0);
            *experts = number.saturating_add(1).max(*experts);
        }
        traits.push(own);
    }
    for (rule, _) in layout.rules.iter().zip(rule_used).filter(|(_, used)| !used) {
        rule.check_unused()?;
    }
    let stage_ends = stage_ends(layout, summary.layers);
    let placer = Placer { layout, params: &params, traits: &traits, experts_among, stage_ends };
    let place = |(param, traits): (&Param, &Traits)| {
        let place = placer.place(param, traits).map_err(about(param.key))?;
        summary.parameter(traits.experts, placer.count_experts(param, traits), &place);
        Ok(place)
    };
    let mut places = params.all.iter().zip(&traits).map(place).collect::<Result<Vec<_>>>()?;
    placer.shard_optimizer_state(&mut places)?;

    let assign_tensor = |(tensor, &(param, role)): (&TensorSpec, &(usize, TensorRole))| {
        let cut = places[param].cut.as_ref();
        let step = match (role, params.all[param].like) {
            (TensorRole::Parameter | TensorRole::State, _) => Some(1),
            (TensorRole::Scales, Some(codes)) => scale_step(codes, tensor, cut)?,
            _ => None,
        };
        summary.tensor(role, cut.is_some() && step.is_none());
        Ok(AssignedTensor { param, role, shape: Dims::from_slice(&tensor.shape), step })
    };
    let assigned = tensors.iter().zip(&params.roles).map(assign_tensor).collect::<Result<_>>()?;
    let stage_ranks = layout.tp * layout.dp;
    let flat = matches!(layout.sharding, Sharding::V2(_));
    Ok(Assignment { stage_ranks, flat, places, tensors: assigned, notes: summary.notes() })
}

/// For each stage, the first layer after it.
fn stage_ends(layout: &Layout, layers: usize) -> Vec<usize> {
    let even = |stage| layers / layout.pp + usize::from(stage < layers % layout.pp);
    let mut end = 0usize;
    let next = |stage| {
        end = end.saturating_add(layout.layers.as_ref().map_or(even(stage), |given| given[stage]));
        end
    };
    (0..layout.pp).map(next).collect()
}

struct Placer<'a> {
    layout: &'a Layout,
    params: &'a Params<'a>,
    traits: &'a [Traits<'a>],
    experts_among: HashMap<&'a str, usize>,
    stage_ends: Vec<usize>,
}

impl Placer<'_> {
    fn is_expert_parallel(&self, traits: &Traits) -> bool {
        self.layout.ep > 1 && !matches!(traits.experts, Experts::None)
    }

    /// How many experts the parameter's layer has.
    fn count_experts(&self, param: &Param, traits: &Traits) -> usize {
        match traits.experts {
            Experts::None => 0,
            Experts::Stacked { axis } => param.shape().get(axis).copied().unwrap_or(0),
            Experts::Joined { count } => count,
            Experts::One { among, .. } => self.experts_among[among],
        }
    }

    fn place(&self, param: &Param, traits: &Traits) -> Result<ParamPlacement> {
        let Layout { tp, ep, ref table, .. } = *self.layout;
        let shape = param.shape();
        let experts = self.count_experts(param, traits);
        let width = if self.is_expert_parallel(traits) { ep } else { tp };
        let stages = self.stages(traits.stage)?;
        let mut place =
            ParamPlacement { stages, width, columns: 0..width, cut: None, splits: Vec::new() };
        let unlike =
            |listed| mismatch(format!("it needs {experts} experts, and the table has {listed}"));
        let cut = match (traits.experts, table) {
            (Experts::One { number, .. }, _) if ep > 1 => {
                let column = match table {
                    Some(map) => *map.table().get(number).ok_or_else(|| unlike(map.experts()))?,
                    None => number / experts.div_ceil(ep),
                };
                return Ok(ParamPlacement { columns: column..column + 1, ..place });
            }
            _ if param.like.is_none() || shape.contains(&0) => return Ok(place),
            (Experts::Stacked { .. } | Experts::Joined { .. }, Some(map))
                if ep > 1 && map.experts() != experts =>
            {
                return Err(unlike(map.experts()));
            }
            (Experts::Stacked { axis }, Some(map)) if ep > 1 => {
                Cut::Table { axis, map: map.clone(), unit: 1 }
            }
            (Experts::Joined { count }, Some(map)) if ep > 1 => {
                Cut::Table { axis: 0, map: map.clone(), unit: shape[0] / count }
            }
            (Experts::Joined { count }, None) if ep > 1 => {
                even(shape, TpCut { axis: 0, parts: &[1], unit: shape[0] / count })?
            }
            (Experts::Stacked { axis }, None) if ep > 1 => {
                even(shape, TpCut { axis, parts: &[1], unit: 1 })?
            }
            _ => match traits.cut {
                Some(cut) if tp > 1 => even(shape, self.in_whole_blocks(param, cut))?,
                _ => return Ok(place),
            },
        };
        if let Cut::Even { parts, unit, .. } = &cut {
            let longest = parts.iter().map(|part| part.len().div_ceil(*unit)).max();
            place.columns.end = width.min(longest.unwrap_or(0));
        }
        param.like.map_or(Ok(()), |like| check_blocks(like, &cut, &place))?;
        Ok(ParamPlacement { cut: Some(cut), ..place })
    }

    fn stages(&self, stage: Stage) -> Result<Range<usize>> {
        let stages = self.layout.pp;
        let stage = match stage {
            Stage::All => return Ok(0..stages),
            Stage::First => 0,
            Stage::Last => stages - 1,
            Stage::Given(stage) => stage,
            Stage::OfLayer(layer) => self.stage_ends.partition_point(|&end| end <= layer),
        };
        if stage == stages {
            let layers = self.stage_ends[stages - 1];
            return Err(mismatch(format!("its layer is past the {layers} that the stages have")));
        }
        Ok(stage..stage + 1)
    }

    /// Widens the unit of a cut of FP8 codes, and of their bias, which must keep the same outputs.
    fn in_whole_blocks<'c>(&self, param: &Param, cut: TpCut<'c>) -> TpCut<'c> {
        if !self.layout.whole_blocks {
            return cut;
        }
        let weight = weight_of_bias(param.key).and_then(|key| self.params.by_key.get(&*key));
        let (codes, along) = match weight {
            Some(&weight) => (self.params.all[weight].like, self.traits[weight].cut),
            None => (param.like, Some(cut)),
        };
        let along = codes.zip(along).filter(|(codes, along)| along.axis < codes.shape.len());
        let block = along.map_or(1, |(codes, along)| codes.block_along(along.axis));
        TpCut { unit: (cut.unit / gcd(cut.unit, block)).saturating_mul(block), ..cut }
    }

    /// Partitions the optimizer state within each column of each stage, dense and expert apart.
    fn shard_optimizer_state(&self, places: &mut [ParamPlacement]) -> Result<()> {
        let Layout { tp, dp, sharding, .. } = *self.layout;
        let mut groups = BTreeMap::<_, Vec<usize>>::new();
        for (index, (param, place)) in self.params.all.iter().zip(&mut *places).enumerate() {
            let rows = tp * dp / place.width;
            if param.has_state && rows > 1 && sharding != Sharding::None {
                place.splits = vec![ParamSplit::default(); place.columns.len()];
                let grid = (
                    place.stages.start,
                    place.stages.end,
                    self.is_expert_parallel(&self.traits[index]),
                );
                for column in place.columns.clone() {
                    groups.entry((grid, rows, column)).or_default().push(index);
                }
            }
        }
        for ((_, rows, column), group) in groups {
            let local = |&index: &usize| {
                let like = self.params.all[index].like?;
                Some((local_len(&like.shape, &places[index], column), like.dtype))
            };
            let sizes = group.iter().filter_map(local);
            let partition = match sharding {
                Sharding::V1(v1) => {
                    v1.partition(&Vec::from_iter(sizes.map(|(len, _)| len)), rows)?
                }
                Sharding::V2(v2) => v2.partition(&Vec::from_iter(sizes), rows)?,
                Sharding::None => continue,
            };
            for (index, split) in group.into_iter().zip(partition.splits) {
                let place = &mut places[index];
                place.splits[column - place.columns.start] = split;
            }
        }
        Ok(())
    }
}

fn even(shape: &[usize], TpCut { axis, parts, unit }: TpCut) -> Result<Cut> {
    let len = shape.get(axis);
    let len =
        len.ok_or_else(|| mismatch(format!("its shape {shape:?} has no axis {axis} to cut")))?;
    let parts = fused_parts(*len, parts).map_err(mismatch)?;
    Ok(Cut::Even { axis, parts, unit })
}

fn local_len(shape: &[usize], place: &ParamPlacement, column: usize) -> usize {
    let len: usize = shape.iter().product();
    place.cut.as_ref().map_or(len, |cut| {
        let held: usize = cut.ranges(column, place.width).iter().map(Range::len).sum();
        len / shape[cut.axis()] * held
    })
}

fn check_blocks(codes: &TensorSpec, cut: &Cut, place: &ParamPlacement) -> Result<()> {
    let axis = cut.axis();
    let shape = &codes.shape;
    let Some([rows, cols]) = codes.block else { return Ok(()) };
    let step @ 2.. = codes.block_along(axis) else { return Ok(()) };
    // The ranges tile the axis, so every cut is the start of one.
    let ranges = place.columns.clone().flat_map(|column| cut.ranges(column, place.width));
    let Some(at) = ranges.map(|range| range.start).find(|at| !at.is_multiple_of(step)) else {
        return Ok(());
    };
    let can_round = matches!(cut, Cut::Even { parts, .. }
        if parts.iter().all(|part| part.start.is_multiple_of(step)));
    let advice = if can_round { "set whole_blocks, or " } else { "" };
    Err(mismatch(format!(
        "axis {axis} of its shape {shape:?} would be cut at {at}, inside a block of {rows}x{cols} \
         that has one scale: {advice}keep it whole by a rule"
    )))
}

/// How many codes on the cut axis share a scale, if that is known.
fn scale_step(codes: &TensorSpec, scales: &TensorSpec, cut: Option<&Cut>) -> Result<Option<usize>> {
    let axes = 0..codes.shape.len();
    let Some([rows, cols]) = codes.block else {
        // Whatever the blocks are, there is one for each row if the lengths agree.
        let agree = |axis: &usize| scales.shape.get(*axis) == codes.shape.get(*axis);
        let is_plain = |axis: &usize| *axis == 0 || scales.shape.len() == axes.len();
        return Ok(cut.map(Cut::axis).filter(is_plain).filter(agree).map(|_| 1));
    };
    let wanted =
        Vec::from_iter(axes.map(|axis| codes.shape[axis].div_ceil(codes.block_along(axis))));
    if scales.shape != wanted {
        return Err(mismatch(format!(
            "{:?} has shape {:?}, but codes of shape {:?} in blocks of {rows}x{cols} need {wanted:?}",
            scales.key, scales.shape, codes.shape
        )));
    }
    Ok(cut.map(|cut| codes.block_along(cut.axis())))
}
