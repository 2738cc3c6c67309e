//! A model's `config.json`: its family, and its values for one layer.

use std::fmt::Display;
use std::path::PathBuf;

use serde_json::Value as Json;

use super::families::{FAMILIES, REFUSED};
use super::family::{Family, Setting};
use crate::checkpoint::Checkpoint;
use crate::checkpoint::error::unsupported;
use crate::checkpoint::formats::model_config::{self, CONFIG};
use crate::{Error, Result};

const MAX_SIZE: usize = 1 << 22;

pub(super) struct Config {
    path: PathBuf,
    pub whole: Json,
    pub model_type: String,
    pub family: &'static Family,
}

/// What a setting can be.
pub(super) trait Value<'a>: Copy + PartialEq {
    const EXPECTED: &'static str;
    /// What `null` means, if that is not the default.
    const NULL: Option<Self> = None;

    fn of(json: &'a Json) -> Option<Self>;
}

impl Value<'_> for usize {
    const EXPECTED: &'static str = "a whole number up to 4194304";

    fn of(json: &Json) -> Option<Self> {
        let is_size = |size: &f64| size.fract() == 0.0 && (0.0..=MAX_SIZE as f64).contains(size);
        json.as_f64().filter(is_size).map(|size| size as usize)
    }
}

impl Value<'_> for f32 {
    const EXPECTED: &'static str = "a finite number that is not negative";

    fn of(json: &Json) -> Option<Self> {
        json.as_f64().map(|number| number as f32).filter(|n| n.is_finite() && *n >= 0.0)
    }
}

impl Value<'_> for bool {
    const EXPECTED: &'static str = "true or false";
    const NULL: Option<Self> = Some(false);

    fn of(json: &Json) -> Option<Self> {
        json.as_bool()
    }
}

impl<'a> Value<'a> for &'a str {
    const EXPECTED: &'static str = "a name";

    fn of(json: &'a Json) -> Option<Self> {
        json.as_str()
    }
}

impl Config {
    pub fn of(checkpoint: &Checkpoint) -> Result<Self> {
        let path = checkpoint.path().join(CONFIG);
        let whole = model_config::parse(&path, &checkpoint.attachment(CONFIG)?)?;
        let Some(model_type) = whole["model_type"].as_str().map(str::to_owned) else {
            return Err(unsupported(&path, "it has no `model_type`"));
        };
        let is_named = |family: &&Family| match model_type.strip_prefix(family.name) {
            Some("_text") => family.multimodal.is_some(),
            rest => rest == Some(""),
        };
        let Some(family) = FAMILIES.iter().find(is_named) else {
            let cause = match REFUSED.iter().find(|refused| refused.0 == model_type) {
                Some(refused) => refused.1.to_owned(),
                None => format!("the families are {}", FAMILIES.map(|known| known.name).join(", ")),
            };
            return Err(unsupported(&path, format!("its `model_type` is {model_type:?}: {cause}")));
        };
        Ok(Self { path, whole, model_type, family })
    }

    /// The path of the layers among transformers' modules.
    pub fn module_root(&self) -> &'static str {
        let class = self.whole["architectures"][0].as_str().unwrap_or_default();
        match self.family.multimodal.filter(|_| self.model_type == self.family.name) {
            Some(_) if class.ends_with("Model") => "language_model.layers.",
            Some(root) => root,
            None if class.ends_with("Model") => "layers.",
            None => "model.layers.",
        }
    }

    /// The part about the language model.
    pub fn text(&self) -> &Json {
        let is_nested = self.family.multimodal.is_some() && self.model_type == self.family.name;
        if is_nested { &self.whole["text_config"] } else { &self.whole }
    }

    pub fn refusal(&self, cause: impl Display) -> Error {
        unsupported(&self.path, cause)
    }

    /// A list has a value for each layer.
    pub fn get<'a, T: Value<'a>>(&'a self, setting: Setting<T>, layer: usize) -> Result<T> {
        let mut found: Option<(&str, T)> = None;
        for key in setting.keys {
            let Some(value) = self.value(key, layer)? else { continue };
            if let Some((alias, _)) = found.filter(|first| first.1 != value) {
                return Err(self.refusal(format_args!("`{alias}` and its alias `{key}` differ")));
            }
            found = Some((key, value));
        }
        let value = found.map(|found| found.1).or(setting.default);
        value.ok_or_else(|| self.refusal(format_args!("it has no `{}`", setting.keys[0])))
    }

    fn value<'a, T: Value<'a>>(&'a self, key: &str, layer: usize) -> Result<Option<T>> {
        let mut overrides = self.text()["per_layer_config"].as_object().into_iter().flatten();
        if overrides.any(|(at, own)| at.parse() == Ok(layer) && own.get(key).is_some()) {
            return Err(self.refusal(format_args!(
                "`per_layer_config` gives layer {layer} its own `{key}`, which is not supported"
            )));
        }
        let json = match self.text().get(key) {
            None => return Ok(None),
            Some(Json::Null) => return Ok(T::NULL),
            Some(Json::Array(by_layer)) => by_layer.get(layer).ok_or_else(|| {
                self.refusal(format_args!("the list `{key}` has no value for layer {layer}"))
            })?,
            Some(json) => json,
        };
        let wrong = || self.refusal(format_args!("`{key}` is {json}, expected {}", T::EXPECTED));
        T::of(json).map(Some).ok_or_else(wrong)
    }
}
