//! `inspect` for people. The summary comes last, where it stays on the screen.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use fused_moe::checkpoint::{Checkpoint, PieceInfo, TensorInfo};
use fused_moe::shard::Value;

use crate::json::escaped;
use crate::text::{count, runs, shortened, shown, size, table};

/// Beyond these, tensors that differ only in their numbers share a line, and ranks are left out.
const LISTED_TENSORS: usize = 64;
const LISTED_RANKS: usize = 32;
const BAR: u128 = 20;

pub fn total_bytes<'a>(tensors: impl Iterator<Item = TensorInfo<'a>>) -> u64 {
    tensors.fold(0, |total, tensor| total.saturating_add(tensor.bytes() as u64))
}

pub fn headline(checkpoint: &Checkpoint) -> String {
    let tensors = count(checkpoint.tensors().len(), "tensor");
    let files = count(checkpoint.files().count(), "file");
    let path = shown(&checkpoint.path().to_string_lossy());
    let bytes = size(total_bytes(checkpoint.tensors()));
    format!("{path}: {} format, {tensors}, {bytes}, {files}", checkpoint.format())
}

pub fn describe(checkpoint: &Checkpoint, all: bool) -> Vec<String> {
    let mut footer: Vec<_> = crate::notes(checkpoint.notes()).collect();
    if checkpoint.attachments().len() > 0 {
        footer.push(format!(
            "with {}",
            checkpoint.attachments().map(shown).collect::<Vec<_>>().join(", ")
        ));
    }
    footer.push(headline(checkpoint));
    let mut sections = vec![tensors(checkpoint, all), values(checkpoint), ranks(checkpoint, all)];
    // One that has only its heading is left out.
    sections.retain(|section| section.len() > 1);
    sections.push(footer);
    sections.join(&String::new())
}

fn row<const N: usize>(cells: [&str; N]) -> Vec<String> {
    cells.map(str::to_owned).into()
}

fn tensors(checkpoint: &Checkpoint, all: bool) -> Vec<String> {
    let mut groups = Vec::<Vec<TensorInfo<'_>>>::new();
    let mut known = HashMap::new();
    let summed = !all && checkpoint.tensors().len() > LISTED_TENSORS;
    for tensor in checkpoint.tensors() {
        let words: Vec<_> = tensor
            .key()
            .split('.')
            .map(|word| Some(word).filter(|_| !summed || number(word).is_none()))
            .collect();
        let kind = (words, tensor.dtype(), tensor.shape(), checkpoint.quantization(tensor.key()));
        let group = *known.entry(kind).or_insert(groups.len());
        groups.resize_with(groups.len().max(group + 1), Vec::new);
        groups[group].push(tensor);
    }
    let mut rows = vec![row(["tensor", "type", "shape", "size", "held by"])];
    for group in groups {
        let first = group[0];
        let bytes = size(total_bytes(group.iter().copied()));
        let blocks = match (first.block(), checkpoint.quantization(first.key())) {
            (Some([rows, cols]), _) => format!(" in {rows}x{cols}"),
            (None, Some(weight)) => format!(": {weight}"),
            (None, None) => String::new(),
        };
        let dtype = format!("{}{blocks}", first.dtype());
        let shape = format!("{:?}", first.shape());
        rows.push(vec![shown(&pattern(&group)), dtype, shape, bytes, holders(&group)]);
    }
    table(&rows, &[3])
}

fn number(word: &str) -> Option<Range<usize>> {
    let number = word.parse::<u32>().ok().filter(|number| number.to_string() == word)? as usize;
    Some(number..number + 1)
}

/// The keys of a group as one, such as `layers.{0-23}.norm`.
fn pattern(group: &[TensorInfo<'_>]) -> String {
    let keys: Vec<Vec<_>> = group.iter().map(|tensor| tensor.key().split('.').collect()).collect();
    let word = |(i, &word): (usize, &&str)| match keys.iter().all(|key| key[i] == word) {
        true => word.to_owned(),
        false => format!("{{{}}}", runs(keys.iter().filter_map(|key| number(key[i])))),
    };
    keys[0].iter().enumerate().map(word).collect::<Vec<_>>().join(".")
}

fn holders(group: &[TensorInfo<'_>]) -> String {
    let all: Vec<_> = group.iter().map(|tensor| tensor.pieces()).collect();
    let ranks =
        runs(all.iter().flatten().filter_map(|piece| piece.rank).map(|rank| rank..rank + 1));
    let on = match () {
        () if ranks.is_empty() => ranks,
        () if ranks.contains([',', '-']) => format!(", ranks {ranks}"),
        () => format!(", rank {ranks}"),
    };
    let shape = group[0].shape();
    let pieces = &all[0];
    let is_cut =
        |&axis: &usize| all.iter().flatten().any(|info| info.piece.shape()[axis] != shape[axis]);
    let alike = |other: &Vec<PieceInfo<'_>>| {
        other
            .iter()
            .map(|info| (&info.piece, info.rank))
            .eq(pieces.iter().map(|info| (&info.piece, info.rank)))
    };
    match (0..shape.len()).filter(is_cut).collect::<Vec<_>>()[..] {
        [] => format!("whole{on}"),
        [axis] if all.iter().all(alike) => {
            let part = |PieceInfo { piece, rank, .. }: &PieceInfo<'_>| {
                let start = piece.offset()[axis];
                let rank = rank.map_or(String::new(), |rank| format!(" on {rank}"));
                format!("{start}:{}{rank}", start + piece.shape()[axis])
            };
            format!("axis {axis}: {}", shortened(pieces.iter().map(part).collect(), 4).join(", "))
        }
        ref axes => format!("cut on axes {axes:?}{on}"),
    }
}

fn values(checkpoint: &Checkpoint) -> Vec<String> {
    let brief = |text: String| match text.char_indices().nth(100) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    };
    let line = |key: &str, note: &str, value: &Value| {
        vec![format!("{}{note}", shown(key)), brief(escaped(&value.to_string()))]
    };
    let mut rows = vec![row(["value", ""])];
    rows.extend(checkpoint.values().map(|(key, value)| line(key, "", value)));
    rows.extend(
        checkpoint
            .rank_values()
            .map(|(key, values)| line(key, " (by rank)", &Value::List(values.to_vec()))),
    );
    table(&rows, &[])
}

fn ranks(checkpoint: &Checkpoint, all: bool) -> Vec<String> {
    let mut ranks = BTreeMap::<usize, (u64, usize, Vec<_>)>::new();
    for tensor in checkpoint.tensors() {
        for PieceInfo { piece, rank, experts, .. } in tensor.pieces() {
            let Some((bytes, pieces, held)) = rank.map(|rank| ranks.entry(rank).or_default())
            else {
                continue;
            };
            *bytes = bytes.saturating_add((piece.len() * tensor.dtype().size()) as u64);
            *pieces += 1;
            held.extend(experts);
        }
    }
    let most = ranks.values().map(|rank| rank.0).max().unwrap_or(1);
    let has_experts = ranks.values().any(|rank| !rank.2.is_empty());
    let mut rows =
        vec![row(["rank", "pieces", "size", "", if has_experts { "experts" } else { "" }])];
    for (rank, (bytes, pieces, experts)) in ranks {
        let bar = "#".repeat((u128::from(bytes) * BAR).div_ceil(most.into()) as usize);
        rows.push(vec![rank.to_string(), pieces.to_string(), size(bytes), bar, runs(experts)]);
    }
    shortened(table(&rows, &[0, 1, 2]), if all { usize::MAX } else { LISTED_RANKS + 1 })
}
