//! The cases of the rule language, one in each folder of `aoa/`.

#[allow(dead_code, reason = "the other tests of rules use the rest")]
#[path = "../checkpoint/aoa/job.rs"]
mod job;
#[allow(dead_code, reason = "the other tests of rules use the rest")]
#[path = "../checkpoint/aoa/tensor.rs"]
mod tensor;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{bail, ensure};
use fused_moe::DType;
use fused_moe::checkpoint::Rules;
use safetensors::SafeTensors;
use serde::Deserialize;

use crate::common::{Outcome, Suite, data_file};
use job::{Cut, Saved, fails};
use tensor::{Model, Tensor};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Case {
    about: String,
    reverse: bool,
    infer_destination: bool,
    error: Option<String>,
    untouched: Vec<String>,
    source: BTreeMap<String, Described>,
    destination: BTreeMap<String, Described>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Described {
    shape: Vec<usize>,
    dtype: String,
    tp: usize,
    axis: Option<usize>,
}

pub fn register(suite: &mut Suite) {
    match folders() {
        Err(error) => suite.no_device("aoa::has_cases", || Err(error)),
        Ok(folders) => {
            for folder in folders {
                let name = format!("aoa::{}", folder.file_name().unwrap().display());
                suite.no_device(&name, move || {
                    let case: Case =
                        serde_json::from_slice(&std::fs::read(folder.join("case.json"))?)?;
                    run(&folder, &case).map_err(|error| error.context(case.about))
                });
            }
        }
    }
}

fn folders() -> Outcome<Vec<PathBuf>> {
    let entries = data_file("aoa")?.read_dir()?.map(|entry| Ok(entry?.path()));
    let mut folders = entries.collect::<Outcome<Vec<_>>>()?;
    folders.retain(|path| path.is_dir());
    folders.sort();
    ensure!(!folders.is_empty(), "the folder aoa holds no case");
    Ok(folders)
}

fn dtype(name: &str) -> Outcome<DType> {
    Ok(match name {
        "float32" | "F32" => DType::F32,
        "float16" | "F16" => DType::F16,
        "bfloat16" | "BF16" => DType::BF16,
        "int64" | "I64" => DType::I64,
        _ => bail!("unknown type {name}"),
    })
}

fn read(path: &Path) -> Outcome<Model> {
    let bytes = std::fs::read(path)?;
    let mut model = Model::new();
    for (key, view) in SafeTensors::deserialize(&bytes)?.tensors() {
        let dtype = dtype(&view.dtype().to_string())?;
        model.insert(key, Tensor::from_bytes(dtype, view.shape(), view.data()));
    }
    Ok(model)
}

fn cuts(tensors: &BTreeMap<String, Described>) -> Vec<Cut<'_>> {
    tensors.iter().filter_map(|(key, tensor)| Some((&**key, tensor.axis?, tensor.tp))).collect()
}

fn run(folder: &Path, case: &Case) -> Outcome {
    let source = read(&folder.join("source.safetensors"))?;
    ensure!(source.keys().eq(case.source.keys()), "case.json does not describe the source");
    let saved = Saved::new(&source, &cuts(&case.source))?;
    let mut blank = Model::new();
    for (key, tensor) in &case.destination {
        blank.insert(key.clone(), Tensor::blank(dtype(&tensor.dtype)?, &tensor.shape));
    }
    let found = Rules::from_file(folder.join("rules.aoa")).and_then(|rules| {
        let rules = if case.reverse { rules.reversed() } else { rules };
        // Paddle does both without being asked.
        let rules = match folder.file_name().and_then(|name| name.to_str()) {
            Some("layer_id_sparse") => rules.allow_skips(),
            Some("cast_rounding") => rules.allow_overflow(),
            _ => rules,
        };
        match case.infer_destination {
            true => saved.convert(&rules),
            false => saved.load(&rules, &blank, &cuts(&case.destination)),
        }
    });
    if let Some(kind) = &case.error {
        return fails(found, kind, &[]);
    }
    let mut expected = read(&folder.join("expected.safetensors"))?;
    expected.extend(case.untouched.iter().map(|key| (key.clone(), blank[key].clone())));
    ensure!(expected.keys().eq(blank.keys()), "case.json does not describe the destination");
    found?.expect(&expected)
}
