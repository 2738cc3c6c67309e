//! The list of an FP8 model's modules that are not FP8. transformers takes all other linear layers
//! and experts for FP8. A name there also stands for the modules that start or end with it, and may
//! be a pattern.

use std::collections::{BTreeSet, HashSet};

use serde_json::{Value as Json, json};
use wildmatch::WildMatch;

use super::converted::ConvertedTensor;
use super::transformers::{experts_module, is_expert_matrix};
use crate::shard::layout::is_linear_weight;

const LIST: &str = "modules_to_not_convert";
/// The same under the name that vLLM reads. transformers reads it only if there is no [`LIST`].
const OTHER_LIST: &str = "ignored_layers";
const HEAD: &str = "lm_head";

fn listed(section: &Json) -> impl Iterator<Item = &str> {
    let lists = [LIST, OTHER_LIST].map(|name| section[name].as_array());
    lists.into_iter().flatten().flatten().filter_map(Json::as_str)
}

/// Lists have both globs and regular expressions, and little else of either than `*`.
fn pattern(name: &str) -> Option<WildMatch> {
    name.contains('*').then(|| WildMatch::new(&name.replace(".*", "*").replace("\\.", ".")))
}

/// The modules that a name is within, the nearest first.
fn parents(name: &str) -> impl Iterator<Item = &str> {
    name.rmatch_indices('.').map(|(dot, _)| &name[..dot])
}

fn endings(name: &str) -> impl Iterator<Item = &str> {
    name.match_indices('.').map(|(dot, _)| &name[dot + 1..])
}

/// The modules of a conversion's tensors.
pub(super) struct Modules<'a> {
    outputs: &'a [ConvertedTensor],
    /// Those that hold a quantised weight, at any depth.
    quantized: HashSet<&'a str>,
}

impl<'a> Modules<'a> {
    pub fn of(outputs: &'a [ConvertedTensor]) -> Self {
        let weights = outputs.iter().filter_map(ConvertedTensor::weight);
        Self { outputs, quantized: weights.flat_map(|(key, _)| parents(key)).collect() }
    }

    /// The modules of the chosen tensors that are weights, and not quantised.
    fn floats(&self, is_chosen: impl Fn(&ConvertedTensor) -> bool) -> BTreeSet<String> {
        let is_float = |module: &String| !self.quantized.contains(&**module);
        let module = |output: &ConvertedTensor| {
            let experts = is_expert_matrix(output).then(|| experts_module(&output.key));
            let own = || output.key.strip_suffix(".weight").map(str::to_owned);
            experts.filter(is_float).or_else(own).filter(is_float)
        };
        let chosen =
            self.outputs.iter().filter(|output| output.member.is_none() && is_chosen(output));
        chosen.filter_map(module).collect()
    }

    /// Lists every module that is not quantised. A tied head is a module without a tensor.
    pub fn list_all(&self, section: &mut Json, is_tied: bool) {
        let mut names = self.floats(|_| true);
        names.extend((is_tied && !self.quantized.contains(HEAD)).then(|| HEAD.to_owned()));
        self.write(section, &names);
    }

    /// Lists the usual linear layers, the experts and the `others` that would pass for FP8. A
    /// published list has none of those, and stays as it is.
    pub fn list_missing(&self, section: &mut Json, others: impl Fn(&ConvertedTensor) -> bool) {
        let is_linear = |output: &ConvertedTensor| {
            output.expr.shape.len() == 2 && is_linear_weight(&output.key)
        };
        let mut names =
            self.floats(|output| is_linear(output) || is_expert_matrix(output) || others(output));
        let exact = HashSet::<&str>::from_iter(listed(section));
        let patterns = Vec::from_iter(listed(section).filter_map(pattern));
        names.retain(|name| {
            let is_named = |module: &str| {
                exact.contains(module) || patterns.iter().any(|all| all.matches(module))
            };
            !parents(name).chain(endings(name)).chain([&**name]).any(is_named)
        });
        if !names.is_empty() {
            // Without a list, transformers leaves the head out by itself.
            names.extend(
                (exact.is_empty() && !self.quantized.contains(HEAD)).then(|| HEAD.to_owned()),
            );
            self.write(section, &names);
        }
    }

    /// Adds names to a `quantization_config`, and takes out any that cover a quantised weight.
    fn write(&self, section: &mut Json, added: &BTreeSet<String>) {
        let ends = HashSet::<&str>::from_iter(self.quantized.iter().flat_map(|name| endings(name)));
        let is_true = |name: &&str| match pattern(name) {
            Some(pattern) => !self.quantized.iter().any(|module| pattern.matches(module)),
            None => !self.quantized.contains(name) && !ends.contains(name),
        };
        let names = BTreeSet::from_iter(
            listed(section).filter(is_true).chain(added.iter().map(String::as_str)),
        );
        if names != listed(section).collect() {
            let names = json!(names);
            section.get_mut(OTHER_LIST).into_iter().for_each(|other| *other = names.clone());
            section[LIST] = names;
        }
    }
}
