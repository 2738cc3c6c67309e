//! A head that is the embedding. A fine-tune that replaces one of them must move both.

use serde_json::Value as Json;

use super::converted::SourceTensors;
use crate::Result;
use crate::checkpoint::aoa::SourceTensor;
use crate::checkpoint::load::ties::is_same_in;
use crate::error::ensure;
use crate::shard::rect::Rect;

const EMBEDDINGS: [&str; 5] =
    ["embed_tokens", "tok_embeddings", "word_embeddings", "embeddings", "wte"];

/// The shortest key of a weight of one of these modules.
fn weight_of(modules: &[&str], own: &SourceTensors, base: &SourceTensors) -> Option<String> {
    let fits = |key: &&String| {
        let module = key.strip_suffix(".weight").and_then(|path| path.rsplit('.').next());
        module.is_some_and(|module| modules.contains(&module))
    };
    own.keys().chain(base.keys()).filter(fits).min_by_key(|key| key.len()).cloned()
}

fn are_equal(a: &SourceTensor, b: &SourceTensor) -> Result<bool> {
    let is_alike = a.expr.dtype == b.expr.dtype && a.expr.shape == b.expr.shape;
    Ok(is_alike && is_same_in(&a.expr, &b.expr, [Rect::whole(&a.expr.shape)])?)
}

/// Gives the head's key, if it may be added to a base that stores only the embedding. `config` is
/// the one that the result will have.
pub(super) fn keep_tied(
    own: &mut SourceTensors,
    base: &SourceTensors,
    config: Option<&Json>,
) -> Result<Option<String>> {
    let head = weight_of(&["lm_head"], own, base);
    let Some((head, embedding)) = head.zip(weight_of(&EMBEDDINGS, own, base)) else {
        return Ok(None);
    };
    let setting = |config: &Json| config["tie_word_embeddings"].as_bool();
    let is_tied = config.and_then(|all| setting(all).or_else(|| setting(&all["text_config"])));
    if is_tied != Some(true) || !own.contains_key(&head) && !own.contains_key(&embedding) {
        return Ok(own.contains_key(&embedding).then_some(head));
    }
    if let Some((a, b)) = base.get(&head).zip(base.get(&embedding)) {
        // transformers does not tie what is stored with two values.
        if !are_equal(a, b)? {
            return Ok(None);
        }
        if !own.contains_key(&head) {
            own.insert(head, own[&embedding].clone());
            return Ok(None);
        }
    }
    let new_embedding = own.get(&embedding).or(base.get(&embedding));
    let Some((a, b)) = own.get(&head).zip(new_embedding) else { return Ok(None) };
    ensure!(
        are_equal(a, b)?,
        "config.json ties {head:?} to {embedding:?}, but they would differ. If the head is both, \
         give `--rules` the rule `{head} -> {embedding}`. If they were trained apart, set \
         `tie_word_embeddings` to false"
    );
    Ok(Some(head))
}
