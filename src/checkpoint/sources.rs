//! A checkpoint's tensors as rules see them, and what follows from applying rules.

use std::collections::{BTreeMap, HashSet};

use super::aoa::{Applied, DeclaredTensor, Rules, SourceTensor};
use super::catalog::Catalog;
use super::expr::Expr;
use super::formats::model_config;
use super::formats::model_config::CONFIG;
use super::plan::read_box;
use crate::Result;
use crate::shard::rect::Rect;

impl Catalog {
    /// The model's `config.json`, if there is a sound one.
    pub(super) fn config(&self) -> Option<serde_json::Value> {
        let file = self.attachments.get(CONFIG)?;
        model_config::parse(&file.path, &file.read_all().ok()?).ok()
    }
}

/// Applies rules, and completes their warnings with what only the data can tell.
pub(super) fn apply(
    rules: &Rules,
    catalog: &Catalog,
    sources: &BTreeMap<String, SourceTensor>,
    destination: Option<&BTreeMap<String, DeclaredTensor>>,
) -> Result<Applied> {
    rules.check_model(|| catalog.config())?;
    let mut applied = rules.apply(sources, destination)?;
    for (key, candidates) in &applied.should_agree {
        let read = |expr: &Expr| read_box::<u8>(expr, Rect::whole(&expr.shape));
        let values = candidates.iter().map(read).collect::<Result<HashSet<_>>>()?;
        if values.len() > 1 {
            applied.warnings.push(format!(
                "{key:?} has {} different values to choose from, and takes the first",
                values.len()
            ));
        }
    }
    Ok(applied)
}
