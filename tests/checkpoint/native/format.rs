//! Version 1 of the format, as `src/checkpoint/format.md` states it.

use std::fs;
use std::path::{Path, PathBuf};

use fused_moe::ErrorKind::{Argument, Damaged};
use fused_moe::checkpoint::{Checkpoint, LoadOptions, SaveOptions, save};
use fused_moe::comm::Communicator;
use fused_moe::shard::{NameTable, Piece, StateDict, Value};
use fused_moe::{Block, Context, DType, F8E4M3, QuantizedView, Recipe, Scheme, View};
use serde_json::{Value as Json, json};

use super::job::{MANIFEST, add, contents, expect_the_same, load, read};
use super::save::all_kinds_of_values;
use crate::common::ranks::on_ranks;
use crate::common::{Outcome, expect_error, tests, tools};

tests! {
    cpu: the_kept_checkpoint_opens, a_new_one_is_the_same, a_later_version_is_declined,
        a_sealed_manifest_is_still_checked;
}

/// Written by the release that introduced the format. It must never change.
fn kept() -> Outcome<PathBuf> {
    tools::source_file("tests/data/format-1")
}

/// What [`kept`] holds.
fn write(ctx: &Context, folder: &Path) -> Outcome {
    on_ranks(ctx, 2, |ctx, comm| {
        let rank = comm.rank();
        let mut state = StateDict::new();
        let numbers = Vec::from_iter(0..24i16);
        let range = [0..9, 9..24][rank].clone();
        let data = View::new(&numbers[range.clone()], [1, range.len()])?;
        state.insert(
            "opt.linear_0.w_0_moment1_0",
            Piece::whole([2, 3, 4])?.flattened(range)?,
            data,
        )?;
        let codes = [0x38 + rank as u8; 6];
        let scale = [0.5 + rank as f32];
        let codes = View::new(&codes, [2, 3])?.reinterpret::<F8E4M3>()?;
        let expert = QuantizedView::new(
            codes,
            View::new(&scale, [1, 1])?,
            Scheme::new(Block::B128x128, Recipe::DeepSeek),
        )?;
        state.insert_quantized(
            "experts",
            Piece::new([2, 2, 3], [rank, 0, 0], [1, 2, 3])?,
            expert,
        )?;
        state.insert("scalar", Piece::whole([])?, View::new(&[-2.5f64], [1, 1])?)?;
        state.insert(
            "empty",
            Piece::whole([0, 3])?,
            View::<u8>::new(&[], [0, 3])?.reinterpret_as(DType::Bool)?,
        )?;
        state.set_value("all", all_kinds_of_values())?;
        state.set_rank_value("seed", 10 + rank)?;
        state.set_names(NameTable::new([("gate", "linear_0.w_0")])?);
        Ok(save(
            ctx,
            comm,
            &state,
            folder,
            &SaveOptions::default().attach("config.json", "{\"a\": 1}\n"),
        )?)
    })?;
    Ok(())
}

fn the_kept_checkpoint_opens(ctx: &Context) -> Outcome {
    let checkpoint = Checkpoint::open(kept()?)?;
    assert!(checkpoint.verify().is_empty() && checkpoint.tensors().len() == 5);
    let mut moment = [0i16; 24];
    let mut experts = [0f32; 12];
    let mut scalar = [0f64];
    let mut state = StateDict::new();
    add(&mut state, "opt.linear_7.w_0_moment1_0", &[2, 3, 4], &mut moment)?;
    add(&mut state, "experts", &[2, 2, 3], &mut experts)?;
    add(&mut state, "scalar", &[], &mut scalar)?;
    state.set_names(NameTable::new([("gate", "linear_7.w_0")])?);
    assert_eq!(
        load(ctx, &checkpoint, &mut state, LoadOptions::default().cast().subset())?.unused(),
        ["empty"]
    );
    assert!(moment.into_iter().eq(0..24) && scalar == [-2.5]);
    assert_eq!(experts, [[0.5; 6], [1.125 * 1.5; 6]].as_flattened());
    assert_eq!(
        (checkpoint.tensor("empty")?.dtype(), checkpoint.tensor("empty")?.shape()),
        (DType::Bool, &[0, 3][..])
    );
    assert_eq!(checkpoint.value("all")?, &Value::List(all_kinds_of_values()));
    assert_eq!(checkpoint.rank_value("seed")?, [10.into(), 11.into()]);
    assert_eq!(checkpoint.attachment("config.json")?, b"{\"a\": 1}\n");
    Ok(())
}

/// A bit at a time, by the definition.
fn crc32c(bytes: &[u8]) -> String {
    let step = |crc: u32, _| crc >> 1 ^ if crc & 1 == 1 { 0x82F6_3B78 } else { 0 };
    format!("{:08x}", !bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), step)))
}

/// Also reads the new one by the documented rules alone.
fn a_new_one_is_the_same(ctx: &Context) -> Outcome {
    let folder = tempfile::tempdir()?;
    write(ctx, folder.path())?;
    let checkpoint = Checkpoint::open(&folder)?;
    let files = contents(folder.path())?;
    expect_the_same(&checkpoint, &Checkpoint::open(kept()?)?)?;

    let text = std::str::from_utf8(&files[Path::new(MANIFEST)])?;
    let manifest: Json = text.parse()?;
    assert_eq!(manifest["crc32c"], crc32c(&text.as_bytes()[..text.len() - 21]));
    let data = |record: &Json| &files[Path::new(record["name"].as_str().unwrap())];
    for record in manifest["files"].as_array().unwrap() {
        let sums: String = data(record)
            .chunks(record["block_bytes"].as_u64().unwrap() as usize)
            .map(crc32c)
            .collect();
        assert!(record["crc32c"] == sums && record["bytes"] == data(record).len());
        assert!(
            safetensors::SafeTensors::read_metadata(data(record))?
                .1
                .metadata()
                .as_ref()
                .unwrap()
                .contains_key("fused-moe")
        );
    }
    let key = "opt.linear_0.w_0_moment1_0";
    let mut whole = [-1i16; 24];
    for piece in manifest["tensors"][key]["pieces"].as_array().unwrap() {
        let [offset, shape] = ["offset", "shape"]
            .map(|field| serde_json::from_value::<Vec<usize>>(piece[field].clone()).unwrap());
        let bytes = &data(&manifest["files"][piece["file"].as_u64().unwrap() as usize])
            [piece["start"].as_u64().unwrap() as usize..];
        let places = Vec::from_iter(Piece::new([2, 3, 4], offset, shape)?.runs().flatten());
        places
            .into_iter()
            .zip(bytes.as_chunks().0)
            .for_each(|(at, &element)| whole[at] = i16::from_le_bytes(element));
    }
    assert_eq!(whole[..], read::<i16>(&checkpoint, key)?);
    Ok(())
}

/// Opens a copy of the kept checkpoint with one field changed, and the manifest's checksum made anew.
fn edited(pointer: &str, value: Json) -> Outcome<fused_moe::Result<()>> {
    let folder = tempfile::tempdir()?;
    contents(&kept()?)?
        .into_iter()
        .try_for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes))?;
    let mut manifest: Json = fs::read_to_string(folder.path().join(MANIFEST))?.parse()?;
    *manifest.pointer_mut(pointer).unwrap() = value;
    manifest.as_object_mut().unwrap().remove("crc32c");
    let mut body = manifest.to_string();
    body.pop();
    fs::write(
        folder.path().join(MANIFEST),
        format!("{body},\"crc32c\":\"{}\"}}", crc32c(body.as_bytes())),
    )?;
    Ok(Checkpoint::open(&folder)
        .and_then(|checkpoint| checkpoint.verify().pop().map_or(Ok(()), Err)))
}

fn a_later_version_is_declined(_: &Context) -> Outcome {
    edited("/version", json!(1))??;
    expect_error(edited("/version", json!(2))?, Argument, &["format version 2", "reads up to 1"])
}

fn a_sealed_manifest_is_still_checked(_: &Context) -> Outcome {
    for (pointer, value, text) in [
        ("/files/0/name", json!("../other"), "not in its folder"),
        ("/files/0/block_bytes", json!(0), "its record of"),
        ("/files/0/bytes", json!(u64::MAX), "its record of"),
        ("/files/0/crc32c", json!("123"), "its record of"),
        ("/tensors/scalar/dtype", json!("F128"), "type is unknown"),
        ("/tensors/scalar/pieces", json!([]), "no stored piece holds"),
        ("/tensors/scalar/pieces/0/file", json!(2), "there is no file 2"),
        ("/tensors/scalar/pieces/0/start", json!(1), "not aligned"),
        ("/tensors/scalar/pieces/0/start", json!(u64::MAX - 7), "are not among"),
        ("/tensors/experts/shape", json!([u64::MAX, 2, 3]), "more than memory can address"),
        ("/tensors/experts/pieces/1/offset", json!([u64::MAX, 0, 0]), "is not inside"),
        (
            "/tensors/experts/pieces/1/offset",
            json!([0, 0, 0]),
            "no stored piece holds [1:2, 0:2, 0:3]",
        ),
        ("/tensors/experts/block", json!([1, 128]), "expected f32 [2, 2, 1]"),
        ("/tensors/experts/degrees", json!([0, 1, 1]), "degrees"),
        ("/state/values/all", json!({"$what": 1}), "bad `$` form"),
    ] {
        expect_error(edited(pointer, value)?, Damaged, &[text])?;
    }
    Ok(())
}
