//! What transformers makes of an FP8 model, as of its release 5.27.

use std::collections::HashSet;

use serde_json::Value as Json;

use super::converted::ConvertedTensor;
use crate::checkpoint::expr::ExprOp;
use crate::checkpoint::formats::model_config::CONFIG;
use crate::checkpoint::quant::config::{Claim, TEXT_CONFIGS};
use crate::error::ensure;
use crate::shard::layout::is_expert_weight;
use crate::{Error, ErrorKind, Result};

pub(super) const CURE: &str =
    "Keep it in bf16 or in fused-moe's format, or pass --allow-unloadable";

/// The model types whose keys transformers cannot convert together with scales.
const WITHOUT_FP8: [&str; 3] = ["ernie4_5_vl_moe", "ernie4_5_moe_vl", "unlimited_ocr"];
/// Those whose configurations lack what its FP8 experts read.
const WITHOUT_FP8_EXPERTS: [&str; 2] = ["lfm2_moe", "nemotron_h"];
/// The matrices that it gathers into FP8 experts.
const GATHERED: [&str; 6] = ["gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"];

/// The one of these types that a model or its language model has.
fn type_among(config: &Json, types: &[&'static str]) -> Option<&'static str> {
    let parts = || TEXT_CONFIGS.iter().map(|name| &config[name]).chain([config]);
    types.iter().copied().find(|name| parts().any(|part| part["model_type"] == *name))
}

/// Whether transformers must be told to dequantise the model, as it would fail to build FP8 experts.
pub(super) fn must_dequantize(outputs: &[ConvertedTensor], config: &Json) -> bool {
    let is_left_apart = |output: &ConvertedTensor| {
        let name = output.key.trim_end_matches(".weight").rsplit('.').next().unwrap_or_default();
        is_expert_matrix(output) && output.expr.shape.len() == 2 && !GATHERED.contains(&name)
    };
    type_among(config, &WITHOUT_FP8_EXPERTS).is_some()
        || outputs.iter().any(|output| output.weight().is_some() && is_left_apart(output))
}

pub(super) fn is_expert_matrix(output: &ConvertedTensor) -> bool {
    is_expert_weight(&output.key, &output.expr.shape)
}

/// The one module that transformers has for all routed experts of a layer.
pub(super) fn experts_module(key: &str) -> String {
    let module = key.strip_suffix(".weight").unwrap_or(key);
    let parent = key.split_once(".experts.").or(module.rsplit_once('.'));
    parent.map_or("experts".into(), |(parent, _)| format!("{parent}.experts"))
}

/// Refuses FP8 weights that transformers would load with wrong values, with or without a GPU.
pub(super) fn check_fp8(outputs: &[ConvertedTensor], config: &Json, claim: &Claim) -> Result<()> {
    let refuse = |key: &str, cause: String| {
        let message = format!("transformers would load {key:?} wrongly, as {cause}. {CURE}");
        Err(Error::new(ErrorKind::Argument, message))
    };
    let misread_type = type_among(config, &WITHOUT_FP8);
    let mut quantized_experts = HashSet::new();
    for output in outputs {
        let Some((key, description)) = output.weight() else { continue };
        let is_expert = is_expert_weight(key, &description.shape);
        // DeepSeek-V3 is published with short blocks in its attention, and must come back as it was.
        let may_be_ours = is_expert || matches!(output.expr.op, ExprOp::Quantize { .. });
        let block = description.fixed_block();
        let is_short = |block: [usize; 2]| {
            let mut sides = description.shape.iter().zip(block);
            sides.any(|(&len, side)| len > side && !len.is_multiple_of(side))
        };
        if let Some(name) = misread_type {
            return refuse(key, format!("it cannot convert the keys of {name} in FP8"));
        } else if description.shape.len() > 2 {
            let cause = "it ignores the scales of stacked experts when it dequantises. Some models \
                         also load from a key for each expert, which --rules can make";
            return refuse(key, cause.into());
        } else if block.is_some() && claim.fp8_block.is_some() && block != claim.fp8_block {
            return refuse(
                key,
                format!("it is {description}, and {CONFIG} has room for one block size"),
            );
        } else if may_be_ours && block.is_some_and(is_short) {
            return refuse(key, format!("it is {description}, and its last blocks are short"));
        }
        quantized_experts.extend(is_expert.then(|| experts_module(key)));
    }
    let plain = outputs.iter().filter(|output| output.member.is_none() && is_expert_matrix(output));
    for ConvertedTensor { key, expr, .. } in plain {
        ensure!(
            !quantized_experts.contains(&experts_module(key)),
            "{key:?} is {}, but transformers takes all of a layer's experts for FP8 if some are: \
             add --quantize fp8 or --dequantize, or pass --allow-unloadable",
            expr.dtype
        );
    }
    Ok(())
}
