//! The `fused-moe` command, run as a user does.

mod base;
mod convert;
mod doctor;
mod files;
mod interop;
mod interrupt;
mod limits;
mod manual;
mod model_config;
mod quantize;
mod quantized_layouts;
mod reports;
mod sources;
mod trainers;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::ensure;
use fused_moe::checkpoint::Checkpoint;

use crate::common::{Outcome, data_file, example, tools};
use crate::native::job::contents;

pub fn register(suite: &mut crate::common::Suite) {
    let modules = [
        base::register,
        convert::register,
        doctor::register,
        files::register,
        interop::register,
        interrupt::register,
        limits::register,
        manual::register,
        model_config::register,
        quantize::register,
        quantized_layouts::register,
        reports::register,
        sources::register,
        trainers::register,
    ];
    modules.iter().for_each(|register| register(suite));
}

/// Every folder, link and file within a folder, with what a change to it would change.
fn survey(folder: &Path) -> Outcome<BTreeMap<PathBuf, String>> {
    let mut found = BTreeMap::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        let about = path.symlink_metadata()?;
        let state = if about.is_dir() {
            found.extend(survey(&path)?);
            String::new()
        } else if about.is_symlink() {
            format!("{:?}", path.read_link()?)
        } else {
            let bytes = if about.len() < 1 << 20 { fs::read(&path)? } else { Vec::new() };
            format!("{} {:?} {}", about.len(), about.modified()?, crc_fast::crc32_iscsi(&bytes))
        };
        found.insert(path, state);
    }
    Ok(found)
}

/// A folder to work in. Paths are relative to it.
struct Desk(tempfile::TempDir);

impl Desk {
    fn new() -> Outcome<Self> {
        Ok(Self(tempfile::Builder::new().prefix("точка 1 ").tempdir()?))
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Copies a golden checkpoint here.
    fn copy(&self, fixture: &str, name: &str) -> Outcome {
        fs::create_dir_all(self.path(name))?;
        let files = contents(&data_file(&format!("checkpoints/{fixture}/ckpt"))?)?;
        Ok(files
            .into_iter()
            .try_for_each(|(file, bytes)| fs::write(self.path(name).join(file), bytes))?)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> Outcome {
        fs::create_dir_all(self.path(name).parent().unwrap())?;
        Ok(fs::write(self.path(name), bytes)?)
    }

    /// Writes a safetensors file of bf16 tensors with random values.
    fn model(&self, name: &str, seed: u64, tensors: &[(&str, &[usize])]) -> Outcome {
        let mut rng = fastrand::Rng::with_seed(seed);
        // Magnitudes grow along both axes, so that no two FP8 blocks have the same scale.
        let mut draw = |shape: &[usize]| {
            let len = shape.iter().product::<usize>();
            let cols = shape[shape.len() - 1];
            let size =
                |i: usize| (1.0 + i as f32 / len as f32) * (1.0 + (i % cols) as f32 / cols as f32);
            Vec::from_iter((0..len).map(|i| (rng.f32() - 0.5) * size(i)))
        };
        let values = Vec::from_iter(tensors.iter().map(|(_, shape)| draw(shape)));
        self.write(name, "")?;
        let tensors =
            tensors.iter().zip(&values).map(|(&(key, shape), values)| (key, shape, &**values));
        example::write_bf16(&self.path(name), &Vec::from_iter(tensors))
    }

    fn open(&self, name: &str) -> Outcome<Checkpoint> {
        Ok(Checkpoint::open(self.path(name))?)
    }

    /// Demands an exit status and some texts in the output, which it gives. A failure must leave
    /// every file as it was, and no output may hold a control character. A `~` is a space within
    /// an argument.
    fn expect(&self, line: &str, status: i32, texts: &[&str]) -> Outcome<String> {
        self.expect_with(|_| {}, line, status, texts)
    }

    fn expect_with(
        &self,
        prepare: fn(&mut Command),
        line: &str,
        status: i32,
        texts: &[&str],
    ) -> Outcome<String> {
        let before = survey(self.0.path())?;
        let program = Path::new(env!("CARGO_BIN_EXE_fused-moe"));
        if !program.exists() {
            return Err(tools::missing("the command"));
        }
        let mut command = Command::new(program);
        prepare(command.args(line.split(' ').map(|word| word.replace('~', " "))));
        let output = command.current_dir(&self.0).output()?;
        let printed = String::from_utf8([output.stdout, output.stderr].concat())?;
        let fits =
            output.status.code() == Some(status) && texts.iter().all(|text| printed.contains(text));
        ensure!(
            fits,
            "`{line}` gave {}, expected {status} and {texts:?}:\n{printed}",
            output.status
        );
        ensure!(
            !printed.contains(|c: char| c.is_control() && c != '\n' || c == '\u{202E}'),
            "{printed:?}"
        );
        ensure!(status == 0 || before == survey(self.0.path())?, "`{line}` changed files");
        Ok(printed)
    }

    fn run(&self, line: &str) -> Outcome<String> {
        self.expect(line, 0, &[])
    }
}
