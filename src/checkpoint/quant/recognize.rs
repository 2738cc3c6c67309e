//! Finds the quantised weights among some tensors, and those that only look so.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Bound;
use std::sync::Arc;

use rayon::prelude::*;

use super::config::Claim;
use super::storage::CODE_SUFFIXES;
use super::{Description, Role, Spec, Specs, Storage};
use crate::DType;
use crate::checkpoint::dtypes::{is_castable, is_fp8};
use crate::checkpoint::expr::Expr;
use crate::checkpoint::formats::model_config::CONFIG;
use crate::checkpoint::plan::fill;
use crate::shard::names::split_state_suffix;
use crate::shard::rect::{Dims, Rect};

/// Tensors that belong together, in a layout that is not known.
#[derive(Debug)]
pub(crate) struct Unknown {
    /// The codes come first.
    pub keys: Vec<String>,
    cause: String,
}

impl Unknown {
    /// The start of an error.
    pub fn about(&self) -> String {
        format!("{:?} is quantised in a layout that is not known ({})", self.keys[0], self.cause)
    }
}

/// What a tensor belongs to.
#[derive(Clone, Debug)]
pub(crate) enum Membership {
    Part { weight: Arc<str>, description: Arc<Description>, role: Role },
    Unknown(Arc<Unknown>),
}

/// All that is quantised among some tensors.
#[derive(Debug, Default)]
pub(crate) struct Quantization {
    /// By their unquantised keys.
    pub weights: BTreeMap<Arc<str>, Arc<Description>>,
    pub unknown: Vec<Arc<Unknown>>,
    pub claim: Arc<Claim>,
    /// By the keys of the tensors.
    pub members: HashMap<String, Membership>,
}

impl Spec<'_> {
    pub fn may_be_codes(self) -> bool {
        use DType::{Bool, C64, F8E8M0, I64, U64};
        let Self { dtype, shape, .. } = self;
        let is_narrow = !is_castable(dtype) && !matches!(dtype, Bool | I64 | U64 | C64 | F8E8M0);
        dtype.bits() < 8 || is_narrow && shape.len() >= 2
    }
}

/// bitsandbytes may store its packed codes as floats, for FSDP. Only their `absmax` tells.
pub(super) const ABSMAX: &str = ".absmax";

fn leaf(key: &str) -> &str {
    key.rsplit('.').next().unwrap_or(key)
}

/// Whether the end of a key is like those that quantisers give to what codes need.
fn is_auxiliary(end: &str) -> bool {
    ["scale", "zero", "g_idx", "absmax", "quant_", "SCB"].iter().any(|word| end.contains(word))
}

/// Whether the end of a key names a scale of activations, which no weight's values depend on.
fn is_of_activations(end: &str) -> bool {
    ["input_", "output_", "activation_"].iter().any(|word| end.contains(word))
        || ["q_scale", "k_scale", "v_scale", "kv_scale"].contains(&end)
}

/// What the parts [`Role::Shape`] hold, by the keys of their weights.
#[derive(Default)]
pub(crate) struct StatedShapes(HashMap<String, Dims>);

impl StatedShapes {
    /// Those of weights that are known.
    pub fn of<'a>(weights: impl Iterator<Item = (&'a str, &'a Description)>) -> Self {
        Self(
            weights.map(|(key, description)| (key.to_owned(), description.shape.clone())).collect(),
        )
    }

    /// There are none if a file is at fault. Whatever then reads that file says so.
    pub fn read(tensors: &Specs<'_>, expr: impl Fn(&str) -> Expr) -> Self {
        let stated = |(key, codes): (&&str, &Spec<'_>)| {
            let weight = Storage::CtInt4.weight_key(key)?;
            let name = Storage::CtInt4.key(weight, Role::Shape)?;
            let part = tensors.get(&*name)?;
            let fits =
                Storage::CtInt4.takes(Role::Shape, part.dtype) && part.shape == [codes.shape.len()];
            fits.then(|| (weight.to_owned(), expr(&name)))
        };
        let parts = Vec::from_iter(tensors.iter().filter_map(stated));
        let mut end = 0;
        let boxes = Vec::from_iter(parts.iter().map(|(_, part)| {
            end += part.bytes();
            (part, Rect::whole(&part.shape), end - part.bytes())
        }));
        let mut bytes = vec![0; end];
        if fill(&mut bytes, boxes.iter().cloned()).is_err() {
            return Self::default();
        }
        let number =
            |bytes: &[u8]| bytes.iter().rfold(0, |high, &low| high << 8 | usize::from(low));
        let shapes = boxes.iter().map(|(part, _, start)| {
            bytes[*start..][..part.bytes()].chunks(part.dtype.size()).map(number).collect()
        });
        Self(parts.iter().map(|(key, _)| key.clone()).zip(shapes).collect())
    }
}

impl Quantization {
    /// What some tensors are if their model makes this claim. The `known` weights need no looking for.
    pub fn find(
        tensors: &Specs<'_>,
        claim: Arc<Claim>,
        stated: &StatedShapes,
        known: impl IntoIterator<Item = (String, Arc<Description>)>,
    ) -> Self {
        let mut found = Self { claim, ..Self::default() };
        known.into_iter().for_each(|(key, description)| found.add(&key, description));
        let disguised: HashSet<_> =
            tensors.keys().filter_map(|key| key.strip_suffix(ABSMAX)).collect();
        let is_open = |(key, codes): &(&&str, &Spec<'_>)| {
            (codes.may_be_codes() || disguised.contains(**key))
                && !found.members.contains_key(**key)
        };
        let codes = Vec::from_iter(tensors.iter().filter(is_open).map(|(key, _)| *key));
        let mut results: Vec<_> =
            codes.par_iter().map(|key| found.describe(key, tensors, stated)).collect();
        for (weight, description) in results.iter().flatten() {
            found.add(weight, description.clone());
        }
        // A tensor that the layout has no place for may change every value.
        let extras: Vec<_> = codes.par_iter().map(|key| found.extra(key, tensors)).collect();
        for (result, extra) in results.iter_mut().zip(extras) {
            if let (Ok((weight, description)), Some(cause)) = (&result, extra) {
                description.keys(weight).for_each(|(_, key)| _ = found.members.remove(&key));
                found.weights.remove(*weight);
                *result = Err(cause);
            }
        }
        for (key, result) in codes.into_iter().zip(results) {
            result.err().into_iter().for_each(|cause| found.add_if_unknown(key, tensors, cause));
        }
        found
    }

    fn add(&mut self, key: &str, description: Arc<Description>) {
        let weight = Arc::<str>::from(key);
        for (role, part) in description.keys(key) {
            let member =
                Membership::Part { weight: weight.clone(), description: description.clone(), role };
            self.members.insert(part, member);
        }
        self.weights.insert(weight, description);
    }

    /// Why a tensor next to these codes puts their layout in doubt. This crate's own files leave none.
    fn extra(&self, key: &str, tensors: &Specs<'_>) -> Option<String> {
        let is_extra = |(_, end): &(&str, &str)| is_auxiliary(end) && !is_of_activations(end);
        let (other, _) = self.neighbours(key, tensors).find(is_extra)?;
        tensors[key].block.is_none().then(|| format!("it has {other:?}"))
    }

    /// Tells codes that fit no layout from a tensor that merely has their type.
    fn add_if_unknown(&mut self, key: &str, tensors: &Specs<'_>, cause: String) {
        let dtype = tensors[key].dtype;
        let is_packed = dtype.bits() < 8;
        if self.members.contains_key(key) || is_auxiliary(leaf(key)) && !is_packed {
            return;
        }
        let mut others = Vec::from_iter(self.neighbours(key, tensors));
        if others.is_empty() && is_fp8(dtype) {
            others = self.scales_in_module(key, tensors);
        }
        // Whatever its name, a smaller tensor of floats beside FP8 codes may be their scales.
        let may_be_scales = |(other, _): &(&str, &str)| {
            let len = |key: &str| tensors[key].shape.iter().product::<usize>();
            let is_float =
                is_castable(tensors[other].dtype) || tensors[other].dtype == DType::F8E8M0;
            is_fp8(dtype) && is_float && len(other) < len(key)
        };
        let is_weight = is_fp8(dtype) || stem(key) != key || leaf(key).contains("weight");
        if is_packed
            || others.iter().any(|(_, end)| is_auxiliary(end))
            || others.iter().any(may_be_scales)
            || self.claim.method.is_some() && is_weight
        {
            let keys = [key].into_iter().chain(others.iter().map(|(other, _)| *other));
            let unknown = Arc::new(Unknown { keys: keys.map(str::to_owned).collect(), cause });
            for key in &unknown.keys {
                self.members
                    .entry(key.clone())
                    .or_insert_with(|| Membership::Unknown(unknown.clone()));
            }
            self.unknown.push(unknown);
        }
    }

    /// The tensors of the codes' module that are named like scales, but after no tensor. Several
    /// stacks may share them.
    fn scales_in_module<'a>(&self, key: &str, tensors: &Specs<'a>) -> Vec<(&'a str, &'a str)> {
        let Some(dot) = key.rfind('.') else { return Vec::new() };
        let module = &key[..=dot];
        let after = tensors.range::<str, _>((Bound::Included(module), Bound::Unbounded));
        let ends = after.map_while(|(&other, _)| Some((other, other.strip_prefix(module)?)));
        let is_scale = |&(other, end): &(&str, &str)| {
            let mut stems = other.match_indices('_').map(|(at, _)| &other[..at]);
            end.contains("scale")
                && !end.contains('.')
                && !is_of_activations(end)
                && !stems.any(|stem| tensors.contains_key(stem))
                && !matches!(self.members.get(other), Some(Membership::Part { .. }))
        };
        ends.filter(is_scale).collect()
    }

    /// The key and the description of the weight that has these codes, or why there is none.
    fn describe<'a>(
        &self,
        key: &'a str,
        tensors: &Specs<'_>,
        stated: &StatedShapes,
    ) -> Result<(&'a str, Arc<Description>), String> {
        let codes = tensors[key];
        let own = codes.block.map(|block| [(Storage::Fp8ScaleInv, block)]);
        let mut found: Option<(&str, Description)> = None;
        let mut misfit = None;
        for &(storage, block) in own.as_ref().map_or(&self.claim.layouts[..], |own| own) {
            let Some(weight) = storage.weight_key(key) else { continue };
            let scales = storage.key(weight, Role::Scales).unwrap_or_default();
            if !storage.takes(Role::Codes, codes.dtype) || !tensors.contains_key(&*scales) {
                continue;
            }
            match (
                Description::published(storage, block, weight, tensors, stated.0.get(weight)),
                &found,
            ) {
                (Ok(second), Some((_, first))) if !first.means(&second) => {
                    return Err(format!("it may be {first}, or {second}"));
                }
                (Ok(description), None) => found = Some((weight, description)),
                (Ok(_), Some(_)) => {}
                (Err(cause), _) => misfit = Some(cause),
            }
        }
        let lacks_block =
            self.claim.fp8_block.is_none() && (self.claim.method.is_none() || self.claim.is_fp8());
        let Some((weight, description)) = found else {
            return Err(match (misfit, &self.claim.method) {
                _ if is_fp8(codes.dtype) && lacks_block => {
                    format!("no {CONFIG} gives a `weight_block_size`")
                }
                (Some(misfit), _) => misfit,
                (_, Some(method)) if self.claim.is_unknown() => {
                    format!("{method}, with these settings")
                }
                (_, Some(method)) => {
                    format!("{} without the scales that {method} gives it", codes.dtype)
                }
                (_, None) => format!("no {CONFIG} gives a `quant_method`"),
            });
        };
        if weight != key && tensors.contains_key(weight) {
            Err(format!("there is also {weight:?}"))
        } else if self.claim.asymmetric && !description.spans.contains_key(&Role::Zeros) {
            Err("it has no zero points".into())
        } else {
            Ok((weight, Arc::new(description)))
        }
    }

    /// The free tensors that are named after these codes, each with what its key adds. Biases and
    /// optimizer state are not among them.
    fn neighbours<'a>(
        &'a self,
        key: &'a str,
        tensors: &'a Specs<'a>,
    ) -> impl Iterator<Item = (&'a str, &'a str)> {
        // All of a module belongs to its weight, but a stack shares its module with others.
        let is_weight = matches!(leaf(stem(key)), "weight" | "qweight") || self.claim.is_unknown();
        let is_module = is_weight && key.contains('.');
        let start = if is_module { &key[..key.len() - leaf(key).len()] } else { stem(key) };
        let after = tensors.range::<str, _>((Bound::Included(start), Bound::Unbounded));
        let ends = after.map_while(move |(&other, _)| Some((other, other.strip_prefix(start)?)));
        ends.filter(move |&(other, end)| {
            let is_own = match is_module {
                true => !end.contains('.') || end.starts_with("weight."),
                false => end.starts_with(['.', '_']),
            };
            is_own
                && other != key
                && !end.ends_with("bias")
                && split_state_suffix(other).1.is_empty()
                && !self.members.contains_key(other)
        })
    }
}

/// The key of codes without what layouts add to that of their weight.
fn stem(key: &str) -> &str {
    /// Those of quanto and torchao.
    const UNKNOWN: [&str; 2] = ["._data", "_qdata"];
    UNKNOWN.iter().chain(&CODE_SUFFIXES).find_map(|suffix| key.strip_suffix(suffix)).unwrap_or(key)
}
