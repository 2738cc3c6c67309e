//! Any damage is noticed, and named.

use std::error::Error;
use std::path::Path;
use std::{fs, io};

use anyhow::ensure;
use fused_moe::checkpoint::{Checkpoint, SaveOptions, save};
use fused_moe::comm::ThreadComm;
use fused_moe::shard::{Layout, StateDict};
use fused_moe::{Context, ErrorKind};

use super::job::{EXPERTS, Job, MANIFEST, NORM, contents, file_with, flip};
use crate::common::{Outcome, expect_error, tests};

tests! {
    cpu: every_flipped_bit, a_flipped_bit_in_each_block, every_truncation_and_loss,
        a_file_of_another_save, a_reformatted_manifest_still_opens, a_data_file_is_not_a_model,
        an_error_keeps_its_source;
}

/// The fault must name the file, and whatever can still be read must be what was saved.
fn expect_named(folder: &Path, name: &Path, sound: &[Vec<u8>]) -> Outcome {
    let faults = match Checkpoint::open(folder) {
        Err(error) => vec![error],
        Ok(checkpoint) => {
            let found = everything(&checkpoint);
            ensure!(
                found
                    .iter()
                    .zip(sound)
                    .all(|(found, sound)| found.as_ref().map_or(true, |found| found == sound))
            );
            checkpoint.verify()
        }
    };
    let names = |fault: &fused_moe::Error| {
        fault.kind() == ErrorKind::Damaged && fault.to_string().contains(name.to_str().unwrap())
    };
    ensure!(matches!(&faults[..], [fault] if names(fault)), "{name:?}: {faults:?}");
    Ok(())
}

fn everything(checkpoint: &Checkpoint) -> [fused_moe::Result<Vec<u8>>; 3] {
    [
        checkpoint.read_bytes(EXPERTS),
        checkpoint.read_bytes(NORM),
        checkpoint.attachment("config.json"),
    ]
}

fn job(width: usize) -> Outcome<(tempfile::TempDir, Vec<Vec<u8>>)> {
    let folder = tempfile::tempdir()?;
    Job::save(folder.path(), 1, 2, width)?;
    let sound = everything(&Checkpoint::open(&folder)?).into_iter().collect::<Result<_, _>>()?;
    Ok((folder, sound))
}

fn every_flipped_bit(_: &Context) -> Outcome {
    let (folder, sound) = job(2)?;
    for (name, bytes) in contents(folder.path())? {
        for bit in 0..8 * bytes.len() {
            flip(&folder.path().join(&name), bit / 8, bit % 8)?;
            expect_named(folder.path(), &name, &sound)?;
            flip(&folder.path().join(&name), bit / 8, bit % 8)?;
        }
    }
    Ok(())
}

fn a_flipped_bit_in_each_block(_: &Context) -> Outcome {
    let (folder, sound) = job(300_000)?;
    let path = file_with(folder.path(), "rank-00001")?;
    let len = fs::metadata(&path)?.len() as usize;
    for byte in (1 << 16..len).step_by(1 << 16).flat_map(|edge| [edge - 1, edge]).chain([len - 1]) {
        flip(&path, byte, byte % 7)?;
        expect_named(folder.path(), &path, &sound)?;
        expect_error(
            Checkpoint::open(&folder)?.read_bytes(EXPERTS),
            ErrorKind::Damaged,
            &["rank-00001"],
        )?;
        flip(&path, byte, byte % 7)?;
    }
    Ok(())
}

fn every_truncation_and_loss(_: &Context) -> Outcome {
    let (folder, sound) = job(2)?;
    for (name, bytes) in contents(folder.path())? {
        let path = folder.path().join(&name);
        let file = fs::File::options().write(true).open(&path)?;
        for len in (0..=bytes.len() + 1).rev().filter(|&len| len != bytes.len()) {
            file.set_len(len as u64)?;
            expect_named(folder.path(), &name, &sound)?;
        }
        fs::remove_file(&path)?;
        expect_named(folder.path(), &name, &sound)?;
        fs::write(path, bytes)?;
    }
    Ok(())
}

fn a_file_of_another_save(_: &Context) -> Outcome {
    let (folder, sound) = job(2)?;
    let other = tempfile::tempdir()?;
    Job::save(other.path(), 2, 2, 2)?;
    let path = file_with(folder.path(), "rank-00001")?;
    fs::copy(file_with(other.path(), "rank-00001")?, &path)?;
    expect_named(folder.path(), &path, &sound)
}

fn a_reformatted_manifest_still_opens(_: &Context) -> Outcome {
    let (folder, _) = job(2)?;
    let path = folder.path().join(MANIFEST);
    let text = fs::read_to_string(&path)?.replace(',', ",\r\n\t").replace("\":", "\": ");
    fs::write(&path, format!("\u{FEFF}{text}\r\n"))?;
    assert_eq!(Job::step_in(&path)?, 1);
    Ok(())
}

fn a_data_file_is_not_a_model(_: &Context) -> Outcome {
    let (folder, _) = job(2)?;
    expect_error(
        Checkpoint::open(file_with(folder.path(), "rank")?),
        ErrorKind::Argument,
        &["only a part"],
    )?;
    let alone = tempfile::tempdir()?;
    fs::copy(file_with(folder.path(), "rank")?, alone.path().join("model.safetensors"))?;
    expect_error(Checkpoint::open(&alone), ErrorKind::Argument, &["only a part"])
}

/// The first error of this type in the chain of sources.
fn source<E: Error + 'static>(error: &fused_moe::Error) -> Option<&E> {
    std::iter::successors(error.source(), |&cause| cause.source())
        .find_map(|cause| cause.downcast_ref())
}

fn an_error_keeps_its_source(ctx: &Context) -> Outcome {
    let io_kind = |error| source::<io::Error>(&error).map(io::Error::kind);
    let (folder, _) = job(2)?;
    let path = |name| folder.path().join(name);
    assert_eq!(
        io_kind(Checkpoint::open(path("absent")).unwrap_err()),
        Some(io::ErrorKind::NotFound)
    );

    let within_a_file = path(MANIFEST).join("step");
    let options = SaveOptions::default();
    let saved = save(ctx, &mut ThreadComm::solo(), &StateDict::new(), within_a_file, &options);
    assert_eq!(io_kind(saved.unwrap_err()), Some(io::ErrorKind::NotADirectory));

    let checkpoint = Checkpoint::open(&folder)?;
    fs::remove_file(checkpoint.files().nth(1).unwrap())?;
    let lost = checkpoint.verify().remove(0);
    assert_eq!(lost.kind(), ErrorKind::Damaged);
    assert_eq!(io_kind(lost), Some(io::ErrorKind::NotFound));

    fs::write(path("model.safetensors.index.json"), "{\n\"weight_map\": }")?;
    let error = Checkpoint::open(path("model.safetensors.index.json")).unwrap_err();
    assert_eq!(source::<serde_json::Error>(&error).map(serde_json::Error::line), Some(2));

    fs::write(path("layout.toml"), "tp = ")?;
    assert!(
        source::<toml::de::Error>(&Layout::from_file(path("layout.toml")).unwrap_err()).is_some()
    );
    Ok(())
}
