//! PEFT's `adapter_config.json`.

use std::fmt::Display;
use std::path::PathBuf;

use regex_lite::Regex;
use serde_json::{Value as Json, json};

use super::LoraConfig;
use crate::checkpoint::error::unsupported;
use crate::checkpoint::formats::model_files::ADAPTER_CONFIG;
use crate::{Error, Result};

const MAX_RANK: u64 = 1 << 16;
/// The release whose layout an export has.
const RELEASE: &str = "0.22.0";

/// Fields that are read where they apply.
const READ: [&str; 8] = [
    "alpha_pattern",
    "layers_to_transform",
    "lora_alpha",
    "peft_version",
    "r",
    "rank_pattern",
    "target_parameters",
    "use_rslora",
];
/// Fields that change no number, or only by tensors, which are then applied, listed or refused.
const HARMLESS: [&str; 15] = [
    "auto_mapping",
    "base_model_name_or_path",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "inference_mode",
    "layers_pattern",
    "megatron_core",
    "modules_to_save",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "target_modules",
    "task_type",
    "trainable_token_indices",
];

/// When a release of PEFT takes a stack for `[E, out, in]`, and not for `[E, in, out]`.
#[derive(Clone, Copy)]
pub(super) enum Convention {
    /// Up to 0.18.
    Never,
    /// 0.19.0.
    IfTransposed,
    /// From 0.19.1 on.
    UnlessTransposed,
}

pub(super) struct PeftConfig {
    path: PathBuf,
    json: Json,
}

fn is_unset(json: &Json) -> bool {
    match json {
        Json::Null | Json::Bool(false) => true,
        Json::Number(number) => number.as_f64() == Some(0.0),
        Json::Array(all) => all.is_empty(),
        Json::Object(all) => all.is_empty(),
        Json::Bool(true) | Json::String(_) => false,
    }
}

impl PeftConfig {
    /// Refuses every field that is set and would not be honoured.
    pub fn new(path: PathBuf, json: Json) -> Result<Self> {
        let config = Self { path, json };
        if config.json["peft_type"] != "LORA" {
            return Err(config.wrong("peft_type", "\"LORA\""));
        }
        for (field, value) in config.json.as_object().into_iter().flatten() {
            let is_honoured = match field.as_str() {
                "peft_type" => true,
                "bias" => value == "none",
                // The other ways change the model's own weights.
                "init_lora_weights" => value.is_boolean() || value == "gaussian" || value == "eva",
                "use_rslora" => value.is_boolean() || value.is_null(),
                "rank_pattern" | "alpha_pattern" => value.is_object() || value.is_null(),
                field => READ.contains(&field) || HARMLESS.contains(&field) || is_unset(value),
            };
            if !is_honoured {
                return Err(
                    config.refusal(format_args!("`{field}` is {value}, which is not supported"))
                );
            }
        }
        Ok(config)
    }

    /// For a new adapter on these parameters of the model at `base`.
    pub fn of(lora: &LoraConfig, targets: Vec<String>, base: &str) -> Result<Self> {
        let json = json!({
            "base_model_name_or_path": base,
            "bias": "none",
            "inference_mode": true,
            "lora_alpha": lora.alpha,
            "lora_dropout": 0.0,
            "peft_type": "LORA",
            "peft_version": RELEASE,
            "r": lora.rank,
            "target_modules": [],
            "target_parameters": targets,
            "use_rslora": lora.is_rank_stabilized,
        });
        Self::new(ADAPTER_CONFIG.into(), json)
    }

    /// The contents for an export.
    pub fn exported(&self) -> Json {
        let mut json = self.json.clone();
        if !matches!(self.convention(), Some(Convention::UnlessTransposed)) {
            json["peft_version"] = json!(RELEASE);
        }
        json
    }

    pub fn refusal(&self, cause: impl Display) -> Error {
        unsupported(&self.path, cause)
    }

    fn wrong(&self, field: &str, expected: &str) -> Error {
        self.refusal(format_args!("`{field}` is {}, expected {expected}", self.json[field]))
    }

    /// None if the release is not stated, or is a development version near a change.
    pub fn convention(&self) -> Option<Convention> {
        let mut parts = self.json["peft_version"].as_str()?.split('.');
        let mut number = || parts.next()?.parse::<u32>().ok();
        let version = [number()?, number()?, number()?];
        let is_release = parts.next().is_none();
        match version {
            [0, ..=17, _] | [0, 18, ..=1] => Some(Convention::Never),
            [0, 18, _] | [0, 19, ..=1] if !is_release => None,
            [0, 18, _] => Some(Convention::Never),
            [0, 19, 0] => Some(Convention::IfTransposed),
            _ => Some(Convention::UnlessTransposed),
        }
    }

    /// Whether `target_parameters` has the parameter with this whole path.
    pub fn targets(&self, parameter: &str) -> bool {
        let targets = self.json["target_parameters"].as_array().into_iter().flatten();
        let mut starts = targets.filter_map(|target| parameter.strip_suffix(target.as_str()?));
        starts.any(|start| start.is_empty() || start.ends_with('.'))
    }

    /// Whether `layers_to_transform` leaves a layer out.
    pub fn leaves_out(&self, layer: usize) -> bool {
        match &self.json["layers_to_transform"] {
            Json::Array(layers) => !layers.is_empty() && !layers.iter().any(|own| *own == layer),
            Json::Number(own) => own.as_u64() != Some(layer as u64),
            _ => false,
        }
    }

    /// The rank of a parameter or a module, and what its `B · A` is multiplied by.
    pub fn rank_and_scale(&self, path: &str) -> Result<(usize, f32)> {
        let rank = self.by_pattern("r", "rank_pattern", path)?;
        let Some(rank) = rank.as_u64().filter(|rank| (1..=MAX_RANK).contains(rank)) else {
            return Err(self.refusal(format_args!(
                "`r` or `rank_pattern` gives the rank {rank}, expected 1 to {MAX_RANK}"
            )));
        };
        let alpha = self.by_pattern("lora_alpha", "alpha_pattern", path)?;
        let Some(alpha) = alpha.as_f64().filter(|&alpha| (alpha as f32).is_finite()) else {
            return Err(self.refusal(format_args!(
                "`lora_alpha` or `alpha_pattern` gives {alpha}, expected a finite number"
            )));
        };
        let is_stabilized = self.json["use_rslora"] == true;
        let divisor = if is_stabilized { (rank as f64).sqrt() } else { rank as f64 };
        Ok((rank as usize, (alpha / divisor) as f32))
    }

    /// PEFT takes the first pattern that matches, and sorts them as it saves. So if two differ, which
    /// of them it trained with is lost.
    fn by_pattern(&self, field: &str, patterns: &str, path: &str) -> Result<Json> {
        let mut found: Option<&Json> = None;
        for (pattern, value) in self.json[patterns].as_object().into_iter().flatten() {
            let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$")).map_err(|error| {
                self.refusal(format_args!("`{patterns}` has {pattern:?}: {error}"))
            })?;
            if !regex.is_match(path) {
                continue;
            }
            if found.replace(value).is_some_and(|first| first.as_f64() != value.as_f64()) {
                return Err(self.refusal(format_args!("`{patterns}` gives {path:?} two values")));
            }
        }
        const DEFAULT: u64 = 8;
        Ok(found.or(self.json.get(field)).cloned().unwrap_or(json!(DEFAULT)))
    }
}
