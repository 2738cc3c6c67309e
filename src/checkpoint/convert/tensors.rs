//! The tensors that a conversion writes: after rules, the base, and quantisation.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::converted::ConvertedTensor;
use super::options::{ConvertOptions, Precision};
use super::{base, config, transform};
use crate::checkpoint::aoa::SourceTensor;
use crate::checkpoint::dtypes::{is_castable, is_fp8};
use crate::checkpoint::error::{count_with_example, with_hint};
use crate::checkpoint::expr::Expr;
use crate::checkpoint::plan::Plan;
use crate::checkpoint::quant::config::Claim;
use crate::checkpoint::quant::{
    Description, Membership, Quantization, Role, Spec, Specs, StatedShapes, Weight,
};
use crate::checkpoint::{Checkpoint, sources};
use crate::error::ensure;
use crate::shard::layout::is_expert_weight;
use crate::shard::names::{SCALE_SUFFIX, natural_order};
use crate::shard::rect::Rect;
use crate::{DType, Recipe, Result};

/// The last components of the keys of activations' scales, which float weights have no use for.
const ACTIVATION_SCALES: [&str; 3] = ["input_scale", "input_global_scale", "activation_scale"];
/// How the keys of weights' scales end.
const WEIGHT_SCALES: [&str; 3] = [SCALE_SUFFIX, ".weight_scale", "_proj_scales"];

/// A checkpoint's tensors, as bf16 in place of quantised ones if that is asked for.
fn inputs(
    checkpoint: &Checkpoint,
    quantization: &Quantization,
    options: &ConvertOptions,
    follow: bool,
) -> Result<BTreeMap<String, SourceTensor>> {
    let catalog = &checkpoint.catalog;
    let mut sources = quantization.sources(catalog, &catalog.tensors, follow)?;
    if options.precision == Precision::Bf16 {
        for source in sources.values_mut().filter(|source| source.expr.is_scaled()) {
            source.expr = source.expr.dequantized()?.cast(DType::BF16)?;
        }
        let is_spent = |(module, leaf): (&str, &str)| {
            ACTIVATION_SCALES.contains(&leaf)
                && quantization.weights.contains_key(&*format!("{module}.weight"))
        };
        sources.retain(|key, _| !key.rsplit_once('.').is_some_and(is_spent));
    }
    Ok(sources)
}

/// The source's quantised weights by the base's configuration, if only that has one. A partial
/// fine-tune often lacks it.
fn by_claim_of_base(source: &Checkpoint, options: &ConvertOptions) -> Result<Option<Quantization>> {
    let Some(base) = &options.base else { return Ok(None) };
    let claim = &base.catalog.quantization.claim;
    match (&source.catalog.quantization.claim.method, &claim.method) {
        (None, Some(_)) => Quantization::of_catalog(&source.catalog, claim.clone()).map(Some),
        (Some(own), Some(other)) => {
            ensure!(
                own == other || options.precision == Precision::Bf16,
                "the source is quantised by {own} and the base by {other}, which no configuration \
                 can say: add --dequantize"
            );
            Ok(None)
        }
        _ => Ok(None),
    }
}

/// In natural order.
pub(super) fn outputs(
    source: &Checkpoint,
    options: &ConvertOptions,
    attachments: &BTreeMap<String, Vec<u8>>,
    notes: &mut Vec<String>,
) -> Result<Vec<ConvertedTensor>> {
    let borrowed = by_claim_of_base(source, options)?;
    let quantization = borrowed.as_ref().unwrap_or(&source.catalog.quantization);
    let follow = options.precision == Precision::Bf16
        || options.rules.as_ref().is_none_or(|rules| quantization.parts_follow(rules));
    let mut tensors = inputs(source, quantization, options, follow)?;
    if options.weights_only {
        transform::keep_weights(&mut tensors, options.rules.as_ref(), notes);
    }
    if let Some(rules) = &options.rules {
        let applied = sources::apply(rules, &source.catalog, &tensors, None)?;
        quantization.check_moves(&tensors, applied.values.iter(), follow)?;
        tensors = transform::results(applied, notes);
    }
    let mut outputs = ConvertedTensors {
        all: BTreeMap::new(),
        options,
        attachments,
        recipe: None,
        weights: Vec::new(),
        quantized: 0,
    };
    let mut of_the_base = BTreeMap::new();
    if let Some(checkpoint) = &options.base {
        of_the_base = inputs(checkpoint, &checkpoint.catalog.quantization, options, true)?;
        base::complete(&mut tensors, checkpoint, &mut of_the_base, attachments, options, notes)?;
    }
    for (key, tensor) in tensors {
        outputs.add(key, tensor, quantization, follow, false)?;
    }
    if let Some(base) = &options.base {
        for (key, tensor) in of_the_base {
            outputs.add(key, tensor, &base.catalog.quantization, true, true)?;
        }
    }
    outputs.find_members(quantization.claim.clone());
    outputs.check_memberships()?;
    outputs.report(quantization, notes)?;
    let mut all: Vec<_> = outputs.all.into_values().collect();
    all.sort_by(|a, b| natural_order(&a.key, &b.key));
    Ok(all)
}

struct ConvertedTensors<'a> {
    all: BTreeMap<String, ConvertedTensor>,
    options: &'a ConvertOptions,
    attachments: &'a BTreeMap<String, Vec<u8>>,
    recipe: Option<Recipe>,
    /// The quantised weights whose parts were added together.
    weights: Vec<(String, Arc<Description>)>,
    /// How many of them are quantised here.
    quantized: usize,
}

impl ConvertedTensors<'_> {
    /// Adds a tensor, or all parts of it if it is or gets quantised.
    fn add(
        &mut self,
        key: String,
        SourceTensor { expr, degrees }: SourceTensor,
        stored_as: &Quantization,
        follow: bool,
        from_base: bool,
    ) -> Result<()> {
        let may_quantize = self.options.precision == Precision::Fp8;
        let weight = match (follow && expr.is_scaled()).then(|| expr.weight(&key)) {
            Some(Ok(weight)) => weight,
            Some(Err(_)) if may_quantize => self.quantize(&key, &expr.dequantized()?)?,
            Some(Err(error)) => {
                let cure = "add --dequantize, or --quantize fp8 for new blocks";
                return Err(with_hint(error, cure).about(format_args!("{key:?}")));
            }
            None if may_quantize
                && is_castable(expr.dtype)
                && !stored_as.members.contains_key(&expr.first_source().key)
                && is_expert_weight(&key, &expr.shape) =>
            {
                self.quantize(&key, &expr)?
            }
            None => {
                return self.insert(ConvertedTensor {
                    key,
                    expr,
                    member: None,
                    degrees,
                    from_base,
                });
            }
        };
        for (role, key) in weight.description.keys(&key) {
            let expr = weight.parts[&role].clone();
            let mut degrees = weight.description.turned(&degrees);
            degrees.truncate(if role == Role::Shape { 0 } else { expr.shape.len() });
            degrees.resize(expr.shape.len(), 1);
            self.insert(ConvertedTensor { key, expr, member: None, degrees, from_base })?;
        }
        self.weights.push((key, weight.description));
        Ok(())
    }

    fn quantize(&mut self, key: &str, floats: &Expr) -> Result<Weight> {
        let recipe =
            self.recipe.map_or_else(|| config::recipe(self.attachments, self.options), Ok)?;
        self.recipe = Some(recipe);
        self.quantized += 1;
        Weight::quantize(floats, recipe).map_err(|error| error.about(format_args!("{key:?}")))
    }

    fn insert(&mut self, output: ConvertedTensor) -> Result<()> {
        let twin = self.all.insert(output.key.clone(), output);
        ensure!(
            twin.is_none(),
            "two tensors would be named {:?}",
            twin.map(|twin| twin.key).unwrap_or_default()
        );
        Ok(())
    }

    /// Gives each part its weight. That includes parts which rules moved one by one.
    fn find_members(&mut self, claim: Arc<Claim>) {
        let base = self.options.base.as_ref();
        let tensors: Specs = self
            .all
            .values()
            .map(|output| {
                let in_base = || base?.catalog.tensors.get(&output.key)?.block;
                let block = output.expr.first_source().block.or_else(in_base);
                (
                    &*output.key,
                    Spec { block: block.filter(|_| is_fp8(output.expr.dtype)), ..output.spec() },
                )
            })
            .collect();
        let stated = match self.options.rules {
            Some(_) => StatedShapes::read(&tensors, |key| self.all[key].expr.clone()),
            None => StatedShapes::default(),
        };
        let found = Quantization::find(&tensors, claim, &stated, self.weights.drain(..));
        for (key, member) in found.members {
            self.all.get_mut(&key).expect("members are among the tensors").member = Some(member);
        }
    }

    /// Refuses to leave codes with scales that are not theirs, or without those that they need.
    fn check_memberships(&self) -> Result<()> {
        for ConvertedTensor { expr, member, .. } in self.all.values() {
            if let Some(Membership::Unknown(unknown)) = member {
                let about = || unknown.about();
                ensure!(
                    self.options.precision != Precision::Bf16,
                    "cannot dequantise: {}",
                    about()
                );
                let is_parted = expr.is_scaled() && unknown.keys.len() > 1;
                ensure!(
                    !is_parted,
                    "after the rules, {}: name only the weight, and its parts follow",
                    about()
                );
            }
        }
        let Some(base) = &self.options.base else { return Ok(()) };
        let quantization = &base.catalog.quantization;
        for unknown in &quantization.unknown {
            let from_base = |key: &String| self.all.get(key).is_none_or(|output| output.from_base);
            ensure!(
                unknown.keys.iter().all(|key| from_base(key) == from_base(&unknown.keys[0])),
                "in the base, {}, and the source would replace only some of its tensors",
                unknown.about()
            );
        }
        for output in self.all.values().filter(|output| output.spec().may_be_codes()) {
            let Some(Membership::Part { weight, description, role: Role::Codes }) =
                quantization.members.get(&output.key)
            else {
                continue;
            };
            let scales = description.storage.key(weight, Role::Scales).unwrap_or_default();
            ensure!(
                output.weight().is_some(),
                "{:?} would replace codes that have scales, but has no {} that fits it",
                output.key,
                scales.strip_prefix(&**weight).unwrap_or(&scales)
            );
        }
        Ok(())
    }

    fn report(&self, quantization: &Quantization, notes: &mut Vec<String>) -> Result<()> {
        match self.options.precision {
            Precision::Keep => {}
            Precision::Bf16 => {
                let left = self.all.values().filter(|output| is_fp8(output.expr.dtype));
                let left = count_with_example(left.map(|output| &output.key));
                ensure!(
                    left.is_none(),
                    "cannot dequantise {}: there are no scales. Name the model's whole folder",
                    left.unwrap_or_default()
                );
                let is_scale = |key: &&String| WEIGHT_SCALES.iter().any(|end| key.ends_with(end));
                let scales = count_with_example(self.all.keys().filter(is_scale));
                ensure!(
                    scales.is_none(),
                    "cannot dequantise: the codes for {} are lost or are floats. If the weights have \
                     been multiplied already, remove their scales with a rule `NAME -> _`",
                    scales.unwrap_or_default()
                );
                let base = self.options.base.iter().map(|base| &base.catalog.quantization);
                let all = Vec::from_iter(base.chain([quantization]));
                let mut dequantized = HashSet::new();
                let mut seen = HashSet::new();
                for output in self.all.values() {
                    output.expr.sources(&mut seen, &mut |tensor| {
                        if all.iter().any(|of| of.described_by(&tensor.key).is_some())
                            && !is_castable(tensor.dtype)
                        {
                            dequantized.insert(&tensor.key);
                        }
                    });
                }
                notes.push(format!("dequantised {} tensors to bf16", dequantized.len()));
            }
            Precision::Fp8 => {
                let is_other = |output: &&ConvertedTensor| match &output.member {
                    Some(Membership::Part { description, .. }) => description.fp8_block().is_none(),
                    other => other.is_some(),
                };
                let others = count_with_example(
                    self.all.values().filter(is_other).map(|output| &output.key),
                );
                ensure!(
                    others.is_none(),
                    "the model is quantised in another way already ({}): convert it with --dequantize first",
                    others.unwrap_or_default()
                );
                ensure!(
                    self.all.values().any(|output| output.block().is_some()),
                    "there is nothing to quantise: no tensor has the name of a routed expert's weight"
                );
                notes.push(format!(
                    "quantised {} tensors to e4m3 in 128x128 blocks",
                    self.quantized
                ));
            }
        }
        Ok(())
    }
}

/// If this succeeds, no sum of sizes in a format's writer overflows. A tensor that PyTorch has
/// expanded, or that rules repeat, may be far larger than its file.
pub(super) fn total_bytes(outputs: &[ConvertedTensor]) -> Result<u64> {
    let total: u128 = outputs.iter().map(|output| output.expr.bytes() as u128).sum();
    let most = isize::MAX;
    ensure!(total <= most as u128, "the tensors have {total} bytes, and the limit is {most}");
    Ok(total as u64)
}

/// Proves that every element of every output is stored, in a file that is there.
pub(super) fn prove(outputs: &[ConvertedTensor]) -> Result<()> {
    let mut plan = Plan::default();
    outputs.iter().try_for_each(|ConvertedTensor { expr, .. }| {
        plan.add_trial(expr, Rect::whole(&expr.shape))
    })?;
    plan.check_files()
}
