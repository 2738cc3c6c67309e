//! The command on the Granite model, beside a copy of its files.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};

use crate::measure::timed;
use crate::{compare, scratch};

const TRANSPOSE: &str = "\
model.layers.$LAYER_ID.block_sparse_moe.input_linear.weight -> l.$LAYER_ID.gate_up, permute='[0,2,1]'
model.layers.$LAYER_ID.block_sparse_moe.output_linear.weight -> l.$LAYER_ID.down, permute='[0,2,1]'
";

const LINES: [&str; 5] = [
    "convert granite eight --ep 8",
    "convert eight three --ep 3",
    "convert three out --to hf",
    "convert granite out --rules transpose.aoa --strict",
    // transformers cannot load stacked experts in FP8, but only the conversion is timed.
    "convert granite out --to hf --quantize fp8 --allow-unloadable",
];

pub fn run(full: bool) -> Result<()> {
    let Some(model) = std::env::var_os("FUSED_MOE_MODEL") else {
        println!("  not run: set FUSED_MOE_MODEL to the folder of the Granite model");
        return Ok(());
    };
    let mut pairs = LINES.map(|_| Vec::new());
    let mut peaks = LINES.map(|_| 0);
    for _ in 0..if full { 3 } else { 1 } {
        let folder = scratch()?;
        let out = folder.path().join("out");
        std::os::unix::fs::symlink(fs::canonicalize(&model)?, folder.path().join("granite"))?;
        fs::write(folder.path().join("transpose.aoa"), TRANSPOSE)?;
        for (i, line) in LINES.iter().enumerate() {
            let copied = timed(|| copy(Path::new(&model), &out))?.0;
            fs::remove_dir_all(&out)?;
            let (seconds, peak) = timed(|| command(line, folder.path()))?;
            _ = fs::remove_dir_all(&out);
            pairs[i].push([seconds, copied]);
            peaks[i] = peak.max(peaks[i]);
        }
    }
    for (i, line) in LINES.iter().enumerate() {
        compare(
            &format!("{line} ({} MiB resident)", peaks[i] / 1024),
            "a copy and fsync",
            &pairs[i],
        );
    }
    Ok(())
}

/// By reads and writes: a file system that can share blocks would otherwise copy nothing.
fn copy(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir(to)?;
    let mut buffer = vec![0; 1 << 20];
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        if entry.path().is_file() {
            let (mut from, mut to) =
                (File::open(entry.path())?, File::create_new(to.join(entry.file_name()))?);
            while let len @ 1.. = from.read(&mut buffer)? {
                to.write_all(&buffer[..len])?;
            }
            to.sync_all()?;
        }
    }
    Ok(())
}

/// Gives the peak of resident memory in KiB, mapped pages included.
pub fn command(line: &str, folder: &Path) -> Result<i64> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_fused-moe"));
    let child =
        command.args(line.split(' ')).current_dir(folder).stdout(Stdio::null()).spawn()?.id();
    let mut status = 0;
    // SAFETY: zeros are a valid `rusage`, both pointers are to live values, and the child is ours.
    let (waited, usage) = unsafe {
        let mut usage = std::mem::zeroed::<libc::rusage>();
        (libc::wait4(child as _, &mut status, 0, &mut usage), usage)
    };
    ensure!(waited > 0 && status == 0, "`{line}` failed");
    Ok(usage.ru_maxrss)
}
