//! Small random models and layouts, and plain loops that say who holds which element.

use fastrand::Rng;
use fused_moe::DType::{self, *};
use fused_moe::shard::{ExpertMap, Layout, Sharding, ShardingV1, ShardingV2, Share, TensorSpec};

use crate::common::Outcome;
use crate::common::property::pick;

pub const DTYPES: [DType; 16] =
    [Bool, U8, I8, U16, I16, U32, I32, U64, I64, F16, BF16, F32, F64, F8E4M3, F8E5M2, F8E8M0];
const BLOCK: [usize; 2] = [2, 3];

/// The row-major positions of the elements with these indices on each axis.
pub fn positions(shape: &[usize], indices: &[Vec<usize>]) -> Vec<usize> {
    shape.iter().zip(indices).fold(vec![0], |outer, (len, indices)| {
        outer.iter().flat_map(|at| indices.iter().map(move |index| at * len + index)).collect()
    })
}

/// Where each element of a share's local tensor is in the whole one.
pub fn elements(share: &Share) -> Vec<usize> {
    let shape = share.global_shape();
    let indices = |axis| share.ranges(axis).iter().cloned().flatten().collect();
    let all = positions(shape, &Vec::from_iter((0..shape.len()).map(indices)));
    all[share.flat_range().unwrap_or(0..all.len())].to_vec()
}

pub fn v1_owners(sizes: &[usize], ranks: usize, sort: bool) -> Vec<usize> {
    let mut order = Vec::from_iter(0..sizes.len());
    order.sort_by_key(|&at| if sort { usize::MAX - sizes[at] } else { 0 });
    let mut totals = vec![0; ranks];
    let mut owners = vec![0; sizes.len()];
    for at in order {
        owners[at] = (0..ranks).min_by_key(|&rank| totals[rank]).unwrap();
        totals[owners[at]] += sizes[at];
    }
    owners
}

/// The owner of each element of each parameter, found by building the buffers.
pub fn v2_owners(
    parameters: &[(usize, DType)],
    ranks: usize,
    [bucket_bytes, alignment_bytes]: [usize; 2],
) -> Vec<Vec<usize>> {
    let mut owners = vec![Vec::new(); parameters.len()];
    for dtype in DTYPES {
        let mut buckets: Vec<Vec<Option<usize>>> = vec![Vec::new()];
        for (at, &(len, _)) in parameters.iter().enumerate().filter(|(_, own)| own.1 == dtype) {
            let mut padded = vec![Some(at); len];
            while padded.len() % (ranks * (alignment_bytes / dtype.size()).max(1)) != 0 {
                padded.push(None);
            }
            if (buckets.last().unwrap().len() + padded.len()) * dtype.size() > bucket_bytes {
                buckets.push(Vec::new());
            }
            buckets.last_mut().unwrap().extend(padded);
        }
        for bucket in buckets {
            for (position, at) in bucket.iter().enumerate() {
                at.iter().for_each(|&at| owners[at].push(position / (bucket.len() / ranks)));
            }
        }
    }
    owners
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    First,
    Layer(usize),
    Last,
    All,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Dense,
    Stacked,
    Expert(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Role {
    Weight,
    Scales,
    State,
    Counter,
}

#[derive(Clone, Debug)]
struct Parameter {
    name: String,
    dtype: DType,
    shape: Vec<usize>,
    stage: Stage,
    kind: Kind,
    /// The axis that tensor parallelism cuts, and its number of parts.
    cut: Option<(usize, usize)>,
    quantized: bool,
    trained: bool,
}

impl Parameter {
    fn block(&self, axis: usize) -> usize {
        let at = (axis + 2).checked_sub(self.shape.len()).filter(|_| self.quantized);
        at.map_or(1, |at| BLOCK[at])
    }
}

#[derive(Clone, Debug)]
pub struct Model {
    layers: usize,
    experts: usize,
    /// Of the weights and of the optimizer state.
    prefixes: [&'static str; 2],
    suffixes: Vec<(&'static str, Role)>,
    parameters: Vec<Parameter>,
}

impl Model {
    pub fn random(rng: &mut Rng) -> Self {
        let layers = rng.usize(1..4);
        let experts = pick(rng, &[1, 2, 3, 5, 11]);
        let hidden = rng.usize(1..8);
        let inner = BLOCK[0] * rng.usize(1..4);
        let quantize = rng.bool();
        let mut parameters = Vec::new();
        let mut own = rng.fork();
        let mut add = |name: String, shape: &[usize], stage, kind, cut: Option<_>| {
            let quantized = quantize && name.contains("proj") && !name.ends_with("bias");
            let dtype = if quantized { F8E4M3 } else { pick(&mut own, &DTYPES) };
            let shape = shape.to_vec();
            let trained = own.usize(..5) > 0;
            parameters.push(Parameter { name, dtype, shape, stage, kind, cut, quantized, trained });
        };
        let vocabulary = [rng.usize(..12), hidden];
        add("embed_tokens.weight".into(), &vocabulary, Stage::First, Kind::Dense, Some((0, 1)));
        for layer in 0..layers {
            let mut add = |name: &str, shape: &[usize], kind, cut| {
                add(format!("layers.{layer}.{name}"), shape, Stage::Layer(layer), kind, cut)
            };
            add("norm.weight", &[hidden], Kind::Dense, None);
            add("attn.qkv.weight", &[3 * hidden, hidden], Kind::Dense, Some((0, 3)));
            add("attn.o_proj.weight", &[hidden, 7], Kind::Dense, Some((1, 1)));
            add("attn.o_proj.bias", &[hidden], Kind::Dense, None);
            add("mlp.gate.weight", &[experts, hidden], Kind::Dense, None);
            add("mlp.shared_experts.up_proj.weight", &[5, hidden], Kind::Dense, Some((0, 1)));
            let stacked = rng.bool();
            for (name, [rows, cols], (axis, parts)) in [
                ("gate_up_proj", [2 * inner, hidden], (0, 2)),
                ("down_proj", [hidden, inner], (1, 1)),
            ] {
                if stacked {
                    let key = format!("mlp.experts.{name}");
                    let cut = Some((axis + 1, parts));
                    add(&key, &[experts, rows, cols], Kind::Stacked, cut);
                }
                for expert in (0..experts).filter(|_| !stacked) {
                    let key = format!("mlp.experts.{expert}.{name}.weight");
                    add(&key, &[rows, cols], Kind::Expert(expert), Some((axis, parts)));
                }
            }
        }
        add("norm.weight".into(), &[hidden], Stage::Last, Kind::Dense, None);
        add("lm_head.weight".into(), &vocabulary, Stage::Last, Kind::Dense, Some((0, 1)));
        add("logit.temperature".into(), &[], Stage::All, Kind::Dense, None);
        add("rotary.table".into(), &[2, rng.usize(..4), 3], Stage::All, Kind::Dense, None);
        let state = Role::State;
        let counter = Role::Counter;
        let suffixes = match rng.bool() {
            true => vec![(".w_0", state), (".moment1_0", state), (".beta1_pow_acc_0", counter)],
            false => vec![(".exp_avg_sq", state), (".ema_0", state), (".step", counter)],
        };
        let prefixes = pick(rng, &[["", ""], ["", "opt."], ["model.", "optimizer.state."]]);
        Self { layers, experts, prefixes, suffixes, parameters }
    }

    /// The same tensors in another order.
    pub fn shuffled(&self, rng: &mut Rng) -> Self {
        let mut model = self.clone();
        rng.shuffle(&mut model.parameters);
        model
    }

    pub fn tensors(&self) -> Vec<TensorSpec> {
        self.members().into_iter().map(|(tensor, ..)| tensor).collect()
    }

    /// Each tensor, with its parameter.
    fn members(&self) -> Vec<(TensorSpec, usize, Role)> {
        let mut members = Vec::new();
        let [model, optimizer] = self.prefixes;
        for (at, parameter @ Parameter { name, shape, .. }) in self.parameters.iter().enumerate() {
            for &(suffix, role) in self.suffixes.iter().filter(|_| parameter.trained) {
                let counter = if suffix == ".step" { vec![] } else { vec![1] };
                let shape = if role == Role::State { shape.clone() } else { counter };
                let state = TensorSpec::new(format!("{optimizer}{name}{suffix}"), F32, shape);
                members.push((state, at, role));
            }
            let mut weight = TensorSpec::new(format!("{model}{name}"), parameter.dtype, &**shape);
            if parameter.quantized {
                let blocks =
                    (0..shape.len()).map(|axis| shape[axis].div_ceil(parameter.block(axis)));
                let key = format!("{model}{name}_scale_inv");
                members.push((TensorSpec::new(key, F32, Vec::from_iter(blocks)), at, Role::Scales));
                weight = weight.with_block(BLOCK);
            }
            members.push((weight, at, Role::Weight));
        }
        members
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Zero {
    Off,
    V1 { sort: bool },
    V2 { bytes: [usize; 2] },
}

#[derive(Clone, Debug)]
pub struct Degrees {
    pp: usize,
    layers: Option<Vec<usize>>,
    tp: usize,
    dp: usize,
    ep: usize,
    table: Option<Vec<usize>>,
    zero: Zero,
}

impl Degrees {
    pub fn sharded(tp: usize, dp: usize, zero: Zero) -> Self {
        Self { pp: 1, layers: None, tp, dp, ep: tp, table: None, zero }
    }

    pub fn random(rng: &mut Rng, model: &Model, ranks: usize) -> Self {
        let mut divisor =
            |of: usize| pick(rng, &Vec::from_iter((1..=of).filter(|d| of.is_multiple_of(*d))));
        let pp = divisor(ranks).min(divisor(ranks));
        let tp = divisor(ranks / pp);
        let ep = divisor(ranks / pp);
        let mut layers = vec![0; pp];
        (0..model.layers).for_each(|_| layers[rng.usize(..pp)] += 1);
        let table = rng.bool().then(|| (0..model.experts).map(|_| rng.usize(..ep)).collect());
        let bytes = [pick(rng, &[1, 200, 1 << 20]), pick(rng, &[0, 4, 16, 256])];
        let zero = [Zero::Off, Zero::V1 { sort: rng.bool() }, Zero::V2 { bytes }][rng.usize(..3)];
        Self { pp, layers: rng.bool().then_some(layers), tp, dp: ranks / pp / tp, ep, table, zero }
    }

    pub fn layout(&self) -> Outcome<Layout> {
        let builder = Layout::builder().tensor_parallel(self.tp).data_parallel(self.dp);
        let builder = match &self.layers {
            Some(layers) => builder.layers_per_stage(&**layers),
            None => builder.stages(self.pp),
        };
        let builder = match &self.table {
            Some(table) => builder.expert_map(ExpertMap::new(&**table, self.ep)?),
            None => builder.expert_parallel(self.ep),
        };
        let sharding = match self.zero {
            Zero::Off => Sharding::None,
            Zero::V1 { sort } => ShardingV1::default().sort(sort).into(),
            Zero::V2 { bytes: [bucket, alignment] } => {
                ShardingV2::default().bucket_bytes(bucket).alignment_bytes(alignment).into()
            }
        };
        Ok(builder.sharding(sharding).whole_blocks(true).build()?)
    }

    fn is_on(&self, model: &Model, parameter: &Parameter, stage: usize) -> bool {
        let mut even = vec![0; self.pp];
        (0..model.layers).for_each(|layer| even[layer % self.pp] += 1);
        let layers = self.layers.as_ref().unwrap_or(&even);
        let first: usize = layers[..stage].iter().sum();
        match parameter.stage {
            Stage::First => stage == 0,
            Stage::Layer(layer) => (first..first + layers[stage]).contains(&layer),
            Stage::Last => stage == self.pp - 1,
            Stage::All => true,
        }
    }

    fn is_dealt(&self, parameter: &Parameter) -> bool {
        self.ep > 1 && parameter.kind != Kind::Dense
    }

    /// The indices of each axis that a rank holds of a parameter.
    fn indices(
        &self,
        model: &Model,
        parameter: &Parameter,
        rank: usize,
    ) -> Option<Vec<Vec<usize>>> {
        let shape = &parameter.shape;
        let local = rank % (self.tp * self.dp);
        let mut indices: Vec<Vec<usize>> = shape.iter().map(|&len| (0..len).collect()).collect();
        let is_mine = |expert: &usize| {
            let in_blocks = expert / model.experts.div_ceil(self.ep);
            self.table.as_ref().map_or(in_blocks, |table| table[*expert]) == local % self.ep
        };
        match (parameter.kind, parameter.cut) {
            (Kind::Expert(expert), _) if self.ep > 1 => is_mine(&expert).then_some(())?,
            (Kind::Stacked, _) if self.ep > 1 => indices[0].retain(is_mine),
            (_, Some((axis, parts))) if !shape.contains(&0) => {
                let part = shape[axis] / parts;
                let block = parameter.block(axis);
                let run = part.div_ceil(block).div_ceil(self.tp);
                indices[axis].retain(|index| index % part / block / run == local % self.tp);
            }
            _ => {}
        }
        let holds = shape.contains(&0) || indices.iter().all(|indices| !indices.is_empty());
        (holds && self.is_on(model, parameter, rank / (self.tp * self.dp))).then_some(indices)
    }

    /// For each tensor of the model, the elements that a rank holds. Which one of its copies holds
    /// the state of an empty parameter is not told: that is `Err`.
    pub fn expected(&self, model: &Model, rank: usize) -> Vec<Result<Option<Vec<usize>>, ()>> {
        let all = &model.parameters;
        let indices = Vec::from_iter(all.iter().map(|own| self.indices(model, own, rank)));
        let held = |at: usize| Some(positions(&all[at].shape, indices[at].as_ref()?));
        let mut state: Vec<_> = (0..all.len()).map(|at| Ok(held(at))).collect();
        for group in [(false, false), (false, true), (true, false)] {
            let width = if group.0 { self.ep } else { self.tp };
            let ranks = self.tp * self.dp / width;
            let me = rank % (self.tp * self.dp) / width;
            let is_in = |own: &Parameter| {
                own.trained && (self.is_dealt(own), self.pp > 1 && own.stage == Stage::All) == group
            };
            // A table may leave a rank none of a stack. That adds nothing to any total.
            let members = (0..all.len()).filter(|&at| is_in(&all[at]));
            let members = Vec::from_iter(members.filter_map(|at| Some((at, held(at)?))));
            let sizes = Vec::from_iter(members.iter().map(|(at, own)| (own.len(), all[*at].dtype)));
            let owners = match self.zero {
                Zero::Off => continue,
                Zero::V1 { sort } => {
                    let lens = Vec::from_iter(sizes.iter().map(|size| size.0));
                    let owners = v1_owners(&lens, ranks, sort).into_iter().zip(lens);
                    owners.map(|(owner, len)| vec![owner; len]).collect()
                }
                Zero::V2 { bytes } => v2_owners(&sizes, ranks, bytes),
            };
            for ((at, elements), owners) in members.into_iter().zip(owners) {
                let mine = elements.iter().zip(owners).filter(|(_, owner)| *owner == me);
                let mine = Vec::from_iter(mine.map(|(element, _)| *element));
                let mine = Some(mine).filter(|mine| !mine.is_empty());
                state[at] = if elements.is_empty() { Err(()) } else { Ok(mine) };
            }
        }
        let of = |(tensor, at, role): (TensorSpec, usize, Role)| match role {
            Role::Weight => Ok(held(at)),
            Role::State => state[at].clone(),
            Role::Counter => state[at].clone().map(|state| state.map(|_| vec![0])),
            Role::Scales => Ok(indices[at].clone().map(|mut indices| {
                for (axis, indices) in indices.iter_mut().enumerate() {
                    indices.iter_mut().for_each(|index| *index /= all[at].block(axis));
                    indices.dedup();
                }
                positions(tensor.shape(), &indices)
            })),
        };
        model.members().into_iter().map(of).collect()
    }
}
