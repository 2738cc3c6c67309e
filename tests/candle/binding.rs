//! Compiles the candle binding as another crate would, so it can use nothing but the public API.

use fused_moe::*;

#[allow(dead_code, unused_imports, reason = "it only has to compile")]
#[path = "../../src/candle_0_11/mod.rs"]
mod candle_0_11;

/// What any binding needs belongs in `interop`.
#[test]
fn the_binding_stays_thin() {
    let root = concat!(env!("CARGO_MANIFEST_DIR"), "/src/candle_0_11");
    let lines: usize = [root.to_owned(), format!("{root}/ops")]
        .iter()
        .flat_map(|folder| std::fs::read_dir(folder).unwrap())
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.is_file())
        .map(|path| std::fs::read_to_string(path).unwrap().lines().count())
        .sum();
    assert!((1..2200).contains(&lines), "the binding has {lines} lines");
}
