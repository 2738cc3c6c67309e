//! The quantised weights of a checkpoint that is being opened.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::config::{Claim, MODELOPT_FILE};
use super::description::MAX_BLOCK;
use super::recognize::ABSMAX;
use super::{Description, Quantization, Role, Spec, Specs, StatedShapes, Storage};
use crate::Result;
use crate::checkpoint::Format;
use crate::checkpoint::catalog::Catalog;
use crate::checkpoint::dtypes::{is_castable, is_fp8};
use crate::checkpoint::error::damaged;
use crate::checkpoint::expr::Expr;
use crate::checkpoint::files::parse_json;
use crate::checkpoint::formats::model_config;
use crate::checkpoint::formats::model_config::CONFIG;
use crate::checkpoint::stored::StoredTensor;
use crate::shard::names::SCALE_SUFFIX;

/// The attached file with the descriptions that a model's configuration has no room for.
pub(crate) const RECORDS: &str = "fused_moe_quant_config.json";

/// The contents of [`RECORDS`].
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Records {
    pub weights: BTreeMap<String, Arc<Description>>,
}

fn spec(tensor: &StoredTensor) -> Spec<'_> {
    Spec { dtype: tensor.dtype, shape: &tensor.shape, block: tensor.block }
}

/// Completes a catalog that has its attached files, and is not yet in use.
pub(crate) fn recognize(catalog: &mut Catalog) -> Result<()> {
    let is_sign =
        |tensor: &Arc<StoredTensor>| spec(tensor).may_be_codes() || tensor.key.ends_with(ABSMAX);
    if !catalog.tensors.values().any(is_sign) {
        return Ok(());
    }
    let claim = match claim(catalog) {
        // Any bytes may be attached to a save, and only a conversion depends on them.
        Err(_) if catalog.format == Format::Native => Claim::default(),
        claim => claim?,
    };
    let found = Quantization::of_catalog(catalog, Arc::new(claim))?;
    for unknown in found.unknown.iter().filter(|_| catalog.format != Format::Native) {
        check_configured_block(catalog, &found.claim, &unknown.keys[0])?;
    }
    for (key, description) in &found.weights {
        if let Some(codes) = catalog.tensors.get_mut(&**key).and_then(Arc::get_mut) {
            codes.block = description.fp8_block();
        }
    }
    if let Some(first) = found.unknown.first() {
        let more = found.unknown.len() - 1;
        let others = if more > 0 { format!(", as are {more} more") } else { String::new() };
        catalog.notes.push(format!("{}{others}", first.about()));
    }
    catalog.quantization = found;
    Ok(())
}

fn claim(catalog: &Catalog) -> Result<Claim> {
    let read = |name| match catalog.attachments.get(name) {
        Some(file) => model_config::parse(&file.path, &file.read_all()?),
        None => Ok(Json::Null),
    };
    Ok(Claim::of(&read(CONFIG)?, &read(MODELOPT_FILE)?))
}

/// A grid of float scales that does not fit the configured block is no other layout, but damage.
fn check_configured_block(catalog: &Catalog, claim: &Claim, key: &str) -> Result<()> {
    let is_grid = |scales: &Arc<StoredTensor>| is_castable(scales.dtype) && scales.shape.len() >= 2;
    let has_grid = catalog.tensors.get(&format!("{key}{SCALE_SUFFIX}")).is_some_and(is_grid);
    match (claim.fp8_block, catalog.attachments.get(CONFIG)) {
        (Some(block), Some(config)) if is_fp8(catalog.tensors[key].dtype) && has_grid => {
            check_block(catalog, key, block, &config.path)
        }
        _ => Ok(()),
    }
}

/// Checks that FP8 codes have a scale for each block, as the file `source` says.
fn check_block(catalog: &Catalog, key: &str, block: [usize; 2], source: &Path) -> Result<()> {
    let fault =
        |cause: String| damaged(source, format_args!("{key:?} in blocks of {block:?}: {cause}"));
    if block.iter().any(|side| !(1..=MAX_BLOCK).contains(side)) {
        return Err(fault(format!(
            "a tensor cannot have such blocks: they span two axes, with sides of 1 to {MAX_BLOCK}"
        )));
    }
    let scales = format!("{key}{SCALE_SUFFIX}");
    let parts =
        [key, &scales].into_iter().filter_map(|key| Some((key, spec(catalog.tensors.get(key)?))));
    Description::published(Storage::Fp8ScaleInv, block, key, &parts.collect(), None)
        .map(drop)
        .map_err(fault)
}

impl Quantization {
    /// What a catalog's tensors are, if this is what its model claims.
    pub fn of_catalog(catalog: &Catalog, claim: Arc<Claim>) -> Result<Self> {
        let tensors: Specs =
            catalog.tensors.iter().map(|(key, tensor)| (&**key, spec(tensor))).collect();
        let mut known = BTreeMap::new();
        if let Some(file) = catalog.attachments.get(RECORDS) {
            known = parse_json::<Records>(&file.path, &file.read_all()?)?.weights;
            // A program may have saved other tensors beside the attached files that it found.
            known.retain(|key, description| {
                let codes = description.storage.key(key, Role::Codes).unwrap_or_default();
                tensors
                    .get(&*codes)
                    .is_some_and(|codes| codes.may_be_codes() && codes.block.is_none())
            });
            for (key, description) in &known {
                let misfit = |cause| damaged(&file.path, format_args!("{key:?}: {cause}"));
                description.fit(key, &tensors).map_err(misfit)?;
            }
        }
        let stated = StatedShapes::read(&tensors, |key| Expr::stored(&catalog.tensors[key]));
        Ok(Self::find(&tensors, claim, &stated, known))
    }
}

impl Catalog {
    /// Gives FP8 codes their block, as the file `source` says. The catalog is not yet in use.
    pub fn link_scales(&mut self, key: &str, block: [usize; 2], source: &Path) -> Result<()> {
        check_block(self, key, block, source)?;
        let codes = self.tensors.get_mut(key).and_then(Arc::get_mut);
        codes.expect("the codes are there, and not shared").block = Some(block);
        Ok(())
    }
}
