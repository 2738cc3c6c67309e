//! Compares the copies that a checkpoint has of one element. Everything else reads only one.

use super::read;
use crate::checkpoint::Format;
use crate::checkpoint::catalog::{Catalog, CatalogBuilder, Listing, Order, StoredPiece};
use crate::checkpoint::expr::Expr;
use crate::checkpoint::plan::{batches, read_box};
use crate::checkpoint::progress::Progress;
use crate::checkpoint::stored::StoredTensor;
use crate::shard::rect::Rect;
use crate::{Error, ErrorKind, Result};

const BATCH_BYTES: usize = 16 << 20;

/// The stored pieces of the tensors that have more elements in their files than in their shape.
pub(crate) struct PaddleReplicas<'a> {
    catalog: &'a Catalog,
    /// Each piece as a tensor of its own, under the position of its key in `keys`.
    pieces: Catalog,
    keys: Vec<String>,
}

fn elements(piece: &StoredPiece) -> usize {
    match &piece.order {
        Order::Flattened(range) => range.len(),
        _ => piece.rect.len(),
    }
}

impl<'a> PaddleReplicas<'a> {
    /// `None` for another format.
    pub fn of(catalog: &'a Catalog) -> Result<Option<Self>> {
        if catalog.format != Format::Paddle {
            return Ok(None);
        }
        let CatalogBuilder { files, tensors, .. } = read::with_replicas(&catalog.index)?;
        let mut builder = CatalogBuilder { files, ..CatalogBuilder::default() };
        let mut keys = Vec::new();
        for (key, Listing { dtype, shape, pieces, .. }) in tensors {
            let stored = pieces.iter().map(elements).fold(0, usize::saturating_add);
            if catalog.tensors.get(&key).is_none_or(|whole| stored <= whole.shape.iter().product())
            {
                continue;
            }
            for piece in pieces {
                let listing = Listing::new(dtype, &shape, vec![piece]);
                builder.tensors.insert(format!("{:020}", keys.len()), listing);
                keys.push(key.clone());
            }
        }
        Ok(Some(Self { catalog, pieces: builder.finish(Format::Paddle, &catalog.index)?, keys }))
    }

    /// How many bytes [`faults`](Self::faults) compares.
    pub fn bytes(&self) -> impl Iterator<Item = u64> {
        self.pieces.tensors.values().flat_map(|piece| {
            piece.chunks.items().iter().map(|(rect, _)| (rect.len() * piece.dtype.size()) as u64)
        })
    }

    /// One for each piece that is unlike what is read in its place.
    pub fn faults(&self, progress: &Progress<'_>) -> impl Iterator<Item = Error> {
        self.keys.iter().zip(self.pieces.tensors.values()).filter_map(|(key, piece)| {
            let read = Expr::stored(&self.catalog.tensors[key]);
            let copy = Expr::stored(piece);
            let boxes = piece.chunks.items().iter().map(|(rect, _)| ((), &copy, rect.clone()));
            let compare = |((), rect, _): ((), Rect, _)| {
                let bytes = read_box::<u8>(&copy, rect.clone())?;
                if bytes != read_box::<u8>(&read, rect.clone())? {
                    return Err(differs(key, piece, &rect));
                }
                progress.add(bytes.len());
                progress.proceed()
            };
            batches(boxes, BATCH_BYTES).flatten().try_for_each(compare).err()
        })
    }
}

fn differs(key: &str, piece: &StoredTensor, rect: &Rect) -> Error {
    let path = &piece.files[piece.chunks.items()[0].1.file].path;
    let cause = format!(
        "the replicas of {key:?} differ: {path:?} has other values in {rect} than the copy that is read"
    );
    Error::new(ErrorKind::Damaged, cause)
}
