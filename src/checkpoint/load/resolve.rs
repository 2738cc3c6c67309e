//! Finds the value of each entry of a state dict: by its key, its earlier name, or rules.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::names::renamed;
use super::options::LoadOptions;
use super::problems::Problems;
use crate::checkpoint::aoa::{DeclaredTensor, SourceTensor};
use crate::checkpoint::catalog::Catalog;
use crate::checkpoint::dtypes::{is_castable, is_fp8};
use crate::checkpoint::expr::Expr;
use crate::checkpoint::quant::{Membership, Role};
use crate::checkpoint::sources;
use crate::checkpoint::stored::StoredTensor;
use crate::comm::Communicator;
use crate::comm::messages::all_gather;
use crate::error::mismatch;
use crate::shard::local_tensor::LocalTensor;
use crate::shard::metadata::{GlobalTensor, gather_shard_metadata, local_shard_metadata};
use crate::shard::names::{SCALE_SUFFIX, other_spelling};
use crate::shard::rect::Dims;
use crate::shard::{NameTable, StateDict};
use crate::{DType, Result};

/// How one entry is filled.
pub(crate) struct Task<'a> {
    pub entry: Cow<'a, LocalTensor>,
    pub expr: Expr,
    /// Whether `expr` is f32 values, to be quantised in the entry's own blocks.
    pub quantize: bool,
}

impl<'a> Task<'a> {
    pub fn copy(entry: &'a LocalTensor, expr: Expr) -> Self {
        Self { entry: Cow::Borrowed(entry), expr, quantize: false }
    }
}

/// The type, shape and degrees of each tensor that any rank wants.
pub(super) type Destination = BTreeMap<String, (DType, Dims, Dims)>;

/// Every rank calls this. Rules speak of whole tensors, so they need all ranks' keys and cuts.
pub(super) fn destination(
    comm: &mut dyn Communicator,
    state: &StateDict<'_>,
) -> Result<Destination> {
    let own = local_shard_metadata(&state.entries.iter().map(Cow::Borrowed).collect::<Vec<_>>()).0;
    let declare = |(key, tensor): (_, GlobalTensor)| {
        (key, (tensor.dtype, tensor.shape.clone(), tensor.degrees()))
    };
    let on_rank_0 =
        gather_shard_metadata(comm, own)?.map(|tensors| tensors.into_iter().map(declare).collect());
    Ok(all_gather(comm, on_rank_0)?.swap_remove(0))
}

pub(super) struct Resolver<'a> {
    catalog: &'a Catalog,
    options: &'a LoadOptions,
    /// Whether a quantised weight is one tensor to the rules.
    parts_follow: bool,
    /// By the names of this run.
    tensors: Cow<'a, BTreeMap<String, Arc<StoredTensor>>>,
    /// What the rules make, if there are any.
    ruled: Option<BTreeMap<String, Expr>>,
    seen: HashSet<usize>,
    /// The steps whose quantised weights have had their parts counted.
    seen_for_parts: HashSet<usize>,
    /// Keeps the steps in those alive, so that their ids stay theirs.
    counted: Vec<Expr>,
    /// A bit for each stored tensor that is read, or discarded on purpose.
    pub used: Vec<u8>,
    pub problems: Problems,
    pub untouched: Vec<String>,
    pub warnings: Vec<String>,
}

impl<'a> Resolver<'a> {
    pub fn new(
        catalog: &'a Catalog,
        names: Option<&NameTable>,
        options: &'a LoadOptions,
        destination: Option<Destination>,
    ) -> Result<Self> {
        let mut this = Self {
            catalog,
            options,
            parts_follow: true,
            tensors: renamed(catalog, names)?,
            ruled: None,
            seen: HashSet::new(),
            seen_for_parts: HashSet::new(),
            counted: Vec::new(),
            used: vec![0; catalog.tensors.len().div_ceil(8)],
            problems: Problems::default(),
            untouched: Vec::new(),
            warnings: Vec::new(),
        };
        let Some((rules, destination)) = options.rules.as_ref().zip(destination) else {
            return Ok(this);
        };
        let quantization = &catalog.quantization;
        let mut endings = quantization.part_endings();
        endings.retain(|ending| !ending.ends_with(SCALE_SUFFIX));
        let wants_parts =
            destination.keys().any(|key| endings.iter().any(|end| key.ends_with(end)));
        let follow = quantization.parts_follow(rules) && !wants_parts;
        this.parts_follow = follow;
        let sources = quantization.sources(catalog, &this.tensors, follow)?;
        let is_scales = |key: &str| {
            let codes = key.strip_suffix(SCALE_SUFFIX).and_then(|codes| destination.get(codes));
            follow && !sources.contains_key(key) && codes.is_some_and(|codes| is_fp8(codes.0))
        };
        let mut declared = BTreeMap::new();
        for (key, (dtype, shape, degrees)) in destination.iter().filter(|(key, _)| !is_scales(key))
        {
            let dtype = (!options.cast && !options.requantize).then_some(*dtype);
            let optional = options.is_optional(key);
            declared.insert(
                key.clone(),
                DeclaredTensor { dtype, shape: shape.clone(), degrees: degrees.clone(), optional },
            );
        }
        let mut applied = sources::apply(rules, catalog, &sources, Some(&declared))?;
        quantization.check_moves(&sources, applied.values.iter(), follow)?;
        let left_alone = declared.keys().filter(|key| !applied.values.contains_key(*key));
        let discarded = applied.removed.iter().chain(left_alone).filter_map(|key| sources.get(key));
        for SourceTensor { expr, .. } in discarded {
            this.count(expr);
            this.count_parts(expr, |_| true);
        }
        applied.should_agree.iter().flat_map(|(_, all)| all).for_each(|expr| this.count(expr));
        for key in destination.keys().filter(|key| is_scales(key)) {
            if let Some(codes) = applied.values.get(&key[..key.len() - SCALE_SUFFIX.len()]) {
                let weight =
                    codes.weight(key).map_err(|error| error.about(format_args!("{key:?}")))?;
                applied.values.insert(key.clone(), weight.parts[&Role::Scales].clone());
            }
        }
        Ok(Self { ruled: Some(applied.values), warnings: applied.warnings, ..this })
    }

    /// Marks what `expr` is made of as used. Scales count with their codes only if `expr` reads them.
    fn count(&mut self, expr: &Expr) {
        expr.sources(&mut self.seen, &mut |tensor| {
            self.used[tensor.number / 8] |= 1 << (tensor.number % 8)
        });
        if !expr.inputs.is_empty() {
            self.counted.push(expr.clone());
        }
    }

    /// Marks some parts of the quantised weights that `expr` is made of as used.
    fn count_parts(&mut self, expr: &Expr, is_used: fn(Role) -> bool) {
        if expr.is_scaled() {
            let catalog = self.catalog;
            let mut parts = Vec::new();
            self.counted.push(expr.clone());
            expr.sources(&mut self.seen_for_parts, &mut |codes| {
                parts.extend(catalog.quantization.parts(catalog, &codes.key));
            });
            parts.retain(|(role, _)| is_used(*role));
            parts.into_iter().for_each(|(_, part)| self.count(&Expr::stored(part)));
        }
    }

    fn find(&self, key: &str) -> Option<Expr> {
        match &self.ruled {
            Some(values) => values.get(key).cloned(),
            None => self
                .tensors
                .get(key)
                .or_else(|| self.tensors.get(&other_spelling(key)?))
                .map(Expr::stored),
        }
    }

    /// The quantised weight that an entry names, unless the entry wants packed codes as they are.
    fn find_weight(&self, entry: &LocalTensor) -> Option<Expr> {
        if self.ruled.is_some() || !is_castable(entry.dtype()) && !is_fp8(entry.dtype()) {
            return None;
        }
        self.catalog.quantization.weight_named(self.catalog, &self.tensors, &entry.key)
    }

    /// A parameter is its master, rounded, so a checkpoint may hold only that.
    fn find_by_master(&self, entry: &LocalTensor) -> Option<Expr> {
        let is_narrow = matches!(entry.dtype(), DType::F16 | DType::BF16) && self.ruled.is_none();
        let master = is_narrow.then(|| self.find(&format!("{}.w_0", entry.key)))??;
        (master.dtype == DType::F32).then(|| self.cast(&master, entry.dtype()).ok())?
    }

    fn cast(&self, value: &Expr, dtype: DType) -> Result<Expr> {
        if self.options.allow_overflow {
            value.cast_allowing_overflow(dtype)
        } else {
            value.cast(dtype)
        }
    }

    /// Adds the tasks of an entry, or notes why there are none.
    pub fn resolve<'e>(&mut self, entry: &'e LocalTensor, tasks: &mut Vec<Task<'e>>) {
        let key = &entry.key;
        let value = self.find_weight(entry).or_else(|| self.find(key));
        let Some(value) = value.or_else(|| self.find_by_master(entry)) else {
            match self.ruled.is_some() || self.options.is_optional(key) {
                true => self.untouched.push(key.clone()),
                false => self.problems.missing(key),
            }
            return;
        };
        let first = tasks.len();
        match self.fit(entry, &value, tasks) {
            Ok(()) => {
                tasks[first..].iter().for_each(|task| self.count(&task.expr));
                // Floats need neither the scales of activations nor the shape.
                if tasks[first].expr.dtype != value.dtype {
                    self.count_parts(&value, |role| role > Role::GlobalScale);
                }
            }
            Err(error) => {
                // It is wanted, so it is not to be listed as unexpected too.
                self.count(&value);
                self.problems.mismatched(key, error);
            }
        }
    }

    fn fit<'e>(
        &self,
        entry: &'e LocalTensor,
        value: &Expr,
        tasks: &mut Vec<Task<'e>>,
    ) -> Result<()> {
        let dtype = entry.dtype();
        let shape = entry.share.global_shape();
        let differs = |cure: &str| {
            mismatch(format!(
                "stored as {} {:?}, wanted as {dtype} {shape:?}{cure}",
                value.dtype, value.shape
            ))
        };
        let member = self.catalog.quantization.members.get(&value.first_source().key);
        if let Some(Membership::Unknown(unknown)) = member
            && value.dtype != dtype
            && !is_castable(value.dtype)
        {
            return Err(differs(&format!(". {}", unknown.about())));
        }
        if value.shape[..] != *shape {
            return Err(differs(""));
        }
        let floats = || if value.is_scaled() { value.dequantized() } else { Ok(value.clone()) };
        let has_floats = is_castable(value.dtype) || value.is_scaled();
        if entry.scales.is_some() {
            let scales =
                if value.dtype == dtype { self.scales(entry, value) } else { Err(differs("")) };
            match scales {
                Ok(scales) => tasks.extend([Task::copy(entry, value.clone()), scales]),
                Err(error) if !has_floats => return Err(error),
                Err(_) if self.options.requantize => tasks.push(Task {
                    quantize: true,
                    ..Task::copy(entry, floats()?.cast(DType::F32)?)
                }),
                Err(error) => {
                    return Err(mismatch(format!(
                        "{error}; `LoadOptions::requantize` makes new blocks"
                    )));
                }
            }
        } else if value.dtype == dtype {
            tasks.push(Task::copy(entry, value.clone()));
        } else if !has_floats || !is_castable(dtype) {
            return Err(differs(""));
        } else if self.options.cast {
            tasks.push(Task::copy(entry, self.cast(&floats()?, dtype)?));
        } else {
            return Err(differs(", which `LoadOptions::cast` allows"));
        }
        Ok(())
    }

    /// The copy of the scales of a quantised entry, if the stored blocks are its blocks.
    fn scales<'e>(&self, entry: &LocalTensor, codes: &Expr) -> Result<Task<'e>> {
        let target = entry.scale_entry()?.expect("the entry is quantised");
        let scales = if codes.is_scaled() && self.parts_follow {
            let weight = codes.weight(&entry.key)?;
            let wanted = entry.block().expect("the entry is quantised");
            match weight.description.fixed_block() {
                Some(block) if block == wanted => weight.parts[&Role::Scales].clone(),
                Some(block) => {
                    return Err(mismatch(format!(
                        "stored in blocks of {block:?}, wanted in {wanted:?}"
                    )));
                }
                None => {
                    let stored = weight.description;
                    return Err(mismatch(format!(
                        "stored as {stored}, wanted in blocks of {wanted:?}"
                    )));
                }
            }
        } else {
            self.find(&target.key)
                .ok_or_else(|| mismatch(format!("there is no {:?}", target.key)))?
        };
        if scales.shape[..] != *target.share.global_shape() {
            let wanted = target.share.global_shape();
            return Err(mismatch(format!(
                "its scales have shape {:?}, expected {wanted:?}",
                scales.shape
            )));
        }
        let scales = scales.cast(DType::F32)?;
        Ok(Task { entry: Cow::Owned(target), expr: scales, quantize: false })
    }
}
