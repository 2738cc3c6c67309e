//! Keeps what a model's `config.json` says of its weights true.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use serde_json::{Value as Json, json};

use super::converted::ConvertedTensor;
use super::float_modules::Modules;
use super::options::{ConvertOptions, Precision};
use super::transformers;
use crate::checkpoint::error::count_with_example;
use crate::checkpoint::formats::model_config::CONFIG;
use crate::checkpoint::formats::{hf, model_config};
use crate::checkpoint::quant::config::{Claim, KEY, MODELOPT_FILE, TEXT_CONFIGS, holder, section};
use crate::checkpoint::quant::{Membership, Quantization, RECORDS, Records, StatedShapes};
use crate::checkpoint::{Checkpoint, Format};
use crate::error::ensure;
use crate::{Recipe, Result};

type Configurations = BTreeMap<String, Vec<u8>>;

/// DeepSeek-V4 says so outside [`KEY`] if its experts have 4 bits.
const EXPERT_DTYPE: &str = "expert_dtype";

/// Null if there is no such file.
fn read(attachments: &Configurations, name: &str) -> Result<Json> {
    attachments
        .get(name)
        .map_or(Ok(Json::Null), |bytes| model_config::parse(Path::new(name), bytes))
}

/// The model's configuration. If it is the source's and only the base is quantised, it gets what
/// the base's says of that.
fn read_with_base(attachments: &Configurations, options: &ConvertOptions) -> Result<Json> {
    let mut config = read(attachments, CONFIG)?;
    if let Some(base) = &options.base
        && base.catalog.quantization.claim.method.is_some()
        && let Some(file) = base.catalog.attachments.get(CONFIG)
        && config.is_object()
        && section(&config).is_null()
    {
        let of_base = model_config::parse(&file.path, &file.read_all()?)?;
        let inner = of_base.pointer(&holder(&of_base)).unwrap_or(&of_base);
        if let Some(section) = inner.get(KEY) {
            config[KEY] = section.clone();
        }
        if let Some(dtype) = inner.get(EXPERT_DTYPE).or(of_base.get(EXPERT_DTYPE)) {
            config[EXPERT_DTYPE] = dtype.clone();
        }
    }
    Ok(config)
}

/// How new scales are chosen: as powers of two if the model's others are.
pub(super) fn recipe(attachments: &Configurations, options: &ConvertOptions) -> Result<Recipe> {
    let is_pow2 = section(&read_with_base(attachments, options)?)["scale_fmt"] == "ue8m0";
    Ok(if is_pow2 { Recipe::DeepSeekPow2 } else { Recipe::DeepSeek })
}

/// A file keeps its bytes unless what it says has to change.
pub(super) fn update(
    attachments: &mut Configurations,
    source: &Checkpoint,
    outputs: &[ConvertedTensor],
    options: &ConvertOptions,
    notes: &mut Vec<String>,
) -> Result<()> {
    let is_hf = options.format == Format::HuggingFace;
    let is_described =
        source.format() == Format::HuggingFace && source.catalog.attachments.contains_key(CONFIG);
    let model = OutputModel {
        outputs,
        options,
        is_quantized: outputs.iter().any(|output| output.member.is_some()),
        is_changed: options.precision != Precision::Keep
            || options.base.is_some()
            || options.rules.is_some(),
        is_exported: is_hf && !is_described,
    };
    let both = read_with_base(attachments, options)
        .and_then(|config| Ok((config, read(attachments, MODELOPT_FILE)?)));
    // Any bytes may be attached to a save, and they are copied if nothing depends on them.
    let matters =
        options.precision != Precision::Keep || model.is_quantized && (model.is_changed || is_hf);
    let (mut config, mut modelopt) =
        both.or_else(|error| if matters { Err(error) } else { Ok(Default::default()) })?;

    let claim = Claim::of(&config, &modelopt);
    if model.is_quantized {
        model.describe(&mut config, &claim, notes)?;
    } else if claim.method.is_some() && (model.is_changed || model.is_exported) {
        model.check_known(&claim)?;
        if !claim.is_unknown() {
            remove_claim(&mut config);
            modelopt = Json::Null;
            notes.extend(
                attachments.remove(MODELOPT_FILE).map(|_| format!("left out {MODELOPT_FILE}")),
            );
        }
    }
    if let Some(all) = config.as_object_mut().filter(|_| is_hf) {
        all.remove(hf::WEIGHTS_KEY);
    }
    if let Ok(before) = read(attachments, CONFIG)
        && config.is_object()
        && config != before
    {
        let what = if section(&config) == section(&before) { hf::WEIGHTS_KEY } else { KEY };
        attachments.insert(CONFIG.into(), model_config::to_bytes(&config));
        notes.push(format!("updated `{what}` in {CONFIG}"));
    }

    let claim = Arc::new(Claim::of(&config, &modelopt));
    let is_for_others = is_hf && config.is_object() && !options.allow_unloadable;
    if is_for_others && (model.is_changed || model.is_exported) {
        if claim.is_fp8() {
            transformers::check_fp8(outputs, &config, &claim)?;
        } else if claim.method.is_none() {
            model.check_unclaimed()?;
        }
    }
    let records = model.records(claim, is_for_others)?;
    attachments.remove(RECORDS);
    if let Some(keys) = count_with_example(records.weights.keys()) {
        notes.push(format!(
            "no {CONFIG} can say how {keys} is quantised: that is in {RECORDS}, which only fused-moe reads"
        ));
        attachments
            .insert(RECORDS.into(), serde_json::to_vec(&records).expect("every key is a string"));
    }
    Ok(())
}

/// It is added if it is not there.
fn section_mut(config: &mut Json) -> &mut Json {
    &mut config.pointer_mut(&holder(config)).expect("the holder is there")[KEY]
}

fn remove_claim(config: &mut Json) {
    let remove = |config: &mut Json| {
        config
            .as_object_mut()
            .into_iter()
            .for_each(|all| all.retain(|key, _| key != KEY && key != EXPERT_DTYPE));
    };
    remove(config);
    TEXT_CONFIGS.iter().for_each(|name| config.get_mut(name).into_iter().for_each(remove));
}

/// What is written.
struct OutputModel<'a> {
    outputs: &'a [ConvertedTensor],
    options: &'a ConvertOptions,
    is_quantized: bool,
    /// Whether its tensors may be others than the source's.
    is_changed: bool,
    /// Whether it goes to Hugging Face with a configuration that nothing has kept true to it.
    is_exported: bool,
}

impl OutputModel<'_> {
    fn check_known(&self, claim: &Claim) -> Result<()> {
        ensure!(
            self.options.precision != Precision::Bf16 || !claim.is_unknown(),
            "cannot dequantise: {CONFIG} says that the model is quantised by {}, in a layout that is not known",
            claim.method.as_deref().unwrap_or_default()
        );
        Ok(())
    }

    /// Makes the configuration of a quantised model say what is quantised, and how.
    fn describe(&self, config: &mut Json, claim: &Claim, notes: &mut Vec<String>) -> Result<()> {
        let method = claim.method.as_deref().unwrap_or_default();
        let is_other = claim.method.is_some() && !claim.is_fp8();
        ensure!(
            !is_other || self.options.precision != Precision::Fp8,
            "{CONFIG} says that the model is quantised by {method} already"
        );
        if is_other {
            let replaced = self.outputs.iter().filter(|output| self.replaces_codes(output));
            let keys = count_with_example(replaced.map(|output| &output.key));
            ensure!(
                keys.is_none(),
                "{} would be floats, but {CONFIG} says that they are quantised by {method}: add --dequantize",
                keys.unwrap_or_default()
            );
            return Ok(());
        }
        if !config.is_object() || !self.is_changed && !self.is_exported {
            return Ok(());
        }
        let weights = self.outputs.iter().filter_map(ConvertedTensor::weight);
        let blocks = BTreeSet::from_iter(weights.map(|(_, description)| description.fp8_block()));
        match blocks.first().copied().flatten().filter(|_| blocks.len() == 1) {
            Some(block) if self.is_changed || claim.method.is_none() => {
                self.claim_block_fp8(config, claim, block, notes);
            }
            _ if claim.is_fp8() => {
                Modules::of(self.outputs)
                    .list_missing(section_mut(config), |output| self.replaces_codes(output));
            }
            _ => {}
        }
        Ok(())
    }

    fn claim_block_fp8(
        &self,
        config: &mut Json,
        claim: &Claim,
        block: [usize; 2],
        notes: &mut Vec<String>,
    ) {
        for pointer in ["", &holder(config)].map(|holder| format!("{holder}/{EXPERT_DTYPE}")) {
            config.pointer_mut(&pointer).into_iter().for_each(|dtype| *dtype = json!("fp8"));
        }
        let must_dequantize = transformers::must_dequantize(self.outputs, config);
        let is_tied = config["tie_word_embeddings"] != false;
        let section = section_mut(config);
        if claim.method.is_none() {
            *section = json!({"fmt": "e4m3", "activation_scheme": "dynamic"});
            if must_dequantize {
                section["dequantize"] = json!(true);
                notes.push(
                    "transformers has no FP8 experts for this model, so it is told to dequantise \
                     them as it loads"
                        .into(),
                );
            }
        }
        if section["quant_method"].is_null() {
            section["quant_method"] = json!("fp8");
        }
        if claim.fp8_block != Some(block) {
            section["weight_block_size"] = json!(block);
        }
        Modules::of(self.outputs).list_all(section, is_tied);
    }

    /// Whether a tensor takes the place of a quantised weight of the base, and is not quantised.
    fn replaces_codes(&self, output: &ConvertedTensor) -> bool {
        let is_in =
            |base: &Checkpoint| base.catalog.quantization.weights.contains_key(&*output.key);
        output.member.is_none() && self.options.base.as_ref().is_some_and(is_in)
    }

    /// Under a configuration that speaks of no quantisation, other programs take codes for weights.
    /// Those of an unknown layout that came with it are not judged.
    fn check_unclaimed(&self) -> Result<()> {
        let is_unclaimed = |output: &&ConvertedTensor| match &output.member {
            Some(Membership::Unknown(_)) => self.options.base.is_some() && !output.from_base,
            member => member.is_some(),
        };
        let keys =
            count_with_example(self.outputs.iter().filter(is_unclaimed).map(|output| &output.key));
        ensure!(
            keys.is_none(),
            "{} would be quantised in a way that {CONFIG} cannot say. {}",
            keys.unwrap_or_default(),
            transformers::CURE
        );
        Ok(())
    }

    /// The weights that a reader would not find as they are from what the model claims. It is an
    /// error if other programs would take one for something else.
    fn records(&self, claim: Arc<Claim>, is_for_others: bool) -> Result<Records> {
        let weights = self.outputs.iter().filter_map(ConvertedTensor::weight);
        let weights =
            Vec::from_iter(weights.filter(|(_, description)| description.fp8_block().is_none()));
        let mut records = Records::default();
        if weights.is_empty() {
            return Ok(records);
        }
        let tensors = self.outputs.iter().map(|output| (&*output.key, output.spec())).collect();
        let stated =
            StatedShapes::of(weights.iter().map(|(key, description)| (*key, &***description)));
        let read = Quantization::find(&tensors, claim, &stated, []);
        for (key, description) in weights {
            if let Some(other) = read.weights.get(key) {
                let has_same_values = other.means(description);
                if has_same_values && other.keys(key).eq(description.keys(key)) {
                    continue;
                }
                ensure!(
                    has_same_values || !is_for_others,
                    "{key:?} would be {description}, but by {CONFIG} it is {other}. {}",
                    transformers::CURE
                );
            }
            records.weights.insert(key.to_owned(), description.clone());
        }
        Ok(records)
    }
}
