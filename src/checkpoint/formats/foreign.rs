//! Which files of a folder belong to a checkpoint in a foreign format.

use std::path::Path;

use super::model_files::ADAPTER;
use super::native::MANIFEST;
use super::sharded::is_pickle_or_archive;
use super::{companions, hf, paddle, safetensors, torch};
use crate::Result;
use crate::checkpoint::error::unsupported;

/// Whether a reader may start from a file of this name.
pub(crate) fn is_index(name: &str) -> bool {
    [MANIFEST, hf::INDEX, hf::SINGLE, ADAPTER].contains(&name) || name.ends_with(".metadata")
}

/// The files of the foreign checkpoint in a folder, its index first. They are to be deleted, so a
/// name is not enough: a file must also begin as one of that name does.
pub(crate) fn foreign_files(folder: &Path, names: &[String]) -> Result<Vec<String>> {
    let is_binary = |name: &&String| name.ends_with(".metadata") || name.ends_with(".distcp");
    let is_genuine = |name: &String| match name.ends_with(".safetensors") {
        true => safetensors::has_signature(&folder.join(name)).unwrap_or(true),
        false => !is_binary(&name) || is_pickle_or_archive(&folder.join(name)),
    };
    let mut genuine = names.to_vec();
    genuine.retain(is_genuine);
    let paddle = paddle::files_among(&genuine);
    let indexes: Vec<_> = paddle.iter().filter(|name| name.ends_with(".metadata")).collect();
    if indexes.len() > 1 {
        return Err(unsupported(
            folder,
            format_args!(
                "it holds several checkpoints, {indexes:?}, and only one is ever replaced"
            ),
        ));
    }
    // transformers would read these whatever they hold.
    let hf = hf::files_among(folder, names);
    let mut all = [paddle, torch::files_among(&genuine), hf].concat();
    let named = |wanted: &'static str| names.iter().filter(move |name| *name == wanted).cloned();
    if !all.iter().any(|name| is_index(name)) {
        all.splice(..0, named(ADAPTER));
    }
    all.extend(named(companions::STATE));
    Ok(all)
}
