//! The index: the chunks of each tensor, and the archive of each chunk and value.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

use super::tensor;
use crate::checkpoint::formats::pickle::Object;
use crate::shard::rect::{Dims, Rect};
use crate::{DType, Result};

#[derive(Default)]
pub(super) struct DcpMetadata<'p> {
    pub tensors: Vec<(&'p str, DType, Dims)>,
    /// What each data file must hold.
    pub files: BTreeMap<&'p str, Vec<StorageItem<'p>>>,
}

/// An archive in a data file.
pub(super) struct StorageItem<'p> {
    pub key: &'p str,
    pub bytes: Range<u64>,
    /// The number of its tensor and its box, which is not empty. `None` for a value.
    pub chunk: Option<(usize, Rect)>,
}

/// The record of each archive, by its key and, for a chunk, its offset.
type Places<'p> = HashMap<(&'p str, Option<Dims>), Object<'p>>;

impl<'p> DcpMetadata<'p> {
    pub fn read(root: Object<'p>) -> Result<Self> {
        if !matches!(root.class(), Some((module, "Metadata")) if module.starts_with("torch.")) {
            return Err(root.is_not("PyTorch's Metadata"));
        }
        if let Some(version) = root.optional("version")?.map(Object::text).transpose()?
            && !version.starts_with("1.")
        {
            return Err(root.unsupported(format_args!("it has the version {version:?}, not 1")));
        }
        let mut places = Places::new();
        for (place, record) in root.field("storage_data")?.pairs()? {
            let offset = place.optional("offset")?.map(Object::dims).transpose()?;
            places.insert((place.field("fqn")?.text()?, offset), record);
        }
        let mut index = Self::default();
        let mut keys = HashSet::new();
        for (key, item) in root.field("state_dict_metadata")?.pairs()? {
            let key = key.text()?;
            if !keys.insert(key) {
                return Err(root.damaged(format_args!("it lists {key:?} twice")));
            }
            index
                .add(key, item, &mut places)
                .map_err(|error| error.about(format_args!("{key:?}")))?;
        }
        match places.keys().map(|&(key, _)| key).filter(|key| !keys.contains(key)).min() {
            Some(key) => Err(root.damaged(format_args!("{key:?} has a file but no description"))),
            None => Ok(index),
        }
    }

    fn add(&mut self, key: &'p str, item: Object<'p>, places: &mut Places<'p>) -> Result<()> {
        match item.class().map(|(_, name)| name) {
            Some("BytesStorageMetadata") => {
                let record = places.remove(&(key, None));
                return self.place(
                    key,
                    record.ok_or_else(|| item.damaged("the value has no file"))?,
                    None,
                );
            }
            Some("TensorStorageMetadata") => {}
            _ => return Err(item.is_not("the description of a tensor or a value")),
        }
        let properties = item.field("properties")?.state()?;
        let dtype = properties.items()?.next().ok_or_else(|| properties.is_not("a dtype"))?;
        let number = self.tensors.len();
        self.tensors.push((key, tensor::dtype(dtype)?, item.field("size")?.dims()?));
        for chunk in item.field("chunks")?.items()? {
            let offset = chunk.field("offsets")?.dims()?;
            let shape = chunk.field("sizes")?.dims()?;
            // Empty chunks may share an offset, and so an archive.
            if shape.contains(&0) {
                continue;
            }
            let record = places.remove(&(key, Some(offset.clone())));
            let record = record.ok_or_else(|| {
                chunk.damaged(format_args!("the chunk at {offset:?} has no file"))
            })?;
            self.place(key, record, Some((number, Rect { offset, shape })))?;
        }
        Ok(())
    }

    fn place(
        &mut self,
        key: &'p str,
        record: Object<'p>,
        chunk: Option<(usize, Rect)>,
    ) -> Result<()> {
        if let Some(transforms) = record.optional("transform_descriptors")?
            && let Some(transform) = transforms.items()?.next()
        {
            return Err(record.unsupported(format_args!(
                "its data is compressed or otherwise transformed, by {:?}: save it without extensions",
                transform.text()?
            )));
        }
        let start: u64 = record.field("offset")?.size()?;
        let len: u64 = record.field("length")?.size()?;
        let entry = StorageItem { key, bytes: start..start.saturating_add(len), chunk };
        self.files.entry(record.field("relative_path")?.text()?).or_default().push(entry);
        Ok(())
    }
}
