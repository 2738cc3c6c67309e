//! The index: the pieces of each tensor, and the files that hold them.

use std::collections::{BTreeMap, HashMap};

use super::names::DTYPES;
use crate::checkpoint::formats::pickle::Object;
use crate::shard::rect::{Dims, FlatRect, Rect};
use crate::{DType, Result};

pub(super) struct PaddleMetadata<'p> {
    pub tensors: Vec<PaddleTensor<'p>>,
    /// What each data file must hold.
    pub files: BTreeMap<&'p str, Vec<FilePiece>>,
    /// Whether it is from a release that may have written replicas without listing them.
    pub is_early: bool,
}

pub(super) struct PaddleTensor<'p> {
    pub key: &'p str,
    /// Early releases leave both out.
    pub dtype: Option<DType>,
    pub shape: Option<Dims>,
    /// Distinct. There is at least one.
    pub pieces: Vec<FlatRect>,
}

/// A piece in a file.
pub(super) struct FilePiece {
    pub tensor: usize,
    pub piece: usize,
    /// Whether another file has the copy that Paddle loads.
    pub is_spare: bool,
}

/// What tells a tensor's pieces apart in early releases.
fn piece_start(piece: &FlatRect) -> (&[usize], Option<[usize; 2]>) {
    (&piece.rect.offset, piece.flat_range.as_ref().map(|range| [range.start, range.end]))
}

fn piece_order(a: &FlatRect, b: &FlatRect) -> std::cmp::Ordering {
    (piece_start(a), &a.rect.shape).cmp(&(piece_start(b), &b.rect.shape))
}

/// Reads the fields that both records of a piece have.
fn read_piece(record: Object<'_>, shape: Option<Object<'_>>) -> Result<FlatRect> {
    let offset = record.field("global_offset")?.dims()?;
    let shape = shape.map(Object::dims).transpose()?.unwrap_or_default();
    let mut flat_range = None;
    if record.optional("is_flattened")?.map_or(Ok(false), Object::bool)? {
        let [start, stop] = record.field("flattened_range")?.tuple()?;
        flat_range = Some(start.size()?..stop.size()?);
    }
    Ok(FlatRect { rect: Rect { offset, shape }, flat_range })
}

impl<'p> PaddleMetadata<'p> {
    pub fn read(root: Object<'p>) -> Result<Self> {
        // The module has moved between releases.
        if !matches!(root.class(), Some((module, "Metadata")) if module.starts_with("paddle.")) {
            return Err(root.is_not("Paddle's Metadata"));
        }
        let mut places = HashMap::<_, Vec<_>>::new();
        for (place, file) in root.field("storage_metadata")?.pairs()? {
            places.entry(place.field("tensor_key")?.text()?).or_default().push((place, file));
        }
        let mut index = Self { tensors: Vec::new(), files: BTreeMap::new(), is_early: false };
        for (key, records) in root.field("state_dict_metadata")?.pairs()? {
            let key = key.text()?;
            let added = index.add(key, records, &places.remove(key).unwrap_or_default());
            added.map_err(|error| error.about(format_args!("{key:?}")))?;
        }
        match places.keys().min() {
            Some(key) => Err(root.damaged(format_args!("{key:?} has a file but no description"))),
            None => Ok(index),
        }
    }

    fn add(
        &mut self,
        key: &'p str,
        records: Object<'p>,
        places: &[(Object<'p>, Object<'p>)],
    ) -> Result<()> {
        let tensor = PaddleTensor::read(key, records)?;
        let mut is_stored = vec![false; tensor.pieces.len()];
        for &(place, file) in places {
            let shape = place.optional("local_shape")?;
            self.is_early |= shape.is_none();
            let wanted = read_piece(place, shape)?;
            let found = tensor.pieces.binary_search_by(|piece| match shape {
                Some(_) => piece_order(piece, &wanted),
                None => piece_start(piece).cmp(&piece_start(&wanted)),
            });
            let piece = found.map_err(|_| {
                let offset = &wanted.rect.offset;
                place.damaged(format_args!("a piece at {offset:?} has a file but no description"))
            })?;
            let is_spare = place.optional("replica_id")?.map_or(Ok(0u64), Object::size)? > 0;
            is_stored[piece] |= !is_spare;
            let entry = FilePiece { tensor: self.tensors.len(), piece, is_spare };
            self.files.entry(file.text()?).or_default().push(entry);
        }
        if let Some(lost) = is_stored.iter().position(|stored| !stored) {
            let offset = &tensor.pieces[lost].rect.offset;
            return Err(records.damaged(format_args!("the piece at {offset:?} has no file")));
        }
        self.tensors.push(tensor);
        Ok(())
    }
}

impl<'p> PaddleTensor<'p> {
    fn read(key: &'p str, records: Object<'p>) -> Result<Self> {
        let mut whole = None;
        let mut pieces = Vec::new();
        for record in records.items()? {
            let dtype = record.optional("dtype")?.map(dtype).transpose()?;
            let own = (dtype, record.optional("global_shape")?.map(Object::dims).transpose()?);
            if *whole.get_or_insert_with(|| own.clone()) != own {
                return Err(record.damaged("its pieces differ in their type or their global shape"));
            }
            pieces.push(read_piece(record, Some(record.field("local_shape")?))?);
        }
        let (dtype, shape) = whole.ok_or_else(|| records.damaged("it has no pieces"))?;
        pieces.sort_unstable_by(piece_order);
        pieces.dedup();
        pieces.shrink_to_fit();
        Ok(Self { key, dtype, shape, pieces })
    }
}

fn dtype(object: Object<'_>) -> Result<DType> {
    let name = object.text()?;
    let found = DTYPES.iter().find(|row| row.1 == name).map(|row| row.0);
    found.ok_or_else(|| object.unsupported(format_args!("a tensor has the type {name:?}")))
}
