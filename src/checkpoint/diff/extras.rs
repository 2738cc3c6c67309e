//! Comparing what two checkpoints have besides tensors.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value as Json;

use super::report::Diff;
use crate::Result;
use crate::checkpoint::data_file::{Content, DataFile};
use crate::checkpoint::formats::companions::MAX_ATTACHMENT_BYTES;
use crate::checkpoint::formats::model_config;
use crate::checkpoint::formats::model_files::{is_among, is_documentation};
use crate::checkpoint::{Checkpoint, Format};
use crate::shard::Value;

struct Comparison<'a> {
    sides: [&'a Checkpoint; 2],
    found: &'a mut Diff,
}

pub(super) fn compare(sides: [&Checkpoint; 2], found: &mut Diff) -> Result<()> {
    let [a, b] = sides.map(|side| &side.catalog);
    let mut comparison = Comparison { sides, found };
    let values = [&a.extras.values, &b.extras.values];
    comparison.maps("a value", values, |_| true, |_, x, y| Ok(value_change(x, y)))?;
    let lists = [&a.extras.rank_values, &b.extras.rank_values];
    comparison.maps("per-rank values", lists, |_| true, |_, x, y| Ok(list_change(x, y)))?;
    let files = [&a.attachments, &b.attachments];
    comparison.maps("a file", files, is_needed, file_change)?;
    for (key, x) in &a.extras.names {
        if let Some(y) = b.extras.names.get(key).filter(|y| x != *y) {
            found.add(key, format!("the generated name {x:?} against {y:?}"), false);
        }
    }
    Ok(())
}

impl Comparison<'_> {
    fn maps<T>(
        &mut self,
        what: &str,
        maps: [&BTreeMap<String, T>; 2],
        is_needed: fn(&str) -> bool,
        change: fn(&str, &T, &T) -> Result<Option<String>>,
    ) -> Result<()> {
        for key in BTreeSet::from_iter(maps.iter().flat_map(|map| map.keys())) {
            if let [Some(x), Some(y)] = maps.map(|map| map.get(key)) {
                change(key, x, y)?.into_iter().for_each(|text| self.found.add(key, text, false));
                continue;
            }
            let holder = usize::from(maps[1].contains_key(key));
            let has_no_place = self.sides[1 - holder].format() == Format::Safetensors;
            let text = format!("{what} only in {:?}", self.sides[holder].path);
            self.found.add(key, text, has_no_place || !is_needed(key));
        }
        Ok(())
    }
}

/// A safetensors file that no index names is read by neither this crate nor transformers.
fn is_needed(name: &str) -> bool {
    !is_documentation(name) && !is_among(&["*.safetensors"], name)
}

fn value_change(x: &Value, y: &Value) -> Option<String> {
    (x != y).then(|| format!("the value {} against {}", x.brief(), y.brief()))
}

fn list_change(x: &[Value], y: &[Value]) -> Option<String> {
    if x.len() != y.len() {
        return Some(format!("values of {} ranks against {}", x.len(), y.len()));
    }
    let on_rank = |(rank, (x, y))| Some(format!("on rank {rank}, {}", value_change(x, y)?));
    x.iter().zip(y).enumerate().find_map(on_rank)
}

fn file_change(name: &str, x: &DataFile, y: &DataFile) -> Result<Option<String>> {
    const SHOWN: usize = 10;
    if Content::File(x).equals(y)? {
        return Ok(None);
    }
    let parse = |file: &DataFile| {
        let is_json = name.ends_with(".json") && file.len <= MAX_ATTACHMENT_BYTES;
        let bytes = is_json.then(|| file.read_all()).transpose()?;
        Ok::<_, crate::Error>(bytes.and_then(|bytes| model_config::parse(&file.path, &bytes).ok()))
    };
    let (Some(Json::Object(x)), Some(Json::Object(y))) = (parse(x)?, parse(y)?) else {
        return Ok(Some("the files differ".into()));
    };
    let keys = BTreeSet::from_iter(x.keys().chain(y.keys()));
    let keys =
        Vec::from_iter(keys.into_iter().filter(|key| x.get(*key) != y.get(*key)).take(SHOWN));
    Ok((!keys.is_empty()).then(|| format!("the files differ, as in {keys:?}")))
}
