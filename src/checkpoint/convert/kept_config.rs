//! A `config.json` that stays in the destination was written for the tensors that are replaced.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use super::converted::ConvertedTensor;
use crate::checkpoint::Checkpoint;
use crate::checkpoint::formats::model_config::CONFIG;
use crate::shard::layout::{experts_in, layer_in};
use crate::shard::rect::Rect;
use crate::{Error, ErrorKind, Result};

type Shapes<'a> = BTreeMap<&'a str, &'a [usize]>;

/// Refuses to keep a configuration that names a model, if the tensors there are another's than the
/// new ones. Where none can be read, the file is taken to have been put there for the new ones.
pub(super) fn check(folder: &Path, outputs: &[ConvertedTensor]) -> Result<()> {
    let Ok(checkpoint) = Checkpoint::open(folder) else { return Ok(()) };
    let catalog = &checkpoint.catalog;
    if catalog.config().is_none_or(|config| config["model_type"].is_null()) {
        return Ok(());
    }
    let old: Shapes = catalog.tensors.iter().map(|(key, old)| (&**key, &old.shape[..])).collect();
    let new: Shapes = outputs.iter().map(|new| (&*new.key, &new.expr.shape[..])).collect();
    // Packing changes a shape, and the configuration is told of that.
    let quantized = outputs.iter().filter(|new| new.member.is_some()).map(|new| &new.key);
    let quantized = quantized.chain(catalog.quantization.members.keys()).map(String::as_str);
    let Some(difference) = difference(&old, &new, &quantized.collect()) else { return Ok(()) };
    let path = folder.join(CONFIG);
    let message = format!(
        "the source has no {CONFIG}, and {path:?} is another model's: {difference}. Delete that \
         file, or give the source its own"
    );
    Err(Error::new(ErrorKind::Argument, message))
}

fn difference(old: &Shapes, new: &Shapes, quantized: &HashSet<&str>) -> Option<String> {
    for (key, shape) in new.iter().filter(|(key, _)| !quantized.contains(*key)) {
        if let Some(before) = old.get(key).filter(|before| *before != shape) {
            return Some(format!("{key:?} is {shape:?}, and was {before:?}"));
        }
    }
    let layers = |all: &Shapes| all.keys().filter_map(|key| layer_in(key)).max();
    let experts = |all: &Shapes| {
        let last = |(key, shape): (&&str, &&[usize])| experts_in(key, &Rect::whole(shape))?.last();
        all.iter().filter_map(last).max()
    };
    for (what, before, now) in
        [("layers", layers(old), layers(new)), ("experts", experts(old), experts(new))]
    {
        if before != now {
            let [before, now] = [before, now].map(|last| last.map_or(0, |last| last + 1));
            return Some(format!("there are {now} {what}, and there were {before}"));
        }
    }
    let is_related = new.keys().any(|key| old.contains_key(key));
    (!is_related && layers(new).is_none()).then(|| "no tensor has the name of one there".to_owned())
}
