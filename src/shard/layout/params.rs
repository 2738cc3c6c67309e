//! Gathers each parameter with the tensors that follow it.

use std::collections::{HashMap, HashSet};

use super::spec::TensorSpec;
use crate::Result;
use crate::error::ensure;
use crate::shard::names::SCALE_SUFFIX;
use crate::shard::rect::checked_bytes;
use crate::shard::state_keys::state_keys;

/// A parameter, which need not be among the tensors itself.
pub(super) struct Param<'a> {
    pub key: &'a str,
    /// The parameter, or else some state of its shape. Counters alone have none.
    pub like: Option<&'a TensorSpec>,
    pub has_state: bool,
}

impl Param<'_> {
    pub fn shape(&self) -> &[usize] {
        self.like.map_or(&[], |like| &like.shape)
    }
}

/// What a tensor is to its parameter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum TensorRole {
    Parameter,
    Scales,
    /// An element for each of the parameter's.
    State,
    /// Each holder of any of the state has a whole copy.
    Counter,
}

/// The parameters, in order, and each tensor's parameter and role.
pub(super) struct Params<'a> {
    pub all: Vec<Param<'a>>,
    pub roles: Vec<(usize, TensorRole)>,
    pub by_key: HashMap<&'a str, usize>,
}

impl<'a> Params<'a> {
    pub fn of(tensors: &'a [TensorSpec]) -> Result<Self> {
        let mut keys = HashSet::with_capacity(tensors.len());
        for tensor in tensors {
            ensure!(keys.insert(tensor.key()), "{:?} is among the tensors twice", tensor.key);
            check(tensor).map_err(|error| error.about(format_args!("{:?}", tensor.key)))?;
        }
        let states =
            state_keys(&Vec::from_iter(tensors.iter().map(TensorSpec::key)), &[], |_| false);
        let roles = vec![(0, TensorRole::Parameter); tensors.len()];
        let mut params = Self { all: Vec::new(), roles, by_key: HashMap::new() };
        let codes_of = |key: &'a str| {
            let codes = key.strip_suffix(SCALE_SUFFIX)?;
            (keys.contains(codes) && !codes.ends_with(SCALE_SUFFIX)).then_some(codes)
        };
        let mut scales = Vec::new();
        for (at, tensor) in tensors.iter().enumerate().filter(|&(at, _)| states[at].is_none()) {
            match codes_of(&tensor.key) {
                Some(codes) => scales.push((at, codes)),
                None => params.add_parameter(at, tensor),
            }
        }
        for (at, codes) in scales {
            match params.by_key.get(codes) {
                Some(&param) => params.roles[at] = (param, TensorRole::Scales),
                None => params.add_parameter(at, &tensors[at]),
            }
        }
        let mut states = Vec::from_iter((0..).zip(states).filter_map(|(at, s)| Some((at, s?))));
        // Counters come last, since only other state can stand in for a missing parameter.
        states.sort_by_key(|(_, state)| state.affixes.is_counter());
        let mut orphans = HashMap::new();
        for (at, state) in states {
            let tensor: &TensorSpec = &tensors[at];
            let like = Some(tensor).filter(|_| !state.affixes.is_counter());
            let stem = &tensor.key[..tensor.key.len() - state.affixes.suffix.len()];
            let index = match state.parameter.and_then(|key| params.by_key.get(key)) {
                Some(&index) => index,
                None => *orphans.entry(state.name).or_insert_with(|| params.add(stem, like)),
            };
            let param = &mut params.all[index];
            let fits = like.is_some_and(|like| like.shape == param.shape());
            param.has_state |= param.like.is_some();
            params.roles[at] = (index, if fits { TensorRole::State } else { TensorRole::Counter });
        }
        Ok(params)
    }

    fn add_parameter(&mut self, at: usize, tensor: &'a TensorSpec) {
        self.roles[at].0 = self.add(&tensor.key, Some(tensor));
        self.by_key.insert(&tensor.key, self.roles[at].0);
    }

    fn add(&mut self, key: &'a str, like: Option<&'a TensorSpec>) -> usize {
        self.all.push(Param { key, like, has_state: false });
        self.all.len() - 1
    }
}

fn check(tensor: &TensorSpec) -> Result<()> {
    let TensorSpec { shape, dtype, block, .. } = tensor;
    checked_bytes(shape, *dtype)?;
    if let Some(block) = block {
        let fits = shape.len() >= 2 && !block.contains(&0);
        ensure!(fits, "a tensor of shape {shape:?} cannot have blocks of {block:?}");
    }
    Ok(())
}
