//! `inspect --json`.

use fused_moe::checkpoint::{Checkpoint, PieceInfo, TensorInfo};
use fused_moe::shard::Value;
use serde_json::{Value as Json, json};

use crate::text::is_unprintable;

pub fn describe(checkpoint: &Checkpoint) -> String {
    let value =
        |value: &Value| value.to_string().parse::<Json>().expect("a value displays as JSON");
    let name =
        |path: &std::path::Path| path.file_name().map(|name| name.to_string_lossy().into_owned());
    let piece = |PieceInfo { piece, file, rank, .. }: PieceInfo<'_>| json!({"offset": piece.offset(), "shape": piece.shape(), "file": name(file), "rank": rank});
    let tensor = |tensor: TensorInfo<'_>| {
        let pieces: Json = tensor.pieces().into_iter().map(piece).collect();
        let dtype = tensor.dtype().name();
        let shape = tensor.shape();
        let bytes = tensor.bytes();
        let quantization = checkpoint.quantization(tensor.key());
        json!({"dtype": dtype, "shape": shape, "bytes": bytes, "block": tensor.block(), "quantization": quantization, "pieces": pieces})
    };
    let list = |values: &[Value]| values.iter().map(value).collect::<Json>();
    let all = json!({
        "path": checkpoint.path().to_string_lossy(),
        "format": checkpoint.format().to_string(),
        "checksums": checkpoint.has_checksums(),
        "bytes": crate::inspect::total_bytes(checkpoint.tensors()),
        "files": checkpoint.files().map(name).collect::<Json>(),
        "tensors": checkpoint.tensors().map(|info| (info.key(), tensor(info))).collect::<Json>(),
        "values": checkpoint.values().map(|(key, found)| (key, value(found))).collect::<Json>(),
        "rank_values": checkpoint.rank_values().map(|(key, found)| (key, list(found))).collect::<Json>(),
        "attachments": checkpoint.attachments().collect::<Json>(),
        "notes": checkpoint.notes(),
    });
    escaped(&all.to_string())
}

/// JSON leaves some control characters bare. They occur only in strings, where `\u` means the same.
pub fn escaped(json: &str) -> String {
    let mut out = String::with_capacity(json.len());
    for c in json.chars() {
        if matches!(c, ' '..='~') || !is_unprintable(c) {
            out.push(c);
        } else {
            out.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
        }
    }
    out
}
