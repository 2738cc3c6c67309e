//! The header of a safetensors file, which several formats use for their data.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::io::Write;
use std::ops::Range;
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::de::{self, MapAccess, Visitor};

use super::selection::{self, Selection};
use crate::checkpoint::error::{OnPath, caused_by, damaged, unsupported};
use crate::checkpoint::files;
use crate::checkpoint::output::{OutputFile, OutputTensor, Segment};
use crate::shard::rect::{Rect, checked_bytes};
use crate::{DType, Result};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// The one name that a tensor cannot have.
pub(crate) const METADATA: &str = "__metadata__";

const DTYPES: [(DType, Dtype, &str); 22] = [
    (DType::Bool, Dtype::BOOL, "BOOL"),
    (DType::U8, Dtype::U8, "U8"),
    (DType::I8, Dtype::I8, "I8"),
    (DType::U16, Dtype::U16, "U16"),
    (DType::I16, Dtype::I16, "I16"),
    (DType::U32, Dtype::U32, "U32"),
    (DType::I32, Dtype::I32, "I32"),
    (DType::U64, Dtype::U64, "U64"),
    (DType::I64, Dtype::I64, "I64"),
    (DType::F16, Dtype::F16, "F16"),
    (DType::BF16, Dtype::BF16, "BF16"),
    (DType::F32, Dtype::F32, "F32"),
    (DType::F64, Dtype::F64, "F64"),
    (DType::F8E4M3, Dtype::F8_E4M3, "F8_E4M3"),
    (DType::F8E5M2, Dtype::F8_E5M2, "F8_E5M2"),
    (DType::F8E8M0, Dtype::F8_E8M0, "F8_E8M0"),
    (DType::F8E4M3Fnuz, Dtype::F8_E4M3FNUZ, "F8_E4M3FNUZ"),
    (DType::F8E5M2Fnuz, Dtype::F8_E5M2FNUZ, "F8_E5M2FNUZ"),
    (DType::F4E2M1x2, Dtype::F4, "F4"),
    (DType::F6E2M3Bytes, Dtype::F6_E2M3, "F6_E2M3"),
    (DType::F6E3M2Bytes, Dtype::F6_E3M2, "F6_E3M2"),
    (DType::C64, Dtype::C64, "C64"),
];

pub(crate) fn dtype_name(dtype: DType) -> &'static str {
    DTYPES.iter().find(|row| row.0 == dtype).expect("the table has every type").2
}

pub(crate) fn dtype_named(name: &str) -> Option<DType> {
    DTYPES.iter().find(|row| row.2 == name).map(|row| row.0)
}

/// A header that has been checked against its file's length.
#[derive(Debug)]
pub(crate) struct Header {
    pub file_len: u64,
    /// The entries that were asked for.
    pub metadata: HashMap<String, String>,
    /// In the order of their data.
    pub entries: Vec<HeaderEntry>,
}

#[derive(Debug)]
pub(crate) struct HeaderEntry {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// Counted from the start of the file.
    pub bytes: Range<u64>,
}

/// Whether a file begins as this format does, whatever its name, or is too short to tell.
pub(crate) fn has_signature(path: &Path) -> Result<bool> {
    let mut start = [0; 9];
    let read = files::read_at(&files::open(path)?.0, &mut start, 0);
    Ok(read.is_err() || matches!(start, [_, _, _, _, 0, 0, 0, 0, b'{']))
}

/// Reads a header an entry at a time. The library's own reader first builds a tree of all of it,
/// which can take 50 times its size.
struct HeaderReader<'a> {
    metadata_keys: &'a [&'a str],
}

impl<'de> Visitor<'de> for HeaderReader<'_> {
    type Value = (HashMap<String, String>, BTreeMap<String, TensorInfo>);

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Self::Value, M::Error> {
        let mut metadata = None;
        let mut tensors = BTreeMap::new();
        let is_wanted = |key: &str| self.metadata_keys.contains(&key);
        while let Some(key) = map.next_key::<String>()? {
            if key == METADATA {
                if metadata.replace(map.next_value_seed(Selection::new(&is_wanted))?).is_some() {
                    return Err(de::Error::duplicate_field(METADATA));
                }
            } else {
                tensors.insert(key, map.next_value()?);
            }
        }
        Ok((metadata.unwrap_or_default(), tensors))
    }
}

/// Of `__metadata__`, it keeps only the entries with these keys.
pub(crate) fn read_header(path: &Path, metadata_keys: &[&str]) -> Result<Header> {
    let (file, file_len) = files::open(path)?;
    if file_len < 8 {
        return Err(damaged(path, format_args!("it is cut short: it has only {file_len} bytes")));
    }
    let mut prefix = [0; 8];
    files::read_at(&file, &mut prefix, 0).reading(path)?;
    let len = u64::from_le_bytes(prefix);
    if len == 0 {
        return Err(damaged(path, "it begins with zeros, as a download that has not finished may"));
    }
    if len > file_len - 8 {
        let cause = format_args!(
            "it is not a safetensors file, or it is cut short: \
             it has {file_len} bytes and claims a header of {len}"
        );
        return Err(damaged(path, cause));
    }
    if len > MAX_HEADER_BYTES {
        let cause = format_args!("its header has {len} bytes, and the limit is {MAX_HEADER_BYTES}");
        return Err(damaged(path, cause));
    }
    let invalid = |error: &dyn fmt::Display| {
        damaged(path, format_args!("its safetensors header is invalid: {error}"))
    };
    let (metadata, tensors) = selection::parse(
        &files::read_range(&file, path, 8..8 + len)?,
        HeaderReader { metadata_keys },
    )
    .map_err(|error| caused_by(invalid(&error), error))?;
    let mut tensors = Vec::from_iter(tensors);
    tensors.sort_by_key(|(_, info)| info.data_offsets);
    let header = Metadata::new(None, tensors).map_err(|error| caused_by(invalid(&error), error))?;
    let start = 8 + len;
    let whole = (8 + len).saturating_add(header.data_len() as u64);
    if file_len != whole {
        let short = if file_len < whole { "it is cut short: " } else { "" };
        let cause =
            format_args!("{short}it has {file_len} bytes, but its header describes {whole}");
        return Err(damaged(path, cause));
    }
    let mut entries = Vec::new();
    for (name, info) in header.tensors() {
        let Some(&(dtype, ..)) = DTYPES.iter().find(|row| row.1 == info.dtype) else {
            return Err(unsupported(path, format_args!("{name:?} has the type {}", info.dtype)));
        };
        let Some(shape) = with_last_axis(&info.shape, dtype.bits(), 8 * dtype.size()) else {
            let cause = format_args!("the rows of {name:?}, {:?}, end within a byte", info.shape);
            return Err(unsupported(path, cause));
        };
        checked_bytes(&shape, dtype)
            .map_err(|error| unsupported(path, format_args!("{name:?}: {error}")))?;
        let bytes = start + info.data_offsets.0 as u64..start + info.data_offsets.1 as u64;
        entries.push(HeaderEntry { name, dtype, shape, bytes });
    }
    entries.sort_unstable_by(|a, b| (a.bytes.start, &a.name).cmp(&(b.bytes.start, &b.name)));
    Ok(Header { file_len, metadata, entries })
}

/// A shape whose last axis counts units of `to` bits in place of `from`, if that comes out even. A
/// header counts packed numbers, and a [`DType`] their bytes.
fn with_last_axis(shape: &[usize], from: usize, to: usize) -> Option<Vec<usize>> {
    let mut shape = shape.to_vec();
    if from != to {
        let last = shape.last_mut()?;
        *last = last.checked_mul(from).filter(|bits| bits.is_multiple_of(to))? / to;
    }
    Some(shape)
}

/// Puts wide types first, so that every tensor is aligned although the format allows no gaps.
pub(crate) fn sort_for_alignment<T>(items: &mut [T], dtype: impl Fn(&T) -> DType) {
    items.sort_by_key(|item| Reverse(dtype(item).size()));
}

/// All that precedes the data of these tensors. Their keys are distinct and not [`METADATA`].
pub(crate) fn write_header<'a>(
    metadata: &[(&str, &str)],
    tensors: impl IntoIterator<Item = OutputTensor<'a>>,
) -> Vec<u8> {
    let quoted = |text: &str| serde_json::Value::from(text);
    let mut out = b"........{".to_vec();
    let mut add = |entry: fmt::Arguments<'_>| {
        let comma = if out.len() > 9 { "," } else { "" };
        write!(out, "{comma}{entry}").expect("a vector takes any write");
    };
    if !metadata.is_empty() {
        let pairs = metadata.iter().map(|&(key, value)| (key.to_owned(), quoted(value)));
        add(format_args!("\"{METADATA}\":{}", serde_json::Value::Object(pairs.collect())));
    }
    let mut end = 0;
    for tensor in tensors {
        let start = end;
        end += tensor.bytes();
        let key = quoted(tensor.key);
        // A rank's piece of 6-bit numbers may end within one.
        let counted = with_last_axis(tensor.shape, 8 * tensor.dtype.size(), tensor.dtype.bits());
        let dtype = dtype_name(if counted.is_some() { tensor.dtype } else { DType::U8 });
        let shape = serde_json::Value::from(counted.as_deref().unwrap_or(tensor.shape));
        add(format_args!(
            r#"{key}:{{"dtype":"{dtype}","shape":{shape},"data_offsets":[{start},{end}]}}"#
        ));
    }
    out.push(b'}');
    out.resize(out.len().next_multiple_of(8), b' ');
    let len = out.len() as u64 - 8;
    out[..8].copy_from_slice(&len.to_le_bytes());
    out
}

/// A file that holds the `chosen` ones of `tensors`, whole.
pub(crate) fn whole_tensors(
    name: String,
    metadata: &[(&str, &str)],
    tensors: &[OutputTensor<'_>],
    mut chosen: Vec<usize>,
) -> Result<OutputFile> {
    crate::error::ensure!(
        chosen.iter().all(|&i| tensors[i].key != METADATA),
        "safetensors has no place for a tensor named {METADATA:?}"
    );
    sort_for_alignment(&mut chosen, |&i| tensors[i].dtype);
    let header = Segment::Bytes(write_header(metadata, chosen.iter().map(|&i| tensors[i])));
    let data = |&tensor: &usize| Segment::Data { tensor, rect: Rect::whole(tensors[tensor].shape) };
    Ok(OutputFile { name, segments: [header].into_iter().chain(chosen.iter().map(data)).collect() })
}
