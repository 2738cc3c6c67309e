//! Plain Python data as a [`Value`].

use std::collections::BTreeMap;

use super::{CallField, CollectionKind, Object, PickleNode, numpy};
use crate::shard::Value;

impl Object<'_> {
    /// The value, or why there is none. `source` holds the pickle. The value's memory is taken from
    /// `budget`, as each use of a shared object makes a copy.
    pub fn to_value(self, source: &[u8], budget: &mut usize) -> Result<Value, String> {
        Converter { source, budget }.value(self, Value::MAX_DEPTH)
    }
}

struct Converter<'a> {
    source: &'a [u8],
    budget: &'a mut usize,
}

impl Converter<'_> {
    fn spend(&mut self, bytes: usize) -> Result<(), String> {
        let left = self.budget.checked_sub(bytes);
        *self.budget = left.ok_or("it would take too much memory")?;
        Ok(())
    }

    fn text(&mut self, text: &str) -> Result<String, String> {
        self.spend(text.len()).map(|()| text.to_owned())
    }

    fn value(&mut self, object: Object<'_>, depth: usize) -> Result<Value, String> {
        self.spend(size_of::<Value>())?;
        let inner = || {
            let too_deep = || format!("it is nested more than {} deep", Value::MAX_DEPTH);
            depth.checked_sub(1).ok_or_else(too_deep)
        };
        let other = || format!("it holds {object}");
        if let Some(value) = object.as_int().map(Value::Int).or_else(|| numpy::scalar(object)) {
            return Ok(value);
        }
        if let Some(text) = object.as_text() {
            return self.text(text).map(Value::Text);
        }
        if object.call_field(CallField::State).is_some_and(|state| !state.is_none()) {
            return Err(other());
        }
        if let Some(dict) = object.as_dict() {
            let depth = inner()?;
            let mut map = BTreeMap::new();
            for (key, value) in object.entries(dict) {
                let key = key.as_text().ok_or_else(|| format!("it has {key} as a key"))?;
                // A map's first entry allocates room for many.
                self.spend(if map.is_empty() { 640 } else { 64 })?;
                map.insert(self.text(key)?, self.value(value, depth)?);
            }
            return Ok(Value::Map(map));
        }
        match object.node() {
            PickleNode::None => Ok(Value::Null),
            PickleNode::Bool(value) => Ok(Value::Bool(value)),
            PickleNode::Float(value) => Ok(Value::Float(value)),
            PickleNode::Collection(CollectionKind::Tuple | CollectionKind::List, span, _) => {
                let depth = inner()?;
                let items = object.members(span).map(|item| self.value(item, depth));
                items.collect::<Result<_, _>>().map(Value::List)
            }
            _ if object.class() == Some(("torch", "Size")) => {
                inner()?;
                let dims = object.dims().map_err(|_| other())?;
                self.spend(dims.len() * size_of::<Value>())?;
                Ok(dims.into_vec().into())
            }
            _ => {
                let bytes = self.bytes(object).ok_or_else(other)?;
                self.spend(bytes.len()).map(|()| Value::Bytes(bytes))
            }
        }
    }

    fn bytes(&self, mut object: Object<'_>) -> Option<Vec<u8>> {
        if let Some(("builtins" | "__builtin__", "bytes" | "bytearray")) = object.class() {
            if object.arguments::<0>().is_ok() {
                return Some(Vec::new());
            }
            [object] = object.arguments().ok()?;
        }
        match object.payload() {
            Some(range) => {
                Some(self.source.get(range.start as usize..range.end as usize)?.to_vec())
            }
            None => object.encoded_bytes(usize::MAX),
        }
    }
}
