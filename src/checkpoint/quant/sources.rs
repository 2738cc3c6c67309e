//! Quantised weights as rules and loads see them.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use super::storage::CODE_SUFFIXES;
use super::{Code, Description, Membership, Quantization, Role, Weight};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::checkpoint::aoa::{Rules, SourceTensor};
use crate::checkpoint::catalog::Catalog;
use crate::checkpoint::expr::{Expr, ExprOp};
use crate::checkpoint::stored::StoredTensor;
use crate::error::{ensure, mismatch};
use crate::shard::names::SCALE_SUFFIX;

/// A catalog's tensors, perhaps by other names than it has for them.
type StoredTensors = BTreeMap<String, Arc<StoredTensor>>;

impl Checkpoint {
    /// For the codes of a quantised weight: what that is, such as `int4 [2048, 7168] in 1x32`.
    #[doc(hidden)]
    pub fn quantization(&self, key: &str) -> Option<String> {
        self.catalog.quantization.described_by(key).map(|description| description.to_string())
    }
}

impl Quantization {
    /// How the keys of parts end, where that sets them apart from their weights' keys.
    pub fn part_endings(&self) -> BTreeSet<&str> {
        let ending = |(key, member): (&'_ String, &Membership)| match member {
            Membership::Part { weight, .. } if **weight != **key => {
                Some(key.rfind('.').unwrap_or(0))
            }
            _ => None,
        };
        self.members.iter().filter_map(|both| Some(&both.0[ending(both)?..])).collect()
    }

    /// Whether a weight is one tensor to these rules. Those that name its parts move them themselves.
    pub fn parts_follow(&self, rules: &Rules) -> bool {
        !self.part_endings().into_iter().chain([SCALE_SUFFIX]).any(|end| rules.mentions(end))
    }

    /// The weight that has codes of this key.
    pub fn described_by(&self, codes: &str) -> Option<&Arc<Description>> {
        match self.members.get(codes)? {
            Membership::Part { description, role: Role::Codes, .. } => Some(description),
            _ => None,
        }
    }

    /// The stored parts of the weight that has codes of this key.
    pub fn parts<'a>(
        &self,
        catalog: &'a Catalog,
        codes: &str,
    ) -> Vec<(Role, &'a Arc<StoredTensor>)> {
        match self.members.get(codes) {
            Some(Membership::Part { weight, description, role: Role::Codes }) => {
                description.keys(weight).map(|(role, key)| (role, &catalog.tensors[&key])).collect()
            }
            _ => Vec::new(),
        }
    }

    /// The weight that has codes of this key, as one tensor.
    fn expr(&self, catalog: &Catalog, codes: &str, description: &Arc<Description>) -> Result<Expr> {
        let parts =
            self.parts(catalog, codes).into_iter().map(|(role, part)| (role, Expr::stored(part)));
        Weight { description: description.clone(), parts: parts.collect() }.into_expr()
    }

    /// The quantised weight that has this unquantised key among `tensors`.
    pub fn weight_named(
        &self,
        catalog: &Catalog,
        tensors: &StoredTensors,
        key: &str,
    ) -> Option<Expr> {
        CODE_SUFFIXES.iter().filter(|_| !self.weights.is_empty()).find_map(|suffix| {
            let name = format!("{key}{suffix}");
            let codes = &tensors.get(&name)?.key;
            let description = self.described_by(codes)?;
            (description.storage.weight_key(&name)? == key)
                .then(|| self.expr(catalog, codes, description).ok())?
        })
    }

    /// The tensors for rules. If parts `follow`, each weight is one, with its unquantised key and
    /// shape. Otherwise all are as they are stored, though FP8 codes still know their scales.
    pub fn sources(
        &self,
        catalog: &Catalog,
        tensors: &StoredTensors,
        follow: bool,
    ) -> Result<BTreeMap<String, SourceTensor>> {
        let mut sources = Vec::with_capacity(tensors.len());
        for (key, tensor) in tensors {
            let mut degrees = tensor.degrees.clone();
            match self.members.get(&tensor.key) {
                Some(Membership::Part { description, role: Role::Codes, .. })
                    if follow || description.storage.code() == Code::Fp8 =>
                {
                    let expr = self.expr(catalog, &tensor.key, description)?;
                    degrees.resize(expr.shape.len(), 1);
                    let key = description.storage.weight_key(key).unwrap_or(key);
                    sources.push((
                        key.to_owned(),
                        SourceTensor { expr, degrees: description.turned(&degrees) },
                    ));
                }
                Some(Membership::Part { .. }) if follow => {}
                _ => sources
                    .push((key.clone(), SourceTensor { expr: Expr::stored(tensor), degrees })),
            }
        }
        Ok(sources.into_iter().collect())
    }

    /// Refuses rules that move some parts of a quantised weight and leave another where it was, or
    /// that would take bytes of packed numbers for the numbers.
    pub fn check_moves<'a>(
        &self,
        sources: &BTreeMap<String, SourceTensor>,
        made: impl Iterator<Item = (&'a String, &'a Expr)>,
        follow: bool,
    ) -> Result<()> {
        if self.unknown.is_empty() && (follow || self.weights.is_empty()) {
            return Ok(());
        }
        let mut moved = HashSet::new();
        let mut stayed = HashSet::new();
        let mut seen = HashSet::new();
        for (key, expr) in made {
            if sources.get(key).is_some_and(|source| source.expr.id() == expr.id()) {
                stayed.insert(&*expr.first_source().key);
                continue;
            }
            ensure!(
                expr.dtype.bits() >= 8 || matches!(expr.op, ExprOp::Stored(_)),
                "{:?} is {}, which rules can only rename",
                expr.first_source().key,
                expr.dtype
            );
            expr.sources(&mut seen, &mut |tensor| _ = moved.insert(&*tensor.key));
        }
        let parted = |keys: &[String]| {
            let gone = keys.iter().find(|key| moved.contains(&***key))?;
            let left =
                keys.iter().find(|key| stayed.contains(&***key) && !moved.contains(&***key))?;
            Some(format!("the rules move {gone:?} and leave {left:?}"))
        };
        for unknown in &self.unknown {
            if let Some(parted) = parted(&unknown.keys) {
                let about = unknown.about();
                return Err(mismatch(format!(
                    "{about}, and {parted}: give each of its tensors a rule"
                )));
            }
        }
        for (key, description) in self.weights.iter().filter(|_| !follow) {
            if let Some(parted) = parted(&Vec::from_iter(description.keys(key).map(|(_, key)| key)))
            {
                return Err(mismatch(format!(
                    "{parted}. Rules that name a part of a quantised weight must move all: \
                     give each a rule, or name only {key:?}, which they follow"
                )));
            }
        }
        Ok(())
    }
}
