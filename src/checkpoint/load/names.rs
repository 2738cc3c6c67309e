//! The keys that stored tensors have in this run, where parameters have other generated names.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use crate::Result;
use crate::checkpoint::catalog::Catalog;
use crate::checkpoint::stored::StoredTensor;
use crate::comm::Communicator;
use crate::comm::messages::{all_gather, gather};
use crate::error::mismatch;
use crate::shard::NameTable;

type Names = BTreeMap<String, String>;

/// This rank's table, with the names that only other ranks have: a save takes their union too, and
/// a key must mean the same on all. Every rank calls this, with the same `saved` names.
pub(super) fn complete_table<'a>(
    comm: &mut dyn Communicator,
    saved: &Names,
    own: Option<&'a NameTable>,
) -> Result<Option<Cow<'a, NameTable>>> {
    if saved.is_empty() {
        return Ok(None);
    }
    let is_complete = own.map(|own| saved.keys().all(|name| own.generated.contains_key(name)));
    let all = all_gather(comm, Ok(is_complete))?;
    if all.iter().all(Option::is_none) || all.iter().all(|other| *other == Some(true)) {
        return Ok(own.map(Cow::Borrowed));
    }
    let own = own.map(|own| own.generated.clone()).unwrap_or_default();
    let union: Names = gather(comm, Ok(own.clone()))?.into_iter().flatten().flatten().collect();
    let mut generated = all_gather(comm, Ok(union))?.swap_remove(0);
    generated.extend(own);
    Ok(Some(Cow::Owned(NameTable { generated })))
}

pub(super) fn renamed<'a>(
    catalog: &'a Catalog,
    names: Option<&NameTable>,
) -> Result<Cow<'a, BTreeMap<String, Arc<StoredTensor>>>> {
    let Some(names) = names.filter(|_| !catalog.extras.names.is_empty()) else {
        return Ok(Cow::Borrowed(&catalog.tensors));
    };
    let translator = NameTable::translator(&catalog.extras.names, names)?;
    let mut tensors = BTreeMap::new();
    for (key, tensor) in &catalog.tensors {
        if let Some(twin) = tensors.insert(translator.key(key).into_owned(), tensor.clone()) {
            return Err(mismatch(format!(
                "{:?} and {key:?} are both {:?} in this run",
                twin.key,
                translator.key(key)
            )));
        }
    }
    Ok(Cow::Owned(tensors))
}
