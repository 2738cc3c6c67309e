//! Damage that Paddle's and PyTorch's formats have in common.

use anyhow::ensure;
use fastrand::Rng;
use fused_moe::ErrorKind;

use crate::common::{Outcome, cases, tests};
use crate::pickle_files::{
    Folder, PADDLE, PADDLE_FLAT, PADDLE_SAFETENSORS, TORCH, TORCH_SAFETENSORS,
};

tests! {
    no_device:
        any_file_that_is_cut_short_is_named,
        any_file_that_is_missing_is_named,
        swapped_files_are_noticed,
        an_index_cannot_name_a_file_outside_its_folder,
        changed_indexes_never_panic,
        changed_data_files_never_panic;
}

/// Each checkpoint with an index, that index, and two of its data files.
const INDEXED: [(&str, &str, [&str; 2]); 4] = [
    (PADDLE, "0.metadata", ["0_0.distcp", "1_0.distcp"]),
    (PADDLE_FLAT, "0.metadata", ["0_0.distcp", "1_0.distcp"]),
    (PADDLE_SAFETENSORS, "3.metadata", ["0_3.safetensors", "1_3.safetensors"]),
    (TORCH, ".metadata", ["__0_0.distcp", "__1_0.distcp"]),
];

fn any_file_that_is_cut_short_is_named() -> Outcome {
    for golden in [PADDLE, PADDLE_FLAT, PADDLE_SAFETENSORS, TORCH, TORCH_SAFETENSORS] {
        let folder = Folder::copy_of(golden)?;
        for name in folder.names()? {
            let bytes = folder.read(&name)?;
            for len in [0, 1, 20, bytes.len() / 2, bytes.len() - 1] {
                folder.write(&name, &bytes[..len])?;
                folder.is_damaged(&[&name])?;
            }
            folder.write(&name, bytes)?;
        }
    }
    Ok(())
}

fn any_file_that_is_missing_is_named() -> Outcome {
    for (golden, ..) in INDEXED {
        let folder = Folder::copy_of(golden)?;
        for name in folder.names()? {
            let bytes = folder.read(&name)?;
            folder.remove(&name)?;
            folder.is_damaged(&[&format!("{name}\" is missing")])?;
            folder.write(&name, bytes)?;
        }
    }
    Ok(())
}

fn swapped_files_are_noticed() -> Outcome {
    for (golden, _, [a, b]) in INDEXED {
        let folder = Folder::copy_of(golden)?;
        let first = folder.read(a)?;
        let second = folder.read(b)?;
        folder.write(a, second)?;
        folder.write(b, first)?;
        folder.is_damaged(&[a])?;
    }
    Ok(())
}

fn an_index_cannot_name_a_file_outside_its_folder() -> Outcome {
    for (golden, index, [name, _]) in INDEXED {
        for start in ["../", "a/b", r"..\"] {
            let folder = Folder::copy_of(golden)?;
            folder.edit(index, name, format!("{start}{}", &name[3..]))?;
            folder.is_damaged(&[index, "not in its folder"])?;
        }
    }
    Ok(())
}

/// Changes a few of a file's first `within` bytes at a time. What still opens is read.
fn mutate(golden: &str, name: &str, within: usize) -> Outcome {
    let folder = Folder::copy_of(golden)?;
    let mut rng = Rng::with_seed(7);
    let mut refused = 0;
    let original = folder.read(name)?;
    for _ in 0..cases(150) {
        let mut bytes = original.clone();
        for _ in 0..rng.usize(1..=2) {
            let at = rng.usize(..within.min(bytes.len()));
            bytes[at] = match rng.u8(..4) {
                0 => rng.u8(..),
                1 => 0xFF,
                2 => bytes[at].wrapping_add(1),
                _ => bytes[at] ^ 1 << rng.u8(..8),
            };
        }
        folder.write(name, bytes)?;
        let outcome = folder.open().and_then(|checkpoint| {
            // A changed global shape may be far larger than the files.
            let mut small =
                checkpoint.tensors().filter(|t| t.shape().iter().product::<usize>() < 1 << 16);
            small.try_for_each(|tensor| checkpoint.read_bytes(tensor.key()).map(drop))
        });
        if let Err(error) = outcome {
            let is_plain = !error.to_string().contains(char::is_control);
            ensure!(is_plain && error.kind() != ErrorKind::Io, "{golden}: {error:?}");
            refused += 1;
        }
    }
    ensure!(refused > 0, "{golden}: no change to {name} was noticed");
    Ok(())
}

fn changed_indexes_never_panic() -> Outcome {
    INDEXED.iter().try_for_each(|(golden, index, _)| mutate(golden, index, usize::MAX))?;
    mutate(TORCH_SAFETENSORS, "shard-00002-model-00001-of-00001.safetensors", 4096)
}

fn changed_data_files_never_panic() -> Outcome {
    INDEXED.iter().try_for_each(|(golden, _, [name, _])| mutate(golden, name, usize::MAX))
}
